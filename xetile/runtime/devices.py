"""Finding a device by its name or by an array. Each runtime is imported when it is first needed."""

import contextlib
import functools
import importlib
import os
import re
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

import numpy as np

from xetile.core import Device, Machine, Tensor
from xetile.core.adoption import adopt
from xetile.core.device import compiling
from xetile.core.tensor import is_array
from xetile.runtime.compiling import NO_DEVICE


@functools.cache
def runtime(name: str) -> Any:
    return importlib.import_module(f"xetile.runtime.{name}")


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
        runtime("sycl.device").default_device() if index is None else runtime("cuda.libraries").default_device(index)
    )
    return device


def device_of_kind(kind: str) -> Device:
    """Where a saved object goes: the host or the first card if it was there, and otherwise the default device."""
    if kind == "host":
        host: Device = runtime("host").HOST
        return host
    with contextlib.suppress(ImportError):
        if kind == "cuda" and card_named(None) is None and runtime("cuda.cards").count():
            card: Device = runtime("cuda.libraries").default_device(0)
            return card
    return default_device()


def survey() -> Iterator[tuple[dict[str, object], Machine | None]]:
    """The devices of each runtime that is installed, with nothing run on them."""
    if has_sycl():
        yield from runtime("sycl.discovery").survey()
    with contextlib.suppress(ImportError):
        yield from runtime("cuda.cards").survey()


def device_at(place: Any, argument: str) -> Device:
    """The device of an array or of a SYCL queue. None stands for the default one."""
    device: Device
    if place is None:
        device = NO_DEVICE if compiling.get() and not has_sycl() else default_device()
    elif type(queue := getattr(place, "sycl_queue", place)).__name__ == "SyclQueue":
        device = runtime("sycl.device").device_of(queue)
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
