import json
import sys
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from xetile.compiler import cache

sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))
import llama

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"
TINY = {
    "model_type": "llama", "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2,
    "hidden_size": 64, "intermediate_size": 96, "max_position_embeddings": 80, "vocab_size": 50, "rms_norm_eps": 1e-5,
}  # fmt: skip
LINEAR = {"self_attn.q": (64, 64), "self_attn.k": (32, 64), "self_attn.v": (32, 64), "self_attn.o": (64, 64)}
LINEAR |= {"mlp.gate": (96, 64), "mlp.up": (96, 64), "mlp.down": (64, 96)}
PROMPTS = [np.random.default_rng(length).integers(50, size=length).tolist() for length in (37, 1, 16)]


def reference(config, stored, tokens):
    """The logits of one request in float64, with no cache, and a head at a time."""
    heads, count = config["num_attention_heads"], len(tokens)
    depth, back = config["hidden_size"] // heads, np.subtract.outer(np.arange(count), np.arange(count))
    turns = np.exp(1j * np.outer(np.arange(count), config.get("rope_theta", 1e4) ** -(np.arange(0, depth, 2) / depth)))

    def norm(x, name):
        return x / np.sqrt((x**2).mean(1, keepdims=True) + config["rms_norm_eps"]) * stored[name + ".weight"]

    def dense(x, name):
        return x @ stored[name + "_proj.weight"].astype(np.float64).T + stored.get(name + "_proj.bias", 0)

    def turned(x):
        return (x[:, : depth // 2] + 1j * x[:, depth // 2 :]) * turns

    def head(q, k, v):
        scores = (turned(q) @ turned(k).conj().T).real / np.sqrt(depth)
        weights = np.exp(scores - scores.max()) * ((back >= 0) & (back < config.get("sliding_window", count)))
        return weights / weights.sum(1, keepdims=True) @ v

    x = stored["model.embed_tokens.weight"][tokens].astype(np.float64)
    for layer in (f"model.layers.{index}." for index in range(config["num_hidden_layers"])):
        unit = norm(x, layer + "input_layernorm")
        q, k, v = (dense(unit, layer + "self_attn." + y).reshape(count, -1, depth).swapaxes(0, 1) for y in "qkv")
        k, v = (np.repeat(y, heads // len(y), 0) for y in (k, v))
        x = x + dense(np.hstack(list(map(head, q, k, v))), layer + "self_attn.o")
        gate, up = (dense(norm(x, layer + "post_attention_layernorm"), layer + y) for y in ("mlp.gate", "mlp.up"))
        x = x + dense(gate / (1 + np.exp(-gate)) * up, layer + "mlp.down")
    return norm(x, "model.norm") @ stored.get("lm_head.weight", stored["model.embed_tokens.weight"]).astype("f8").T


def random_tensors(biased=False):
    random, tensors = np.random.default_rng(0), {}
    for layer in "model.layers.0.", "model.layers.1.":
        for name in "input_layernorm", "post_attention_layernorm":
            tensors[f"{layer}{name}.weight"] = random.normal(1, 0.2, 64)
        for name, (n, k) in LINEAR.items():
            tensors[f"{layer}{name}_proj.weight"] = random.normal(0, k**-0.5, (n, k))
            tensors |= {f"{layer}{name}_proj.bias": random.normal(0, 0.3, n)} if biased else {}
    tensors |= {f"{name}.weight": random.normal(0, 1, (50, 64)) for name in ("model.embed_tokens", "lm_head")}
    return {name: x.astype(np.float32) for name, x in (tensors | {"model.norm.weight": np.full(64, 0.125)}).items()}


def write(folder, config=TINY, tensors=None):
    save_file(tensors or random_tensors(), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    tokenizer = Tokenizer(models.WordLevel({f"w{index}": index for index in range(50)}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def batch_of(folder, precision="float32"):
    return llama.Batch(llama.Llama(llama.read(folder, llama.check_config), precision), len(PROMPTS), 40)


def errors(batch, config, tensors):
    """Of the logits after the prompts, and after each of two more tokens."""
    exact = np.stack([reference(config, tensors, [*prompt, 7, 9])[-3:] for prompt in PROMPTS], 1)
    return np.abs([batch.feed(PROMPTS), batch.feed([[7]] * 3), batch.feed([[9]] * 3)] - exact)


def test_a_batch_of_uneven_prompts_matches_numpy_and_no_token_waits_for_the_compiler(tmp_path, monkeypatch):
    batch = batch_of(write(tmp_path))
    list(batch.generate([[1]] * 3, 1))
    batch.lengths[:] = 0
    monkeypatch.setattr(cache, "cached", lambda *_: pytest.fail("a kernel was built or loaded"))
    assert errors(batch, TINY, random_tensors()).max() < 1e-4
    with pytest.raises(llama.InputError, match="at most 40"):
        batch.feed([[1, 2]] * 3)
    with pytest.raises(llama.InputError, match="vocabulary"):
        batch.feed([[50]] * 3)


@pytest.mark.slow
def test_long_steps_take_what_they_can_of_a_prompt(tmp_path, monkeypatch):
    monkeypatch.setattr("llama_model.CHUNK", 4)
    monkeypatch.setattr("llama_model.LONG_STEPS", (8, 16, 64))
    assert errors(batch_of(write(tmp_path)), TINY, random_tensors()).max() < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "bound"), [("bfloat16", 0.02), ("int8", 0.05), ("fp8", 0.2), ("int4", 0.5)])
def test_each_precision_stays_within_its_bound(tmp_path, precision, bound):
    error = errors(batch_of(write(tmp_path), precision), TINY, random_tensors())
    assert bound / 20 < np.sqrt(np.mean(error**2)) < bound  # far less would mean weights left in float32


@pytest.mark.slow
@pytest.mark.parametrize(
    "change", [{"model_type": "mistral", "sliding_window": 5}, {"model_type": "qwen2", "tie_word_embeddings": True}]
)
def test_relatives_in_several_files(tmp_path, change):
    config, tensors = TINY | change, random_tensors(biased=change["model_type"] == "qwen2")
    if config.get("tie_word_embeddings"):
        del tensors["lm_head.weight"]
    (write(tmp_path, config) / "model.safetensors").unlink()
    homes = {name: f"part{at % 2}.safetensors" for at, name in enumerate(tensors)}
    for part in set(homes.values()):
        save_file({name: x for name, x in tensors.items() if homes[name] == part}, tmp_path / part)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    assert errors(batch_of(tmp_path), config, tensors).max() < 1e-4


def words(levels, order):
    """Eight neighbours of a row in each int32."""
    eights = levels.reshape(len(levels), -1, 8)[..., list(order)].astype(np.uint32)
    return np.bitwise_or.reduce(eights << np.arange(0, 32, 4, dtype=np.uint32), 2).view(np.int32)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_a_quantised_checkpoint(tmp_path, method):
    random, plain, stored = np.random.default_rng(2), random_tensors(), random_tensors()
    for name in [name.removesuffix(".weight") for name in plain if name.endswith("_proj.weight")]:
        n, k = stored.pop(name + ".weight").shape
        levels, zeros = random.integers(16, size=(k, n)), random.integers(6, 10, (k // 32, n))
        scales, group = random.uniform(0.01, 0.03, zeros.shape).astype(np.float16), np.arange(k, dtype=np.int32) // 32
        if method == "gptq":
            group = np.random.default_rng(k).permutation(group)
            parts = {"qweight": words(levels.T, range(8)).T, "qzeros": words(zeros - 1, range(8)), "g_idx": group}
        else:
            parts = {key: words(x, [0, 2, 4, 6, 1, 3, 5, 7]) for key, x in (("qweight", levels), ("qzeros", zeros))}
        stored |= {f"{name}.{key}": np.ascontiguousarray(x) for key, x in (parts | {"scales": scales}).items()}
        plain[name + ".weight"] = ((levels - zeros[group]) * scales[group].astype(np.float64)).T
    write(tmp_path, TINY | {"quantization_config": {"quant_method": method, "bits": 4, "group_size": 32}}, stored)
    assert errors(batch_of(tmp_path), TINY, plain).max() < 1e-4


def refusal(*arguments):
    with pytest.raises(SystemExit) as caught:
        llama.main([str(argument) for argument in arguments])
    assert "\n" not in caught.value.code
    return caught.value.code


@pytest.mark.parametrize(
    ("change", "arguments", "message"),
    [
        ({}, ["--prompt", "w1", ""], "a prompt is empty"),
        ({}, ["--prompt", "w1 " * 78, "--tokens", 4], "take 81 positions, and the model has 80"),
        ({}, ["--tokens", 0], "at least 1"),
        ({"model_type": "gpt2"}, [], "its model_type is 'gpt2'"),
        ({"hidden_act": "gelu"}, [], "'gelu' as its hidden_act"),
        ({"rope_scaling": {"type": "yarn"}}, [], "'yarn' as its rope_type"),
        ({"rope_scaling": {"type": "linear"}}, [], "positive number for factor"),
        ({"rope_scaling": "linear"}, [], "an object for rope_scaling"),
        ({"rms_norm_eps": "small"}, [], "positive number for rms_norm_eps"),
        ({"num_key_value_heads": 3}, [], "does not divide"),
        ({"num_hidden_layers": 3}, [], "no model.layers.2.input_layernorm.weight"),
        ({"quantization_config": {"quant_method": "gptq"}}, [], "no usable model.layers.0.self_attn.q_proj"),
    ],
)
def test_refusals(tmp_path, change, arguments, message):
    assert message in refusal(write(tmp_path, TINY | change), "--precision", "float32", *arguments)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_an_editor_saves_it(tmp_path, encoding):
    (write(tmp_path) / "config.json").write_text(json.dumps(TINY, indent=2), encoding, newline="\r\n")
    assert llama.read(tmp_path, llama.check_config).config == TINY


@pytest.mark.slow
def test_smollm2_continues_a_batch_as_numpy_does(capsys):
    llama.main(["--precision", "float32", "--tokens", "4"])
    files, printed = llama.read(SMOLLM2, llama.check_config), capsys.readouterr().out
    stored = {key: x.astype("f4") for key, x in load_file(hf_hub_download(SMOLLM2, "model.safetensors")).items()}
    for tokens in map(files.encode, llama.PROMPTS):
        for _ in range(4):
            tokens.append(int(reference(files.config, stored, tokens)[-1].argmax()))
        assert files.decode(tokens) + "\n\n" in printed
