"""Our operations as `torch.library` operators, with their shapes for `torch.compile` and their gradients."""

from typing import Any

import torch
from torch import Tensor

from xetile import nn
from xetile.hardware import dtypes
from xetile.linalg import gemm as products
from xetile.torch import weights

_BYTES = torch.int8, torch.uint8


@torch.library.custom_op("xetile::refuse", mutates_args=())
def _refuse(gradient: Tensor, like: Tensor, what: str) -> Tensor:
    """An operator, so that a compiled backward pass raises when it runs, and not when it is traced."""
    raise RuntimeError(f"xetile has no gradient for {what}; use PyTorch's own where you train, or detach the inputs")


_refuse.register_fake(lambda gradient, like, what: torch.empty_like(like))


def _keep_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*(x if isinstance(x, Tensor) else None for x in inputs))
    ctx.options = [x for x in inputs if not isinstance(x, Tensor)]


def _refusals(ctx: Any, gradient: Tensor, what: str) -> tuple[Tensor | None, ...]:
    pairs = zip(ctx.saved_tensors, ctx.needs_input_grad, strict=False)
    return tuple(_refuse(gradient, x, what) if needed else None for x, needed in pairs)


@torch.library.custom_op("xetile::gemm", mutates_args=())
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    out_dtype: torch.dtype | None = None,
    precision: str | None = None,
) -> Tensor:
    """`alpha * a @ b + beta * c`, as `xetile.gemm`, with gradients for all three."""
    dtype = str(_product_type(a, b, out_dtype)).removeprefix("torch.")
    with torch.no_grad():
        return products.gemm(a, b, c, alpha, beta, out_dtype=dtype, precision=precision)


def _product_type(a: Tensor, b: Tensor, out_dtype: torch.dtype | None) -> torch.dtype:
    left, right = (dtypes.as_dtype(str(x.dtype).removeprefix("torch."), name) for name, x in (("a", a), ("b", b)))
    return getattr(torch, products.natural_type(left, right).name) if out_dtype is None else out_dtype


@gemm.register_fake
def _(
    a: Any, b: Any, c: Any = None, alpha: Any = 1, beta: Any = 1, out_dtype: Any = None, precision: Any = None
) -> Any:
    if a.device != b.device:
        raise ValueError(f"b is on {b.device}, and a on {a.device}; move one of them to the other's")
    torch._check(a.shape[-1] == b.shape[-min(2, b.ndim)], lambda: f"a is {a.shape} and b is {b.shape}; their K differ")
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return a.new_empty((*batch, *a.shape[-2:-1], *b.shape[-1:][: b.ndim - 1]), dtype=_product_type(a, b, out_dtype))


def _slopes(slope: Tensor, a: Tensor, b: Tensor, needed: Any, alpha: float, precision: str | None) -> list[Any]:
    """Of a product by its operands. Autograd sums over the axes along which one was broadcast."""
    if any(x.is_complex() != slope.is_complex() for x in (a, b)):
        return [
            _refuse(slope, x, "a real times a complex matrix") if need else None
            for x, need in zip((a, b), needed, strict=True)
        ]

    def product(x: Tensor, y: Tensor) -> Tensor:
        return gemm(x.resolve_conj(), y.resolve_conj(), None, alpha, 1.0, None, precision)

    left, right = a.unsqueeze(0) if a.ndim == 1 else a, b.unsqueeze(1) if b.ndim == 1 else b
    slope = slope.unsqueeze(-1) if b.ndim == 1 else slope
    slope = slope.unsqueeze(-2) if a.ndim == 1 else slope
    by_a = by_b = None
    if needed[0]:
        by_a = product(slope, right.mH)
    if needed[1]:
        rows, slope = (x.flatten(0, -2) if right.ndim == 2 else x for x in (left, slope))
        by_b = product(rows.mH, slope)
    return [by_a, by_b.squeeze(-1) if by_b is not None and b.ndim == 1 else by_b]


def _gemm_backward(ctx: Any, slope: Tensor) -> tuple[Any, ...]:
    (a, b, *_), (alpha, beta, _, precision), needed = (
        ctx.saved_tensors,
        ctx.options[-4:],
        (*ctx.needs_input_grad, False),
    )
    return *_slopes(slope, a, b, needed[:2], alpha, precision), slope * beta if needed[2] else None, *[None] * 4


gemm.register_autograd(_gemm_backward, setup_context=_keep_inputs)


