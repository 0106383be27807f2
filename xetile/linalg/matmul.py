"""`matmul`, with dpnp's signature and exceptions."""

import functools
import operator
from typing import Any, NamedTuple

import numpy as np
from numpy.exceptions import AxisError
from numpy.lib.array_utils import normalize_axis_tuple

from xetile.base import dtypes
from xetile.base.arrays import SIGNS
from xetile.base.checks import as_flag
from xetile.base.dtypes import DType, accumulator
from xetile.core import Operands, View
from xetile.core.adoption import adopt_factor
from xetile.core.public import planned
from xetile.core.tensor import sign_of
from xetile.linalg import execution
from xetile.linalg.problem import Problem, as_precision, result_shape
from xetile.linalg.steps import Steps
from xetile.linalg.weights.classes import add_operands

Cores = tuple[int, int]  # how many core axes each operand has
_CASTINGS = "no", "equiv", "safe", "same_kind", "unsafe"


def _core_axes(item: Any, place: int, count: int, ndim: int) -> list[int]:
    """The order that moves an operand's `count` core axes, as `axes[place]` gives them, to the end."""
    item = (item,) if count == 1 and isinstance(item, int) else item
    if count and not isinstance(item, tuple):
        raise TypeError(f"axes[{place}] is a {type(item).__name__}; use a tuple of {count} axes")
    if not isinstance(item, tuple) or len(item) != count:
        raise AxisError(
            f"axes[{place}] is {item!r}, but that operand has {count} core axes; use a tuple of that length"
        )
    if not all(isinstance(axis, int | np.integer) for axis in item):
        raise TypeError(f"axes[{place}] is {item!r}; use integers")
    core = normalize_axis_tuple(item, ndim, f"axes[{place}]")
    return [*(axis for axis in range(ndim) if axis not in core), *core]


def can_cast(source: DType, to: DType, casting: Any) -> bool:
    if (source in dtypes.FOREIGN or to in dtypes.FOREIGN) and source != to:
        safe = dtypes.promote(source, to) == to
        same_kind = source.kind != "c" and (dtypes.is_float(to) or to.kind == "c")
        return bool(casting == "unsafe" or (casting == "safe" and safe) or (casting == "same_kind" and same_kind))
    return np.can_cast(source, to, casting)


def _rank(dtype: DType) -> int:
    return {"b": 0, "i": 1, "u": 1, "c": 3}.get(dtype.kind, 2)


@functools.lru_cache(maxsize=1024)
def _types(
    x1: DType, x2: DType, promoted: DType, dtype: DType | None, out: DType | None, casting: str
) -> tuple[DType, DType]:
    """The product's type and the result's. As in dpnp a wide `out` widens sums; as in NumPy none narrows them."""
    asked = promoted if dtype is None else dtype
    result = asked if out is None else out
    casts = ("x1", x1, asked), ("x2", x2, asked), ("the product", promoted, asked), ("the product", asked, result)
    for name, source, to in casts:
        if not can_cast(source, to, casting):
            raise TypeError(
                f"cannot cast {name} from {source} to {to} with casting={casting!r}; "
                "use a wider type or casting='unsafe'"
            )
    if asked == dtypes.bool_ or _rank(result) < _rank(asked):
        return asked, result
    if asked.kind in "iu" and result.kind in "iu":  # integers wrap, so only the width matters
        return max(asked, result, key=lambda kind: kind.itemsize), result
    return dtypes.promote(asked, result), result


def _needs_rounding(promoted: DType, asked: DType, compute: DType) -> bool:
    """NumPy converts the operands to a narrower `dtype` first. The loops only convert them to the type of the sums."""
    part = dtypes.real_part(asked)
    is_narrower = dtypes.is_float(part) and not can_cast(promoted, asked, "safe")
    return is_narrower and part != dtypes.real_part(accumulator(compute))


def marks_for(casting: object) -> int:
    """Those that a product can leave on its operands. An unsafe cast would not commute with them."""
    return 0 if isinstance(casting, str) and casting == "unsafe" else SIGNS


def check_casting_and_order(casting: Any, order: Any) -> None:
    if not isinstance(casting, str) or casting not in _CASTINGS:
        raise ValueError(f"casting is {casting!r}; use one of {', '.join(_CASTINGS)}")
    if not isinstance(order, str) or order.upper() not in ("C", "F", "A", "K"):
        raise (ValueError if isinstance(order, str) else TypeError)(f"order is {order!r}; use 'C', 'F', 'A' or 'K'")


class Options(NamedTuple):
    """Those of dpnp's generalised ufuncs."""

    casting: Any = "same_kind"
    order: Any = "K"
    dtype: Any = None
    subok: Any = True
    signature: Any = None
    axes: Any = None
    axis: Any = None

    def core_axes(self, cores: Cores | None) -> list[Any] | None:
        """`axes`, with an item for each of the three arrays. It checks all the options but `dtype`."""
        if not as_flag(self.subok, "subok") or self.signature is not None:
            raise NotImplementedError("subok and signature take only their defaults, as in dpnp; leave them out")
        axes = self.axes
        if self.axis is not None:
            if cores != (1, 1) or axes is not None:
                raise TypeError("axis is only for vecdot, whose operands share their one core axis; use axes alone")
            axes = [operator.index(self.axis)] * 2
        check_casting_and_order(self.casting, self.order)
        if axes is not None and not isinstance(axes, list):
            raise TypeError(f"axes is a {type(axes).__name__}; use a list of three tuples")
        axes = [*axes, ()] if axes is not None and len(axes) == 2 and cores == (1, 1) else axes
        if axes is not None and len(axes) != 3:
            raise ValueError(f"axes has {len(axes)} items; give three tuples, for x1, x2 and the result")
        return axes


