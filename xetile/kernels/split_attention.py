"""float32 attention on a matrix engine. Each of its two products is six of bfloat16 parts.

The parts of q, k and v take turns down their matrices, a run of rows at a time. The weights are split in registers.
"""

from typing import Any, NamedTuple

import ml_dtypes

from xetile import group, tile
from xetile.kernels.attention import Tiling, Walk, is_flagged
from xetile.kernels.heads import Attention
from xetile.kernels.recurrence import Softmax
from xetile.tile import Index, Shape

_LIFT = 2.0**40  # of the weights, so that no part of one that matters is subnormal


class Scheme(NamedTuple):
    terms: tuple[tuple[int, int], ...]  # the parts of the left factor and of the right one, the smallest first
    run: int
    is_in_steps: bool = False  # the tiling's depth is only a step of the whole

    @property
    def parts(self) -> int:
        return 1 + max(self.terms)[0]

    def load(self, x: Any, row: Index, col: Index, shape: Shape, lasting: bool = False) -> list[Any]:
        first = row + row // self.run * ((self.parts - 1) * self.run)
        return [group.load(x, first + part * self.run, col, shape, lasting=lasting) for part in range(self.parts)]

    def parts_of(self, x: Any) -> list[Any]:
        parts = []
        for _ in range(self.parts):
            parts.append(x.astype(ml_dtypes.bfloat16))
            x = x - parts[-1]
        return parts

    def product(self, left: list[Any], right: list[Any], sums: Any) -> Any:
        for i, j in self.terms:
            sums = tile.mma(left[i], right[j], sums)
        return sums


@tile.function
def _products(walk: Walk, q: Any, k: Any, key: Index, scheme: Scheme) -> Any:
    """A step of the depth at a time, where the work-group has no room for the parts of its queries."""
    tiling, total = walk.tiling, walk.zeros(walk.tiling.keys)
    for at in tile.at_least_once(0, q.cols, tiling.depth):
        queries = scheme.load(q, walk.row, at, (tiling.queries, tiling.depth))
        keys = scheme.load(k, key, at, (tiling.keys, tiling.depth))
        total += scheme.product(queries, [x.T for x in keys], walk.zeros(tiling.keys))
    return total


@tile.function
def _answer(walk: Walk, q: Any, k: Any, v: Any, scheme: Scheme) -> None:
    head, row, tiling = walk.head, walk.row, walk.tiling
    queries = [] if scheme.is_in_steps else scheme.load(q, row, 0, (tiling.queries, tiling.depth), lasting=True)
    state, sums = Softmax.start((tiling.queries, tiling.keys), walk.dtype), walk.zeros(tiling.width)
    for key in tile.at_least_once(head.start(row, tiling.keys), head.end(row + tiling.queries - 1), tiling.keys):
        if scheme.is_in_steps:
            products = _products(walk, q, k, key, scheme)
        else:
            keys = scheme.load(k, key, 0, (tiling.keys, tiling.depth))
            products = scheme.product(queries, [x.T for x in keys], walk.zeros(tiling.keys))
        state, weights, fading = state.step(walk.scores(products, key), walk.powers)
        values = scheme.load(v, key, walk.col, (tiling.keys, tiling.width))
        added = scheme.product(scheme.parts_of(weights * _LIFT), values, walk.zeros(tiling.width))
        sums = tile.multiply_add(sums, fading, added)
    tile.store(head.out, row, walk.col, sums * (head.share(state.sum, state.origin, walk.powers, row) * (1 / _LIFT)))


@tile.kernel
def attend(call: Attention, q: Any, k: Any, v: Any, tiling: Tiling, scheme: Scheme) -> None:
    """It does nothing if the call's flag is up. The last queries come first, since they see the most keys."""
    if ~is_flagged(call):
        request, own = tile.group_id(0), tile.group_id(1)
        shared, late = own // (call.q.shape[1] // call.k.shape[1]), tile.cdiv(call.q.rows, tiling.queries) - 1
        row = tile.maximum(late - tile.group_id(3), 0) * tiling.queries
        walk = Walk(call.head(), row, tile.group_id(2) * tiling.width, tiling)
        _answer(walk, q[request, own], k[request, shared], v[request, shared], scheme)
