"""A float32 product as a bfloat16 one: each operand is a sum of narrow parts, and K goes through their products.

An operand's parts take turns along K, `RUN` elements at a time. The product's own K has a stretch of that length for
each *term*, which is a part of A times a part of B.
"""

from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, Self

import numpy as np

from xetile import tile
from xetile.base.dtypes import bfloat16, float32, int32, uint32
from xetile.group.flags import raise_if_any
from xetile.group.operands import Batch, Wrapped, Writer
from xetile.tile import Index, Shape, Tile

# For each precision: the part of A and the part of B in each term. The smallest terms come first.
TERMS = {
    "split": ((2, 0), (1, 1), (0, 2), (1, 0), (0, 1), (0, 0)),
    "bf16x2": ((1, 0), (0, 1), (0, 0)),
    "bf16": ((0, 0),),
}
RUN = 128  # A matrix engine may round its sums towards zero, so only so many leading terms are added up there.
_LINE = 32  # elements of a cache line
# Between these sizes, no part and no product of two is subnormal, and no sum overflows.
_LEAST, _MOST = (int(np.float32(x).view(uint32)) for x in (2.0**-40, 2.0**48))


@dataclass(frozen=True)
class Order:
    """Of one operand: its part in each term."""

    parts: tuple[int, ...]

    def start(self, k: Index) -> Any:
        """Where the parts of the terms around `k` are stored."""
        return k // (len(self.parts) * RUN) * ((max(self.parts) + 1) * RUN)

    def coming(self, k: Index) -> Any:
        """For a prefetch: a place in the next set of parts, which goes evenly through them as `k` grows."""
        count = max(self.parts) + 1
        pace = Fraction(count, len(self.parts))
        return (k + len(self.parts) * RUN) // (_LINE * pace.denominator) * (_LINE * pace.numerator)

    def stored(self, k: Any) -> Any:
        table = sum(part * RUN << 2 * term for term, part in enumerate(self.parts))
        k = tile.scalar(k) if isinstance(k, int) else k
        stretch, count = k.astype(uint32) // RUN, len(self.parts)  # unsigned, for a shorter division
        sets = stretch // count
        part = (tile.scalar(table, uint32) >> (2 * (stretch - sets * count) & 31)).astype(int32) & 3 * RUN
        return tile.maximum(sets.astype(int32), 0) * ((max(self.parts) + 1) * RUN) + (k & RUN - 1) + part


@dataclass(frozen=True)
class Terms(Wrapped):
    """A loader of the product's K. No tile may cross a multiple of `RUN`, and K ends with a whole set of terms."""

    order: Order
    axis: int  # of K

    blocks = property(lambda self: getattr(self.source, "blocks", False))
    runs = property(lambda self: getattr(self.source, "runs", None))

    def _place(self, row: Index, col: Index, change: Any) -> tuple[Any, Any]:
        k = col if self.axis else row
        k = None if k is None else change(k)
        return (row, k) if self.axis else (k, col)

    def at(self, batch: Batch, rows: Index | None, cols: Index | None) -> Self:
        return super().at(batch, *self._place(rows, cols, self.order.start))

    def load(self, row: Index, col: Index, shape: Shape) -> Tile:
        return self.source.load(*self._place(row, col, self.order.stored), shape)

    def load_runs(self, terms: list[tuple[Any, Any]], valid: Any, count: int) -> Tile:
        """The others add less than a step to the first."""
        source: Any = self.source
        x: Tile = source.load_runs([self._place(*terms[0], self.order.stored), *terms[1:]], valid, count)
        return x

    def prefetch(self, row: Index, col: Index, shape: Shape) -> None:
        self.source.prefetch(*self._place(row, col, self.order.coming), shape)


@dataclass(frozen=True)
class Splitting:
    """A writer of an operand's parts. It raises the flag at an element that they cannot stand for."""

    out: Writer
    count: int
    axis: int  # of K
    flag: Any

    def at(self, batch: Batch, rows: Index, cols: Index) -> Self:
        ends = [rows, cols]
        ends[self.axis] = tile.cdiv(ends[self.axis], RUN) * (self.count * RUN)
        return replace(self, out=self.out.at(batch, *ends))

    def store(self, row: Index, col: Index, x: Tile) -> None:
        rest, place = x.astype(float32), [row, col]
        size = rest.view(uint32) & 0x7FFFFFFF
        raise_if_any(self.flag, (size != 0) & ((size < _LEAST) | (size > _MOST)))
        place[self.axis] += place[self.axis] // RUN * ((self.count - 1) * RUN)
        for _ in range(self.count):
            self.out.store(place[0], place[1], part := rest.astype(bfloat16))
            rest, place[self.axis] = rest - part, place[self.axis] + RUN

    def prefetch(self, row: Index, col: Index, shape: Shape) -> None:
        """Nothing is read."""
