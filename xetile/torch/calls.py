"""Public calls that PyTorch follows: as one of our operators, or else tied to a backward pass that raises."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from xetile import epilogue as ep
from xetile.base import dtypes
from xetile.core.adoption import adopt
from xetile.epilogue.operation import Operand, Operation
from xetile.linalg.weights.classes import QuantizedWeights
from xetile.runtime.pytorch import refuses_gradients
from xetile.torch import contractions, epilogues, nn_operators, operators
from xetile.torch.library import refuse
from xetile.torch.quantized import ACTIVATIONS, QuantizedTensor
from xetile.tuning.keys import PRECISIONS

_BYTES = torch.int8, torch.uint8
_ADD, _MULTIPLY = ep.bias(0), ep.multiply(0)
_ACTIVATIONS = {"relu": ep.relu(), "gelu": ep.gelu(), "silu": ep.silu()}
_REFUSED = {
    "gemm": "gemm with out, tune, packed weights or an epilogue that has none",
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


def _is_number(x: object) -> bool:
    return x is not None and _are_optional((int, float), x)


@torch.compiler.assume_constant_result
def _torch_type(dtype: Any) -> torch.dtype:
    return dtype if isinstance(dtype, torch.dtype) else getattr(torch, dtypes.as_dtype(dtype, "out_dtype").name)


def _is_real(*tensors: Tensor | None) -> bool:
    return all(x is None or x.is_floating_point() for x in tensors)


def _operand(b: Any, a: Any) -> Any:
    """Quantised weights become a tensor of the activations' type."""
    is_quantized = isinstance(b, QuantizedWeights) and isinstance(a, Tensor) and a.dtype in ACTIVATIONS
    return (
        QuantizedTensor.over(b, a.dtype, is_turned=False) if is_quantized and b._device is adopt(a, "a").device else b
    )


def _with_epilogue(a: Tensor, b: Tensor, c: Any, sizes: Any, options: tuple[Any, ...], epilogue: Any) -> Tensor | None:
    """`options` are alpha, beta, the result's type and the precision."""
    chain = epilogue if isinstance(epilogue, tuple | list) else [epilogue]
    is_real = _is_real(a, b, c) and (options[2] is None or options[2].is_floating_point)
    found = epilogues.described(chain) if is_real and b.ndim > 1 else None
    return None if found is None else epilogues.fused(a, b, c, sizes, *options, found[0], *found[1])[0]


def _gemm(
    a: Any, b: Any, c: Any = None, alpha: Any = 1, beta: Any = 1, epilogue: Any = (), out: Any = None,
    out_dtype: Any = None, precision: Any = None, tune: Any = None,
) -> Tensor | None:  # fmt: skip
    b, numbers = _operand(b, a), isinstance(alpha, int | float) and isinstance(beta, int | float)
    is_plain = out is None and tune is None and precision in (None, "tf32", *PRECISIONS)
    if not (is_plain and numbers and _are_tensors(a, b, a if c is None else c)):
        return None
    options = alpha, beta, None if out_dtype is None else _torch_type(out_dtype), precision
    if isinstance(epilogue, tuple | list) and not epilogue:
        return operators.gemm(a, b, c, *options)
    return _with_epilogue(a, b, c, None, options, epilogue)


def _matmul(x1: Any, x2: Any, /, *more: Any, precision: Any = None, **options: Any) -> Tensor | None:
    x2 = _operand(x2, x1)
    plain = not (more or options) and _are_tensors(x1, x2) and not (x1.dtype in _BYTES and x2.dtype in _BYTES)
    return _gemm(x1, x2, precision=precision) if plain and precision != "tf32" else None


def _grouped_gemm(
    a: Any, b: Any, group_sizes: Any, epilogue: Any = (), out: Any = None, out_dtype: Any = None, tune: Any = None
) -> Tensor | None:
    b = _operand(b, a)
    if not (_are_tensors(a, b) and isinstance(group_sizes, Tensor | list | tuple) and out is None and tune is None):
        return None
    if (a.ndim, b.ndim) != (2, 3):
        return None
    sizes = group_sizes if isinstance(group_sizes, Tensor) else torch.tensor(group_sizes, device=a.device)
    dtype = None if out_dtype is None else _torch_type(out_dtype)
    if isinstance(epilogue, tuple | list) and not epilogue:
        return operators.grouped_gemm(a, b, sizes, dtype)
    return _with_epilogue(a, b, None, sizes, (1.0, 1.0, dtype, None), epilogue)


