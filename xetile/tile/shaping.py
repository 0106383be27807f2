"""Operations that move a tile's elements: joining, exchanging and reducing."""

import bisect
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, overload

import numpy as np

from xetile.base import dtypes
from xetile.base.checks import as_flag, in_range
from xetile.base.dtypes import DType
from xetile.compiler.context import emitter
from xetile.compiler.group_tiles import GroupTile
from xetile.compiler.operations import fmax, fmin, indices, maximum, minimum, where
from xetile.compiler.values import Fragment, Register, Scalar, Tile, as_tile, indices_of_lanes, joined, scalar
from xetile.hardware.enums import as_member, reduce_op

_COMBINE: dict[reduce_op, Callable[[Any, Any], Any]] = {
    reduce_op.sum: operator.add,
    reduce_op.prod: operator.mul,
    reduce_op.min: minimum,
    reduce_op.max: maximum,
}


def item(x: Any) -> Scalar:
    """The one element of a (1, 1) tile. That of a group tile goes through local memory, between two barriers."""
    if isinstance(x, GroupTile) and x.shape != (1, 1):
        raise ValueError(f"x has shape {x.shape}; reduce it to one element first")
    if isinstance(x, GroupTile):
        from xetile.tile.memory import passed_round

        return item(passed_round(x)).marked(x.weak)
    if as_tile(x, "x").shape != (1, 1):
        raise ValueError(f"x has shape {x.shape}; take one element first, as x[0, 0]")
    return Scalar(x.dtype, emitter().element(x, 0, 0)).marked(x.weak)


def _strengthened(tiles: Sequence[Tile]) -> Sequence[Tile]:
    """Weak tiles take the type of the others."""
    return [joined(x, *tiles) if as_tile(x, "each of tiles").weak else x for x in tiles]


def _alike(tiles: Sequence[Tile], axis: int) -> list[int]:
    """Where each tile starts along `axis`, and where the last ends."""
    kinds = {(x.shape[1 - axis], x.dtype) for x in tiles}
    if len(kinds) != 1:
        raise ValueError(
            f"tiles is {list(tiles)}; give one or more of one type, and with as many {('columns', 'rows')[axis]}"
        )
    return [0, *itertools.accumulate(x.shape[axis] for x in tiles)]


def _joined(tiles: Sequence[Tile], starts: list[int], axis: int, recipe: Callable[[int, int], Register]) -> Tile:
    """Where the tiles meet between fragments, it has theirs."""

    def fragment(at: Fragment) -> Register:
        which = bisect.bisect(starts, at[axis], hi=len(tiles)) - 1
        moved: dict[str, Any] = {at._fields[axis]: at[axis] - starts[which]}
        return tiles[which].fragment(at._replace(**moved))

    shape = (starts[-1], tiles[0].shape[1]) if axis == 0 else (tiles[0].shape[0], starts[-1])
    if any(start % 8 for start in starts):
        return Tile(shape, tiles[0].dtype, recipe)
    return Tile(shape, tiles[0].dtype, recipe, fragment).following(*tiles)


def in_rows(x: Tile) -> Tile:
    """The same tile with a column in each lane, and not in fragments, which a few rows would leave half empty."""
    return Tile(x.shape, x.dtype, x)


