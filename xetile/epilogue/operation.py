"""An epilogue operation: as the caller makes it, as a plan describes it, and as the kernel applies it."""

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from xetile import tile
from xetile.base import dtypes
from xetile.base.arrays import dtype_of
from xetile.base.dtypes import DType
from xetile.compiler.context import emitter
from xetile.compiler.values import as_tile
from xetile.core import View
from xetile.epilogue.complex_ufuncs import as_pair
from xetile.epilogue.formulas import saturate
from xetile.group.complex import from_parts, parts
from xetile.group.operands import Batch, Matrix, Strided, Writer
from xetile.tile import Index, Shape, Tile
from xetile.tile.memory import as_surface

_DEFERRED_STEPS, _DEFERRED_COMPLEX_STEPS = 8, 2


@dataclass(frozen=True)
class Formula:
    """A function of a tile and the operation's arguments. Its name stands for it in a kernel's cache key."""

    name: str
    apply: Callable[..., Any] = field(repr=False, compare=False)
    exact: bool = False  # works on integer sums as they are, given integer arguments
    ordered: bool = False  # and compares them, so a wrapped sum would be taken for another
    complex_form: Callable[..., Any] | None = field(default=None, repr=False, compare=False)  # takes and gives pairs
    paired: bool = field(default=False, repr=False)  # its tiles have real and imaginary parts in alternate columns

    def on_pairs(self, kinds: str) -> "Formula":
        """For a complex product. `kinds` has a letter for each argument, as `_on_pairs` reads them."""
        apply = functools.partial(_on_pairs, self.complex_form, kinds)
        return Formula(f"complex {self.name} of {kinds!r}", apply, paired=True)


def _on_pairs(form: Any, kinds: str, x: Tile, *arguments: Any) -> Tile:
    """A complex array is "z", a real one "r", a complex number "w", which comes as two, and anything else "-"."""
    given, taken = iter(arguments), list[Any]()
    for kind in kinds:
        y = next(given)
        if kind in "zr":
            real, imaginary = parts(y.astype(x.dtype))
            y = (real, imaginary) if kind == "z" else real
        taken.append((y, next(given)) if kind == "w" else y)
    return from_parts(x, *as_pair(form(parts(x), *taken)))


def working_type(dtype: DType, formula: Formula, arguments: Iterable[DType]) -> DType:
    """The type in which a formula meets a tile of `dtype`: integers stay integers while all around them are."""
    kinds = [dtype, *arguments]
    if formula.exact and not any(map(dtypes.is_float, kinds)):
        if dtype == dtypes.uint64:
            return dtype
        return dtypes.int32 if all(np.can_cast(kind, dtypes.int32) for kind in kinds) else dtypes.int64
    return dtypes.float64 if dtype.itemsize == 8 or dtypes.float64 in kinds else dtypes.float32


@dataclass(eq=False)  # A frozen one takes twice as long to make, and most calls make their own.
class Operand:
    """An array among an operation's arguments."""

    argument: str
    array: Any
    by_row: bool = False  # a vector with an element for each row
    written: bool = False
    known_type: Any = None

    @property
    def dtype(self) -> Any:
        """As NumPy names it."""
        return dtype_of(self.array, self.argument) if self.known_type is None else self.known_type

    def _split(self) -> tuple[Hashable, tuple[Any]]:
        return (self.argument, self.by_row, self.written), (self.array,)

    def _joined(self, parts: Sequence[Any]) -> "Operand":
        return replace(self, array=parts[0])


@dataclass(frozen=True)
class ComplexNumber:
    """A complex number among an operation's arguments."""

    argument: str
    value: complex

    def refusal(self, where: str) -> TypeError:
        return TypeError(
            f"{where}: {self.argument} is a complex number, but the product is real; pass a real number, or give "
            "xt.gemm a complex operand or out_dtype"
        )


@dataclass(frozen=True)
class Position:
    """Stands among the arguments for each element's index in the result, counted in C order."""

    strides: tuple[int, ...] | None = None  # where the product is a view of the result


