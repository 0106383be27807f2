"""GPT-2 on xetile, with all but the norms and attention in its products' epilogues; and on plain dpnp, to compare."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import dpnp
import numpy as np
from checkpoints import Files, InputError, check_counts, read

import xetile as xt
from xetile import epilogue as ep

_GELU = math.sqrt(2 / math.pi)
_SETTINGS = {  # GPT-2's own; a config that leaves one out means this value
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}
# How each type stores a matrix. Activations and the cache are float32 throughout.
STORES: dict[str, Callable[[np.ndarray], Any]] = {
    "float32": lambda w: xt.pack(xt.asarray(w)),
    "bfloat16": lambda w: xt.pack(xt.asarray(w, dtype=xt.bfloat16)),
    "int8": lambda w: xt.quantize(xt.asarray(w), bits=8, group_size=128),
    "int4": lambda w: xt.quantize(xt.asarray(w), bits=4, group_size=32, symmetric=False),
}


@dataclass(frozen=True)
class Checkpoint(Files):
    """Its tensors are float32, under their published names less "transformer."."""

    layers = property(lambda self: self.config["n_layer"])
    heads = property(lambda self: self.config["n_head"])
    width = property(lambda self: self.config["n_embd"])
    positions = property(lambda self: self.config["n_positions"])
    vocabulary = property(lambda self: self.config["vocab_size"])
    epsilon = property(lambda self: self.config.get("layer_norm_epsilon", 1e-5))
    end_token = property(lambda self: self.config.get("eos_token_id"))

    def pair(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """The weight and bias of a linear layer, or the gain and shift of a layer norm."""
        return self.tensors[f"{name}.weight"], self.tensors[f"{name}.bias"]


def _shapes(config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    width = config["n_embd"]
    inner = config.get("n_inner") or 4 * width
    block = {
        "ln_1": (width,),
        "attn.c_attn": (width, 3 * width),
        "attn.c_proj": (width, width),
        "ln_2": (width,),
        "mlp.c_fc": (width, inner),
        "mlp.c_proj": (inner, width),
    }
    parts = {f"h.{index}.{name}": shape for index in range(config["n_layer"]) for name, shape in block.items()}
    shapes = {"wte.weight": (config["vocab_size"], width), "wpe.weight": (config["n_positions"], width)}
    for name, shape in (parts | {"ln_f": (width,)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    return shapes


def _check_config(source: str, config: Any) -> None:
    if (kind := config.get("model_type") if isinstance(config, dict) else None) != "gpt2":
        raise InputError(f"{source} is not a GPT-2: its model_type is {kind!r}")
    check_counts(source, config, "n_layer", "n_head", "n_embd", "n_positions", "vocab_size")
    if config["n_embd"] % config["n_head"]:
        raise InputError(f"config.json of {source} has an n_head that does not divide n_embd")
    for key, value in _SETTINGS.items():
        if config.get(key, value) != value:
            raise InputError(f"{source} is not a plain GPT-2: its {key} is {config[key]!r}, not {value!r}")


def load(source: str | Path) -> Checkpoint:
    files = read(source, _check_config)
    files = replace(files, tensors={name.removeprefix("transformer."): x for name, x in files.tensors.items()})
    tensors = {
        name: files.tensor(name, *shape).astype(np.float32, copy=False) for name, shape in _shapes(files.config).items()
    }
    return Checkpoint(files.source, files.config, tensors, files.tokenizer)


def check_prompt(checkpoint: Checkpoint, prompt: Sequence[int], count: int) -> None:
    """The last of `count` new tokens is never fed back, so it needs no position."""
    if not len(prompt):
        raise InputError("the prompt is empty; give at least one character")
    if len(prompt) > checkpoint.positions:
        raise InputError(f"the prompt has {len(prompt)} tokens, and the model takes {checkpoint.positions}; shorten it")
    if count > (room := checkpoint.positions - len(prompt) + 1):
        raise InputError(f"a prompt of {len(prompt)} tokens leaves room for {room} more, not {count}; ask for fewer")


class Decoder(ABC):
    """A model with a key-value cache. Logits come back as NumPy arrays, so each call waits for the device."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.length = 0  # of the cache; lower it to go back to an earlier token

    @abstractmethod
    def _forward(self, tokens: list[int], every: bool) -> np.ndarray:
        """Caches `tokens` from position `length` on, and gives a row of logits for each, or for the last."""

    def feed(self, tokens: Sequence[int], every: bool = False) -> np.ndarray:
        """Appends `tokens`, and gives the logits after the last or, as a matrix, after every one."""
        tokens, limits = [int(token) for token in tokens], self.checkpoint
        if not 0 < len(tokens) <= limits.positions - self.length:
            raise InputError(f"got {len(tokens)} tokens, and the cache has room for {limits.positions - self.length}")
        if min(tokens) < 0 or max(tokens) >= limits.vocabulary:
            raise InputError(f"a token is outside the model's vocabulary, which is 0 to {limits.vocabulary - 1}")
        logits = self._forward(tokens, every)
        self.length += len(tokens)
        return logits if every else logits[0]

    def prefill(self, prompt: Sequence[int], every: bool = False) -> np.ndarray:
        """`feed`, from an empty cache."""
        check_prompt(self.checkpoint, prompt, 1)
        self.length = 0
        return self.feed(prompt, every)

    def step(self, token: int) -> np.ndarray:
        return self.feed([token])

    def generate(self, prompt: Sequence[int], count: int) -> Iterator[int]:
        """The likeliest next token, `count` times or up to and including the end-of-text token."""
        check_prompt(self.checkpoint, prompt, count)
        token = None
        for _ in range(count):
            token = int((self.prefill(prompt) if token is None else self.step(token)).argmax())
            yield token
            if token == self.checkpoint.end_token:
                return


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

    def _apply(self, x: dpnp.ndarray, layer: Linear, *then: Any, out: dpnp.ndarray | None = None) -> dpnp.ndarray:
        return xt.gemm(x, layer.weights, epilogue=[ep.bias(layer.bias), *then], out=out)

    def _normed(self, x: dpnp.ndarray, layer: Linear, *then: Any, out: dpnp.ndarray | None = None) -> dpnp.ndarray:
        return self._apply(xt.nn.layer_norm(x, layer.gain, eps=self.checkpoint.epsilon), layer, *then, out=out)

    def _attend(self, cache: dpnp.ndarray, start: int, end: int) -> dpnp.ndarray:
        q, k, v = cache[:end].reshape(1, end, 3, self.checkpoint.heads, -1).transpose(2, 0, 3, 1, 4)
        mixed = xt.nn.attention(q[:, :, start:], k, v, causal="lower_right")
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


