"""What a dispatch policy hands to a main loop, and the memory that they borrow."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, Self

from xetile import tile
from xetile.base.dtypes import DType
from xetile.core import Buffer, Stride, round_up
from xetile.group.operands import Batch, Loader, Writer
from xetile.tile import Index, Shape

Visitor = Callable[[Index, Index, Shape], None]
Span = tuple[Index, Index]


def counter(x: Index) -> tile.Scalar:
    """At the width at which the target's loops count fastest."""
    return tile.scalar(x, tile.target().habits.counter)


@dataclass(frozen=True)
class Work:
    """A work-group's block of the result, and the part of K that this sub-group sums over."""

    batch: Batch
    extents: tuple[Index, Index]  # of the whole result
    row: Index
    row_end: Index
    col: Index
    col_end: Index
    k: Index
    k_end: Index
    longest: Index  # of the parts of K in the work-group
    shortest: Index
    triangle: int = 0  # as in `Workload`: a loop may leave out what lies above the diagonal

    @classmethod
    def of(
        cls,
        batch: Batch,
        extents: tuple[Index, Index],
        rows: Span,
        cols: Span,
        depth: Span,
        lengths: Span | None = None,
    ) -> Self:
        lengths = lengths or (depth[1] - depth[0],) * 2
        bounds: Any = map(counter, (*rows, *cols, *depth, *lengths))
        return cls(batch, extents, *bounds)


class MainLoop(Protocol):
    @property
    def members(self) -> int:
        """How many sub-groups share a block. Any further ones in the work-group are local slices of K."""

    @property
    def stays_inside(self) -> bool:
        """Whether it stores nothing beyond a block whose sides are multiples of its own."""

    def member(self) -> Index:
        """This sub-group's number, from 0 for those that share the block."""

    def multiply(self, a: Loader, b: Loader, work: Work, out: Writer) -> None:
        """Stores each tile of the block's product once, from the first local slice."""

    def sweep(self, work: Work, visit: Visitor) -> None:
        """Visits tiles that cover what this sub-group stores."""


class Workers(Protocol):
    """How a launch's work-groups come by their pieces of work."""

    @property
    def groups(self) -> int: ...

    @property
    def sub_groups(self) -> int: ...

    def each(self, body: Callable[[Index], None]) -> None:
        """Calls `body(piece)` for each piece that its work-group takes."""


@dataclass(frozen=True)
class Slots:
    """Equal regions of a workspace."""

    base: Any
    stride: Index

    def __getitem__(self, slot: Index) -> tile.Pointer:
        pointer: tile.Pointer = self.base + slot * self.stride
        return pointer

    @property
    def mine(self) -> tile.Pointer:
        return self[tile.group_id()]


class Arena:
    """Lays out the workspaces of one launch, on the host."""

    def __init__(self) -> None:
        self.sizes: dict[str, int] = {}

    def take(self, workspace: str, dtype: DType, count: int, slots: int = 1) -> Slots:
        start, size = self.sizes.get(workspace, 0), round_up(max(count, 1) * dtype.itemsize, 64)
        self.sizes[workspace] = start + size * slots
        return Slots(Buffer(workspace, dtype, start), Stride(size // dtype.itemsize))
