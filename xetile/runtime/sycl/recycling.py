"""Reuse of the memory of results that nothing refers to any more.

The CPU runtime gives each freed block back to the system, so a new result would fault on every one of its pages. dpctl
owns a block through a C++ `shared_ptr`, and each memory object and each of dpnp's queued kernels has a share of it. So
a block is idle when ours is the only share. A Python object as the owner would be simpler, but dpnp would then put
tasks on the queue that need the GIL.
"""

import collections
import ctypes
import threading
from collections.abc import Callable, Hashable
from typing import Any

import dpctl.memory._memory

from xetile.runtime.capsules import capsule_contents

LEAST, MOST = 1 << 14, 64 << 20  # bytes of a block
_TOTAL, _BLOCKS, _QUEUES = 128 << 20, 32, 4  # that are watched, whether in use or not
_WORD = ctypes.sizeof(ctypes.c_void_p)
_shared_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object)(
    capsule_contents(dpctl.memory._memory.__pyx_capi__["Memory_GetOpaquePointer"])
)


class _Block:
    def __init__(self, kind: Hashable, memory: Any) -> None:
        self.kind, self.memory, self.queue = kind, memory, memory.sycl_queue
        # In libstdc++, a shared_ptr's second word points to its control block, whose second word starts with the count.
        control = ctypes.c_uint64.from_address(_shared_pointer(memory) + _WORD).value
        self.shares = ctypes.c_int.from_address(control + _WORD)


class Recycler:
    """Watches the blocks that it last gave out. One that it stops watching is freed with its last other share."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._blocks: collections.deque[_Block] = collections.deque()

    def take(self, kind: Hashable, allocate: Callable[[], Any]) -> Any:
        """A memory object for an idle block of this kind, or else for a new one."""
        with self._lock:
            idle = next((x for x in reversed(self._blocks) if x.shares.value == 1 and x.kind == kind), None)
            if idle is not None:
                self._blocks.remove(idle)
            block = idle or _Block(kind, allocate())
            self._blocks.append(block)
            while not idle and self._has_too_many():
                self._blocks.popleft()
            return type(block.memory)(block.memory)

    def _has_too_many(self) -> bool:
        """A block serves only its own queue, and nothing tells when a queue is dropped."""
        size = sum(x.memory.nbytes for x in self._blocks)
        return len(self._blocks) > _BLOCKS or size > _TOTAL or len({x.queue for x in self._blocks}) > _QUEUES
