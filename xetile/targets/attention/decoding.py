"""Attention for one query over a cache. Work-groups split the keys, and a second launch merges their parts in order.

Here the queries are the heads that share a cache, so each key and each value is read once.
"""

import math
from dataclasses import dataclass
from typing import Any

from xetile import tile
from xetile.core import View, cdiv, round_up
from xetile.group import scores
from xetile.group.attention import Attention, Head
from xetile.group.caches import Block
from xetile.targets.attention.blocks import add_values, repair
from xetile.tile import Index, Tile

MOST_PARTS = 128


@dataclass(frozen=True)
class Reader:
    """How a sub-group multiplies a block of the cache. A target may have a better way for its loads."""

    queries: int
    keys: int  # in a block
    step: int  # of the depth, in one product
    depth: int
    width: int  # of the values, in a work-group
    strip: int = 32  # and in one product
    merged: int = 4  # parts at once
    prefetches: bool = False
    inside: bool = False  # blocks must stay inside the matrices, so the last one overlaps the one before

    @tile.function
    def asking(self, head: Head, row: Index) -> Any:
        """The queries, ready for `scores`."""
        dtype = tile.target().operand_types(head.q.dtype, head.k.dtype, scores.sum_type(head.out))[0]
        room = tile.local_matrix((self.queries, self.depth), dtype)
        for at in range(0, tile.scalar(self.depth), self.step):
            tile.store(room, 0, at, tile.load(head.q, row, at, (self.queries, self.step)))
        return room.set_shape(None, None)

    @tile.function
    def scores(self, asking: Any, keys: Block, acc: Tile, coming: list[Block]) -> Tile:
        """The next keys and values are prefetched a little at a time, since a burst of prefetches stalls."""
        for at in tile.at_least_once(0, self.depth, self.step):
            for block, width in zip(coming, (self.depth, self.width), strict=False):
                block.prefetch(width, at // self.step, self.depth // self.step)
            acc = tile.mma(tile.load(asking, 0, at, (self.queries, self.step)), keys.turned(at, self.step), acc)
        return acc

    def fetch(self, values: Block, col: Index) -> Any:
        """Before the scores are known."""
        return values

    def add_values(self, shares: Tile, values: Any, col: Index, acc: Tile) -> Tile:
        on_engine = tile.target().uses_engine(values.dtype, values.dtype, acc.dtype, "xmx")
        return add_values(shares.astype(values.dtype) if on_engine else shares, values, col, acc, self.strip)

    def store(self, surface: tile.Descriptor, row: Index, col: Index, acc: Tile) -> None:
        tile.store(surface, row, col, acc)


def grid_of(call: Attention, reader: Reader) -> tuple[int, ...]:
    """Without the parts."""
    batch, heads, queries, width = call.out.shape
    return batch, heads, cdiv(queries, reader.queries), cdiv(width, reader.width)


def reach(call: Attention) -> int:
    """The most keys that a query can see."""
    return int(min(call.keys, call.window or call.keys))


def launch(call: Attention, reader: Reader, parts: int) -> None:
    (batch, heads, queries, width), device, grid = call.out.shape, call.out.device, grid_of(call, reader)
    if (parts := min(parts, MOST_PARTS)) <= 1:
        return attend[(*grid, 1)](call, None, None, reader)
    shapes = ((batch, heads, queries, parts, cols) for cols in (width, 2))
    sums, notes = (device.empty(View.dense("", scores.sum_type(call.out), shape)) for shape in shapes)
    attend[(*grid, parts)](call, *(x.transpose(0, 1, 3, 2, 4) for x in (sums, notes)), reader)
    return merge[batch, heads, queries, cdiv(width, device.machine.target.width)](call, sums, notes, reader.merged)


@tile.kernel
def attend(call: Attention, sums: Any, notes: Any, reader: Reader) -> None:
    """A part's notes are its greatest score and the total of its weights. Each request's own keys are shared evenly."""
    head, dtype, (queries, keys) = call.head(), scores.sum_type(call.out), (reader.queries, reader.keys)
    row, col, part = tile.group_id(2) * queries, tile.group_id(3) * reader.width, tile.group_id(4)
    asking, (factor, weights) = reader.asking(head, row), head.units()
    start, caches = head.start(0, keys), [x.unchecked() if reader.inside else x for x in (head.k, head.v)]
    span = round_up(cdiv(tile.maximum(head.keys - start, 0), tile.num_groups(4)), keys)
    acc = tile.zeros((queries, reader.width), dtype)
    highest, total = tile.full((queries, 1), -math.inf, dtype), tile.zeros((queries, 1), dtype)
    for first in range(start + part * span, min(start + (part + 1) * span, head.keys), keys):
        key = max(min(first, head.keys - keys), 0) if reader.inside else first
        k, v = (x.block(key, keys) for x in caches)
        values = reader.fetch(v, col)
        coming = [cache.block(key + keys, keys) for cache in caches if reader.prefetches]
        x = reader.scores(asking, k, tile.zeros((queries, keys), dtype), coming)
        x = head.hidden(head.bent(k.scaled(x * factor), row, key), row, key)
        x = tile.where(tile.indices((1, keys))[1] >= first - key, x, -math.inf) if reader.inside else x
        before, highest = highest, tile.fmax(highest, tile.reduce(x, "max", 1, skip_nan=True))
        origin = scores.origin(highest)
        fading, x = weights(before, origin), weights(x, origin)
        total = total * fading + tile.reduce(x, "sum", 1)
        acc = reader.add_values(v.scaled(x), values, col, acc * fading)
    if sums is None:
        reader.store(head.out, row, col, result := acc * head.share(total))
        repair(head, result, row, col)
    else:
        reader.store(sums[tile.group_id(0), tile.group_id(1), part], row, col, acc)
        if col == 0:
            tile.store(own := notes[tile.group_id(0), tile.group_id(1), part], row, 0, highest)
            tile.store(own, row, 1, total)


@tile.kernel
def merge(call: Attention, sums: Any, notes: Any, count: tile.Constant) -> None:
    own, lanes = (tile.group_id(0), tile.group_id(1), tile.group_id(2)), tile.target().width
    head, sums, notes, row, col = call.head(), sums[own], notes[own], own[2], tile.group_id(3) * lanes
    acc, total = tile.zeros((count, lanes), sums.dtype), tile.zeros((count, 1), sums.dtype)
    highest, weights = tile.full((1, 1), -math.inf, sums.dtype), head.units()[1]
    for part in tile.at_least_once(0, sums.rows, count):
        noted = tile.load(notes, part, 0, (count, 2))
        greatest = tile.where(tile.indices((count, 1))[0] + part < sums.rows, noted[:, 0], -math.inf)
        before, highest = highest, tile.fmax(highest, tile.reduce(greatest, "max", 0))
        fading, shares = (weights(x, scores.origin(highest)) for x in (before, greatest))
        acc = acc * fading + tile.load(sums, part, col, acc.shape) * shares
        total = total * fading + noted[:, 1] * shares
    result = tile.reduce(acc, "sum", 0) * head.share(tile.reduce(total, "sum", 0))
    tile.store(head.out, row, col, result)
    repair(head, result, row, col)
