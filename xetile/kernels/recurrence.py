"""The online softmax: scores come a block at a time, and each row keeps an origin and the total of its weights.

Attention, decoding, the merging of their parts and the softmax of long rows all take these steps. A tile may be a
work-group's or a sub-group's.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from xetile import group, tile
from xetile.tile import Shape

LOG2_E = math.log2(math.e)
_ROUNDING = 2.0**-23


def _lowest(dtype: Any) -> float:
    return float(np.finfo(dtype).min)


class Powers(NamedTuple):
    """A score `x` has a weight in proportion to `2 ** (unit * x)`.

    If they are `fused`, an origin is in powers of two, and a weight takes one instruction less. An origin is then
    rounded down, so that scores too large for that give an infinity, and never a false zero.
    """

    unit: Any  # positive
    is_fused: bool = False
    flush: bool = True  # as for `tile.exp2`
    lift: int = 0  # powers of two by which all weights are greater, so that a flush loses none that matters

    def origin(self, highest: Any) -> Any:
        if not self.is_fused:
            return highest
        scaled = highest * self.unit
        return tile.multiply_add(abs(scaled), -_ROUNDING, scaled)

    def exponents(self, scores: Any, origin: Any) -> Any:
        if self.is_fused:
            return tile.multiply_add(scores, self.unit, -origin)
        return tile.multiply_add(scores - origin, self.unit, self.lift) if self.lift else (scores - origin) * self.unit

    def weights(self, scores: Any, origin: Any) -> Any:
        return tile.exp2(self.exponents(scores, origin), self.flush)

    def fading(self, before: Any, origin: Any) -> Any:
        """The factor for weights that were taken from an earlier origin."""
        return tile.exp2((before - origin) * (1 if self.is_fused else self.unit), self.flush and not self.lift)


class Softmax(NamedTuple):
    origin: Any  # the least finite number, while all scores are hidden
    total: Any  # folded

    @classmethod
    def start(cls, shape: Shape, dtype: Any, owner: Any = group) -> "Softmax":
        """For blocks of this shape. `owner` is the module that makes their kind of tile: `group` or `tile`."""
        lowest = owner.full((shape[0], 1), _lowest(dtype), dtype)
        return cls(lowest, group.fold(owner.zeros(shape, dtype), "sum", 1))

    @classmethod
    def of(cls, scores: Any, powers: Powers, counts: Any = None) -> tuple["Softmax", Any]:
        """For one block alone, with its weights."""
        origin = tile.fmax(powers.origin(tile.reduce(scores, "max", 1, skip_nan=True)), _lowest(scores.dtype))
        return cls(origin, 0).weighed(scores, powers, counts)

    def raised(self, scores: Any, powers: Powers) -> tuple["Softmax", Any]:
        """With an origin for these scores too, and the factor for what is summed so far. A NaN shows in its weight."""
        origin = tile.fmax(self.origin, powers.origin(tile.reduce(scores, "max", 1, skip_nan=True)))
        fading = powers.fading(self.origin, origin)
        return Softmax(origin, self.total * fading), fading

    def weighed(self, scores: Any, powers: Powers, counts: Any = None) -> tuple["Softmax", Any]:
        """With these scores in the total, each so many times, and their weights."""
        weights = powers.weights(scores, self.origin)
        added = group.fold(weights if counts is None else weights * counts, "sum", 1)
        return Softmax(self.origin, self.total + added), weights

    def step(self, scores: Any, powers: Powers, counts: Any = None) -> tuple["Softmax", Any, Any]:
        """Both of those: the next state, the weights, and the factor for what is summed so far."""
        state, fading = self.raised(scores, powers)
        return *state.weighed(scores, powers, counts), fading

    @property
    def sum(self) -> Any:
        return tile.reduce(self.total, "sum", 1)
