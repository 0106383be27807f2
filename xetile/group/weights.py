"""Loaders and a writer for weights that were laid out beforehand."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

from xetile import tile
from xetile.group.operands import Batch
from xetile.hardware import dtypes
from xetile.hardware.dtypes import DType
from xetile.tile import Index, Shape, Tile
from xetile.tile.products import from_vnni, to_vnni
from xetile.tile.shaping import interleave_rows, row_sum

GRANULE = 32  # K is padded with zeros to a multiple of this, and is cut only at such multiples
_MANTISSA, _BIAS = 23, 127  # of float32


@dataclass(frozen=True)
class Paneled:
    """A matrix in panels of `width` columns. Xe has one panel. The CPU checks no edge: it stays within the padding."""

    base: Any
    width: Index
    height: Index
    last: Index  # panel
    rows: Index | None = None

    def cut(self, rows: Index | None) -> Self:
        return replace(self, rows=rows)

    def _pieces(self, col: Index, shape: Shape) -> list[tuple[tile.Descriptor, Index, Shape]]:
        if not tile.target().is_cpu:
            cols = None if self.rows is None else self.width
            return [
                (
                    tile.Descriptor(self.base, self.rows, cols, self.width, blocks=self.base.dtype.itemsize < 8),
                    col,
                    shape,
                )
            ]
        lanes = tile.target().width
        places = (divmod(col + left, self.width) for left in range(0, shape[1], lanes))
        starts = ((self.base + tile.minimum(panel, self.last) * self.height * self.width, at) for panel, at in places)
        return [(tile.Descriptor(start, None, None, self.width), at, (shape[0], lanes)) for start, at in starts]

    def load(self, row: Index, col: Index, shape: Shape) -> Tile:
        parts = [tile.load(surface, row, at, part) for surface, at, part in self._pieces(col, shape)]
        return parts[0] if len(parts) == 1 else tile.concatenate_columns(parts)

    def prefetch(self, row: Index, col: Index, shape: Shape) -> None:
        if not tile.target().is_cpu:
            tile.prefetch(self._pieces(col, shape)[0][0], row, col, shape)
            return
        for surface, _, _ in self._pieces(col, shape)[:: self.width // tile.target().width]:
            tile.prefetch(surface, row, 0, (1, shape[0] * self.width))  # a panel's rows follow one another

    def store(self, row: Index, col: Index, x: Tile) -> None:
        ((surface, at, _),) = self._pieces(col, x.shape)
        tile.store(surface, row, at, x)


@dataclass(frozen=True)
class Packed:
    """A loader and a writer. With a `share` above 1, memory holds VNNI words."""

    words: Paneled
    dtype: DType
    share: int

    column_major = False

    def at(self, batch: Batch, rows: Index | None, cols: Index | None) -> Self:
        return replace(self, words=self.words.cut(None if rows is None else (rows + self.share - 1) // self.share))

    def _words(self, row: Index, col: Index, shape: Shape) -> Tile:
        return self.words.load(row // self.share, col, (shape[0] // self.share, shape[1]))

    def load(self, row: Index, col: Index, shape: Shape) -> Tile:
        words = self._words(row, col, shape)
        return words if self.share == 1 else from_vnni(words, self.dtype)

    def prefetch(self, row: Index, col: Index, shape: Shape) -> None:
        self.words.prefetch(row // self.share, col, (-(-shape[0] // self.share), shape[1]))

    def store(self, row: Index, col: Index, x: Tile) -> None:
        self.words.store(row // self.share, col, x if self.share == 1 else to_vnni(x))


@dataclass(frozen=True)
class Groups:
    """A value for each column and each group of `size` rows; with a size of 0, for each column."""

    values: Paneled
    size: int

    def load(self, row: Index, col: Index, width: int) -> Tile:
        group = tile.minimum(row // self.size, self.values.height - 1) if self.size else 0
        return self.values.cut(self.values.height).load(group, col, (1, width))


@dataclass(frozen=True)
class Quantised(Packed):
    """Each word holds `share` unsigned levels of one column. An element is `(level - zero) * scale`."""

    scales: Groups
    zeros: Any  # Groups, or the one zero point of all

    def _levels(self, row: Index, col: Index, shape: Shape) -> Tile:
        """Each level plus 2**bits. Moving it into that float's mantissa is cheaper than converting it."""
        words, bits = self._words(row, col, shape), 32 // self.share
        top, exponent = _MANTISSA - bits, _BIAS + bits << _MANTISSA
        moved = (words << top - at if at < top else words >> at - top for at in range(0, 32, bits))
        return interleave_rows(*((x & 2**bits - 1 << top | exponent).view(dtypes.float32) for x in moved))

    def _scaling(self, row: Index, col: Index, width: int) -> tuple[Tile, Any]:
        zero = self.zeros.load(row, col, width) if isinstance(self.zeros, Groups) else self.zeros
        return self.scales.load(row, col, width), zero + 2 ** (32 // self.share)

    def load(self, row: Index, col: Index, shape: Shape) -> Tile:
        levels, run, parts = self._levels(row, col, shape), math.gcd(self.scales.size, shape[0], GRANULE), []
        for top in range(0, shape[0], run):
            scale, zero = self._scaling(row + top, col, shape[1])
            parts.append((levels[top : top + run] - zero) * scale)
        return tile.concatenate_rows(parts).astype(self.dtype)

    def multiply(self, left: Tile, row: Index, col: Index, acc: Tile) -> Tile:
        """`acc + left @` the tile at (row, col). For a row or two, it scales the sums and not the levels."""
        shape = left.shape[1], acc.shape[1]
        if left.shape[0] > 2 or shape[0] != GRANULE or self.scales.size % GRANULE:
            return tile.mma(left, self.load(row, col, shape), acc)
        scale, zero = self._scaling(row, col, shape[1])
        sums = tile.mma(left, self._levels(row, col, shape), tile.zeros(acc.shape, acc.dtype))
        result: Tile = tile.multiply_add(sums - row_sum(left) * zero, scale, acc)
        return result

    def store(self, row: Index, col: Index, x: Tile) -> None:
        """Takes levels, as 32-bit integers."""
        parts: Any = (x[index :: self.share] << 32 // self.share * index for index in range(self.share))
        self.words.store(row // self.share, col, sum(parts))  # type: ignore[arg-type]
