"""NumPy's element-wise functions where an operand is complex: a (real, imaginary) pair in place of one value."""

import functools
import math
from collections.abc import Callable
from typing import Any

from xetile import tile
from xetile.compiler.values import Value
from xetile.epilogue.complex_math import FUNCTIONS, Pair
from xetile.epilogue.ufuncs import REAL

Element = Value | Pair
_mul, _exp, _log = FUNCTIONS["mul"], FUNCTIONS["exp"], FUNCTIONS["log"]


def as_pair(x: Element) -> Pair:
    return x if isinstance(x, tuple) else (x, tile.scalar(0, x.dtype))


def _each_part(name: str) -> Callable[..., Pair]:
    return lambda *pairs: tuple(map(REAL[name], *pairs))


def _any_part(name: str) -> Callable[..., Any]:
    return lambda *pairs: REAL["logical_or"](*_each_part(name)(*pairs))


def _scaled(z: Pair, factor: Value | float) -> Pair:
    return z[0] * factor, z[1] * factor


def _truth(z: Pair) -> Any:
    return (z[0] != 0) | (z[1] != 0)


def _power(z: Pair, w: Pair) -> Pair:
    real, imaginary = _exp(_mul(w, _log(z)))
    of_zero = tile.where(w[0] > 0, 0, math.nan)
    real, imaginary = (tile.where(_truth(z), part, of_zero) for part in (real, imaginary))
    return tile.where(_truth(w), real, 1), tile.where(_truth(w), imaginary, 0)


def _expm1(z: Pair) -> Pair:
    real, imaginary = _exp(z)
    near = tile.expm1(z[0]) * tile.cos(z[1]) - 2 * tile.sin(z[1] / 2) ** 2
    return tile.where(z[0] > 1, real - 1, near), imaginary


def _log1p(z: Pair) -> Pair:
    x, y = z
    size, angle = _log((1 + x, y))
    return tile.where(abs(x) + abs(y) < 0.5, tile.log1p(x * (2 + x) + y * y) / 2, size), angle


COMPLEX: dict[str, Callable[..., Element]] = {
    **{name: FUNCTIONS[name] for name in ("sqrt", "exp", "log", "sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{f"arc{name}": FUNCTIONS[f"a{name}"] for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{name: _each_part(name) for name in ("add", "subtract", "negative", "rint")},
    **{name: _any_part(name) for name in ("not_equal", "isnan", "isinf")},
    "multiply": _mul,
    "divide": FUNCTIONS["div"],
    "reciprocal": FUNCTIONS["rcp"],
    "power": _power,
    "exp2": lambda z: _exp(_scaled(z, math.log(2))),
    "expm1": _expm1,
    "log2": lambda z: _scaled(_log(z), math.log2(math.e)),
    "log10": lambda z: _scaled(_log(z), math.log10(math.e)),
    "log1p": _log1p,
    "expit": FUNCTIONS["sigmoid"],
    "sign": FUNCTIONS["sign"],
    "conjugate": FUNCTIONS["conj"],
    "absolute": lambda z: tile.hypot(*z),
    "real": lambda z: z[0],
    "imag": lambda z: z[1],
    "angle": lambda z: tile.atan2(z[1], z[0]),
    "equal": lambda z, w: (z[0] == w[0]) & (z[1] == w[1]),
    "isfinite": lambda z: REAL["isfinite"](z[0]) & REAL["isfinite"](z[1]),
}


def evaluate(name: str, *operands: Element) -> Any:
    """The function of this name, whichever of its operands are complex. A real factor or divisor stays real."""
    is_complex = [isinstance(x, tuple) for x in operands]
    if not any(is_complex):
        return REAL[name](*operands)
    if name.startswith("logical"):
        return REAL[name](*map(_truth, map(as_pair, operands)))
    if name == "where":
        choose = functools.partial(tile.where, _truth(as_pair(operands[0])))
        return tuple(map(choose, *map(as_pair, operands[1:]))) if any(is_complex[1:]) else choose(*operands[1:])
    if (name == "multiply" and not all(is_complex)) or (name == "divide" and not is_complex[1]):
        return _each_part(name)(*(x if isinstance(x, tuple) else (x, x) for x in operands))
    if name not in COMPLEX:
        raise TypeError(f"ep.apply: {name} takes real numbers, but gets complex ones; give it x.real, x.imag or abs(x)")
    return COMPLEX[name](*map(as_pair, operands))
