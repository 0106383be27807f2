"""Xe's own built-ins, under the names that Intel's GPU compiler resolves."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir

from xetile.base import dtypes
from xetile.base.dtypes import DType
from xetile.compiler.code import F32, GLOBAL, I8, I16, I32, I64, LOCAL, VOID, Code, size_of, vector_of
from xetile.compiler.hints import Hints
from xetile.hardware.enums import atomic_op, cache_hint, fence_op, fence_scope, memory_kind
from xetile.hardware.lookups import get_fence_op, get_fence_scope
from xetile.hardware.surfaces import BLOCK_SHAPES
from xetile.targets.spirv.builtins import ACQUIRE, ATOMICS, RELEASE, WORK_GROUP, SpirvBuiltins
from xetile.targets.spirv.code import SpirvArithmetic, letters, mangle
from xetile.targets.xe.workarounds import worked_round

_DPAS_TYPES = {
    dtypes.bfloat16: "bf16",
    dtypes.float16: "f16",
    dtypes.float32: "tf32",
    dtypes.int8: "i8",
    dtypes.uint8: "u8",
}
_LOAD_CONTROLS = {cache_hint.uncached: 0, cache_hint.cached: 1, cache_hint.streaming: 2, cache_hint.read_invalidate: 3}
_STORE_CONTROLS = {
    cache_hint.uncached: 0,
    cache_hint.write_through: 1,
    cache_hint.write_back: 2,
    cache_hint.streaming: 3,
}
_LOAD_DECORATION, _STORE_DECORATION = 6442, 6443
_UNITS = {1: "uchar", 2: "ushort", 4: "uint", 8: "ulong"}
_EXACT_ATOMICS = ATOMICS.keys() - {"iinc", "idec", "isub", "load"}  # SPIR-V's forms of these become other messages
_ATOMIC_PREFIX = re.compile(r"^(bit_|[ifu]|s(?=m))")  # what the compiler's names leave to the operand's type


class Message(NamedTuple):
    """A 2D block message: `blocks` blocks side by side, each `rows` rows of `width` elements."""

    op: str
    bits: int
    rows: int
    width: int
    blocks: int = 1

    @property
    def unit(self) -> Any:
        """The type of the values that a lane holds."""
        if self.op == "read_transform" or self.bits == 32:
            return I32
        return I8 if (self.bits, self.width) == (8, 16) else I16

    @property
    def values(self) -> int:
        """How many of them."""
        return self.blocks * -(-self.rows * self.width * self.bits // (16 * 8 * size_of(self.unit)))

    @property
    def name(self) -> str:
        if self not in BLOCK_SHAPES:
            raise ValueError(f"Xe has no 2D block message {self}")
        return f"intel_sub_group_2d_block_{self.op}_{self.bits}b_{self.rows}r{self.width}x{self.blocks}c"


def _block_name(action: str, unit: Any, count: int) -> str:
    suffix = {I8: "_uc", I16: "_us", I32: "", I64: "_ul"}[unit]
    return f"intel_sub_group_block_{action}{suffix}{count if count > 1 else ''}"


class XeArithmetic(SpirvArithmetic):
    is_emulated = False

    def function(self, name: str, x: Any, *more: Any) -> Any:
        if name != "reciprocal":
            return super().function(name, x, *more)
        # On a GPU this is one instruction. The CPU's has only 12 good bits.
        return self.code.fdiv(F32(1), x) if self.is_emulated else super().function("native_recip", x)

    def _exp2(self, x: Any, full_range: bool) -> Any:
        return self.code.pure("exp2", F32, x)

    def quotient(self, x: Any, y: Any, signed: bool) -> Any:
        """Intel's compiler would divide in float64. A float32 reciprocal, refined once, is short by at most two."""
        if x.type != I32 or isinstance(y, ir.Constant):
            return super().quotient(x, y, signed)
        code = self.code
        if signed:
            size = self.quotient(self.apply("abs", dtypes.int32, x), self.apply("abs", dtypes.int32, y), False)
            return code.select(code.icmp_signed("<", code.xor(x, y), I32(0)), code.neg(size), size)

        def high(p: Any, q: Any) -> Any:
            return code.external(mangle("mul_hi", "j", "j"), I32, p, q, attributes=["readnone"])

        inverse = code.fptoui(code.fmul(F32(2.0**32 - 2048), self.function("reciprocal", code.uitofp(y, F32))), I32)
        result = high(x, code.add(inverse, high(inverse, code.mul(code.neg(y), inverse))))
        for _ in range(2):
            result = code.add(result, code.zext(code.icmp_unsigned(">=", code.sub(x, code.mul(result, y)), y), I32))
        return result


