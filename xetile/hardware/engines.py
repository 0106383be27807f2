"""Which instruction multiplies which types on a target."""

from xetile.hardware.architectures import Target
from xetile.hardware.dtypes import (
    DType,
    bfloat16,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    real_part,
    uint8,
)

BYTES = {int8, uint8}
DPAS_ROWS = 8
DPAS_DEPTH_BYTES = 32


def accumulator(dtype: DType) -> DType:
    """The type in which products of `dtype` are summed; for a complex type, that of its parts."""
    if dtype.kind in "biu":
        return int64 if dtype.itemsize == 8 else int32
    return float64 if real_part(dtype) == float64 else float32


def uses_dpas(target: Target, a: DType, b: DType, acc: DType, engine: str) -> bool:
    if not target.xmx or engine == "fpu":
        return False
    if acc == int32:
        return {a, b} <= BYTES
    return acc == float32 and (target.tf32 if engine == "tf32" else a == b and a in (bfloat16, float16))


def operand_types(target: Target, a: DType, b: DType, acc: DType, engine: str = "xmx") -> tuple[DType, DType]:
    """What the operands are converted to before they are multiplied."""
    if engine == "tf32":
        return float32, float32
    if uses_dpas(target, a, b, acc, engine):
        return a, b
    if acc == float32 and a == b == bfloat16 and "bf16" in target.dots:
        return a, b
    if acc == int32 and {a, b} == BYTES and "int8" in target.dots:  # the instruction takes one of each sign
        return a, b
    if acc == int32 and {a, b} <= BYTES | {int16} and "int16" in target.dots:
        return int16, int16
    return acc, acc
