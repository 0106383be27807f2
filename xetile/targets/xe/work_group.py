"""Group tiles on Xe. An operand comes by each sub-group's own block messages, or else through local memory."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from xetile import tile
from xetile.base import dtypes
from xetile.base.dtypes import DType
from xetile.compiler.emitter import Emitter
from xetile.compiler.facts import NATURAL
from xetile.compiler.group_tiles import GroupTile
from xetile.compiler.ranges import Range, Trips
from xetile.compiler.values import Register, facts_of
from xetile.compiler.work_group import LEFT, Load, Product, Site, WorkGroup
from xetile.core import Runs, round_up
from xetile.group.layouts import Blocks
from xetile.group.operands import Matrix
from xetile.group.sources import ends_of, transposed
from xetile.hardware.engines import DPAS_DEPTH_BYTES, DPAS_ROWS
from xetile.targets.gpu import layouts
from xetile.targets.gpu.work_group import WHOLE, GpuWorkGroup, contiguous_start
from xetile.targets.xe import flat
from xetile.targets.xe.staged import Put, Ring
from xetile.tile import Descriptor, Index, Scalar, Shape, Tile
from xetile.tile.memory import is_surface

_SPARE = 2048  # bytes of local memory that are left for a reduction, or for a local matrix's zeros


class _Stages:
    """One operand's ring, as a load fills it. x is the operand's rows if it is the left one, and else its columns."""

    def __init__(
        self, load: Load, is_left: bool, is_turned: bool, sides: Shape, dtype: DType, on_engine: bool, count: int
    ) -> None:
        self.load, self.is_left, self.is_turned, self.count = load, is_left, is_turned, count
        source: Any = load.source
        self.offsets: tuple[Index, Index] = 0, 0
        self.ends = ends_of(source)
        if type(source) is Descriptor:
            self.offsets, self.ends = (source.row_offset, source.col_offset), (source.rows, source.cols)
            source = _as_matrix(source.T if is_turned else source, source.run_at(contiguous_start(load)))
        elif is_turned:
            source = transposed(source)
        self.ring = Ring.of(source, is_left, sides, dtype, on_engine, tile.num_sub_groups(), count)

    @property
    def reaches_further(self) -> bool:
        """Whether a run may go on into the next line along the walk, which must then exist."""
        operand = self.ring.operand
        return operand.runs is not None and operand.runs.skewed and not operand.along_k

    def fetch(self, k: Index, is_whole: bool = False) -> Put:
        """A whole step lies inside along the walk."""
        load, x_axis = self.load, int(self.is_left == self.is_turned)
        place = [
            at if isinstance(by, int) and not by else at + by
            for at, by in zip(load.place(k), self.offsets, strict=True)
        ]
        ends = [None if is_whole and axis == load.axis else self.ends[axis] for axis in (0, 1)]
        is_loose = not load.fills and load.axis != x_axis and not is_surface(load.source)
        ring = replace(self.ring, start=place[x_axis], end=ends[x_axis], is_loose=is_loose)
        return ring.fetch(place[1 - x_axis], ends[1 - x_axis], tile.num_sub_groups())

    def tile(self, stage: Index) -> GroupTile:
        def recipe(share: Blocks) -> Tile:
            shape = self.load.shape[::-1] if self.is_turned else self.load.shape
            share = share.T if self.is_turned else share
            ((top, height),), ((left, width),) = share.rows.spans(shape[0]), share.cols.spans(shape[1])
            x, k, sides = (top, left, (height, width)) if self.is_left else (left, top, (width, height))
            return self.ring.read(stage, x, k, sides)

        return GroupTile(self.load.shape, self.ring.panels.base.dtype, recipe)


def _as_matrix(x: Descriptor, run: int) -> Matrix:
    is_strided, run = not (x.row_major or x.column_major), min(run, 32 // x.dtype.itemsize)
    length = 1 if is_strided or run * x.dtype.itemsize < 4 or x.dtype == dtypes.bool_ else run
    runs = Runs(-2 if x.column_major else -1, length, strided=is_strided)
    return Matrix(x.base, (), x.row_stride, x.col_stride, x.rows, x.cols, runs=runs)


class XeWorkGroup(GpuWorkGroup):
    store_piece = DPAS_ROWS, WHOLE

    def __init__(self, emit: Emitter, survey: WorkGroup) -> None:
        super().__init__(emit, survey)
        self._staged: dict[Site, dict[int, _Stages]] = {}  # by each load's place in its site
        self._step: dict[Site, tuple[Register, bool]] = {}  # where its stage is noted, and if the next step is whole
        tables = sum(self.layout.split(axis).count > 1 for axis in survey.reductions)
        others = survey.emit.local_bytes + _SPARE * (tables + bool(survey.emit.local_bytes)) + survey.reshapes
        self._room = self.target.local_memory - (others if emit.guarded else 0)
        self.default_ahead = 2 if self.target.block_2d else 0
        if not (self.target.block_2d and all(getattr(x.source, "blocks", True) for x in self.loads if x.role)):
            self.deepest = 128

    # Layouts

    def product_layout(self, product: Product, members: int | None) -> Blocks:
        """Without 2D block messages, a chain of products is held transposed: each then takes the last as it lies."""
        target, is_chained = self.target, self.survey.is_chained
        is_turned = is_chained and not target.block_2d and self.uses_engine(product)
        height = DPAS_ROWS if self.uses_engine(product) else 1
        room = target.register_bytes * (0.25 if not self.uses_engine(product) else 0.4 if is_chained else 0.5)
        sources = (load.source for site in self.survey.sites for load in site.loads if load.role)
        if any(type(x) is Descriptor and not x.base.is_local and x.alignment < 16 for x in sources):
            room = min(room, target.register_bytes / 4)  # a step on its way then needs many more addresses

        def oriented(layout: Blocks) -> Blocks:
            return replace(layout, turned=is_turned)

        def fits(layout: Blocks) -> bool:
            return layouts.held_bytes(oriented(layout), self.survey.most_held, target.lanes) <= room

        grains = (target.lanes, DPAS_ROWS) if is_turned else (height, target.lanes)
        return oriented(layouts.for_products(product.shape, members, target.max_sub_groups, grains, is_chained, fits))

    def row_layout(self, shape: Shape, dtype: DType, members: int | None) -> Any:
        """Block messages need a few registers of each row."""
        if shape[1] >= flat.LEAST * self.target.lanes:
            return layouts.in_blocks(shape, dtype.itemsize, members, self.target, self.is_summed_down)
        return super().row_layout(shape, dtype, members)

    def step(self, product: Product, shape: Shape) -> int:
        if not self.uses_engine(product):
            return self.target.lanes
        is_in_strips = self.survey.is_chained and shape[0] > 32
        return (
            DPAS_DEPTH_BYTES
            // self.operand_types(product)[0].itemsize
            * (2 if self.target.block_2d or is_in_strips else 1)
        )

    # Rows

    def get(self, source: Any, row: Index, col: Index, shape: Shape, hints: Any) -> Tile | None:
        is_flat = not self.survey.products and hints is None and flat.serves(source, col, shape, False)
        return flat.load(source, row, col, shape) if is_flat else None

    def put(self, out: Any, row: Index, col: Index, x: Tile, hints: Any) -> bool:
        if is_flat := not self.survey.products and hints is None and flat.serves(out, col, x.shape, True):
            flat.store(out, row, col, x)
        return is_flat

    # Operands

    def _wants_stages(self, load: Load) -> bool:
        source = load.source
        if load.staged is not None:
            return load.staged
        if is_surface(source) and source.base.is_local:
            return False
        return not (self.target.block_2d and getattr(source, "blocks", False))

    def _stage_of(self, load: Load, known: Load) -> tuple[int, Callable[[int], _Stages]] | None:
        """The bytes of one stage, and what makes a ring of so many, if the load is to have one."""
        if (role := known.role) is None or not self._wants_stages(load) or load.hints is not None:
            return None
        layout, lanes = self.layout_of(role.product), self.target.lanes
        is_left, is_turned = (role.side == LEFT) != layout.turned, role.is_turned != layout.turned
        dtype, on_engine = self.operand_types(role.product)[role.side], self.uses_engine(role.product)
        split, size, depth = layout.split(role.side), role.product.shape[role.side], role.product.depth
        sides = split.count * split.share(size), depth
        needed = math.prod(sides) * dtype.itemsize
        is_whole = sides[0] % lanes == 0 == split.share(size) % (1 if is_left else lanes) and not split.is_banded
        is_deep = depth.bit_count() == 1 and depth >= max(lanes, DPAS_DEPTH_BYTES // dtype.itemsize, 8)
        is_light = load.staged or 4 * needed <= self.emit.sub_groups * self.target.register_bytes
        if not (is_whole and is_deep and is_light and layout.members == self.emit.sub_groups):
            return None
        return needed, functools.partial(_Stages, load, is_left, is_turned, sides, dtype, on_engine)

    def _stages(self, site: Site) -> dict[int, _Stages]:
        """A pipeline has two stages if they fit, and else one, which costs a second barrier in each step."""
        if site not in self._staged:
            found = enumerate(map(self._stage_of, site.loads, self.surveyed(site).loads))
            wanted = {place: x for place, x in found if x is not None}
            count = (
                2
                if site.steps and not site.is_foreign and 2 * sum(size for size, _ in wanted.values()) <= self._room
                else 1
            )
            self._staged[site] = {}
            for place, (size, make) in wanted.items():
                if count * size <= self._room:
                    self._room -= count * size
                    self._staged[site][place] = make(count)
        return self._staged[site]

    def _put(self, puts: list[Put], stage: Index, is_in_use: bool) -> None:
        if is_in_use:
            tile.barrier()
        for put in puts:
            put(stage)
        tile.barrier()

    def _fill(self, site: Site, k: Index, stage: Index, is_in_use: bool) -> None:
        self._put([x.fetch(k) for x in self._stages(site).values()], stage, is_in_use)

    def _whole_until(self, site: Site, steps: Range) -> Index:
        """The first step whose successor may be ragged, or may not exist."""
        if self.survey.is_chained:  # it has no registers to keep a step in, nor to pass its sums to a second loop
            return steps.start
        end = steps.stop - steps.step
        for x in self._stages(site).values():
            axis = x.load.axis or 0
            if (not facts_of(steps.start).natural and is_surface(x.load.source)) or not facts_of(
                x.offsets[axis]
            ).natural:
                return steps.start
            if x.ends[axis] is not None:
                spare = 2 * steps.step - 1 + x.reaches_further
                end = tile.minimum(end, x.ends[axis] - x.offsets[axis] - spare)
        return steps.start + round_up(tile.maximum(end - steps.start, 0), steps.step)

    def trips(self, site: Site, step: Callable[[Index], Any]) -> Iterator[Trips]:
        """Each trip multiplies one stage and fills the other. The loop that does so at once checks no edge."""
        with self.aside():
            stages = self._stages(site)
        if not stages:
            yield from super().trips(site, step)
            return
        assert site.steps is not None
        steps = site.steps
        with self.aside():
            if self.ahead(site):
                self.begin(site, steps)
            self._fill(site, steps.start, 0, bool(site.loops))
            counter = self.emit.private_memory(1, dtypes.int32)
            self.emit.code.write(counter, tile.scalar(0).register)
            middle = self._whole_until(site, steps)
        if middle is not steps.start:
            self._step[site] = counter, True
            yield Trips(replace(steps, stop=middle, surely=False), step)
            self.emit.code.write(counter, tile.scalar((middle - steps.start) // steps.step & 1, dtypes.int32).register)
        self._step[site] = counter, False
        yield Trips(replace(steps, start=middle), step)

    def _next_stage(self, counter: Register) -> Scalar:
        stage = Scalar(dtypes.int32, self.emit.code.read(counter), NATURAL)
        self.emit.code.write(counter, (stage ^ 1).register)
        return stage

    def fetch(self, site: Site, k: Index = None) -> list[GroupTile]:
        stage: Index = 0
        tiles, stages = super().fetch(site, k), self._stages(site)
        if stages and (site.steps is None or site.is_foreign):
            self._fill(site, k, 0, bool(site.loops))
        elif stages and site.steps is not None:
            (counter, is_whole), length = self._step[site], site.steps.step
            last = min(x.count for x in stages.values()) - 1
            stage = last and self._next_stage(counter)
            puts = [x.fetch(k + length, True) for x in stages.values()] if is_whole else []
            self.regions[-1].endings.append(lambda: self._end_step(site, puts, k + length, stage ^ last, not last))
        return [stages[place].tile(stage) if place in stages else x for place, x in enumerate(tiles)]

    @tile.function
    def _end_step(self, site: Site, puts: list[Put], k: Index, stage: Index, is_in_use: bool) -> None:
        assert site.steps is not None
        if puts:
            self._put(puts, stage, is_in_use)
        elif self.survey.is_chained or k < site.steps.stop:
            self._fill(site, k, stage, is_in_use)