@dataclass(eq=False)
class Operation:
    """One step of an epilogue, made by a function of `xetile.epilogue`."""

    label: str
    formula: Formula
    arguments: tuple[Any, ...] = ()  # Operands, real numbers, ComplexNumbers and Positions
    result: DType | None = None  # the type that it gives the result, if it comes last

    def __repr__(self) -> str:
        return f"ep.{self.label}"

    def _split(self) -> tuple[Hashable, tuple[Any, ...]]:
        return (self.label, self.formula.name, self.result), self.arguments

    def _joined(self, parts: Sequence[Any]) -> "Operation":
        return replace(self, arguments=tuple(parts))

    def __call__(self, x: Tile, row: Index, col: Index, *, width: Index = None, ends: Any = (None, None)) -> Tile:
        """In a kernel: applies it to the tile at (row, col) of a result that is `width` wide.

        What it stores besides is cut at the row and the column in `ends`.
        """

        def argument(y: Any) -> Any:
            if isinstance(y, Position):
                if width is None:
                    raise TypeError(f"{self!r} needs the columns of the whole result; pass width=")
                return Counting(0, (), tile.scalar(width, dtypes.int64), 1)
            if isinstance(y, Operand):
                surface = as_surface(y.array, row, col)
                own: Any = _OwnSurface(surface.clipped(*ends) if y.written else surface.T if y.by_row else surface)
                return Sink(own) if y.written else own
            if isinstance(y, ComplexNumber):
                raise y.refusal(repr(self))
            return tile.scalar(y, y.dtype if isinstance(y, np.uint64) else real if isinstance(y, float) else None)

        arrays = (y.array.dtype for y in self.arguments if isinstance(y, Operand) and not y.written)
        wide = dtypes.float64 in (as_tile(x, "x").dtype, *arrays)
        real = dtypes.float64 if wide else dtypes.float32 if dtypes.is_float(x.dtype) else emitter().real
        if not self.formula.exact:
            x = x.astype(working_type(x.dtype, self.formula, [real]))
        return _applied([Step(self.label, self.formula, tuple(map(argument, self.arguments)))], row, col, x)

    @staticmethod
    def finished(x: Tile, dtype: DType) -> Tile:
        """Ready to be stored as `dtype`: as in `xt.gemm`, floats are rounded to integers and saturate."""
        return saturate(x, dtype) if dtype.kind in "iu" and dtypes.is_float(x.dtype) else x

    def taken_apart(self) -> tuple["_Blank", list[Any]]:
        """As a kernel's argument: what is compiled in, and the arrays and numbers that each launch passes."""
        kinds = ((x.argument, x.by_row, x.written) if isinstance(x, Operand) else type(x) for x in self.arguments)
        passed = [
            x.array if isinstance(x, Operand) else x.view(np.int64) if isinstance(x, np.uint64) else x
            for x in self.arguments
        ]
        return _Blank(self.label, self.formula, tuple(kinds)), passed


@dataclass(frozen=True)
class _Blank:
    label: str
    formula: Formula
    kinds: tuple[Any, ...]

    def __call__(self, *passed: Any) -> Operation:
        def argument(kind: Any, x: Any) -> Any:
            if isinstance(kind, tuple):
                return Operand(kind[0], x, *kind[1:])
            return x.view(dtypes.uint64) if kind is np.uint64 else x

        return Operation(self.label, self.formula, tuple(map(argument, self.kinds, passed)))


@dataclass(frozen=True)
class _OwnSurface:
    """An operand in a user's kernel, where only the launch tells whether an axis has length 1."""

    surface: Any

    @tile.function
    def load(self, row: Index, col: Index, shape: Shape) -> Tile:
        one_row, one_column = (extent is not None and extent == 1 for extent in self.surface.shape)
        col = tile.where(one_column, 0, col)
        if one_row:
            x = tile.full(shape, tile.load(self.surface, 0, col, (1, shape[1])))
        else:
            x = tile.load(self.surface, row, col, shape)
        return tile.full(shape, tile.where(one_column, x[:, 0], x))

    def store(self, row: Index, col: Index, x: Tile) -> None:
        tile.store(self.surface, row, col, x)


@dataclass(frozen=True)
class Step:
    """An operation without its data: each argument is a View, or a Number that a launch supplies."""

    label: str = field(repr=False)
    formula: Formula
    arguments: tuple[Any, ...] = ()
    written: tuple[str, ...] = field(default=(), repr=False)  # the names of the views that it stores to

    @property
    def views(self) -> list[View]:
        return [x for x in self.arguments if isinstance(x, View)]

    def with_views(self, change: Callable[[View], Any]) -> Self:
        return replace(self, arguments=tuple(change(x) if isinstance(x, View) else x for x in self.arguments))


