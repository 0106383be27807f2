"""Loaders and a writer for weights that were laid out beforehand."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

from xetile import tile
from xetile.group.operands import Batch
from xetile.hardware import dtypes
from xetile.hardware.dtypes import DType
from xetile.tile import Index, Shape, Tile

GRANULE = 32  # K is padded with zeros to a multiple of this, and is cut only at such multiples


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
        return words if self.share == 1 else tile.from_vnni(words, self.dtype)

    def prefetch(self, row: Index, col: Index, shape: Shape) -> None:
        self.words.prefetch(row // self.share, col, (-(-shape[0] // self.share), shape[1]))

    def store(self, row: Index, col: Index, x: Tile) -> None:
        self.words.store(row // self.share, col, x if self.share == 1 else tile.to_vnni(x))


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

    def load(self, row: Index, col: Index, shape: Shape) -> Tile:
        words, bits, half = self._words(row, col, shape), 32 // self.share, self.share // 2
        halves = words, words >> 16  # a level is masked where it lies, and its scale makes up for the place
        run, rows = math.gcd(self.scales.size, shape[0], GRANULE), []
        for top in range(0, shape[0], run):
            scale = self.scales.load(row + top, col, shape[1])
            zero = self.zeros.load(row + top, col, shape[1]) if isinstance(self.zeros, Groups) else self.zeros
            scales, offset = [scale * 2.0 ** (-bits * place) for place in range(half)], scale * -zero
            for word, index in (divmod(k, self.share) for k in range(top, top + run)):
                level = halves[index // half][word : word + 1] & (2**bits - 1) << bits * (index % half)
                rows.append(tile.multiply_add(level.astype(dtypes.float32), scales[index % half], offset))
        return tile.concatenate_rows(rows).astype(self.dtype)

    def store(self, row: Index, col: Index, x: Tile) -> None:
        """Takes levels, as 32-bit integers."""
        parts: Any = (x[index :: self.share] << 32 // self.share * index for index in range(self.share))
        self.words.store(row // self.share, col, sum(parts))  # type: ignore[arg-type]
