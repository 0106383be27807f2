"""Attention on Xe. Each sub-group keeps its queries' results in registers, and the scores never leave them."""

import math
from typing import Any, NamedTuple

from xetile import tile
from xetile.hardware.architectures import Target
from xetile.nn import scores
from xetile.nn.arrays import sum_type

_TEAM = 8  # sub-groups that read the same keys


class Tiling(NamedTuple):
    queries: int
    keys: int  # in a block
    step: int  # of q's depth, in one product
    depth: int | None  # of q, where its steps are unrolled
    width: int  # of v's depth, in a work-group


def plan(q: Any, v: Any, out: Any, masked: bool, target: Target) -> tuple[tuple[int, ...], Tiling, int]:
    (batch, heads, queries, depth), width = q.shape, tile.cdiv(v.shape[-1], 16) * 16
    halves = target.xmx and q.dtype == v.dtype == out.dtype and out.dtype.itemsize == 2
    if halves and target.block_2d and depth % 8 == v.shape[-1] % 8 == 0 and min(depth, width) >= 32:
        unrolled = tile.cdiv(depth, 32) * 32 if depth <= 128 else None
        rows = 8 if masked or unrolled is None else 16  # a mask's addresses take registers too
        tiling = Tiling(
            rows,
            64 if max(depth, width) <= 64 and not masked else 32,
            32,
            unrolled,
            min(width, 64 if masked and not unrolled else 128),
        )
    else:
        tiling = Tiling(8, 16 if halves else target.width, 16 if halves else 8, None, min(width, 2 * target.width))
    team = min(_TEAM, target.max_sub_groups, tile.cdiv(queries, tiling.queries))
    return (batch, heads, tile.cdiv(queries, team * tiling.queries), tile.cdiv(width, tiling.width)), tiling, team


@tile.kernel
def attend(q: Any, k: Any, v: Any, mask: Any, out: Any, scale: float, ahead: int, tiling: Tiling) -> None:
    """A query sees `ahead` keys beyond its own position."""
    (q, k, v, mask, out), (queries, keys, step, depth, width) = scores.heads(q, k, v, mask, out), tiling
    row = (tile.group_id(2) * tile.num_sub_groups() + tile.sub_group_id()) * queries
    col, dtype, lanes = tile.group_id(3) * width, sum_type(out), tile.target().width
    i, j = tile.indices((queries, keys))
    ends = tile.minimum(i + (row + 1), k.rows - ahead) + ahead  # of the keys that each query sees
    acc = tile.zeros((queries, width), dtype)
    highest, total = tile.full((queries, 1), -math.inf, dtype), tile.zeros((queries, lanes), dtype)
    for key in tile.at_least_once(0, min(row + queries, k.rows - ahead) + ahead, keys):
        x = tile.zeros((queries, keys), dtype)
        for at in range(0, depth, step) if depth else tile.at_least_once(0, q.cols, step):
            x = tile.mma(tile.load(q, row, at, (queries, step)), tile.load(k.T, at, key, (step, keys)), x)
        x *= scale
        if mask is not None:
            x = scores.masked(x, tile.load(mask, row, key, x.shape))
        x = tile.where(j + key < ends, x, -math.inf)
        before, highest = highest, tile.fmax(highest, tile.reduce(x, "max", 1, skip_nan=True))
        origin = scores.origin(highest)
        fading, x = scores.weights(before, origin), scores.weights(x, origin)
        total = sum((x[:, left : left + lanes] for left in range(0, keys, lanes)), total * fading)  # lane by lane
        acc = tile.mma(x.astype(out.dtype), tile.load(v, key, col, (keys, width)), acc * fading)
    tile.store(out, row, col, acc * scores.share(tile.reduce(total, "sum", 1)))
