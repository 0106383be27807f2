"""Where a sub-group is, and how it meets the others: barriers, fences and atomics."""

from typing import Any

from xetile.hardware import dtypes
from xetile.hardware.enums import as_member, atomic_op, fence_op, fence_scope, memory_kind
from xetile.tile.context import emitter
from xetile.tile.hints import checked_hints
from xetile.tile.memory import Pointer
from xetile.tile.values import Scalar, scalar

_OPERAND_COUNTS = {"iinc": 0, "idec": 0, "load": 0, "cmpxchg": 2, "fcmpxchg": 2}


def group_id() -> Scalar:
    return Scalar(dtypes.int32, emitter().builtins.group_id())


def sub_group_id() -> Scalar:
    return Scalar(dtypes.int32, emitter().builtins.sub_group_id())


def barrier() -> None:
    """Waits for the work-group's other sub-groups, whose stores to local memory are then visible."""
    emitter().builtins.barrier()
    emitter().memory_changed()


def barrier_arrive() -> None:
    """The first half of a barrier that orders no memory. Every sub-group alternates this and `barrier_wait`."""
    emitter().builtins.split_barrier(arrive=True)


def barrier_wait() -> None:
    emitter().builtins.split_barrier(arrive=False)


def fence(kind: Any = "untyped_global", op: Any = None, scope: Any = "gpu") -> None:
    """Orders this sub-group's accesses. With no `op`, it releases and acquires: the compiler picks the operation."""
    kind, scope = as_member(memory_kind, kind, "kind"), as_member(fence_scope, scope, "scope")
    op, target = None if op is None else as_member(fence_op, op, "op"), emitter().target
    if kind == memory_kind.typed_global:
        raise ValueError("kind: typed_global orders images, which kernels cannot reach; use untyped_global")
    if op is not None and (missing := {op.name, scope.name}.intersection(target.lacks)):
        raise ValueError(f"{target.name} has no fence with {missing.pop()}; leave `op` out, or use another one")
    emitter().builtins.fence(kind, op, scope)
    emitter().memory_changed()


def atomic(op: Any, pointer: Pointer, *operands: Any, hints: Any = None) -> Scalar:
    """Updates one 32-bit element, once for the sub-group, and gives its old value. It orders no other access.

    A compare-and-exchange takes the expected value and then the new one.
    """
    op = as_member(atomic_op, op, "op")
    allowed = (dtypes.float32,) if op.name.startswith("f") else (dtypes.int32, dtypes.uint32)
    if pointer.dtype not in allowed:
        raise TypeError(f"atomic {op.name} works on {' or '.join(map(str, allowed))}, not on {pointer.dtype}")
    if len(operands) != (count := _OPERAND_COUNTS.get(op.name, 1)):
        raise TypeError(f"atomic {op.name} takes {count} operands, not {len(operands)}")
    registers = [scalar(x, pointer.dtype).register for x in operands]
    old = emitter().atomic(op, pointer.register, registers, checked_hints("atomic", hints))
    emitter().memory_changed()
    return Scalar(pointer.dtype, old)
