"""What PyTorch's tensors need on any device. PyTorch is imported only once the caller has done so."""

import functools
import importlib
import sys
from typing import Any

from xetile.base import dtypes
from xetile.base.arrays import CONJUGATED, NEGATED
from xetile.core import ALIGNMENT, Device, Tensor, View
from xetile.core.calls import PlainCopy, current_call
from xetile.core.device import Allocator, Tape
from xetile.core.program import UnplannableError
from xetile.core.signatures import Reader, read_array
from xetile.core.torch_state import active_transform, is_in_forward_mode
from xetile.runtime import dlpack
from xetile.runtime.compiling import NoDevice
from xetile.runtime.devices import runtime


def refuses_gradients(x: Any) -> bool:
    """Whether an earlier call has written the tensor, and tied it to a backward pass that raises."""
    return hasattr((x if x._base is None else x._base).grad_fn, "refused")


def reader_for(kind: type) -> Reader:
    """For a signature. It takes a plain tensor on the host or on a card as it is, and adopts any other."""
    torch = sys.modules["torch"]
    is_plain, is_grad_enabled = kind in (torch.Tensor, torch.nn.Parameter), torch.is_grad_enabled

    def read(x: Any, key: list[Any], addresses: list[int], held: list[Any], numbers: list[float]) -> None:
        if (x.requires_grad and is_grad_enabled()) or x.is_neg():
            raise UnplannableError
        if not (is_plain and ((is_cuda := x.is_cuda) or x.is_cpu)):
            return read_array(x, key, addresses, held, numbers)
        address = x.data_ptr()  # It raises for a tensor that is not strided, as `shape` does for a nested one.
        place = x.get_device() if is_cuda else -1
        key += place, x.shape, x.stride(), x.dtype, address % ALIGNMENT if address else None, x.is_conj()
        addresses.append(address)
        return held.append(x)

    return read


