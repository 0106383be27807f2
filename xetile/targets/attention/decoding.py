"""Attention for one query over a cache. Work-groups split the keys, and a second launch merges their parts in order.

Here the queries are the heads that share a cache, so each key and each value is read once.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from xetile import tile
from xetile.base.dtypes import DType
from xetile.core import View, cdiv, round_up
from xetile.group import scores
from xetile.group.attention import Attention, Head
from xetile.group.caches import Block
from xetile.targets.attention.blocks import add_values, repair
from xetile.tile import Index, Shape, Tile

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
    team: int = 1  # sub-groups in a work-group, each with keys of its own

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

    def no_sums(self, dtype: DType) -> Tile:
        return tile.zeros((self.queries, self.width), dtype)

    def add_values(self, shares: Tile, values: Any, col: Index, acc: Tile, fading: Tile) -> Tile:
        on_engine = tile.target().uses_engine(values.dtype, values.dtype, acc.dtype, "xmx")
        return add_values(shares.astype(values.dtype) if on_engine else shares, values, col, acc * fading, self.strip)

    def hand_over(self, room: tile.Descriptor, acc: Tile) -> None:
        """To the rest of the team."""
        tile.store(room, 0, 0, acc)


def grid_of(call: Attention, reader: Reader) -> tuple[int, ...]:
    """Without the parts."""
    batch, heads, queries, width = call.out.shape
    return batch, heads, cdiv(queries, reader.queries), cdiv(width, reader.width)


def reach(call: Attention) -> int:
    """The most keys that a query can see."""
    return int(min(call.keys, call.window or call.keys))


def launch(call: Attention, reader: Reader, parts: int) -> None:
    """A part is a work-group's."""
    (batch, heads, queries, width), device, grid = call.out.shape, call.out.device, grid_of(call, reader)
    if (parts := min(parts, MOST_PARTS)) <= 1:
        return attend[(*grid, 1)](call, None, None, reader, sub_groups=reader.team)
    shapes = ((batch, heads, queries, *sides) for sides in ((parts, width), (2, parts)))
    sums, notes = (device.empty(View.dense("", scores.sum_type(call.out), shape)) for shape in shapes)
    by_part = sums.transpose(0, 1, 3, 2, 4), notes.transpose(0, 1, 4, 2, 3)
    attend[(*grid, parts)](call, *by_part, reader, sub_groups=reader.team)
    return merge[batch, heads, queries, cdiv(width, device.machine.target.width)](call, sums, notes, reader.merged)


class _Found(NamedTuple):
    """What some of the keys give each query."""

    sums: Tile  # of the weighted values
    highest: Tile  # score
    total: Tile  # of the weights


@tile.function
def _walk(head: Head, reader: Reader, row: Index, col: Index, share: Index, shares: Index) -> _Found:
    """Over one of so many even shares of a request's keys."""
    dtype, (queries, keys) = scores.sum_type(head.out), (reader.queries, reader.keys)
    asking, (factor, weights) = reader.asking(head, row), head.units()
    start, caches = head.start(0, keys), [x.unchecked() if reader.inside else x for x in (head.k, head.v)]
    span = round_up(cdiv(tile.maximum(head.keys - start, 0), shares), keys)
    acc = reader.no_sums(dtype)
    highest, total = tile.full((queries, 1), -math.inf, dtype), tile.zeros((queries, 1), dtype)
    for first in range(start + share * span, min(start + (share + 1) * span, head.keys), keys):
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
        acc = reader.add_values(v.scaled(x), values, col, acc, fading)
    return _Found(acc, highest, total)


@tile.function
def _merged(head: Head, sums: tile.Descriptor, notes: tile.Descriptor, col: Index, shape: Shape) -> _Found:
    """For one query. A part has a row of `sums`, and a column of `notes`: its greatest score and total."""
    (count, width), weights = shape, head.units()[1]
    acc, total = tile.zeros((1, width), sums.dtype), tile.zeros((1, 1), sums.dtype)
    highest = tile.full((1, 1), -math.inf, sums.dtype)
    for part in tile.at_least_once(0, sums.rows, count):
        greatest, totals = (tile.load(notes, at, part, (1, count)) for at in (0, 1))
        greatest = tile.where(tile.indices((1, count))[1] + part < sums.rows, greatest, -math.inf)
        before, highest = highest, tile.fmax(highest, tile.reduce(greatest, "max", 1))
        fading, shares = (weights(x, scores.origin(highest)) for x in (before, greatest))
        acc = tile.mma(shares, tile.load(sums, part, col, shape), acc * fading, "fpu")
        total = total * fading + tile.reduce(totals * shares, "sum", 1)
    return _Found(acc, highest, total)


def _note(notes: tile.Descriptor, row: Index, found: _Found) -> None:
    tile.store(notes, row, 0, found.highest)
    tile.store(notes, row, 1, found.total)


def _answer(head: Head, row: Index, col: Index, found: _Found) -> None:
    tile.store(head.out, row, col, result := found.sums * head.share(found.total))
    repair(head, result, row, col)


@tile.function
def _finish(head: Head, row: Index, col: Index, found: _Found, sums: Any, notes: Any) -> None:
    """With the answer, or else with this work-group's part of it."""
    if sums is None:
        _answer(head, row, col, found)
    else:
        own = tile.group_id(0), tile.group_id(1), tile.group_id(4)
        tile.store(sums[own], row, col, found.sums)
        if col == 0:
            _note(notes[own], row, found)


@tile.kernel
def attend(call: Attention, sums: Any, notes: Any, reader: Reader) -> None:
    """A team merges its members' shares in local memory."""
    top, col, team = tile.group_id(2) * reader.queries, tile.group_id(3) * reader.width, reader.team
    member, head = tile.sub_group_id() if team > 1 else 0, call.head()
    found = _walk(head, reader, top, col, tile.group_id(4) * team + member, tile.num_groups(4) * team)
    if team == 1:
        _finish(head, top, col, found, sums, notes)
    else:
        pitch = reader.width + 3  # the sums, two notes, and a gap against bank conflicts
        room = tile.local_memory(team * reader.queries * pitch, found.sums.dtype)
        own = tile.Descriptor(room + member * (reader.queries * pitch), reader.queries, reader.width, pitch)
        reader.hand_over(own, found.sums)
        _note(own.set_base(own.base + reader.width), 0, found)
        tile.barrier()
        for row in range(member, min(head.out.rows - top, reader.queries), team):
            shares = tile.Descriptor(room + row * pitch, team, reader.width, reader.queries * pitch)
            merged = _merged(head, shares, shares.set_base(shares.base + reader.width).T, 0, (team, reader.width))
            _finish(head, top + row, col, merged, sums, notes)


@tile.kernel
def merge(call: Attention, sums: Any, notes: Any, count: tile.Constant) -> None:
    own, lanes = (tile.group_id(0), tile.group_id(1), tile.group_id(2)), tile.target().width
    col, head = tile.group_id(3) * lanes, call.head()
    _answer(head, own[2], col, _merged(head, sums[own], notes[own], col, (count, lanes)))
