"""Building kernels for a queue, and submitting them in order with dpnp's own work."""

import ctypes
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import dpctl
import dpctl.program
import dpctl.utils
import numpy as np

from xetile.hardware import dtypes
from xetile.hardware.architectures import Target
from xetile.runtime.arguments import Buffer, Leaf, Number, Size
from xetile.runtime.memory import allocate

ENTRY = "xetile_kernel"
SCRATCH = "scratch"  # names a queue's workspace, whose contents last for one launch
COUNTERS = "counters"  # names a queue's counters, which every kernel finds zero and leaves zero

_MAX_IN_FLIGHT = 64  # behind a slow kernel, each further launch takes longer to submit
_FAULT_WORDS = 2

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


def wait(queue: dpctl.SyclQueue) -> None:
    """Waits for the queue's work in a way that Ctrl-C can interrupt."""
    start = time.perf_counter()
    for event in dpctl.utils.SequentialOrderManager[queue].submitted_events:
        while event.execution_status != dpctl.event_status_type.complete:
            time.sleep(min((time.perf_counter() - start) / 50, 0.05))
    queue.wait()


class _Stream:
    """What the launches on one queue share. They run one after another, so one workspace serves them all."""

    def __init__(self, queue: dpctl.SyclQueue) -> None:
        self.queue, self.lock = queue, threading.Lock()
        self.workspaces: dict[str, Any] = {}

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


class Launcher:
    """A built kernel with its planned arguments. Calling it supplies the arrays and numbers, and does not wait."""

    def __init__(
        self,
        queue: dpctl.SyclQueue,
        kernel: dpctl.program.SyclKernel,
        leaves: Sequence[Leaf],
        ranges: tuple[list[int], list[int]],
        workspaces: Mapping[str, int],
        faults: Sequence[str] = (),
    ) -> None:
        """`faults` are the messages of an emulated kernel, which reports one through a last argument."""
        self._queue, self._kernel, self._ranges, self._faults = queue, kernel, ranges, faults
        self._workspaces = workspaces
        self._stream = _streams.setdefault(queue, _Stream(queue))
        self._template: list[Any] = []
        self._arrays: list[tuple[int, Buffer]] = []
        self._borrowed: list[tuple[int, str]] = []
        self._numbers: list[tuple[int, Number, Any]] = []
        for leaf in leaves:
            at = len(self._template)
            if isinstance(leaf, Buffer):
                self._template += [None, ctypes.c_int64(leaf.offset)]
                if leaf.stored is not None:
                    self._template += [ctypes.c_int32(x) for x in (dtypes.REAL.index(leaf.stored), leaf.stored.itemsize)]
                self._borrowed.append((at, leaf.name)) if leaf.name in workspaces else self._arrays.append((at, leaf))
            elif isinstance(leaf, Number):
                self._template.append(None)
                self._numbers.append((at, leaf, np.ctypeslib.as_ctypes_type(leaf.dtype)))
            else:
                self._template.append(ctypes.c_int32(leaf) if isinstance(leaf, Size) else ctypes.c_int64(leaf))

    def __call__(self, values: Mapping[str, Any]) -> None:
        """`values` has a `usm_ndarray` for each buffer and a Python number for each number."""
        queue, args = self._queue, self._template.copy()
        for at, buffer in self._arrays:
            array = values[buffer.name]
            args[at] = array.usm_data
            args[at + 1] = ctypes.c_int64(array._element_offset * array.itemsize + buffer.offset)
        for at, number, kind in self._numbers:
            args[at] = kind(values[number.name])
        if self._faults:
            args.append(allocate(4 * _FAULT_WORDS, queue))
            args[-1].memset(0)
        order = dpctl.utils.SequentialOrderManager[queue]
        if order.num_host_task_events >= _MAX_IN_FLIGHT:
            dpctl.SyclEvent.wait_for(order.host_task_events)
        with self._stream.lock:
            for at, name in self._borrowed:
                args[at] = self._stream.workspace(name, self._workspaces[name])
            event = queue.submit_async(self._kernel, args, *self._ranges, order.submitted_events)
            order.add_event_pair(queue._submit_keep_args_alive((self._kernel, args), [event]), event)
        if self._faults:
            event.wait()
            if code := args[-1].copy_to_host().view(np.int32)[0]:
                raise RuntimeError(f"emulator: {self._faults[code - 1]}")
