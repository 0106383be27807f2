"""`vdpbf16ps` counts operands and sums below 2**-126 as zero. This finds where that shows, and sums those tiles again.

Unless A has an *odd* element, which is subnormal or above `LARGE`, a term loses less than 2**-94, and so a sum that is
not small loses less than its own rounding. Odd elements become NaN as A is loaded. So one test of each finished tile
is enough, and B, which may be long and read only once, is not tested at all.
"""

import functools
import math
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

from xetile import tile
from xetile.base.dtypes import DType, bfloat16, float32, int32, uint16, uint32
from xetile.compiler.context import emitter
from xetile.core import Backend, round_up
from xetile.group.operands import Batch, Changed, Loader, Writer
from xetile.group.work import Span, Work
from xetile.tile import Index, Scalar, Shape, Tile
from xetile.tile.products import from_vnni, to_vnni
from xetile.tile.shaping import pad

LARGE = 2.0**32
_SMALL = 2.0**-40  # of a sum: 2**24 times what 2**30 terms can lose
_TINY = 2.0**-51  # of an operand: a product of two larger ones is 2**24 times what a sum can lose
_NORMAL = 2.0**-126
_RUN = 512  # terms that are summed from zero
_ROWS = 4  # that are summed again at once
_HALVES = 0x10001  # repeats a number in both halves of a word
_LINES = 4  # of memory, that a search reads at once
_UNKNOWN = -1


def are_flushed(a: DType, b: DType, acc: DType, target: Backend) -> bool:
    """The 8-bit floats take the same instruction, but among themselves are never small enough."""
    return bfloat16 in (a, b) and target.operand_types(a, b, acc)[0] == bfloat16


@contextmanager
def flushing(is_allowed: bool = True) -> Iterator[None]:
    """For code that guards its products. Anywhere else, `mma` widens bfloat16 operands."""
    emit = emitter()
    before, emit.may_flush = emit.may_flush, is_allowed
    try:
        yield
    finally:
        emit.may_flush = before


def _anywhere(condition: Tile) -> Scalar:
    found: Scalar = tile.item(tile.reduce(tile.reduce(condition.astype(int32), "max", 0), "max", 1)) != 0
    return found


def _exponent(power_of_two: float) -> int:
    return int(math.log2(power_of_two)) + 127


def _is_odd(words: Tile) -> Tile:
    """Whether either half is neither zero nor from `_NORMAL` to `LARGE` in size. A sum's top bit is a comparison."""
    sizes = words & 0x7FFF * _HALVES
    nonzero = sizes + 0x7FFF * _HALVES
    enough = sizes + (0x8000 - (_exponent(_NORMAL) << 7)) * _HALVES
    large = sizes + (0x7FFF - (_exponent(LARGE) << 7)) * _HALVES
    odd: Tile = (nonzero & ~enough | large) & ~(0x7FFF * _HALVES) != 0
    return odd


def _words(x: Tile) -> Tile:
    """Each is two neighbours in a row."""
    return to_vnni(x.astype(bfloat16).T).T


def has_odd(x: Tile) -> Scalar:
    return _anywhere(_is_odd(_words(x)))


def note_tiny(note: tile.Descriptor, words: Tile) -> None:
    """Marks a register in memory if an element is below `_TINY` and not zero. Without any, no sum can be subnormal."""
    sizes, width = words & 0x7FFF * _HALVES, tile.target().width
    tiny = (sizes + 0x7FFF * _HALVES) & ~(sizes + (0x8000 - (_exponent(_TINY) << 7)) * _HALVES)
    whole = pad(tiny, tiny.shape[0], tiny.blocks * width)
    registers = (
        whole[row, left : left + width] for row in range(whole.shape[0]) for left in range(0, whole.shape[1], width)
    )
    tile.store(note, 0, 0, functools.reduce(operator.or_, registers, tile.load(note, 0, 0, (1, width))))


def has_noted(*notes: Any) -> Scalar:
    marks = functools.reduce(operator.or_, (tile.load(x, 0, 0, (1, tile.target().width)) for x in notes))
    return _anywhere(marks & ~(0x7FFF * _HALVES) != 0)


def _has_doubtful(sums: Tile) -> Scalar:
    """Whether one is small or not finite. Without its sign, and with 1 added, the exponent of a NaN wraps to 0."""
    ranks = (sums.view(uint32) << 1) + (1 << 24)
    found: Scalar = tile.item(tile.reduce(tile.reduce(ranks, "min", 0), "min", 1)) < _exponent(_SMALL) + 1 << 24
    return found


@dataclass(frozen=True)
class _Marked(Changed):
    """It works on the words that the loop wants next, as they lie in the registers."""

    def changed(self, x: Tile) -> Tile:
        words = _words(x)
        words = words.T if self.column_major else words
        marked = tile.where(_is_odd(words), -1, words)
        return from_vnni(marked if self.column_major else marked.T, bfloat16).T


def _least_rows(x: Loader, wanted: int) -> int:
    """Quantised weights come in whole words."""
    return max(wanted, getattr(x, "share", 1))


