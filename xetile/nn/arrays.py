"""The checks and the results that the layers share."""

import functools
import math
import numbers
from collections.abc import Sequence
from typing import Any

from xetile import layout
from xetile.base import dtypes
from xetile.base.dtypes import DType
from xetile.core import Operands, Tensor, View
from xetile.core.adoption import adopt
from xetile.linalg import copies
from xetile.linalg.integers import Integers, integers
from xetile.linalg.matmul import can_cast


class Arrays:
    """A call's arrays, all on one device. `given` has each as a `Tensor`, or None, in the order of the arguments."""

    def __init__(self, floats: bool = True, /, **named: Any) -> None:
        self._data = Operands()
        self.given: list[Any] = [None if x is None else self.add(name, x, floats) for name, x in named.items()]
        if self.given[0] is None:
            raise TypeError(f"{next(iter(named))} is None; pass an array")
        self.target, self.cores = (machine := self._data.device.machine).target, machine.cores
        self._outs: dict[int, tuple[Any, Tensor]] = {}  # by the id of a result, the caller's array for it

    def add(self, name: str, x: Any, floats: bool = False) -> Tensor:
        self._data.add(name, tensor := adopt(x, name))
        if floats and not dtypes.is_float(tensor.dtype):
            raise TypeError(f"{name} is {tensor.dtype}; use a floating type, such as float32 or bfloat16")
        if tensor.dtype == dtypes.float64 and not self._data.device.machine.target.fp64:
            raise TypeError(f"{name} is float64, but this device lacks the fp64 feature; use 32-bit types")
        return tensor

    def integers(self, name: str, x: Any, shape: Sequence[int | str]) -> tuple[Tensor | None, Integers | None]:
        """An optional array of them, which a list may stand for, and the same for `check_known`."""
        if x is None:
            return None, None
        given = integers(self._data.device, x, name)
        self.add(name, given.tensor)
        self.expect(name, shape)
        return given.tensor, given

    def expect(self, name: str, shape: Sequence[int | str], optional: bool = False) -> tuple[int, ...]:
        """The array's shape. An axis that `shape` gives by name may have any length."""
        if name not in self._data.arrays:
            if optional:
                return ()
            raise TypeError(f"{name} is None; pass an array")
        given = self._data.arrays[name].shape
        if len(given) != len(shape) or any(isinstance(n, int) and n != m for n, m in zip(shape, given, strict=True)):
            raise ValueError(f"{name} has shape {given}; it must have shape ({', '.join(map(str, shape))})")
        return given

    def check_written(self, *names: str) -> None:
        """Of arrays that a kernel updates in place, where they are given."""
        for name in filter(self._data.arrays.__contains__, names):
            self._data.add_output(name, self._data.arrays[name], None)
            if other := self._data.clashes(name, tuple(self._data.arrays)):
                raise ValueError(f"{name} is written to, but overlaps {other}; give it memory of its own")

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Tensor:
        self._data.device.check_type(dtype, "out_dtype")
        return self._data.device.empty(View.dense("", dtype, shape), self._data.space)

    def result(self, shape: tuple[int, ...], dtype: DType, out: Any, argument: str = "out") -> Tensor:
        """Where the kernels write a result: `out` itself, if it is row-major and apart from all the other arrays."""
        if out is None:
            return self.empty(shape, dtype)
        view = self._data.add_output(argument, given := adopt(out, argument), shape)
        if not can_cast(dtype, view.dtype, "same_kind"):
            raise TypeError(f"{argument} is {view.dtype}, which cannot hold a {dtype} result; use a type of that kind")
        if any(given.may_overlap(other) for _, other in self._outs.values()):
            raise ValueError(f"{argument} overlaps another result; give each an array of its own")
        usable = (
            view.dtype == dtype and given.is_row_major and not self._data.clashes(argument, tuple(self._data.arrays))
        )
        self._outs[id(x := given if usable else self.empty(shape, dtype))] = out, given
        return x

    def results(self, kinds: Sequence[tuple[tuple[int, ...], DType]], out: Any) -> list[Tensor]:
        """Several, of these shapes and types. `out` is None, or has an array or None for each."""
        if out is not None and not (isinstance(out, tuple | list) and len(out) == len(kinds)):
            raise TypeError(
                f"out is a {type(out).__name__}; give a tuple with an array or None for each of {len(kinds)} results"
            )
        return [self.result(*kind, out and out[at], f"out[{at}]") for at, kind in enumerate(kinds)]

    def wrap(self, x: Tensor) -> Any:
        """A result as the caller gets it: in its `out`, or as a new array of the caller's kind."""
        if id(x) not in self._outs:
            return self._data.device.result(x)
        out, given = self._outs[id(x)]
        if given is not x:
            copies.copy(x.view("x"), given.view("out"), {"x": x, "out": given}, self._data.device)
        return given.device.returned(out)


def common_type(*arrays: Any) -> DType:
    dtype: DType = functools.reduce(dtypes.promote, (x.dtype for x in arrays if x is not None))
    return dtype


def real(value: Any, argument: str) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not abs(value) < 1e38:  # type: ignore[operator]
        raise ValueError(f"{argument} is {value!r}; use a finite real number")
    return float(value)


def is_scaled_first(scale: float) -> bool:
    """Whether a softmax must scale its scores before it finds their greatest. Otherwise the exponential does."""
    return not scale > 1e-30


@functools.lru_cache(maxsize=256)
def _merges(shape: tuple[int, ...], axis: int) -> tuple[list[layout.Transform], list[list[int]], list[list[int]]]:
    others = [number for number in range(len(shape)) if number != axis]
    rows = (
        layout.make_merge_transform([shape[number] for number in others]) if others else layout.make_insert_transform(1)
    )
    return [rows, layout.make_pass_through_transform(shape[axis])], [others, [axis]], [[0], [1]]


def as_rows(x: Any, axis: int = -1) -> Any:
    """A matrix whose rows run along `axis`, with no copy."""
    if axis % x.ndim == x.ndim - 1 and (x.ndim == 2 or x.is_row_major or not x.size):
        return x if x.ndim == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    return layout.transform_tensor_view(layout.make_tensor_view(x), *_merges(x.shape, axis % x.ndim))
