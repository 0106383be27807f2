"""Fused attention: keys come a block at a time, and each query keeps only its running maximum, total and result."""

import contextlib
import functools
import math
from dataclasses import replace
from typing import Any

from xetile.base import dtypes
from xetile.base.checks import as_flag, in_range
from xetile.core import SIZE_LIMIT, Tensor
from xetile.core.public import planned_with
from xetile.core.tensor import Spec, is_array
from xetile.group.parts import TERMS
from xetile.kernels.heads import QUICK_CAP, Attention, Form
from xetile.linalg.integers import check_known
from xetile.linalg.problem import as_precision
from xetile.nn import pages, split_attention, stored_scores
from xetile.nn.arrays import Arrays, common_type, is_scaled_first, real

_DEEPEST = 1024
_OF_ANY_LENGTH = "window", "softcap", "sinks"


def _broadcast(x: Any, shape: tuple[int, ...], argument: str, what: str) -> Any:
    if x.ndim > len(shape) or any(own not in (1, full) for own, full in zip(x.shape[::-1], shape[::-1], strict=False)):
        raise ValueError(f"{argument} has shape {x.shape}, which does not broadcast to {what} {shape}; reshape it")
    return x.broadcast_to(shape)


def add_cache(arrays: Arrays, name: str, x: Any) -> Tensor:
    if x is None:
        raise TypeError(f"{name} is None; pass an array")
    cache = arrays.add(name, x)
    if not (dtypes.is_float(cache.dtype) or cache.dtype == dtypes.int8):
        raise TypeError(f"{name} is {cache.dtype}; use a floating type, or int8")
    return cache


def add_scale(arrays: Arrays, name: str, x: Any, cache: Tensor) -> tuple[float | None, Tensor | None]:
    """A number, or else a column for each of the cache's matrices."""
    if not is_array(x):
        return None if x is None else real(x, name), None
    return None, _broadcast(arrays.add(name, x, True), cache.shape[:3], name, "the cache's first axes,")[..., None]


def _form(causal: Any, page: int) -> Form:
    if isinstance(causal, str):
        if causal not in ("upper_left", "lower_right"):
            raise TypeError(f"causal is {causal!r}; use True or False, or 'lower_right'")
        return Form(True, causal == "lower_right", page)
    return Form(causal := as_flag(causal, "causal"), not causal, page)


def _mask(arrays: Arrays, mask: Any, shape: tuple[int, ...]) -> Any:
    if not (dtypes.is_float(kind := (mask := arrays.add("mask", mask)).dtype) or kind == dtypes.bool_):
        raise TypeError(f"mask is {kind}; use booleans to keep scores, or floats to add to them")
    return _broadcast(mask, shape, "mask", "the scores'")


def _sinks(arrays: Arrays, given: Any, q: Tensor) -> Tensor:
    sinks = arrays.add("sinks", given, True)
    arrays.expect("sinks", q.shape[1:2])
    return sinks[:, None, None].broadcast_to((*q.shape[:3], 1))


