"""Copying an operand into a layout that the main loop reads faster, where the cost model finds that cheaper."""

import operator
from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

from xetile.core import Backend, Launch, Machine, View, round_up
from xetile.core.constants import Constants
from xetile.linalg.copies import padding_launch
from xetile.linalg.planning import kernels
from xetile.linalg.problem import NOTHING, VIEWS, Problem
from xetile.tuning import store

_LINE = 64  # bytes
MOST_COPIED = 256 << 20  # bytes of the copies
_GEOMETRY = "name", "shape", "strides", "misalignment", "mapping"
_SLOWER = 2  # than the memory's bandwidth, is a copy that reads element by element


class Copy(NamedTuple):
    """`out` may have more of K than `source`, and gets zeros there."""

    source: View
    out: View

    @property
    def room(self) -> View:
        """The memory of `out`."""
        return View.dense(self.out.name, self.out.dtype, (max(map(operator.mul, self.out.shape, self.out.strides)),))

    def launch(self, target: Backend) -> Launch:
        source, out = (x.mT if self.out.strides[-1] > 1 else x for x in self)
        return padding_launch(source, out, target)


def copy_of(view: View, shape: tuple[int, int], by_rows: bool, line: int) -> Copy:
    """A batch axis along which the operand is broadcast stays so."""
    rows, cols = shape if by_rows else shape[::-1]
    batch = tuple(size if stride else 1 for size, stride in zip(view.shape[:-2], view.strides, strict=False))
    dense = View.dense(
        f"{view.name}, repacked", view.dtype, (*batch, rows, round_up(cols, line // view.dtype.itemsize))
    )
    dense = dense._replace(shape=(*batch, rows, cols)).broadcast((*view.shape[:-2], rows, cols))
    return Copy(view, view._replace(**{x: getattr(dense if by_rows else dense.mT, x) for x in _GEOMETRY}))


def _choices(problem: Problem, target: Backend) -> list[dict[str, Copy]]:
    """Block messages need whole words of K, and serve only if both operands have them. Box copies need neither."""
    (m, n, k), size = problem.sizes, min(problem.a.dtype.itemsize, problem.b.dtype.itemsize)
    blocks, line = not target.copies_boxes, 2 * _LINE if target.copies_boxes else _LINE
    depth = round_up(k, _LINE // size) if blocks and not problem.weights and (k * size % 4 or k * size < _LINE) else k
    wanted = {"a": copy_of(problem.a, (m, depth), True, line)}
    if not problem.weights:
        wanted["b"] = copy_of(problem.b, (depth, n), blocks and n * size % 4 == 0 and n * size >= _LINE, line)
    needed = {role: x for role, x in wanted.items() if depth > k or target.wants_copy(x.source, role)}

    def is_possible(copies: dict[str, Copy]) -> bool:
        allowed = problem.copyable == VIEWS or all(x.source.mapping is None for x in copies.values())
        fits = 0 < sum(x.room.nbytes for x in copies.values()) <= MOST_COPIED
        return allowed and fits and not any(target.wants_copy(x.out, role) for role, x in copies.items())

    singles = [] if blocks or len(needed) < 2 else [{role: x} for role, x in needed.items()]
    return list(filter(is_possible, [*singles, needed]))


def constants_of(machine: Machine) -> Constants:
    return machine.constants or store.constants(machine.identity) or machine.target.nominal.constants(machine.pace)


def _copying_seconds(rooms: Collection[View], machine: Machine) -> float:
    constants = constants_of(machine)
    launch, slower = (constants.launch / 2, 1) if machine.target.habits.permutes else (constants.launch, _SLOWER)
    return sum(launch + 2 * x.nbytes * slower / constants.bandwidth for x in rooms)


def seconds(problem: Problem, rooms: Collection[View], machine: Machine) -> float:
    """Of a product, and of the copies to or from these temporary arrays, by the cost model."""
    return _copying_seconds(rooms, machine) + kernels.best_configuration(problem, {}, machine).seconds


def _is_cheaper(after: float, before: float) -> bool:
    return after < before


def repacked(problem: Problem, machine: Machine) -> tuple[Problem, tuple[Copy, ...]]:
    """The product that is launched, and the copies before it. Tune keys take no part, so they all meet the same."""
    target = machine.target
    barred = (
        problem.copyable == NOTHING
        or problem.no_scratch
        or problem.is_complex
        or problem.filtered
        or (problem.groups is not None and target.copies_boxes)  # these stay one launch
        or min(problem.sizes) <= 8
    )
    if not (target.habits.repacks and target.has_blocks) or barred or not (choices := _choices(problem, target)):
        return problem, ()
    best: tuple[Problem, tuple[Copy, ...]] = problem, ()
    least = seconds(problem, (), machine)
    for copies in choices:
        views: Any = {role: x.out for role, x in copies.items()}
        rooms = [x.room for x in copies.values()]
        if not _is_cheaper(_copying_seconds(rooms, machine), least):
            continue
        cost = seconds(after := replace(problem, **views), rooms, machine)
        if _is_cheaper(cost, least):
            best, least = (after, tuple(copies.values())), cost
    return best
