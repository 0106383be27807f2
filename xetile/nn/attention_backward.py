"""Attention's gradients, in memory that grows only in step with the sequences."""

from dataclasses import replace
from typing import Any

from xetile.core import Tensor, cdiv, round_up
from xetile.core.public import planned
from xetile.kernels import attention_backward as kernels
from xetile.kernels.heads import Attention
from xetile.kernels.sums import sum_type
from xetile.linalg import copies
from xetile.nn.arrays import Arrays
from xetile.nn.attention import checked
from xetile.tensor.einsum.functions import einsum


def _launch(arrays: Arrays, call: Attention, dy: Tensor, dq: Tensor, dk: Tensor, dv: Tensor) -> Tensor:
    """Gives the notes."""
    (batch, heads, queries, depth), (shared, keys) = dq.shape, dk.shape[1:3]
    tilings = arrays.target.attention_backward_tilings(call)
    tiling, team = tilings.by_queries, tilings.sub_groups
    notes = arrays.empty((batch, heads, kernels.NOTES, round_up(queries, tiling.queries)), sum_type(dq))
    grid = batch, heads, cdiv(depth, tiling.width), cdiv(queries, tiling.queries)
    kernels.by_queries[grid](call, dy, dq, notes, tilings, sub_groups=team)
    for pair in [(dk, None), (None, dv)] if tilings.are_apart else [(dk, dv)]:
        tiling, width = tilings.by_keys, max(x.shape[-1] for x in pair if x is not None)
        grid = batch, shared, cdiv(width, tiling.width), cdiv(keys, tiling.queries)
        kernels.by_keys[grid](call, dy, notes, *pair, tilings, sub_groups=team)
    return notes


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
        notes = _launch(arrays, call, dy, *results[:3])
        if sinks is not None:
            einsum("bhq->h", notes[:, :, 3, : y.shape[2]], out=results[3])
    return tuple(map(arrays.wrap, results))
