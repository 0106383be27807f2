"""16-bit attention through local memory, for Arc A and for operands that break the rules of 2D block messages.

It works on the transposes, so each lane has a query of its own, and no maximum or sum crosses lanes.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from xetile import tile
from xetile.compiler.context import emitter
from xetile.core import Backend, Runs
from xetile.group import scores
from xetile.group.attention import Attention
from xetile.group.operands import Matrix
from xetile.targets.attention.blocks import repair
from xetile.targets.xe.staged import Put, Ring
from xetile.tile import Index, Shape, Tile

_TEAM, _STEP = 16, 16


class Sizes(NamedTuple):
    queries: int  # of a sub-group
    keys: int  # in a block
    depth: int
    padded: bool  # q and k have less depth than that
    width: int
    runs: tuple[Runs | None, ...]  # of q's transpose, of k, and of v's transpose


def launch(target: Backend, call: Attention) -> None:
    q, k, v, out = call.q, call.k, call.v, call.out
    depth, width = (max(32, 1 << (x.shape[-1] - 1).bit_length()) for x in (q, v))
    runs = tuple(target.runs(view) for view in (q.view("").mT, k.view(""), v.view("").mT))
    wide = (
        call.mask is None and call.softcap is None and all(x and x.length >= 8 for x in runs)
    )  # or else addresses take the registers
    queries, keys = target.lanes, 32 if wide else 16
    sizes = Sizes(queries, keys, depth, depth > q.shape[-1], width, runs)
    team = min(_TEAM, target.max_sub_groups)
    grid = *out.shape[:2], tile.cdiv(out.shape[2], team * queries)
    attend[grid](call, sizes, sub_groups=team)


def _ring(x: Any, runs: Runs | None, left: bool, shape: Shape, start: Index) -> Ring:
    source, end = Matrix(x.base, (), x.row_stride, x.col_stride, x.rows, x.cols, runs=runs), x.rows if left else x.cols
    return Ring.of(source, left, shape, x.dtype, True, tile.num_sub_groups(), start, end, 1 + left)


def _read(ring: Ring, stage: Index, x: Index, k: Index, shape: Shape) -> Tile:
    return emitter().load(ring.window(stage, x, k, shape, True))


@tile.kernel
def attend(call: Attention, sizes: Sizes) -> None:
    head, (queries, keys, depth, padded, width, runs) = call.head(), sizes
    q, k, v = head.q, head.k.surface, head.v.surface
    team, own = tile.num_sub_groups(), tile.sub_group_id() * queries
    top, depth_end = tile.group_id(2) * (team * queries), q.cols if padded else None
    asking = _ring(q.T, runs[0], False, (team * queries, depth), top)
    rings = _ring(k, runs[1], True, (keys, depth), 0), _ring(v.T, runs[2], True, (width, keys), 0)

    def fetch(key: Index) -> list[Put]:
        return [replace(rings[0], start=key).fetch(0, depth_end, team), rings[1].fetch(key, v.rows, team)]

    (factor, weights), start = head.units(), head.start(top, keys)
    asking.fetch(0, depth_end, team)(0)
    for put in fetch(start):
        put(0)
    tile.barrier()
    row, stage = top + own, 0
    acc, total, highest = tile.zeros((width, queries)), tile.zeros((1, queries)), tile.full((1, queries), -math.inf)
    for key in tile.at_least_once(start, head.end(top + team * queries - 1), keys):
        x = tile.zeros((keys, queries))
        for at in range(0, depth, _STEP):
            x = tile.mma(_read(rings[0], stage, 0, at, (keys, _STEP)), _read(asking, 0, own, at, (queries, _STEP)), x)
        x = head.hidden(head.bent(x * factor, row, key, True), row, key, True)
        before, highest = highest, tile.fmax(highest, tile.reduce(x, "max", 0, skip_nan=True))
        origin = scores.origin(highest)
        fading, x = weights(before, origin), weights(x, origin)
        total, shares = total * fading + tile.reduce(x, "sum", 0), x.astype(v.dtype)
        bands = ((_read(rings[1], stage, at, 0, (_STEP, keys)), acc[at : at + _STEP]) for at in range(0, width, _STEP))
        acc = tile.concatenate_rows([tile.mma(values, shares, band * fading) for values, band in bands])
        stage ^= 1
        for put in fetch(key + keys):
            put(stage)
        tile.barrier()
    result = acc * head.share(total)
    tile.store(head.out.T, 0, row, result)
    repair(head, result, row, 0, True)
