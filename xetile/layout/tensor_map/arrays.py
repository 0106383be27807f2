"""What a map needs to know of a device array."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from xetile.base import arrays
from xetile.base.dtypes import DType


class Memory(NamedTuple):
    address: int  # of the first element
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes

    def _runs(self) -> list[tuple[int, int]]:
        """The stride and length of each axis, from bytes upwards, with axes that leave no gap joined."""
        runs = [(1, self.dtype.itemsize if all(self.shape) else 0)]
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if stride > 0 and size > 1:
                step, length = runs[-1]
                if stride % step == 0 and stride <= step * length:
                    runs[-1] = step, length + (size - 1) * stride // step
                else:
                    runs.append((stride, size))
        return runs

    def holds(self, axes: Iterable[tuple[int, int]]) -> bool:
        """Whether a walk along these (stride, length) axes surely meets only bytes of the array's own elements."""
        runs = self._runs()[::-1]
        furthest = [0] * len(runs)
        for stride, size in axes:
            for place, (step, _) in enumerate(runs):
                count, stride = divmod(stride, step)
                furthest[place] += count * (size - 1)
        return all(index < length for index, (_, length) in zip(furthest, runs, strict=True))


def memory_of(x: Any, argument: str, wanted: str = "an array") -> Memory:
    try:
        tensor = arrays.adopt_in_place(x, argument)
    except TypeError:
        kind = f"{type(x).__module__}.{type(x).__name__}".removeprefix("builtins.")
        raise TypeError(f"{argument} is a {kind}, not {wanted}; pass xt.asarray({argument})") from None
    return Memory(tensor.pointer, tensor.dtype, tensor.shape, tuple(step * tensor.itemsize for step in tensor.strides))
