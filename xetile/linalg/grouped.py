"""`grouped_gemm`, and the gated pair of products that begins a layer of experts or of a transformer."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from xetile import epilogue as ep
from xetile.core import ALIGNMENT, Tensor, View
from xetile.epilogue.operation import Operation, Step
from xetile.epilogue.scaling import ADD
from xetile.linalg import execution, repeats
from xetile.linalg.gemm import describe
from xetile.linalg.problem import NOTHING
from xetile.linalg.weights.classes import Weights, add_operands
from xetile.runtime.adoption import adopt, integers_on
from xetile.runtime.pytorch import known_to_torch


def sizes_beside(a: Any, group_sizes: Any) -> Any:
    """A list is checked, which costs no wait."""
    sizes = integers_on(adopt(getattr(a, "buffer", a), "a").device, group_sizes, "group_sizes")
    if isinstance(group_sizes, list | tuple) and np.min(group_sizes, initial=0) < 0:
        raise ValueError(f"group_sizes has {np.min(group_sizes)}; use sizes of 0 or more")
    return sizes


@known_to_torch
def grouped_gemm(
    a: Any, b: Any, group_sizes: Any, epilogue: Any = (), out: Any = None, out_dtype: Any = None, tune: Any = None
) -> Any:
    """Consecutive runs of `group_sizes[g]` rows of `a`, which is (M, K), times `b[g]`, in one launch.

    `b` is (G, K, N), and may be packed or quantised. The sizes are read on the device, where a negative one counts as
    zero and all end at row M. Rows past their sum are zero. An epilogue's array broadcasts to (G, M, N), so a bias of
    shape (G, 1, N) is each group's own. The other arguments are as in `gemm`.
    """
    sizes = sizes_beside(a, group_sizes)
    return repeats.run(
        {"a": a, "b": b, "alpha": 1, "group_sizes": sizes, "out": out},
        epilogue,
        ("grouped", type(out_dtype), repr(out_dtype)) if tune is None else None,
        lambda: describe(a, b, None, 1, 1, epilogue, out, out_dtype, None, tune, sizes),
    )


def _are_alike(gate: Any, up: Any) -> bool:
    """Whether one kernel can read either."""
    if isinstance(gate, Weights) or isinstance(up, Weights):
        return type(gate) is type(up) and gate._format == up._format
    return (gate.dtype, gate.strides) == (up.dtype, up.strides) and (gate.pointer - up.pointer) % ALIGNMENT == 0


def gated(a: Any, gate: Any, up: Any, bias: Any, steps: Sequence[Operation], out: Tensor, sizes: Any) -> None:
    """`out = steps(a @ gate) * (a @ up + bias)`, of checked matrices. It is one launch if the two weights are alike."""
    kept = out.device.empty(View.dense("kept", out.dtype, out.shape))
    chain = [*steps, ep.multiply(kept)]

    def product(b: Any, epilogue: Any, to: Tensor) -> execution.Call:
        return describe(a, b, None, 1, 1, epilogue, to, None, None, None, sizes)

    def pair() -> execution.Call:
        problem, tune, data = product(gate, chain, out)
        problem, b = replace(problem, copyable=NOTHING), add_operands(data, ("a", "up"), a, up)[1]
        added = () if bias is None else (Step("bias", ADD, (data.add("bias", bias),)),)
        return replace(problem, first=replace(problem, b=b, out=data.add("kept", kept), steps=added)), tune, data

    if _are_alike(gate, up):
        arguments = {
            "a": a,
            "b": gate,
            "alpha": 1,
            "up": up,
            "bias": bias,
            "kept": kept,
            "group_sizes": sizes,
            "out": out,
        }
        repeats.run(arguments, chain, "gated", pair)
    else:
        execution.run(*product(up, [] if bias is None else [ep.bias(bias)], kept))
        execution.run(*product(gate, chain, out))
