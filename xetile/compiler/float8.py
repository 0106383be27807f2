"""Conversions of 8-bit floats, which travel as their bits. They round and overflow as ml_dtypes does."""

from typing import Any, NamedTuple

from xetile.base import dtypes
from xetile.base.dtypes import DType
from xetile.compiler.code import F16, F32, I8, I16, I32, Code, shaped_like


class _Form(NamedTuple):
    mantissa: int  # bits
    bias: int
    overflow: int  # the bits that too large a number gets
    nan: int


_FORMS = {dtypes.float8_e4m3fn: _Form(3, 7, 0x7F, 0x7F), dtypes.float8_e5m2: _Form(2, 15, 0x7C, 0x7E)}


def to_float32(code: Code, x: Any, dtype: DType) -> Any:
    """The bits move into a float16's places. For e4m3, that leaves the value 256 times too small."""
    halves, floats = shaped_like(x, I16), shaped_like(x, F32)
    if dtype == dtypes.float8_e5m2:
        return code.fpext(code.bitcast(code.shl(code.zext(x, halves), halves(8)), shaped_like(x, F16)), floats)
    bits = code.and_(code.shl(code.sext(x, halves), halves(7)), halves(0xBF80))
    nan = code.and_(code.add(bits, halves(0x80)), halves(0x4000))  # all ones carry to here, and make a NaN
    return code.fmul(code.fpext(code.bitcast(code.or_(bits, nan), shaped_like(x, F16)), floats), floats(256.0))


def from_float32(code: Code, x: Any, dtype: DType) -> Any:
    (mantissa, bias, overflow, nan), words = _FORMS[dtype], shaped_like(x, I32)
    bits, dropped = code.bitcast(x, words), 23 - mantissa
    size = code.and_(bits, words(0x7FFFFFFF))
    odd = code.and_(code.lshr(size, words(dropped)), words(1))
    normal = code.lshr(code.add(size, code.add(odd, words((1 << dropped - 1) - 1))), words(dropped))
    normal = code.least(code.sub(normal, words(127 - bias << mantissa)), words(overflow))
    rounder = x.type(2.0 ** (dropped + 1 - bias))  # its last place is that of the subnormal numbers
    subnormal = code.bitcast(code.fadd(code.bitcast(size, x.type), rounder), words)
    result = code.select(code.icmp_signed("<", size, words(128 - bias << 23)), subnormal, normal)
    result = code.select(code.fcmp_unordered("!=", x, x), words(nan), result)
    return code.trunc(code.or_(result, code.and_(code.lshr(bits, words(24)), words(0x80))), shaped_like(x, I8))


def rounded_to_odd(code: Code, x: Any) -> Any:
    """A float64 as a float32 that a second rounding takes to where one would have taken the float64."""
    words = shaped_like(x, I32)
    back = code.fpext(near := code.fptrunc(x, shaped_like(x, F32)), x.type)
    inexact = code.fcmp_ordered("!=", back, x)
    beyond = code.and_(inexact, code.xor(code.fcmp_ordered(">", back, x), code.fcmp_ordered("<", x, x.type(0.0))))
    bits = code.add(code.bitcast(near, words), code.sext(beyond, words))
    return code.bitcast(code.or_(bits, code.zext(inexact, words)), near.type)