def _as_matrices(a: View, b: View, cores: Cores) -> tuple[View, View]:
    """For operands that are batches of vectors. As in NumPy, vectors on the left are conjugated."""
    if cores[0] == 1:
        a = a.take([*range(len(a.shape) - 1), None, -1])._replace(conjugate=a.dtype.kind == "c" and not a.conjugate)
    return a, b.take([*range(len(b.shape)), None]) if cores[1] == 1 else b


def describe(
    x1: Any, x2: Any, out: Any, options: Options, precision: str, fixed: Cores | None = None
) -> execution.Call:
    """`fixed` has the operands' counts of core axes, for `vecdot`, `matvec` and `vecmat`."""
    data, options = Operands(), options._replace(order="K") if options.order is None else options
    casting, order = options.casting, options.order
    x1, x2 = adopt_factor(x1, "x1", marks_for(casting)), adopt_factor(x2, "x2", marks_for(casting))
    a, b, weights, promoted = add_operands(data, ("x1", "x2"), x1, x2)
    given = None if out is None else data.add_output("out", out, None)
    axes, cores = options.core_axes(fixed), fixed or (min(2, len(a.shape)), min(2, len(b.shape)))
    for x, count in zip((a, b), cores, strict=True):
        if len(x.shape) < count:
            raise ValueError(f"{x.name} has {len(x.shape)} axes, and this product needs {count} or more; use matmul")
    if axes is not None and all(cores):
        a, b = (x.take(_core_axes(axes[place], place, cores[place], len(x.shape))) for place, x in enumerate((a, b)))
        if weights and _core_axes(axes[1], 1, 2, len(b.shape)) != list(range(len(b.shape))):
            raise ValueError("axes cannot transpose packed or quantised weights; pack the transpose instead")
    is_dot, added = len(a.shape) == len(b.shape) == 1, [count == 1 for count in fixed or ()]
    if fixed:
        a, b = _as_matrices(a, b, fixed)
        a, b, added = (a.take([-1]), b.take([0]), []) if is_dot else (a, b, added)
    whole = result_shape(a, b)
    is_added = [False] * (len(whole) - len(added)) + added  # for each axis of the product: the result lacks it
    shape = tuple(size for size, is_lacking in zip(whole, is_added, strict=True) if not is_lacking)
    moved = list(range(len(shape))) if axes is None else _core_axes(axes[2], 2, sum(cores) - 2, len(shape))
    wanted = tuple(shape[moved.index(axis)] for axis in range(len(shape)))
    if given is not None and given.shape != wanted and not is_dot:
        raise ValueError(f"out has shape {given.shape}, but the result has shape {wanted}; pass an array of that shape")
    asked = None if options.dtype is None else dtypes.as_dtype(options.dtype, "dtype")
    compute, result = _types(a.dtype, promoted if weights else b.dtype, promoted, asked, given and given.dtype, casting)
    if asked is not None and _needs_rounding(promoted, asked, compute):
        a = a._replace(rounded=dtypes.real_part(asked))
        b = b if weights else b._replace(rounded=a.rounded)
    data.device.check_type(result, "dtype")
    if given is None:
        follows = "AaKk" if fixed == (1, 1) else "Aa"
        fortran = order in "Ff" or (order in follows and all(x.is_column_major for x in data.arrays.values()))
        given = View.dense("out", result, wanted, "F" if fortran else "C")
    steps = Steps(data, whole, compute, accumulator(compute))
    steps.scale(sign_of(x1, x2), None, 0)
    own = iter(moved)
    is_reshaped = (axes is not None or any(added)) and not is_dot
    view = given.take([None if is_lacking else next(own) for is_lacking in is_added]) if is_reshaped else given
    cast = _rank(result) < _rank(compute) or (result.kind == "c" and compute.kind != "c")
    types = compute, accumulator(compute)
    problem = Problem(a, b, view, tuple(steps.steps), *types, weights=weights, cast=cast, precision=precision)
    if out is None and is_reshaped:
        execution.prepare(problem, {}, data.device)
        data.allocate(given)
    return problem, {}, data


@planned
def matmul(
    x1: Any,
    x2: Any,
    /,
    out: Any = None,
    *,
    casting: str = "same_kind",
    order: str | None = "K",
    dtype: Any = None,
    subok: bool = True,
    signature: Any = None,
    axes: Any = None,
    axis: Any = None,
    precision: str | None = None,
) -> Any:
    """The matrix product, as `dpnp.matmul`. It also takes bfloat16 arrays, and packed or quantised weights as `x2`.

    `precision` is as in `gemm`, but has no "tf32".
    """
    options = Options(casting, order, dtype, subok, signature, axes, axis)
    return execution.product(describe(x1, x2, out, options, as_precision(precision)), out)
