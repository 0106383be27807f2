"""Loops over a group tile, a few registers at a time. A clipped tile's loops end where its elements do."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from xetile import tile
from xetile.compiler.ranges import Range
from xetile.group.layouts import Blocks, Split
from xetile.tile import Index, Shape

_REGISTERS = 4  # of a piece: enough to hide the latency of a sum
_RUN = 32  # pieces that a sum adds plainly, before it joins the total


class Stretch(NamedTuple):
    """Of one axis, in pieces of one length."""

    start: Index
    stop: Index
    length: int
    is_ragged: bool = False  # its one piece reaches beyond the tile's extent

    @property
    def places(self) -> Any:
        is_constant = isinstance(self.start, int) and isinstance(self.stop, int)
        if is_constant and self.stop - self.start <= self.length:
            return [self.start]
        return Range(tile.scalar(self.start, tile.target().habits.counter), self.stop, self.length, surely=is_constant)


def stretches(size: int, extent: Index, length: int) -> list[Stretch]:
    if extent is None:
        whole = size // length * length
        return [x for x in (Stretch(0, whole, length), Stretch(whole, size, size - whole)) if x.start < x.stop]
    length, end = math.gcd(size, length), tile.minimum(extent, size)
    whole = tile.maximum(end, 0) // length * length
    return [Stretch(0, whole, length), Stretch(whole, end, length, True)][: 1 + (length > 1)]


def piece_of(shape: tuple[int, ...], itemsize: int) -> Shape:
    """Long rows are walked one at a time, and short ones several."""
    width, registers = tile.target().width, _REGISTERS * 4 // max(4, itemsize)
    across = (
        registers
        if shape[0] == 1 or shape[1] > 16 * width or shape[1] % (registers * width) == 0 < shape[0] // 64
        else 1
    )
    return min(shape[0], registers // across), min(shape[1], across * width)


def share_at(top: Index, down: Stretch, left: Index, across: Stretch) -> Blocks:
    rows, cols = Split(offset=top, length=down.length), Split(offset=left, length=across.length)
    return Blocks(rows, cols, is_inside=not (down.is_ragged or across.is_ragged))


@tile.function
def _each_place(stretch: Stretch, visit: Callable[[Index, Stretch], None]) -> None:
    for place in stretch.places:
        visit(place, stretch)


def each(axis: list[Stretch], visit: Callable[[Index, Stretch], None]) -> None:
    for stretch in axis:
        _each_place(stretch, visit)


def sweep(rows: list[Stretch], cols: list[Stretch], visit: Callable[[Blocks], None], by_columns: bool = False) -> None:
    if by_columns:
        each(cols, lambda *col: each(rows, lambda *row: visit(share_at(*row, *col))))
    else:
        each(rows, lambda *row: each(cols, lambda *col: visit(share_at(*row, *col))))


@tile.function
def fold(stretch: Stretch, total: Any, step: Callable[[Any, Index], Any], zero: Any, is_long: bool) -> Any:
    """`total = step(total, place)` for each piece. A long sum starts from `zero` again and again."""
    if not is_long or stretch.is_ragged:
        for place in stretch.places:
            total = step(total, place)
        return total
    for start in stretch._replace(length=_RUN * stretch.length).places:
        run = stretch._replace(start=start, stop=tile.minimum(start + _RUN * stretch.length, stretch.stop))
        total += fold(run, zero, step, zero, False)
    return total
