"""Attention's slow and careful way, for results that are not finite.

A weight of zero does not hide an infinity or a NaN among the values, and the quick ways to a weight may overflow. So
a sub-group that finds such a result works its rows out again.
"""

from dataclasses import dataclass
from typing import Any

from xetile import tile
from xetile.kernels.heads import Head, Span, is_shown
from xetile.kernels.recurrence import Softmax
from xetile.kernels.sums import has_non_finite, is_finite, sum_type
from xetile.tile import Index, Shape, Tile

_STEP = 4  # of the depth, in one product


def _strip() -> Shape:
    """Of the result. On a GPU it must need fewer registers than the kernel around it."""
    target = tile.target()
    return (2, target.width) if target.lanes > 1 else (4, 4 * target.width)


@tile.function
def _answers(head: Head, row: Index, col: Index) -> Any:
    """Values that are not finite count as zero."""
    (queries, width), keys, dtype = _strip(), tile.target().width, sum_type(head.out)
    state, sums = Softmax.start((queries, keys), dtype, tile), tile.zeros((queries, width), dtype)
    for key in tile.at_least_once(head.start(row, keys), head.end(row + queries - 1), keys):
        k, v, x = head.k.block(key, keys), head.v.block(key, keys), tile.zeros((queries, keys), dtype)
        for at in tile.at_least_once(0, head.q.cols, _STEP):
            x = tile.mma(tile.load(head.q, row, at, (queries, _STEP)), k.turned(at, _STEP), x, "fpu")
        state, weights, fading = state.step(head.hidden(head.scores(k.scaled(x), row, key), row, key), head.powers())
        values = v.scaled(v.load(col, width), True)
        sums = tile.mma(weights, tile.where(is_finite(values), values, 0), sums * fading, "fpu")
    return sums * head.share(state.sum, state.origin, head.powers(), row)


@tile.function
def _restore(head: Head, out: tile.Descriptor, rows: Span, cols: Span) -> None:
    """Adds each value that is not finite to the stored results of the queries that see its key."""
    shape, dtype = (4, tile.target().width), sum_type(out)
    for col in range(*cols, shape[1]):
        for key in range(head.start(rows[0]), head.end(rows[1] - 1)):
            block = head.v.block(key, 1)
            value = head.gained(block.scaled(block.load(col, shape[1]), True).astype(dtype))
            if has_non_finite(value):
                for row in range(*rows, shape[0]):
                    seen = head.sees(tile.indices(shape)[0] + row, key)
                    if head.mask is not None:
                        seen &= is_shown(tile.load(head.mask, row, key, (shape[0], 1)))
                    added = tile.where(seen & ~is_finite(value), value, 0)
                    tile.store(out, row, col, tile.load(out, row, col, shape) + added)
                    tile.fence(scope="group")


@dataclass(frozen=True)
class Repairs:
    """A writer for a tile that shows, row by row, whether the results that this sub-group has stored are finite."""

    head: Head
    col: Index
    width: int

    def clipped(self, rows: Index, cols: Index) -> "Repairs":
        return self

    @tile.function
    def store(self, row: Index, col: Index, x: Tile) -> None:
        if has_non_finite(x):
            rows = row, tile.minimum(row + x.shape[0], self.head.out.rows)
            cols = self.col, tile.minimum(self.col + self.width, self.head.out.cols)
            out, (height, width) = self.head.out.clipped(rows[1], cols[1]), _strip()
            tile.fence(scope="group")
            for top in range(*rows, height):
                for left in range(*cols, width):
                    tile.store(out, top, left, _answers(self.head, top, left))
            tile.fence(scope="group")
            _restore(self.head, out, rows, cols)
