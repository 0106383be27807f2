"""The operations that move tiles to and from memory. A surface is a descriptor or a view."""

from typing import Any

from xetile.base import dtypes
from xetile.base.checks import in_range
from xetile.compiler.context import emitter
from xetile.compiler.descriptors import Descriptor, Pointer
from xetile.compiler.hints import checked_hints
from xetile.compiler.values import Index, Shape, Tile, as_index, as_shape, as_tile, zeros
from xetile.compiler.windows import Window
from xetile.hardware.tdescriptor import LiveDescriptor, TDescriptor, as_descriptor
from xetile.layout.views import NullTensorView, TensorView
from xetile.tile.elements import writable
from xetile.tile.surfaces.box_maps import BoxMap, MapSurface
from xetile.tile.surfaces.mapped import Mapped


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


def store(surface: Any, row: Index = None, col: Index = None, x: Any = None, hints: Any = None) -> None:
    """Stores `x`, converted to the surface's type, and drops what is outside. A view applies its operation.

    `store(desc, x)` stores the block that a `TDescriptor` describes.
    """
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
