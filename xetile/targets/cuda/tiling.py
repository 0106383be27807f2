"""How the wgmma loop uses a multiprocessor. All of it follows from the product and the configuration."""

import functools
import math
from dataclasses import dataclass, replace

from xetile.base import dtypes
from xetile.base.dtypes import DType
from xetile.core import COL_MAJOR, ROW_MAJOR, STRIDED, View, Workload, cdiv, layout_of, round_up
from xetile.core.views import pitch_of
from xetile.targets.cuda.feeds import COPIED, LOADED, TURNED, Feed
from xetile.targets.cuda.instructions import ROW
from xetile.tile import Shape
from xetile.tuning.config import Config

LOCAL_MEMORY, MOST_STAGES = 227 << 10, 32
SLOT = 16 * ROW  # bytes in which a warp's part of the result waits for the copy engine
BARRIERS = _RESERVED = 1 << 10  # bytes of a ring's barriers, and that the driver keeps for each work-group


def room_of(resident: int) -> int:
    """The local memory of each of so many work-groups on a multiprocessor."""
    return (LOCAL_MEMORY + _RESERVED) // resident - _RESERVED


def helpers_for(ways: set[str]) -> int:
    """The warps that load or transpose. The one that starts box copies cannot also wait for them."""
    return 3 if TURNED in ways else 4 if LOADED in ways else 0


@dataclass(frozen=True)
class Tiling:
    """Each of `groups` warp groups has 64 rows of `width` sums. A further warp, or warp group, feeds them."""

    groups: int
    width: int
    cluster: int  # work-groups, one below another, that share each box of B
    a: Feed
    b: Feed
    stages: int
    slots: int  # of each warp; with none, it stores the result itself
    resident: int  # work-groups on a multiprocessor
    run: int  # of K, that is summed from zero
    turns: int = 1  # with 2, each of two warp groups has a whole tile of its own, in two bands

    bands = property(lambda self: self.turns)

    @property
    def shape(self) -> Shape:
        return 64 * self.groups * self.bands * self.cluster, self.width

    @property
    def depth(self) -> int:
        return ROW // self.a.dtype.itemsize

    @property
    def ways(self) -> set[str]:
        return {self.a.way, self.b.way}

    @property
    def helpers(self) -> int:
        return helpers_for(self.ways)

    @property
    def is_heavy(self) -> bool:
        """Whether the warps that multiply need registers from those that feed them."""
        return self.groups * self.turns > 1 and self.width * self.bands * (2 if self.run else 1) > 128

    @property
    def warps(self) -> int:
        return 4 * self.groups * self.turns + (4 if self.helpers or self.is_heavy else 1)


@functools.lru_cache(maxsize=64)
def can_map(view: View | None, dtype: DType) -> bool:
    """Whether a tensor map can describe these matrices."""
    if view is None or view.dtype != dtype or (layout := layout_of(view)) == STRIDED:
        return False
    steps = [stride for stride, size in zip(view.strides[:-2], view.shape, strict=False) if stride and size > 1]
    steps = [stride * dtype.itemsize for stride in (pitch_of(view if layout == ROW_MAJOR else view.mT), *steps)]
    return view.misalignment % 16 == 0 and len(steps) < 5 and all(0 < step < 2**40 and step % 16 == 0 for step in steps)


@functools.lru_cache(maxsize=256)
def _feed(view: View | None, dtype: DType, along_k: bool, rows: int, block: int) -> Feed:
    """A box must start at a multiple of 16 bytes."""
    is_mapped = can_map(view, dtype) and (along_k or block * dtype.itemsize % 16 == 0)
    return Feed.of(is_mapped, dtype, rows, along_k, ROW // dtype.itemsize)


def stage_types(work: Workload) -> tuple[DType, DType]:
    """8-bit floats are multiplied as they are, if they meet their like and a stage lies under one scale."""
    a, b = work.types[0], work.plain[1].dtype if work.coding and work.plain[1] else work.types[1]
    if a in dtypes.FLOAT8 and b in dtypes.FLOAT8 and not (work.coding and work.coding.group % ROW):
        return a, b
    return (work.acc, work.acc) if work.tf32 else dtypes.widened(*work.types)


def run_of(work: Workload) -> int:
    """The tensor cores keep only about 14 bits of a sum of 8-bit floats, so each stage is summed from zero."""
    return ROW if stage_types(work)[0] in dtypes.FLOAT8 else work.run(True)


def widest(work: Workload) -> int:
    """Of a warp's sums. Runs need a second set of them."""
    copied = work.layouts[:2] == (ROW_MAJOR, COL_MAJOR) and all(map(can_map, work.plain, stage_types(work)))
    return 256 if not (run := run_of(work)) else 192 if run == ROW and copied and not work.coding else 128


def _width(work: Workload, config: Config) -> int:
    """A warp has as many sums as `sg_tile_shape` says, in the 16 rows that wgmma gives it."""
    width = min(cdiv(math.prod(config.sg_tile_shape), 16), config.wg_tile_shape[1], widest(work))
    return int(round_up(width, 8 if width <= 32 else 16))


def _takes_turns(work: Workload, config: Config, width: int, ways: set[str]) -> bool:
    """A warp's tile of 32 rows asks for it. Each block must then be one tile, and take one pass over all of K."""
    rows, cols = config.wg_tile_shape
    is_one_tile = (
        config.sg_tile_shape == (32, width) and cols == width <= 128 and width % 16 == 0 and rows in (128, 256)
    )
    is_one_pass = config.dispatch_policy == "default" and not run_of(work) and not work.paired
    return is_one_tile and is_one_pass and ways == {COPIED}


def tiling_of(work: Workload, config: Config) -> Tiling:
    (rows, cols), width = config.wg_tile_shape, _width(work, config)
    groups, types = 1 if rows <= 64 else 2, stage_types(work)
    a = _feed(work.plain[0], types[0], work.layouts[0] != COL_MAJOR, 64 * groups, rows)
    b = _feed(work.plain[1], types[1], work.layouts[1] == COL_MAJOR, width, cols)
    cluster = 2 if rows % 256 == 0 and a.way == b.way == COPIED and width % 16 == 0 else 1
    slots, out = 0, work.plain[2]
    if out is not None and can_map(out, out.dtype) and layout_of(out) == ROW_MAJOR and out.dtype.itemsize < 8:
        size = out.dtype.itemsize  # the copy engine knows the matrix's edges, and not a block's
        whole = rows % 16 == cols % width == width * size % ROW == work.n * size % 16 == 0
        slots = width * size // ROW * whole
    turns = 2 if _takes_turns(work, config, width, {a.way, b.way}) else 1
    stage, least = a.size + b.size, 4 * groups * SLOT * min(slots, 2) + BARRIERS
    stages = max(2, min(config.prefetch_distance + 1, MOST_STAGES, (LOCAL_MEMORY - least) // stage))
    tiling = Tiling(groups // turns, width, cluster, a, b, stages, slots, 1, run_of(work), turns)
    helping = 0 if not tiling.helpers else 168 if LOADED in tiling.ways and tiling.depth == ROW else 112
    registers = max(width // (1 if run_of(work) else 2) + 64, helping) - 32 * (not work.fused and not helping)
    by_memory = (LOCAL_MEMORY + _RESERVED) // (stages * stage + least + _RESERVED)
    resident = (
        1 if tiling.is_heavy or turns > 1 else max(1, min(4, by_memory, 512 // max(registers, 64) * 4 // tiling.warps))
    )
    room = room_of(resident) - BARRIERS - stages * stage
    return replace(tiling, slots=min(slots, room // (4 * groups * SLOT)), resident=resident)
