"""GPT-2 with every matrix product in xetile, and nearly all the rest in their epilogues.

Decoding reads each weight once for a token, so it is bound by memory and by the cost of each call. So the weights are
packed or quantised, layer norm is folded into its neighbours, and buffers, views and epilogues are made once.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import dpnp
import numpy as np
from gpt2_checkpoint import Checkpoint, InputError
from gpt2_decoder import Decoder

import xetile as xt
from xetile import epilogue as ep

BUCKET = 64  # attention runs over a multiple of this many keys, because each new shape of product is planned afresh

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


def _centred(x: np.ndarray) -> np.ndarray:
    return x - x.mean(axis=-1, keepdims=True)


def _writer(weight: np.ndarray, bias: np.ndarray, dtype: str) -> Linear:
    """A layer that adds to the residual stream. Only layer norms read that, so its mean can be taken out here."""
    return Linear(STORES[dtype](_centred(weight)), xt.asarray(_centred(bias)))


def _reader(gain: np.ndarray, shift: np.ndarray, weight: np.ndarray, bias: np.ndarray, dtype: str) -> Linear:
    """A layer behind a layer norm: `(x / std * gain + shift) @ w + b` is `x @ (gain * w) / std + (shift @ w + b)`."""
    bias = xt.asarray(shift @ weight + bias)
    if dtype == "int4":  # small gains meet GPT-2's largest activations, and 4 bits would round their rows away
        return Linear(STORES[dtype](weight), bias, xt.asarray(gain))
    return Linear(STORES[dtype](gain[:, None] * weight), bias)


def _block(checkpoint: Checkpoint, index: int, dtype: str) -> Block:
    def pair(name: str) -> tuple[np.ndarray, np.ndarray]:
        return checkpoint.pair(f"h.{index}.{name}")

    return Block(
        _reader(*pair("ln_1"), *pair("attn.c_attn"), dtype),
        _writer(*pair("attn.c_proj"), dtype),
        _reader(*pair("ln_2"), *pair("mlp.c_fc"), dtype),
        _writer(*pair("mlp.c_proj"), dtype),
        dpnp.zeros((checkpoint.positions, 3 * checkpoint.width), dtype=dpnp.float32),
    )


def _head(checkpoint: Checkpoint, dtype: str) -> Linear:
    """The logits less their mean, which is large and would take most of the bits; that mean is one more column."""
    embedding = checkpoint.tensors["wte.weight"]
    mean = embedding.mean(axis=0, keepdims=True)
    weight = np.concatenate([embedding - mean, mean]).T
    return _reader(*checkpoint.pair("ln_f"), weight, np.float32(0), "int8" if dtype == "int4" else dtype)


def _empty(*shape: int) -> dpnp.ndarray:
    return dpnp.empty(shape, dtype=dpnp.float32)


def _normed(x: dpnp.ndarray, layer: Linear, epsilon: float, *then: Any) -> Callable[..., dpnp.ndarray]:
    """A function of `out` that computes `layer(layer_norm(x))`, for whatever rows of mean zero `x` holds by then."""
    rows, width = x.shape
    factor = _empty(rows, 1, 1)
    invert = ep.apply(lambda squares: 1 / np.sqrt(squares / width + epsilon))
    measure = partial(xt.gemm, x[:, None, :], x[:, :, None], epilogue=[invert], out=factor)
    epilogue = [ep.scale(factor[:, 0], layer.bias), *then]

    def run(out: dpnp.ndarray | None) -> dpnp.ndarray:
        measure()
        return xt.gemm(x if layer.gain is None else x * layer.gain, layer.weights, epilogue=epilogue, out=out)

    return run


class _Pass:
    """The buffers and calls for `rows` tokens that attend to the first `keys` positions."""

    def __init__(self, model: "XetileGPT2", rows: int, keys: int) -> None:
        self.model, self.rows, self.keys = model, rows, keys
        checkpoint = model.checkpoint
        # The residual stream goes from x to y in attention, and back in the MLP.
        self.x, self.y, self.mixed = (_empty(rows, checkpoint.width) for _ in range(3))
        self.hidden = _empty(rows, model.blocks[0].mlp_in.weights.shape[1])
        self.scores, self.total = _empty(checkpoint.heads, rows, keys), _empty(checkpoint.heads, rows, 1)
        self.softmax = ep.apply(lambda score, total: np.exp(score - total), self.total)
        self.blocks = [self._bind(block) for block in model.blocks]
        self.logits = {
            every: _normed(self.x if every else self.x[-1:], model.head, checkpoint.epsilon) for every in (False, True)
        }

    def _bind(self, block: Block) -> Callable[[slice, Any], None]:
        x, y, mixed, hidden, scores = self.x, self.y, self.mixed, self.hidden, self.scores
        heads, epsilon = self.model.checkpoint.heads, self.model.checkpoint.epsilon
        q, k, v = (
            block.cache[: self.keys].reshape(self.keys, 3, heads, -1).transpose(1, 2, 0, 3)
        )  # (heads, keys, depth)
        k, alpha = k.mT, q.shape[-1] ** -0.5
        mixed_by_head = mixed.reshape(self.rows, heads, -1).transpose(1, 0, 2)
        qkv, mlp_in = _normed(x, block.qkv, epsilon), _normed(y, block.mlp_in, epsilon, ep.gelu())
        add_x = [ep.bias(block.attention_out.bias), ep.residual(x)]
        add_y = [ep.bias(block.mlp_out.bias), ep.residual(y)]

        def run(new: slice, mask: Any) -> None:
            qkv(out=block.cache[new])
            queries = q[:, new]
            # Softmax is exp(score - logsumexp(scores)), which cannot overflow. Its product is taken twice: that is one
            # call, where subtracting and exponentiating would be two.
            xt.gemm(queries, k, alpha=alpha, epilogue=[mask], out=scores)
            dpnp.logsumexp(scores, axis=-1, keepdims=True, out=self.total)
            xt.gemm(queries, k, alpha=alpha, epilogue=[mask, self.softmax], out=scores)
            xt.gemm(scores, v, out=mixed_by_head)
            xt.gemm(mixed, block.attention_out.weights, epilogue=add_x, out=y)
            mlp_in(out=hidden)
            xt.gemm(hidden, block.mlp_out.weights, epilogue=add_y, out=x)

        return run

    def __call__(self, embedded: np.ndarray, start: int, every: bool) -> np.ndarray:
        new = slice(start, start + self.rows)
        mask = ep.bias(self.model.mask[new, : self.keys])
        self.x[...] = embedded
        for block in self.blocks:
            block(new, mask)
        logits = xt.asnumpy(self.logits[every](out=None))
        return logits[:, :-1] + logits[:, -1:]


class XetileGPT2(Decoder):
    """`dtype` is that of the weights. With "int4", the matrix that gives the logits stays at 8 bits."""

    def __init__(self, checkpoint: Checkpoint, dtype: str = "float32") -> None:
        if dtype not in STORES:
            raise InputError(f"dtype is {dtype!r}; use one of {', '.join(STORES)}")
        super().__init__(checkpoint)
        self.blocks = [_block(checkpoint, index, dtype) for index in range(checkpoint.layers)]
        self.head = _head(checkpoint, dtype)
        self.mask = xt.asarray(np.triu(np.full((checkpoint.positions,) * 2, -np.inf, np.float32), k=1))
        self._steps: dict[int, _Pass] = {}  # for one token, by the number of keys

    def _forward(self, tokens: list[int], every: bool) -> np.ndarray:
        tensors, start, end = self.checkpoint.tensors, self.length, self.length + len(tokens)
        embedded = _centred(tensors["wte.weight"][tokens] + tensors["wpe.weight"][start:end])
        keys = min(end + -end % BUCKET, self.checkpoint.positions)
        if len(tokens) > 1:
            return _Pass(self, len(tokens), keys)(embedded, start, every)
        if keys not in self._steps:
            self._steps[keys] = _Pass(self, 1, keys)
        return self._steps[keys](embedded, start, every)
