"""A SYCL queue as a `Device`, and dpnp's arrays as `Tensor`s."""

import contextlib
import functools
import math
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import dpctl
import dpctl.memory
import dpctl.program
import dpnp
import dpnp.exceptions
import dpnp.tensor
import numpy as np

from xetile.core import ENTRY, KEPT, Device, Launch, Launcher, Machine, Tensor
from xetile.core.arguments import ScalarBlock
from xetile.core.device import Loaded
from xetile.core.home import getenv
from xetile.core.launch import largest_workspaces
from xetile.hardware import dtypes
from xetile.hardware.dtypes import DType
from xetile.runtime.array import Array, bits_type
from xetile.runtime.direct import Crew, Direct, crew_for, zeroed
from xetile.runtime.sycl import discovery, memory, recycling
from xetile.runtime.sycl.dry_run import is_dry_run
from xetile.runtime.sycl.stream import Stream
from xetile.runtime.sycl.waits import wait_for

_BRIEF = 1e-3  # seconds
_building = threading.RLock()
_kernels: dict[tuple[dpctl.SyclContext, dpctl.SyclDevice, str, bool], dpctl.program.SyclKernel] = {}
_devices: weakref.WeakValueDictionary[dpctl.SyclQueue, "SyclDevice"] = weakref.WeakValueDictionary()
_finding = threading.RLock()
_owner = os.getpid()


def check_process() -> None:
    if os.getpid() != _owner:
        raise RuntimeError(
            "this process was forked after xetile had started, and SYCL would hang in it; "
            "use multiprocessing's 'spawn' or 'forkserver' start method"
        )


def storage_type(dtype: DType) -> DType:
    return bits_type(dtype) if dtype in dtypes.FOREIGN else dtype


def usm_array(x: Tensor) -> dpnp.tensor.usm_ndarray:
    dense, offset = not (x.shape and all(x.shape)), (x.pointer - x.owner._pointer) // x.dtype.itemsize
    array = dpnp.tensor.usm_ndarray(x.shape, storage_type(x.dtype), None if dense else x.strides, x.owner, offset)
    if not x.writable:
        array.flags.writable = False
    return array


