"""UR's five tensor-map enums. Each value is one bit, `1 << (CUDA's value)`, so NONE is 1 and 0 names nothing."""

import re
from enum import Enum, IntEnum
from typing import TypeVar

import numpy as np

from xetile.base import dtypes
from xetile.base.dtypes import DType
from xetile.layout.tensor_map.errors import Result, refusal

E = TypeVar("E", bound=IntEnum)


class DataType(IntEnum):
    """The type of a tensor's elements. A load rounds the two TFLOAT32 types, and copies all others bit for bit."""

    UINT8 = 1
    UINT16 = 2
    UINT32 = 4
    INT32 = 8
    UINT64 = 16
    INT64 = 32
    FLOAT16 = 64
    FLOAT32 = 128
    FLOAT64 = 256
    BFLOAT16 = 512
    FLOAT32_FTZ = 1024
    TFLOAT32 = 2048
    TFLOAT32_FTZ = 4096


class Interleave(IntEnum):
    """The bytes in a group of channels that lie together, as in NC/8HWC8. UR's 16B is spelt B16."""

    NONE = 1
    B16 = 2
    B32 = 4


class Swizzle(IntEnum):
    """The span within which a box's 16-byte pieces change places."""

    NONE = 1
    B32 = 2
    B64 = 4
    B128 = 8


class L2Promotion(IntEnum):
    """A cache hint, which changes no result."""

    NONE = 1
    B64 = 2
    B128 = 4
    B256 = 8


class OobFill(IntEnum):
    """What a load gives outside the tensor: zeros with NONE, and NaNs with REQUEST_ZERO_FMA."""

    NONE = 1
    REQUEST_ZERO_FMA = 2


_FILLS = {OobFill.NONE: "zero", OobFill.REQUEST_ZERO_FMA: "nan"}


def spelling(member: IntEnum) -> str:
    """The short name: "float16", "none", "128B", "nan"."""
    return _FILLS[member] if isinstance(member, OobFill) else re.sub(r"^b(\d+)$", r"\1B", member.name.lower())


def span(member: Interleave | Swizzle | L2Promotion) -> int:
    """The bytes in a member's name, or 0 for NONE."""
    return 0 if member.name == "NONE" else int(member.name[1:])


def numpy_type(data_type: DataType) -> DType:
    return dtypes.as_dtype(data_type.name.lower().removesuffix("_ftz").removeprefix("t"), "data_type")


def as_flag(enum_class: type[E], value: object, argument: str) -> E:
    """The member that `value` is, names or numbers. `argument` is also the enum's name in UR."""
    if isinstance(value, enum_class):
        return value
    choices = ", ".join(repr(spelling(member)) for member in enum_class)
    if isinstance(value, Enum | bool) or not isinstance(value, str | int | np.integer):
        raise TypeError(
            f"{argument} must be a member of {enum_class.__name__}, its name or UR's flag, not {value!r}; "
            f"choose from {choices}"
        )
    key = value.lower().removeprefix(f"ur_exp_tensor_map_{argument}_flag_") if isinstance(value, str) else int(value)
    for member in enum_class:
        if key in (member.value, member.name.lower(), spelling(member).lower()):
            return member
    cause = "names no member" if isinstance(value, str) else "is not the flag of exactly one member"
    reason = f"{argument}={value!r} {cause} of {enum_class.__name__}; choose from {choices}"
    raise refusal({"enumeration": reason}, Result.INVALID_ENUMERATION)


def as_data_type(value: object) -> DataType:
    """As `as_flag`, but a NumPy type also names its member."""
    if isinstance(value, np.dtype | type):
        value = dtypes.as_dtype(value, "data_type").name
    return as_flag(DataType, value, "data_type")
