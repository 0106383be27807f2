"""The x86 instructions that SPIR-V cannot name, as inline assembly, and their models."""

from typing import Any

from llvmlite import ir

from xetile.base import dtypes
from xetile.base.dtypes import DType
from xetile.compiler.code import F32, I8, I32, I64, VOID, Code, Vector

EXTENSION = "SPV_INTEL_inline_assembly"


def _instruction(code: Code, text: str, constraints: str, *args: Any) -> Any:
    return code.asm(ir.FunctionType(args[0].type, [x.type for x in args]), text, constraints, args, side_effect=False)


def dot(code: Code, a_type: DType, a: Any, b: Any, acc: Any) -> Any:
    """Adds to each 32-bit lane of `acc` the products of the elements that share that lane in `a` and in `b`."""
    a, b = code.bitcast(a, acc.type), code.bitcast(b, acc.type)
    if a_type == dtypes.int16:
        return code.add(acc, _instruction(code, "vpmaddwd $2, $1, $0", "=v,v,v", a, b))
    if a_type == dtypes.bfloat16:
        return _instruction(code, "vdpbf16ps $3, $2, $0", "=v,0,v,v", acc, a, b)
    unsigned, signed = (a, b) if a_type == dtypes.uint8 else (b, a)
    return _instruction(code, "vpdpbusd $3, $2, $0", "=v,0,v,v", acc, unsigned, signed)


def widen_halves(code: Code, bits: Any) -> Any:
    """float16 to float32. With `fpext`, LLVM would compare and choose among the halves, one at a time."""
    kind = ir.FunctionType(Vector(F32, bits.type.count), [bits.type])
    return code.asm(kind, "vcvtph2ps $1, $0", "=v,v", [bits], side_effect=False)


def stream(code: Code, address: Any, vector: Any) -> None:
    """Writes a register of words. Where the address is aligned, the cache line is neither read first nor kept."""
    skew = code.and_(code.ptrtoint(address, I64), I64(4 * vector.type.count - 1))
    with code.if_else(code.icmp_unsigned("==", skew, I64(0))) as (aligned, otherwise):
        with aligned:
            to = code.as_pointer_to(address, I8)
            kind = ir.FunctionType(VOID, [to.type, vector.type])
            code.asm(kind, "vmovntps $1, ($0)", "r,v,~{memory}", [to, vector], True)
        with otherwise:
            code.write(address, vector)


def byte_mask(code: Code, size: int, first: Any, last: Any, has_masks: bool) -> Any:
    """For the bytes from `first` up to `last` of a register. Without AVX-512's masks, those must bound whole words."""
    first, last = (code.least(code.greatest(x, I64(0)), I64(size)) for x in (first, last))
    if has_masks:
        below = [
            code.select(code.icmp_signed("<", x, I64(64)), code.sub(code.shl(I64(1), x), I64(1)), I64(-1))
            for x in (first, last)
        ]
        return code.and_(code.not_(below[0]), below[1])
    starts = Vector(I32, size // 4)(list(range(0, size, 4)))
    first, last = (code.broadcast(code.trunc(x, I32), size // 4) for x in (first, last))
    is_inside = code.and_(code.icmp_signed(">=", starts, first), code.icmp_signed("<", starts, last))
    return code.select(is_inside, starts.type([-1] * (size // 4)), starts.type(None))


def masked_load(code: Code, address: Any, size: int, mask: Any) -> Any:
    """`size` bytes as words, with zeros for those that the mask leaves out. Their memory need not exist."""
    kind = ir.FunctionType(Vector(I32, size // 4), [address.type, mask.type])
    if mask.type == I64:
        return code.asm(
            kind, "kmovq $2, %k7; vmovdqu8 ($1), $0 {%k7}{z}", "=v,r,r,~{k7},~{memory}", [address, mask], True
        )
    return code.asm(kind, "vmaskmovps ($1), $2, $0", "=x,r,x,~{memory}", [address, mask], True)


def masked_store(code: Code, address: Any, words: Any, mask: Any) -> None:
    kind, given = ir.FunctionType(VOID, [address.type, words.type, mask.type]), [address, words, mask]
    if mask.type == I64:
        code.asm(kind, "kmovq $2, %k7; vmovdqu8 $1, ($0) {%k7}", "r,v,r,~{k7},~{memory}", given, True)
    else:
        code.asm(kind, "vmaskmovps $1, $2, ($0)", "r,x,x,~{memory}", given, True)


def opaque(code: Code) -> None:
    """No instruction. It keeps a short loop from becoming a call of memcpy or memset, which take longer to start."""
    code.asm(ir.FunctionType(VOID, []), "", "", [], True)


def prefetch(code: Code, address: Any, into_l1: bool) -> None:
    address = code.as_pointer_to(address, I8)
    code.asm(ir.FunctionType(VOID, [address.type]), f"prefetcht{0 if into_l1 else 1} ($0)", "r", [address], True)
