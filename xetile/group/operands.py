"""The contract between a main loop and its data, and the strided matrix that is the first to meet it.

A main loop never sees an array. It sees two loaders and one writer.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

from xetile import tile
from xetile.base import dtypes
from xetile.base.dtypes import DType
from xetile.compiler.context import emitter
from xetile.compiler.values import cast
from xetile.core import Runs
from xetile.tile import Index, Shape, Tile

Batch = tuple[Index, ...]


class Loader(Protocol):
    @property
    def dtype(self) -> DType: ...

    @property
    def column_major(self) -> bool:
        """Whether a column's elements lie together, so that loops can follow memory."""

    def at(self, batch: Batch, rows: Index | None, cols: Index | None) -> Self:
        """One matrix of the batch, cut to `rows` by `cols`. None is a promise to stay inside on that axis."""

    def load(self, row: Index, col: Index, shape: Shape) -> Tile:
        """The tile at this row and column, zero outside."""

    def prefetch(self, row: Index, col: Index, shape: Shape) -> None: ...


class RunLoader(Loader, Protocol):
    """What a loop that stages through local memory prefers. Any other loader is staged by a `load` and a store."""

    @property
    def runs(self) -> Runs | None: ...

    def load_runs(self, terms: list[tuple[Any, Any]], valid: Any, count: int) -> Tile:
        """Each column has a run of `count` from its own place, which is inside; or zeros.

        That row and column are the sums of `terms`. Only the last has tiles, and a loop changes only the first.
        """


class Writer(Protocol):
    def at(self, batch: Batch, rows: Index, cols: Index) -> Self:
        """One matrix of the batch, cut to `rows` by `cols`."""

    def store(self, row: Index, col: Index, x: Tile) -> None:
        """Takes a finished tile, and drops what is outside."""

    def prefetch(self, row: Index, col: Index, shape: Shape) -> None:
        """Fetches the memory that storing this tile will touch."""


@dataclass(frozen=True)
class Strided:
    """Where the elements of a batch of matrices are. A stride that is a plain int is compiled in."""

    base: Any
    batch_strides: tuple[Index, ...]
    row_stride: Index
    col_stride: Index
    rows: Index | None = None
    cols: Index | None = None

    @property
    def dtype(self) -> DType:
        dtype: DType = self.base.dtype
        return dtype

    def at(self, batch: Batch, rows: Index | None, cols: Index | None) -> Self:
        offset = sum(index * stride for index, stride in zip(batch, self.batch_strides, strict=True))
        return replace(self, base=self.base + offset, rows=rows, cols=cols)


@dataclass(frozen=True)
class Matrix(Strided):
    """A loader and a writer. With `blocks`, it meets the rules of the target's block messages."""

    blocks: bool = False
    hints: Any = None
    promotion: int = 0
    whole_words: bool = False
    runs: Runs | None = None

    @property
    def surface(self) -> tile.Descriptor:
        geometry = self.base, self.rows, self.cols, self.row_stride, self.col_stride
        return tile.Descriptor(*geometry, self.blocks, promotion=self.promotion, whole_words=self.whole_words)

    @property
    def column_major(self) -> bool:
        return self.surface.column_major

    def _hints(self, l1: str, l2: str) -> Any:
        """Unless it has its own: XeTLA's, on 2D block messages. Others need built-ins that may change."""
        if self.hints is not None:
            return self.hints
        return (l1, l2) if self.blocks and tile.target().block_2d else None

    def load(self, row: Index, col: Index, shape: Shape) -> Tile:
        return tile.load(self.surface, row, col, shape, self._hints("cached", "cached"))

    def load_runs(self, terms: list[tuple[Any, Any]], valid: Any, count: int) -> Tile:
        *steps, offsets = (
            cast(i, dtypes.int64) * self.row_stride + cast(j, dtypes.int64) * self.col_stride for i, j in terms
        )
        is_skewed = self.runs is not None and self.runs.skewed
        return emitter().gather_runs(sum(steps, self.base), offsets, valid, count, is_skewed)

    def prefetch(self, row: Index, col: Index, shape: Shape) -> None:
        tile.prefetch(self.surface, row, col, shape)

    def store(self, row: Index, col: Index, x: Tile) -> None:
        tile.store(self.surface, row, col, x, self._hints("streaming", "write_back"))


@dataclass(frozen=True)
class Wrapped:
    """A loader that passes everything on to another. Subclasses change what they must."""

    source: Loader

    @property
    def dtype(self) -> DType:
        return self.source.dtype

    @property
    def column_major(self) -> bool:
        return self.source.column_major

    def at(self, batch: Batch, rows: Index | None, cols: Index | None) -> Self:
        return replace(self, source=self.source.at(batch, rows, cols))

    def load(self, row: Index, col: Index, shape: Shape) -> Tile:
        return self.source.load(row, col, shape)

    def prefetch(self, row: Index, col: Index, shape: Shape) -> None:
        self.source.prefetch(row, col, shape)


@dataclass(frozen=True)
class Changed(Wrapped, ABC):
    """A loader that changes each of another's elements by itself."""

    runs = property(lambda self: getattr(self.source, "runs", None))

    @abstractmethod
    def changed(self, x: Tile) -> Tile: ...

    def load(self, row: Index, col: Index, shape: Shape) -> Tile:
        return self.changed(self.source.load(row, col, shape))

    def load_runs(self, terms: list[tuple[Any, Any]], valid: Any, count: int) -> Tile:
        source: Any = self.source
        return self.changed(source.load_runs(terms, valid, count))


@dataclass(frozen=True)
class Converted(Changed):
    to: DType

    @property
    def dtype(self) -> DType:
        return self.to

    def changed(self, x: Tile) -> Tile:
        return x.astype(self.to)


@dataclass(frozen=True)
class Tf32(Changed):
    """Rounds as the matrix engine's tf32 does, for loops that do not use it."""

    @property
    def dtype(self) -> DType:
        return dtypes.float32

    def changed(self, x: Tile) -> Tile:
        return tile.to_tf32(x)


@dataclass(frozen=True)
class NonNegative(Changed):
    """XeTLA's negative filter: an element whose sign bit is set reads as zero."""

    def changed(self, x: Tile) -> Tile:
        if x.dtype.kind in "ub":
            return x
        bits = x.view(dtypes.as_dtype(f"int{8 * x.dtype.itemsize}", "x"))
        filtered: Tile = tile.maximum(bits, 0).view(x.dtype)
        return filtered


@dataclass(frozen=True)
class Transposed(Wrapped):
    @property
    def column_major(self) -> bool:
        return not self.source.column_major

    def at(self, batch: Batch, rows: Index | None, cols: Index | None) -> Self:
        return super().at(batch, cols, rows)

    def load(self, row: Index, col: Index, shape: Shape) -> Tile:
        return self.source.load(col, row, (shape[1], shape[0])).T

    def prefetch(self, row: Index, col: Index, shape: Shape) -> None:
        self.source.prefetch(col, row, (shape[1], shape[0]))
