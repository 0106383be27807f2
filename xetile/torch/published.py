"""From the tensors that a published checkpoint has for a matrix, to the arguments of `quantize`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Parts = dict[str, Tensor]  # by the ends of their names
Options = dict[str, Any]

SCALES = "scales", "weight_scale", "weight_scale_inv"
SUFFIXES = (
    *SCALES,
    "qweight",
    "qzeros",
    "g_idx",
    "blocks",
    "weight",
    "weight_packed",
    "weight_shape",
    "weight_zero_point",
    "weight_g_idx",
)
_COMPRESSED = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "mxfp4-pack-quantized",
    "mixed-precision",
)


def _needed(parts: Parts, *names: str) -> list[Tensor]:
    if missing := [name for name in names if name not in parts]:
        raise ValueError(f"the checkpoint has no {missing[0]} for it; check quantization_config in config.json")
    return [parts[name] for name in names]


def _gptq_or_awq(name: str, parts: Parts) -> Options:
    """The shapes tell the bits and the groups, which may differ from layer to layer."""
    w, scales, zeros = _needed(parts, "qweight", "scales", "qzeros")
    return {"w": w, "scales": scales, "zero_points": zeros, "format": name, "g_idx": parts.get("g_idx")}


def _mxfp4(w: Tensor, scales: Tensor) -> Options:
    return {"w": w, "scales": scales, "format": "mxfp4"}


def _bytes(block: Any, parts: Parts) -> Options:
    """Levels of 8 bits as N by K, with a scale for the matrix, for each output, for groups or for blocks."""
    (w,), scales = _needed(parts, "weight"), next(parts[name] for name in SCALES if name in parts)
    if not scales.is_floating_point() or w.itemsize != 1:
        raise ValueError(f"it is {w.dtype} with {scales.dtype} scales, which xetile cannot read from a checkpoint")
    (n, k), scales = w.shape, scales.float().reshape(len(scales) if scales.ndim else 1, -1)
    is_blocked = block is not None and scales.shape == (-(-n // block[0]), -(-k // block[1]))
    rows, size = block if is_blocked else (n if len(scales) == 1 else 1, k // scales.shape[1])

    def spread(x: Tensor) -> Tensor:
        return x.reshape(scales.shape).repeat_interleave(rows, 0)[:n].mT

    options = {"w": w.mT, "scales": spread(scales), "bits": 8, "group_size": size}
    zeros = parts.get("weight_zero_point")
    return options if zeros is None or w.is_floating_point() else options | {"zero_points": spread(zeros)}


def _compressed(block: Any, parts: Parts) -> Options:
    """Its packed words are those of GPTQ's second version, transposed."""
    if "weight_packed" not in parts:
        return _bytes(block, parts)
    w, scales = _needed(parts, "weight_packed", "weight_scale")
    if w.dtype == torch.uint8:
        return _mxfp4(w, scales)
    n, k = _needed(parts, "weight_shape")[0].tolist()
    bits = next((bits for bits in (4, 8) if k * bits == 32 * w.shape[1]), None)
    if bits is None:
        raise ValueError(f"its {k} inputs are in {w.shape[1]} words; xetile takes whole words of 4 or 8 bits")
    middle = sum(1 << at + bits - 1 for at in range(0, 32, bits)) - 2**32
    scales, index = scales.reshape(len(scales), -1).expand(n, -1).mT, parts.get("weight_g_idx")
    zeros = parts.get("weight_zero_point", w.new_full((-(-n * bits // 32), len(scales)), middle)).mT
    return {"w": w.mT, "scales": scales, "zero_points": zeros, "bits": bits, "format": "gptq_v2", "g_idx": index}


def _compressed_reader(config: dict[str, Any]) -> Callable[[Parts], Options]:
    groups = config.get("config_groups", {}).values()
    formats = {config.get("format"), *(x.get("format") for x in groups)} - {None}
    sparsity = (config.get("sparsity_config") or {}).get("format", "dense")
    if unknown := [
        *formats.difference(_COMPRESSED),
        *{sparsity} - {"dense"},
        *["transforms"] * bool(config.get("transform_config")),
    ]:
        raise ValueError(
            f"source: the checkpoint uses compressed-tensors' {unknown[0]}, which xetile cannot read; use another"
        )
    weights = [x.get("weights") or {} for x in groups]
    if odd := {x["num_bits"] for x in weights if "num_bits" in x} - {4, 8}:
        raise ValueError(f"source: the checkpoint has weights of {odd.pop()} bits; use one of 4 or 8")
    return functools.partial(
        _compressed, next((x["block_structure"] for x in weights if x.get("block_structure")), None)
    )


def reader_for(config: dict[str, Any] | None) -> Callable[[Parts], Options]:
    """From a model's `quantization_config`."""
    if not config:
        raise ValueError("source: the checkpoint is not quantised; use from_pretrained, and then xetile.torch.optimize")
    method = config.get("quant_method")
    names = ("version", "format") if method == "awq" else ("checkpoint_format", "format")
    packing = str(config.get(names[0]) or config.get(names[1]) or ("gemm" if method == "awq" else method)).lower()
    if method == "gptq" and packing in ("gptq", "gptq_v2") and not config.get("is_marlin_format"):
        return functools.partial(_gptq_or_awq, packing)
    if method == "awq" and packing == "gemm":
        return functools.partial(_gptq_or_awq, "awq")
    if method == "mxfp4":
        return lambda parts: _mxfp4(*_needed(parts, "blocks", "scales"))
    if method == "fp8":
        return functools.partial(_bytes, config.get("weight_block_size"))
    if method == "compressed-tensors":
        return _compressed_reader(config)
    name = f"{method} in the form {packing!r}" if method in ("gptq", "awq") else method
    raise ValueError(
        f"source: the checkpoint is quantised by {name}; use GPTQ, AWQ's GEMM form, compressed-tensors, MXFP4 or fp8"
    )


def stacked(experts: list[list[Options]]) -> Options:
    """Each expert's matrices side by side, and the experts one after another."""
    first = experts[0][0]
    axis, found = 0 if first.get("format") == "mxfp4" else -1, dict(first)
    for name in (name for name, x in first.items() if isinstance(x, Tensor)):
        rows = [[x[name] for x in row] for row in experts]
        if name == "g_idx" and not all(torch.equal(row[0], row[-1]) for row in rows):
            raise ValueError(
                "an expert's gate and its up projection have different g_idx, so they cannot be one matrix"
            )
        found[name] = torch.stack([row[0] if name == "g_idx" else torch.cat(row, axis) for row in rows])
    return found