def _mlp(
    x: Any, w1: Any, w2: Any, b1: Any = None, b2: Any = None, *, activation: Any = "relu", w3: Any = None,
    b3: Any = None, group_sizes: Any = None, epilogue: Any = (), out: Any = None,
) -> Tensor | None:  # fmt: skip
    """Anything but fitting shapes is left to the call itself, which says what is wrong."""
    w1, w2, w3 = (_operand(w, x) for w in (w1, w2, w3))
    layers = [(w1, b1), (w2, b2)] + ([] if w3 is None and b3 is None else [(w3, b3)])
    rank, last = 2 + (group_sizes is not None), list(epilogue) if isinstance(epilogue, tuple | list) else [epilogue]
    is_plain = _are_tensors(x, *(w for w, _ in layers)) and _are_optional((Tensor,), b1, b2, b3) and out is None
    if not (is_plain and isinstance(activation, str) and activation in _ACTIVATIONS and _is_real(x, w1, w2, w3)):
        return None
    if any(w.ndim != rank or (b is not None and b.shape != (*w.shape[:-2], w.shape[-1])) for w, b in layers):
        return None
    if (w3 is not None and w3.shape != w1.shape) or epilogues.described(last) is None:
        return None
    dtype = x.dtype
    for w, _ in layers:
        dtype = torch.promote_types(dtype, w.dtype)

    def product(a: Tensor, w: Tensor, bias: Tensor | None, *steps: Any) -> Any:
        chain = [*([] if bias is None else [_step(_ADD, bias if rank == 2 else bias[:, None])]), *steps]
        if rank == 2:
            return _gemm(a, w, epilogue=chain, out_dtype=dtype)
        return _grouped_gemm(a, w, group_sizes, chain, out_dtype=dtype)

    gate = [] if w3 is None else [_step(_MULTIPLY, product(x, w3, b3))]
    hidden = product(x, w1, b1, _ACTIVATIONS[activation], *gate)
    return None if hidden is None else product(hidden, w2, b2, *last)


def _step(like: Operation, array: Tensor) -> Operation:
    return Operation(like.label, like.formula, (Operand("an array", array),))


def _einsum(*operands: Any, optimize: Any = False, precision: Any = None, **options: Any) -> Tensor | None:
    is_plain = not options and isinstance(optimize, bool) and precision in (None, *PRECISIONS)
    if not (is_plain and 2 <= len(operands) <= 1 + contractions.MOST and isinstance(operands[0], str)):
        return None
    text, *arrays = operands
    is_inexact = _are_tensors(*arrays) and all(x.is_floating_point() or x.is_complex() for x in arrays)
    return contractions.einsum(text, precision, *arrays) if is_inexact else None


def _softmax(x: Any, axis: Any = -1, *, scale: Any = 1.0, out: Any = None) -> Tensor | None:
    is_plain = _are_tensors(x) and out is None and type(axis) is int and _is_number(scale)
    return nn_operators.softmax(x, axis, scale) if is_plain else None


def _layer_norm(
    x: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5, *, return_stats: Any = False, out: Any = None
) -> Tensor | None:
    is_plain = _are_tensors(x) and _are_optional((Tensor,), weight, bias) and _is_number(eps) and out is None
    return nn_operators.layer_norm(x, weight, bias, eps)[0] if is_plain and return_stats is False else None


def _rms_norm(
    x: Any, weight: Any = None, eps: Any = 1e-6, *, return_stats: Any = False, out: Any = None
) -> Tensor | None:
    is_plain = _are_tensors(x) and _are_optional((Tensor,), weight) and _is_number(eps) and out is None
    return nn_operators.rms_norm(x, weight, eps)[0] if is_plain and return_stats is False else None


def _attention(
    q: Any, k: Any, v: Any, mask: Any = None, causal: Any = False, scale: Any = None, *, lengths: Any = None,
    block_table: Any = None, window: Any = None, softcap: Any = None, k_scale: Any = None, v_scale: Any = None,
    sinks: Any = None, out: Any = None, precision: Any = None,
) -> Tensor | None:  # fmt: skip
    lower_right = isinstance(causal, str) and causal == "lower_right"
    if not (
        _are_tensors(q, k, v)
        and out is None
        and (lower_right or isinstance(causal, bool))
        and _are_optional((Tensor,), mask, sinks)
        and precision in (None, *PRECISIONS)
        and _are_optional((Tensor, list, tuple), lengths, block_table)
        and _are_optional((int, torch.SymInt), window)
        and _are_optional((int, float), scale, softcap)
        and _are_optional((Tensor, int, float), k_scale, v_scale)
    ):
        return None
    tables = [torch.tensor(x, device=q.device) if isinstance(x, list | tuple) else x for x in (lengths, block_table)]
    arrays = [x if isinstance(x, Tensor) else None for x in (k_scale, v_scale)]
    numbers = [None if isinstance(x, Tensor) else x for x in (k_scale, v_scale)]
    options = lower_right or causal, scale, lower_right, window, softcap
    return nn_operators.attention(q, k, v, mask, *options, *tables, *arrays, *numbers, sinks, precision)


_CALLS: dict[str, Callable[..., Tensor | None]] = {
    "attention": _attention,
    "einsum": _einsum,
    "gemm": _gemm,
    "grouped_gemm": _grouped_gemm,
    "layer_norm": _layer_norm,
    "matmul": _matmul,
    "mlp": _mlp,
    "rms_norm": _rms_norm,
    "softmax": _softmax,
}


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
