"""Atomic updates of a tile of a surface."""

from typing import Any

from xetile.base import dtypes
from xetile.compiler.descriptors import Descriptor
from xetile.compiler.operations import indices
from xetile.compiler.values import Index, Shape, Tile, as_shape, broadcast_shape, full
from xetile.tile.elements import atomic_scatter
from xetile.tile.memory import as_surface
from xetile.tile.shaping import concatenate_rows
from xetile.tile.surfaces.indexing import below


def atomic_update(
    op: Any, surface: Any, row: Index, col: Index, *operands: Any, shape: Shape | None = None, hints: Any = None
) -> Tile:
    """`atomic` on each element of the tile at (row, col). It gives their old values, and zero outside.

    The operands are tiles or numbers. `shape` is needed only where none is a tile.
    """
    surface, tiles = as_surface(surface, row, col), [x for x in operands if isinstance(x, Tile)]
    shape = broadcast_shape(tiles) if tiles and shape is None else as_shape(shape)
    values = [full(shape, x, surface.dtype) for x in operands]
    if not isinstance(surface, Descriptor):
        rows = enumerate(surface.places(row, col, shape))
        return concatenate_rows([atomic_scatter(op, *at, *(x[i] for x in values), hints=hints) for i, at in rows])
    i, j = indices(shape)
    i, j, inside = i + (row + surface.row_offset), j + (col + surface.col_offset), full(shape, True)
    for index, extent in (i, surface.rows), (j, surface.cols):
        inside = inside if extent is None else inside & below(index, extent)
    offsets = i.astype(dtypes.int64) * surface.row_stride + j.astype(dtypes.int64) * surface.col_stride
    return atomic_scatter(op, surface.base, offsets, inside, *values, hints=hints)
