"""Attention's gradients. Each element of them is summed by one work-group, in order, so the bits are repeatable.

The first kernel walks over the keys as attention does, and notes three numbers for each query. With those, the second
walks over the queries that see a block of keys. Both work the scores out again, and keep none.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from xetile import group, tile
from xetile.kernels.attention import Tiling, Walk
from xetile.kernels.heads import Attention, Head
from xetile.kernels.recurrence import Softmax
from xetile.tile import Index

# For each query: its origin, the binary logarithm of its share, `dy . y`, and its part of the gradient by its head's
# sink. They go on to the end of the last block.
NOTES = 4


class Tilings(NamedTuple):
    """A `depth` that is less than the arrays' is a step of it. `width` is of each gradient, in a work-group."""

    by_queries: Tiling
    # Its `queries` are a work-group's keys. Its `keys` are queries, and divide the other's unless it `overlaps`.
    by_keys: Tiling
    sub_groups: int | None = None
    is_in_steps: bool = False
    are_apart: bool = False  # the gradients by k and by v have a launch each, and so need half the registers


@dataclass(frozen=True)
class _Factor:
    """The rows that a work-group owns of a matrix, for products with the rows of another."""

    walk: Walk
    source: Any
    held: Any

    @classmethod
    def of(cls, walk: Walk, source: Any, is_in_steps: bool) -> "_Factor":
        shape = walk.tiling.queries, walk.tiling.depth
        return cls(walk, source, None if is_in_steps else group.load(source, walk.row, 0, shape, lasting=True))

    @tile.function
    def times(self, other: Any, row: Index) -> Any:
        tiling, sums = self.walk.tiling, self.walk.zeros(self.walk.tiling.keys)
        if self.held is not None:
            return tile.mma(self.held, group.load(other, row, 0, (tiling.keys, tiling.depth)).T, sums)
        for at in tile.at_least_once(0, other.cols, tiling.depth):
            own = group.load(self.source, self.walk.row, at, (tiling.queries, tiling.depth))
            sums = tile.mma(own, group.load(other, row, at, (tiling.keys, tiling.depth)).T, sums)
        return sums


def _added(walk: Walk, sums: Any, shares: Any, source: Any, row: Index) -> Any:
    values = group.load(source, row, walk.col, (walk.tiling.keys, walk.tiling.width))
    return walk.plus(sums, shares.astype(values.dtype) if walk.tiling.is_quick else shares, values)


@tile.function
def dots_of(walk: Walk, dy: Any) -> Any:
    """Of each query's result and the gradient by it."""
    shape = walk.tiling.queries, walk.tiling.keys
    total = walk.zeros(shape[1])
    for at in tile.at_least_once(0, dy.cols, shape[1]):
        slopes, results = (group.load(x, walk.row, at, shape).astype(walk.dtype) for x in (dy, walk.head.out))
        total = tile.multiply_add(slopes, results, total)
    return tile.reduce(total, "sum", 1)


@tile.kernel
def by_queries(call: Attention, dy: Any, dq: Any, notes: Any, tilings: Tilings) -> None:
    """The sums fade as attention's own do, so they need nothing from the forward pass but its result."""
    tiling, head, own = tilings.by_queries, call.head(), (tile.group_id(0), tile.group_id(1))
    group.schedule(persistent=tiling.is_persistent, resident=tiling.resident)
    row = tile.maximum(tile.cdiv(call.q.rows, tiling.queries) - 1 - tile.group_id(3), 0) * tiling.queries
    walk, powers = Walk(head, row, tile.group_id(2) * tiling.width, tiling), head.powers()
    dots = group.hold(dots_of(walk, dy[own]))
    queries, slopes = (_Factor.of(walk, x, tilings.is_in_steps) for x in (head.q, dy[own]))
    state, sums = Softmax.start((tiling.queries, tiling.keys), walk.dtype), walk.zeros(tiling.width)
    for key in tile.at_least_once(head.start(row, tiling.keys), head.end(row + tiling.queries - 1), tiling.keys):
        products, by_weights = queries.times(head.k.source, key), slopes.times(head.v.source, key)
        state, weights, sums = walk.step(state, walk.scores(products, key), sums, powers)
        by_scores = head.through_cap(weights * (by_weights - dots), products, tiling.is_quick)
        sums = _added(walk, sums, by_scores, head.k.source, key)
    total = state.sum
    share = head.share(total, state.origin, powers, row)
    tile.store(dq[own], row, walk.col, sums * (share * call.scale))
    kept = notes[own].clipped(None, tile.where(walk.col == 0, notes.cols, 0)).T
    for place, x in enumerate([state.origin, tile.log2(share), dots, (share * total - 1) * dots]):
        tile.store(kept, row, place, x)


