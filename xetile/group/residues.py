"""A float64 product as int8 ones, by the Chinese remainder theorem (Ozaki's second scheme).

Each row of A and each column of B is scaled by a power of two, and rounded to integers of up to 62 bits. Their product
is known exactly from its residues modulo sixteen small numbers, and each of those is an int8 product. So the only
errors are that first rounding, and a last one to float64.

The first costs an element of the product at most half the 1-norms of its row and its column. One more int8 product, of
the leading bits of the integers' sizes, gives a lower bound of `|A| @ |B|`, which must be 2**53 times that.

Both operands are seen with K along their rows.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

from xetile import group, tile
from xetile.base.dtypes import DType, float32, float64, int32, int64
from xetile.core import Backend
from xetile.group.dispatch import Grid
from xetile.group.operands import Batch, Loader, Matrix, Writer
from xetile.tile import Index, Shape, Tile
from xetile.tile.shaping import in_rows

MODULI = 256, 255, 253, 251, 247, 241, 239, 233, 229, 227, 223, 217, 211, 199, 197, 193  # pairwise coprime
DEEPEST = 1 << 14  # of K, so that a sum of residues' products stays within 2**28
TABLES = "the moduli", "their reciprocals", *(f"the weights of limb {limb}" for limb in (1, 2, 3))
ROWS, PER_WORD = 4, 4  # of a tile, and the bytes that are stored together

_WHOLE = math.prod(MODULI)
_NORM = 0.998 * math.sqrt(_WHOLE / 2)  # of a scaled row. By Cauchy and Schwarz, no sum then reaches half the whole.
_LEAST, _MOST = 2.0**-400, 2.0**400  # Between these sizes, no square or product is subnormal or overflows.
_TOLERANCE = 0.99 * 2.0**-53
_EXPONENT = 0x7FF << 52
_POINT = 38  # of a modulus's reciprocal
_SHORT, _LONG = 16, 42  # bits of the four limbs of an operand, and of the three of a result
_ROUNDING = 1.5 * 2**23  # a float32 that is added to it becomes an integer, in the lowest bits


def _centred(x: int, modulus: int) -> int:
    return (x + modulus // 2) % modulus - modulus // 2


def _long_limbs(x: int) -> list[float]:
    """The highest first. Each is so short that sixteen of them, times a byte each, add up exactly."""
    low = _centred(x, 1 << _LONG)
    middle = _centred((x - low) >> _LONG, 1 << _LONG)
    return [float((x - low - (middle << _LONG)) >> 2 * _LONG), float(middle), float(low)]


def _weight(modulus: int) -> int:
    """It is 1 modulo this number, and 0 modulo all the others."""
    others = _WHOLE // modulus
    return _centred(others * pow(others, -1, modulus), _WHOLE)


def leading_shift(depth: int) -> int:
    """It takes a typical integer of a row of this length to the middle of a byte's range."""
    return int(math.log2(_NORM / math.sqrt(depth) / 48))


def residue(x: Any, modulus: Any, reciprocal: Any) -> Any:
    """The one nearest to zero, of an int32 of less than 2**30 in size."""
    quotient = (x.astype(int64) * reciprocal + (1 << _POINT - 1)) >> _POINT
    return x - quotient.astype(int32) * modulus


def _table(x: tile.Pointer) -> tile.Descriptor:
    return tile.Descriptor(x, None, None, len(MODULI))


def list_moduli(*tables: tile.Pointer) -> None:
    """A kernel that fills the `TABLES`."""
    for place, modulus in enumerate(MODULI):
        weights = (_centred(1 << limb * _SHORT, modulus) for limb in (1, 2, 3))
        for table, value in zip(tables, (modulus, round((1 << _POINT) / modulus), *weights), strict=True):
            tile.store(_table(table), 0, place, tile.full((1, 1), value, int32))


def measuring_team(target: Backend) -> int:
    return min(8, target.max_sub_groups)


