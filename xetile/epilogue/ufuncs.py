"""NumPy's element-wise functions of real numbers, over tiles and scalars of one floating-point type."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from xetile import tile
from xetile.base import dtypes
from xetile.compiler import elementary
from xetile.compiler.values import Value, elementwise
from xetile.epilogue import formulas

_fmod = functools.partial(elementwise, "fmod")


def _truth(x: Value) -> Value:
    return x.astype(dtypes.bool_)


def _trunc(x: Value) -> Any:
    return tile.copysign(tile.floor(abs(x)), x)


def _fraction(x: Value) -> Any:
    return tile.copysign(tile.where(abs(x) == math.inf, 0, x - _trunc(x)), x)


def _sign(x: Value) -> Any:
    return tile.where(x > 0, 1, tile.where(x < 0, -1, abs(x)))


def _has_other_sign(rest: Value, y: Value) -> Any:
    return (rest != 0) & ((rest < 0) != (y < 0))


def _remainder(x: Value, y: Value) -> Any:
    rest = _fmod(x, y)
    return tile.where(_has_other_sign(rest, y), rest + y, tile.where(rest == 0, tile.copysign(rest, y), rest))


def _floor_divide(x: Value, y: Value) -> Any:
    """It goes with the exact remainder: the rounded quotient may be whole when the true one is just below."""
    rest = _fmod(x, y)
    whole = tile.rint((x - rest) / y) - _has_other_sign(rest, y)
    return tile.where(y == 0, x / y, tile.where(whole == 0, tile.copysign(whole, x / y), whole))


def _log_of_sum(exponential: Callable[[Any], Any], unit: float, x: Value, y: Value) -> Any:
    """`unit` turns a natural logarithm into the exponential's own. Two equal infinities have no difference."""
    gap = tile.where(x == y, 0, -abs(x - y))
    return tile.maximum(x, y) + tile.log1p(exponential(gap)) * unit


def _next_after(x: Value, y: Value) -> Any:
    bits = abs(x).view(f"i{x.dtype.itemsize}") + tile.where((x == 0) | ((y > x) == (x > 0)), 1, -1)
    neighbour = tile.copysign(bits.view(x.dtype), tile.where(x == 0, y, x))
    return tile.where((x != x) | (y != y), math.nan, tile.where(x == y, y, neighbour))


def _spacing(x: Value) -> Any:
    away = tile.where(x < 0, -math.inf, tile.scalar(math.inf, x.dtype))
    return _next_after(x, away) - x


def _ldexp(x: Value, power: Value) -> Any:
    """In two steps, since the power alone may be beyond the type's range."""
    limit = 2.5 * np.finfo(x.dtype).maxexp
    power = tile.minimum(tile.maximum(power, -limit), limit)
    half = tile.rint(power / 2)
    return elementary.scaled(elementary.scaled(x, half), power - half)


def _exponent(x: Value) -> Any:
    """That of `frexp`, whose mantissa is from a half up to 1."""
    mantissa, power = elementary.parts(abs(x))
    return tile.where((x != 0) & (abs(x) < math.inf), power + (mantissa >= 1), 0)


_SAME_NAME = "exp expm1 log log2 log1p sqrt sin cos tan sinh cosh tanh rint floor ceil erf erfc"
_SAME_NAME_BINARY = "power hypot copysign minimum maximum fmin fmax"
SHORT: dict[str, Callable[..., Any]] = {
    **{name: getattr(tile, name) for name in f"{_SAME_NAME} {_SAME_NAME_BINARY} where".split()},
    **{f"arc{name}": getattr(tile, f"a{name}") for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "tan2")},
    **{name: functools.partial(elementwise, name) for name in ("log10", "cbrt", "fmod")},
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": operator.neg,
    "absolute": abs,
    "reciprocal": lambda x: 1 / x,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "logical_and": lambda x, y: _truth(x) & _truth(y),
    "logical_or": lambda x, y: _truth(x) | _truth(y),
    "logical_xor": lambda x, y: _truth(x) ^ _truth(y),
    "logical_not": lambda x: ~_truth(x),
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(x) == math.inf,
    "isfinite": lambda x: abs(x) < math.inf,
    "signbit": elementary.is_signed,
    "deg2rad": lambda x: x * (math.pi / 180),
    "rad2deg": lambda x: x * (180 / math.pi),
    "conjugate": operator.pos,
    "real": operator.pos,
    "imag": lambda x: tile.scalar(0, x.dtype),
    "angle": lambda x: tile.atan2(0, x),
}
REAL: dict[str, Callable[..., Any]] = SHORT | {
    "floor_divide": _floor_divide,
    "remainder": _remainder,
    "sign": _sign,
    "heaviside": lambda x, at_zero: tile.where(x == 0, at_zero, tile.maximum(_sign(x), 0)),
    "trunc": _trunc,
    "fraction": _fraction,
    "exp2": elementary.exp2,
    "expit": formulas.sigmoid,
    "logaddexp": functools.partial(_log_of_sum, tile.exp, 1.0),
    "logaddexp2": functools.partial(_log_of_sum, elementary.exp2, math.log2(math.e)),
    "nextafter": _next_after,
    "spacing": _spacing,
    "ldexp": _ldexp,
    "exponent": _exponent,
    "mantissa": lambda x: _ldexp(x, -_exponent(x)),
}
ALIASES = {
    "fabs": "absolute",
    "float_power": "power",
    "radians": "deg2rad",
    "degrees": "rad2deg",
    "bitwise_and": "logical_and",
    "bitwise_or": "logical_or",
    "bitwise_xor": "logical_xor",
    "invert": "logical_not",
}
TWO_RESULTS = {
    "divmod": ("floor_divide", "remainder"),
    "modf": ("fraction", "trunc"),
    "frexp": ("mantissa", "exponent"),
}
