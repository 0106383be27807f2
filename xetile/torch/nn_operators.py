"""Attention, the norms and softmax as PyTorch's operators, with their gradients."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from xetile import nn
from xetile.base import dtypes
from xetile.torch.library import Rules, define, refuse
from xetile.torch.operators import our_type

Slopes = Sequence[Tensor | None]


def common_type(*tensors: Tensor) -> torch.dtype:
    return getattr(torch, functools.reduce(dtypes.promote, (our_type(x.dtype, "an array") for x in tensors)).name)


def _like(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return x.new_empty(x.shape, dtype=dtype)


def _attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float | None, lower_right: bool,
    window: int | None, softcap: float | None, lengths: Tensor | None, block_table: Tensor | None,
    k_scales: Tensor | None, v_scales: Tensor | None, k_scale: float | None, v_scale: float | None,
    sinks: Tensor | None, precision: str | None,
) -> Tensor:  # fmt: skip
    return nn.attention(
        q, k, v, mask, "lower_right" if lower_right else causal, scale,
        window=window, softcap=softcap, lengths=lengths, block_table=block_table, sinks=sinks, precision=precision,
        k_scale=k_scale if k_scales is None else k_scales, v_scale=v_scale if v_scales is None else v_scales,
    )  # fmt: skip


def _attention_backward(
    dy: Tensor, y: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float | None,
    lower_right: bool, window: int | None, softcap: float | None, lengths: Tensor | None, sinks: Tensor | None,
) -> tuple[Tensor, ...]:  # fmt: skip
    options: dict[str, Any] = {"window": window, "softcap": softcap, "lengths": lengths, "sinks": sinks}
    slopes = nn.attention_backward(dy, y, q, k, v, mask, "lower_right" if lower_right else causal, scale, **options)
    return (*slopes, q.new_empty(0))[:4]


class _AttentionRules(Rules):
    keeps = slice(1)

    @staticmethod
    def derivatives(ctx: Any, slope: Tensor, needed: Sequence[bool]) -> Slopes:
        *given, y = ctx.saved_tensors
        (q, k, v, mask), lengths, sinks = given[:4], given[9], given[15]
        is_plain = all(x is None for x in (*given[10:13], *ctx.options[13:15])) and k.itemsize > 1 < v.itemsize
        if not is_plain:
            what = "attention over pages, or over a scaled or 8-bit cache"
            return [refuse(slope, x, what) if need else None for x, need in zip(given, needed, strict=False)]
        arrays = (x.to(y.dtype) for x in (slope.contiguous(), y, q, k, v))
        *slopes, by_sinks = attention_backward(*arrays, mask, *ctx.options[4:9], lengths, sinks)
        by_mask = refuse(slope, mask, "attention by its mask") if needed[3] else None
        return [*slopes, by_mask, *[None] * 11, by_sinks]


attention = define(
    "attention(Tensor q, Tensor k, Tensor v, Tensor? mask=None, bool causal=False, float? scale=None, "
    "bool lower_right=False, SymInt? window=None, float? softcap=None, Tensor? lengths=None, Tensor? block_table=None, "
    "Tensor? k_scales=None, Tensor? v_scales=None, float? k_scale=None, float? v_scale=None, Tensor? sinks=None, "
    "str? precision=None) -> Tensor",
    _attention,
    lambda q, k, v, *_: q.new_empty((*q.shape[:-1], v.shape[-1]), dtype=common_type(q, k, v)),
    _AttentionRules,
)
attention.__doc__ = "As `xetile.nn.attention`, with gradients for q, k, v and the sinks."
attention_backward = define(
    "attention_backward(Tensor dy, Tensor y, Tensor q, Tensor k, Tensor v, Tensor? mask, bool causal, float? scale, "
    "bool lower_right, SymInt? window, float? softcap, Tensor? lengths, Tensor? sinks) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    _attention_backward,
    lambda dy, y, q, k, v, *rest: (*map(_like, (q, k, v)), q.new_empty(0) if rest[-1] is None else _like(rest[-1])),
)


class _SoftmaxRules(Rules):
    keeps = slice(1)

    @staticmethod
    def derivatives(ctx: Any, slope: Tensor, needed: Sequence[bool]) -> Slopes:
        return [softmax_backward(slope, ctx.saved_tensors[-1], *ctx.options[1:])]


softmax = define(
    "softmax(Tensor x, int axis, float scale) -> Tensor",
    lambda x, axis, scale: nn.softmax(x, axis, scale=scale),
    lambda x, *_: _like(x),
    _SoftmaxRules,
)
softmax_backward = define(
    "softmax_backward(Tensor dy, Tensor y, int axis, float scale) -> Tensor",
    lambda dy, y, axis, scale: nn.softmax_backward(dy, y, axis, scale=scale),
    lambda dy, y, *_: _like(y, common_type(dy, y)),
)


def _statistic(x: Tensor) -> Tensor:
    return x.new_empty((*x.shape[:-1], 1), dtype=torch.promote_types(x.dtype, torch.float32))


def _norm_slopes(dy: Tensor, x: Tensor, *_: object) -> tuple[Tensor, ...]:
    dtype = common_type(dy, x)
    return _like(x, dtype), x.new_empty(x.shape[-1], dtype=dtype), dy.new_empty(x.shape[-1])


class _LayerNormRules(Rules):
    keeps = slice(1, None)

    @staticmethod
    def derivatives(ctx: Any, slope: Tensor, needed: Sequence[bool]) -> Slopes:
        x, weight, _, _, mean, rstd = ctx.saved_tensors
        return layer_norm_backward(slope, x, mean, rstd, weight)  # type: ignore[no-any-return]


class _RmsNormRules(Rules):
    keeps = slice(1, None)

    @staticmethod
    def derivatives(ctx: Any, slope: Tensor, needed: Sequence[bool]) -> Slopes:
        x, weight, _, rstd = ctx.saved_tensors
        return rms_norm_backward(slope, x, rstd, weight)  # type: ignore[no-any-return]


layer_norm = define(
    "layer_norm(Tensor x, Tensor? weight, Tensor? bias, float eps) -> (Tensor, Tensor, Tensor)",
    functools.partial(nn.layer_norm, return_stats=True),
    lambda x, *_: (_like(x), _statistic(x), _statistic(x)),
    _LayerNormRules,
)
layer_norm_backward = define(
    "layer_norm_backward(Tensor dy, Tensor x, Tensor mean, Tensor rstd, Tensor? weight) -> (Tensor, Tensor, Tensor)",
    nn.layer_norm_backward,
    _norm_slopes,
)
rms_norm = define(
    "rms_norm(Tensor x, Tensor? weight, float eps) -> (Tensor, Tensor)",
    functools.partial(nn.rms_norm, return_stats=True),
    lambda x, *_: (_like(x), _statistic(x)),
    _RmsNormRules,
)
rms_norm_backward = define(
    "rms_norm_backward(Tensor dy, Tensor x, Tensor rstd, Tensor? weight) -> (Tensor, Tensor)",
    nn.rms_norm_backward,
    lambda *arguments: _norm_slopes(*arguments)[:2],
)
