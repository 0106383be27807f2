"""The geometry of an array, apart from its memory."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from xetile.base.dtypes import DType
from xetile.core.arguments import Stride
from xetile.core.integers import round_up
from xetile.layout.maps import IndexMap, Windows

ALIGNMENT = 64
ROW_MAJOR, COL_MAJOR, STRIDED = "row_major", "col_major", "strided"


class View(NamedTuple):
    """One array of a call, as planning sees it. Calls whose views are equal share a launch."""

    name: str  # under which a launch is given the memory
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    misalignment: int = 0  # of the first element, in bytes
    mapping: IndexMap | None = None  # where strides cannot say it all; they then tell only which axes lie together
    operation: str = "set"  # of a write
    hints: Any = None
    conjugate: bool = False
    rounded: DType | None = None  # a narrower type that the elements are read as
    tf32: bool = False  # or they are rounded to tf32
    promotion: int = 0  # the least bytes of a row that a prefetch brings to the second-level cache
    windows: Windows | None = None  # what the matrix is, whichever way it has been turned

    @classmethod
    def dense(cls, name: str, dtype: DType, shape: tuple[int, ...], order: str = "C") -> "View":
        sides = (shape[axis + 1 :] if order == "C" else shape[:axis] for axis in range(len(shape)))
        return cls(name, dtype, shape, tuple(map(math.prod, sides)))

    def mapped(self, index: IndexMap) -> "View":
        strides = tuple(index.typical_stride(axis) for axis in range(len(index.lengths)))
        return self._replace(shape=index.lengths, strides=strides, mapping=index, windows=index.windows or self.windows)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def read_as(self) -> DType:
        return self.dtype if self.rounded is None else self.rounded

    @property
    def map(self) -> IndexMap:
        return self.mapping or IndexMap.strided(self.shape, self.strides)

    def through(self, index: IndexMap) -> "View":
        """The same memory under another map, as plain strides if it can be."""
        if self.operation == "set" and index.is_strided and not index.start:
            return self._replace(shape=index.lengths, strides=index.steps, mapping=None)
        return self.mapped(index)

    def take(self, axes: Sequence[int | None]) -> "View":
        """These axes in this order. None is a new axis of length 1."""
        shape = tuple(1 if axis is None else self.shape[axis] for axis in axes)
        if self.mapping is not None:
            return self.mapped(self.mapping.regrouped([[pair] for pair in zip(axes, shape, strict=True)]))
        return self._replace(shape=shape, strides=tuple(0 if axis is None else self.strides[axis] for axis in axes))

    @property
    def mT(self) -> "View":
        return self.take([*range(len(self.shape) - 2), -1, -2])

    def broadcasts_to(self, shape: tuple[int, ...]) -> bool:
        pairs = zip(reversed(self.shape), reversed(shape), strict=False)
        return len(self.shape) <= len(shape) and all(size in (1, full) for size, full in pairs)

    def broadcast(self, shape: tuple[int, ...]) -> "View":
        if self.mapping is not None and all(shape):
            axes = [None] * (len(shape) - len(self.shape)) + list(range(len(self.shape)))
            return self.mapped(self.mapping.regrouped([[pair] for pair in zip(axes, shape, strict=True)]))
        strides = tuple(stride * (size > 1) for size, stride in zip(self.shape, self.strides, strict=True))
        return self._replace(shape=shape, strides=(0,) * (len(shape) - len(strides)) + strides, mapping=None)

    @property
    def repeats(self) -> bool:
        """Whether the axes of least stride hold more elements than addresses, as in a broadcast or sliding window."""
        count = span = 1
        for stride, size in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            count, span = count * size, span + stride * (size - 1)
            if count > span:
                return all(self.shape)
        return False


def merge_axes(views: Sequence[View], count: int) -> list[View]:
    """Drops those of the first `count` axes that have length 1, and joins neighbours that every view walks as one."""
    if any(x.mapping is not None for x in views):
        return list(views)
    groups: list[list[int]] = []
    for axis in (axis for axis in range(count) if views[0].shape[axis] != 1):
        if groups and all(x.strides[groups[-1][-1]] == x.strides[axis] * x.shape[axis] for x in views):
            groups[-1].append(axis)
        else:
            groups.append([axis])
    shape = tuple(math.prod(views[0].shape[axis] for axis in group) for group in groups)
    return [
        x._replace(
            shape=shape + x.shape[count:], strides=(*(x.strides[group[-1]] for group in groups), *x.strides[count:])
        )
        for x in views
    ]


def layout_of(view: View) -> str:
    """Which of the last two axes is contiguous. A vector's own axis counts before the one of length 1."""
    (rows, cols), (row_stride, col_stride) = view.shape[-2:], view.strides[-2:]
    if col_stride == 1 and cols > 1:
        return ROW_MAJOR
    if row_stride == 1 and rows > 1:
        return COL_MAJOR
    return ROW_MAJOR if cols == 1 else STRIDED


class Cuts(NamedTuple):
    """How a kernel divides an axis: tiles start at sums of multiples of `starts`, and it is cut off at `ends`."""

    starts: Iterable[int] = ()
    ends: Iterable[int] = ()


WHOLE, ANYWHERE = Cuts(), Cuts((1,), (1,))


_SKEWED = 16  # bytes of a run that is not aligned


class Runs(NamedTuple):
    """From each multiple of `length` along a matrix's axis, so many elements lie together, in aligned words."""

    axis: int  # -2 or -1
    length: int
    mapped: bool = False  # an address takes divisions
    near: bool = False  # and its offset fits in 32 bits
    strided: bool = False  # no axis has neighbours in memory
    skewed: bool = False  # a run may start inside a word, and reach into the next line of the matrix


def runs_of(view: View, rows: Cuts = WHOLE, cols: Cuts = WHOLE) -> Runs:
    """The longest, of up to 32 bytes, that no cut divides."""
    index, size, found = view.map, view.dtype.itemsize, []
    for axis, cuts in (-1, cols), (-2, rows):
        length = math.gcd(max(1, 32 // size), *cuts.starts, *cuts.ends) if view.misalignment % 4 == 0 else 1
        while length * size >= 4 and not index.has_runs(len(view.shape) + axis, length, max(1, 4 // size)):
            length //= 2
        length = length if length * size >= 4 and view.dtype.kind != "b" else 1
        found.append((length, index.steps[axis] == 1, axis))
    length, together, axis = max(found)
    mapped = view.mapping is not None
    is_long = together and not mapped and min(view.shape[axis], view.strides[-3 - axis]) * size >= 2 * _SKEWED
    if is_long and length * size < 8 and size < 4 and view.dtype.kind != "b":
        return Runs(axis, _SKEWED // size, skewed=True)
    return Runs(axis, length, mapped, mapped and max(map(abs, index.offset.bounds)) < 2**31, not together)


def pitch_of(view: View) -> int:
    """Of a row-major view. A single row may have any, so it gets one that block messages accept."""
    return view.strides[-2] if view.shape[-2] > 1 else int(round_up(view.shape[-1], 16))


def matrix_strides(view: View) -> tuple[Any, Any]:
    """As a kernel's arguments. The stride of a contiguous axis is compiled in."""
    if (layout := layout_of(view)) == STRIDED:
        return Stride(view.strides[-2]), Stride(view.strides[-1])
    return (Stride(pitch_of(view)), 1) if layout == ROW_MAJOR else (1, Stride(pitch_of(view.mT)))
