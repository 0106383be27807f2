"""Attention, and the operations on its cache."""

import functools
import importlib
import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace

import numpy as np

from xetile.cli.bench.operations.layers import softmax_of
from xetile.cli.bench.work import Array, Host, Inputs, Judge, Sizes, Way, Work, alike, by_autograd, by_numpy, near, wide

_MOST_SCORES = 1 << 27  # The libraries with no attention of their own store every score, so they stop here.
_BACK_ENDS = {"cuDNN": "CUDNN_ATTENTION", "flash": "FLASH_ATTENTION", "efficient": "EFFICIENT_ATTENTION"}
_SHARPNESS = 8  # Queries are scaled so, or the softmax would be nearly flat and hide a fault.


def _formula(
    xp: Array, q: Array, k: Array, v: Array, hidden: Array = None, bias: Array = None, softcap: float | None = None
) -> Array:
    batch, heads, queries, depth = q.shape
    stacked = (q * depth**-0.5).reshape(batch, k.shape[1], -1, depth)
    scores = xp.matmul(stacked, xp.swapaxes(k, 2, 3)).reshape(batch, heads, queries, -1)
    scores = softcap * xp.tanh(scores / softcap) if softcap else scores
    scores = scores if bias is None else scores + bias
    weights = softmax_of(xp, scores if hidden is None else xp.where(hidden, -np.inf, scores))
    return xp.matmul(weights.reshape(batch, k.shape[1], -1, k.shape[2]), v).reshape(q.shape)


def _fused(torch: Array, q: Array, k: Array, v: Array, mask: Array = None, causal: bool = False) -> Array:
    shared = q.shape[1] != k.shape[1]
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=shared)


def _back_end(name: str, torch: Array) -> AbstractContextManager[object]:
    choices = importlib.import_module("torch.nn.attention")
    context: AbstractContextManager[object] = choices.sdpa_kernel(getattr(choices.SDPBackend, name))
    return context


def _on_each_back_end(way: Way) -> dict[str, Way]:
    return {"torch": way} | {
        f"torch {name}": way._replace(context=functools.partial(_back_end, back_end), devices=("card",))
        for name, back_end in _BACK_ENDS.items()
    }


def attention(
    new: Inputs,
    shape: Sizes,
    keys: int | None = None,
    shared: int | None = None,
    causal: bool = False,
    masked: bool = False,
    biased: bool = False,
    window: int | None = None,
    softcap: float | None = None,
    precision: str | None = None,
) -> Work:
    """`shape` is that of the queries. A `masked` call hides every third key, and a `biased` one adds to each score."""
    batch, heads, queries, depth = shape
    keys, shared = keys or queries, shared or heads
    kept = (np.arange(keys) % 3 < 2).reshape(1, 1, 1, keys)
    behind = window or keys + queries

    def hidden(rows: Array, columns: Array, mask: Array) -> Array:
        distance = rows[:, None] - columns
        outside = ((distance < 0) & causal) | (distance >= behind)
        return outside | ~mask[0, 0] if masked else outside

    def with_hidden(xp: Array, q: Array, k: Array, v: Array, mask: Array) -> tuple[Array, ...]:
        place = {} if xp.__name__ == "cupy" else {"device": q.device}
        return q, k, v, hidden(xp.arange(queries, **place), xp.arange(keys, **place), mask), mask if biased else None

    def for_torch(xp: Array, q: Array, k: Array, v: Array, mask: Array) -> tuple[Array, ...]:
        if window or ((masked or biased) and causal):
            unseen = with_hidden(xp, q, k, v, mask)[3]
            return q, k, v, mask.masked_fill(unseen, -np.inf) if biased else ~unseen, False
        return q, k, v, mask if masked or biased else None, causal

    def for_flex(xp: Array, q: Array, k: Array, v: Array, mask: Array) -> tuple[Array, ...]:
        def is_seen(_: Array, __: Array, row: Array, column: Array) -> Array:
            return ((row >= column) | (not causal)) & (row - column < behind)

        flex = importlib.import_module("torch.nn.attention.flex_attention")
        return flex.flex_attention, q, k, v, flex.create_block_mask(is_seen, None, None, queries, keys, q.device)

    def by_flex(xp: Array, flex: Array, q: Array, k: Array, v: Array, blocks: Array) -> Array:
        capped = (lambda x, *_: softcap * xp.tanh(x / softcap)) if softcap else None
        return flex(q, k, v, capped, blocks, enable_gqa=shared != heads)

    def check(q: Host, k: Host, v: Host, mask: Host) -> Judge:
        rows = np.unique(np.linspace(0, queries - 1, 16).astype(int))
        last = wide(q[-1:, -1:, rows]), wide(k[-1:, -1:]), wide(v[-1:, -1:])
        bias = wide(mask[:, :, rows]) if biased else None
        exact = _formula(np, *last, hidden(rows, np.arange(keys), mask), bias, softcap)
        return near(exact, new.tolerance, lambda x: x[-1:, -1:, rows])

    def ours(xp: Array, q: Array, k: Array, v: Array, mask: Array) -> Array:
        options = {"window": window, "softcap": softcap, "precision": precision}
        return xp.nn.attention(q, k, v, mask if masked or biased else None, causal, **options)

    stepwise = Way(lambda xp, q, k, v, _: _formula(xp, q, k, v))
    if causal or masked or biased or window or softcap:
        stepwise = Way(functools.partial(_formula, softcap=softcap), with_hidden)
    scores = batch * heads * queries * keys
    peers = dict.fromkeys(alike(_formula), stepwise) if scores <= _MOST_SCORES else {}
    peers |= {} if softcap else _on_each_back_end(Way(_fused, for_torch))
    if (softcap or window) and not (masked or biased):
        peers["inductor flex"] = Way(by_flex, for_flex)
    seen = np.minimum(np.arange(1, queries + 1), min(keys, behind)).sum() if causal else queries * keys
    cache = new(batch, shared, keys, depth)
    inputs = new(*shape, scale=_SHARPNESS), cache, cache, new(1, 1, queries, keys, scale=4) if biased else kept
    return Work(inputs, Way(ours), peers, check, 4 * batch * heads * int(seen) * depth, streams=not causal)


