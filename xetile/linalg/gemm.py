"""`gemm`: the general product."""

from collections.abc import Sequence
from typing import Any

from xetile.base import dtypes
from xetile.base.arrays import CONJUGATED, SIGNS
from xetile.base.dtypes import BYTES, DType, accumulator
from xetile.core import COL_MAJOR, Operands, View
from xetile.core.adoption import adopt_factor
from xetile.core.public import planned_with
from xetile.core.tensor import sign_of
from xetile.epilogue.operation import Operation
from xetile.layout.views import NullTensorView
from xetile.linalg import execution
from xetile.linalg.problem import Problem, as_precision, result_shape
from xetile.linalg.steps import Steps, number_type, operations
from xetile.linalg.weights.classes import add_operands
from xetile.tuning.keys import normalize

_NUMBERS = int, float, complex  # those that can take an operand's sign


def natural_type(a: DType, b: DType, chain: Sequence[Operation] = ()) -> DType:
    """Of the result, unless the caller names another."""
    return (chain[-1].result if chain else None) or (dtypes.int32 if {a, b} <= BYTES else dtypes.promote(a, b))


def _result_type(natural: DType, out: View | None, out_dtype: Any, tune: dict[str, Any]) -> DType:
    if out_dtype is not None:
        dtype = dtypes.as_dtype(out_dtype, "out_dtype")
        if out is not None and out.dtype != dtype:
            raise TypeError(f"out is {out.dtype}, but out_dtype is {dtype}; give only one of them")
        return dtype
    if out is not None:
        return out.dtype
    return (
        dtypes.as_dtype(tune["data_type_c"].replace("tf32", "fp32"), "data_type_c")
        if "data_type_c" in tune
        else natural
    )


def _product_type(promoted: DType, result: DType) -> DType:
    """Sums are as wide as a result of their own kind needs."""
    if promoted.kind == "c" and result.kind != "c":
        raise TypeError(f"out or out_dtype is {result}, which cannot hold a {promoted} product; use a complex type")
    if result.kind == "c" or (result == dtypes.float64 and dtypes.is_float(promoted)):
        return dtypes.promote(promoted, result)
    return result if result.kind in "iu" and promoted.kind in "iu" and result.itemsize == 8 else promoted


def _groups(data: Operands, a: View, b: View, group_sizes: Any) -> View:
    if (len(a.shape), len(b.shape)) != (2, 3) or not b.shape[0]:
        raise ValueError(f"a has shape {a.shape}, and b {b.shape}; give (M, K), and (G, K, N) with at least one group")
    sizes = data.add("group_sizes", group_sizes)
    if sizes.shape != b.shape[:1]:
        raise ValueError(f"group_sizes has shape {sizes.shape}; give a vector with a size for each of b's {b.shape[0]}")
    return sizes


def describe(
    a: Any,
    b: Any,
    c: Any,
    alpha: Any,
    beta: Any,
    epilogue: Any,
    out: Any,
    out_dtype: Any,
    precision: Any,
    tune: Any,
    group_sizes: Any = None,
) -> execution.Call:
    """Checks `gemm`'s arguments, and parts their geometry from their data."""
    splitting = as_precision(precision, "tf32")
    c = None if isinstance(c, NullTensorView) else c
    data, keys, chain = Operands(), normalize(tune), operations(epilogue)
    if policy := keys.pop("epilogue_policy", ()):
        if chain:
            raise ValueError("epilogue and tune['epilogue_policy'] are both given; put all operations in one of them")
        chain = operations(policy)
    # A tune key may look at an element's sign.
    marks = SIGNS if isinstance(alpha, _NUMBERS) and not keys else CONJUGATED
    a, b = adopt_factor(a, "a", marks), adopt_factor(b, "b", marks)
    c = adopt_factor(c, "c", SIGNS if isinstance(beta, _NUMBERS) else CONJUGATED)
    alpha = -alpha if sign_of(a, b) < 0 else alpha
    beta = -beta if sign_of(c) < 0 else beta
    left, right, weights, promoted = add_operands(data, ("a", "b"), a, b)
    groups = None if group_sizes is None else _groups(data, left, right, group_sizes)
    shape = result_shape(left, right)[groups is not None :]
    given = None if out is None else data.add_output("out", out, shape)
    types = (promoted, promoted) if weights and weights.bits else (left.dtype, right.dtype)
    promoted, result = natural_type(*types), _result_type(natural_type(*types, chain), given, out_dtype, keys)
    data.device.check_type(result, "out_dtype")
    dtype = _product_type(promoted, result)
    wide = keys.get("data_type_acc") in ("fp64", "int64")
    acc = dtypes.as_dtype(keys["data_type_acc"], "tune") if wide else accumulator(dtype)
    factors = (alpha,) if c is None or (isinstance(beta, int | float) and beta == 0) else (alpha, c, beta)
    steps = Steps(data, shape, dtype, acc, number_type(dtype, acc, result, factors, chain), groups and groups.shape[0])
    if dtype in (dtypes.uint32, dtypes.uint64) and (chain or steps.numbers.kind == "f"):
        steps.unsign()
    steps.scale(alpha, c, beta)
    for index, operation in enumerate(chain):
        steps.append(index, operation, len(right.shape) > 1)
    if given is None:
        given = View.dense("out", result, shape)
        if keys.get("memory_layout_c") == COL_MAJOR and len(shape) > 1:
            given = View.dense("out", result, given.mT.shape).mT
    tf32 = precision == "tf32" or (left.tf32 and right.tf32 and acc == dtypes.float32 == dtype)
    parts = left, right, given, steps.finish(result), dtype, accumulator(dtype), tf32
    return Problem(*parts, weights=weights, groups=groups, precision=splitting), keys, data


@planned_with("alpha", "beta")
def gemm(
    a: Any,
    b: Any,
    c: Any = None,
    alpha: complex = 1,
    beta: complex = 1,
    epilogue: Any = (),
    out: Any = None,
    out_dtype: Any = None,
    precision: str | None = None,
    tune: Any = None,
) -> Any:
    """`epilogue(alpha * a @ b + beta * c)` in one launch, which is not awaited.

    `a` and `b` follow `matmul`'s rules for vectors and batches, and `b` may be packed or quantised. `c` broadcasts to
    the result, and is not read if `beta` is 0. The result has the promoted type, or int32 for 8-bit integers, unless
    `out` or `out_dtype` names another. `precision="tf32"` rounds float32 operands to 10 bits of mantissa, and "bf16x2"
    and "bf16" to 16 and 8. "split" demands narrow products at full accuracy, and "native" forbids them. `tune` is a
    dict of XeTLA's tune keys.
    """
    return execution.product(describe(a, b, c, alpha, beta, epilogue, out, out_dtype, precision, tune), out)
