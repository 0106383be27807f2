"""What `einsum`, `tensordot` and `permute` share: single launches on labelled views, planned once and kept."""

import functools
from typing import Any

import dpctl

from xetile.hardware import dtypes
from xetile.hardware.dtypes import DType
from xetile.hardware.engines import accumulator
from xetile.linalg import copies, execution, planning
from xetile.linalg.steps import Steps
from xetile.runtime import launch
from xetile.runtime.data import Data, fresh
from xetile.runtime.views import View
from xetile.tensor import elementwise
from xetile.tensor.contraction import Contraction
from xetile.tensor.modes import Labelled, extents_of
from xetile.tensor.reduction import Reduction
from xetile.tile.machines import machine_of


def _sum_type(dtype: DType) -> DType:
    return dtype if dtype.kind == "c" else accumulator(dtype)


def allocate(data: Data, view: View) -> None:
    data.values[view.name] = data.arrays[view.name] = fresh(view, data.queue, data.usm_type)


@functools.lru_cache(maxsize=1024)
def _product(contraction: Contraction, queue: dpctl.SyclQueue, _environment: Any) -> launch.Launcher:
    machine = machine_of(queue)
    work = planning.schedule(contraction.problem(machine.target), {}, machine).launch
    assert work is not None, "a contraction is not empty"
    return work.prepare(queue)


def contract(data: Data, a: Labelled, b: Labelled, out: Labelled, dtype: DType) -> None:
    steps = Steps(data, out.view.shape, dtype, accumulator(dtype))
    steps.scale(1, None, 0)
    _product(Contraction(a, b, out, tuple(steps.steps), dtype), data.queue, execution.environment())(data.values)


@functools.lru_cache(maxsize=1024)
def _sums(reduction: Reduction, queue: dpctl.SyclQueue, _environment: Any) -> tuple[list[launch.Launcher], View | None]:
    launches, partials = reduction.launches(machine_of(queue))
    return [work.prepare(queue) for work in launches], partials


def reduce(data: Data, a: Labelled, out: Labelled) -> None:
    """Sums over the modes that `out` lacks. With none, it copies."""
    if set(a.by_speed()) <= set(out.modes):
        copies.copy(a.over(out.modes, extents_of(a, out)), out.view, data.values, data.queue)
        return
    dtype = _sum_type(dtypes.promote(a.view.dtype, out.view.dtype))
    launchers, partials = _sums(Reduction(a, out, dtype), data.queue, execution.environment())
    if partials is not None:
        allocate(data, partials)
    for launcher in launchers:
        launcher(data.values)


@functools.lru_cache(maxsize=256)
def _zeros(out: View, queue: dpctl.SyclQueue, _environment: Any) -> launch.Launcher:
    work = elementwise.launch_of([elementwise.Term()], [], out, _sum_type(out.dtype), machine_of(queue).target)
    return work.prepare(queue)


def clear(data: Data, out: View) -> None:
    if all(out.shape):
        _zeros(out, data.queue, execution.environment())(data.values)
