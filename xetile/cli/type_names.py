"""The names of element types, which are the same for every command."""

import argparse

from xetile.base import dtypes
from xetile.base.dtypes import DType, short_name

# NumPy's other spellings are left out: its "float", "i8" and "f8" are 64 bits wide, which few who type them mean.
_ALIASES = {dtype.name: short_name(dtype) for dtype in dtypes.FLOATS} | {"f16": "fp16", "f32": "fp32", "f64": "fp64"}
_ORDER = *dtypes.FLOATS, *dtypes.COMPLEX, *dtypes.FLOAT8, *dtypes.INTEGERS, dtypes.bool_

# Each type under its usual name. The operands of "tf32" are float32, and are multiplied at that lower precision.
TYPES: dict[str, DType] = {short_name(dtype): dtype for dtype in _ORDER} | {"tf32": dtypes.float32}
SPELLINGS: dict[str, str] = {name: name for name in TYPES} | _ALIASES
DTYPES: dict[str, DType] = {spelling: TYPES[name] for spelling, name in SPELLINGS.items()}
HELP = f"{', '.join(TYPES)}; or f32, float32 and so on"


def usual_name(spelling: str) -> str:
    """For argparse."""
    if spelling not in SPELLINGS:
        raise argparse.ArgumentTypeError(f"{spelling!r} is unknown; use one of {HELP}")
    return SPELLINGS[spelling]


def precision_of(spelling: str) -> str | None:
    return "tf32" if spelling == "tf32" else None


def result_type(dtype: DType) -> DType:
    """Of a product of two such matrices."""
    return dtypes.int32 if dtype in dtypes.BYTES else dtypes.promote(dtype, dtype)


def needs_fp64(spelling: str) -> bool:
    return dtypes.real_part(DTYPES[spelling]) == dtypes.float64
