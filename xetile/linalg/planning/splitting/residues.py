"""Planning a float64 or complex128 product from int8 residues. `group/residues.py` has the kernels' side."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from xetile.base.dtypes import float32, float64, int8, int32
from xetile.core import Buffer, Launch, Machine, Size, Stride, View, cdiv, round_up
from xetile.epilogue.operation import Formula, Step
from xetile.group import residues
from xetile.group.complex import Conjugated, Rotated
from xetile.group.dispatch import Grid
from xetile.group.flags import Raising, UnlessFlag, set_flag
from xetile.group.residues import MODULI, PER_WORD, ROWS
from xetile.linalg import surfaces, traversal
from xetile.linalg.planning import kernels
from xetile.linalg.planning.loaders import plain_writer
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
from xetile.tuning.config import Config

_LINE = 128  # bytes, to which the rows of the result's residues are padded
_REDUCED = Formula("residue", residues.residue, exact=True)
_FALLS_SHORT = Formula("falls short", lambda x, down, across: (x < down + across).astype(int32))
_TABLES = [View.dense(name, int32, (len(MODULI), 1, 1)) for name in ("the moduli", "their reciprocals")]


class _Side(NamedTuple):
    """The temporaries of A, or of B turned."""

    planes: View  # with an axis for the moduli
    leading: View
    scales: View
    needs: View


def _first_plane(x: View) -> View:
    return x.take([*range(len(x.shape) - 3), -2, -1])


def _words(x: View) -> Any:
    strides = *(stride // PER_WORD for stride in x.strides[:-1]), 1
    return surfaces.matrix(View(x.name, int32, (*x.shape[:-1], x.shape[-1] // PER_WORD), strides))


def _narrow(a: View, b: View, out: View, formula: Formula, *arguments: View) -> Problem:
    step = Step(formula.name, formula, tuple(x.broadcast(out.shape) for x in arguments))
    return Problem(a, b.mT, out, (step,), int32, int32, flag=0).simplified()


class Residues(Method):
    deepest, launch_count, checking = residues.DEEPEST, 10, 1 / len(MODULI)

    @property
    def way(self) -> str:
        return f"{len(MODULI)} products of int8 residues"

    def _side(self, place: int) -> _Side:
        x, rows = (self.problem.a, self.problem.b)[place], real_sizes(self.problem)[place]

        def array(what: str, dtype: Any, *sides: int) -> View:
            dense = View.dense(f"{x.name}, {what}", dtype, (*own_batch(x), *sides))
            return dense.broadcast((*x.shape[:-2], *sides))

        return _Side(
            array("residues", int8, len(MODULI), rows, self.depth),
            array("leading bits", int8, rows, self.depth),
            array("scales", float64, rows, 1),
            array("needs", float32, rows, 1),
        )

    def _results(self, name: str, *planes: int) -> View:
        (m, n, _), batch = real_sizes(self.problem), self.problem.batch + planes
        return View.dense(name, int8, (*batch, m, round_up(n, _LINE)))._replace(shape=(*batch, m, n))

    _planes = property(lambda self: self._results("the result's residues", len(MODULI)))
    _verdicts = property(lambda self: self._results("the elements in doubt"))

    @property
    def arrays(self) -> list[View]:
        return [*self._side(0), *self._side(1), self._planes, self._verdicts, *_TABLES]

    @property
    def product(self) -> Problem:
        return _narrow(self._side(0).planes, self._side(1).planes, self._planes, _REDUCED, *_TABLES)

    def moved(self) -> int:
        """The operands are read twice."""
        operands = sum(memory_of(self._side(place).leading).nbytes for place in (0, 1))
        return int(operands * (2 * 8 + len(MODULI) + 3) + self._verdicts.nbytes * (len(MODULI) + 2 + 8))

    def start(self) -> list[Launch]:
        tables = tuple(Buffer(x.name, x.dtype) for x in _TABLES)
        return [Launch(set_flag, (FLAG_WORD,), self.target, 1), Launch(residues.list_moduli, tables, self.target, 1)]

    def _operand(self, place: int, span: range) -> list[Launch]:
        """B turned is the rotation of its own conjugate."""
        problem, side, target = self.problem, self._side(place), self.target
        source = elements(problem.b.mT if place else problem.a, problem.is_complex)
        source = Rotated(Conjugated(source)) if place and problem.is_complex else source
        batch, rows = own_batch(side.leading), real_sizes(problem)[place]
        source, shift = stretch_of(source, rows, span, 1), Size(residues.leading_shift(len(span)))
        scales, blocks = surfaces.matrix(side.scales), cdiv(rows, ROWS)
        grid = Grid(tuple(map(Size, (1, 1)[len(batch) :] + batch)), (Size(rows), Size(len(span))), (ROWS, 1))
        arguments = source, scales, surfaces.matrix(side.needs), FLAG_WORD, shift, grid, Size(blocks)
        stride = Stride(side.planes.strides[-3] // PER_WORD)
        writer = residues.Residues(_words(_first_plane(side.planes)), stride, _words(side.leading), scales, shift)
        return [
            Launch(residues.measure, arguments, target, math.prod(batch) * blocks),
            traversal.copy_launch(source, writer, (*batch, rows, self.depth), target, (ROWS, PER_WORD * target.width)),
        ]

    def _check(self, machine: Machine) -> list[Launch]:
        (left, right), verdicts, target = map(self._side, (0, 1)), self._verdicts, self.target
        bound = _narrow(left.leading, right.leading, verdicts, _FALLS_SHORT, left.needs, right.needs.mT)
        piece = 8, 2 * target.width
        return [
            kernels.launch_of(bound, kernels.best_configuration(bound, {}, machine), machine),
            traversal.copy_launch(surfaces.matrix(verdicts), Raising(FLAG_WORD), verdicts.shape, target, piece),
        ]

    def _recombination(self) -> Launch:
        planes, target = self._planes, self.target
        scales = map(surfaces.matrix, (self._side(0).scales, self._side(1).scales.mT))
        source = residues.Recombined(surfaces.matrix(_first_plane(planes)), Stride(planes.strides[-3]), *scales)
        writer = UnlessFlag(plain_writer(replace(self.problem, precision=""), target), FLAG_WORD)
        return traversal.copy_launch(source, writer, self._verdicts.shape, target, (2, target.width))

    def stretch(self, span: range, config: Config, machine: Machine) -> Stretch:
        before = [*self._operand(0, span), *self._operand(1, span), *self._check(machine)]
        return Stretch(before, kernels.launch_of(self.product, config, machine), [self._recombination()])
