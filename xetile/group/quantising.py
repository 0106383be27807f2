"""Loaders that compute what quantised weights store: scales, zero points and levels."""

from dataclasses import dataclass, replace
from typing import Any, Self

from xetile import tile
from xetile.group.operands import Batch, Strided, Wrapped
from xetile.group.weights import Groups
from xetile.hardware import dtypes
from xetile.tile import Index, Shape, Tile


@dataclass(frozen=True)
class Padded(Wrapped):
    """A matrix of this size, with zeros around it however large a one is asked for."""

    rows: Index
    cols: Index

    def at(self, batch: Batch, rows: Index | None, cols: Index | None) -> Self:
        return replace(self, source=self.source.at(batch, self.rows, self.cols))


@dataclass(frozen=True)
class Shifted(Wrapped):
    by: Any

    def load(self, row: Index, col: Index, shape: Shape) -> Tile:
        x: Tile = self.source.load(row, col, shape).astype(self.by.dtype) + self.by
        return x


@dataclass(frozen=True)
class Ranges(Wrapped):
    """Row g is the scale, or the zero point, of group g of the source's rows."""

    size: Index
    rows: Index
    bits: int
    symmetric: bool
    gives_zeros: bool

    @tile.function
    def load(self, row: Index, col: Index, shape: Shape) -> Tile:
        low = high = self.source.load(row * self.size, col, shape).astype(dtypes.float32)
        for k in range(row * self.size, tile.minimum(self.rows - row * self.size, self.size) + row * self.size):
            x = self.source.load(k, col, shape).astype(dtypes.float32)
            low, high = tile.minimum(low, x), tile.maximum(high, x)
        reach, steps = tile.maximum(-low, high), 2**self.bits - 1
        scale = reach / (steps // 2) if self.symmetric else tile.where(low == high, reach, high / steps - low / steps)
        result: Tile = tile.where(scale == 0, 0, tile.rint(-low / scale)) if self.gives_zeros else scale
        return result


@dataclass(frozen=True)
class Levels(Wrapped):
    """The nearest level to each of the source's elements."""

    scales: Groups
    zeros: Any
    bits: int

    def load(self, row: Index, col: Index, shape: Shape) -> Tile:
        x, rows = self.source.load(row, col, shape), []
        for k in range(shape[0]):
            zero = self.zeros.load(row + k, col, shape[1]) if isinstance(self.zeros, Groups) else self.zeros
            ratio = x[k : k + 1] / self.scales.load(row + k, col, shape[1])
            level = tile.where(ratio == ratio, tile.rint(ratio), 0) + zero
            rows.append(tile.where(level > 0, tile.minimum(level, 2**self.bits - 1), 0).astype(dtypes.int32))
        return tile.concatenate_rows(rows)


@dataclass(frozen=True)
class Nibbles(Strided):
    """XeTLA's int4: each byte holds an even column in its low half, and the next column in its high half."""

    column_major = False

    def load(self, row: Index, col: Index, shape: Shape) -> Tile:
        i, j = tile.indices(shape)
        i, j = i + row, j + col
        pairs = tile.gather(
            self.base, i * self.row_stride + (j >> 1) * self.col_stride, (i < self.rows) & (j < self.cols)
        )
        nibbles: Tile = pairs.astype(dtypes.int32) >> (j & 1) * 4 & 15
        return nibbles

    def prefetch(self, row: Index, col: Index, shape: Shape) -> None:
        """They are read once."""
