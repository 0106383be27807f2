"""Complex functions of (real, imaginary) pairs of tiles. The inverse ones are Kahan's.

Branch cuts, poles, infinities, NaNs and signed zeros are as in NumPy, which follows Annex G of C99.
"""

import math
from collections.abc import Callable
from typing import Any

from xetile import tile

Pair = tuple[Any, Any]
Function = Callable[..., Pair]
_FLAT = 20  # beyond it tanh is 1 in any precision
_STEEP = 80  # beyond it an exponential may overflow, though its product with a sine does not
_FAR = 1e9  # beyond it 1 is nothing beside a square, in any precision


def _mul(z: Pair, w: Pair) -> Pair:
    return z[0] * w[0] - z[1] * w[1], z[0] * w[1] + z[1] * w[0]


def _max(z: Pair, w: Pair) -> Pair:
    """By the real parts and then the imaginary ones. One with a NaN wins."""
    (x, y), (u, v) = z, w
    first = (x != x) | (y != y) | ((v == v) & ((x > u) | ((x == u) & (y >= v))))
    return tile.where(first, x, u), tile.where(first, y, v)


def _neg(z: Pair) -> Pair:
    return -z[0], -z[1]


def _is_infinite(x: Any) -> Any:
    return abs(x) == math.inf


def _size(z: Pair) -> Any:
    """That of the larger part. As in `hypot`, an infinity wins over a NaN."""
    return tile.where(_is_infinite(z[0]) | _is_infinite(z[1]), math.inf, tile.maximum(abs(z[0]), abs(z[1])))


def _times(x: Any, y: Any) -> Any:
    """A product in which a zero wins over an infinity or a NaN."""
    return tile.where((x == 0) | (y == 0), tile.copysign(0.0, x) * tile.copysign(1.0, y), x * y)


def _smith(z: Pair) -> tuple[Pair, Any]:
    """1 / z, as a pair near the unit circle and a divisor. Nothing is squared but the ratio of the parts."""
    flat = abs(z[1]) <= abs(z[0])
    large = tile.where(flat, z[0], z[1])
    ratio = tile.where(flat, z[1], z[0]) / large
    share = 1 / (1 + ratio * ratio)
    return (tile.where(flat, share, ratio * share), -tile.where(flat, ratio * share, share)), large


def _rcp(z: Pair) -> Pair:
    (x, y), divisor = _smith(z)
    return x / divisor, y / divisor


def _divide(z: Pair, w: Pair) -> Pair:
    """A large divisor is halved, so that no sum overflows before the quotient does."""
    (x, y), divisor = _smith(w)
    half = tile.where(abs(divisor) > 1, 0.5, 1.0).astype(divisor.dtype)
    real, imaginary = _mul(z, (x * half, y * half))
    by_zero = _size(w) == 0
    divisor = tile.where(by_zero, 0, divisor * half)
    return tile.where(by_zero, z[0], real) / divisor, tile.where(by_zero, z[1], imaginary) / divisor


def _sqrt(z: Pair) -> Pair:
    """The argument is first scaled away from the ends of the range."""
    (x, y), size = z, _size(z)
    scale = tile.where(size > 1, 0.5, tile.where(size < 1 / _FAR, 2.0**30, 1.0)).astype(x.dtype)
    u, v = x * (scale * scale), y * (scale * scale)
    larger = tile.where(_is_infinite(y), math.inf, tile.sqrt((abs(u) + tile.hypot(u, v)) / 2) / scale)
    smaller = tile.where((larger == 0) | _is_infinite(y), larger, abs(y) / (2 * larger))
    return tile.where(x >= 0, larger, smaller), tile.copysign(tile.where(x >= 0, smaller, larger), y)


def _turned(sizes: Pair, steep: Any, root: Any, y: Any) -> Pair:
    """The sizes times cos(y) and sin(y). Where they are `steep`, they are further multiplied by `root` cubed."""
    root = tile.where(steep, root, 1)
    parts = _times(sizes[0], tile.cos(y)), _times(sizes[1], tile.sin(y))
    real, imaginary = (tile.where(part == 0, part, part * root * root * root) for part in parts)
    return real, imaginary


