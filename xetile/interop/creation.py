"""New arrays of any type, on any device."""

import contextvars
from typing import Any

import numpy as np

from xetile.base import dtypes
from xetile.base.checks import in_range
from xetile.core import View
from xetile.core.adoption import adopt
from xetile.core.device import recording
from xetile.interop.array import Array
from xetile.interop.arrays import asarray
from xetile.linalg import copies

_MOST = 1 << 62  # bytes


def _new(shape: Any, dtype: Any, like: Any, place: dict[str, Any], zeroed: bool) -> Any:
    sizes = shape if isinstance(shape, tuple | list) else (shape,)
    shape = tuple(in_range(size, f"shape[{axis}]", 0, _MOST) for axis, size in enumerate(sizes))
    if like is not None and any(x is not None for x in place.values()):
        raise ValueError("like already names the device; leave out device, usm_type and sycl_queue")
    unrecorded = contextvars.copy_context()  # A recording would refuse this array, which only tells the device.
    unrecorded.run(recording.set, None)
    model = unrecorded.run(asarray, np.empty(0, np.uint8), **place) if like is None else like
    home = adopt(model.bits if isinstance(model, Array) else model, "like")
    default = dtypes.float32 if like is None else like.dtype if isinstance(like, Array) else home.dtype
    dtype = default if dtype is None else dtypes.as_stored(dtype, "dtype")
    stored, device = dtypes.uint8 if dtype in dtypes.NARROW else dtype, home.device
    device.check_type(dtype, "dtype")
    if (view := View.dense("out", stored, shape)).nbytes > _MOST:
        raise MemoryError(f"shape {shape} takes {view.nbytes:,} bytes; use a smaller one")
    out = device.empty(view, home.space)
    if zeroed:
        copies.clear(out)
    array = device.wrap(out)
    if stored is dtype:
        return array
    if not (isinstance(array, np.ndarray) or hasattr(array, "get_array")):
        raise TypeError(
            f"dtype is {dtype}, which only NumPy's and SYCL's arrays hold here; use that library's own function"
        )
    return array.view(dtype) if isinstance(array, np.ndarray) else Array(array, dtype)


def empty(
    shape: Any, dtype: Any = None, *, like: Any = None, device: Any = None, usm_type: Any = None, sycl_queue: Any = None
) -> Any:
    """A row-major array that holds no values yet.

    It has the kind, the device and, unless `dtype` is given, the type of the array `like`. Without that it is float32,
    and is placed as by `asarray`.
    """
    return _new(shape, dtype, like, {"device": device, "usm_type": usm_type, "sycl_queue": sycl_queue}, False)


def zeros(
    shape: Any, dtype: Any = None, *, like: Any = None, device: Any = None, usm_type: Any = None, sycl_queue: Any = None
) -> Any:
    """As `empty`, with every bit zero."""
    return _new(shape, dtype, like, {"device": device, "usm_type": usm_type, "sycl_queue": sycl_queue}, True)
