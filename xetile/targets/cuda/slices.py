"""How the slices of a block's K come together: in the last work-group to arrive, or in a launch of their own."""

import math

from xetile.core import Workload, cdiv
from xetile.tuning.config import Config

AWAITED = 64  # words of a lane that may be on their way at once
_ROUNDS = 2  # of so many, that the last work-group may wait for
_START, _ROUND, _CACHE = 2500, 1500, 2500  # cycles of the further launch and of a round, and bytes in a cycle


def are_apart(work: Workload, config: Config, warps: int) -> bool:
    """The second product of a pair reads the first's result, so they must stay in one launch."""
    parts = config.global_kslicing_ratio * config.local_kslicing_ratio
    words = math.prod(config.wg_tile_shape) * work.acc.itemsize // (128 * warps)
    return parts > 1 and parts * words > _ROUNDS * AWAITED and not work.paired


def cycles_apart(work: Workload, config: Config) -> float:
    parts = config.global_kslicing_ratio * config.local_kslicing_ratio
    size = work.batch * math.prod(config.blocks(work) + config.wg_tile_shape) * work.acc.itemsize
    return float(_START + cdiv(parts, 32) * _ROUND + parts * size / _CACHE)
