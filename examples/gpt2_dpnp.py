"""GPT-2 in float32 on plain dpnp, to compare with."""

import math

import dpnp
import numpy as np
from gpt2_checkpoint import Checkpoint
from gpt2_decoder import Decoder

_GELU = math.sqrt(2 / math.pi)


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
