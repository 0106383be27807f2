"""GPT-2 on xetile: its attention, its layer norm, and products with all the rest in their epilogues.

Decoding reads each weight once for a token, so it is bound by memory. So the weights are packed or quantised.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import dpnp
import numpy as np
from gpt2_checkpoint import Checkpoint, InputError
from gpt2_decoder import Decoder

import xetile as xt
from xetile import epilogue as ep

# How each type stores a matrix. Activations and the cache are float32 throughout.
STORES: dict[str, Callable[[np.ndarray], Any]] = {
    "float32": lambda w: xt.pack(xt.asarray(w)),
    "bfloat16": lambda w: xt.pack(xt.asarray(w, dtype=xt.bfloat16)),
    "int8": lambda w: xt.quantize(xt.asarray(w), bits=8, group_size=128),
    "int4": lambda w: xt.quantize(xt.asarray(w), bits=4, group_size=32, symmetric=False),
}


class Linear(NamedTuple):
    weights: xt.PackedWeights | xt.QuantizedWeights
    bias: dpnp.ndarray
    gain: dpnp.ndarray | None = None  # of the layer norm before it, unless that is in the weights


class Block(NamedTuple):
    qkv: Linear
    attention_out: Linear
    mlp_in: Linear
    mlp_out: Linear
    cache: dpnp.ndarray  # a row for each position: its query, key and value


def _linear(weight: np.ndarray, bias: np.ndarray, dtype: str) -> Linear:
    return Linear(STORES[dtype](weight), xt.asarray(bias))


def _reader(gain: np.ndarray, shift: np.ndarray, weight: np.ndarray, bias: np.ndarray, dtype: str) -> Linear:
    """A layer behind a layer norm: `(x * gain + shift) @ w + b` is `x @ (gain * w) + (shift @ w + b)`."""
    bias = xt.asarray(shift @ weight + bias)
    if dtype == "int4":  # small gains meet GPT-2's largest activations, and 4 bits would round their rows away
        return Linear(STORES[dtype](weight), bias, xt.asarray(gain))
    return Linear(STORES[dtype](gain[:, None] * weight), bias)


def _block(checkpoint: Checkpoint, index: int, dtype: str) -> Block:
    def pair(name: str) -> tuple[np.ndarray, np.ndarray]:
        return checkpoint.pair(f"h.{index}.{name}")

    return Block(
        _reader(*pair("ln_1"), *pair("attn.c_attn"), dtype),
        _linear(*pair("attn.c_proj"), dtype),
        _reader(*pair("ln_2"), *pair("mlp.c_fc"), dtype),
        _linear(*pair("mlp.c_proj"), dtype),
        dpnp.zeros((checkpoint.positions, 3 * checkpoint.width), dtype=dpnp.float32),
    )


def _head(checkpoint: Checkpoint, dtype: str) -> Linear:
    """The logits less their mean, which is large and would take most of the bits; that mean is one more column."""
    embedding = checkpoint.tensors["wte.weight"]
    mean = embedding.mean(axis=0, keepdims=True)
    weight = np.concatenate([embedding - mean, mean]).T
    return _reader(*checkpoint.pair("ln_f"), weight, np.float32(0), "int8" if dtype == "int4" else dtype)


class XetileGPT2(Decoder):
    """`dtype` is that of the weights. With "int4", the matrix that gives the logits stays at 8 bits."""

    def __init__(self, checkpoint: Checkpoint, dtype: str = "float32") -> None:
        if dtype not in STORES:
            raise InputError(f"dtype is {dtype!r}; use one of {', '.join(STORES)}")
        super().__init__(checkpoint)
        self.blocks = [_block(checkpoint, index, dtype) for index in range(checkpoint.layers)]
        self.head = _head(checkpoint, dtype)
        self.mask = xt.asarray(np.tri(checkpoint.positions, dtype=bool))

    def _apply(self, x: dpnp.ndarray, layer: Linear, *then: Any, out: dpnp.ndarray | None = None) -> dpnp.ndarray:
        return xt.gemm(x, layer.weights, epilogue=[ep.bias(layer.bias), *then], out=out)

    def _normed(self, x: dpnp.ndarray, layer: Linear, *then: Any, out: dpnp.ndarray | None = None) -> dpnp.ndarray:
        return self._apply(xt.nn.layer_norm(x, layer.gain, eps=self.checkpoint.epsilon), layer, *then, out=out)

    def _attend(self, cache: dpnp.ndarray, start: int, end: int) -> dpnp.ndarray:
        q, k, v = cache[:end].reshape(1, end, 3, self.checkpoint.heads, -1).transpose(2, 0, 3, 1, 4)
        mask = self.mask[start:end, :end] if start and end - start > 1 else None  # one new token sees all keys
        mixed = xt.nn.attention(q[:, :, start:], k, v, mask, causal=not start)
        return xt.permute(mixed, (0, 2, 1, 3)).reshape(end - start, -1)

    def _forward(self, tokens: list[int], every: bool) -> np.ndarray:
        tensors, start, end = self.checkpoint.tensors, self.length, self.length + len(tokens)
        x = xt.asarray(tensors["wte.weight"][tokens] + tensors["wpe.weight"][start:end])
        for block in self.blocks:
            self._normed(x, block.qkv, out=block.cache[start:end])
            x = self._apply(self._attend(block.cache, start, end), block.attention_out, ep.residual(x))
            x = self._apply(self._normed(x, block.mlp_in, ep.gelu()), block.mlp_out, ep.residual(x))
        logits = xt.asnumpy(self._normed(x if every else x[-1:], self.head))
        return logits[:, :-1] + logits[:, -1:]
