"""A sub-group's walk over blocks of keys, with its queries' results in registers. The scores never leave those."""

import math
from typing import Any, NamedTuple

from xetile import tile
from xetile.base.dtypes import accumulator
from xetile.group import scores
from xetile.group.attention import Head
from xetile.group.caches import Block
from xetile.group.sums import has_non_finite
from xetile.group.work import Span
from xetile.tile import Index, Tile


class Tiling(NamedTuple):
    queries: int
    keys: int  # in a block
    step: int  # of q's depth, in one product
    depth: int | None  # of q, where its steps are unrolled
    width: int  # of v's depth, in a work-group
    engine: str = "xmx"


def add_values(shares: Tile, values: Block, col: Index, acc: Tile, step: int = 32) -> Tile:
    """In strips, since a load of all the values would stay in registers until its last product."""
    strips = ((left, min(step, acc.shape[1] - left)) for left in range(0, acc.shape[1], step))
    parts = [tile.mma(shares, values.load(col + left, width), acc[:, left : left + step]) for left, width in strips]
    return tile.concatenate_columns(parts)


@tile.function
def answers(head: Head, row: Index, col: Index, tiling: Tiling, clean: bool) -> Any:
    """If values are to be `clean`, those that are not finite count as zero."""
    (queries, keys, step, depth, width, engine), dtype, lanes = tiling, head.out.dtype, tile.target().width
    acc, sums = tile.zeros((queries, width), accumulator(dtype)), accumulator(dtype)
    highest, total = tile.full((queries, 1), -math.inf, sums), tile.zeros((queries, lanes), sums)
    for key in tile.at_least_once(head.start(row, keys), head.end(row + queries - 1), keys):
        k, v, x = head.k.block(key, keys), head.v.block(key, keys), tile.zeros((queries, keys), sums)
        for at in range(0, depth, step) if depth else tile.at_least_once(0, head.q.cols, step):
            x = tile.mma(tile.load(head.q, row, at, (queries, step)), k.turned(at, step), x, engine)
        x = head.hidden(head.bent(k.scaled(x * head.call.scale), row, key), row, key)
        before, highest = highest, tile.fmax(highest, tile.reduce(x, "max", 1, skip_nan=True))
        origin = scores.origin(highest)
        fading, x = scores.weights(before, origin), scores.weights(x, origin)
        total = sum((x[:, left : left + lanes] for left in range(0, keys, lanes)), total * fading)  # lane by lane
        values = v.load(col, width)
        x, values = (x, scores.finite(v.scaled(values, True))) if clean else (v.scaled(x), values)
        if dtype == sums:  # a result this wide shows what one long running sum loses
            acc = tile.multiply_add(acc, fading, tile.mma(x, values, tile.zeros(acc.shape, sums), engine))
        else:
            acc = tile.mma(x.astype(dtype), values, acc * fading, engine)
    return acc * head.share(tile.reduce(total, "sum", 1))


@tile.function
def work_out_again(head: Head, rows: Span, cols: Span) -> None:
    """Without the hidden values. It is slow."""
    lanes, out = tile.target().width, head.out.clipped(rows[1], None)
    strip, cols = Tiling(2, lanes, 4, None, lanes, "fpu"), (cols[0], tile.minimum(cols[1], out.cols))
    tile.fence(scope="group")
    for row in range(*rows, strip.queries):
        for left in range(*cols, strip.width):
            tile.store(out, row, left, answers(head, row, left, strip, True))
    head.restore(rows, cols)


@tile.function
def repair(head: Head, x: Tile, row: Index, col: Index, turned: bool = False) -> None:
    """Where a stored part of the result is not finite, a hidden value may be the cause."""
    rows, cols = x.shape[::-1] if turned else x.shape
    if head.hides and has_non_finite(x):
        work_out_again(head, (row, row + rows), (col, col + cols))
