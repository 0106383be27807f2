"""Reuse of the memory of results that nothing refers to any more.

The CPU runtime gives each freed block back to the system, so a new result would fault on every one of its pages.
"""

import collections
import ctypes
import sys
import threading
from collections.abc import Callable, Hashable
from typing import Any

import dpctl.memory._memory

LEAST, MOST = 1 << 16, 64 << 20  # bytes of a block
_TOTAL, _BLOCKS = 128 << 20, 32  # that are watched, whether in use or not


def _exported(name: str, result: Any, *arguments: Any) -> Any:
    """A function of dpctl's C interface."""
    capsule, python = dpctl.memory._memory.__pyx_capi__[name], ctypes.pythonapi
    signature = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", python))(capsule)
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(("PyCapsule_GetPointer", python))
    return ctypes.PYFUNCTYPE(result, *arguments)(pointer(capsule, signature))


class _SharedPointer(ctypes.Structure):
    """A `std::shared_ptr` of libstdc++. Its control block has a pointer to a virtual table, then the use count."""

    _fields_ = ("pointer", ctypes.c_void_p), ("control", ctypes.POINTER(ctypes.c_int * 3))


_shared_pointer = _exported("Memory_GetOpaquePointer", ctypes.POINTER(_SharedPointer), ctypes.py_object)


class _Block:
    def __init__(self, kind: Hashable, memory: Any) -> None:
        self.kind, self.memory = kind, memory

    @property
    def is_idle(self) -> bool:
        """No array has it, and no queued kernel: dpnp keeps a kernel's arguments by copies of the shared pointer."""
        return sys.getrefcount(self.memory) == 2 and _shared_pointer(self.memory)[0].control[0][2] == 1


class Recycler:
    """Watches the blocks that it last gave out. One that it stops watching is freed as usual."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._blocks: collections.deque[_Block] = collections.deque()

    def take(self, kind: Hashable, allocate: Callable[[], Any]) -> Any:
        """An idle block of this kind, or else a new one."""
        with self._lock:
            idle = next((block for block in reversed(self._blocks) if block.kind == kind and block.is_idle), None)
            if idle is not None:
                self._blocks.remove(idle)
                self._blocks.append(idle)
                return idle.memory
            self._blocks.append(_Block(kind, memory := allocate()))
            while len(self._blocks) > _BLOCKS or sum(block.memory.nbytes for block in self._blocks) > _TOTAL:
                self._blocks.popleft()
            return memory
