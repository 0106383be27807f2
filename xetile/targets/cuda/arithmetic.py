"""Arithmetic in PTX: the conversions and functions that have an instruction, and the way to those that have none."""

import functools
from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from xetile.base import dtypes
from xetile.base.dtypes import DType
from xetile.compiler import elementary
from xetile.compiler.arithmetic import Arithmetic
from xetile.compiler.code import F32, I16, I32, size_of
from xetile.compiler.values import Scalar
from xetile.targets.cuda.code import PtxCode
from xetile.targets.cuda.instructions import type_name

_INTRINSICS = {"fmin": "minnum", "fmax": "maxnum"} | {
    x: x for x in ("fabs", "fma", "sqrt", "rint", "floor", "ceil", "copysign")
}
_IN_LINE = (
    "exp",
    "expm1",
    "log",
    "log1p",
    "log2",
    "tanh",
    "erf",
    "erfc",
    "rsqrt",
)  # in float32, since epilogues use them
_HALVES = {dtypes.bfloat16: "bf16", dtypes.float16: "f16"}


class CudaArithmetic(Arithmetic):
    code: PtxCode

    def __init__(self, code: PtxCode) -> None:
        super().__init__(code)
        self._narrowed: dict[int, tuple[str, Any]] = {}  # by the identity of a 16-bit float: its type, and its source

    def _float(self, name: str, x: Any, *more: Any) -> Any:
        if name in ("min", "max") and x.type == F32:
            return self.code.pure(f"{name}.NaN.f32 $0, $1, $2;", F32, x, *more)
        return super()._float(name, x, *more)

    def function(self, name: str, x: Any, *more: Any) -> Any:
        if name == "reciprocal":  # within 1 ulp, and with no branch
            return self.code.pure("rcp.approx.ftz.f32 $0, $1;", F32, x)
        if name in _INTRINSICS:
            return self.code.intrinsic(_INTRINSICS[name], x, *more)
        dtype = dtypes.float32 if x.type == F32 else dtypes.float64

        def body(code: PtxCode, *registers: Any) -> Any:
            outer, self.code = self.code, code
            result = getattr(elementary, name)(*(Scalar(dtype, register) for register in registers))
            self.code = outer
            return result.register

        if (name in _IN_LINE and x.type == F32) or name == "exp2":
            return body(self.code, x)
        return self.code.outlined(f"xetile_{name}_{dtype}", x.type, [x, *more], body)

    def _exp2(self, x: Any, full_range: bool) -> Any:
        return self.code.pure(f"ex2.approx{'' if full_range else '.ftz'}.f32 $0, $1;", F32, x)

    def convert(self, x: Any, source: DType, dtype: DType) -> Any:
        if source in dtypes.BYTES and dtype == dtypes.float32:  # through a mantissa, since the instruction is slow
            bias = 128 * (source == dtypes.int8)
            bits = self.code.xor(self.code.zext(x, I32), I32(0x4B000000 | bias))
            return self.code.fsub(self.code.bitcast(bits, F32), F32(2.0**23 + bias))
        if dtype not in _HALVES or source == dtype:
            return super().convert(x, source, dtype)
        x = self.before_narrowing(x, source)
        half = self.code.pure(f"cvt.rn.{_HALVES[dtype]}.f32 $0, $1;", I16, x)
        self._narrowed[id(half)] = _HALVES[dtype], x
        return half

    def widen_float8(self, x: Any, source: DType) -> Any:
        steps = f"cvt.rn.f16x2.{type_name(source)}x2 x, $1; cvt.u16.u32 y, x; cvt.f32.f16 $0, y;"
        text = f"{{ .reg .b32 x; .reg .b16 y; {steps} }}"
        return self.code.pure(text, F32, self.code.zext(x, I16))

    def joined(self, parts: Sequence[Any]) -> Any:
        """Registers side by side in one, the first in the lowest bits. One instruction narrows and joins two floats."""
        low, high = (self._narrowed.get(id(x)) for x in (parts[0], parts[-1]))
        if len(parts) == 2 and low and high and low[0] == high[0]:
            return self.code.pure(f"cvt.rn.{low[0]}x2.f32 $0, $2, $1;", I32, low[1], high[1])
        code, bits = self.code, 8 * size_of(parts[0].type)
        word = ir.IntType(bits * len(parts))
        words = (code.zext(code.bitcast(x, ir.IntType(bits)), word) for x in parts)
        return functools.reduce(code.or_, (code.shl(x, word(bits * at)) for at, x in enumerate(words)))