class XmxArithmetic(XeArithmetic):
    """With the conversions that the GPUs with a matrix engine have in hardware."""

    def round_to_bf16(self, x: Any) -> Any:
        return self.code.pure("__spirv_ConvertFToBF16INTEL", I16, x)


class Tf32Arithmetic(XmxArithmetic):
    def round_to_tf32(self, x: Any) -> Any:
        return self.code.pure("__spirv_RoundFToTF32INTEL", F32, x)


class PlainBuiltins(SpirvBuiltins):
    """For any Intel GPU."""

    is_before_max = True  # or it may be, for all that is known

    def finish(self, text: str) -> str:
        return worked_round(super().finish(text), self.is_before_max)


class XeBuiltins(PlainBuiltins):
    def __init__(self, code: Code, lanes: int) -> None:
        super().__init__(code, lanes)
        self.extensions |= {
            f"SPV_INTEL_{name}"
            for name in (
                "subgroups",
                "split_barrier",
                "cache_controls",
                "bfloat16_conversion",
                "tensor_float32_conversion",
            )
        }

    def _hinted(self, pointer: Any, hints: Hints, storing: bool) -> Any:
        """The pointer, carrying its hints. LLVM would fold the carrier away, so a call stands for it until `finish`."""
        if not hints.code:
            return pointer
        decoration, controls = (_STORE_DECORATION, _STORE_CONTROLS) if storing else (_LOAD_DECORATION, _LOAD_CONTROLS)
        name = f"hint_{decoration}_{controls[hints.l1]}_{controls[hints.l2]}"
        return self.code.external(name, pointer.type, pointer, attributes=["readnone"])

    def finish(self, text: str) -> str:
        nodes: dict[tuple[str, ...], int] = {}

        def carrier(call: re.Match[str]) -> str:
            node = nodes.setdefault(call.groups()[:3], 100_000 + len(nodes))
            return f"= getelementptr i8, {call[4]}, i64 0, !spirv.Decorations !{node}"

        text = re.sub(r"= (?:tail )?call .*@hint_(\d+)_(\d)_(\d)\((.*)\).*", carrier, text)
        for (decoration, l1, l2), node in nodes.items():
            text += f"\n!{node} = !{{!{{i32 {decoration}, i32 0, i32 {l1}}}, !{{i32 {decoration}, i32 1, i32 {l2}}}}}"
        return super().finish(re.sub(r"declare .*@hint_.*", "", text))

    def block_2d(
        self, message: Message, base: Any, surface: list[Any], x: Any, y: Any, data: Any, hints: Hints
    ) -> None:
        """`surface` is the width in bytes, the height in rows and the pitch in bytes. A prefetch has no `data`."""
        args = [self._hinted(base, hints, message.op == "write"), *surface, self.code.bundle([x, y])]
        parameters = ["PU3AS1v", "iii", "Dv2_i"]
        if data is not None:
            args.append(data)
            parameters.append(f"P{letters(message.unit, unsigned=True)}")
        self.code.external(mangle(message.name, *parameters), VOID, *args)

    def block_1d(self, pointer: Any, count: int, line: str = "") -> Any:
        if (unit := pointer.type.pointee) == I64 and pointer.type.addrspace == GLOBAL:
            return super().block_1d(pointer, count)
        symbol = mangle(_block_name("read", unit, count), f"PU3AS{pointer.type.addrspace}K{letters(unit, True)}")
        return self.code.external(symbol, vector_of(unit, count), pointer)

    def block_write_1d(self, pointer: Any, values: Any, line: str = "") -> None:
        if (unit := pointer.type.pointee) == I64 and pointer.type.addrspace == GLOBAL:
            return super().block_write_1d(pointer, values)
        name, place = _block_name("write", unit, getattr(values.type, "count", 1)), pointer.type.addrspace
        symbol = mangle(name, f"PU3AS{place}{letters(unit, True)}", letters(values.type, True))
        self.code.external(symbol, VOID, pointer, values)
        return None

    def read(self, pointer: Any, hints: Hints) -> Any:
        if not hints.code or pointer.type.addrspace != GLOBAL:
            return super().read(pointer, hints)
        code, size = self.code, size_of(pointer.type.pointee)
        name, bits = f"__builtin_IB_lsc_load_global_{_UNITS[size]}{'_to_uint' * (size < 4)}", ir.IntType(8 * size)
        value = code.external(
            name, I64 if size == 8 else I32, code.as_pointer_to(pointer, bits), I32(0), I32(hints.code)
        )
        return code.bitcast(code.trunc(value, bits), pointer.type.pointee)

    def write(self, pointer: Any, value: Any, hints: Hints) -> None:
        if not hints.code or pointer.type.addrspace != GLOBAL:
            return super().write(pointer, value, hints)
        code, size = self.code, size_of(pointer.type.pointee)
        name, bits = f"__builtin_IB_lsc_store_global_{_UNITS[size]}{'_from_uint' * (size < 4)}", ir.IntType(8 * size)
        value = code.zext(code.bitcast(value, bits), I64 if size == 8 else I32)
        code.external(name, VOID, code.as_pointer_to(pointer, bits), I32(0), value, I32(hints.code))
        return None

    def prefetch(self, pointer: Any, hints: Hints) -> None:
        """Each lane's own cache line."""
        self.code.external("__builtin_IB_lsc_prefetch_global_uchar", VOID, pointer, I32(0), I32(hints.code))

    def dpas(self, types: tuple[DType, DType], a: Any, b: Any, acc: Any) -> Any:
        name = f"intel_sub_group_{_DPAS_TYPES[types[0]]}_{_DPAS_TYPES[types[1]]}_matrix_mad_k{32 // types[0].itemsize}"
        operands = (letters(x.type, kind == dtypes.uint8) for x, kind in zip((a, b), types, strict=True))
        return self.code.external(mangle(name, *operands, letters(acc.type)), acc.type, a, b, acc)

    def split_barrier(self, arrive: bool) -> None:
        name, order = ("Arrive", RELEASE) if arrive else ("Wait", ACQUIRE)
        self._spirv(f"ControlBarrier{name}INTEL", WORK_GROUP, WORK_GROUP, order)

    def named_barrier(self, producers: int, consumers: int) -> Callable[[bool, bool], None]:
        """One that is made in the kernel's first block gets a constant id, and needs no local memory."""
        code, block = self.code, self.code.block
        code.position_at_start(code.function.entry_basic_block)
        barrier = code.external("intel_manageable_barrier_init", I8.as_pointer(LOCAL), I32(producers), I32(consumers))
        code.position_at_end(block)

        def signal(produces: bool, consumes: bool) -> None:
            self.fence(memory_kind.shared_local, fence_op.none, fence_scope.group)
            code.external(f"intel_manageable_barrier_{'arrive' * produces}{'wait' * consumes}", VOID, barrier)

        return signal

    def fence(self, kind: memory_kind, op: fence_op | None, scope: fence_scope) -> None:
        if op is None:
            super().fence(kind, op, scope)
        elif kind == memory_kind.shared_local:
            self.code.external("__builtin_IB_lsc_fence_local", VOID)
        else:
            name = "__builtin_IB_lsc_fence_global_untyped"
            self.code.external(name, VOID, I32(get_fence_scope(scope)), I32(get_fence_op(op)))

    def atomic(self, op: atomic_op, pointer: Any, operands: list[Any], hints: Hints) -> Any:
        """The compiler's own names promise no stability, so they serve only for what SPIR-V cannot say."""
        plain = pointer.type.addrspace != GLOBAL or size_of(pointer.type.pointee) == 8
        if plain or (op.name in _EXACT_ATOMICS and not hints.code):
            return super().atomic(op, pointer, operands, hints)
        kind = "float" if op.name[0] == "f" else "int" if op.name in ("smin", "smax") else "uint"
        name = f"__builtin_IB_lsc_atomic_{_ATOMIC_PREFIX.sub('', op.name)}_global_{kind}"
        return self.code.external(name, pointer.type.pointee, pointer, I32(0), *operands, I32(hints.code))
