"""A contraction as one product: its modes are grouped into a batch, M, N and K, and each operand becomes a view.

The main loop packs straight from those views, so nothing is transposed beforehand, unless a GPU's planner finds that
cheaper.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from xetile.base.dtypes import DType, accumulator
from xetile.core import Backend, Launch, Machine, cdiv
from xetile.epilogue.operation import Step
from xetile.linalg.planning import schedule as planning
from xetile.linalg.pointwise.modes import Digit, Labelled, Mode, extents_of
from xetile.linalg.problem import NATIVE, NOTHING, VIEWS, Problem

_RUNS = 32, 16, 8  # lengths that the fastest mode is cut into, where it must share a block with another
_GATHERS_PER_SCATTER = 3  # that cost as much


def _cut(digit: Digit) -> tuple[list[Digit], Digit]:
    """The outer part, if any, and a short inner one. A long mode is padded if it must be."""
    exact = (run for run in _RUNS if digit.length % run == 0)
    run = next(exact, _RUNS[1] if digit.length > 8 * _RUNS[1] else digit.length)
    if digit.length <= 2 * _RUNS[0] or run == digit.length:
        return [], digit
    return [Digit(digit.mode, cdiv(digit.length, run), run)], Digit(digit.mode, run)


def _ordered(
    modes: list[Mode], first: Labelled, second: Labelled, extents: dict[Mode, int]
) -> tuple[list[Digit], bool]:
    """A group's digits, slowest first; and whether its two tensors each have their fastest mode in it, and differ.

    Registers follow the fastest mode of `first`. That of `second` comes next, so that its cache lines are used up soon.
    """
    if not set(first.by_speed()[:1]) & set(modes):
        first, second = second, first
    order, (rival,) = first.by_speed(modes), second.by_speed()[:1] or [None]
    digits = [Digit(mode, extents[mode]) for mode in order]
    if rival not in order[1:] or first.by_speed()[0] != order[0]:
        return digits[::-1], False
    (outer, inner), next_to_it = _cut(digits[0]), digits[order.index(rival)]
    return [inner, next_to_it, *outer, *(x for x in digits[1:] if x != next_to_it)][::-1], True


def peeled(digits: list[Digit], tensors: tuple[Labelled, ...], least: int) -> int:
    """How many of the slowest digits can be a batch, leaving plain strides along at least `least` elements."""
    count = len(digits) - 1
    while count > 0 and all(
        x.stride(digits[count - 1].mode) == x.stride(digits[count].mode) * digits[count].length for x in tensors
    ):
        count -= 1
    return count if count > 0 and math.prod(digit.length for digit in digits[count:]) >= least else 0


class Grouping(NamedTuple):
    """Each with its slowest digit first."""

    batch: list[Digit]
    m: list[Digit]
    n: list[Digit]
    k: list[Digit]


@dataclass(frozen=True)
class Contraction:
    """`out = steps(sum of a * b)`. The steps' views have the modes of `out`."""

    a: Labelled
    b: Labelled
    out: Labelled
    steps: tuple[Step, ...]
    dtype: DType
    tf32: bool = False
    precision: str = NATIVE

    @property
    def extents(self) -> dict[Mode, int]:
        return extents_of(self.a, self.b, self.out)

    def modes(self) -> tuple[list[Digit], list[Mode], list[Mode], list[Mode]]:
        """The batch, and the modes of M, N and K."""
        a, b, kept, extents = self.a, self.b, self.out.by_speed(), self.extents
        m, n = ([mode for mode in kept if mode in x.modes and mode not in y.modes] for x, y in ((a, b), (b, a)))
        k = [mode for mode, extent in extents.items() if mode not in kept and extent > 1]
        return [Digit(mode, extents[mode]) for mode in kept[::-1] if mode not in m + n], m, n, k

    def grouped(self, by: Grouping) -> Problem:
        def grouped(x: Labelled, rows: list[Digit], cols: list[Digit]) -> Any:
            return x.grouped([*([digit] for digit in by.batch), rows, cols], self.extents)

        steps = (x.with_views(lambda view: grouped(Labelled(view, self.out.modes), by.m, by.n)) for x in self.steps)
        views = grouped(self.a, by.m, by.k), grouped(self.b, by.k, by.n), grouped(self.out, by.m, by.n)
        types = self.dtype, accumulator(self.dtype), self.tf32
        return Problem(*views, tuple(steps), *types, copyable=VIEWS, precision=self.precision)

    def problem(self, target: Backend) -> Problem:
        a, b, out, extents = self.a, self.b, self.out, self.extents
        if self.dtype.kind == "c" and set(out.by_speed()[:1]) & (set(a.modes) - set(b.modes)):
            a, b = b, a  # complex results are written along N
        (batch, m, n, k), sides = (own := replace(self, a=a, b=b)).modes(), []
        for modes, x in (m, a), (n, b):
            digits, tangled = _ordered(
                modes, *((x, out) if x.size > _GATHERS_PER_SCATTER * out.size else (out, x)), extents
            )
            count = 0 if tangled else peeled(digits, (x, out), target.habits.least_side)
            batch += digits[:count]
            sides.append(digits[count:])
        depth = _ordered(k, *((a, b) if a.size >= b.size else (b, a)), own.extents)[0]
        return own.grouped(Grouping(batch, sides[0], sides[1], depth))

    def candidates(self, machine: Machine) -> Iterator[Launch]:
        """The likeliest to be fastest first, and then those that need ever less scratch memory, down to none."""
        problem = planning.settle(replace(self.problem(machine.target), copyable=NOTHING), {}, machine)
        tunes: list[dict[str, Any]] = planning.choices(problem, {}, machine)
        whole = {"dispatch_policy": "default"}
        tunes += [whole | tune for tune in machine.target.habits.leaner_tunes]
        for each, tune in *((problem, tune) for tune in tunes), (replace(problem, no_scratch=True), whole):
            launch = planning.modelled(each, tune, machine).launch
            assert launch is not None, "a contraction is not empty"
            yield launch
