"""`+`, `-`, `*` and `/` of an `Array`, each in one launch of the element-wise kernel."""

import enum
from typing import Any

import numpy as np

from xetile.base import dtypes
from xetile.base.dtypes import DType
from xetile.core import Device, Launcher, Operands, View
from xetile.core.tensor import is_array
from xetile.interop.conversions import convert, is_narrow
from xetile.linalg.pointwise import elementwise

_Operator = enum.Enum("_Operator", "add sub mul div")
_NAMES = "the left operand", "the right operand"


def _launcher(device: Device, name: str, views: tuple[View | None, ...], out: View, dtype: DType) -> Launcher:
    number = elementwise.Term(scale=elementwise.scalar_parts(0, 1, dtype))
    terms = [number if view is None else elementwise.Term(view.broadcast(out.shape)) for view in views]
    operator: Any = _Operator[name]
    return device.prepare(elementwise.launch_of(terms, [operator], out, dtype, device.machine.target))


def _in_float32(name: str, operands: tuple[Any, Any], out: Any) -> Any:
    """A narrow type stays where it meets itself or a number."""
    kinds: set[Any] = {x.dtype if is_narrow(x) else None for x in operands if is_array(x)}
    left, right = (convert(x, dtypes.float32) if is_narrow(x) else x for x in operands)
    result = arithmetic(name, left, right, None)
    if out is None:
        return result if len(kinds) > 1 else convert(result, kinds.pop())
    if result.shape != out.shape:
        raise ValueError(f"the result has shape {result.shape}, and the left operand {out.shape}; use x = x + y")
    out[...] = result
    return out


def arithmetic(name: str, left: Any, right: Any, out: Any) -> Any:
    """An operand may be a number, which takes the array's type. Arrays broadcast and promote."""
    if is_narrow(left) or is_narrow(right):
        return _in_float32(name, (left, right), out)
    data, named = Operands(), dict(zip(_NAMES, (left, right), strict=True))
    views = tuple(data.add(role, x) if is_array(x) else None for role, x in named.items())
    dtype = dtypes.promote_all({x.dtype for x in data.arrays.values()})
    if dtype.kind == "c":
        raise TypeError("an xt.Array cannot meet a complex array; convert it with astype first")
    try:
        shape = np.broadcast_shapes(*(x.shape for x in data.arrays.values()))
    except ValueError:
        raise ValueError(f"the shapes {left.shape} and {right.shape} do not broadcast; reshape one") from None
    data.device.check_type(dtype, "the result")
    result = View.dense("out", dtype, shape) if out is None else data.add_output("out", out, shape, _NAMES[0])
    if out is not None and data.clashes("out"):
        out[...] = arithmetic(name, left, right, None)
        return out
    if out is None:
        data.allocate(result)
    sums = dtypes.accumulator(dtype)
    data.values |= {elementwise.scalar_parts(0, 1, sums)[0].name: float(x) for x in named.values() if not is_array(x)}
    if all(shape):
        data.device.cached(_launcher, name, views, result, sums)(data.values)
    return data.result(out)
