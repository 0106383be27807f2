"""The gradient by the weights of a grouped product: for each group of rows, `a.T @ b` over just those."""

from typing import Any

from xetile import group, tile
from xetile.kernels.sums import sum_type

SHAPE, _STEP, _RUN = (64, 128), 32, 1024  # the last is how many rows are summed from zero


@tile.kernel
def group_products(a: Any, b: Any, ends: Any, out: Any) -> None:
    """`ends` has the running totals of the groups' sizes."""
    number, row, col = tile.group_id(0), tile.group_id(1) * SHAPE[0], tile.group_id(2) * SHAPE[1]
    start, stop = (tile.minimum(tile.item(tile.load(ends, 0, number - back, (1, 1))), a.rows) for back in (1, 0))
    left, right = a.clipped(stop, None), b.clipped(stop, None)
    total = group.zeros(SHAPE, sum_type(out))
    for first in tile.at_least_once(tile.maximum(start, 0), stop, _RUN):
        walks = group.down(left, row, (_STEP, SHAPE[0])), group.down(right, col, (_STEP, SHAPE[1]))
        sums = group.zeros(SHAPE, total.dtype)
        for _, x, y in group.pipeline(first, tile.minimum(first + _RUN, stop), *walks):
            sums = tile.mma(x.T, y, sums)
        total += sums
    tile.store(out[number], row, col, total)
