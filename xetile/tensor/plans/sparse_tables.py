"""Which blocks of a block-sparse contraction meet, and how each lies in memory, as tables for one kernel."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from xetile.base import dtypes
from xetile.core import COL_MAJOR, ROW_MAJOR, STRIDED, Buffer, Stride, View, flatten, substitute, type_of
from xetile.group.operands import Matrix
from xetile.linalg.pointwise.modes import Digit, Labelled, Mode
from xetile.tensor.plans.descriptors import BlockSparseTensorDescriptor
from xetile.tile.surfaces.mapped import Mapped

Meeting = tuple[int, int, int]  # a block of the result, one of A and one of B
Extents = tuple[tuple[Mode, int], ...]


@dataclass(frozen=True)
class Sparse:
    descriptor: BlockSparseTensorDescriptor
    modes: tuple[Mode, ...]

    @property
    def count(self) -> int:
        return len(self.descriptor.coordinates)

    def extents(self) -> list[Extents]:
        """Of each block."""
        blocks = map(self.descriptor.block_extents, range(self.count))
        return [tuple(zip(self.modes, extents, strict=True)) for extents in blocks]

    def sections(self, modes: Sequence[Mode]) -> list[tuple[int, ...]]:
        """Where each block is, along these modes."""
        axes = [self.modes.index(mode) for mode in modes]
        return [tuple(place[axis] for axis in axes) for place in self.descriptor.coordinates]

    def blocks_by(self, modes: Sequence[Mode]) -> dict[tuple[int, ...], list[int]]:
        blocks = defaultdict(list)
        for block, key in enumerate(self.sections(modes)):
            blocks[key].append(block)
        return blocks

    def slowest_first(self) -> list[Mode]:
        """By the strides of the largest block."""
        if not self.count:
            return list(self.modes)
        largest = max(range(self.count), key=lambda block: math.prod(self.descriptor.block_extents(block)))
        strides = dict(zip(self.modes, self.descriptor.strides[largest], strict=True))
        return sorted(self.modes, key=lambda mode: -strides[mode])


def meetings(a: Sparse, b: Sparse, out: Sparse) -> Iterator[Meeting]:
    """In order of the result's blocks. Products that land on no stored block are left out."""
    from_a, shared = ([mode for mode in x.modes if mode in a.modes] for x in (out, b))
    from_b = [mode for mode in out.modes if mode in b.modes and mode not in a.modes]
    rows, columns = a.blocks_by(from_a), b.blocks_by(from_b)
    lefts, rights = a.blocks_by(shared + from_a), b.blocks_by(shared + from_b)
    links_of_a, links_of_b = a.sections(shared), b.sections(shared)
    for block, (row, col) in enumerate(zip(out.sections(from_a), out.sections(from_b), strict=True)):
        in_row, in_column = rows.get(row, ()), columns.get(col, ())
        if len(in_row) <= len(in_column):  # walking the longer one would be quadratic for a full row times a diagonal
            yield from ((block, i, j) for i in in_row for j in rights.get(links_of_a[i] + col, ()))
        else:
            yield from sorted((block, i, j) for j in in_column for i in lefts.get(links_of_b[j] + row, ()))


def products(a: Sparse, b: Sparse, out: Sparse) -> int:
    results, lefts, rights = out.extents(), a.extents(), b.extents()
    return sum(math.prod(dict(results[d] + lefts[i] + rights[j]).values()) for d, i, j in meetings(a, b, out))


@dataclass(frozen=True)
class Column:
    """Stands for a number that each form has in its row of a table."""

    number: int
    dtype: dtypes.DType


class Forms(NamedTuple):
    """One loader for matrices of many extents and strides."""

    template: Any
    table: np.ndarray[Any, Any]
    layout: str


def _loaders(views: Sequence[View], base: Buffer) -> tuple[list[Any], str]:
    """One for each view, all of one form; and their layout."""
    if all(x.mapping is None for x in views):
        axis = next((axis for axis in (2, 1) if all(x.strides[axis] == 1 or x.shape[axis] == 1 for x in views)), 0)
        strides = ([1 if at == axis > 0 else Stride(stride) for at, stride in enumerate(x.strides)] for x in views)
        return [Matrix(base, (batch,), row, col) for batch, row, col in strides], [STRIDED, COL_MAJOR, ROW_MAJOR][axis]
    loaders = [Mapped.of(base, x.map) for x in views]
    if len({flatten(loader)[0] for loader in loaders}) > 1:
        atoms = max(len(x.map.atoms) for x in views)
        loaders = [Mapped.of(base, x.map, atoms=atoms) for x in views]
    return loaders, {-1: ROW_MAJOR, -2: COL_MAJOR, None: STRIDED}[loaders[0].along]


