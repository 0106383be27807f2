"""The x86 instructions that SPIR-V cannot name, as inline assembly, and their models."""

from typing import Any

from llvmlite import ir

from xetile.base import dtypes
from xetile.base.dtypes import DType
from xetile.compiler.code import I8, I64, VOID, Code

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


def opaque(code: Code) -> None:
    """No instruction. It keeps a short loop from becoming a call of memcpy or memset, which take longer to start."""
    code.asm(ir.FunctionType(VOID, []), "", "", [], True)


def prefetch(code: Code, address: Any, into_l1: bool) -> None:
    address = code.as_pointer_to(address, I8)
    code.asm(ir.FunctionType(VOID, [address.type]), f"prefetcht{0 if into_l1 else 1} ($0)", "r", [address], True)
