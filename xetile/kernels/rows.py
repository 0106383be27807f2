"""Layers that work on rows. Each first sums a row up in a few numbers, and then writes its results.

A row that fits a tile is read once, by one launch. A longer one is cut into parts. A first launch leaves the *notes* of
each part, and the launch that writes merges them.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from xetile import group, tile
from xetile.group import GroupTile
from xetile.kernels.sums import sum_type
from xetile.tile import Index, Shape

Notes = list[Any]  # each has a number for each row


class Tiling(NamedTuple):
    shape: Shape
    sub_groups: int = 1
    is_looped: bool = False  # a work-group takes several tiles, one below another
    hints: tuple[str, str] | None = None  # for the results
    runs_down: bool = False  # neighbouring work-groups are one below another, and not side by side
    ahead: int = 0  # tiles below its own, that a work-group prefetches
    resident: int | None = None
    most_parts: int = 1  # that the launch which writes merges itself

    def grid(self, batch: int, down: int, across: int) -> tuple[int, int, int]:
        return (batch, across, down) if self.runs_down else (batch, down, across)

    @property
    def place(self) -> tuple[Index, Index]:
        """In a kernel, the work-group's: down and across."""
        first, second = tile.group_id(1), tile.group_id(2)
        return (second, first) if self.runs_down else (first, second)


@dataclass(frozen=True)
class Block:
    """A tile's place. The grid's first axis is the batch."""

    row: Index
    part: Index
    tiling: Tiling

    col = property(lambda self: self.part * self.tiling.shape[1])

    @staticmethod
    def matrix(x: Any) -> Any:
        return x[tile.group_id(0)] if len(x.shape) > 2 else x

    def load(self, x: Any) -> GroupTile:
        return group.load(self.matrix(x), self.row, self.col, self.tiling.shape, clip=True)

    def across(self, vector: Any) -> GroupTile:
        """Its part of a number for each column."""
        return group.load(vector, 0, self.col, (1, self.tiling.shape[1]), clip=True, lasting=True)

    def down(self, x: Any, col: Index = 0) -> GroupTile:
        """Its part of a number for each row."""
        return group.load(self.matrix(x), self.row, col, (self.tiling.shape[0], 1))

    def store(self, out: Any, x: GroupTile) -> None:
        tile.store(self.matrix(out), self.row, self.col, x, self.tiling.hints)

    def note(self, out: Any, x: GroupTile) -> None:
        """Stores a number for each row, in the part's column."""
        tile.store(self.matrix(out), self.row, self.part, x)

    def prefetch_next(self, x: Any) -> None:
        if ahead := self.tiling.ahead * self.tiling.shape[0]:
            group.prefetch(self.matrix(x), self.row + ahead, self.col, self.tiling.shape)


class Parts:
    """A dataclass whose fields reach a kernel as arguments of their own do."""

    def taken_apart(self) -> tuple[type, list[Any]]:
        return type(self), list(vars(self).values())


class Layer(Parts):
    """Its first fields are the matrices that it reads."""

    reads: ClassVar[int] = 1
    notes: ClassVar[int] = 1
    held: ClassVar[int] = 1  # tiles that it keeps in registers

    inputs = property(lambda self: list(vars(self).values())[: self.reads])
    dtype = property(lambda self: sum_type(*(x for x in vars(self).values() if hasattr(x, "shape"))))
    length = property(lambda self: tile.scalar(self.inputs[0].shape[-1], self.dtype), doc="Of a whole row.")
    totals = property(lambda _: (), doc="Matrices with a row for each work-group's sums of what `write` returns.")

    def terms(self, block: Block) -> list[Any]:
        """The tiles that `summary` and `write` work on."""
        return [block.load(x).astype(self.dtype) for x in self.inputs]

    def summary(self, block: Block, *terms: Any) -> Notes:
        raise NotImplementedError

    def merged(self, *notes: Any) -> Notes:
        """Those of a longer part, from tiles with a column for each of its own."""
        return [tile.reduce(x, "sum", 1) for x in notes]

    def write(self, block: Block, notes: Notes, *terms: Any) -> Any:
        raise NotImplementedError


def _tops(rows: Index, share: Index, tiling: Tiling) -> Any:
    first = tiling.place[0] * (share if tiling.is_looped else tiling.shape[0])
    return (
        tile.at_least_once(first, tile.minimum(first + share, rows), tiling.shape[0]) if tiling.is_looped else [first]
    )


@tile.kernel(streams=True)
def summarise(layer: Layer, earlier: Any, notes: Any, share: int, tiling: Tiling) -> None:
    """The notes of each part of the layer's rows or, where there are `earlier` notes, of each part of those."""
    for row in _tops(notes.shape[-2], share, tiling):
        block = Block(row, tiling.place[1], tiling)
        if earlier is None:
            found = layer.summary(block, *layer.terms(block))
        else:
            found = layer.merged(*(block.load(earlier[place]) for place in range(layer.notes)))
        for place, x in enumerate(found):
            block.note(notes[place], x)


def _written(layer: Layer, block: Block, notes: Any) -> Any:
    terms = layer.terms(block)
    if notes is None:
        found = layer.summary(block, *terms)
    else:
        parts = Block(block.row, 0, Tiling((block.tiling.shape[0], block.tiling.most_parts)))
        found = [parts.load(notes[place]) for place in range(layer.notes)]
        found = layer.merged(*found) if block.tiling.most_parts > 1 else found
    for x in layer.inputs:
        block.prefetch_next(x)
    return layer.write(block, found, *terms) or ()


@tile.kernel(streams=True)
def finish(layer: Layer, notes: Any, share: int, tiling: Tiling) -> None:
    group.schedule(resident=tiling.resident)
    part = 0 if notes is None else tiling.place[1]
    sums = [group.fold(group.zeros(tiling.shape, layer.dtype), "sum", 0) for _ in layer.totals]
    for row in _tops(layer.inputs[0].shape[-2], share, tiling):
        added = _written(layer, Block(row, part, tiling), notes)
        sums = [total + group.fold(x, "sum", 0) for total, x in zip(sums, added, strict=True)]
    for out, total in zip(layer.totals, sums, strict=True):
        tile.store(out, tiling.place[0], part * tiling.shape[1], tile.reduce(total, "sum", 0))


@dataclass(frozen=True)
class Reduction(Parts):
    x: Any
    out: Any  # has a row for each work-group's share of the rows


_COMBINED = {"sum": lambda x, y: x + y, "prod": lambda x, y: x * y, "min": tile.minimum, "max": tile.maximum}
_IGNORED = {"sum": 0, "prod": 1, "min": float("inf"), "max": float("-inf")}


@tile.kernel(streams=True)
def reduce_columns(jobs: list[Reduction], share: int, op: tile.Constant, tiling: Tiling) -> None:
    """The matrices have one shape."""
    dtype = sum_type(*(job.x for job in jobs))
    totals = [group.fold(group.full(tiling.shape, _IGNORED[op], dtype), op, 0) for _ in jobs]
    for row in _tops(jobs[0].x.shape[0], share, tiling):
        block = Block(row, tiling.place[1], tiling)
        terms = [group.fold(block.load(job.x).astype(dtype), op, 0) for job in jobs]
        totals = list(map(_COMBINED[op], totals, terms))
    for job, total in zip(jobs, totals, strict=True):
        tile.store(job.out, tiling.place[0], tiling.place[1] * tiling.shape[1], tile.reduce(total, op, 0))
