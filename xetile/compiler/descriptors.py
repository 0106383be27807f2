"""Where a kernel's data is: pointers, and descriptors of strided matrices."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn, Self

from xetile.base import dtypes
from xetile.base.dtypes import DType
from xetile.compiler.context import DoublesNeededError, emitter
from xetile.compiler.operations import maximum, minimum, where
from xetile.compiler.values import Index, Register, Scalar, as_index, facts_of, scalar

_CHANGED = "the kernel has changed its base, strides or width, which may break a surface rule"
_UNKNOWN: dict[str, Any] = {"blocks": False, "gather_reason": _CHANGED, "alignment": 0, "origin": None}
FAR = 1 << 30  # beyond any surface of a block message


def _pointee(dtype: Any) -> DType:
    """Memory that a user's kernel reads as float64 counts as an array of that type."""
    kind = dtypes.as_dtype(dtype, "dtype")
    if kind == dtypes.float64 and emitter().guarded and emitter().real != kind:
        raise DoublesNeededError
    return kind


@dataclass(frozen=True, eq=False)
class Pointer:
    """The address of an element in global or local memory. Nothing checks what is reached through it."""

    dtype: DType
    register: Register
    stored: tuple[Scalar, Scalar] | None = None  # code and size of the type in memory, where only a launch tells it
    count: int = 0  # of the elements from here on, where that is known
    read_only: bool = False
    bare: bool = False  # it was made from an address, and belongs to no array of the launch

    def __repr__(self) -> str:
        return f"<a pointer to {self.dtype}>"

    @classmethod
    def at_address(cls, address: Scalar, dtype: DType) -> "Pointer":
        """The way to reach another allocation. A pointer plus a distance may become a 32-bit access to its own."""
        dtype = _pointee(dtype)
        return cls(dtype, emitter().pointer_to(scalar(address, dtypes.int64).register, dtype), bare=True)

    @property
    def is_local(self) -> bool:
        return emitter().is_local(self.register)

    def __add__(self, elements: Index) -> "Pointer":
        step = scalar(as_index(elements, "a pointer's step"), dtypes.int64)
        return replace(self, register=emitter().offset(self, step.register), count=0)

    def view(self, dtype: Any) -> "Pointer":
        """The same address, as another type's."""
        dtype = _pointee(dtype)
        count = self.count * self.dtype.itemsize // dtype.itemsize
        return Pointer(dtype, emitter().retype(self.register, dtype), None, count, self.read_only, self.bare)


def is_constant(x: Any, value: int) -> bool:
    return type(x) is int and x == value


def fix_first(extent: Index, index: Index) -> tuple[Index, Any]:
    """An index that is safe to use on an axis, and whether it is the one that was asked for."""
    if isinstance(index, tuple | slice):
        raise TypeError("only the axes in front of the last two can be indexed; give a row and a column to tile.load")
    return maximum(minimum(as_index(index, "an index"), extent - 1), 0), (index >= 0) & (index < extent)


class Origin(NamedTuple):
    """Which of an argument's matrices a descriptor is, so that a copy engine can be given a map of that argument."""

    name: str
    is_turned: bool  # it is the transpose of a row-major one
    place: tuple[Index, ...] = ()  # along the axes in front that are fixed so far; -1 is outside
    cuts: tuple[bool, bool] = (False, False)  # whether its rows, and its columns, were clipped

    @property
    def T(self) -> "Origin":
        return self._replace(is_turned=not self.is_turned, cuts=self.cuts[::-1])