class DpnpGPT2(Decoder):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.tensors = {name: dpnp.asarray(x) for name, x in checkpoint.tensors.items()}
        shape = checkpoint.heads, checkpoint.positions, checkpoint.width // checkpoint.heads
        self.keys = [dpnp.zeros(shape, dtype=dpnp.float32) for _ in range(checkpoint.layers)]
        self.values = [dpnp.zeros(shape, dtype=dpnp.float32) for _ in range(checkpoint.layers)]
        self.mask = dpnp.triu(dpnp.full((checkpoint.positions,) * 2, -math.inf, dtype=dpnp.float32), k=1)

    def _linear(self, x: dpnp.ndarray, name: str) -> dpnp.ndarray:
        y = x @ self.tensors[f"{name}.weight"]
        y += self.tensors[f"{name}.bias"]
        return y

    def _norm(self, x: dpnp.ndarray, name: str) -> dpnp.ndarray:
        x = x - x.mean(axis=-1, keepdims=True)
        x *= dpnp.rsqrt((x * x).mean(axis=-1, keepdims=True) + self.checkpoint.epsilon)
        x *= self.tensors[f"{name}.weight"]
        x += self.tensors[f"{name}.bias"]
        return x

    def _attend(self, qkv: dpnp.ndarray, keys: dpnp.ndarray, values: dpnp.ndarray) -> dpnp.ndarray:
        rows, start = len(qkv), self.length
        end = start + rows
        q, keys[:, start:end], values[:, start:end] = qkv.reshape(rows, 3, len(keys), -1).transpose(1, 2, 0, 3)
        scores = q @ keys[:, :end].mT
        scores *= q.shape[-1] ** -0.5
        if rows > 1:
            scores += self.mask[start:end, :end]
        scores -= scores.max(axis=-1, keepdims=True)
        dpnp.exp(scores, out=scores)
        scores /= scores.sum(axis=-1, keepdims=True)
        return (scores @ values[:, :end]).transpose(1, 0, 2).reshape(rows, -1)

    def _forward(self, tokens: list[int], every: bool) -> np.ndarray:
        embedding = self.tensors["wte.weight"]
        x = embedding[tokens[0]] if len(tokens) == 1 else embedding[dpnp.asarray(tokens)]
        x = x + self.tensors["wpe.weight"][self.length : self.length + len(tokens)]
        for index, (keys, values) in enumerate(zip(self.keys, self.values, strict=True)):
            qkv = self._linear(self._norm(x, f"h.{index}.ln_1"), f"h.{index}.attn.c_attn")
            x += self._linear(self._attend(qkv, keys, values), f"h.{index}.attn.c_proj")
            h = self._linear(self._norm(x, f"h.{index}.ln_2"), f"h.{index}.mlp.c_fc")
            h = 0.5 * h * (1 + dpnp.tanh(h * (_GELU + 0.044715 * _GELU * h * h)))
            x += self._linear(h, f"h.{index}.mlp.c_proj")
        return dpnp.asnumpy(self._norm(x if every else x[-1:], "ln_f") @ embedding.T)
