"""Reads a GPT-2 from a folder or from the Hugging Face hub."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

_FILES = "config.json", "tokenizer.json", "model.safetensors"
_SETTINGS = {  # GPT-2's own; a config that leaves one out means this value
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}


class InputError(ValueError):
    """Something that the user can mend, said in one line."""


@dataclass(frozen=True)
class Checkpoint:
    tensors: dict[str, np.ndarray]  # float32, by their published names less "transformer."
    tokenizer: Any
    layers: int
    heads: int
    width: int
    positions: int
    vocabulary: int
    epsilon: float
    end_token: int | None

    def encode(self, text: str) -> list[int]:
        try:
            text.encode()
        except UnicodeError:
            raise InputError("the prompt is not valid UTF-8") from None
        return list(self.tokenizer.encode(text).ids)

    def decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens)

    def pair(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """The weight and bias of a linear layer, or the gain and shift of a layer norm."""
        return self.tensors[f"{name}.weight"], self.tensors[f"{name}.bias"]


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _file(source: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    folder = Path(source).expanduser()
    if folder.is_dir():
        if not (folder / name).is_file():
            raise InputError(f"{source} has no {name}; a model's folder holds {', '.join(_FILES)}")
        return folder / name
    if folder.exists() or source.startswith((".", "/", "~")) or source.count("/") > 1:
        raise InputError(f"{source} is not a folder; pass one, or a hub name such as openai-community/gpt2")
    try:
        return Path(hf_hub_download(source, name))
    except Exception as error:  # the client raises its own errors and those of its HTTP library
        raise InputError(f"{source} is not a folder, and the hub gave no {name} for it: {_first_line(error)}") from None


def _read(source: str, name: str, reader: Any) -> Any:
    path = _file(source, name)
    try:
        return reader(path)
    except Exception as error:  # each reader has its own errors
        raise InputError(f"cannot read {name} of {source}: {_first_line(error)}") from None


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
    for key in "n_layer", "n_head", "n_embd", "n_positions", "vocab_size":
        if not isinstance(config.get(key), int) or config[key] < 1:
            raise InputError(f"config.json of {source} needs a positive whole number for {key}")
    if config["n_embd"] % config["n_head"]:
        raise InputError(f"config.json of {source} has an n_head that does not divide n_embd")
    for key, value in _SETTINGS.items():
        if config.get(key, value) != value:
            raise InputError(f"{source} is not a plain GPT-2: its {key} is {config[key]!r}, not {value!r}")


def load(source: str | Path) -> Checkpoint:
    """`source` is a folder if one of that name exists, and otherwise a name on the hub."""
    try:
        import huggingface_hub  # noqa: F401
        from safetensors.numpy import load_file
        from tokenizers import Tokenizer
    except ImportError as error:
        raise InputError(f"{error.name} is missing; in xetile's folder, run: pip install -e '.[examples]'") from None
    source = str(source)
    config = _read(source, "config.json", lambda path: json.loads(path.read_bytes()))
    _check_config(source, config)
    tokenizer = _read(source, "tokenizer.json", lambda path: Tokenizer.from_file(str(path)).compile())
    stored = {name.removeprefix("transformer."): x for name, x in _read(source, "model.safetensors", load_file).items()}
    shapes = _shapes(config)
    for name, shape in shapes.items():
        if name not in stored or stored[name].shape != shape:
            raise InputError(f"{source} is not the GPT-2 that its config describes: it has no {name} of shape {shape}")
    return Checkpoint(
        tensors={name: stored[name].astype(np.float32, copy=False) for name in shapes},
        tokenizer=tokenizer,
        layers=config["n_layer"],
        heads=config["n_head"],
        width=config["n_embd"],
        positions=config["n_positions"],
        vocabulary=config["vocab_size"],
        epsilon=config.get("layer_norm_epsilon", 1e-5),
        end_token=config.get("eos_token_id"),
    )
