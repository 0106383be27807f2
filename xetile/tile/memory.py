"""The operations that move tiles to and from memory. A surface is a descriptor or a view."""

from typing import Any

from xetile.base import dtypes
from xetile.base.checks import in_range
from xetile.compiler.context import emitter
from xetile.compiler.descriptors import Descriptor, Pointer
from xetile.compiler.group_tiles import GroupTile
from xetile.compiler.hints import checked_hints
from xetile.compiler.values import Index, Shape, Tile, as_index, as_shape, as_tile, zeros
from xetile.compiler.windows import Window
from xetile.hardware.tdescriptor import LiveDescriptor, TDescriptor, as_descriptor
from xetile.layout.views import NullTensorView, TensorView
from xetile.tile.elements import writable
from xetile.tile.surfaces.box_maps import BoxMap, MapSurface
from xetile.tile.surfaces.mapped import Mapped
from xetile.tile.sync import barrier, fence


def is_surface(x: Any) -> bool:
    return isinstance(x, Descriptor | Mapped)


def as_surface(surface: Any, row: Index, col: Index) -> Descriptor | Mapped:
    as_index(row, "row"), as_index(col, "col")
    if isinstance(surface, TensorView):
        surface = Mapped.of_view(surface)
    if isinstance(surface, BoxMap):
        raise TypeError("surface is an im2col or interleaved map, which is no matrix; copy a box with tile.load_box")
    if not isinstance(surface, Descriptor | Mapped):
        raise TypeError(f"surface is a {type(surface).__name__}; use an array argument, a view or a tile.Descriptor")
    if len(surface.shape) > 2:
        raise ValueError(f"surface has {len(surface.shape)} axes; index all but the last two, as in x[batch]")
    return surface


def _live(surface: Any, *place: Any) -> Any:
    """The kernel's tensor descriptor, if the surface is one."""
    if not isinstance(surface, TDescriptor | LiveDescriptor):
        return None
    if not isinstance(live := as_descriptor(surface), LiveDescriptor):
        raise TypeError("surface is a TDescriptor of the host's; make it with tdesc_of, and pass it as an argument")
    if any(x is not None for x in place):
        raise TypeError("a TDescriptor holds its own place and shape; pass none, and name `hints=`")
    return live


def load(surface: Any, row: Index = None, col: Index = None, shape: Any = None, hints: Any = None) -> Tile:
    """The tile whose first element is at (row, col), zero outside, or the block that a `TDescriptor` describes.

    `hints` is a pair of cache hints, for L1 and L2.
    """
    if live := _live(surface, row, col, shape):
        return as_tile(live.load(hints), "surface")
    if isinstance(surface, NullTensorView):
        return zeros(shape)
    surface, shape = as_surface(surface, row, col), as_shape(shape)
    checked = checked_hints("load", hints or surface.hints)
    if isinstance(surface, Mapped):
        return surface.hinted(hints).load(row, col, shape)
    x = emitter().load(Window.of(surface, row, col, shape, checked, loading=True))
    if isinstance(surface, MapSurface):
        _promote(surface, row, col, shape)
        return surface.delivered(x, row, col)
    return x


def _promote(surface: Descriptor, row: Index, col: Index, shape: Shape) -> None:
    """Prefetches what follows the tile in memory."""
    if surface.promotion and surface.column_major:
        _promote(surface.T, col, row, (shape[1], shape[0]))
    elif surface.promotion:
        beyond = shape[0], surface.promotion // surface.dtype.itemsize
        emitter().prefetch(
            Window.of(surface, row, col + shape[1], beyond, checked_hints("prefetch", ("uncached", "cached")))
        )


def _meet() -> None:
    fence(scope="group")
    barrier()


def _store_together(out: Any, row: Index, col: Index, x: GroupTile, hints: Any) -> None:
    """Where the kernel also loads group tiles from that memory, barriers keep the sub-groups' accesses in order."""
    work_group = emitter().group
    work_group.check_together("a store of a group tile")
    if isinstance(out, NullTensorView):
        return
    if is_surface(out) or not hasattr(out, "store"):
        writable((out := as_surface(out, row, col)).base)
        checked_hints("store", hints)
    as_index(row, "row"), as_index(col, "col")
    work_group.stores.append((out, row, col, x.check_whole("store").shape))
    is_ordered = is_surface(out) and work_group.rewrites(out)
    with work_group.using(x):
        if is_ordered:
            x = work_group.hold(x)
            _meet()
        work_group.store(out, row, col, x, hints)
    work_group.wrote()
    if is_ordered:
        _meet()


def passed_round(x: GroupTile) -> Tile:
    """Each sub-group's own copy of a small group tile."""
    room = Descriptor(local_memory(x.shape[0] * x.shape[1], x.dtype), None, None, x.shape[1])
    emitter().group.check_together("tile.item of a group tile")
    barrier()
    with emitter().group.using(x.check_whole("take an item of")):
        emitter().group.store(room, 0, 0, x, None)
    barrier()
    return load(room, 0, 0, x.shape)


def store(surface: Any, row: Index = None, col: Index = None, x: Any = None, hints: Any = None) -> None:
    """Stores `x`, converted to the surface's type, and drops what is outside. A view applies its operation.

    `store(desc, x)` stores the block that a `TDescriptor` describes. A group tile may also go to a writer.
    """
    if isinstance(x, GroupTile):
        _store_together(surface, row, col, x, hints)
        return
    if live := _live(surface, col, None if x is None else row):
        live.store(row if x is None else x, hints)
        return
    if isinstance(surface, NullTensorView):
        return
    surface, x = as_surface(surface, row, col), as_tile(x, "x")
    writable(surface.base)
    if isinstance(surface, Mapped):
        surface.hinted(hints).store(row, col, x)
    else:
        checked = checked_hints("store", hints or surface.hints)
        emitter().store(Window.of(surface, row, col, x.shape, checked), x.astype(surface.dtype))
        emitter().memory_changed()


def prefetch(
    surface: Any, row: Index = None, col: Index = None, shape: Any = None, hints: Any = ("cached", "cached")
) -> None:
    """Starts to bring a tile into the caches. It changes no result."""
    if live := _live(surface, row, col, shape):
        live.prefetch(hints)
        return
    if isinstance(surface, NullTensorView):
        return
    surface, shape, checked = as_surface(surface, row, col), as_shape(shape), checked_hints("prefetch", hints)
    if isinstance(surface, Mapped):
        surface.prefetch(row, col, shape)
    else:
        emitter().prefetch(Window.of(surface, row, col, shape, checked))
        _promote(surface, row, col, shape)


def local_memory(count: int, dtype: Any) -> Pointer:
    """`count` elements that a work-group's sub-groups share."""
    count, dtype = in_range(count, "count", 1, 2**31), dtypes.as_real(dtype, "dtype")
    return Pointer(dtype, emitter().local_memory(count, dtype), count=count)


def local_matrix(shape: Shape, dtype: Any) -> Descriptor:
    """A row-major matrix in local memory."""
    rows, cols = as_shape(shape)
    return Descriptor(emitter().local_matrix(local_memory(rows * cols, dtype), (rows, cols)), rows, cols, cols)
