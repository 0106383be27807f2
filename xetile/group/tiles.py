"""Making group tiles, and the operations that only they have. Those of `xetile.tile` take them too."""

from typing import Any

from xetile import tile
from xetile.base import dtypes
from xetile.base.checks import as_flag, in_range
from xetile.compiler.context import emitter
from xetile.compiler.group_tiles import GroupTile
from xetile.compiler.hints import checked_hints
from xetile.compiler.values import as_index, as_shape
from xetile.compiler.work_group import Load, Schedule, Site
from xetile.group.layouts import blocks_of
from xetile.group.sources import extents_in
from xetile.tile import Index, Scalar, Shape
from xetile.tile.memory import as_surface, is_surface
from xetile.tile.shaping import reduce_together


def _as_group_tile(x: Any) -> GroupTile:
    if not isinstance(x, GroupTile):
        raise TypeError(f"x is {x!r}, not a group tile; make one with group.load or group.full")
    return x


def as_source(source: Any, row: Index, col: Index) -> Any:
    """A surface, or a loader."""
    if is_surface(source) or not hasattr(source, "load"):
        return as_surface(source, row, col)
    as_index(row, "row"), as_index(col, "col")
    if not hasattr(source, "dtype"):
        raise TypeError(f"source is a {type(source).__name__} with no dtype; give a loader the type of its tiles")
    return source


def load(
    source: Any, row: Index, col: Index, shape: Shape, hints: Any = None, clip: bool = False, lasting: bool = False
) -> GroupTile:
    """The work-group's tile whose first element is at (row, col), zero outside.

    `source` is a surface or a loader. With `clip`, what lies beyond its last row or column is no part of the tile:
    reductions leave it out, and so does a store. `lasting` promises that its memory does not change while the tile is
    in use, so that a loop may load it again in place of keeping it in registers.
    """
    source, shape, work_group = as_source(source, row, col), as_shape(shape), emitter().group
    checked_hints("load", hints)
    work_group.check_together("group.load")
    extents = extents_in(source, row, col, shape) if as_flag(clip, "clip") else (None, None)
    place = Load(source, row, col, shape, hints, is_clipped=clip, is_lasting=as_flag(lasting, "lasting"))
    (x,) = work_group.take(work_group.open(Site((place,))))
    x.extents = x.notes["extents"] = extents
    return x


def full(shape: Shape, value: Any, dtype: Any = None, layout: Any = None) -> GroupTile:
    """A group tile of one number, or a group tile broadcast to `shape`. Without a `layout` it has the kernel's own."""
    shape = as_shape(shape)
    if isinstance(value, GroupTile):
        if any(size not in (1, wanted) for size, wanted in zip(value.shape, shape, strict=True)):
            raise ValueError(f"a tile of shape {value.shape} does not broadcast to {shape}")
        x = (value if dtype is None else value.astype(dtype)).spread(shape)
        return x if layout is None else x.laid_out(blocks_of(layout))
    number = tile.scalar(value, dtype)
    x = GroupTile(shape, number.dtype, lambda share: tile.full(share.local_shape(shape), number))
    x.layout, x.weak, x.is_zero = blocks_of(layout), number.weak, isinstance(value, int | float) and value == 0
    return x


def zeros(shape: Shape, dtype: Any = None, layout: Any = None) -> GroupTile:
    """A group tile of zeros, such as the sums that a product starts from."""
    return full(shape, 0.0, dtype, layout)


def indices(shape: Shape) -> tuple[GroupTile, GroupTile]:
    """Each element's row, as one column, and its column, as one row."""
    return GroupTile.indices(as_shape(shape), 0), GroupTile.indices(as_shape(shape), 1)


def fold(x: Any, op: Any, axis: int, skip_nan: bool = False) -> Any:
    """The part of `tile.reduce` that needs no exchange between lanes or sub-groups. It leaves a value for each bin.

    A loop can add such tiles up, and `tile.reduce` joins the bins once after it. A sub-group's tile has one bin.
    """
    return (
        reduce_together(x, op, axis, skip_nan, False)
        if isinstance(x, GroupTile)
        else tile.reduce(x, op, axis, skip_nan)
    )


def hold(x: GroupTile) -> GroupTile:
    """The same tile, worked out here and not where it is first used."""
    work_group = emitter().group
    work_group.check_together("group.hold")
    with work_group.using(_as_group_tile(x)):
        return work_group.hold(x)


def local_max(x: GroupTile) -> Scalar:
    """The greatest element, not counting NaN, in a band of rows that includes all of this sub-group's.

    It lets a branch skip work that no row of the band needs. That branch can only do arithmetic, and reduce rows.
    """
    work_group, x = emitter().group, _as_group_tile(x)
    work_group.check_together("group.local_max")
    x = x.astype(dtypes.int32 if x.dtype == dtypes.bool_ else dtypes.float32) if x.dtype.itemsize < 4 else x
    with work_group.using(x):
        greatest = work_group.local_max(x)
    work_group.uneven[id(greatest.register)] = "group.local_max", greatest
    return greatest


def prefetch(source: Any, row: Index, col: Index, shape: Shape, layout: Any = None) -> None:
    """Starts to bring a work-group's tile into the caches. It changes no result."""
    work_group = emitter().group
    source = source if hasattr(source, "prefetch") and not is_surface(source) else as_source(source, row, col)
    with work_group.using():
        work_group.prefetch(source, row, col, as_shape(shape), blocks_of(layout))


def schedule(persistent: bool | None = None, resident: int | None = None, turns: int = 1) -> None:
    """Says how `sm_90` is to run the work-groups of a kernel with group products. It changes no result.

    If they are `persistent`, one follows another on the same warps, whose loads run ahead into the next. A
    multiprocessor holds `resident` of them at once. With 2 `turns`, two take turns at their main loops.
    """
    emitter().group.schedule = Schedule(
        None if persistent is None else as_flag(persistent, "persistent"),
        None if resident is None else in_range(resident, "resident", 1, 32),
        in_range(turns, "turns", 1, 2),
    )
