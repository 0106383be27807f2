"""The GPUs' main loop: a pipeline of two loaders, a work-group's `mma`, and a writer."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from xetile import group, tile
from xetile.group import GroupTile
from xetile.tile import Index, Shape, Tile

if TYPE_CHECKING:
    from xetile.base.dtypes import DType
    from xetile.group.operands import Loader, Writer
    from xetile.group.work import Visitor, Work

_BAND = 8  # rows of sums that move at once


@dataclass(frozen=True)
class Operand:
    """One matrix of a loader's batch, cut to `shape`."""

    checked: Any
    inside: Any  # the same with no edges
    shape: tuple[Index, Index]
    dtype: DType
    is_inside: bool = False

    @classmethod
    def of(cls, source: Loader, work: Work, rows: Index, cols: Index, sums: DType) -> Any:
        if hasattr(source, "plain"):
            return source.plain
        dtype = sums if sums.kind == "i" and source.dtype.kind not in "biu" else source.dtype  # after an unsafe cast
        return cls(source.at(work.batch, rows, cols), source.at(work.batch, None, None), (rows, cols), dtype)

    def __getattr__(self, name: str) -> Any:
        if name == "T":
            raise AttributeError(name)
        return getattr(self.checked, name)

    def unchecked(self) -> Operand:
        return replace(self, is_inside=True)

    def load(self, row: Index, col: Index, shape: Shape) -> Any:
        return (self.inside if self.is_inside else self.checked).load(row, col, shape).astype(self.dtype)


@dataclass(frozen=True)
class _Scales:
    """A loader of the scales that quantised weights have in a row."""

    groups: Any
    dtype = np.dtype("float32")

    def load(self, row: Index, col: Index, shape: Shape) -> Any:
        return self.groups.load(row, col, shape[1])


@dataclass(frozen=True)
class _Pieces:
    """A writer that hands a sub-group's tile on a few columns at a time, unless it lies below the block."""

    out: Writer
    end: Index
    width: int

    @tile.function
    def store(self, row: Index, col: Index, x: Tile) -> None:
        if row < self.end:
            for left in range(0, x.shape[1], self.width):
                self.out.store(row, col + left, x[:, left : left + self.width])


@dataclass(frozen=True)
class _Visits:
    """A writer that only tells where a sub-group's tile lies, a band at a time."""

    visit: Visitor
    end: Index
    most: Shape

    @tile.function
    def store(self, row: Index, col: Index, x: Tile) -> None:
        band = math.gcd(x.shape[0], self.most[0])
        for top in range(row, tile.minimum(row + x.shape[0], self.end), band):
            for left in range(0, x.shape[1], self.most[1]):
                self.visit(top, col + left, (band, min(self.most[1], x.shape[1] - left)))


@dataclass(frozen=True)
class _Slices:
    """A writer for teams with a slice of K each. The first adds the others' sums in order, a band at a time."""

    out: Writer
    members: int
    slices: int

    @tile.function
    def store(self, row: Index, col: Index, x: Tile) -> None:
        me, others = tile.sub_group_id(), (self.slices - 1) * self.members
        bands = tile.Descriptor(tile.local_memory(others * _BAND * x.shape[1], x.dtype), None, None, x.shape[1])
        for top in range(0, x.shape[0], _BAND):
            band = x[top : top + _BAND]
            if me >= self.members:
                tile.store(bands, (me - self.members) * _BAND, 0, band)
            tile.barrier()
            if me < self.members:
                for other in range(me, others, self.members):
                    band += tile.load(bands, other * _BAND, 0, band.shape)
                self.out.store(row + top, col, band)
            tile.barrier()


@dataclass(frozen=True)
class _Inputs:
    """Of a writer's epilogue, for a prefetch."""

    out: Any

    def prefetch(self, row: Index, col: Index, shape: Shape) -> None:
        self.out.prefetch_inputs(row, col, shape)


