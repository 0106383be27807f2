"""Accesses with an address for each element: gathers, scatters and atomics."""

from typing import Any

from xetile.base import dtypes
from xetile.compiler.context import emitter
from xetile.compiler.descriptors import Pointer
from xetile.compiler.hints import checked_hints
from xetile.compiler.operations import indices
from xetile.compiler.values import Scalar, Tile, Value, as_tile, broadcast_shape, cast, full, scalar
from xetile.hardware.enums import as_member, atomic_op

_OPERAND_COUNTS = {"iinc": 0, "idec": 0, "load": 0, "cmpxchg": 2, "fcmpxchg": 2}
_WORDS = dtypes.int32, dtypes.uint32, dtypes.int64, dtypes.uint64


def _pointer(base: Any) -> Pointer:
    if not isinstance(base, Pointer):
        raise TypeError(f"expected a pointer, not a {type(base).__name__}; a descriptor's is its `.base`")
    return base


def writable(base: Any) -> Pointer:
    if _pointer(base).read_only:
        raise ValueError("this array is read-only; pass a writable one")
    emitter().writes_by_address |= base.bare
    emitter().written.append(base.register)
    return _pointer(base)


def _spread(offsets: Tile, mask: Any, *more: Any) -> tuple[int, list[Tile]]:
    """The count of columns, and the values in one shape. The mask also hides what a last register has to spare.

    A single column fills all lanes, so it becomes the first of two.
    """
    if as_tile(offsets, "offsets").dtype.kind not in "iu":
        raise TypeError(f"offsets is a tile of {offsets.dtype}; use integers")
    mask = cast(True if mask is None else mask, dtypes.bool_)
    rows, cols = broadcast_shape(x for x in (offsets, mask, *more) if isinstance(x, Tile))
    shape = rows, max(2, cols)
    real = indices((1, shape[1]))[1] < cols
    return cols, [full(shape, x) for x in (offsets.astype(dtypes.int64), mask & real, *more)]


def gather(base: Pointer, offsets: Tile, mask: Any = None, hints: Any = None) -> Tile:
    """`base[offsets]` where the mask is true, and zero elsewhere. There Xe reads `base[0]` in its place."""
    cols, (offsets, mask) = _spread(offsets, mask)
    x = emitter().gather(_pointer(base), offsets, mask, checked_hints("load", hints))
    return x[:, :1] if cols == 1 else x


def scatter(base: Pointer, offsets: Tile, mask: Any, x: Any, hints: Any = None) -> None:
    """`base[offsets] = x` where the mask is true."""
    _, (offsets, mask, x) = _spread(offsets, mask, cast(x, writable(base).dtype))
    emitter().scatter(base, offsets, mask, x, checked_hints("store", hints))
    emitter().memory_changed()


def _checked(op: Any, base: Pointer, operands: tuple[Any, ...]) -> tuple[atomic_op, list[Value]]:
    op = as_member(atomic_op, op, "op")
    dtype = (_pointer if op is atomic_op.load else writable)(base).dtype
    allowed = dtypes.FLOATS if op.name.startswith("f") else _WORDS
    if dtype not in allowed:
        raise TypeError(f"atomic {op.name} works on {', '.join(map(str, allowed))}, not on {dtype}")
    if len(operands) != (count := _OPERAND_COUNTS.get(op.name, 1)):
        raise TypeError(f"atomic {op.name} takes {count} operands, not {len(operands)}")
    return op, [cast(x, dtype) for x in operands]


def atomic(op: Any, pointer: Pointer, *operands: Any, hints: Any = None) -> Scalar:
    """Updates one element, once for the sub-group, and gives its old value. It orders no other access.

    A compare-and-exchange takes the expected value and then the new one.
    """
    op, values = _checked(op, pointer, operands)
    registers = [scalar(x).register for x in values]
    old = emitter().atomic(op, pointer.dtype, pointer.register, registers, checked_hints("atomic", hints))
    emitter().memory_changed()
    return Scalar(pointer.dtype, old)


def atomic_scatter(op: Any, base: Pointer, offsets: Tile, mask: Any, *operands: Any, hints: Any = None) -> Tile:
    """`atomic` on `base[offsets]` where the mask is true. It gives the old values there, and zero elsewhere."""
    op, values = _checked(op, base, operands)
    cols, (offsets, mask, *tiles) = _spread(offsets, mask, *values)
    old = emitter().atomic_scatter(op, base, offsets, mask, tiles, checked_hints("atomic", hints))
    emitter().memory_changed()
    return old[:, :1] if cols == 1 else old
