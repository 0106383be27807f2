"""Indices, positions and sizes. Those that the host knows are checked, since that costs no wait."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from xetile.core import Device, Tensor
from xetile.core.device import compiling
from xetile.core.program import check_each_call
from xetile.runtime.devices import integers_on
from xetile.runtime.dlpack import as_numpy

Known = NDArray[np.integer[Any]]


class Integers(NamedTuple):
    tensor: Tensor
    listed: Known | None  # the values of a list

    @property
    def is_readable(self) -> bool:
        """Whether it is an array in the host's memory."""
        return self.listed is None and self.tensor.device.kind == "host" and compiling.get() is None


def integers(device: Device, x: Any, argument: str) -> Integers:
    tensor = integers_on(device, x, argument)
    return Integers(tensor, np.array(x, tensor.dtype) if isinstance(x, list | tuple | range) else None)


def check_known(check: Callable[..., None], *given: Integers | None) -> None:
    """Calls `check` with the values of each that the host knows, and with None for any other."""
    readable = [x is not None and x.is_readable for x in given]
    listed = [x and x.listed for x in given]

    def run(*tensors: Tensor) -> None:
        arrays = map(as_numpy, tensors)
        check(*[next(arrays) if is_read else x for x, is_read in zip(listed, readable, strict=True)])

    check_each_call(run, *(x.tensor for x in given if x is not None and x.is_readable))


def first_outside(known: Known | None, low: int | None, high: int) -> int | None:
    """A value that is below `low` or above `high`, if one is known."""
    if known is None or not known.size:
        return None
    if (greatest := int(known.max())) > high:
        return greatest
    least = int(known.min())
    return least if low is not None and least < low else None