@dataclass(frozen=True)
class GroupLoop:
    shape: Shape  # of the work-group's tile
    layout: group.Layout | None
    step: int
    dtype: DType  # of the sums
    engine: str
    stages: int | None = None
    repeats: tuple[bool, bool] = (False, False)  # whether a block may have more rows than the tile, and more columns
    run: int = 0  # of K, that is summed from zero
    sync: int = 0  # steps between barriers, which keep the team on the same cache lines
    staged: tuple[bool | None, bool | None] = (False, False)  # whether A and B go through local memory
    slices: int = 1  # local slices of K, each with a team of its own
    unchecked: tuple[bool, bool] = (False, False)  # whether A and B are faster where they are known to be inside
    edge_step: int = 0  # where they then are not: gathers need registers for their addresses
    chunk: int = 0  # columns that go to the writer at once; 0 for all
    partners: int = 1  # consecutive work-groups that share a block, one below another
    schedule: tuple[bool, int, int] | None = None  # for `group.schedule`

    stays_inside = property(lambda self: not any(self.repeats))

    @property
    def members(self) -> int:
        assert self.layout is not None
        return math.prod(self.layout.team) * self.partners

    def member(self) -> Index:
        return tile.sub_group_id() + (0 if self.partners == 1 else self._rank() * (self.members // self.partners))

    def _rank(self) -> Index:
        return 0 if self.partners == 1 else tile.group_id() % self.partners

    def _zeros(self) -> GroupTile:
        return group.zeros(self.shape, self.dtype, self.layout)

    def _pipeline(self, a: Operand, b: Operand, row: Index, col: Index, start: Index, stop: Index) -> Any:
        left = group.along(a, row, (self.shape[0], self.step), fill=False, staged=self.staged[0])
        right = group.down(b, col, (self.step, self.shape[1]), fill=False, staged=self.staged[1])
        return group.pipeline(start, stop, left, right, stages=self.stages, sync=self.sync)

    @tile.function
    def _add(self, a: Operand, b: Operand, row: Index, col: Index, start: Index, length: Index, sums: GroupTile) -> Any:
        """All of the work-group has the same `length`, and so meets at the same barriers. A spare step adds zeros."""
        if self.run > self.step:
            for done in tile.at_least_once(0, length, self.run):
                part = tile.minimum(self.run, length - done)
                sums += replace(self, run=0)._add(a, b, row, col, start + done, part, self._zeros())
            return sums
        scales = getattr(b, "stage_scales", None)
        for k, left, right in self._pipeline(a, b, row, col, start, start + length):
            if not self.run:
                sums = tile.mma(left, right, sums, self.engine)
            elif scales is None:
                sums += tile.mma(left, right, self._zeros(), self.engine)
            else:
                scale = group.hold(group.load(_Scales(scales), k, col, (1, self.shape[1])))
                sums = tile.multiply_add(tile.mma(left, right, self._zeros(), self.engine), scale, sums)
        return sums

    @tile.function
    def _product(self, a: Operand, b: Operand, work: Work, row: Index, col: Index) -> Any:
        sums = self._zeros()
        if not any(self.unchecked):
            return self._add(a, b, row, col, work.k, work.longest, sums)
        has_rows = not self.unchecked[0] or row + self.shape[0] <= work.extents[0]
        has_cols = not self.unchecked[1] or col + self.shape[1] <= work.extents[1]
        inside = tile.where(has_rows & has_cols, tile.maximum(work.shortest, 0) // self.step * self.step, 0)
        left, right = (x.unchecked() if is_faster else x for x, is_faster in zip((a, b), self.unchecked, strict=True))
        if inside > 0:
            sums = self._add(left, right, row, col, work.k, inside, sums)
        return replace(self, step=self.edge_step)._add(a, b, row, col, work.k + inside, work.longest - inside, sums)

    @tile.function
    def _each_tile(self, work: Work, visit: Callable[[Index, Index], None]) -> None:
        """A block may be larger than the registers can hold."""
        height, width = self.shape
        for top in (
            tile.at_least_once(work.row, work.row_end, height * self.partners) if self.repeats[0] else [work.row]
        ):
            for col in tile.at_least_once(work.col, work.col_end, width) if self.repeats[1] else [work.col]:
                visit(top + self._rank() * height, col)

    def multiply(self, a: Loader, b: Loader, work: Work, out: Writer) -> None:
        if self.schedule:
            group.schedule(*self.schedule)
        left = Operand.of(a, work, work.extents[0], work.k_end, self.dtype)
        right = Operand.of(b, work, work.k_end, work.extents[1], self.dtype)
        writer: Any = _Pieces(out, work.row_end, self.chunk) if self.chunk else out
        writer = _Slices(writer, self.members, self.slices) if self.slices > 1 else writer

        def visit(row: Index, col: Index) -> None:
            if self.schedule and hasattr(out, "prefetch_inputs"):
                group.prefetch(_Inputs(out), row, col, self.shape, self.layout)
            tile.store(writer, row, col, self._product(left, right, work, row, col))

        self._each_tile(work, visit)

    def sweep(self, work: Work, visit: Visitor) -> None:
        band = self.layout.band if self.layout and self.layout.band else _BAND
        writer = _Visits(visit, work.row_end, (band, self.chunk or self.shape[1]))
        self._each_tile(work, lambda row, col: tile.store(writer, row, col, self._zeros()))
