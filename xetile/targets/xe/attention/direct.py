"""16-bit attention whose operands come by 2D block messages.

A score's weight is taken against an origin that need only be near the greatest score so far. So the inner loop has no
maximum across lanes, no rescaling and no edge. It ends when a block of keys needs one of those.
"""

import functools
from typing import Any

import numpy as np

from xetile import tile
from xetile.core import Backend, round_up
from xetile.group.attention import Attention, Head
from xetile.targets.attention.blocks import Tiling, add_values, repair
from xetile.targets.gpu.attention import TEAM
from xetile.tile import Index, Tile

_SLACK = 5.0  # by which a score may pass the origin. Its weight then still fits float16
_LOWEST = float(np.finfo(np.float32).min)


def launch(target: Backend, call: Attention) -> None:
    (batch, heads, queries, width), depth = call.out.shape, round_up(call.q.shape[-1], 32)
    lean = call.mask is None and call.softcap is None and call.table is None  # each of those takes registers
    rows = 16 if lean and queries > 8 else 8
    tiling = Tiling(rows, 16 if (rows == 16 and width > 64) or call.table else 32, 32, depth, round_up(width, 16))
    team = min(TEAM, target.max_sub_groups, tile.cdiv(queries, rows))
    attend[batch, heads, tile.cdiv(queries, team * rows)](call, tiling, sub_groups=team)


def _scores(head: Head, row: Index, key: Index, factor: Any, tiling: Tiling) -> Any:
    x, keys = tile.zeros((tiling.queries, tiling.keys)), head.k.block(key, tiling.keys)
    for at in range(0, tiling.depth or 0, tiling.step):
        x = tile.mma(tile.load(head.q, row, at, (tiling.queries, tiling.step)), keys.turned(at, tiling.step), x)
    return x if head.is_linear else head.bent(x * factor, row, key)


def _registers(x: Tile) -> list[Any]:
    lanes = tile.target().width
    return [x[:, left : left + lanes] for left in range(0, x.shape[1], lanes)]


def _excess(x: Tile, factor: Any, origin: Tile) -> Any:
    """The most by which a score passes its origin."""
    by_lane = tile.reduce(functools.reduce(tile.fmax, _registers(x)) * factor - origin, "max", 0, skip_nan=True)
    return tile.item(tile.reduce(by_lane, "max", 1, skip_nan=True))


@tile.kernel
def attend(call: Attention, tiling: Tiling) -> None:
    head, (queries, keys, _, _, width, _) = call.head(), tiling
    row = (tile.group_id(2) * tile.num_sub_groups() + tile.sub_group_id()) * queries
    factor, weights = head.units()
    late = factor if head.is_linear else 1.0  # the loops then carry the products as DPAS gave them
    key, more = head.start(row, keys), True
    acc, total = tile.zeros((queries, width)), [tile.zeros((1, tile.target().width))] * queries
    x, origin = _scores(head, row, key, factor, tiling), tile.full((queries, 1), _LOWEST)
    while more:
        x = head.hidden(x, row, key)
        before, origin = origin, tile.fmax(origin, tile.reduce(x, "max", 1, skip_nan=True) * late)
        fading, steady = weights(before, origin), True
        acc, total = acc * fading, [part * fading[at] for at, part in enumerate(total)]
        while steady:
            shares = weights(x * late, origin)
            total = [sum(_registers(shares[at]), part) for at, part in enumerate(total)]
            acc = add_values(shares.astype(head.v.dtype), head.v.block(key, keys), 0, acc)
            key += keys
            x = _scores(head, row, key, factor, tiling)
            steady = head.sees_all((row, row + queries), (key, key + keys)) & (_excess(x, late, origin) <= _SLACK)
        more = key < head.end(row + queries - 1)
    result = acc * head.share(tile.reduce(tile.concatenate_rows(total), "sum", 1))
    tile.store(head.out, row, 0, result)
    repair(head, result, row, 0)
