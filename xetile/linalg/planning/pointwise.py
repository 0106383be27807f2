"""Products that use each element so seldom that a main loop's tiles would be nearly empty."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from xetile.base.dtypes import DType
from xetile.core import COL_MAJOR, SIZE_LIMIT, Launch, Machine, View, layout_of, round_up
from xetile.epilogue.scaling import ALPHA
from xetile.linalg.planning.kernels import is_universal
from xetile.linalg.pointwise import batches, elementwise
from xetile.linalg.pointwise.elementwise import Term, conjugating
from xetile.linalg.pointwise.modes import Labelled
from xetile.linalg.pointwise.operators import Operator
from xetile.linalg.pointwise.reduction import Reduction
from xetile.linalg.problem import Problem

FEWEST = 1024  # products that repay a kernel for their sizes
_MOST_MULTIPLICATIONS = 128  # in a lane
_OUTER = 64  # of an outer product's shorter side, that fills registers
_SHORT, _SMALL = 16, 32  # sides of a lane's product, and of a sub-group's


class Pointwise(NamedTuple):
    launch: Launch
    reason: str


def _alpha(problem: Problem) -> tuple[Any, ...]:
    return tuple(x for step in problem.steps if step.formula is ALPHA for x in step.arguments)


def _is_bare(problem: Problem) -> bool:
    """Whether it is only sums of products of its operands' elements as they lie, and perhaps a real factor."""
    views = problem.a, problem.b, problem.out
    is_changed = any(x.rounded is not None or x.tf32 or x.operation != "set" for x in views)
    factors = [x.dtype for x in _alpha(problem)]
    has_epilogue = len(problem.steps) != len(factors) or factors not in ([], [problem.acc])
    is_special = problem.tf32 or problem.filtered or problem.precision or problem.is_copied or problem.has_triangle
    is_alike = all((x.dtype.kind == "c") == problem.is_complex for x in views) and problem.dtype.kind != "b"
    largest = max(math.prod(problem.out.shape), problem.sizes[2])
    is_within = all(problem.a.shape + problem.b.shape) and largest <= SIZE_LIMIT // 2
    return is_alike and is_within and problem.is_turnable and not (is_changed or has_epilogue or is_special)


def _sum_type(problem: Problem) -> DType:
    return problem.dtype if problem.is_complex else problem.acc


def _batched(problem: Problem, axis: int) -> tuple[View, View, View]:
    """A, B and the result, with this axis as the batch's last. It may be that of M."""
    rank = len(problem.batch)
    others = [other for other in range(rank) if other != axis]
    if axis < rank:
        a, b, out = (x.take([*others, axis, -2, -1]) for x in (problem.a, problem.b, problem.out))
        return a, b, out
    a, out = (x.take([*others, -2, None, -1]) for x in (problem.a, problem.out))
    return a, problem.b.take([*others, None, -2, -1]).broadcast((*a.shape[:-2], *problem.b.shape[-2:])), out


def _in_lanes(problem: Problem, machine: Machine) -> Pointwise | None:
    lengths = problem.out.shape[:-1]
    if problem.is_mapped or max(lengths) < FEWEST:
        return None
    a, b, out = _batched(problem, lengths.index(max(lengths)))
    (m, k), n, parts = a.shape[-2:], b.shape[-1], 2 if problem.is_complex else 1
    words = (m * k + k * n * bool(b.strides[-3]) + m * n) * parts * problem.acc.itemsize // 4
    is_tiny = m * k * n * parts**2 <= _MOST_MULTIPLICATIONS and max(m, n, k / 2) * parts <= _SHORT
    is_scattered = any(0 < abs(outer) < abs(x.strides[-3]) for x in (a, out) for outer in x.strides[:-3])
    if not is_tiny or words > machine.target.habits.lane_words or is_scattered:
        return None
    launch = batches.in_lanes(a, b, out, problem.acc, _alpha(problem), machine.target)
    return Pointwise(launch, "the matrices are tiny, so each lane takes one")


def _in_sub_groups(problem: Problem, machine: Machine) -> Pointwise | None:
    if problem.is_complex or problem.is_mapped or max(problem.batch, default=0) < FEWEST or max(problem.sizes) > _SMALL:
        return None
    problem = problem.transposed() if layout_of(problem.out) == COL_MAJOR else problem
    target, (m, n, k) = machine.target, problem.sizes
    a, b, out = _batched(problem, problem.batch.index(max(problem.batch)))
    tiles = (m, k, a.dtype), (k, n, b.dtype), (m, n, problem.acc)
    size = sum(round_up(rows, 8) * round_up(cols, target.width) * dtype.itemsize for rows, cols, dtype in tiles)
    is_interleaved = any(0 < abs(x.strides[-3]) < abs(step) for x in (a, out) for step in x.strides[-2:])
    if is_interleaved or (size > target.register_bytes // 2 and not target.habits.broadcasts):
        return None
    launch = batches.in_sub_groups(a, b, out, problem.acc, _alpha(problem), target)
    return Pointwise(launch, "the matrices are small, so each sub-group takes one at a time")


def _elementwise(problem: Problem, machine: Machine) -> Pointwise:
    factors = (x.broadcast(problem.out.shape) for x in (problem.a, problem.b))
    terms = [Term(x, conjugating(x)) for x in factors] + [Term(scale=(x,)) for x in _alpha(problem)]
    operators = [Operator.MUL] * (len(terms) - 1)
    launch = elementwise.launch_of(terms, operators, problem.out, _sum_type(problem), machine.target)
    return Pointwise(launch, "K is 1, so elements are only multiplied")


def _reduction(problem: Problem, machine: Machine) -> Pointwise:
    """N is 1."""
    batch, a, b = range(len(problem.batch)), problem.a, problem.b.mT.broadcast(problem.a.shape)
    a, b = (b, a) if a.repeats and not b.repeats else (a, b)
    first, second = (Labelled(x, (*batch, "m", "k")) for x in (a, b))
    out = Labelled(problem.out.take([*batch, -2]), (*batch, "m"))
    reduction = Reduction(first, out, _sum_type(problem), conjugating(a), alpha=_alpha(problem), factor=second)
    (launch, *after), partials = reduction.launches(machine)
    launch = replace(launch, after=tuple(after), temporaries=partials)
    return Pointwise(launch, "each element is used once, so the products are summed as they are read")


def planned(problem: Problem, machine: Machine) -> Pointwise | None:
    """For a settled problem. None leaves it to a main loop."""
    if min(problem.sizes) > _SMALL or not _is_bare(problem) or is_universal(problem, machine.target):
        return None
    problem = problem.transposed() if problem.sizes[1] > problem.sizes[0] else problem
    m, n, k = problem.sizes
    if k == n == 1:
        return (m > 1 and _in_lanes(problem, machine)) or _elementwise(problem, machine)
    if k == 1 and n >= _OUTER and problem.out.dtype.itemsize >= 4 and not machine.target.habits.broadcasts:
        return _elementwise(problem, machine)
    if m == n == 1:
        return (k < _SHORT + (machine.target.lanes > 1) and _in_lanes(problem, machine)) or _reduction(problem, machine)
    if problem.is_complex and n == 1 and k >= _SHORT and problem.a.strides[-1] == 1:
        return _reduction(problem, machine)
    if machine.target.habits.broadcasts and k > 1:  # That is cheaper than transposing the matrices into lanes.
        return _in_sub_groups(problem, machine) or _in_lanes(problem, machine)
    return _in_lanes(problem, machine) or _in_sub_groups(problem, machine)
