"""From alpha, beta and a caller's epilogue to the steps of a problem."""

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from xetile.base import dtypes
from xetile.base.arrays import ALL_MARKS, CONJUGATED
from xetile.base.dtypes import DType
from xetile.core import Number, Operands, View
from xetile.core.adoption import adopt, adopt_factor
from xetile.core.program import Variable
from xetile.core.tensor import is_array
from xetile.epilogue import scaling
from xetile.epilogue.operation import ComplexNumber, Formula, Operand, Operation, Position, Step, working_type
from xetile.epilogue.tracing import NUMBERS
from xetile.layout.tensor_map.handle import TensorMap
from xetile.layout.views import TensorView
from xetile.linalg.problem import POSITIONS


def operations(epilogue: Any) -> tuple[Operation, ...]:
    items = tuple(epilogue) if isinstance(epilogue, list | tuple) else () if epilogue is None else (epilogue,)
    for index, item in enumerate(items):
        if not isinstance(item, Operation):
            mend = (
                "call it, as in ep.relu(), or wrap your own function in ep.apply"
                if callable(item)
                else "use those of xetile.epilogue"
            )
            kind = "function" if callable(item) else type(item).__name__
            raise TypeError(f"epilogue[{index}] is a {kind}, not an operation; {mend}")
    return items


def _is_integral(x: Any, acc: DType) -> bool:
    """Whether an argument is an array of integers, or a whole number that sums of type `acc` hold."""
    if isinstance(x, NUMBERS):
        number: Any = x if isinstance(x, int | np.integer) else float(x)
        return bool(abs(number) < 2 ** (8 * acc.itemsize - 1) and number == int(number))
    if isinstance(x, Operand | TensorView | TensorMap):
        return bool(x.dtype.kind in "biu")
    return is_array(x) and adopt(x, "c", ALL_MARKS).dtype.kind in "biu"


def _integer_type(x: Any) -> DType:
    """Of an integral argument. A number that is not negative suits any other."""
    if isinstance(x, NUMBERS):
        return dtypes.int8 if float(x) < 0 else dtypes.uint8
    dtype: DType = x.dtype if isinstance(x, Operand | TensorView | TensorMap) else adopt(x, "c", ALL_MARKS).dtype
    return dtype


def number_type(dtype: DType, acc: DType, result: DType, factors: Sequence[Any], chain: Sequence[Operation]) -> DType:
    """The type of a call's numbers. Integers wrap, so they serve only if all from the sums to the result is whole.

    As in NumPy, a uint64 is compared with a signed integer in floats.
    """
    given = [*factors, *(x for operation in chain for x in operation.arguments)]
    exact = acc.kind == "i" and result.kind in "biu" and all(operation.formula.exact for operation in chain)
    if exact and all(_is_integral(x, acc) for x in given):
        kinds = {dtype, *map(_integer_type, given)}
        if dtypes.uint64 not in kinds or not any(operation.formula.ordered for operation in chain):
            return acc
        return dtypes.uint64 if all(kind.kind in "bu" for kind in kinds) else dtypes.float64
    return dtypes.float64 if acc.itemsize == 8 or result == dtypes.float64 else dtypes.float32


def _complex_formula(operation: Operation, where: str) -> Formula:
    def kind(x: object) -> str:
        if isinstance(x, Operand) and not x.written:
            return "z" if x.dtype.kind == "c" else "r"
        return "w" if isinstance(x, ComplexNumber) else "-"

    if operation.formula.complex_form is None:
        raise TypeError(
            f"{where}, needs a real product, since it has no meaning for complex numbers; "
            "use ep.apply with a function of x.real, x.imag or abs(x)"
        )
    kinds = "".join(map(kind, operation.arguments))
    if operation.formula is scaling.ADD and kinds in "zr":  # an array is loaded as pairs, which add column by column
        return operation.formula
    return operation.formula.on_pairs(kinds)


