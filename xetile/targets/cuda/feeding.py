"""The warps that fill the rings. They run the kernel too, as a twin of its first sub-group that changes no memory.

Their group tiles are empty, as in a survey. So they follow the kernel's loops and branches far ahead of the warps
that multiply, and where the kernel loads a tile, they start it on its way.
"""

import math
from typing import Any

from xetile import tile
from xetile.base import dtypes
from xetile.compiler.emitter import Emitter
from xetile.compiler.facts import Facts
from xetile.compiler.group_tiles import GroupTile
from xetile.compiler.work_group import Load, Site, WorkGroup
from xetile.core import SIZE_LIMIT
from xetile.group.sources import ends_of, is_column_major, load_from
from xetile.targets.cuda.boxes import Boxes, expect, turn
from xetile.targets.cuda.feeds import COPIED, LOADED, TURNED, UNIT, Feed, OwnFeed
from xetile.targets.cuda.instructions import ARRIVE, HELPERS, ROW, Counter, cuda, once, ptx, publish, wait
from xetile.targets.cuda.plan import Plan, RingPlan, mapped_descriptor
from xetile.targets.cuda.ring import Ring, Stage
from xetile.tile import Descriptor, Index, Scalar


class _Fill:
    """One tile on its way to `to`. Its place is given by its first line, and where that starts."""

    def __init__(self, load: Load, feed: Feed, k: Index, to: Index) -> None:
        self.load, self.feed, self.to, self.source = load, feed, to, load.source
        if feed.way != LOADED and mapped_descriptor(load) is None:  # a map has no edge where a slice of K is empty
            k = tile.where(k < load.site.steps.stop, k, SIZE_LIMIT)
        self.place, self.by_columns = load.place(k), is_column_major(load.source)

    def oriented(self, line: Any, inner: Any) -> Any:
        """As a row and a column, or the reverse."""
        return (inner, line) if self.by_columns else (line, inner)

    @property
    def lines_left(self) -> Index:
        """Where the source ends before its map does."""
        source = self.source
        origin = source.origin if type(source) is Descriptor else None
        is_cut = any(origin.cuts) if origin else getattr(source, "pages", None) is not None
        if self.feed.way != COPIED or not is_cut:
            return None
        return self.oriented(*ends_of(source))[0] - self.oriented(*self.place)[0]

    def _boxes(self, line: Index, inner: Index, box: tile.Shape) -> tuple[Any, Index, Index]:
        source = self.source
        if mapped_descriptor(self.load) is None:
            return source.boxes, line, inner
        if type(source) is not Descriptor:
            source, line = source.locate(line)
        down, across = self.oriented(source.row_offset, source.col_offset)
        return (
            Boxes.wanted(source, box, self.feed.is_tf32, "none" if self.feed.way == TURNED else "128B"),
            line + down,
            inner + across,
        )

    @tile.function
    def copy(self, barrier: Index, cluster: int) -> None:
        """In a cluster, each work-group fetches every other box for both."""
        feed, (line, inner), page = self.feed, self.oriented(*self.place), getattr(self.source, "page", 0)
        if isinstance(feed, OwnFeed):
            self.source.copy(*self.place, self.to, barrier)
            return
        cluster = cluster if getattr(getattr(self.source, "boxes", None), "cluster", 1) > 1 else 1
        box = feed.box(cluster)
        if feed.way == TURNED:
            boxes, line, inner = self._boxes(line, inner, box)
            for panel in range(feed.panels):
                for top in range(0, feed.lines, UNIT):
                    boxes.copy(
                        line + panel * feed.length, inner + top, self.to + (panel * feed.lines + top) * ROW, barrier
                    )
            return
        box = math.gcd(page, box[0]), box[1]
        for top in (
            tile.at_least_once(0, feed.lines, box[0]) if page and box[0] < feed.lines else range(0, feed.lines, box[0])
        ):
            boxes, first, start = self._boxes(line + top, inner, box)
            for panel in range(feed.panels):
                if cluster == 1 or tile.group_id() % cluster == (panel + top // box[0]) % cluster:
                    boxes.copy(
                        first,
                        start + panel * feed.length,
                        self.to + (panel * feed.lines + top) * ROW,
                        barrier,
                        cluster > 1,
                    )

    @tile.function
    def clear(self, first: Index) -> None:
        """Its lines from this one on."""
        lane = cuda().lane
        for top in range(tile.maximum(first, 0), self.feed.lines, 4):
            line = top + (lane >> 3)
            for panel in range(self.feed.panels):
                place = self.to + (line + panel * self.feed.lines) * ROW + (lane & 7) * 16
                ptx("@$0 st.shared.v4.b32 [$1], {0, 0, 0, 0};", line < self.feed.lines, place)

    @tile.function
    def bands(self, source: Any, helper: Index, helpers: int, band: int) -> None:
        feed, (row, col) = self.feed, self.place
        band = 8 if feed.dtype.itemsize == 1 else band
        role = self.load.site.role_of(self.load)
        runs_down = (role.summed_axis == 0) == feed.along_k
        for top in range(helper * band, feed.panels * feed.lines, helpers * band):
            line, inner = (top, 0) if feed.panels == 1 else (top % feed.lines, top // feed.lines * feed.length)
            if runs_down:
                x = load_from(source, row + inner, col + line, (feed.length, band)).T
            else:
                x = load_from(source, row + line, col + inner, (band, feed.length))
            cuda().store_swizzled(self.to + top * ROW, feed.converted(x))

    def within_tile(self) -> Any:
        """A stage may be larger than its tile, and a descriptor without extents vouches only for that."""
        source, ends = self.source, (at + size for at, size in zip(self.place, self.load.shape, strict=True))
        if type(source) is not Descriptor:
            return source
        return source.clipped(*(end if own is None else None for end, own in zip(ends, source.shape, strict=True)))

    def is_inside(self) -> Any:
        feed, role, is_inside = self.feed, self.load.site.role_of(self.load), True
        sides = (feed.rows, feed.panels * feed.length) if feed.along_k else (feed.rows, feed.lines)
        for at, size, end in zip(
            self.place, sides if role.summed_axis else sides[::-1], ends_of(self.source), strict=True
        ):
            is_inside = is_inside & (end is None or (at >= 0) & (at + size <= end))
        return is_inside


class Feeder(WorkGroup):
    def __init__(self, emit: Emitter, worker: Any, rings: dict[RingPlan, Ring], spare: Scalar) -> None:
        super().__init__(emit)
        self._worker, self._rings, self._spare, self._rounds = worker, rings, spare, Counter(2)
        self._plan: Plan = worker.plan

    def member(self) -> Scalar:
        return Scalar(dtypes.int32, tile.scalar(0).register, Facts.of(0))

    def rewrites(self, out: Any) -> bool:
        return bool(self._worker.rewrites(out))

    def fetch(self, site: Site, k: Index = None) -> list[GroupTile]:
        site.known = self._worker.surveyed(site)
        if (plan := self._plan.ring_of(site.known)) is not None:
            self._fill(plan, site, k)
        return super().fetch(site, k)

    @tile.function
    def _fill(self, plan: RingPlan, site: Site, k: Index) -> None:
        helpers, warp = self._plan.helpers, cuda().warp % 4
        has_copies, needs_help = bool(plan.ways - {LOADED}), bool(plan.ways - {COPIED})
        is_copier, is_helper = has_copies and (not helpers or warp == 0), needs_help and warp >= 4 - helpers
        if is_copier | is_helper:
            stage = self._rings[plan].when_empty()
            pairs = enumerate(zip(site.loads, plan.feeds, strict=True))
            fills = [_Fill(load, feed, k, stage.address + plan.offset(place)) for place, (load, feed) in pairs if feed]
            if is_copier:
                self._copy([x for x in fills if x.feed.way != LOADED], stage, plan)
            if is_helper:
                self._help(fills, stage, warp - (4 - helpers))
                self._rings[plan].announce(stage)

    @tile.function
    def _copy(self, fills: list[_Fill], stage: Stage, plan: RingPlan) -> None:
        """A map cannot be clipped, so the lines beyond a clipped source are cleared once they have landed."""
        ready = stage.landed if TURNED in plan.ways else stage.full
        cuts = [(x, x.lines_left) for x in fills]
        cuts, is_cut = [(x, left) for x, left in cuts if left is not None], False
        for x, left in cuts:
            is_cut = is_cut | (left < x.feed.lines)
        barrier = tile.where(is_cut, self._spare, ready)
        expect(barrier, sum(x.feed.copied for x in fills))
        for x in fills:
            x.copy(barrier, plan.cluster)
        if is_cut:
            wait(self._spare, self._rounds.take())
            for x, left in cuts:
                x.clear(left)
            publish()
            ptx(once(ARRIVE), ready)

    def _swap_lines(self, band: int) -> None:
        """With narrower bands a warp writes lines that are another's at other steps, so the warps meet in between."""
        if band > 16:
            ptx(f"bar.sync {HELPERS}, {32 * self._plan.helpers};")

    @tile.function
    def _load(self, x: _Fill, helper: Index) -> None:
        """Most steps lie inside the matrix, and need no check of its edges."""
        source, helpers, is_cramped = x.source, self._plan.helpers, self._plan.resident > 1 or self._plan.workers > 8
        band = getattr(source, "band", 16 if type(source) is Descriptor else 8)
        band = min(band, 8 if self._plan.workers > 8 else 16 if is_cramped else 32)
        inside = (
            source.set_shape(None, None) if type(source) is Descriptor else getattr(source, "unchecked", lambda: None)()
        )
        if band > 8 and inside is not None and x.is_inside():
            x.bands(inside, helper, helpers, band)
        else:
            self._swap_lines(band)
            x.bands(x.within_tile(), helper, helpers, min(band, 16))
            self._swap_lines(band)

    @tile.function
    def _help(self, fills: list[_Fill], stage: Stage, helper: Index) -> None:
        helpers, before = self._plan.helpers, 0
        for x in (x for x in fills if x.feed.way == LOADED):
            self._load(x, helper)
        for x in (x for x in fills if x.feed.way == TURNED):
            if not before:
                wait(stage.landed, stage.parity)
            first = (
                helper + stage.number + before * (helpers - 1)
            ) % helpers  # an odd unit goes round, but each keeps its warp
            for top in range(first * UNIT, x.feed.size // ROW, helpers * UNIT):
                turn(x.to + top * ROW, x.feed.dtype)
            before += x.feed.size // (ROW * UNIT)
