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


def _mean(total: Any, count: Any) -> Any:
    """Exact if it can be, and with no division for each row."""
    each = 1 / count
    rough = total * each
    return tile.multiply_add(tile.multiply_add(rough, -count, total), each, rough)


def _factor(square: Any, size: Any, floor: Any) -> Any:
    """`1 / sqrt(square * size**2 + floor**2)`, where `size` is 1, or a power of two that keeps both terms small."""
    unit = tile.reciprocal(size)
    return tile.where(square == 0, 1 / floor, tile.rsqrt(square + (floor * unit) ** 2) * unit)


@tile.function
def _in_safe_units(moments: Callable[..., Notes], terms: list[Any], floor: Any) -> tuple[Notes, Any]:
    """Sums over each row, of which the last is one of squares, and the size that the terms are divided by for them.

    That is 1, unless the squares overflow, or vanish although they would show beside the square of `floor`.
    """
    found = moments(*terms)
    limits, size = np.finfo(found[-1].dtype), group.full(found[-1].shape, 1, found[-1].dtype)
    total = found[-1] + floor * floor
    if group.local_max(~((total < math.inf) & (total > float(limits.tiny / limits.eps**2)))):
        size = power_of_two(tile.maximum(tile.reduce(sum(map(abs, terms[1:]), abs(terms[0])), "max", 1), floor))
        found = moments(*(x * tile.reciprocal(size) for x in terms))
    return found, size


@dataclass(frozen=True)
class Rms(Layer):
    """A part's notes are its share of the mean square, and the size in whose units that is."""

    x: Any
    weight: Any
    out: Any
    floor: Any
    rstds: Any = None

    notes = 2

    def _squares(self, x: Any, factor: Any) -> Notes:
        (squares,), size = _in_safe_units(lambda y: [_sum(y * y)], [x], self.floor)
        return [squares * factor, size]

    def summary(self, block: Block, *terms: Any) -> Notes:
        return self._squares(terms[0], 1 / self.length)

    def merged(self, *notes: Any) -> Notes:
        return self._squares(tile.sqrt(notes[0]) * notes[1], 1)

    def write(self, block: Block, notes: Notes, *terms: Any) -> None:
        y = terms[0] * (rstd := _factor(notes[0], notes[1], self.floor))
        block.store(self.out, y if self.weight is None else y * block.across(self.weight))
        if self.rstds is not None:
            block.note(self.rstds, rstd)


@dataclass(frozen=True)
class Norm(Layer):
    """A part's notes are its length, its rough mean, the shift that mends that, its variance, and the size for that."""

    x: Any
    weight: Any
    bias: Any
    out: Any
    means: Any
    rstds: Any
    floor: Any

    notes = 5

    def _spread(self, moments: Callable[..., Notes], terms: list[Any], count: Any) -> Notes:
        (total, squares), size = _in_safe_units(moments, terms, self.floor)
        shift = _mean(total, count)
        return [shift * size, tile.maximum(squares * (1 / count) - shift * shift, 0), size]

    def summary(self, block: Block, *terms: Any) -> Notes:
        (x,), count = terms, tile.minimum(self.x.shape[-1] - block.col, block.tiling.shape[1]).astype(self.dtype)
        rough = _sum(x * (1 / count))
        return [
            group.full(rough.shape, count),
            rough,
            *self._spread(lambda y: [_sum(y), _sum(y * y)], [x - rough], count),
        ]

    def merged(self, *notes: Any) -> Notes:
        counts, roughs, shifts, variances, sizes = notes
        count = _sum(counts)
        rough = _sum(roughs * (counts * (1 / count)))

        def moments(offsets: Any, spreads: Any) -> Notes:
            return [_sum(offsets * counts), _sum((offsets * offsets + spreads * spreads) * counts)]

        return [count, rough, *self._spread(moments, [roughs - rough + shifts, tile.sqrt(variances) * sizes], count)]

    def write(self, block: Block, notes: Notes, *terms: Any) -> None:
        _, rough, shift, variance, size = notes
        rstd = _factor(variance, size, self.floor)
        y = (terms[0] - rough - shift) * rstd
        y = y if self.weight is None else y * block.across(self.weight)
        block.store(self.out, y if self.bias is None else y + block.across(self.bias))
        if self.means is not None:  # only the first part has a column there
            block.note(self.means, rough + shift)
            block.note(self.rstds, rstd)


@dataclass(frozen=True)
class Backward(Layer):
    """Of layer norm or, with no means and no biases, of RMS norm."""

    dy: Any
    x: Any
    weight: Any
    means: Any
    rstds: Any
    dx: Any
    dweights: Any
    dbiases: Any = None

    reads = notes = 2
    held = 4
    totals = property(lambda self: (self.dweights, self.dbiases)[: 1 if self.means is None else 2])

    def terms(self, block: Block) -> list[Any]:
        (dy, x), rstd = super().terms(block), block.down(self.rstds)
        slope = dy if self.weight is None else dy * block.across(self.weight)
        return [slope, (x if self.means is None else x - block.down(self.means)) * rstd, dy, rstd]

    def summary(self, block: Block, *terms: Any) -> Notes:
        slope, normal = terms[:2]
        return [_sum(slope), _sum(slope * normal)]

    def write(self, block: Block, notes: Notes, *terms: Any) -> list[Any]:
        slope, normal, dy, rstd = terms
        level, tilt = (total * (1 / self.length) for total in notes)
        block.store(self.dx, ((slope if self.means is None else slope - level) - normal * tilt) * rstd)
        return [dy * normal, dy][: len(self.totals)]
