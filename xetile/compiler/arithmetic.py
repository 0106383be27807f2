"""Element-wise instructions and conversions, alike for scalars and vectors."""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir

from xetile.base import dtypes
from xetile.base.dtypes import DType
from xetile.compiler import float8
from xetile.compiler.code import F16, F32, I16, I32, I64, Code, element_of, register_type, shaped_like

_FLOAT_INSTRUCTIONS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "neg": "fneg"}
_INTEGER_INSTRUCTIONS = {"and": "and_", "or": "or_", "not": "not_"}
_ROUNDER = 1.5 * 2**23 + 127  # a sum with it is whole, and its low bits are a biased exponent
_EXP2 = 0.0013264727, 0.009671513, 0.055507336, 0.24022242, 0.693147, 1.0  # least relative error on [-0.5, 0.5]


class Arithmetic:
    total = False  # every division and shift has NumPy's result, which a user's kernel may count on

    def __init__(self, code: Code) -> None:
        self.code = code

    def constant(self, number: Any, dtype: DType) -> Any:
        kind = register_type(dtype)
        if dtypes.is_float(dtype) and dtype.itemsize < 4:
            return kind(int(np.array(number, dtype).view(f"u{dtype.itemsize}")))
        if dtypes.is_float(dtype):
            return kind(float(number))
        return kind(bool(number) if dtype == dtypes.bool_ else int(number) % 2**kind.width)

    def select(self, condition: Any, x: Any, y: Any) -> Any:
        return self.code.select(condition, x, y)

    def reinterpret(self, x: Any, dtype: DType) -> Any:
        return self.code.bitcast(x, shaped_like(x, register_type(dtype)))

    def apply(self, name: str, dtype: DType, *xs: Any) -> Any:
        if dtypes.is_float(dtype):
            return self._float(name, *xs)
        return self._integer(name, dtype.kind == "i", *xs)

    def _float(self, name: str, x: Any, *more: Any) -> Any:
        code = self.code
        if name in _FLOAT_INSTRUCTIONS:
            return getattr(code, _FLOAT_INSTRUCTIONS[name])(x, *more)
        if name in ("min", "max"):
            keep = code.or_(code.fcmp_ordered("<" if name == "min" else ">", x, *more), code.fcmp_unordered("!=", x, x))
            return code.select(keep, x, *more)
        if not name.isidentifier():
            return (code.fcmp_unordered if name == "!=" else code.fcmp_ordered)(name, x, *more)
        if name in ("exp2", "quick_exp2"):
            return self._exp2(x, name == "exp2") if element_of(x) == F32 else self.function("exp2", x)
        return self.function("fabs" if name == "abs" else name, x, *more)

    def function(self, name: str, x: Any, *more: Any) -> Any:
        """A function of floats, by its name in C."""
        raise NotImplementedError

    def _exp2(self, x: Any, full_range: bool) -> Any:
        """In line, since a call would cost every register. The nearest integer goes to the exponent's bits.

        Without `full_range` it gives 0 below 2**-126 and infinity from 2**127.5.
        """
        code = self.code
        lowest, highest = (-152.0, 129.0) if full_range else (-127.0, 128.0)
        x = code.select(code.fcmp_ordered("<", x, x.type(lowest)), x.type(lowest), x)
        x = code.select(code.fcmp_ordered(">", x, x.type(highest)), x.type(highest), x)
        rounder = x.type(_ROUNDER + 127 * full_range)
        shifted = code.fadd(x, rounder)
        rest, terms = code.fsub(x, code.fsub(shifted, rounder)), [x.type(c) for c in _EXP2]
        square = code.fmul(rest, rest)  # Estrin's scheme has a shorter chain than Horner's
        power, *pairs = (self._float("fma", *pair) for pair in zip(terms[::2], [rest] * 3, terms[1::2], strict=True))
        for pair in pairs:
            power = self._float("fma", power, square, pair)
        bits = code.bitcast(shifted, shaped_like(x, I32))
        half = code.lshr(bits, bits.type(1)) if full_range else None  # two factors reach further than one
        for exponent in [bits] if half is None else [half, code.sub(bits, half)]:
            power = code.fmul(power, code.bitcast(code.shl(exponent, bits.type(23)), x.type))
        return power

    def _integer(self, name: str, signed: bool, x: Any, *more: Any) -> Any:
        code = self.code
        compare = code.icmp_signed if signed else code.icmp_unsigned
        if not name.isalnum():
            return compare(name, x, *more)
        if name in ("min", "max"):
            return code.select(compare("<" if name == "min" else ">", x, *more), x, *more)
        if name in ("floordiv", "mod"):
            return self._divide(signed, x, *more)[name == "mod"]
        if name == "abs":
            return code.select(compare("<", x, x.type(None)), code.neg(x), x)
        if name == "fma":
            return code.add(code.mul(x, more[0]), more[1])
        if name in ("floor", "ceil"):
            return x
        if name in ("shl", "shr"):
            return self._shift(code.shl if name == "shl" else code.ashr if signed else code.lshr, x, *more)
        return getattr(code, _INTEGER_INSTRUCTIONS.get(name, name))(x, *more)

    def _shift(self, shift: Callable[[Any, Any], Any], x: Any, count: Any) -> Any:
        """A count that is negative or too large moves every bit out."""
        code, last = self.code, x.type(element_of(x).width - 1)
        if not self.total:
            return shift(x, count)
        return code.select(code.icmp_unsigned("<=", count, last), shift(x, count), shift(shift(x, last), x.type(1)))

    def quotient(self, x: Any, y: Any, signed: bool) -> Any:
        """Rounded towards zero."""
        return (self.code.sdiv if signed else self.code.udiv)(x, y)

    def _divide(self, signed: bool, x: Any, y: Any) -> tuple[Any, Any]:
        """Python's quotient and remainder, which round down."""
        code = self.code
        if (
            isinstance(y, ir.Constant)
            and isinstance(y.constant, int)
            and y.constant.bit_count() == 1
            and not (signed and y.constant >> y.type.width - 1)
        ):
            shift = (code.ashr if signed else code.lshr)(x, y.type(y.constant.bit_length() - 1))
            return shift, code.and_(x, y.type(y.constant - 1))
        if self.total:  # these two divisors may trap: 0 gives zeros, and -1 only changes the sign
            none, turns = (
                code.icmp_signed("==", y, y.type(None)),
                code.icmp_signed("==", y, y.type(-1 if signed else 0)),
            )
            x = code.select(none, x.type(None), code.select(turns, code.neg(x), x))
            y = code.select(code.or_(none, turns), y.type(1), y)
        quotient = self.quotient(x, y, signed)
        rest, zero = code.sub(x, code.mul(quotient, y)), x.type(None)
        if not signed:
            return quotient, rest
        over = code.and_(code.icmp_signed("!=", rest, zero), code.icmp_signed("<", code.xor(rest, y), zero))
        return code.add(quotient, code.sext(over, x.type)), code.select(over, code.add(rest, y), rest)

    def convert(self, x: Any, source: DType, dtype: DType) -> Any:
        code, kind = self.code, shaped_like(x, register_type(dtype))
        if source == dtype:
            return x
        if source in dtypes.FLOAT8:
            x = self.widen_float8(x, source)
            return self._upper_half(x) if dtype == dtypes.bfloat16 else self.convert(x, dtypes.float32, dtype)
        if dtype in dtypes.FLOAT8:
            return float8.from_float32(code, self.before_narrowing(x, source), dtype)
        if source in dtypes.HALVES:
            return self.convert(self._widen(x, source), dtypes.float32, dtype)
        if dtype in dtypes.HALVES:
            x = self.before_narrowing(x, source)
            return self.round_to_bf16(x) if dtype == dtypes.bfloat16 else code.bitcast(self._half(x), kind)
        if dtype == dtypes.bool_:
            return self.apply("!=", source, x, x.type(None))
        if source.kind == "f" and dtype.kind == "f":
            return (code.fpext if dtype.itemsize > source.itemsize else code.fptrunc)(x, kind)
        if dtype.kind == "f":
            return (code.sitofp if source.kind == "i" else code.uitofp)(x, kind)
        if source.kind == "f":
            if dtype.kind == "u" and dtype.itemsize >= 4:
                return code.fptoui(x, kind)
            return code.trunc(code.fptosi(x, shaped_like(x, I64 if dtype.itemsize == 8 else I32)), kind)
        if dtype.itemsize < source.itemsize:
            return code.trunc(x, kind)
        return (code.sext if source.kind == "i" else code.zext)(x, kind)

    def before_narrowing(self, x: Any, source: DType) -> Any:
        """As a float32 on its way to a narrower float, so that a float64 is rounded only once."""
        if source == dtypes.float64:
            return float8.rounded_to_odd(self.code, x)
        return self.convert(x, source, dtypes.float32)

    def widen_float8(self, x: Any, source: DType) -> Any:
        return float8.to_float32(self.code, x, source)

    def _upper_half(self, x: Any) -> Any:
        bits = self.code.bitcast(x, shaped_like(x, I32))
        return self.code.trunc(self.code.lshr(bits, bits.type(16)), shaped_like(x, I16))

    def _half(self, x: Any) -> Any:
        return self.code.fptrunc(x, shaped_like(x, F16))

    def _widen(self, x: Any, source: DType) -> Any:
        code, words = self.code, shaped_like(x, I32)
        if source == dtypes.float16:
            return code.fpext(code.bitcast(x, shaped_like(x, F16)), shaped_like(x, F32))
        return code.bitcast(code.shl(code.zext(x, words), words(16)), shaped_like(x, F32))

    def _round_bits(self, x: Any, dropped: int) -> Any:
        """The bits of `x`, so that cutting the lowest `dropped` rounds to nearest even. NaN stays NaN."""
        code, words = self.code, shaped_like(x, I32)
        bits = code.bitcast(x, words)
        odd = code.and_(code.lshr(bits, words(dropped)), words(1))
        rounded = code.add(bits, code.add(odd, words((1 << dropped - 1) - 1)))
        return code.select(code.fcmp_unordered("!=", x, x), words(0x7FC00000), rounded)

    def round_to_bf16(self, x: Any) -> Any:
        return self._upper_half(self._round_bits(x, 16))

    def round_to_tf32(self, x: Any) -> Any:
        bits = self._round_bits(x, 13)
        return self.code.bitcast(self.code.and_(bits, bits.type(0xFFFFE000)), x.type)
