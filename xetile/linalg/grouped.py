"""`grouped_gemm`, and the gated pair of products that begins a layer of experts or of a transformer."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from xetile import epilogue as ep
from xetile.base import dtypes
from xetile.core import ALIGNMENT, Tensor, View
from xetile.core.adoption import adopt
from xetile.core.public import planned
from xetile.epilogue.operation import Operation, Step
from xetile.epilogue.scaling import ADD
from xetile.group.groups import FEW_GROUPS, running_totals
from xetile.linalg import execution
from xetile.linalg.gemm import describe
from xetile.linalg.integers import Known, check_known, integers
from xetile.linalg.planning import expanding
from xetile.linalg.problem import NOTHING
from xetile.linalg.weights.classes import Weights, add_operands


def _check_sizes(shape: tuple[int, ...], sizes: Known | None) -> None:
    if sizes is not None and (least := int(sizes.min(initial=0))) < 0:
        raise ValueError(f"group_sizes has {least}; use sizes of 0 or more")
    if sizes is not None and len(shape) == 2 and 0 < shape[0] < (total := sizes.sum(dtype=float)):
        raise ValueError(f"group_sizes adds up to {total:.0f}, but there are {shape[0]} rows; use sizes that fit them")


def group_table(a: Any, group_sizes: Any) -> Tensor:
    """The groups as `GroupedGrid` reads them, beside `a`: the sizes of a few, and the running totals of many."""
    given = integers(adopt(getattr(a, "buffer", a), "a").device, group_sizes, "group_sizes")
    check_known(functools.partial(_check_sizes, a.shape), given)
    sizes = given.tensor
    if sizes.ndim != 1 or sizes.size <= FEW_GROUPS:
        return sizes
    totals: Tensor = sizes.device.empty(View.dense("totals", dtypes.int32, sizes.shape), sizes.space)
    running_totals[1](sizes, totals)
    return totals


def multiply_groups(
    a: Any, b: Any, table: Tensor, epilogue: Any, out: Any, out_dtype: Any = None, tune: Any = None
) -> Any:
    """`grouped_gemm`, for a `group_table`."""
    return execution.product(describe(a, b, None, 1, 1, epilogue, out, out_dtype, None, tune, table), out)


@planned
def grouped_gemm(
    a: Any, b: Any, group_sizes: Any, epilogue: Any = (), out: Any = None, out_dtype: Any = None, tune: Any = None
) -> Any:
    """Consecutive runs of `group_sizes[g]` rows of `a`, which is (M, K), times `b[g]`.

    `b` is (G, K, N), and may be packed or quantised. Rows past the sum of the sizes are zero. Sizes that the host knows
    must fit M. On a device they are not awaited: a negative one counts as zero, and all end at row M. An epilogue's
    array broadcasts to (G, M, N), so a bias of shape (G, 1, N) is each group's own. The other arguments are as in
    `gemm`.
    """
    return multiply_groups(a, b, group_table(a, group_sizes), epilogue, out, out_dtype, tune)


def _are_alike(gate: Any, up: Any) -> bool:
    """Whether one kernel can read either."""
    if isinstance(gate, Weights) or isinstance(up, Weights):
        return type(gate) is type(up) and gate._format == up._format
    return (gate.dtype, gate.strides) == (up.dtype, up.strides) and (gate.pointer - up.pointer) % ALIGNMENT == 0


def gated(a: Any, gate: Any, up: Any, bias: Any, steps: Sequence[Operation], out: Tensor, sizes: Any) -> None:
    """`out = steps(a @ gate) * (a @ up + bias)`, of checked matrices, and with a `group_table` or None as `sizes`.

    It is one launch if the two weights are alike, and need not be expanded.
    """
    kept = out.device.empty(View.dense("kept", out.dtype, out.shape))
    chain = [*steps, ep.multiply(kept)]

    def product(b: Any, epilogue: Any, to: Tensor) -> execution.Call:
        return describe(a, b, None, 1, 1, epilogue, to, None, None, None, sizes)

    def pair() -> execution.Call:
        problem, tune, data = product(gate, chain, out)
        problem, b = replace(problem, copyable=NOTHING), add_operands(data, ("a", "up"), a, up)[1]
        added = () if bias is None else (Step("bias", ADD, (data.add("bias", bias),)),)
        return replace(problem, first=replace(problem, b=b, out=data.add("kept", kept), steps=added)), tune, data

    alone = product(up, [] if bias is None else [ep.bias(bias)], kept)
    if _are_alike(gate, up) and not expanding.is_worth(alone[0], out.device.machine.target):
        execution.run(*pair())
    else:
        execution.run(*alone)
        execution.run(*product(gate, chain, out))
