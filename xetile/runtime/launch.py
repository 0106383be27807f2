"""Building kernels for a queue, and submitting them in order with dpnp's own work."""

import collections
import os
import struct
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import dpctl
import dpctl.memory
import dpctl.program
import dpctl.utils
import numpy as np

from xetile.hardware import dtypes
from xetile.hardware.architectures import Target
from xetile.runtime import recycling
from xetile.runtime.arguments import Leaf, Number, Parameters, type_of
from xetile.runtime.memory import allocate

ENTRY = "xetile_kernel"
SCRATCH = "scratch"  # names a queue's workspace, whose contents last for one launch
KEPT = "kept alive"  # names a list of the further memory that a launch reaches, by address
COUNTERS = "counters"  # names a queue's counters, which every kernel finds zero and leaves zero

_MAX_IN_FLIGHT = 64  # behind a slow kernel, each further launch takes longer to submit
_DRAIN_EVERY = 4096  # launches; until a queue is waited for, SYCL keeps about 250 bytes of each
_MOST_HELD = 32 << 20  # bytes of arrays that may outlive their launch, besides those too small to recycle
_CTYPES = {kind: np.ctypeslib.as_ctypes_type(kind) for kind in (*dtypes.INTEGERS, dtypes.float32, dtypes.float64)}

_building = threading.Lock()
_kernels: dict[tuple[dpctl.SyclContext, dpctl.SyclDevice, str], dpctl.program.SyclKernel] = {}
_streams: dict[dpctl.SyclQueue, "_Stream"] = {}
_owner = os.getpid()


def check_process() -> None:
    if os.getpid() != _owner:
        raise RuntimeError(
            "this process was forked after xetile had started, and SYCL would hang in it; "
            "use multiprocessing's 'spawn' or 'forkserver' start method"
        )


def build_options(target: Target) -> str:
    return "-cl-intel-256-GRF-per-thread" if target.intel and not target.emulated else ""


def build(queue: dpctl.SyclQueue, target: Target, key: str, spirv: Callable[[], bytes]) -> dpctl.program.SyclKernel:
    """The kernel for `key`, built once for each context and device."""
    place = queue.sycl_context, queue.sycl_device, key
    if place not in _kernels:
        with _building:
            if place not in _kernels:
                program = dpctl.program.create_program_from_spirv(queue, spirv(), build_options(target))
                _kernels[place] = program.get_sycl_kernel(ENTRY)
    return _kernels[place]


def _is_over(event: dpctl.SyclEvent) -> bool:
    return bool(event.execution_status == dpctl.event_status_type.complete)


def wait(queue: dpctl.SyclQueue) -> None:
    """Waits for the queue's work in a way that Ctrl-C can interrupt."""
    start = time.perf_counter()
    for event in dpctl.utils.SequentialOrderManager[queue].submitted_events:
        while not _is_over(event):
            time.sleep(min((time.perf_counter() - start) / 50, 0.05))
    queue.wait()


class _Stream:
    """What the launches on one queue share. They run one after another, so one workspace serves them all."""

    def __init__(self, queue: dpctl.SyclQueue) -> None:
        self.queue, self.lock = queue, threading.Lock()
        self.workspaces: dict[str, Any] = {}
        self._launches = self._held = 0
        self._last_task: list[dpctl.SyclEvent] = []
        self._recent: collections.deque[tuple[dpctl.SyclEvent, Any, int]] = collections.deque()

    def submit(
        self, command: Callable[[list[dpctl.SyclEvent]], dpctl.SyclEvent], arrays: list[Any], kept: Sequence[Any] = ()
    ) -> dpctl.SyclEvent:
        """Queues `command(earlier events)`, and keeps the arrays alive until it ends.

        A few wait here, which is cheaper than a host task. Host tasks follow one another, because on the CPU device
        all but one of those that wait at the same time would poll, on the kernel's cores.
        """
        order = dpctl.utils.SequentialOrderManager[self.queue]
        self._launches += 1
        if self._launches % _DRAIN_EVERY == 0:
            self.queue.wait()
        while self._recent and (len(self._recent) >= _MAX_IN_FLIGHT or (self._held and _is_over(self._recent[0][0]))):
            oldest, _, size = self._recent.popleft()
            oldest.wait()
            self._held -= size
        event = ended = command(order.submitted_events)
        size = sum(x.nbytes for x in arrays if x.nbytes >= recycling.LEAST and x is not self.workspaces.get(SCRATCH))
        if kept or self._held + size > _MOST_HELD:
            ended = self.queue._submit_keep_args_alive([*arrays, *kept], [event, *self._last_task])
            self._last_task, arrays, size = [ended], [], 0
        self._held += size
        self._recent.append((ended, arrays, size))
        order.add_event_pair(ended, event)
        return event

    def workspace(self, name: str, size: int) -> Any:
        if name not in self.workspaces or self.workspaces[name].nbytes < size:
            self.workspaces.pop(name, None)
            memory = allocate(size, self.queue)
            if name == COUNTERS:
                memory.memset(0)
            self.workspaces[name] = memory
        return self.workspaces[name]


