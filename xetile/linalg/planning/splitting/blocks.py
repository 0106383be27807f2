"""Cutting a split product into blocks, so that its temporaries stay within a limit."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from xetile.core import ALIGNMENT, View, cdiv, round_up
from xetile.group.parts import RUN
from xetile.linalg.problem import POSITIONS, Problem

LEAST_ROOM = 256 << 20  # bytes that the temporaries may always take
_ROWS, _COLS = -2, -1

Room = Callable[[Problem, int], int]  # the bytes of a block's temporaries, with this much of K at a time


class Block(NamedTuple):
    problem: Problem
    places: tuple[tuple[View, int], ...]  # as a `Launch` has them


class Blocking(NamedTuple):
    lengths: tuple[int, ...]  # of a block, along each axis of the result
    depth: int  # of the real K, that is split at a time


def real_sizes(problem: Problem) -> tuple[int, int, int]:
    """A complex product is made real as `group/complex.py` says, and split after that."""
    (m, n, k), twice = problem.sizes, 1 + problem.is_complex
    return m, twice * n, twice * k


def _stored_bytes(x: View) -> int:
    """An element that the view shows many times counts once."""
    low, high = x.map.offset.bounds
    return min(x.nbytes, (high - low + 1) * x.dtype.itemsize)


def limit(problem: Problem) -> int:
    return max(LEAST_ROOM, sum(map(_stored_bytes, (problem.a, problem.b, problem.out))))


def _axes_of(problem: Problem) -> Iterator[tuple[View, list[int]]]:
    """Each view, with the axes of the result that it shares."""
    batch = list(range(-len(problem.out.shape), _ROWS))
    yield problem.a, [*batch, _ROWS]
    yield problem.b, [*batch, _COLS]
    yield from ((x, [*batch, _ROWS, _COLS]) for x in problem.outputs)


def _can_cut(problem: Problem, axis: int) -> bool:
    """A block's arrays are those of the whole, from a later element on."""
    views = [x for x, axes in _axes_of(problem) if axis in axes]
    is_packed = problem.weights is not None and axis == _COLS
    return not is_packed and all(x.mapping is None and x.name != POSITIONS for x in views)


def _block(problem: Problem, starts: tuple[int, ...], lengths: tuple[int, ...]) -> Block:
    parts, places = {}, []
    for x, axes in _axes_of(problem):
        shape = list(x.shape)
        for axis in axes:
            shape[axis] = min(lengths[axis], x.shape[axis] - starts[axis])
        offset = sum(starts[axis] * x.strides[axis] for axis in axes)
        misalignment = (x.misalignment + offset * x.dtype.itemsize) % ALIGNMENT
        is_whole = tuple(shape) == x.shape
        parts[x] = x if is_whole else x._replace(shape=tuple(shape), misalignment=misalignment)
        places += [(parts[x], offset)] * (offset != 0)
    return Block(
        replace(problem.with_outputs(parts.__getitem__), a=parts[problem.a], b=parts[problem.b]), tuple(places)
    )


def first_block(problem: Problem, blocking: Blocking) -> Problem:
    return _block(problem, (0,) * len(blocking.lengths), blocking.lengths).problem


def blocks(problem: Problem, blocking: Blocking) -> Iterator[Block]:
    starts = (range(0, size, length) for size, length in zip(problem.out.shape, blocking.lengths, strict=True))
    return (_block(problem, place, blocking.lengths) for place in itertools.product(*starts))


def block_count(problem: Problem, blocking: Blocking) -> int:
    return math.prod(map(cdiv, problem.out.shape, blocking.lengths))


def _size_of(problem: Problem, blocking: Blocking, room: Room) -> int:
    return room(first_block(problem, blocking), blocking.depth)


def fitting(problem: Problem, room: Room, deepest: int, cuts_depth: bool) -> Blocking:
    """Halves whichever axis saves the most, until the temporaries fit or no cut saves anything."""
    k, shape = real_sizes(problem)[2], problem.out.shape
    best = Blocking(shape, round_up(cdiv(k, cdiv(k, deepest)), RUN))
    while (size := _size_of(problem, best, room)) > limit(problem):
        options = [best._replace(depth=round_up(best.depth // 2, RUN))] * (cuts_depth and not problem.weights)
        for axis in (axis for axis in range(-len(shape), 0) if _can_cut(problem, axis)):
            lengths = list(best.lengths)
            lengths[axis] = min(lengths[axis], round_up(cdiv(lengths[axis], 2), RUN if axis >= _ROWS else 1))
            options.append(best._replace(lengths=tuple(lengths)))
        halved = min(options, key=lambda x: _size_of(problem, x, room), default=best)
        if _size_of(problem, halved, room) >= size:
            break
        best = halved
    return best
