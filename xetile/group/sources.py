"""What a group tile comes from or goes to: a surface, or a loader or a writer of the kernel's own."""

from dataclasses import dataclass
from typing import Any

from xetile import tile
from xetile.compiler.context import emitter
from xetile.compiler.descriptors import is_constant
from xetile.tile import Descriptor, Index, Shape, Tile
from xetile.tile.memory import is_surface


def load_from(source: Any, row: Index, col: Index, shape: Shape, hints: Any = None) -> Tile:
    if is_surface(source):
        return tile.load(source, row, col, shape, hints)
    x = source.load(row, col, shape)
    if not isinstance(x, Tile) or x.shape != shape or x.dtype != source.dtype:
        raise TypeError(f"a loader gave {x!r} where a {shape} tile of its dtype, {source.dtype}, was asked for")
    return x


def prefetch_from(source: Any, row: Index, col: Index, shape: Shape, hints: Any = ("cached", "cached")) -> None:
    if is_surface(source):
        if not source.base.is_local:
            tile.prefetch(source, row, col, shape, hints)
    elif hasattr(source, "prefetch"):
        source.prefetch(row, col, shape)


def load_part(source: Any, row: Index, col: Index, shape: Shape, hints: Any) -> Tile:
    """A sub-group's part of a group tile."""
    x = emitter().group.get(source, row, col, shape, hints)
    return load_from(source, row, col, shape, hints) if x is None else x


def store_part(out: Any, row: Index, col: Index, x: Tile, hints: Any = None) -> None:
    if not is_surface(out):
        out.store(row, col, x)
    elif not emitter().group.put(out, row, col, x, hints):
        tile.store(out, row, col, x, hints)


def is_column_major(source: Any) -> bool:
    return bool(getattr(source, "column_major", False))


def ends_of(source: Any) -> tuple[Index, Index]:
    """The rows and the columns that it has from its offsets on. None stands for an extent that is not known."""
    rows, cols = getattr(source, "shape", (None, None))
    if isinstance(source, Descriptor):
        ends = zip((rows, cols), (source.row_offset, source.col_offset), strict=True)
        rows, cols = (end if end is None or is_constant(at, 0) else end - at for end, at in ends)
    return rows, cols


def extents_in(source: Any, row: Index, col: Index, shape: Shape) -> tuple[Index, Index]:
    """How much of each axis of a tile exists. One of length 1 has no extent: if it is outside, the other's is 0."""
    left = [
        end if end is None or is_constant(at, 0) else end - at
        for end, at in zip(ends_of(source), (row, col), strict=True)
    ]
    for axis in (axis for axis in (0, 1) if shape[axis] == 1):
        if left[axis] is not None and shape[1 - axis] > 1:
            left[1 - axis] = tile.where(
                left[axis] > 0, shape[1 - axis] if left[1 - axis] is None else left[1 - axis], 0
            )
        left[axis] = None
    return left[0], left[1]


@dataclass(frozen=True)
class _Transposed:
    T: Any

    dtype = property(lambda self: self.T.dtype)
    column_major = property(lambda self: not is_column_major(self.T))
    shape = property(lambda self: ends_of(self.T)[::-1])

    def load(self, row: Index, col: Index, shape: Shape) -> Tile:
        return load_from(self.T, col, row, shape[::-1]).T

    def prefetch(self, row: Index, col: Index, shape: Shape) -> None:
        prefetch_from(self.T, col, row, shape[::-1])

    def store(self, row: Index, col: Index, x: Tile) -> None:
        self.T.store(col, row, x.T)

    def clipped(self, rows: Index, cols: Index) -> "_Transposed":
        return _Transposed(self.T.clipped(cols, rows))


def transposed(source: Any) -> Any:
    return source.T if hasattr(source, "T") else _Transposed(source)
