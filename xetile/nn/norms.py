"""Layer norm over the last axis, forward and backward."""

from typing import Any

from xetile import tile
from xetile.hardware.enums import reduce_op
from xetile.nn import reduction, rows
from xetile.nn.arrays import Arrays, as_rows, common_type, real, sum_type
from xetile.tile import Index, Shape


@tile.kernel
def _forward(
    x: Any, weight: Any, bias: Any, out: Any, means: Any, rstds: Any, eps: float, share: int, walk: rows.Walk
) -> None:
    shape, length, dtype = walk.shape, x.shape[1], sum_type(x, out)
    for row in range(*rows.my_rows(x, share, walk)):

        def square(col: Index) -> Any:
            tile.prefetch(x, row + shape[0], col, shape)
            return (tile.load(x, row, col, shape) - mean) ** 2

        mean = rows.row_sum(length, shape, dtype, lambda col: tile.load(x, row, col, shape)) / length
        rstd = 1 / tile.sqrt(rows.row_sum(length, shape, dtype, square) / length + eps)
        for col in range(0, length, shape[1]):
            y = (tile.load(x, row, col, shape) - mean) * rstd
            if weight is not None:
                y *= tile.load(weight, 0, col, (1, shape[1]))
            if bias is not None:
                y += tile.load(bias, 0, col, (1, shape[1]))
            tile.store(out, row, col, y, walk.hints)
        if means is not None:
            tile.store(means, row, 0, mean)
            tile.store(rstds, row, 0, rstd)


def _normalised(x: Any, means: Any, rstds: Any, row: Index, col: Index, shape: Shape) -> Any:
    mean, rstd = (tile.load(stats, row, 0, (shape[0], 1)) for stats in (means, rstds))
    return (tile.load(x, row, col, shape) - mean) * rstd


@tile.kernel
def _backward(dy: Any, x: Any, weight: Any, means: Any, rstds: Any, dx: Any, share: int, walk: rows.Walk) -> None:
    shape, length, dtype = walk.shape, x.shape[1], sum_type(dy, x, means)
    for row in range(*rows.my_rows(x, share, walk)):
        mean, rstd = (tile.load(stats, row, 0, (shape[0], 1)) for stats in (means, rstds))

        def terms(col: Index) -> tuple[Any, Any]:
            slope = tile.load(dy, row, col, shape).astype(dtype)
            slope = slope if weight is None else slope * tile.load(weight, 0, col, (1, shape[1]))
            return slope, (tile.load(x, row, col, shape) - mean) * rstd

        def add(sums: Any, col: Index, _keep: rows.Keep) -> Any:
            slope, normal = terms(col)  # beyond the row the slope is zero
            return sums[0] + slope, sums[1] + slope * normal

        sums = rows.fold(length, shape, (tile.zeros(shape, dtype), tile.zeros(shape, dtype)), add)
        level, tilt = (tile.reduce(total, "sum", 1) / length for total in sums)
        for col in range(0, length, shape[1]):
            tile.prefetch(dy, row + shape[0], col, shape)
            tile.prefetch(x, row + shape[0], col, shape)
            slope, normal = terms(col)
            tile.store(dx, row, col, (slope - level - normal * tilt) * rstd, walk.hints)


@tile.kernel
def _weight_gradient(dy: Any, x: Any, means: Any, rstds: Any, partials: Any, share: int) -> None:
    def term(row: Index, col: Index, shape: Shape) -> Any:
        return tile.load(dy, row, col, shape) * _normalised(x, means, rstds, row, col, shape)

    reduction.reduce_block(term, x.shape[0], share, partials, reduce_op.sum, partials.dtype)


def _check_rows(x: Any) -> None:
    if not x.ndim or not x.shape[-1]:
        raise ValueError(f"x has shape {x.shape}; it needs a last axis with at least one element")


def layer_norm(x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, *, return_stats: bool = False) -> Any:
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, in the type of `x`.

    With `return_stats` it gives `(y, mean, rstd)`, for `layer_norm_backward`. Those two have a last axis of 1.
    """
    arrays = Arrays(x=x, weight=weight, bias=bias)
    _check_rows(x)
    for name in "weight", "bias":
        arrays.expect(name, x.shape[-1:], optional=True)
    if (eps := real(eps, "eps")) < 0:
        raise ValueError(f"eps is {eps}; use 0 or more")
    out = arrays.empty(x.shape, x.dtype)
    stats = [arrays.empty((*x.shape[:-1], 1), sum_type(x)) for _ in range(2 * bool(return_stats))]
    if x.size:
        groups, share, walk = rows.plan(result := as_rows(out), arrays.target)
        means, rstds = map(as_rows, stats) if stats else (None, None)
        _forward[groups](as_rows(x), weight, bias, result, means, rstds, eps, share, walk)
    return (out, *stats) if stats else out


def layer_norm_backward(dy: Any, x: Any, mean: Any, rstd: Any, weight: Any = None) -> tuple[Any, Any, Any]:
    """The gradients by x, weight and bias, from the gradient `dy` by the result of `layer_norm`."""
    arrays = Arrays(x=x, dy=dy, mean=mean, rstd=rstd, weight=weight)
    _check_rows(x)
    for name, shape in ("dy", x.shape), ("mean", (*x.shape[:-1], 1)), ("rstd", (*x.shape[:-1], 1)):
        arrays.expect(name, shape)
    arrays.expect("weight", x.shape[-1:], optional=True)
    dtype = common_type(dy, x)
    dx, dweight = arrays.empty(x.shape, dtype), arrays.empty(x.shape[-1:], dtype)
    slopes, inputs, means, rstds, result = map(as_rows, (dy, x, mean, rstd, dx))
    if x.size:
        groups, share, walk = rows.plan(result, arrays.target)
        _backward[groups](slopes, inputs, weight, means, rstds, result, share, walk)
    grid, share = reduction.split(result.shape[0], dweight.size, arrays)
    partials = arrays.empty((grid[0], dweight.size), sum_type(dy, x))
    _weight_gradient[grid](slopes, inputs, means, rstds, partials, share)
    reduction.join(partials, dweight, reduce_op.sum, arrays)
    return dx, dweight, reduction.reduce_rows(dy)
