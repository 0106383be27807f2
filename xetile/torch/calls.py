"""Public calls that PyTorch follows: as one of our operators, or else tied to a backward pass that raises."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from xetile.base import dtypes
from xetile.runtime.pytorch import refuses_gradients
from xetile.torch import operators
from xetile.torch.library import refuse
from xetile.tuning.keys import PRECISIONS

_BYTES = torch.int8, torch.uint8
_REFUSED = {
    "gemm": "gemm with an epilogue, out, tune or laid-out weights",
    "_call_plan": "a plan",
    "_run_plan": "a tensor plan",
    "_pick": "picking from weights",
    "_copy": "a box copy",
    "launch_kernel": "a tile kernel",
}


def _are_tensors(*arrays: object) -> bool:
    return all(isinstance(x, Tensor) for x in arrays)


def _are_optional(kinds: tuple[type, ...], *values: object) -> bool:
    return all(x is None or (isinstance(x, kinds) and not isinstance(x, bool)) for x in values)


@torch.compiler.assume_constant_result
def _torch_type(dtype: Any) -> torch.dtype:
    return getattr(torch, dtypes.as_dtype(dtype, "out_dtype").name)


def _gemm(
    a: Any, b: Any, c: Any = None, alpha: Any = 1, beta: Any = 1, epilogue: Any = (), out: Any = None,
    out_dtype: Any = None, precision: Any = None, tune: Any = None,
) -> Tensor | None:  # fmt: skip
    plain = isinstance(epilogue, tuple | list) and not epilogue and out is None and tune is None
    numbers = (
        isinstance(alpha, int | float) and isinstance(beta, int | float) and precision in (None, "tf32", *PRECISIONS)
    )
    if not (plain and numbers and _are_tensors(a, b, a if c is None else c)):
        return None
    return operators.gemm(a, b, c, alpha, beta, None if out_dtype is None else _torch_type(out_dtype), precision)


def _matmul(x1: Any, x2: Any, /, *more: Any, **options: Any) -> Tensor | None:
    plain = not (more or options) and _are_tensors(x1, x2) and not (x1.dtype in _BYTES and x2.dtype in _BYTES)
    return operators.gemm(x1, x2) if plain else None


def _attention(
    q: Any, k: Any, v: Any, mask: Any = None, causal: Any = False, scale: Any = None, *, lengths: Any = None,
    block_table: Any = None, window: Any = None, softcap: Any = None, k_scale: Any = None, v_scale: Any = None,
    out: Any = None,
) -> Tensor | None:  # fmt: skip
    lower_right = isinstance(causal, str) and causal == "lower_right"
    if not (
        _are_tensors(q, k, v)
        and out is None
        and (lower_right or isinstance(causal, bool))
        and _are_optional((Tensor,), mask)
        and _are_optional((Tensor, list, tuple), lengths, block_table)
        and _are_optional((int, torch.SymInt), window)
        and _are_optional((int, float), scale, softcap)
        and _are_optional((Tensor, int, float), k_scale, v_scale)
    ):
        return None
    tables = [torch.tensor(x, device=q.device) if isinstance(x, list | tuple) else x for x in (lengths, block_table)]
    arrays = [x if isinstance(x, Tensor) else None for x in (k_scale, v_scale)]
    numbers = [None if isinstance(x, Tensor) else x for x in (k_scale, v_scale)]
    return operators.attention(
        q, k, v, mask, lower_right or causal, scale, lower_right, window, softcap, *tables, *arrays, *numbers
    )


_CALLS: dict[str, Callable[..., Tensor | None]] = {"gemm": _gemm, "matmul": _matmul, "attention": _attention}


def as_operator(name: str, args: tuple[Any, ...], options: dict[str, Any]) -> Tensor | None:
    """The result of a public call through its operator, or None if there is none for these arguments."""
    return _CALLS[name](*args, **options) if name in _CALLS else None


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, what: str, in_place: bool, *inputs: Tensor) -> Tensor:
        ctx.refused = what
        if in_place:
            ctx.mark_dirty(result)
        return result if in_place else result.detach()

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> Tensor:
        return refuse(slope, slope, ctx.refused)


def without_gradient(name: str, result: Any, written: list[Tensor | None], inputs: list[Tensor]) -> Any:
    """Ties what a call gives or writes to its inputs, so that a backward pass raises, and does not leave it out."""
    what = _REFUSED.get(name, name)
    for x in written:
        if x is not None and (x.is_floating_point() or x.is_complex()) and not refuses_gradients(x):
            _NoGradient.apply(x if x._base is None else x._base, what, True, *inputs)

    def tied(x: Any) -> Any:
        is_new = isinstance(x, Tensor) and not any(x is y for y in written)
        return _NoGradient.apply(x, what, False, *inputs) if is_new else x

    return tuple(map(tied, result)) if isinstance(result, tuple) else tied(result)
