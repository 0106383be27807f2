"""From a caller's array to its `Tensor`, and the table of runtimes. Each is imported when it is first needed."""

import contextlib
import functools
import importlib
import os
import re
import sys
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import Any

import numpy as np

from xetile.core import Device, Machine, Tensor
from xetile.core.calls import current_call
from xetile.core.device import check_not_recording, compiling
from xetile.core.program import check_not_planning
from xetile.core.tensor import MISFIT, Spec, is_array
from xetile.hardware import dtypes
from xetile.runtime.compiling import NO_DEVICE, NoDevice

Adopter = Callable[[Any, str], Tensor | None]
_RUNTIMES = {  # by the package of an array's class
    "dpnp": ("sycl.device", "adopt"),
    "xetile": ("array", "adopt_array"),
    "cupy": ("cuda.libraries", "adopt_cupy"),
    "torch": ("adoption", "_adopt_torch"),
    "numpy": ("host", "adopt_numpy"),
}
# By the classes of arrays that have been met.
adopters: dict[type, Adopter] = {Tensor: lambda x, _: x, Spec: lambda x, _: x.restrided(x.shape, x.strides)}


@functools.cache
def _runtime(name: str) -> Any:
    return importlib.import_module(f"xetile.runtime.{name}")


def _adopt_torch(x: Any, argument: str) -> Tensor | None:
    """One on another kind of device is refused later, so that the message can name the other operands' device too."""
    if (torch := sys.modules["torch"]).compiler.is_dynamo_compiling():  # its tensors have no memory
        untraced: Adopter = torch.compiler.disable(_adopt_torch)
        return untraced(x, argument)
    if x.is_cuda:
        device = _runtime("cuda.libraries").torch_device(x.get_device())
    elif x.is_cpu:
        device = _runtime("host").torch_host()
    elif x.is_xpu:
        device = _runtime("sycl.borrowed").torch_xpu(torch.xpu.current_stream(x.device))
    else:
        dtype = dtypes.as_dtype(str(x.dtype).removeprefix("torch."), argument)
        return Tensor(0, tuple(x.shape), x.stride(), dtype, _elsewhere(f"PyTorch's device {x.device}"), x)
    tensor: Tensor = device.adopt(x, argument)
    return tensor


_elsewhere = functools.cache(NoDevice)


def _adopter(kind: type) -> Adopter:
    if not (hasattr(kind, "__dlpack__") and hasattr(kind, "__dlpack_device__")):
        return lambda *_: None
    packages = (base.__module__.partition(".")[0] for base in kind.__mro__ if hasattr(base, "nbytes"))
    home = next((_RUNTIMES[name] for name in packages if name in _RUNTIMES), ("producers", "adopt"))
    return adopters.setdefault(kind, getattr(_runtime(home[0]), home[1]))


def reader_for(kind: type) -> Any:
    """A quicker way than adopting from an array of this class to its part of a signature, if there is one."""
    if kind is np.ndarray:
        return _runtime("host").read_numpy
    torch = sys.modules.get("torch")
    return _runtime("pytorch").tensor_reader(torch, kind) if torch and issubclass(kind, torch.Tensor) else None


def adopt_plainly(x: Any) -> Tensor:
    return _as_it_lies(x, "an argument")


def _as_it_lies(x: Any, argument: str) -> Tensor:
    if not isinstance(x, Tensor) and is_array(x):
        check_not_planning()  # The array is not among the call's arguments, so a program could not follow it.
    tensor = (adopters.get(type(x)) or _adopter(type(x)))(x, argument)
    if tensor is None:
        kind = f"{type(x).__module__}.{type(x).__name__}".removeprefix("builtins.")
        mend = "pass one" if x is None or isinstance(x, str | bytes | dict | set) else f"pass xt.asarray({argument})"
        raise TypeError(f"{argument} is a {kind}, not an array; {mend}")
    return tensor


def _cause(x: Tensor) -> str:
    if x.marks & MISFIT:
        return "has elements that are not aligned, or that are not a whole number of elements apart"
    return "is only marked as conjugated or negated"


