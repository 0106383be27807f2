"""Launching on the CPU device with the host's own memory."""

import dpctl

from xetile.core import Launch, Machine
from xetile.runtime.sycl import discovery, memory
from xetile.runtime.sycl.device import SyclDevice, check_process
from xetile.runtime.sycl.stream import Command, Stream
from xetile.runtime.sycl.waits import wait_for


class _AwaitedStream(Stream):
    """The host's arrays are in no order with dpnp's, though they share its queue."""

    def _run(self, command: Command, held: object) -> dpctl.SyclEvent:
        event = command([])
        wait_for(event)
        return event


class _Cpu(SyclDevice):
    """dpctl passes only USM memory. The CPU's addresses are the host's, so each array is a distance from one block."""

    def __init__(self, queue: dpctl.SyclQueue) -> None:
        super().__init__(queue)
        self.stream, self._anchor = _AwaitedStream(queue), memory.allocate(1, queue)

    def own_machine(self) -> Machine:
        check_process()
        return super().own_machine()

    def _machine_for(self, emulate: str) -> Machine:
        return discovery.machine_for(discovery.describe(self.queue.sycl_device), emulate)

    def _is_direct(self, launch: Launch) -> bool:
        """It gets only the launches that need SYCL."""
        return False


def cpu_device() -> SyclDevice:
    check_process()
    if not (devices := dpctl.get_devices(device_type="cpu")):
        raise RuntimeError(
            "arrays on the host need the SYCL CPU device, which was not found; install intel-opencl-rt and check "
            "that ONEAPI_DEVICE_SELECTOR does not hide it, or move the arrays with xt.asarray"
        )
    return _Cpu(dpctl.get_device_cached_queue(devices[0]))
