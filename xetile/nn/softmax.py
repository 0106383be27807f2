"""Softmax, forward and backward."""

import math
from typing import Any

from numpy.lib.array_utils import normalize_axis_index

from xetile import tile
from xetile.base.checks import as_integer
from xetile.core.public import planned
from xetile.group.scores import LOG2_E, greater, sum_type
from xetile.nn import rows
from xetile.nn.arrays import Arrays, as_rows, common_type, real
from xetile.tile import Tile


def _highest(x: Any, these: rows.Rows, dtype: Any, flipped: bool) -> Tile:
    def step(most: Tile, at: rows.Piece) -> Any:
        logits = at.load(x).astype(dtype)
        return greater(at.keep(-logits if flipped else logits, -math.inf), most)

    most = these.fold(tile.full(these.walk.shape, -math.inf, dtype), step)
    most = tile.reduce(most, "max", 1, skip_nan=tile.target().habits.native_fmax)
    return -most if flipped else most


def softmax_rows(x: Any, out: Any, these: rows.Rows, scale: Any, flipped: bool, room: Any = None) -> None:
    """`flipped` says that `scale` is negative. With no `room` to keep them in, the exponentials are computed twice."""
    dtype, shape = sum_type(x, scale), these.walk.shape
    origin, factor = _highest(x, these, dtype, flipped), scale * LOG2_E

    def powers(at: rows.Piece) -> Any:
        return tile.exp2((at.load(x) - origin) * factor)

    def kept(at: rows.Piece) -> Any:
        at.prefetch_next(x)
        tile.store(room, 0, at.col, result := powers(at))
        return result

    share = 1 / these.sum(dtype, powers if room is None else kept)
    these.write(out, lambda at: (powers(at) if room is None else tile.load(room, 0, at.col, shape)) * share)


@tile.kernel
def _forward(x: Any, out: Any, scale: float, flipped: bool, fits: bool, share: int, walk: rows.Walk) -> None:
    size = tile.target().habits.kept_row
    room = tile.Descriptor(tile.local_memory(size, sum_type(x)), None, None, size // walk.shape[0]) if fits else None
    for row in range(*rows.my_rows(x, share, walk)):
        softmax_rows(x, out, rows.Rows(row, x.shape[1], walk), scale, flipped, room)


@tile.kernel
def _backward(dy: Any, y: Any, dx: Any, scale: float, share: int, walk: rows.Walk) -> None:
    def slope(at: rows.Piece) -> Any:
        at.prefetch_next(dy)
        at.prefetch_next(y)
        return (at.load(dy) - mean) * at.load(y) * scale

    for row in range(*rows.my_rows(y, share, walk)):
        these = rows.Rows(row, y.shape[1], walk)
        mean = these.sum(sum_type(dy, y), lambda at: at.load(dy) * at.load(y))
        these.write(dx, slope)


@planned
def softmax(x: Any, axis: int = -1, *, scale: float = 1.0, out: Any = None) -> Any:
    """The softmax of `scale * x` along an axis."""
    arrays, scale = Arrays(x=x), real(scale, "scale")
    (x,) = arrays.given
    axis, out = normalize_axis_index(as_integer(axis, "axis"), x.ndim, "axis"), arrays.result(x.shape, x.dtype, out)
    if x.size:
        groups, share, walk = rows.plan(result := as_rows(out, axis), arrays.target)
        fits = x.shape[axis] * walk.shape[0] <= arrays.target.habits.kept_row
        _forward[groups](as_rows(x, axis), result, scale, scale < 0, fits, share, walk)
    return arrays.wrap(out)


@planned
def softmax_backward(dy: Any, y: Any, axis: int = -1, *, scale: float = 1.0, out: Any = None) -> Any:
    """The gradient by x, from the gradient `dy` by `y = softmax(x, axis, scale=scale)`."""
    arrays, scale = Arrays(dy=dy, y=y), real(scale, "scale")
    dy, y = arrays.given
    arrays.expect("y", dy.shape)
    axis = normalize_axis_index(as_integer(axis, "axis"), y.ndim, "axis")
    dx = arrays.result(y.shape, common_type(dy, y), out)
    if y.size:
        groups, share, walk = rows.plan(result := as_rows(dx, axis), arrays.target)
        _backward[groups](as_rows(dy, axis), as_rows(y, axis), result, scale, share, walk)
    return arrays.wrap(dx)