@dataclass(frozen=True)
class Broadcast(Matrix):
    """A matrix of which only one row, or one column, is loaded where the stride of the other axis is the constant 0."""

    def _part(self, row: Index, col: Index, shape: Shape) -> tuple[tile.Descriptor, Index, Index, Shape]:
        one_row, one_column = (type(stride) is int and stride == 0 for stride in (self.row_stride, self.col_stride))
        surface = replace(self.surface, col_stride=1) if one_column else self.surface
        shape = 1 if one_row else shape[0], 1 if one_column else shape[1]
        return surface, 0 if one_row else row, 0 if one_column else col, shape

    def load(self, row: Index, col: Index, shape: Shape) -> Tile:
        return tile.load(*self._part(row, col, shape))

    def prefetch(self, row: Index, col: Index, shape: Shape) -> None:
        tile.prefetch(*self._part(row, col, shape))


@dataclass(frozen=True)
class Counting(Strided):
    """Reads each element's offset, where other loaders read memory. Its base is a number."""

    paired: bool = field(default=False, kw_only=True)  # two columns hold one element

    def load(self, row: Index, col: Index, shape: Shape) -> Tile:
        i, j = tile.indices(shape)
        offsets: Tile = (
            self.base + (i + row) * self.row_stride + ((j + col) >> 1 if self.paired else j + col) * self.col_stride
        )
        return offsets.astype(dtypes.int64)


@dataclass(frozen=True)
class Sink:
    """Lets a formula store a tile where the result's tile goes."""

    out: Writer

    def at(self, batch: Batch, rows: Index, cols: Index) -> Self:
        return replace(self, out=self.out.at(batch, rows, cols))

    def load(self, row: Index, col: Index, shape: Shape) -> Callable[[Tile], None]:
        return lambda x: self.out.store(row, col, x)


@dataclass(frozen=True)
class Fused:
    """A writer that applies steps, whose views have become loaders, on the way to another writer."""

    steps: tuple[Step, ...]
    out: Writer

    def at(self, batch: Batch, rows: Index, cols: Index) -> Self:
        def place(step: Step) -> Step:
            arguments = (x if isinstance(x, tile.Scalar) else x.at(batch, rows, cols) for x in step.arguments)
            return replace(step, arguments=tuple(arguments))

        return replace(self, steps=tuple(map(place, self.steps)), out=self.out.at(batch, rows, cols))

    def store(self, row: Index, col: Index, x: Tile) -> None:
        if not (band := tile.target().habits.band) or not self.steps:
            self.out.store(row, col, _applied(self.steps, row, col, x))
            return
        for top in range(0, x.shape[0], band):
            self.out.store(row + top, col, _applied(self.steps, row + top, col, x[top : top + band]))

    def prefetch(self, row: Index, col: Index, shape: Shape) -> None:
        """Into the second-level cache, since rows a multiple of 4 KiB apart would evict one another from the first.

        A broadcast matrix is in the cache already, and a view's addresses cost too much to work out twice.
        """
        for x in self.out, *(x for step in self.steps for x in step.arguments):
            if type(x) is Matrix:
                tile.prefetch(x.surface, row, col, shape, ("uncached", "cached"))

    def prefetch_inputs(self, row: Index, col: Index, shape: Shape) -> None:
        """For a GPU, whose main loop hides their way from memory."""
        for x in (x for step in self.steps for x in step.arguments if isinstance(x, Matrix)):
            x.prefetch(row, col, shape)


def _applied(steps: Iterable[Step], row: Index, col: Index, x: Tile) -> Tile:
    for count, step in enumerate(steps, 1):
        if count % (_DEFERRED_COMPLEX_STEPS if step.formula.paired else _DEFERRED_STEPS) == 0:
            emitter().touch(x)
        loaders = (replace(y, paired=step.formula.paired) if isinstance(y, Counting) else y for y in step.arguments)
        arguments = [y if isinstance(y, tile.Scalar) else y.load(row, col, x.shape) for y in loaders]
        kinds = [y.dtype for y in arguments if isinstance(y, Tile | tile.Scalar)]
        dtype = working_type(x.dtype, step.formula, kinds)
        if dtype.kind in "iu" and dtypes.uint64 in (dtype, *kinds):  # they wrap alike
            arguments = [y.astype(dtype) if isinstance(y, Tile | tile.Scalar) else y for y in arguments]
        x = tile.full(x.shape, step.formula.apply(x.astype(dtype), *arguments))
    return x
