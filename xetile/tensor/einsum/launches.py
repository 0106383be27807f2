"""What `einsum`, `tensordot` and `permute` share: launches on labelled views, planned once and kept."""

from typing import Any

from xetile.core import Device, Launcher, Operands, View
from xetile.hardware import dtypes
from xetile.hardware.dtypes import DType, accumulator
from xetile.linalg import copies, execution
from xetile.linalg.steps import Steps
from xetile.tensor.kernels import elementwise, rearranging
from xetile.tensor.kernels.contraction import Contraction
from xetile.tensor.kernels.reduction import Reduction
from xetile.tensor.modes import Labelled, extents_of
from xetile.tuning import store


def _sum_type(dtype: DType) -> DType:
    return dtype if dtype.kind == "c" else accumulator(dtype)


def _product(device: Device, contraction: Contraction, _tuning_file: Any) -> Launcher:
    if launch := rearranging.launch_of(contraction, device.machine):
        return device.prepare(launch)
    launcher = execution.prepare(contraction.problem(device.machine.target), {}, device).launcher
    assert launcher is not None, "a contraction is not empty"
    return launcher


def contract(data: Operands, a: Labelled, b: Labelled, out: Labelled, dtype: DType) -> None:
    steps = Steps(data, out.view.shape, dtype, accumulator(dtype))
    steps.scale(1, None, 0)
    data.device.cached(_product, Contraction(a, b, out, tuple(steps.steps), dtype), store.stamp())(data.values)


def _sums(device: Device, reduction: Reduction) -> tuple[list[Launcher], View | None]:
    launches, partials = reduction.launches(device.machine)
    return list(map(device.prepare, launches)), partials


def reduce(data: Operands, a: Labelled, out: Labelled) -> None:
    """Sums over the modes that `out` lacks. With none, it copies."""
    if set(a.by_speed()) <= set(out.modes):
        copies.copy(a.over(out.modes, extents_of(a, out)), out.view, data.values, data.device)
        return
    dtype = _sum_type(dtypes.promote(a.view.dtype, out.view.dtype))
    launchers, partials = data.device.cached(_sums, Reduction(a, out, dtype))
    if partials is not None:
        data.allocate(partials)
    for launcher in launchers:
        launcher(data.values)


def _zeros(device: Device, out: View) -> Launcher:
    return device.prepare(
        elementwise.launch_of([elementwise.Term()], [], out, _sum_type(out.dtype), device.machine.target)
    )


def clear(data: Operands, out: View) -> None:
    if all(out.shape):
        data.device.cached(_zeros, out)(data.values)
