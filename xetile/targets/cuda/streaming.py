"""The main loop for a few rows times quantised weights, whose speed is that of the memory.

Each warp takes a slice of K. The weights go from memory through registers to the tensor cores, as the left operand, so
that the rows of A need fill only 8 columns. A level is moved into a float's mantissa, and its zero point is taken off,
which is exact. The scale is applied to each group's sums, and so is what a zero point has beyond its nearest level.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from xetile import tile
from xetile.base import dtypes
from xetile.base.dtypes import DType
from xetile.compiler.code import I32
from xetile.compiler.values import Scalar, scalar
from xetile.group.operands import Writer
from xetile.group.weights import GRANULE, Groups, Quantised
from xetile.group.work import Work
from xetile.targets.cuda import wide
from xetile.targets.cuda.few_rows import SlicedLoop
from xetile.targets.cuda.instructions import cuda, masked, ptx, pure_word, type_name, type_names
from xetile.tile import Index

Words = list[Scalar]
_MANTISSA = {dtypes.bfloat16: 7, dtypes.float16: 10}


def twice(number: float, dtype: DType) -> int:
    return int(np.full(2, number, dtype).view(np.int32)[0])


def _run(surface: tile.Descriptor, row: Index, col: Index, streaming: bool = True) -> Words:
    return [Scalar(dtypes.int32, x) for x in wide.words(surface, row, col, streaming)]


def _moved(word: Scalar, places: int) -> Any:
    return word << places if places >= 0 else (word.view(dtypes.uint32) >> -places).view(dtypes.int32)


def _nibbles(word: Scalar, at: int, dtype: DType) -> Scalar:
    """Those at this bit of each half, as two floats whose last place is 1. So each comes with a bias."""
    return masked(_moved(word, -at), 0xF000F, twice(2 ** _MANTISSA[dtype], dtype))


def subtrahend_of(level: Any, b: Quantised) -> Any:
    """A zero level as `_pair` takes it: twice in a word, and with the bias of 4-bit levels."""
    biased = level + 2 ** _MANTISSA[b.dtype] if b.bits == 4 else level
    if isinstance(biased, int):
        return twice(biased, b.dtype)
    return pure_word(f"cvt.rn.{type_name(b.dtype)}x2.f32 $0, $1, $1;", biased)


def _pair(word: Scalar, index: int, b: Quantised, subtrahend: Any) -> Scalar:
    """Level `index` of each half of a word, less the zero level. A byte is its lower nibble plus 16 times its upper."""
    top, kind, at = _MANTISSA[b.dtype], f"{type_name(b.dtype)}x2", b.bits * index
    if b.floats is not None:
        size = _moved(word, top - 1 - at) & 0x70007 << top - 1
        sign = _moved(word, 12 - at) & twice(-0.0, b.dtype)
        unit = twice(2.0 ** (2 ** (14 - top) - 2), b.dtype)  # an exponent of 1 stands for 1
        return pure_word(f"mul.rn.{kind} $0, $1, $2;", size | sign, unit)
    lower = pure_word(f"sub.rn.{kind} $0, $1, $2;", _nibbles(word, at, b.dtype), subtrahend)
    if b.bits == 4:
        return lower
    sixteen, both_biases = twice(16, b.dtype), twice(-17 * 2**top, b.dtype)
    upper = pure_word(f"fma.rn.{kind} $0, $1, $2, $3;", _nibbles(word, at + 4, b.dtype), sixteen, both_biases)
    return pure_word(f"add.rn.{kind} $0, $1, $2;", lower, upper)


def _partners(run: Words, bits: int) -> list[Words]:
    """From eight steps of K, the two words that meet each pair of `_pair`s, in the order of the weights' words."""

    def both(first: int, second: int) -> Scalar:
        return pure_word("prmt.b32 $0, $1, $2, $3;", run[first // 2], run[second // 2], 0x7632 if first % 2 else 0x5410)

    half = 16 // bits  # levels in half a word
    return [[both(at, at + half), both(at + 1, at + 1 + half)] for at in (0, bits // 2)]


def _mma(left: Words, right: Words, sums: list[Any], dtype: DType) -> list[Any]:
    text = f"mma.sync.aligned.m16n8k16.row.col.{type_names(dtypes.float32, dtype, dtype, dtypes.float32)}"
    text += " {$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$0, $1, $2, $3};"
    given, tied = [x.register for x in (*left, *right)], [scalar(x, dtypes.float32).register for x in sums]
    return [Scalar(dtypes.float32, x) for x in cuda().code.ptx(text, given, effect="readnone", tied=tied)]


@dataclass(frozen=True)
class StreamingLoop(SlicedLoop):
    """Of each 32 columns and 8 rows, lane l has columns `l // 4 * 4` and on, and rows `l % 4 * 2` and the next."""

    ahead: int  # steps that a prefetch runs ahead
    early: bool  # nothing was read before it starts

    def _columns(self, work: Work) -> list[Index]:
        first = (work.col + (cuda().lane >> 2) * 4).astype(dtypes.int64)
        return [first + left for left in range(0, self.shape[1], 32)]

    def _group(self, b: Quantised) -> int:
        """Of the rows in a step."""
        return int(np.gcd(b.scales.size, self.step))

    def _fetch(self, b: Quantised, work: Work, k: Index) -> list[Any]:
        """A step's words, and its scales and zero points. K is whole steps, and its last stands for any beyond."""
        k, each = tile.maximum(tile.minimum(k, work.k_end - self.step), 0), b.bits // 4
        words = b.words.pieces(0, self.shape)[0][0]
        first = k // b.share + (cuda().lane & 3) * each
        rows = [first + (top // b.share + at) for top in range(0, self.step, GRANULE) for at in range(each)]
        fetched: list[Any] = [[[_run(words, row, col) for col in self._columns(work)] for row in rows]]
        for table in (x for x in (b.scales, b.zeros) if isinstance(x, Groups)):
            values, tops = table.values.pieces(0, self.shape)[0][0], range(0, self.step, self._group(b))
            groups = [(k + top) // table.size if table.size else 0 for top in tops]
            fetched.append([[self._four(values, row, col) for col in self._columns(work)] for row in groups])
        return fetched

    def _prefetch(self, panels: Any, size: int, work: Work, k: Index, rows: int) -> None:
        """Each row stands for `size` of K."""
        surface = panels.pieces(0, self.shape)[0][0].clipped(tile.cdiv(work.k_end, size), None)
        tile.prefetch(surface, k // size, work.col, (rows, self.shape[1]))

    def _begin(self, b: Quantised, work: Work) -> None:
        """The first weights are on their way to the second-level cache while the kernel before this one ends."""
        if self.ahead:
            self._prefetch(b.words, b.share, work, work.k, self.ahead * self.step // b.share)
            for table in (x for x in (b.scales, b.zeros) if isinstance(x, Groups) and x.size):
                self._prefetch(table.values, table.size, work, work.k, 32)
        if self.early:
            cuda().await_earlier()

    @staticmethod
    def _four(values: tile.Descriptor, row: Index, col: Index) -> list[Any]:
        if values.dtype.itemsize == 4:
            return [x.view(dtypes.float32) for x in _run(values, row, col)]
        pairs = [Scalar(dtypes.int32, x) for x in wide.words(values, row, col, count=2)]
        return [x.view(dtypes.float32) for pair in pairs for x in (pair << 16, pair & -0x10000)]

    def _add_group(
        self, acc: list[Any], b: Quantised, words: list[Any], runs: list[Any], scales: Any, zeros: Any
    ) -> list[Any]:
        """`acc[band][block]` has two sums for each of four columns."""
        ones, has_points = [scalar(twice(1, b.dtype))] * 4, not b.has_whole_zeros
        rights = [[x for run in band for x in _partners(run, b.bits)] for band in runs]
        totals, result = [[0.0] * 4 for _ in runs], [list(band) for band in acc]
        for band, run in ((band, run) for band, own in enumerate(runs) for run in own if has_points):
            totals[band] = _mma(ones, run[2:], _mma(ones, run[:2], totals[band], b.dtype), b.dtype)
        products = 8 // b.bits  # for each word
        for block in range(len(scales)):
            levels = [b.nearest_level(zero) for zero in zeros[block]]
            subtrahends = [subtrahend_of(level, b) for level in levels]
            sums = [[[0.0] * 4] * 2 for _ in runs]
            for at, side in np.ndindex(products * len(words), 2):
                own_words, first = words[at // products][block], at % products * 2
                columns = 2 * side, 2 * side + 1
                left = [_pair(own_words[col], first + j, b, subtrahends[col]) for j in (0, 1) for col in columns]
                for own, right in zip(sums, rights, strict=True):
                    own[side] = _mma(left, right[at], own[side], b.dtype)
            for band, own in enumerate(sums):
                parts = own[0] + own[1]
                if has_points:
                    rests = [level - zero for level, zero in zip(levels, zeros[block], strict=True)]
                    parts = [tile.multiply_add(totals[band][i % 2], rests[i // 2], x) for i, x in enumerate(parts)]
                result[band][block] = [
                    tile.multiply_add(x, scales[block][i // 2], acc[band][block][i]) for i, x in enumerate(parts)
                ]
        return result

    def _rows(self, a: Any, work: Work, k: Index) -> list[Any]:
        lane, left = cuda().lane, a.surface.set_shape(None, None)
        left = left.set_base(a.base + (k + (lane & 3) * 8))
        rows = [tile.minimum(work.row + top + (lane >> 2), work.row_end - 1) for top in range(0, self.shape[0], 8)]
        return [[_run(left, row, at, False) for at in range(0, self.step, GRANULE)] for row in rows]

    def _add_step(self, acc: list[Any], b: Quantised, runs: list[Any], fetched: list[Any]) -> list[Any]:
        group, (words, scales, *zeros) = self._group(b), fetched
        for index, own in enumerate(scales):
            first, last = index * group // GRANULE, (index + 1) * group // GRANULE
            points = zeros[0][index] if zeros else [[b.zeros] * 4] * len(own)
            acc = self._add_group(
                acc, b, words[first * b.bits // 4 : last * b.bits // 4], [x[first:last] for x in runs], own, points
            )
        return acc

    @tile.function
    def _product(self, a: Any, b: Quantised, work: Work) -> list[Any]:
        """A step is fetched while the one before is multiplied. Loads end in order, so those of A go first."""
        acc = [[[scalar(0.0)] * 8] * (self.shape[1] // 32)] * (self.shape[0] // 8)
        self._begin(b, work)
        fetched = self._fetch(b, work, work.k)
        for k in range(work.k, work.k_end, self.step):
            runs = self._rows(a, work, k)
            following = self._fetch(b, work, k + self.step)
            if self.ahead > 1:
                self._prefetch(b.words, b.share, work, k + self.ahead * self.step, self.step // b.share)
            acc, fetched = self._add_step(acc, b, runs, fetched), following
        return acc

    @tile.function
    def _exactly(self, a: Any, b: Quantised, work: Work, slot: tile.Descriptor) -> None:
        """Zero points make NaN of an infinity in A, and unscaled sums can overflow. This way is slow."""
        unrounded = replace(b, dtype=dtypes.float32)
        for row in range(0, tile.scalar(self.shape[0]), 2):
            for col in range(0, tile.scalar(self.shape[1]), 32):
                acc = tile.zeros((2, 32))
                for k in range(work.k, work.k_end, 8):
                    left = a.load(work.row + row, k, (2, 8)).astype(dtypes.float32)
                    acc = tile.mma(left, unrounded.load(k, work.col + col, (8, 32)), acc, "fpu")
                tile.store(slot, row, col, acc)

    @tile.function
    def multiply(self, a: Any, b: Any, work: Work, out: Writer) -> None:
        width, lane = self.shape[1], cuda().lane
        cuda().hold(self.resident)
        a, b = a.at(work.batch, work.row_end, work.k_end), b.at(work.batch, None, None)
        (slots, slot), probe = self._slots(dtypes.float32), scalar(0.0)
        for band, blocks in enumerate(self._product(a, b, work)):
            for block, sums in enumerate(blocks):
                for half in 0, 1:
                    place = (
                        slot.base + (8 * band + half + (lane & 3) * 2) * (width + 4) + (32 * block + (lane >> 2) * 4)
                    )
                    address = Scalar(dtypes.int32, cuda().code.ptrtoint(place.register, I32))
                    ptx("st.shared.v4.f32 [$0], {$1, $2, $3, $4};", address, *sums[half::2])
                probe += sum(sums) * 0
        if pure_word("{ .reg .pred p; vote.sync.any.pred p, $1, -1; selp.b32 $0, 1, 0, p; }", probe != probe):
            self._exactly(a, b, work, slot)
        self._join(slots, work, out)
