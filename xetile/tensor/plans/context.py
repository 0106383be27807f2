"""A context: one device, and the cache of what has been planned for it."""

import collections
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from xetile.base.checks import as_flag, in_range
from xetile.runtime.devices import device_at
from xetile.tensor.enums import Algorithm, member

_T = TypeVar("_T")


@dataclass(frozen=True)
class PlanPreference:
    """`kernel_rank` takes the cost model's best kernel (0), its second best (1), and so on.

    With `jit`, kernels are built with the plan and not at its first execution. With `autotune`, that many successive
    plans for one contraction each try another kernel, and the later ones get the fastest. Without `cache`, a plan
    shares nothing with others.
    """

    algorithm: Any = Algorithm.DEFAULT
    kernel_rank: int = 0
    jit: bool = False
    autotune: int = 0
    cache: bool = True

    def __post_init__(self) -> None:
        algorithm = member(Algorithm, self.algorithm, "algorithm")
        if algorithm in (Algorithm.TTGT, Algorithm.TGETT):
            raise ValueError(f"algorithm {algorithm.name} is not supported, since nothing is transposed; use GETT")
        counts = {name: in_range(getattr(self, name), name, 0, 1 << 10) for name in ("kernel_rank", "autotune")}
        if self.autotune and not self.cache:
            raise ValueError("autotune keeps its times in the cache; leave cache=True")
        vars(self).update(counts, algorithm=algorithm, jit=as_flag(self.jit, "jit"), cache=as_flag(self.cache, "cache"))


class Context:
    """`queue` is a SYCL queue, or an array on the device. The cache keeps the `cache_size` plans last asked for."""

    def __init__(self, queue: Any = None, cache_size: int = 64) -> None:
        self._device = device_at(queue, "queue")
        self._lock, self._entries = threading.RLock(), collections.OrderedDict[Any, Any]()
        self.resize_cache(cache_size)

    @property
    def queue(self) -> Any:
        """The SYCL queue, or None on a CUDA device."""
        return getattr(self._device, "queue", None)

    @property
    def cache_size(self) -> int:
        return self._size

    @property
    def cached_plans(self) -> int:
        return len(self._entries)

    def resize_cache(self, cache_size: int) -> None:
        """Empties the cache. With a size of 0 it is off."""
        with self._lock:
            self._size = in_range(cache_size, "cache_size", 0, 1 << 31)
            self._entries.clear()

    def synchronize(self) -> None:
        """Waits for the queue's work."""
        self._device.wait()

    def _cached(self, key: Any, make: Callable[[], _T]) -> _T:
        with self._lock:
            entry: _T = self._entries.pop(key, None) or make()
            self._entries[key] = entry
            if len(self._entries) > self._size:
                self._entries.popitem(last=False)
            return entry
