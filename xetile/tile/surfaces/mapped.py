"""A view inside a kernel: a surface, a loader and a writer whose addresses come from the view's map.

The CPU moves a whole register at a time wherever the map keeps its elements together, and finds out at run time where
that is. Elsewhere, and on a GPU, each element has an address of its own.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

from xetile.base import dtypes
from xetile.base.dtypes import DType
from xetile.compiler.context import emitter, target
from xetile.compiler.descriptors import Descriptor, Pointer, fix_first
from xetile.compiler.hints import Hints, checked_hints
from xetile.compiler.operations import indices, maximum, minimum, where
from xetile.compiler.staging import function
from xetile.compiler.values import Index, Shape, Tile, full, scalar
from xetile.compiler.windows import Window
from xetile.core import Buffer, Runs, Size
from xetile.layout.maps import IndexMap
from xetile.layout.views import TensorView
from xetile.tile.elements import atomic_scatter, gather, scatter
from xetile.tile.products import from_vnni
from xetile.tile.shaping import concatenate_columns, concatenate_rows
from xetile.tile.surfaces.indexing import Program, below, program_of

_FLAT = 16  # the least run, along both axes, for which it pays to test a tile for plain strides
_ATOMICS = {
    "atomic_add": {"f": "fadd", "i": "iadd", "u": "iadd"},
    "atomic_max": {"f": "fmax", "i": "smax", "u": "umax"},
}


@function
def _along(starts: list[tuple[Pointer, Any]], at: Index, length: Index, share: int, visit: Any) -> None:
    """Visits the registers of one run in each row. A lane holds `share` elements."""
    width, dtype = target().width, starts[0][0].dtype
    for done in range(0, length, share * width):
        shift = minimum(done, length - share * width)
        runs = [((start + shift).view(dtypes.int32 if share > 1 else dtype), valid) for start, valid in starts]
        x = emitter().load_runs(runs, width)
        visit(at + shift, from_vnni(x.T, dtype).T if share > 1 else x)


@dataclass(frozen=True)
class Mapped:
    base: Any
    program: Program
    lengths: tuple[Index, ...]
    along: int | None  # the axis, -1 or -2, that has runs of neighbouring elements
    flat: bool  # most tiles are plain strided ones
    operation: str = "set"
    hints: Any = None
    index: tuple[Index, ...] = ()  # along the axes in front, as far as they are fixed
    cut: tuple[Index | None, Index | None] = None, None
    turned: bool = False  # rows and columns are exchanged
    runs: Runs | None = None  # for a main loop that stages it

    @classmethod
    def of(
        cls, base: Buffer | Pointer, index: IndexMap, operation: str = "set", hints: Any = None, atoms: int = 0
    ) -> Self:
        """With a Pointer, the map's numbers are compiled in. `atoms` is as for `program_of`."""
        if (rank := len(index.lengths)) < 2:
            index = index.regrouped([[]] * (2 - rank) + [[(0, length)] for length in index.lengths])
        name, number = (base.name, Size) if isinstance(base, Buffer) else ("the view", int)
        program = program_of(index, name, isinstance(base, Buffer), atoms)
        along = next((axis for axis in (-1, -2) if index.typical_stride(len(index.lengths) + axis) == 1), None)
        lengths, along = tuple(map(number, index.lengths)), None if atoms else along
        return cls(base, program, lengths, along, index.is_flat(_FLAT), operation, hints)

    @classmethod
    def of_view(cls, view: TensorView) -> Self:
        if not isinstance(view.buffer, Pointer) or view.descriptor._map.tables:
            raise TypeError("a view of an array, or one with an indexing transform, must be an argument of the kernel")
        return cls.of(view.buffer, view.descriptor._map, view.operation.name, view.coherence)

    @property
    def dtype(self) -> DType:
        dtype: DType = self.base.dtype
        return dtype

    @property
    def shape(self) -> tuple[Index, ...]:
        return *self.lengths[len(self.index) : -2], *self.lengths[-2:][:: -1 if self.turned else 1]

    @property
    def T(self) -> Self:
        return replace(self, turned=not self.turned)

    @property
    def column_major(self) -> bool:
        return self.along == (-1 if self.turned else -2) and target().habits.loads_runs

    def hinted(self, hints: Any) -> Self:
        return self if hints is None else replace(self, hints=hints)

    def at(self, batch: tuple[Index, ...], rows: Index | None, cols: Index | None) -> Self:
        cut = (cols, rows) if self.turned else (rows, cols)
        return replace(self, index=batch[len(batch) + 2 - len(self.lengths) :], cut=cut)

    def clipped(self, rows: Index | None, cols: Index | None) -> Self:
        """Without what lies from this row and this column on. None leaves an axis as it is."""
        ends = zip((-2, -1), (cols, rows) if self.turned else (rows, cols), strict=True)
        rows, cols = (
            self.cut[axis] if end is None else maximum(minimum(self._end(axis), end), 0) for axis, end in ends
        )
        return replace(self, cut=(rows, cols))

    __iter__ = Descriptor.__iter__

    def __getitem__(self, index: Any) -> Self:
        """One of the batch. Beyond the batch, the matrix is empty."""
        view = self
        for item in index if isinstance(index, tuple) else (index,):
            if len(view.shape) == 2:
                raise TypeError("a matrix has no further axis to index; give a row and a column to tile.load")
            safe, inside = fix_first(view.shape[0], item)
            view = replace(view, index=(*view.index, safe), cut=(where(inside, view._end(-2), 0), view.cut[1]))
        return view

    # Addresses

    @property
    def _axes(self) -> tuple[int, int]:
        """Those of the map that a tile's rows and columns follow."""
        return (-1, -2) if self.turned else (-2, -1)

    def _end(self, axis: int) -> Index:
        return self.lengths[axis] if self.cut[axis] is None else self.cut[axis]

    def _slots(self, row: Any, col: Any) -> list[Any]:
        return self.program.slots((*self.index, *((col, row) if self.turned else (row, col))))

    def places(self, row: Index, col: Index, shape: Shape) -> list[tuple[Pointer, Tile, Any]]:
        """For each row: a pointer, offsets from it that are safe to read, and which of them count."""
        (down, across), places = self._axes, []
        j = indices((1, shape[1]))[1] + scalar(col, dtypes.int32)
        columns, inside = maximum(minimum(j, self.lengths[across] - 1), 0), below(j, self._end(across))
        for i in (scalar(row, dtypes.int32) + step for step in range(shape[0])):
            slots = self._slots(maximum(minimum(i, self.lengths[down] - 1), 0), columns)
            (start, spread), valid = self.program.place(slots), self.program.valid(slots)
            if self.program.checks:
                start, spread = 0, where(valid, spread + start, 0)
            offsets = full((1, shape[1]), spread, dtypes.int64)
            places.append((self.base + start, offsets, inside & (below(i, self._end(down)) & valid)))
        return places

    def _runs(self, row: Index, col: Index, shape: Shape) -> tuple[list[tuple[Pointer, Any]], Any]:
        """Where each row starts and whether it is valid; and whether every row lies together."""
        (down, across), starts = self._axes, []
        whole = (scalar(col) >= 0) & (col + shape[1] <= self._end(across))
        for i in (row + step for step in range(shape[0])):
            slots = self._slots(i, col)
            whole &= self.program.continues(slots, len(self.lengths) + across, shape[1] - 1)
            starts.append(
                (self.base + self.program.place(slots)[0], below(i, self._end(down)) & self.program.valid(slots))
            )
        return starts, whole

    def _window(self, row: Index, col: Index, shape: Shape, hints: Hints) -> tuple[Window, Any]:
        """The tile as a strided one, and whether it is that."""
        slots, plain = self._slots(row, col), True
        for axis, at, size in zip(self._axes, (row, col), shape, strict=True):
            inside = (scalar(at) >= 0) & (at + size <= self._end(axis))
            plain &= inside & self.program.continues(slots, len(self.lengths) + axis, size - 1)
        start, pitch = self.program.place(slots)[0], self.program.offset.step(len(self.lengths) + self._axes[0])
        return Window(
            Descriptor(self.base + start, None, None, pitch), 0, 0, shape, hints, emitter().load_point()
        ), plain

    @property
    def _in_runs(self) -> bool:
        return self.along == self._axes[1] and target().habits.loads_runs

    # Accesses

    def _gather(self, row: Index, col: Index, shape: Shape) -> Tile:
        rows = (
            (gather(start, offsets, hints=self.hints), valid) for start, offsets, valid in self.places(row, col, shape)
        )
        return concatenate_rows([where(valid, x, scalar(0, self.dtype)) for x, valid in rows])

    def load_runs(self, terms: list[tuple[Any, Any]], valid: Any, count: int) -> Tile:
        slots = self._slots(*map(sum, zip(*terms, strict=True)))
        near, valid = self.runs is not None and self.runs.near, valid & self.program.valid(slots)
        offsets = self.program.near_place(slots) if near else operator.add(*self.program.place(slots))
        offsets = where(valid, offsets, 0) if self.program.checks else offsets
        return emitter().gather_runs(self.base, full((1, target().width), offsets, dtypes.int64), valid, count)

    def _scatter(self, row: Index, col: Index, x: Tile) -> None:
        for step, place in enumerate(self.places(row, col, x.shape)):
            if self.operation in _ATOMICS:
                op = _ATOMICS[self.operation]["f" if dtypes.is_float(self.dtype) else self.dtype.kind]
                atomic_scatter(op, *place, x[step], hints=self.hints)
            else:
                scatter(*place, x[step], self.hints)

    @function
    def _load_register(self, row: Index, col: Index, shape: Shape) -> Tile:
        starts, whole = self._runs(row, col, shape)
        if whole:
            x = emitter().load_runs(starts, shape[1])
        else:
            x = self._gather(row, col, shape)
        return x

    @function
    def _store_register(self, row: Index, col: Index, x: Tile) -> None:
        starts, whole = self._runs(row, col, x.shape)
        if whole:
            emitter().store_runs(starts, x, checked_hints("store", self.hints))
        else:
            self._scatter(row, col, x)

    def _load_registers(self, row: Index, col: Index, shape: Shape) -> Tile:
        lefts, width = range(0, shape[1], target().width), target().width
        parts = [self._load_register(row, col + left, (shape[0], min(width, shape[1] - left))) for left in lefts]
        return concatenate_columns(parts)

    def _store_registers(self, row: Index, col: Index, x: Tile) -> None:
        for left in range(0, x.shape[1], target().width):
            self._store_register(row, col + left, x[:, left : left + target().width])

    @function
    def load(self, row: Index, col: Index, shape: Shape) -> Tile:
        if self.column_major:
            return self.T.load(col, row, (shape[1], shape[0])).T
        if not self._in_runs:
            return self._gather(row, col, shape)
        window, plain = self._window(row, col, shape, checked_hints("load", self.hints))
        if self.flat and plain:
            x = emitter().load(window)
        else:
            x = self._load_registers(row, col, shape)
        return x

    @function
    def store(self, row: Index, col: Index, x: Tile) -> None:
        if self.column_major:
            return self.T.store(col, row, x.T)
        if self.operation == "add":
            x = x + replace(self, hints=None).load(row, col, x.shape)
        if not self._in_runs or self.operation in _ATOMICS:
            return self._scatter(row, col, x.astype(self.dtype))
        x = emitter().settle(x.astype(self.dtype))
        window, plain = self._window(row, col, x.shape, checked_hints("store", self.hints))
        if self.flat and plain:
            emitter().store(window, x)
            emitter().memory_changed()
        else:
            self._store_registers(row, col, x)
        return None

    @property
    def has_runs(self) -> bool:
        """Whether `follow_runs` applies."""
        return self._in_runs and self.program.counts_along(len(self.lengths) + self._axes[1])

    @function
    def follow_runs(
        self, row: Index, height: int, col: Index, end: Index, share: int, visit: Callable[[Index, Tile], None]
    ) -> None:
        """Calls `visit(col, tile)` for registers that cover the columns up to `end`. They may overlap.

        Addresses are worked out once for each run, and a run's last register ends with it, so few need a gather.
        Where a run is long enough, `share` elements move in each lane, as one word.
        """
        width, across = target().width, self._axes[1]
        at, end = scalar(col, dtypes.int32), scalar(minimum(end, self._end(across)), dtypes.int32)
        while at < end:
            starts, length = self._runs(row, at, (height, 1))[0], end - at
            for step in range(height):
                length = self.program.run_length(self._slots(row + step, at), len(self.lengths) + across, length)
            if length < width:
                visit(at, self._gather(row, at, (height, width)))
            elif share > 1 and length >= share * width:
                _along(starts, at, length, share, visit)
            else:
                _along(starts, at, length, 1, visit)
            at += maximum(length, width)

    def prefetch(self, row: Index, col: Index, shape: Shape) -> None:
        """Scattered elements are left to the hardware's prefetcher."""
        hints = checked_hints("prefetch", ("cached", "cached"))
        if self.column_major:
            self.T.prefetch(col, row, (shape[1], shape[0]))
        elif self._in_runs and self.flat:
            emitter().prefetch(self._window(row, col, shape, hints)[0])
        elif self._in_runs:
            for left in range(0, shape[1], 64 // self.dtype.itemsize):
                for start, _ in self._runs(row, col + left, shape)[0]:
                    emitter().prefetch(Window(Descriptor(start, None, None, 0), 0, 0, (1, 1), hints))
