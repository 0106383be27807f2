"""One library's current stream on a card, as a `Device`."""

import ctypes
import itertools
import struct
import threading
import weakref
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from xetile.core import COUNTERS, KEPT, Device, Launch, Launcher, Machine, Tensor, round_up
from xetile.core.arguments import ScalarBlock
from xetile.core.device import Loaded, check_not_recording
from xetile.core.launch import largest_workspaces
from xetile.runtime.cuda.cards import Card, call, driver

_MAP = 128  # bytes of a tensor map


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

    def load(self, launch: Launch) -> Launcher:
        return CudaLauncher(self, launch)


def _follow(streams: Iterable[int], others: Iterable[int]) -> None:
    """What these streams get from now on waits for what the others have got."""
    for stream, other in itertools.product(streams, others):
        call("cuEventRecord", event := call("cuEventCreate", driver.CUevent_flags.CU_EVENT_DISABLE_TIMING), other)
        call("cuStreamWaitEvent", stream, event, 0)
        call("cuEventDestroy", event)


def _overlapping(groups: int, threads: int, local: int) -> Any:
    """The configuration of a launch that may start while the kernel before it runs. Each kernel waits by itself."""
    early, config = driver.CUlaunchAttribute(), driver.CUlaunchConfig()
    early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    early.value.programmaticStreamSerializationAllowed = 1
    config.gridDimX, config.blockDimX, config.sharedMemBytes = groups, threads, local
    config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
    config.attrs, config.numAttrs = [early], 1
    return config


class _Graph:
    """Launches of one device as a CUDA graph, with workspaces of its own."""

    def __init__(self, device: CudaDevice, steps: Sequence[tuple["CudaLauncher", Mapping[str, Any]]]) -> None:
        self._device, self._count, sizes = device, len(steps), largest_workspaces(x.planned for x, _ in steps)
        self._rooms = {name: device.allocate(size, "device") for name, size in sizes.items()}
        with device.card:
            if COUNTERS in sizes:
                call("cuMemsetD8Async", self._rooms[COUNTERS][0], 0, sizes[COUNTERS], device.stream())
            stream = call("cuStreamCreate", driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
            call("cuStreamBeginCapture", stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
            for launcher, values in steps:
                launcher.enqueue(values, self._rooms, stream)
            self._graph = call("cuGraphInstantiate", graph := call("cuStreamEndCapture", stream), 0)
            call("cuGraphDestroy", graph)
            call("cuStreamDestroy", stream)
        weakref.finalize(self, driver.cuGraphExecDestroy, self._graph).atexit = False

    def __call__(self) -> None:
        with (device := self._device).card:
            call("cuGraphLaunch", self._graph, device.stream())
        device.launches += self._count
        if device.awaited:
            device.wait()


class CudaLauncher(Loaded):
    """A kernel with a buffer of its parameters: the maps, then the pointers, then the scalars."""

    def __init__(self, device: CudaDevice, launch: Launch) -> None:
        (function, local), parameters = device.card.kernel(launch), launch.parameters
        self._device, self._workspaces, self._lock = device, launch.workspaces, threading.RLock()
        self.planned = launch
        self._names, block = parameters.arrays, ScalarBlock(parameters)
        self._function, self._config = function, _overlapping(launch.groups, 32 * launch.sub_groups, local)
        self._format = struct.Struct(f"{len(self._names)}Q")
        self._buffer = ctypes.create_string_buffer(
            _MAP * (len(parameters.maps) + 1) + self._format.size + block.format.size
        )
        maps = [round_up(ctypes.addressof(self._buffer), _MAP) + _MAP * at for at in range(len(parameters.maps) + 1)]
        places = [maps[-1] + 8 * at for at in range(len(self._names) + 1)]
        self._start = maps[-1] - ctypes.addressof(self._buffer)
        block.format.pack_into(self._buffer, self._start + self._format.size, *block.planned)
        self._numbers = [(name, kind.from_address(places[-1] + 8 * at)) for at, name, kind in block.numbers]
        self._places = (ctypes.c_void_p * (len(places) + len(parameters.maps)))(*places[:-1], *maps[:-1], places[-1])
        self._maps = [(leaf, at, driver.CUtensorMap(_ptr=at)) for leaf, at in zip(parameters.maps, maps, strict=False)]
        self._reached = [*self._names, *(leaf.name for leaf in parameters.maps)]
        self._pointers: list[int] = []  # those in the buffer
        self._mapped: list[int | None] = [None] * len(self._maps)  # the address in each

    def _strangers(self, values: Mapping[str, Any]) -> set[Any]:
        """The other libraries whose arrays take part."""
        own, tensors = self._device, (*values.values(), *values[KEPT]) if KEPT in values else values.values()
        return {x.device for x in tensors if type(x) is Tensor and x.device is not own}

    def company(self, values: Mapping[str, Any]) -> Hashable:
        return None if self._strangers(values) or self._device.is_capturing() else self._device

    def replayer(self, steps: Sequence[Any]) -> Callable[[], None]:
        return _Graph(self._device, steps) if self.company(steps[0][1]) else super().replayer(steps)

    def _aim(self, values: Mapping[str, Any], pointers: list[int]) -> None:
        self._pointers = []
        self._format.pack_into(self._buffer, self._start, *pointers[: len(self._names)])
        for number, (leaf, at, encoded) in enumerate(self._maps):
            if (address := values[leaf.name].pointer) == (before := self._mapped[number]):
                continue
            if before is None:
                made = leaf.map.to_cuda(address)
                ctypes.memmove(at, made.getPtr(), _MAP)
            else:
                call("cuTensorMapReplaceAddress", encoded, address)
            self._mapped[number] = address
        self._pointers = pointers

    def enqueue(self, values: Mapping[str, Any], workspaces: Mapping[str, tuple[int, Any]], stream: Any) -> None:
        pointers = [values[name].pointer if name in values else workspaces[name][0] for name in self._reached]
        with self._lock:
            if pointers != self._pointers:
                self._aim(values, pointers)
            for name, number in self._numbers:
                number.value = values[name]
            self._config.hStream = stream
            call("cuLaunchKernelEx", self._config, self._function, ctypes.addressof(self._places), 0)

    def launch(self, values: Mapping[str, Any]) -> None:
        device, strangers = self._device, self._strangers(values)
        if not device.card.is_current:
            with device.card:
                return self.launch(values)
        stream, device.launches = device.stream(), device.launches + 1
        own: Any = self._workspaces and {
            x: device.workspace(x, size, stream) for x, size in self._workspaces.items() if x not in values
        }
        if others := strangers and {x.stream() for x in strangers} - {stream}:
            _follow([stream], others)
        self.enqueue(values, own, stream)
        if others:
            _follow(others, [stream])
        if device.awaited or (strangers and any(x.awaited for x in strangers)):
            device.wait()
        return None
