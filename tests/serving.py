"""Attention over caches, checked against NumPy query by query."""

import numpy as np
from nn.nn_reference import softmax
from nn.nn_support import assert_close
from support import random, wide

import xetile as xt


def exact(q, k, v, lengths, causal=False, window=None, softcap=None, mask=None):
    """Query by query, from the keys that it sees and no others."""
    out, share = np.zeros((*q.shape[:3], v.shape[3])), q.shape[1] // k.shape[1]
    for request, head, query in np.ndindex(q.shape[:3]):
        place = query if causal is True else query + lengths[request] - q.shape[2]
        seen = np.arange(lengths[request])
        seen = seen[((seen <= place) | (not causal)) & (seen > place - (window or 10**9))]
        seen = seen if mask is None else seen[mask[seen]]
        if len(seen):
            scores = k[request, head // share, seen] @ wide(q[request, head, query]) * q.shape[3] ** -0.5
            scores = scores if softcap is None else softcap * np.tanh(scores / softcap)
            out[request, head, query] = softmax(scores) @ v[request, head // share, seen]
    return out


def paged(x, page, table):
    """Pages that no request has, and all that lies beyond a request's length, hold whatever `x` is filled with."""
    batch, heads, _, *rest = x.shape
    pages = np.full((table.size + 3, heads, page, *rest), 99 if x.dtype.kind == "i" else np.nan, x.dtype)
    pages[table] = np.moveaxis(x.reshape(batch, heads, -1, page, *rest), 2, 1)
    return pages


def check(queries, lengths, room, dtype="f4", cache=None, page=0, depth=32, heads=(4, 2), scales=None, **options):
    q = random((len(lengths), heads[0], queries, depth), dtype)
    k, v = (random((len(lengths), heads[1], room, depth), "f4", seed) for seed in (1, 2))
    k, v = ((x * (30 if cache == "i1" else 1)).clip(-127, 127).astype(cache or dtype) for x in (k, v))
    given = {"k": k, "v": v}
    factors = [1, 1]
    if scales is not None:
        shape = {"tensor": (), "head": (heads[1], 1), "key": k.shape[:3]}[scales]
        factors = [(np.abs(random(shape or (1,), "f4", seed)).reshape(shape) + 1) / 60 for seed in (3, 4)]
        given |= dict(zip(("k_scale", "v_scale"), factors, strict=True))
    expected = exact(
        q, *(wide(x) * np.array(y)[..., None] for x, y in zip((k, v), factors, strict=True)), lengths, **options
    )
    for request, length in enumerate(lengths):
        first = max(0, length - queries + 1 - options.get("window", room)) * (options.get("causal") is not True)
        for x in (x for x in given.values() if x.ndim > 2 and x.dtype.kind != "i"):
            x[request, :, length:] = x[request, :, :first] = np.nan
    if page:
        table = np.random.default_rng(0).permutation(len(lengths) * room // page).reshape(len(lengths), -1)
        given = {name: paged(x, page, table) if x.ndim > 2 else x for name, x in given.items()}
        used = np.arange(table.shape[1]) * page < np.array(lengths)[:, None]
        given["block_table"] = np.where(used, table, -1).astype("i4")
    if page or set(lengths) != {room}:
        given["lengths"] = np.array(lengths, "i4")
    given |= {"mask": options.pop("mask")} if "mask" in options else {}
    got = xt.nn.attention(
        xt.asarray(q), **{key: xt.asarray(x) if x.ndim else float(x) for key, x in given.items()}, **options
    )
    assert xt.asnumpy(got).dtype == q.dtype
    assert_close(got, expected, 16)
