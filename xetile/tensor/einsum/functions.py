"""`einsum`, `tensordot` and `permute`, with dpnp's signatures."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from xetile.base import dtypes
from xetile.base.arrays import SIGNS
from xetile.base.dtypes import DType
from xetile.core import Operands, View
from xetile.core.adoption import adopt_factor
from xetile.core.public import planned
from xetile.linalg.matmul import can_cast, check_casting_and_order, marks_for
from xetile.linalg.pointwise.modes import Labelled, Mode
from xetile.linalg.problem import as_precision
from xetile.tensor.einsum import subscripts
from xetile.tensor.einsum.evaluation import evaluate, strategy_of


def _without_broadcasts(view: View, labels: Sequence[Mode], extents: dict[Mode, int]) -> Labelled:
    axes = [axis for axis, label in enumerate(labels) if view.shape[axis] == extents[label]]
    return Labelled(view if len(axes) == len(labels) else view.take(axes), tuple(labels[axis] for axis in axes))


def _add(data: Operands, named: dict[str, Any], marks: int = SIGNS) -> list[View]:
    """Numbers join the arrays as 0-dimensional ones."""
    numbers = {name: x for name, x in named.items() if isinstance(x, int | float | complex | np.generic)}
    if len(numbers) == len(named):
        raise TypeError("no operand is an array; pass at least one")
    views = {name: data.add(name, adopt_factor(x, name, marks)) for name, x in named.items() if name not in numbers}
    for name, x in numbers.items():
        host = np.asarray(x)
        if host.dtype.kind in "fc" and not (data.device.has_fp64 or isinstance(x, np.generic)):
            host = host.astype(dtypes.complex64 if host.dtype.kind == "c" else dtypes.float32)
        dtypes.as_dtype(host.dtype, name)
        views[name] = data.add(name, data.device.constant(host, data.space))
    return [views[name] for name in named]


def _promoted(views: Sequence[View], data: Operands) -> DType:
    """Integers come last, as in NumPy: int8 and uint8 each fit float16, though their own promotion does not."""
    dtype = functools.reduce(dtypes.promote, sorted((view.dtype for view in views), key=lambda x: x.kind in "biu"))
    data.device.check_type(dtype, "the result")
    return dtype


def _relabelled(data: Operands, x: Labelled, output: Sequence[Mode], extents: dict[Mode, int]) -> Any:
    """As in NumPy, a transpose or a diagonal is a view, whatever `dtype` is asked for."""
    shape, strides = tuple(extents[mode] for mode in output), tuple(x.stride(mode) for mode in output)
    return data.device.result(data.arrays[x.view.name].restrided(shape, strides))


@planned
def einsum(
    *operands: Any,
    out: Any = None,
    dtype: Any = None,
    order: str | None = "K",
    casting: str = "same_kind",
    optimize: Any = False,
    precision: str | None = None,
) -> Any:
    """Einstein summation, as `dpnp.einsum`. It also takes bfloat16 arrays and views.

    Three or more operands are contracted in the order that opt_einsum finds, unless `optimize` is a path.
    `precision` is that of each product, as in `matmul`.
    """
    text, operands_ = subscripts.split(operands)
    data, order, precision = Operands(), "K" if order is None else order, as_precision(precision)
    views = _add(data, {f"operand {place}": x for place, x in enumerate(operands_)}, marks_for(casting))
    check_casting_and_order(casting, order)
    terms, output, extents = subscripts.parse(text, tuple(view.shape for view in views))
    strategy, shape = strategy_of(optimize, len(views)), tuple(extents[label] for label in output)
    fortran = order in "Ff" or (order in "AaKk" and all(x.is_column_major for x in data.arrays.values()))
    given = None if out is None else data.add_output("out", out, shape)
    typed = views if given is None else [*views, given]
    kind = _promoted(typed, data) if dtype is None else dtypes.as_dtype(dtype, "dtype")
    data.device.check_type(kind, "dtype")
    casts = [(x.name, x.dtype, kind) for x in views] + [("the result", kind, given.dtype if given else kind)]
    for name, source, to in casts:
        if not can_cast(source, to, casting):
            raise TypeError(f"cannot cast {name} from {source} to {to} with casting={casting!r}; use casting='unsafe'")
    inputs = [_without_broadcasts(view, term, extents) for view, term in zip(views, terms, strict=True)]
    plain = len(views) == 1 and views[0].mapping is None and order in "Kk"
    if plain and given is None and set(terms[0]) == set(output):
        return _relabelled(data, inputs[0], output, extents)
    result = Labelled(given or View.dense("out", kind, shape, "F" if fortran else "C"), output)
    evaluate(data, inputs, result, extents, kind, strategy, precision)
    return data.result(out)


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


@planned
def tensordot(a: Any, b: Any, axes: Any = 2, *, precision: str | None = None) -> Any:
    """Sums products over pairs of axes, as `dpnp.tensordot`. It also takes bfloat16 arrays and views."""
    data = Operands()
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
    evaluate(data, [first, second], out, extents, dtype, precision=as_precision(precision))
    return data.result()


@planned
def permute(x: Any, axes: Sequence[int] | None = None, *, out: Any = None) -> Any:
    """A C-ordered copy of an array or a view, with its axes in the order `axes`, or reversed. `out` may convert it."""
    data = Operands()
    view = data.add("x", adopt_factor(x, "x", SIGNS))
    rank = len(view.shape)
    order = tuple(reversed(range(rank))) if axes is None else normalize_axis_tuple(axes, rank, "axes")
    if len(order) != rank:
        raise ValueError(f"axes is {axes!r}, but x has {rank} axes; name each of them once")
    shape = tuple(view.shape[axis] for axis in order)
    result = View.dense("out", view.dtype, shape) if out is None else data.add_output("out", out, shape)
    if not can_cast(view.dtype, result.dtype, "same_kind"):
        raise TypeError(f"out is {result.dtype}, which cannot hold {view.dtype}; use a type of the same kind")
    source = Labelled(view, tuple(range(rank)))
    evaluate(data, [source], Labelled(result, order), source.extents, result.dtype)
    return data.result(out)
