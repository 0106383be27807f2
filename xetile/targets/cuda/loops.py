"""The main loops of sm_90. In the fast one, some warps feed a ring of stages, and the others multiply with wgmma."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from xetile import tile
from xetile.base import dtypes
from xetile.base.dtypes import DType
from xetile.compiler.values import scalar
from xetile.core import SIZE_LIMIT
from xetile.group.operands import Loader, Transposed, Writer
from xetile.group.work import Visitor, Work
from xetile.targets.cuda import wgmma
from xetile.targets.cuda.boxes import UNIT, Boxes, WindowBoxes, box_of, expect, turn
from xetile.targets.cuda.instructions import ROW, cuda, once, ptx, publish, wait
from xetile.targets.cuda.ring import Ring, Stage, local_address
from xetile.targets.cuda.tiling import LOADED, TURNED, Feed, Tiling
from xetile.targets.cuda.wgmma import Shared, no_sums
from xetile.tile import Index, Shape, Tile


@tile.function
def _walk(work: Work, shape: Shape, exact: bool, visit: Callable[[Work], None]) -> None:
    """A block may be larger than the registers can hold."""
    if exact:
        return visit(work)
    for row in tile.at_least_once(work.row, work.row_end, shape[0]):
        for col in tile.at_least_once(work.col, work.col_end, shape[1]):
            visit(replace(work, row=row, col=col))
    return None


@dataclass(frozen=True)
class InParts:
    """A main loop for blocks of any size, from one for blocks of `shape`."""

    loop: Any
    shape: Shape
    exact: bool  # no block is larger

    stays_inside = False
    members = property(lambda self: self.loop.members)

    def member(self) -> Index:
        return self.loop.member()

    def multiply(self, a: Loader, b: Loader, work: Work, out: Writer) -> None:
        _walk(work, self.shape, self.exact, lambda part: self.loop.multiply(a, b, part, out))

    def sweep(self, work: Work, visit: Visitor) -> None:
        _walk(work, self.shape, self.exact, lambda part: self.loop.sweep(part, visit))


@dataclass(frozen=True)
class WgmmaLoop:
    """What `Persistent` makes each warp's own main loop from."""

    tiling: Tiling
    dtype: DType  # of the sums
    exact: bool
    chunk: int  # columns that go to the writer at once
    band: int  # rows of a stage that a warp loads at once

    def feeder(self, ring: Ring) -> InParts:
        return InParts(_Feeder(self.tiling, ring, self.band), self.tiling.shape, self.exact)

    def multiplier(self, ring: Ring) -> InParts:
        return InParts(_Multiplier(self.tiling, ring, self.dtype, self.chunk), self.tiling.shape, self.exact)


