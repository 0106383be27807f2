"""Configurations for Xe, ranked by a cost model of waves, padding and traffic.

The model's constants come from published peak rates. Its waves and splits have the form that fits an H100.
It has not been compared with an Intel GPU: `xetile tune --calibrate`
fits it to one, and `autotune` measures.
"""

import itertools
import math
from dataclasses import replace
from typing import Any

from xetile.base import dtypes
from xetile.core import COL_MAJOR, ROW_MAJOR, STRIDED, Backend, Workload, cdiv
from xetile.core.constants import Nominal, Pace
from xetile.hardware.engines import DPAS_DEPTH_BYTES, DPAS_ROWS
from xetile.targets.gpu.loop import engine_of, passes
from xetile.targets.xe import staging
from xetile.tuning.config import KEYS, Config, splits, turned
from xetile.tuning.kslicing import KSlicing

_TILES = ((32, 64), (32, 32), (16, 32), (8, 32), (8, 16))
_TALL = 64, 32  # a transposed message is small, so this tile takes few of them
_LOW = 4, 16  # for wide sums in few registers
_TEAMS = ((8, 8), (8, 4), (4, 4), (4, 2), (2, 2), (8, 1), (1, 8), (1, 4), (1, 1))
_STAGING_TEAMS = (4, 8), (8, 2), (2, 8), (16, 2), (16, 1), (4, 1), (2, 4)
_RATIOS = 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64  # those between the powers of two fill more waves
_LARGEST_SUMS = 8192  # bytes, as in XeTLA; smaller register files take such a tile in passes
_LONG = 1024  # a K whose steps outweigh a scattered store of the result
_DEEPEST = 128  # a step is unrolled
_LOAD_BYTES, _FETCH_BYTES = 512, 48  # a core's bytes a cycle: into registers, and from the shared cache
_MEMORY_BYTES = 10  # and from memory
_ISSUED = 128  # lanes for which a core issues an instruction in a cycle
_LONGEST, _STALLS = 9.5, 3  # other instructions for each dpas, and how much slower than its count a longer loop runs
_LATENCY, _START = 200, 4000  # cycles of a step at the least, and of starting and finishing a block


def nominal(target: Backend) -> Nominal:
    dtype = dtypes.bfloat16 if target.xmx else dtypes.float32
    return Nominal(dtype, 256 * (target.lanes if target.xmx else 1), _MEMORY_BYTES, 2e9, 5e-6)


def _operand_size(work: Workload, target: Backend, engine: str) -> int:
    return target.operand_types(*work.types, work.acc, "tf32" if work.tf32 else engine)[0].itemsize


