"""XeTLA's named barriers, at which only some sub-groups meet, and only the consumers among them wait."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from xetile.base import dtypes
from xetile.base.checks import in_range
from xetile.compiler.context import emitter
from xetile.compiler.staging import function
from xetile.compiler.values import scalar
from xetile.tile.sync import sub_group_id

_MOST = 15  # sm_90 has 16 and Xe 32, of which one is the work-group's own


def _is_among(members: frozenset[int]) -> Any:
    if len(members) in (0, emitter().sub_groups):
        return bool(members)
    return scalar(sum(1 << x for x in members), dtypes.uint32) >> sub_group_id().astype(dtypes.uint32) & 1 != 0


@dataclass(frozen=True)
class NamedBarrier:
    """Made by `named_barrier`. A method does nothing in a sub-group that has no such role."""

    producers: frozenset[int]
    consumers: frozenset[int]
    _signal: Callable[[bool, bool], None]

    @function
    def arrive(self) -> None:
        """A producer signals, and goes on. One that is a consumer too signals when it waits."""
        if _is_among(self.producers - self.consumers):
            self._signal(True, False)
        emitter().memory_changed()

    @function
    def wait(self) -> None:
        """A consumer waits for all members. It then sees what the producers stored to local memory before arriving."""
        if _is_among(self.consumers - self.producers):
            self._signal(False, True)
        if _is_among(self.consumers & self.producers):
            self._signal(True, True)
        emitter().memory_changed()

    def arrive_wait(self) -> None:
        self.arrive()
        self.wait()


def _members(given: Any, argument: str) -> frozenset[int]:
    if not isinstance(given, Iterable):
        raise TypeError(f"{argument} is {given!r}; list the numbers of the sub-groups, as in range(2) or [0, 3]")
    if not (members := frozenset(in_range(x, f"each of {argument}", 0, emitter().sub_groups - 1) for x in given)):
        raise ValueError(f"{argument} is empty; name at least one sub-group")
    return members


def named_barrier(producers: Iterable[int], consumers: Iterable[int]) -> NamedBarrier:
    """A barrier for these sub-groups, which are constants. One that is in both has XeTLA's role `producer_consumer`."""
    emit, producers, consumers = emitter(), _members(producers, "producers"), _members(consumers, "consumers")
    emit.named_barriers += 1
    emit.group.asks_size = True
    if emit.named_barriers > _MOST:
        raise ValueError(f"a kernel has at most {_MOST} named barriers; make them before a loop, and use them again")
    signal = emit.named_barrier(len(producers), len(consumers), len(producers | consumers))
    return NamedBarrier(producers, consumers, signal)
