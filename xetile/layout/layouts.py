"""Layouts of a matrix: functions from a (row, column) to an offset in elements, after CUTLASS's."""

import dataclasses
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from xetile.base.checks import in_range, one_of
from xetile.layout.descriptors import ViewDescriptor
from xetile.layout.expressions import as_sum, axes
from xetile.layout.maps import IndexMap
from xetile.layout.transforms import LARGEST, UNKNOWN, integers

_BANK_BYTES = 4


def _pair(values: Any, argument: str) -> tuple[Any, Any]:
    """Integers are checked. Arrays, and a kernel's values, pass as they are."""
    if not isinstance(values, tuple | list) or len(values) != 2:
        raise TypeError(f"{argument} is {values!r}; pass one (row, column) tuple")
    row, column = (
        x if hasattr(x, "__mod__") and not np.isscalar(x) else in_range(x, argument, 0, LARGEST) for x in values
    )
    return row, column


def _extent(extent: Any) -> tuple[int, int]:
    rows, columns = integers(_pair(extent, "extent"), "extent", 0)
    return rows, columns


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


class Layout(ABC):
    """What all layouts share. A coordinate may hold integers, NumPy arrays, or a kernel's scalars and tiles."""

    rank: ClassVar[int] = 2
    stride_rank: ClassVar[int] = 1
    stride: int

    def __post_init__(self) -> None:
        for name in (field.name for field in dataclasses.fields(self)):  # type: ignore[arg-type]
            object.__setattr__(self, name, in_range(getattr(self, name), name, int(name != "stride"), LARGEST))

    @abstractmethod
    def _offset(self, row: Any, column: Any) -> Any: ...

    @abstractmethod
    def _inverse(self, offset: Any) -> tuple[Any, Any]: ...

    @abstractmethod
    def capacity(self, extent: tuple[int, int]) -> int:
        """The elements that a matrix of (rows, columns) takes."""

    def __call__(self, coord: tuple[Any, Any]) -> Any:
        return self._offset(*_pair(coord, "coord"))

    def inverse(self, offset: Any) -> tuple[Any, Any]:
        """The (row, column) at an offset."""
        if not self.stride:
            raise ValueError("stride is 0, so offsets do not tell rows and columns apart; use packed, or give a stride")
        return self._inverse(_pair((offset, 0), "offset")[0])

    def descriptor(self, extent: tuple[int, int]) -> ViewDescriptor:
        """For `make_tensor_view`."""
        lengths = integers(_extent(extent), "extent")
        index = IndexMap(lengths, as_sum(self._offset(*axes(lengths))))
        size, span = self.capacity(extent), index.offset.bounds
        return ViewDescriptor(index, size, span, False, (UNKNOWN, UNKNOWN), self._locate)

    def _locate(self, at: Any) -> tuple[Any, list[Any]]:
        return self._offset(*at), []

    def draw(self, extent: tuple[int, int]) -> str:
        """Each element's offset, as a table."""
        offsets = self.descriptor(extent).offsets().data
        width = len(str(offsets.max()))
        return "\n".join(" ".join(f"{offset:{width}}" for offset in row) for row in offsets)

    def bank_conflicts(
        self, coords: Iterable[tuple[int, int]], element_size: int | None = None, banks: int = 16
    ) -> int:
        """The extra passes that local memory needs to serve these elements at once: 0 if no two words share a bank.

        `element_size` is in bits; a layout that has one need not be told. A bank is 4 bytes wide.
        """
        bits = one_of(element_size or getattr(self, "element_size", None), "element_size", (4, 8, 16, 32, 64, 128))
        banks, word = in_range(banks, "banks", 1, LARGEST), 8 * _BANK_BYTES
        words = {(self(coord) * bits + part) // word for coord in coords for part in range(0, bits, word)}
        return max(Counter(number % banks for number in words).values(), default=1) - 1


@dataclass(frozen=True)
class RowMajor(Layout):
    """Each row lies together, and `stride` elements after the one before."""

    stride: int = 0

    @classmethod
    def packed(cls, extent: tuple[int, int]) -> Self:
        return cls(_extent(extent)[1])

    def _offset(self, row: Any, column: Any) -> Any:
        return row * self.stride + column

    def _inverse(self, offset: Any) -> tuple[Any, Any]:
        return offset // self.stride, offset % self.stride

    def capacity(self, extent: tuple[int, int]) -> int:
        return _extent(extent)[0] * self.stride


@dataclass(frozen=True)
class ColumnMajor(Layout):
    """Each column lies together, and `stride` elements after the one before."""

    stride: int = 0

    @classmethod
    def packed(cls, extent: tuple[int, int]) -> Self:
        return cls(_extent(extent)[0])

    def _offset(self, row: Any, column: Any) -> Any:
        return column * self.stride + row

    def _inverse(self, offset: Any) -> tuple[Any, Any]:
        return offset % self.stride, offset // self.stride

    def capacity(self, extent: tuple[int, int]) -> int:
        return _extent(extent)[1] * self.stride


@dataclass(frozen=True)
class Vnni(Layout):
    """Row-major 32-bit words, each of consecutive rows of one column, as DPAS takes B. `stride` counts words."""

    element_size: int
    stride: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of(self.element_size, "element_size", (4, 8, 16, 32))

    @classmethod
    def packed(cls, element_size: int, extent: tuple[int, int]) -> Self:
        return cls(element_size, _extent(extent)[1])

    def _offset(self, row: Any, column: Any) -> Any:
        share = 32 // self.element_size
        return (row // share * self.stride + column) * share + row % share

    def _inverse(self, offset: Any) -> tuple[Any, Any]:
        share = 32 // self.element_size
        return offset // share // self.stride * share + offset % share, offset // share % self.stride

    def capacity(self, extent: tuple[int, int]) -> int:
        return _round_up(_extent(extent)[0], 32 // self.element_size) * self.stride


@dataclass(frozen=True)
class XorSwizzle(Layout):
    """Row-major, but vector v of row r lies where vector `v ^ (r // rows_per_phase % phases)` would."""

    vector_length: int
    phases: int
    stride: int = 0
    rows_per_phase: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.phases.bit_count() != 1:
            raise ValueError(f"phases is {self.phases}; use a power of two")
        if self.stride % (span := self.vector_length * self.phases):
            raise ValueError(f"stride is {self.stride}, so vectors would leave their row; use a multiple of {span}")

    @classmethod
    def packed(cls, vector_length: int, phases: int, extent: tuple[int, int], rows_per_phase: int = 1) -> Self:
        bare = cls(vector_length, phases, 0, rows_per_phase)
        return dataclasses.replace(bare, stride=_round_up(_extent(extent)[1], vector_length * phases))

    def _swizzled(self, row: Any, column: Any) -> Any:
        vector = column // self.vector_length ^ row // self.rows_per_phase % self.phases
        return vector * self.vector_length + column % self.vector_length

    def _offset(self, row: Any, column: Any) -> Any:
        return row * self.stride + self._swizzled(row, column)

    def _inverse(self, offset: Any) -> tuple[Any, Any]:
        return offset // self.stride, self._swizzled(offset // self.stride, offset % self.stride)

    def capacity(self, extent: tuple[int, int]) -> int:
        return _extent(extent)[0] * self.stride


@dataclass(frozen=True)
class _Crosswise(Layout):
    """Memory holds a line of `stride` vectors for each vector of the contiguous axis, shuffled in groups of 16."""

    element_size: int
    kblock: int
    stride: int = 0

    access_size: ClassVar[int] = 64
    _order: ClassVar[int]  # takes (row, column) to (strided, contiguous)

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of(self.element_size, "element_size", (1, 2, 4, 8, 16, 32, 64))

    @property
    def elements_per_access(self) -> int:
        return self.access_size // self.element_size

    @classmethod
    def packed(cls, element_size: int, kblock: int, extent: tuple[int, int]) -> Self:
        return cls(element_size, kblock, _extent(extent)[:: cls._order][0])

    @staticmethod
    def _twist(group: Any, vector: Any) -> Any:
        return 2 * (group % 2) ^ vector // 2 % 4

    def _offset(self, row: Any, column: Any) -> Any:
        strided, contiguous = (row, column)[:: self._order]
        vector, group = contiguous // self.elements_per_access, strided // 16
        place = 16 * group + 4 * (strided % 4) + (strided // 4 % 4 ^ self._twist(group, vector))
        return (vector * self.stride + place) * self.elements_per_access + contiguous % self.elements_per_access

    def _inverse(self, offset: Any) -> tuple[Any, Any]:
        if self.stride % 16:
            raise ValueError(f"stride is {self.stride}, so the lines of vectors overlap; use a multiple of 16")
        vector, place = divmod(offset // self.elements_per_access, self.stride)
        strided = place // 16 * 16 + 4 * (place % 4 ^ self._twist(place // 16, vector)) + place // 4 % 4
        row, column = (strided, vector * self.elements_per_access + offset % self.elements_per_access)[:: self._order]
        return row, column

    def capacity(self, extent: tuple[int, int]) -> int:
        return _extent(extent)[:: self._order][1] * self.stride


class RowMajorVoltaTensorOpMultiplicandCrosswise(_Crosswise):
    """`element_size` is in bits, and `stride` is the number of rows. `kblock` enters no formula."""

    _order = 1


class ColumnMajorVoltaTensorOpMultiplicandCrosswise(_Crosswise):
    """`element_size` is in bits, and `stride` is the number of columns. `kblock` enters no formula."""

    _order = -1
