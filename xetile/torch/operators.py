"""Our products as PyTorch's operators, with their shapes, their derivatives and their rules for `vmap`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from xetile.base import dtypes
from xetile.base.dtypes import DType
from xetile.linalg import gemm as products
from xetile.linalg import grouped
from xetile.nn import gradients
from xetile.torch.library import Axes, Rules, define, refuse


def our_type(dtype: torch.dtype, argument: str) -> DType:
    return dtypes.as_dtype(str(dtype).removeprefix("torch."), argument)


def product_type(a: Tensor, b: Tensor, out_dtype: torch.dtype | None) -> torch.dtype:
    return out_dtype or getattr(torch, products.natural_type(our_type(a.dtype, "a"), our_type(b.dtype, "b")).name)


def _gemm(
    a: Tensor, b: Tensor, c: Tensor | None, alpha: float, beta: float, dtype: torch.dtype | None, precision: str | None
) -> Tensor:
    out_dtype = None if dtype is None else our_type(dtype, "out_dtype")
    return products.gemm(a, b, c, alpha, beta, out_dtype=out_dtype, precision=precision)


def gemm_shape(
    a: Tensor, b: Tensor, c: Tensor | None, alpha: float, beta: float, dtype: torch.dtype | None, precision: str | None
) -> Tensor:
    if a.device != b.device:
        raise ValueError(f"b is on {b.device}, and a on {a.device}; move one of them to the other's")
    torch._check(a.shape[-1] == b.shape[-min(2, b.ndim)], lambda: f"a is {a.shape} and b is {b.shape}; their K differ")
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return a.new_empty((*batch, *a.shape[-2:-1], *b.shape[-1:][: b.ndim - 1]), dtype=product_type(a, b, dtype))


def _gemm_batched(count: int, axes: Axes, a: Tensor, b: Tensor, c: Tensor | None, *options: Any) -> Tensor:
    """Vectors become matrices, and the mapped axis becomes the first of the batch."""

    def stacked(x: Tensor, axis: int | None) -> Tensor:
        return x.unsqueeze(0) if axis is None else x.movedim(axis, 0)

    def with_rank(x: Tensor, rank: int) -> Tensor:
        return x[(slice(None), *[None] * (rank - x.ndim))]

    a, b = stacked(a, axes[0]), stacked(b, axes[1])
    a_is_vector, b_is_vector = a.ndim == 2, b.ndim == 2
    a, b = a.unsqueeze(1) if a_is_vector else a, b.unsqueeze(2) if b_is_vector else b
    rank = max(a.ndim, b.ndim)
    a, b = with_rank(a, rank), with_rank(b, rank)
    if c is not None:
        c = with_rank(stacked(c, axes[2]), rank - a_is_vector - b_is_vector)
        c = c.unsqueeze(-1) if b_is_vector else c
        c = c.unsqueeze(-2) if a_is_vector else c
    result = gemm(a.expand(count, *a.shape[1:]), b, c, *options)
    result = result.squeeze(-2) if a_is_vector else result
    return result.squeeze(-1) if b_is_vector else result


def gemm_slopes(
    slope: Tensor, operands: Sequence[Any], needed: Sequence[bool], alpha: float, beta: float, precision: str | None
) -> list[Tensor | None]:
    """By a, b and c. Autograd sums over the axes along which an argument was broadcast."""
    a, b, c = operands
    by_a = by_b = by_c = None
    if needed[2]:
        by_c = (slope if c.is_complex() else slope.real) * beta
    if any(x.is_complex() != slope.is_complex() for x in (a, b)):
        what = "a real times a complex matrix"
        return [*(refuse(slope, x, what) if need else None for x, need in zip((a, b), needed, strict=False)), by_c]
    left = a.unsqueeze(0) if a.ndim == 1 else a
    right = b.unsqueeze(1) if b.ndim == 1 else b
    slope = slope.unsqueeze(-1) if b.ndim == 1 else slope
    slope = slope.unsqueeze(-2) if a.ndim == 1 else slope
    options = None, alpha, 1.0, None, precision
    if needed[0]:
        by_a = gemm(slope, right.mH, *options)
    if needed[1]:
        if right.ndim == 2:
            left, slope = left.flatten(0, -2), slope.flatten(0, -2)
        is_transposed = right.stride(-2) == 1  # as a layer's weight is, whose gradient then needs no copy
        by_b = gemm(slope.mT, left.conj(), *options).mT if is_transposed else gemm(left.mH, slope, *options)
        by_b = by_b.squeeze(-1) if b.ndim == 1 else by_b
    return [by_a, by_b, by_c]


class _GemmRules(Rules):
    @staticmethod
    def derivatives(ctx: Any, slope: Tensor, needed: Sequence[bool]) -> Sequence[Tensor | None]:
        alpha, beta, _, precision = ctx.options[3:]
        return gemm_slopes(slope, ctx.saved_tensors[:3], needed, alpha, beta, precision)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensor:
        a, b = ctx.saved_tensors[:2]
        along_a, along_b, along_c = tangents[2:5]
        alpha, beta, out_dtype, precision = ctx.options[3:]
        options = product_type(a, b, out_dtype), precision
        total = gemm(torch.zeros_like(a) if along_a is None else along_a, b, along_c, alpha, beta, *options)
        return total if along_b is None else gemm(a, along_b, total, alpha, 1.0, *options)


gemm = define(
    "gemm(Tensor a, Tensor b, Tensor? c=None, float alpha=1.0, float beta=1.0, ScalarType? out_dtype=None, "
    "str? precision=None) -> Tensor",
    _gemm,
    gemm_shape,
    _GemmRules,
    _gemm_batched,
)
gemm.__doc__ = "`alpha * a @ b + beta * c`, as `xetile.gemm`, with derivatives for all three."


def grouped_slopes(slope: Tensor, a: Tensor, b: Tensor, sizes: Tensor, needed: Sequence[bool]) -> list[Tensor | None]:
    if slope.is_complex():
        return [
            refuse(slope, x, "a complex grouped product") if need else None
            for x, need in zip((a, b), needed, strict=False)
        ]
    by_a = grouped_gemm(slope, b.mT, sizes) if needed[0] else None
    if not needed[1]:
        return [by_a, None]
    return [by_a, group_products(slope, a, sizes).mT if b.stride(-2) == 1 else group_products(a, slope, sizes)]


class _GroupedRules(Rules):
    @staticmethod
    def derivatives(ctx: Any, slope: Tensor, needed: Sequence[bool]) -> Sequence[Tensor | None]:
        a, b, sizes = ctx.saved_tensors[:3]
        return grouped_slopes(slope, a, b, sizes, needed)


grouped_gemm = define(
    "grouped_gemm(Tensor a, Tensor b, Tensor group_sizes, ScalarType? out_dtype=None) -> Tensor",
    lambda a, b, sizes, dtype: grouped.grouped_gemm(a, b, sizes, out_dtype=dtype and our_type(dtype, "out_dtype")),
    lambda a, b, sizes, dtype: a.new_empty((a.shape[0], b.shape[-1]), dtype=product_type(a, b, dtype)),
    _GroupedRules,
)
group_products = define(
    "group_products(Tensor a, Tensor b, Tensor group_sizes) -> Tensor",
    gradients.group_products,
    lambda a, b, sizes: a.new_empty((sizes.shape[0], a.shape[1], b.shape[1]), dtype=product_type(a, b, None)),
)
