"""Configurations for sm_90, ranked by a model of their cycles. Its constants were fitted on an H100 and an H200."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from xetile.base import dtypes
from xetile.core import COL_MAJOR, ROW_MAJOR, Backend, View, Workload, cdiv, round_up
from xetile.core.constants import Nominal, Pace
from xetile.group.weights import GRANULE
from xetile.targets.cuda import dequantising, few_rows, slices, wide_loop
from xetile.targets.cuda.feeds import LOADED, TURNED
from xetile.targets.cuda.instructions import ROW
from xetile.targets.cuda.tiling import Tiling, stage_types, tiling_of, widest
from xetile.targets.cuda.wide import is_wide
from xetile.targets.gpu.loop import ENGINE_DEPTH_BYTES, engine_of
from xetile.tuning.config import KEYS, Config, splits, turned
from xetile.tuning.swizzles import DefaultSwizzle, SnakeSwizzle, Swizzle

WGMMA, REGISTERS, STREAMING = "wgmma", "registers", "streaming"
_WIDTHS = 8, 16, 32, 64, 96, 128, 192, 256
_RATIOS = 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128
_SCRATCH = 32 << 20  # bytes of partial sums that a default configuration may take
_FEW_ROWS = 128  # up to which quantised weights may be decoded again for each 16
_STAGES = 12  # more were slower
_SHORTLIST = 16  # configurations that are weighed again for a nearby M
_UNEVEN = 0.45, 0.8, 1.15, 1.6  # the rows of a group, over those of a typical one
_UNHIDDEN = 2.5  # how much slower than the memory the plain loop reads, which has few loads on their way
_CACHE = 24 << 20  # bytes of the second-level cache that operands can count on


def _sums(work: Workload) -> float:
    """The bytes of one set of partial sums."""
    return math.inf if work.no_scratch else work.batch * round_up(work.m, 64) * round_up(work.n, 64) * work.acc.itemsize


def _pieces(config: Config, work: Workload) -> tuple[int, int]:
    """The blocks, with those that a swizzle pads the grid with, and the parts of each."""
    blocks = work.batch * math.prod(config.group_swizzle_policy.padded_grid(*config.blocks(work)))
    return blocks, config.global_kslicing_ratio * config.local_kslicing_ratio


class Rates(NamedTuple):
    """Times are in cycles, and rates in bytes a cycle."""

    product: float = 1.55  # for each column of a warp group's sums, in a step
    operand: float = 50  # and for the step's A
    turn: float = 46  # or that, where warp groups take turns
    alone: float = 1.3  # how much longer such a warp group takes to finish a block
    chain: float = 30  # of a step, for a warp group that has the tensor cores to itself
    latency: float = 1400  # of a box
    intake: float = 1500  # of one multiprocessor
    cache: float = 13000  # of all from the second-level cache
    memory: float = 13.64  # for each multiprocessor
    loads: float = 22  # for each row of a stage that warps load
    turns: float = 330  # of a warp, for transposing 32 rows
    handing: float = 200  # and for passing the stage on
    block: float = 400  # for starting and finishing one
    boxed: float = 5  # for each column of a warp group's results, where the copy engine stores them
    stored: float = 22  # or the warps do, along rows
    scattered: float = 22  # or otherwise
    fused: float = 6  # and further, for an epilogue
    pairing: float = 700  # of a cluster's two work-groups, at their start and their end
    meeting: float = 780  # of the parts of a block
    part: float = 700  # for each part and 64 columns that the last to arrive adds
    split: float = 3.0  # how much more a box costs whose rows straddle cache lines
    drift: float = 1.1  # or a step under stream-K, whose pieces do not share boxes in the cache
    apart: float = 1.17  # or B, where work-groups that are no neighbours share it
    blend: float = 2.05  # the higher, the better the slowest resource hides the others


_RATES = Rates()
NOMINAL = Nominal(dtypes.bfloat16, 4096, _RATES.memory, 1.755e9, 7.4e-6)


def _slowest(rates: Rates, *times: float) -> float:
    return float(sum([time**rates.blend for time in times]) ** (1 / rates.blend))


def _overlap(x: View | None) -> float:
    """How many windows hold each pixel."""
    if x is None or not x.windows:
        return 1
    return math.prod(max(1, s.outputs * s.taps / s.length) for s in (x.windows.down, x.windows.across))


def _wgmma_cycles(config: Config, tiling: Tiling, work: Workload, pace: Pace) -> float:
    cores, rates, (blocks, parts) = pace.cores, _RATES, _pieces(config, work)
    (groups, width), (rows, cols), places = (tiling.groups, tiling.width), config.blocks(work), cores // tiling.cluster
    bands = groups * tiling.bands
    tiles, steps = math.prod(map(cdiv, config.wg_tile_shape, tiling.shape)), cdiv(work.k, tiling.depth)
    turns, length = (
        cdiv(blocks * parts, places),
        cdiv(steps, parts),
    )  # the busiest multiprocessor's pieces, and their steps
    shared = turns * (parts > 1)
    if config.dispatch_policy == "stream_k":
        turns, length, shared = cdiv(blocks, places) + 1, steps * blocks / places / (cdiv(blocks, places) + 1), 2
        parts = cdiv(places * tiling.resident, blocks) + 1
    together, size = min(tiling.resident, turns), tiling.a.size + tiling.b.size
    pitches = (max(x.strides[-2:]) * x.dtype.itemsize for x in work.plain[:2] if x)
    split = rates.split ** (sum(pitch % ROW > 0 for pitch in pitches) / 2)
    loaded, turned = (sum(x.rows for x in (tiling.a, tiling.b) if x.way == way) for way in (LOADED, TURNED))
    step = _slowest(
        rates,
        bands * (rates.product * width + (rates.operand if tiling.turns == 1 else rates.turn)),
        max(rates.chain + rates.product * width, rates.latency / (tiling.stages - 1)) / together,
        size * split / rates.intake,
        (loaded * rates.loads + (turned and turned / 96 * rates.turns + rates.handing)) / together,
    )
    writing = rates.boxed if tiling.slots else rates.stored if work.layouts[2] == ROW_MAJOR else rates.scattered
    ending = rates.block + bands * width * (writing + work.fused * rates.fused)
    if tiling.turns == 1:
        ending *= 1 + (turns - 1) / together
    else:  # a warp group's results take longer, but only the last ones' time shows, unless the main loop is shorter
        ending *= rates.alone
        ending += (turns - 1) * max(0, ending - length * step) / 2
    summing = shared * groups * width * rates.stored
    if slices.are_apart(work, config, 4 * groups * tiling.cluster):
        summing += slices.cycles_apart(work, config) / tiles
    else:
        summing += shared * rates.meeting + (parts > 1) * parts * cdiv(width, 64) * rates.part
    depth = work.batch * steps * ROW
    fetched = depth * (work.m * cols + max(work.n, cols * tiling.b.rows * (not tiling.b.along_k)) * rows) * split
    across = min(rows, cols) if config.dispatch_policy == "stream_k" and rows > cols else cols
    across = min(across, getattr(config.group_swizzle_policy, "width", cols), places)  # blocks that run side by side
    again = cdiv(cols, across), cdiv(rows, cdiv(places * together, across)) if work.n * steps * ROW > _CACHE else 1
    own = [1 / _overlap(x) for x in work.plain[:2]]
    moved = (
        depth * (work.m * again[0] * own[0] + work.n * again[1] * own[1] * (rates.apart if rows > 1 else 1))
        + work.batch * work.m * work.n * tiling.a.dtype.itemsize
    )
    busy = tiles * (turns * length * step + ending)
    cycles = (
        _slowest(rates, busy, fetched / rates.cache, moved * pace.traffic / (rates.memory * cores))
        + tiles * summing
        + (tiling.cluster > 1) * rates.pairing
    )
    return float(cycles * (rates.drift if config.dispatch_policy == "stream_k" else 1))


def _tiles(work: Workload, given: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Those that leave little of themselves empty."""
    widths = [
        width
        for width, less in zip(_WIDTHS, (0, *_WIDTHS), strict=False)
        if less < work.n and width % work.n_granule == 0
    ]
    widths = [width for width in widths if width <= widest(work)][-6:] or [work.n_granule]
    if "sg_tile_shape" in given:
        widths = [round_up(min(256, cdiv(math.prod(given["sg_tile_shape"]), 16)), work.n_granule)]
    elif "wg_tile_shape" in given:
        widths = [round_up(min(256, given["wg_tile_shape"][1]), 8)]
    for width, rows in itertools.product(widths, (64, 128, 256)):
        if rows == 64 or (rows < 2 * work.m and (rows < 256 or (width >= 64 and not work.uneven))):
            yield {"sg_tile_shape": (16, width), "wg_tile_shape": (rows, width)} | given
            if rows > 64 and width in (96, 128) and not given.keys() & {"wg_tile_shape", "sg_tile_shape"}:
                yield {"sg_tile_shape": (32, width), "wg_tile_shape": (rows, width)} | given  # warp groups take turns


