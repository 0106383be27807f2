"""Running CPU kernels with no SYCL launch, which takes longer than a small product."""

import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from xetile.core import ALIGNMENT, Launch
from xetile.core.arguments import ScalarBlock
from xetile.targets.cpu import crew, native

_loading = threading.RLock()
_functions: dict[str, int] = {}
_libc = ctypes.CDLL(None)
_libc.aligned_alloc.restype = ctypes.c_void_p


def zeroed(size: int) -> tuple[int, Any]:
    """The address, which is aligned, and the owner."""
    address = (block := np.zeros(size + ALIGNMENT, np.uint8)).ctypes.data
    return address + -address % ALIGNMENT, block


class Direct:
    """A kernel's machine code, and the layout of the block of words that it takes."""

    def __init__(self, function: int, launch: Launch) -> None:
        self.function, self.groups, self.names = function, launch.groups, launch.parameters.arrays
        self._scalars = ScalarBlock(launch.parameters)
        self._layout = struct.Struct(f"{2 + len(self.names)}Q{self._scalars.format.format}")
        self.words = ctypes.c_uint64 * (self._layout.size // 8)

    @classmethod
    def of(cls, launch: Launch) -> "Direct | None":
        """None if the kernel needs SYCL."""
        if not launch.target.is_cpu or launch.target.emulated:
            return None
        with _loading:
            if launch.key not in _functions:
                _functions[launch.key] = native.load(launch)
        return cls(_functions[launch.key], launch) if _functions[launch.key] else None

    def fill(self, words: Any, values: Mapping[str, Any], workspaces: Mapping[str, int]) -> Any:
        """`workspaces` has the address of each that `values` lacks."""
        arrays = [values[name].pointer if name in values else workspaces[name] for name in self.names]
        self._layout.pack_into(words, 0, 0, self.groups, *arrays, *self._scalars.filled(values))
        return words


class Crew:
    """A thread for each further core. They live as long as the process, and so does their state."""

    def __init__(self, cores: int) -> None:
        (serve, run), self.lock = crew.load(), threading.RLock()
        ctypes.memset(state := _libc.aligned_alloc(ALIGNMENT, crew.STATE_BYTES), 0, crew.STATE_BYTES)
        for _ in range(cores - 1):  # if one cannot start, the others do its part
            _libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, ctypes.c_void_p(serve), ctypes.c_void_p(state))
        kind = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)
        self._run = functools.partial(kind(run), state, cores - 1)

    def runner(self, steps: Sequence[tuple[Direct, Any]]) -> Callable[[], None]:
        """It runs each kernel on its block, as that is then."""
        table = (ctypes.c_uint64 * (2 * len(steps)))(
            *(x for kernel, words in steps for x in (kernel.function, ctypes.addressof(words)))
        )
        table.kept, lock, start = steps, self.lock, functools.partial(self._run, table, len(steps))  # type: ignore[attr-defined]

        def run() -> None:
            with lock:
                start()

        return run


@functools.cache
def _crew(cores: int) -> Crew:
    return Crew(cores)


def crew_for(cores: int) -> Crew:
    with _loading:
        return _crew(cores)
