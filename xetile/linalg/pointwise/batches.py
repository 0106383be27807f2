"""Large batches of small products, whose sizes are compiled in.

A tiny product takes a lane, and each element of its matrices is a register. A small one takes a sub-group.
"""

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from xetile import tile
from xetile.base.dtypes import DType
from xetile.core import Backend, Launch, Size, View, cdiv, round_up
from xetile.group.dispatch import Grid
from xetile.group.work import Work
from xetile.linalg import surfaces
from xetile.tile import Index, Tile

Place = tuple[int, ...]  # a row, a column, and 1 for an imaginary part or else 0
Numbers = Mapping[Place, Any]
_WORTH_PREFETCHING = 1024  # multiplications, during which the next matrices can arrive
_LONGEST_SPAN = 2  # times the numbers of a matrix, that may be loaded to reach them all


def _places(sides: Iterable[int]) -> list[Place]:
    return list(itertools.product(*map(range, sides)))


@dataclass(frozen=True)
class _Apart:
    """Each number of the matrices is a row of its own in memory, with any stride."""

    source: Any
    sides: tuple[int, ...]
    work: Any = None

    def at(self, work: Work) -> Self:
        return replace(self, work=work)

    def _row(self, place: Place) -> Any:
        return self.source.at((*self.work.batch, *place), None, self.work.col_end)

    def load(self, first: Index) -> Numbers:
        return {place: self._row(place).load(0, first, (1, tile.target().width)) for place in _places(self.sides)}

    def store(self, first: Index, numbers: Numbers) -> None:
        for place, x in numbers.items():
            self._row(place).store(0, first, x)


@dataclass(frozen=True)
class _Shared(_Apart):
    """One matrix serves all lanes."""

    def load(self, first: Index) -> Numbers:
        rows = {place: self.source.at((*self.work.batch, *place), None, None) for place in _places(self.sides)}
        return {place: tile.item(row.load(0, 0, (1, 1))) for place, row in rows.items()}


@dataclass(frozen=True)
class _Together:
    """Each matrix is a short row in memory, and registers transpose those."""

    source: Any
    offsets: tuple[tuple[Place, int], ...]  # in ascending order

    def at(self, work: Work) -> Self:
        return replace(self, source=self.source.at(work.batch, work.col_end, None))

    def load(self, first: Index) -> Numbers:
        x = self.source.load(first, 0, (tile.target().width, 1 + self.offsets[-1][1])).T
        return {place: x[offset : offset + 1] for place, offset in self.offsets}

    def store(self, first: Index, numbers: Numbers) -> None:
        self.source.store(first, 0, tile.concatenate_rows([numbers[place] for place, _ in self.offsets]).T)


def _product(a: Numbers, b: Numbers, sides: tuple[int, ...], dtype: DType, signs: tuple[int, int]) -> Numbers:
    """`sides` are M, K, N and the parts of a number. `signs` are those of the operands' imaginary parts."""
    (m, k, n, parts), zeros = sides, tile.zeros((1, tile.target().width), dtype)
    sums: dict[Place, Tile] = dict.fromkeys(_places((m, n, parts)), zeros)
    for i, j, at, left, right in _places((m, n, k, parts, parts)):
        x, y, place = a[i, at, left].astype(dtype), b[at, j, right].astype(dtype), (i, j, left ^ right)
        sign = signs[0] ** left * signs[1] ** right * (-1) ** (left * right)
        sums[place] = tile.multiply_add(x if sign > 0 else -x, y, sums[place])
    return sums


@dataclass(frozen=True)
class _Shares:
    """A work-group takes a run of the batch's last axis, as the columns of its work."""

    grid: Grid
    blocks: Index
    step: int  # matrices in a trip
    is_looped: bool  # On a GPU a loop would keep every element's offset in a register.

    @classmethod
    def of(cls, a: View, out: View, step: int, target: Backend) -> Self:
        (*batch, count, m, k), n = a.shape, out.shape[-1]
        most = cdiv(target.habits.row_block, m * k + m * n)
        share = round_up(cdiv(count, cdiv(count, most)), step)
        sizes = tuple(map(Size, [1] * (2 - len(batch)) + batch)), (Size(1), Size(count)), (Size(1), Size(share))
        return cls(Grid(*sizes), Size(cdiv(count, share)), step, target.habits.row_block > 1)

    @property
    def groups(self) -> int:
        return int(math.prod(self.grid.batch) * self.blocks)

    def work(self) -> Work:
        batch, block = divmod(tile.group_id(), self.blocks)
        return self.grid.work(batch, 0, block, 0, 0)

    @tile.function
    def each(self, work: Work, visit: Callable[[Index], None]) -> None:
        if self.is_looped:
            for first in range(work.col, work.col_end, self.step):
                visit(first)
        else:
            visit(work.col)


