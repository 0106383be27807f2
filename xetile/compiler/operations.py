"""Element-wise operations beyond Python's operators."""

import functools
from collections.abc import Callable
from typing import Any

from xetile.base import dtypes
from xetile.compiler.context import emitter
from xetile.compiler.promotion import is_weak, joined_type
from xetile.compiler.values import (
    Scalar,
    Shape,
    Tile,
    Value,
    as_shape,
    cast,
    elementwise,
    facts_of,
    lift,
    scalar,
)


def _function(name: str) -> Callable[..., Any]:
    return functools.partial(elementwise, name)


exp, expm1, log, log2, log1p = map(_function, ["exp", "expm1", "log", "log2", "log1p"])
sqrt, rsqrt, erf, erfc = map(_function, ["sqrt", "rsqrt", "erf", "erfc"])
sin, cos, tan, asin, acos, atan = map(_function, ["sin", "cos", "tan", "asin", "acos", "atan"])
sinh, cosh, tanh, asinh, acosh, atanh = map(_function, ["sinh", "cosh", "tanh", "asinh", "acosh", "atanh"])
rint, floor, ceil = map(_function, ["rint", "floor", "ceil"])
power, atan2, hypot, copysign, fmin, fmax = map(_function, ["pow", "atan2", "hypot", "copysign", "fmin", "fmax"])


def exp2(x: Any, flush: bool = False) -> Any:
    """2 to the `x`: the fastest exponential. In float32 it is within 4 ulp.

    With `flush` it is faster still, but a float32 may be 0 below 2**-126, and infinite from 2**127.5.
    """
    return elementwise("quick_exp2" if flush else "exp2", x)


def reciprocal(x: Any) -> Any:
    """`1 / x`. On a GPU that of a float32 is one instruction, which may be off by 1 ulp and gives 0 below 2**-126."""
    is_quick = emitter().target.habits.reciprocals and isinstance(x, Value) and x.dtype == dtypes.float32
    return elementwise("reciprocal", x) if is_quick else 1 / x


def minimum(x: Any, y: Any) -> Any:
    """NaN if either is, as in NumPy."""
    return elementwise("min", x, y) if isinstance(x, Value) or isinstance(y, Value) else min(x, y)


def maximum(x: Any, y: Any) -> Any:
    """NaN if either is, as in NumPy."""
    return elementwise("max", x, y) if isinstance(x, Value) or isinstance(y, Value) else max(x, y)


def where(condition: Any, x: Any, y: Any) -> Any:
    """`x` where the condition holds and `y` elsewhere, broadcast together."""
    if not isinstance(condition, Value):
        return x if condition else y
    dtype = joined_type(x, y)
    chosen = lift(emitter().math.select, dtype, condition.astype(dtypes.bool_), cast(x, dtype), cast(y, dtype))
    if isinstance(chosen, Scalar) and dtype.kind == "i":
        chosen.facts = facts_of(x).meet(facts_of(y))
    chosen.weak = is_weak(dtype, x, y)
    return chosen


def to_tf32(x: Tile) -> Tile:
    """float32 rounded to 10 bits of mantissa."""
    result: Tile = lift(emitter().math.round_to_tf32, dtypes.float32, x.astype(dtypes.float32))
    return result


def indices(shape: Shape) -> tuple[Tile, Tile]:
    """Each element's row, as one column, and its column, as one row."""
    (height, width), emit = as_shape(shape), emitter()

    def fragments(axis: int) -> Any:
        return None if shape[axis] == 1 else lambda at: emit.place(at)[axis].register

    rows = Tile((height, 1), dtypes.int32, lambda row, _: emit.splat(scalar(row).register), fragments(0))
    return rows, Tile((1, width), dtypes.int32, lambda _, block: emit.columns(block), fragments(1))


def multiply_add(x: Any, y: Any, z: Any) -> Any:
    """`x * y + z`, rounded once."""
    return elementwise("fma", x, y, z)


def cdiv(a: Any, b: Any) -> Any:
    """`a / b` rounded up, for integers of any sign and size."""
    return a // b + (a % b != 0)
