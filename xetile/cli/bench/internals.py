"""All that the benchmark needs from beneath xetile's public interface, other than types and its reference product."""

import functools
from collections.abc import Callable

import numpy as np

from xetile.base import dtypes
from xetile.cli.type_names import TYPES
from xetile.runtime.devices import card_named, default_device
from xetile.runtime.sycl.dry_run import is_dry_run

__all__ = ["card_number", "card_seconds", "device_facts", "is_dry_run", "only_products", "wait"]


def card_number() -> int | None:
    """Of the default device, if that is an NVIDIA card."""
    return card_named(None)


def device_facts() -> tuple[str, int]:
    """The default device's name and cores."""
    return default_device().name, default_device().machine.cores


def wait() -> None:
    default_device().join()


def card_seconds(call: Callable[[], object]) -> float:
    """The card's own time for a call, by events, after its cache was overwritten."""
    return default_device().seconds(call)


@functools.cache
def only_products(name: str) -> tuple[Callable[[], None], float]:
    """A launch of nothing but multiply-adds on the default device, and how many operations of this type it is worth.

    A matrix engine is taken to multiply tf32 at half of its rate for bfloat16.
    """
    device = default_device()
    target = device.machine.target
    if name == "tf32" and target.tf32:
        call, operations = only_products("bf16")
        return call, operations / 2
    dtype = dtypes.int8 if name in ("bool", "uint8") else dtypes.real_part(TYPES[name])
    launch, operations = target.peak(dtype, device.machine)
    values = {"x": device.constant(np.zeros((128, 64), dtypes.accumulator(dtype)))}
    return functools.partial(device.prepare(launch), values), operations
