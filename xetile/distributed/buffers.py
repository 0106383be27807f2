"""The memory that blocks and panels live in, and the copies between them."""

import math
from typing import Any

import dpctl
import numpy as np

from xetile.base.dtypes import DType
from xetile.core import View
from xetile.core.adoption import adopt
from xetile.distributed.partition import Pair
from xetile.distributed.team import Bytes
from xetile.linalg import copies
from xetile.runtime.sycl.device import SyclDevice, device_of


class Buffer:
    """Room for one dense matrix at a time. MPI is only ever given host USM."""

    def __init__(self, elements: int, dtype: DType, queue: dpctl.SyclQueue, usm_type: str) -> None:
        self._dtype, self._room = dtype, device_of(queue).empty(View.dense("", dtype, (elements,)), usm_type)

    def array(self, shape: Pair) -> Any:
        """As kernels see it."""
        return self._room.device.wrap(self._room.reshape(*shape))

    def bytes(self, shape: Pair) -> Bytes:
        """As MPI sees it."""
        return np.frombuffer(self._room.owner, np.uint8, math.prod(shape) * self._dtype.itemsize)

    def host(self, shape: Pair) -> np.ndarray[Any, Any]:
        return self.bytes(shape).view(self._dtype).reshape(shape)


def empty(shape: Pair, dtype: DType, queue: dpctl.SyclQueue) -> Any:
    return Buffer(math.prod(shape), dtype, queue, "device").array(shape)


def copy(source: Any, out: Any) -> None:
    """In order with the queue's other work, and not awaited."""
    x, to = adopt(source, "source"), adopt(out, "out")
    if to.size and x.is_row_major and to.is_row_major:
        to.device.copy(x, to)
    else:
        copies.copy(x.view("x"), to.view("out"), {"x": x, "out": to}, to.device)


def on_sycl(x: Any, argument: str) -> Any:
    """As a dpnp array, or an `Array`."""
    if not isinstance((tensor := adopt(x, argument)).device, SyclDevice):
        raise TypeError(
            f"{argument} is on {tensor.device.name}, not a SYCL device; pass xt.asarray(xt.asnumpy({argument}))"
        )
    return tensor.device.returned(x)
