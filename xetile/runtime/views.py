"""The geometry of an array, apart from its memory."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from xetile.hardware.dtypes import DType

ALIGNMENT = 64


class View(NamedTuple):
    name: str  # under which a launch is given the memory
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    misalignment: int = 0  # of the first element, in bytes

    @classmethod
    def of(cls, name: str, array: Any, dtype: DType) -> "View":
        return cls(name, dtype, array.shape, array.strides, array._pointer % ALIGNMENT)

    @classmethod
    def dense(cls, name: str, dtype: DType, shape: tuple[int, ...], order: str = "C") -> "View":
        sides = (shape[axis + 1 :] if order == "C" else shape[:axis] for axis in range(len(shape)))
        return cls(name, dtype, shape, tuple(map(math.prod, sides)))

    def take(self, axes: Sequence[int | None]) -> "View":
        """These axes in this order. None is a new axis of length 1."""
        shape = tuple(1 if axis is None else self.shape[axis] for axis in axes)
        return self._replace(shape=shape, strides=tuple(0 if axis is None else self.strides[axis] for axis in axes))

    @property
    def mT(self) -> "View":
        return self.take([*range(len(self.shape) - 2), -1, -2])

    def broadcasts_to(self, shape: tuple[int, ...]) -> bool:
        pairs = zip(reversed(self.shape), reversed(shape), strict=False)
        return len(self.shape) <= len(shape) and all(size in (1, full) for size, full in pairs)

    def broadcast(self, shape: tuple[int, ...]) -> "View":
        strides = tuple(stride * (size > 1) for size, stride in zip(self.shape, self.strides, strict=True))
        return self._replace(shape=shape, strides=(0,) * (len(shape) - len(strides)) + strides)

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


def may_overlap(x: Any, y: Any) -> bool:
    """Whether two `usm_ndarray`s' ranges of memory meet."""
    (x_low, x_high), (y_low, y_high) = x._byte_bounds, y._byte_bounds
    return bool(x_low < y_high and y_low < x_high)
