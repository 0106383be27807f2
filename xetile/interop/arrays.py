"""Arrays on and off the device, in every type."""

from typing import Any

import numpy as np

from xetile.base import dtypes
from xetile.base.dtypes import DType
from xetile.core import Device
from xetile.core.adoption import adopt
from xetile.core.device import check_not_recording
from xetile.interop.conversions import convert, is_narrow
from xetile.layout.tensor_map.handle import TensorMap
from xetile.layout.views import TensorView
from xetile.linalg.weights.classes import Weights
from xetile.runtime.array import is_held
from xetile.runtime.devices import card_named

_NARROW = frozenset(map(str, dtypes.NARROW))


def _as_array(x: Any) -> Any:
    """Views, tensor maps and weights stand for arrays."""
    if isinstance(x, Weights):
        return x._expand(x._format.dtype)
    return convert(x, x.dtype) if isinstance(x, TensorView | TensorMap) else x


def _on_host(x: Any, dtype: DType | None) -> np.ndarray[Any, Any]:
    host = np.asarray(x)
    host = host if host.dtype.isnative else host.astype(host.dtype.newbyteorder("="))
    if dtypes.as_stored(host.dtype, "x").kind == "c" and dtype is not None and is_held(dtype):
        raise TypeError(f"x is {host.dtype}, which has no {dtype} form; convert x.real and x.imag apart")
    return host if dtype is None else host.astype(dtype, copy=False)


def _at_home(x: Any) -> tuple[Any, Device | None]:
    """The array and its device, if that is of a library whose arrays `asarray` gives. Any other goes to the host."""
    try:
        home = adopt(x.bits if is_narrow(x) else x, "x").device if not isinstance(x, np.ndarray) else None
    except TypeError:
        return x, None
    if home is None or hasattr(x, "sycl_queue") or (home.kind == "cuda" and not home.awaited):
        return x, home
    return asnumpy(x), None


def _to_card(host: np.ndarray[Any, Any], index: int) -> Any:
    from xetile.runtime.cuda.libraries import default_device

    return (device := default_device(index)).wrap(device.constant_like(host))


def asarray(
    x: Any, dtype: Any = None, *, device: Any = None, usm_type: str | None = None, sycl_queue: Any = None
) -> Any:
    """`x` on a device. It copies only if it has to.

    On a SYCL device it is a dpnp array or, for a type that dpnp lacks, an `Array`. With `device="cuda"` or "cuda:1"
    it is a CuPy array, or a PyTorch tensor where there is no CuPy.
    """
    dtype = None if dtype is None else dtypes.as_stored(dtype, "dtype")
    place = {"device": device, "usm_type": usm_type, "sycl_queue": sycl_queue}
    x, given = _as_array(x), any(y is not None for y in place.values())
    x, home = _at_home(x)
    card, on_host = getattr(home, "card", None), home is None
    wanted = (
        card_named(device)
        if device is not None or (on_host and not given)
        else None
        if given or not card
        else card.index
    )
    if wanted is not None and (usm_type is not None or sycl_queue is not None):
        raise ValueError(f"device is {device!r}, but usm_type and sycl_queue describe SYCL devices; leave them out")
    if wanted is not None and str(getattr(x, "dtype", "") if dtype is None else dtype) in _NARROW:
        raise TypeError("on a card, asarray has no such narrow type; use int8, uint8 or an 8-bit float")
    if card and card.index == wanted:
        return x if dtype is None or dtype == adopt(x, "x").dtype else convert(x, dtype)
    if on_host or card or wanted is not None:
        check_not_recording("xt.asarray copies from the host or to another device", "call it before you record")
        x = _on_host(x if on_host else asnumpy(x), dtype)
    if wanted is not None:
        return _to_card(x, wanted)
    from xetile.interop.sycl_arrays import to_sycl

    return to_sycl(x, dtype, place)


def asnumpy(x: Any) -> np.ndarray[Any, Any]:
    """A copy on the host, once the work that writes `x` is done. bfloat16 becomes `ml_dtypes.bfloat16`."""
    if isinstance(x, np.ndarray):
        return x
    check_not_recording("xt.asnumpy copies to the host", "call it after the replay")
    if is_narrow(x):
        return np.asarray(asnumpy(x.bits).view(x.dtype))
    tensor = adopt(_as_array(x), "x")
    host: np.ndarray[Any, Any] = tensor.device.read(tensor)
    return host
