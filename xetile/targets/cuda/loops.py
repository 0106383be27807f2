"""From a configuration to the main loop on sm_90, which is in `kernels/products.py`."""

import operator
from typing import Any

from xetile import group, tile
from xetile.base import dtypes
from xetile.core import Workload, cdiv, round_up
from xetile.kernels.products import GroupLoop
from xetile.targets.cuda import wgmma
from xetile.targets.cuda.feeds import Feed
from xetile.targets.cuda.instructions import ROW, cuda, publish
from xetile.targets.cuda.tiling import Tiling
from xetile.targets.cuda.wgmma import Shared, no_sums
from xetile.tile import Index, Shape
from xetile.tuning.config import Config

_WIDEST = {1: 256, 2: 256, 3: 192, 4: 128}  # of a warp's sums, by the warp groups


def repeats(shape: Shape, config: Config) -> tuple[bool, bool]:
    """A block may be larger than the registers can hold."""
    down, across = map(operator.lt, shape, config.wg_tile_shape)
    return down, across


def _engine(work: Workload) -> str:
    return "tf32" if work.tf32 else "xmx"


def wgmma_loop(work: Workload, config: Config, tiling: Tiling) -> GroupLoop:
    out = work.plain[2]
    return GroupLoop(
        shape=(tiling.shape[0] // tiling.cluster, tiling.width),
        layout=group.Layout((4 * tiling.groups, 1), 16),
        step=tiling.depth,
        dtype=work.acc,
        engine="fp8" if tiling.a.dtype in dtypes.FLOAT8 else _engine(work),
        stages=tiling.stages,
        repeats=repeats(tiling.shape, config),
        run=tiling.run,
        staged=(True, True),
        chunk=ROW // out.dtype.itemsize if out and tiling.slots else 32,
        partners=tiling.cluster,
        schedule=(True, tiling.resident, tiling.turns),
    )


def inner_loop(work: Workload, members: int | None, tune: dict[str, Any]) -> GroupLoop | None:
    """For `group.gemm`, if its sub-groups are whole warp groups."""
    rows, cols = map(min, tune.get("wg_tile_shape", (work.m, work.n)), (work.m, work.n))
    groups = (1 if rows <= 64 else 2) if members is None else members // 4
    if groups not in _WIDEST or (members or 4) % 4:
        return None
    across = 2 if groups % 2 == 0 and rows <= 32 * groups and cols > 64 else 1
    widest = min(_WIDEST[groups], max(16, cdiv(operator.mul(*tune.get("sg_tile_shape", (16, 256))), 16)))
    is_narrow = groups == 1 or cols <= _WIDEST[groups] // 2
    bands = 2 if rows >= 128 * groups and is_narrow else 1
    width = min(cdiv(cols, across), widest, _WIDEST[groups] // bands)
    width = round_up(width, 64 if across > 1 else 16)
    size = (work.acc if work.tf32 else dtypes.widened(*work.types)[0]).itemsize
    return GroupLoop(
        shape=(64 * groups // across * bands, across * width),
        layout=group.Layout((4 * groups // across, across), 16),
        step=ROW // size,
        dtype=work.acc,
        engine=_engine(work),
        stages=tune["prefetch_distance"] + 1 if "prefetch_distance" in tune else None,
        staged=(None, None),
        chunk=64,
    )


@tile.function
def only_products(x: tile.Pointer, feed: Feed, trips: Index) -> None:
    """Multiplies one stage of zeros again and again."""
    stage, sums = cuda().local_address(feed.size, 1024), no_sums(feed.rows, x.dtype)
    cuda().store_swizzled(stage + tile.sub_group_id() * (32 * ROW), tile.zeros((32, ROW // 4), dtypes.int32))
    publish()
    tile.barrier()
    for _ in tile.at_least_once(0, trips):
        operand = Shared(stage, feed.dtype, True)
        sums = wgmma.wait(wgmma.start(sums, [operand], operand, feed.dtype), 1)
    tile.store(tile.Descriptor(x, 16, 64, 64), 0, 0, wgmma.wait(sums))
