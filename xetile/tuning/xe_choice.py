"""Configurations for Xe, ranked by a cost model of waves, padding and traffic.

The model's constants come from published peak rates. It has not been calibrated on a GPU; `autotune` measures.
"""

import itertools
from dataclasses import replace
from typing import Any

from xetile.hardware.architectures import PVC, Target
from xetile.hardware.engines import DPAS_DEPTH_BYTES, DPAS_ROWS, operand_types, uses_dpas
from xetile.tuning.config import COL_MAJOR, KEYS, Config, Workload, span_of_steps, splits, turned
from xetile.tuning.kslicing import cdiv

_TILES = ((32, 64), (32, 32), (16, 32), (8, 32), (8, 16))
_TEAMS = ((8, 8), (8, 4), (4, 4), (4, 2), (2, 2), (8, 1), (1, 8), (1, 4), (1, 1))
_LARGEST_SUMS = PVC.register_bytes // 2  # as in XeTLA; smaller register files take such a tile in passes
_LOAD_BYTES, _FETCH_BYTES = 512, 48  # a core's bytes a cycle: into registers, and from the shared cache
_LATENCY, _START = 200, 4000  # cycles of a step at the least, and of starting and finishing a block


def _engine(work: Workload, tune: dict[str, Any], target: Target) -> str:
    possible = uses_dpas(target, *work.types, work.acc, "tf32" if work.tf32 else "xmx")
    if tune.get("mma_engine") == "xmx" and not possible:
        mend = "; or pass precision='tf32'" if target.tf32 and work.acc.name == "float32" else ""
        raise ValueError(
            f"tune: mma_engine is 'xmx', but {target.name} has no matrix instruction for {work.types[0]} times "
            f"{work.types[1]} in {work.acc}; use 'fpu'{mend}"
        )
    return str(tune.get("mma_engine", "xmx" if possible else "fpu"))


def _operand_size(work: Workload, target: Target, engine: str) -> int:
    return operand_types(target, *work.types, work.acc, "tf32" if work.tf32 else engine)[0].itemsize


def _registers(shape: tuple[int, int], depth: int, work: Workload, target: Target, engine: str) -> int:
    """Bytes for the sums and one step's operands."""
    return shape[0] * shape[1] * work.acc.itemsize + sum(shape) * depth * _operand_size(work, target, engine)


