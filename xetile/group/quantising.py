"""Loaders that compute what quantised weights store: scales, zero points and levels."""

from dataclasses import dataclass, replace
from typing import Any, Self, cast

import ml_dtypes

from xetile import tile
from xetile.base import dtypes
from xetile.base.dtypes import DType
from xetile.group.operands import Batch, Changed, Strided, Wrapped
from xetile.group.weights import Quantised
from xetile.tile import Index, Shape, Tile

_SLACKS = -0.5, -0.25, 0, 0.25, 0.5  # levels by which a group's range may pass that of a grid
_TINY = 2.0**-120  # a group with no larger element becomes zeros in a search, as bfloat16 has no scale for it


@dataclass(frozen=True)
class Padded(Wrapped):
    """A matrix of this size, with zeros around it however large a one is asked for."""

    rows: Index
    cols: Index

    def at(self, batch: Batch, rows: Index | None, cols: Index | None) -> Self:
        return replace(self, source=self.source.at(batch, self.rows, self.cols))


@dataclass(frozen=True)
class Shifted(Changed):
    by: Any

    def changed(self, x: Any) -> Any:
        return x.astype(self.by.dtype) + self.by


@dataclass(frozen=True)
class Powers(Changed):
    """Of two, from e8m0: a byte that holds a float32's exponent."""

    def changed(self, x: Any) -> Any:
        x = x.astype(dtypes.int32)
        return (x << 23 | tile.where((x == 0) | (x == 255), 1 << 22, 0)).view(dtypes.float32)


@dataclass(frozen=True)
class Ranges(Wrapped):
    """Row g is the scale, or the zero point, of group g of the source's rows."""

    size: Index
    rows: Index
    bits: int
    symmetric: bool
    gives_zeros: bool
    greatest: float  # level, of a symmetric group

    @tile.function
    def load(self, row: Index, col: Index, shape: Shape) -> Tile:
        low = high = self.source.load(row * self.size, col, shape).astype(dtypes.float32)
        for k in range(row * self.size, tile.minimum(self.rows - row * self.size, self.size) + row * self.size):
            x = self.source.load(k, col, shape).astype(dtypes.float32)
            low, high = tile.minimum(low, x), tile.maximum(high, x)
        reach, steps = tile.maximum(-low, high), 2**self.bits - 1
        scale = reach / self.greatest if self.symmetric else tile.where(low == high, reach, high / steps - low / steps)
        result: Tile = tile.where(scale == 0, 0, tile.rint(-low / scale)) if self.gives_zeros else scale
        return result


@dataclass(frozen=True)
class Searched(Wrapped):
    """As `Ranges`, but of several grids it takes the one with the least error, in which large elements count more.

    Zero is always a level. A layer's largest inputs tend to meet weights near zero, whose errors they would magnify.
    """

    size: Index
    rows: Index
    bits: int
    symmetric: bool
    gives_zeros: bool

    def _element(self, k: Index, col: Index, shape: Shape) -> Tile:
        return self.source.load(k, col, shape).astype(dtypes.float32)

    def _grids(self, low: Any, high: Any) -> tuple[Any, Any]:
        """Each has a row: its levels for each unit of an element, and its zero point."""
        steps, half = 2**self.bits - 1, 2 ** (self.bits - 1)
        if self.symmetric:  # the largest element gets the side that has one more level
            sign = tile.where(high > -low, -1.0, 1.0)
            return tile.concatenate_rows([sign * (half - 0.5 + x) for x in (-1, -0.75, *_SLACKS, 0.75, 1)]), half
        width = tile.where(high > low, high - low, 1)
        grids = [((steps + x) / width, x / 2 + side) for x in _SLACKS for side in (-0.5, 0.5)]
        zeros = [tile.minimum(tile.maximum(tile.rint(-low * each - shift), 0), steps) for each, shift in grids]
        return tile.concatenate_rows([each for each, _ in grids]), tile.concatenate_rows(zeros)

    @tile.function
    def load(self, row: Index, col: Index, shape: Shape) -> Tile:
        """A grid's scale is the one that fits its levels best, by least squares."""
        start, count = row * self.size, tile.minimum(self.rows - row * self.size, self.size)
        low = high = total = tile.zeros(shape)
        for k in range(start, start + count):
            x = self._element(k, col, shape)
            low, high, total = tile.minimum(low, x), tile.maximum(high, x), total + abs(x) / count
        reach = tile.maximum(-low, high)
        unit = tile.where(reach < _TINY, 0, 1 / reach)
        each, zeros = self._grids(low * unit, high * unit)
        products = squares = tile.zeros(each.shape)
        for k in range(start, start + count):
            x = self._element(k, col, shape) * unit
            level = tile.minimum(tile.maximum(tile.rint(x * each), -zeros), 2**self.bits - 1 - zeros)
            weighted = level * (abs(x) + total * unit)
            products, squares = products + weighted * x, squares + weighted * level
        scales = tile.where(squares == 0, 0, products / squares)
        gains, choices = scales * products, tile.full(each.shape, zeros) if self.gives_zeros else scales * reach
        best, result = gains[:1], choices[:1]
        for at in range(1, each.shape[0]):
            result = tile.where(gains[at : at + 1] > best, choices[at : at + 1], result)
            best = tile.maximum(best, gains[at : at + 1])
        found: Tile = result
        return found


