"""The libraries whose arrays live on a card. Each supplies the stream, the memory and the kind of a result."""

import functools
import importlib
import sys
from importlib.util import find_spec
from typing import Any

from xetile.base import dtypes
from xetile.core import ALIGNMENT, Tensor, View
from xetile.core.device import Allocator
from xetile.core.signatures import Reader
from xetile.runtime import dlpack
from xetile.runtime.array import holding
from xetile.runtime.cuda.cards import Card, call, card, driver
from xetile.runtime.cuda.device import CudaDevice
from xetile.runtime.pytorch import TorchArrays

_TYPES = {x: x for x in dtypes.ALL}


class TorchDevice(TorchArrays, CudaDevice):
    def __init__(self, card: Card) -> None:
        CudaDevice.__init__(self, card)
        self.use_torch(f"cuda:{card.index}")

    def stream(self) -> int:
        """`torch.cuda.current_stream` builds an object, and takes ten times as long."""
        stream: int = self._torch._C._cuda_getCurrentRawStream(self.card.index)
        return stream

    def allocator(self, view: View, space: str, is_result: bool) -> Allocator:
        """PyTorch's compiled code has a quicker way to a new tensor, on the current card."""
        in_any_case, is_current = super().allocator(view, space, is_result), self.card.is_current
        new, form = (
            self._torch._C._dynamo.guards._empty_strided_cuda,
            (view.shape, view.strides, self._types[view.dtype]),
        )

        def allocate(addresses: list[int], held: list[Any]) -> None:
            if not is_current():
                return in_any_case(addresses, held)
            addresses.append((x := new(*form)).data_ptr())
            return held.append(x)

        return allocate


class CupyDevice(CudaDevice):
    def __init__(self, card: Card) -> None:
        super().__init__(card)
        self._cupy, self._captured = importlib.import_module("cupy"), list[Any]()

    def stream(self) -> int:
        return int(self._cupy.cuda.get_current_stream(self.card.index).ptr)

    def allocate(self, size: int, space: str) -> tuple[int, Any]:
        """CuPy's pool knows nothing of graphs, and would lend again what one still uses."""
        with self._cupy.cuda.Device(self.card.index):
            memory = self._cupy.cuda.alloc(max(size, 1))
        if self.is_capturing():
            self._captured.append(memory)
        return memory.ptr, memory

    def allocator(self, view: View, space: str, is_result: bool) -> Allocator:
        in_any_case, cupy, index = super().allocator(view, space, is_result), self._cupy, self.card.index
        if view.dtype in dtypes.FLOAT8 or view.strides != View.dense("", view.dtype, view.shape).strides:
            return in_any_case

        def allocate(addresses: list[int], held: list[Any]) -> None:
            if cupy.cuda.runtime.getDevice() != index or cupy.cuda.get_current_stream(index).is_capturing():
                return in_any_case(addresses, held)
            x = cupy.ndarray(view.shape, view.dtype)
            addresses.append(x.data.ptr)
            return held.append(x)

        return allocate

    def wrap(self, tensor: Tensor) -> Any:
        if tensor.dtype in dtypes.FLOAT8:  # which CuPy lacks
            return holding(self.wrap(tensor.restrided(tensor.shape, tensor.strides, dtypes.uint8)), tensor.dtype)
        memory = getattr(tensor.owner, "data", tensor.owner)
        strides = tuple(stride * tensor.itemsize for stride in tensor.strides) if tensor.size else None
        return self._cupy.ndarray(tensor.shape, tensor.dtype, memory + (tensor.pointer - memory.ptr), strides)

    def adopt(self, x: Any, argument: str) -> Tensor:
        size, dtype = x.itemsize, _TYPES.get(x.dtype)
        if dtype is None:
            raise TypeError(f"{argument} is {x.dtype}, which xetile lacks; convert it to a type such as float32")
        if any(stride % size for stride in x.strides):
            raise ValueError(f"{argument} has strides {x.strides}, which are not whole elements; pass a copy")
        strides = tuple([stride // size for stride in x.strides])
        return dlpack.checked(Tensor(x.data.ptr, x.shape, strides, dtype, self, x), argument)


class _Block:
    def __init__(self, card: Card, size: int) -> None:
        self._card, self.address = card, 0
        with card:
            self.address = int(call("cuMemAllocAsync", max(size, 1), 0))

    def __del__(self) -> None:
        if self.address and not sys.is_finalizing():
            with self._card:
                driver.cuMemFreeAsync(self.address, 0)


class BareDevice(CudaDevice):
    """For other libraries' arrays, and for the commands where neither is installed. Its own are plain `Tensor`s."""

    def stream(self) -> int:
        return 0

    def allocate(self, size: int, space: str) -> tuple[int, Any]:
        return (block := _Block(self.card, size)).address, block

    def wrap(self, tensor: Tensor) -> Any:
        return tensor


@functools.cache
def _device(kind: Any, index: int) -> Any:
    return kind(card(index))


@functools.cache
def _default_library() -> type[CudaDevice]:
    """CuPy, since its arrays behave as dpnp's do; or else PyTorch."""
    if find_spec("cupy"):
        return CupyDevice
    return TorchDevice if find_spec("torch") and importlib.import_module("torch").version.cuda else BareDevice


def default_device(index: int) -> CudaDevice:
    device: CudaDevice = _device(_default_library(), index)
    return device


def _read(x: Any, key: list[Any], addresses: list[int], held: list[Any], numbers: list[float]) -> None:
    """For a signature."""
    memory = x.data
    key += CupyDevice, memory.device_id, x.shape, x.strides, x.dtype, memory.ptr % ALIGNMENT
    addresses.append(memory.ptr)
    held.append(x)


def reader_for(kind: type) -> Reader:
    return _read


def adopt(x: Any, argument: str) -> Tensor:
    tensor: Tensor = _device(CupyDevice, x.device.id).adopt(x, argument)
    return tensor


@functools.cache
def torch_device(index: int) -> TorchDevice:
    device: TorchDevice = _device(TorchDevice, index)
    return device


def bare_device(index: int) -> BareDevice:
    device: BareDevice = _device(BareDevice, index)
    return device
