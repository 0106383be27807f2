"""`einsum`, `tensordot` and `permute`, with dpnp's signatures."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import dpnp.exceptions
import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from xetile.hardware import dtypes
from xetile.hardware.dtypes import DType
from xetile.linalg.matmul import can_cast, check_casting_and_order
from xetile.runtime.array import check_support, wrap
from xetile.runtime.data import Data, Memory
from xetile.runtime.views import View
from xetile.tensor import front, subscripts
from xetile.tensor.modes import Labelled, Mode

Path = Sequence[Sequence[int]]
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


def _strategy(optimize: Any, count: int) -> str | Path:
    """The name of a search, or the caller's own path."""
    if optimize is None or isinstance(optimize, bool):
        return "auto"
    if not isinstance(optimize, str | list | tuple) or not len(optimize):
        raise TypeError(f"optimize is {optimize!r}; use True, 'greedy', 'optimal', or a path from einsum_path")
    name, *steps = [optimize] if isinstance(optimize, str) else optimize
    if name in ("greedy", "optimal") and len(steps) <= 1:
        return str(name)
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
    """Contracts operands two at a time. Each partial result has the type of the whole."""

    def __init__(self, data: Data, extents: dict[Mode, int], dtype: DType) -> None:
        self.data, self.extents, self.dtype, self._count = data, extents, dtype, 0

    def new(self, modes: Sequence[Mode], dtype: DType | None = None) -> Labelled:
        self._count += 1
        shape = tuple(self.extents[mode] for mode in modes)
        view = View.dense(f"partial {self._count}", self.dtype if dtype is None else dtype, shape)
        front.allocate(self.data, view)
        return Labelled(view, tuple(modes))

    def _converted(self, x: Labelled) -> Labelled:
        """The arithmetic is as wide as the result. An operand that would not fit it is narrowed first."""
        if can_cast(x.view.dtype, self.dtype, "safe"):
            return x
        front.reduce(self.data, x, narrow := self.new(list(x.extents)))
        return narrow

    def _summed(self, x: Labelled, needed: set[Mode], work: int) -> Labelled:
        if work < _WORTH_SUMMING or set(x.by_speed()) <= needed:
            return x
        halves = dtypes.is_float(self.dtype) and self.dtype.itemsize == 2
        sums = self.new([mode for mode in x.extents if mode in needed], dtypes.float32 if halves else None)
        front.reduce(self.data, x, sums)
        return sums

    def _pair(self, a: Labelled, b: Labelled, needed: set[Mode], out: Labelled | None) -> Labelled:
        work = math.prod((a.extents | b.extents).values())
        a = self._summed(a, needed | set(b.modes), work)
        b = self._summed(b, needed | set(a.modes), work)
        if out is None:
            modes = dict.fromkeys(mode for x in (a, b) for mode in x.by_speed()[::-1] if mode in needed)
            out = self.new(sorted(modes, key=lambda mode: mode not in a.modes or mode not in b.modes))
        front.contract(self.data, a, b, out, self.dtype)
        for name in (x.view.name for x in (a, b) if x.view.name.startswith("partial")):
            del self.data.values[name], self.data.arrays[name]
        return out

    def run(self, operands: list[Labelled], out: Labelled, strategy: str | Path) -> None:
        if len(operands) > 1 or not set(operands[0].by_speed()) <= set(out.modes):
            operands = list(map(self._converted, operands))
        if len(operands) == 1:
            front.reduce(self.data, operands[0], out)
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


def _without_broadcasts(view: View, labels: Sequence[Mode], extents: dict[Mode, int]) -> Labelled:
    axes = [axis for axis, label in enumerate(labels) if view.shape[axis] == extents[label]]
    return Labelled(view if len(axes) == len(labels) else view.take(axes), tuple(labels[axis] for axis in axes))


def _evaluate(
    data: Data, operands: list[Labelled], out: Labelled, extents: dict[Mode, int], dtype: DType, strategy: Any = "auto"
) -> None:
    """Into the array "out" of `data`, or a new one. It goes aside first if it is of another type, or is an operand."""
    evaluation, given = _Evaluation(data, extents, dtype), "out" in data.arrays
    aside = given and (out.view.dtype != dtype or data.clashes("out", tuple(data.arrays)))
    if not given:
        front.allocate(data, out.view)
    if not all(extents.values()):
        front.clear(data, out.view)
    elif aside:
        evaluation.run(operands, result := evaluation.new(out.modes), strategy)
        front.reduce(data, result, out)
    else:
        evaluation.run(operands, out, strategy)


def _add(data: Data, named: dict[str, Any]) -> list[View]:
    """Numbers join the arrays as 0-dimensional ones."""
    numbers = {name: x for name, x in named.items() if isinstance(x, int | float | complex | np.generic)}
    if len(numbers) == len(named):
        raise TypeError("no operand is an array on a SYCL device; pass one through xt.asarray")
    views = {name: data.add(name, x) for name, x in named.items() if name not in numbers}
    for name, x in numbers.items():
        views[name] = data.add(name, dpnp.asarray(x, sycl_queue=data.queue, usm_type=data.usm_type))
    return [views[name] for name in named]


def _promoted(views: Sequence[View], data: Data) -> DType:
    """Integers come last, as in NumPy: int8 and uint8 each fit float16, though their own promotion does not."""
    dtype = functools.reduce(dtypes.promote, sorted((view.dtype for view in views), key=lambda x: x.kind in "biu"))
    check_support(dtype, data.queue, "the result")
    return dtype


