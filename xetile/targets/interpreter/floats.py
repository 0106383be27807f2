"""Conversions and roundings, as the vISA manual's chapter on data types gives them."""

import numpy as np

from xetile.targets.interpreter.errors import NotModelledError
from xetile.targets.interpreter.threads import Array, Threads

NEAREST, UP, DOWN, TOWARDS_ZERO = range(4)
_KEEPS_DENORMALS = 0x4C0
_SPLITTER = np.longdouble(2**32 + 1)


def from_bf16(bits: Array) -> Array:
    return (bits.astype(np.uint32) << 16).view(np.float32)


def _rounded_bits(x: Array, dropped: int) -> Array:
    """Those of a float32 whose last bits are rounded away, to the nearest even."""
    bits = x.astype(np.float32).view(np.uint32)
    nearest = bits + ((1 << dropped - 1) - 1) + (bits >> dropped & 1)
    return np.where(np.isnan(x), bits >> dropped | 1 << 22 - dropped, nearest >> dropped)


def to_bf16(x: Array) -> Array:
    return _rounded_bits(x, 16).astype(np.uint16)


def to_tf32(x: Array) -> Array:
    """It flushes denormals."""
    normal = np.where(np.abs(x) < 2.0**-126, x * 0, x)
    return (_rounded_bits(normal, 13) << 13).view(np.float32)


def to_integer(x: Array, dtype: np.dtype[np.generic]) -> Array:
    """Towards zero, and saturating. NaN gives zero."""
    limits = np.iinfo(dtype.name)
    wide = np.nan_to_num(x.astype(np.float64))
    return np.where(wide >= limits.max, np.array(limits.max, dtype), np.maximum(wide, limits.min).astype(dtype))


def rounding_modes(t: Threads) -> Array | None:
    """Each running thread's, or None if all round to the nearest."""
    if t.has_usual_floats:
        return None
    modes = t.float_modes(t.rows)
    if (modes & ~np.uint32(0x30) != _KEEPS_DENORMALS).any():
        raise NotModelledError("arithmetic that flushes denormals, or is in ALT mode, is not modelled")
    return modes >> 4 & 3


def _halves(x: Array) -> tuple[Array, Array]:
    scaled = x * _SPLITTER
    high = scaled - (scaled - x)
    return high, x - high


def _sum_and_error(x: Array, y: Array) -> tuple[Array, Array]:
    total = x + y
    share = total - x
    return total, (x - (total - share)) + (y - share)


def fused(c: Array, a: Array, b: Array) -> Array:
    """`c + a * b` in extended precision, rounded to odd, so that `narrowed` gives what one rounding would."""
    c, a, b = (x.astype(np.longdouble) for x in (c, a, b))
    (a_high, a_low), (b_high, b_low), product = _halves(a), _halves(b), a * b
    product_error = ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low
    rough, sum_error = _sum_and_error(c, product)
    error = sum_error + product_error
    total, rest = _sum_and_error(rough, error)
    total = np.ascontiguousarray(np.where(np.isfinite(error) & (error != 0), total, rough))
    is_even = total.view(np.uint8)[:, :: total.itemsize] & 1 == 0
    inexact = is_even & (np.abs(rest) > 0)
    total[inexact] = np.nextafter(total[inexact], rest[inexact] * np.inf)
    return total


def narrowed(x: Array, dtype: np.dtype[np.generic], modes: Array | None) -> Array:
    nearest = x.astype(dtype)
    if modes is None:
        return nearest
    upwards = (modes == UP) | ((modes == TOWARDS_ZERO) & (x < 0))
    downwards = (modes == DOWN) | ((modes == TOWARDS_ZERO) & (x > 0))
    is_wrong = (upwards & (nearest < x)) | (downwards & (nearest > x))
    return np.where(is_wrong, np.nextafter(nearest, np.where(upwards, np.inf, -np.inf).astype(dtype)), nearest)
