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

_LINE = 128  # columns, to which B and the result's residues are padded
_REDUCED = Formula("residue", residues.residue, exact=True)
_FALLS_SHORT = Formula("falls short", residues.falls_short)
_TABLES = [View.dense(name, int32, (len(MODULI), 1, 1)) for name in residues.TABLES]
_TABLE_WORDS = tuple(Buffer(x.name, x.dtype) for x in _TABLES)


class _Side(NamedTuple):
    """The temporaries of A, or of B turned."""

    planes: View  # with an axis for the moduli
    leading: View
    scales: View
    needs: View


def _words(x: View) -> Any:
    strides = *(stride // PER_WORD for stride in x.strides[:-1]), 1
    return surfaces.matrix(View(x.name, int32, (*x.shape[:-1], x.shape[-1] // PER_WORD), strides))


def _in_words(planes: View) -> tuple[Any, Stride]:
    """The first modulus's matrices, and the words from there to the next one's."""
    return _words(planes.take([*range(len(planes.shape) - 3), -2, -1])), Stride(planes.strides[-3] // PER_WORD)


def _narrow(a: View, b: View, out: View, formula: Formula, *arguments: View) -> Problem:
    step = Step(formula.name, formula, tuple(x.broadcast(out.shape) for x in arguments))
    return Problem(a, b.mT, out, (step,), int32, int32, flag=0).simplified()


class Residues(Method):
    deepest, launch_count, checking = residues.DEEPEST, 10, 1 / len(MODULI)

    @property
    def way(self) -> str:
        return f"{len(MODULI)} products of int8 residues"

    @property
    def _sides(self) -> tuple[int, int]:
        m, n, _ = real_sizes(self.problem)
        return m, round_up(n, _LINE)

    def _side(self, place: int) -> _Side:
        x, rows = (self.problem.a, self.problem.b)[place], self._sides[place]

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
        return View.dense(name, int8, (*self.problem.batch, *planes, *self._sides))

    _planes = property(lambda self: self._results("the result's residues", len(MODULI)))
    _verdicts = property(lambda self: self._results("the elements in doubt"))

    @property
    def arrays(self) -> list[View]:
        return [*self._side(0), *self._side(1), self._planes, self._verdicts, *_TABLES]

    @property
    def product(self) -> Problem:
        return _narrow(self._side(0).planes, self._side(1).planes, self._planes, _REDUCED, *_TABLES[:2])

    def moved(self) -> int:
        """The operands are read twice. So much arithmetic goes with a byte that it counts as one and a half."""
        operands = sum(memory_of(self._side(place).leading).nbytes for place in (0, 1))
        return int(1.5 * (operands * (2 * 8 + len(MODULI) + 3) + self._verdicts.nbytes * (len(MODULI) + 2 + 8)))

    def start(self) -> list[Launch]:
        return [
            Launch(set_flag, (FLAG_WORD,), self.target, 1),
            Launch(residues.list_moduli, _TABLE_WORDS, self.target, 1),
        ]

    def _operand(self, place: int, span: range) -> list[Launch]:
        """B turned is the rotation of its own conjugate."""
        problem, side, target = self.problem, self._side(place), self.target
        source = elements(problem.b.mT if place else problem.a, problem.is_complex)
        source = Rotated(Conjugated(source)) if place and problem.is_complex else source
        source = stretch_of(source, real_sizes(problem)[place], span, 1)
        batch, rows, shift = own_batch(side.leading), self._sides[place], Size(residues.leading_shift(len(span)))
        scales, blocks = surfaces.matrix(side.scales), cdiv(rows, ROWS)
        grid = Grid(tuple(map(Size, (1, 1)[len(batch) :] + batch)), (Size(rows), Size(len(span))), (ROWS, 1))
        arguments = source, scales, surfaces.matrix(side.needs), shift, grid, Size(blocks)
        writer = residues.Residues(
            *_in_words(side.planes), _words(side.leading), scales, shift, _TABLE_WORDS, place == 1
        )
        return [
            Launch(residues.measure, arguments, target, math.prod(batch) * blocks, residues.measuring_team(target)),
            traversal.copy_launch(source, writer, (*batch, rows, self.depth), target, (ROWS, PER_WORD * target.width)),
        ]

    def _check(self, machine: Machine) -> list[Launch]:
        (left, right), verdicts, target = map(self._side, (0, 1)), self._verdicts, self.target
        bound = _narrow(left.leading, right.leading, verdicts, _FALLS_SHORT, left.needs, right.needs.mT)
        words, piece = (*verdicts.shape[:-1], verdicts.shape[-1] // PER_WORD), (8, target.width)
        return [
            kernels.launch_of(bound, kernels.best_configuration(bound, {}, machine), machine),
            traversal.copy_launch(_words(verdicts), Raising(FLAG_WORD), words, target, piece),
        ]

    def _recombination(self) -> Launch:
        shape, target = self.problem.batch + real_sizes(self.problem)[:2], self.target
        scales = map(surfaces.matrix, (self._side(0).scales, self._side(1).scales.mT))
        source = residues.Recombined(*_in_words(self._planes), *scales)
        writer = UnlessFlag(plain_writer(replace(self.problem, precision=""), target), FLAG_WORD)
        return traversal.copy_launch(source, writer, shape, target, (1, PER_WORD * target.width))

    def stretch(self, span: range, config: Config, machine: Machine) -> Stretch:
        before = [x for place in (0, 1) if not self.ready[place] for x in self._operand(place, span)]
        before += self._check(machine)
        return Stretch(before, kernels.launch_of(self.product, config, machine), [self._recombination()])
