"""Fused attention: keys come a block at a time, and each query keeps only its running maximum, total and result."""

import math
from typing import Any

import dpnp

from xetile.hardware import dtypes
from xetile.nn import attention_cpu, attention_xe
from xetile.nn.arrays import Arrays, common_type, real
from xetile.runtime.array import Array

_DEEPEST = 1024


def _broadcast(mask: Any, shape: tuple[int, ...]) -> Any:
    if mask.ndim > 4 or any(own not in (1, full) for own, full in zip(mask.shape[::-1], shape[::-1], strict=False)):
        raise ValueError(f"mask has shape {mask.shape}, which does not broadcast to the scores' {shape}; reshape it")
    return Array(dpnp.broadcast_to(mask.bits, shape)) if isinstance(mask, Array) else dpnp.broadcast_to(mask, shape)


def attention(q: Any, k: Any, v: Any, mask: Any = None, causal: bool = False, scale: float | None = None) -> Any:
    """`softmax(scale * q @ k.mT + mask) @ v` over (batch, heads, sequence, depth), in one launch.

    `k` and `v` may have fewer heads, each serving a group of consecutive ones of `q`. `mask` broadcasts to the scores:
    a boolean one keeps where it is true, and any other is added. With `causal`, query i sees keys 0 to i. `scale` is
    `depth ** -0.5` unless given. A query that sees no key gives zeros.
    """
    arrays = Arrays(q=q, k=k, v=v)
    batch, heads, queries, depth = arrays.expect("q", ("batch", "heads", "queries", "depth"))
    _, shared, keys, _ = arrays.expect("k", (batch, "heads", "keys", depth))
    width = arrays.expect("v", (batch, shared, keys, "depth"))[-1]
    if heads and (not shared or heads % shared):
        raise ValueError(f"q has {heads} heads, and k and v have {shared}; make the first a multiple of the second")
    if not depth or max(depth, width) > _DEEPEST:
        raise ValueError(f"q has a depth of {depth} and v of {width}; use 1 to {_DEEPEST}")
    if mask is not None:
        if not (dtypes.is_float(kind := arrays.add("mask", mask)) or kind == dtypes.bool_):
            raise TypeError(f"mask is {kind}; use booleans to keep scores, or floats to add to them")
        mask = _broadcast(mask, (batch, heads, queries, keys))
    scale = 1 / math.sqrt(depth) if scale is None else real(scale, "scale")
    out = arrays.empty((batch, heads, queries, width), common_type(q, k, v))
    if out.size and arrays.target.is_cpu:
        grid, tiling = attention_cpu.plan(q, v, out, arrays.target)
        attention_cpu.attend[grid](q, k, v, mask, out, scale, bool(causal), tiling)
    elif out.size:
        grid, tiles, team = attention_xe.plan(q, v, out, mask is not None, arrays.target)
        attention_xe.attend[grid](q, k, v, mask, out, scale, 0 if causal else keys + -keys % 4, tiles, sub_groups=team)
    return out
