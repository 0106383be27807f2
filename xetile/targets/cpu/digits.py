"""The main loop for a row or two times quantised weights, where the processor has dot products of bytes.

Turning each level into a float would take longer than reading it. So the levels stay bytes, and each run of A's row
becomes 32-bit integers in units of its largest element, whose four digits in base 256 meet the levels one by one. The
zero point is taken off in integers too, so a run's sum is exact for those integers.

The integers leave out a residue: the last bits of elements far below the largest, and all of an infinity or a NaN.
Each tile bounds what the residues could add to it. Where that is more than float32's rounding, they are multiplied too.
"""

import math
from dataclasses import dataclass
from typing import Any

from xetile import tile
from xetile.base import dtypes
from xetile.core import Workload, cdiv
from xetile.group.operands import Loader, Writer
from xetile.group.weights import GRANULE, Quantised
from xetile.group.work import Slots, Work
from xetile.kernels.sums import power_of_two
from xetile.targets.cpu.loops import CpuLoop
from xetile.tile import Index, Tile
from xetile.tile.products import from_vnni
from xetile.tile.shaping import row_sum

DIGITS, FEW_ROWS = 4, 4
NOTES = 5  # for each run of a row, in the following order
_UNIT, _RESIDUE, _TOTAL, _LOW, _HIGH = range(NOTES)  # the last four are sums, and the last two are integers
_BALANCE = 0x808080  # turns three unsigned digits into signed ones
_HEADROOM = 1 + 2.0**-7  # keeps the balanced integers below 2**31
_SMALLEST, _LARGEST = 2.0**-96, 2.0**100  # between these, no unit is subnormal and no run's sum overflows
_TOLERANCE = 2.0**-21  # of the sum of the terms' magnitudes
_RESIDUE_STEP = 8  # whole words of any format


def run_of(work: Workload, target: Any) -> int:
    """The steps of K that share a unit and a scale; 0 if the product does not suit this loop."""
    coding, run = work.coding, math.gcd(work.coding.group, 128) if work.coding else 0
    suits = coding and coding.floats is None and run >= GRANULE and "int8" in target.dots and work.acc == dtypes.float32
    return run if suits and work.typical.m <= FEW_ROWS else 0


def _fitting(x: Tile) -> Any:
    return tile.where(abs(x) < _LARGEST, x, 0)


def _in_units(x: Tile, unit: Tile) -> tuple[Tile, Tile]:
    """The nearest whole numbers of units, as floats, and the residues. Both are exact."""
    whole = tile.rint(_fitting(x) * (1 / unit))
    return whole, x - whole * unit


def _exceeds(x: Tile, limit: Tile) -> tile.Scalar:
    """Whether any element does, or is NaN."""
    marks = tile.where(x <= limit, 0.0, 1.0)
    found: tile.Scalar = tile.item(row_sum(tile.reduce(marks, "sum", 0))) != 0
    return found


