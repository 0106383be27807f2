"""Norms over the last axis: layer norm and RMS norm, forward and backward."""

import math
from typing import Any

from xetile.base.checks import as_flag
from xetile.core.public import planned
from xetile.kernels.norms import Backward, Norm, Rms
from xetile.kernels.rows import Reduction
from xetile.kernels.sums import sum_type
from xetile.nn import rows
from xetile.nn.arrays import Arrays, as_rows, common_type, real


def _check_rows(x: Any) -> None:
    if not x.ndim or not x.shape[-1]:
        raise ValueError(f"x has shape {x.shape}; it needs a last axis with at least one element")


def _root_of(eps: Any) -> float:
    if real(eps, "eps") < 0:
        raise ValueError(f"eps is {eps}; use 0 or more")
    return math.sqrt(eps)


@planned
def rms_norm(x: Any, weight: Any = None, eps: float = 1e-6, *, return_stats: bool = False, out: Any = None) -> Any:
    """`x / sqrt(mean(x ** 2) + eps) * weight` over the last axis, in the type of `x`.

    With `return_stats` it gives `(y, rstd)`, for `rms_norm_backward`.
    """
    x, weight = (arrays := Arrays(x=x, weight=weight)).given
    _check_rows(x)
    arrays.expect("weight", x.shape[-1:], optional=True)
    floor, out = _root_of(eps), arrays.result(x.shape, x.dtype, out)
    stats = [arrays.empty((*x.shape[:-1], 1), sum_type(x)) for _ in range(as_flag(return_stats, "return_stats"))]
    if x.size:
        source, result, *notes = rows.along(-1, x, out, *stats)
        rows.run(arrays, Rms(source, weight, result, floor, *notes))
    return tuple(map(arrays.wrap, (out, *stats))) if stats else arrays.wrap(out)


@planned
def layer_norm(
    x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, *, return_stats: bool = False, out: Any = None
) -> Any:
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, in the type of `x`.

    With `return_stats` it gives `(y, mean, rstd)`, for `layer_norm_backward`. Those two have a last axis of 1, and
    `out` is for `y` alone.
    """
    x, weight, bias = (arrays := Arrays(x=x, weight=weight, bias=bias)).given
    _check_rows(x)
    for name in "weight", "bias":
        arrays.expect(name, x.shape[-1:], optional=True)
    floor = _root_of(eps)
    out = arrays.result(x.shape, x.dtype, out)
    stats = [arrays.empty((*x.shape[:-1], 1), sum_type(x)) for _ in range(2 * as_flag(return_stats, "return_stats"))]
    if x.size:
        source, result, *notes = rows.along(-1, x, out, *stats)
        means, rstds = notes or (None, None)
        rows.run(arrays, Norm(source, weight, bias, result, means, rstds, floor))
    return tuple(map(arrays.wrap, (out, *stats))) if stats else arrays.wrap(out)


def _gradients(arrays: Arrays, out: Any) -> tuple[Any, ...]:
    """With no mean, there is no bias either."""
    x, dy, mean, rstd, weight = arrays.given
    _check_rows(x)
    arrays.expect("dy", x.shape)
    arrays.expect("mean", (*x.shape[:-1], 1), optional=True)
    arrays.expect("rstd", (*x.shape[:-1], 1))
    arrays.expect("weight", x.shape[-1:], optional=True)
    dtype = common_type(dy, x)
    kinds = [(x.shape, dtype), (x.shape[-1:], dtype), (x.shape[-1:], dy.dtype)]
    dx, *totals = arrays.results(kinds[: 2 if mean is None else 3], out)
    slopes, inputs, means, rstds, result = (y and as_rows(y) for y in (dy, x, mean, rstd, dx))
    plan = rows.Plan(arrays, inputs, Backward.held, sums_columns=True)
    parts = totals if plan.groups == 1 else [arrays.empty((plan.groups, x.shape[-1]), sum_type(dy, x)) for _ in totals]
    layer = Backward(slopes, inputs, weight, means, rstds, result, *parts)
    plan.finish(layer, rows.Plan(arrays, inputs, Backward.held).summarise(layer))
    if plan.groups > 1:
        rows.reduce_columns(arrays, list(map(Reduction, parts, totals)), "sum")
    return tuple(map(arrays.wrap, (dx, *totals)))


@planned
def layer_norm_backward(dy: Any, x: Any, mean: Any, rstd: Any, weight: Any = None, *, out: Any = None) -> Any:
    """The gradients by x, weight and bias, from the gradient `dy` by the result of `layer_norm`."""
    arrays = Arrays(x=x, dy=dy, mean=mean, rstd=rstd, weight=weight)
    if mean is None:
        raise TypeError("mean is None; pass an array")
    return _gradients(arrays, out)


@planned
def rms_norm_backward(dy: Any, x: Any, rstd: Any, weight: Any = None, *, out: Any = None) -> Any:
    """The gradients by x and weight, from the gradient `dy` by the result of `rms_norm`."""
    return _gradients(Arrays(x=x, dy=dy, mean=None, rstd=rstd, weight=weight), out)
