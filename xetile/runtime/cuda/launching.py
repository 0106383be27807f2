"""A program's launches on a card: the driver's calls, made by the stub, or a graph of them."""

from __future__ import annotations

import ctypes
import functools
import itertools
import struct
import threading
import weakref
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from xetile.core import COUNTERS, Launch, round_up
from xetile.core.launch import largest_workspaces
from xetile.core.program import Executable, Step
from xetile.runtime import stub
from xetile.runtime.cuda.cards import call, check, driver

if TYPE_CHECKING:
    from xetile.runtime.cuda.device import CudaDevice

_MAP = 128  # bytes of a tensor map, and its alignment
# A CUlaunchAttribute that lets a kernel start while the one before it runs. Each kernel waits for that by itself.
_ATTRIBUTE = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
_early_start = (ctypes.c_uint64 * 9)(int(_ATTRIBUTE), 1)


@functools.cache
def _function(name: str) -> int:
    return ctypes.cast(getattr(ctypes.CDLL("libcuda.so.1"), name), ctypes.c_void_p).value or 0


def _configuration(launch: Launch, shared_bytes: int, stream: stub.Word) -> list[stub.Word]:
    """The words of a CUlaunchConfig: the grid, the block, the shared memory, the stream and the attributes."""
    sizes = struct.pack("7I4x", launch.groups, 1, 1, 32 * launch.sub_groups, 1, 1, shared_bytes)
    return [*memoryview(sizes).cast("Q"), stream, ctypes.addressof(_early_start), 1]


class Launches:
    """The inputs after the addresses are the stream and the workspaces."""

    def __init__(self, device: CudaDevice, steps: Sequence[Step]) -> None:
        self._device, self._count, self._lock = device, len(steps), threading.RLock()
        needy = (x.launch for x in steps if x.launch.workspaces.keys() - x.values.keys())
        self.workspaces = largest_workspaces(needy)
        self._unencoded: list[tuple[int, Any, stub.Word]] = []  # Each is a map's place, its form and its array.
        table = stub.Table(steps, 1 + len(self.workspaces))
        stream, *rooms = table.further
        for step in steps:
            function, shared_bytes = device.card.kernel(step.launch)
            words = table.parameters(step, dict(zip(self.workspaces, rooms, strict=True)))
            start, arrays = table.block(words), len(step.launch.parameters.arrays)
            maps = [self._map(table, x.map, stub.address_of(step.values[x.name])) for x in step.launch.parameters.maps]
            places = table.block([*range(start, start + 8 * arrays, 8), *maps, start + 8 * arrays])
            configuration = table.block(_configuration(step.launch, shared_bytes, stream))
            table.call(_function("cuLaunchKernelEx"), configuration, int(function), places)
        words, self._pack = table.finish(True)
        self._run = functools.partial(stub.entry(), words)
        self._slots, self._variables = table.slots, table.variables

    def _map(self, table: stub.Table, form: Any, address: stub.Word) -> int:
        place: int = round_up(table.block([0] * (2 * _MAP // 8)), _MAP)
        self._unencoded.append((place, form, address))
        if isinstance(address, stub.Input):
            table.call(_function("cuTensorMapReplaceAddress"), place, address)
        return place

    def _encode(self, addresses: list[int]) -> None:
        """The driver wants a real address for a map, which the first call has."""
        for place, form, word in self._unencoded:
            encoded = form.to_cuda(addresses[word.number - 1] + word.offset if isinstance(word, stub.Input) else word)
            ctypes.memmove(place, encoded.getPtr(), _MAP)
        self._unencoded = []

    def enqueue(self, addresses: list[int], further: Iterable[int], numbers: Sequence[float]) -> None:
        inputs: list[Any] = addresses[: self._slots]
        inputs += further
        if self._variables:
            inputs += [convert(numbers[index]) for index, convert in self._variables]
        with self._lock:
            if self._unencoded:
                self._encode(addresses)
            status = self._run(self._pack(*inputs))
        if status:
            check("cuLaunchKernelEx", driver.CUresult(status))

    def __call__(self, addresses: list[int], held: list[Any], numbers: Sequence[float]) -> None:
        device = self._device
        if not device.card.is_current():
            with device.card:
                return self(addresses, held, numbers)
        stream = device.stream()
        further = [stream]
        for name, size in self.workspaces.items():
            address, owner = device.workspace(name, size, stream)
            further.append(address)
            held.append(owner)
        device.launches += self._count
        return self.enqueue(addresses, further, numbers)


class Graph:
    """Launches on constant arrays as a CUDA graph, with workspaces of its own."""

    def __init__(self, device: CudaDevice, steps: Sequence[Step]) -> None:
        self._device, self._count = device, len(steps)
        with device.card:
            self._launches = Launches(device, steps)
            sizes = self._launches.workspaces
            self._rooms = {name: device.allocate(size, "device") for name, size in sizes.items()}
            if COUNTERS in sizes:
                call("cuMemsetD8Async", self._rooms[COUNTERS][0], 0, sizes[COUNTERS], device.stream())
            stream = call("cuStreamCreate", driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
            call("cuStreamBeginCapture", stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
            self._launches.enqueue([], [int(stream), *(address for address, _ in self._rooms.values())], ())
            graph = call("cuStreamEndCapture", stream)
            self._graph = call("cuGraphInstantiate", graph, 0)
            call("cuGraphDestroy", graph)
            call("cuStreamDestroy", stream)
        weakref.finalize(self, driver.cuGraphExecDestroy, self._graph).atexit = False

    def __call__(self, *_: object) -> None:
        with self._device.card:
            call("cuGraphLaunch", self._graph, self._device.stream())
        self._device.launches += self._count


def _follow(streams: Iterable[int], others: Iterable[int]) -> None:
    """What these streams get from now on waits for what the others have got."""
    for stream, other in itertools.product(streams, others):
        event = call("cuEventCreate", driver.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        call("cuEventRecord", event, other)
        call("cuStreamWaitEvent", stream, event, 0)
        call("cuEventDestroy", event)


def among(libraries: set[CudaDevice], device: CudaDevice, launches: Executable) -> Executable:
    """In order with the streams of all the libraries whose arrays take part."""
    is_awaited = any(x.awaited for x in libraries)

    def execute(addresses: list[int], held: list[Any], numbers: Sequence[float]) -> None:
        with device.card:
            stream = device.stream()
            others = {x.stream() for x in libraries} - {stream}
            _follow([stream], others)
            launches(addresses, held, numbers)
            _follow(others, [stream])
        if is_awaited:
            device.wait()

    return execute if is_awaited or libraries != {device} else launches
