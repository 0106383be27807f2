"""Planning a float32 or complex64 product from bfloat16 parts. `group/parts.py` has the kernels' side."""

from dataclasses import replace
from typing import Any

from xetile.base import dtypes
from xetile.core import COL_MAJOR, Backend, Buffer, Launch, Machine, View, layout_of
from xetile.group.complex import Rotated
from xetile.group.flags import set_flag
from xetile.group.operands import Loader
from xetile.group.parts import TERMS, Splitting
from xetile.linalg import surfaces, traversal
from xetile.linalg.planning import kernels
from xetile.linalg.planning.repacking import copy_of
from xetile.linalg.planning.splitting.blocks import real_sizes
from xetile.linalg.planning.splitting.method import (
    FLAG_WORD,
    Method,
    Stretch,
    elements,
    memory_of,
    own_batch,
    stretch_of,
)
from xetile.linalg.problem import Problem
from xetile.linalg.weights.formats import ODD
from xetile.tuning.config import Config

_LINE = 128  # bytes, to which the parts' rows are padded


def splitting_launch(source: Loader, out: View, count: int, axis: int, flag: Any, target: Backend) -> Launch:
    """Into row-major matrices of so many parts, with K along this axis."""
    shape = [*own_batch(out), *out.shape[-2:]]
    shape[axis - 2] //= count
    writer = Splitting(surfaces.matrix(out), count, axis, flag)
    return traversal.copy_launch(source, writer, tuple(shape), target, (8, 2 * target.width))


class Parts(Method):
    launch_count = 3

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
    def arrays(self) -> list[View]:
        """An operand's parts lie in its own order, unless 2D block messages would rather have rows."""
        problem, found = self.problem, []
        (m, n, _), depth = real_sizes(problem), self.depth * self._count
        for x, shape in [(problem.a, (m, depth)), (problem.b, (depth, n))][: 1 if problem.weights else 2]:
            by_rows = self.target.block_2d or problem.is_complex or layout_of(x) != COL_MAJOR
            found.append(copy_of(View(x.name, dtypes.bfloat16, x.shape, x.strides), shape, by_rows, _LINE).out)
        return found

    @property
    def product(self) -> Problem:
        problem = self.problem
        a, b = self.arrays + ([problem.weights.parts_of(problem.b)] if problem.weights else [])
        return replace(problem, a=a, b=b, terms=self._terms, precision="", weights=None, flag=0)

    def moved(self) -> int:
        sources = zip(self.arrays, (self.problem.a, self.problem.b), strict=False)
        gathers = ((memory_of(parts).nbytes, 1 + (x.mapping is not None)) for parts, x in sources)
        return sum(slower * size * (self._count + 2) // self._count for size, slower in gathers)

    def start(self) -> list[Launch]:
        known = Buffer(self.problem.b.name + ODD, dtypes.int32) if self.problem.weights else None
        return [Launch(set_flag, (FLAG_WORD, known), self.target, 1)]

    def stretch(self, span: range, config: Config, machine: Machine) -> Stretch:
        problem, before = self.problem, []
        for place, (x, out) in enumerate(zip((problem.a, problem.b), self.arrays, strict=False)):
            is_turned = out.strides[-1] > 1
            axis, source = int(place == is_turned), elements(x.mT if is_turned else x, problem.is_complex)
            source = Rotated(source) if place and problem.is_complex else source
            source = stretch_of(source, real_sizes(problem)[place], span, axis)
            out = out.mT if is_turned else out
            before.append(splitting_launch(source, out, self._count, axis, FLAG_WORD, self.target))
        return Stretch(before, kernels.launch_of(self.product, config, machine), [])
