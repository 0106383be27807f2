"""The libraries that can run on the default device, and how a call of each is timed there."""

import functools
import importlib
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from types import ModuleType
from typing import NamedTuple

import numpy as np

import xetile as xt
from xetile.base.dtypes import FLOAT8, DType, bfloat16
from xetile.cli.bench import internals
from xetile.cli.bench.timing import Call, Clock, timed
from xetile.cli.bench.work import Array, Host

OURS = "xetile"
TINY_GEMM = "xetile gemm"  # Our product of 16 × 16, beside any other operation whose host time is measured.
# Each library's module, and the library whose arrays it takes. "inductor" is `torch.compile`.
LIBRARIES = {
    "dpnp": ("dpnp", "dpnp"),
    "numpy": ("numpy", "numpy"),
    "torch": ("torch", "torch"),
    "pytblis": ("pytblis", "numpy"),
    "cupy": ("cupy", "cupy"),
    "triton": ("triton", "torch"),
    "inductor": ("torch", "torch"),
}
INTERFACES = "device", "numpy", "dpnp", "patch_dpnp", "torch", "cupy"
_USABLE = {
    "cpu": ("dpnp", "numpy", "torch", "pytblis"),
    "xe": ("dpnp", "torch", "triton", "inductor"),
    "card": ("torch", "cupy", "triton", "inductor"),
}
_FOREIGN = bfloat16, *FLOAT8  # NumPy and dpnp have no arithmetic in these types.


def to_device(x: Host, **place: object) -> Array:
    """`x` on the default device, where each matrix keeps its memory order."""
    if x.flags.c_contiguous:
        return xt.asarray(x, **place)  # type: ignore[arg-type]
    return to_device(x.mT, **place).transpose(*range(x.ndim - 2), -1, -2)


def _to_torch(x: Host, device: str) -> Array:
    import torch

    bits = x.view(f"i{x.itemsize}") if x.dtype in _FOREIGN else x
    return torch.from_numpy(bits).view(getattr(torch, x.dtype.name)).to(device)


def is_narrow(dtype: DType) -> bool:
    """NumPy has no fast kernel for such a type, so its users keep such arrays in float32."""
    return dtype.itemsize < 4 and dtype.name not in ("bool", "int16", "uint16")


class Library(NamedTuple):
    name: str
    module: ModuleType
    put: Callable[[Host], Array]
    wait: Callable[[], object] | None  # It is None if each call waits by itself.

    def computes_in(self, dtype: DType) -> bool:
        return self.name not in ("dpnp", "cupy") or dtype not in _FOREIGN


