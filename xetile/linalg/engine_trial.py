"""The trial that a device must pass before products are split on it by default.

Nobody has published how Intel's matrix engine rounds its sums, and the cost model knows only its peak rate. The verdict
is kept in the kernel cache, so that no later process can come to another and give other bits.
"""

import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from xetile.base import dtypes
from xetile.base.dtypes import DType
from xetile.compiler import cache
from xetile.core import Device, Tensor, View
from xetile.core.device import compiling
from xetile.core.loading import NO_MEMORY
from xetile.linalg.planning.schedule import schedule
from xetile.linalg.planning.splitting.choice import UNTRIED
from xetile.linalg.problem import NATIVE, SPLIT, Problem

Host = np.ndarray[Any, Any]

_SIDE, _DEPTH = 32, 1024  # of the products whose errors are compared
_TIMED, _ROUNDS, _LEAST_GAIN = 2048, 3, 1.1


def _launcher(device: Device, a: Tensor, b: Tensor, precision: str) -> tuple[Callable[[], None], Tensor]:
    out = device.empty(View.dense("out", a.dtype, (a.shape[0], b.shape[1])))
    problem = Problem(a.view("a"), b.view("b"), out.view("out"), (), a.dtype, a.dtype, precision=precision)
    launch: Any = schedule(problem, {}, device.machine).launch
    launcher = device.prepare(launch)
    return lambda: launcher({"a": a, "b": b, "out": out}), out


def _product(device: Device, a: Host, b: Host, precision: str) -> Host:
    run, out = _launcher(device, device.constant(a), device.constant(b), precision)
    run()
    return device.read(out)


def _samples() -> Iterator[tuple[Host, Host]]:
    """Normal and small, positive, widely scaled, and cancelling."""
    a, b, c, d = np.random.default_rng(0).standard_normal((4, _SIDE, _DEPTH))
    yield (a + np.sign(a) / 64) * 2.0**-32, (b + np.sign(b) / 64) * 2.0**-32
    yield abs(a), abs(b)
    yield a * np.exp(2 * c), b * np.exp(2 * d)
    yield a + 100, (b + 100) * (-1) ** np.arange(_DEPTH)


def inaccuracy(device: Device, dtype: DType) -> str:
    """What is wrong with its split products, if anything. NumPy is only the reference."""
    worst = {SPLIT: 0.0, NATIVE: 0.0}
    for left, right in _samples():
        a, b = left.astype(dtype), right.T.astype(dtype)
        exact, sizes = a.astype(np.longdouble) @ b, np.abs(a).astype(np.longdouble) @ np.abs(b)
        for precision in worst:
            errors = np.abs(_product(device, a, b, precision) - exact) / sizes
            worst[precision] = float(np.maximum(worst[precision], errors.max()))
    if not worst[SPLIT] <= 2 * worst[NATIVE]:
        return f"a trial on this device found {worst[SPLIT] / worst[NATIVE]:.1f} times the native error"
    x = np.random.default_rng(0).standard_normal((_SIDE, _DEPTH)).astype(dtype)
    if not np.array_equal(_product(device, x, np.eye(_DEPTH, _SIDE, dtype=dtype), SPLIT), x[:, :_SIDE]):
        return "a trial on this device found that a product with the identity is not exact"
    return ""


def gain(device: Device, dtype: DType) -> float:
    """The speed of a large split product, over that of the native one."""
    a, b = map(device.constant, np.random.default_rng(0).standard_normal((2, _TIMED, _TIMED)).astype(dtype))
    runs = [_launcher(device, a, b, precision)[0] for precision in (NATIVE, SPLIT)]
    native, split = np.min([[device.seconds(run) for run in runs] for _ in range(_ROUNDS)], axis=0)
    return float(native / split)


def _verdict(device: Device, dtype: DType) -> bytes:
    if fault := inaccuracy(device, dtype):
        return fault.encode()
    ratio = gain(device, dtype)
    return f"a trial on this device found {ratio:.2f} times the native speed".encode() * (ratio < _LEAST_GAIN)


def _remembered(device: Device, dtype: DType) -> str:
    key = f"the trial of splitting {dtype} on {device.machine.identity}"
    at_once = contextvars.Context().run  # The call that asks may be one that is only planned, or recorded.
    return cache.cached(key, lambda: at_once(_verdict, device, dtype)).decode()


def objection(device: Device, dtype: DType) -> str:
    """What the device's trial has against splitting this type, if anything."""
    if compiling.get() or not device.has_real_times:
        return UNTRIED
    try:
        return device.cached(_remembered, dtypes.real_part(dtype))
    except NO_MEMORY as error:
        return f"the trial on this device could not be made ({error})"
