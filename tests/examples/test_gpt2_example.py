import collections
import json
import shutil
import sys
from pathlib import Path

import dpnp
import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers

import xetile as xt

sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))
import gpt2

DISTILGPT2 = "distilbert/distilgpt2"
TEXT = (
    "The city lies on the river, and for most of its history the people who lived there made their money from trade. "
    "In the spring of that year, the council decided to build a new bridge, but the work took longer than expected."
)
TINY = {"model_type": "gpt2", "n_layer": 2, "n_head": 2, "n_embd": 32, "n_positions": 80, "vocab_size": 50}


def reference(folder, tokens):
    """GPT-2's logits in float64, from the files alone: no cache, nothing folded, and a head at a time."""
    config = json.loads((folder / "config.json").read_text())
    stored = {name.removeprefix("transformer."): x for name, x in load_file(folder / "model.safetensors").items()}

    def norm(x, name):
        unit = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
        return unit * stored[name + ".weight"] + stored[name + ".bias"]

    def dense(x, name):
        return x @ stored[name + ".weight"].astype(np.float64) + stored[name + ".bias"]

    def head(q, k, v):
        scores = np.where(np.tri(len(q), dtype=bool), q @ k.T / np.sqrt(q.shape[1]), -np.inf)
        weights = np.exp(scores - scores.max(1, keepdims=True))
        return weights / weights.sum(1, keepdims=True) @ v

    embedding = stored["wte.weight"].astype(np.float64)
    x = embedding[tokens] + stored["wpe.weight"][: len(tokens)]
    for h in (f"h.{index}." for index in range(config["n_layer"])):
        q, k, v = (
            np.hsplit(part, config["n_head"]) for part in np.hsplit(dense(norm(x, h + "ln_1"), h + "attn.c_attn"), 3)
        )
        x = x + dense(np.hstack(list(map(head, q, k, v))), h + "attn.c_proj")
        u = dense(norm(x, h + "ln_2"), h + "mlp.c_fc")
        x = x + dense(u / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (u + 0.044715 * u**3))), h + "mlp.c_proj")
    return norm(x, "ln_f") @ embedding.T


@pytest.fixture
def tiny(tmp_path):
    """A random model. Its first layer's scores run into the hundreds, which overflows a careless softmax."""
    random, width = np.random.default_rng(0), TINY["n_embd"]
    tensors = {"wte.weight": random.normal(0.3, 1, (50, width)), "wpe.weight": random.normal(0.3, 1, (80, width))}
    for name in "ln_f", "h.0.ln_1", "h.0.ln_2", "h.1.ln_1", "h.1.ln_2":
        tensors |= {f"{name}.weight": random.normal(1, 0.3, width), f"{name}.bias": random.normal(0, 0.3, width)}
    for part, k, n in ("attn.c_attn", 1, 3), ("attn.c_proj", 1, 1), ("mlp.c_fc", 1, 4), ("mlp.c_proj", 4, 1):
        for name in f"h.0.{part}", f"h.1.{part}":
            tensors[f"{name}.weight"] = random.normal(0, (k * width) ** -0.5, (k * width, n * width))
            tensors[f"{name}.bias"] = random.normal(0.1, 0.3, n * width)
    tensors["h.0.attn.c_attn.weight"][:, :width] *= 40
    save_file({name: x.astype(np.float32) for name, x in tensors.items()}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(TINY))
    tokenizer = Tokenizer(models.WordLevel({f"w{index}": index for index in range(50)}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    return tmp_path


@pytest.fixture
def no_dpnp_products(monkeypatch):
    def refuse(*_, **__):
        pytest.fail("a product went to dpnp")

    for name in "matmul", "dot", "einsum", "tensordot", "vecdot", "vdot", "inner", "matvec", "vecmat":
        monkeypatch.setattr(dpnp, name, refuse)
    for name in "__matmul__", "__rmatmul__", "__imatmul__", "dot":
        monkeypatch.setattr(dpnp.ndarray, name, refuse)


def test_tiny_model_matches_numpy(tiny, no_dpnp_products, monkeypatch):
    tokens = np.random.default_rng(1).integers(50, size=80).tolist()
    exact, model = reference(tiny, tokens), gpt2.XetileGPT2(gpt2.load(tiny))
    np.testing.assert_allclose(model.prefill(tokens[:60], every=True), exact[:60], atol=2e-3)
    steps = [model.step(token) for token in tokens[60:]]  # over the edge of a bucket, to the last position
    np.testing.assert_allclose(steps, exact[60:], atol=2e-3)
    with pytest.raises(gpt2.InputError, match="room for 0"):
        model.step(0)

    model.length, calls, gemm = 61, collections.Counter(), xt.gemm  # what lies beyond is now stale
    monkeypatch.setattr(xt, "gemm", lambda *args, **options: calls.update(["gemm"]) or gemm(*args, **options))
    np.testing.assert_allclose(model.step(7), reference(tiny, [*tokens[:61], 7])[-1], atol=2e-3)
    assert calls["gemm"] <= 9 * TINY["n_layer"] + 2
    for token in -1, 50:
        with pytest.raises(gpt2.InputError, match="vocabulary"):
            model.step(token)


def test_plain_dpnp_model_matches_numpy_and_generates_greedily(tiny):
    model, prompt = gpt2.DpnpGPT2(gpt2.load(tiny)), [3, 1, 4, 1, 5]
    tokens = list(model.generate(prompt, 4))
    exact = reference(tiny, prompt + tokens)[4:]
    assert tokens == exact[:4].argmax(1).tolist()
    np.testing.assert_allclose(gpt2.replay(model, prompt, tokens)[0], exact, atol=2e-3)

    (tiny / "config.json").write_text(json.dumps(TINY | {"eos_token_id": tokens[0]}))
    assert list(gpt2.DpnpGPT2(gpt2.load(tiny)).generate(prompt, 4)) == tokens[:1]


def refusal(*arguments):
    with pytest.raises(SystemExit) as caught:
        gpt2.main([str(argument) for argument in arguments])
    assert "\n" not in caught.value.code
    return caught.value.code


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--prompt", ""], "the prompt is empty"),
        (["--prompt", "\udcff"], "not valid UTF-8"),
        (["--prompt", "w1 " * 81], "has 81 tokens, and the model takes 80"),
        (["--prompt", "w1 " * 78, "--tokens", 4], "room for 3 more, not 4"),
        (["--tokens", 0], "at least 1"),
    ],
)
def test_bad_arguments(tiny, arguments, message):
    assert message in refusal(tiny, *arguments)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "bert"}, "not a GPT-2: its model_type is 'bert'"),
        ({"activation_function": "relu"}, "activation_function is 'relu'"),
        ({"n_layer": None}, "whole number for n_layer"),
        ({"n_head": 5}, "does not divide"),
        ({"n_layer": 3}, "no h.2.ln_1.weight"),
        ({"vocab_size": 51}, "no wte.weight of shape (51, 32)"),
    ],
)
def test_bad_config(tiny, change, message):
    (tiny / "config.json").write_text(json.dumps(TINY | change))
    assert message in refusal(tiny)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_bad_files(tiny, name):
    (tiny / name).write_text("cut short")
    assert f"cannot read {name}" in refusal(tiny)
    (tiny / name).unlink()
    assert f"has no {name}" in refusal(tiny)


