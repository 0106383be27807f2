"""Indices, positions and sizes. Those that the host knows are checked, since that costs no wait."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from xetile.core import Device, Tensor
from xetile.core.device import compiling
from xetile.runtime.adoption import integers_on

Known = NDArray[np.integer[Any]]


class Integers(NamedTuple):
    tensor: Tensor
    known: Known | None  # the values of a list, or of an array in the host's memory


def integers(device: Device, x: Any, argument: str) -> Integers:
    tensor = integers_on(device, x, argument)
    if isinstance(x, list | tuple | range):
        return Integers(tensor, np.array(x, tensor.dtype))
    is_readable = tensor.device.kind == "host" and compiling.get() is None
    return Integers(tensor, tensor.device.read(tensor) if is_readable else None)


def first_outside(known: Known | None, low: int | None, high: int) -> int | None:
    """A value that is below `low` or above `high`, if one is known."""
    if known is None or not known.size:
        return None
    if (greatest := int(known.max())) > high:
        return greatest
    least = int(known.min())
    return least if low is not None and least < low else None