class SyclDevice(Device):
    def __init__(self, queue: dpctl.SyclQueue) -> None:
        self.queue, self.place, self.stream = queue, queue, Stream(queue)
        self._machines: dict[bytes | None, Machine] = {}
        super().__init__(queue.sycl_device.name.strip(), queue.sycl_device.has_aspect_fp64)

    def own_machine(self) -> Machine:
        if (emulate := getenv(b"XETILE_EMULATE")) not in self._machines:
            self._machines[emulate] = self._machine_for(os.fsdecode(emulate or b""))
        return self._machines[emulate]

    def _machine_for(self, emulate: str) -> Machine:
        return discovery.confirmed(self.queue.sycl_context, self.queue.sycl_device, emulate, SyclDevice)

    launches = property(lambda self: self.stream.launches)

    @property
    def has_real_times(self) -> bool:
        return super().has_real_times and not (self.machine.target.interpreted or is_dry_run())

    def facts(self) -> dict[str, object]:
        return discovery.facts(self.queue.sycl_device)

    def check_beside(self, other: Device, argument: str, first: str, written: bool = False) -> None:
        if other.place == self.place or not all(isinstance(x.place, dpctl.SyclQueue) for x in (self, other)):
            return super().check_beside(other, argument, first, written)
        raise (dpnp.exceptions.ExecutionPlacementError if written else ValueError)(
            f"{argument} and {first} are on different SYCL queues, of {other.name} and of {self.name}; "
            f"move one with xt.asarray({argument}, sycl_queue=...)"
        )

    def allocate(self, size: int, space: str) -> tuple[int, Any]:
        check_process()
        if size >= recycling.LEAST:
            self.stream.make_room()
        block = memory.recycled(max(size, 16), self.queue, space)
        return block._pointer, block

    def wrap(self, tensor: Tensor) -> Any:
        array = dpnp.ndarray._create_from_usm_ndarray(usm_array(tensor))
        return Array(array, tensor.dtype) if tensor.dtype in dtypes.FOREIGN else array

    def returned(self, out: Any) -> Any:
        return dpnp.ndarray._create_from_usm_ndarray(out) if isinstance(out, dpnp.tensor.usm_ndarray) else out

    def write(self, tensor: Tensor, host: np.ndarray[Any, Any]) -> None:
        if host.size:
            room = usm_array(tensor.restrided((host.nbytes,), (1,), dtypes.uint8))
            with self.stream.transferring():
                dpctl.memory.as_usm_memory(room).copy_from_host(host.reshape(-1).view(np.uint8))

    def read(self, tensor: Tensor) -> np.ndarray[Any, Any]:
        with self.stream.transferring():
            host: np.ndarray[Any, Any] = dpnp.asnumpy(usm_array(tensor), order="K")
        return host.view(tensor.dtype)

    def copy(self, source: Tensor, out: Tensor) -> None:
        """From one dense tensor to another of its size, in order with the queue's other work."""
        origin, target = (dpctl.memory.as_usm_memory(usm_array(x)) for x in (source, out))
        with self.stream.lock:
            self.stream.submit(
                lambda after: self.queue.memcpy_async(target, origin, out.nbytes, after), [source.owner, out.owner]
            )

    def load(self, launch: Launch) -> Launcher:
        if launch.pieces:
            return functools.partial(_run_in_turn, [self.load(piece) for piece in launch.pieces])
        if launch.target.interpreted:
            from xetile.runtime.sycl.interpreted import InterpretedLauncher

            return InterpretedLauncher(self.stream, launch)
        return self._launcher(launch)

    def _launcher(self, launch: Launch) -> Launcher:
        return SyclLauncher(self.stream, launch)

    def wait(self) -> None:
        self.stream.wait()


def _run_in_turn(launchers: list[Launcher], values: Mapping[str, Any]) -> None:
    for launcher in launchers:
        launcher(values)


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


def _kernel(queue: dpctl.SyclQueue, launch: Launch, far: bool) -> dpctl.program.SyclKernel:
    """It is built once for each context and device."""
    if (place := (queue.sycl_context, queue.sycl_device, launch.key, far)) not in _kernels:
        with _building:
            if place not in _kernels:
                code = launch.code()
                _kernels[place] = built_kernel(queue, code, launch.target.options(code, far), ENTRY, launch.name)
    return _kernels[place]


