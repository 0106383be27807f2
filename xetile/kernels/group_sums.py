"""The gradient by the weights of a grouped product: for each group of rows, `a.T @ b` over just those."""

from typing import Any

from xetile import group, tile
from xetile.kernels.sums import sum_type
from xetile.tile import Index, Shape

_STEP, _RUN = 32, 1024  # rows in a trip, and rows of a wide type that are summed from zero


def shape_for(a: Any) -> Shape:
    """A wide type has two sets of sums."""
    return (128, 256) if a.dtype.itemsize == 2 else (64, 128)


@tile.function
def _sums(a: Any, b: Any, start: Index, stop: Index, row: Index, col: Index, dtype: Any) -> Any:
    height, width = shape_for(a)
    walks = group.down(a, row, (_STEP, height)), group.down(b, col, (_STEP, width))
    sums = group.zeros((height, width), dtype)
    for _, x, y in group.pipeline(start, stop, *walks):
        sums = tile.mma(x.T, y, sums)
    return sums


@tile.kernel
def group_products(a: Any, b: Any, ends: Any, out: Any) -> None:
    """`ends` has the running totals of the groups' sizes."""
    shape, number = shape_for(a), tile.group_id(0)
    place = tile.group_id(1) * shape[0], tile.group_id(2) * shape[1], sum_type(out)
    start, stop = (tile.minimum(tile.item(tile.load(ends, 0, number - back, (1, 1))), a.rows) for back in (1, 0))
    left, right = a.clipped(stop, None), b.clipped(stop, None)
    if a.dtype.itemsize == 2:
        total = _sums(left, right, tile.maximum(start, 0), stop, *place)
    else:
        total = group.zeros(shape, sum_type(out))
        for first in tile.at_least_once(tile.maximum(start, 0), stop, _RUN):
            total += _sums(left, right, first, tile.minimum(first + _RUN, stop), *place)
    tile.store(out[number], *place[:2], total)
