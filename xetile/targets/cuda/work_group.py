"""Group tiles on sm_90. Operands come through rings in local memory, and warp groups multiply them with wgmma."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from xetile import tile
from xetile.base import dtypes
from xetile.compiler.emitter import Emitter
from xetile.compiler.group_tiles import GroupTile
from xetile.compiler.ranges import Trips
from xetile.compiler.values import Value, facts_of
from xetile.compiler.work_group import LEFT, RIGHT, Load, Product, Site, WorkGroup
from xetile.group.layouts import Blocks, Layout, Split, blocks_of
from xetile.group.sources import is_column_major
from xetile.targets.cuda import swizzled, wgmma, wide_products
from xetile.targets.cuda.boxes import Boxes, BoxWriter, Outbox
from xetile.targets.cuda.feeds import Feed, OwnFeed
from xetile.targets.cuda.flights import LANDS_AT_BRANCHES, NEVER_CHAINED, Flight, Flights, Taken
from xetile.targets.cuda.instructions import ROW, TURNS, WORKERS, is_double_product, ptx, publish
from xetile.targets.cuda.plan import BAND, Plan, stage_types, suits_lanes
from xetile.targets.cuda.roles import Roles
from xetile.targets.cuda.tiling import SLOT
from xetile.targets.cuda.wgmma import Shared
from xetile.targets.gpu import layouts
from xetile.targets.gpu.loop import ENGINE_DEPTH_BYTES
from xetile.targets.gpu.work_group import WHOLE, GpuWorkGroup
from xetile.tile import Descriptor, Index, Shape, Tile

_SUMS = {1: 160, 2: 192, 3: 112, 4: 72}  # registers that a lane has for its tiles, by the warp groups


class _InStage(NamedTuple):
    taken: Taken
    feed: Feed
    address: tile.Scalar


def _banded(down: int, across: int) -> Blocks:
    return Blocks(Split(4 * down, 1, BAND, True), Split(across, 4 * down, 64).whole)


def _reads(layout: Blocks, product: Product) -> int:
    """A lane has an eighth of its warp's rows, and a quarter of its columns."""
    height, width = layout.local_shape(product.shape)
    return height + 2 * width


def _from_own_stage(source: Any, shape: Shape) -> GroupTile:
    """The lanes' reads need no fence: a product takes them all, and has ended before the stage is given back."""
    return GroupTile(shape, source.dtype, lambda share: share.load(source, 0, 0, shape))


