"""Building kernels for a SYCL device, and submitting them to a queue."""

import contextlib
import functools
import math
import threading
from collections.abc import Mapping
from typing import Any

import dpctl
import dpctl.memory
import dpctl.program
import numpy as np

from xetile.core import ENTRY, KEPT, Launch
from xetile.runtime.sycl.stream import Stream
from xetile.runtime.sycl.waits import wait_for

_building = threading.RLock()
_kernels: dict[tuple[dpctl.SyclContext, dpctl.SyclDevice, str, bool], dpctl.program.SyclKernel] = {}


def built_kernel(queue: dpctl.SyclQueue, code: bytes, options: str, entry: str, name: str) -> dpctl.program.SyclKernel:
    """Where the driver fails, dpctl may hand back a null reference."""
    kernel = None
    with _building, contextlib.suppress(dpctl.program.SyclProgramCompilationError):
        program = dpctl.program.create_program_from_spirv(queue, code, options)
        kernel = program.get_sycl_kernel(entry) if program.addressof_ref() else None
    if kernel is None or not kernel.addressof_ref():
        raise RuntimeError(
            f"the driver of {queue.sycl_device.name.strip()} cannot make the kernel {name}; "
            "update the driver, or send us the file from `xetile report -o report.txt`"
        )
    return kernel


def kernel_of(queue: dpctl.SyclQueue, launch: Launch, far: bool) -> dpctl.program.SyclKernel:
    """It is built once for each context and device."""
    if (place := (queue.sycl_context, queue.sycl_device, launch.key, far)) not in _kernels:
        with _building:
            if place not in _kernels:
                code = launch.code()
                _kernels[place] = built_kernel(queue, code, launch.target.options(code, far), ENTRY, launch.name)
    return _kernels[place]


class Submission:
    """A launch on one queue. With an `anchor`, all arrays are reached from that one block."""

    def __init__(self, stream: Stream, launch: Launch, is_awaited: bool, anchor: Any = None) -> None:
        self._stream, self._launch, self._anchor = stream, launch, anchor
        items = launch.sub_groups * launch.target.lanes
        self._ranges = [launch.groups * items], [items]
        self._near = None if math.isinf(launch.target.near_bytes) else launch.target.near_bytes
        self._observer = launch.target.observer
        self._is_awaited = anchor is None and (is_awaited or bool(self._observer))

    @functools.cached_property
    def _kernel(self) -> dpctl.program.SyclKernel:
        return kernel_of(self._stream.queue, self._launch, False)

    def launch(self, values: Mapping[str, Any]) -> None:
        stream, launch, kernel = self._stream, self._launch, self._kernel
        queue, scalars = stream.queue, launch.scalars.filled(values)
        blocks: list[Any] = []
        with stream.lock:
            for at, name in enumerate(launch.parameters.arrays):
                if name in values:
                    blocks.append(values[name].owner if self._anchor is None else self._anchor)
                    scalars[at] = values[name].pointer - blocks[-1]._pointer
                else:
                    blocks.append(stream.workspace(name, launch.workspaces[name]))
            if self._near and any(x.nbytes >= self._near for x in blocks):
                kernel = kernel_of(queue, launch, True)
            if self._observer:
                blocks.append(dpctl.memory.MemoryUSMHost(self._observer.size(launch), queue=queue))
                header = np.frombuffer(blocks[-1], np.uint8, self._observer.header_bytes)
                header[:] = 0
            given = [*blocks, dpctl.RawKernelArg(launch.scalars.format.pack(*scalars))]
            kept = [values] if self._anchor is not None else [x.owner for x in values.get(KEPT, ())]
            event = stream.submit(lambda after: queue.submit_async(kernel, given, *self._ranges, after), blocks, kept)
        if self._is_awaited:
            wait_for(event)
        if self._observer:
            self._observer.conclude(header, launch)
