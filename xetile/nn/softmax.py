"""Softmax, forward and backward."""

import math
from typing import Any

from numpy.lib.array_utils import normalize_axis_index

from xetile import tile
from xetile.hardware.arguments import as_integer
from xetile.nn import rows
from xetile.nn.arrays import Arrays, as_rows, common_type, real, sum_type
from xetile.tile import Index, Tile

LOG2_E = math.log2(math.e)


def greater(x: Tile, y: Tile) -> Any:
    """In one instruction. It may pass over a NaN, which then shows in the exponential."""
    return tile.where(x > y, x, y) if tile.target().is_cpu else tile.fmax(x, y)


@tile.function
def softmax_rows(x: Any, out: Any, row: Index, scale: Any, walk: rows.Walk, room: Any = None) -> None:
    """One tile's height of rows. `room` holds their exponentials; without it they are computed twice."""
    shape, length, dtype = walk.shape, x.shape[1], sum_type(x, out)

    def logits(col: Index) -> Any:
        return tile.load(x, row, col, shape).astype(dtype) * scale

    def powers(col: Index) -> Any:
        return tile.exp2((logits(col) - highest) * LOG2_E)

    def kept_powers(col: Index) -> Any:
        tile.prefetch(x, row + shape[0], col, shape)
        result = powers(col)
        if room is not None:
            tile.store(room, 0, col, result)
        return result

    lowest = tile.full(shape, -math.inf, dtype)
    highest = rows.fold(length, shape, lowest, lambda most, col, keep: greater(keep(logits(col), -math.inf), most))
    highest = tile.reduce(highest, "max", 1, skip_nan=not tile.target().is_cpu)
    share = 1 / rows.row_sum(length, shape, dtype, kept_powers)
    for col in range(0, length, shape[1]):
        tile.store(out, row, col, (powers(col) if room is None else tile.load(room, 0, col, shape)) * share, walk.hints)


@tile.kernel
def _forward(x: Any, out: Any, scale: float, share: int, walk: rows.Walk, longest: tile.Constant) -> None:
    room = None
    if longest:
        room = tile.Descriptor(tile.local_memory(walk.shape[0] * longest, sum_type(x, out)), None, None, longest)
    for row in range(*rows.my_rows(x, share, walk)):
        softmax_rows(x, out, row, scale, walk, room)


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
        longest = (1 << 14) // walk.shape[0] * arrays.target.is_cpu
        _forward[groups](as_rows(x, axis), result, scale, share, walk, longest * (x.shape[axis] <= longest))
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
