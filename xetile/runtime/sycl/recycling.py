"""Reuse of the memory of results that nothing refers to any more.

The CPU runtime gives each freed block back to the system, so a new result would fault on every one of its pages.
A result's memory object does not own its block, but holds a lease of it. dpctl and dpnp keep such an object alive, by
an ordinary Python reference, for as long as an array or a queued kernel uses it. A block whose lease died is idle.
"""

import collections
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any

LEAST, MOST = 1 << 14, 64 << 20  # bytes of a block
_TOTAL, _BLOCKS = 128 << 20, 32  # that are watched, whether in use or not


class Lease:
    def __init__(self, memory: Any, interface: dict[str, Any]) -> None:
        self.memory, self.__sycl_usm_array_interface__ = memory, interface


class _Block:
    def __init__(self, kind: Hashable, memory: Any) -> None:
        self.kind, self.memory, self._interface = kind, memory, memory.__sycl_usm_array_interface__

    def lend(self, queue: Any) -> Lease:
        self.lease = weakref.ref(lease := Lease(self.memory, self._interface | {"syclobj": queue}))
        return lease


class Recycler:
    """Watches the blocks that it last gave out. One that it stops watching is freed with its lease."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._blocks: collections.deque[_Block] = collections.deque()

    def take(self, kind: Hashable, allocate: Callable[[], Any], queue: Any = None) -> Lease:
        """Of an idle block of this kind, or else of a new one. Arrays over it belong to `queue`."""
        with self._lock:
            idle = next((x for x in reversed(self._blocks) if x.lease() is None and x.kind == kind), None)
            if idle is not None:
                self._blocks.remove(idle)
            lease = (block := idle or _Block(kind, allocate())).lend(queue)
            self._blocks.append(block)
            while not idle and (len(self._blocks) > _BLOCKS or sum(x.memory.nbytes for x in self._blocks) > _TOTAL):
                self._blocks.popleft()
            return lease
