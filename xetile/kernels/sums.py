"""Long sums that keep their accuracy, and the test for values that spoil a sum."""

import math
from typing import Any, NamedTuple

import numpy as np

from xetile import tile
from xetile.tile import Index, Shape, Tile

RUN = 32  # terms that are added plainly, before their sum joins a `Total`


def sum_type(*surfaces: Any) -> np.dtype[Any]:
    """In which a layer sums the floats of these surfaces or arrays. None stands for one that is left out."""
    return np.dtype("float64" if any(x is not None and x.dtype == np.float64 for x in surfaces) else "float32")


class Total(NamedTuple):
    """Kahan's sum: what one addition rounds away goes into the next."""

    value: Any
    lost: Any

    @classmethod
    def zeros(cls, shape: Shape, dtype: Any) -> "Total":
        return cls(tile.zeros(shape, dtype), tile.zeros(shape, dtype))

    def plus(self, x: Tile) -> "Total":
        value = self.value + (term := x + self.lost)
        lost = term - (value - self.value)
        return Total(value, tile.where(is_finite(lost), lost, 0))


def add_to(rows: tile.Descriptor, col: Index, x: Tile) -> None:
    """Adds one row to the `Total` that two rows in memory hold."""
    total = Total(*(tile.load(rows, row, col, x.shape) for row in (0, 1))).plus(x)
    tile.store(rows, 0, col, tile.concatenate_rows(total))


def is_finite(x: Any) -> Any:
    return abs(x) < math.inf


def has_non_finite(x: Tile) -> tile.Scalar:
    found: tile.Scalar = tile.item(tile.reduce(tile.reduce(x * 0, "sum", 0), "sum", 1)) != 0
    return found


def power_of_two(size: Any) -> Any:
    """Just below a size. In such units nothing is rounded, and no square overflows or vanishes."""
    tiny, bits = float(np.finfo(size.dtype).tiny), f"i{size.dtype.itemsize}"
    size = tile.minimum(tile.maximum(size, tiny), 1 / tiny)
    return (size.view(bits) & tile.scalar(math.inf, size.dtype).view(bits)).view(size.dtype)
