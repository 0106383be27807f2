"""The elementary functions, in the tile language, for targets that have no library of them or cannot afford a call.

Each takes floats of 32 or 64 bits, has no branch, and treats zeros, infinities and NaN as C does.
"""

import functools
import math
from collections.abc import Callable
from math import inf, nan
from typing import Any

import numpy as np

from xetile.base import dtypes
from xetile.compiler.operations import ceil, copysign, floor, maximum, minimum, rint, sqrt, where
from xetile.compiler.operations import multiply_add as fma
from xetile.compiler.values import scalar

_LN2 = {4: (0.693145751953125, 1.428606820309417e-06), 8: (0.6931471803691238, 1.9082149292705877e-10)}  # in two parts
_HALF_PI = 1.5707963267948966, 6.123233995736766e-17, -1.4973849048591698e-33  # in three
_FRACTION_BITS = 1152  # of 2 / pi, for the largest double


def _in_doubles(fn: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *xs: fn(*(x.astype(dtypes.float64) for x in xs)).astype(xs[0].dtype)


def _series(x: Any, term: Callable[[int], float], single: int, double: int) -> Any:
    """The sum of `term(i) * x**i`, with so many terms in each precision."""
    terms = [float(term(i)) for i in reversed(range(single if x.dtype.itemsize == 4 else double))]
    return functools.reduce(lambda total, coefficient: fma(total, x, coefficient), terms)


def _format(x: Any) -> tuple[str, int, int]:
    """The integer type of the same size, the bits of the mantissa, and the exponent's bias."""
    return ("int32", 23, 127) if x.dtype.itemsize == 4 else ("int64", 52, 1023)


def is_signed(x: Any) -> Any:
    return x.view(_format(x)[0]) < 0


def scaled(x: Any, power: Any) -> Any:
    """`x * 2**power`."""
    return _times_power(x, where(power == power, power, 0).astype(dtypes.int32))


def _times_power(x: Any, count: Any) -> Any:
    """In two steps, so that neither factor overflows."""
    whole, bits, bias = _format(x)
    for part in count >> 1, count - (count >> 1):
        x = x * ((part + bias).astype(whole) << bits).view(x.dtype)
    return x


def _growth(x: Any, rest: Any = 0) -> tuple[Any, Any]:
    """g and n, where `exp(x + rest)` is `(1 + g) * 2**n`."""
    limit, (high, low) = float(_format(x)[2]), _LN2[x.dtype.itemsize]
    power = rint((x := minimum(maximum(x, -limit), limit)) * math.log2(math.e))
    small = fma(power, -low, fma(power, -high, x)) + rest
    return fma(small * small, _series(small, lambda i: 1 / math.factorial(i + 2), 6, 12), small), power


def exp(x: Any, rest: Any = 0) -> Any:
    growth, power = _growth(x, rest)
    return scaled(1 + growth, power)


def exp2(x: Any) -> Any:
    """Adding `rounder` leaves the nearest integer in the lowest bits."""
    whole, bits, bias = _format(x)
    limit, rounder = bias + bits + 2.0, 1.5 * 2.0**bits
    x = where(x < -limit, -limit, where(x > limit, limit, x))
    shifted = x + rounder
    power = _series(x - (shifted - rounder), lambda i: math.log(2) ** i / math.factorial(i), 8, 14)
    count = (shifted.view(whole) - int(np.array(rounder, x.dtype).view(whole))).astype(dtypes.int32)
    return _times_power(power, count)


def expm1(x: Any) -> Any:
    growth, power = _growth(x)
    scale = scaled(scalar(1, x.dtype), power)
    return where(x == 0, x, where(power > 60, scaled(1 + growth, power), fma(growth, scale, scale - 1)))


def parts(x: Any) -> tuple[Any, Any]:
    """m and n, where `x` is `m * 2**n`, and m lies within a factor of the root of 2 from 1."""
    whole, bits, bias = _format(x)
    word = where(tiny := x < 2.0 ** (1 - bias), x * 2.0**bits, x).view(whole)
    power = word - int(np.array(math.sqrt(0.5), x.dtype).view(whole)) >> bits
    return (word - (power << bits)).view(x.dtype), (power.astype(dtypes.int32) - where(tiny, bits, 0)).astype(x.dtype)


def _odd_tail(s: Any) -> Any:
    """`2 * atanh(s) / s - 2`."""
    return s * s * _series(s * s, lambda i: 2 / (2 * i + 3), 4, 11)


def _logarithm(x: Any, join: Callable[[Any, Any], Any]) -> Any:
    mantissa, power = parts(x)
    s = (f := mantissa - 1) / (mantissa + 1)
    return where(x > 0, where(x < inf, join(fma(-s, f - _odd_tail(s), f), power), x), where(x == 0, -inf, x * nan))


def log(x: Any) -> Any:
    high, low = _LN2[x.dtype.itemsize]
    return _logarithm(x, lambda rest, power: fma(power, high, fma(power, low, rest)))


def log2(x: Any) -> Any:
    return _logarithm(x, lambda rest, power: fma(rest, math.log2(math.e), power))


def log10(x: Any) -> Any:
    high, low = 1233 / 4096, 4.605038981195213e-06  # log10(2), in two parts
    return _logarithm(x, lambda rest, power: fma(power, high, fma(power, low, rest * math.log10(math.e))))


def log1p(x: Any) -> Any:
    rounded = 1 + x
    return where(
        rounded == 1, x, log(rounded) + where((rounded > 0) & (rounded < inf), (x - (rounded - 1)) / rounded, 0)
    )


@_in_doubles
def pow(x: Any, y: Any) -> Any:
    """The logarithm is carried as the sum of two doubles, because the exponential magnifies its error."""
    (mantissa, power), (high, low) = parts(size := abs(x)), _LN2[8]
    s = (f := mantissa - 1) / (d := mantissa + 1)
    lost = (fma(-s, d, f) - s * (mantissa - (d - 1))) / d
    first = power * high + 2 * s
    tail = (power * high - first) + 2 * s + fma(power, low, fma(s, _odd_tail(s), 2 * lost * (1 + s * s)))
    total = where(size == 0, -inf, where(size < inf, first + tail, size))
    rest = fma(y, total, -(product := y * total)) + y * (tail - (total - first))
    result = where(size == 1, 1, exp(product, where(abs(product) < 1000, rest, 0)))
    odd = (ceil(y) == y) & (floor(y / 2) != y / 2)
    result = where((x < 0) & (size < inf) & (ceil(y) != y), nan, where(odd, copysign(result, x), result))
    return where(y == 0, 1, result)


def rsqrt(x: Any) -> Any:
    return 1 / sqrt(x)


def cbrt(x: Any) -> Any:
    mantissa, power = parts(abs(x))
    third = rint(power / 3)
    near_one = scaled(mantissa, power - 3 * third)
    root = exp(log(near_one) / 3)
    root = root - (root - near_one / (root * root)) / 3  # a step of Newton's
    return where((x != 0) & (abs(x) < inf), copysign(scaled(root, third), x), x)


def fmod(x: Any, y: Any) -> Any:
    """Exact, by long division in doubles. Each step takes off a multiple of `y` that leaves 49 bits fewer."""
    bits = np.finfo(x.dtype).maxexp - np.finfo(x.dtype).minexp + _format(x)[1]
    rest, divisor = (abs(z).astype(dtypes.float64) for z in (x, y))
    mantissa, least = parts(divisor)
    for _ in range(bits // 49 + 1):
        multiple = scaled(mantissa, maximum(parts(abs(rest))[1] - 50, least))
        rest = fma(-rint(rest / multiple), multiple, rest)
    result = copysign(where(rest < 0, rest + divisor, rest).astype(x.dtype), x)
    return where((abs(x) < inf) & (abs(y) > 0), where(abs(x) < abs(y), x, result), nan)


def hypot(x: Any, y: Any) -> Any:
    large, small = maximum(abs(x), abs(y)), minimum(abs(x), abs(y))
    ratio = where(large == 0, 0, small / large)
    return where((abs(x) == inf) | (abs(y) == inf), inf, large * sqrt(fma(ratio, ratio, 1)))


def _half_exp(x: Any) -> Any:
    return (root := exp(x / 2)) / 2 * root


def sinh(x: Any) -> Any:
    growth = expm1(size := abs(x))
    return copysign(where(size > 20, _half_exp(size), (growth + growth / (growth + 1)) / 2), x)


def cosh(x: Any) -> Any:
    return where(abs(x) > 20, _half_exp(abs(x)), ((power := exp(abs(x))) + 1 / power) / 2)


def tanh(x: Any) -> Any:
    growth = expm1(2 * minimum(abs(x), 20.0))
    return copysign(growth / (growth + 2), x)


def asinh(x: Any) -> Any:
    size = abs(x)
    return copysign(where(size > 1e8, log(size) + math.log(2), log1p(size + x * x / (1 + sqrt(1 + x * x)))), x)


def acosh(x: Any) -> Any:
    return where(x > 1e8, log(x) + math.log(2), log1p(x - 1 + sqrt(x - 1) * sqrt(x + 1)))


def atanh(x: Any) -> Any:
    return copysign(log1p(2 * abs(x) / (1 - abs(x))) / 2, x)


@functools.cache
def _tail_terms(count: int) -> Any:
    """A polynomial for `x * erfc(x) * exp(x * x)` from 1 on, in `6.4 / (x + 2) - 1.15`, which stays within ±1."""

    def scaled_tail(x: float) -> float:
        return x * math.erfc(x) * math.exp(x * x)

    chebyshev, terms = np.polynomial.chebyshev, np.zeros(count)
    places = np.round((6.4 / (chebyshev.chebpts1(300) * 0.9535 + 1.1815) - 2) * 2**20) / 2**20  # they square exactly
    t, values = 6.4 / (places + 2) - 1.15, np.array(list(map(scaled_tail, places)))
    for _ in range(2):  # the second fit takes up the rounding of the first
        terms += chebyshev.cheb2poly(
            chebyshev.chebfit(t, values - np.polynomial.polynomial.polyval(t, terms), count - 1)
        )
    return terms


def _tail(x: Any) -> Any:
    x, terms = minimum(x, 27.5), _tail_terms(10 if x.dtype.itemsize == 4 else 25)
    return exp(-(x * x), -fma(x, x, -(x * x))) * (_series(6.4 / (x + 2) - 1.15, terms.__getitem__, 10, 25) / x)


def _erf_near(x: Any) -> Any:
    return x * _series(-x * x, lambda i: 2 / math.sqrt(math.pi) / math.factorial(i) / (2 * i + 1), 11, 18)


def erfc(x: Any) -> Any:
    tail = _tail(abs(x))
    return where(abs(x) < 1, 1 - _erf_near(x), where(x < 0, 2 - tail, tail))


def erf(x: Any) -> Any:
    return where(abs(x) < 1, _erf_near(x), copysign(1 - _tail(abs(x)), x))


def atan2(y: Any, x: Any) -> Any:
    large, small = maximum(abs(x), abs(y)), minimum(abs(x), abs(y))
    ratio = where(large == 0, 0, where(small == inf, 1, small / large))
    t = where(steep := ratio > math.tan(math.pi / 8), (ratio - 1) / (ratio + 1), ratio)
    angle = t * _series(-t * t, lambda i: 1 / (2 * i + 1), 9, 21)
    angle = where(steep, angle + math.pi / 4, angle)
    angle = where(abs(y) > abs(x), math.pi / 2 - angle, angle)
    return copysign(where(is_signed(x), math.pi - angle, angle), y)


def atan(x: Any) -> Any:
    return atan2(x, scalar(1, x.dtype))


def asin(x: Any) -> Any:
    return atan2(x, sqrt((1 - x) * (1 + x)))


def acos(x: Any) -> Any:
    return atan2(sqrt((1 - x) * (1 + x)), x)


@functools.cache
def _two_over_pi() -> list[int]:
    """Its fraction's bits in words of 64, the lowest first. Machin's formula gives pi."""
    one = 1 << _FRACTION_BITS + 64
    fifth, other = (sum((-1) ** i * (one // n ** (2 * i + 1) // (2 * i + 1)) for i in range(300)) for n in (5, 239))
    fraction = (one << _FRACTION_BITS + 1) // (16 * fifth - 4 * other)
    return [fraction >> at & 2**64 - 1 for at in range(0, _FRACTION_BITS + 64, 64)]


def _huge_quarters(x: Any) -> Any:
    """`x * 2 / pi` modulo 4, with 62 bits of fraction: Payne and Hanek's way, for a large and positive `x`."""
    word, table = x.view(dtypes.uint64), _two_over_pi()
    mantissa, shift = word & 2**52 - 1 | 2**52, _FRACTION_BITS - 126 + 1075 - (word >> 52)
    words = [
        sum(where(shift >> 6 == i, scalar(y, dtypes.uint64), 0) for i, y in enumerate(table[at:])) for at in range(3)
    ]
    low, high = (words[at] >> (shift & 63) | words[at + 1] << 1 << 63 - (shift & 63) for at in range(2))
    (a, b), (c, d) = ((y >> 32, y & 2**32 - 1) for y in (mantissa, low))
    return mantissa * high + a * c + (a * d >> 32) + (b * c >> 32)


def _turn(x: Any) -> tuple[Any, Any, Any]:
    """The quarter turns in `abs(x)`, and the sine and the cosine of the rest."""
    count, rest = rint((x := abs(x)) * (2 / math.pi)), x
    for part in _HALF_PI:
        rest = fma(count, -part, rest)
    quarters, huge = _huge_quarters(maximum(x, 2.0**40)), (x >= 2.0**40) & (x < inf)
    rest = where(huge, (quarters << 2).view(dtypes.int64).astype(x.dtype) * (math.pi / 2**65), rest)
    count = where(huge, (quarters + 2**61 >> 62).view(dtypes.int64), where(x < 2.0**40, count, 0).astype(dtypes.int64))
    sine = rest * _series(-rest * rest, lambda i: 1 / math.factorial(2 * i + 1), 10, 10)
    return count, sine, _series(-rest * rest, lambda i: 1 / math.factorial(2 * i), 10, 10)


def _wave(count: Any, sine: Any, cosine: Any) -> Any:
    return where(count & 2, -1, 1) * where(count & 1, cosine, sine)


@_in_doubles
def sin(x: Any) -> Any:
    return copysign(1.0, x) * _wave(*_turn(x))


@_in_doubles
def cos(x: Any) -> Any:
    count, sine, cosine = _turn(x)
    return _wave(count + 1, sine, cosine)


@_in_doubles
def tan(x: Any) -> Any:
    count, sine, cosine = _turn(x)
    return copysign(1.0, x) * where(count & 1, -cosine / sine, sine / cosine)
