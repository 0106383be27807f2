"""Whole models, as they decode: `python bench/model.py [smollm] [gpt2]`."""

import operator
import sys
import time
from collections.abc import Callable
from pathlib import Path

sys.path[1:1] = [str(Path(__file__).parents[1]), str(Path(__file__).parents[1] / "examples")]

import numpy as np  # noqa: E402
import torch  # noqa: E402
from checkpoints import Files  # noqa: E402
from llama_model import STORES, Batch, Llama  # noqa: E402
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM  # noqa: E402

import xetile as xt  # noqa: E402
from xetile.cli.bench import race  # noqa: E402

MODEL, PROMPT, TOKENS = "HuggingFaceTB/SmolLM2-135M", "The three laws of motion are", 32


def _files(model: LlamaForCausalLM) -> Files:
    return Files(MODEL, model.config.to_dict(), {name: x.numpy() for name, x in model.state_dict().items()}, None)


def _race(runs: dict[str, Callable[[], float]]) -> dict[str, float]:
    """Each run gives its own seconds for a token, so that the prompt is left out."""
    return race(runs, 5, burst=0, long=0, timer=operator.call)


def smollm() -> None:
    """Hugging Face's own model and `generate`, with and without `xetile.torch.optimize`, and the Llama example."""
    prompt, tokens = AutoTokenizer.from_pretrained(MODEL)(PROMPT, return_tensors="pt"), {}

    def load() -> LlamaForCausalLM:
        return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, use_kernels=False)

    def decode(name: str) -> float:
        times: list[float] = []
        clock = [lambda _, scores: (times.append(time.perf_counter()), scores)[1]]
        lengths = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS}
        made = models[name].generate(**prompt, **lengths, do_sample=False, logits_processor=clock, pad_token_id=0)
        tokens[name] = made[0, -TOKENS:].tolist()
        return (times[-1] - times[0]) / (TOKENS - 1)

    def example(name: str) -> float:
        steps = [(x[0], time.perf_counter()) for x in batches[name].generate(prompt.input_ids.tolist(), TOKENS)]
        tokens[name] = [token for token, _ in steps]
        return (steps[-1][1] - steps[0][1]) / (TOKENS - 1)

    models = {"plain": load()} | {f"optimize(bits={bits})": xt.torch.optimize(load(), bits) for bits in (None, 8, 4)}
    files, room = _files(models["plain"]), prompt.input_ids.numel() + TOKENS
    batches = {f"the example in {store}": Batch(Llama(files, store), 1, room) for store in STORES}
    runs = {name: lambda name=name: (decode if name in models else example)(name) for name in (*models, *batches)}
    seconds = _race(runs)
    for name, time_taken in seconds.items():
        same = sum(map(operator.eq, tokens["plain"], tokens[name]))
        speed = f"{1 / time_taken:.1f} tokens/s, {seconds['plain'] / time_taken:.1f}×"
        print(f"SmolLM2-135M, {name}: {speed}; {same} of {TOKENS} greedy tokens are the plain model's")


def gpt2() -> None:
    import gpt2 as example

    checkpoint = example.load("distilbert/distilgpt2")
    prompt = checkpoint.encode("A matrix product is the workhorse of")
    models = {"plain dpnp": example.DpnpGPT2(checkpoint)}
    models |= {dtype: example.XetileGPT2(checkpoint, dtype) for dtype in ("float32", "bfloat16", "int8", "int4")}
    tokens = list(models["float32"].generate(prompt, 24))
    logits = {name: example.replay(model, prompt, tokens)[0] for name, model in models.items()}
    np.testing.assert_allclose(logits["float32"], logits["plain dpnp"], atol=2e-3)
    seconds = _race({name: lambda x=model: example.replay(x, prompt, tokens)[1] for name, model in models.items()})
    for name in models:
        _, error, same = example.errors(logits[name], logits["float32"])
        print(f"distilgpt2, {name}: {len(tokens) / seconds[name]:.1f} tokens/s, error {error:.2g}, same top {same:.0%}")


if __name__ == "__main__":
    RUNS = {"smollm": smollm, "gpt2": gpt2}
    if not RUNS.keys() >= set(sys.argv[1:]):
        sys.exit(__doc__)
    for name in sys.argv[1:] or ["smollm", "gpt2"]:
        RUNS[name]()
