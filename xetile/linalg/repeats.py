"""A quick way through for a call that differs from an earlier one only in the contents of its arrays and numbers."""

from collections.abc import Callable
from typing import Any, NamedTuple

from xetile.core import ALIGNMENT, Launcher, Number, Operands, Tensor, View
from xetile.core.calls import note_write
from xetile.core.tensor import ALL_MARKS, CONJUGATED
from xetile.epilogue.operation import Operand, Operation, Position
from xetile.layout.maps import IndexMap
from xetile.layout.views import TensorView
from xetile.linalg import execution
from xetile.linalg.problem import Problem
from xetile.linalg.weights.classes import Weights
from xetile.runtime.adoption import adopt, adopt_in_place, adopters
from xetile.tuning import store

_OPERANDS = "a", "b", "x1", "x2"


class _Known(NamedTuple):
    launcher: Launcher
    operands: tuple[str, str]
    out: View
    space: str  # of a new result


def _is_launched_as_its_buffer(index: IndexMap) -> bool:
    return not (index.start if index.is_strided else index.tables)


def _traits(name: str, x: Any, values: dict[str, Any]) -> Any:
    """All that the checks and the plan see of an argument, which goes into `values`."""
    if (adopter := adopters.get(kind := type(x))) is None:
        if kind is float or kind is int:
            values[name] = x
            return x == 0, x == 1, kind is int and x.bit_length() > 1023
        if kind is Position:
            return x
        if kind is TensorView and name in _OPERANDS and _is_launched_as_its_buffer(x.descriptor._map):
            return x.descriptor, x.coherence, _traits(name, adopt_in_place(x.buffer, name), values)
        if kind is Operand and not x.written:
            return x.by_row, _traits(name, x.array, values)
        if isinstance(x, Weights):
            values |= x._named(name)
            return x._traits
    array: Any = adopter(x, name) if adopter else adopt(x, name, ALL_MARKS)
    if array.marks and (array.marks != CONJUGATED or name not in _OPERANDS):
        raise ValueError("only the long way copies an array, or gives its sign to a number")
    values[name] = array
    return array.shape, array.strides, array.dtype, array.pointer % ALIGNMENT, array.device, array.space, array.marks


def _signature(arguments: dict[str, Any], epilogue: Any, options: Any, values: dict[str, Any]) -> Any:
    """None for a call that must take the long way, which also reports its mistakes. It starts with the device."""
    if options is None or type(epilogue) not in (list, tuple, Operation):
        return None
    try:
        key = [x if x is None else _traits(name, x, values) for name, x in arguments.items()]
        for index, operation in enumerate([epilogue] if type(epilogue) is Operation else epilogue):
            if type(operation) is not Operation:
                return None
            parts = [_traits(f"epilogue {index} {place}", x, values) for place, x in enumerate(operation.arguments)]
            key.append((operation.formula.name, operation.result, *parts))
        device = next(iter(values.values())).device
        return device, device.machine, options, store.recent_stamp(), *key
    except (AttributeError, RuntimeError, StopIteration, TypeError, ValueError):
        return None


def _is_free(values: dict[str, Any], operands: tuple[str, str]) -> bool:
    arrays = {name: x for name, x in values.items() if type(x) is Tensor}
    return arrays["out"].writable and Operands(values, arrays).clashes("out", operands) is None


def known(problem: Problem, launcher: Launcher | None, out: View, space: str) -> _Known | None:
    """None if the next call needs checks of its own, as it does to tell whether its numbers are whole."""
    numbers = any(isinstance(x, Number) for step in problem.steps for x in step.arguments)
    if launcher is None or (numbers and problem.dtype.kind in "biu"):
        return None
    return _Known(launcher, (problem.a.name, problem.b.name), out, space)


def either(arguments: dict[str, Any], epilogue: Any, options: Any, long_way: Callable[[], tuple[Any, Any]]) -> Any:
    """`arguments` are named as the launch names them. `options` is the rest, or None if that is not hashable.

    The long way gives the result, and what is `known` from it.
    """
    values: dict[str, Any] = {}
    key, out = _signature(arguments, epilogue, options, values), arguments["out"]
    device = key and key[0]
    found = key and device.known.get(key)
    if found and (out is None or _is_free(values, found.operands)):
        if out is None:
            values["out"], out = device.new(found.out, found.space)
            found.launcher(values)
            return out
        note_write(values["out"])
        found.launcher(values)
        return device.returned(out)
    result, found = long_way()
    if key and found:
        device.remember(key, found)
    return result


def run(
    arguments: dict[str, Any],
    epilogue: Any,
    options: Any,
    describe: Callable[[], execution.Call],
    execute: Callable[..., Launcher | None] = execution.run,
) -> Any:
    """As `either`, for a product."""

    def long_way() -> tuple[Any, _Known | None]:
        problem, tune, data = describe()
        launcher = execute(problem, tune, data)
        return data.result(arguments["out"]), known(problem, launcher, problem.out, data.space)

    return either(arguments, epilogue, options, long_way)
