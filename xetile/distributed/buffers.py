"""The memory that blocks and panels live in, and the copies between them."""

import math
from typing import Any

import dpctl
import dpnp.tensor
import numpy as np

from xetile.distributed.partition import Pair
from xetile.distributed.team import Bytes
from xetile.hardware.dtypes import DType
from xetile.linalg import copies
from xetile.runtime import launch, memory
from xetile.runtime.array import storage_type, unwrap, wrap
from xetile.runtime.views import View


class Buffer:
    """Room for one dense matrix at a time. MPI is only ever given host USM."""

    def __init__(self, elements: int, dtype: DType, queue: dpctl.SyclQueue, usm_type: str) -> None:
        self._dtype = dtype
        self._memory = memory.recycled(max(elements, 1) * dtype.itemsize, queue, usm_type)

    def array(self, shape: Pair) -> Any:
        """As kernels see it."""
        return wrap(dpnp.tensor.usm_ndarray(shape, storage_type(self._dtype), buffer=self._memory), self._dtype)

    def bytes(self, shape: Pair) -> Bytes:
        """As MPI sees it."""
        return np.frombuffer(self._memory, np.uint8, math.prod(shape) * self._dtype.itemsize)

    def host(self, shape: Pair) -> np.ndarray[Any, Any]:
        return self.bytes(shape).view(self._dtype).reshape(shape)


def empty(shape: Pair, dtype: DType, queue: dpctl.SyclQueue) -> Any:
    return Buffer(math.prod(shape), dtype, queue, "device").array(shape)


def copy(source: Any, out: Any) -> None:
    """In order with the queue's other work, and not awaited."""
    arrays = {"x": unwrap(source, "source")[0], "out": unwrap(out, "out")[0]}
    if not arrays["out"].size:
        return
    if all(array.flags.c_contiguous for array in arrays.values()):
        launch.memcpy(arrays["x"], arrays["out"], out.sycl_queue)
        return
    views = [View.of(name, array, array.dtype) for name, array in arrays.items()]
    copies.copy(views[0], views[1], arrays, out.sycl_queue)
