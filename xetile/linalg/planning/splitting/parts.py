"""Planning a product of copies, such as bfloat16 parts. `group/parts.py` has the kernels' side."""

from dataclasses import replace
from typing import Any

from xetile.base import dtypes
from xetile.base.dtypes import DType
from xetile.core import COL_MAJOR, Backend, Buffer, Launch, Machine, View, layout_of
from xetile.group.complex import Rotated
from xetile.group.flags import set_flag
from xetile.group.operands import Loader
from xetile.group.parts import TERMS, Splitting
from xetile.linalg import surfaces, traversal
from xetile.linalg.planning import kernels
from xetile.linalg.planning.splitting.blocks import real_sizes
from xetile.linalg.planning.splitting.method import (
    FLAG_WORD,
    Method,
    Stretch,
    elements,
    filling,
    memory_of,
    own_batch,
    real_copy,
    stretch_of,
)
from xetile.linalg.problem import Problem
from xetile.linalg.weights.formats import ODD
from xetile.tuning.config import Config


def splitting_launch(source: Loader, out: View, count: int, axis: int, flag: Any, target: Backend) -> Launch:
    """Into row-major matrices of so many parts, with K along this axis."""
    shape = [*own_batch(out), *out.shape[-2:]]
    shape[axis - 2] //= count
    writer = Splitting(surfaces.matrix(out), count, axis, flag)
    return traversal.copy_launch(source, writer, tuple(shape), target, (8, 2 * target.width))


class Copies(Method):
    """A complex product from real copies of its operands, which the loops for real matrices can then take."""

    launch_count, falls_back = 2, False

    @property
    def way(self) -> str:
        return "one product of real copies"

    @property
    def _dtype(self) -> DType:
        return self.problem.acc

    @property
    def _count(self) -> int:
        """Of the copy's elements, for each of the real operand's."""
        return 1

    @property
    def arrays(self) -> list[View]:
        """A copy lies in its operand's own order, unless 2D block messages would rather have rows.

        One copy serves as both operands of a real Gram matrix, if they lie as each other's transposes.
        """
        problem, found = self.problem, []
        (m, n, _), depth = real_sizes(problem), self.depth * self._count
        for x, shape in [(problem.a, (m, depth)), (problem.b, (depth, n))][: 1 if problem.weights else 2]:
            by_rows = self.target.block_2d or problem.is_complex or layout_of(x) != COL_MAJOR
            found.append(real_copy(x, self._dtype, shape, by_rows))
        is_shared = problem.is_gram and found[1].mT._replace(name=found[0].name) == found[0]
        return found[:1] if is_shared and not problem.is_complex else found

    @property
    def product(self) -> Problem:
        problem = self.problem
        a, b, *_ = *self.arrays, problem.weights.parts_of(problem.b) if problem.weights else self.arrays[0].mT
        return replace(problem, a=a, b=b, precision="", weights=None, is_rotated=problem.is_complex)

    def moved(self) -> int:
        """An element of a view that strides cannot describe counts twice."""
        each = 1 + self.problem.acc.itemsize / (self._count * self._dtype.itemsize)
        pairs = zip(self.arrays, (self.problem.a, self.problem.b), strict=False)
        return int(sum(memory_of(copy).nbytes * each * (1 + (x.mapping is not None)) for copy, x in pairs))

    def start(self) -> list[Launch]:
        return []

    def _filling(self, source: Loader, out: View, axis: int) -> Launch:
        return filling(source, out, self.target)

    def stretch(self, span: range, config: Config, machine: Machine) -> Stretch:
        problem, before = self.problem, []
        for place, (x, out) in enumerate(zip((problem.a, problem.b), self.arrays, strict=False)):
            is_turned = out.strides[-1] > 1
            axis, source = int(place == is_turned), elements(x.mT if is_turned else x, problem.is_complex)
            source = Rotated(source) if place and problem.is_complex else source
            source = stretch_of(source, real_sizes(problem)[place], span, axis)
            before.append(self._filling(source, out.mT if is_turned else out, axis))
        return Stretch(before, kernels.launch_of(self.product, config, machine), [])


class Parts(Copies):
    launch_count, falls_back = 5, True

    @property
    def _dtype(self) -> DType:
        return dtypes.bfloat16

    @property
    def _terms(self) -> tuple[tuple[int, int], ...]:
        return TERMS[self.problem.precision]

    @property
    def _count(self) -> int:
        return 1 + max(part for part, _ in self._terms)

    @property
    def way(self) -> str:
        return f"{len(self._terms)} products of bfloat16 parts"

    @property
    def product(self) -> Problem:
        return replace(super().product, terms=self._terms, flag=0)

    def start(self) -> list[Launch]:
        known = Buffer(self.problem.b.name + ODD, dtypes.int32) if self.problem.weights else None
        return [Launch(set_flag, (FLAG_WORD, known), self.target, 1)]

    def _filling(self, source: Loader, out: View, axis: int) -> Launch:
        return splitting_launch(source, out, self._count, axis, FLAG_WORD, self.target)
