"""What each epilogue operation computes, over tiles. `x` is the product so far."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from xetile import tile
from xetile.base import dtypes
from xetile.base.dtypes import DType
from xetile.compiler.values import elementwise
from xetile.tile import Scalar, Tile

_SLOPE, _CUBIC, _LOG2_E = math.sqrt(2 / math.pi), 0.044715, math.log2(math.e)
_FAR = 1e4  # beyond it every activation has reached its limit, and its cube is still finite
_SHRINK = 2.0**-26  # keeps a reciprocal normal for as long as the quotient is not 0
_PHILOX_ROUNDS = 7  # as in XeTLA
_PHILOX_MULTIPLIERS, _PHILOX_KEY_STEPS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)
Store = Callable[[Tile], None]


def finite_below(x: Tile) -> Any:
    """So that -inf times a share of 0 is 0."""
    return tile.where(x < -_FAR, -_FAR, x)


def _near(x: Tile) -> Any:
    return tile.where(x > _FAR, _FAR, finite_below(x))


def _has_reciprocal(x: Tile) -> bool:
    return tile.target().habits.reciprocals and x.dtype == dtypes.float32


def _exp2(x: Tile) -> Any:
    return tile.exp2(x, flush=True)


def _root(exponent: Tile) -> tuple[Any, Any]:
    """r and e, where `exp(exponent)` is `r * r * (1 + e)`. The hardware would give 0 below 2**-126."""
    power = exponent * (_LOG2_E / 2)
    return _exp2(power), tile.multiply_add(power, -2 * math.log(2), exponent)


def _share(root: Tile, shrink: Any = _SHRINK) -> Any:
    """`1 / (1 + root**2)`, down to the least subnormal number. `shrink` may carry a correction of the square."""
    return elementwise("reciprocal", tile.multiply_add(root * shrink, root, _SHRINK)) * _SHRINK


def _gated(factor: Any, x: Tile) -> Any:
    """`factor * sigmoid(x)`. The exponential is never large, so nothing overflows before the result does."""
    small = tile.exp(-abs(x))
    return tile.where(x < 0, factor * small, factor) / (1 + small)


def sigmoid(x: Tile) -> Any:
    if not _has_reciprocal(x):
        return _gated(1.0, x)
    root, lost = _root(-x)
    return _share(root, tile.fmax(tile.multiply_add(lost, _SHRINK, _SHRINK), _SHRINK / 2))


def silu(x: Tile) -> Any:
    if not _has_reciprocal(x):
        return _gated(finite_below(x), x)
    negative = tile.fmax(-abs(x), -_FAR)
    root, lost = _root(negative)
    other_root = tile.multiply_add(root, lost, root)
    share = elementwise("reciprocal", tile.multiply_add(root, other_root, 1))
    return tile.where(x < 0, negative * root * other_root, x) * share


def _gelu_argument(x: Tile) -> Any:
    """(1 + tanh(u)) / 2 is sigmoid(2u), which needs one exponential and does not cancel."""
    return x * (2 * _SLOPE + 2 * _SLOPE * _CUBIC * (x * x))


def gelu(x: Tile) -> Any:
    if _has_reciprocal(x):
        slope = -_SLOPE * _LOG2_E
        return tile.fmax(x, -_FAR) * _share(_exp2(x * tile.multiply_add(x * x, slope * _CUBIC, slope)))
    return _gated(finite_below(x), _gelu_argument(x))


def gelu_slope(x: Tile) -> Any:
    x = _near(x)
    share = sigmoid(_gelu_argument(x))
    rest = sigmoid(-_gelu_argument(x)) if _has_reciprocal(x) else 1 - share
    return share + x * share * rest * (2 * _SLOPE + 6 * _SLOPE * _CUBIC * (x * x))


def _normal_share(x: Tile) -> Any:
    return 0.5 * tile.erfc(x * -math.sqrt(0.5))


def exact_gelu(x: Tile) -> Any:
    return finite_below(x) * _normal_share(x)


def exact_gelu_slope(x: Tile) -> Any:
    x = _near(x)
    return _normal_share(x) + x * tile.exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi))


def philox(index: Tile, seed: Scalar) -> Any:
    """The word at `index` in the stream of Philox 4x32 with this 64-bit key."""

    def halves(x: Any) -> list[Any]:
        return [x.astype(dtypes.uint32), (x >> 32).astype(dtypes.uint32)]

    key, zero = halves(seed), tile.scalar(0, dtypes.uint32)
    state = [*halves(index >> 2), zero, zero]
    for _ in range(_PHILOX_ROUNDS):
        first, second = (
            halves(x.astype(dtypes.uint64) * m) for x, m in zip(state[::2], _PHILOX_MULTIPLIERS, strict=True)
        )
        state = [second[1] ^ state[1] ^ key[0], second[0], first[1] ^ state[3] ^ key[1], first[0]]
        key = [word + step for word, step in zip(key, _PHILOX_KEY_STEPS, strict=True)]
    place = index.astype(dtypes.int32)
    return tile.where(place & 2, tile.where(place & 1, state[3], state[2]), tile.where(place & 1, state[1], state[0]))


def masked_dropout(x: Tile, mask: Tile, scale: Scalar, probability: Scalar) -> Any:
    return tile.where((mask > 0) & (probability > 0), 0, x * scale)


def seeded_dropout(
    x: Tile, index: Tile, seed: Scalar, threshold: Scalar, scale: Scalar, store: Store | None = None
) -> Any:
    dropped = philox(index, seed) < threshold.astype(dtypes.uint32)
    if store is not None:
        store(tile.full(x.shape, dropped))
    return tile.where(dropped, 0, x * scale)


def requantize(x: Tile, scale: Any, zero_point: Any, lowest: Scalar, highest: Scalar) -> Any:
    return tile.minimum(tile.maximum(tile.rint(x * scale) + zero_point, lowest), highest)


def saturate(x: Tile, dtype: DType) -> Any:
    """Floats round half to even and stop at the ends of the integer type's range, with NaN as 0. Integers wrap."""
    if not dtypes.is_float(x.dtype):
        return x.astype(dtype)
    limits = np.iinfo(dtype)
    x, beyond = tile.where(x == x, tile.rint(x), 0), float(limits.max + 1)
    inside = tile.where(x < beyond, tile.maximum(x, float(limits.min)), 0).astype(dtype)
    return tile.where(x < beyond, inside, tile.scalar(limits.max, dtype))
