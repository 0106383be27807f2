"""Which rank holds what, and in which pieces it travels. Pure geometry: no MPI and no device."""

import bisect
import itertools
import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

Bounds = tuple[int, ...]  # part i of an axis runs from bounds[i] to bounds[i + 1]
Pair = tuple[int, int]


def even(size: int, parts: int) -> Bounds:
    """As `numpy.array_split` cuts: the first parts are longer by one."""
    length, longer = divmod(size, parts)
    return tuple(i * length + min(i, longer) for i in range(parts + 1))


def part(bounds: Bounds, index: int) -> slice:
    return slice(bounds[index], bounds[index + 1])


def length(span: slice) -> int:
    return int(span.stop - span.start)


def shifted(span: slice, origin: int) -> slice:
    """Counted from `origin`."""
    return slice(span.start - origin, span.stop - origin)


def cut(span: slice, parts: int) -> list[slice]:
    return [slice(span.start + i, span.start + j) for i, j in itertools.pairwise(even(length(span), parts))]


def strips(span: slice, most: int) -> list[slice]:
    """The fewest even pieces of at most this length. An empty span has none."""
    return cut(span, -(-length(span) // most)) if length(span) else []


def grid_for(ranks: int, grid: Any) -> Pair:
    """The caller's grid, in which one side may be -1, or else the squarest."""
    if grid is None:
        rows = max(side for side in range(1, math.isqrt(ranks) + 1) if ranks % side == 0)
        return rows, ranks // rows
    mend = f"use a pair whose product is the number of ranks, such as {grid_for(ranks, None)} or (-1, 1)"
    if not (isinstance(grid, tuple | list) and len(grid) == 2 and all(isinstance(x, numbers.Integral) for x in grid)):
        raise TypeError(f"grid is {grid!r}, not two integers; {mend}")
    rows, cols = (int(x) if x != -1 or y < 1 else ranks // int(y) for x, y in (grid, grid[::-1]))
    if rows < 1 or rows * cols != ranks:
        raise ValueError(f"grid is {tuple(grid)}, which does not hold {ranks} ranks; {mend}")
    return rows, cols


class Partition(NamedTuple):
    """A matrix cut into a grid of blocks, which the ranks take in row-major order."""

    rows: Bounds
    cols: Bounds

    @classmethod
    def of_shape(cls, shape: Pair, grid: Pair) -> "Partition":
        return cls(even(shape[0], grid[0]), even(shape[1], grid[1]))

    @classmethod
    def of_blocks(cls, shapes: Sequence[Pair], grid: Pair) -> "Partition":
        """From each rank's block."""
        for rank, shape in enumerate(shapes):
            for axis, first, name in (0, rank - rank % grid[1], "row"), (1, rank % grid[1], "column"):
                if shape[axis] != shapes[first][axis]:
                    raise ValueError(
                        f"block has {shape[axis]} {name}s on rank {rank}, but {shapes[first][axis]} on rank {first}, "
                        f"in the same {name} of grid {grid}; make them equal, or pass another grid"
                    )
        heights, widths = (x[0] for x in shapes[:: grid[1]]), (x[1] for x in shapes[: grid[1]])
        return cls((0, *itertools.accumulate(heights)), (0, *itertools.accumulate(widths)))

    @property
    def shape(self) -> Pair:
        return self.rows[-1], self.cols[-1]

    @property
    def grid(self) -> Pair:
        return len(self.rows) - 1, len(self.cols) - 1

    def block(self, rank: int) -> tuple[slice, slice]:
        i, j = divmod(rank, self.grid[1])
        return part(self.rows, i), part(self.cols, j)


class Panel(NamedTuple):
    """A stretch of an axis that lies within one part of it."""

    owner: int
    span: slice  # in the whole matrix
    inside: slice  # in the owner's block


def panels(bounds: Bounds, most: int, other: Bounds = ()) -> list[Panel]:
    """The axis in order, also cut wherever `other` is. An axis of length 0 gives one empty panel."""
    found = []
    for start, stop in itertools.pairwise(sorted({*bounds, *other})):
        owner = bisect.bisect_right(bounds, start) - 1
        found += [Panel(owner, span, shifted(span, bounds[owner])) for span in strips(slice(start, stop), most)]
    return found or [Panel(0, slice(0, 0), slice(0, 0))]


def ring(bounds: Bounds, most: int, rank: int) -> list[tuple[slice, int]]:
    """The strips that a rank adds to, in order, each with the number of ranks that have added to it before.

    Two strips go round at a time, so that one travels while the other is summed: a rank's turn t + 2 continues turn t
    of the rank before it. The last to add to a strip is its owner.
    """
    ranks = len(bounds) - 1
    laps = -(-max(length(part(bounds, owner)) for owner in range(ranks)) // (2 * most))
    cuts = [cut(part(bounds, owner), 2 * laps) for owner in range(ranks)] if laps else []
    turns = itertools.product(range(laps), range(ranks), range(2))
    return [(cuts[(rank - hops - 1) % ranks][2 * lap + lane], hops) for lap, hops, lane in turns]