@tile.function
def measure(source: Loader, scales: Writer, needs: Writer, shift: Index, grid: Grid, blocks: Index) -> None:
    """A kernel that gives each row its scale, and its share of what the product of leading bits must reach.

    No product can reach that of a row with an element which is too large or too small.
    """
    batch, block = divmod(tile.group_id(), blocks)
    work, team = grid.work(batch, block, 0, 0, 0), measuring_team(tile.target())
    source, shape = source.at(work.batch, *work.extents), (ROWS, 2 * team * tile.target().width)
    squares = sizes = group.zeros(shape, float64, group.Layout((1, team)))
    for col in range(0, work.extents[1], shape[1]):
        size = abs(group.load(source, work.row, col, shape).astype(float64))
        squares = tile.multiply_add(size, size, squares)
        sizes += tile.where((size == 0) | ((size >= _LEAST) & (size <= _MOST)), size, math.inf)
    total, square = tile.reduce(sizes, "sum", 1), tile.reduce(squares, "sum", 1)
    scale = _NORM / tile.sqrt(tile.where((total > 0) & (total < math.inf), square, 1.0))
    scale = (scale.view(int64) & _EXPONENT).view(float64)
    unit = (tile.scalar(1, int64) << shift).astype(float64)
    need = tile.where(total > 0, total * scale * (0.5 / _TOLERANCE) / (unit * unit), -math.inf)
    for out, x in (scales, scale), (needs, need):
        tile.store(out.at(work.batch, work.extents[0], 1), work.row, 0, x)


def falls_short(bound: Any, down: Any, across: Any) -> Any:
    """The needs of an empty row and of an odd column add up to NaN."""
    return (~(bound >= down + across)).astype(int32)


def _plane(x: Matrix, number: Index, stride: Index) -> Matrix:
    return replace(x, base=x.base + number * stride)


