"""Main loops for a few rows times a matrix that is read once: what they share, and the one that uses multiply-adds.

Each warp takes a slice of K, and has many loads on their way at once, straight from memory to its registers.
"""

import itertools
import math
from dataclasses import dataclass
from typing import Any

from xetile import tile
from xetile.base.dtypes import DType
from xetile.core import ROW_MAJOR, Workload, cdiv, next_power_of_two
from xetile.core.constants import Pace
from xetile.group.operands import Writer
from xetile.group.weights import GRANULE, Quantised
from xetile.group.work import Visitor, Work
from xetile.targets.cuda.instructions import cuda
from xetile.tile import Index, Shape, Tile
from xetile.tuning.config import Config

FEW_ROWS = "multiply-adds, with B streamed from memory"
_MOST_BYTES, MOST_ENCODED = 32, 32  # of a column of the sums; and rows, where the weights are quantised
WARPS = 32  # on a multiprocessor
_RATIOS = 1, 2, 3, 4, 6, 8, 12, 16, 24, 32
_PIECE = 16  # bytes that are as good as lost for each piece of memory
_SHORTEST = 512  # of K, that gives each warp a few steps
_LATENCY, _START, _MEETING, _PART = 1100, 1500, 2500, 250  # cycles
_MEMORY = 13.64  # bytes a cycle, for each multiprocessor


@dataclass(frozen=True)
class SlicedLoop:
    shape: Shape
    step: int
    warps: int
    resident: int  # work-groups on a multiprocessor

    members, stays_inside = 1, True
    member = staticmethod(tile.sub_group_id)

    def _slots(self, dtype: DType) -> tuple[tile.Descriptor, tile.Descriptor]:
        """For the sums of all the warps, one below another, and for this warp's."""
        height, pitch = self.shape[0], self.shape[1] + 4
        slots = tile.Descriptor(tile.local_memory(self.warps * height * pitch, dtype), None, None, pitch)
        return slots, slots.set_base(slots.base + tile.sub_group_id() * (height * pitch))

    @tile.function
    def _join(self, slots: tile.Descriptor, work: Work, out: Writer) -> None:
        (height, width), warp = self.shape, tile.sub_group_id()
        tile.barrier()
        for row in range(warp, work.row_end - work.row, self.warps):
            tile.store(
                slots, row, 0, sum(tile.load(slots, row + at * height, 0, (1, width)) for at in range(self.warps))
            )
        tile.barrier()
        if warp == 0:
            self.sweep(work, lambda row, col, shape: out.store(row, col, tile.load(slots, row - work.row, 0, shape)))
        tile.barrier()

    @tile.function
    def sweep(self, work: Work, visit: Visitor) -> None:
        band = min(self.shape[0], 8)
        for row in tile.at_least_once(work.row, work.row_end, band):
            visit(row, work.col, (band, self.shape[1]))


@dataclass(frozen=True)
class FewRowsLoop(SlicedLoop):
    dtype: DType  # of the sums
    run: int  # of K, that is summed from zero

    def _added(self, sums: Tile, a: Any, b: Any, work: Work, k: Index) -> Tile:
        left = a.load(work.row, k, (self.shape[0], self.step)).astype(self.dtype)
        right = b.load(k, work.col, (self.step, self.shape[1]))
        right = right if isinstance(b, Quantised) else cuda().settle(right)  # so that all its loads are on their way
        return tile.mma(left, right.astype(self.dtype), sums, "fpu")

    @tile.function
    def multiply(self, a: Any, b: Any, work: Work, out: Writer) -> None:
        cuda().hold(self.resident)
        a, b = a.at(work.batch, work.row_end, work.k_end), b.at(work.batch, work.k_end, work.extents[1])
        (slots, slot), total = self._slots(self.dtype), tile.zeros(self.shape, self.dtype)
        for start in range(work.k, work.k_end, self.run):
            sums = tile.zeros(self.shape, self.dtype)
            for k in tile.at_least_once(start, start + tile.minimum(work.k_end - start, self.run), self.step):
                sums = self._added(sums, a, b, work, k)
            total += sums
        tile.store(slot, 0, 0, total)
        self._join(slots, work, out)


def resident(work: Workload, config: Config) -> int:
    """More rows take more registers, and so do 8-bit floats, which lie along K and must be transposed."""
    is_light = config.wg_tile_shape[0] <= 2 and work.layouts[1] == ROW_MAJOR
    return (WARPS if is_light else WARPS // 2) // config.local_kslicing_ratio


def loop(work: Workload, config: Config) -> FewRowsLoop:
    sizes = config.wg_tile_shape, config.wg_tile_k, config.local_kslicing_ratio, resident(work, config)
    return FewRowsLoop(*sizes, work.acc, work.run(False) or 1024)


def _cycles(work: Workload, config: Config, pace: Pace) -> float:
    """A blend of the memory's time and of a warp's chain of loads. The memory is slower to give short pieces."""
    (height, width), parts = config.wg_tile_shape, config.global_kslicing_ratio
    groups = work.batch * cdiv(work.m, height) * cdiv(work.n, width) * parts
    steps = cdiv(work.k, parts * config.local_kslicing_ratio * config.wg_tile_k)
    chain = cdiv(groups, pace.cores * resident(work, config)) * (steps * _LATENCY + _START)
    size = work.coding.bits / 8 if work.coding else work.types[1].itemsize / work.granule ** (not work.packed)
    moved = work.batch * work.n * work.k * size * pace.traffic * (1 + _PIECE / (width * work.acc.itemsize))
    return math.hypot(moved / (_MEMORY * pace.cores), chain) + (parts > 1) * (_MEETING + parts * _PART)


def _suits(work: Workload) -> bool:
    is_bare = not (work.mapped or work.triangle or work.uneven or work.fixed_run)
    most = MOST_ENCODED if work.encoded else 2 if work.tf32 else _MOST_BYTES // work.acc.itemsize
    is_thin = work.m <= most and work.n >= 32 and work.k >= _SHORTEST
    is_along_n = work.layouts[1] == ROW_MAJOR or work.encoded
    return is_bare and is_thin and is_along_n and work.acc.kind == "f" and work.types[0] == work.acc


def options(work: Workload, given: dict[str, Any], transposed: bool, pace: Pace) -> dict[Config, float]:
    """None, unless the tune keys are this loop's own. A step is as many loads as a lane can wait for."""
    found = {}
    for width, warps, ratio in itertools.product((32, 64), (8, 16), _RATIOS) if _suits(work) else ():
        shape = min(next_power_of_two(work.m), 8), width
        step = GRANULE if work.encoded else 4096 // (width * work.acc.itemsize)
        keys: Any = {"local_kslicing_ratio": warps, "global_kslicing_ratio": ratio, "dispatch_policy": "kslicing"}
        config = Config(FEW_ROWS, transposed, shape, step, shape, "fpu", 0, **keys)
        is_useful = ratio == 1 or (ratio * warps * step <= work.k and not work.no_scratch)
        if is_useful and all(getattr(config, key) == x for key, x in given.items()):
            found[config] = _cycles(work, config, pace)
    return found
