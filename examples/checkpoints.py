"""Reads a language model from a folder or from the Hugging Face hub."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (lets safetensors give bfloat16)
import numpy as np
from safetensors.numpy import load_file

_FILES = "config.json", "tokenizer.json", "model.safetensors"
_INDEX = "model.safetensors.index.json"


class InputError(ValueError):
    """Something that the user can mend, said in one line."""


@dataclass(frozen=True)
class Files:
    source: str
    config: dict[str, Any]
    tensors: dict[str, np.ndarray]
    tokenizer: Any

    def tensor(self, name: str, *shape: int) -> np.ndarray:
        if name not in self.tensors or self.tensors[name].shape != shape:
            raise InputError(
                f"{self.source} is not the model that its config describes: it has no {name} of shape {shape}"
            )
        return self.tensors[name]

    def encode(self, text: str) -> list[int]:
        try:
            text.encode()
        except UnicodeError:
            raise InputError("the prompt is not valid UTF-8") from None
        return list(self.tokenizer.encode(text).ids)

    def decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens)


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


def _json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def _tokenizer(path: Path) -> Any:
    """From tokenizers 1.0, a tokenizer encodes only once it is compiled. transformers needs an earlier release."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(path))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def _tensors(source: str) -> dict[str, np.ndarray]:
    """A large model has several files, and an index of them."""
    try:
        _file(source, _INDEX)
    except InputError:
        return _read(source, "model.safetensors", load_file)
    names = _read(source, _INDEX, lambda path: sorted({Path(name).name for name in _json(path)["weight_map"].values()}))
    return {key: x for name in names for key, x in _read(source, name, load_file).items()}


def check_counts(source: str, config: dict[str, Any], *keys: str) -> None:
    for key in keys:
        if not isinstance(config.get(key), int) or config[key] < 1:
            raise InputError(f"config.json of {source} needs a positive whole number for {key}")


def read(source: str | Path, check: Callable[[str, Any], None]) -> Files:
    """`source` is a folder if one of that name exists, and otherwise a name on the hub.

    `check` sees the config before the weights are fetched.
    """
    for name in "huggingface_hub", "tokenizers":
        if find_spec(name) is None:
            raise InputError(f"{name} is missing; in xetile's folder, run: pip install -e '.[examples]'")
    check(source := str(source), config := _read(source, "config.json", _json))
    tokenizer = _read(source, "tokenizer.json", _tokenizer)
    return Files(source, config, _tensors(source), tokenizer)
