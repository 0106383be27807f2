"""Where a sub-group is, and how it meets the others: barriers and fences."""

from typing import Any

from xetile.base import dtypes
from xetile.base.checks import in_range
from xetile.compiler.context import emitter
from xetile.compiler.facts import NATURAL
from xetile.compiler.values import Index, Scalar, scalar
from xetile.hardware.enums import as_member, fence_op, fence_scope, memory_kind


def num_groups(axis: int = 0) -> Index:
    """The grid's extent along an axis."""
    return emitter().grid[in_range(axis, "axis", 0, len(emitter().grid) - 1)]


def group_id(axis: int = 0) -> Scalar:
    """This work-group's place along an axis of the grid. Neighbours along the last axis are launched together."""
    place, grid = Scalar(dtypes.uint32, emitter().builtins.group_id()), emitter().grid  # unsigned division is shorter
    for extent in grid[in_range(axis, "axis", 0, len(grid) - 1) + 1 :]:
        place //= scalar(extent, dtypes.uint32)
    return Scalar(dtypes.int32, (place % scalar(grid[axis], dtypes.uint32) if axis else place).register, NATURAL)


def num_sub_groups() -> int:
    """In a work-group: a constant."""
    emitter().group.asks_size |= not emitter().group.is_busy
    return emitter().sub_groups


def sub_group_id() -> Scalar:
    """This sub-group's place in its work-group, from 0."""
    emit = emitter()
    own = Scalar(
        dtypes.int32, emit.group.member().register, NATURAL.below(emit.sub_groups) if emit.guarded else NATURAL
    )
    emit.group.asks_size |= not emit.group.is_in_main_loop
    if not emit.group.is_busy:
        emit.group.uneven[id(own.register)] = "tile.sub_group_id", own
    return own


def barrier() -> None:
    """Waits for the work-group's other sub-groups, whose stores to local memory are then visible."""
    emitter().builtins.barrier()
    emitter().group.has_barriers = True
    emitter().memory_changed()


def barrier_arrive() -> None:
    """The first half of a barrier that orders no memory. Every sub-group alternates this and `barrier_wait`."""
    emitter().builtins.split_barrier(arrive=True)


def barrier_wait() -> None:
    """The second half of a barrier: it returns once every sub-group has arrived."""
    emitter().builtins.split_barrier(arrive=False)
    emitter().group.has_barriers = True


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