class Bench:
    """The default device."""

    def __init__(self) -> None:
        self.name, self.cores = internals.device_facts()
        self.dry_run = internals.is_dry_run()
        probe = xt.empty(1)
        self.target = xt.tile.target_of(probe)
        self.kind = "card" if on_card() else "cpu" if probe.sycl_device.is_cpu else "xe"
        self._place: dict[str, Array] = {}
        if self.kind == "xe" and not self.dry_run:
            import dpctl

            self._place["sycl_queue"] = dpctl.SyclQueue(probe.sycl_context, probe.sycl_device, "enable_profiling")
        self._queue = None if on_card() else self._place.get("sycl_queue", probe.sycl_queue)

    def has(self, name: str) -> bool:
        """Whether the library is installed, and can use this device."""
        module, arrays = LIBRARIES[name]
        if name not in _USABLE[self.kind] or not find_spec(module) or not find_spec(arrays):
            return False
        if arrays != "torch" or self.kind == "cpu":
            return True
        return not self.dry_run and bool(self._torch_runtime().is_available())

    def _torch_runtime(self) -> Array:
        return getattr(importlib.import_module("torch"), "cuda" if self.kind == "card" else "xpu")

    def interface(self, name: str) -> str:
        """The name that "device" stands for here. It stays on a card that has neither PyTorch nor CuPy."""
        return next(filter(self.has, _USABLE[self.kind][:2]), name) if name == "device" else name

    def library(self, name: str) -> Library:
        name = "dpnp" if name == "patch_dpnp" else self.interface(name)
        module, arrays = LIBRARIES.get(name, ("xetile", name))
        loaded = importlib.import_module(module)
        if arrays == "numpy":
            return Library(name, loaded, np.asarray, None)
        if arrays != "torch":
            wait = internals.wait if self._queue is None else self._queue.wait
            return Library(name, loaded, functools.partial(to_device, **self._place), wait)
        place = {"cpu": "cpu", "xe": "xpu", "card": f"cuda:{internals.card_number()}"}[self.kind]
        synchronize = None if self.kind == "cpu" else functools.partial(self._torch_runtime().synchronize, place)
        return Library(name, loaded, functools.partial(_to_torch, device=place), synchronize)

    def set_precision(self, dtype: str) -> None:
        """PyTorch's convolutions would otherwise round float32 to tf32. cuDNN picks its fastest kernel by trial."""
        if self.kind == "card" and self.has("torch"):
            backends = sys.modules["torch"].backends
            backends.cuda.matmul.allow_tf32 = backends.cudnn.allow_tf32 = dtype == "tf32"
            backends.cudnn.benchmark = True

    def clock(self, call: Call, library: Library | None) -> Clock:
        """On a CPU, the time until the work has ended. On a GPU, the time between events, with a cold cache.

        With no library, the call is a launch on xetile's own default queue.
        """
        if self.kind == "card":
            return functools.partial(internals.card_seconds, call)
        wait = library.wait if library else internals.wait
        if self.kind == "xe" and library:
            return functools.partial(self._by_sycl_events if library.name == "dpnp" else self._by_xpu_events, call)
        return functools.partial(timed, (lambda: (call(), wait())) if wait else call)

    @functools.cached_property
    def _eviction(self) -> Array:
        """Writing this array empties an Intel GPU's cache, and meanwhile the host gets ahead of the GPU."""
        cache = xt.empty(1).sycl_device.global_mem_cache_size
        return xt.empty(max(2 * cache, 256 << 20) // 4, **self._place)

    def _by_sycl_events(self, call: Call) -> float:
        import dpctl

        timer = dpctl.SyclTimer(device_timer="order_manager")
        self._eviction.fill(1)
        with timer(self._eviction.sycl_queue):
            call()
        return float(timer.dt.device_dt)

    def _by_xpu_events(self, call: Call) -> float:
        import torch

        start, end = (torch.xpu.Event(enable_timing=True) for _ in range(2))
        torch.ones(self._eviction.size, device="xpu")
        for step in start.record, call, end.record, end.synchronize:
            step()
        return float(start.elapsed_time(end) / 1000)


def as_graph(calls: list[Call], is_ours: bool) -> Call:
    """A card's calls as one graph."""
    import torch

    if is_ours:
        return xt.record(lambda: [call() for call in calls])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    return lambda: graph.replay()


@contextmanager
def watching_onednn(notes: list[str]) -> Iterator[None]:
    """PyTorch decides by processor, type and shape, so read the log that oneDNN writes to descriptor 1."""
    import torch

    sys.stdout.flush()
    with tempfile.TemporaryFile() as log:
        saved = os.dup(1)
        try:
            os.dup2(log.fileno(), 1)
            with torch.backends.mkldnn.verbose(torch.backends.mkldnn.VERBOSE_ON):
                yield
        finally:
            os.dup2(saved, 1)
            os.close(saved)
        log.seek(0)
        notes += ["oneDNN"] * any(b",exec," in line and b",reorder," not in line for line in log)


def on_card() -> bool:
    return internals.card_number() is not None


# The rest serves `xetile report`, which times one product beside the vendor's.


class Product(NamedTuple):
    call: Call

    def first_call(self) -> tuple[Host, float]:
        start = time.perf_counter()
        return xt.asnumpy(self.call()), time.perf_counter() - start


def _product(function: Callable[..., Array], *arrays: Array) -> Product:
    def awaited() -> Array:
        result = function(*arrays)
        internals.wait()
        return result

    return Product(functools.partial(function, *arrays) if on_card() else awaited)


def ours(a: Array, b: Array) -> Product:
    return _product(xt.gemm, a, b)


class Peer(NamedTuple):
    library: str

    def takes(self, dtype: str) -> bool:
        return self.library == "torch" or dtype != "bf16"

    def prepare(self, a: Host, b: Host) -> Product:
        library = Bench().library(self.library)
        return _product(library.module.matmul, library.put(a), library.put(b))


PEERS, CARD_PEERS = (Peer("dpnp"),), (Peer("torch"),)
