"""`asarray` for SYCL devices."""

from typing import Any

import dpnp
import dpnp.tensor
import numpy as np

from xetile.base.dtypes import DType
from xetile.core.device import check_not_recording
from xetile.interop.array import Array
from xetile.interop.conversions import convert
from xetile.runtime.array import bits_type, is_held
from xetile.runtime.sycl.device import check_process
from xetile.runtime.sycl.discovery import default_queue
from xetile.runtime.sycl.waits import turn_to_block


def _placed(x: Any, place: dict[str, Any]) -> Any:
    result = dpnp.asarray(x, **place)
    if dpnp.get_usm_ndarray(result)._pointer != dpnp.get_usm_ndarray(x)._pointer:
        check_not_recording("dpnp makes this copy for xt.asarray", "use xt.permute with out=, or call it before")
    return result


def _converted(x: Any, dtype: DType) -> Any:
    """As in dpnp, the axes keep their order in memory, and a real type takes the real parts."""
    x = x.real if x.dtype.kind == "c" and dtype.kind in "fiu" and not is_held(dtype) else x
    if x.flags.c_contiguous or is_held(dtype):
        return convert(x, dtype)
    axes = np.argsort([-abs(stride) for stride in x.strides], kind="stable")
    return convert(x.transpose(axes.tolist()), dtype).transpose(np.argsort(axes).tolist())


def to_sycl(x: Any, dtype: DType | None, place: dict[str, Any]) -> Any:
    """`x` is a NumPy array of a known type, or is on a SYCL device already."""
    check_process()
    if isinstance(x, Array):
        moved = Array(_placed(x.bits, place), x.dtype)
        return moved if dtype is None or dtype == x.dtype else convert(moved, dtype)
    if not isinstance(x, np.ndarray):
        x = _placed(x, place)
        return x if dtype is None or dtype == x.dtype else _converted(x, dtype)
    if place["device"] is None and place["sycl_queue"] is None:
        place["sycl_queue"] = default_queue()
    queue = dpnp.get_normalized_queue_device(device=place["device"], sycl_queue=place["sycl_queue"])
    with turn_to_block(queue):
        if is_held(x.dtype):
            return Array(dpnp.asarray(x.view(bits_type(x.dtype)), **place), x.dtype)
        return dpnp.asarray(x, dtype, **place)