def backward(new: Inputs, shape: Sizes, shared: int | None = None, causal: bool = False) -> Work:
    """Each library has made its own forward pass. The last head of the keys is checked, with the queries it serves."""
    batch, heads, length, depth = shape
    served = heads // (shared or heads)

    def check(*inputs: Host) -> Judge:
        dy, q = (wide(x[-1, -served:]) for x in inputs[:2])
        k, v = (wide(x[-1, -1]) for x in inputs[2:])
        hidden = np.triu(np.full((length, length), causal), 1)
        weights = softmax_of(np, np.where(hidden, -np.inf, q @ k.T * depth**-0.5))
        slopes = weights * (dy @ v.T - (dy * (weights @ v)).sum(-1, keepdims=True)) * depth**-0.5
        exact = slopes[-1] @ k, (slopes.mT @ q).sum(0), (weights.mT @ dy).sum(0)
        return near(exact, 2 * new.tolerance, lambda x: x[-1, -1])

    def forward(xp: Array, dy: Array, *inputs: Array) -> tuple[Array, ...]:
        return dy, xp.nn.attention(*inputs, causal=causal), *inputs

    def in_torch(back_end: Way) -> Way:
        def attend(xp: Array, q: Array, k: Array, v: Array) -> Array:
            with back_end.context(xp):
                return _fused(xp, q, k, v, causal=causal)

        return by_autograd(attend)._replace(devices=back_end.devices)

    peers = {name: in_torch(way) for name, way in _on_each_back_end(Way(_fused)).items()}
    ours, cache = Way(lambda xp, *x: xp.nn.attention_backward(*x, causal=causal), forward), (heads // served, length)
    inputs = new(*shape), new(*shape, scale=_SHARPNESS), *[new(batch, *cache, depth)] * 2
    return Work(inputs, ours, peers, check, 10 * batch * heads * length**2 * depth / (1 + causal), streams=False)


def operator(new: Inputs, shape: Sizes) -> Work:
    return replace(attention(new, shape), ours=Way(lambda xp, q, k, v, _: xp.torch.attention(q, k, v)))


def growing(new: Inputs, heads: int, depth: int, most: int = 4096) -> Work:
    """One query, over a cache that has one more key in each call. Every contender pays for the two slices."""

    def over_slices(function: Callable[..., Array]) -> Way:
        def call(xp: Array, q: Array, k: Array, v: Array, lengths: Array) -> Array:
            length = next(lengths)
            return function(xp, q, k[:, :, :length], v[:, :, :length])

        return Way(call, lambda xp, *arrays: (*arrays, itertools.cycle(range(16, most))))

    peers = {name: over_slices(way.call) for name, way in alike(_formula, _fused).items()}
    peers |= _on_each_back_end(peers["torch"])
    del peers["torch cuDNN"]  # It builds a plan for each new length, and is PyTorch's default on a card anyway.
    inputs = new(1, heads, 1, depth, scale=_SHARPNESS), *[new(1, heads, most, depth)] * 2
    check = by_numpy(lambda xp, q, k, v: _formula(xp, q, k[:, :, :16], v[:, :, :16]), new.tolerance)
    return Work(inputs, over_slices(lambda xp, *x: xp.nn.attention(*x)), peers, check, streams=False)


def paged(new: Inputs, shape: Sizes, shared: int, keys: int, page: int = 16, cache: str = "") -> Work:
    """Decoding over pages in a random order. PyTorch has the same keys without pages, in the queries' type."""
    batch, heads, _, depth = shape
    table = np.random.default_rng(0).permutation(batch * keys // page).reshape(batch, -1).astype(np.int32)

    def joined(pages: Array, table: Array) -> Array:
        return pages[table].swapaxes(1, 2).reshape(len(table), shared, keys, depth)

    def unpaged(xp: Array, q: Array, k: Array, v: Array, table: Array, _: Array) -> tuple[Array, ...]:
        return q, joined(k.to(q.dtype), table), joined(v.to(q.dtype), table)

    def check(q: Host, k: Host, v: Host, table: Host, _: Host) -> Judge:
        k, v = (wide(joined(x, table[-1:])[:, -1:]) for x in (k, v))
        return near(_formula(np, wide(q[-1:, -1:]), k, v), new.tolerance, lambda x: x[-1:, -1:])

    def stacked(xp: Array, q: Array, k: Array, v: Array) -> Array:
        return _fused(xp, q.reshape(batch, shared, heads // shared, depth), k, v).reshape(shape)

    copy = Way(lambda xp, x, y: y.copy_(x), lambda xp, q, k, *_: (k, xp.empty_like(k)), yardstick=True)
    peers = {"torch": Way(_fused, unpaged), "torch stacked": Way(stacked, unpaged), "torch copy": copy}
    ours = Way(lambda xp, q, k, v, table, lengths: xp.nn.attention(q, k, v, lengths=lengths, block_table=table))
    pages = Inputs(cache or new.name)(table.size, shared, page, depth)
    inputs = new(*shape, scale=_SHARPNESS), pages, pages, table, np.full(batch, keys, np.int32)
    return Work(inputs, ours, peers, check, 4 * batch * heads * keys * depth)


def write_cache(new: Inputs, shape: Sizes, room: int) -> Work:
    batch, heads, tokens, depth = shape

    def ours(xp: Array, k: Array, v: Array, keys: Array, values: Array, positions: Array, _: Array) -> Array:
        xp.nn.write_cache(k, v, keys, values, positions)
        return keys, values

    def formula(xp: Array, k: Array, v: Array, keys: Array, values: Array, positions: Array, rows: Array) -> Array:
        keys[rows, :, positions] = xp.swapaxes(k, 1, 2)
        values[rows, :, positions] = xp.swapaxes(v, 1, 2)
        return keys, values

    requests = np.arange(batch)[:, None]
    fresh, cache = new(*shape), new(batch, heads, room, depth)
    inputs = fresh, fresh, cache, cache, (requests + np.arange(tokens)) % room, requests
    return Work(inputs, Way(ours), alike(formula), by_numpy(formula, 0), streams=False)


def rope(new: Inputs, shape: Sizes) -> Work:
    half = shape[3] // 2

    def formula(xp: Array, x: Array, cos: Array, sin: Array) -> Array:
        first, second = x[..., :half], x[..., half:]
        return xp.concatenate([first * cos - second * sin, first * sin + second * cos], axis=-1)

    inputs, check = [new(*shape), *[new(shape[2], half)] * 2], by_numpy(formula, new.tolerance, 1)
    return Work(inputs, Way(lambda xp, *x: xp.nn.rope(*x)), alike(formula, fusable=True), check)


OPERATIONS: dict[str, Callable[..., Work]] = {
    "nn.attention": attention,
    "nn.attention_backward": backward,
    "nn.attention.growing": growing,
    "nn.attention.paged": paged,
    "torch.attention": operator,
    "nn.write_cache": write_cache,
    "nn.rope": rope,
}
