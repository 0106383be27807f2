"""The geometry of an array, apart from its memory."""

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from xetile.hardware.dtypes import DType
from xetile.layout.maps import IndexMap

ALIGNMENT = 64
_EFFORT = 10_000  # candidates that a search for a shared byte tries


class View(NamedTuple):
    name: str  # under which a launch is given the memory
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    misalignment: int = 0  # of the first element, in bytes
    mapping: IndexMap | None = None  # where strides cannot say it all; they then tell only which axes lie together
    operation: str = "set"  # of a write
    hints: Any = None
    conjugate: bool = False
    rounded: DType | None = None  # a narrower type that the elements are read as
    tf32: bool = False  # or they are rounded to tf32
    promotion: int = 0  # the least bytes of a row that a prefetch brings to the second-level cache

    @classmethod
    def of(cls, name: str, array: Any, dtype: DType) -> "View":
        return cls(name, dtype, array.shape, array.strides, array._pointer % ALIGNMENT)

    @classmethod
    def dense(cls, name: str, dtype: DType, shape: tuple[int, ...], order: str = "C") -> "View":
        sides = (shape[axis + 1 :] if order == "C" else shape[:axis] for axis in range(len(shape)))
        return cls(name, dtype, shape, tuple(map(math.prod, sides)))

    def mapped(self, index: IndexMap) -> "View":
        strides = tuple(index.typical_stride(axis) for axis in range(len(index.lengths)))
        return self._replace(shape=index.lengths, strides=strides, mapping=index)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def read_as(self) -> DType:
        return self.dtype if self.rounded is None else self.rounded

    @property
    def map(self) -> IndexMap:
        return self.mapping or IndexMap.strided(self.shape, self.strides)

    def through(self, index: IndexMap) -> "View":
        """The same memory under another map, as plain strides if it can be."""
        if self.operation == "set" and index.is_strided and not index.start:
            return self._replace(shape=index.lengths, strides=index.steps, mapping=None)
        return self.mapped(index)

    def take(self, axes: Sequence[int | None]) -> "View":
        """These axes in this order. None is a new axis of length 1."""
        shape = tuple(1 if axis is None else self.shape[axis] for axis in axes)
        if self.mapping is not None:
            return self.mapped(self.mapping.regrouped([[pair] for pair in zip(axes, shape, strict=True)]))
        return self._replace(shape=shape, strides=tuple(0 if axis is None else self.strides[axis] for axis in axes))

    @property
    def mT(self) -> "View":
        return self.take([*range(len(self.shape) - 2), -1, -2])

    def broadcasts_to(self, shape: tuple[int, ...]) -> bool:
        pairs = zip(reversed(self.shape), reversed(shape), strict=False)
        return len(self.shape) <= len(shape) and all(size in (1, full) for size, full in pairs)

    def broadcast(self, shape: tuple[int, ...]) -> "View":
        if self.mapping is not None and all(shape):
            axes = [None] * (len(shape) - len(self.shape)) + list(range(len(self.shape)))
            return self.mapped(self.mapping.regrouped([[pair] for pair in zip(axes, shape, strict=True)]))
        strides = tuple(stride * (size > 1) for size, stride in zip(self.shape, self.strides, strict=True))
        return self._replace(shape=shape, strides=(0,) * (len(shape) - len(strides)) + strides, mapping=None)

    @property
    def repeats(self) -> bool:
        """Whether the axes of least stride hold more elements than addresses, as in a broadcast or sliding window."""
        count = span = 1
        for stride, size in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            count, span = count * size, span + stride * (size - 1)
            if count > span:
                return all(self.shape)
        return False


def merge_axes(views: Sequence[View], count: int) -> list[View]:
    """Drops those of the first `count` axes that have length 1, and joins neighbours that every view walks as one."""
    if any(x.mapping is not None for x in views):
        return list(views)
    groups: list[list[int]] = []
    for axis in (axis for axis in range(count) if views[0].shape[axis] != 1):
        if groups and all(x.strides[groups[-1][-1]] == x.strides[axis] * x.shape[axis] for x in views):
            groups[-1].append(axis)
        else:
            groups.append([axis])
    shape = tuple(math.prod(views[0].shape[axis] for axis in group) for group in groups)
    return [
        x._replace(
            shape=shape + x.shape[count:], strides=(*(x.strides[group[-1]] for group in groups), *x.strides[count:])
        )
        for x in views
    ]


def _addresses(x: Any) -> np.ndarray[Any, Any]:
    """A NumPy array at the same addresses, which must never be read."""
    strides = tuple(stride * x.itemsize for stride in x.strides)
    interface = {"version": 3, "data": (x._pointer, True), "shape": x.shape, "strides": strides}
    return np.asarray(SimpleNamespace(__array_interface__=interface | {"typestr": f"|V{x.itemsize}"}))


def may_overlap(x: Any, y: Any) -> bool:
    """False if two `usm_ndarray`s surely share no byte."""
    (x_low, x_high), (y_low, y_high) = x._byte_bounds, y._byte_bounds
    return x_low < y_high and y_low < x_high and np.may_share_memory(_addresses(x), _addresses(y), _EFFORT)
