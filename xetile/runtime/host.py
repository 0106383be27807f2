"""The host's memory as a `Device`, and NumPy's arrays as `Tensor`s. Kernels run on them in place, and are awaited."""

import ctypes
import functools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from xetile.base import dtypes
from xetile.base.arrays import MISFIT
from xetile.core import ALIGNMENT, Device, Launch, Machine, Tensor, View
from xetile.core.calls import PlainCopy
from xetile.core.device import Allocator, Tape, compiling
from xetile.core.program import Executable, Step
from xetile.core.signatures import Reader
from xetile.runtime import compiling as stand_ins
from xetile.runtime import direct, dlpack, pages
from xetile.runtime.pytorch import TorchArrays

_DATA = object.__basicsize__  # In NumPy's C interface, an array's first field is its address.
_SMALL = 1 << 14  # bytes of a result for which a CPU's kernel gains less from alignment than that costs
_FRESH = 32 << 20  # bytes from which malloc always takes new pages from the system
_word_at = ctypes.c_uint64.from_address
_TYPES = {x: x for x in dtypes.ALL}


@functools.cache
def _cpu() -> Any:
    """The SYCL CPU device, which only a launch needs."""
    try:
        from xetile.runtime.sycl.host import cpu_device
    except ModuleNotFoundError as error:
        raise RuntimeError(
            f"arrays on the host need the SYCL CPU device, but {error.name} is not installed; "
            "install xetile with its dependencies, or move the arrays to a card"
        ) from None
    return cpu_device()


class HostDevice(Device):
    kind = place = "host"
    awaited = True

    def __init__(self) -> None:
        super().__init__("the host (cpu)")

    def own_machine(self) -> Machine:
        machine: Machine = _cpu().own_machine()
        return machine

    def allocate(self, size: int, space: str) -> tuple[int, Any]:
        address = (block := np.empty(size + ALIGNMENT, np.uint8)).ctypes.data
        return address + -address % ALIGNMENT, block

    def allocator(self, view: View, space: str, is_result: bool) -> Allocator:
        target, shape, dtype = self.machine.target, view.shape, view.dtype
        is_small = view.nbytes < _SMALL and view.strides == View.dense("", dtype, shape).strides
        if not (self is HOST and is_small and target.is_cpu and not target.emulated):
            return super().allocator(view, space, is_result)

        def allocate(addresses: list[int], held: list[Any]) -> None:
            x = np.empty(shape, dtype)
            addresses.append(_word_at(id(x) + _DATA).value)
            held.append(x)

        return allocate

    def guard(self, x: Tensor, tape: Tape) -> None:
        if isinstance(array := x.owner, np.ndarray):
            tape.guard(id(array), lambda: (_word_at(id(array) + _DATA).value, array.size), "an array has been resized")

    def wrap(self, tensor: Tensor) -> Any:
        block, size = tensor.owner, tensor.dtype.itemsize
        if not (type(block) is np.ndarray and block.dtype == dtypes.uint8 and block.ndim == 1 and block.flags.owndata):
            return dlpack.as_numpy(tensor)
        strides = [stride * size for stride in tensor.strides]
        return np.ndarray(tensor.shape, tensor.dtype, block, tensor.pointer - block.ctypes.data, strides)

    def write(self, tensor: Tensor, host: np.ndarray[Any, Any]) -> None:
        ctypes.memmove(tensor.pointer, host.ctypes.data, host.nbytes)

    def read(self, tensor: Tensor) -> np.ndarray[Any, Any]:
        return dlpack.as_numpy(tensor).copy("K")

    def plain_copy(self, x: Tensor, argument: str) -> PlainCopy:
        original = dlpack.as_numpy(x)
        copy = original.copy("K")
        strides = tuple(stride // x.itemsize for stride in copy.strides)
        tensor = Tensor(copy.ctypes.data, x.shape, strides, x.dtype, self, copy)
        return PlainCopy(tensor, lambda: np.copyto(original, copy))

    def threads(self) -> direct.Threads:
        return direct.own_threads(self.own_machine().cores)

    def build(self, launch: Launch) -> None:
        if not direct.function_of(launch):
            _cpu().build(launch)

    def load(self, steps: Sequence[Step], is_replay: bool) -> Executable:
        return direct.load_mixed(steps, lambda run: direct.load(run, self.threads()), _cpu().submitted)

    def wait(self) -> None:
        """Each launch was awaited."""


class TorchHost(TorchArrays, HostDevice):
    def __init__(self) -> None:
        HostDevice.__init__(self)
        self.use_torch("cpu")
        self._openmp = direct.openmp_threads(self._torch._C.__file__)

    def allocator(self, view: View, space: str, is_result: bool) -> Allocator:
        """NumPy asks for huge pages by itself, and PyTorch does not."""
        plain = super().allocator(view, space, is_result)

        def allocate(addresses: list[int], held: list[Any]) -> None:
            plain(addresses, held)
            pages.ask_for_huge(addresses[-1], view.nbytes)

        return allocate if view.nbytes >= _FRESH else plain

    def threads(self) -> direct.Threads:
        return self._openmp or super().threads()


HOST = HostDevice()
torch_host = functools.cache(TorchHost)


def _read(x: Any, key: list[Any], addresses: list[int], held: list[Any], numbers: list[float]) -> None:
    """For a signature."""
    address = _word_at(id(x) + _DATA).value
    key += HOST, x.shape, x.strides, x.dtype, address % ALIGNMENT, x.flags.writeable
    addresses.append(address)
    held.append(x)


def reader_for(kind: type) -> Reader | None:
    return _read if kind is np.ndarray else None


def adopt(x: Any, argument: str) -> Tensor | None:
    if not isinstance(x, np.ndarray):
        return None
    if compiling.get() is not None:
        return stand_ins.adopt(x, argument)
    if type(x) is not np.ndarray and isinstance(x, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())):
        raise TypeError(f"{argument} is a masked array, and its mask would be lost; pass {argument}.filled(0)")
    if (dtype := _TYPES.get(x.dtype)) is None:
        mend = "its type in this machine's byte order" if not x.dtype.isnative else "a type such as float32"
        raise TypeError(f"{argument} is {x.dtype}, which xetile lacks; convert it to {mend}")
    size, flags = dtype.itemsize, x.flags
    if not (
        flags.forc or all(stride % size == 0 for stride, extent in zip(x.strides, x.shape, strict=True) if extent > 1)
    ):
        return Tensor(x.ctypes.data, x.shape, x.strides, dtype, HOST, x, flags.writeable, marks=MISFIT)
    strides = tuple([stride // size for stride in x.strides])
    return dlpack.checked(Tensor(x.ctypes.data, x.shape, strides, dtype, HOST, x, flags.writeable), argument)
