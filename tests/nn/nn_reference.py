"""The layers in float64 NumPy."""

import numpy as np


def softmax(x, axis=-1):
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def attention(q, k, v, mask=None, causal=False, scale=None):
    q, k, v = (np.repeat(x.astype("f8"), q.shape[1] // x.shape[1], 1) for x in (q, k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask.astype("f8")
    if causal:
        scores = np.where(np.tri(*scores.shape[-2:], dtype=bool), scores, -np.inf)
    blind = (scores == -np.inf).all(-1, keepdims=True)
    return np.where(blind, 0, softmax(np.where(blind, 0, scores)) @ v)


def conv2d(x, w, stride=(1, 1), padding=((0, 0), (0, 0)), dilation=(1, 1), groups=1):
    x, w = np.pad(x.astype("f8"), ((0, 0), *padding, (0, 0))), w.astype("f8")
    spans = [(taps - 1) * step + 1 for taps, step in zip(w.shape[1:3], dilation, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(x, spans, (1, 2))
    windows = windows[:, :: stride[0], :: stride[1], :, :: dilation[0], :: dilation[1]]
    pairs = zip(np.split(windows, groups, 3), np.split(w, groups), strict=True)
    return np.concatenate([np.einsum("nhwcrs,krsc->nhwk", part, filters) for part, filters in pairs], -1)


def layer_norm(x, weight=1, bias=0, eps=1e-5):
    x = x.astype("f8")
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps) * weight + bias


def gru(x, layers, h0):
    x, last = x.astype("f8"), []
    for (w_ih, w_hh, b_ih, b_hh), h in zip(layers, h0.astype("f8"), strict=True):
        states = []
        for step in x:
            (xr, xz, xn), (hr, hz, hn) = np.split(step @ w_ih.T + b_ih, 3, -1), np.split(h @ w_hh.T + b_hh, 3, -1)
            reset, update = 1 / (1 + np.exp(-xr - hr)), 1 / (1 + np.exp(-xz - hz))
            h = (1 - update) * np.tanh(xn + reset * hn) + update * h
            states.append(h)
        x = np.array(states)
        last.append(h)
    return x, np.array(last)


def gradient(function, x, dy):
    """Of `sum(dy * function(x))`, by central differences."""
    x, result = x.astype("f8"), np.empty(x.shape)
    for index in np.ndindex(x.shape):
        step = np.zeros(x.shape)
        step[index] = 1e-6
        result[index] = (dy * (function(x + step) - function(x - step))).sum() / 2e-6
    return result
