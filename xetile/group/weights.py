"""Loaders and a writer for weights that were laid out beforehand."""

import math
import operator
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, Self

from xetile import tile
from xetile.base import dtypes
from xetile.base.dtypes import DType
from xetile.core import Backend
from xetile.group.operands import Batch, Wrapped
from xetile.tile import Index, Shape, Tile
from xetile.tile.products import from_vnni, per_word, to_vnni
from xetile.tile.shaping import interleave_rows, row_sum

GRANULE = 32  # K is padded with zeros to a multiple of this, and is cut only at such multiples
_MANTISSA, _BIAS = 23, 127  # of float32


@dataclass(frozen=True)
class Paneled(ABC):
    """A matrix in panels of `width` columns, one after another."""

    base: Any
    width: Index
    height: Index
    last: Index  # panel
    rows: Index | None = None

    def strides(self) -> tuple[int, int] | None:
        """On the host: those of a row and of a column, if the panels are one strided matrix."""
        return None

    def cut(self, rows: Index | None) -> Self:
        return replace(self, rows=rows)

    def matrix(self, index: Index) -> Self:
        """Of several, one after another."""
        return replace(
            self, base=self.base + tile.scalar(index, dtypes.int64) * self.height * self.width * (self.last + 1)
        )

    @abstractmethod
    def pieces(self, col: Index, shape: Shape) -> list[tuple[tile.Descriptor, Index, Shape]]:
        """The parts of a tile, from left to right: each one's surface, its column there, and its shape."""

    @abstractmethod
    def prefetch(self, row: Index, col: Index, shape: Shape) -> None: ...

    def load(self, row: Index, col: Index, shape: Shape) -> Tile:
        parts = [tile.load(surface, row, at, part) for surface, at, part in self.pieces(col, shape)]
        return parts[0] if len(parts) == 1 else tile.concatenate_columns(parts)

    def store(self, row: Index, col: Index, x: Tile) -> None:
        ((surface, at, _),) = self.pieces(col, x.shape)
        tile.store(surface, row, at, x)


