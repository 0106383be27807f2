"""Which blocks of a block-sparse contraction meet, and how each lies in memory, as tables for one kernel."""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from xetile.group.operands import Matrix
from xetile.hardware import dtypes
from xetile.runtime.arguments import Buffer, Size, Stride, flatten, substitute
from xetile.runtime.views import View
from xetile.tensor.descriptors import BlockSparseTensorDescriptor
from xetile.tensor.modes import Digit, Labelled, Mode
from xetile.tile.mapped import Mapped
from xetile.tuning.config import COL_MAJOR, ROW_MAJOR, STRIDED

Sparse = tuple[BlockSparseTensorDescriptor, tuple[Mode, ...]]
Meeting = tuple[int, int, int]  # a block of the result, one of A and one of B


def _sections(x: Sparse, modes: Sequence[Mode]) -> list[tuple[int, ...]]:
    axes = [x[1].index(mode) for mode in modes]
    return [tuple(place[axis] for axis in axes) for place in x[0].coordinates]


def _blocks_by(x: Sparse, modes: Sequence[Mode]) -> dict[tuple[int, ...], list[int]]:
    blocks = defaultdict(list)
    for block, key in enumerate(_sections(x, modes)):
        blocks[key].append(block)
    return blocks


def meetings(a: Sparse, b: Sparse, out: Sparse) -> list[Meeting]:
    """In order of the result's blocks. Products that land on no stored block are left out."""
    with_a, with_both = [mode for mode in out[1] if mode in a[1]], [mode for mode in b[1] if mode in a[1]]
    with_b = [mode for mode in out[1] if mode in b[1] and mode not in a[1]]
    lefts, rights, shared = _blocks_by(a, with_a), _blocks_by(b, with_both + with_b), _sections(a, with_both)
    keys = enumerate(zip(_sections(out, with_a), _sections(out, with_b), strict=True))
    return [
        (block, i, j) for block, (row, col) in keys for i in lefts.get(row, ()) for j in rights.get(shared[i] + col, ())
    ]


def _extents(x: Sparse) -> list[tuple[tuple[Mode, int], ...]]:
    return [tuple(zip(x[1], x[0].block_extents(block), strict=True)) for block in range(len(x[0].coordinates))]


def products(a: Sparse, b: Sparse, out: Sparse) -> int:
    results, lefts, rights = map(_extents, (out, a, b))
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


def _forms(views: Sequence[View]) -> Forms:
    """Each row of the table starts with the batch, the rows and the columns."""
    base, layout = Buffer("", dtypes.real_part(views[0].dtype)), STRIDED
    if is_complex := views[0].dtype.kind == "c":
        views = [x._replace(dtype=base.dtype).through(x.map.paired(2)) for x in views]
    if all(x.mapping is None for x in views):
        strides = [[Stride(stride) for stride in x.strides] for x in views]
        axis = next((axis for axis in (2, 1) if all(x.strides[axis] == 1 or x.shape[axis] == 1 for x in views)), 0)
        layout = [STRIDED, COL_MAJOR, ROW_MAJOR][axis]
        trees: list[Any] = [Matrix(base, (x[0],), 1 if axis == 1 else x[1], 1 if axis == 2 else x[2]) for x in strides]
    else:
        trees = [Mapped.of(base, x.map) for x in views]
        if len({flatten(tree)[0] for tree in trees}) > 1:
            atoms = max(len(x.map.atoms) for x in views)
            trees = [Mapped.of(base, x.map, atoms=atoms) for x in views]
        layout = {-1: ROW_MAJOR, -2: COL_MAJOR, None: STRIDED}[trees[0].along]
    numbers = [
        [*x.shape, *(n for n in flatten(tree)[1] if isinstance(n, int))] for x, tree in zip(views, trees, strict=True)
    ]
    places = iter(range(3, len(numbers[0])))

    def column(leaf: Any) -> Column | None:
        return (
            None
            if isinstance(leaf, Buffer)
            else Column(next(places), dtypes.int32 if isinstance(leaf, Size) else dtypes.int64)
        )

    return Forms(
        substitute(trees[0], column),
        np.array(numbers, np.int64),
        layout if not is_complex or layout == ROW_MAJOR else STRIDED,
    )


class Tables:
    """Blocks are numbered in one run: A's, B's, the addend's and the result's."""

    def __init__(self, a: Sparse, b: Sparse, out: Sparse) -> None:
        starts = 0, len(a[0].coordinates), len(a[0].coordinates) + len(b[0].coordinates)
        self.first_addend, self.count = starts[2], len(out[0].coordinates)
        fastest = self._by_speed(out, out[1])[-1:]
        if set(fastest) & (set(a[1]) - set(b[1])):  # the result is written along N
            a, b, starts = b, a, (starts[1], starts[0], starts[2])
        m, n = (
            [mode for mode in self._by_speed(out, out[1]) if mode in x[1] and mode not in y[1]]
            for x, y in ((a, b), (b, a))
        )
        batch = [mode for mode in out[1] if mode not in m + n]
        k = [mode for mode in dict.fromkeys(self._by_speed(a, a[1]) + list(b[1])) if mode not in out[1]]
        results, lefts, rights = map(_extents, (out, a, b))
        known: list[dict[View, int]] = [{}, {}, {}]

        @functools.cache
        def form(side: int, own: Any, strides: tuple[int, ...], others: Any) -> int:
            (x, modes), extents = (a, b, out)[side], dict(others + own)
            view = Labelled(View("", x.dtype, tuple(extent for _, extent in own), strides), modes)
            groups = [
                [Digit(mode, extents[mode]) for mode in group] for group in (batch, *((m, k), (k, n), (m, n))[side])
            ]
            return known[side].setdefault(view.grouped(groups, extents), len(known[side]))

        self.result_forms = [form(2, own, strides, ()) for own, strides in zip(results, out[0].strides, strict=True)]
        met = meetings(a, b, out)
        pairs = [
            (
                starts[0] + i, form(0, lefts[i], a[0].strides[i], results[d] + rights[j]),
                starts[1] + j, form(1, rights[j], b[0].strides[j], results[d] + lefts[i]),
            )
            for d, i, j in met
        ]  # fmt: skip
        self.pairs = np.array(pairs or [(0,) * 4], np.int64)
        self.firsts = np.searchsorted([d for d, _, _ in met], np.arange(self.count + 1))
        empty = [View.dense("", out[0].dtype, (1, 1, 1))]
        self.a, self.b, self.out = (_forms(list(views) or empty) for views in known)

    @staticmethod
    def _by_speed(x: Sparse, modes: Sequence[Mode]) -> list[Mode]:
        """The slowest first, by the strides of the largest block."""
        blocks = range(len(x[0].coordinates))
        largest = max(blocks, key=lambda block: math.prod(x[0].block_extents(block)), default=None)
        return (
            list(modes) if largest is None else sorted(modes, key=lambda mode: -x[0].strides[largest][x[1].index(mode)])
        )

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
