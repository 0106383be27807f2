"""A model of the Llama family on xetile, for a batch of requests, with its keys and values in pages.

A step's shapes never change: the tokens, their positions and the requests' lengths are data on the device. So each of
the short steps is recorded once and then replayed, and no token waits for Python or for the compiler.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from checkpoints import Files, InputError, check_counts

import xetile as xt
from xetile import epilogue as ep
from xetile import nn

PAGE, CHUNK = 16, 32  # keys in a page, and tokens of a prompt in a short step
LONG_STEPS = 256, 2048  # tokens. The device outlasts Python in these, and a recording would keep all their arrays.
STORES: dict[str, Callable[[Any], Any]] = {
    "float32": lambda w: xt.pack(xt.asarray(w, "float32")),
    "bfloat16": lambda w: xt.pack(xt.asarray(w, xt.bfloat16)),
    "fp8": lambda w: xt.quantize(w, format="fp8"),
    "int8": lambda w: xt.quantize(w, bits=8),
    "int4": lambda w: xt.quantize(w, bits=4, group_size=32, symmetric=False, search=True),
}
_PUBLISHED = {"w": "qweight", "scales": "scales", "zero_points": "qzeros"}
_ROPES = {  # and the settings that each needs
    "default": [],
    "linear": ["factor"],
    "llama3": ["factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"],
}
_EPS = 1e-6


def _rope_settings(config: dict[str, Any]) -> dict[str, Any]:
    given = config.get("rope_parameters") or config.get("rope_scaling") or {}
    return {"rope_theta": config.get("rope_theta", 10_000), "rope_type": given.get("type", "default")} | given


def check_config(source: str, config: Any) -> None:
    if (kind := config.get("model_type") if isinstance(config, dict) else None) not in ("llama", "mistral", "qwen2"):
        raise InputError(f"{source} is not a Llama, a Mistral or a Qwen2: its model_type is {kind!r}")
    sizes = "hidden_size", "intermediate_size", "max_position_embeddings", "vocab_size"
    check_counts(source, config, "num_hidden_layers", "num_attention_heads", *sizes)
    check_counts(source, config, *filter(config.get, ("num_key_value_heads", "head_dim", "sliding_window")))
    if config["num_attention_heads"] % (config.get("num_key_value_heads") or 1):
        raise InputError(f"in config.json of {source}, num_key_value_heads does not divide num_attention_heads")
    for key in "rope_parameters", "rope_scaling", "quantization_config":
        if not isinstance(config.get(key) or {}, dict):
            raise InputError(f"config.json of {source} needs an object for {key}")
    packing, rope = config.get("quantization_config") or {}, _rope_settings(config)
    for name, value, known in [
        ("hidden_act", config.get("hidden_act", "silu"), ["silu"]),
        ("rope_type", rope["rope_type"], list(_ROPES)),
        ("use_sliding_window", config.get("use_sliding_window", False), [False]),
        ("quant_method", packing.get("quant_method"), [None, "gptq", "awq"]),
        ("checkpoint_format", packing.get("checkpoint_format", "gptq"), ["gptq", "gptq_v2"]),
    ]:
        if value not in known:
            raise InputError(f"{source} has {value!r} as its {name}, and this example knows only {known}")
    numbers = {key: rope.get(key) for key in ("rope_theta", *_ROPES[rope["rope_type"]])}
    for key, value in (numbers | {"rms_norm_eps": config.get("rms_norm_eps", _EPS)}).items():
        if not isinstance(value, int | float) or not 0 < value < math.inf:
            raise InputError(f"config.json of {source} needs a positive number for {key}")


def _angles(config: dict[str, Any], depth: int, positions: int) -> np.ndarray:
    rope = _rope_settings(config)
    speeds = rope["rope_theta"] ** (-np.arange(0, depth, 2) / depth)
    if rope["rope_type"] == "linear":
        speeds /= rope["factor"]
    elif rope["rope_type"] == "llama3":  # slows only the pairs that made few turns in the original context
        turns, ends = (
            speeds * rope["original_max_position_embeddings"] / math.tau,
            ("low_freq_factor", "high_freq_factor"),
        )
        speeds *= np.interp(turns, [rope[end] for end in ends], [1 / rope["factor"], 1])
    return np.outer(np.arange(positions), speeds)


class Linear(NamedTuple):
    weights: Any
    bias: Any

    def __call__(self, x: Any, *then: Any) -> Any:
        return xt.gemm(x, self.weights, epilogue=[*([] if self.bias is None else [ep.bias(self.bias)]), *then])


class Layer(NamedTuple):
    gains: list[Any]  # of its two norms
    qkv: Linear
    attention_out: Linear
    gate: Linear
    up: Linear
    down: Linear


class Llama:
    """`precision` is that of the weights. Activations are bfloat16 on a matrix engine, and float32 otherwise."""

    def __init__(self, files: Files, precision: str = "float32") -> None:
        if precision not in STORES:
            raise InputError(f"precision is {precision!r}; use one of {', '.join(STORES)}")
        self.files, self.config, self._store = files, (config := files.config), STORES[precision]
        self.dtype = xt.bfloat16 if precision != "float32" and xt.tile.target_of(xt.empty(1)).xmx else np.float32
        self.heads, self.width = config["num_attention_heads"], config["hidden_size"]
        self.shared = config.get("num_key_value_heads") or self.heads
        self.depth = config.get("head_dim") or self.width // self.heads
        self.layers = [self._layer(f"model.layers.{index}.") for index in range(config["num_hidden_layers"])]
        self.gain = self._gain("model.norm")
        store = STORES["int8"] if precision == "int4" else self._store  # 4 bits would cost the logits too much
        self.embeddings, *others = (
            store(xt.asarray(files.tensor(f"{name}.weight", config["vocab_size"], self.width)).T)
            for name in ["model.embed_tokens", "lm_head"][: 1 if config.get("tie_word_embeddings") else 2]
        )
        self.head = others[0] if others else self.embeddings

    def _gain(self, name: str) -> Any:
        return xt.asarray(self.files.tensor(f"{name}.weight", self.width), "float32")

    def _published(self, names: list[str], packing: dict[str, Any]) -> Any:
        """Layers that read the same input were quantised in the same order of rows."""
        tensors = self.files.tensors
        try:
            parts = {key: np.hstack([tensors[f"{name}.{end}"] for name in names]) for key, end in _PUBLISHED.items()}
            parts |= {"g_idx": tensors[order]} if (order := f"{names[0]}.g_idx") in tensors else {}
            method = packing["quant_method"]
            settings = {key: packing[key] for key in ("bits", "group_size") if key in packing}
            settings["format"] = packing.get("checkpoint_format", method) if method == "gptq" else method
            return xt.quantize(**settings, **{key: xt.asarray(x) for key, x in parts.items()})
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"{self.files.source} has no usable {names[0]}: {error}") from None

    def _linear(self, prefix: str, inputs: int, **outputs: int) -> Linear:
        """Several that read the same input become one."""
        files, sizes = self.files, {f"{prefix}{name}_proj": size for name, size in outputs.items()}
        if packing := self.config.get("quantization_config"):
            weights = self._published(list(sizes), packing)
        else:
            weights = self._store(
                xt.asarray(np.vstack([files.tensor(f"{x}.weight", n, inputs) for x, n in sizes.items()])).T
            )
        biases = [files.tensor(f"{name}.bias", n) for name, n in sizes.items() if f"{name}.bias" in files.tensors]
        return Linear(weights, xt.asarray(np.hstack(biases), "float32") if biases else None)

    def _layer(self, prefix: str) -> Layer:
        queries, keys, hidden = self.heads * self.depth, self.shared * self.depth, self.config["intermediate_size"]
        return Layer(
            [self._gain(prefix + name) for name in ("input_layernorm", "post_attention_layernorm")],
            self._linear(prefix + "self_attn.", self.width, q=queries, k=keys, v=keys),
            self._linear(prefix + "self_attn.", queries, o=self.width),
            self._linear(prefix + "mlp.", self.width, gate=hidden),
            self._linear(prefix + "mlp.", self.width, up=hidden),
            self._linear(prefix + "mlp.", hidden, down=self.width),
        )


class Batch:
    """The caches of `size` requests of up to `room` tokens each. Making it compiles all that it runs."""

    def __init__(self, model: Llama, size: int, room: int) -> None:
        if room > (most := model.config["max_position_embeddings"]):
            raise InputError(
                f"a prompt and its new tokens take {room} positions, and the model has {most}; ask for fewer"
            )
        self.model, self.size, self.room, pages = model, size, room, -(-room // PAGE)
        self._table = xt.asarray(np.arange(size * pages, dtype=np.int32).reshape(size, pages))
        shape, angles = (size * pages, model.shared, PAGE, model.depth), _angles(model.config, model.depth, room)
        self._caches = [[xt.zeros(shape, model.dtype) for _ in "kv"] for _ in model.layers]
        self._turns = [xt.asarray(function(angles), "float32") for function in (np.cos, np.sin)]
        counts = [1, CHUNK, *(count for count in LONG_STEPS if count <= room)]
        self._inputs = {count: xt.asarray(np.full((3, size, count), -1, np.int32)) for count in counts}
        self._steps: dict[int, Callable[[], Any]] = {}
        for count, x in self._inputs.items():
            step = functools.partial(self._forward, x[0], x[1], x[2, :, 0])
            self._steps[count] = xt.record(step) if count <= CHUNK else step
            self._steps[count]()
        self.lengths = np.zeros(size, np.int32)

    def _attend(self, qkv: Any, caches: list[Any], positions: Any, lengths: Any) -> Any:
        model, pages, (size, count) = self.model, self._table, positions.shape
        window = model.config.get("sliding_window") if model.config["model_type"] == "mistral" else None
        qkv = qkv.reshape(size, count, -1, model.depth).transpose(0, 2, 1, 3)
        qk = nn.rope(qkv[:, : -model.shared], *self._turns, positions=positions)
        nn.write_cache(qk[:, model.heads :], qkv[:, -model.shared :], *caches, positions, block_table=pages)
        mixed = xt.empty((size, count, model.heads, model.depth), model.dtype)
        options = {"causal": "lower_right", "lengths": lengths, "block_table": pages, "window": window}
        nn.attention(qk[:, : model.heads], *caches, **options, out=mixed.transpose(0, 2, 1, 3))
        return mixed.reshape(size * count, -1)

    def _forward(self, tokens: Any, positions: Any, lengths: Any) -> Any:
        """The logits after each request's last token. Padding comes first, at the position -1."""
        model, eps = self.model, self.model.config.get("rms_norm_eps", _EPS)
        x = model.embeddings.columns(tokens, model.dtype).reshape(-1, model.width)
        for (gains, qkv, attention_out, gate, up, down), caches in zip(model.layers, self._caches, strict=True):
            mixed = self._attend(qkv(nn.rms_norm(x, gains[0], eps)), caches, positions, lengths)
            x = attention_out(mixed, ep.residual(x))
            gated = {"activation": "silu", "w3": up.weights, "b3": up.bias, "epilogue": ep.residual(x)}
            x = nn.mlp(nn.rms_norm(x, gains[1], eps), gate.weights, down.weights, gate.bias, down.bias, **gated)
        last = x.reshape(self.size, -1, model.width)[:, -1]
        return xt.gemm(nn.rms_norm(last, model.gain, eps), model.head, out_dtype="float32")

    def feed(self, tokens: Sequence[Sequence[int]]) -> np.ndarray:
        """Appends some tokens to each request, and gives a row of logits for each."""
        counts = np.array([len(row) for row in tokens])
        if len(tokens) != self.size or not counts.all() or (self.lengths + counts > self.room).any():
            raise InputError(f"give each of {self.size} requests at least one token, and at most {self.room} in all")
        if min(map(min, tokens)) < 0 or max(map(max, tokens)) >= self.model.config["vocab_size"]:
            raise InputError("a token is outside the model's vocabulary")
        step = 1 if counts.max() == 1 else CHUNK
        inputs = np.full((3, self.size, -(-counts.max() // step) * step), -1, np.int32)
        for request, (row, start) in enumerate(zip(tokens, self.lengths, strict=True)):
            inputs[:2, request, -len(row) :] = row, range(start, start + len(row))
        while inputs.size:
            step = max(count for count in self._steps if count <= inputs.shape[2])
            part, inputs = np.split(inputs, [step], 2)
            part[2] = part[1, :, -1:] + 1
            self._inputs[step][...] = xt.asarray(np.ascontiguousarray(part))
            logits = self._steps[step]()
        self.lengths += counts
        return xt.asnumpy(logits)

    def generate(self, prompts: Sequence[Sequence[int]], count: int) -> Iterator[list[int]]:
        """Each request's likeliest next token, `count` times, from empty caches."""
        self.lengths[:], tokens = 0, prompts
        for _ in range(count):
            yield (chosen := self.feed(tokens).argmax(1).tolist())
            tokens = [[token] for token in chosen]
