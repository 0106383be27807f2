"""`load`: a model of transformers, straight from a quantised checkpoint. No wide copy of a weight is ever made."""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor
from torch.nn import Module, Parameter

from xetile.linalg.weights.packing import quantize
from xetile.torch import published
from xetile.torch.layers import Experts, Layer, frozen
from xetile.torch.optimizing import convert
from xetile.torch.quantized import ACTIVATIONS, QuantizedTensor
from xetile.torch.recognising import layer_for
from xetile.torch.stored import at_once

_MIXTRALS = {".mlp.": ".block_sparse_moe.", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
# Weights alone are quantised, so the scales of activations and of caches have no use.
_UNUSED = re.compile(
    r".*\.(input_scale|input_zero_point|activation_scale|[qkv]v?_scale|inv_freq|masked_bias|attn\.bias)"
)


class _Files:
    """A checkpoint's tensors, each read when it is asked for."""

    def __init__(self, folder: Path, device: torch.device, prefix: str, stack: contextlib.ExitStack) -> None:
        index = folder / "model.safetensors.index.json"
        names = set(json.loads(index.read_bytes())["weight_map"].values()) if index.exists() else {"model.safetensors"}
        self.device, self._prefix, self._homes = device, prefix, dict[str, Any]()
        for name in sorted(names):
            try:
                file = stack.enter_context(safetensors.safe_open(folder / name, "pt"))
            except (OSError, safetensors.SafetensorError) as error:
                raise ValueError(
                    f"source: {folder / name} cannot be read ({error}); fetch the safetensors again"
                ) from None
            self._homes |= dict.fromkeys(file.keys(), file)
        self.unread = set(self._homes)

    def _key(self, name: str) -> str | None:
        """Mixtral's checkpoints have older names, and some leave out that of the base model."""
        older = re.sub("|".join(map(re.escape, _MIXTRALS)), lambda match: _MIXTRALS[match[0]], name)
        return next((x for x in (name, older, name.removeprefix(self._prefix)) if x in self._homes), None)

    def get(self, name: str) -> Tensor | None:
        if (key := self._key(name)) is None:
            return None
        self.unread.discard(key)
        return self._homes[key].get_tensor(key).to(self.device, copy=True)

    def parts(self, stem: str) -> published.Parts:
        """Those of a quantised matrix; none if it is plain."""
        if not any(self._key(stem + suffix) for suffix in published.SCALES):
            return {}
        return {suffix: x for suffix in published.SUFFIXES if (x := self.get(stem + suffix)) is not None}


def _experts(
    files: _Files, module: Module, stem: str, name: str
) -> tuple[list[list[published.Parts]], list[list[str]]]:
    """For each expert, the matrices that lie side by side in this weight: their parts, and their names."""
    names = ["gate_proj", "up_proj"] if name == "gate_up_proj" else [name]
    stems = [[f"{stem}{expert}.{x}." for x in names] for expert in range(len(getattr(module, name)))]
    return [[files.parts(x) for x in row] for row in stems], stems


def _weight(files: _Files, module: Module, kind: type[Layer], stem: str, name: str, reader: Any) -> Tensor | None:
    """None if the checkpoint has it as a plain parameter."""
    old, is_turned = getattr(module, name), kind.turns(module)
    if parts := files.parts(stem + name + "_" if kind is Experts else stem):
        options = reader(parts)
    elif kind is Experts and files._key(stem + name) is None and is_turned and module.is_concatenated:
        rows, stems = _experts(files, module, stem, name)
        if not all(map(all, rows)):
            plain = [[files.get(x + "weight") for x in row] for row in stems]
            return (
                None
                if any(x is None for row in plain for x in row)
                else Parameter(torch.stack(list(map(torch.cat, plain))).to(old.dtype))
            )
        options = published.stacked([[reader(x) for x in row] for row in rows])
    else:
        return None
    weight = QuantizedTensor.over(quantize(**options), old.dtype, is_turned)
    if weight.shape != old.shape:
        raise ValueError(
            f"it has shape {tuple(weight.shape)}, and the model's has {tuple(old.shape)}; check config.json"
        )
    return frozen(weight)


def _fill_layers(model: Module, files: _Files, reader: Any) -> None:
    for path, module in model.named_modules():
        if isinstance(kind := layer_for(module), str):
            continue
        for name in kind.weights_of(module):
            try:
                weight = _weight(files, module, kind, f"{path}.", name, reader)
            except (TypeError, ValueError) as error:
                raise ValueError(f"source: the weight of {path}: {error}") from None
            if weight is not None:
                setattr(module, name, weight)
        convert(module, kind)


def _own_tensors(model: Module) -> Iterator[tuple[Module, str, str, Tensor]]:
    for path, module in model.named_modules():
        for name, x in (module._parameters | module._buffers).items():
            if x is not None and x.is_meta:
                yield module, name, f"{path}.{name}".lstrip("."), x


def _fill_the_rest(model: Module, files: _Files) -> None:
    """Buffers that are never saved, such as the rotary frequencies, are worked out as transformers does."""
    computed = {module for module, name, _, _ in _own_tensors(model) if name in module._non_persistent_buffers_set}
    for module in computed:
        for name in module._non_persistent_buffers_set:
            if (x := module._buffers.get(name)) is not None:
                module._buffers[name] = torch.zeros_like(x, device=files.device)
        model._init_weights(module)
    twins: dict[int, tuple[Tensor, Tensor]] = {}
    for _ in "the tensors that are stored", "and then those that are tied to them":
        for module, name, key, old in list(_own_tensors(model)):
            if (x := files.get(key)) is not None:
                if x.shape != old.shape or (x.itemsize == 1) != (old.itemsize == 1):
                    raise ValueError(
                        f"source: {key} is {x.dtype} of shape {tuple(x.shape)}, which does not fit; check config.json"
                    )
                twins[id(old)] = old, Parameter(x.to(old.dtype)) if isinstance(old, Parameter) else x.to(old.dtype)
            if id(old) in twins:
                setattr(module, name, twins[id(old)][1])
    for _, _, key, _ in _own_tensors(model):
        raise ValueError(f"source: the checkpoint has no {key}; check that it is whole, and is for this kind of model")
    for key in sorted(x for x in files.unread if not _UNUSED.fullmatch(x)):
        if not (key.endswith(".bias") and not files.get(key).any()):  # type: ignore[union-attr]
            raise ValueError(f"source: the model has no place for {key}; xetile cannot load this kind of checkpoint")


@at_once
def load(
    source: Any, *, device: Any = "cpu", dtype: torch.dtype | None = None, model_class: Any = None, **options: Any
) -> Module:
    """An optimised model in eval mode, from a folder or the name of a GPTQ, AWQ, compressed-tensors, MXFP4 or fp8 one.

    `dtype` is that of the activations and of the plain weights, and by default the checkpoint's. `model_class` is
    transformers' `AutoModelForCausalLM` unless given, and `options`, such as `attn_implementation`, go to its
    `from_config`.
    """
    import transformers
    from huggingface_hub import snapshot_download

    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"source is a {type(source).__name__}; give a folder, or the name of a model")
    is_local = isinstance(source, os.PathLike) or os.path.isdir(source)
    folder = Path(source if is_local else snapshot_download(str(source), allow_patterns=["*.json", "*.safetensors"]))
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    reader = published.reader_for(vars(config).pop("quantization_config", None))
    if (dtype := dtype or config.dtype or torch.float32) not in ACTIVATIONS:
        raise TypeError(f"dtype is {dtype}; use torch.float32, torch.float16 or torch.bfloat16")
    with torch.device("meta"):
        model = (model_class or transformers.AutoModelForCausalLM).from_config(config, dtype=dtype, **options)
    with contextlib.ExitStack() as stack:
        files = _Files(folder, torch.device(device), f"{model.base_model_prefix}.", stack)
        _fill_layers(model, files, reader)
        _fill_the_rest(model, files)
    if (folder / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    return model.eval()
