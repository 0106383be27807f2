"""Checking and timing a problem's kernels on stand-in arrays, which lie in memory as the caller's do.

The caller's own numbers would make a poor check: zeros hide faults, and NaN or long sums of one sign feign them.
"""

import math
import time
from collections.abc import Mapping
from typing import Any

import dpctl
import numpy as np

from xetile.hardware import dtypes
from xetile.linalg.problem import Problem
from xetile.linalg.reference import Host, Reference
from xetile.runtime import launch, memory
from xetile.runtime.array import storage_type
from xetile.runtime.views import ALIGNMENT, View

_POISON = 0x7F  # as every byte of an element, it makes a number that no sum here reaches, or NaN


class _StandIn:
    """Device memory with a view's strides and alignment, and its twin on the host."""

    def __init__(self, view: View, queue: dpctl.SyclQueue) -> None:
        reach = [(size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True)]
        size, before, after = view.dtype.itemsize, -sum(x for x in reach if x < 0), sum(x for x in reach if x > 0)
        first = before + (view.misalignment // size - before) % (ALIGNMENT // size)
        self.flat = np.empty(first + after + 1, view.dtype)
        strides = [stride * size for stride in view.strides]
        self.host: Host = np.ndarray(view.shape, view.dtype, self.flat.view(np.uint8), first * size, strides)
        whole = memory.empty(self.flat.shape, (1,), storage_type(view.dtype), queue, "device")
        self.memory, self.array = whole.usm_data, whole[first:]

    def fill(self, rng: np.random.Generator, k: int) -> Host:
        """Small whole numbers, which every type holds; or truths so rare that about half of the sums are false."""
        parts = self.flat.view(dtypes.real_part(self.flat.dtype))
        if parts.dtype == dtypes.bool_:
            parts[:] = rng.random(len(parts), np.float32) < math.sqrt(0.7 / k)
        else:
            parts[:] = rng.integers(0 if parts.dtype.kind == "u" else -3, 4, len(parts), np.int8)
        self.memory.copy_from_host(self.flat.view(np.uint8))
        return self.host

    def read(self) -> Host:
        self.memory.copy_to_host(self.flat.view(np.uint8))
        return self.host


class Trials:
    """For a problem whose steps have no arrays. `values` has their numbers, and the parts of any packed weights."""

    def __init__(self, problem: Problem, values: Mapping[str, Any], queue: dpctl.SyclQueue) -> None:
        self._queue, self._out = queue, _StandIn(problem.out, queue)
        self._values = {**values, problem.out.name: self._out.array}
        rng, hosts = np.random.default_rng(0), []
        for view in (problem.a,) if problem.weights else (problem.a, problem.b):
            operand = _StandIn(view, queue)
            host, self._values[view.name] = operand.fill(rng, problem.sizes[2]), operand.array
            if view.name == problem.filtered:
                operand.flat[operand.flat < 0] = 0
            hosts.append(host)
        boolean = problem.dtype == dtypes.bool_
        self._reference = None if problem.weights else Reference(hosts[0], hosts[1], boolean=boolean, brief=True)
        self._first: Host | None = None

    def seconds(self, launcher: launch.Launcher, calls: int = 1) -> float:
        """For each of `calls` calls in a row."""
        launch.wait(self._queue)
        start = time.perf_counter()
        for _ in range(calls):
            launcher(self._values)
        launch.wait(self._queue)
        return (time.perf_counter() - start) / calls

    def fault(self, launcher: launch.Launcher) -> str | None:
        """What is wrong with a kernel's answer, or None. With packed weights, the first answer counts as right."""
        self._out.memory.memset(_POISON)
        self.seconds(launcher)
        result = self._out.read()
        if self._reference is not None:
            return self._reference.fault(result)
        got = result.astype(dtypes.float64)
        first = self._first = got if self._first is None else self._first
        scale = np.abs(first[np.isfinite(first)]).max(initial=0)
        same = np.allclose(got, first, rtol=2.0**-6, atol=2.0**-9 * scale, equal_nan=True)
        return None if same else "it differs from the untuned kernel's"