@dataclass(frozen=True)
class Packed:
    """A loader and a writer. With a `share` above 1, memory holds VNNI words."""

    words: Paneled
    dtype: DType
    share: int
    steps: tuple[Index, ...] | None  # in matrices, along each axis of the batch; None where there is one matrix

    column_major = False

    def _matrix(self, index: Index) -> Self:
        return replace(self, words=self.words.matrix(index))

    def index(self, batch: Batch) -> Index:
        """Of the matrix at this place in a product's batch."""
        return sum(map(operator.mul, batch, self.steps or ()))

    def at(self, batch: Batch, rows: Index | None, cols: Index | None) -> Self:
        own = self if self.steps is None else self._matrix(self.index(batch))
        return replace(own, words=own.words.cut(None if rows is None else (rows + self.share - 1) // self.share))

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
    index: Paneled | None = None  # in its first column, each row's group, where a group's rows do not lie together

    @property
    def run(self) -> int:
        """From each multiple of this, so many rows are in one group."""
        return math.gcd(self.size, GRANULE) if self.index is None else 1

    def matrix(self, index: Index) -> Self:
        return replace(self, values=self.values.matrix(index), index=self.index and self.index.matrix(index))

    def load(self, row: Index, col: Index, width: int) -> Tile:
        if self.index is None:
            group = tile.minimum(row // self.size, self.values.height - 1) if self.size else 0
        else:
            group = tile.item(self.index.cut(self.index.height).load(row, 0, (1, 1)))
        return self.values.cut(self.values.height).load(group, col, (1, width)).astype(dtypes.float32)


@dataclass(frozen=True)
class _Uniform(Groups):
    factor: float = 1

    def load(self, row: Index, col: Index, width: int) -> Tile:
        return tile.full((1, width), self.factor, dtypes.float32)


@dataclass(frozen=True)
class Column(Paneled):
    """One column, as a plain vector."""

    def pieces(self, col: Index, shape: Shape) -> list[tuple[tile.Descriptor, Index, Shape]]:
        return [(tile.Descriptor(self.base, self.rows, 1, 1), col, shape)]

    def prefetch(self, row: Index, col: Index, shape: Shape) -> None:
        """It is small."""


def _float4(codes: Tile) -> Tile:
    """e2m1. Its bits go into a float32's places, which makes its two subnormal numbers 0.5 and 0.75 at first."""
    size = ((codes & 7) + 2 * (_BIAS - 1) << _MANTISSA - 1).view(dtypes.float32)
    size = tile.where(size < 1, size * 2 - 1, size)
    value: Tile = (size.view(dtypes.int32) | codes >> 3 << 31).view(dtypes.float32)
    return value


@dataclass(frozen=True)
class Quantised(Packed):
    """Each word holds `share` codes of one column. An element is `(level - zero) * scale`."""

    scales: Groups
    zeros: Any  # Groups, or the one zero point of all
    floats: DType | None = None  # the type whose bits a code is; without one, it is an unsigned level itself

    bits = property(lambda self: 32 // self.share)

    @property
    def has_whole_zeros(self) -> bool:
        """Whether each zero point is a level. Those that were searched for are, and only they are held in 16 bits."""
        return not isinstance(self.zeros, Groups) or self.zeros.values.base.dtype.itemsize == 2

    def _matrix(self, index: Index) -> Self:
        zeros = self.zeros.matrix(index) if isinstance(self.zeros, Groups) else self.zeros
        return replace(super()._matrix(index), scales=self.scales.matrix(index), zeros=zeros)

    def unscaled(self, factor: float) -> Self:
        """With this in place of every scale."""
        return replace(self, scales=_Uniform(self.scales.values, self.scales.size, self.scales.index, factor))

    def codes(self, row: Index, col: Index, shape: Shape) -> Tile:
        words = self._words(row, col, shape)
        return interleave_rows(*(words >> at & 2**self.bits - 1 for at in range(0, 32, self.bits)))

    def floats_of(self, codes: Any) -> Tile:
        """The levels that are no integers."""
        return _float4(codes) if self.bits == 4 else codes.astype(dtypes.uint8).view(self.floats).astype(dtypes.float32)

    def _levels(self, row: Index, col: Index, shape: Shape) -> Tile:
        """An integer comes with 2**bits added. Moving it into that float's mantissa is cheaper than converting it."""
        if self.floats is not None:
            return self.floats_of(self.codes(row, col, shape))
        words, bits = self._words(row, col, shape), self.bits
        top, exponent = _MANTISSA - bits, _BIAS + bits << _MANTISSA
        moved = (words << top - at if at < top else words >> at - top for at in range(0, 32, bits))
        return interleave_rows(*((x & 2**bits - 1 << top | exponent).view(dtypes.float32) for x in moved))

    def scaling(self, row: Index, col: Index, width: int) -> tuple[Tile, Any]:
        """The scales and the zero points of a row."""
        zero = self.zeros.load(row, col, width) if isinstance(self.zeros, Groups) else self.zeros
        return self.scales.load(row, col, width), zero

    def nearest_level(self, zero: Any) -> Any:
        """A zero point may lie between the levels or beyond them. Taking this level off first cancels nothing."""
        if self.has_whole_zeros:
            return zero
        return tile.rint(tile.where(zero > 0, tile.where(zero < 2**self.bits - 1, zero, 2**self.bits - 1), 0))

    def _scaled(self, levels: Tile, scale: Tile, zero: Any) -> Any:
        """Adding the levels' bias to a zero point that is no integer rounds it, by enough to show in float32."""
        if self.floats is not None:
            return levels * scale
        biased = zero + 2**self.bits
        if self.has_whole_zeros or self.dtype.itemsize < 4 or self.scales.index is not None:
            return (levels - biased) * scale
        return tile.multiply_add(levels - biased, scale, (biased - 2**self.bits - zero) * scale)

    def load(self, row: Index, col: Index, shape: Shape) -> Tile:
        levels, run = self._levels(row, col, shape), math.gcd(self.scales.run, shape[0])
        tops = range(0, shape[0], run)
        parts = [self._scaled(levels[top : top + run], *self.scaling(row + top, col, shape[1])) for top in tops]
        return tile.concatenate_rows(parts).astype(self.dtype)

    def _levels_less(self, row: Index, col: Index, shape: Shape, level: Any) -> Tile:
        """Integer levels less this one, exactly.

        With all bits of the exponent set, one mask picks a field and also the exponent that makes its last place 1.
        """
        words, rows = self._words(row, col, shape), []
        for half in words, words >> 16:
            marked = half | 0xFF << _MANTISSA
            for at in range(0, 16, self.bits):
                mask = 2**self.bits - 1 << at | _BIAS + _MANTISSA - at << _MANTISSA
                rows.append((marked & mask).view(dtypes.float32) - (level + 2 ** (_MANTISSA - at)))
        return interleave_rows(*rows)

    def multiply(self, left: Tile, row: Index, col: Index, acc: Tile) -> Tile:
        """`acc + left @` the tile at (row, col). For a row or two, it scales the sums and not the levels.

        The zero level comes off the levels. Taken off the sums, it would cancel, and a large element spoil its row.
        """
        shape = left.shape[1], acc.shape[1]
        if left.shape[0] > 2 or not shape[0] == self.scales.run == GRANULE:
            return tile.mma(left, self.load(row, col, shape), acc)
        scale, zero = self.scaling(row, col, shape[1])
        level = self.nearest_level(zero)
        levels = self._levels_less(row, col, shape, level) if self.floats is None else self._levels(row, col, shape)
        sums = tile.mma(left, levels, tile.zeros(acc.shape, acc.dtype))
        if not self.has_whole_zeros:
            sums = tile.multiply_add(row_sum(left), level - zero, sums)
        result: Tile = tile.multiply_add(sums, scale, acc)
        return result

    def store(self, row: Index, col: Index, x: Tile) -> None:
        """Takes codes, as 32-bit integers."""
        parts: Any = (x[index :: self.share] << 32 // self.share * index for index in range(self.share))
        self.words.store(row // self.share, col, sum(parts))  # type: ignore[arg-type]


def word_share(target: Backend, dtype: DType) -> int:
    """How many rows of packed weights share a VNNI word: one, unless products take words or can widen them cheaply."""
    other, acc = (dtype, dtypes.float32) if dtypes.is_float(dtype) else (dtypes.uint8, dtypes.int32)
    kept = target.operand_types(dtypes.int8 if dtype == dtypes.uint8 else other, dtype, acc)[1] == dtype
    return per_word(dtype) if kept or dtype == dtypes.bfloat16 else 1


@dataclass(frozen=True)
class Codes(Wrapped):
    """Those of quantised weights, a byte for each."""

    source: Any
    dtype = dtypes.uint8

    def load(self, row: Index, col: Index, shape: Shape) -> Tile:
        codes: Tile = self.source.codes(row, col, shape).astype(self.dtype)
        return codes