def _forms(views: Sequence[View]) -> Forms:
    """Each row of the table starts with the batch, the rows and the columns."""
    base = Buffer("", dtypes.real_part(views[0].dtype))
    if views[0].dtype.kind == "c":
        views = [x._replace(dtype=base.dtype).through(x.map.paired(2)) for x in views]
    (loaders, layout), places = _loaders(views, base), itertools.count(3)
    numbers = ([leaf for leaf in flatten(loader)[1] if isinstance(leaf, int)] for loader in loaders)
    table = np.array([[*x.shape, *row] for x, row in zip(views, numbers, strict=True)], np.int64)
    template = substitute(loaders[0], lambda x: None if isinstance(x, Buffer) else Column(next(places), type_of(x)))
    return Forms(template, table, layout)


class _Matrices:
    """The distinct ways in which a tensor's blocks lie, each as a batch of matrices."""

    def __init__(self, x: Sparse, *groups: list[Mode]) -> None:
        self._x, self._groups, self._views = x, groups, dict[View, int]()
        self.extents, self._number = x.extents(), functools.cache(self._add)

    def _add(self, own: Extents, strides: tuple[int, ...], others: Extents) -> int:
        view, extents = View("", self._x.descriptor.dtype, tuple(dict(own).values()), strides), dict(others + own)
        groups = [[Digit(mode, extents[mode]) for mode in group] for group in self._groups]
        return self._views.setdefault(Labelled(view, self._x.modes).grouped(groups, extents), len(self._views))

    def form_of(self, block: int, others: Extents = ()) -> int:
        """`others` has the extents of the modes along which the block is broadcast."""
        return self._number(self.extents[block], self._x.descriptor.strides[block], others)

    def forms(self) -> Forms:
        return _forms(list(self._views) or [View.dense("", self._x.descriptor.dtype, (1, 1, 1))])


class Tables:
    """Blocks are numbered in one run: A's, B's, the addend's and the result's."""

    def __init__(self, a: Sparse, b: Sparse, out: Sparse) -> None:
        self.first_addend, self.count, first_a, first_b = a.count + b.count, out.count, 0, a.count
        kept = out.slowest_first()
        if set(kept[-1:]) & (set(a.modes) - set(b.modes)):  # the result is written along N
            a, b, first_a, first_b = b, a, first_b, first_a
        m, n = ([mode for mode in kept if mode in x.modes and mode not in y.modes] for x, y in ((a, b), (b, a)))
        batch = [mode for mode in kept if mode not in m + n]
        k = [mode for mode in dict.fromkeys([*a.slowest_first(), *b.modes]) if mode not in kept]
        left, right, result = _Matrices(a, batch, m, k), _Matrices(b, batch, k, n), _Matrices(out, batch, m, n)
        self.result_forms, owners, pairs = list(map(result.form_of, range(out.count))), [], []
        for d, i, j in meetings(a, b, out):
            form_a = left.form_of(i, result.extents[d] + right.extents[j])
            form_b = right.form_of(j, result.extents[d] + left.extents[i])
            owners.append(d)
            pairs.append((first_a + i, form_a, first_b + j, form_b))
        self.pairs = np.array(pairs or [(0,) * 4], np.int64)
        self.firsts = np.searchsorted(owners, np.arange(self.count + 1))  # of each result's pairs
        self.a, self.b, self.out = left.forms(), right.forms(), result.forms()

    def tasks(self, block: tuple[int, int]) -> np.ndarray[Any, Any]:
        """The work, in pieces of at most `block`: result, its form, batch, row, column, first pair and last."""
        return np.array(
            [
                (d, form, batch, row, col, self.firsts[d], self.firsts[d + 1])
                for d, form in enumerate(self.result_forms)
                for batch in range(self.out.table[form, 0])
                for row in range(0, self.out.table[form, 1], block[0])
                for col in range(0, self.out.table[form, 2], block[1])
            ],
            np.int64,
        ).reshape(-1, 7)
