"""What `einsum`, `tensordot` and `permute` share: launches on labelled views, planned once and kept."""

from typing import Any

from xetile.base import dtypes
from xetile.base.dtypes import DType, accumulator
from xetile.core import Device, Launcher, Operands, View
from xetile.core.home import tuning_stamp
from xetile.linalg import copies, execution
from xetile.linalg.pointwise import elementwise
from xetile.linalg.pointwise.modes import Labelled, extents_of
from xetile.linalg.pointwise.reduction import Reduction
from xetile.linalg.steps import Steps
from xetile.tensor.kernels import rearranging
from xetile.tensor.kernels.contraction import Contraction


def _sum_type(dtype: DType) -> DType:
    return dtype if dtype.kind == "c" else accumulator(dtype)


def _product(device: Device, contraction: Contraction, _tuning_file: Any) -> Launcher:
    if launch := rearranging.launch_of(contraction, device.machine):
        return device.prepare(launch)
    launcher = execution.prepare(contraction.problem(device.machine.target), {}, device).launcher
    assert launcher is not None, "a contraction is not empty"
    return launcher


def contract(data: Operands, a: Labelled, b: Labelled, out: Labelled, dtype: DType, sign: int, precision: str) -> None:
    steps = Steps(data, out.view.shape, dtype, accumulator(dtype))
    steps.scale(sign, None, 0)
    contraction = Contraction(a, b, out, tuple(steps.steps), dtype, precision=precision)
    data.device.cached(_product, contraction, tuning_stamp())(data.values)


def _sums(device: Device, reduction: Reduction) -> tuple[list[Launcher], tuple[View, ...]]:
    launches, partials = reduction.launches(device.machine)
    return list(map(device.prepare, launches)), partials


def _copy(device: Device, term: elementwise.Term, out: View, dtype: DType) -> Launcher:
    return device.prepare(elementwise.launch_of([term], [], out, dtype, device.machine.target))


def reduce(data: Operands, a: Labelled, out: Labelled, sign: int = 1) -> None:
    """Sums `sign * a` over the modes that `out` lacks. With none, it copies."""
    dtype = _sum_type(dtypes.promote(a.view.dtype, out.view.dtype))
    operator = elementwise.conjugating(a.view)
    scale = elementwise.scalar_parts(0, sign < 0, dtype)
    data.values |= {number.name: sign for number in scale}
    if set(a.by_speed()) <= set(out.modes):
        source = a.over(out.modes, extents_of(a, out))
        if scale or source.conjugate:
            data.device.cached(_copy, elementwise.Term(source, operator, scale), out.view, dtype)(data.values)
        else:
            copies.copy(source, out.view, data.values, data.device)
        return
    launchers, partials = data.device.cached(_sums, Reduction(a, out, dtype, operator, alpha=scale))
    for view in partials:
        data.allocate(view)
    for launcher in launchers:
        launcher(data.values)


def clear(data: Operands, out: View) -> None:
    if all(out.shape):
        data.device.cached(_copy, elementwise.Term(), out, _sum_type(out.dtype))(data.values)
