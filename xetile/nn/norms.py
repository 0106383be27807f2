"""Norms over the last axis: layer norm, forward and backward, and RMS norm."""

import math
from typing import Any

import numpy as np

from xetile import tile
from xetile.base.checks import as_flag
from xetile.core.public import planned
from xetile.group.scores import sum_type
from xetile.group.sums import power_of_two
from xetile.hardware.enums import reduce_op
from xetile.nn import reduction, rows
from xetile.nn.arrays import Arrays, as_rows, common_type, real
from xetile.tile import Index, Shape, Tile


def _inverse_hypot(x: Tile, y: Any) -> Any:
    larger = tile.maximum(x, y)
    return 1 / (larger * tile.sqrt(1 + (tile.minimum(x, y) / larger) ** 2))


@tile.kernel
def _rms(x: Any, weight: Any, out: Any, floor: float, share: int, walk: rows.Walk) -> None:
    """`floor` is the root of eps. Only a row whose squares overflow or vanish is summed again, in other units."""

    def result(at: rows.Piece) -> Any:
        at.prefetch_next(x)
        return at.load(x) * factor if weight is None else at.load(x) * factor * at.load_vector(weight)

    length, dtype = x.shape[1], sum_type(x, out)
    each, limits = 1 / length.astype(dtype), np.finfo(dtype)
    for row in range(*rows.my_rows(x, share, walk)):
        these = rows.Rows(row, length, walk)
        mean = these.sum(dtype, lambda at: at.load(x).astype(dtype) ** 2) * each
        spread, usual = tile.sqrt(mean), (mean < math.inf) & (mean + floor * floor > float(limits.tiny / limits.eps))
        if tile.item(tile.reduce(~usual, "sum", 0)):
            size = power_of_two(these.sum(dtype, lambda at: abs(at.load(x) * each)))
            spread = tile.sqrt(these.sum(dtype, lambda at: (at.load(x) / size) ** 2) * each) * size
        factor = _inverse_hypot(spread, floor)
        these.write(out, result)


@tile.kernel
def _forward(
    x: Any, weight: Any, bias: Any, out: Any, means: Any, rstds: Any, floor: float, share: int, walk: rows.Walk
) -> None:
    """`floor` is the root of eps. The second pass mends the first's mean, and squares in units of the row's size."""

    def first(at: rows.Piece) -> Any:
        part = at.load(x) * each
        return part, abs(part)

    def second(at: rows.Piece) -> Any:
        at.prefetch_next(x)
        rest = (at.load(x) - rough) * unit
        return rest, rest**2

    def result(at: rows.Piece) -> Any:
        y = (at.load(x) - rough - shift) * rstd
        y = y if weight is None else y * at.load_vector(weight)
        return y if bias is None else y + at.load_vector(bias)

    length, dtype = x.shape[1], sum_type(x, out)
    each = 1 / length.astype(dtype)
    for row in range(*rows.my_rows(x, share, walk)):
        these = rows.Rows(row, length, walk)
        rough, size = these.sums(dtype, 2, first)
        size = power_of_two(size)
        unit = 1 / size
        shift, squares = (total / length for total in these.sums(dtype, 2, second))
        spread = tile.sqrt(tile.maximum(squares - shift**2, 0)) * size
        shift *= size
        rstd = _inverse_hypot(spread, floor)
        these.write(out, result)
        if means is not None:
            tile.store(means, row, 0, rough + shift)
            tile.store(rstds, row, 0, rstd)


def _normalised(x: Any, means: Any, rstds: Any, row: Index, col: Index, shape: Shape) -> Any:
    mean, rstd = (tile.load(stats, row, 0, (shape[0], 1)) for stats in (means, rstds))
    return (tile.load(x, row, col, shape) - mean) * rstd


@tile.kernel
def _backward(dy: Any, x: Any, weight: Any, means: Any, rstds: Any, dx: Any, share: int, walk: rows.Walk) -> None:
    def terms(at: rows.Piece) -> tuple[Any, Any]:
        slope = at.load(dy).astype(dtype)
        return slope if weight is None else slope * at.load_vector(weight), (at.load(x) - mean) * rstd

    def products(at: rows.Piece) -> Any:
        slope, normal = terms(at)
        return slope, slope * normal

    def result(at: rows.Piece) -> Any:
        at.prefetch_next(dy)
        at.prefetch_next(x)
        slope, normal = terms(at)
        return (slope - level - normal * tilt) * rstd

    shape, length, dtype = walk.shape, x.shape[1], sum_type(dy, x, means)
    for row in range(*rows.my_rows(x, share, walk)):
        these = rows.Rows(row, length, walk)
        mean, rstd = (tile.load(stats, row, 0, (shape[0], 1)) for stats in (means, rstds))
        level, tilt = (total / length for total in these.sums(dtype, 2, products))
        these.write(dx, result)


