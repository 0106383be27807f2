"""A long product as several launches, because a driver resets a GPU that one kernel holds for too long."""

import math
from dataclasses import replace

from xetile.core import Launch, Size, round_up
from xetile.group.dispatch import FromGroup


def in_pieces(launch: Launch, least: int, first_together: int) -> Launch:
    """Each piece is a run of a GEMM's work-groups, which starts at a multiple of `least`.

    Work-groups that share a block of the result must be in one piece, as their partial sums last for one launch.
    Those of stream-K are the `first_together`.
    """
    if launch.seconds <= launch.target.longest_launch:
        return launch
    fitting = math.floor(launch.groups * launch.target.longest_launch / launch.seconds)
    length = max(least, fitting // least * least)
    starts = [0, *range(round_up(max(length, first_together), least), launch.groups, length)]
    if len(starts) == 1:
        return launch
    product, dispatch, workers = launch.arguments

    def piece(start: int, stop: int) -> Launch:
        arguments = product, FromGroup(dispatch, Size(start)), workers
        share = (stop - start) / launch.groups
        return replace(launch, arguments=arguments, groups=stop - start, seconds=share * launch.seconds)

    pieces = tuple(map(piece, starts, [*starts[1:], launch.groups]))
    return replace(piece(0, launch.groups), pieces=pieces)