def passes(config: Config, work: Workload, target: Target) -> int:
    """In how many parts, side by side, a sub-group works through its tile."""
    height, width = config.sg_tile_shape
    parts = (count for count in range(1, width + 1) if width % (count * target.lanes) == 0)
    room = target.register_bytes // 2
    return next(
        (count for count in parts if height * width // count * work.acc.itemsize <= room), width // target.lanes
    )


def _fault(config: Config, work: Workload, target: Target) -> str | None:
    """Why a configuration does not fit, and what would."""
    (height, width), size = config.sg_tile_shape, _operand_size(work, target, config.mma_engine)
    step = DPAS_DEPTH_BYTES // size if config.mma_engine == "xmx" else 8 if work.packed else work.granule
    if width % target.lanes:
        return f"sg_tile_shape needs a multiple of {target.lanes} columns, one for each lane; use {cdiv(width, target.lanes) * target.lanes}"
    if (
        height * width * work.acc.itemsize > _LARGEST_SUMS
        or height * target.lanes * work.acc.itemsize > target.register_bytes // 2
    ):
        return (
            f"sg_tile_shape {config.sg_tile_shape} does not fit the registers; (32, {256 // work.acc.itemsize}) would"
        )
    if config.wg_tile_k % step:
        return f"wg_tile_k must be a multiple of {step} for these operands; use {cdiv(config.wg_tile_k, step) * step}"
    part = height, width // passes(config, work, target)
    if (
        _registers(part, config.wg_tile_k, work, target, config.mma_engine) > target.register_bytes * 2
        or config.wg_tile_k > 256
    ):
        return (
            f"wg_tile_k of {config.wg_tile_k} does not fit the registers beside this sg_tile_shape; {64 // size} would"
        )
    count = config.team[0] * config.team[1] * config.local_kslicing_ratio
    if count > target.max_sub_groups:
        return (
            f"wg_tile_shape {config.wg_tile_shape} over sg_tile_shape {config.sg_tile_shape}, with local_kslicing_ratio "
            f"{config.local_kslicing_ratio}, makes {count} sub-groups; at most {target.max_sub_groups} fit, so use a "
            f"wg_tile_shape such as {(height, width * max(1, target.max_sub_groups // config.local_kslicing_ratio))}"
        )
    return None


def _default_tiles(work: Workload, target: Target, engine: str, split: bool) -> list[tuple[int, int]]:
    """Tiles that compile without spilling. Gathers need room for addresses, and reordering for a second copy."""
    halves, direct = work.types[0].itemsize == 2, work.aligned and engine == "xmx" and not work.encoded
    if target.block_2d:
        share = 2 if direct and (halves or work.layouts[0] != COL_MAJOR) else 4
    else:  # a register holds half as much
        plain = direct and halves and work.layouts[0] != COL_MAJOR and not (split or work.fused)
        share = 2 if plain else 4 if engine == "xmx" else 8
    fitting = [tile for tile in _TILES if tile[0] * tile[1] * work.acc.itemsize * share <= target.register_bytes]
    return [tile for tile in fitting if tile[0] < 2 * work.m or tile[0] == DPAS_ROWS] or [_TILES[-1]]


def _cycles(config: Config, work: Workload, target: Target, cores: int) -> float:
    (height, width), size = config.sg_tile_shape, _operand_size(work, target, config.mma_engine)
    members, local = config.team[0] * config.team[1], config.local_kslicing_ratio
    blocks = work.batch * config.blocks(work)[0] * config.blocks(work)[1]
    resident = max(
        1, min(target.max_sub_groups // (members * local), cdiv(blocks * config.global_kslicing_ratio, cores))
    )
    rate = (256 * target.lanes if config.mma_engine == "xmx" else 512) / size
    busy = members * max(height * width / rate, (height + width) * size / _LOAD_BYTES)
    fetching = (min(config.wg_tile_shape[0], work.m) + min(config.wg_tile_shape[1], work.n)) * size / _FETCH_BYTES
    step = max(_LATENCY, resident * local * config.wg_tile_k * (max(busy, fetching) + fetching / 16))
    span = span_of_steps(config, work, cores * resident)
    cycles = span * cdiv(work.k, config.wg_tile_k * local) * step + cdiv(span, 1) * _START
    if config.dispatch_policy == "stream_k" or config.global_kslicing_ratio > 1:
        parts = max(
            config.global_kslicing_ratio, cdiv(cores, blocks) + 1 if config.dispatch_policy == "stream_k" else 1
        )
        cycles = (
            1.1 * cycles + _START + parts * (_LATENCY + members * height * width * work.acc.itemsize / _FETCH_BYTES)
        )
    return float(cycles)


def _shaped(config: Config, team: tuple[int, int]) -> Config:
    """With this team's work-group tile, unless one was given."""
    (height, width), given = config.sg_tile_shape, all(config.wg_tile_shape)
    return config if given else replace(config, wg_tile_shape=(height * team[0], width * team[1]))


def candidates(work: Workload, tune: dict[str, Any], target: Target, cores: int) -> list[Config]:
    """Every configuration that honours `tune`, the likeliest first."""
    transposed = (
        work.layouts[2] == COL_MAJOR and not work.fixed and tune.get("sg_tile_shape", (0, 0))[0] % target.lanes == 0
    )
    work, tune = (work.transposed(), turned(tune)) if transposed else (work, tune)
    given, engine = {key: value for key, value in tune.items() if key in KEYS}, _engine(work, tune, target)
    size = _operand_size(work, target, engine)
    depth = given.get(
        "wg_tile_k", (64 if work.aligned else 32) // size if engine == "xmx" else target.lanes * 4 // max(4, size)
    )
    ratios = [1] + [ratio for ratio in (2, 4, 8, 16, 32, 64) if work.k % (ratio * depth) == 0 and work.k >= ratio * 256]
    base = Config("xe", transposed, (0, 0), depth, (0, 0), engine, 3, 8)
    options = [
        _shaped(replace(base, **{"sg_tile_shape": tile} | split | given), team)
        for split in splits(given, ratios)
        for tile, team in itertools.product(
            _default_tiles(work, target, engine, split["dispatch_policy"] != "default"), _TEAMS
        )
    ]
    if all(_fault(config, work, target) for config in options):  # a large block may need tiles that take passes
        options += [
            replace(config, **{"sg_tile_shape": tile} | given)
            for tile in _TILES[::-1]
            for config in options[:: len(_TEAMS)]
        ]
    fitting = [config for config in dict.fromkeys(options) if _fault(config, work, target) is None]
    if not fitting:
        raise ValueError(f"tune: on {target.name}, {_fault(options[-1], work, target)}")
    ranked = sorted(fitting, key=lambda config: _cycles(config, work, target, cores))
    cycles = _cycles(ranked[0], work, target, cores)
    reason = f"the least modelled cost of {len(ranked)} choices on {cores} Xe cores, by waves, padding and traffic"
    return [replace(ranked[0], reason=f"{reason} ({cycles:.3g} units)"), *ranked[1:]]