@dataclass(frozen=True)
class Digits(CpuLoop):
    """A `step` is a run. Of 4-bit weights, a word's even steps of K and its odd ones each make a word of bytes."""

    digits: Slots  # for each run, a row of bytes for each digit of each row of A
    notes: Slots  # for each run and each row
    ahead: int  # steps between a prefetch and its load

    def _digits(self, index: Index) -> tile.Descriptor:
        return tile.Descriptor(self.digits.mine + index * (self.shape[0] * DIGITS * self.step), None, None, self.step)

    def _notes(self, index: Index, note: int) -> tile.Descriptor:
        base = self.notes.mine + (index * NOTES + note) * self.shape[0]
        return tile.Descriptor(base.view(dtypes.int32) if note >= _LOW else base, None, None, 1)

    def _note(self, index: Index, note: int) -> Tile:
        return tile.load(self._notes(index, note), 0, 0, (self.shape[0], 1))

    @tile.function
    def _split(self, a: Loader, work: Work, row: Index, planes: int) -> None:
        for index in range(cdiv(work.k_end - work.k, self.step)):
            x = a.load(row, work.k + index * self.step, (self.shape[0], self.step)).astype(dtypes.float32)
            largest = tile.reduce(abs(_fitting(x)), "max", 1)
            unit = power_of_two(tile.maximum(largest * _HEADROOM, _SMALLEST)) * 2.0**-30
            whole, residues = _in_units(x, unit)
            integers = whole.astype(dtypes.int32)
            high = integers + (_BALANCE & 0xFFFF) >> 16
            sums = (row_sum(terms) for terms in (abs(residues), whole, integers - (high << 16), high))
            for note, value in enumerate((unit, *sums)):
                tile.store(self._notes(index, note), 0, 0, value)
            balanced = integers + _BALANCE ^ _BALANCE
            balanced = tile.concatenate_columns([balanced[:, at::planes] for at in range(planes)])
            for digit in range(DIGITS):
                tile.store(self._digits(index), digit * self.shape[0], 0, balanced >> 8 * digit)

    @tile.function
    def _sums(self, b: Quantised, index: Index, k: Index, k_end: Index, col: Index) -> Tile:
        """Of one run, for each digit."""
        (height, width), planes, digits = self.shape, 8 // b.bits, self._digits(index)
        left = tile.Descriptor(digits.base.view(dtypes.int32), None, None, 1, self.step // 4)
        sums = tile.zeros((DIGITS * height, width), dtypes.int32)
        for done in range(1) if self.step == GRANULE else tile.at_least_once(0, k_end - k, GRANULE):
            if self.ahead:
                b.prefetch(k + done + self.ahead * GRANULE, col, (GRANULE, width))
            words = b.words.load((k + done) // b.share, col, (GRANULE // b.share, width))
            for at in range(words.shape[0]):
                for plane in range(planes):
                    levels = words[at] if planes == 1 else words[at] >> 4 * plane & 0x0F0F0F0F
                    own = tile.load(left, done // b.share + (plane * self.step // 8 + at), 0, (1, DIGITS * height))
                    sums = tile.mma(from_vnni(own, dtypes.int8).T, from_vnni(levels, dtypes.uint8), sums)
        return sums

    def _run(self, b: Quantised, work: Work, index: Index, col: Index) -> tuple[Tile, Tile]:
        """The integers of a run times the levels less their zero point, and the scales of that."""
        (height, width), k = self.shape, work.k + index * self.step
        sums = self._sums(b, index, k, tile.minimum(k + self.step, work.k_end), col)
        scale, zero = b.scaling(k, col, width)
        level = b.nearest_level(zero)
        integer = level if isinstance(level, int) else level.astype(dtypes.int32)
        digits = [sums[at : at + height] for at in range(0, DIGITS * height, height)]
        low = digits[0] + (digits[1] << 8) - self._note(index, _LOW) * integer
        high = digits[2] + (digits[3] << 8) - self._note(index, _HIGH) * integer
        product = tile.multiply_add(high.astype(dtypes.float32), 65536.0, low.astype(dtypes.float32))
        if not isinstance(zero, int):
            product = tile.multiply_add(self._note(index, _TOTAL), level - zero, product)
        return product * self._note(index, _UNIT), scale

    @tile.function
    def _add_residues(
        self, a: Loader, b: Quantised, work: Work, row: Index, col: Index, acc: Tile, allowed: Tile
    ) -> Tile:
        """Of those runs in which they weigh more than `allowed`."""
        height, width = self.shape
        for index in range(cdiv(work.k_end - work.k, self.step)):
            start = work.k + index * self.step
            if _exceeds(self._note(index, _RESIDUE) * abs(b.scales.load(start, col, width)), allowed):
                part = tile.zeros(self.shape)
                for k in range(start, tile.minimum(start + self.step, work.k_end), _RESIDUE_STEP):
                    x = a.load(row, k, (height, _RESIDUE_STEP)).astype(dtypes.float32)
                    residues = _in_units(x, self._note(index, _UNIT))[1]
                    part = tile.mma(residues, b.load(k, col, (_RESIDUE_STEP, width)), part)
                acc += part
        return acc

    @tile.function
    def _tile(self, a: Loader, b: Quantised, work: Work, row: Index, col: Index) -> Tile:
        """`magnitude` is at most the sum of the terms' magnitudes. `residue` is the residues' weight for one level."""
        runs = cdiv(work.k_end - work.k, self.step)
        acc = magnitude = residue = tile.zeros(self.shape)
        for index in range(runs):
            product, scale = self._run(b, work, index, col)
            acc = tile.multiply_add(product, scale, acc)
            magnitude = tile.multiply_add(abs(product), abs(scale), magnitude)
            residue = tile.multiply_add(self._note(index, _RESIDUE), abs(scale), residue)
        farthest_level = max(b.zeros, 2**b.bits - 1 - b.zeros) if isinstance(b.zeros, int) else 2**b.bits - 1
        allowed = tile.minimum(magnitude, _LARGEST) * (_TOLERANCE / farthest_level)
        if _exceeds(residue, allowed):
            acc = self._add_residues(a, b, work, row, col, acc, allowed / runs.astype(dtypes.float32))
        return acc

    @tile.function
    def _multiply(self, a: Loader, b: Any, work: Work, out: Writer) -> None:
        a, b = a.at(work.batch, work.extents[0], work.k_end), b.at(work.batch, work.k_end, work.extents[1])
        for row in range(work.row, work.row_end, self.shape[0]):
            self._split(a, work, row, 8 // b.bits)
            for col in range(work.col, work.col_end, self.shape[1]):
                out.store(row, col, self._tile(a, b, work, row, col))