@tile.function
def _has_extremes(x: Loader, rows: Span, cols: Span) -> Scalar:
    """Whether an element is neither zero nor from `_TINY` to `LARGE` in size. It follows the order of the memory."""
    lanes, lines = tile.target().width, _least_rows(x, _LINES)
    outer, inner = (cols, rows) if x.column_major else (rows, cols)
    least, most = tile.full((1, lanes), 0xFFFF, uint16), tile.zeros((1, lanes), uint16)
    for i in range(outer[0], outer[1], lines):
        for j in range(inner[0], inner[1], lanes):
            part = x.load(j, i, (lanes, lines)).T if x.column_major else x.load(i, j, (lines, lanes))
            sizes = part.astype(bfloat16).view(uint16) << 1
            least = tile.minimum(least, tile.reduce(sizes - 1, "min", 0))  # a zero wraps to the top
            most = tile.maximum(most, tile.reduce(sizes, "max", 0))
    return _anywhere((least < (_exponent(_TINY) << 8) - 1) | (most > _exponent(LARGE) << 8))


@dataclass(frozen=True)
class _Block:
    a: Loader
    b: Loader
    work: Work

    def is_extreme(self) -> Scalar:
        work = self.work
        in_a = _has_extremes(self.a, (work.row, work.row_end), (work.k, work.k_end))
        extreme: Scalar = in_a | _has_extremes(self.b, (work.k, work.k_end), (work.col, work.col_end))
        return extreme

    @tile.function
    def widened(self, row: Index, col: Index, shape: Shape) -> Tile:
        """One tile of the product, by float32 arithmetic. A whole one at once would make the main loop spill."""
        rows, cols, step = min(shape[0], _ROWS), shape[1], _least_rows(self.b, 2)
        memory = emitter().private_memory(round_up(shape[0], rows) * cols, float32)
        room = tile.Descriptor(tile.Pointer(float32, memory), None, None, cols)
        for top in range(0, tile.scalar(shape[0]), rows):
            total = tile.zeros((rows, cols), float32)
            for start in range(self.work.k, self.work.k_end, _RUN):
                acc = tile.zeros((rows, cols), float32)
                for k in range(start, tile.minimum(start + _RUN, self.work.k_end), step):
                    left, right = self.a.load(row + top, k, (rows, step)), self.b.load(k, col, (step, cols))
                    acc = tile.mma(left.astype(float32), right, acc)
                total += acc
            tile.store(room, top, 0, total)
        return tile.load(room, 0, 0, shape)


def _unguarded_store(out: Writer, row: Index, col: Index, x: Tile) -> None:
    """An epilogue may have products of its own."""
    with flushing(False):
        out.store(row, col, x)


@dataclass(frozen=True)
class _Checked:
    """A writer. Small sums are mostly true zeros, so the first one has the block's operands searched, once."""

    out: Writer
    block: _Block
    verdict: Scalar | tile.Descriptor  # of that search, or the place for it

    def at(self, batch: Batch, rows: Index, cols: Index) -> Self:
        return replace(self, out=self.out.at(batch, rows, cols))

    def prefetch(self, row: Index, col: Index, shape: Shape) -> None:
        self.out.prefetch(row, col, shape)

    @tile.function
    def _is_spoilt(self, row: Index, col: Index, x: Tile) -> Scalar:
        if isinstance(self.verdict, Scalar):
            return self.verdict
        verdict, work = tile.scalar(0, int32), self.block.work
        if _has_doubtful(x):
            i, j = tile.indices(x.shape)
            inside = (i < (work.row_end - row).astype(int32)) & (j < (work.col_end - col).astype(int32))
            if _has_doubtful(tile.where(inside, x, 1)):
                verdict = tile.item(tile.load(self.verdict, 0, 0, (1, 1)))
            if verdict == _UNKNOWN:
                verdict = self.block.is_extreme().astype(int32)
                tile.store(self.verdict, 0, 0, tile.full((1, 1), verdict))
        spoilt: Scalar = verdict != 0
        return spoilt

    @tile.function
    def store(self, row: Index, col: Index, x: Tile) -> None:
        if self._is_spoilt(row, col, x):
            x = self.block.widened(row, col, x.shape)
        _unguarded_store(self.out, row, col, x)


def guarded(a: Loader, b: Loader, work: Work, out: Writer, packs: bool) -> tuple[Loader, Writer]:
    """What a main loop takes in place of `a` and `out`. Unless it `packs` A, a search is cheaper than marks."""
    block = _Block(a.at(work.batch, work.extents[0], work.k_end), b.at(work.batch, work.k_end, work.extents[1]), work)
    if not packs:
        return a, _Checked(out, block, block.is_extreme())
    verdict = tile.Descriptor(tile.Pointer(int32, emitter().private_memory(1, int32)), None, None, 1)
    tile.store(verdict, 0, 0, tile.full((1, 1), _UNKNOWN, int32))
    return _Marked(a) if a.dtype == bfloat16 else a, _Checked(out, block, verdict)