class SyclLauncher(Loaded):
    """A built kernel with its planned arguments. The values that it is called with may include its workspaces.

    On the CPU, a brief product that has nothing to wait for runs at once, with no SYCL launch. So does a replay.
    """

    def __init__(self, stream: Stream, launch: Launch, anchor: Any = None) -> None:
        """With an `anchor`, all arrays are reached from that one block."""
        self._anchor = anchor
        items, parameters = launch.sub_groups * launch.target.lanes, launch.parameters
        self._stream, self._launch, self._ranges = stream, launch, ([launch.groups * items], [items])
        self._near = None if math.isinf(launch.target.near_bytes) else launch.target.near_bytes
        self._workspaces, self._observer = launch.workspaces, launch.target.observer
        self._names, self._block = parameters.arrays, ScalarBlock(parameters)
        self._at_once, self._kernel = None, None
        if launch.seconds < _BRIEF and (direct := self._direct):
            self._words = direct.words()
            self._at_once = self._crew.runner([(direct, self._words)])
        else:
            self._kernel = _kernel(stream.queue, launch, False)

    @functools.cached_property
    def _direct(self) -> Any:
        """An in-order queue may hold work that dpnp does not know of."""
        queue = self._stream.queue
        allowed = queue.sycl_device.is_cpu and not queue.is_in_order and os.environ.get("XETILE_DIRECT") != "0"
        return Direct.of(self._launch) if allowed else None

    @property
    def _crew(self) -> Crew:
        return crew_for(self._stream.queue.sycl_device.max_compute_units)

    def company(self, values: Mapping[str, Any]) -> Hashable:
        return self._direct and self._stream

    def replayer(self, steps: Sequence[tuple[Any, Mapping[str, Any]]]) -> Callable[[], None]:
        if not self._direct:
            return super().replayer(steps)
        rooms = {name: zeroed(size) for name, size in largest_workspaces(x._launch for x, _ in steps).items()}
        places = {name: address for name, (address, _) in rooms.items()}
        run = self._crew.runner([(x._direct, x._direct.fill(x._direct.words(), values, places)) for x, values in steps])

        def replay(_kept: Any = rooms) -> None:
            check_process()
            with self._stream.lock:
                if not self._stream.settle():
                    self._stream.wait()
                self._stream.launches += len(steps)
                run()

        return replay

    def launch(self, values: Mapping[str, Any]) -> None:
        if self._at_once is not None:
            with (stream := self._stream).lock:
                if stream.settle():
                    places = {
                        x: stream.workspace(x, size)._pointer for x, size in self._workspaces.items() if x not in values
                    }
                    self._direct.fill(self._words, values, places)
                    stream.launches += 1
                    return self._at_once()
        return self._submit(values)

    def _submit(self, values: Mapping[str, Any]) -> None:
        self._kernel = self._kernel or _kernel(self._stream.queue, self._launch, False)
        stream, queue, scalars = self._stream, self._stream.queue, self._block.filled(values)
        args: list[Any] = []
        anchor, awaited = self._anchor, False
        with stream.lock:
            for at, name in enumerate(self._names):
                if name in self._workspaces and name not in values:
                    args.append(stream.workspace(name, self._workspaces[name]))
                else:
                    tensor = values[name]
                    args.append(block := tensor.owner if anchor is None else anchor)
                    scalars[at], awaited = tensor.pointer - block._pointer, awaited or tensor.device.awaited
            far = self._near and any(x.nbytes >= self._near for x in args)
            kernel = _kernel(queue, self._launch, True) if far else self._kernel
            given = [*args, dpctl.RawKernelArg(self._block.format.pack(*scalars))]
            if self._observer:
                given.insert(-1, report := dpctl.memory.MemoryUSMHost(self._observer.size(self._launch), queue=queue))
                (header := np.frombuffer(report, np.uint8, self._observer.header_bytes))[:] = 0
                args.append(report)
            kept = self._kept(values)
            event = stream.submit(lambda after: queue.submit_async(kernel, given, *self._ranges, after), args, kept)
        if anchor is None and (awaited or self._observer or any(x.device.awaited for x in values.get(KEPT, ()))):
            wait_for(event)
        if self._observer:
            self._observer.conclude(header, self._launch)

    def _kept(self, values: Mapping[str, Any]) -> Sequence[Any]:
        """What must live until the kernel ends, besides its arguments."""
        return [x.owner for x in values[KEPT]] if KEPT in values else ()


def device_of(queue: dpctl.SyclQueue) -> SyclDevice:
    check_process()
    return _recent_device(queue)


@functools.lru_cache(maxsize=16)
def _recent_device(queue: dpctl.SyclQueue) -> SyclDevice:
    """That of an earlier queue lives only as long as something, such as a plan, refers to it."""
    with _finding:
        return _devices.get(queue) or _devices.setdefault(queue, SyclDevice(queue))


def default_device() -> SyclDevice:
    check_process()
    return device_of(discovery.default_queue())


def adopt(x: Any, argument: str) -> Tensor | None:
    if not isinstance(array := x.get_array() if isinstance(x, dpnp.ndarray) else x, dpnp.tensor.usm_ndarray):
        return None
    device, writable = device_of(array.sycl_queue), array.flags.writable
    return Tensor(
        array._pointer, array.shape, array.strides, array.dtype, device, array.usm_data, writable, array.usm_type
    )
