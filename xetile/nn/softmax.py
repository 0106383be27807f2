"""Softmax, forward and backward."""

from typing import Any

from numpy.lib.array_utils import normalize_axis_index

from xetile.base.checks import as_integer
from xetile.core.public import planned
from xetile.kernels.softmax import Backward, Forward
from xetile.nn import rows
from xetile.nn.arrays import Arrays, common_type, is_scaled_first, real


@planned
def softmax(x: Any, axis: int = -1, *, scale: float = 1.0, out: Any = None) -> Any:
    """The softmax of `scale * x` along an axis."""
    arrays, scale = Arrays(x=x), real(scale, "scale")
    (x,) = arrays.given
    axis, out = normalize_axis_index(as_integer(axis, "axis"), x.ndim, "axis"), arrays.result(x.shape, x.dtype, out)
    if x.size:
        source, result = rows.along(axis, x, out)
        rows.run(arrays, Forward(source, result, scale, is_scaled_first(scale)))
    return arrays.wrap(out)


@planned
def softmax_backward(dy: Any, y: Any, axis: int = -1, *, scale: float = 1.0, out: Any = None) -> Any:
    """The gradient by x, from the gradient `dy` by `y = softmax(x, axis, scale=scale)`."""
    arrays, scale = Arrays(dy=dy, y=y), real(scale, "scale")
    dy, y = arrays.given
    arrays.expect("y", dy.shape)
    axis = normalize_axis_index(as_integer(axis, "axis"), y.ndim, "axis")
    dx = arrays.result(y.shape, common_type(dy, y), out)
    if y.size:
        gradient, shares, result = rows.along(axis, dy, y, dx)
        rows.run(arrays, Backward(gradient, shares, result, scale))
    return arrays.wrap(dx)