class CudaWorkGroup(GpuWorkGroup):
    emit: Any
    default_ahead = 1

    def __init__(self, emit: Emitter, survey: WorkGroup) -> None:
        super().__init__(emit, survey)
        self.plan = plan = Plan(survey, emit.sub_groups, lambda x: self.layout_of(x) if x else self.layout, self.layout)
        self._in_fragments = any(self._on_tensor_cores(x) or plan.on_lanes(x) for x in survey.products)
        self.store_piece = (BAND, 64) if self._in_fragments else (8, WHOLE)
        self._flights = Flights(emit.sub_groups // 4 if plan.rings and plan.turns == 1 and emit.sub_groups <= 16 else 1)
        self._in_stages: dict[Load, _InStage] = {}  # the operands of products
        self._roles: Roles | None = None
        self._outbox: Outbox | None = None
        self._running_on: GroupTile | None = None  # the head of the loop that has just ended, if its products ran on
        self._relayed: int | None = None  # the depth of the loop that the teams take turns at
        self._takes: list[list[Any]] = []  # the rings that each loop around this point has taken from
        self.is_repeated = plan.is_persistent
        if plan.rings and survey.emit.named_barriers >= TURNS:
            raise ValueError(f"a kernel with group products has at most {TURNS - 1} named barriers on sm_90; use fewer")

    # The kernel as a whole

    def run(self, kernel: Callable[[], None]) -> None:
        if self.plan.rings:
            self._roles, self.is_busy = Roles(self), True
            self._roles.run(kernel)
            return
        if self.survey.schedule.resident:
            self.emit.hold(self.survey.schedule.resident)
        kernel()
        self.finish()

    def begin_work(self) -> None:
        slots = self.plan.slots or self.plan.given_slots
        if slots:
            start = self.emit.local_address(self.plan.workers * slots * SLOT, 1024)
            self.emit.outbox = self._outbox = Outbox(start + self.emit.warp * (slots * SLOT), slots)
        self._flights.begin_turns()

    def end_work(self) -> None:
        self._flights.end_turns()
        if self._outbox:
            self._outbox.drain()

    def finish(self) -> None:
        self.finish_reductions()
        self._flights.land_all(self._flights.own)
        self._flights.tidy(math.inf)

    def member(self) -> tile.Scalar:
        own = super().member()
        return own if self.plan.turns == 1 else own % self.plan.sub_groups

    def meet_all(self, warps: int) -> None:
        """The kernel's own barrier, which the feeding warps join: they must not load what is not yet stored."""
        self._flights.end_turn()
        self.emit.builtins.drain()
        ptx(f"bar.sync 0, {32 * warps};")

    def barrier(self) -> None:
        self._flights.end_turn()
        ptx(f"bar.sync {WORKERS}, {32 * self.emit.sub_groups};" if self.plan.rings else "bar.sync 0;")
        self.emit.memory_changed()

    def scratch(self, count: int, dtype: dtypes.DType) -> tile.Pointer:
        return tile.Pointer(dtype, self.emit.own_memory(count, dtype), count=count)

    def scratch_matrix(self, shape: Shape, dtype: dtypes.DType) -> Descriptor:
        """Its rows are padded, so that those of a fragment fall on different banks."""
        pitch = shape[1] + (16 // dtype.itemsize if min(shape) > 1 else 0)
        return Descriptor(self.scratch(shape[0] * pitch, dtype), *shape, pitch)

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        before, self.emit.loads_fragments = self.emit.loads_fragments, self._in_fragments
        with super().aside():
            yield
        self.emit.loads_fragments = before

    # Layouts

    def _on_tensor_cores(self, x: Product) -> bool:
        return self.uses_engine(x) or is_double_product(x.shape, x.depth, x.dtype, x.engine)

    def product_layout(self, product: Product, members: int | None) -> Blocks:
        (m, n), survey = product.shape, self.survey

        def registers(layout: Blocks) -> int:
            return layouts.held_bytes(layout, survey.most_held, 1) // 128

        def cost(layout: Blocks) -> tuple[Any, ...]:
            """A warp group with a second band of rows does not run beside another."""
            (height, width), groups = layout.local_shape(product.shape), layout.members // 4
            is_cramped = registers(layout) > _SUMS.get(groups, 0) or width > 256 or height * width > 4096
            is_alone = height > BAND and (groups == 1 or survey.is_chained)
            return is_cramped, height * width * layout.members, is_alone, groups, layout.cols.count

        counts = [members // 4] if members else list(_SUMS)
        if self.uses_engine(product) and min(m, n) >= 8 and (members or 4) % 4 == 0 and counts[0] in _SUMS:
            teams = [(down, count // down) for count in counts for down in range(1, count + 1) if count % down == 0]
            return min(itertools.starmap(_banded, teams), key=cost)
        if not (self.uses_engine(product) or survey.is_chained or any(product.computed)):
            teams = [
                (down, count // down)
                for count in ([members] if members else (4, 8, 16))
                for down in range(1, count + 1)
            ]
            blocks: list[Any] = [
                blocks_of(Layout(team)) for team in teams if math.prod(team) == (members or math.prod(team))
            ]
            suited: list[Blocks] = [
                x for x in blocks if suits_lanes(x.local_shape(product.shape), product.depth, product.dtype, x.members)
            ]
            if suited:
                return min(suited, key=lambda x: (registers(x) > 64 and x.members == 4, x.members, _reads(x, product)))
        grains = (BAND, 8) if self._on_tensor_cores(product) else (1, self.target.lanes)
        return layouts.for_products(product.shape, members, 16, grains, survey.is_chained, lambda x: registers(x) <= 64)

    def _in_own_form(self, x: Tile) -> Tile:
        """In a kernel with products on the tensor cores, all tiles stay in their fragments."""
        if x.in_fragments or not self._in_fragments:
            return x
        twin = Tile(x.shape, x.dtype, x, x.fragment)
        twin.in_fragments = True
        return twin

    def settled(self, part: Tile) -> Tile:
        return super().settled(self._in_own_form(part))

    # Memory

    def _is_packed(self, x: GroupTile) -> bool:
        return self._in_fragments and x.dtype.itemsize == 2 and self.layout_of(x).local_shape(x.shape)[1] % 8 == 0

    def crossing(self, x: GroupTile, like: GroupTile) -> Value:
        """Two 16-bit elements cross in one register."""
        if self._in_fragments and self.regions and not self.regions[-1].is_loop and x.regions == self.emit.regions:
            with self.emit.in_place():
                return self._crossed(x, like, True)
        return self._crossed(x, like, False)

    def _crossed(self, x: GroupTile, like: GroupTile, is_pinned: bool) -> Value:
        part = self._in_own_form(x.part(self.layout_of(like)))
        if self._is_packed(like):
            words = wgmma.pairs(part)
            return Tile((len(words), self.target.width), dtypes.int32, lambda row, _: words[row])
        return wgmma.pinned(part) if is_pinned and part.dtype.itemsize == 4 else part

    def arrived(self, like: GroupTile, value: Any, sources: Sequence[GroupTile] = ()) -> GroupTile:
        if self._is_packed(like):
            words = [value(row, 0) for row in range(value.shape[0])]
            value = wgmma.from_pairs(self.layout_of(like).local_shape(like.shape), like.dtype, words)
        x = super().arrived(like, value, sources)
        x.notes["head"] = value
        return x

    def store(self, out: Any, row: Index, col: Index, x: GroupTile, hints: Any) -> None:
        with self.emit.in_place() if self.survey.is_chained else contextlib.nullcontext():
            super().store(out, row, col, x, hints)

    def put(self, out: Any, row: Index, col: Index, x: Tile, hints: Any) -> bool:
        """By the copy engine, which knows a matrix's edges and needs whole lines."""
        if type(out) is not Descriptor or out.origin is None or self._outbox is None or hints or not out.row_major:
            return False
        top, left, size = row + out.row_offset, col + out.col_offset, out.dtype.itemsize
        is_whole = x.shape[0] == BAND and x.shape[1] * size % ROW == 0 and size < 8 and out.dtype != dtypes.bool_
        is_placed = facts_of(left).natural and out.run_at(left) * size >= 16 and not out.origin.cuts[1]
        if not (is_whole and is_placed) or self.rewrites(out):
            return False
        is_plain = facts_of(top).natural and not out.origin.cuts[0] and not out.origin.place
        edge = None if is_plain else _Edge(out.set_offset(0, 0))
        rows = out.rows if out.origin.cuts[0] or not out.origin.place else tile.where(top < out.rows, top + BAND, 0)
        BoxWriter(Boxes.wanted(out, (BAND, ROW // size), False), out.dtype, edge, rows).store(top, left, x)
        return True

    # Rings

    def _ringed(self, site: Site) -> tuple[Feed | None, ...]:
        plan = self.plan.ring_of(self.surveyed(site))
        return (None,) * len(site.loads) if plan is None else plan.feeds

    def prefetched(self, site: Site) -> list[tuple[Load, Load]]:
        return [pair for pair, feed in zip(super().prefetched(site), self._ringed(site), strict=True) if feed is None]

    def ahead(self, site: Site) -> int:
        return super().ahead(site) if not any(self._ringed(site)) else int(bool(self.prefetched(site)))

    def trips(self, site: Site, step: Callable[[Index], Any]) -> Iterator[Trips]:
        if not any(self._ringed(site)):
            yield from super().trips(site, step)
            return
        assert site.steps is not None and self._roles is not None
        if self._roles.relay is not None:
            self._roles.relay.take_over()
            self._relayed = len(self.regions)
        yield Trips(site.steps, step)

    def fetch(self, site: Site, k: Index = None) -> list[GroupTile]:
        tiles, known = super().fetch(site, k), self.surveyed(site)
        if (plan := self.plan.ring_of(known)) is None:
            return tiles
        assert self._roles is not None
        taken = self._flights.take(known, self._roles.rings[plan])
        for rings in self._takes:
            rings.append(taken.ring)
        for place, (load, feed) in enumerate(zip(site.loads, plan.feeds, strict=True)):
            if feed is not None:
                address = taken.stage.address + plan.offset(place)
                tiles[place] = (
                    _from_own_stage(load.source.staged(*load.place(k), address), load.shape)
                    if isinstance(feed, OwnFeed)
                    else self._in_stage(load, known.loads[place], taken, feed, address)
                )
        return tiles

    def _in_stage(self, load: Load, known: Load, taken: Taken, feed: Feed, address: tile.Scalar) -> GroupTile:
        role = known.role
        runs_down = is_column_major(load.source) if role is None else (role.summed_axis == 0) == feed.along_k
        lines = swizzled.Lines(address, feed)

        def recipe(share: Any) -> Any:
            taken.is_read = True
            return (
                share.T.load(lines, 0, 0, load.shape[::-1]) if runs_down else share.load(lines, 0, 0, load.shape)
            ).astype(x.dtype)

        x = GroupTile(load.shape, load.source.dtype, recipe)
        if role is not None:
            self._in_stages[load] = _InStage(taken, feed, address)
        return x

    def tidy(self) -> None:
        self._flights.tidy(self.tick)

    # Products

    def step(self, product: Product, shape: Shape) -> int:
        size = self.operand_types(product)[0].itemsize
        return ENGINE_DEPTH_BYTES // size if self.uses_engine(product) else 8

    def _from_stage(
        self, x: GroupTile, side: int, layout: Blocks, product: Product
    ) -> tuple[list[Shared], Taken] | None:
        """For each of this warp group's bands of it."""
        found = self._in_stages.get(x.load)
        if found is None or found.feed.dtype != stage_types(product)[side]:
            return None
        return self._operands(found.address, found.feed, side, layout, product), found.taken

    def _operands(self, address: tile.Scalar, feed: Feed, side: int, layout: Blocks, product: Product) -> list[Shared]:
        if side == LEFT:
            bands, group = layout.rows.share(product.shape[0]) // BAND, layout.rows.member // 4
            starts = [(group + band * (layout.rows.count // 4)) * 64 for band in range(bands)]
        else:
            starts = [layout.cols.member * layout.cols.share(product.shape[1])]
        size = ROW if feed.along_k else feed.lines * ROW // 64
        return [Shared(address + start * size, feed.dtype, feed.along_k, feed.lines) for start in starts]

    def _stored(self, b: GroupTile, layout: Blocks, product: Product) -> list[Shared] | None:
        """A right operand that is more than a load, which the warps put into local memory themselves."""
        feed = self.plan.computed_feed(product)
        if not self.emit.has_room(feed.size + 1024, self.plan.resident):
            return None
        x, count = b.T if feed.along_k else b, self.emit.sub_groups
        share = Blocks(Split(count, 1, 8))
        part = x.part(share)
        part = self.settled(feed.converted(part))
        address = self.emit.local_address(feed.size, 1024)
        self._flights.land_all(self._flights.running)
        self._before_writing(layout)
        ((top, _),) = share.rows.spans(x.shape[0])
        for panel, left in enumerate(range(0, x.shape[1], feed.length)):
            self.emit.store_swizzled(address + (top + panel * feed.lines) * ROW, part[:, left : left + feed.length])
        publish()
        self.meet(layout)
        return self._operands(address, feed, RIGHT, layout, product)

    def _on_lanes(self, a: _InStage, b: _InStage, acc: GroupTile, product: Product) -> GroupTile:
        layout, operands = self.layout_of(acc), []
        for side, (taken, feed, address) in enumerate((a, b)):
            taken.is_read = True
            ((start, _),) = layout.split(side).spans(product.shape[side])
            operands.append(wide_products.Operand(address, feed, start))
        sums = self.settled(acc.part(layout))
        return self.holding(acc.shape, layout, wide_products.multiply(sums, operands[0], operands[1], product.depth))

    def multiply(self, a: GroupTile, b: GroupTile, acc: GroupTile, engine: str) -> GroupTile:
        product, layout, flights = self.products[-1], self.layout_of(acc), self._flights
        stages = [self._in_stages.get(x.load) for x in (a, b)]
        if self.plan.on_lanes(product) and stages[0] and stages[1]:
            return self._on_lanes(stages[0], stages[1], acc, product)
        if not self.plan.on_wgmma(product):
            return super().multiply(a, b, acc, engine)
        left, right = self._from_stage(a, LEFT, layout, product), self._from_stage(b, RIGHT, layout, product)
        rights = right[0] if right else self._stored(b, layout, product)
        if rights is None:
            return super().multiply(a, b, acc, engine)
        dtype = stage_types(product)[LEFT]
        lefts = left[0] if left else wgmma.as_left(self._in_own_form(a.part(layout.unsplit(1))), dtype)
        before = acc.notes.get("flight")
        before = before if before in flights.own and not self.emit.loop_facts.get(NEVER_CHAINED) else None
        is_head = "head" in acc.notes and acc.held is None
        sums = before.sums if before else acc.notes["head"] if is_head else self._in_own_form(acc.part(layout))
        sums = self.settled(sums)
        flights.take_turn()
        sums = wgmma.start(sums, lefts, rights[0], dtype, product.depth * dtype.itemsize // 32, acc.is_zero)
        root = None if not (left and right) else before.root if before else acc
        flight = Flight(sums, self.emit.regions, [x[1] for x in (left, right) if x], root)
        flights.add(flight, before)
        if not (left or self.survey.is_chained):
            flights.make_way()
        result = self.in_registers(acc.shape, acc.dtype, layout, lambda: flights.land(flight))
        result.notes["flight"] = flight
        return result

    # Control flow

    def entering(self, tiles: list[GroupTile]) -> list[Value]:
        values = super().entering(tiles)
        self._flights.land_all(self._flights.running)
        self.tidy()
        self._takes.append([])
        return values

    def branching(self, tiles: list[GroupTile]) -> None:
        super().branching(tiles)
        self._flights.land_all(self._flights.running if self.emit.loop_facts.get(LANDS_AT_BRANCHES) else [])

    def _waits(self, x: GroupTile) -> bool:
        return x.held is None and (x.notes.get("flight") in self._flights.own or any(map(self._waits, x.sources)))

    def carried(self, heads: list[GroupTile], results: list[GroupTile]) -> list[Value]:
        """What needs no product that still runs is worked out first. A narrow tile waits: it may be one's operand."""
        flights, takes, values = self._flights, self._takes.pop(), dict[int, Value]()
        for place, (head, x) in enumerate(zip(heads, results, strict=True)):
            if flights.own and x.dtype.itemsize == 4 and not self._waits(x):
                values[place] = wgmma.pinned(self.crossing(x, head))
        if values:
            flights.keep_in_order()
        self._running_on = None
        waiting = [place for place in range(len(heads)) if place not in values]
        if len(waiting) == 1 and len(set(takes)) == len(takes):
            head, flight = heads[waiting[0]], results[waiting[0]].notes.get("flight")
            is_unread = not any(isinstance(key, Blocks) for key in head.notes)
            if flight is not None and is_unread and flights.can_run_on(head, flight):
                flights.end_turn()
                self._running_on, values[waiting[0]] = head, flights.run_on()
        flights.land_all(flights.own)
        return [
            values[place] if place in values else self.crossing(x, head)
            for place, (head, x) in enumerate(zip(heads, results, strict=True))
        ]

    def ending(self) -> None:
        super().ending()
        self.finish()

    def left(self, heads: list[GroupTile]) -> None:
        if self._relayed == len(self.regions) and self._roles is not None and self._roles.relay is not None:
            self._roles.relay.hand_over()
            self._relayed = None
        if (head := self._running_on) is not None:
            sums, self._running_on = self._flights.after_loop(head.notes["head"]), None
            head.notes["held"] = self.emit.regions[-1], self.holding(head.shape, head.layout, sums)


class _Edge:
    def __init__(self, out: Descriptor) -> None:
        self._out = out

    def store(self, row: Index, col: Index, x: Tile) -> None:
        tile.store(self._out, row, col, x)