def checked(
    arrays: Arrays, k: Any, v: Any, mask: Any, causal: Any, scale: Any, lengths: Any, window: Any, softcap: Any,
    sinks: Any, block_table: Any = None, k_scale: Any = None, v_scale: Any = None,
) -> Attention:  # fmt: skip
    """The call, with no result yet. `arrays` has q first."""
    q = arrays.given[0]
    k, v = add_cache(arrays, "k", k), add_cache(arrays, "v", v)
    batch, heads, queries, depth = arrays.expect("q", ("batch", "heads", "queries", "depth"))
    table, given_table = arrays.integers("block_table", block_table, (batch, "pages"))
    lengths, given_lengths = arrays.integers("lengths", lengths, (batch,))
    sides = arrays.expect(
        "k", (batch, "heads", "keys", depth) if table is None else ("pages", "heads", "page size", depth)
    )[:3]
    shared, width = sides[1], arrays.expect("v", (*sides, "depth"))[-1]
    keys = sides[2] * (1 if table is None else table.shape[1])
    if heads and (not shared or heads % shared):
        raise ValueError(f"q has {heads} heads, and k and v have {shared}; make the first a multiple of the second")
    if not depth or max(depth, width) > _DEEPEST:
        raise ValueError(f"q has a depth of {depth} and v of {width}; use 1 to {_DEEPEST}")
    if table is not None and not (sides[0] and sides[2]):
        raise ValueError(f"k has shape {k.shape}; with a block_table, give at least one page, with room for a key")
    pages.check_room(keys, "k", table is not None)
    if softcap is not None and not (softcap := real(softcap, "softcap")) > 1e-30:
        raise ValueError(f"softcap is {softcap}; use a positive number, or None")
    (factor, k_scales), (gain, v_scales) = (
        add_scale(arrays, "k_scale", k_scale, k),
        add_scale(arrays, "v_scale", v_scale, v),
    )
    scale = (1 / math.sqrt(depth) if scale is None else real(scale, "scale")) * (1 if factor is None else factor)
    options: dict[str, Any] = {
        "mask": None if mask is None else _mask(arrays, mask, (batch, heads, queries, keys)),
        "window": None if window is None else min(in_range(window, "window", 1, 2**63), SIZE_LIMIT),
        "lengths": lengths, "table": table, "softcap": softcap,
        "k_scales": k_scales, "v_scales": v_scales, "gain": gain,
        "sinks": None if sinks is None else _sinks(arrays, sinks, q),
    }  # fmt: skip
    form = _form(causal, 0 if table is None else sides[2])._replace(
        is_scaled_first=is_scaled_first(scale),
        has_small_cap=softcap is not None and softcap <= QUICK_CAP,
        has_one_row=mask is not None and not options["mask"].strides[2],
    )
    call = Attention(form, q, k, v, None, scale, **options)
    check_known(functools.partial(pages.check_read_keys, call), given_lengths, given_table)
    return call


def _launch(call: Attention, precision: str, arrays: Arrays) -> None:
    is_split = bool(call.keys) and (precision in TERMS if precision else split_attention.is_default(call))
    if call.keys and precision not in TERMS and arrays.target.stores_scores(call, is_split):
        with contextlib.suppress(stored_scores.NoRoomError):
            return stored_scores.attend(call)
    return split_attention.attend(call, precision) if is_split else arrays.target.attention(call)


def _caches(q: Any, k: Any, v: Any, mask: Any = None, causal: Any = False, scale: Any = None, **options: Any) -> Any:
    """Those of a decoding call in which nothing else depends on their length."""
    is_plain = mask is None and all(x is None or name in _OF_ANY_LENGTH for name, x in options.items())
    if not (is_plain and all(isinstance(x, Spec) and x.ndim == 4 for x in (q, k, v))):
        return ()
    return (k, v) if q.shape[2] == 1 and k.shape[:3] == v.shape[:3] and causal in (False, "lower_right") else ()


@planned_with(caches=_caches)
def attention(
    q: Any,
    k: Any,
    v: Any,
    mask: Any = None,
    causal: bool | str = False,
    scale: float | None = None,
    *,
    lengths: Any = None,
    block_table: Any = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    out: Any = None,
    precision: str | None = None,
) -> Any:
    """`softmax(scale * q @ k.mT + mask) @ v` over (batch, heads, sequence, depth).

    `k` and `v` may have fewer heads, each serving a group of consecutive ones of `q`. `mask` broadcasts to the scores:
    a boolean one keeps where it is true, and any other is added. With `causal=True`, query i sees keys 0 to i; with
    "lower_right", the last query stands at the last key. `scale` is `depth ** -0.5` unless given. A query that sees no
    key gives zeros.

    `lengths` has the keys in use for each request. With a `block_table` of (batch, pages), `k` and `v` are (pages,
    heads, page size, depth). `window` hides the keys that lie so far behind a query, or further. `softcap` turns each
    scaled score x into `softcap * tanh(x / softcap)`. `k` and `v` may be int8 or 8-bit floats, and count as multiplied
    by `k_scale` and `v_scale`: numbers, or arrays that broadcast to their first three axes.

    `sinks` has a score for each head, which takes part in the softmax as a key with no value. `precision` is as in
    `matmul`.
    """
    arrays, precision = Arrays(q=q), as_precision(precision)
    scales = {"block_table": block_table, "k_scale": k_scale, "v_scale": v_scale}
    call = checked(arrays, k, v, mask, causal, scale, lengths, window, softcap, sinks, **scales)
    if precision in TERMS:
        split_attention.check(call, precision)
    shape = *call.q.shape[:3], call.v.shape[-1]
    call = replace(call, out=arrays.result(shape, common_type(call.q, call.k, call.v), out))
    if call.out.size:
        _launch(call, precision, arrays)
    return arrays.wrap(call.out)