@tile.kernel
def _weight_gradient(dy: Any, x: Any, means: Any, rstds: Any, partials: Any, share: int) -> None:
    def term(row: Index, col: Index, shape: Shape) -> Any:
        return tile.load(dy, row, col, shape) * _normalised(x, means, rstds, row, col, shape)

    reduction.reduce_block(term, x.shape[0], share, partials, reduce_op.sum, partials.dtype)


def _check_rows(x: Any) -> None:
    if not x.ndim or not x.shape[-1]:
        raise ValueError(f"x has shape {x.shape}; it needs a last axis with at least one element")


def _root_of(eps: Any) -> float:
    if real(eps, "eps") < 0:
        raise ValueError(f"eps is {eps}; use 0 or more")
    return math.sqrt(eps)


@planned
def rms_norm(x: Any, weight: Any = None, eps: float = 1e-6, *, out: Any = None) -> Any:
    """`x / sqrt(mean(x ** 2) + eps) * weight` over the last axis, in the type of `x`."""
    x, weight = (arrays := Arrays(x=x, weight=weight)).given
    _check_rows(x)
    arrays.expect("weight", x.shape[-1:], optional=True)
    floor, out = _root_of(eps), arrays.result(x.shape, x.dtype, out)
    if x.size:
        groups, share, walk = rows.plan(result := as_rows(out), arrays.target)
        _rms[groups](as_rows(x), weight, result, floor, share, walk)
    return arrays.wrap(out)


@planned
def layer_norm(
    x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, *, return_stats: bool = False, out: Any = None
) -> Any:
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, in the type of `x`.

    With `return_stats` it gives `(y, mean, rstd)`, for `layer_norm_backward`. Those two have a last axis of 1, and
    `out` is for `y` alone.
    """
    x, weight, bias = (arrays := Arrays(x=x, weight=weight, bias=bias)).given
    _check_rows(x)
    for name in "weight", "bias":
        arrays.expect(name, x.shape[-1:], optional=True)
    floor = _root_of(eps)
    out = arrays.result(x.shape, x.dtype, out)
    stats = [arrays.empty((*x.shape[:-1], 1), sum_type(x)) for _ in range(2 * as_flag(return_stats, "return_stats"))]
    if x.size:
        groups, share, walk = rows.plan(result := as_rows(out), arrays.target)
        means, rstds = map(as_rows, stats) if stats else (None, None)
        _forward[groups](as_rows(x), weight, bias, result, means, rstds, floor, share, walk)
    return tuple(map(arrays.wrap, (out, *stats))) if stats else arrays.wrap(out)


@planned
def layer_norm_backward(
    dy: Any, x: Any, mean: Any, rstd: Any, weight: Any = None, *, out: Any = None
) -> tuple[Any, Any, Any]:
    """The gradients by x, weight and bias, from the gradient `dy` by the result of `layer_norm`."""
    x, dy, mean, rstd, weight = (arrays := Arrays(x=x, dy=dy, mean=mean, rstd=rstd, weight=weight)).given
    _check_rows(x)
    for name, shape in ("dy", x.shape), ("mean", (*x.shape[:-1], 1)), ("rstd", (*x.shape[:-1], 1)):
        arrays.expect(name, shape)
    arrays.expect("weight", x.shape[-1:], optional=True)
    dtype = common_type(dy, x)
    dx, dweight, dbias = arrays.results([(x.shape, dtype), (x.shape[-1:], dtype), (x.shape[-1:], dy.dtype)], out)
    slopes, inputs, means, rstds, result = map(as_rows, (dy, x, mean, rstd, dx))
    if x.size:
        groups, share, walk = rows.plan(result, arrays.target)
        _backward[groups](slopes, inputs, weight, means, rstds, result, share, walk)
    grid, share = reduction.split(result.shape[0], dweight.size, arrays)
    partials = arrays.empty((grid[0], dweight.size), sum_type(dy, x))
    _weight_gradient[grid](slopes, inputs, means, rstds, partials, share)
    reduction.join(partials, dweight, reduce_op.sum, arrays)
    reduction.reduce_rows(dy, out=dbias)
    return arrays.wrap(dx), arrays.wrap(dweight), arrays.wrap(dbias)
