"""The steps of softmax and attention that do not depend on how scores are laid out."""

import math
from typing import Any

from xetile import tile
from xetile.base import dtypes
from xetile.base.dtypes import DType, accumulator
from xetile.group.sums import is_finite
from xetile.tile import Tile

LOG2_E = math.log2(math.e)


def greater(x: Tile, y: Tile) -> Any:
    """In one instruction. It may pass over a NaN, which then shows in the exponential."""
    return tile.fmax(x, y) if tile.target().habits.native_fmax else tile.where(x > y, x, y)


def sum_type(*surfaces: Any) -> DType:
    """In which a layer sums the elements of these surfaces or arrays. None stands for one that is left out."""
    return accumulator(dtypes.promote_all(x.dtype for x in surfaces if x is not None))


def is_shown(mask: Tile) -> Any:
    return mask if mask.dtype == bool else mask != -math.inf


def masked(scores: Tile, mask: Tile) -> Any:
    """A hidden score may be anything, even NaN."""
    return tile.where(is_shown(mask), scores if mask.dtype == bool else scores + mask.astype(scores.dtype), -math.inf)


def finite(values: Tile) -> Any:
    """With zeros for the others, since a weight of zero does not hide them. `Head.restore` adds those that count."""
    return tile.where(is_finite(values), values, tile.scalar(0, values.dtype))


def origin(highest: Tile) -> Any:
    """What is subtracted from the scores. While all are hidden, any finite number does."""
    return tile.where(highest == -math.inf, 0, highest)


def weights(scores: Tile, origin: Tile) -> Any:
    return tile.exp2((scores - origin) * LOG2_E)