@dataclass(frozen=True)
class _Role:
    tiling: Tiling
    ring: Ring

    members = property(lambda self: self.tiling.shape[0] // 16)


@dataclass(frozen=True)
class _Feeder(_Role):
    band: int

    def member(self) -> Index:
        return self.members

    def sweep(self, work: Work, visit: Visitor) -> None:
        """It stores nothing."""

    @tile.function
    def _copy(
        self, boxes: Boxes, feed: Feed, work: Work, row: Index, k: Index, to: Index, landed: Index, cluster: int
    ) -> None:
        """In a cluster, each work-group fetches every other box for both."""
        box, along_k = box_of(feed, cluster), feed.along_k and feed.way != TURNED
        step = box[0 if along_k else 1]
        for index, top in enumerate(range(0, feed.rows, step)):
            place = (row + top, k) if along_k else (k, row + top)
            if cluster == 1 or self.ring.rank == index % cluster:
                boxes.load(work.batch, *place, to + top * ROW, landed, cluster > 1)

    @tile.function
    def _load(
        self, source: Loader, feed: Feed, work: Work, row: Index, end: Index, k: Index, to: Index, helper: Index
    ) -> None:
        """Most steps lie inside the matrix, and need no check of its edges."""
        if self.band > 8 and (row + feed.rows <= end) & (k + self.tiling.depth <= work.k_end):
            self._bands(source.at(work.batch, None, None), feed, row, k, to, helper, self.band)
        else:
            self._swap_rows()
            self._bands(source.at(work.batch, end, work.k_end), feed, row, k, to, helper, min(self.band, 16))
            self._swap_rows()

    def _swap_rows(self) -> None:
        """With narrower bands a warp writes rows that are another's at other steps, so the warps meet in between."""
        if self.band > 16:
            ptx(f"bar.sync 1, {32 * self.tiling.helpers};")

    @tile.function
    def _bands(self, source: Loader, feed: Feed, row: Index, k: Index, to: Index, helper: Index, band: int) -> None:
        depth = self.tiling.depth
        band = 8 if feed.dtype.itemsize == 1 else band
        for top in range(helper * band, feed.rows, self.tiling.helpers * band):
            if feed.along_k:
                x = source.load(row + top, k, (band, depth))
            else:
                x = source.load(row + top // depth * depth, k + top % depth, (depth, band)).T
            cuda().store_swizzled(to + top * ROW, tile.to_tf32(x) if feed.dtype.itemsize == 4 else x.astype(feed.dtype))

    @tile.function
    def _help(self, operands: list[Any], work: Work, k: Index, stage: Stage, helper: Index) -> None:
        for (source, feed, row, to), end in zip(operands, work.extents, strict=True):
            if feed.way == LOADED:
                self._load(source, feed, work, row, end, k, to, helper)
        if TURNED in self.tiling.ways:
            wait(stage.landed, stage.parity)
            turned = [(feed, to) for _, feed, _, to in operands if feed.way == TURNED]
            first = (helper + stage.number) % self.tiling.helpers  # an odd unit goes round, but each keeps its warp
            for top in range(first * UNIT, sum(feed.rows for feed, _ in turned), self.tiling.helpers * UNIT):
                turn(turned[0][1] + top * ROW, turned[0][0].dtype)
        publish()
        ptx(once("mbarrier.arrive.shared::cta.b64 _, [$0]"), stage.full)

    @tile.function
    def multiply(self, a: Any, b: Any, work: Work, out: Writer) -> None:
        tiling, warp = self.tiling, tile.sub_group_id() % 4
        b = b if isinstance(b, Boxes | WindowBoxes) else Transposed(b)
        copied = sum(feed.size for feed in (tiling.a, tiling.b) if feed.way != LOADED)
        for k in tile.at_least_once(work.k, work.k_end, tiling.depth):
            stage = self.ring.when_empty()
            operands = [
                (a, tiling.a, work.row + self.ring.rank * tiling.a.rows, stage.address),
                (b, tiling.b, work.col, stage.address + tiling.a.size),
            ]
            if copied and (not tiling.helpers or warp == 0):
                expect(landed := stage.landed if TURNED in tiling.ways else stage.full, copied)
                at = tile.where(k < work.k_end, k, SIZE_LIMIT)  # an empty slice of K takes one step of zeros
                for (source, feed, row, to), cluster in zip(operands, (1, tiling.cluster), strict=True):
                    if feed.way != LOADED:
                        self._copy(source, feed, work, row, at, to, landed, cluster)
            if tiling.helpers and warp >= 4 - tiling.helpers:
                self._help(operands, work, k, stage, warp - (4 - tiling.helpers))


@dataclass(frozen=True)
class _Multiplier(_Role):
    dtype: DType
    chunk: int

    def member(self) -> Index:
        return self.ring.rank * (4 * self.tiling.groups) + tile.sub_group_id()

    @tile.function
    def sweep(self, work: Work, visit: Visitor) -> None:
        row = work.row + 16 * self.member()
        if row < work.row_end:
            for left in range(0, self.tiling.width, self.chunk):
                visit(row, work.col + left, (16, min(self.chunk, self.tiling.width - left)))

    def _start(self, sums: Tile, stage: Stage, anew: bool = False) -> Tile:
        a, b = self.tiling.a, self.tiling.b
        left = Shared(stage.address + tile.sub_group_id() // 4 * (64 * ROW), a.dtype, a.along_k)
        return wgmma.start(sums, left, Shared(stage.address + a.size, b.dtype, b.along_k), anew=anew)

    @tile.function
    def _product(self, start: Index, stop: Index) -> Tile:
        """A stage's product begins before that of the stage before has ended."""
        sums, before = no_sums(self.tiling.width, self.dtype), scalar(0)
        for k in tile.at_least_once(start, stop, self.tiling.depth):
            stage = self.ring.when_full()
            sums = wgmma.wait(self._start(sums, stage), 1)
            self.ring.release(before, k > start)
            before = stage.empty
        sums = wgmma.wait(sums)
        self.ring.release(before)
        return sums

    @tile.function
    def _stage_by_stage(self, b: Any, work: Work) -> Tile:
        """While one warp group adds a stage's sums to its totals, the other has the tensor cores."""
        sums, weights = no_sums(self.tiling.width, self.dtype), getattr(b, "scaled", None)
        scales = weights and weights.at(work.batch, None, None).scales
        for k in tile.at_least_once(work.k, work.k_end, self.tiling.depth):
            scale = cuda().settle(scales.load(k, work.col, self.tiling.width)) if scales else None
            stage = self.ring.when_full()
            part = wgmma.wait(self._start(sums, stage, True))
            self.ring.release(stage.empty)
            sums = sums + part if scale is None else tile.multiply_add(part, scale, sums)
        return sums

    @tile.function
    def multiply(self, a: Any, b: Any, work: Work, out: Writer) -> None:
        row = work.row + 16 * self.member()
        if hasattr(out, "prefetch_inputs"):
            out.prefetch_inputs(row, work.col, (16, self.tiling.width))
        if (run := self.tiling.run) == self.tiling.depth:
            sums = self._stage_by_stage(b, work)
        elif run:
            sums = no_sums(self.tiling.width, self.dtype)
            for k in tile.at_least_once(work.k, work.k_end, run):
                sums += self._product(k, tile.minimum(k + run, work.k_end))
        else:
            sums = self._product(work.k, work.k_end)
        if row < work.row_end:
            for left in range(0, self.tiling.width, self.chunk):
                out.store(row, work.col + left, sums[:, left : left + self.chunk])


@tile.function
def only_products(x: tile.Pointer, feed: Feed, trips: Index) -> None:
    """Multiplies one stage of zeros again and again."""
    stage, sums = local_address(feed.size), no_sums(feed.rows, x.dtype)
    cuda().store_swizzled(stage + tile.sub_group_id() * (32 * ROW), tile.zeros((32, ROW // 4), dtypes.int32))
    publish()
    tile.barrier()
    for _ in tile.at_least_once(0, trips):
        operand = Shared(stage, feed.dtype, True)
        sums = wgmma.wait(wgmma.start(sums, operand, operand), 1)
    tile.store(tile.Descriptor(x, 16, 64, 64), 0, 0, wgmma.wait(sums))
