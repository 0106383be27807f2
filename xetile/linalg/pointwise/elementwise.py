"""The element-wise kernel: terms `scale * operator(tensor)`, combined from the left."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from xetile import tile
from xetile.base import dtypes
from xetile.base.dtypes import DType
from xetile.core import Backend, Launch, Number, View
from xetile.epilogue.scaling import times
from xetile.group.operands import Batch
from xetile.linalg import surfaces, traversal
from xetile.linalg.pointwise import operators
from xetile.linalg.pointwise.operators import Operator
from xetile.tile import Index, Shape, Tile


def scalar_parts(number: int, count: int, dtype: DType) -> tuple[Number, ...]:
    """The first `count` of the real and the imaginary part of an execution's scalar."""
    return tuple(Number(f"scalar {number} {part}", dtypes.real_part(dtype)) for part in range(count))


def conjugating(view: View) -> Operator:
    """The operator that gives the values which the view stands for."""
    return Operator.CONJ if view.conjugate else Operator.IDENTITY


@dataclass(frozen=True)
class Term:
    """Without a source it is its scale alone, and without that too it is zero."""

    source: Any = None  # a View on the host, and its loader in a kernel
    operator: Operator = Operator.IDENTITY
    scale: tuple[Any, ...] = ()  # a real number, or the two parts of a complex one

    def at(self, batch: Batch, rows: Index | None, cols: Index | None) -> Self:
        return self if self.source is None else replace(self, source=self.source.at(batch, rows, cols))

    def value(self, row: Index, col: Index, shape: Shape, dtype: DType) -> Tile:
        """`dtype` is that of the arithmetic."""
        real, is_complex = dtypes.real_part(dtype), dtype.kind == "c"
        if self.source is None:
            x = operators.identity(Operator.MUL if self.scale else Operator.ADD, is_complex, shape, real)
        else:
            x = operators.apply(self.operator, is_complex, tile.full(shape, self.source.load(row, col, shape), real))
        return times(x, *self.scale) if self.scale else x


@dataclass(frozen=True)
class Combined:
    """A loader."""

    terms: tuple[Term, ...]
    operators: tuple[Operator, ...]
    dtype: DType

    column_major = False

    def at(self, batch: Batch, rows: Index | None, cols: Index | None) -> Self:
        return replace(self, terms=tuple(term.at(batch, rows, cols) for term in self.terms))

    def load(self, row: Index, col: Index, shape: Shape) -> Tile:
        x, *others = (term.value(row, col, shape, self.dtype) for term in self.terms)
        for op, y in zip(self.operators, others, strict=True):
            x = operators.apply(op, self.dtype.kind == "c", x, y)
        return tile.full(shape, x)

    def prefetch(self, row: Index, col: Index, shape: Shape) -> None:
        for term in self.terms:
            if term.source is not None:
                term.source.prefetch(row, col, shape)


def surface(view: View, dtype: DType, tiny: bool) -> Any:
    """The loader or writer for arithmetic in `dtype`. One kernel serves all types and layouts of tiny tensors."""
    seen = dtypes.real_part(dtype) if tiny and view.operation == "set" else None
    if dtype.kind == "c":
        return surfaces.pairs(view, seen)
    if seen is not None:
        return surfaces.any_matrix(view, seen)
    repeats_a_column = view.mapping is None and view.shape[-1] > 1 and not view.strides[-1]
    return surfaces.broadcast(view) if repeats_a_column else surfaces.matrix(view)


def launch_of(terms: Sequence[Term], binaries: Sequence[Operator], out: View, dtype: DType, target: Backend) -> Launch:
    """The terms' views have the shape of `out`."""
    views = traversal.arranged(out, [term.source for term in terms if term.source is not None])
    tiny = target.habits.shares_tiny and math.prod(out.shape) <= traversal.TINY
    writer, *loaders = (surface(view, dtype, tiny) for view in (traversal.streamed(views[0], target), *views[1:]))
    loaded = tuple(term if term.source is None else replace(term, source=loaders.pop(0)) for term in terms)
    return traversal.traversal(Combined(loaded, tuple(binaries), dtype), writer, views, target)
