"""A quick way through for a call that differs from an earlier one only in the contents of its arrays and numbers."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import dpnp

from xetile.epilogue.operation import Operand, Operation, Position
from xetile.layout.maps import IndexMap
from xetile.layout.views import TensorView
from xetile.linalg import execution
from xetile.linalg.execution import Request
from xetile.linalg.weights import Weights
from xetile.runtime import launch
from xetile.runtime.arguments import Number
from xetile.runtime.array import Array, wrap
from xetile.runtime.data import Data, fresh
from xetile.runtime.views import ALIGNMENT, View

_REMEMBERED = 1024
_OPERANDS = "a", "b", "x1", "x2"


class _Known(NamedTuple):
    launcher: launch.Launcher
    operands: tuple[str, str]
    out: View
    place: tuple[Any, str]  # the queue and the kind of memory of a new result


def _is_launched_as_its_buffer(index: IndexMap) -> bool:
    return not (index.start if index.is_strided else index.tables)


def _traits(name: str, x: Any, values: dict[str, Any]) -> Any:
    """All that the checks and the plan see of an argument, which goes into `values`."""
    kind = type(x)
    if kind is float or kind is int:
        values[name] = x
        return x == 0, x == 1, kind is int and x.bit_length() > 1023
    if kind is dpnp.ndarray or kind is Array:
        array = values[name] = (x if kind is dpnp.ndarray else x.bits).get_array()
        return (
            kind,
            array.shape,
            array.strides,
            array.dtype,
            array._pointer % ALIGNMENT,
            array.sycl_queue,
            array.usm_type,
        )
    if x is None or kind is Position:
        return x
    if kind is TensorView and name in _OPERANDS and _is_launched_as_its_buffer(x.descriptor._map):
        return x.descriptor, x.coherence, _traits(name, x.buffer, values)
    if kind is Operand and not x.written:
        return x.by_row, _traits(name, x.array, values)
    if isinstance(x, Weights):
        return x._format, *(_traits(name + part, array, values) for part, array in x._parts.items())
    raise LookupError(name)


class Shortcuts:
    def __init__(self) -> None:
        self._known: dict[Any, _Known] = {}

    def run(
        self,
        arguments: dict[str, Any],
        epilogue: Sequence[Any],
        options: Any,
        describe: Callable[[], tuple[Request, Data]],
    ) -> Any:
        """`arguments` are named as `describe` names them. `options` is the rest, or None if that is not hashable."""
        values: dict[str, Any] = {}
        key, out = self._key(arguments, epilogue, options, values), arguments["out"]
        known = self._known.get(key)
        if known is not None and (out is None or _is_free(values, known.operands)):
            launch.check_process()
            if out is None:
                values["out"] = fresh(known.out, *known.place)
            known.launcher(values)
            return wrap(values["out"], known.out.dtype) if out is None else out
        request, data = describe()
        result, launcher = execution.run(request, data)
        numbers = any(isinstance(x, Number) for step in request.steps for x in step.arguments)
        if key is not None and launcher is not None and not (numbers and request.dtype.kind in "biu"):  # whole, or not?
            if len(self._known) >= _REMEMBERED:
                self._known.clear()
            self._known[key] = _Known(
                launcher, (request.a.name, request.b.name), request.out, (data.queue, result.usm_type)
            )
        return wrap(result, request.out.dtype) if out is None or out is result else out

    @staticmethod
    def _key(arguments: dict[str, Any], epilogue: Sequence[Any], options: Any, values: dict[str, Any]) -> Any:
        if options is None or type(epilogue) not in (list, tuple):
            return None
        try:
            key = [options, execution.environment(), *(_traits(name, x, values) for name, x in arguments.items())]
            for index, operation in enumerate(epilogue):
                if type(operation) is not Operation:
                    return None
                parts = (_traits(f"epilogue {index} {place}", x, values) for place, x in enumerate(operation.arguments))
                key.append((operation.formula.name, operation.result, *parts))
        except LookupError:
            return None
        return tuple(key)


def _is_free(values: dict[str, Any], operands: tuple[str, str]) -> bool:
    arrays = {name: x for name, x in values.items() if type(x) is type(values["out"])}
    return bool(values["out"].flags.writable) and Data(values, arrays).clashes("out", operands) is None
