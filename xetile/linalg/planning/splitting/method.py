"""What the ways of splitting have in common."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from xetile.base.dtypes import DType
from xetile.core import COL_MAJOR, Backend, Buffer, Launch, Machine, Size, View, layout_of
from xetile.epilogue.operation import Step
from xetile.epilogue.scaling import ADD
from xetile.group.complex import Conjugated
from xetile.group.operands import Loader
from xetile.group.quantising import Padded
from xetile.linalg import surfaces, traversal
from xetile.linalg.planning.repacking import copy_of
from xetile.linalg.planning.splitting.blocks import real_sizes
from xetile.linalg.problem import FLAG, Problem
from xetile.tile import Index, Shape, Tile
from xetile.tuning.config import Config

FLAG_WORD: Any = Buffer(FLAG.name, FLAG.dtype)
LINE = 128  # bytes, to which the rows of a copy are padded


@dataclass(frozen=True)
class _From(Padded):
    """The rest of a matrix, from this row and column on."""

    row: Index
    col: Index

    def load(self, row: Index, col: Index, shape: Shape) -> Tile:
        return self.source.load(self.row + row, self.col + col, shape)


def elements(x: View, is_complex: bool) -> Any:
    """The loader of an operand, with two columns for each of its own if the product is complex."""
    if not is_complex:
        return surfaces.matrix(x)
    return Conjugated(surfaces.pairs(x)) if x.conjugate else surfaces.pairs(x)


def stretch_of(source: Loader, side: int, span: range, axis: int) -> Loader:
    """`span` of K, which runs along this axis, and zeros beyond it."""
    ends, starts = (side, span.stop), (0, span.start)
    return _From(source, *map(Size, ends + starts if axis else ends[::-1] + starts[::-1]))


def own_batch(x: View) -> tuple[int, ...]:
    """With 1 where the view is broadcast."""
    return tuple(size if stride else 1 for size, stride in zip(x.shape[:-2], x.strides, strict=False))


def real_copy(x: View, dtype: DType, shape: tuple[int, int], by_rows: bool) -> View:
    """A temporary array with the batch of `x`, and with aligned lines."""
    return copy_of(View(x.name, dtype, x.shape, x.strides), shape, by_rows, LINE).out


def filling(source: Loader, out: View, target: Backend) -> Launch:
    """Of a row-major temporary array."""
    shape = *own_batch(out), *out.shape[-2:]
    return traversal.copy_launch(source, surfaces.matrix(out), shape, target, (8, 2 * target.width))


def memory_of(x: View) -> View:
    """Of a temporary array, which may be padded or broadcast."""
    return View.dense(
        x.name, x.dtype, (max(1, *(size * stride for size, stride in zip(x.shape, x.strides, strict=True))),)
    )


class Stretch(NamedTuple):
    """The launches for one stretch of K."""

    before: list[Launch]
    product: Launch
    after: list[Launch]


@dataclass(frozen=True)
class Method(ABC):
    """For one block of a product, whose K is split `depth` at a time."""

    problem: Problem
    depth: int
    target: Backend
    ready: tuple[bool, ...] = (False, False)  # whether the block before had the same part of A, and of B

    deepest = 1 << 31  # that it can take at a time
    cuts_depth = True  # it can take less than all of K at a time
    launch_count = 0  # besides the product
    falls_back = True  # on the native product, where the flag is up
    checking = 0.0  # the time of any product that checks the data, over that of the main one

    @staticmethod
    def suits(problem: Problem) -> bool:
        return True

    @property
    @abstractmethod
    def way(self) -> str:
        """In words."""

    @property
    @abstractmethod
    def product(self) -> Problem:
        """The narrow one, which tune keys describe."""

    @property
    @abstractmethod
    def arrays(self) -> list[View]:
        """The temporaries of a stretch."""

    @abstractmethod
    def moved(self) -> int:
        """The bytes that a stretch reads and writes outside its product."""

    @abstractmethod
    def start(self) -> list[Launch]:
        """Those that come once, before any stretch."""

    @abstractmethod
    def stretch(self, span: range, config: Config, machine: Machine) -> Stretch: ...

    @property
    def spans(self) -> list[range]:
        k = real_sizes(self.problem)[2]
        return [range(start, min(start + self.depth, k)) for start in range(0, k, self.depth)]

    @property
    def _sums(self) -> View:
        """They lie as the result does."""
        out, name, dtype = self.problem.out, "the sums so far", self.problem.dtype
        is_turned = layout_of(out) == COL_MAJOR
        return View.dense(name, dtype, out.mT.shape).mT if is_turned else View.dense(name, dtype, out.shape)

    @property
    def temporaries(self) -> list[View]:
        is_whole = self.depth >= real_sizes(self.problem)[2]
        return [FLAG] * self.falls_back + list(map(memory_of, self.arrays + [self._sums] * (not is_whole)))

    def over(self, span: range) -> Self:
        """Each stretch adds to the sums of those before it, and only the last has the epilogue and the result."""
        problem = self.problem
        steps = (Step("earlier sums", ADD, (self._sums,)),) * (span.start > 0)
        if span.stop == real_sizes(problem)[2]:
            return replace(self, problem=replace(problem, steps=steps + problem.steps))
        return replace(self, problem=replace(problem, out=self._sums, steps=steps))