def _fault(config: Config, work: Workload, target: Backend) -> str | None:
    """Why a configuration does not fit, and what would."""
    (height, width), size = config.sg_tile_shape, _operand_size(work, target, config.mma_engine)
    step = DPAS_DEPTH_BYTES // size if config.mma_engine == "xmx" else 8 if work.packed else work.granule
    if width % target.lanes:
        wanted = cdiv(width, target.lanes) * target.lanes
        return f"sg_tile_shape needs a multiple of {target.lanes} columns, one for each lane; use {wanted}"
    column = height * target.lanes * work.acc.itemsize
    if column * width // target.lanes > _LARGEST_SUMS or column > target.register_bytes // 2:
        wanted = 256 // work.acc.itemsize
        return f"sg_tile_shape {config.sg_tile_shape} does not fit the registers; (32, {wanted}) would"
    if config.wg_tile_k % step:
        return f"wg_tile_k must be a multiple of {step} for these operands; use {cdiv(config.wg_tile_k, step) * step}"
    operands = (height + width // passes(config, work, target)) * config.wg_tile_k * size
    if operands > 2 * target.register_bytes or config.wg_tile_k > _DEEPEST:
        return f"wg_tile_k of {config.wg_tile_k} does not fit the registers beside this tile; {64 // size} would"
    local = config.local_kslicing_ratio
    if (count := config.team[0] * config.team[1] * local) > target.max_sub_groups:
        return (
            f"wg_tile_shape {config.wg_tile_shape} over sg_tile_shape {config.sg_tile_shape}, with "
            f"local_kslicing_ratio {local}, makes {count} sub-groups; at most {target.max_sub_groups} fit, so use a "
            f"wg_tile_shape such as {(height, width * max(1, target.max_sub_groups // local))}"
        )
    return None


def _default_tiles(work: Workload, target: Backend, engine: str, policy: str, staged: bool) -> list[tuple[int, int]]:
    """Tiles that compile without spilling. Gathers need room for addresses, and reordering for a second copy."""
    halves, direct = work.types[0].itemsize == 2, work.aligned and engine == "xmx" and not work.encoded
    split, streams = policy != "default", policy == "stream_k"
    if target.block_2d:
        share = 2 if direct and (halves or work.layouts[0] != COL_MAJOR) else 4
    else:  # a register holds half as much
        plain = direct and halves and work.layouts[0] != COL_MAJOR and not (split or work.fused)
        share = 2 if plain else 4 if engine == "xmx" else 8
    share = max(
        share, 8 * work.mapped, (4 if work.fixed_run and target.block_2d else 8) * bool(work.run(engine == "xmx"))
    )
    if staged:
        share = 2 if engine == "xmx" else 4 if work.acc.kind == "f" or target.block_2d else 8
        is_lean = work.layouts[0] == ROW_MAJOR and work.layouts[1] != STRIDED and not (work.mapped or split)
        is_wide = all(x is None or x.length >= 4 for x in work.runs)
        is_narrow = target.block_2d or (work.acc == dtypes.float32 and target.register_bytes >= _LARGEST_SUMS)
        has_room = engine == "fpu" and is_narrow and is_lean and is_wide  # for a second set of sums
        share *= 2 if (work.run(engine == "xmx") and not has_room) or streams else 1
    elif (
        share == 2
        and target.block_2d
        and work.layouts[:2] == (ROW_MAJOR, COL_MAJOR)
        and not work.packed
        and work.m > 32
        and not (split and work.types[0] in dtypes.FLOAT8)  # which are widened in registers
    ):
        return [_TALL, *_TILES[1:]]
    fitting = [tile for tile in _TILES if tile[0] * tile[1] * work.acc.itemsize * share <= target.register_bytes]
    return [tile for tile in fitting if tile[0] < 2 * work.m or tile[0] == DPAS_ROWS] or [
        _LOW if staged and engine == "fpu" else _TILES[-1]
    ]


def _cycles(config: Config, work: Workload, target: Backend, pace: Pace) -> float:
    cores, fetched = pace.cores, _FETCH_BYTES / pace.traffic
    (height, width), size = config.sg_tile_shape, _operand_size(work, target, config.mma_engine)
    members, local = config.team[0] * config.team[1], config.local_kslicing_ratio
    blocks = work.batch * config.blocks(work)[0] * config.blocks(work)[1]
    room, staged = target.max_sub_groups // (members * local), config.loop == staging.STAGED
    room = min(room, target.local_memory // staging.ring_bytes(config, work, target)) if staged else room
    resident = max(1, min(room, cdiv(blocks * config.global_kslicing_ratio, cores)))
    rate = (256 * target.lanes if config.mma_engine == "xmx" else 512) / size
    busy = members * max(height * width / rate, (height + width) * size / _LOAD_BYTES)
    if staged:
        issuing = staging.instructions(config, work, target) * target.lanes / _ISSUED
        busy += (issuing + staging.cache_lines(config, work, target)) / config.wg_tile_k
    fetching = (min(config.wg_tile_shape[0], work.m) + min(config.wg_tile_shape[1], work.n)) * size / fetched
    step = resident * local * config.wg_tile_k * (max(busy, fetching) + fetching / 16)
    step += _LATENCY / (1 + step / _LATENCY)  # which other work hides, the more of it there is
    stream, parts = config.dispatch_policy == "stream_k", config.global_kslicing_ratio
    span = blocks / cores / resident if stream else cdiv(blocks * parts, cores) / resident / parts
    cycles = max(span * cdiv(work.k, config.wg_tile_k * local), 2) * step + math.ceil(span) * _START
    if stream or parts > 1:
        parts = cdiv(cores, blocks) + 1 if stream else parts
        summing = parts * (_LATENCY + members * height * width * work.acc.itemsize / fetched)
        cycles = 1.1 * cycles + _START + summing
    moved = work.batch * ((work.m + work.n) * work.k + work.m * work.n) * size
    cycles = math.hypot(cycles, moved * pace.traffic / (_MEMORY_BYTES * cores))
    return cycles * (_STALLS if staged and _is_long(config, work, target) else 1)


def _is_long(config: Config, work: Workload, target: Backend) -> bool:
    """Whether a staged loop is nearly all messages and their addresses, which wait for each other."""
    if config.mma_engine != "xmx" or work.encoded:
        return False
    each = DPAS_ROWS * target.lanes * DPAS_DEPTH_BYTES // _operand_size(work, target, "xmx")
    return (
        staging.instructions(config, work, target) * each
        > _LONGEST * math.prod(config.wg_tile_shape) * config.wg_tile_k
    )


def _options(work: Workload, given: dict[str, Any], target: Backend, base: Config) -> list[Config]:
    steps = work.k // base.wg_tile_k if work.k % base.wg_tile_k == 0 else 0
    ratios = [ratio for ratio in _RATIOS if ratio == 1 or (steps % ratio == 0 and steps >= 8 * ratio)]
    options, teams = [], _TEAMS + _STAGING_TEAMS * (base.loop == staging.STAGED)
    for split in splits(given, ratios):
        tiles = _default_tiles(work, target, base.mma_engine, split["dispatch_policy"], base.loop == staging.STAGED)
        for tile, team in itertools.product([base.sg_tile_shape] if "sg_tile_shape" in given else tiles, teams):
            if team[0] > 1 and work.m <= DPAS_ROWS:  # each further row of sub-groups would read B again, for nothing
                continue
            if work.paired and tile == _TILES[0] and math.prod(team) < 16 and "sg_tile_shape" not in given:
                continue  # each sub-group's many prefetches would spill beside two writers
            block = given.get("wg_tile_shape", (tile[0] * team[0], tile[1] * team[1]))
            options.append(base.but(sg_tile_shape=tile, wg_tile_shape=block, **split))
    return list(dict.fromkeys(options))


def _room(config: Config, work: Workload, target: Backend) -> float:
    """Bytes of registers for a staged step on its way. Small registers leave less, as an address takes two."""
    sums = math.prod(config.sg_tile_shape) * work.acc.itemsize * (2 if work.run(config.mma_engine == "xmx") else 1)
    full = sums * (2 if config.mma_engine == "xmx" else 4) >= target.register_bytes
    return target.register_bytes * (0.25 if full and not target.block_2d else 0.4)


def _staged_options(work: Workload, given: dict[str, Any], target: Backend, base: Config) -> list[Config]:
    """Those whose registers can hold a step on its way."""
    staged = [dtype is not None for dtype in staging.staged_types(work, base.mma_engine, target)]
    if not any(staged):
        return []
    if all(staged) and "prefetch_distance" not in given:  # the loop fetches a step ahead as it is
        base = base.but(prefetch_distance=0)
    depth = 64 // _operand_size(work, target, "xmx") if base.mma_engine == "xmx" else 16
    depths = (
        [given["wg_tile_k"]]
        if "wg_tile_k" in given
        else [depth, 2 * depth][: 1 + (base.mma_engine == "xmx" and (work.mapped or work.encoded))]
    )
    bases = (base.but(loop=staging.STAGED, wg_tile_k=depth) for depth in depths)
    options = [x for base in bases for x in _options(work, given, target, base) if not _fault(x, work, target)]
    options = [x for x in options if staging.can_stage(x, work, target)]
    if given.get("dispatch_policy") != "stream_k":  # whose loop over blocks takes registers
        options = [x for x in options if x.dispatch_policy != "stream_k"]
    return [x for x in options if staging.fetched_bytes(x, work, target) <= _room(x, work, target)]


def _with_slices(work: Workload, tune: dict[str, Any]) -> Workload:
    """Slices of K that begin inside a word, or are narrower than a surface, are gathered."""
    slicing = KSlicing(work.k, tune.get("global_kslicing_ratio", 1), tune.get("local_kslicing_ratio", 1), work.granule)
    lengths = [slicing.bounds(*place)[0] * work.types[0].itemsize for place in ((0, 1), (1, 0))]
    whole = slicing.global_ratio * slicing.local_ratio == 1 or all(size % 4 == 0 and size >= 64 for size in lengths)
    return work if whole else replace(work, aligned=False, blocks=(False, work.packed))


def _is_better_turned(work: Workload, tune: dict[str, Any], target: Backend) -> bool:
    """A result is best written along its rows. With a long K it counts for more that both operands are row-major."""
    direct = target.block_2d and work.aligned and engine_of(work, tune, target) == "xmx"
    deciding = 0 if direct and work.layouts[0] == work.layouts[1] and work.k >= _LONG else 2
    return work.layouts[deciding] == COL_MAJOR


def _leaves_cores_idle(config: Config, work: Workload, cores: int) -> bool:
    """Of decoding, whose speed is that at which the cores together can ask for the weights."""
    groups = work.batch * math.prod(config.blocks(work)) * config.global_kslicing_ratio
    return work.m <= DPAS_ROWS and groups < cores


def candidates(work: Workload, tune: dict[str, Any], target: Backend, pace: Pace) -> list[Config]:
    """Every configuration that honours `tune`, the likeliest first."""
    turnable = not work.fixed and tune.get("sg_tile_shape", (0, 0))[0] % target.lanes == 0
    transposed = turnable and _is_better_turned(work, tune, target)
    work, tune = (work.transposed(), turned(tune)) if transposed else (work, tune)
    work, engine = _with_slices(work, tune), engine_of(work, tune, target)
    given, size = {key: value for key, value in tune.items() if key in KEYS}, _operand_size(work, target, engine)
    depth = (64 if work.aligned else 32) // size if engine == "xmx" else max(8, target.lanes * 4 // max(4, size))
    depth *= 2 if work.fixed_run and target.block_2d else 1  # each step works out where its parts lie
    base = Config(staging.DIRECT, transposed, (0, 0), depth, (0, 0), engine, 3, 8).but(**given)
    options = _staged_options(work, given, target, base) or _options(work, given, target, base)
    if "sg_tile_shape" not in given and all(_fault(config, work, target) for config in options):
        options += [config.but(sg_tile_shape=tile) for tile in _TILES[::-1] for config in options]  # in passes
    fitting = [config for config in dict.fromkeys(options) if _fault(config, work, target) is None]
    if not fitting:
        raise ValueError(f"tune: on {target.name}, {_fault(options[-1], work, target)}")
    reason = (
        f"the least modelled cost of {len(fitting)} choices on {pace.cores} Xe cores, by waves, padding and traffic"
    )
    costed = (x.but(reason=reason, seconds=pace.seconds(_cycles(x, work, target, pace))) for x in fitting)
    return sorted(costed, key=lambda config: (_leaves_cores_idle(config, work, pace.cores), config.seconds))