class TorchArrays(Device):
    """Results are tensors from PyTorch's allocator."""

    def use_torch(self, place: Any) -> None:
        self._torch = torch = importlib.import_module("torch")
        self._place, self._types = torch.device(place), {x: getattr(torch, x.name) for x in dtypes.ALL}
        self._ours = {theirs: ours for ours, theirs in self._types.items()}
        self._plain = torch.Tensor, torch.nn.Parameter

    def _array(self, view: View) -> Any:
        return self._torch.empty_strided(view.shape, view.strides, dtype=self._types[view.dtype], device=self._place)

    def new(self, view: View, space: str) -> Tensor:
        return Tensor((x := self._array(view)).data_ptr(), view.shape, view.strides, view.dtype, self, x)

    def allocator(self, view: View, space: str, is_result: bool) -> Allocator:
        model = self._array(View("", view.dtype, (0,), (1,)))
        new, shape, strides = model.new_empty_strided, view.shape, view.strides

        def allocate(addresses: list[int], held: list[Any]) -> None:
            x = new(shape, strides)
            addresses.append(x.data_ptr())
            held.append(x)

        return allocate

    def allocate(self, size: int, space: str) -> tuple[int, Any]:
        x = self.new(View("", dtypes.uint8, (size,), (1,)), space)
        return x.pointer, x.owner

    def source(self, tensor: Tensor) -> Any:
        return tensor.owner

    def wrap(self, tensor: Tensor) -> Any:
        x, dtype = self.source(tensor), self._types[tensor.dtype]
        if (x.data_ptr(), x.shape, x.stride(), x.dtype) == (tensor.pointer, tensor.shape, tensor.strides, dtype):
            return x
        offset = (tensor.pointer - x.untyped_storage().data_ptr()) // tensor.itemsize if tensor.size else 0
        view = x.new_empty(0, dtype=dtype).set_(x.untyped_storage(), offset, tensor.shape, tensor.strides)
        view = view.conj() if tensor.marks & CONJUGATED else view
        return view._neg_view() if tensor.marks & NEGATED else view

    def plain_copy(self, x: Tensor, argument: str) -> PlainCopy:
        original = self.source(x).detach()
        copy = original.clone()
        return PlainCopy(self.adopt(copy, argument), lambda: original.copy_(copy))

    def was_written(self, array: Any) -> None:
        """Autograd tells by a tensor's version that a value which it saved has changed."""
        if isinstance(array, self._torch.Tensor) and not array.is_inference():
            self._torch._C._increment_version((array,))

    def guard(self, x: Tensor, tape: Tape) -> None:
        if (source := self.source(x)) is not None:
            tape.guard(id(source), source.data_ptr, "a tensor's memory has moved, as by share_memory_ or a new .data,")

    def _check_subclass(self, kind: type[Any], argument: str) -> None:
        """One that takes part in PyTorch's operations may mean something else than its memory holds."""
        base = self._torch.Tensor
        function = getattr(kind.__torch_function__, "__func__", kind.__torch_function__)
        defaults = base.__torch_function__.__func__, self._torch._C._disabled_torch_function_impl
        if function not in defaults or kind.__torch_dispatch__ is not base.__torch_dispatch__:
            raise TypeError(
                f"{argument} is a {kind.__name__}, a subclass of torch.Tensor with operations of its own, whose values "
                "may not be in its memory; pass a plain tensor of those values"
            )

    def _check_unfollowed(self, x: Any, argument: str) -> None:
        torch = self._torch
        transform = active_transform(torch)
        if transform is None and is_in_forward_mode(torch):
            transform = None if torch.autograd.forward_ad.unpack_dual(x).tangent is None else "forward-mode autograd"
        if transform is not None:
            raise RuntimeError(
                f"{argument} is a tensor, and {transform} is active, which would not see this call; make the call "
                "outside it, or use one of those that it follows: xt.gemm and xt.matmul of plain tensors with no "
                "epilogue, out or tune, and the layers of xetile.torch.optimize"
            )

    def adopt(self, x: Any, argument: str) -> Tensor:
        """One that autograd follows is read-only, since it would not see the write."""
        self._check_unfollowed(x, argument)
        if type(x) not in self._plain:
            self._check_subclass(type(x), argument)
        if x.layout is not self._torch.strided or x.is_nested:
            raise ValueError(f"{argument} is sparse or nested; pass a dense tensor")
        dtype = self._ours.get(x.dtype)
        if dtype is None:
            raise TypeError(f"{argument} is {x.dtype}, which xetile lacks; convert it to a type such as float32")
        pointer = x.data_ptr()
        tensor = Tensor(pointer, tuple(x.shape), x.stride(), dtype, self, x)
        if x.requires_grad and self._torch.is_grad_enabled():
            tensor.writable, notes = refuses_gradients(x), current_call.get()
            if notes is not None:
                notes.differentiable.append(x)
        if x.is_conj() or x.is_neg():
            tensor.marks = CONJUGATED * x.is_conj() | NEGATED * x.is_neg()
        return tensor if pointer and not pointer % 16 else dlpack.checked(tensor, argument)


def adopt(x: Any, argument: str) -> Tensor:
    """One on another kind of device is refused later, so that the message can name the other operands' device too."""
    torch = sys.modules["torch"]
    if torch.compiler.is_dynamo_compiling():  # Its tensors have no memory.
        untraced: Tensor = torch.compiler.disable(adopt)(x, argument)
        return untraced
    if x.is_cuda:
        device = runtime("cuda.libraries").torch_device(x.get_device())
    elif x.is_cpu:
        device = runtime("host").torch_host()
    elif x.is_xpu:
        device = runtime("sycl.borrowed").torch_xpu(torch.xpu.current_stream(x.device))
    else:
        dtype = dtypes.as_dtype(str(x.dtype).removeprefix("torch."), argument)
        return Tensor(0, tuple(x.shape), x.stride(), dtype, _elsewhere(f"PyTorch's device {x.device}"), x)
    tensor: Tensor = device.adopt(x, argument)
    return tensor


_elsewhere = functools.cache(NoDevice)
