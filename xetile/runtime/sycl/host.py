"""Launching on the CPU device with the host's own memory."""

from collections.abc import Mapping, Sequence
from typing import Any

import dpctl

from xetile.core import Launch, Launcher, Machine
from xetile.runtime.sycl import discovery, memory
from xetile.runtime.sycl.device import SyclDevice, SyclLauncher, check_process
from xetile.runtime.sycl.stream import Command, Stream
from xetile.runtime.sycl.waits import wait_for


class _AwaitedStream(Stream):
    """The host's arrays are in no order with dpnp's, though they share its queue."""

    def _run(self, command: Command, held: object) -> dpctl.SyclEvent:
        event = command([])
        wait_for(event)
        return event

    def settle(self) -> bool:
        return self._unrecorded is None


class _HostLauncher(SyclLauncher):
    """dpctl passes only USM memory. The CPU's addresses are the host's, so each array is a distance from one block."""

    def launch(self, values: Mapping[str, Any]) -> None:
        check_process()
        super().launch(values)

    def _kept(self, values: Mapping[str, Any]) -> Sequence[Any]:
        return [values]


class _Cpu(SyclDevice):
    def __init__(self, queue: dpctl.SyclQueue) -> None:
        super().__init__(queue)
        self.stream, self._anchor = _AwaitedStream(queue), memory.allocate(1, queue)

    def own_machine(self) -> Machine:
        check_process()
        return super().own_machine()

    def _machine_for(self, emulate: str) -> Machine:
        return discovery.machine_for(discovery.describe(self.queue.sycl_device), emulate)

    def _launcher(self, launch: Launch) -> Launcher:
        return _HostLauncher(self.stream, launch, self._anchor)


def cpu_device() -> SyclDevice:
    check_process()
    if not (devices := dpctl.get_devices(device_type="cpu")):
        raise RuntimeError(
            "arrays on the host need the SYCL CPU device, which was not found; install intel-opencl-rt and check "
            "that ONEAPI_DEVICE_SELECTOR does not hide it, or move the arrays with xt.asarray"
        )
    return _Cpu(dpctl.get_device_cached_queue(devices[0]))
