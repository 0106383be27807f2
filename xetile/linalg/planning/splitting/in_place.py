"""Native complex products whose larger operand is read as a real matrix where it lies. Only the other is copied."""

from dataclasses import replace
from typing import Any

from xetile.core import Launch, Machine, View
from xetile.group.complex import Conjugated, Joined, Rotated
from xetile.group.operands import Loader
from xetile.linalg import copies, surfaces, traversal
from xetile.linalg.planning import kernels
from xetile.linalg.planning.loaders import plain_writer
from xetile.linalg.planning.splitting.blocks import real_sizes
from xetile.linalg.planning.splitting.method import (
    LINE,
    Method,
    Stretch,
    elements,
    filling,
    memory_of,
    own_batch,
    real_copy,
)
from xetile.linalg.problem import Problem
from xetile.tuning.config import Config


def as_real(x: View) -> Any:
    """With two columns for each of its own, or None if its rows are not contiguous. It may still be conjugated."""
    return surfaces.side_by_side(x._replace(conjugate=False)) if x.mapping is None else None


class InPlace(Method):
    falls_back = cuts_depth = False

    def moved(self) -> int:
        return sum(2 * memory_of(x).nbytes for x in self.arrays)

    def start(self) -> list[Launch]:
        return []


class RotatedCopy(InPlace):
    """A stays, and B is copied as `group/complex.py` has it."""

    launch_count, way = 1, "one product with a real copy"

    @staticmethod
    def suits(problem: Problem) -> bool:
        return as_real(problem.a) is not None

    @property
    def arrays(self) -> list[View]:
        _, n, k = real_sizes(self.problem)
        return [real_copy(self.problem.b, self.problem.acc, (k, n), by_rows=True)]

    @property
    def product(self) -> Problem:
        return replace(self.problem, a=as_real(self.problem.a), b=self.arrays[0], is_rotated=True)

    def stretch(self, span: range, config: Config, machine: Machine) -> Stretch:
        """The conjugate of A needs B's rows times -i in place of i."""
        source = elements(self.problem.b, True)
        source = Conjugated(Rotated(Conjugated(source))) if self.problem.a.conjugate else Rotated(source)
        before = filling(source, self.arrays[0], self.target)
        return Stretch([before], kernels.launch_of(self.product, config, machine), [])


class Halves(InPlace):
    """B stays. The real and the imaginary parts of A are rows of their own, and a last launch joins their products."""

    launch_count, way = 2, "one product of real and imaginary parts"

    @staticmethod
    def suits(problem: Problem) -> bool:
        return as_real(problem.b) is not None and problem.a.mapping is None and problem.a.dtype.kind == "c"

    @property
    def _copies(self) -> list[View]:
        """Of A, unless it can stay too. A copy engine is slow to fetch columns of only a few rows."""
        a, (m, _, k) = self.problem.a, self.problem.sizes
        can_stay = as_real(a.mT) is not None and (m * a.dtype.itemsize >= LINE or self.problem.is_gram)
        return [] if can_stay else [real_copy(a, self.problem.acc, (2 * m, k), by_rows=True)]

    @property
    def _halves(self) -> View:
        m, n, _ = real_sizes(self.problem)
        out = View.dense("the halves' products", self.problem.acc, self.problem.out.shape)
        return real_copy(out, self.problem.acc, (2 * m, n), by_rows=True)

    @property
    def arrays(self) -> list[View]:
        return [*self._copies, self._halves]

    @property
    def product(self) -> Problem:
        problem = self.problem
        a = self._copies[0] if self._copies else as_real(problem.a.mT).mT
        return Problem(a, as_real(problem.b), self._halves, (), problem.acc, problem.acc, is_gram=problem.is_gram)

    def _separating(self, out: View) -> Launch:
        a = surfaces.real_parts(self.problem.a._replace(conjugate=False))
        shape, pitch = (*own_batch(out), a.shape[-2], 2, a.shape[-1]), out.strides[-2]
        source = a._replace(shape=shape, strides=(*a.strides[:-1], 1, a.strides[-1]))
        return copies.launch_of(
            source, out._replace(shape=shape, strides=(*out.strides[:-2], 2 * pitch, pitch, 1)), self.target
        )

    def _half(self, place: int) -> Loader:
        halves = self._halves
        matrix = surfaces.matrix(halves._replace(strides=(*halves.strides[:-2], 2 * halves.strides[-2], 1)))
        base = replace(matrix.base, offset=place * halves.strides[-2] * halves.dtype.itemsize)
        return Conjugated(replace(matrix, base=base)) if self.problem.b.conjugate else replace(matrix, base=base)

    def stretch(self, span: range, config: Config, machine: Machine) -> Stretch:
        problem, target = self.problem, self.target
        before = list(map(self._separating, self._copies))
        joined = Joined(self._half(0), self._half(1), problem.a.conjugate)
        shape = problem.batch + real_sizes(problem)[:2]
        after = traversal.copy_launch(joined, plain_writer(problem, target), shape, target, (4, 2 * target.width))
        return Stretch(before, kernels.launch_of(self.product, config, machine), [after])
