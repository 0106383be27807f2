"""The main loop for a row or two times quantised weights, where the processor has dot products of bytes.

Turning each level into a float would take longer than reading it. So the levels stay bytes, and each run of A's row
becomes 32-bit integers in units of its largest element, whose four digits in base 256 meet the levels one by one.
"""

import math
from dataclasses import dataclass
from typing import Any

from xetile import tile
from xetile.core import Workload, cdiv
from xetile.group.operands import Loader, Writer
from xetile.group.sums import has_non_finite, power_of_two
from xetile.group.weights import GRANULE, Quantised
from xetile.group.work import Slots, Work
from xetile.hardware import dtypes
from xetile.targets.cpu.loops import CpuLoop, Direct
from xetile.tile import Index, Tile
from xetile.tile.products import from_vnni
from xetile.tile.shaping import row_sum

DIGITS, FEW_ROWS = 4, 4
_UNIT = 2.0**-29  # of the power of two below a run's largest element
_BALANCE = 0x808080  # turns three unsigned digits into signed ones


def run_of(work: Workload, target: Any) -> int:
    """The steps of K that share a unit and a scale; 0 if the product does not suit this loop."""
    coding, run = work.coding, math.gcd(work.coding.group, 128) if work.coding else 0
    suits = coding and coding.floats is None and run >= GRANULE and "int8" in target.dots and work.acc == dtypes.float32
    return run if suits and work.typical.m <= FEW_ROWS else 0


@dataclass(frozen=True)
class Digits(CpuLoop):
    """A `step` is a run. Of 4-bit weights, a word's even steps of K and its odd ones each make a word of bytes."""

    digits: Slots  # for each run, a row of bytes for each digit of each row of A
    notes: Slots  # and its rows' units, and their sums
    ahead: int  # steps between a prefetch and its load

    def _digits(self, index: Index) -> tile.Descriptor:
        return tile.Descriptor(self.digits.mine + index * (self.shape[0] * DIGITS * self.step), None, None, self.step)

    def _notes(self, index: Index) -> tile.Descriptor:
        return tile.Descriptor(self.notes.mine + index * 2 * self.shape[0], None, None, 2)

    @tile.function
    def _split(self, a: Loader, work: Work, row: Index, planes: int) -> None:
        for index in range(cdiv(work.k_end - work.k, self.step)):
            x = a.load(row, work.k + index * self.step, (self.shape[0], self.step)).astype(dtypes.float32)
            size = power_of_two(tile.reduce(abs(x), "max", 1))
            tile.store(self._notes(index), 0, 0, size)
            tile.store(self._notes(index), 0, 1, row_sum(x))
            whole = (
                tile.rint(tile.where(abs(x) < math.inf, x, 0) * (1 / size) * (1 / _UNIT)).astype(dtypes.int32)
                + _BALANCE
                ^ _BALANCE
            )
            whole = tile.concatenate_columns([whole[:, at::planes] for at in range(planes)])
            for digit in range(DIGITS):
                tile.store(self._digits(index), digit * self.shape[0], 0, whole >> 8 * digit)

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

    @tile.function
    def _tile(self, b: Quantised, work: Work, col: Index) -> Tile:
        (height, width), acc = self.shape, tile.zeros(self.shape)
        for index in range(cdiv(work.k_end - work.k, self.step)):
            k = work.k + index * self.step
            sums = self._sums(b, index, k, tile.minimum(k + self.step, work.k_end), col)
            parts = [sums[at : at + height] for at in range(0, DIGITS * height, height)]
            low, high = ((x + (y << 8)).astype(dtypes.float32) for x, y in (parts[:2], parts[2:]))
            (scale, zero), (size, total) = (
                b.scaling(k, col, width),
                (tile.load(self._notes(index), 0, at, (height, 1)) for at in (0, 1)),
            )
            acc = tile.multiply_add(tile.multiply_add(high, 65536.0, low) * _UNIT * size - total * zero, scale, acc)
        return acc

    @tile.function
    def multiply(self, a: Loader, b: Any, work: Work, out: Writer) -> None:
        a, b = a.at(work.batch, work.extents[0], work.k_end), b.at(work.batch, work.k_end, work.extents[1])
        for row in range(work.row, work.row_end, self.shape[0]):
            self._split(a, work, row, 8 // b.bits)
            for col in range(work.col, work.col_end, self.shape[1]):
                acc = self._tile(b, work, col)
                if has_non_finite(acc):  # an infinity has no digits
                    acc = Direct(self.shape, 8, self.dtype).product(a, b, work, row, col)
                out.store(row, col, acc)