def _kept_infinite(result: Pair, infinite: Any) -> Pair:
    """An infinite result stays infinite where its direction is unknown."""
    return tile.where(infinite & (result[0] != result[0]), math.inf, result[0]), result[1]


def _exp(z: Pair) -> Pair:
    x, y = z
    size = tile.exp(tile.where(x > _STEEP, x / 4, x))
    result = _kept_infinite(_turned((size, size), x > _STEEP, size, y), x == math.inf)
    lost = (abs(x) < math.inf) & ~(abs(y) < math.inf)  # a size that has only underflowed must not hide a NaN
    return tile.where(lost, math.nan, result[0]), tile.where(lost, math.nan, result[1])


def _log_size(z: Pair) -> Any:
    """Near the unit circle a size would round the logarithm away, and near the ends of the range it would be lost."""
    large, small = _size(z), tile.minimum(abs(z[0]), abs(z[1]))
    near = (large > 0.5) & (large <= 2)
    ratio = tile.where((large == 0) | (large == math.inf), 0, small / large)
    excess = tile.where(near, (large - 1) * (large + 1) + small * small, ratio * ratio)
    return tile.where(near, 0, tile.log(large)) + tile.log1p(excess) / 2


def _log(z: Pair) -> Pair:
    return _log_size(z), tile.atan2(z[1], z[0])


def _hyperbolic(z: Pair, odd: bool) -> Pair:
    x, y = z
    steep, root = abs(x) > _STEEP, tile.exp(abs(x) / 4)
    sinh = tile.where(steep, tile.copysign(root / 2, x), tile.sinh(x))
    cosh = tile.where(steep, root / 2, tile.cosh(x))
    return _kept_infinite(_turned((sinh, cosh) if odd else (cosh, sinh), steep, root, y), _is_infinite(x))


def _tanh(z: Pair) -> Pair:
    x, y = z
    near = tile.maximum(tile.minimum(x, _FLAT), -_FLAT)
    t, s = tile.tan(y), tile.sinh(near)
    secant = 1 + t * t
    below = 1 / secant + s * s
    real = tile.where(x == 0, x, s * tile.sqrt(1 + s * s) / below)
    imaginary = tile.where(y == 0, y, t / secant / below * tile.exp(-2 * abs(x - near)))
    flat = _is_infinite(x)
    return tile.where(flat, tile.copysign(1.0, x), real), tile.where(flat & (t != t), tile.copysign(0.0, y), imaginary)


def _roots(z: Pair) -> tuple[Pair, Pair]:
    return _sqrt((1 - z[0], -z[1])), _sqrt((1 + z[0], z[1]))


def _height(z: Pair, sinh: Any) -> Any:
    """The imaginary part of asin(z), from its sinh. That overflows far from the origin, and is not needed there."""
    return tile.copysign(tile.where(_size(z) > _FAR, _log_size(z) + math.log(2), tile.asinh(sinh)), z[1])


def _asin(z: Pair) -> Pair:
    (x, y), ((a, b), (c, d)) = z, _roots(z)
    angle = tile.atan2(x, tile.where(_size(z) > _FAR, abs(y), a * c - b * d))
    return tile.where(x == 0, x, angle), _height(z, a * d - b * c)


def _acos(z: Pair) -> Pair:
    (x, y), ((a, b), (c, d)) = z, _roots(z)
    far = _size(z) > _FAR
    angle = tile.atan2(tile.where(far, abs(y), a), tile.where(far, x, c))
    return tile.where(x == 0, math.pi / 2, tile.where(far, angle, 2 * angle)), -_height(z, a * d - b * c)


def _acosh(z: Pair) -> Pair:
    angle, size = _acos(z)
    return abs(size), tile.where(z[1] == z[1], tile.copysign(angle, z[1]), z[1])


