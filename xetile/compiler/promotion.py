"""The type in which values and Python numbers meet.

A float that is made from Python numbers and integers alone has the kernel's default type, `Emitter.real`. Where that
is float64 the value is weak: like a Python number, it gives way to the type of any other float beside it.
"""

import functools
from typing import Any

import numpy as np

from xetile.base import dtypes
from xetile.base.dtypes import DType
from xetile.compiler.context import emitter

Number = int | float | np.number | np.bool_


class Typed:
    """What promotion needs to know of a run-time value."""

    dtype: DType
    weak = False

    @property
    def is_natural(self) -> bool:
        """Whether it is known not to be negative."""
        return False


def natural_type(number: Any) -> DType:
    if isinstance(number, bool | np.bool_):
        return dtypes.bool_
    if isinstance(number, int | np.integer):
        return dtypes.int32 if -(2**31) <= number < 2**31 else dtypes.int64 if number < 2**63 else dtypes.uint64
    return emitter().real


def _holding(dtype: DType, number: int) -> DType:
    """`dtype`, or else the narrowest type of 32 bits or more that holds all of it and the number."""
    for wider in dtype, dtypes.int32, dtypes.int64, dtypes.uint64:
        if np.can_cast(dtype, wider) and np.iinfo(wider).min <= number <= np.iinfo(wider).max:
            return wider
    raise ValueError(f"no integer type holds both {number} and a {dtype}; convert that with astype first")


def _strong_floats(operands: tuple[object, ...]) -> list[DType]:
    return [x.dtype for x in operands if isinstance(x, Typed) and dtypes.is_float(x.dtype) and not x.weak]


def is_weak(dtype: DType, *operands: object) -> bool:
    """Whether a result of `dtype` that is made from these operands is weak."""
    return dtype == dtypes.float64 and not _strong_floats(operands)


def common_type(*operands: Any) -> DType:
    """Integers promote as in NumPy, and an integer beside a float takes the float's type.

    A Python number takes the type of the values beside it, which widens if it must.
    """
    if strangers := [x for x in operands if not isinstance(x, Typed | Number)]:
        raise TypeError(f"a {type(strangers[0]).__name__} takes no part in arithmetic; use numbers, or load a tile")
    if floats := _strong_floats(operands):
        return dtypes.float64 if dtypes.float64 in floats else dtypes.float32
    values = [x for x in operands if isinstance(x, Typed)]
    numbers = [x for x in operands if not isinstance(x, Typed)]
    kinds = [x.dtype for x in values] + [natural_type(x) for x in numbers]
    if any(map(dtypes.is_float, kinds)):
        return emitter().real
    if dtypes.uint64 in kinds[: len(values)]:  # a scalar that cannot be negative fits too
        values = [x for x in values if x.dtype == dtypes.uint64 or not x.is_natural]
    dtype = np.result_type(*({x.dtype for x in values} - {dtypes.bool_} or kinds))
    if dtype.kind == "f":
        raise TypeError("no integer type holds both a uint64 and a signed integer; convert one of them with astype")
    return dtype if dtype.kind == "b" else functools.reduce(_holding, map(int, numbers), dtype)


def joined_type(*operands: Any) -> DType:
    """Of a choice between values. That computes nothing, so narrow floats of one type stay as they are."""
    kinds = [x.dtype for x in operands if isinstance(x, Typed)]
    return kinds[0] if len(kinds) == len(operands) and len(set(kinds)) == 1 else common_type(*operands)
