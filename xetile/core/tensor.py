"""All that the rooms between the caller and the runtime know of an array."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from xetile.base.arrays import CONJUGATED, NEGATED, adopters
from xetile.base.dtypes import DType
from xetile.core.views import ALIGNMENT, View

_EFFORT = 10_000  # candidates that a search for a shared byte tries


@dataclass(slots=True, eq=False)
class Tensor:
    """Elements in a device's memory. Indexing and reshaping give views of the same memory, by NumPy's rules."""

    pointer: int  # of the first element
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    dtype: DType
    device: Any  # a `Device`
    owner: Any  # keeps the memory alive
    writable: bool = True
    space: str = "device"  # SYCL also has "shared" and "host" memory
    marks: int = 0

    ndim = property(lambda self: len(self.shape))
    size = property(lambda self: math.prod(self.shape))
    itemsize = property(lambda self: self.dtype.itemsize)
    nbytes = property(lambda self: self.size * self.itemsize)
    is_row_major = property(lambda self: self.addresses().flags.c_contiguous)
    is_column_major = property(lambda self: self.addresses().flags.fnc, doc="And not row-major as well.")
    is_dense = property(lambda self: self.addresses().flags.forc)

    def view(self, name: str) -> View:
        view = View(name, self.dtype, self.shape, self.strides, self.pointer % ALIGNMENT)
        return view._replace(conjugate=True) if self.marks & CONJUGATED else view

    def restrided(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any = None, skip: int = 0) -> "Tensor":
        """The memory from `skip` bytes on, seen in another way. Nothing checks its reach."""
        dtype = self.dtype if dtype is None else dtype
        pointer = self.pointer + skip
        return Tensor(pointer, shape, strides, dtype, self.device, self.owner, self.writable, self.space, self.marks)

    def addresses(self) -> np.ndarray[Any, Any]:
        """A NumPy array at the same addresses, which must never be read."""
        size = self.dtype.itemsize
        interface = {"version": 3, "data": (self.pointer or ALIGNMENT, True), "shape": self.shape}
        interface |= {"strides": tuple(stride * size for stride in self.strides), "typestr": f"|V{size}"}
        return np.asarray(SimpleNamespace(__array_interface__=interface))

    def _derived(self, change: Callable[[Any], Any]) -> "Tensor":
        after = change(before := self.addresses())
        strides = tuple(stride // self.dtype.itemsize for stride in after.strides)
        return self.restrided(after.shape, strides, skip=(after.ctypes.data - before.ctypes.data) * bool(after.size))

    def __getitem__(self, key: Any) -> "Tensor":
        """By integers, slices, None and an ellipsis."""
        items = key if isinstance(key, tuple) else (key,)
        return self._derived(lambda x: x[items if ... in items else (*items, ...)])

    def transpose(self, *axes: int) -> "Tensor":
        return self._derived(lambda x: x.transpose(*axes))

    def broadcast_to(self, shape: tuple[int, ...]) -> "Tensor":
        return self._derived(lambda x: np.broadcast_to(x, shape))

    def reshape(self, *shape: int) -> "Tensor":
        """Of a row-major tensor."""
        return self.restrided(shape, View.dense("", self.dtype, shape).strides)

    @property
    def byte_bounds(self) -> tuple[int, int]:
        low = high = 0
        for extent, stride in zip(self.shape, self.strides, strict=True):
            if not extent:
                return self.pointer, self.pointer
            low, high = (low + (extent - 1) * stride, high) if stride < 0 else (low, high + (extent - 1) * stride)
        return self.pointer + low * self.dtype.itemsize, self.pointer + (high + 1) * self.dtype.itemsize

    def may_overlap(self, other: "Tensor") -> bool:
        """False if the two surely share no byte."""
        (low, high), (start, end) = self.byte_bounds, other.byte_bounds
        return low < end and start < high and np.may_share_memory(self.addresses(), other.addresses(), _EFFORT)


class Spec(Tensor):
    """Stands for a caller's array while its call is planned."""

    __slots__ = ()


adopters[Tensor] = lambda x, _: x
adopters[Spec] = lambda x, _: x.restrided(x.shape, x.strides)


def is_array(x: Any) -> bool:
    """Of any library."""
    return isinstance(x, Tensor) or hasattr(type(x), "__dlpack__")


def sign_of(*factors: object) -> int:
    """Gives -1 if an odd number of these are tensors that are marked as negated, and otherwise 1."""
    return -1 if sum(isinstance(x, Tensor) and bool(x.marks & NEGATED) for x in factors) % 2 else 1
