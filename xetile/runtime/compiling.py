"""`compiling_for`: any back end with no device. NumPy arrays may then stand for a device's."""

import contextlib
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from xetile.base import dtypes
from xetile.core import Device, Launch, Machine, Tensor
from xetile.core.device import CompiledKernel, compiling
from xetile.core.program import Executable, Step
from xetile.core.targets import machine_named

_NO_LAUNCH = "there is no device to launch on; pass arrays from xt.asarray"


@contextlib.contextmanager
def compiling_for(target: str) -> Iterator[list[CompiledKernel]]:
    """Makes every call inside it compile its kernels for `target`, and launch nothing.

    It gives a list that gets each distinct kernel, with its `.name` and its `.code`: SPIR-V or PTX, as bytes. New
    results hold no values. NumPy arrays may stand for arrays on the device.
    """
    kernels: list[CompiledKernel] = []
    before = compiling.get()
    try:
        compiling.set((machine_named(target, "target"), kernels))
        yield kernels
    finally:
        compiling.set(before)


class NoDevice(Device):
    """Where arrays are that no kernel can reach."""

    def own_machine(self) -> Machine:
        raise TypeError(f"the arrays are on {self.name}, where xetile launches nothing; move them to the CPU or a GPU")

    def allocate(self, size: int, space: str) -> tuple[int, Any]:
        return _address(block := np.zeros(max(size, 1), np.uint8)), block

    def wrap(self, tensor: Tensor) -> Any:
        if not isinstance(tensor.owner, np.ndarray):
            self.own_machine()
        place = tensor.addresses().__array_interface__
        start = tensor.owner.ctypes.data + tensor.pointer - _address(tensor.owner)
        holder = SimpleNamespace(base=tensor.owner, __array_interface__=place | {"data": (start, not tensor.writable)})
        return np.asarray(holder).view(tensor.dtype)

    read = wrap

    def write(self, tensor: Tensor, host: np.ndarray[Any, Any]) -> None:
        """No kernel will read it."""

    def build(self, launch: Launch) -> None:
        raise RuntimeError(_NO_LAUNCH)

    def load(self, steps: Sequence[Step], is_replay: bool) -> Executable:
        raise RuntimeError(_NO_LAUNCH)

    def wait(self) -> None:
        """Nothing runs."""


NO_DEVICE = NoDevice("the host")


def _address(owner: np.ndarray[Any, Any]) -> int:
    """Where a device might have put this allocation: apart from all others, and aligned."""
    return int(owner.ctypes.data) * 256


def adopt(x: np.ndarray[Any, Any], argument: str) -> Tensor:
    if not x.flags.aligned or any(stride % x.itemsize for stride in x.strides):
        x = x.copy("K")  # as a real call would
    owner: Any = x
    while isinstance(owner.base, np.ndarray | SimpleNamespace):
        owner = owner.base
    pointer, strides = _address(owner) + x.ctypes.data - owner.ctypes.data, tuple(n // x.itemsize for n in x.strides)
    return Tensor(pointer, x.shape, strides, dtypes.as_dtype(x.dtype, argument), NO_DEVICE, owner, x.flags.writeable)