def _atanh(z: Pair) -> Pair:
    """Far from the origin, where squares would overflow, it is 1 / z and a quarter turn."""
    x, y = abs(z[0]), z[1]
    far, gap = _size(z) > _FAR, tile.hypot(1 - x, y)
    inverse = [tile.where(_size(z) == math.inf, 0, part) for part in _rcp((x, y))]
    real = tile.where(gap < 1 / _FAR, (math.log(2) - tile.log(gap)) / 2, tile.log1p(4 * x / (gap * gap)) / 4)
    real = tile.where(x == 0, 0, tile.where(far, inverse[0], real))
    angle = tile.atan2(2 * y, (1 - x) * (1 + x) - y * y) / 2
    return tile.copysign(real, z[0]), tile.where(far & (y == y), tile.copysign(math.pi / 2, y) + inverse[1], angle)


def _mirrored(function: Function) -> Function:
    """The circular function from the odd hyperbolic one, or the reverse."""
    return lambda z: function(z[::-1])[::-1]


def _sigmoid(z: Pair) -> Pair:
    """The exponential is never large."""
    x, y = _exp((-abs(z[0]), tile.where(z[0] < 0, z[1], -z[1])))
    return _mul((tile.where(z[0] < 0, x, 1), tile.where(z[0] < 0, y, 0)), _rcp((1 + x, y)))


def _gated(z: Pair, share: Pair) -> Pair:
    """`z * share`, with its limit where the real part of `z` is infinite."""
    x = tile.where(z[0] == -math.inf, -1, z[0])
    real, imaginary = _mul((x, z[1]), share)
    return real, tile.where(x == math.inf, z[1], imaginary)


def _soft_plus(z: Pair) -> Pair:
    most = tile.maximum(z[0], 0)
    x, y = _exp((tile.minimum(z[0], 0), z[1]))
    size, angle = _log((x + tile.exp(-most), y))
    return tile.where(z[0] < -1, tile.log1p(x * (2 + x) + y * y) / 2, size + most), angle


def _sign(z: Pair) -> Pair:
    """One infinite part gives a direction, and two do not."""
    size = _size(z)
    one_infinite = _is_infinite(z[0]) != _is_infinite(z[1])
    x, y = (part / size for part in z)
    length = tile.sqrt(x * x + y * y)
    real, imaginary = (
        tile.where(one_infinite | (size == 0), tile.where(_is_infinite(part), tile.copysign(1.0, part), 0), unit)
        for part, unit in zip(z, (x / length, y / length), strict=True)
    )
    return real, imaginary


def _soft_sign(z: Pair) -> Pair:
    size, direction = 0.5 + tile.hypot(z[0] / 2, z[1] / 2), _sign(z)
    real, imaginary = (tile.where(size == math.inf, x, y / 2 / size) for x, y in zip(direction, z, strict=True))
    return real, imaginary


FUNCTIONS: dict[str, Function] = {
    "mul": _mul,
    "div": _divide,
    "max": _max,
    "min": lambda z, w: _neg(_max(_neg(z), _neg(w))),
    "conj": lambda z: (z[0], -z[1]),
    "abs": lambda z: (tile.hypot(*z), 0),
    "relu": lambda z: _max(z, (tile.scalar(0.0), tile.scalar(0.0))),
    "rcp": _rcp,
    "sqrt": _sqrt,
    "exp": _exp,
    "log": _log,
    "sinh": lambda z: _hyperbolic(z, odd=True),
    "cosh": lambda z: _hyperbolic(z, odd=False),
    "tanh": _tanh,
    "sin": _mirrored(lambda z: _hyperbolic(z, odd=True)),
    "cos": lambda z: _hyperbolic((-z[1], z[0]), odd=False),
    "tan": _mirrored(_tanh),
    "asin": _asin,
    "acos": _acos,
    "atan": _mirrored(_atanh),
    "asinh": _mirrored(_asin),
    "acosh": _acosh,
    "atanh": _atanh,
    "sigmoid": _sigmoid,
    "swish": lambda z: _gated(z, _sigmoid(z)),
    "soft_plus": _soft_plus,
    "mish": lambda z: _gated(z, _tanh(_soft_plus(z))),
    "sign": _sign,
    "soft_sign": _soft_sign,
}
