"""A PyTorch model, beside itself after `xetile.torch.optimize` and beside the Llama example: `make bench-model`."""

import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from measuring import Figure
from transformers import AutoModelForCausalLM, AutoTokenizer

import xetile as xt

MODEL, PROMPT, TOKENS = "HuggingFaceTB/SmolLM2-135M", "The three laws of motion are", 32


def smollm() -> Iterator[Figure]:
    """Hugging Face's own model and `generate`, with and without the one line."""
    prompt = AutoTokenizer.from_pretrained(MODEL)(PROMPT, return_tensors="pt")
    models = {
        name: AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, use_kernels=False)
        for name in ("plain", None, 8, 4)
    }
    for bits in None, 8, 4:
        xt.torch.optimize(models[bits], bits)

    def decode(name: object) -> tuple[list[int], float]:
        """The tokens, and the seconds for each after the first."""
        times: list[float] = []
        clock = [lambda _, scores: (times.append(time.perf_counter()), scores)[1]]
        time.sleep(0.2)
        lengths = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS}
        tokens = models[name].generate(**prompt, **lengths, do_sample=False, logits_processor=clock, pad_token_id=0)
        return tokens[0, -TOKENS:].tolist(), (times[-1] - times[0]) / (TOKENS - 1)

    def example(precision: str) -> tuple[list[int], float]:
        time.sleep(0.2)
        steps = [(x[0], time.perf_counter()) for x in batches[precision].generate(prompt.input_ids.tolist(), TOKENS)]
        return [token for token, _ in steps], (steps[-1][1] - steps[0][1]) / (TOKENS - 1)

    sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
    from checkpoints import Files
    from llama_model import STORES, Batch, Llama

    files = Files(
        MODEL,
        models["plain"].config.to_dict(),
        {key: x.numpy() for key, x in models["plain"].state_dict().items()},
        None,
    )
    batches = {name: Batch(Llama(files, name), 1, prompt.input_ids.numel() + TOKENS) for name in STORES}
    tokens = {name: decode(name)[0] for name in models}
    same = sum(x == y for x, y in zip(tokens["plain"], tokens[None], strict=True))
    yield Figure(f"SmolLM2-135M in float32, greedy tokens of {TOKENS} that are the plain model's", same, "", TOKENS)
    same = sum(x == y for x, y in zip(tokens["plain"], example("float32")[0], strict=True))
    yield Figure("  the same of the example", same, "", TOKENS)
    laps = [{name: decode(name)[1] for name in models} | {name: example(name)[1] for name in batches} for _ in range(5)]
    yield Figure("  the plain model", 1 / statistics.median(lap["plain"] for lap in laps), "tokens/s")
    for bits in None, 8, 4:
        ratio = statistics.median(lap["plain"] / lap[bits] for lap in laps)
        yield Figure(f"  with bits={bits}, over the plain model", ratio, "x", 1.5 if bits == 4 else None)
    for name in batches:
        ratio = statistics.median(lap["plain"] / lap[name] for lap in laps)
        yield Figure(f"  the example in {name}, over the plain model", ratio, "x", 2.5 if name == "int4" else None)


if __name__ == "__main__":
    print(*(figures := list(smollm())), sep="\n")
    sys.exit(any(figure.missed for figure in figures))