@dataclass(frozen=True)
class Residues:
    """A writer of an operand's residues and leading bits, as int32 words.

    A word has one element from each quarter of a tile. That reorders K, but it does so alike for both operands. The
    rows of B's residues are dealt out in the same way, so the result's residues come in such words too.
    """

    planes: Matrix  # the first modulus's
    stride: Index  # to the next one's
    leading: Matrix
    scales: Loader
    shift: Index
    tables: tuple[Any, ...]  # that `list_moduli` has filled
    deals_rows: bool

    def at(self, batch: Batch, rows: Index, cols: Index) -> Self:
        planes, leading = (x.at(batch, rows, cols // PER_WORD) for x in (self.planes, self.leading))
        return replace(self, planes=planes, leading=leading, scales=self.scales.at(batch, rows, 1))

    def _rows_from(self, row: Index) -> tuple[Matrix, Index]:
        """A matrix in which a tile's rows are consecutive, and the first of them."""
        if not self.deals_rows:
            return self.planes, row
        planes, width = self.planes, tile.target().width
        quarter, place = divmod(row, width)
        base = planes.base + quarter % PER_WORD * planes.row_stride
        dealt = replace(planes, base=base, row_stride=PER_WORD * planes.row_stride, rows=None)
        return dealt, quarter // PER_WORD * width + place

    @tile.function
    def store(self, row: Index, col: Index, x: Tile) -> None:
        whole = tile.rint(in_rows(x).astype(float64) * self.scales.load(row, 0, (x.shape[0], 1))).astype(int64)
        self.leading.store(row, col // PER_WORD, _words(tile.minimum(abs(whole) >> self.shift, 127).astype(int32)))
        limbs, (planes, top) = _short_limbs(whole), self._rows_from(row)
        for number in tile.at_least_once(0, tile.scalar(len(MODULI))):
            facts = [tile.load(_table(x), 0, number, (1, 1)).astype(float32) for x in self.tables]
            _plane(planes, number, self.stride).store(top, col // PER_WORD, _words(_low_bytes(limbs, *facts)))

    def prefetch(self, row: Index, col: Index, shape: Shape) -> None:
        """Nothing is read but the scales."""


def _short_limbs(x: Tile) -> list[Any]:
    """The lowest first, and each as near to zero as it can be."""
    half = 1 << _SHORT - 1
    x += sum(half << limb * _SHORT for limb in range(3))
    limbs = [((x >> limb * _SHORT).astype(int32) & 2 * half - 1) - half for limb in range(3)]
    return [limb.astype(float32) for limb in (*limbs, (x >> 3 * _SHORT).astype(int32))]


def _low_bytes(limbs: list[Any], modulus: Any, reciprocal: Any, *weights: Any) -> Any:
    """Words whose lowest bytes are residues. All is exact in float32, which a GPU multiplies faster than integers."""
    x = limbs[0]
    for limb, weight in zip(limbs[1:], weights, strict=True):
        x = tile.multiply_add(limb, weight, x)
    quotient = tile.multiply_add(x, reciprocal * 2.0**-_POINT, _ROUNDING) - _ROUNDING
    return (tile.multiply_add(quotient, -modulus, x) + _ROUNDING).view(int32)


def _words(x: Tile) -> Any:
    width = x.shape[1] // PER_WORD
    return sum((x[:, place * width : (place + 1) * width] & 0xFF) << 8 * place for place in range(PER_WORD))


def _inverse(power: Tile) -> Any:
    return ((0x7FE << 52) - power.view(int64)).view(float64)


def _product(residues: list[Tile]) -> Any:
    """Of the scaled operands."""
    whole, base, limbs = _long_limbs(_WHOLE), 2.0**_LONG, [tile.zeros(residues[0].shape, float64)] * 3
    for x, weight in zip(residues, map(_weight, MODULI), strict=True):
        limbs = [tile.multiply_add(x, part, limb) for part, limb in zip(_long_limbs(weight), limbs, strict=True)]
    turns = tile.rint((limbs[0] + limbs[1] * (1 / base)) * (base**2 / _WHOLE))
    limbs = [tile.multiply_add(turns, -part, x) for x, part in zip(limbs, whole, strict=True)]
    for place in (2, 1):
        carry = tile.rint(limbs[place] * (1 / base))
        limbs[place], limbs[place - 1] = limbs[place] - carry * base, limbs[place - 1] + carry
    return limbs[0] * base**2 + (limbs[1] * base + limbs[2])


@dataclass(frozen=True)
class Recombined:
    """A loader of the product, from its residues. A result that float64 can hold comes out exact."""

    planes: Matrix
    stride: Index
    row_scales: Loader
    col_scales: Loader

    column_major = False

    @property
    def dtype(self) -> DType:
        return float64

    def at(self, batch: Batch, rows: Index | None, cols: Index | None) -> Self:
        down, across = self.row_scales.at(batch, rows, 1), self.col_scales.at(batch, 1, cols)
        return replace(self, planes=self.planes.at(batch, rows, None), row_scales=down, col_scales=across)

    def load(self, row: Index, col: Index, shape: Shape) -> Tile:
        """The tile has a column for each byte of a register."""
        planes = (_plane(self.planes, number, self.stride) for number in range(len(MODULI)))
        words = [x.load(row, col // PER_WORD, (shape[0], shape[1] // PER_WORD)) for x in planes]
        quarters = ([(x << bits >> 24).astype(float64) for x in words] for bits in (24, 16, 8, 0))
        total = tile.concatenate_columns(list(map(_product, quarters)))
        down, across = self.row_scales.load(row, 0, (shape[0], 1)), self.col_scales.load(0, col, (1, shape[1]))
        result: Tile = total * _inverse(down) * _inverse(across)
        return result

    def prefetch(self, row: Index, col: Index, shape: Shape) -> None:
        """The product has just left its residues in the caches."""
