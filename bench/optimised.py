"""What `xetile.torch.optimize` does to real models: `python bench/optimised.py quality TEXT`, or `speed [DEVICE]`.

TEXT is a file of English, such as the test part of WikiText-2.
"""

import math
import operator
import sys
import time
from pathlib import Path
from typing import Any

sys.path.insert(1, str(Path(__file__).parents[1]))

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import xetile.torch
from xetile.cli.bench import race

MODELS = "HuggingFaceTB/SmolLM2-135M", "distilbert/distilgpt2"
WINDOW, WINDOWS, DECODED = 512, 32, 24


def load(name: str, **options: Any) -> Any:
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_kernels=False, **options)


def quality(file: str) -> None:
    """Perplexity over the text's first windows, each by itself."""
    text = Path(file).read_text(encoding="utf-8")[: 8 * WINDOW * WINDOWS]
    for name in MODELS:
        tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt", verbose=False).input_ids[0]
        windows = tokens.split(WINDOW)[:WINDOWS]
        models = {"plain": load(name)} | {f"bits={bits}": xetile.torch.optimize(load(name), bits) for bits in (8, 4)}
        losses = {way: sum(model(x[None], labels=x[None]).loss for x in windows) for way, model in models.items()}
        for way, loss in losses.items():
            ratio = math.exp((loss - losses["plain"]) / len(windows))
            print(f"{name}, {way}: perplexity {math.exp(loss / len(windows)):.2f}, {ratio:.3f} times the plain model's")


def speed(device: str = "cpu") -> None:
    """Of reading a prompt and of decoding after it, over the plain model's."""
    prompt = torch.randint(1000, (1, WINDOW), device=device)
    lengths = iter(range(WINDOW - 1, 0, -DECODED - 1))  # so that each cache has a size never seen before

    def reading(model: Any) -> float:
        start = time.perf_counter()
        model(prompt, logits_to_keep=1).logits.sum().item()
        return time.perf_counter() - start

    def decoding(model: Any, length: int) -> float:
        cache = model(prompt[:, : length - DECODED], logits_to_keep=1).past_key_values
        start = time.perf_counter()
        for at in range(length - DECODED, length):
            model(prompt[:, at, None], past_key_values=cache).logits.argmax().item()
        return (time.perf_counter() - start) / DECODED

    for name in MODELS:
        models = {"plain": load(name).to(device), "our attention": load(name, attn_implementation="xetile").to(device)}
        models |= {f"bits={bits}": xetile.torch.optimize(load(name).to(device), bits) for bits in (None, 8, 4)}
        prompts = race({way: lambda x=x: reading(x) for way, x in models.items()}, 5, burst=0, timer=operator.call)
        rounds = [{way: decoding(x, n) for way, x in models.items()} for n, _ in zip(lengths, range(5), strict=False)]
        for way in models:
            ratios = sorted(seconds["plain"] / seconds[way] for seconds in rounds)
            print(f"{name}, {way}: a prompt {prompts['plain'] / prompts[way]:.2f}×, a token {ratios[2]:.2f}×")


if __name__ == "__main__":
    RUNS = {"quality": quality, "speed": speed}
    if len(sys.argv) < 2 + (sys.argv[1:2] == ["quality"]) or sys.argv[1] not in RUNS:
        sys.exit(__doc__)
    with torch.inference_mode():
        RUNS[sys.argv[1]](*sys.argv[2:])
