"""Fitting a cost model's constants to the device at hand, from the times of a few products."""

import math
import statistics
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from xetile.base.dtypes import DType
from xetile.core import Device, Machine, View
from xetile.core.constants import Constants, Pace
from xetile.linalg.autotune.trials import Trials
from xetile.linalg.gemm import describe
from xetile.linalg.planning import kernels
from xetile.linalg.planning import schedule as planning
from xetile.linalg.problem import Problem

_SECONDS = 5e-3  # of the largest product at the nominal peak
_TRAFFIC = [2 ** (step / 4) for step in range(-20, 21)]


class Sample(NamedTuple):
    problem: Problem
    tune: dict[str, Any]
    seconds: float

    def guess(self, machine: Machine, constants: Constants) -> float:
        return kernels.configurations(self.problem, self.tune, replace(machine, constants=constants))[0].seconds


def _sizes(peak: float) -> list[tuple[int, int, int]]:
    """Products whose time is that of the launch, of the arithmetic, and of the operands' way from memory."""
    side = min(4096, max(256, round((peak * _SECONDS / 2) ** (1 / 3) / 128) * 128))
    long = min(8192, 4 * side)
    squares = [(size, size, size) for size in (64, 128, side // 2, side)]
    return [*squares, (side, side, side // 4), (16, long, long), (64, long, long), (long, 64, long)]


def timed(sizes: tuple[int, int, int], dtype: DType, device: Device, machine: Machine) -> Sample:
    """A product in the configuration that the model chooses for `machine`. Its answer is checked first."""
    m, n, k = sizes
    a, b = (device.empty(View.dense("", dtype, shape)) for shape in ((m, k), (k, n)))
    given, _, data = describe(a, b, None, 1, 1, (), None, None, "native", None)
    schedule = planning.modelled(problem := planning.settle(given, {}, machine), {}, machine)
    assert schedule.launch is not None
    trials, launcher = Trials(problem, data.values, device), device.prepare(schedule.launch)
    if fault := trials.fault(launcher):
        raise RuntimeError(f"{problem} came out wrong ({fault}); please send us the file from `xetile report`")
    calls = min(20, math.ceil(_SECONDS / trials.seconds(launcher)))
    return Sample(problem, schedule.tune, statistics.median(trials.seconds(launcher, calls) for _ in range(9)))


def samples(device: Device) -> Iterator[Sample]:
    """The model's own constants choose them, so that wrong ones in the tuning file take no part."""
    machine, nominal = device.machine, device.machine.target.nominal
    own = nominal.constants(machine.pace)
    return (timed(sizes, nominal.dtype, device, replace(machine, constants=own)) for sizes in _sizes(own.peak))


def error(measured: list[Sample], machine: Machine, constants: Constants) -> float:
    """The factor by which a guess is typically off."""
    return math.exp(statistics.fmean(abs(math.log(x.guess(machine, constants) / x.seconds)) for x in measured))


def fit(measured: list[Sample], machine: Machine) -> Constants:
    """For each price of traffic, a time is linear in the launch and the cycle. The least relative error wins."""
    nominal, seconds = machine.target.nominal, np.array([x.seconds for x in measured])

    def fitted(traffic: float) -> Constants:
        counting = nominal.constants(Pace(machine.cores, 1.0, traffic))
        cycles = np.array([x.guess(machine, counting) for x in measured])
        launch = max(0.0, np.polyfit(cycles, seconds, 1, w=1 / seconds)[1])
        launch = min(launch, 0.99 * seconds.min())
        hertz = np.sum((cycles / seconds) ** 2) / np.sum(cycles * (seconds - launch) / seconds**2)
        return nominal.constants(Pace(machine.cores, float(hertz), traffic, float(launch)))

    return min(map(fitted, _TRAFFIC), key=lambda constants: error(measured, machine, constants))