def _relabelled(data: Data, x: Labelled, output: Sequence[Mode], extents: dict[Mode, int]) -> Any:
    """As in NumPy, a transpose or a diagonal is a view, whatever `dtype` is asked for."""
    array, strides = data.arrays[x.view.name], tuple(x.stride(mode) for mode in output)
    view = Memory(
        tuple(extents[mode] for mode in output), array.dtype, strides or None, array.usm_data, array._element_offset
    )
    view.flags.writable = array.flags.writable
    return wrap(view, x.view.dtype)


def einsum(
    *operands: Any,
    out: Any = None,
    dtype: Any = None,
    order: str | None = "K",
    casting: str = "same_kind",
    optimize: Any = False,
) -> Any:
    """Einstein summation, as `dpnp.einsum`. It also takes bfloat16 arrays and views.

    Three or more operands are contracted in the order that opt_einsum finds, unless `optimize` is a path.
    """
    text, operands_ = subscripts.split(operands)
    data, order = Data(), "K" if order is None else order
    views = _add(data, {f"operand {place}": x for place, x in enumerate(operands_)})
    check_casting_and_order(casting, order)
    terms, output, extents = subscripts.parse(text, tuple(view.shape for view in views))
    strategy, shape = _strategy(optimize, len(views)), tuple(extents[label] for label in output)
    fortran = order in "Ff" or (order in "AaKk" and all(x.flags.fnc for x in data.arrays.values()))
    given = None if out is None else data.add_output("out", out, shape)
    typed = views if given is None else [*views, given]
    kind = _promoted(typed, data) if dtype is None else dtypes.as_dtype(dtype, "dtype")
    check_support(kind, data.queue, "dtype")
    casts = [(x.name, x.dtype, kind) for x in views] + [("the result", kind, given.dtype if given else kind)]
    for name, source, to in casts:
        if not can_cast(source, to, casting):
            raise TypeError(f"cannot cast {name} from {source} to {to} with casting={casting!r}; use casting='unsafe'")
    inputs = [_without_broadcasts(view, term, extents) for view, term in zip(views, terms, strict=True)]
    plain = len(views) == 1 and views[0].mapping is None and order in "Kk"
    if plain and given is None and set(terms[0]) == set(output):
        return _relabelled(data, inputs[0], output, extents)
    result = Labelled(given or View.dense("out", kind, shape, "F" if fortran else "C"), output)
    _evaluate(data, inputs, result, extents, kind, strategy)
    return wrap(data.arrays["out"], kind) if out is None else out


def _paired_axes(axes: Any, a: View, b: View) -> tuple[Sequence[int], Sequence[int]]:
    if not np.iterable(axes):
        if not hasattr(axes, "__index__"):
            raise TypeError(f"axes is {axes!r}; use an integer, or a pair of sequences of axes")
        if not 0 <= (count := operator.index(axes)) <= min(len(a.shape), len(b.shape)):
            raise ValueError(f"axes is {count}; use a count from 0 to the lesser rank of a and b")
        return range(len(a.shape) - count, len(a.shape)), range(count)
    if len(axes := list(axes)) != 2:
        raise ValueError(f"axes has {len(axes)} items; give two, with the axes of a and those of b")
    left, right = (normalize_axis_tuple(side, len(x.shape), "axes") for side, x in zip(axes, (a, b), strict=True))
    if len(left) != len(right):
        raise ValueError(f"axes names {len(left)} axes of a and {len(right)} of b; name as many of each")
    return left, right


def tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    """Sums products over pairs of axes, as `dpnp.tensordot`. It also takes bfloat16 arrays and views."""
    data = Data()
    left, right = _add(data, {"a": a, "b": b})
    dtype = _promoted([left, right], data)
    pairs = dict(zip(*_paired_axes(axes, left, right)[::-1], strict=True))
    for j, i in pairs.items():
        if left.shape[i] != right.shape[j]:
            raise ValueError(f"axes pairs extents {left.shape[i]} of a and {right.shape[j]} of b; pair equal ones")
    first = Labelled(left, tuple(range(len(left.shape))))
    second = Labelled(right, tuple(pairs.get(axis, -1 - axis) for axis in range(len(right.shape))))
    extents = first.extents | second.extents
    output = tuple(mode for mode in extents if mode not in pairs.values())
    out = Labelled(View.dense("out", dtype, tuple(extents[mode] for mode in output)), output)
    _evaluate(data, [first, second], out, extents, dtype)
    return wrap(data.arrays["out"], dtype)


def permute(x: Any, axes: Sequence[int] | None = None, *, out: Any = None) -> Any:
    """A C-ordered copy of an array or a view, with its axes in the order `axes`, or reversed. `out` may convert it."""
    data = Data()
    view = data.add("x", x)
    rank = len(view.shape)
    order = tuple(reversed(range(rank))) if axes is None else normalize_axis_tuple(axes, rank, "axes")
    if len(order) != rank:
        raise ValueError(f"axes is {axes!r}, but x has {rank} axes; name each of them once")
    shape = tuple(view.shape[axis] for axis in order)
    result = View.dense("out", view.dtype, shape) if out is None else data.add_output("out", out, shape)
    if not can_cast(view.dtype, result.dtype, "same_kind"):
        raise TypeError(f"out is {result.dtype}, which cannot hold {view.dtype}; use a type of the same kind")
    source = Labelled(view, tuple(range(rank)))
    _evaluate(data, [source], Labelled(result, order), source.extents, result.dtype)
    return wrap(data.arrays["out"], view.dtype) if out is None else out