def workspace_bytes(queue: dpctl.SyclQueue) -> int:
    return sum(memory.nbytes for memory in _streams[queue].workspaces.values()) if queue in _streams else 0


def memcpy(source: Any, out: Any, queue: dpctl.SyclQueue) -> None:
    """Copies one dense `usm_ndarray` to another of its size, in order with the queue's other work."""
    stream, (origin, target) = (
        _streams.setdefault(queue, _Stream(queue)),
        map(dpctl.memory.as_usm_memory, (source, out)),
    )
    with stream.lock:
        stream.submit(
            lambda after: queue.memcpy_async(target, origin, out.nbytes, after), [source.usm_data, out.usm_data]
        )


class Launcher:
    """A built kernel with its planned arguments. Calling it supplies the arrays and numbers, and does not wait."""

    def __init__(
        self,
        queue: dpctl.SyclQueue,
        kernel: dpctl.program.SyclKernel,
        leaves: list[Leaf],
        ranges: tuple[list[int], list[int]],
        workspaces: Mapping[str, int],
        faults: Sequence[str] = (),
    ) -> None:
        """`faults` are the messages of an emulated kernel, which reports one through a last array."""
        self._queue, self._kernel, self._ranges, self._faults = queue, kernel, ranges, faults
        self._workspaces = workspaces
        self._stream = _streams.setdefault(queue, _Stream(queue))
        parameters = Parameters.of(leaves)
        self._names, types = parameters.arrays, [type_of(x) for x in parameters.scalars]
        self._scalars = [0 if isinstance(x, Number) else int(x) for x in parameters.scalars]
        self._numbers = [
            (at, x.name, _CTYPES[x.dtype]) for at, x in enumerate(parameters.scalars) if isinstance(x, Number)
        ]
        self._block = struct.Struct("".join(kind.char + "xxxx" * (kind.itemsize == 4) for kind in types))

    def __call__(self, values: Mapping[str, Any]) -> None:
        """`values` has a `usm_ndarray` for each buffer and a Python number for each number, and may have workspaces."""
        queue, stream, scalars = self._queue, self._stream, self._scalars.copy()
        args: list[Any] = []
        for at, name, kind in self._numbers:
            scalars[at] = kind(values[name]).value
        with stream.lock:
            for at, name in enumerate(self._names):
                if name in self._workspaces and name not in values:
                    args.append(stream.workspace(name, self._workspaces[name]))
                else:
                    args.append((array := values[name]).usm_data)
                    scalars[at] = array._element_offset * array.itemsize
            if self._faults:
                args.append(report := allocate(4, queue))
                report.memset(0)
            given = [*args, dpctl.RawKernelArg(self._block.pack(*scalars))]
            event = stream.submit(
                lambda after: queue.submit_async(self._kernel, given, *self._ranges, after), args, values.get(KEPT, ())
            )
        if self._faults:
            event.wait()
            if code := report.copy_to_host().view(np.int32)[0]:
                raise RuntimeError(f"emulator: {self._faults[code - 1]}")
