"""What PyTorch's tensors need on any device. PyTorch is imported only once the caller has done so."""

import functools
import importlib
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar

from xetile.core import Device, Tensor, View, links
from xetile.hardware import dtypes
from xetile.runtime import dlpack

_P = ParamSpec("_P")
_T = TypeVar("_T")
_wanting: ContextVar[list[Any] | None] = ContextVar("wanting", default=None)  # a call's tensors that want a gradient


class TorchArrays(Device):
    """Results are tensors from PyTorch's allocator."""

    def use_torch(self, place: Any) -> None:
        self._torch = torch = importlib.import_module("torch")
        self._place, self._types = torch.device(place), {x: getattr(torch, x.name) for x in dtypes.ALL}
        self._ours = {theirs: ours for ours, theirs in self._types.items()}

    def _array(self, view: View) -> Any:
        return self._torch.empty_strided(view.shape, view.strides, dtype=self._types[view.dtype], device=self._place)

    def empty(self, view: View, space: str = "device") -> Tensor:
        return Tensor((x := self._array(view)).data_ptr(), view.shape, view.strides, view.dtype, self, x)

    def new(self, view: View, space: str) -> tuple[Tensor, Any]:
        return (tensor := self.empty(view, space)), tensor.owner

    def allocate(self, size: int, space: str) -> tuple[int, Any]:
        return (x := self.empty(View("", dtypes.uint8, (size,), (1,)))).pointer, x.owner

    def seen_as(self, x: Any, tensor: Tensor) -> Any:
        """`tensor` lies in the storage of `x`."""
        dtype = self._types[tensor.dtype]
        if (x.data_ptr(), x.shape, x.stride(), x.dtype) == (tensor.pointer, tensor.shape, tensor.strides, dtype):
            return x
        offset = (tensor.pointer - x.untyped_storage().data_ptr()) // tensor.itemsize if tensor.size else 0
        return x.new_empty(0, dtype=dtype).set_(x.untyped_storage(), offset, tensor.shape, tensor.strides)

    def wrap(self, tensor: Tensor) -> Any:
        return self.seen_as(tensor.owner, tensor)

    def returned(self, out: Any) -> Any:
        """Autograd, and the packed weights of `optimize`, tell by a tensor's version that it has been written."""
        if isinstance(out, self._torch.Tensor) and not out.is_inference():
            self._torch.autograd.graph.increment_version(out)
        return out

    def adopt(self, x: Any, argument: str) -> Tensor:
        """One that autograd follows is read-only, since it would not see the write."""
        if x.layout is not self._torch.strided or x.is_nested or x.is_conj() or x.is_neg():
            raise ValueError(
                f"{argument} is sparse, nested, or only marked as conjugated or negated; pass a dense clone of it"
            )
        if (dtype := self._ours.get(x.dtype)) is None:
            raise TypeError(f"{argument} is {x.dtype}, which xetile lacks; convert it to a type such as float32")
        followed = x.requires_grad and self._torch.is_grad_enabled()
        if followed and (found := _wanting.get()) is not None:
            found.append(x)
        tensor = Tensor(pointer := x.data_ptr(), tuple(x.shape), x.stride(), dtype, self, x, not followed)
        return tensor if pointer and not pointer % 16 else dlpack.checked(tensor, argument)


def known_to_torch(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Marks a public operation. Where autograd or `torch.compile` follows a call, it becomes one of our operators.

    If there is none for these arguments, its result raises when it is asked for a gradient.
    """

    @functools.wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        if (torch := sys.modules.get("torch")) is None:
            return function(*args, **options)
        if torch.compiler.is_compiling():
            result = links.as_operator(function.__name__, args, options)
            return torch.compiler.disable(call)(*args, **options) if result is None else result
        if not torch.is_grad_enabled() or _wanting.get() is not None:
            return function(*args, **options)
        for x in (*args, *options.values()) if options else args:
            if getattr(x, "requires_grad", False) and isinstance(x, torch.Tensor):
                if (result := links.as_operator(function.__name__, args, options)) is not None:
                    return result
                break
        found: list[Any] = []
        try:
            _wanting.set(found)
            result = function(*args, **options)
        finally:
            _wanting.set(None)
        return links.without_gradient(function.__name__, result, found) if found else result

    return call
