"""Group tiles on a GPU. Each sub-group holds its share in registers, and shares meet through local memory."""

import functools
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from xetile import tile
from xetile.base.dtypes import DType
from xetile.compiler.emitter import Emitter, LoadPoint
from xetile.compiler.group_tiles import GroupTile
from xetile.compiler.ranges import Range, Trips
from xetile.compiler.values import Value, facts_of
from xetile.compiler.work_group import LEFT, Load, Product, Site, Variable, WorkGroup
from xetile.core import cdiv
from xetile.group.layouts import Blocks
from xetile.group.runs import WIDEST, LaneRuns
from xetile.group.sources import is_column_major, prefetch_from
from xetile.hardware.enums import reduce_op
from xetile.targets.gpu import layouts
from xetile.targets.work_group import Lowering, clipped_to, reduced_shape
from xetile.tile import Descriptor, Index, Scalar, Shape, Tile
from xetile.tile.memory import is_surface

_CACHE_LINE = 64
_LONGEST = 512  # multiply-adds of a sub-group, beyond which a product is a loop
_STRIP = 16, 32  # the rows, or the columns, of a chained product that are multiplied at once
WHOLE = 1 << 20  # an extent that no share reaches


def prefetch_share(source: Any, row: Index, col: Index, shape: Shape, member: Index, members: int) -> None:
    """The `members` sub-groups that all need a tile each fetch a part: whole cache lines across, and a band down."""
    height, width = shape[::-1] if is_column_major(source) else shape
    line = min(width, _CACHE_LINE // source.dtype.itemsize)
    across = math.gcd(members, cdiv(width, line))
    part = cdiv(height, members // across), cdiv(width, line) // across * line
    down, right = member // across * part[0], member % across * part[1]
    if is_column_major(source):
        prefetch_from(source, row + right, col + down, (part[1], part[0]))
    else:
        prefetch_from(source, row + down, col + right, part)


def contiguous_start(load: Load) -> Index:
    """Where the tiles of a descriptor start on its contiguous axis, with what holds of that in every step."""
    axis, steps, source = int(not load.source.column_major), load.site.steps, load.source
    start = (load.row, load.col)[axis] if load.axis != axis else steps.start
    facts = facts_of(start).after("add", facts_of((source.row_offset, source.col_offset)[axis]))
    facts = facts.after("add", facts_of(steps.step)).unbounded() if load.axis == axis else facts
    return Scalar(tile.scalar(0).dtype, None, facts)


class GpuWorkGroup(Lowering):
    store_piece: Shape = WHOLE, WHOLE  # the most of a tile that goes to a surface at once
    deepest = WHOLE  # K of a chained product, up to which its operands' addresses may all be kept
    default_ahead = 2  # steps between a prefetch and its load

    def __init__(self, emit: Emitter, survey: WorkGroup) -> None:
        super().__init__(emit, survey)
        self.target, members = emit.target, None if survey.is_open else emit.sub_groups
        given = [layout for _, _, layout in survey.shapes if layout is not None]
        self.layout = given[0] if given else self._own_layout(members)
        largest = max(layout.members for layout in [self.layout, *given])
        emit.sub_groups = members or largest
        if largest > min(emit.sub_groups, self.target.max_sub_groups):
            raise ValueError(
                f"a layout needs {largest} sub-groups, but there are {emit.sub_groups}, and {self.target.name} has at "
                f"most {self.target.max_sub_groups}; launch with sub_groups={largest}, or use a smaller team"
            )
        self._check_room()
        self.is_repeated = False  # the work-group's code runs again for another
        self._unmet: list[GroupTile] = []  # reductions whose parts wait for a barrier

    # Layouts

    def _own_layout(self, members: int | None) -> Any:
        if self.survey.products:
            return self.product_layout(max(self.survey.products, key=lambda x: math.prod(x.shape)), members)
        shape, dtype, _ = max(self.survey.shapes, key=lambda x: (math.prod(x[0]), x[1].itemsize))
        is_turned = self.is_by_columns
        layout = self.row_layout(shape[::-1] if is_turned else shape, dtype, members)
        return layout.T if is_turned else layout

    @property
    def is_summed_down(self) -> bool:
        """Whether all reductions cross the lines of memory."""
        return set(self.survey.reductions) == {int(self.is_by_columns)}

    def _check_room(self) -> None:
        for shape, dtype, layout in self.survey.shapes:
            needed = layouts.held_bytes(layout or self.layout, [(shape, dtype)], self.target.lanes)
            if needed > 4 * self.target.register_bytes:
                raise ValueError(
                    f"a group tile of {shape} is too large for {self.emit.sub_groups} sub-groups of "
                    f"{self.target.name}; use a smaller one, or more sub-groups. "
                    "Without `sub_groups` they are chosen to fit, unless the "
                    "kernel asks for a sub-group's number or their count"
                )

    def uses_engine(self, product: Product) -> bool:
        return self.target.uses_engine(*product.types, product.dtype, product.engine)

    def operand_types(self, product: Product) -> tuple[DType, DType]:
        return self.target.operand_types(*product.types, product.dtype, product.engine)

    @abstractmethod
    def product_layout(self, product: Product, members: int | None) -> Blocks:
        """For a kernel whose largest product is this one."""

    def row_layout(self, shape: Shape, dtype: DType, members: int | None) -> Any:
        """For a kernel without products, whose largest tile has this shape, and its memory along the rows."""
        surfaces = [load.source for load in self.loads] + [out for out, *_ in self.survey.stores]
        if not self.loads or any(type(x) is not Descriptor for x in surfaces):
            return layouts.in_blocks(shape, dtype.itemsize, members, self.target, self.is_summed_down)
        largest = [load for load in self.loads if math.prod(load.shape) == math.prod(shape)]
        runs = [min(x.source.run_at(contiguous_start(x)), WIDEST // x.source.dtype.itemsize) for x in largest]
        return layouts.in_runs(shape, max(runs, default=1), dtype.itemsize, members, self.target, self.is_summed_down)

    def layout_of(self, x: GroupTile | Product) -> Any:
        return x.layout or self.layout

    # Tiles in registers

    def settled(self, part: Tile) -> Tile:
        return self.emit.settle(part)

    def in_registers(self, shape: Shape, dtype: DType, layout: Any, local: Callable[[], Tile]) -> GroupTile:
        def recipe(share: Any) -> Any:
            found = layout.within(local(), shape, share)
            return share.load(self.in_memory(x), 0, 0, shape) if found is None else found

        x = GroupTile(shape, dtype, recipe)
        x.layout, x.notes["in registers"] = layout, True
        return x

    def holding(self, shape: Shape, layout: Any, part: Tile) -> GroupTile:
        local = self.settled(part)
        return self.in_registers(shape, part.dtype, layout, lambda: local)

    def hold(self, x: GroupTile) -> GroupTile:
        return self.holding(x.shape, self.layout_of(x), x.part(self.layout_of(x))).like(x)

    def crossing(self, x: GroupTile, like: GroupTile) -> Value:
        return x.part(self.layout_of(like))

    def arrived(self, like: GroupTile, value: Any, sources: Sequence[GroupTile] = ()) -> GroupTile:
        return self.in_registers(like.shape, like.dtype, self.layout_of(like), lambda: value)

    def variable(self, like: GroupTile) -> Variable:
        code, own = self.emit.code, tile.zeros(self.layout.local_shape(like.shape), like.dtype)
        kinds = [x.type for x in self.emit.registers(own)]
        with code.goto_entry_block():
            places = [code.alloca(kind) for kind in kinds]

        def read() -> GroupTile:
            return self.arrived(like, self.emit.from_registers(own, list(map(code.load, places))))

        def write(x: GroupTile) -> None:
            for register, place in zip(self.emit.registers(x.part(self.layout)), places, strict=True):
                code.store(register, place)

        return Variable(read, write)

    def leave_block(self) -> None:
        self.finish_reductions()

    def part_of(self, load: Load, row: Index, col: Index, share: Any) -> Tile:
        """All of a tile's runs set out at once, unless it can wait, and so spare registers."""
        part = super().part_of(load, row, col, share)
        is_urgent = isinstance(share, LaneRuns) and not (load.is_lasting and load.axis is None)
        return self.settled(part) if is_urgent else part

    def as_it_was(self, now: GroupTile, x: GroupTile, point: LoadPoint, share: Any) -> Tile:
        with self.emit.earlier(point):
            return now.recipe(share)

    # Local memory

    def scratch(self, count: int, dtype: DType) -> tile.Pointer:
        return tile.local_memory(count, dtype)

    def scratch_matrix(self, shape: Shape, dtype: DType) -> Descriptor:
        return tile.local_matrix(shape, dtype)

    def barrier(self) -> None:
        """For the sub-groups that hold the tiles."""
        tile.barrier()

    def meet(self, layout: Any, allowed: str = "") -> None:
        if layout.members != self.emit.sub_groups:
            raise TypeError(
                "a tile whose layout has only some of the sub-groups cannot change it, or be reduced across them"
            )
        self.check_together("a change of a group tile's layout", allowed)
        if layout.members > 1:
            self.barrier()
        else:
            tile.fence("shared_local", scope="group")

    def _before_writing(self, layout: Any, allowed: str = "") -> None:
        """The readers of an earlier trip must have ended."""
        if self.loops or self.is_repeated:
            self.meet(layout, allowed)

    def in_memory(self, x: GroupTile) -> Descriptor:
        """A copy in local memory, which can give any share."""

        def copy() -> Descriptor:
            room, layout = self.scratch_matrix(x.shape, x.dtype), self.layout_of(x)
            part = self.settled(x.part(layout))
            self._before_writing(layout)
            layout.store(room, 0, 0, x.shape, part)
            self.meet(layout)
            return room

        found: Descriptor = self.emit.once(x.notes, "in memory", copy)
        return found

    def slice(self, x: GroupTile, rows: range, cols: range) -> GroupTile:
        def recipe(share: Any) -> Any:
            own = share.sliced(x.shape, rows, cols)
            return share.load(self.in_memory(x), rows.start, cols.start, result.shape) if own is None else x.part(own)

        result = GroupTile((len(rows), len(cols)), x.dtype, recipe, [x])
        result.layout = x.layout
        return result

    # Reductions

    def reduce(self, x: GroupTile, op: reduce_op, axis: int, skip_nan: bool, is_final: bool) -> GroupTile:
        """Bins cannot change their layout, so all have the kernel's own."""
        layout = self.layout_of(x) if is_final and x.folded is None else self.layout
        shape = reduced_shape(x.shape, axis)
        if x.folded is None and x.shape[axis] == 1 and is_final:
            return self.hold(x)
        if x.folded is None:
            bins = layout.fold(self._with_one_owner(x, layout, op, axis), op, axis, skip_nan)
        else:
            bins = x.part(layout)
        part = layout.finish(bins, op, axis, skip_nan) if is_final else bins
        if not is_final or layout.split(axis).count == 1:
            return self.holding(shape, layout, part)
        return self._across_sub_groups(self.settled(part), shape, layout, op, axis, skip_nan)

    def _with_one_owner(self, x: GroupTile, layout: Any, op: reduce_op, axis: int) -> Tile:
        """Every bin holds an axis of length 1, but only one may count it."""
        if x.shape[axis] > 1:
            return self.masked(x, layout, op, [axis])
        wide = x.spread((x.shape[0], 2) if axis else (2, x.shape[1]))
        wide.extents = (wide.extents[0], 1) if axis else (1, wide.extents[1])
        return self.masked(wide, layout, op, [axis])

    def _across_sub_groups(
        self, part: Tile, shape: Shape, layout: Any, op: reduce_op, axis: int, skip_nan: bool
    ) -> GroupTile:
        """Each leaves its part in a table. The barrier waits for the first use, so that reductions can share it."""
        split, whole, length = layout.split(axis), layout.unsplit(axis), shape[1 - axis]
        memory, allowed = self.scratch(length * split.count, part.dtype), "group.local_max" if axis else ""
        rows, cols = (length, split.count) if axis else (split.count, length)
        table = Descriptor(memory, rows, cols, *((1, rows) if layout.turned else (cols, 1)))
        if not self._unmet:
            self._before_writing(layout, allowed)
        whole.store(table, *((0, split.member) if axis else (split.member, 0)), shape, part)
        parts = GroupTile((rows, cols), part.dtype, lambda share: share.load(table, 0, 0, (rows, cols)))

        @functools.cache
        def total() -> Tile:
            if result in set(self._unmet):
                self.meet(layout, allowed)
                waiting, self._unmet = self._unmet, []
                for other in (x for x in waiting if x is not result):
                    other.part(other.layout)
            bins = whole.fold(self.masked(parts, whole, op, [axis]), op, axis, skip_nan)
            return self.settled(whole.finish(bins, op, axis, skip_nan))

        result = self.in_registers(shape, part.dtype, layout, total)
        self._unmet.append(result)
        return result

    def finish_reductions(self) -> None:
        """Before the code forks."""
        if self._unmet:
            self._unmet[0].part(self._unmet[0].layout)

    def entering(self, tiles: list[GroupTile]) -> list[Value]:
        self.finish_reductions()
        return super().entering(tiles)

    def branching(self, tiles: list[GroupTile]) -> None:
        self.finish_reductions()
        super().branching(tiles)

    def ending(self) -> None:
        self.finish_reductions()
        super().ending()

    def local_max(self, x: GroupTile) -> Scalar:
        """Where a row spans sub-groups, all of them get one answer, since they will meet in its reductions."""
        layout = self.layout_of(x)
        if layout.cols.count > 1:
            for axis in (1, 0):
                x = self.reduce(x, reduce_op.max, axis, True, True)
            return tile.item(x.part(layout))
        part = self.masked(x, layout, reduce_op.max, (0, 1))
        down, across = int(layout.turned), int(not layout.turned)  # the axes of the tile that the sub-group holds
        part = layout.fold(part, reduce_op.max, down, True)
        part = layout.fold(part, reduce_op.max, across, True) if x.shape[across] > 1 else part
        for axis in (down, across):
            part = layout.finish(part, reduce_op.max, axis, True)
        return tile.item(part)

    # Memory

    def store(self, out: Any, row: Index, col: Index, x: GroupTile, hints: Any) -> None:
        layout, is_plain, out = self.layout_of(x), is_surface(out), clipped_to(out, row, col, x)
        for piece in layout.pieces(x.shape, self.store_piece if is_plain else (WHOLE, WHOLE)):
            piece.store(out, row, col, x.shape, x.part(piece), hints)

    def prefetch(self, source: Any, row: Index, col: Index, shape: Shape, layout: Any) -> None:
        layout = layout or self.layout
        if not isinstance(layout, Blocks):
            prefetch_share(source, row, col, shape, self.member(), self.emit.sub_groups)
            return
        for top, height in layout.rows.spans(shape[0]):
            for left, width in layout.cols.spans(shape[1]):
                prefetch_from(source, row + top, col + left, (height, width))

    # Pipelines

    def ahead(self, site: Site) -> int:
        return self.default_ahead if site.stages is None else site.stages - 1

    def prefetched(self, site: Site) -> list[tuple[Load, Load]]:
        """Each load of a pipeline that is prefetched, with its survey."""
        return list(zip(site.loads, self.surveyed(site).loads, strict=True))

    def prefetch_step(self, site: Site, k: Index) -> None:
        for load, known in self.prefetched(site):
            (row, col), role = load.place(k), known.role
            if role is None or self.layout_of(role.product).rows.is_banded:
                prefetch_share(load.source, row, col, load.shape, self.member(), self.emit.sub_groups)
                continue
            layout = self.layout_of(role.product)
            others = layout.split(role.side == LEFT)
            own = layout.unsplit(role.side == LEFT)
            own = own.T if role.is_turned else own
            ((top, height),), ((left, width),) = own.rows.spans(load.shape[0]), own.cols.spans(load.shape[1])
            prefetch_share(load.source, row + top, col + left, (height, width), others.member, others.count)

    @tile.function
    def begin(self, site: Site, steps: Range) -> None:
        for k in range(tile.scalar(steps.start), steps.start + self.ahead(site) * steps.step, steps.step):
            self.prefetch_step(site, k)

    def trips(self, site: Site, step: Callable[[Index], Any]) -> Iterator[Trips]:
        assert site.steps is not None
        steps, length = site.steps, site.sync * site.steps.step
        if self.ahead(site):
            with self.aside():
                self.begin(site, steps)
        if not length or self.emit.sub_groups == 1:
            yield Trips(steps, step)
            return

        def stretch(done: Index) -> Trips:
            tile.barrier_arrive()
            self.regions[-1].endings.append(tile.barrier_wait)
            end = tile.minimum(done + length, steps.stop - steps.start)
            return Trips(replace(steps, start=steps.start + done, stop=steps.start + end), step)

        yield Trips(Range(0, steps.stop - steps.start, length, surely=True), stretch)

    def fetch(self, site: Site, k: Index = None) -> list[GroupTile]:
        if site.steps is not None and self.ahead(site):
            self.prefetch_step(site, k + self.ahead(site) * site.steps.step)
        return super().fetch(site, k)

    # Products

    @abstractmethod
    def step(self, product: Product, shape: Shape) -> int:
        """Of K, that a sub-group's registers hold of both operands at once, beside sums of this shape."""

    def _can_loop_over(self, x: GroupTile) -> bool:
        """Whether it can give a share whose place is known only at run time."""
        is_stale = "point" in x.notes and not self.is_fresh(x.notes["point"])
        return not (is_stale or x.held is not None or "in registers" in x.notes) and all(
            map(self._can_loop_over, x.sources)
        )

    def _add_step(
        self, a: GroupTile, b: GroupTile, layout: Blocks, sums: Tile, k: Index, depth: int, engine: str
    ) -> Tile:
        left, right = layout.unsplit(1), layout.unsplit(0)
        if depth < a.shape[1]:
            left, right = left.cut(1, k, depth), right.cut(0, k, depth)
        height, width = sums.shape
        if self.survey.is_chained and width > _STRIP[1] and not layout.cols.is_banded:
            strips = ((col, min(_STRIP[1], width - col)) for col in range(0, width, _STRIP[1]))
            parts = [(left, right.cut(1, col, size), sums[:, col : col + size]) for col, size in strips]
            return tile.concatenate_columns([tile.mma(a.part(x), b.part(y), z, engine) for x, y, z in parts])
        if self.survey.is_chained and height > 2 * _STRIP[0] and not layout.rows.is_banded:
            strips = ((row, min(_STRIP[0], height - row)) for row in range(0, height, _STRIP[0]))
            parts = [(left.cut(0, row, size), right, sums[row : row + size]) for row, size in strips]
            return tile.concatenate_rows([tile.mma(a.part(x), b.part(y), z, engine) for x, y, z in parts])
        result: Tile = tile.mma(a.part(left), b.part(right), sums, engine)
        return result

    @tile.function
    def _add_steps(
        self, a: GroupTile, b: GroupTile, layout: Blocks, sums: Tile, step: int, engine: str, is_loop: bool
    ) -> Tile:
        whole = a.shape[1] // step * step
        for k in tile.at_least_once(0, whole, step) if is_loop else range(0, whole, step):
            sums = self._add_step(a, b, layout, sums, k, step, engine)
        if whole < a.shape[1]:
            sums = self._add_step(a, b, layout, sums, whole, a.shape[1] - whole, engine)
        return sums

    def multiply(self, a: GroupTile, b: GroupTile, acc: GroupTile, engine: str) -> GroupTile:
        product, layout = self.products[-1], self.layout_of(acc)
        shape, is_turned = acc.shape, layout.turned
        if is_turned:
            a, b, acc, layout = b.T, a.T, acc.T, layout.T
        sums = acc.part(layout)
        is_tuned = product.layout is not None and not self.survey.is_chained
        step = product.depth if is_tuned else min(self.step(product, layout.local_shape(acc.shape)), product.depth)
        count = len(sums.cells) * product.depth // (32 if self.uses_engine(product) else 1)
        is_long = count > _LONGEST or (self.survey.is_chained and product.depth > self.deepest)
        is_loop = is_long and 2 * step <= product.depth and self._can_loop_over(a) and self._can_loop_over(b)
        if is_loop:
            self.finish_reductions()
        sums = self._add_steps(a, b, layout, sums, step, engine, is_loop)
        return self.holding(shape, layout.T if is_turned else layout, sums)
