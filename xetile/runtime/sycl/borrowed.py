"""Other libraries' memory on a SYCL device: any DLPack producer's, and PyTorch's on an XPU."""

import functools
import re
from pathlib import Path
from typing import Any

import dpctl
import dpctl.memory

from xetile.base.arrays import MISFIT
from xetile.core import Tensor, View
from xetile.core.device import Allocator
from xetile.runtime.capsules import new_capsule
from xetile.runtime.pytorch import TorchArrays
from xetile.runtime.sycl.device import SyclDevice, device_of

_QUEUE = b"SyclQueueRef"  # a capsule keeps only the address of its name


class _Loan:
    """Another library's memory, in the form that dpctl takes."""

    def __init__(self, memory: Any, interface: dict[str, Any]) -> None:
        self.memory, self.__sycl_usm_array_interface__ = memory, interface


def numbered(index: int, argument: str) -> SyclDevice:
    """DLPack counts SYCL's devices in dpctl's order, and its memory belongs to the platform's default context."""
    if not 0 <= index < len(devices := dpctl.get_devices()):
        raise ValueError(f"{argument} is on SYCL device {index}, of {len(devices)}; check ONEAPI_DEVICE_SELECTOR")
    return device_of(dpctl.get_device_cached_queue(devices[index]))


def with_usm_owner(x: Tensor, argument: str) -> Tensor:
    """Its owner becomes the memory object that a launch takes, which keeps the old owner alive."""
    if x.marks & MISFIT:
        raise ValueError(f"{argument} does not start at a multiple of its elements' size; pass a copy")
    (low, high), queue = x.byte_bounds, x.device.queue
    if low == high:
        x.owner = dpctl.memory.MemoryUSMDevice(16, queue=queue)
        x.pointer = x.owner._pointer
        return x
    interface = {"version": 1, "data": (low, False), "shape": (high - low,), "typestr": "|u1", "syclobj": queue}
    try:
        x.owner = dpctl.memory.as_usm_memory(_Loan(x.owner, interface))
    except ValueError:
        raise ValueError(
            f"{argument} is not in the default SYCL context of {x.device.name}; allocate it there, or pass a host copy"
        ) from None
    x.space = x.owner.get_usm_type()
    return x


class TorchXpu(TorchArrays, SyclDevice):
    """One of PyTorch's streams. Its `__dlpack__` orders nothing on an XPU, so kernels go to that stream's own queue."""

    def __init__(self, queue: dpctl.SyclQueue, place: Any) -> None:
        SyclDevice.__init__(self, queue)
        self.name, self.place = f"{place} ({self.name})", place
        self.use_torch(place)

    def new(self, view: View, space: str) -> Tensor:
        return with_usm_owner(super().new(view, space), "the result")

    def allocator(self, view: View, space: str, is_result: bool) -> Allocator:
        return SyclDevice.allocator(self, view, space, is_result)

    def adopt(self, x: Any, argument: str) -> Tensor:
        return with_usm_owner(super().adopt(x, argument), argument)

    def wrap(self, tensor: Tensor) -> Any:
        if not tensor.size:
            return self._array(tensor.view(""))
        return super().wrap(tensor)

    def source(self, tensor: Tensor) -> Any:
        holder = tensor.owner
        while not isinstance(holder, _Loan | None):
            holder = holder.reference_obj
        return holder and holder.memory


@functools.cache
def _on_queue(address: int, place: Any) -> TorchXpu:
    """`address` is that of a `sycl::queue`, which only the library that made it can read."""
    if len(loaded := set(re.findall(r"/\S*/libsycl\.so\S*", Path("/proc/self/maps").read_text()))) > 1:
        names = " and ".join(sorted(Path(path).name for path in loaded))
        raise RuntimeError(
            f"PyTorch and dpctl have loaded two SYCL runtimes, {names}, which cannot share a queue; "
            "install a PyTorch that uses the same release of intel-sycl-rt as dpctl"
        )
    return TorchXpu(dpctl.SyclQueue(new_capsule(address, _QUEUE, None)), place)


def torch_xpu(stream: Any) -> TorchXpu:
    return _on_queue(stream.sycl_queue, stream.device)
