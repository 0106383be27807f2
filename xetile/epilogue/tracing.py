"""Turns a user's function into a formula, by calling it on symbols and noting what it does.

The notes, not the function, name the kernel, and each number in them is a run-time argument. So two functions that
differ only in their numbers share a kernel, and none of the user's text reaches generated code.
"""

import functools
import numbers
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from xetile import tile
from xetile.base import dtypes
from xetile.compiler.context import emitter
from xetile.epilogue.complex_ufuncs import Element, evaluate
from xetile.epilogue.operation import ComplexNumber, Formula, Operand
from xetile.epilogue.ufuncs import ALIASES, REAL, SHORT, TWO_RESULTS

_MAX_STEPS, _MAX_ARGUMENTS, _MAX_BRANCHES, _MAX_POWER = 1000, 100, 32, 16
_DEFERRED_STEPS = 48  # a tile's recipes are followed by recursion, so they are emitted after so many
_LONG_STEPS = 16  # what a function counts as that is a formula of its own
NUMBERS = numbers.Real, np.bool_, dtypes.bfloat16.type


_SUPPORTED = (
    "It may use arithmetic, comparisons, `if`, NumPy's exp, cos and other element-wise functions of floats, where and "
    "clip. Pass arrays as operands: ep.apply(lambda x, y: x * y, array)."
)


