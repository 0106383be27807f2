"""RMS norm, layer norm and its gradients, as layers of `rows`. `floor` is the root of eps."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from xetile import group, tile
from xetile.kernels.rows import Block, Layer, Notes
from xetile.kernels.sums import power_of_two


def _sum(x: Any) -> Any:
    return tile.reduce(x, "sum", 1)


def _inverse_hypot(x: Any, y: Any) -> Any:
    larger = tile.maximum(x, y)
    return 1 / (larger * tile.sqrt(1 + (tile.minimum(x, y) / larger) ** 2))


@tile.function
def _in_safe_units(moments: Callable[..., Notes], terms: list[Any], least: Any) -> tuple[Notes, Any]:
    """Sums over each row, of which the last is one of squares, and the unit in which the terms are taken.

    That is 1, unless the squares overflow, or vanish although they would show beside `least`.
    """
    found = moments(*terms)
    limits, size = np.finfo(found[-1].dtype), group.full(found[-1].shape, 1, found[-1].dtype)
    is_usual = (found[-1] < math.inf) & (found[-1] + least > float(limits.tiny / limits.eps**2))
    if group.local_max(~is_usual):
        size = power_of_two(tile.reduce(sum(map(abs, terms[1:]), abs(terms[0])), "max", 1))
        found = moments(*(x * (1 / size) for x in terms))
    return found, size


@dataclass(frozen=True)
class Rms(Layer):
    """A part's note is the root of its share of the mean square."""

    x: Any
    weight: Any
    out: Any
    floor: Any

    def _root(self, x: Any, count: Any) -> Notes:
        (squares,), size = _in_safe_units(lambda y: [_sum(y * y)], [x], self.floor * self.floor)
        return [tile.sqrt(squares / count) * size]

    def summary(self, block: Block, *terms: Any) -> Notes:
        return self._root(terms[0], self.length)

    def merged(self, *notes: Any) -> Notes:
        return self._root(notes[0], 1)

    def write(self, block: Block, notes: Notes, *terms: Any) -> None:
        y = terms[0] * _inverse_hypot(notes[0], self.floor)
        block.store(self.out, y if self.weight is None else y * block.across(self.weight))


@dataclass(frozen=True)
class Norm(Layer):
    """A part's notes are its rough mean, the shift that mends that, its standard deviation, and its length."""

    x: Any
    weight: Any
    bias: Any
    out: Any
    means: Any
    rstds: Any
    floor: Any

    notes = 4

    def _spread(self, moments: Callable[..., Notes], terms: list[Any], count: Any) -> Notes:
        (total, squares), size = _in_safe_units(moments, terms, self.floor * self.floor)
        shift = total / count
        return [shift * size, tile.sqrt(tile.maximum(squares / count - shift * shift, 0)) * size]

    def summary(self, block: Block, *terms: Any) -> Notes:
        (x,), count = terms, tile.minimum(self.x.shape[-1] - block.col, block.tiling.shape[1]).astype(self.dtype)
        rough = _sum(x * (1 / count))
        rest = self._spread(lambda y: [_sum(y), _sum(y * y)], [x - rough], count)
        return [rough, *rest, group.full(rough.shape, count)]

    def merged(self, *notes: Any) -> Notes:
        roughs, shifts, spreads, counts = notes
        count = _sum(counts)
        rough = _sum(roughs * (counts * (1 / count)))

        def moments(offsets: Any, spreads: Any) -> Notes:
            return [_sum(offsets * counts), _sum((offsets * offsets + spreads * spreads) * counts)]

        return [rough, *self._spread(moments, [roughs - rough + shifts, spreads], count), count]

    def write(self, block: Block, notes: Notes, *terms: Any) -> None:
        rough, shift, spread, _ = notes
        rstd = _inverse_hypot(spread, self.floor)
        y = (terms[0] - rough - shift) * rstd
        y = y if self.weight is None else y * block.across(self.weight)
        block.store(self.out, y if self.bias is None else y + block.across(self.bias))
        if self.means is not None:  # only the first part has a column there
            block.note(self.means, rough + shift)
            block.note(self.rstds, rstd)


@dataclass(frozen=True)
class Backward(Layer):
    dy: Any
    x: Any
    weight: Any
    means: Any
    rstds: Any
    dx: Any
    dweights: Any
    dbiases: Any

    reads = notes = 2
    held = 4
    totals = property(lambda self: (self.dweights, self.dbiases))

    def terms(self, block: Block) -> list[Any]:
        (dy, x), rstd = super().terms(block), block.down(self.rstds)
        slope = dy if self.weight is None else dy * block.across(self.weight)
        return [slope, (x - block.down(self.means)) * rstd, dy, rstd]

    def summary(self, block: Block, *terms: Any) -> Notes:
        slope, normal = terms[:2]
        return [_sum(slope), _sum(slope * normal)]

    def write(self, block: Block, notes: Notes, *terms: Any) -> list[Any]:
        slope, normal, dy, rstd = terms
        level, tilt = (total / self.length for total in notes)
        block.store(self.dx, (slope - level - normal * tilt) * rstd)
        return [dy * normal, dy]
