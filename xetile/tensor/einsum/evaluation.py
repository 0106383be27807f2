"""A sum of products over labelled operands, as a sequence of launches."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from xetile.base import dtypes
from xetile.base.dtypes import DType, partial_type
from xetile.core import Operands, View
from xetile.core.tensor import sign_of
from xetile.linalg.matmul import can_cast
from xetile.linalg.pointwise.modes import Labelled, Mode
from xetile.tensor.einsum import launches

Path = Sequence[Sequence[int]]
_MOST_SEARCHED = 8  # operands, beyond which trying every order would take minutes, and soon for ever
_WORTH_SUMMING = 1 << 13  # multiplications, beyond which an operand's own modes are summed before a product


@functools.lru_cache(maxsize=1024)
def _path(terms: tuple[tuple[Mode, ...], ...], output: tuple[Mode, ...], extents: Any, optimize: Any) -> Path:
    """Which operands each step takes. Its result goes to the end of the list."""
    import opt_einsum

    letters, sizes = {mode: opt_einsum.get_symbol(i) for i, (mode, _) in enumerate(extents)}, dict(extents)
    left, right = (",".join("".join(letters[mode] for mode in term) for term in side) for side in (terms, [output]))
    shapes = (tuple(sizes[mode] for mode in term) for term in terms)
    path: Path = opt_einsum.contract_path(f"{left}->{right}", *shapes, shapes=True, optimize=optimize)[0]
    return path


def strategy_of(optimize: Any, count: int) -> str | Path:
    """The name of a search, or the caller's own path."""
    if optimize is None or isinstance(optimize, bool):
        return "auto"
    if not isinstance(optimize, str | list | tuple) or not len(optimize):
        raise TypeError(f"optimize is {optimize!r}; use True, 'greedy', 'optimal', or a path from einsum_path")
    name, *steps = [optimize] if isinstance(optimize, str) else optimize
    if name in ("greedy", "optimal") and len(steps) <= 1:
        return str(name) if count <= _MOST_SEARCHED else "greedy"
    if name != "einsum_path":
        raise TypeError(f"optimize is {optimize!r}; use True, 'greedy', 'optimal', or a path from einsum_path")
    for step in steps:
        if not isinstance(step, tuple | list) or not step or len(set(step) & set(range(count))) != len(step):
            raise ValueError(f"optimize has the step {step!r}, when {count} operands are left; use their positions")
        count -= len(step) - 1
    if count != 1:
        raise ValueError(f"optimize leaves {count} operands; give a path that joins them all")
    return [tuple(map(int, step)) for step in steps]


class _Evaluation:
    """Contracts operands two at a time."""

    def __init__(self, data: Operands, extents: dict[Mode, int], dtype: DType, precision: str) -> None:
        self.data, self.extents, self.dtype, self.precision, self._count = data, extents, dtype, precision, 0
        self._sign = sign_of(*data.arrays.values())  # The last launch applies it.

    def new(self, modes: Sequence[Mode], dtype: DType | None = None) -> Labelled:
        self._count += 1
        shape = tuple(self.extents[mode] for mode in modes)
        view = View.dense(f"partial {self._count}", self.dtype if dtype is None else dtype, shape)
        self.data.allocate(view)
        return Labelled(view, tuple(modes))

    def _converted(self, x: Labelled) -> Labelled:
        """The arithmetic is as wide as the result. An operand that would not fit it is narrowed first."""
        if can_cast(x.view.dtype, self.dtype, "safe"):
            return x
        launches.reduce(self.data, x, narrow := self.new(list(x.extents)))
        return narrow

    def _summed(self, x: Labelled, needed: set[Mode], work: int) -> Labelled:
        if work < _WORTH_SUMMING or set(x.by_speed()) <= needed:
            return x
        halves = dtypes.is_float(self.dtype) and self.dtype.itemsize == 2
        sums = self.new([mode for mode in x.extents if mode in needed], dtypes.float32 if halves else None)
        launches.reduce(self.data, x, sums)
        return sums

    def _pair(self, a: Labelled, b: Labelled, needed: set[Mode], out: Labelled | None) -> Labelled:
        work = math.prod((a.extents | b.extents).values())
        a = self._summed(a, needed | set(b.modes), work)
        b = self._summed(b, needed | set(a.modes), work)
        sign = 1 if out is None else self._sign
        if out is None:
            modes = dict.fromkeys(mode for x in (a, b) for mode in x.by_speed()[::-1] if mode in needed)
            out = self.new(
                sorted(modes, key=lambda mode: mode not in a.modes or mode not in b.modes), partial_type(self.dtype)
            )
        launches.contract(self.data, a, b, out, self.dtype, sign, self.precision)
        for name in (x.view.name for x in (a, b) if x.view.name.startswith("partial")):
            del self.data.values[name], self.data.arrays[name]
        return out

    def run(self, operands: list[Labelled], out: Labelled, strategy: str | Path) -> None:
        if len(operands) > 1 or not set(operands[0].by_speed()) <= set(out.modes):
            operands = list(map(self._converted, operands))
        if len(operands) == 1:
            launches.reduce(self.data, operands[0], out, self._sign)
            return
        path: Path = [(0, 1)] if isinstance(strategy, str) else strategy
        if isinstance(strategy, str) and len(operands) > 2:
            path = _path(tuple(x.modes for x in operands), out.modes, tuple(self.extents.items()), strategy)
        for step in path:
            total, *others = (operands.pop(place) for place in sorted(step, reverse=True))
            while others:
                x, rest = others.pop(), operands + others
                total = self._pair(x, total, set(out.modes).union(*(y.modes for y in rest)), None if rest else out)
            operands.append(total)


def evaluate(
    data: Operands,
    operands: list[Labelled],
    out: Labelled,
    extents: dict[Mode, int],
    dtype: DType,
    strategy: Any = "auto",
    precision: str = "",
) -> None:
    """Into the array "out" of `data`, or a new one. It goes aside first if it is of another type, or is an operand."""
    evaluation, given = _Evaluation(data, extents, dtype, precision), "out" in data.arrays
    aside = given and (out.view.dtype != dtype or data.clashes("out", tuple(data.arrays)))
    if not given:
        data.allocate(out.view)
    if not all(extents.values()):
        launches.clear(data, out.view)
    elif aside:
        evaluation.run(operands, result := evaluation.new(out.modes), strategy)
        launches.reduce(data, result, out)
    else:
        evaluation.run(operands, out, strategy)
