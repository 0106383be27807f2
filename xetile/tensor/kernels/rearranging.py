"""A contraction whose tensors are first, or afterwards, copied to plain matrices, which a copy engine can move."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from xetile.core import STRIDED, Backend, Launch, Machine, View, layout_of, round_up
from xetile.linalg import copies
from xetile.linalg.planning import pointwise, repacking
from xetile.linalg.planning import schedule as planning
from xetile.linalg.pointwise.modes import Digit, Labelled, Mode
from xetile.linalg.problem import ARRAYS, NATIVE, NOTHING, Problem
from xetile.tensor.kernels.contraction import Contraction, Grouping, peeled

_LEAST, _MOST = 1 << 16, 2 << 30  # elements of the largest tensor, and bytes of the copies
_JUDGED = 6  # of the groupings that copy the least
_RUN, _LINE = 16, 128  # bytes


class _Way(NamedTuple):
    problem: Problem
    twins: dict[str, Labelled]  # by the role of the tensor that each stands for

    @property
    def rooms(self) -> dict[str, View]:
        """The memory of each twin."""
        views = {role: x.view for role, x in self.twins.items()}
        return {role: View.dense(x.name, x.dtype, (x.shape[0] * x.strides[0],)) for role, x in views.items()}

    @property
    def size(self) -> int:
        return sum(x.nbytes for x in self.rooms.values())


def _groupings(whole: Contraction, least: int) -> Iterator[Grouping]:
    """A group has the order of one of its two tensors. Its slowest modes may join the batch."""
    batch, m, n, k = whole.modes()

    def ordered(modes: list[Mode], x: Labelled) -> list[Digit]:
        return [Digit(mode, whole.extents[mode]) for mode in x.by_speed(modes)[::-1]]

    def splits(modes: list[Mode], *pair: Labelled) -> set[tuple[tuple[Digit, ...], int]]:
        orders = [(ordered(modes, x), x) for x in pair]
        return {(tuple(y), count) for y, x in orders for count in (0, peeled(y, (x,), least), peeled(y, pair, least))}

    down, across = (sorted(splits(modes, x, whole.out), key=str) for modes, x in ((m, whole.a), (n, whole.b)))
    for (rows, i), (cols, j), x in itertools.product(down, across, (whole.a, whole.b)):
        yield Grouping([*batch, *rows[:i], *cols[:j]], list(rows[i:]), list(cols[j:]), ordered(k, x))


def _twin(x: Labelled, outer: list[Digit], inner: list[Digit]) -> Labelled:
    """With aligned rows of the `inner` modes. It has a first axis of length 1, whose stride is its size."""
    outer, inner = ([digit for digit in part if digit.mode in x.modes] for part in (outer, inner))
    size, lengths = x.view.dtype.itemsize, [[digit.length for digit in part] for part in (outer, inner)]
    pitch = round_up(cols := math.prod(lengths[1]), (_LINE if cols * size > 4 * _LINE else _RUN) // size)
    strides = View.dense("", x.view.dtype, (1, *lengths[0], pitch)).strides[:-1]
    strides += View.dense("", x.view.dtype, tuple(lengths[1])).strides
    view = View(f"{x.view.name}, rearranged", x.view.dtype, (1, *lengths[0], *lengths[1]), strides)
    return Labelled(view._replace(conjugate=x.view.conjugate), (None, *(digit.mode for digit in outer + inner)))


def _misfits(problem: Problem, target: Backend, copies_out: bool) -> list[str]:
    """The real copies of a complex product can be made from matrices that lie either way."""

    def is_misfit(role: str) -> bool:
        x = getattr(problem, role)
        if role == "out" or problem.is_complex:
            return x.mapping is not None or layout_of(x) == STRIDED
        return target.wants_copy(x, role)

    return list(filter(is_misfit, ("a", "b", "out")[: 2 + copies_out]))


def _ways(whole: Contraction, target: Backend, copies_out: bool) -> Iterator[_Way]:
    copyable = ARRAYS if whole.dtype.kind == "c" else NOTHING  # a complex product still needs its real copies
    for by in _groupings(whole, target.habits.least_side):
        along_m = any(digit.mode == whole.out.by_speed()[0] for digit in by.m)
        sides = {"a": (by.m, by.k), "b": (by.n, by.k), "out": (by.n, by.m) if along_m else (by.m, by.n)}
        twins = {
            role: _twin(getattr(whole, role), by.batch + sides[role][0], sides[role][1])
            for role in _misfits(whole.grouped(by), target, copies_out)
        }
        way = _Way(replace(replace(whole, **twins).grouped(by), copyable=copyable), twins)  # type: ignore[arg-type]
        if not _misfits(way.problem, target, copies_out) and way.size <= _MOST:
            yield way


def launch_of(whole: Contraction, machine: Machine, copies_out: bool = True) -> Launch | None:
    """The product, with the copies around it; None if the contraction does better as it is.

    With `copies_out`, the result may be made in a copy too, and so the steps must read no array.
    """
    target, tensors = machine.target, (whole.a, whole.b, whole.out)
    plain = all(x.view._replace(conjugate=False) == View(*x.view[:5]) and x.view.dtype.kind != "b" for x in tensors)
    if not (target.habits.permutes and plain and max(x.size for x in tensors) >= _LEAST and whole.out.size > 1):
        return None
    direct = whole.problem(target)
    if not _misfits(direct, target, copies_out) or pointwise.planned(planning.settle(direct, {}, machine), machine):
        return None

    def seconds(way: _Way) -> float:
        return repacking.seconds(
            planning.settle(replace(way.problem, precision=NATIVE), {}, machine), way.rooms.values(), machine
        )

    ways = sorted({x.problem: x for x in _ways(whole, target, copies_out)}.values(), key=lambda way: way.size)[:_JUDGED]
    if not (best := min(ways + [_Way(direct, {})] * (not direct.is_mapped), key=seconds, default=None)):
        return None
    launch = planning.schedule(best.problem, {}, machine).launch
    assert launch is not None, "a contraction is not empty"
    for role, twin in best.twins.items():
        views = [x._replace(conjugate=False) for x in (getattr(whole, role).over(twin.modes, twin.extents), twin.view)]
        launch = replace(launch, temporaries=(*launch.temporaries, best.rooms[role]), frugal=None)
        if role == "out":
            launch = replace(launch, after=(*launch.after, copies.launch_of(views[1], views[0], target)))
        else:
            launch = replace(launch, before=(copies.launch_of(views[0], views[1], target), *launch.before))
    return launch
