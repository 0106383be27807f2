"""How the wgmma loop uses a multiprocessor. All of it follows from the product and the configuration."""

import functools
import math
from dataclasses import dataclass, replace

from xetile.base import dtypes
from xetile.base.dtypes import DType
from xetile.core import COL_MAJOR, ROW_MAJOR, STRIDED, View, Workload, cdiv, layout_of, round_up
from xetile.core.views import pitch_of
from xetile.targets.cuda.instructions import ROW
from xetile.tile import Shape
from xetile.tuning.config import Config

LOCAL_MEMORY, MOST_STAGES = 227 << 10, 32
SLOT = 16 * ROW  # bytes in which a warp's part of the result waits for the copy engine
BARRIERS = _RESERVED = 1 << 10  # bytes of a ring's barriers, and that the driver keeps for each work-group
COPIED, TURNED, LOADED = "box copies", "box copies that are then transposed", "loads"


@dataclass(frozen=True)
class Feed:
    """How an operand reaches a stage. It is seen with K along its rows, so B is transposed."""

    way: str
    dtype: DType
    rows: int  # of M or N
    along_k: bool  # in the stage, as all but 16-bit operands must be

    @property
    def size(self) -> int:
        return self.rows * ROW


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

    @property
    def shape(self) -> Shape:
        return 64 * self.groups * self.cluster, self.width

    @property
    def depth(self) -> int:
        return ROW // self.a.dtype.itemsize

    @property
    def ways(self) -> set[str]:
        return {self.a.way, self.b.way}

    @property
    def helpers(self) -> int:
        """The warps that load or transpose. The one that starts box copies cannot also wait for them."""
        return 3 if TURNED in self.ways else 4 if LOADED in self.ways else 0

    @property
    def registers(self) -> tuple[int, int] | None:
        """Of a lane that multiplies and of one that feeds, where equal shares would not do."""
        return (
            None
            if self.groups == 1 or self.width * (2 if self.run else 1) <= 128
            else (200, 104)
            if self.helpers
            else (232, 40)
        )

    @property
    def warps(self) -> int:
        return 4 * self.groups + (4 if self.helpers or self.registers else 1)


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
    copied, halves = can_map(view, dtype) and (along_k or block * dtype.itemsize % 16 == 0), dtype.itemsize == 2
    way = LOADED if not copied else COPIED if along_k or halves else TURNED
    return Feed(
        way, dtype, round_up(rows, 64 if halves and not along_k else 8 if way == COPIED else 32), along_k or not halves
    )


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
    stage, least = a.size + b.size, 4 * groups * SLOT * min(slots, 2) + BARRIERS
    stages = max(2, min(config.prefetch_distance + 1, MOST_STAGES, (LOCAL_MEMORY - least) // stage))
    tiling = Tiling(groups, width, cluster, a, b, stages, slots, 1, run_of(work))
    helping = 0 if not tiling.helpers else 168 if LOADED in tiling.ways and tiling.depth == ROW else 112
    registers = max(width // (1 if run_of(work) else 2) + 64, helping) - 32 * (not work.fused and not helping)
    by_memory = (LOCAL_MEMORY + _RESERVED) // (stages * stage + least + _RESERVED)
    resident = 1 if tiling.registers else max(1, min(4, by_memory, 512 // max(registers, 64) * 4 // tiling.warps))
    room = (LOCAL_MEMORY + _RESERVED) // resident - _RESERVED - BARRIERS - stages * stage
    return replace(tiling, slots=min(slots, room // (4 * groups * SLOT)), resident=resident)
