"""Attention for one query over a cache. Work-groups split the keys, and a second launch merges their parts in order.

Here the queries are the heads that share a cache, so each key and each value is read once.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from xetile import tile
from xetile.kernels.caches import Block
from xetile.kernels.heads import Attention, Head
from xetile.kernels.recurrence import Softmax
from xetile.kernels.repair import Repairs
from xetile.kernels.sums import sum_type
from xetile.tile import Index, Shape, Tile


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

    def grid(self, call: Attention) -> tuple[int, ...]:
        """Without the parts."""
        batch, heads, queries, width = call.out.shape
        return batch, heads, tile.cdiv(queries, self.queries), tile.cdiv(width, self.width)

    @tile.function
    def asking(self, head: Head, row: Index) -> Any:
        """The queries, ready for `scores`."""
        dtype = tile.target().operand_types(head.q.dtype, head.k.dtype, sum_type(head.out))[0]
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

    def no_sums(self, dtype: Any) -> Tile:
        return tile.zeros((self.queries, self.width), dtype)

    def add_values(self, shares: Tile, values: Any, col: Index, acc: Tile, fading: Tile) -> Tile:
        """In strips, since a load of all the values would stay in registers until its last product."""
        on_engine = tile.target().uses_engine(values.dtype, values.dtype, acc.dtype, "xmx")
        shares, acc = shares.astype(values.dtype) if on_engine else shares, acc * fading
        strips = (acc[:, left : left + self.strip] for left in range(0, self.width, self.strip))
        return tile.concatenate_columns(
            [tile.mma(shares, values.load(col + at * self.strip, x.shape[1]), x) for at, x in enumerate(strips)]
        )

    def hand_over(self, room: tile.Descriptor, acc: Tile) -> None:
        """To the rest of the team."""
        tile.store(room, 0, 0, acc)


class _Found(NamedTuple):
    """What some of the keys give each query."""

    sums: Tile  # of the weighted values
    state: Softmax


@tile.function
def _walk(head: Head, reader: Reader, row: Index, col: Index, share: Index, shares: Index) -> _Found:
    """Over one of so many even shares of a request's keys."""
    dtype, queries, keys = sum_type(head.out), reader.queries, reader.keys
    asking, start = reader.asking(head, row), head.start(0, keys)
    caches = [x.without_edges() if reader.inside else x for x in (head.k, head.v)]
    span = tile.cdiv(tile.maximum(head.keys - start, 0), shares * keys) * keys
    acc, state = reader.no_sums(dtype), Softmax.start((queries, 1), dtype, tile)
    for first in range(start + share * span, min(start + (share + 1) * span, head.keys), keys):
        key = max(min(first, head.keys - keys), 0) if reader.inside else first
        k, v = (x.block(key, keys) for x in caches)
        values = reader.fetch(v, col)
        coming = [cache.block(key + keys, keys) for cache in caches if reader.prefetches]
        x = reader.scores(asking, k, tile.zeros((queries, keys), dtype), coming)
        x = head.hidden(head.scores(k.scaled(x), row, key), row, key)
        x = tile.where(tile.indices((1, keys))[1] >= first - key, x, -math.inf) if reader.inside else x
        state, weights, fading = state.step(x, head.powers())
        acc = reader.add_values(v.scaled(weights), values, col, acc, fading)
    return _Found(acc, state)


@tile.function
def _merged(head: Head, sums: tile.Descriptor, notes: tile.Descriptor, col: Index, shape: Shape) -> _Found:
    """For one query. A part has a row of `sums`, and a column of `notes`: its origin and its total."""
    count, width = shape
    acc, state = tile.zeros((1, width), sums.dtype), Softmax.start((1, 1), sums.dtype, tile)
    for part in tile.at_least_once(0, sums.rows, count):
        origins, totals = (tile.load(notes, at, part, (1, count)) for at in (0, 1))
        origins = tile.where(tile.indices((1, count))[1] + part < sums.rows, origins, -math.inf)
        state, weights, fading = state.step(origins, head.powers(), totals)
        acc = tile.mma(weights, tile.load(sums, part, col, shape), acc * fading, "fpu")
    return _Found(acc, state)


def _note(notes: tile.Descriptor, row: Index, found: _Found) -> None:
    for place, x in enumerate(found.state):
        tile.store(notes, row, place, x)


def _answer(head: Head, row: Index, col: Index, found: _Found) -> None:
    result = found.sums * head.share(found.state.total, found.state.origin, head.powers(), row)
    tile.store(head.out, row, col, result)
    if head.hides:
        Repairs(head, col, result.shape[1]).store(row, 0, result)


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


@tile.kernel(streams=True)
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


@tile.kernel(streams=True)
def merge(call: Attention, sums: Any, notes: Any, count: tile.Constant) -> None:
    own, lanes = (tile.group_id(0), tile.group_id(1), tile.group_id(2)), tile.target().width
    col, head = tile.group_id(3) * lanes, call.head()
    _answer(head, own[2], col, _merged(head, sums[own], notes[own], col, (count, lanes)))
