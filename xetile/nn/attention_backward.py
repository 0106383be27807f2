"""Attention's gradients, in memory that grows only in step with the sequences."""

import contextlib
import math
from dataclasses import replace
from typing import Any

from xetile.core import Tensor, cdiv, round_up
from xetile.core.public import planned
from xetile.kernels import attention_backward as kernels
from xetile.kernels.heads import Attention
from xetile.kernels.sums import sum_type
from xetile.linalg import copies
from xetile.nn import stored_scores
from xetile.nn.arrays import Arrays
from xetile.nn.attention import checked
from xetile.tensor.einsum.functions import einsum


def _by_keys(arrays: Arrays, call: Attention, dy: Tensor, notes: Tensor, tilings: Any, *results: Any) -> None:
    """Where the blocks of keys are too few for the device, the heads that share them go in parts, which are added."""
    (batch, heads, *_), (shared, keys), tiling = dy.shape, call.k.shape[1:3], tilings.by_keys
    blocks = cdiv(max(x.shape[-1] for x in results if x is not None), tiling.width), cdiv(keys, tiling.queries)
    served, wanted = heads // shared, arrays.cores // (batch * shared * math.prod(blocks))
    parts = max(count for count in range(1, served + 1) if served % count == 0 and count <= max(wanted, 1))
    sums = results
    if parts > 1:
        sums = tuple(x and arrays.empty((batch, shared * parts, *x.shape[2:]), sum_type(x)) for x in results)
    kernels.by_keys[batch, shared * parts, *blocks](call, dy, notes, *sums, tilings, sub_groups=tilings.sub_groups)
    for x, out in zip(sums, results, strict=True):
        if x is not out:
            einsum("bhpkd->bhkd", x.reshape(batch, shared, parts, *x.shape[2:]), out=out)


def _fused(arrays: Arrays, call: Attention, dy: Tensor, dq: Tensor, dk: Tensor, dv: Tensor) -> Tensor:
    """Gives each query's part of the gradient by its head's sink."""
    (batch, heads, queries, depth), tilings = dq.shape, arrays.target.attention_backward_tilings(call)
    tiling = tilings.by_queries
    notes = arrays.empty((batch, heads, kernels.NOTES, round_up(queries, tiling.queries)), sum_type(dq))
    grid = batch, heads, cdiv(depth, tiling.width), cdiv(queries, tiling.queries)
    kernels.by_queries[grid](call, dy, dq, notes, tilings, sub_groups=tilings.sub_groups)
    for pair in [(dk, None), (None, dv)] if tilings.are_apart else [(dk, dv)]:
        _by_keys(arrays, call, dy, notes, tilings, *pair)
    return notes[:, :, 3, :queries]


def _launch(arrays: Arrays, call: Attention, dy: Tensor, *results: Tensor) -> Tensor:
    if arrays.target.stores_scores(call, can_split=False):
        with contextlib.suppress(stored_scores.NoRoomError):
            return stored_scores.gradients(call, dy, *results)
    return _fused(arrays, call, dy, *results)


@planned
def attention_backward(
    dy: Any, y: Any, q: Any, k: Any, v: Any, mask: Any = None, causal: bool | str = False, scale: float | None = None,
    *, lengths: Any = None, window: int | None = None, softcap: float | None = None, sinks: Any = None, out: Any = None,
) -> tuple[Any, ...]:  # fmt: skip
    """The gradients by q, k, v and any sinks, from the gradient `dy` by `y = attention(q, k, v, ...)`.

    The options are those of that call, and the five arrays have one type. The same call gives the same bits.
    """
    _, dy, y = (arrays := Arrays(q=q, dy=dy, y=y)).given
    call = replace(checked(arrays, k, v, mask, causal, scale, lengths, window, softcap, sinks), out=y)
    for name, x in ("dy", dy), ("y", y), ("k", call.k), ("v", call.v):
        if x.dtype != call.q.dtype:
            raise TypeError(f"{name} is {x.dtype}, and q is {call.q.dtype}; give them one type")
    for name in "dy", "y":
        arrays.expect(name, (*call.q.shape[:3], call.v.shape[-1]))
    kinds = [(x.shape, x.dtype) for x in (call.q, call.k, call.v)]
    results = arrays.results(kinds + ([] if sinks is None else [(call.q.shape[1:2], call.sinks.dtype)]), out)
    if not (y.size and call.keys):
        for x in results:
            copies.clear(x)
    else:
        by_sinks = _launch(arrays, call, dy, *results[:3])
        if sinks is not None:
            einsum("bhq->h", by_sinks, out=results[3])
    return tuple(map(arrays.wrap, results))
