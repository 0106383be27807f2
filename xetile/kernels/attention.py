"""Fused attention. A work-group keeps its queries' results in tiles, and the scores never leave it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from xetile import group, tile
from xetile.group import GroupTile
from xetile.kernels.heads import Attention, Head
from xetile.kernels.recurrence import Powers, Softmax
from xetile.kernels.repair import Repairs
from xetile.kernels.sums import sum_type
from xetile.tile import Index

_SLACK = 7  # powers of two by which a weight may pass 1, and still fit float16


class Tiling(NamedTuple):
    queries: int  # of a work-group
    keys: int  # in a block
    depth: int  # of q and k, padded
    width: int  # of the values, in a work-group
    layout: group.Layout | None = None
    stages: int | None = None
    is_quick: bool = False  # a matrix engine takes the weights in 16 bits, so they need no more precision than that
    overlaps: bool = False  # a block's softmax is worked out while the engine adds up the values of the block before
    is_lazy: bool = False  # an origin is only raised when it must be, which spares most reductions across lanes
    always_hides: bool = False  # since a branch would cost a copy of the scores
    is_paired: bool = False  # a work-group takes a block of queries from each end, so that causal ones take equal times
    is_persistent: bool = False
    resident: int | None = None

    def grid(self, call: Attention) -> tuple[int, ...]:
        batch, heads, queries, width = call.out.shape
        return batch, heads, tile.cdiv(width, self.width), tile.cdiv(queries, self.queries * (1 + self.is_paired))


@dataclass(frozen=True)
class Walk:
    """A block of queries on its way over the keys."""

    head: Head
    row: Index
    col: Index
    tiling: Tiling

    dtype = property(lambda self: sum_type(self.head.out))

    @property
    def powers(self) -> Powers:
        return self.head.powers(self.tiling.is_quick)

    def zeros(self, width: int) -> GroupTile:
        return group.zeros((self.tiling.queries, width), self.dtype, self.tiling.layout)

    def _products(self, queries: GroupTile, keys: GroupTile) -> Any:
        return tile.mma(queries, keys.T, self.zeros(self.tiling.keys))

    @tile.function
    def scores(self, products: GroupTile, key: Index) -> Any:
        head, row, (queries, keys) = self.head, self.row, products.shape
        x = head.scores(head.k.scaled(products, key), row, key, self.tiling.is_quick)
        if self.tiling.always_hides or ~head.sees_all((row, row + queries), (key, key + keys)):
            x = head.hidden(x, row, key)
        return x

    def _shares(self, weights: GroupTile, key: Index) -> Any:
        """The weights, as the product with the values takes them."""
        shares = self.head.v.scaled(weights, key)
        return shares.astype(self.head.v.dtype) if self.tiling.is_quick else shares

    def plus(self, sums: GroupTile, shares: GroupTile, values: GroupTile) -> Any:
        if self.head.out.dtype == self.dtype:  # a result this wide shows what one long running sum loses
            return sums + tile.mma(shares, values, self.zeros(self.tiling.width))
        return tile.mma(shares, values, sums)

    @tile.function
    def step(self, state: Softmax, scores: GroupTile, sums: GroupTile, powers: Powers) -> tuple[Softmax, Any, Any]:
        """The next state, the weights, and the sums so far in their units."""
        if (
            not self.tiling.is_lazy
            or group.local_max(powers.exponents(group.fold(scores, "max", 1, True), state.origin)) > _SLACK
        ):
            state, fading = state.raised(scores, powers)
            sums = sums * fading
        return *state.weighed(scores, powers), sums

    @tile.function
    def _in_turn(self, queries: GroupTile, state: Softmax, start: Index, end: Index) -> tuple[Softmax, Any]:
        head, tiling, sums = self.head, self.tiling, self.zeros(self.tiling.width)
        k = group.down(head.k.source, 0, (tiling.keys, tiling.depth))
        v = group.down(head.v.source, self.col, (tiling.keys, tiling.width), fill=False)
        for key, keys, values in group.pipeline(start, end, k, v, stages=tiling.stages):
            state, weights, sums = self.step(state, self.scores(self._products(queries, keys), key), sums, self.powers)
            sums = self.plus(sums, self._shares(weights, key), values)
        return state, sums

    @tile.function
    def _overlapping(self, queries: GroupTile, state: Softmax, start: Index, end: Index) -> tuple[Softmax, Any]:
        head, tiling = self.head, self.tiling

        def products(key: Index) -> Any:
            return self._products(queries, group.load(head.k.source, key, 0, (tiling.keys, tiling.depth)))

        def values(key: Index) -> GroupTile:
            return group.load(head.v.source, key, self.col, (tiling.keys, tiling.width))

        state, weights, fading = state.step(self.scores(products(start), start), self.powers)
        sums, shares, last = self.zeros(tiling.width), self._shares(weights, start), start
        for key in range(start + tiling.keys, end, tiling.keys):
            x = products(key)
            sums = self.plus(group.hold(sums * fading), shares, values(last))
            state, weights, fading = state.step(self.scores(x, key), self.powers)
            shares, last = self._shares(weights, key), key
        return state, self.plus(group.hold(sums * fading), shares, values(last))

    def answer(self) -> None:
        head, row, tiling = self.head, self.row, self.tiling
        queries = group.load(head.q, row, 0, (tiling.queries, tiling.depth), lasting=True)
        queries = queries if queries.dtype.itemsize > 1 else queries.astype(head.out.dtype)
        walk = self._overlapping if tiling.overlaps else self._in_turn
        state = Softmax.start((tiling.queries, tiling.keys), self.dtype)
        state, sums = walk(queries, state, head.start(row, tiling.keys), head.end(row + tiling.queries - 1))
        result = sums * head.share(state.sum, state.origin, self.powers, row)
        tile.store(head.out, row, self.col, result)
        if head.hides or tiling.is_quick:
            tile.store(Repairs(head, self.col, tiling.width), row, 0, tile.reduce(result, "sum", 1))


def is_flagged(call: Attention) -> Any:
    return tile.item(tile.load(call.flag, 0, 0, (1, 1))) != 0


@tile.kernel
def attend(call: Attention, tiling: Tiling) -> None:
    """The last queries come first, since they see the most keys."""
    group.schedule(persistent=tiling.is_persistent, resident=tiling.resident)
    col, early = tile.group_id(2) * tiling.width, tile.group_id(3)
    late = tile.cdiv(call.q.rows, tiling.queries) - 1 - early
    if call.flag is None or is_flagged(call):
        for turn in tile.at_least_once(0, tile.where(late > early, 2, 1)) if tiling.is_paired else [0]:
            row = tile.maximum(tile.where(turn == 0, late, early), 0) * tiling.queries
            Walk(call.head(), row, col, tiling).answer()
