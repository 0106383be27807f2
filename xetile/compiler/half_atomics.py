"""Atomics on 16-bit floats, which no target has. Each swaps the word around its element until nobody else has."""

from typing import Any

from xetile.base import dtypes
from xetile.base.dtypes import DType
from xetile.compiler.arithmetic import Arithmetic
from xetile.compiler.builtins import Builtins
from xetile.compiler.code import I8, I16, I32, I64
from xetile.compiler.hints import Hints
from xetile.hardware.enums import atomic_op

_NAMES = {atomic_op.fadd: "add", atomic_op.fsub: "sub", atomic_op.fmin: "fmin", atomic_op.fmax: "fmax"}


def on_half(
    builtins: Builtins, math: Arithmetic, op: atomic_op, dtype: DType, pointer: Any, operands: list[Any], hints: Hints
) -> Any:
    code = builtins.code
    skew = code.and_(code.ptrtoint(pointer, I64), I64(2))
    word = code.as_pointer_to(code.at(code.as_pointer_to(pointer, I8), code.neg(skew)), I32)
    shift, guess = code.trunc(code.mul(skew, I64(8)), I32), code.read(word)
    before, again, after = code.block, code.append_basic_block(), code.append_basic_block()
    code.branch(again)
    code.position_at_end(again)
    seen = code.phi(I32)
    seen.add_incoming(guess, before)
    old = code.trunc(code.lshr(seen, shift), I16)
    if op == atomic_op.fcmpxchg:
        new = code.select(code.icmp_unsigned("==", old, operands[0]), operands[1], old)
    else:
        wide = (math.convert(x, dtype, dtypes.float32) for x in (old, *operands))
        new = math.convert(math.apply(_NAMES[op], dtypes.float32, *wide), dtypes.float32, dtype)
    swapped = code.xor(seen, code.shl(code.zext(code.xor(old, new), I32), shift))
    found = builtins.atomic(atomic_op.cmpxchg, word, [seen, swapped], hints)
    seen.add_incoming(found, code.block)
    code.cbranch(code.icmp_unsigned("==", found, seen), after, again)
    code.position_at_end(after)
    return old