def test_missing_folder_or_extra(tiny, monkeypatch):
    assert "is not a folder" in refusal(tiny / "absent")
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    assert "tokenizers is missing" in refusal(tiny)


@pytest.fixture(scope="module")
def distilgpt2():
    """The checkpoint, its folder, a text's tokens, and their exact logits."""
    checkpoint = gpt2.load(DISTILGPT2)
    folder, tokens = Path(hf_hub_download(DISTILGPT2, "config.json")).parent, checkpoint.encode(TEXT)
    return checkpoint, folder, tokens, reference(folder, tokens)


@pytest.mark.slow
def test_distilgpt2_in_float32_matches_numpy(distilgpt2, no_dpnp_products):
    checkpoint, _, tokens, exact = distilgpt2
    model = gpt2.XetileGPT2(checkpoint)
    np.testing.assert_allclose(model.prefill(tokens[:-8], every=True), exact[:-8], atol=2e-3)
    np.testing.assert_allclose([model.step(token) for token in tokens[-8:]], exact[-8:], atol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "rms", "centred", "same"), [("bfloat16", 0.3, 0.02, 0.95), ("int8", 2, 0.15, 0.9), ("int4", 8, 0.5, 0.75)]
)
def test_distilgpt2_in_small_types_stays_within_bounds(distilgpt2, no_dpnp_products, dtype, rms, centred, same):
    checkpoint, _, tokens, exact = distilgpt2
    logits, _ = gpt2.replay(gpt2.XetileGPT2(checkpoint, dtype), tokens[:1], tokens[1:])
    error = logits - exact
    assert np.sqrt(np.mean(error**2)) < rms
    assert centred / 20 < np.sqrt(error.var(axis=1).mean()) < centred  # far less would mean weights left in float32
    assert np.mean(logits.argmax(1) == exact.argmax(1)) >= same


@pytest.mark.slow
def test_a_folder_works_as_a_hub_name_does(distilgpt2, tmp_path, capsys):
    checkpoint, folder, _, _ = distilgpt2
    copy = gpt2.load(shutil.copytree(folder, tmp_path / "model"))
    assert all(np.array_equal(x, copy.tensors[name]) for name, x in checkpoint.tensors.items())

    gpt2.main([str(tmp_path / "model"), "--prompt", "The", "--tokens", "3", "--compare"])
    tokens = checkpoint.encode("The")
    greedy = list(gpt2.DpnpGPT2(checkpoint).generate(tokens, 3))
    printed = capsys.readouterr().out
    assert printed.startswith(f"[float32] {checkpoint.decode(tokens + greedy)}\n")
    plain, ours = (line.split() for line in printed.splitlines()[-2:])
    assert (plain[0], plain[-1], ours[0], ours[-1]) == ("dpnp", "100%", "xetile", "100%")
    assert 0 < float(plain[3]) < 1e-3
