"""Softmax, forward and backward."""

import math
from collections.abc import Callable
from typing import Any

from numpy.lib.array_utils import normalize_axis_index

from xetile import tile
from xetile.hardware.arguments import as_integer
from xetile.nn import rows
from xetile.nn.arrays import Arrays, as_rows, common_type, real, sum_type
from xetile.tile import Index, Shape, Tile

LOG2_E = math.log2(math.e)
_ROOM = 1 << 14  # elements


def greater(x: Tile, y: Tile) -> Any:
    """In one instruction. It may pass over a NaN, which then shows in the exponential."""
    return tile.where(x > y, x, y) if tile.target().is_cpu else tile.fmax(x, y)


def _highest(x: Any, row: Index, shape: Shape, dtype: Any, flipped: bool) -> Tile:
    def step(most: Tile, col: Index, keep: rows.Keep) -> Any:
        logits = tile.load(x, row, col, shape).astype(dtype)
        return greater(keep(-logits if flipped else logits, -math.inf), most)

    most = rows.fold(x.shape[1], shape, tile.full(shape, -math.inf, dtype), step)
    most = tile.reduce(most, "max", 1, skip_nan=not tile.target().is_cpu)
    return -most if flipped else most


def _powers(x: Any, row: Index, shape: Shape, scale: Any, flipped: bool) -> Callable[[Index], Any]:
    """The rows' exponentials, none above 1. `flipped` says that `scale` is negative."""
    origin, factor = _highest(x, row, shape, sum_type(x, scale), flipped), scale * LOG2_E
    return lambda col: tile.exp2((tile.load(x, row, col, shape) - origin) * factor)


@tile.function
def softmax_rows(x: Any, out: Any, row: Index, scale: Any, flipped: bool, walk: rows.Walk) -> None:
    """One tile's height of rows, of any length. It computes the exponentials twice."""
    powers = _powers(x, row, walk.shape, scale, flipped)
    share = 1 / rows.row_sum(x.shape[1], walk.shape, sum_type(x, scale), powers)
    for col in range(0, x.shape[1], walk.shape[1]):
        tile.store(out, row, col, powers(col) * share, walk.hints)


@tile.kernel
def _plain(x: Any, out: Any, scale: float, flipped: bool, share: int, walk: rows.Walk) -> None:
    for row in range(*rows.my_rows(x, share, walk)):
        softmax_rows(x, out, row, scale, flipped, walk)


@tile.kernel
def _pipelined(x: Any, out: Any, scale: float, flipped: bool, count: int, walk: rows.Walk) -> None:
    """While a row's exponentials go to local memory, the row before is written and the next is fetched."""
    shape, dtype, (first, last, step) = walk.shape, sum_type(x), rows.my_rows(x, count, walk)
    room = tile.Descriptor(tile.local_memory(_ROOM, dtype), None, None, _ROOM // step)

    @tile.function
    def write(row: Index, col: Index) -> None:
        if row >= first:
            tile.store(out, row, col, tile.load(room, 0, col, shape) * share, walk.hints)

    def exchange(col: Index) -> Any:
        tile.prefetch(x, row + step, col, shape)
        write(row - step, col)
        tile.store(room, 0, col, result := powers(col))
        return result

    share = tile.zeros((step, 1), dtype)
    for row in range(first, last, step):
        powers = _powers(x, row, shape, scale, flipped)
        share = 1 / rows.row_sum(x.shape[1], shape, dtype, exchange)
    for col in range(0, x.shape[1], shape[1]):
        write(first + (last - first - 1) // step * step, col)


@tile.kernel
def _backward(dy: Any, y: Any, dx: Any, scale: float, share: int, walk: rows.Walk) -> None:
    shape, length, dtype = walk.shape, y.shape[1], sum_type(dy, y)
    for row in range(*rows.my_rows(y, share, walk)):
        mean = rows.row_sum(
            length, shape, dtype, lambda col: tile.load(dy, row, col, shape) * tile.load(y, row, col, shape)
        )
        for col in range(0, length, shape[1]):
            tile.prefetch(dy, row + shape[0], col, shape)
            tile.prefetch(y, row + shape[0], col, shape)
            slope = (tile.load(dy, row, col, shape) - mean) * tile.load(y, row, col, shape)
            tile.store(dx, row, col, slope * scale, walk.hints)


def softmax(x: Any, axis: int = -1, *, scale: float = 1.0) -> Any:
    """The softmax of `scale * x` along an axis."""
    arrays, scale = Arrays(x=x), real(scale, "scale")
    axis, out = normalize_axis_index(as_integer(axis, "axis"), x.ndim, "axis"), arrays.empty(x.shape, x.dtype)
    if x.size:
        groups, share, walk = rows.plan(result := as_rows(out, axis), arrays.target)
        fits = arrays.target.is_cpu and x.shape[axis] * walk.shape[0] <= _ROOM
        (_pipelined if fits else _plain)[groups](as_rows(x, axis), result, scale, scale < 0, share, walk)
    return out


def softmax_backward(dy: Any, y: Any, axis: int = -1, *, scale: float = 1.0) -> Any:
    """The gradient by x, from the gradient `dy` by `y = softmax(x, axis, scale=scale)`."""
    arrays, scale = Arrays(dy=dy, y=y), real(scale, "scale")
    arrays.expect("y", dy.shape)
    axis, dx = normalize_axis_index(as_integer(axis, "axis"), y.ndim, "axis"), arrays.empty(y.shape, common_type(dy, y))
    if y.size:
        groups, share, walk = rows.plan(result := as_rows(dx, axis), arrays.target)
        _backward[groups](as_rows(dy, axis), as_rows(y, axis), result, scale, share, walk)
    return dx