@tile.function
def _weights(walk: Walk, head: Head, products: Any, origins: Any, levels: Any, row: Index) -> Any:
    """With a key in each row."""
    key, (keys, queries) = walk.row, products.shape
    x = head.scores(products, row, key, walk.tiling.is_quick)
    if walk.tiling.always_hides or ~head.sees_all((row, row + queries), (key, key + keys)):
        x = head.hidden(x, row, key)
    powers = head.powers()
    return tile.exp2(tile.multiply_add(x - origins, powers.unit, levels), powers.flush)


@tile.kernel
def by_keys(call: Attention, dy: Any, notes: Any, dk: Any, dv: Any, tilings: Tilings) -> None:
    """Either gradient may be None. Each of their heads sums over several of the queries', which it takes in turn."""
    tiling, (request, shared) = tilings.by_keys, map(tile.group_id, (0, 1))
    group.schedule(persistent=tiling.is_persistent, resident=tiling.resident)
    served, key = call.q.shape[1] // (dv if dk is None else dk).shape[1], tile.group_id(3) * tiling.queries
    first = replace(call.head(shared * served), is_turned=True)
    walk = Walk(first, key, tile.group_id(2) * tiling.width, tiling)
    keys = _Factor.of(walk, first.k.source, tilings.is_in_steps)
    values = None if dk is None else _Factor.of(walk, first.v.source, tilings.is_in_steps)
    key_sums, value_sums = (None if x is None else walk.zeros(tiling.width) for x in (dk, dv))
    start, stop = first.seers((key, key + tiling.queries), tiling.keys)
    start = tile.minimum(start, tile.maximum(call.q.rows - 1, 0) // tiling.keys * tiling.keys)  # inside the notes
    for own in tile.at_least_once(shared * served, (shared + 1) * served):
        head, slopes = replace(call.head(own), is_turned=True), dy[request, own]
        noted = notes[request, own] if tiling.overlaps else notes[request, own].set_shape(None, None)
        for row in tile.at_least_once(start, stop, tiling.keys):
            known = [
                group.load(noted, place, row // tiling.keys * tiling.keys, (1, tiling.keys), lasting=True)
                for place in range(3)
            ]
            origins, levels, dots = map(group.hold, known) if tiling.overlaps else known
            products = keys.times(head.q, row)
            by_weights = None if values is None else values.times(slopes, row)
            weights = _weights(walk, head, products, origins, levels, row)
            if dk is not None:
                by_scores = head.through_cap(weights * (by_weights - dots), products, tiling.is_quick)
                if tiling.overlaps:  # so that their two products begin together
                    weights, by_scores = (group.hold(x.astype(slopes.dtype)) for x in (weights, by_scores))
            if dv is not None:
                value_sums = _added(walk, value_sums, weights, slopes, row)
            if dk is not None:
                key_sums = _added(walk, key_sums, by_scores, head.q, row)
    if dk is not None:
        tile.store(dk[request, shared], key, walk.col, key_sums * call.scale)
    if dv is not None:
        tile.store(dv[request, shared], key, walk.col, value_sums)
