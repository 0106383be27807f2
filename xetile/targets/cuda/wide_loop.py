"""The main loop for float32, float64 and int32 on sm_90: its configurations, their cost, and their parts."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from xetile import group
from xetile.base import dtypes
from xetile.core import COL_MAJOR, Workload, cdiv
from xetile.core.constants import Pace
from xetile.kernels.products import GroupLoop
from xetile.targets.cuda import slices
from xetile.targets.cuda.feeds import LOADED, Feed
from xetile.targets.cuda.instructions import ROW
from xetile.targets.cuda.plan import SUMMED_BY_LANES, suits_lanes
from xetile.targets.cuda.tiling import BARRIERS, can_map, room_of
from xetile.tuning.config import Config, splits

WIDE = "staged through shared memory"
_SHAPES = (  # of a warp's tile and of a team
    ((64, 64), (2, 4)), ((64, 32), (2, 4)), ((32, 32), (4, 2)),
    ((32, 32), (2, 2)), ((32, 32), (1, 4)), ((16, 32), (1, 4)), ((16, 16), (2, 2)), ((8, 32), (1, 4)),
    ((32, 8), (4, 1)), ((16, 8), (4, 1)),
)  # fmt: skip
_RATIOS = 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256
_STAGES, _SCRATCH = 8, 32 << 20  # and the bytes of partial sums that a default configuration may take


class Rates(NamedTuple):
    """Times are in cycles, and rates in bytes a cycle."""

    read: float = 2.9  # a read of local memory, over a multiply-add
    engine: float = 0.88  # a multiply-add of float64, likewise
    step: float = 54
    lone: float = 0.26  # how much slower a warp is that has its scheduler to itself, and more so with few sums
    loads: float = 36  # for each line that warps load
    cache: float = 50  # for each multiprocessor, from the second-level cache
    memory: float = 13.64
    block: float = 470  # for starting and finishing one
    stored: float = 100  # for each result of a lane
    meeting: float = 3900  # of the parts of a block
    part: float = 30  # for each part and each result of a lane


_RATES = Rates()


def feeds(work: Workload, config: Config) -> tuple[Feed, Feed]:
    """A box must start at a multiple of 16 bytes, which a whole number of tiles does."""
    sides = zip(
        work.plain, config.wg_tile_shape, (work.layouts[0] != COL_MAJOR, work.layouts[1] == COL_MAJOR), strict=False
    )
    a, b = (
        Feed.as_it_lies(can_map(x, work.acc), work.acc, rows, along_k, config.wg_tile_k) for x, rows, along_k in sides
    )
    return a, b


def _registers(work: Workload, config: Config) -> int:
    return math.prod(config.sg_tile_shape) * work.acc.itemsize // 128 * (2 if work.run(False) else 1)


def resident(work: Workload, config: Config) -> int:
    warps, ways = math.prod(config.team), {x.way for x in feeds(work, config)}
    needed = max(_registers(work, config) + 64, 112 * (LOADED in ways))
    stage = sum(x.size for x in feeds(work, config))

    def fits(count: int) -> bool:
        per_scheduler = cdiv(count * (warps + (4 if LOADED in ways else 1)), 4)
        return needed * per_scheduler <= 512 and 3 * stage + BARRIERS <= room_of(count)

    return next(filter(fits, (4, 3, 2)), 1)


def suits(work: Workload, config: Config) -> bool:
    members, stage = math.prod(config.team), sum(x.size for x in feeds(work, config))
    is_even = all(whole % part == 0 for whole, part in zip(config.wg_tile_shape, config.sg_tile_shape, strict=True))
    fits = members <= 8 and _registers(work, config) <= 128 and 2 * stage + BARRIERS <= room_of(1)
    is_plain = (
        work.acc in SUMMED_BY_LANES and work.k > 0 and not work.encoded and config.wg_tile_k * work.acc.itemsize == ROW
    )
    return is_plain and is_even and fits and suits_lanes(config.sg_tile_shape, config.wg_tile_k, work.acc, members)


def loop(work: Workload, config: Config) -> GroupLoop:
    return GroupLoop(
        shape=config.wg_tile_shape,
        layout=group.Layout(config.team),
        step=config.wg_tile_k,
        dtype=work.acc,
        engine="fpu",
        stages=max(2, config.prefetch_distance + 1),
        run=work.run(False),
        staged=(True, True),
        chunk=32,
        schedule=(True, resident(work, config), 1),
    )


def inner_loop(work: Workload, members: int | None, tune: dict[str, Any]) -> GroupLoop | None:
    """For `group.gemm`, unless it has tune keys, or its sub-groups are not whole warp groups."""
    blocks = ((shape, team) for shape, team in _SHAPES[1:] if members in (None, math.prod(team)))
    configs = (
        Config(WIDE, False, (h * down, w * across), ROW // work.acc.itemsize, (h, w), "fpu", 3)
        for (h, w), (down, across) in blocks
    )
    fitting = (
        x for x in configs if suits(work, x) and x.wg_tile_shape[0] < 2 * work.m and x.wg_tile_shape[1] < 2 * work.n
    )
    config = None if tune.keys() - {"dispatch_policy"} else next(fitting, None)
    return None if config is None else replace(loop(work, config), staged=(None, None), schedule=None)


def _cycles(work: Workload, config: Config, pace: Pace) -> float:
    rates, (height, width), warps = _RATES, config.sg_tile_shape, math.prod(config.team)
    (a, b), depth, own = feeds(work, config), config.wg_tile_k, height * width // 32
    blocks = work.batch * math.prod(config.group_swizzle_policy.padded_grid(*config.blocks(work)))
    parts = config.global_kslicing_ratio * config.local_kslicing_ratio
    turns = cdiv(blocks * parts, pace.cores)
    together = min(turns, resident(work, config))
    reads = height / 8 / (4 if a.along_k else 1) + width / 4 / (4 if b.along_k else 2)
    issued = depth * (own * rates.engine if work.acc == dtypes.float64 else own + reads * rates.read) + rates.step
    loaded = sum(x.size // ROW for x in (a, b) if x.way == LOADED) * rates.loads
    busy = issued * warps / 4 * (1 + rates.lone * max(1, 24 / own) * (4 / (warps * together)) ** 2)
    step = math.hypot(max(busy + loaded / 8, loaded / together), (a.size + b.size) / rates.cache / 2)
    cycles = turns * cdiv(work.k, parts * depth) * step + (rates.block + own * rates.stored) * cdiv(turns, together)
    moved = work.batch * ((work.m + work.n) * work.k + work.m * work.n) * work.acc.itemsize
    cycles = math.hypot(cycles, moved * pace.traffic / (rates.memory * pace.cores))
    if slices.are_apart(work, config, warps):
        cycles += slices.cycles_apart(work, config)
    else:
        cycles += (parts > 1) * (rates.meeting * turns + parts * own * rates.part)
    return float(cycles * (2 if config.dispatch_policy == "stream_k" else 1))


def options(work: Workload, given: dict[str, Any], transposed: bool, pace: Pace) -> dict[Config, float]:
    found: dict[Config, float] = {}
    depth = ROW // work.acc.itemsize
    for shape, team in _SHAPES:
        shape = given.get("sg_tile_shape", shape)
        block = shape[0] * team[0], shape[1] * team[1]
        base = Config(WIDE, transposed, block, depth, shape, "fpu", _STAGES - 1).but(**given)
        if not suits(work, base):
            continue
        blocks, sums = work.batch * math.prod(base.blocks(work)), math.prod(base.wg_tile_shape) * work.acc.itemsize
        ratios = [x for x in _RATIOS[1:] if x * blocks <= 4 * pace.cores and 4 * x * depth <= work.k]
        ratios = [x for x in ratios if x * blocks * sums <= _SCRATCH and not work.no_scratch]
        found |= {x: _cycles(work, x, pace) for x in (base.but(**split) for split in splits(given, [1, *ratios]))}
    return found
