"""How kernels walk long rows: a work-group takes a run of them, and passes over each a tile at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple

from xetile import tile
from xetile.hardware.architectures import Target
from xetile.tile import Index, Shape, Tile

Keep = Callable[[Tile, float], Tile]  # replaces what lies beyond the end of the row
_BEYOND_CACHES = 16 << 20  # bytes


class Walk(NamedTuple):
    shape: Shape
    hints: tuple[str, str] | None  # for the results


def plan(out: Any, target: Target) -> tuple[int, int, Walk]:
    """The work-groups, the rows of each, and their tiles."""
    (rows, cols), wide = out.shape, out.dtype.itemsize < 8
    if not target.is_cpu:
        return tile.cdiv(rows, 4), 4, Walk((4, target.width * (1 + wide)), None)
    shape = (1, target.width * (4 if wide else 1)) if cols >= 16 * target.width else (4 if wide else 2, target.width)
    share = tile.cdiv(1 << 16, cols * shape[0]) * shape[0]
    streaming = rows * cols * out.dtype.itemsize >= _BEYOND_CACHES
    return tile.cdiv(rows, share), share, Walk(shape, ("streaming", "uncached") if streaming else None)


def my_rows(x: Any, share: Index, walk: Walk) -> tuple[Index, Index, int]:
    """The bounds and the step of this work-group's rows."""
    first = tile.group_id() * share
    return first, tile.minimum(first + share, x.shape[0]), walk.shape[0]


@tile.function
def fold(length: Index, shape: Shape, state: Any, step: Callable[[Any, Index, Keep], Any]) -> Any:
    """`state = step(state, col, keep)` for each tile of a row. Only the last pays for its edge."""
    whole = length // shape[1] * shape[1]
    for col in range(0, whole, shape[1]):
        state = step(state, col, lambda x, _: x)
    if whole < length:
        inside = tile.indices(shape)[1] < length - whole
        state = step(state, whole, lambda x, other: tile.where(inside, x, other))
    return state


def row_sum(length: Index, shape: Shape, dtype: Any, term: Callable[[Index], Tile]) -> Tile:
    sums = fold(length, shape, tile.zeros(shape, dtype), lambda total, col, keep: total + keep(term(col), 0))
    return tile.reduce(sums, "sum", 1)