def _plain_copy(x: Tensor, argument: str) -> Tensor:
    """A public call makes one copy of an array, and writes it back if it must. Any other copy is read-only."""
    check_not_planning()
    check_not_recording(f"{argument} {_cause(x)}, so it is copied for the call", "pass a plain copy")
    notes = current_call.get()
    copies = {} if notes is None else notes.copies
    place = x.pointer, x.shape, x.strides, x.dtype, x.marks, x.writable
    if place not in copies:
        copies[place] = x, x.device.plain_copy(x, argument)
    tensor: Tensor = copies[place][1].tensor
    tensor.writable = x.writable and notes is not None
    return tensor


def adopt(x: Any, argument: str, marks: int = 0) -> Tensor:
    """The array's `Tensor`, or that of a copy if it has other marks than these. A `Tensor` stays as it is."""
    tensor = _as_it_lies(x, argument)
    return _plain_copy(tensor, argument) if tensor.marks & ~marks and tensor is not x else tensor


def adopt_in_place(x: Any, argument: str) -> Tensor:
    """For a view, a tensor map or a descriptor, each of which describes the array's own memory."""
    tensor = _as_it_lies(x, argument)
    if tensor.marks:
        raise ValueError(f"{argument} {_cause(tensor)}, so its memory cannot be described; pass a plain copy")
    return tensor


def adopt_factor(x: Any, argument: str, marks: int) -> Any:
    """For an operand whose product takes care of these marks. What is no array, such as a view, stays as it is."""
    if not is_array(x):
        return x
    tensor = adopt(x, argument, marks)
    return _plain_copy(tensor, argument) if tensor.marks and tensor.dtype.kind in "biu" else tensor  # Integers wrap.


def card_named(name: Any) -> int | None:
    """The number in "cuda" or "cuda:1". None stands for the default device, which XETILE_DEVICE may name."""
    if name is None:
        name = os.environ.get("XETILE_DEVICE") or ("sycl" if has_sycl() else "cuda")
        if not re.fullmatch(r"sycl|cuda(:\d+)?", name):
            raise ValueError(f"XETILE_DEVICE or --device is {name!r}; use sycl, cuda or cuda:NUMBER")
    found = re.fullmatch(r"cuda(?::(\d+))?", name) if isinstance(name, str) else None
    return int(found[1] or 0) if found else None


@functools.cache
def has_sycl() -> bool:
    return find_spec("dpnp") is not None


def default_device() -> Device:
    index = card_named(None)
    device: Device = (
        _runtime("sycl.device").default_device() if index is None else _runtime("cuda.libraries").default_device(index)
    )
    return device


def device_of_kind(kind: str) -> Device:
    """Where a saved object goes: the host or the first card if it was there, and otherwise the default device."""
    if kind == "host":
        host: Device = _runtime("host").HOST
        return host
    with contextlib.suppress(ImportError):
        if kind == "cuda" and card_named(None) is None and _runtime("cuda.cards").count():
            card: Device = _runtime("cuda.libraries").default_device(0)
            return card
    return default_device()


def survey() -> Iterator[tuple[dict[str, object], Machine | None]]:
    """The devices of each runtime that is installed, with nothing run on them."""
    if has_sycl():
        yield from _runtime("sycl.discovery").survey()
    with contextlib.suppress(ImportError):
        yield from _runtime("cuda.cards").survey()


def device_at(place: Any, argument: str) -> Device:
    """The device of an array or of a SYCL queue. None stands for the default one."""
    device: Device
    if place is None:
        device = NO_DEVICE if compiling.get() and not has_sycl() else default_device()
    elif type(queue := getattr(place, "sycl_queue", place)).__name__ == "SyclQueue":
        device = _runtime("sycl.device").device_of(queue)
    elif is_array(place):
        device = adopt(place, argument).device
    else:
        raise TypeError(f"{argument} is a {type(place).__name__}; use a dpctl.SyclQueue, or an array")
    return device


def integers_on(device: Device, x: Any, argument: str) -> Tensor:
    """An array of integers, or a list of them, which is copied to the device."""
    if isinstance(x, list | tuple | range):
        try:
            host = np.array(x, None if np.size(x) else np.int64)
        except ValueError:
            raise ValueError(f"{argument} has lists of different lengths; pad them") from None
        if host.dtype.kind not in "iu":
            raise TypeError(f"{argument} holds {host.dtype}; use integers")
        return device.constant(host)
    if (tensor := adopt(x, argument)).dtype.kind not in "iu":
        raise TypeError(f"{argument} is {tensor.dtype}; use integers")
    return tensor
