"""cuTENSOR's enums, under its names and numbers."""

from enum import Enum, IntEnum
from typing import Any, TypeVar

from xetile.hardware.enums import as_member
from xetile.linalg.pointwise.operators import Operator

_E = TypeVar("_E", bound=Enum)


BINARY = Operator.ADD, Operator.MUL, Operator.MAX, Operator.MIN
UNARY = tuple(op for op in Operator if op not in BINARY)


class Compute(Enum):
    """The least precision of an operation's arithmetic."""

    F16 = "16F"
    BF16 = "16BF"
    TF32 = "TF32"
    TF32X3 = "3XTF32"
    BF16X9 = "9X16BF"
    F16X4 = "4X16F"
    F32 = "32F"
    F64 = "64F"
    INT8X8 = "8XINT8"


class Algorithm(IntEnum):
    DEFAULT = -1
    TTGT = -2
    TGETT = -3
    GETT = -4
    DEFAULT_PATIENT = -6


class WorkspacePreference(IntEnum):
    MIN = 1
    DEFAULT = 2
    MAX = 3


def member(kind: type[_E], value: Any, argument: str) -> _E:
    """Names may come in any case."""
    if isinstance(value, str):
        value = next((x for x in kind if x.value == value.upper()), value.upper())
    return as_member(kind, value, argument)
