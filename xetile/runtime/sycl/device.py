"""A SYCL queue as a `Device`, and dpnp's arrays as `Tensor`s."""

import functools
import os
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import dpctl
import dpctl.memory
import dpctl.program
import dpnp
import dpnp.exceptions
import dpnp.tensor
import numpy as np

from xetile.base import dtypes
from xetile.base.dtypes import DType
from xetile.core import ALIGNMENT, Device, Launch, Launcher, Machine, Tensor
from xetile.core.home import environment
from xetile.core.program import Executable, Step
from xetile.core.signatures import Reader
from xetile.runtime import direct
from xetile.runtime.array import bits_type, holding
from xetile.runtime.sycl import discovery, memory, recycling
from xetile.runtime.sycl.dry_run import is_dry_run
from xetile.runtime.sycl.launching import Submission, kernel_of
from xetile.runtime.sycl.stream import Stream

_BRIEF = 3e-3  # seconds
_ELEMENTS = 5e9  # that a streaming kernel gets through in a second
_devices: weakref.WeakValueDictionary[dpctl.SyclQueue, "SyclDevice"] = weakref.WeakValueDictionary()
_finding = threading.RLock()
_owner = os.getpid()


def check_process() -> None:
    if os.getpid() != _owner:
        raise RuntimeError(
            "this process was forked after xetile had started, and SYCL would hang in it; "
            "use multiprocessing's 'spawn' or 'forkserver' start method"
        )


def _seconds(launch: Launch) -> float:
    return min(launch.seconds, launch.elements / _ELEMENTS)


def storage_type(dtype: DType) -> DType:
    return bits_type(dtype) if dtype in dtypes.FOREIGN else dtype


def usm_array(x: Tensor) -> dpnp.tensor.usm_ndarray:
    dense, offset = not (x.shape and all(x.shape)), (x.pointer - x.owner._pointer) // x.dtype.itemsize
    array = dpnp.tensor.usm_ndarray(x.shape, storage_type(x.dtype), None if dense else x.strides, x.owner, offset)
    if not x.writable:
        array.flags.writable = False
    return array


class SyclDevice(Device):
    _anchor: Any = None  # the block that all arrays are reached from, if they are not in USM memory

    def __init__(self, queue: dpctl.SyclQueue) -> None:
        self.queue, self.place, self.stream = queue, queue, Stream(queue)
        self._machines: dict[bytes | None, Machine] = {}
        super().__init__(queue.sycl_device.name.strip(), queue.sycl_device.has_aspect_fp64)

    def own_machine(self) -> Machine:
        if (emulate := environment.get(b"XETILE_EMULATE")) not in self._machines:
            self._machines[emulate] = self._machine_for(os.fsdecode(emulate or b""))
        return self._machines[emulate]

    def _machine_for(self, emulate: str) -> Machine:
        return discovery.confirmed(self.queue.sycl_context, self.queue.sycl_device, emulate, SyclDevice)

    launches = property(lambda self: self.stream.launches)

    @property
    def has_real_times(self) -> bool:
        return super().has_real_times and not is_dry_run()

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
        return holding(array, tensor.dtype) if tensor.dtype in dtypes.FOREIGN else array

    def owner_of(self, array: Any) -> Any:
        return array.get_array().usm_data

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

    def _is_direct(self, launch: Launch) -> bool:
        """Whether it may run on the calling thread. An in-order queue may hold work that dpnp does not know of."""
        return _seconds(launch) < _BRIEF and not self.queue.is_in_order and bool(direct.function_of(launch))

    def build(self, launch: Launch) -> None:
        if not (launch.target.interpreted or self._is_direct(launch)):
            kernel_of(self.queue, launch, False)

    def submitted(self, steps: Sequence[Step]) -> Executable:
        """Each step goes to the queue, or to the interpreter."""
        launchers = [(step, self._launcher(step)) for step in steps]

        def execute(addresses: list[int], held: list[Any], numbers: Sequence[float]) -> None:
            check_process()
            for step, launch in launchers:
                launch(step.bound(addresses, held, numbers))

        return execute

    def _launcher(self, step: Step) -> Launcher:
        if step.launch.target.interpreted:
            from xetile.runtime.sycl.interpreted import InterpretedLauncher

            return InterpretedLauncher(self.stream, step.launch).launch
        return Submission(self.stream, step.launch, any(x.device.awaited for x in step.tensors()), self._anchor).launch

    def _at_once(self, steps: Sequence[Step], waits: bool) -> Executable:
        """It runs on the calling thread once the queue is idle. Unless it `waits` for that, it joins a busy queue."""
        stream, queued = self.stream, functools.cache(lambda: self.submitted(steps))
        run = direct.load(steps, direct.own_threads(self.own_machine().cores))

        def execute(addresses: list[int], held: list[Any], numbers: Sequence[float]) -> None:
            check_process()
            with stream.lock:
                if not stream.settle():
                    if not waits:
                        return queued()(addresses, held, numbers)
                    stream.wait()
                stream.launches += len(steps)
                return run(addresses, held, numbers)

        return execute

    def load(self, steps: Sequence[Step], is_replay: bool) -> Executable:
        if is_replay and not self.queue.is_in_order:
            return direct.load_mixed(steps, lambda run: self._at_once(run, True), self.submitted)
        is_brief = sum(_seconds(x.launch) for x in steps) < _BRIEF and all(self._is_direct(x.launch) for x in steps)
        return self._at_once(steps, False) if is_brief else self.submitted(steps)

    def wait(self) -> None:
        self.stream.wait()

    def join(self) -> None:
        """Intel's CPU runtime leaves one core to the thread that blocks in it, and that core idles while we poll."""
        self.stream.drain()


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


def _read(x: Any, key: list[Any], addresses: list[int], held: list[Any], numbers: list[float]) -> None:
    """For a signature."""
    array = x.get_array()
    key += array.sycl_queue, array.shape, array.strides, array.dtype, array._pointer % ALIGNMENT
    key += array.flags.writable, array.usm_type
    addresses.append(array._pointer)
    held.append(x)


def reader_for(kind: type) -> Reader | None:
    return _read if kind is dpnp.ndarray else None


def adopt(x: Any, argument: str) -> Tensor | None:
    if not isinstance(array := x.get_array() if isinstance(x, dpnp.ndarray) else x, dpnp.tensor.usm_ndarray):
        return None
    device, writable = device_of(array.sycl_queue), array.flags.writable
    return Tensor(
        array._pointer, array.shape, array.strides, array.dtype, device, array.usm_data, writable, array.usm_type
    )
