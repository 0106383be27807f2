"""Wide parts of rows, by 1D block messages. Those check no bounds, so a part that meets an edge is gathered."""

from dataclasses import replace
from typing import Any

from xetile import tile
from xetile.base import dtypes
from xetile.compiler.context import emitter, source_line
from xetile.compiler.hints import checked_hints
from xetile.compiler.windows import Window
from xetile.tile import Descriptor, Index, Shape, Tile
from xetile.tile.surfaces.indexing import below

LEAST = 4  # registers of a row
_READ_ALIGNMENT, _WRITE_ALIGNMENT = 4, 16  # bytes


def serves(surface: Any, col: Index, shape: Shape, is_store: bool) -> bool:
    if type(surface) is not Descriptor or not surface.row_major or surface.dtype == dtypes.bool_:
        return False
    lanes, size = tile.target().lanes, surface.dtype.itemsize
    is_aligned = surface.run_at(col + surface.col_offset) * size >= (_WRITE_ALIGNMENT if is_store else _READ_ALIGNMENT)
    return is_aligned and surface.alignment >= 4 and shape[1] % (LEAST * lanes) == 0


def _is_inside(surface: Descriptor, row: Index, col: Index, shape: Shape) -> Any:
    is_inside: Any = True
    for at, size, end in zip((row + surface.row_offset, col + surface.col_offset), shape, surface.shape, strict=True):
        is_inside = is_inside & (end is None or below(at, tile.maximum(end - (size - 1), 0)))
    return is_inside


def _window(surface: Descriptor, row: Index, col: Index, shape: Shape, is_load: bool) -> Window:
    window = Window.of(surface, row, col, shape, checked_hints("load", None), is_load)
    return replace(window, line=source_line())


@tile.function
def load(surface: Descriptor, row: Index, col: Index, shape: Shape) -> Tile:
    emit: Any = emitter()
    if _is_inside(surface, row, col, shape):
        x: Tile = emit.memory.load_flat(_window(surface, row, col, shape, True))
    else:
        x = tile.load(surface, row, col, shape)
    return x


@tile.function
def store(surface: Descriptor, row: Index, col: Index, x: Tile) -> None:
    emit: Any = emitter()
    x = emit.settle(x.astype(surface.dtype))
    if _is_inside(surface, row, col, x.shape):
        emit.memory.store_flat(_window(surface, row, col, x.shape, False), x)
        emit.memory_changed()
    else:
        tile.store(surface, row, col, x)
