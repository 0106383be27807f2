"""A call's signature: all that planning may see of its arguments, as a flat tuple.

A reader for each type appends an argument's traits to the key, and its addresses and variables to the call's. An
argument that has no reader makes the call unplannable, so that nothing is ever left out of a key.
"""

import enum
import math
import types
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

from xetile.base import arrays
from xetile.base.arrays import CONJUGATED
from xetile.core.integers import SIZE_LIMIT
from xetile.core.program import FloatVariable, Held, IntVariable, Slot, UnplannableError
from xetile.core.tensor import Spec, Tensor, is_array
from xetile.core.views import ALIGNMENT

# It takes the argument, and the lists of the key, the addresses, their holders and the variables.
Reader = Callable[[Any, list[Any], list[int], list[Any], list[float]], None]
_LONGEST = 512  # items of a list or a tuple
_SELF_CONTAINED = str, bytes, range, enum.Enum, np.dtype, type, types.FunctionType, np.ufunc


class Extents(tuple[int, ...]):
    """Plain integers, which a key takes all at once."""


def _constant(x: Any, key: list[Any], *_: object) -> None:
    key += type(x), x


def _inexact_constant(x: Any, key: list[Any], *_: object) -> None:
    """Its text tells the two zeros apart, and is equal for two NaNs."""
    key += type(x), x if x and x == x and type(x) is float else repr(x)


def _none(x: None, key: list[Any], *_: object) -> None:
    key.append(None)


def _int_variable(x: int, key: list[Any], addresses: list[int], held: list[Any], numbers: list[float]) -> None:
    size = abs(x)
    if size >= 1 << 63:
        raise UnplannableError
    key += IntVariable, x == 0, x == 1, x < 0, math.gcd(x, 4), (size > SIZE_LIMIT) + (size >= 1 << 31)
    numbers.append(x)


def _float_variable(x: float, key: list[Any], addresses: list[int], held: list[Any], numbers: list[float]) -> None:
    """An integer product stays exact if its numbers are whole, and fit its sums."""
    key += FloatVariable, x.is_integer() and (x == 0, x == 1, x < 0, abs(x) < 2**31, abs(x) < 2**63)
    numbers.append(x)


def _items(x: Sequence[Any], key: list[Any], addresses: list[int], held: list[Any], numbers: list[float]) -> None:
    if len(x) > _LONGEST or len(key) > 16 * _LONGEST:
        raise UnplannableError
    key += type(x), len(x)
    for item in x:
        readers[type(item)](item, key, addresses, held, numbers)


def _dict(x: dict[Any, Any], key: list[Any], addresses: list[int], held: list[Any], numbers: list[float]) -> None:
    key.append(dict)
    _items([*x, *x.values()], key, addresses, held, numbers)


def _composite(x: Any, key: list[Any], addresses: list[int], held: list[Any], numbers: list[float]) -> None:
    """Its `_split()` gives what is fixed of it, and its parts. `_joined(parts)` gives one with other parts."""
    fixed, parts = x._split()
    key += type(x), fixed, len(parts)
    for part in parts:
        variable_readers[type(part)](part, key, addresses, held, numbers)


def read_array(x: Any, key: list[Any], addresses: list[int], held: list[Any], numbers: list[float]) -> None:
    """Of any library. A runtime may enter a quicker reader for its own."""
    tensor = x if isinstance(x, Tensor) else arrays.as_it_lies(x, "an argument")
    key += tensor.device, tensor.shape, tensor.strides, tensor.dtype, tensor.pointer % ALIGNMENT
    key += tensor.writable, tensor.space, tensor.marks
    addresses.append(tensor.pointer)
    held.append(Held(tensor, x))


def _frozen(x: Any, key: list[Any], *_: object) -> None:
    """A frozen dataclass is a constant, unless it holds an array."""
    addresses: list[int] = []
    key.append(type(x))
    _items([getattr(x, field.name) for field in fields(x)], key, addresses, [], [])
    if addresses:
        raise UnplannableError


def _unreadable(*_: object) -> None:
    raise UnplannableError


def _reader_for(kind: type) -> Reader:
    if hasattr(kind, "_split"):
        return _composite
    if issubclass(kind, Tensor):
        return read_array
    if (runtime := arrays.runtime_of(kind)) is not None:
        return getattr(runtime, "reader_for", lambda _: None)(kind) or read_array
    if issubclass(kind, tuple | list):
        return _items
    if issubclass(kind, float | complex | np.generic):
        return _inexact_constant
    if is_dataclass(kind) and kind.__dataclass_params__.frozen:  # type: ignore[attr-defined]
        return _frozen
    return _constant if issubclass(kind, (int, *_SELF_CONTAINED)) else _unreadable


class _Readers(dict[type, Reader]):
    def __missing__(self, kind: type) -> Reader:
        return self.setdefault(kind, _reader_for(kind))


readers = _Readers({type(None): _none, dict: _dict, Extents: _constant})
variable_readers = _Readers(readers | {int: _int_variable, float: _float_variable})


class Specs:
    """Makes the arguments that an operation is planned with, in the order in which they were read."""

    def __init__(self, held: list[Any], numbers: list[float]) -> None:
        self._held: Iterator[Any] = iter(held)
        self._numbers = enumerate(numbers)
        self.arguments: list[Tensor] = []

    def _spec(self) -> Tensor:
        holder = next(self._held)
        try:
            x: Tensor = holder.tensor if type(holder) is Held else arrays.as_it_lies(holder, "an argument")
        except (TypeError, ValueError):  # The operation will say the same, with the argument's name.
            raise UnplannableError from None
        if x.marks & ~CONJUGATED:
            raise UnplannableError
        spec = Spec(*(getattr(x, field.name) for field in fields(x)))
        spec.owner = Slot(f"argument {len(self.arguments)}", x.pointer, len(self.arguments))
        self.arguments.append(spec)
        return spec

    def of(self, x: Any, is_variable: bool = False) -> Any:
        reader = (variable_readers if is_variable else readers)[type(x)]
        if reader in (_int_variable, _float_variable):
            variable = IntVariable(x) if reader is _int_variable else FloatVariable(x)
            variable.index = next(self._numbers)[0]
            return variable
        if reader is _composite:
            return x._joined([self.of(part, True) for part in x._split()[1]])
        if reader is _dict:
            return dict(zip(self.of(list(x)), self.of(list(x.values())), strict=True))
        if reader is _items:
            items = list(map(self.of, x))
            if all(new is old for new, old in zip(items, x, strict=True)):
                return x
            return type(x)(*items) if hasattr(x, "_fields") else type(x)(items)
        return self._spec() if is_array(x) else x
