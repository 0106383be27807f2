"""The layout for a GPU's work on rows: each lane holds runs of neighbours, which it moves in one access.

A sub-group's part is then no rectangle. Its tile is only a list of registers, which element-wise operations can use.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

from xetile import tile
from xetile.base import dtypes
from xetile.compiler.context import emitter
from xetile.compiler.hints import checked_hints
from xetile.compiler.values import Register, facts_of, indices_of_lanes, scalar
from xetile.core import cdiv
from xetile.hardware.enums import reduce_op
from xetile.tile import Descriptor, Index, Pointer, Scalar, Shape, Tile
from xetile.tile.shaping import combiner, exchange_columns, in_pairs
from xetile.tile.surfaces.indexing import below

WIDEST = 16  # bytes of a lane's access


@dataclass(frozen=True)
class Spread:
    """How one axis is dealt out: a run to each lane of each sub-group, and then again."""

    count: int = 1  # sub-groups
    period: int = 1
    lanes: int = 1
    lane_period: int = 1
    run: int = 1

    @property
    def member(self) -> Index:
        return 0 if self.count == 1 else emitter().group.member() // self.period % self.count

    @property
    def lane(self) -> Index:
        """A scalar that differs between the lanes."""
        own = Scalar(dtypes.int32, indices_of_lanes()(0, 0))
        return 0 if self.lanes == 1 else own // self.lane_period % self.lanes

    @property
    def round(self) -> int:
        return self.count * self.lanes * self.run

    def registers(self, size: int) -> int:
        return 1 if size == 1 else cdiv(size, self.round) * self.run

    def places(self, size: int) -> tuple[Index, list[int]]:
        """Of the lane's first element, and of each of its registers beyond that."""
        first = 0 if size == 1 else (self.member * self.lanes + self.lane) * self.run
        return first, [at // self.run * self.round + at % self.run for at in range(self.registers(size))]


@dataclass(frozen=True)
class LaneRuns:
    rows: Spread
    cols: Spread
    turned: bool = False

    key = property(lambda self: self)
    members = property(lambda self: self.rows.count * self.cols.count)

    @property
    def T(self) -> Self:
        return replace(self, rows=self.cols, cols=self.rows, turned=not self.turned)

    def split(self, axis: int) -> Spread:
        return self.cols if axis else self.rows

    def unsplit(self, axis: int) -> Self:
        whole = replace(self.split(axis), count=1, run=1)
        return replace(self, cols=whole) if axis else replace(self, rows=whole)

    def local_shape(self, shape: Shape) -> Shape:
        if self.turned:
            return self.T.local_shape(shape[::-1])
        return self.rows.registers(shape[0]), 1 if shape[1] == 1 else self.cols.registers(
            shape[1]
        ) * tile.target().width

    def is_padded(self, shape: Shape, axis: int) -> bool:
        return shape[axis] > 1 and shape[axis] % self.split(axis).round > 0

    def pieces(self, shape: Shape, most: Shape) -> Iterator[Self]:
        yield self

    def sliced(self, whole: Shape, rows: range, cols: range) -> None:
        return None

    def within(self, local: Tile, shape: Shape, share: Any) -> Tile | None:
        if not isinstance(share, LaneRuns) or share.turned != self.turned:
            return None
        return local if all(shape[axis] == 1 or share.split(axis) == self.split(axis) for axis in (0, 1)) else None

    def indices(self, shape: Shape) -> tuple[Tile, Tile]:
        if self.turned:
            j, i = self.T.indices(shape[::-1])
            return i, j
        (top, down), (left, across) = self.rows.places(shape[0]), self.cols.places(shape[1])
        height, width = self.local_shape(shape)
        i = Tile((height, 1), dtypes.int32, lambda row, _: scalar(top + down[row]).register)
        return i, Tile((1, width), dtypes.int32, lambda _, block: scalar(left + across[block]).register)

    def is_below(self, shape: Shape, axis: int, end: Index) -> Any:
        """Where `end` cuts no run, one comparison serves all of a run's registers."""
        run, places = math.gcd(self.split(axis).run, facts_of(end).multiple), self.indices(shape)[axis]
        if run > 1 and axis != self.turned:
            return Tile(places.shape, places.dtype, lambda row, block: places(row, block - block % run)) < end
        return places < end

    def _accesses(
        self, surface: Descriptor, row: Index, col: Index, shape: Shape
    ) -> Iterator[tuple[int, range, Pointer, Any]]:
        """Each has its registers, as a row and some blocks, and then its address and whether it is inside."""
        row, col, size = row + surface.row_offset, col + surface.col_offset, surface.dtype.itemsize
        count = math.gcd(self.cols.run, shape[1], WIDEST // size, surface.run_at(col)) if surface.row_major else 1

        def axis(number: int, start: Index, stride: Index, step: int) -> list[tuple[Any, Any]]:
            (first, steps), extent = self.split(number).places(shape[number]), surface.shape[number]
            offset, found = scalar(start + first, dtypes.int64) * stride, []
            for further in steps[::step]:
                is_inside = extent is None or below(start + first + further, tile.maximum(extent, 0))
                if (
                    shape[number] > 1
                    and further - further % self.split(number).round + self.split(number).round > shape[number]
                ):
                    is_inside = is_inside & (first + further < shape[number])
                found.append((offset + scalar(further, dtypes.int64) * stride, is_inside))
            return found

        rows, cols = axis(0, row, surface.row_stride, 1), axis(1, col, surface.col_stride, count)
        for (i, (down, in_rows)), (j, (across, in_columns)) in itertools.product(enumerate(rows), enumerate(cols)):
            yield i, range(j * count, (j + 1) * count), surface.base + down + across, in_rows & in_columns

    def load(self, source: Any, row: Index, col: Index, shape: Shape, hints: Any = None) -> Tile:
        """Each run is read where it is first used."""
        if self.turned:
            return self.T.load(source.T, col, row, shape[::-1], hints)
        emit: Any = emitter()
        checked, memo = checked_hints("load", hints or source.hints), dict[Any, Any]()
        runs: dict[tuple[int, int], Any] = {
            (i, block): (blocks, *rest)
            for i, blocks, *rest in self._accesses(source, row, col, shape)
            for block in blocks
        }

        def register(i: int, block: int) -> Register:
            blocks, pointer, is_inside = runs[i, block]
            wanted = scalar(is_inside).register
            run = emit.once(
                memo, (i, blocks), lambda: emit.load_run(source.base, pointer, wanted, len(blocks), checked)
            )
            return run[block - blocks.start]

        return Tile(self.local_shape(shape), source.dtype, register)

    def store(self, out: Any, row: Index, col: Index, shape: Shape, x: Tile, hints: Any = None) -> None:
        if self.turned:
            return self.T.store(out.T, col, row, shape[::-1], x, hints)
        emit: Any = emitter()
        x, checked, is_owner = x.astype(out.dtype), checked_hints("store", hints or out.hints), True
        for split in (self.split(axis) for axis in (0, 1) if shape[axis] == 1):
            is_owner = is_owner & (split.member == 0) & (split.lane == 0)
        for i, blocks, pointer, is_inside in self._accesses(out, row, col, shape):
            emit.store_run(pointer, scalar(is_inside & is_owner).register, [x(i, block) for block in blocks], checked)
        emit.memory_changed()
        return None

    def fold(self, x: Tile, op: reduce_op, axis: int, skip_nan: bool) -> Tile:
        if not axis ^ self.turned:
            return tile.reduce(x, op, 0, skip_nan)

        def column(block: int) -> Tile:
            return Tile((x.shape[0], 1), x.dtype, lambda row, _: x(row, block))

        return in_pairs(combiner(op, x.dtype, skip_nan), list(map(column, range(x.blocks))))

    def finish(self, x: Tile, op: reduce_op, axis: int, skip_nan: bool) -> Tile:
        split, combine = self.split(axis), combiner(op, x.dtype, skip_nan)
        for bit in range(split.lanes.bit_length() - 1):
            x = combine(x, exchange_columns(x, split.lane_period << bit))
        return x
