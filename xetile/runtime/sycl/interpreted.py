"""XETILE_EMULATE=pvc:binary and its kin: launches whose machine code is interpreted, in the CPU device's memory."""

import gc
import math
from collections.abc import Mapping, Sequence
from typing import Any

import dpctl.memory
import numpy as np

from xetile.core import ALIGNMENT, COUNTERS, ENTRY, KEPT, Launch, Tensor
from xetile.runtime.sycl.stream import Stream
from xetile.targets.interpreter.dispatch import Argument, LocalMemory, Pointer
from xetile.targets.interpreter.errors import KernelFaultError
from xetile.targets.interpreter.kernel import Kernel
from xetile.targets.interpreter.memory import Allocation
from xetile.targets.xe.machine_code import kernel_for as kernel_for

_BLOCKS = dpctl.memory.MemoryUSMDevice, dpctl.memory.MemoryUSMShared, dpctl.memory.MemoryUSMHost
_ITEMS = 256  # The most in a work-group whose size is left to the driver.
_MAKES_POINTER = (4 << 16 | 120).to_bytes(4, "little")  # SPIR-V's OpConvertUToPtr


def allocation_of(tensor: Tensor) -> Allocation:
    """Of an array on the host, only its own span is known."""
    if isinstance(tensor.owner, _BLOCKS):
        return Allocation(tensor.owner._pointer, tensor.owner.nbytes, tensor.writable)
    low, high = tensor.byte_bounds
    return Allocation(low, high - low, tensor.writable)


def _workspace(name: str, size: int) -> np.ndarray[Any, Any]:
    """Scratch memory holds NaN, which shows a read of what this launch has not written."""
    block = np.full(size + ALIGNMENT, 0 if name == COUNTERS else 0xFF, np.uint8)
    return block[-block.ctypes.data % ALIGNMENT :][:size]


class InterpretedLauncher:
    """A launch waits for the queue's earlier work, and has ended when it returns."""

    def __init__(self, stream: Stream, launch: Launch) -> None:
        self._stream, self._launch = stream, launch
        self._code = launch.code()
        self._kernel(far=False)

    def _kernel(self, far: bool) -> Kernel:
        target = self._launch.target
        return kernel_for(self._code, ENTRY, target.interpreted, target.options(self._code, far), self._launch.name)

    def _reachable(self, values: Mapping[str, Any]) -> list[Allocation]:
        """A user's kernel that makes pointers from numbers may reach any allocation, as on a GPU."""
        if self._launch.forms is not None and _MAKES_POINTER in self._code:
            return [Allocation(x._pointer, x.nbytes) for x in gc.get_objects() if type(x) in _BLOCKS]
        return [allocation_of(x) for x in values.get(KEPT, ())]

    def launch(self, values: Mapping[str, Any]) -> None:
        launch, scalars = self._launch, self._launch.scalars.filled(values)
        workspaces = {name: _workspace(name, size) for name, size in launch.workspaces.items() if name not in values}
        allocations = []
        for index, name in enumerate(launch.parameters.arrays):
            if name in workspaces:
                allocations.append(Allocation(workspaces[name].ctypes.data, workspaces[name].size))
            else:
                allocations.append(allocation_of(values[name]))
                scalars[index] = values[name].pointer - allocations[-1].address
        arguments: list[Argument] = [Pointer(x.address, x) for x in allocations]
        arguments.append(self._launch.scalars.format.pack(*scalars))
        kernel = self._kernel(far=any(x.size >= launch.target.near_bytes for x in allocations))
        items = launch.sub_groups * launch.target.lanes
        with self._stream.lock:
            self._stream.wait()
            self._stream.launches += 1
            kernel.run(arguments, (launch.groups, 1, 1), (items, 1, 1), self._reachable(values))
        if COUNTERS in workspaces and workspaces[COUNTERS].any():
            raise KernelFaultError(f"the kernel {launch.name} has not put its counters back to zero")


def _argument(x: bytes | Tensor | int) -> Argument:
    if isinstance(x, Tensor):
        return Pointer(x.pointer, allocation_of(x))
    return x if isinstance(x, bytes) else LocalMemory(x)


def run_over_items(
    stream: Stream, kernel: Kernel, parameters: Sequence[bytes | Tensor | int], ranges: list[list[int]]
) -> None:
    """For numba-dpex's kernels. `ranges` are as dpctl's `submit` takes them, with the fastest axis last.

    An int among the `parameters` asks for so many bytes of local memory.
    """
    (x, y, z), *given = ((*extents[::-1], 1, 1)[:3] for extents in ranges)
    width, height, depth = given[0] if given else (math.gcd(x, _ITEMS), 1, 1)
    with stream.lock:
        stream.wait()
        stream.launches += 1
        kernel.run(list(map(_argument, parameters)), (x // width, y // height, z // depth), (width, height, depth))
