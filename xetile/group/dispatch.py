"""Dispatch policies: which work each work-group gets, and how the parts of a split K come together.

No work-group waits for another. Each stores its partial sums, and the last to arrive adds them all in the order of K,
so the bits do not depend on who that was. Where that would take long, a second launch adds them.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

from xetile import tile
from xetile.compiler.context import emitter
from xetile.group.operands import Batch, Loader, Writer
from xetile.group.work import MainLoop, Slots, Span, Work, Workers
from xetile.tile import Index, Shape, Tile
from xetile.tuning.kslicing import KSlicing
from xetile.tuning.stream_k import StreamK
from xetile.tuning.swizzles import Swizzle


@dataclass(frozen=True)
class Grid:
    """The result, cut into blocks."""

    batch: tuple[Index, ...]
    extents: tuple[Index, Index]
    block: tuple[Index, Index]

    def work(self, batch: Index, i: Index, j: Index, k: Index, k_end: Index, lengths: Span | None = None) -> Work:
        index: Batch = ()
        for extent in reversed(self.batch[1:]):
            batch, last = divmod(batch, extent)
            index = (last, *index)
        row, col = i * self.block[0], j * self.block[1]
        row_end, col_end = (
            tile.minimum(at + size, end) for at, size, end in zip((row, col), self.block, self.extents, strict=True)
        )
        return Work.of((batch, *index), self.extents, (row, row_end), (col, col_end), (k, k_end), lengths)


@dataclass(frozen=True)
class LowerGrid(Grid):
    """The blocks that meet the lower triangle. Each row of them is joined to its opposite, so few places are empty."""

    slope: int  # columns for each row, along the diagonal

    def work(self, batch: Index, i: Index, j: Index, k: Index, k_end: Index, lengths: Span | None = None) -> Work:
        (height, width), rows = self.block, tile.cdiv(self.extents[0], self.block[0])

        def length(row: Index) -> Any:
            return tile.cdiv(tile.minimum((row + 1) * height, self.extents[0]) * self.slope, width)

        opposite, is_first = tile.maximum(rows - 1 - i, 0), j < length(i)
        row, col = tile.where(is_first, i, opposite), tile.where(is_first, j, tile.maximum(j - length(i), 0))
        exists = (2 * i < rows) & (is_first | ((i < opposite) & (col < length(opposite))))
        work = Grid.work(self, batch, tile.where(exists, row, rows), col, k, k_end, lengths)
        return replace(work, triangle=self.slope)


@dataclass(frozen=True)
class Product:
    a: Loader
    b: Loader
    out: Writer
    loop: MainLoop

    def writer(self, work: Work) -> Writer:
        return self.out.at(work.batch, work.row_end, work.col_end)

    def multiply(self, work: Work, out: Writer) -> None:
        self.loop.multiply(self.a, self.b, work, out)


@dataclass(frozen=True)
class _Share:
    """Writes a work-group's partial sums to its slot or, where it has all of K, the result."""

    slot: tile.Descriptor
    work: Work
    whole: Any
    out: Writer

    def at(self, batch: Batch, rows: Index, cols: Index) -> Self:
        return self

    @tile.function
    def store(self, row: Index, col: Index, x: Tile) -> None:
        if self.whole:
            self.out.store(row, col, x)
        else:
            tile.store(self.slot, row - self.work.row, col - self.work.col, x)

    def prefetch(self, row: Index, col: Index, shape: Shape) -> None:
        """The slots are used again and again, so they are in a cache."""