def _swizzles(config: Config, work: Workload) -> list[Swizzle]:
    """A snake pays only where the operands do not stay in the cache."""
    large = work.n * work.k * work.types[1].itemsize > _CACHE and config.dispatch_policy != "stream_k"
    rows, cols = config.blocks(work)
    if work.uneven:  # the blocks of several groups run side by side
        return [
            SnakeSwizzle(8) if work.n * work.k * work.types[1].itemsize > 3 * _CACHE and rows > 2 else DefaultSwizzle()
        ]
    snakes = [SnakeSwizzle(width) for width in (8, 16, 4, 32) if large and rows > 2 and cols > width]
    return [DefaultSwizzle(), *sorted(snakes, key=lambda x: math.prod(x.padded_grid(rows, cols)))[:1]]


def _wgmma_options(
    work: Workload, tune: dict[str, Any], transposed: bool, pace: Pace
) -> Iterator[tuple[float, Config]]:
    work, tune = (work.transposed(), turned(tune)) if transposed else (work, tune)
    given, depth = (
        {key: x for key, x in tune.items() if key in KEYS},
        ROW // stage_types(work)[0].itemsize,
    )
    sizes = [replace(work, m=math.ceil(work.m * x)) for x in _UNEVEN] if work.uneven else [work]
    for keys in _tiles(work, given):
        base = Config(WGMMA, transposed, (0, 0), depth, (0, 0), "xmx", _STAGES - 1).but(**keys)
        deepest = tiling_of(work, base)
        cramped = (
            deepest.is_heavy and LOADED in deepest.ways and (depth == ROW or len(deepest.ways) == 1)
        )  # its loads would spill
        if (base.wg_tile_shape[0] > deepest.shape[0] or cramped) and not given.keys() & {
            "wg_tile_shape",
            "sg_tile_shape",
        }:
            continue
        is_for_turns = base.sg_tile_shape[0] == 32 and "sg_tile_shape" not in given
        if is_for_turns and deepest.turns == 1:
            continue
        blocks = work.batch * math.prod(base.blocks(work)) * deepest.cluster
        ratios = [
            x
            for x in _RATIOS
            if x == 1 or (x * blocks <= 2 * pace.cores and 4 * x * depth <= work.k and not work.no_scratch)
        ]
        stages = dict.fromkeys(x for x in (deepest.stages, deepest.stages // 2, deepest.stages // 4) if x > 2)
        distances = [base.prefetch_distance] if "prefetch_distance" in given else [x - 1 for x in stages]
        tilings = {x: tiling_of(work, base.but(prefetch_distance=x)) for x in distances}
        for distance, split in itertools.product(distances, splits(given, ratios)):
            config = base.but(prefetch_distance=distance, **split)
            if deepest.turns > 1 and config.dispatch_policy != "default":
                continue
            for swizzle in [base.group_swizzle_policy] if "group_swizzle_policy" in given else _swizzles(config, work):
                config = config if swizzle == config.group_swizzle_policy else config.but(group_swizzle_policy=swizzle)
                yield sum([_wgmma_cycles(config, tilings[distance], x, pace) for x in sizes]) / len(sizes), config


def _orientations(work: Workload, tune: dict[str, Any]) -> list[bool]:
    """A warp's tile has 16 rows, so one of 16 columns belongs to the transposed product."""
    if work.fixed:
        return [False]
    if "sg_tile_shape" not in tune:
        return [False, True]
    (height, width), (rows, cols) = tune["sg_tile_shape"], tune.get("wg_tile_shape", (0, 0))
    return [width == 16 and (height != 16 or rows < cols)]


def in_registers(config: Config, work: Workload) -> Config:
    """The part of a block that the plain loop takes at once: up to 8 warps, with up to 64 registers of sums each."""
    (rows, cols), (height, width), engine = config.wg_tile_shape, config.sg_tile_shape, config.mma_engine == "xmx"
    room = 8192 // work.acc.itemsize
    height = round_up(min(height, 32), 16) if engine else min(height, 32)
    width = min(round_up(width, 32), room // height // 32 * 32)
    down = min(cdiv(rows, height), 8 // min(cdiv(cols, width), 2))
    block = down * height, min(cdiv(cols, width), 8 // down) * width
    unit = ENGINE_DEPTH_BYTES // (work.acc if work.tf32 else dtypes.widened(*work.types)[0]).itemsize if engine else 8
    step = unit * (2 if config.wg_tile_k >= 2 * unit and (engine or not work.packed) else 1)
    return config.but(wg_tile_shape=block, sg_tile_shape=(height, width), wg_tile_k=step, local_kslicing_ratio=1)


def register_candidates(work: Workload, tune: dict[str, Any], target: Backend, pace: Pace) -> list[Config]:
    return _ranked(_register_options(work, tune, target, pace), pace)


def _wide_options(work: Workload, tune: dict[str, Any], target: Backend, pace: Pace) -> dict[Config, float]:
    """Tune keys that suit the staged loop mean that one."""
    options = _register_options(work, tune, target, pace)
    transposed, staged = not work.fixed and work.layouts[2] == COL_MAJOR, dict[Config, float]()
    is_thin = min(work.m, work.n) <= 32 and not work.fixed and not work.triangle
    for is_turned in [transposed, not transposed][: 1 + is_thin]:
        side, keys = (work.transposed(), turned(tune)) if is_turned else (work, tune)
        staged |= wide_loop.options(side, {key: x for key, x in keys.items() if key in KEYS}, is_turned, pace)
    return staged if staged and "wg_tile_k" in tune else options | staged


def _register_options(work: Workload, tune: dict[str, Any], target: Backend, pace: Pace) -> dict[Config, float]:
    """For the plain loop. A warp sends each element of A to all its lanes, so its tile is wide and not high."""
    transposed = not work.fixed and work.layouts[2] == COL_MAJOR
    work, tune = (work.transposed(), turned(tune)) if transposed else (work, tune)
    given, engine = {key: x for key, x in tune.items() if key in KEYS}, engine_of(work, tune, target)
    share = (
        4
        if work.mapped or work.encoded or work.fixed
        else 2
        if work.layouts[1] == COL_MAJOR or work.run(engine == "xmx")
        else 1
    )
    tiles = (
        [(32, 64), (16, 64), (16, 32)] if engine == "xmx" else [(16, 128), (16, 64), (8, 64), (8, 32), (2, 64), (1, 32)]
    )
    tiles = [x for x in tiles if math.prod(x) * work.acc.itemsize * share <= 8192 or x[1] == 32]
    depth = 64 // (work.acc if work.tf32 else work.types[0]).itemsize if engine == "xmx" else 8
    ratios = [x for x in _RATIOS if x == 1 or (64 * x <= work.k and x * _sums(work) <= _SCRATCH)]
    options = {}
    for shape, team, split in itertools.product(tiles, [(4, 2), (2, 2), (4, 1), (1, 4), (1, 1)], splits(given, ratios)):
        height, width = shape = given.get("sg_tile_shape", shape)
        block = height * team[0], round_up(width * team[1], work.n_granule)
        config = Config(REGISTERS, transposed, block, depth, shape, engine, 0).but(**given | split)
        (blocks, parts), part = _pieces(config, work), in_registers(config, work)
        warps, (height, width) = math.prod(part.team), part.sg_tile_shape
        trips = math.prod(map(cdiv, config.wg_tile_shape, part.wg_tile_shape)) * cdiv(work.k, parts * part.wg_tile_k)
        issued = (
            part.wg_tile_k
            * (height * (1 + width / 128) + width / 16 + (height + width) / warps / 16)
            / (8 if engine == "xmx" else 1)
        )
        busy = cdiv(blocks * parts, pace.cores) * warps
        cycles = trips * max(busy * issued, cdiv(busy, 12) * (600 + 4 * issued)) + (parts > 1) * (
            3000 + parts * 80 * height
        )
        moved = work.batch * ((work.m + work.n) * work.k + work.m * work.n) * work.types[0].itemsize
        waiting = _UNHIDDEN * moved * pace.traffic / (_RATES.memory * pace.cores)
        cycles = math.hypot(cycles * work.acc.itemsize / 4, waiting)
        options[config] = cycles * (2 if config.dispatch_policy == "stream_k" else 1)
    return options


def streams(config: Config, work: Workload) -> int:
    """The streaming work-groups that a multiprocessor has registers for. Small groups have more scales to hold."""
    tables = 2 if work.coding and 0 < work.coding.group < 128 else 1
    warps = 16 if math.prod(config.wg_tile_shape) * tables <= 512 else 12
    return warps // config.local_kslicing_ratio


def _streaming_cycles(config: Config, work: Workload, pace: Pace) -> float:
    """A blend of the memory's time, the instructions' time and a work-group's own chain of steps."""
    assert work.coding is not None
    (height, width), step, warps = config.wg_tile_shape, config.wg_tile_k, config.local_kslicing_ratio
    parts, steps = config.global_kslicing_ratio, cdiv(work.k, config.global_kslicing_ratio * warps * step)
    turns = cdiv(work.batch * math.prod(config.blocks(work)) * parts, pace.cores)  # of the busiest multiprocessor
    words = width * step * work.coding.bits / 1024  # of a lane, in a step
    issued = words * (25.5 if work.coding.floats is None else 45) + min(work.m, height) * step * 0.118 + 10
    moved = work.batch * work.n * work.k * (work.coding.bits / 8 + 4 / (work.coding.group or work.k))
    return _slowest(
        Rates(blend=1.23),
        0.52 * moved * pace.traffic / (_RATES.memory * pace.cores),
        turns * warps * steps * issued / 8,
        cdiv(turns, streams(config, work))
        * (steps * (180 + 1.22 * issued) + 3650 + (parts > 1) * (2800 + 200 * parts)),
    )


def _streaming_options(work: Workload, given: dict[str, Any], pace: Pace) -> dict[Config, float]:
    """None, unless the weights are quantised in whole words of a group, and the rows of A can be loaded in runs."""
    a, coding = work.plain[0], work.coding
    if not (a and coding and a.dtype in dtypes.HALVES and is_wide(a) and work.m <= _FEW_ROWS):
        return {}
    if (
        math.gcd(coding.group, work.k) % GRANULE
        or coding.floats in dtypes.FLOAT8
        or given.get("dispatch_policy") == "stream_k"
    ):
        return {}
    options, deepest = {}, math.gcd(work.k, 512 // coding.bits, 2 * coding.group)
    for width, warps, ratio in itertools.product((32, 64), (4, 8, 16), _RATIOS[:8]):
        shape, step = (8 if work.m <= 8 else 16, width), deepest
        ahead = min(given.get("prefetch_distance", 1 + (math.prod(shape) > 512 and ratio == 1)), 16)
        keys = {"local_kslicing_ratio": warps, "global_kslicing_ratio": ratio, "dispatch_policy": "kslicing"}
        config = Config(STREAMING, False, shape, step, shape, "xmx", ahead, **keys)  # type: ignore[arg-type]
        useful = ratio == 1 or (ratio * warps * step <= work.k and not work.no_scratch)
        if (
            useful
            and streams(config, work)
            and width * warps <= 512
            and all(getattr(config, key) == x for key, x in given.items())
        ):
            options[config] = _streaming_cycles(config, work, pace)
    return options


def _few_rows_options(work: Workload, tune: dict[str, Any], pace: Pace) -> dict[Config, float]:
    transposed = not work.fixed and work.n < work.m
    work, tune = (work.transposed(), turned(tune)) if transposed else (work, tune)
    return few_rows.options(work, {key: x for key, x in tune.items() if key in KEYS}, transposed, pace)


def _ranked(options: dict[Config, float], pace: Pace) -> list[Config]:
    reason = f"the least modelled cost of {len(options)} choices on {pace.cores} SMs, by waves, padding and traffic"
    return [
        config.but(reason=reason, seconds=pace.seconds(cycles))
        for config, cycles in sorted(options.items(), key=lambda option: option[1])
    ]


def candidates(work: Workload, tune: dict[str, Any], target: Backend, pace: Pace) -> list[Config]:
    """Every configuration that honours `tune`, the likeliest first."""
    engine = engine_of(work, tune, target)
    if streamed := _few_rows_options(work, tune, pace):
        return _ranked(streamed, pace)
    if engine == "fpu" or not work.k:
        return _ranked(_wide_options(work, tune, target, pace), pace)
    given = {key: x for key, x in tune.items() if key in KEYS}
    streaming = _streaming_options(work, given, pace)
    if streaming and (work.m <= 16 or "wg_tile_shape" in tune):
        return _ranked(streaming, pace)
    if dequantised := dequantising.options(work, given, pace):
        return _ranked(streaming | dequantised, pace)
    options = (x for transposed in _orientations(work, tune) for x in _wgmma_options(work, tune, transposed, pace))
    return _ranked(streaming | {config: cycles for cycles, config in options}, pace)


@functools.lru_cache(maxsize=1024)
def _likeliest(work: Workload, target: Backend, pace: Pace) -> list[Config]:
    return candidates(work, {}, target, pace)[:_SHORTLIST]


def shortlist(work: Workload, target: Backend, pace: Pace) -> list[Config]:
    """Weighing hundreds of choices takes milliseconds, and a model meets a new M with each prompt.

    So those are ranked once for the next M at which the tiles change, and only the likeliest are weighed for this one.
    """
    a, b, out = work.plain
    is_plain = work.batch == 1 and work.layouts[0] == work.layouts[2] == ROW_MAJOR and not work.encoded
    if not (a and out and is_plain and work.k) or a.windows or engine_of(work, {}, target) == "fpu":
        return candidates(work, {}, target, pace)
    if work.tf32 and _few_rows_options(work, {}, pace):
        return candidates(work, {}, target, pace)
    m = next((x for x in _WIDTHS if x >= work.m), round_up(work.m, 32 if work.m < 1024 else 64)) if work.m > 1 else 1
    a, out = (x._replace(shape=(*x.shape[:-2], m, x.shape[-1])) for x in (a, out))
    sides, weighed = (work, work.transposed()), []
    for config in _likeliest(replace(work, m=m, plain=(a, b, out)), target, pace):
        side = sides[config.transposed]
        weighed.append(config.but(seconds=pace.seconds(_wgmma_cycles(config, tiling_of(side, config), side, pace))))
    return sorted(weighed, key=lambda config: config.seconds)
