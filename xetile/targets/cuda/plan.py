"""How a kernel with group tiles uses a multiprocessor: its rings of stages, its warps and their registers."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from xetile.base import dtypes
from xetile.base.dtypes import DType
from xetile.compiler.values import facts_of
from xetile.compiler.work_group import RIGHT, Load, Product, Site, WorkGroup
from xetile.core import Backend, round_up
from xetile.group.layouts import Blocks
from xetile.group.sources import is_column_major
from xetile.targets.cuda.boxes import Boxes, WindowBoxes
from xetile.targets.cuda.feeds import COPIED, LOADED, Feed, OwnFeed
from xetile.targets.cuda.tiling import BARRIERS, SLOT, helpers_for, room_of
from xetile.targets.cuda.wide_products import STEP
from xetile.targets.gpu.layouts import held_bytes
from xetile.targets.gpu.work_group import contiguous_start
from xetile.tile import Descriptor, Shape

BAND = 16  # rows of a warp in a wgmma
SUMMED_BY_LANES = dtypes.float32, dtypes.float64, dtypes.int32
_DEFAULT_STAGES, _MOST_STAGES = 8, 32
_SCRATCH = 2048  # bytes that are left for each reduction
_OTHER_REGISTERS = 32  # of a lane, beside its sums


def stage_types(product: Product) -> tuple[DType, DType]:
    if product.engine == "tf32":
        return product.dtype, product.dtype
    is_native = product.engine == "fp8" and all(x in dtypes.FLOAT8 for x in product.types)
    return product.types if is_native else dtypes.widened(*product.types)


def suits_wgmma(product: Product, layout: Any, sub_groups: int, target: Backend) -> bool:
    if not isinstance(layout, Blocks) or not target.uses_engine(*product.types, product.dtype, product.engine):
        return False
    rows, width, size = layout.rows, layout.cols.share(product.shape[1]), stage_types(product)[0].itemsize
    is_banded = rows.is_banded and rows.grain == BAND and rows.count % 4 == 0 and not layout.turned
    is_whole = width % (8 if width <= 32 or product.dtype.kind == "f" else 16) == 0 == product.depth * size % 32
    is_aligned = layout.cols.count == 1 or width % 64 == 0
    return (
        is_banded and is_whole and is_aligned and width <= 256 and product.shape[0] > 1 and layout.members == sub_groups
    )


def suits_lanes(shape: Shape, depth: int, dtype: DType, sub_groups: int) -> bool:
    """Whether warps with tiles of this shape can multiply from stages themselves."""
    least = 16 if dtype == dtypes.float64 else 8, 8
    is_whole = all(side.bit_count() == 1 and side >= grain for side, grain in zip(shape, least, strict=True))
    fits = math.prod(shape) * dtype.itemsize <= 128 * (128 if sub_groups <= 8 else 64) and sub_groups <= 16
    return dtype in SUMMED_BY_LANES and is_whole and fits and depth % STEP == sub_groups % 4 == 0


def mapped_descriptor(load: Load) -> Descriptor | None:
    """The descriptor whose map serves a load: its source, or the pages in which a loader locates its rows."""
    source = load.source
    matrices = source if type(source) is Descriptor else getattr(source, "pages", None)
    if matrices is None or matrices.origin is None or matrices.origin.cuts[not matrices.column_major]:
        return None
    if matrices is not source:
        is_whole = math.gcd(source.page, load.shape[0]) % 8 == 0 and matrices.row_major
        return (
            matrices
            if is_whole and load.axis != 1 and facts_of(load.col).multiple * matrices.dtype.itemsize % 16 == 0
            else None
        )
    return matrices if facts_of(contiguous_start(load)).multiple * matrices.dtype.itemsize % 16 == 0 else None


def _is_mapped(load: Load, dtype: DType, along_k: bool) -> bool:
    if isinstance(getattr(load.source, "boxes", None), Boxes | WindowBoxes):
        return True
    if (matrices := mapped_descriptor(load)) is None or matrices.dtype != dtype:
        return False
    is_whole = matrices is load.source and matrices.origin is not None and not any(matrices.origin.cuts)
    return is_whole or along_k or dtype.itemsize == 2


@dataclass(eq=False)
class RingPlan:
    feeds: tuple[Feed | None, ...]  # for each load of its sites; None for one that does not go through it
    names: tuple[Any, ...]
    sites: list[Site] = field(default_factory=list)
    stages: int = 1
    cluster: int = 1
    by_lanes: bool = False  # lanes both write and read its stages, so each arrives at the barriers for itself

    ways = property(lambda self: {feed.way for feed in self.feeds if feed})
    size = property(lambda self: sum(feed.size for feed in self.feeds if feed))
    is_looped = property(lambda self: len(self.sites) > 1 or any(site.loops or site.steps for site in self.sites))

    @property
    def bytes(self) -> int:
        return int(self.stages * self.size)

    def offset(self, place: int) -> int:
        return sum(feed.size for feed in self.feeds[:place] if feed)


class Plan:
    def __init__(self, survey: WorkGroup, sub_groups: int, layout_of: Callable[[Any], Any], own_layout: Any) -> None:
        self._survey, self._layout_of, self._own_layout = survey, layout_of, own_layout
        self.target, self.sub_groups, hints = survey.emit.target, sub_groups, survey.schedule
        first = next((x for x in survey.products if self.on_wgmma(x) or self.on_lanes(x)), None)
        self._by_lanes = first is not None and self.on_lanes(first)
        self.given_slots: int = survey.emit.given_slots  # type: ignore[attr-defined]
        self.rings: list[RingPlan] = []
        for site in survey.sites if first else ():
            self._add(site)
        self.sums = held_bytes(layout_of(first), survey.most_held, 1) // 128 if first else 0  # registers of a lane
        self.slots = 0  # of each warp, for the kernel's own stores
        self.turns = self.resident = 1
        self._fit(1)
        if sub_groups > 16:
            self.rings = []
        self.is_persistent = bool(self.rings) and self._is_persistent(hints.persistent)
        if self._can_take_turns() and (hints.turns == 2 or (hints.resident is None and survey.emit.guarded)):
            self.turns = 2
        most = 2 if self.turns == 1 and self._has_room_for_two() else 1
        self.resident = min(hints.resident or most, most) if survey.emit.guarded else hints.resident or 1
        self._fit(self.resident)
        self._grow()

    def on_wgmma(self, product: Product) -> bool:
        return suits_wgmma(product, self._layout_of(product), self.sub_groups, self.target)

    def on_lanes(self, product: Product) -> bool:
        layout, is_native = (
            self._layout_of(product),
            self.target.uses_engine(*product.types, product.dtype, product.engine),
        )
        if (
            is_native
            or any(product.computed)
            or not isinstance(layout, Blocks)
            or layout.turned
            or layout.rows.is_banded
        ):
            return False
        is_all = layout.members == self.sub_groups and not self._survey.is_chained
        return is_all and suits_lanes(layout.local_shape(product.shape), product.depth, product.dtype, self.sub_groups)

    # Rings

    def _feed(self, load: Load) -> Any:
        role, by_columns = load.role, is_column_major(load.source)
        if load.staged is False or not load.roles:
            return None
        if isinstance(own := getattr(load.source, "feed", None), OwnFeed):
            return own
        if role is not None and (self.on_wgmma(role.product) or self.on_lanes(role.product)):
            product, along_k = role.product, (role.summed_axis == 1) != by_columns
            split = self._layout_of(product).split(role.side)
            rows, dtype = split.count * split.share(product.shape[role.side]), stage_types(product)[role.side]
            if self.on_lanes(product):
                return Feed.as_it_lies(
                    _is_mapped(load, product.dtype, True), product.dtype, rows, along_k, product.depth
                )
            return Feed.of(_is_mapped(load, dtype, along_k), dtype, rows, along_k, product.depth)
        (lines, length), dtype = load.shape[::-1] if by_columns else load.shape, load.source.dtype
        is_even = lines % 64 == length % 8 == 0 and not any(self._own_layout.is_padded(load.shape, x) for x in (0, 1))
        is_repeated = load.site.loops or load.site.steps
        is_plain = (
            load.roles == {None} and not load.is_clipped and dtype.itemsize < 8 and type(load.source) is Descriptor
        )
        return (
            Feed.as_it_lies(True, dtype, lines, True, length)
            if is_plain and is_even and is_repeated and _is_mapped(load, dtype, True)
            else None
        )

    def _add(self, site: Site) -> None:
        """Sites share a ring if they load alike from one array, and never at the same time."""
        feeds = tuple(map(self._feed, site.loads))
        if not any(feeds):
            return
        names = tuple(x.origin.name if (x := mapped_descriptor(load)) and x.origin else None for load in site.loads)

        def is_free(ring: RingPlan) -> bool:
            return (ring.feeds, ring.names) == (feeds, names) and all(other.last < site.first for other in ring.sites)

        if (ring := next(filter(is_free, self.rings), None)) is None:
            self.rings.append(ring := RingPlan(feeds, names))
        ring.sites.append(site)
        is_read = any(
            x and not (load.role and self.on_wgmma(load.role.product))
            for x, load in zip(feeds, site.loads, strict=True)
        )
        ring.by_lanes |= is_read and bool(ring.ways - {COPIED})
        ring.stages = 2 if ring.is_looped else 1
        ring.cluster = max(getattr(getattr(load.source, "boxes", None), "cluster", 1) for load in site.loads)

    def ring_of(self, site: Site) -> RingPlan | None:
        return next((ring for ring in self.rings if site in ring.sites), None)

    @property
    def cluster(self) -> int:
        return max((ring.cluster for ring in self.rings), default=1)

    @property
    def helpers(self) -> int:
        return helpers_for(set().union(*(ring.ways for ring in self.rings)))

    # Warps

    @property
    def workers(self) -> int:
        return self.sub_groups * self.turns

    @property
    def registers(self) -> tuple[int, int] | None:
        """Of a lane that multiplies and of one that feeds, where equal shares would not do."""
        groups = self.workers // 4
        if groups == 1 or (not self._survey.is_chained and (self.resident > 1 or (groups == 2 and self.sums <= 64))):
            return None
        pool, is_roomy = (groups + 1) * (512 // (self.resident * (groups + 1)) // 8 * 8), groups * self.resident == 2
        feeding = (104 if is_roomy else 56) if self.helpers else 40 if is_roomy else 32
        own = (pool - feeding) // groups // 8 * 8
        return (own, feeding) if own * (groups + 1) > pool else None

    @property
    def warps(self) -> int:
        return self.workers + (4 if self.helpers or self.registers else 1)

    def _is_persistent(self, wanted: bool | None) -> bool:
        """The work-groups of a chain of products, as in attention, often take unequal times."""
        emit = self._survey.emit
        return not (emit.local_bytes or emit.named_barriers) and (
            not self._survey.is_chained if wanted is None else wanted
        )

    def _can_take_turns(self) -> bool:
        survey, sites = self._survey, [site for ring in self.rings for site in ring.sites]
        is_simple = not (survey.has_barriers or self._tables or survey.is_chained or self._computed())
        has_one_loop = len(sites) == 1 and sites[0].steps is not None and not sites[0].loops
        fits = self.sub_groups <= 8 and self.sums * self.sub_groups <= 512 and not self.helpers
        return self.is_persistent and not self._by_lanes and is_simple and has_one_loop and fits and not survey.reshapes

    def _has_room_for_two(self) -> bool:
        warps = 2 * (self.sub_groups + (4 if self.helpers else 1))
        needed = self.sums + _OTHER_REGISTERS * (3 if self._survey.is_chained else 2 if self._by_lanes else 1)
        if self._survey.is_chained and self.sub_groups == 8 and not self.helpers:  # the feeding warps give up theirs
            return self.sums <= 72 and sum((3 if x.is_looped else 1) * x.size for x in self.rings) <= self._room(2)
        stages = sum((3 if ring.is_looped else 1) * ring.size for ring in self.rings)
        return max(needed, 112 * bool(self.helpers)) <= 512 // -(-warps // 4) // 8 * 8 and stages <= self._room(2)

    # Local memory

    def _computed(self) -> int:
        """The bytes of the right operands that the multiplying warps store themselves."""
        products = (x for x in self._survey.products if x.computed[RIGHT] and self.on_wgmma(x))
        return sum(self.computed_feed(x).size + 1024 for x in products)

    def computed_feed(self, product: Product) -> Feed:
        split = self._layout_of(product).cols
        rows, dtype = split.count * split.share(product.shape[1]), stage_types(product)[RIGHT]
        feed = Feed.of(False, dtype, rows, False, product.depth)
        lines = round_up(feed.lines, 8 * self.sub_groups)
        rows, depth = (lines, feed.depth) if feed.along_k else (feed.rows, lines)
        return Feed(LOADED, dtype, rows, feed.along_k, depth, feed.is_tf32)

    @property
    def _tables(self) -> int:
        """The reductions that cross warps."""
        return sum(self._own_layout.split(axis).count > 1 for axis in self._survey.reductions)

    def _room(self, resident: int) -> int:
        survey = self._survey
        others = round_up(survey.emit.placed_bytes, 1024) + self._computed() + survey.reshapes  # type: ignore[attr-defined]
        others += _SCRATCH * self._tables
        outbox = self.given_slots * self.workers * SLOT
        return int(room_of(resident) - BARRIERS - others - outbox)

    def _spare(self, resident: int) -> int:
        return self._room(resident) - sum(ring.bytes for ring in self.rings) - self.slots * self.workers * SLOT

    def _fit(self, resident: int) -> None:
        """Rings that do not fit go: first those that no product reads, and then the largest."""
        while self.rings and self._spare(resident) < 0:
            self.rings.remove(min(self.rings, key=lambda x: (any(load.role for load in x.sites[0].loads), -x.bytes)))
        del self.rings[BARRIERS // (24 * 2) - 1 :]

    def _most(self, ring: RingPlan) -> int:
        if not ring.is_looped:
            return 2 if self.is_persistent else 1
        return min(max(site.stages or _DEFAULT_STAGES for site in ring.sites), _MOST_STAGES)

    def _grow(self) -> None:
        """A slot for the stores comes before a third stage, and a second one before a fifth."""
        has_stores = self._survey.emit.guarded and bool(self._survey.stores) and bool(self.rings)
        for stages in range(2, _MOST_STAGES + 1):
            for ring in self.rings:
                has_barriers = 24 * (sum(x.stages for x in self.rings) + 2) <= BARRIERS
                wanted = stages - (not ring.is_looped)
                if (
                    ring.stages < min(wanted, self._most(ring))
                    and ring.size <= self._spare(self.resident)
                    and has_barriers
                ):
                    ring.stages += 1
            if has_stores and stages in (2, 4) and self.workers * SLOT <= self._spare(self.resident):
                self.slots += 1
        while has_stores and self.slots < 4 and self.workers * SLOT <= self._spare(self.resident):
            self.slots += 1
