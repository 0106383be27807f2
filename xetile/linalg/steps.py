"""From alpha, beta and a caller's epilogue to the steps of a problem."""

import numbers
from typing import Any

import numpy as np

from xetile.epilogue import scaling
from xetile.epilogue.operation import Operand, Operation, Position, Step, working_type
from xetile.hardware import dtypes
from xetile.hardware.dtypes import DType
from xetile.linalg.execution import Data
from xetile.linalg.problem import POSITIONS
from xetile.runtime.arguments import Number
from xetile.runtime.views import View


def operations(epilogue: Any) -> tuple[Operation, ...]:
    items = tuple(epilogue) if isinstance(epilogue, list | tuple) else () if epilogue is None else (epilogue,)
    for index, item in enumerate(items):
        if not isinstance(item, Operation):
            mend = (
                "call it, as in ep.relu(), or wrap your own function in ep.apply"
                if callable(item)
                else "use those of xetile.epilogue"
            )
            raise TypeError(f"epilogue[{index}] is a {type(item).__name__}, not an operation; {mend}")
    return items


class Steps:
    """Collects the steps of one call, and puts their arrays and numbers into its data."""

    def __init__(self, data: Data, shape: tuple[int, ...], dtype: DType, acc: DType) -> None:
        self.data, self.shape, self.is_complex = data, shape, dtype.kind == "c"
        self.type = acc  # of the tiles after the steps so far
        self.steps = [Step("any", scaling.TRUTH)] if dtype == dtypes.bool_ else []

    def _number(self, name: str, value: Any, exact: bool) -> Number:
        """Integer sums stay exact beside a whole number that their type holds."""
        if isinstance(value, np.uint64):  # a seed
            self.data.values[name] = int(value)
            return Number(name, dtypes.uint64)
        whole = (
            exact and self.type.kind == "i" and abs(value) < 2 ** (8 * self.type.itemsize - 1) and value == int(value)
        )
        self.data.values[name] = int(value) if whole else float(value)
        return Number(name, self.type if whole else dtypes.float64 if self.type.itemsize == 8 else dtypes.float32)

    def _factor(self, name: str, value: Any) -> tuple[Number, ...]:
        if not isinstance(value, numbers.Number | np.bool_ | dtypes.bfloat16.type):
            raise TypeError(f"{name} is a {type(value).__name__}; use a Python number, or ep.scale for an array")
        if isinstance(value, int) and value.bit_length() > 1023:
            raise ValueError(f"{name} is too large for any floating-point type; use a smaller number")
        number: Any = value
        if not (imaginary := complex(number).imag):
            return (
                self._number(name, int(number) if isinstance(number, int | np.integer) else complex(number).real, True),
            )
        if not self.is_complex:
            raise TypeError(f"{name} is complex, but the product is not; make an operand complex or pass out_dtype")
        return self._number(name, complex(number).real, False), self._number(f"{name} i", imaginary, False)

    def _view(self, name: str, operand: Operand, argument: str) -> View:
        if operand.written:
            view = self.data.add_output(name, operand.array, self.shape, argument)
        else:
            view = self.data.add(name, operand.array, argument)
        given = view.shape
        if operand.by_row:
            view = view.take([*range(len(given)), None])
        if not view.broadcasts_to(self.shape):
            hint = "" if len(self.shape) < 2 else f", such as ({self.shape[-2 if operand.by_row else -1]},)"
            raise ValueError(
                f"{argument} has shape {given}, which does not broadcast to the result's {self.shape}; use a shape that does{hint}"
            )
        if view.dtype.kind == "c" and not self.is_complex:
            raise TypeError(f"{argument} is {view.dtype}, but the product is real; pass its real part")
        return view

    def scale(self, alpha: Any, c: Any, beta: Any) -> None:
        """Real floats always take alpha, so that a new value compiles nothing. A beta of 0 never reads `c`."""
        factor = self._factor("alpha", alpha)
        if alpha != 1 or (self.type.kind == "f" and not self.is_complex):
            self._add(Step("alpha", scaling.ALPHA, factor))
        if c is not None:
            view, factor = self._view("c", Operand("c", c), "c"), self._factor("beta", beta)
            if beta != 0:
                self._add(Step("beta * c", scaling.BETA, (view, *factor)))

    def append(self, index: int, operation: Operation) -> None:
        where = f"epilogue[{index}], {operation!r}"
        if self.is_complex and operation.formula is not scaling.ADD:
            raise TypeError(f"{where}, needs a real product; a complex one takes only bias and residual")
        arguments: list[Any] = []
        written = []
        for place, x in enumerate(operation.arguments):
            name = f"epilogue {index} {place}"
            if isinstance(x, Operand):
                arguments.append(self._view(name, x, f"{where}: {x.argument}"))
                written += [name] * x.written
            elif isinstance(x, Position):
                arguments.append(View.dense(POSITIONS, dtypes.int64, self.shape))
            else:
                arguments.append(self._number(name, x, operation.formula.exact))
        self._add(Step(operation.label, operation.formula, tuple(arguments), tuple(written)))

    def _add(self, step: Step) -> None:
        read = (x for x in step.arguments if x.name not in step.written)
        self.type = working_type(self.type, step.formula, (dtypes.real_part(x.dtype) for x in read))
        self.steps.append(step)

    def finish(self, dtype: DType) -> tuple[Step, ...]:
        """With the conversion to a result of `dtype`, where a plain cast is not the one wanted."""
        if dtype.kind in "iu" and self.type.kind == "f":
            self.steps.append(Step(f"round to {dtype}", scaling.rounding_to(dtype)))
        return tuple(self.steps)
