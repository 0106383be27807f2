"""`xetile.torch.load`. The checkpoints are written here, by each format's published layout."""

import json
import re

import pytest
from tiny_models import build, logits
from torch_support import DEVICE, close, torch

import xetile.torch as xtt

pytestmark = pytest.mark.slow
save_file = pytest.importorskip("safetensors.torch").save_file
GROUP = 32


def words(levels, bits=4, order=None):
    """Along the last axis, the first in the lowest bits."""
    fields = levels.long().unflatten(-1, (-1, 32 // bits))[..., order or slice(None)]
    return (fields << torch.arange(0, 32, bits)).sum(-1).to(torch.int32)


def random_grid(n, k, bits=4):
    """Levels as N by K, and scales and zero points as N by groups."""
    levels, zeros = (torch.randint(1, 2**bits, (n, size)) for size in (k, k // GROUP))
    scales = (torch.rand(n, k // GROUP) * 0.3 / 2**bits).half()
    return levels, scales, zeros


def values(levels, scales, zeros):
    return (levels - zeros.repeat_interleave(GROUP, 1)) * scales.float().repeat_interleave(GROUP, 1)


def gptq(n, k):
    (levels, scales, zeros), order = random_grid(n, k), torch.randperm(k, generator=torch.Generator().manual_seed(0))
    parts = {"qweight": words(levels[:, order]).T, "scales": scales.T, "qzeros": words(zeros.T - 1)}
    return parts | {"g_idx": (order // GROUP).int()}, values(levels, scales, zeros)[:, order]


def awq(n, k):
    (levels, scales, zeros), order = random_grid(n, k), [0, 2, 4, 6, 1, 3, 5, 7]
    parts = {"qweight": words(levels.T, order=order), "scales": scales.T, "qzeros": words(zeros.T, order=order)}
    return parts, values(levels, scales, zeros)


def packed(n, k):
    levels, scales, zeros = random_grid(n, k)
    parts = {"weight_packed": words(levels), "weight_scale": scales, "weight_shape": torch.tensor([n, k])}
    if n == k:
        return parts, values(levels, scales, torch.full_like(zeros, 8))
    return parts | {"weight_zero_point": words(zeros.T).T}, values(levels, scales, zeros)


def channels(n, k):
    levels, scales = torch.randint(-127, 128, (n, k), dtype=torch.int8), torch.rand(n, 1) / 1000
    return {"weight": levels, "weight_scale": scales, "input_scale": torch.ones(1)}, levels * scales


def blocks(n, k):
    levels, scales = torch.randn(n, k).to(torch.float8_e4m3fn), torch.rand(-(-n // 64), -(-k // 64)) / 8
    return {"weight": levels, "weight_scale_inv": scales}, levels.float() * scales.kron(torch.ones(64, 64))[:n, :k]


def mxfp4(experts, n, k):
    codes, powers = torch.randint(16, (experts, n, k)), torch.randint(120, 124, (experts, n, k // 32))
    levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes & 7] * (1 - codes // 8 * 2)
    pairs = (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8).unflatten(-1, (-1, 16))
    return {"blocks": pairs, "scales": powers.to(torch.uint8)}, levels * 2.0 ** (powers - 127).repeat_interleave(32, -1)


FORMATS = {
    "gptq": (gptq, {"quant_method": "gptq", "bits": 4, "desc_act": True}),
    "awq": (awq, {"quant_method": "awq", "version": "GEMM"}),
    "packed": (packed, {"quant_method": "compressed-tensors", "format": "pack-quantized"}),
    "channels": (channels, {"quant_method": "compressed-tensors", "format": "int-quantized"}),
    "blocks": (blocks, {"quant_method": "fp8", "weight_block_size": [64, 64]}),
    "mxfp4": (None, {"quant_method": "mxfp4"}),
}


def write(folder, kind, name, change=lambda tensors, config: None):
    """Gives the plain model that the checkpoint stands for."""
    model, (make, quantisation), tensors = build(kind).cpu(), FORMATS[name], {}

    def add(stem, weight, made):
        tensors.update({stem + suffix: x.contiguous() for suffix, x in made[0].items()})
        weight.data.copy_(made[1])

    for key, x in model.named_parameters():
        key = key.replace(".mlp.", ".block_sparse_moe.") if kind == "mixtral" else key
        if name == "mxfp4" and x.ndim == 3:
            add(f"{key}_", x.mT, mxfp4(*x.mT.shape))
        elif x.ndim == 3:
            stem, letters = key.rpartition(".")[0], ["w2"] if "down" in key else ["w1", "w3"]
            for expert, both in enumerate(x.data):
                for letter, one in zip(letters, both.chunk(len(letters)), strict=True):
                    add(f"{stem}.{expert}.{letter}.", one, make(*one.shape))
        elif make and re.search(r"_proj\.weight", key):
            add(key.removesuffix("weight"), x, make(*x.shape))
        else:
            tensors[key] = x.data
    config = model.config.to_dict() | {"quantization_config": dict(quantisation)}
    change(tensors, config)
    homes = {key: f"model-{at % 2}.safetensors" for at, key in enumerate(tensors)}
    for file in set(homes.values()):
        save_file({key: x for key, x in tensors.items() if homes[key] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    (folder / "config.json").write_text(json.dumps(config))
    return model.to(DEVICE)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        *(("llama", name) for name in ("gptq", "awq", "packed", "blocks")),
        ("gemma2", "channels"),
        ("mixtral", "awq"),
        ("mixtral", "blocks"),
        ("gpt_oss", "mxfp4"),
    ],
)
def test_a_checkpoint_gives_the_model_that_it_stands_for(tmp_path, kind, name):
    plain = write(tmp_path, kind, name)
    plain.set_attn_implementation("eager")
    model = xtt.load(tmp_path, device=DEVICE, attn_implementation="xetile")
    close(logits(model), logits(plain), atol=2e-4, rtol=1e-4)
    products = [row for row in xtt.summary(model) if row.name.endswith("experts" if name == "mxfp4" else "proj")]
    assert products and all(row.weights[-1] in "48" for row in products)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda tensors, _: tensors.pop("model.norm.weight"), "has no model.norm.weight"),
        (lambda tensors, _: tensors.pop("model.layers.1.mlp.up_proj.qzeros"), "up_proj: the checkpoint has no qzeros"),
        (lambda tensors, _: tensors.update({"model.layers.0.mlp.act.scales": torch.ones(2)}), "no place for"),
        (lambda _, config: config.update(intermediate_size=128), "the model's has"),
        (lambda _, config: config["quantization_config"].update(version="gemv"), "awq in the form 'gemv'"),
        (lambda _, config: config.pop("quantization_config"), "is not quantised"),
    ],
)
def test_what_cannot_be_read_is_refused(tmp_path, change, words):
    write(tmp_path, "llama", "awq", change)
    with pytest.raises(ValueError, match=words):
        xtt.load(tmp_path, device=DEVICE)
