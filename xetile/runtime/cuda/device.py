"""One library's current stream on a card, as a `Device`."""

import itertools
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from xetile.core import COUNTERS, Device, Launch, Machine, Tensor
from xetile.core.device import check_not_recording
from xetile.core.program import Executable, Step
from xetile.runtime.cuda.cards import Card, call
from xetile.runtime.cuda.launching import Graph, among, launches


class CudaDevice(Device):
    kind = "cuda"

    def __init__(self, card: Card) -> None:
        super().__init__(f"cuda:{card.index} ({card.name})")
        self.card, self.place, self._counters = card, card, dict[int, tuple[int, Any, int]]()

    @abstractmethod
    def stream(self) -> int:
        """The current one."""

    def own_machine(self) -> Machine:
        return self.card.machine

    def facts(self) -> dict[str, object]:
        return self.card.facts()

    def is_capturing(self) -> bool:
        with self.card:
            return bool(call("cuStreamIsCapturing", self.stream()))

    def _transfer(self, name: str, to: int, source: int, size: int) -> None:
        if self.is_capturing():
            raise RuntimeError(
                "this call copies to or from the host, which no CUDA graph can capture; make it once before the capture"
            )
        with self.card:
            call(name, to, source, size, self.stream())
        self.wait()

    def write(self, tensor: Tensor, host: np.ndarray[Any, Any]) -> None:
        if host.size:
            self._transfer("cuMemcpyHtoDAsync", tensor.pointer, host.ctypes.data, host.nbytes)

    def read(self, tensor: Tensor) -> np.ndarray[Any, Any]:
        low, high = tensor.byte_bounds
        if not (span := np.empty(high - low, np.uint8)).size:
            return np.empty(tensor.shape, tensor.dtype)
        self._transfer("cuMemcpyDtoHAsync", span.ctypes.data, low, span.size)
        host: np.ndarray[Any, Any] = np.ndarray(
            tensor.shape, tensor.dtype, span, tensor.pointer - low, tensor.addresses().strides
        )
        return host if tensor.is_dense else host.copy("K")

    def wait(self) -> None:
        with self.card:
            call("cuStreamSynchronize", self.stream())

    def seconds(self, run: Callable[[], object], calls: int = 1) -> float:
        """The card's own time. Before each call it overwrites its cache, and meanwhile the host gets ahead of it."""
        check_not_recording("this call times kernels", "make it once before")
        address, _owner = self.allocate(size := 6 * self.card.cache_bytes, "device")
        with self.card:
            stream, pairs = self.stream(), [(call("cuEventCreate", 0), call("cuEventCreate", 0)) for _ in range(calls)]
            for start, end in pairs:
                for _ in range(4):
                    call("cuMemsetD32Async", address, 0, size // 4, stream)
                call("cuEventRecord", start, stream)
                run()
                call("cuEventRecord", end, stream)
            self.wait()
            total = sum(call("cuEventElapsedTime", *pair) for pair in pairs)
            for event in itertools.chain(*pairs):
                call("cuEventDestroy", event)
        return float(total / 1000 / calls)

    def workspace(self, name: str, size: int, stream: int) -> tuple[int, Any]:
        """A stream keeps its counters. A graph may be replayed on any stream, so it gets its own."""
        if name != COUNTERS:
            return self.allocate(size, "device")
        key = None if call("cuStreamIsCapturing", stream) else int(call("cuStreamGetId", stream))
        if key is None or (kept := self._counters.get(key)) is None or kept[2] < size:
            kept = *self.allocate(size, "device"), size
            call("cuMemsetD8Async", kept[0], 0, size, stream)
            if key is not None:
                self._counters[key] = kept
        return kept[:2]

    def build(self, launch: Launch) -> None:
        self.card.kernel(launch)

    def load(self, steps: Sequence[Step], is_replay: bool) -> Executable:
        libraries = {self, *(x.device for step in steps for x in step.tensors())}
        is_graph = is_replay and not self.is_capturing()
        return among(
            libraries, self, Graph(self, steps) if is_graph else launches(self, steps, self.stream, self.workspace)
        )