def greatest_level(bits: int, floats: DType | None) -> float:
    return 2 ** (bits - 1) - 1 if floats is None else float(ml_dtypes.finfo(floats).max)


@dataclass(frozen=True)
class Levels(Wrapped):
    """The code of the nearest level to each of the source's elements, under the scales that `weights` has already."""

    weights: Quantised

    def at(self, batch: Batch, rows: Index | None, cols: Index | None) -> Self:
        return replace(super().at(batch, rows, cols), weights=self.weights.at(batch, rows, cols))

    def _code(self, ratio: Tile, zero: Any) -> Any:
        bits, floats = self.weights.bits, self.weights.floats
        ratio = tile.where(ratio == ratio, ratio, 0)
        if floats is not None:
            most = greatest_level(bits, floats)
            return tile.maximum(tile.minimum(ratio, most), -most).astype(floats).view(dtypes.uint8)
        level = tile.rint(ratio) + zero
        return tile.where(level > 0, tile.minimum(level, 2**bits - 1), 0)

    def load(self, row: Index, col: Index, shape: Shape) -> Tile:
        x, rows = self.source.load(row, col, shape), []
        for k in range(shape[0]):
            scale, zero = self.weights.scaling(row + k, col, shape[1])
            rows.append(self._code(x[k : k + 1] / scale, zero).astype(dtypes.int32))
        return tile.concatenate_rows(rows)


@dataclass(frozen=True)
class Fields(Strided):
    """A matrix that is stored in fewer elements than it has.

    With `bits`, a stored element holds `share` neighbours along `axis`. Neighbour i is in field i, counted from the
    lowest, or in field `order[i]`.
    """

    axis: int = 1
    share: int = 1
    bits: int = 0
    order: tuple[int, ...] = ()
    block: tuple[Index, Index] = (1, 1)  # all elements of such a block are one stored element
    added: int = 0  # to a stored element, with carries, before its fields are taken

    column_major = False

    def load(self, row: Index, col: Index, shape: Shape) -> Tile:
        i, j = (index + start for index, start in zip(tile.indices(shape), (row, col), strict=True))
        places = [i // self.block[0], j // self.block[1]]
        places[self.axis], part = divmod(places[self.axis], self.share)
        offsets = places[0] * self.row_stride + places[1] * self.col_stride
        x: Tile = tile.gather(self.base, offsets, (i < self.rows) & (j < self.cols))
        if not self.bits:
            return x
        place = sum(tile.where(part == at, to, 0) for at, to in enumerate(self.order)) if self.order else part
        return cast(Tile, x.astype(dtypes.int32) + self.added >> place * self.bits & 2**self.bits - 1)

    def prefetch(self, row: Index, col: Index, shape: Shape) -> None:
        """They are read once."""
