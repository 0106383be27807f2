"""From a configuration to the GPUs' main loop, which is in `kernels/products.py`."""

import math
from typing import Any

from xetile import group
from xetile.core import Backend, Workload, round_up
from xetile.kernels.products import GroupLoop
from xetile.tuning.config import Config

ENGINE_DEPTH_BYTES = 32  # of K, in one instruction of a matrix engine


def engine_of(work: Workload, tune: dict[str, Any], target: Backend) -> str:
    possible = target.uses_engine(*work.types, work.acc, "tf32" if work.tf32 else "xmx")
    if tune.get("mma_engine") == "xmx" and not possible:
        mend = "; or pass precision='tf32'" if target.tf32 and work.acc.name == "float32" else ""
        raise ValueError(
            f"tune: mma_engine is 'xmx', but {target.name} has no matrix instruction for {work.types[0]} times "
            f"{work.types[1]} in {work.acc}; use 'fpu'{mend}"
        )
    return str(tune.get("mma_engine", "xmx" if possible else "fpu"))


def passes(config: Config, work: Workload, target: Backend) -> int:
    """In how many parts, side by side, a sub-group works through its tile."""
    height, width = config.sg_tile_shape
    parts = (count for count in range(1, width + 1) if width % (count * target.lanes) == 0)
    room = target.register_bytes // (4 if work.run(config.mma_engine == "xmx") else 2)
    return next(
        (count for count in parts if height * width // count * work.acc.itemsize <= room), width // target.lanes
    )


def register_loop(
    work: Workload, config: Config, target: Backend, unchecked: tuple[bool, bool] = (False, False)
) -> GroupLoop:
    """After XeTLA's: each sub-group loads its own tiles, and keeps its tile of the result in registers for all of K."""
    (height, width), (down, across), count = config.sg_tile_shape, config.team, passes(config, work, target)
    return GroupLoop(
        shape=(down * height, across * width // count),
        layout=group.Layout((down, across)),
        step=config.wg_tile_k,
        dtype=work.acc,
        engine="tf32" if work.tf32 and config.mma_engine == "xmx" else config.mma_engine,
        stages=config.prefetch_distance + 1,
        repeats=(False, count > 1),
        run=round_up(work.run(config.mma_engine == "xmx"), config.wg_tile_k),
        sync=config.periodic_sync_interval if down * across > 1 else 0,
        slices=config.local_kslicing_ratio,
        unchecked=unchecked,
        edge_step=math.gcd(config.wg_tile_k, ENGINE_DEPTH_BYTES // work.types[0].itemsize),
    )
