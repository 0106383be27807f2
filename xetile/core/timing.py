"""`xt.benchmark`: the time of a call whose work may outlast it."""

import statistics
import time
from collections.abc import Callable
from numbers import Real
from typing import Any

from xetile.core.adoption import adopt
from xetile.core.device import Device, compiling, devices
from xetile.core.tensor import is_array

_LEAST, _MOST = 3, 1000  # timed calls


def _devices_of(function: Callable[[], object]) -> list[Device]:
    """Calls it. There are none if it neither launches a kernel of ours nor returns an array."""
    before = {device: device.launches for device in list(devices)}
    result = function()
    results = result if isinstance(result, list | tuple) else [result]
    used = [adopt(x, "what function returns").device for x in results if is_array(x)]
    used += [device for device in list(devices) if device.launches != before.get(device, 0)]
    return list(dict.fromkeys(used))


def benchmark(function: Callable[[], object], seconds: Any = 0.5) -> float:
    """The median seconds of `function()` and the work that it queues, over calls that take about `seconds` in all.

    The first two calls, which may compile, do not count. On an NVIDIA card this is the card's own time, by events and
    with a cold cache. Elsewhere it is the time until the work has ended.
    """
    if not callable(function):
        raise TypeError(f"function is a {type(function).__name__}; pass the call itself, as in lambda: xt.gemm(a, b)")
    if not isinstance(seconds, Real) or not 0 < float(seconds) < float("inf"):
        raise ValueError(f"seconds is {seconds!r}; give a positive number")
    if compiling.get():
        raise RuntimeError("benchmark times kernels, and inside compiling_for none runs; call it outside")
    used = _devices_of(function)
    awaited = used or list(devices)

    def once() -> float:
        if len(used) == 1:
            return used[0].seconds(function)
        start = time.perf_counter()
        function()
        for device in awaited:
            device.join()
        return time.perf_counter() - start

    once()
    times, end = list[float](), time.perf_counter() + float(seconds)
    while len(times) < _LEAST or (len(times) < _MOST and time.perf_counter() < end):
        times.append(once())
    return statistics.median(times)
