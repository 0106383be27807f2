"""Element types, by NumPy's names and by XeTLA's."""

import functools
from collections.abc import Iterable
from typing import Any

import ml_dtypes
import numpy as np

DType = np.dtype[Any]

bool_, int8, uint8, int16, uint16, int32, uint32, int64, uint64 = (np.dtype(code) for code in "?bBhHiIlL")
float16, float32, float64, complex64, complex128 = (np.dtype(code) for code in "efdFD")
bfloat16: DType = np.dtype(ml_dtypes.bfloat16)
float8_e4m3fn: DType = np.dtype(ml_dtypes.float8_e4m3fn)
float8_e5m2: DType = np.dtype(ml_dtypes.float8_e5m2)

INTEGERS: tuple[DType, ...] = (int8, uint8, int16, uint16, int32, uint32, int64, uint64)
FLOATS: tuple[DType, ...] = (bfloat16, float16, float32, float64)
FLOAT8: tuple[DType, ...] = (float8_e4m3fn, float8_e5m2)
HALVES: tuple[DType, ...] = (bfloat16, float16)
COMPLEX: tuple[DType, ...] = (complex64, complex128)
BYTES = {int8, uint8}
REAL: tuple[DType, ...] = (bool_, *INTEGERS, *FLOATS, *FLOAT8)
ALL: tuple[DType, ...] = (*REAL, *COMPLEX)
FOREIGN: tuple[DType, ...] = (bfloat16, *FLOAT8)  # to NumPy, and so to dpnp
# Types that an array can hold, and that are converted for arithmetic.
_SMALL = (np.dtype(getattr(ml_dtypes, name)) for name in ml_dtypes.__all__ if name.startswith(("float", "int", "uint")))
NARROW: tuple[DType, ...] = tuple(x for x in _SMALL if x not in FLOAT8)

_SHORT: dict[DType, str] = {bfloat16: "bf16", float16: "fp16", float32: "fp32", float64: "fp64"}
_BY_NAME = {name: dtype for dtype, name in _SHORT.items()} | {"f32": float32, "f64": float64, "f16": float16}


def as_dtype(value: Any, argument: str) -> DType:
    """The NumPy type that `value` names. "f16" is float16 here, not NumPy's 16-byte float."""
    try:
        dtype: DType | None = _BY_NAME[value] if isinstance(value, str) and value in _BY_NAME else np.dtype(value)
    except (TypeError, ValueError, SyntaxError):
        dtype = None
    if value is None or dtype is None or dtype not in ALL:
        raise TypeError(f"{argument}: {value!r} is not a supported type; use one of {', '.join(map(str, ALL))}")
    return ALL[ALL.index(dtype)]


_NARROW_BY_KEY = {key: x for x in NARROW for key in (x, x.type, x.name)}


def as_stored(value: Any, argument: str) -> DType:
    """As `as_dtype`, but it may also be one of the `NARROW` types."""
    found = _NARROW_BY_KEY.get(value) if isinstance(value, str | type | np.dtype) else None
    return as_dtype(value, argument) if found is None else found


def as_real(value: Any, argument: str) -> DType:
    if (dtype := as_dtype(value, argument)).kind == "c":
        raise TypeError(f"{argument} is {dtype}, but tiles hold real numbers; work on the real and imaginary parts")
    return dtype


def short_name(dtype: DType) -> str:
    return _SHORT.get(dtype, dtype.name)


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or dtype in FOREIGN


def real_part(dtype: DType) -> DType:
    """The type of a complex type's components; any other type itself."""
    return np.dtype(dtype.char.lower()) if dtype.kind == "c" else dtype


def widened(x: DType, y: DType) -> tuple[DType, DType]:
    """With a 16-bit float in place of an 8-bit one, all of whose values it holds."""
    half = float16 if float16 in (x, y) else bfloat16
    return half if x in FLOAT8 else x, half if y in FLOAT8 else y


def promote(x: DType, y: DType) -> DType:
    """NumPy's promotion, in which bfloat16 ranks as float16 does and the two together give float32.

    An 8-bit float counts as bfloat16, unless it meets float16.
    """
    x, y = widened(x, y)
    if bfloat16 not in (x, y):
        return np.promote_types(x, y)
    other = y if x == bfloat16 else x
    return bfloat16 if other == bfloat16 or other.itemsize == 1 else np.promote_types(other, float32)


def accumulator(dtype: DType) -> DType:
    """The type in which products of `dtype` are summed; for a complex type, that of its parts."""
    if dtype.kind in "biu":
        return int64 if dtype.itemsize == 8 else int32
    return float64 if real_part(dtype) == float64 else float32


def promote_all(types: Iterable[DType]) -> DType:
    return functools.reduce(promote, types)


def partial_type(dtype: DType) -> DType:
    """Of a result that is used again. One in float16 could overflow although the whole does not."""
    return float32 if dtype == float16 else dtype
