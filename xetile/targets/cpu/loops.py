"""The CPU's main loops. A work-group is one work-item, and its block of the result is the cache block."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from xetile import tile
from xetile.base.dtypes import DType
from xetile.core import cdiv, round_up
from xetile.group.operands import Loader, Transposed, Writer
from xetile.group.weights import Groups, Quantised
from xetile.group.work import Slots, Span, Visitor, Work
from xetile.kernels.sums import has_non_finite
from xetile.targets.cpu import subnormals
from xetile.targets.cpu.panels import Panels
from xetile.tile import Index, Shape, Tile
from xetile.tile.products import fold, per_word
from xetile.tile.shaping import row_sum

_CACHE_LINE = 64
_LIFT = 2.0**24  # of the levels, so that no product of one with a normal number is counted as zero
_STRETCH = 64  # words of K between two bursts of prefetches


@dataclass(frozen=True)
class CpuLoop(ABC):
    shape: Shape  # of the tile in registers
    step: int  # of K, in one trip of the innermost loop
    dtype: DType  # of the sums

    members, stays_inside = 1, False
    member = staticmethod(tile.sub_group_id)

    def _flushes(self, a: Loader, b: Loader) -> bool:
        return subnormals.are_flushed(a.dtype, b.dtype, self.dtype, tile.target())

    def multiply(self, a: Loader, b: Loader, work: Work, out: Writer) -> None:
        if self._flushes(a, b):
            a, out = subnormals.guarded(a, b, work, out, packs=not isinstance(self, Direct))
        with subnormals.flushing():
            self._multiply(a, b, work, out)

    @abstractmethod
    def _multiply(self, a: Loader, b: Loader, work: Work, out: Writer) -> None: ...

    @tile.function
    def sweep(self, work: Work, visit: Visitor) -> None:
        for row in range(work.row, work.row_end, self.shape[0]):
            for col in range(work.col, work.col_end, self.shape[1]):
                visit(row, col, self.shape)


@dataclass(frozen=True)
class Direct(CpuLoop):
    """For small matrices, which are in cache already and cannot repay packing."""

    run: int = 0  # of K, that is summed from zero

    @tile.function
    def product(self, a: Loader, b: Loader, work: Work, row: Index, col: Index) -> Tile:
        acc = tile.zeros(self.shape, self.dtype)
        if self.run:
            for k in range(work.k, work.k_end, self.run):
                part = replace(work, k=k, k_end=tile.minimum(k + self.run, work.k_end))
                acc += replace(self, run=0).product(a, b, part, row, col)
            return acc
        for k in range(work.k, work.k_end, self.step):
            left, right = a.load(row, k, (self.shape[0], self.step)), b.load(k, col, (self.step, self.shape[1]))
            acc = tile.mma(left, right, acc)
        return acc

    def _multiply(self, a: Loader, b: Loader, work: Work, out: Writer) -> None:
        a, b = a.at(work.batch, work.extents[0], work.k_end), b.at(work.batch, work.k_end, work.extents[1])
        self.sweep(work, lambda row, col, _: out.store(row, col, self.product(a, b, work, row, col)))


@dataclass(frozen=True)
class Blocked(CpuLoop):
    """Goto's algorithm: a panel of A stays in the first-level cache while a block of B streams from the second."""

    depth: Index  # of a block of K
    width: Index  # of a block of B
    a_panels: Panels
    b_panels: Panels | None  # None where B was packed beforehand, and is read in place
    sums: Slots  # the tiles between blocks of K, in the order of their visits
    excess: Slots | None  # where packing changes A's sign: what that adds to each column
    ahead: int  # how many steps ahead B is prefetched, where it is read in place
    eager: bool  # each panel of A is packed just before its first use, and so is still in the first-level cache
    scales_sums: bool  # B is quantised, its panels hold levels, and each group's sums are scaled

    def _flushes(self, a: Loader, b: Loader) -> bool:
        return self.scales_sums or super()._flushes(a, b)

    @tile.function
    def _in_groups(self, steps: Any, scales: Groups, k: Index, col: Index, words: Span, acc: Tile) -> Tile:
        """A word has two steps of K, which count from `k`."""
        start = words[0] + k * 0
        while start < words[1]:
            row = k + 2 * start
            stop = (
                tile.minimum(start + (scales.size - row % scales.size) // 2, words[1])
                if scales.size
                else words[1] + k * 0
            )
            sums = steps((start, stop), tile.zeros(acc.shape, acc.dtype))
            acc, start = tile.multiply_add(sums, scales.load(row, col, acc.shape[1]) * (1 / _LIFT), acc), stop
        return acc

    @tile.function
    def _steps(
        self, left: Callable[[Index], Tile], right: Callable[[Index, Tile, Tile], Tile], words: Span, acc: Tile
    ) -> Tile:
        for word in range(words[0], words[1], self.step // per_word(self.a_panels.dtype)):
            acc = right(word, left(word), acc)
        return acc

    @tile.function
    def _tile(
        self,
        left: Callable[[Index], Tile],
        b: Loader,
        k: Index,
        words: Index,
        col: Index,
        panel: Index,
        meanwhile: Any = None,
        exact: bool = False,
    ) -> Tile:
        """The product of the tiles `left(word)` and one panel of B, which is at (k, col)."""
        share, piece = per_word(self.a_panels.dtype), (self.step, self.shape[1])

        def right(word: Index, x: Tile, acc: Tile) -> Tile:
            if self.b_panels is not None:
                return tile.mma(x, self.b_panels.read(panel, word, self.step), acc)
            if self.ahead:
                b.prefetch(k + word * share + self.ahead * self.step, col, piece)
            if isinstance(b, Quantised) and not exact:
                return b.multiply(x, k + word * share, col, acc)
            return tile.mma(x, b.load(k + word * share, col, piece), acc)

        acc, steps = (
            tile.zeros((left(0).shape[0], self.shape[1]), self.dtype),
            functools.partial(self._steps, left, right),
        )
        if self.scales_sums:
            steps = functools.partial(self._in_groups, steps, b.scales, k, col)  # type: ignore[attr-defined]
        if meanwhile is None:
            acc = steps((0, words), acc)
            if isinstance(b, Quantised) and self.b_panels is None and not exact and has_non_finite(acc):
                acc = self._tile(left, b, k, words, col, panel, exact=True)  # its short way can make NaN of infinities
            return acc
        for start in range(0, words, _STRETCH):
            meanwhile(panel * ((words + _STRETCH - 1) // _STRETCH) + start // _STRETCH)
            acc = steps((start, tile.minimum(start + _STRETCH, words)), acc)
        return acc

    def _rows(self, panel: Index) -> Callable[[Index], Tile]:
        return lambda word: self.a_panels.read(panel, word, self.step).T

    def _fetcher(self, rows: Loader, k: Index, k_end: Index, top: Index, words: Index, panels: Index) -> Any:
        """Prefetches the next panel of A, a few cache lines in each stretch of products, where they cost little."""
        line = _CACHE_LINE // rows.dtype.itemsize
        reach = round_up(cdiv(k_end - k, tile.maximum(cdiv(words, _STRETCH) * panels, 1)), line)

        @tile.function
        def fetch(stretch: Index) -> None:
            for at in range(k + stretch * reach, tile.minimum(k + (stretch + 1) * reach, k_end), line):
                rows.prefetch(at, top, (line, self.shape[0]))

        return fetch

    def _signs(self, word: Index) -> Tile:
        return tile.full((1, self.step), 0x80, self.a_panels.dtype)

    def _in(self, slots: Slots, index: Index, rows: int) -> tile.Descriptor:
        return tile.Descriptor(slots.mine + index * (rows * self.shape[1]), None, None, self.shape[1])

    @tile.function
    def _multiply(self, a: Loader, b: Loader, work: Work, out: Writer) -> None:
        (height, width), share = self.shape, per_word(self.a_panels.dtype)
        if work.triangle:
            work = replace(work, col_end=tile.minimum(work.col_end, work.row_end * work.triangle))
        for k in tile.at_least_once(work.k, work.k_end, self.depth):
            k_end = tile.minimum(k + self.depth, work.k_end)
            words, visit = (k_end - k + share - 1) // share, k * 0
            rows = Transposed(a).at(work.batch, k_end, work.extents[0])
            columns: Any = b.at(work.batch, k_end, work.extents[1])
            if not self.eager:
                self.a_panels.fill(rows, k, k_end, work.row, work.row_end, self.step)
            for left in range(work.col, work.col_end, self.width):
                right = tile.minimum(left + self.width, work.col_end)
                if self.b_panels is not None:
                    self.b_panels.fill(columns.unscaled(_LIFT) if self.scales_sums else columns, k, k_end, left, right)
                panels = (right - left + width - 1) // width
                if self.excess is not None:
                    for j in range(panels):
                        excess = self._tile(self._signs, columns, k, words, left + j * width, j)
                        tile.store(self._in(self.excess, j, 1), 0, 0, excess)
                for i in range((work.row_end - work.row + height - 1) // height):
                    top, slot, fetch = work.row + i * height, i, None
                    if self.eager:
                        slot = tile.where(work.col_end - work.col > self.width, i, 0)
                        if left == work.col:
                            self.a_panels.fill(rows, k, k_end, top, top + height, self.step, slot)
                        fetch = self._fetcher(
                            rows, k, tile.where(left == work.col, k_end, k), top + height, words, panels
                        )
                    reach = tile.cdiv(tile.maximum((top + height) * work.triangle - left, 0), width)
                    for j in range(tile.minimum(panels, reach) if work.triangle else panels):
                        sums = self._in(self.sums, visit, height)
                        if self.depth < work.longest:
                            tile.prefetch(sums, 0, 0, self.shape)
                        if self.ahead and k_end >= work.k_end:
                            out.prefetch(top, left + j * width, self.shape)
                        acc = self._tile(self._rows(slot), columns, k, words, left + j * width, j, fetch)
                        if self.excess is not None:
                            acc -= tile.load(self._in(self.excess, j, 1), 0, 0, (1, width))
                        if k > work.k:
                            acc += tile.load(sums, 0, 0, self.shape)
                        if k_end < work.k_end:
                            tile.store(sums, 0, 0, acc)
                        else:
                            out.store(top, left + j * width, acc)
                        visit += 1


@dataclass(frozen=True)
class Thin(CpuLoop):
    """For a few rows, as in decoding. B is read once, in the order of its memory, and is never packed."""

    depth: Index  # of a block of K
    a_panels: Panels
    sums: Slots  # of this block of K
    totals: Slots  # of those before it
    ahead: int  # how many cache lines ahead B is prefetched

    def _sums(self, work: Work, row: Index) -> tile.Descriptor:
        pitch = round_up(work.col_end - work.col, self.shape[1])
        return tile.Descriptor(self.sums.mine + ((row - work.row) * pitch - work.col), None, None, pitch)

    def _left(self, work: Work, row: Index, done: Index, first: int = 0, count: int = 0) -> Tile:
        panel, word = (row - work.row) // self.shape[0], done // per_word(self.a_panels.dtype)
        return self.a_panels.read(panel, word, self.step, first, count).T

    @tile.function
    def _across(self, b: Loader, work: Work, k: Index, k_end: Index) -> None:
        """Adds multiples of a few rows of B at a time to all of the sums."""
        piece = self.step, self.shape[1]
        for done in range(0, k_end - k, self.step):
            for row in range(work.row, work.row_end, self.shape[0]):
                sums = self._sums(work, row)
                for col in range(work.col, work.col_end, self.shape[1]):
                    if self.ahead:
                        b.prefetch(k + done, col + self.ahead * _CACHE_LINE // b.dtype.itemsize, piece)
                    left, right = self._left(work, row, done), b.load(k + done, col, piece)
                    product = tile.mma(left, right, tile.zeros(self.shape, self.dtype))
                    tile.store(sums, 0, col, product + tile.load(sums, 0, col, self.shape))

    @tile.function
    def _down(self, b: Loader, work: Work, k: Index, k_end: Index) -> None:
        """Takes the dot products of A's rows with a few columns of B at a time."""
        lanes, rows = tile.target().width, range(self.shape[0])
        piece = self.step, _dot_columns(self.shape[0], tile.target().register_bytes // lanes // self.dtype.itemsize)
        for col in range(work.col, work.col_end, piece[1]):
            for top in range(work.row, work.row_end, self.shape[0]):
                accs = [tile.zeros((piece[1], lanes), self.dtype) for _ in rows]
                for done in range(0, k_end - k, self.step):
                    if self.ahead:  # past the end of these columns, it goes on with the next ones
                        far = done + tile.minimum(self.ahead * _CACHE_LINE // b.dtype.itemsize, k_end - k)
                        over = far >= k_end - k
                        b.prefetch(k + far - over * (k_end - k), col + over * piece[1], piece)
                    right = b.load(k + done, col, piece).T
                    accs = [fold(self._left(work, top, done, row, 1), right, accs[row]) for row in rows]
                for row in rows:
                    column = tile.Descriptor(self._sums(work, top + row).base, None, None, 1)
                    tile.store(column, col, 0, tile.load(column, col, 0, (piece[1], 1)) + row_sum(accs[row]))

    @tile.function
    def _hand_on(self, work: Work, k: Index, out: Writer, row: Index, col: Index, shape: Shape) -> None:
        totals, x = replace(self, sums=self.totals)._sums(work, row), tile.load(self._sums(work, row), 0, col, shape)
        if k > work.k:
            x += tile.load(totals, 0, col, shape)
        if k + self.depth < work.k_end:
            tile.store(totals, 0, col, x)
        else:
            out.store(row, col, x)

    @tile.function
    def _multiply(self, a: Loader, b: Loader, work: Work, out: Writer) -> None:
        for k in tile.at_least_once(work.k, work.k_end, self.depth):
            self.sweep(
                work, lambda row, col, shape: tile.store(self._sums(work, row), 0, col, tile.zeros(shape, self.dtype))
            )
            k_end = tile.minimum(k + self.depth, work.k_end)
            rows, columns = (
                Transposed(a).at(work.batch, k_end, work.extents[0]),
                b.at(work.batch, k_end, work.extents[1]),
            )
            if k < k_end:
                self.a_panels.fill(rows, k, k_end, work.row, work.row_end, self.step)
                (self._down if b.column_major else self._across)(columns, work, k, k_end)
            self.sweep(work, functools.partial(self._hand_on, work, k, out))


def _dot_columns(rows: int, registers: int) -> int:
    """How many columns' dot products fit in half of the registers: a power of two, and whole complex pairs."""
    return 1 << max(1, min(4, registers // 2 // rows).bit_length() - 1)