@dataclass(frozen=True)
class Partials:
    """A slot for each part of a block, and a counter for each sub-group's tile of it."""

    sums: Slots
    rows: Index
    pitch: Index
    counters: Slots | None  # None where a second launch adds the parts
    blocks: bool
    most_awaited: int = 8  # parts

    def _slot(self, slot: Index) -> tile.Descriptor:
        rows, cols = (self.rows, self.pitch) if self.blocks and tile.target().block_2d else (None, None)
        cols = self.pitch if self.counters is None else cols
        return tile.Descriptor(self.sums[slot], rows, cols, self.pitch, blocks=self.blocks)

    @tile.function
    def total(
        self, work: Work, slots: Callable[[Index], Index], parts: Index, row: Index, col: Index, shape: Shape
    ) -> Tile:
        """Several parts are on their way at once, where the registers allow."""
        total, target = tile.zeros(shape, self.sums.base.dtype), tile.target()
        words = tile.cdiv(shape[0] * shape[1] * total.dtype.itemsize, 4 * target.width)
        count = min(max(target.habits.awaited_words // words, 1), self.most_awaited)
        for first in range(0, parts, count):
            own = [self._slot(slots(tile.minimum(first + at, parts - 1) if at else first)) for at in range(count)]
            loaded = [emitter().settle(tile.load(x, row - work.row, col - work.col, shape)) for x in own]
            total = sum([tile.where(first + at < parts, x, 0) if at else x for at, x in enumerate(loaded)], total)
        return total

    @tile.function
    def contribute(
        self,
        product: Product,
        work: Work,
        block: Index,
        slots: Callable[[Index], Index],
        part: Index,
        parts: Index,
        whole: Any,
    ) -> None:
        """Computes one of a block's parts, each of which has the slot `slots(part)`."""
        out, member = product.writer(work), product.loop.member()
        product.multiply(work, _Share(self._slot(slots(part)), work, whole, out))
        if self.counters is not None and (parts > 1) & (member < product.loop.members):
            counter = self.counters[block] + member
            tile.fence()
            if tile.atomic("iadd", counter, 1) == parts - 1:
                tile.atomic("store", counter, 0)
                tile.fence()
                product.loop.sweep(
                    work, lambda row, col, shape: out.store(row, col, self.total(work, slots, parts, row, col, shape))
                )


@dataclass(frozen=True)
class BlockDispatch:
    """Default dispatch, and k-slicing: `parts` work-groups for each block of a swizzled grid."""

    grid: Grid
    swizzle: Swizzle
    padded: tuple[Index, Index]
    slicing: KSlicing
    parts: Index
    partials: Partials | None
    local_groups: bool  # local slices are work-groups too

    def place(self, block: Index) -> tuple[Index, Index, Index]:
        """In the batch, and down and across the grid."""
        batch, index = divmod(block, self.padded[0] * self.padded[1])
        return batch, *self.swizzle.tile(index, self.padded[1])

    @tile.function
    def run(self, group: Index, product: Product) -> None:
        block, part = divmod(group, self.parts)
        batch, i, j = self.place(block)
        if self.local_groups:
            work = self.grid.work(batch, i, j, *self.slicing.bounds(*divmod(part, self.slicing.local_ratio)))
        else:
            first, last = (self.slicing.bounds(part, local) for local in (0, self.slicing.local_ratio - 1))
            own = self.slicing.bounds(part, tile.sub_group_id() // product.loop.members)
            work = self.grid.work(batch, i, j, *own, (first[1] - first[0], last[1] - last[0]))
        if (work.row < work.row_end) & (work.col < work.col_end):
            if self.partials is None:
                product.multiply(work, product.writer(work))
            else:
                self.partials.contribute(product, work, block, lambda p: group - part + p, part, self.parts, False)


@dataclass(frozen=True)
class AddingParts:
    """The second launch of k-slicing. Each work-group takes a `piece` of a block."""

    first: BlockDispatch
    piece: Shape
    counts: tuple[Index, Index]  # of the pieces, down and across a block

    @tile.function
    def run(self, group: Index, out: Writer) -> None:
        first, (block, index) = self.first, divmod(group, self.counts[0] * self.counts[1])
        work, (i, j) = first.grid.work(*first.place(block), 0, 0), divmod(index, self.counts[1])
        row, col = work.row + i * self.piece[0], work.col + j * self.piece[1]
        if first.partials is not None and (row < work.row_end) & (col < work.col_end):
            x = first.partials.total(work, lambda part: block * first.parts + part, first.parts, row, col, self.piece)
            out.at(work.batch, work.row_end, work.col_end).store(row, col, x)


@dataclass(frozen=True)
class StreamKDispatch:
    """Stream-K: a work-group's run of k-steps may begin and end inside blocks. Batches lie end to end in M."""

    grid: Grid
    plan: StreamK
    blocks_m: Index
    k: Index
    step: Index
    partials: Partials

    def _slot(self, group: Index, block: Index) -> Index:
        """A work-group shares at most two blocks: its first and its last."""
        return 2 * group + (self.plan.span(group)[0] < block * self.plan.iters_per_tile)

    def _contribute(self, group: Index, block: Index, product: Product) -> None:
        (first, end), steps = self.plan.span(group), self.plan.iters_per_tile
        start, (row, j) = block * steps, self.plan.coordinates(block)
        k, k_end = tile.maximum(first - start, 0) * self.step, tile.minimum(end - start, steps) * self.step
        work = self.grid.work(row // self.blocks_m, row % self.blocks_m, j, k, tile.minimum(k_end, self.k))
        lowest = self.plan.owner(start)
        parts = self.plan.owner(start + steps - 1) - lowest + 1
        self.partials.contribute(
            product, work, block, lambda p: self._slot(lowest + p, block), group - lowest, parts, parts == 1
        )

    @tile.function
    def run(self, group: Index, product: Product) -> None:
        first, end = self.plan.span(group)
        for block in range(first // self.plan.iters_per_tile, (end - 1) // self.plan.iters_per_tile + 1):
            self._contribute(group, block, product)


@dataclass(frozen=True)
class FromGroup:
    """For a launch that takes over where another has stopped."""

    dispatch: BlockDispatch | StreamKDispatch
    first: Index

    def run(self, group: Index, product: Product) -> None:
        self.dispatch.run(self.first + group, product)


def add_parts(dispatch: Any, out: Writer) -> None:
    """A kernel, for `AddingParts`."""
    dispatch.run(tile.group_id(), out)


def gemm(product: Product, dispatch: Any, workers: Workers) -> None:
    """The GEMM kernel."""
    workers.each(lambda piece: dispatch.run(piece, product))