@dataclass(frozen=True, eq=False)
class Descriptor:
    """A strided matrix in memory, or a batch of them. Outside it a load gives zeros and a store is dropped.

    Strides count elements, and one of 1 is fast only as a constant. An extent of None is never checked. The offsets
    are added to the row and column of each access. With `blocks`, the matrix meets the rules of Xe's block messages.
    """

    base: Pointer
    rows: Index | None
    cols: Index | None
    row_stride: Index
    col_stride: Index = 1
    blocks: bool = False
    row_offset: Index = 0
    col_offset: Index = 0
    batch: tuple[tuple[Index, Index], ...] = ()  # the extent and the stride of each axis in front
    hints: Any = None  # for the accesses that give none
    promotion: int = 0  # bytes of a row that the second-level cache gets beyond those asked for
    whole_words: bool = False  # its strided axis, and each place along it that is loaded from, fill 4-byte words
    gather_reason: str = ""  # the rule that keeps it from `blocks`
    may_be_empty: bool = False  # its strided axis was clipped, perhaps to nothing
    alignment: int = 0  # bytes that divide its address, its strides in memory, and the extent of its contiguous axis
    origin: Origin | None = None

    def __repr__(self) -> str:
        if not isinstance(self.base, Pointer):  # it is not staged yet, and this is a part of the kernel's key
            return f"{type(self).__name__}({vars(self)})"
        layout = "row-major" if self.row_major else "column-major" if self.column_major else "strided"
        return f"<a {layout} descriptor of {self.dtype}, with {len(self.shape)} axes>"

    @property
    def dtype(self) -> DType:
        return self.base.dtype

    @property
    def shape(self) -> tuple[Index, ...]:
        return *(extent for extent, _ in self.batch), self.rows, self.cols

    @property
    def row_major(self) -> bool:
        return is_constant(self.col_stride, 1) and self.base.stored is None

    @property
    def column_major(self) -> bool:
        return not self.row_major and self.T.row_major

    @property
    def T(self) -> Self:
        """With rows and columns exchanged."""
        strides = {
            "row_stride": self.col_stride,
            "col_stride": self.row_stride,
            "origin": self.origin and self.origin.T,
        }
        return replace(
            self, rows=self.cols, cols=self.rows, row_offset=self.col_offset, col_offset=self.row_offset, **strides
        )

    def run_at(self, start: Index) -> int:
        """From this place on the contiguous axis, offset included, runs of so many are aligned and cross no edge."""
        return math.gcd(max(1, self.alignment // self.dtype.itemsize), facts_of(start).multiple)

    def __iter__(self) -> NoReturn:
        raise TypeError("a batch's length is known only at run time; write `for i in range(x.shape[0])`")

    def __getitem__(self, index: Any) -> Self:
        """One of the batch. Beyond the batch, the matrix is empty."""
        matrix = self
        for item in index if isinstance(index, tuple) else (index,):
            if not matrix.batch:
                raise TypeError("a matrix has no further axis to index; give a row and a column to tile.load")
            (extent, stride), *rest = matrix.batch
            safe, inside = fix_first(extent, item)
            matrix = replace(matrix, base=matrix.base + scalar(safe, dtypes.int64) * stride, batch=tuple(rest))
            if origin := matrix.origin:
                place = where(inside, where(stride == 0, 0, safe), -1)
                matrix = replace(matrix, origin=origin._replace(place=(*origin.place, place)))
            if matrix.blocks:  # such a surface cannot be empty
                matrix = replace(matrix, row_offset=where(inside, matrix.row_offset, FAR))
            else:
                matrix = replace(matrix, rows=where(inside, matrix.rows, 0))
        return matrix

    def set_base(self, base: Pointer) -> Self:
        return replace(self, base=base, **_UNKNOWN)

    def set_shape(self, rows: Index | None, cols: Index | None) -> Self:
        length, size = rows if self.column_major else cols, self.dtype.itemsize
        is_kept = length is None or length is (self.rows if self.column_major else self.cols)
        alignment = self.alignment if is_kept else math.gcd(self.alignment or size, facts_of(length).multiple * size)
        facts: dict[str, Any] = _UNKNOWN | {"alignment": alignment}
        return replace(self, rows=rows, cols=cols, whole_words=False, **facts)

    def clipped(self, rows: Index | None, cols: Index | None) -> Self:
        """Without what lies from this row and this column on. None leaves an axis as it is."""
        ends = ((rows, self.row_offset, self.rows), (cols, self.col_offset, self.cols))
        rows, cols = (
            own if end is None else end + at if own is None else minimum(own, end + at) for end, at, own in ends
        )
        if rows is self.rows and cols is self.cols:
            return self
        origin = self.origin
        if origin:
            origin = origin._replace(
                cuts=(origin.cuts[0] or rows is not self.rows, origin.cuts[1] or cols is not self.cols)
            )
        if self.blocks and (cols is self.cols if self.row_major else rows is self.rows) and emitter().target.block_2d:
            return replace(self, rows=rows, cols=cols, whole_words=False, may_be_empty=True)
        return replace(self.set_shape(rows, cols), origin=origin)

    def set_strides(self, row_stride: Index, col_stride: Index = 1) -> Self:
        return replace(self, row_stride=row_stride, col_stride=col_stride, **_UNKNOWN)

    def set_offset(self, row: Index, col: Index) -> Self:
        return replace(self, row_offset=as_index(row, "row"), col_offset=as_index(col, "col"))

    def advance(self, rows: Index, cols: Index) -> Self:
        """With the offsets moved on. A loop may carry the result to its next trip."""
        return self.set_offset(self.row_offset + rows, self.col_offset + cols)
