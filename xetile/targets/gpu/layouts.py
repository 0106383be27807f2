"""The layout that a GPU gives a kernel's group tiles, and the sub-groups that it takes."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from xetile.base.dtypes import DType
from xetile.core import Backend, cdiv, next_power_of_two
from xetile.group.layouts import Blocks, Split
from xetile.group.runs import LaneRuns, Spread
from xetile.tile import Shape

Held = list[tuple[Shape, DType]]
_LEAST_OF_A_ROW = 4  # elements of a lane, which spare it exchanges
_LANE_ELEMENTS = 32  # of a kernel without products: enough loads on their way at once, and few enough registers


def held_bytes(layout: Any, tiles: Held, lanes: int) -> int:
    """Of one sub-group's registers."""
    shapes = ((layout.local_shape(shape), dtype) for shape, dtype in tiles)
    return sum(rows * cdiv(cols, lanes) * lanes * dtype.itemsize for (rows, cols), dtype in shapes)


def _teams(members: int, grains: Shape) -> Iterator[Blocks]:
    for down in (count for count in range(1, members + 1) if members % count == 0):
        across = members // down
        yield Blocks(Split(down, across, grains[0]).whole, Split(across, 1, grains[1]).whole)


def for_products(
    shape: Shape, members: int | None, most: int, grains: Shape, is_chained: bool, fits: Callable[[Blocks], bool]
) -> Blocks:
    """With as few sub-groups as have room. A product whose sums are multiplied again is best not split across."""

    def cost(layout: Blocks) -> tuple[Any, ...]:
        height, width = layout.local_shape(shape)
        return height * width, is_chained and layout.cols.count, height + width, height

    most = min(most, cdiv(shape[0], grains[0])) if is_chained else most
    counts = [members] if members else [1 << bit for bit in range(most.bit_length())]
    best = [min(_teams(count, grains), key=cost) for count in counts]
    return next(filter(fits, best), best[-1])


def _team(rounds: Shape, members: int | None, most: int, wanted: int, is_summed_down: bool) -> Shape:
    """The sub-groups down and across so many rounds of one's registers. Whole lines spare it the barriers."""
    if is_summed_down:
        return _team(rounds[::-1], members, most, wanted, False)[::-1]
    if members:
        down = max(count for count in range(1, members + 1) if members % count == 0 and count <= rounds[0])
        return down, members // down
    wanted = max(1, min(wanted, most))
    down = min(wanted, rounds[0])
    return down, cdiv(rounds[1], cdiv(rounds[1], wanted // down))


def _wanted(shape: Shape, lanes: int, itemsize: int) -> int:
    return int(
        cdiv(math.prod(shape) * max(itemsize, 4), lanes * _LANE_ELEMENTS * 4 // (2 if math.prod(shape) <= 4096 else 1))
    )


def in_runs(
    shape: Shape, run: int, itemsize: int, members: int | None, target: Backend, is_summed_down: bool
) -> LaneRuns:
    """For work on rows, whose memory can be moved in runs of `run`."""
    run = math.gcd(run, shape[1])
    across = min(target.lanes, next_power_of_two(shape[1] // max(run, _LEAST_OF_A_ROW)))
    down = target.lanes // across
    rounds = cdiv(shape[0], down), cdiv(shape[1], across * run)
    team = _team(rounds, members, target.max_sub_groups, _wanted(shape, target.lanes, itemsize), is_summed_down)
    return LaneRuns(Spread(team[0], team[1], down, across), Spread(team[1], 1, across, 1, run))


def in_blocks(shape: Shape, itemsize: int, members: int | None, target: Backend, is_summed_down: bool) -> Blocks:
    """For work on rows, where each sub-group moves ordinary tiles."""
    rounds = shape[0], cdiv(shape[1], target.lanes)
    down, across = _team(rounds, members, target.max_sub_groups, _wanted(shape, target.lanes, itemsize), is_summed_down)
    return Blocks(Split(down, across).whole, Split(across, 1, target.lanes).whole)