def interleave_rows(*tiles: Tile) -> Tile:
    """Row 0 of each tile, then row 1 of each, and so on."""
    (rows, cols), count = tiles[0].shape, len(tiles)
    return Tile((rows * count, cols), tiles[0].dtype, lambda row, block: tiles[row % count](row // count, block))


def concatenate_rows(tiles: Sequence[Tile]) -> Tile:
    """Tiles, one below another."""
    tiles = _strengthened(tiles)
    starts, rows = _alike(tiles, 0), [(x, row) for x in tiles for row in range(x.shape[0])]
    return _joined(tiles, starts, 0, lambda row, block: rows[row][0](rows[row][1], block))


def concatenate_columns(tiles: Sequence[Tile]) -> Tile:
    """Tiles, side by side."""
    tiles = _strengthened(tiles)
    starts, emit, width = _alike(tiles, 1), emitter(), emitter().target.width

    def recipe(row: int, block: int) -> Register:
        register, left = None, block * width
        for x, start in zip(tiles, starts, strict=False):
            for part, first in enumerate(range(start, start + x.shape[1], width)):
                if first < left + width and min(first + width, start + x.shape[1]) > left:
                    moved = x(row, part) if first == left else emit.permute(x(row, part), left - first, 1)
                    here = indices_of_lanes() >= first - left
                    register = moved if register is None else emit.math.select(here(0, 0), moved, register)
        return register

    return tiles[0] if len(tiles) == 1 else _joined(tiles, starts, 1, recipe)


def pad(x: Tile, rows: int, cols: int, fill: Any = 0) -> Tile:
    """`x` as the corner of a larger tile."""
    if x.shape == (rows, cols):
        return x
    fill = scalar(fill, x.dtype)

    def recipe(row: int, block: int) -> Register:
        return x(row, block) if row < x.shape[0] and block < x.blocks else emitter().splat(fill.register)

    grown = Tile((rows, cols), x.dtype, recipe)
    return grown if cols == x.shape[1] else where(indices((1, cols))[1] < x.shape[1], grown, fill)


def exchange_columns(x: Tile, mask: int) -> Tile:
    """Column j takes the place of column `j ^ mask`, within a register."""
    return Tile(x.shape, x.dtype, lambda row, block: emitter().exchange(x(row, block), mask))


def in_pairs(combine: Callable[[Any, Any], Any], items: list[Tile]) -> Tile:
    half = len(items) // 2
    return combine(in_pairs(combine, items[:half]), in_pairs(combine, items[half:])) if half else items[0]


def identity(op: reduce_op, dtype: DType) -> Any:
    """The value that a reduction ignores."""
    if op in (reduce_op.sum, reduce_op.prod):
        return int(op == reduce_op.prod)
    if dtype == dtypes.bool_:
        return op == reduce_op.min
    ends = (-math.inf, math.inf) if dtypes.is_float(dtype) else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return ends[op == reduce_op.min]


def combiner(op: reduce_op, dtype: DType, skip_nan: bool) -> Callable[[Any, Any], Any]:
    skipping = {reduce_op.min: fmin, reduce_op.max: fmax} if skip_nan and dtypes.is_float(dtype) else {}
    return skipping.get(op, _COMBINE[op])


def _by_lane(x: Tile, op: reduce_op, skip_nan: bool) -> Tile:
    """The registers of each row, combined."""
    width = emitter().target.width
    whole = pad(x, x.shape[0], x.blocks * width, identity(op, x.dtype))
    registers = [whole[:, left : left + width] for left in range(0, whole.shape[1], width)]
    return in_pairs(combiner(op, x.dtype, skip_nan), registers)


def _across_lanes(total: Tile, op: reduce_op, skip_nan: bool) -> Tile:
    combine = combiner(op, total.dtype, skip_nan)
    if combine in (fmin, fmax) and (extreme := emitter().lane_extreme(op)):
        return Tile((total.shape[0], 1), total.dtype, lambda row, _: extreme(total(row, 0)))
    for step in reversed(range(emitter().target.width.bit_length() - 1)):
        total = combine(total, exchange_columns(total, 1 << step))
    return Tile((total.shape[0], 1), total.dtype, total)


def fold_lanes(x: Tile, op: reduce_op, skip_nan: bool) -> Tile:
    """Along the rows, as far as each lane can go by itself. Only `finish_fold` can read such a column."""
    if not emitter().folds_by_lane:
        return reduce(x, op, 1, skip_nan)
    total = _by_lane(pad(x, x.shape[0], max(2, x.shape[1]), identity(op, x.dtype)), op, skip_nan)
    return Tile((x.shape[0], 1), total.dtype, total)


def finish_fold(x: Tile, op: reduce_op, skip_nan: bool) -> Tile:
    if not emitter().folds_by_lane:
        return x
    return _across_lanes(Tile((x.shape[0], emitter().target.width), x.dtype, x), op, skip_nan)


def reduce_together(x: GroupTile, op: Any, axis: int, skip_nan: bool, is_final: bool) -> GroupTile:
    op, axis, work_group = as_member(reduce_op, op, "op"), in_range(axis, "axis", -2, 1) % 2, emitter().group
    work_group.check_together("a reduction of a group tile", "group.local_max" if axis else "")
    if x.folded not in (None, axis) or (x.folded is not None and not is_final):
        raise TypeError(f"x is folded along axis {x.folded}; join its bins first, with tile.reduce along that axis")
    if x.dtype.itemsize < 4:
        x = x.astype(dtypes.float32 if dtypes.is_float(x.dtype) else dtypes.int32)
    with work_group.using(x):
        result = work_group.reduce(x, op, axis, as_flag(skip_nan, "skip_nan"), is_final).like(x)
    result.extents = (x.extents[0], None) if axis else (None, x.extents[1])
    result.folded = None if is_final else axis
    work_group.reductions += [axis] * is_final
    return result


@overload
def reduce(x: Tile, op: Any, axis: int, skip_nan: bool = False) -> Tile: ...
@overload
def reduce(x: GroupTile, op: Any, axis: int, skip_nan: bool = False) -> GroupTile: ...
def reduce(x: Any, op: Any, axis: int, skip_nan: bool = False) -> Any:
    """Each column's (axis 0) or row's (axis 1) sum, prod, min or max, with that axis kept.

    min and max give NaN if there is one, unless `skip_nan`, which is faster on Xe.
    """
    if isinstance(x, GroupTile):
        return reduce_together(x, op, axis, skip_nan, True)
    x, op, skip_nan = as_tile(x, "x"), as_member(reduce_op, op, "op"), as_flag(skip_nan, "skip_nan")
    if op in (reduce_op.sum, reduce_op.prod) and x.dtype.kind in "biu" and x.dtype.itemsize < 4:
        x = x.astype(dtypes.int32)
    if in_range(axis, "axis", -2, 1) % 2 == 0:
        return in_pairs(combiner(op, x.dtype, skip_nan), [x[row] for row in range(x.shape[0])])
    if x.shape[1] == 1:
        return x
    if x.in_fragments and x.shape[1] % 8 == 0 and x.dtype.itemsize >= 4:
        return emitter().reduce_fragments(x, combiner(op, x.dtype, skip_nan))
    return _across_lanes(_by_lane(x, op, skip_nan), op, skip_nan)


def row_sum(x: Tile) -> Tile:
    return reduce(x, reduce_op.sum, 1)