class Steps:
    """Collects the steps of one call, and puts their arrays and numbers into its data."""

    def __init__(
        self,
        data: Operands,
        shape: tuple[int, ...],
        dtype: DType,
        acc: DType,
        numbers: DType | None = None,
        groups: int | None = None,
    ) -> None:
        """Where the rows come in `groups`, an array that is read may have a first axis for those."""
        self.numbers, self.groups = acc if numbers is None else numbers, groups
        self.data, self.shape, self.is_complex = data, shape, dtype.kind == "c"
        self.type = acc  # of the tiles after the steps so far
        self._written: dict[str, str] = {}  # what the caller knows each array as that a step stores to
        self.steps = [Step("any", scaling.TRUTH)] if dtype == dtypes.bool_ else []

    def _number(self, name: str, value: Any) -> Number:
        if isinstance(value, np.uint64):  # a seed
            self.data.values[name] = int(value)
            return Number(name, dtypes.uint64)
        is_whole = self.numbers.kind in "iu"
        self.data.values[name] = value if isinstance(value, Variable) else int(value) if is_whole else float(value)
        return Number(name, self.numbers)

    def _factor(self, name: str, value: Any) -> tuple[Number, ...]:
        if not isinstance(value, numbers.Number | np.bool_ | dtypes.bfloat16.type):
            raise TypeError(f"{name} is a {type(value).__name__}; use a Python number, or ep.scale for an array")
        if isinstance(value, int) and value.bit_length() > 1023:
            raise ValueError(f"{name} is too large for any floating-point type; use a smaller number")
        if isinstance(value, Variable):
            return (self._number(name, value),)
        number: Any = value
        if not (imaginary := complex(number).imag):
            return (self._number(name, int(number) if isinstance(number, int | np.integer) else complex(number).real),)
        if not self.is_complex:
            raise TypeError(f"{name} is complex, but the product is not; make an operand complex or pass out_dtype")
        return self._number(name, complex(number).real), self._number(f"{name} i", imaginary)

    def _view(self, name: str, operand: Operand, argument: str, by_row: bool = False) -> View:
        if operand.written:
            view = self.data.add_output(name, operand.array, self.shape, argument)
        else:
            view = self.data.add(name, adopt_factor(operand.array, argument, CONJUGATED), argument)
        given = view.shape
        if by_row:
            view = view.take([*range(len(given)), None])
        if not view.broadcasts_to(self.shape if self.groups is None else (self.groups, *self.shape)):
            if by_row and len(self.shape) < 2:
                raise ValueError(f"{argument} is by row, but a result of shape {self.shape} has no rows; drop `by`")
            raise ValueError(
                f"{argument} has shape {given}, which does not broadcast{' by row' * by_row} to the result's "
                f"{self.shape}; use a shape that does, such as {self.shape[-2:-1] if by_row else self.shape[-1:]}"
            )
        if dtypes.real_part(view.dtype) == dtypes.float64 and not self.data.device.machine.target.fp64:
            raise TypeError(f"{argument} needs float64, but this device lacks the fp64 feature; use 32-bit types")
        if view.dtype.kind == "c" and not self.is_complex:
            raise TypeError(f"{argument} is {view.dtype}, but the product is real; pass its real part")
        return view

    def unsign(self) -> None:
        """Sums are kept as signed integers, so unsigned ones move to a type that shows their value."""
        self.type = self.numbers if self.numbers.kind in "fu" else dtypes.int64
        self.steps.append(Step("unsigned", scaling.unsigned_to(self.type)))

    def scale(self, alpha: Any, c: Any, beta: Any) -> None:
        """Real floats always take alpha, so that a new value compiles nothing. A beta of 0 never reads `c`."""
        factor = self._factor("alpha", alpha)
        widens = self.numbers.itemsize > self.type.itemsize
        if alpha != 1 or widens or (self.type.kind == "f" and not self.is_complex):
            self._add(Step("alpha", scaling.ALPHA, factor))
        if c is not None:
            view, factor = self._view("c", Operand("c", c), "c"), self._factor("beta", beta)
            if beta != 0:
                self._add(Step("beta * c", scaling.BETA, (view, *factor)))

    def append(self, index: int, operation: Operation, has_columns: bool) -> None:
        """A product with a vector as `b` has no columns, so its rows are its last axis."""
        where = f"epilogue[{index}], {operation!r}"
        formula = _complex_formula(operation, where) if self.is_complex else operation.formula
        arguments: list[Any] = []
        written = []
        for place, x in enumerate(operation.arguments):
            name = f"epilogue {index} {place}"
            if isinstance(x, Operand):
                arguments.append(self._view(name, x, f"{where}: {x.argument}", x.by_row and has_columns))
                if x.written:
                    written.append(name)
                    self._written[name] = f"{where}: {x.argument}"
            elif isinstance(x, Position):
                dense = View.dense(POSITIONS, dtypes.int64, self.shape)
                arguments.append(dense._replace(strides=x.strides or dense.strides))
            elif isinstance(x, ComplexNumber):
                if not self.is_complex:
                    raise x.refusal(where)
                arguments += self._number(name, x.value.real), self._number(f"{name} i", x.value.imag)
            else:
                arguments.append(self._number(name, x))
        self._add(Step(operation.label, formula, tuple(arguments), tuple(written)))

    def _add(self, step: Step) -> None:
        read = (x for x in step.arguments if x.name not in step.written)
        self.type = working_type(self.type, step.formula, (dtypes.real_part(x.dtype) for x in read))
        self.steps.append(step)

    def finish(self, dtype: DType) -> tuple[Step, ...]:
        """With the conversion to a result of `dtype`, where a plain cast is not the one wanted."""
        for name, argument in self._written.items():
            if self.data.clashes(name, tuple(self.data.arrays)):
                raise ValueError(f"{argument} is stored to, but overlaps another argument; give it memory of its own")
        if self.groups is not None:
            self._add(
                Step(
                    "zero past the groups", scaling.BLANK, (View(POSITIONS, dtypes.int64, (2, 1, 1, 1), (1, 0, 0, 0)),)
                )
            )
        if dtype.kind in "iu" and self.type.kind == "f":
            self.steps.append(Step(f"round to {dtype}", scaling.rounding_to(dtype)))
        return tuple(self.steps)
