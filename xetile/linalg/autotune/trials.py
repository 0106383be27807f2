"""Checking and timing a problem's kernels on stand-in arrays, which lie in memory as the caller's do.

The caller's own numbers would make a poor check: zeros hide faults, and NaN or long sums of one sign feign them.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from xetile.base import dtypes
from xetile.core import ALIGNMENT, Device, Launcher, View
from xetile.linalg.autotune.reference import Host, Reference
from xetile.linalg.problem import Problem

_POISON = 0x7F  # as every byte of an element, it makes a number that no sum here reaches, or NaN


class _StandIn:
    """Device memory with a view's strides and alignment, and its twin on the host."""

    def __init__(self, view: View, device: Device) -> None:
        reach = [(size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True)]
        size, before, after = view.dtype.itemsize, -sum(x for x in reach if x < 0), sum(x for x in reach if x > 0)
        first = before + (view.misalignment // size - before) % (ALIGNMENT // size)
        self.flat = np.empty(first + after + 1, view.dtype)
        strides = [stride * size for stride in view.strides]
        self.host: Host = np.ndarray(view.shape, view.dtype, self.flat.view(np.uint8), first * size, strides)
        self.whole = device.empty(View.dense("", view.dtype, self.flat.shape))
        self.array = self.whole[first:]

    def fill(self, rng: np.random.Generator, k: int) -> Host:
        """Small whole numbers, which every type holds; or truths so rare that about half of the sums are false."""
        parts = self.flat.view(dtypes.real_part(self.flat.dtype))
        if parts.dtype == dtypes.bool_:
            parts[:] = rng.random(len(parts), np.float32) < math.sqrt(0.7 / k)
        else:
            parts[:] = rng.integers(0 if parts.dtype.kind == "u" else -3, 4, len(parts), np.int8)
        self.whole.device.write(self.whole, self.flat)
        return self.host

    def read(self) -> Host:
        self.flat[:] = self.whole.device.read(self.whole)
        return self.host


class Trials:
    """For a problem whose steps have no arrays. `values` has their numbers, and the parts of any packed weights."""

    def __init__(self, problem: Problem, values: Mapping[str, Any], device: Device) -> None:
        self._device, self._out = device, _StandIn(problem.out, device)
        self._values = {**values, problem.out.name: self._out.array}
        rng, hosts = np.random.default_rng(0), []
        for view in (problem.a,) if problem.weights else (problem.a, problem.b):
            operand = _StandIn(view, device)
            host, self._values[view.name] = operand.fill(rng, problem.sizes[2]), operand.array
            if view.name == problem.filtered:
                operand.flat[operand.flat < 0] = 0
            hosts.append(host)
        boolean = problem.dtype == dtypes.bool_
        self._reference = None if problem.weights else Reference(hosts[0], hosts[1], boolean=boolean, brief=True)
        self._first: Host | None = None

    def seconds(self, launcher: Launcher, calls: int = 1) -> float:
        return self._device.seconds(lambda: launcher(self._values), calls)

    def fault(self, launcher: Launcher) -> str | None:
        """What is wrong with a kernel's answer, or None. With packed weights, the first answer counts as right."""
        self._device.write(self._out.whole, np.full(self._out.flat.nbytes, _POISON, np.uint8))
        self.seconds(launcher)
        result = self._out.read()
        if self._reference is not None:
            return self._reference.fault(result)
        got = result.astype(dtypes.float64)
        first = self._first = got if self._first is None else self._first
        scale = np.abs(first[np.isfinite(first)]).max(initial=0)
        same = np.allclose(got, first, rtol=2.0**-6, atol=2.0**-9 * scale, equal_nan=True)
        return None if same else "it differs from the untuned kernel's"