def _clip(x: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    for limit, bounds in (np.maximum, (a_min, min)), (np.minimum, (a_max, max)):
        x = functools.reduce(limit, [bound for bound in bounds if bound is not None], x)
    return x


def _round(x: Any, decimals: int = 0) -> Any:
    unit = 10.0 ** abs(decimals)
    return np.rint(x * unit) / unit if decimals > 0 else np.rint(x / unit) * unit if decimals else np.rint(x)


_FUNCTIONS: dict[Any, Callable[..., Any]] = {np.clip: _clip, np.round: _round, np.around: _round, np.fix: np.trunc}
_NOTED = {np.where: 3, np.real: 1, np.imag: 1, np.angle: 1}  # each with the count of its arguments


class _Term(np.lib.mixins.NDArrayOperatorsMixin):
    """An element of the product, or something computed from one."""

    real, imag = property(np.real), property(np.imag)
    __round__ = _round

    def __init__(self, trace: "_Trace", place: int) -> None:
        self.trace, self.place = trace, place

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        name = ALIASES.get(ufunc.__name__, ufunc.__name__)
        if method != "__call__" or options.keys() - {"out"}:
            raise TypeError(f"{ufunc.__name__} is supported only as a plain call")
        if name in ("power", "square", "positive"):
            return self.trace.power(inputs[0], inputs[1] if name == "power" else 2 if name == "square" else 1)
        if name in TWO_RESULTS:
            return tuple(self.trace.note(part, *inputs) for part in TWO_RESULTS[name])
        if name not in REAL:
            raise TypeError(f"{ufunc.__name__} is not supported")
        return self.trace.note(name, *inputs)

    def __array_function__(self, function: Any, _types: Any, args: Any, options: Any) -> Any:
        if function in _FUNCTIONS:
            return _FUNCTIONS[function](*args, **options)
        if _NOTED.get(function) == len(args) and not options:
            return self.trace.note(function.__name__, *args)
        raise TypeError(f"{function.__name__} is not supported")

    def conjugate(self) -> "_Term":
        return self.trace.note("conjugate", self)

    conj = conjugate

    def __bool__(self) -> bool:
        return self.trace.decide(self)

    def __float__(self) -> float:
        raise TypeError("the element is known only on the device, so the `math` module and `float` cannot take it")


class _Trace:
    def __init__(self) -> None:
        self.notes: list[tuple[Any, ...]] = [("x",)]
        self.arguments: list[Any] = []
        self._answers: list[bool] = []
        self._questions: list[_Term] = []
        self._branches = 0

    def _append(self, *note: Any) -> _Term:
        if len(self.notes) >= _MAX_STEPS or len(self.arguments) > _MAX_ARGUMENTS:
            raise TypeError(f"it has more than {_MAX_STEPS} operations or {_MAX_ARGUMENTS} numbers and arrays")
        self.notes.append(note)
        return _Term(self, len(self.notes) - 1)

    def term(self, value: Any) -> _Term:
        if isinstance(value, _Term) and value.trace is self:
            return value
        if isinstance(value, NUMBERS):
            value = float(value)
        elif isinstance(value, complex | np.complexfloating):
            value = ComplexNumber(f"its {value}", complex(value))
        elif not isinstance(value, Operand | ComplexNumber | tile.Scalar):
            raise TypeError(f"a {type(value).__name__} is neither a number nor computed from its arguments")
        self.arguments.append(value)
        return self._append("argument", len(self.arguments) - 1)

    def note(self, name: str, *inputs: Any) -> _Term:
        return self._append(name, *(self.term(x).place for x in inputs))

    def power(self, base: Any, exponent: Any) -> _Term:
        if type(exponent) is int and 0 < exponent <= _MAX_POWER:
            return functools.reduce(functools.partial(self.note, "multiply"), [self.term(base)] * exponent)
        return self.note("power", base, exponent)

    def decide(self, condition: _Term) -> bool:
        self._questions.append(condition)
        if len(self._questions) > len(self._answers):
            self._answers.append(True)
            if (branches := self._branches + 1) > _MAX_BRANCHES:
                raise TypeError(f"it branches on the element more than {_MAX_BRANCHES} times")
            self._branches = branches
        return self._answers[len(self._questions) - 1]

    def explore(self, call: Callable[[], Any], given: list[bool]) -> _Term:
        """Follows each way through the function's branches, and selects among their results."""
        answers = self._answers = given.copy()
        questions = self._questions = []
        result = self.term(call())
        for at in reversed(range(len(given), len(questions))):
            result = self.note("where", questions[at], result, self.explore(call, [*answers[:at], False]))
        return result


def _replay(notes: Sequence[tuple[Any, ...]], last: int, x: Element, *arguments: Element) -> Any:
    values: list[Any] = [x]
    dtype = (x[0] if isinstance(x, tuple) else x).dtype
    depths = [0]
    for name, *inputs in notes[1:]:
        value = arguments[inputs[0]] if name == "argument" else evaluate(name, *(values[at] for at in inputs))
        parts = [part.astype(dtype) for part in (value if isinstance(value, tuple) else [value])]
        values.append(tuple(parts) if isinstance(value, tuple) else parts[0])
        steps = 1 if name in SHORT and not isinstance(x, tuple) else _LONG_STEPS
        depths.append(0 if name == "argument" else steps + max(depths[at] for at in inputs))
        if depths[-1] >= _DEFERRED_STEPS:
            for part in (part for part in parts if isinstance(part, tile.Tile)):
                emitter().touch(part)
            depths[-1] = 0
    return values[last]


def _location(function: Callable[..., Any], error: Exception) -> str:
    """The innermost line in the function's own file: not one of a library that it called."""
    ours = __file__, str(np.__path__[0])
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(ours)]
    frames = [frame for frame in frames if frame.filename == frames[0].filename]
    if not frames and (code := getattr(function, "__code__", None)):
        frames = [traceback.FrameSummary(code.co_filename, code.co_firstlineno, "")]
    return f' File "{frames[-1].filename}", line {frames[-1].lineno}: {frames[-1].line}\n' if frames else ""


def trace(function: Callable[..., Any], operands: Sequence[Any]) -> tuple[Formula, tuple[Any, ...]]:
    """The formula for `function(x, *operands)`, and its arguments."""
    notes = _Trace()
    try:
        terms = _Term(notes, 0), *map(notes.term, operands)
        last = notes.explore(lambda: function(*terms), []).place
    except Exception as error:
        place = _location(function, error)
        raise TypeError(f"ep.apply cannot compile this function: {error}\n{place}{_SUPPORTED}") from None
    replay = functools.partial(_replay, notes.notes, last)
    return Formula(f"apply {notes.notes} {last}", replay, complex_form=replay), tuple(notes.arguments)
