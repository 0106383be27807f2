"""Cumulative sums, and the places of a tile's extremes."""

from typing import Any

from xetile.base import dtypes
from xetile.base.checks import in_range
from xetile.compiler.context import emitter
from xetile.compiler.group_tiles import GroupTile
from xetile.compiler.operations import indices, where
from xetile.compiler.values import Tile, as_tile, indices_of_lanes
from xetile.tile.shaping import concatenate_columns, concatenate_rows, reduce


def _moved_right(x: Tile, count: int) -> Tile:
    """Within a register."""
    return Tile(x.shape, x.dtype, lambda row, _: emitter().permute(x(row, 0), -count, 1))


def cumsum(x: Tile, axis: int) -> Tile:
    """The sums so far down each column (axis 0) or along each row (axis 1), in the type that `reduce` sums in."""
    x, emit = as_tile(x, "x"), emitter()
    if x.dtype.itemsize < 4:
        x = x.astype(dtypes.float32 if dtypes.is_float(x.dtype) else dtypes.int32)
    parts: list[Tile] = []
    if in_range(axis, "axis", -2, 1) % 2 == 0:
        for row in range(x.shape[0]):
            emit.touch(total := parts[-1] + x[row] if parts else x[row])
            parts.append(total)
        return concatenate_rows(parts)
    for left in range(0, x.shape[1], emit.target.width):
        part = x[:, left : left + emit.target.width]
        for step in (1 << bit for bit in range((part.shape[1] - 1).bit_length())):
            part = where(indices_of_lanes()[:, : part.shape[1]] >= step, part + _moved_right(part, step), part)
        emit.touch(total := part + parts[-1][:, -1] if parts else part)
        parts.append(total)
    return concatenate_columns(parts)


def _first(x: Any, op: str, axis: Any) -> Any:
    extreme = reduce(x, op, axis)
    places = GroupTile.indices(x.shape, axis % 2) if isinstance(x, GroupTile) else indices(x.shape)[axis]
    return reduce(where((x == extreme) | (x != x), places, x.shape[axis]), "min", axis)


def argmax(x: Any, axis: int) -> Any:
    """Where each column's (axis 0) or row's (axis 1) first greatest element is, or its first NaN. The axis stays."""
    return _first(x, "max", axis)


def argmin(x: Any, axis: int) -> Any:
    """As `argmax`, for the least."""
    return _first(x, "min", axis)
