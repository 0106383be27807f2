"""Launching on the threads of PyTorch's OpenMP pool, which spin on the cores between its operations."""

import ctypes
import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from xetile.core import Launch
from xetile.core.device import Loaded
from xetile.runtime.direct import Direct, zeroed

_KERNEL = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class Pool:
    """`library` is the path of a loaded one that uses OpenMP. Launches take turns, and share their workspaces."""

    def __init__(self, library: str) -> None:
        self.parallel: Any = getattr(ctypes.CDLL(library), "GOMP_parallel", None)
        if self.parallel is not None:
            self.parallel.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
        self.lock = threading.RLock()
        self._workspaces: dict[str, tuple[int, Any, int]] = {}

    def workspace(self, name: str, size: int) -> tuple[int, Any, int]:
        """Its address, owner and size."""
        with self.lock:
            if (kept := self._workspaces.get(name)) is None or kept[2] < size:
                kept = self._workspaces[name] = *zeroed(size), size
            return kept

    def load(self, launch: Launch) -> "PoolLauncher | None":
        """None if the kernel needs SYCL."""
        kernel = None if self.parallel is None else Direct.of(launch)
        return PoolLauncher(self, kernel, launch) if kernel else None


class PoolLauncher(Loaded):
    def __init__(self, pool: Pool, kernel: Direct, launch: Launch) -> None:
        self._pool, self._kernel, self._sizes, self._alone = pool, kernel, launch.workspaces, _KERNEL(kernel.function)

    def _start(self, values: Mapping[str, Any]) -> tuple[Any, Callable[[], None]]:
        """A block, and the call that runs the kernel on it."""
        kernel, own = self._kernel, {x: self._pool.workspace(x, size) for x, size in self._sizes.items()}
        words = kernel.fill(kernel.words(), values, {name: x[0] for name, x in own.items()})
        words.kept = own
        start: Any = (self._pool.parallel, kernel.function, words, 0, 0) if kernel.groups > 1 else (self._alone, words)
        return words, functools.partial(*start)

    def launch(self, values: Mapping[str, Any]) -> None:
        run = self._start(values)[1]
        with self._pool.lock:
            run()

    def bound(self, values: Mapping[str, Any], names: Sequence[str]) -> Callable[[Sequence[int]], None]:
        """The same launch for other addresses of these arrays, which must be all that it has."""
        (words, run), lock = self._start(values), self._pool.lock
        places = [2 + self._kernel.names.index(name) for name in names]

        def launch(addresses: Sequence[int]) -> None:
            with lock:
                words[0] = 0
                for place, address in zip(places, addresses, strict=True):
                    words[place] = address
                run()

        return launch
