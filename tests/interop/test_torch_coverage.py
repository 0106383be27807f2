"""What `optimize` converts in real architectures, and our attention under transformers."""

import copy
import inspect
import io
import subprocess
import sys
from unittest import mock

import pytest
from tiny_models import CONFIGS, TOKENS, build, logits
from torch_support import DEVICE, close, normal, torch

from xetile.torch import layers, optimize, summary

pytestmark = pytest.mark.slow
nn = torch.nn


def kinds(model):
    return {row.name: row.weights for row in summary(model)}


@pytest.mark.parametrize("kind", ["gpt2", "falcon", "mixtral", "gpt_oss"])
def test_every_product_of_a_model_is_converted(kind):
    plain, model = build(kind), optimize(build(kind))
    close(logits(model), logits(plain), atol=1e-4, rtol=1e-4)
    left = [name for name, weights in kinds(optimize(model, 4, mixed=False)).items() if weights != "int4"]
    assert all(
        name.endswith(("wte", "wpe", "embed_tokens", "embeddings", "lm_head", "gate", "router", "norm"))
        for name in left
    )
    torch.save(model, file := io.BytesIO())
    plain.load_state_dict(model.state_dict())
    for twin in model, copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False):
        close(logits(twin), logits(plain), atol=1e-4, rtol=1e-4)
    close(logits(optimize(model)), logits(plain), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("kind", "bits"), [("gpt2", None), ("mixtral", None), ("gpt_oss", 4)])
def test_their_gradients(kind, bits):
    plain, model = build(kind), optimize(build(kind, attn_implementation="xetile"), bits)
    plain.load_state_dict(model.state_dict())
    for each in plain, model:
        each(TOKENS, labels=TOKENS).loss.backward()
    pairs = [(x.grad, y.grad) for x, y in zip(model.parameters(), plain.parameters(), strict=True) if x.requires_grad]
    close(*zip(*pairs, strict=True), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_an_rms_norm_is_our_kernel_unless_pytorch_follows_it(dtype, monkeypatch):
    plain = build("llama").model.norm.to(dtype)
    plain.weight.data.normal_()
    ours, x = optimize(copy.deepcopy(plain)), torch.randn(3, 5, 64, device=DEVICE, dtype=dtype)
    monkeypatch.setattr(layers, "rms_norm", kernel := mock.Mock(wraps=layers.rms_norm))
    with torch.no_grad():
        close(ours(x), plain(x), atol=0, rtol=2 * torch.finfo(dtype).eps)
        assert kinds(ours) == {"": "plain"} and summary(ours)[0].nbytes == plain.weight.nbytes
        assert ours(x.double()).dtype == torch.float64 and ours(x[..., :1]).shape == x.shape
        assert torch.equal(ours(turned := x.mT.contiguous().mT), plain(turned))
    for each in plain, ours:
        each(x).sum().backward()
    assert torch.equal(ours.weight.grad, plain.weight.grad) and kernel.call_count == 1


@pytest.mark.parametrize("kind", ["gemma2", "gpt_oss"])
def test_another_kind_of_norm_is_left_alone(kind):
    assert "model.norm" not in kinds(optimize(build(kind)))


def test_lora_trains_over_int4_weights():
    peft = pytest.importorskip("peft")
    model = optimize(build("llama", attn_implementation="xetile"), 4)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "down_proj"]))
    optimiser, losses = torch.optim.Adam(model.parameters(), 0.01), []
    for _ in range(10):
        optimiser.zero_grad()
        losses.append(model(TOKENS, labels=TOKENS).loss)
        losses[-1].backward()
        optimiser.step()
    assert losses[-1] < 0.7 * losses[0]


def test_the_default_recipe_gives_8_bits_to_the_output_and_to_the_smallest_layers():
    model = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 16), nn.Linear(16, 4096)).to(DEVICE)
    assert list(kinds(optimize(copy.deepcopy(model), 4)).values()) == ["int4", "int8", "int4"]
    assert list(kinds(optimize(model, 8, format="fp8")).values()) == ["fp8"] * 3
    assert kinds(optimize(build("llama"), 4))["lm_head"] == "int8"


def test_a_model_of_8b_takes_under_two_fifths_of_its_memory():
    """From one small layer's bits for each weight."""
    four, eight = (summary(optimize(nn.Linear(4096, 64).to(DEVICE), bits))[0].nbytes / (4096 * 64) for bits in (4, 8))
    embedding, narrow, others = 128256 * 4096, 32 * 2 * 1024 * 4096, 32 * (2 * 4096 + 3 * 14336) * 4096
    assert 2 * embedding + eight * (embedding + narrow) + four * others < 0.4 * 2 * (2 * embedding + narrow + others)


def test_skip_and_the_summary():
    model = build("gpt2")
    rows = {row.name: row for row in summary(optimize(model, 4, skip=["h.0", "c_f*", model.transformer.h[1].attn]))}
    assert [name for name, row in rows.items() if row.weights == "int4"] == ["transformer.h.1.mlp.c_proj"]
    assert rows["transformer.h.0.mlp.c_proj"].reason == "skip names it" and "shares" in rows["lm_head"].reason
    assert "transformer.wte" in repr(summary(model)) and "not a linear layer" in repr(summary(model))
    with pytest.raises(ValueError, match="skip has 'lm_haed', which is no module"):
        optimize(model, skip="lm_haed")


class Renamed(nn.Linear):
    pass


class Spelt(nn.Linear):
    def forward(self, x):
        return torch.matmul(x, self.weight.t()) + self.bias


class Doubling(nn.Linear):
    def forward(self, x):
        return super().forward(x) * 2


class Forgetful(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T


class Moody(nn.Linear):
    def forward(self, x):
        return super().forward(x if self.training else -x)


@pytest.mark.parametrize("kind", [Renamed, Spelt, Doubling, Forgetful, Moody])
def test_a_subclass_is_converted_only_if_it_just_multiplies(kind):
    layer, x = kind(8, 4).to(DEVICE), normal(3, 8)
    ours = optimize(copy.deepcopy(layer))
    assert isinstance(ours, kind) and bool(summary(ours)[0].weights) == (kind in (Renamed, Spelt))
    close(ours.eval()(x), layer.eval()(x))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", [kind for kind in CONFIGS if kind != "mixtral"])
def test_our_attention_generates_what_the_eager_one_does(kind, cache):
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    options |= {"cache_implementation": cache, "disable_compile": True}
    eager = build(kind, attn_implementation="eager")
    if hasattr(inspect.getmodule(eager), "FALCON_ATTENTION_CLASSES"):
        pytest.skip("this version of transformers lets Falcon take no other attention")
    models = build(kind, attn_implementation="xetile"), eager
    for padding in 0, 4:
        mask = torch.ones_like(TOKENS)
        mask[0, :padding] = 0
        close(*(x.generate(TOKENS, attention_mask=mask, **options).logits for x in models), atol=1e-4, rtol=1e-4)


def test_attentions_dropout_is_refused():
    model = build("llama", attn_implementation="xetile").train()
    model.model.layers[0].self_attn.attention_dropout = 0.1
    with pytest.raises(ValueError, match="dropout of 0.1"):
        model(TOKENS)


@pytest.mark.sycl
def test_transformers_may_be_imported_later():
    script = """import sys, xetile.torch
assert "transformers" not in sys.modules
from transformers import AttentionInterface, AttentionMaskInterface
assert "xetile" in AttentionInterface() and "xetile" in AttentionMaskInterface()"""
    subprocess.run([sys.executable, "-c", script], check=True)
