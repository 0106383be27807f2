"""Device allocations."""

from typing import Any

import dpctl
import dpctl.memory

from xetile.runtime import pages
from xetile.runtime.sycl import recycling

_KINDS = {
    "device": dpctl.memory.MemoryUSMDevice,
    "shared": dpctl.memory.MemoryUSMShared,
    "host": dpctl.memory.MemoryUSMHost,
}
_results = recycling.Recycler()


def _refusal(size: int, device: dpctl.SyclDevice) -> str:
    text = f"cannot allocate {size:,} bytes on {device.name}"
    if device.is_gpu and device.max_mem_alloc_size < size <= device.global_mem_size:
        return (
            f"{text}: its driver limits one allocation to {device.max_mem_alloc_size / 2**30:.3g} GiB; split the "
            "problem, or lift the limit by starting Python with NEOReadDebugKeys=1 AllowUnrestrictedSize=1"
        )
    return f"{text}; split the problem"


def allocate(size: int, queue: dpctl.SyclQueue, usm_type: str = "device") -> Any:
    """`size` bytes, aligned to 64."""
    large = size >= pages.HUGE
    try:
        if large and size > queue.sycl_device.global_mem_size:
            raise dpctl.memory.USMAllocationError
        memory = _KINDS[usm_type](max(size, 1), alignment=64, queue=queue)
    except dpctl.memory.USMAllocationError:
        raise MemoryError(_refusal(size, queue.sycl_device)) from None
    if large and queue.sycl_device.is_cpu:
        pages.ask_for_huge(memory._pointer, size)
    return memory


def recycled(size: int, queue: dpctl.SyclQueue, usm_type: str) -> Any:
    """As `allocate`, but on the CPU it may be an earlier block that nothing refers to any more."""
    block = size, queue, usm_type
    if recycling.LEAST <= size <= recycling.MOST and queue.sycl_device.is_cpu:
        return _results.take(block, lambda: allocate(*block))
    return allocate(*block)
