"""A program's launches on a card: the driver's calls, made by the stub, or a graph of them."""

from __future__ import annotations

import ctypes
import functools
import itertools
import struct
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from xetile.core import COUNTERS, round_up
from xetile.core.launch import largest_workspaces
from xetile.core.program import Executable, Step
from xetile.layout.tensor_map import TensorMap
from xetile.runtime import stub
from xetile.runtime.cuda.cards import Card, call, check, driver
from xetile.targets.cuda.offline import Needs

if TYPE_CHECKING:
    from xetile.runtime.cuda.device import CudaDevice

_MAP = 128  # bytes of a tensor map, and its alignment
# A CUlaunchAttribute that lets a kernel start while the one before it runs. Each kernel waits for that by itself.
_ATTRIBUTE = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
_early_start = (ctypes.c_uint64 * 9)(int(_ATTRIBUTE), 1)


@functools.cache
def _function(name: str) -> int:
    return ctypes.cast(getattr(ctypes.CDLL("libcuda.so.1"), name), ctypes.c_void_p).value or 0


def _configuration(groups: int, cores: int, needs: Needs, stream: stub.Word) -> list[stub.Word]:
    """The words of a CUlaunchConfig: the grid, the block, the shared memory, the stream and the attributes."""
    sizes = struct.pack("7I4x", needs.grid(groups, cores), 1, 1, 32 * needs.warps, 1, 1, needs.spread(groups, cores))
    return [*memoryview(sizes).cast("Q"), stream, ctypes.addressof(_early_start), 1]


def _workspaces(steps: Sequence[Step]) -> dict[str, int]:
    """Those that the device must supply."""
    return largest_workspaces(x.launch for x in steps if x.launch.workspaces.keys() - x.values.keys())


class _Map(NamedTuple):
    """A tensor map among a kernel's parameters. The driver wants a real address for it, which the first call has."""

    place: int
    form: TensorMap
    array: stub.Word

    def encode(self, addresses: list[int]) -> None:
        word = self.array
        encoded = self.form.to_cuda(addresses[word.number - 1] + word.offset if isinstance(word, stub.Input) else word)
        ctypes.memmove(self.place, encoded.getPtr(), _MAP)


def _add_launch(table: stub.Table, card: Card, step: Step, rooms: Mapping[str, stub.Word]) -> list[_Map]:
    function, needs = card.kernel(step.launch)
    start, arrays = table.block(table.parameters(step, rooms)), len(step.launch.parameters.arrays)
    maps = [
        _Map(round_up(table.block([0] * (2 * _MAP // 8)), _MAP), x.map, stub.address_of(step.values[x.name]))
        for x in step.launch.parameters.maps
    ]
    for x in maps:
        if isinstance(x.array, stub.Input):
            table.call(_function("cuTensorMapReplaceAddress"), x.place, x.array)
    groups = step.launch.groups
    places = table.block([*range(start, start + 8 * arrays + 8, 8), table.block([groups]), *(x.place for x in maps)])
    configuration = table.block(_configuration(groups, card.cores, needs, table.further[0]))
    table.call(_function("cuLaunchKernelEx"), configuration, int(function), places)
    return maps


def launches(
    device: CudaDevice,
    steps: Sequence[Step],
    stream_of: Callable[[], int],
    workspace_of: Callable[[str, int, int], tuple[int, Any]],
) -> Executable:
    """The stub's inputs after the addresses are the stream and the workspaces."""
    card, count, lock, workspaces = device.card, len(steps), threading.RLock(), list(_workspaces(steps).items())
    table = stub.Table(steps, 1 + len(workspaces))
    rooms = dict(zip(dict(workspaces), table.further[1:], strict=True))
    unencoded = [x for step in steps for x in _add_launch(table, card, step, rooms)]
    words, pack = table.finish(True)
    run, slots, variables, is_current = stub.entry(), table.slots, table.variables, card.is_current

    def execute(addresses: list[int], held: list[Any], numbers: Sequence[float]) -> None:
        if must_enter := not is_current():
            card.__enter__()
        try:
            inputs: list[Any] = addresses[:slots]
            inputs.append(stream := stream_of())
            for name, size in workspaces:
                address, owner = workspace_of(name, size, stream)
                inputs.append(address)
                held.append(owner)
            if variables:
                inputs += [convert(numbers[index]) for index, convert in variables]
            device.launches += count
            with lock:
                while unencoded:
                    unencoded[-1].encode(addresses)
                    unencoded.pop()
                status = run(words, pack(*inputs))
        finally:
            if must_enter:
                card.__exit__()
        if status:
            check("cuLaunchKernelEx", driver.CUresult(status))

    return execute


class Graph:
    """Launches on constant arrays as a CUDA graph, with workspaces of its own."""

    def __init__(self, device: CudaDevice, steps: Sequence[Step]) -> None:
        self._device, self._count = device, len(steps)
        with device.card:
            self._steps, sizes = steps, _workspaces(steps)
            self._rooms = rooms = {name: device.allocate(size, "device") for name, size in sizes.items()}
            if COUNTERS in sizes:
                call("cuMemsetD8Async", self._rooms[COUNTERS][0], 0, sizes[COUNTERS], device.stream())
            stream = call("cuStreamCreate", driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
            enqueue = launches(device, steps, lambda: int(stream), lambda name, _size, _stream: rooms[name])
            call("cuStreamBeginCapture", stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
            enqueue([], [], ())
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


def among(libraries: set[CudaDevice], device: CudaDevice, launch: Executable) -> Executable:
    """In order with the streams of all the libraries whose arrays take part."""
    is_awaited = any(x.awaited for x in libraries)

    def execute(addresses: list[int], held: list[Any], numbers: Sequence[float]) -> None:
        with device.card:
            stream = device.stream()
            others = {x.stream() for x in libraries} - {stream}
            _follow([stream], others)
            launch(addresses, held, numbers)
            _follow(others, [stream])
        if is_awaited:
            device.wait()

    return execute if is_awaited or libraries != {device} else launch
