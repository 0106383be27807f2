"""Complex functions of (real, imaginary) pairs of tiles, with NumPy's branch cuts. The inverse ones are Kahan's."""

import math
from collections.abc import Callable
from typing import Any

from xetile import tile

Pair = tuple[Any, Any]
Function = Callable[..., Pair]
_FLAT = 20  # beyond it tanh is 1 in any precision


def _mul(z: Pair, w: Pair) -> Pair:
    return z[0] * w[0] - z[1] * w[1], z[0] * w[1] + z[1] * w[0]


def _max(z: Pair, w: Pair) -> Pair:
    """By the real parts and then the imaginary ones. One with a NaN wins."""
    (x, y), (u, v) = z, w
    first = (x != x) | (y != y) | ((v == v) & ((x > u) | ((x == u) & (y >= v))))
    return tile.where(first, x, u), tile.where(first, y, v)


def _neg(z: Pair) -> Pair:
    return -z[0], -z[1]


def _rcp(z: Pair) -> Pair:
    size = tile.maximum(abs(z[0]), abs(z[1]))
    x, y = z[0] / size, z[1] / size
    return x / (x * x + y * y) / size, -y / (x * x + y * y) / size


def _sqrt(z: Pair) -> Pair:
    x, y = z
    larger = tile.sqrt(abs(x) / 2 + tile.hypot(x / 2, y / 2))
    smaller = tile.where(larger == 0, 0, abs(y) / (2 * larger))
    return tile.where(x >= 0, larger, smaller), tile.copysign(tile.where(x >= 0, smaller, larger), y)


def _turned(along: Any, across: Any, y: Any) -> Pair:
    """A real argument gives a real result, even an infinite one."""
    return along * tile.cos(y), tile.where(y == 0, y * tile.copysign(1.0, across), across * tile.sin(y))


def _exp(z: Pair) -> Pair:
    size = tile.exp(z[0])
    return _turned(size, size, z[1])


def _log(z: Pair) -> Pair:
    """Near the unit circle a size would round the logarithm away, and near the end of the range it would overflow."""
    large, small = tile.maximum(abs(z[0]), abs(z[1])), tile.minimum(abs(z[0]), abs(z[1]))
    near, size = tile.log1p((large - 1) * (large + 1) + small * small) / 2, tile.log(tile.hypot(*z))
    size = tile.where((large > 2) & (large < math.inf), tile.log(large) + tile.log1p((small / large) ** 2) / 2, size)
    return tile.where((large > 0.5) & (large <= 2), near, size), tile.atan2(z[1], z[0])


def _sinh(z: Pair) -> Pair:
    return _turned(tile.sinh(z[0]), tile.cosh(z[0]), z[1])


def _cosh(z: Pair) -> Pair:
    return _turned(tile.cosh(z[0]), tile.sinh(z[0]), z[1])


def _tanh(z: Pair) -> Pair:
    t, s = tile.tan(z[1]), tile.sinh(tile.maximum(tile.minimum(z[0], _FLAT), -_FLAT))
    secant = 1 + t * t
    below = 1 / secant + s * s
    return s * tile.sqrt(1 + s * s) / below, t / secant / below


def _roots(z: Pair) -> tuple[Pair, Pair]:
    return _sqrt((1 - z[0], -z[1])), _sqrt((1 + z[0], z[1]))


def _asin(z: Pair) -> Pair:
    (a, b), (c, d) = _roots(z)
    return tile.atan2(z[0], a * c - b * d), tile.asinh(a * d - b * c)


def _acos(z: Pair) -> Pair:
    (a, b), (c, d) = _roots(z)
    return 2 * tile.atan2(a, c), tile.asinh(c * b - d * a)


def _acosh(z: Pair) -> Pair:
    angle, size = _acos(z)
    return abs(size), tile.copysign(angle, z[1])


def _atanh(z: Pair) -> Pair:
    """Far from the origin, where squares would overflow, the real part is that of 1 / z."""
    x, y = abs(z[0]), z[1]
    far, gap = tile.maximum(x, abs(y)) > 1e9, tile.hypot(1 - x, y)
    real = tile.where(gap < 1e-9, tile.log(2 / gap) / 2, tile.log1p(4 * x / (gap * gap)) / 4)
    angle = tile.where(far, tile.copysign(math.pi, y), tile.atan2(2 * y, (1 - x) * (1 + x) - y * y))
    return tile.copysign(tile.where(far, _rcp((x, y))[0], real), z[0]), angle / 2


def _mirrored(function: Function) -> Function:
    """The circular function from the odd hyperbolic one, or the reverse."""
    return lambda z: function(z[::-1])[::-1]


def _sigmoid(z: Pair) -> Pair:
    """The exponential is never large."""
    x, y = _exp((-abs(z[0]), tile.where(z[0] < 0, z[1], -z[1])))
    return _mul((tile.where(z[0] < 0, x, 1), tile.where(z[0] < 0, y, 0)), _rcp((1 + x, y)))


def _soft_plus(z: Pair) -> Pair:
    most = tile.maximum(z[0], 0)
    x, y = _exp((z[0] - most, z[1]))
    size, angle = _log((x + tile.exp(-most), y))
    return tile.where(z[0] < -1, tile.log1p(x * (2 + x) + y * y) / 2, size + most), angle


def _soft_sign(z: Pair) -> Pair:
    size = 0.5 + tile.hypot(z[0] / 2, z[1] / 2)
    return z[0] / 2 / size, z[1] / 2 / size


FUNCTIONS: dict[str, Function] = {
    "mul": _mul,
    "max": _max,
    "min": lambda z, w: _neg(_max(_neg(z), _neg(w))),
    "conj": lambda z: (z[0], -z[1]),
    "abs": lambda z: (tile.hypot(*z), 0),
    "relu": lambda z: _max(z, (tile.scalar(0.0), tile.scalar(0.0))),
    "rcp": _rcp,
    "sqrt": _sqrt,
    "exp": _exp,
    "log": _log,
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "sin": _mirrored(_sinh),
    "cos": lambda z: _cosh((-z[1], z[0])),
    "tan": _mirrored(_tanh),
    "asin": _asin,
    "acos": _acos,
    "atan": _mirrored(_atanh),
    "asinh": _mirrored(_asin),
    "acosh": _acosh,
    "atanh": _atanh,
    "sigmoid": _sigmoid,
    "swish": lambda z: _mul(z, _sigmoid(z)),
    "soft_plus": _soft_plus,
    "mish": lambda z: _mul(z, _tanh(_soft_plus(z))),
    "soft_sign": _soft_sign,
}