@torch.library.custom_op("xetile::attention", mutates_args=())
def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, causal: bool = False, scale: float | None = None
) -> Tensor:
    """As `xetile.nn.attention`. It has no gradient."""
    with torch.no_grad():
        return nn.attention(q, k, v, mask, causal, scale)


@attention.register_fake
def _(q: Any, k: Any, v: Any, mask: Any = None, causal: Any = False, scale: Any = None) -> Any:
    dtype = torch.promote_types(torch.promote_types(q.dtype, k.dtype), v.dtype)
    return q.new_empty((*q.shape[:-1], v.shape[-1]), dtype=dtype)


attention.register_autograd(lambda ctx, slope: _refusals(ctx, slope, "attention"), setup_context=_keep_inputs)


@torch.library.custom_op("xetile::linear", mutates_args=())
def linear(x: Tensor, weight: Tensor, bias: Tensor | None, bits: int, group_size: int) -> Tensor:
    with torch.no_grad():
        return weights.linear(x, weight, bias, bits, group_size)


linear.register_fake(lambda x, weight, *_: x.new_empty((*x.shape[:-1], weight.shape[0])))


def _linear_backward(ctx: Any, slope: Tensor) -> tuple[Any, ...]:
    (x, weight, *_), needed = ctx.saved_tensors, ctx.needs_input_grad
    if ctx.options[-2]:
        return _refusals(ctx, slope, "quantised weights")
    by_x, by_weight = _slopes(slope, x, weight.T, needed[:2], 1.0, None)
    return by_x, None if by_weight is None else by_weight.T, slope if needed[2] else None, None, None


linear.register_autograd(_linear_backward, setup_context=_keep_inputs)


def _gemm_call(
    a: Any, b: Any, c: Any = None, alpha: Any = 1, beta: Any = 1, epilogue: Any = (), out: Any = None,
    out_dtype: Any = None, precision: Any = None, tune: Any = None,
) -> Any:  # fmt: skip
    plain = isinstance(epilogue, tuple | list) and not epilogue and out is None and tune is None
    numbers = isinstance(alpha, int | float) and isinstance(beta, int | float) and precision in (None, "tf32")
    if not (plain and numbers and _are_tensors(a, b, a if c is None else c)):
        return None
    return gemm(a, b, c, alpha, beta, None if out_dtype is None else _torch_type(out_dtype), precision)


def _matmul_call(x1: Any, x2: Any, /, *more: Any, **options: Any) -> Any:
    plain = not (more or options) and _are_tensors(x1, x2) and not (x1.dtype in _BYTES and x2.dtype in _BYTES)
    return gemm(x1, x2) if plain else None


def _attention_call(
    q: Any, k: Any, v: Any, mask: Any = None, causal: Any = False, scale: Any = None, **options: Any
) -> Any:
    plain = (
        all(x is None for x in options.values())
        and isinstance(causal, bool)
        and (scale is None or isinstance(scale, int | float))
    )
    return (
        attention(q, k, v, mask, causal, scale)
        if plain and _are_tensors(q, k, v, q if mask is None else mask)
        else None
    )


def _are_tensors(*arrays: Any) -> bool:
    return all(isinstance(x, Tensor) for x in arrays)


@torch.compiler.assume_constant_result
def _torch_type(dtype: Any) -> Any:
    return getattr(torch, dtypes.as_dtype(dtype, "out_dtype").name)


_CALLS: dict[str, Any] = {"gemm": _gemm_call, "matmul": _matmul_call, "attention": _attention_call}


def as_operator(name: str, args: Any, options: dict[str, Any]) -> Any:
    """The result of a public call through its operator; None if there is none for these arguments."""
    return _CALLS[name](*args, **options) if name in _CALLS else None


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, what: str, result: Tensor, *inputs: Tensor) -> Tensor:
        ctx.what = what
        return result.detach()

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> Any:
        return _refuse(slope, slope, ctx.what)


def without_gradient(name: str, result: Any, inputs: list[Tensor]) -> Any:
    """Ties a call's results to its inputs, so that a backward pass raises, and does not quietly leave the call out."""
    if isinstance(result, tuple):
        return tuple(without_gradient(name, x, inputs) for x in result)
    what = {"gemm": "gemm with an epilogue, out, tune or laid-out weights", "__call__": "a plan"}.get(name, name)
    return _NoGradient.apply(what, result, *inputs) if isinstance(result, Tensor) else result
