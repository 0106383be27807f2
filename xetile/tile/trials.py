"""Running a user's kernel on the caller's own arrays, and putting those back as they were."""

import statistics
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from xetile.base import dtypes
from xetile.core import Operands, Tensor

Host = np.ndarray[Any, Any]
_RUNS, _ENOUGH = 7, 0.3  # of a candidate, and the seconds after which it gets no further one


def _span(x: Tensor) -> Tensor:
    low, high = x.byte_bounds
    return x.restrided((high - low,), (1,), dtypes.uint8, low - x.pointer)


def _agree(x: Host, wanted: Host, tolerance: float | None) -> bool:
    if not dtypes.is_float(x.dtype):
        return bool(np.array_equal(x, wanted))
    share = float(ml_dtypes.finfo(x.dtype).eps) ** 0.5 if tolerance is None else tolerance
    with np.errstate(all="ignore"):
        x, wanted = x.astype(np.float64), wanted.astype(np.float64)
        sizes = np.abs(wanted[np.isfinite(wanted) & (wanted != 0)])
        return bool(np.allclose(x, wanted, share, share * np.median(sizes) if sizes.size else 0, equal_nan=True))


class Trials:
    """The first result that it sees counts as right."""

    def __init__(self, data: Operands, tolerance: float | None) -> None:
        self._device, self._tolerance = data.device, tolerance
        self._arrays = {name: x for name, x in data.arrays.items() if x.writable and x.size}
        self._before = {name: x.device.read(_span(x)) for name, x in self._arrays.items()}
        self._changed, self._wanted = list(self._arrays), dict[str, Host]()

    def restore(self) -> None:
        self._device.wait()
        for name in self._changed:
            self._arrays[name].device.write(_span(self._arrays[name]), self._before[name])

    def _run_once(self, run: Callable[[], None]) -> dict[str, Host]:
        self.restore()
        self._changed = list(self._arrays)
        run()
        self._device.wait()
        after = {name: x.device.read(_span(x)) for name, x in self._arrays.items()}
        self._changed = [name for name in after if not np.array_equal(after[name], self._before[name])]
        return after

    def _elements(self, name: str, span: Host) -> Host:
        x = self._arrays[name]
        return np.ndarray(x.shape, x.dtype, span, x.pointer - x.byte_bounds[0], x.addresses().strides)

    def fault(self, run: Callable[[], None]) -> str | None:
        """The name of an array that comes out differently."""
        after = self._run_once(run)
        self._wanted = self._wanted or after
        differing = (name for name in after if not np.array_equal(after[name], self._wanted[name]))
        pairs = ((name, [self._elements(name, x[name]) for x in (after, self._wanted)]) for name in differing)
        return next((name for name, (x, wanted) in pairs if not _agree(x, wanted, self._tolerance)), None)

    def seconds(self, run: Callable[[], None]) -> float:
        """Of a candidate that `fault` has just run."""
        times: list[float] = []
        while len(times) < _RUNS and sum(times) < _ENOUGH:
            self.restore()
            times.append(self._device.seconds(run))
        return statistics.median(times)
