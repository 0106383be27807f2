"""From an operation on dense tensors to its launches, within a limit on their workspace. It needs no device."""

import itertools
import math
from dataclasses import dataclass, replace

from xetile.base import dtypes
from xetile.base.dtypes import DType
from xetile.core import Launch, Machine, Number, View, round_up
from xetile.epilogue.operation import Step
from xetile.epilogue.scaling import ALPHA, BETA
from xetile.linalg.planning.schedule import schedule
from xetile.linalg.pointwise import elementwise
from xetile.linalg.pointwise.elementwise import Term
from xetile.linalg.pointwise.modes import Labelled, extents_of
from xetile.linalg.pointwise.operators import Operator
from xetile.linalg.pointwise.reduction import ALIGNMENT, Reduction
from xetile.tensor.enums import Compute
from xetile.tensor.kernels import rearranging
from xetile.tensor.kernels.contraction import Contraction
from xetile.tensor.plans.operations import Operand, OperationDescriptor

_ROUNDED = {Compute.F16: dtypes.float16, Compute.BF16: dtypes.bfloat16, Compute.F32: dtypes.float32}


def _scratch(launch: Launch) -> int:
    return max([launch.scratch, *map(_scratch, launch.before + launch.after)])


@dataclass(frozen=True)
class Recipe:
    """The workspace starts with the `arrays` that the launches pass on, and then has their scratch memory."""

    launches: list[Launch]
    arrays: tuple[View, ...] = ()

    @classmethod
    def of(cls, launch: Launch) -> "Recipe":
        return cls([replace(launch, temporaries=(), frugal=None)], launch.temporaries)

    @property
    def starts(self) -> list[int]:
        """Of each array, and then of the scratch memory."""
        return [0, *itertools.accumulate(round_up(x.nbytes, ALIGNMENT) for x in self.arrays)]

    @property
    def size(self) -> int:
        return self.starts[-1] + max(map(_scratch, self.launches), default=0)


def least_workspace(operation: OperationDescriptor) -> int:
    return Recipe([], (operation._pairing()[3].descriptor._view,)).size if operation.kind == "contract_trinary" else 0


@dataclass(frozen=True)
class Call:
    """An execution without its data. A scalar has no parts if it is zero, one if it is real, and else two."""

    operation: OperationDescriptor
    views: tuple[View, ...]  # of the inputs, the addend if there is one, and the result
    parts: tuple[int, ...]
    machine: Machine
    limit: float
    rank: int = 0
    borders: tuple[View, ...] = ()  # of a padded result

    def _scale(self, number: int) -> tuple[Number, ...]:
        return elementwise.scalar_parts(number, self.parts[number], self.operation.scalar_type)

    def _labelled(self, place: int) -> Labelled:
        operands = self.operation._operands
        return Labelled(self.views[place], operands[min(place, len(operands) - 1)].modes)

    def _term(self, place: int, number: int) -> Term:
        """A zero scalar leaves its tensor unread."""
        out, operands = self._labelled(-1), self.operation._operands
        if not self.parts[number]:
            return Term()
        view = self._labelled(place).over(out.modes, extents_of(out))
        return Term(view, operands[place].operator, self._scale(number))

    def _elementwise(self, terms: list[Term], binaries: tuple[Operator, ...], out: View) -> Launch:
        return elementwise.launch_of(terms, binaries, out, self.operation.scalar_type, self.machine.target)

    def recipe(self) -> Recipe:
        operation, out = self.operation, self.views[-1]
        if operation.kind == "permute" or operation.kind.startswith("elementwise"):
            terms = [self._term(place, place) for place in range(len(self.views) - 1)]
            fills = [self._elementwise([Term(scale=self._scale(1))], (), border) for border in self.borders]
            return Recipe([self._elementwise(terms, operation._binaries, out), *fills])
        addend = self._term(len(self.views) - 2, 1)
        if not self.parts[0]:
            return Recipe([self._elementwise([addend], (), out)])
        if operation.kind == "reduce":
            operators = operation._operands[0].operator, operation._binaries[0]
            tensors = self._labelled(0), self._labelled(-1), operation.scalar_type
            reduction = Reduction(*tensors, *operators, self._scale(0), addend if self.parts[1] else None)
            limit = self.limit // ALIGNMENT * ALIGNMENT if self.limit < math.inf else math.inf
            return Recipe(*reduction.launches(self.machine, limit))
        steps = Step("alpha", ALPHA, self._scale(0)), Step("beta * c", BETA, (addend.source, *addend.scale))
        return self._contractions(steps[: 1 + bool(self.parts[1])])

    def _factor(self, x: Operand, view: View | None = None) -> Labelled:
        view = self.views[self.operation._operands.index(x)] if view is None else view
        rounded = _ROUNDED.get(self.operation.compute)
        narrower = rounded is not None and rounded.itemsize < dtypes.real_part(self.operation._widest).itemsize
        conjugate = x.operator is Operator.CONJ and view.dtype.kind == "c"
        return Labelled(view._replace(conjugate=conjugate, rounded=rounded if narrower else None), x.modes)

    def _with_copies(self, contraction: Contraction) -> list[Launch]:
        """The launch that `einsum` would make, if that copies or splits its tensors."""
        free, machine = replace(contraction, precision=""), self.machine
        if not machine.target.habits.repacks:
            return []
        launch = (
            rearranging.launch_of(free, machine, False) or schedule(free.problem(machine.target), {}, machine).launch
        )
        return [launch] if launch and launch.temporaries else []

    def _product(self, a: Labelled, b: Labelled, out: Labelled, steps: tuple[Step, ...], limit: float) -> Recipe:
        dtype: DType = self.operation._widest
        if self.operation.compute is Compute.F32 and dtypes.real_part(dtype) == dtypes.float64:
            dtype = dtypes.complex64 if dtype.kind == "c" else dtypes.float32
        if self.operation.compute is Compute.TF32:
            a, b = (x._replace(view=x.view._replace(tf32=True)) for x in (a, b))
        tf32 = self.operation.compute is Compute.TF32 and dtype.kind != "c"
        contraction = Contraction(a, b, out, steps, dtype, tf32)
        launches = itertools.chain(self._with_copies(contraction), contraction.candidates(self.machine))
        recipes = map(Recipe.of, launches)
        return list(itertools.islice((x for x in recipes if x.size <= limit), self.rank + 1))[-1]

    def _contractions(self, steps: tuple[Step, ...]) -> Recipe:
        out = self._labelled(-1)
        if self.operation.kind == "contract":
            a, b = map(self._factor, self.operation._operands[:2])
            return self._product(a, b, out, steps, self.limit)
        _, x, y, between, third = self.operation._pairing()
        recipe = Recipe([], (view := between.descriptor._view._replace(name=between.name),))
        if (left := self.limit - recipe.size) < 0:
            raise ValueError(
                f"workspace_limit is {self.limit:,}, but the first product takes {recipe.size:,} bytes; allow that"
            )
        first = self._product(self._factor(x), self._factor(y), Labelled(view, between.modes), (), left)
        second = self._product(self._factor(between, view), self._factor(third), out, steps, left - first.starts[-1])
        shared = {x.name: x for x in sorted(first.arrays + second.arrays, key=lambda x: x.nbytes)}
        return Recipe(first.launches + second.launches, (view, *shared.values()))