def products_in_lanes(shares: _Shares, a: Any, b: Any, out: Any, form: tuple[Any, ...], alpha: tuple[Any, ...]) -> None:
    work = shares.work()

    def multiply(first: Index) -> None:
        sums = _product(a.at(work).load(first), b.at(work).load(first), *form)
        out.at(work).store(first, {place: math.prod(alpha, start=x) for place, x in sums.items()})

    shares.each(work, multiply)


def small_products(shares: _Shares, a: Any, b: Any, out: Any, form: tuple[Any, ...], alpha: tuple[Any, ...]) -> None:
    work, (m, k, n, dtype) = shares.work(), form

    def multiply(at: Index) -> None:
        if shares.is_looped and m * n * k >= _WORTH_PREFETCHING:
            for x, shape in (a, (m, k)), (b, (k, n)), (out, (m, n)):
                x.at((*work.batch, at + 1), None, None).prefetch(0, 0, shape)
        left, right, result = (x.at((*work.batch, at), None, None) for x in (a, b, out))
        sums = tile.mma(left.load(0, 0, (m, k)), right.load(0, 0, (k, n)), tile.zeros((m, n), dtype))
        result.store(0, 0, math.prod(alpha, start=sums))

    shares.each(work, multiply)


def _stack(view: View, target: Backend, is_written: bool = False) -> Any:
    """The view's last three axes are the lanes, the rows and the columns."""
    parts = 2 if view.dtype.kind == "c" else 1
    real = surfaces.real_parts(view) if parts == 2 else view
    real = real._replace(shape=(*real.shape, parts), strides=(*real.strides, 1))
    lanes = len(real.shape) - 4
    outer, step, sides = [*[None] * (2 - lanes), *range(lanes)], real.strides[lanes], real.shape[-3:]
    offsets = {place: sum(map(operator.mul, place, real.strides[-3:])) for place in _places(sides)}
    span = 1 + max(offsets.values())
    is_compact = min(offsets.values()) == 0 and span <= (1 if is_written else _LONGEST_SPAN) * len(offsets)
    if target.habits.transposes and is_compact and abs(step) > 1:
        rows = real.take([*outer, lanes, -1])
        rows = rows._replace(shape=(*rows.shape[:-1], span))
        return _Together(surfaces.matrix(rows), tuple(sorted(offsets.items(), key=operator.itemgetter(1))))
    apart = surfaces.matrix(real.take([*outer, -3, -2, -1, None, lanes if step else None]))
    return (_Apart if step else _Shared)(apart, sides)


def _launch(kernel: Any, shares: _Shares, arguments: tuple[Any, ...], views: Iterable[View], target: Backend) -> Launch:
    return Launch(kernel, (shares, *arguments), target, shares.groups, elements=sum(math.prod(x.shape) for x in views))


def in_lanes(a: View, b: View, out: View, dtype: DType, alpha: tuple[Any, ...], target: Backend) -> Launch:
    """The views are batches of matrices. The lanes run along the batch's last axis, and sum in the real `dtype`."""
    shares, stacks = (
        _Shares.of(a, out, target.width, target),
        (_stack(a, target), _stack(b, target), _stack(out, target, True)),
    )
    sides = *a.shape[-2:], b.shape[-1], 2 if out.dtype.kind == "c" else 1
    form = sides, dtype, tuple(-1 if x.conjugate else 1 for x in (a, b))
    return _launch(products_in_lanes, shares, (*stacks, form, alpha), (a, b, out), target)


def in_sub_groups(a: View, b: View, out: View, dtype: DType, alpha: tuple[Any, ...], target: Backend) -> Launch:
    """The views are batches of real matrices."""
    shares, rank = _Shares.of(a, out, 1, target), len(a.shape)
    matrices = (surfaces.matrix(x.take([*[None] * (5 - rank), *range(rank)])) for x in (a, b, out))
    form = *a.shape[-2:], b.shape[-1], dtype
    return _launch(small_products, shares, (*matrices, form, alpha), (a, b, out), target)
