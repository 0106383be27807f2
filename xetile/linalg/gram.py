"""Gram matrices: the product of a matrix and its own transpose, of which one triangle is enough."""

from xetile.base import dtypes
from xetile.core import Operands, cdiv
from xetile.core.calls import start_together
from xetile.epilogue.scaling import ALPHA
from xetile.kernels import mirror
from xetile.linalg.planning.schedule import Schedule
from xetile.linalg.problem import Problem


def _is_hermitian(problem: Problem) -> bool:
    return problem.a.conjugate != problem.b.conjugate


def is_gram(problem: Problem, data: Operands) -> bool:
    """Whether B is the very memory of A, turned, and nothing after the product spoils the symmetry."""
    a, b, out = problem.a, problem.b, problem.out
    if len(a.shape) < 2 or a.shape[-2] < 2 or b != a.mT._replace(name=b.name, conjugate=b.conjugate):
        return False
    is_plain = not (problem.weights or problem.first or problem.groups or a.mapping or out.mapping)
    factors = 1 if _is_hermitian(problem) else 2  # the parts of alpha
    is_scaled = all(step.formula is ALPHA and len(step.arguments) <= factors for step in problem.steps)
    is_whole = all(a.strides[:-2]) and all(out.shape) and out.operation == "set" and problem.dtype != dtypes.bool_
    return is_plain and is_scaled and is_whole and start_together(data.arrays[a.name], data.arrays[b.name])


def complete(schedule: Schedule, data: Operands) -> None:
    """Fills in the triangle that the launch has left out."""
    problem, x = schedule.problem, data.arrays["out"]
    if not problem.has_triangle:
        return
    shape, strides = x.shape, x.strides
    if schedule.config.transposed != schedule.flipped:
        strides = (*strides[:-2], strides[-1], strides[-2])
    if x.dtype.kind == "c":
        shape, strides = (2, *shape), (1, *(2 * stride for stride in strides))
    grid = *shape[:-2], *[cdiv(shape[-1], mirror.SIDE)] * 2
    mirror.mirror[grid](x.restrided(shape, strides, dtypes.real_part(x.dtype)), _is_hermitian(problem))
