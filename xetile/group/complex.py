"""A complex product as a real one, with no main loop of its own.

A and the result are read as real matrices whose columns alternate real and imaginary parts. Each row of B becomes two:
the row itself, and the row times i.
"""

from dataclasses import dataclass, replace
from typing import Self

from xetile import tile
from xetile.compiler.values import Value
from xetile.group.operands import Batch, Loader, Strided, Wrapped
from xetile.tile import Index, Shape, Tile
from xetile.tile.shaping import exchange_columns, interleave_rows


def is_imaginary(shape: Shape) -> Tile:
    odd: Tile = tile.indices(shape)[1] & 1
    return odd


def parts(x: Tile) -> tuple[Tile, Tile]:
    """The real and the imaginary parts, each in both columns of its element."""
    other, odd = exchange_columns(x, 1), is_imaginary(x.shape)
    return tile.where(odd, other, x), tile.where(odd, x, other)


def from_parts(like: Tile, real: Value | float, imaginary: Value | float) -> Tile:
    return tile.full(like.shape, tile.where(is_imaginary(like.shape), imaginary, real), like.dtype)


def times_i(x: Tile) -> Tile:
    swapped = exchange_columns(x, 1)
    result: Tile = tile.where(is_imaginary(x.shape), swapped, -swapped)
    return result


@dataclass(frozen=True)
class Pairs(Strided):
    """A loader and a writer of pairs at any strides. If `parts` is 1, memory holds real numbers alone."""

    parts: Index = 2
    column_major: bool = False

    def _places(self, row: Index, col: Index, shape: Shape) -> tuple[Tile, Tile]:
        i, j = tile.indices(shape)
        i, j = i + row, j + col
        inside = (j & 1) < self.parts
        for index, extent in (i, self.rows), (j, self.cols):
            inside = inside & (index < (2**31 - 1 if extent is None else extent))
        return i * self.row_stride + ((j >> 1) * self.col_stride + (j & 1)), inside

    def load(self, row: Index, col: Index, shape: Shape) -> Tile:
        return tile.gather(self.base, *self._places(row, col, shape))

    def prefetch(self, row: Index, col: Index, shape: Shape) -> None:
        """Scattered elements are left to the hardware's prefetcher."""

    def store(self, row: Index, col: Index, x: Tile) -> None:
        tile.scatter(self.base, *self._places(row, col, x.shape), x)


def conjugate(x: Tile) -> Tile:
    result: Tile = tile.where(is_imaginary(x.shape), -x, x)
    return result


@dataclass(frozen=True)
class Conjugated(Wrapped):
    def load(self, row: Index, col: Index, shape: Shape) -> Tile:
        return conjugate(self.source.load(row, col, shape))


@dataclass(frozen=True)
class Rotated(Wrapped):
    """B's loader, over a loader of its pairs."""

    def at(self, batch: Batch, rows: Index | None, cols: Index | None) -> Self:
        return super().at(batch, None if rows is None else rows // 2, cols)

    def load(self, row: Index, col: Index, shape: Shape) -> Tile:
        x = self.source.load(row // 2, col, (shape[0] // 2, shape[1]))
        turned = times_i(x)  # in float32, if x has 16 bits
        return interleave_rows(x.astype(turned.dtype), turned)

    def prefetch(self, row: Index, col: Index, shape: Shape) -> None:
        self.source.prefetch(row // 2, col, (-(-shape[0] // 2), shape[1]))


@dataclass(frozen=True)
class Joined(Wrapped):
    """A loader of `source + i * other`, or of the difference."""

    other: Loader
    subtracts: bool

    def at(self, batch: Batch, rows: Index | None, cols: Index | None) -> Self:
        return replace(super().at(batch, rows, cols), other=self.other.at(batch, rows, cols))

    def load(self, row: Index, col: Index, shape: Shape) -> Tile:
        x, y = self.source.load(row, col, shape), times_i(self.other.load(row, col, shape))
        result: Tile = x - y if self.subtracts else x + y
        return result
