"""Pointers and descriptors, and the operations that move tiles through them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from xetile.hardware import dtypes
from xetile.hardware.dtypes import DType
from xetile.tile.context import emitter
from xetile.tile.hints import Hints, checked_hints
from xetile.tile.operations import indices
from xetile.tile.values import Index, Register, Scalar, Shape, Tile, full, scalar


@dataclass(frozen=True, eq=False)
class Pointer:
    """The address of an element in global or local memory."""

    dtype: DType
    register: Register
    stored: tuple[Scalar, Scalar] | None = None  # code and size of the type in memory, where only a launch tells it

    def __add__(self, elements: Index) -> "Pointer":
        return replace(self, register=emitter().offset(self, scalar(elements, dtypes.int64).register))

    def view(self, dtype: DType) -> "Pointer":
        return Pointer(dtype, emitter().retype(self.register, dtype))


@dataclass(frozen=True, eq=False)
class Descriptor:
    """A strided matrix in memory. Outside it a load gives zeros and a store is dropped.

    An extent of None is never checked. A stride of 1 is fast only as a constant. With `blocks`, the caller vouches for
    the rules of Xe's block messages.
    """

    base: Pointer
    rows: Index | None
    cols: Index | None
    row_stride: Index
    col_stride: Index = 1
    blocks: bool = False

    @property
    def row_major(self) -> bool:
        return type(self.col_stride) is int and self.col_stride == 1 and self.base.stored is None

    @property
    def column_major(self) -> bool:
        return not self.row_major and self.T.row_major

    @property
    def T(self) -> "Descriptor":
        return Descriptor(self.base, self.cols, self.rows, self.col_stride, self.row_stride, self.blocks)


@dataclass(frozen=True, eq=False)
class Window:
    """The part of a matrix that one load, store or prefetch covers."""

    surface: Descriptor
    row: Index
    col: Index
    shape: Shape
    hints: Hints
    moment: Any = None  # of a load: where in the kernel it was asked for

    @property
    def dtype(self) -> DType:
        return self.surface.base.dtype

    @property
    def T(self) -> "Window":
        return Window(self.surface.T, self.col, self.row, (self.shape[1], self.shape[0]), self.hints, self.moment)

    def read(self, key: Any, emit: Callable[[], Any]) -> Any:
        """Emits a part of a load when it is first needed, or where it was asked for if memory may have changed."""
        return emitter().read(self.moment, key, emit)


def load(surface: Descriptor, row: Index, col: Index, shape: Shape, hints: Any = None) -> Tile:
    """The tile whose first element is at (row, col). `hints` is a pair of cache hints, for L1 and L2."""
    return emitter().load(Window(surface, row, col, shape, checked_hints("load", hints), emitter().moment()))


def store(surface: Descriptor, row: Index, col: Index, x: Tile, hints: Any = None) -> None:
    """Stores `x`, converted to the surface's type."""
    emitter().store(Window(surface, row, col, x.shape, checked_hints("store", hints)), x.astype(surface.base.dtype))
    emitter().memory_changed()


def prefetch(surface: Descriptor, row: Index, col: Index, shape: Shape, hints: Any = ("cached", "cached")) -> None:
    emitter().prefetch(Window(surface, row, col, shape, checked_hints("prefetch", hints)))


def _spread(offsets: Tile, mask: Tile, *more: Tile) -> list[Tile]:
    """The tiles in one shape, with the mask also hiding the columns that a last register has to spare."""
    tiles = offsets.astype(dtypes.int64), mask, *more
    shape = max(x.shape[0] for x in tiles), max(x.shape[1] for x in tiles)
    return [full(shape, x) for x in (tiles[0], mask & (indices((1, max(2, shape[1])))[1] < shape[1]), *more)]


def gather(base: Pointer, offsets: Tile, mask: Tile) -> Tile:
    """`base[offsets]` where the mask is true, and zero elsewhere."""
    return emitter().gather(base, *_spread(offsets, mask))


def scatter(base: Pointer, offsets: Tile, mask: Tile, x: Tile) -> None:
    """`base[offsets] = x` where the mask is true."""
    emitter().scatter(base, *_spread(offsets, mask, x.astype(base.dtype)))
    emitter().memory_changed()


def local_memory(count: int, dtype: DType) -> Pointer:
    """`count` elements that a work-group's sub-groups share."""
    return Pointer(dtype, emitter().local_memory(count, dtype))
