"""Generates text with GPT-2, with every matrix product in xetile.

    python examples/gpt2.py --prompt "The best way to learn is" --dtype float32 int4 --compare

The model itself is in gpt2_model.py.
"""

import argparse
import sys
import time
from collections.abc import Sequence

import numpy as np
from checkpoints import InputError
from gpt2_model import STORES, Checkpoint, Decoder, DpnpGPT2, XetileGPT2, check_prompt, load

__all__ = ["DpnpGPT2", "InputError", "XetileGPT2", "errors", "load", "main", "replay"]


def replay(model: Decoder, prompt: Sequence[int], tokens: Sequence[int]) -> tuple[np.ndarray, float]:
    """The logits after `prompt` and after each of `tokens`, fed singly, and the seconds that those steps took."""
    logits = [model.prefill(prompt)]
    start = time.perf_counter()
    logits += [model.step(token) for token in tokens]
    seconds = time.perf_counter() - start
    return np.stack(logits), seconds


def errors(logits: np.ndarray, exact: np.ndarray) -> tuple[float, float, float]:
    """The RMS error; the same without each row's mean error, which softmax ignores; the share of equal top tokens."""
    error = logits.astype(np.float64) - exact
    same = logits.argmax(axis=-1) == exact.argmax(axis=-1)
    return float(np.sqrt(np.mean(error**2))), float(np.sqrt(error.var(axis=-1).mean())), float(same.mean())


def compare(checkpoint: Checkpoint, models: dict[str, XetileGPT2], prompt: list[int], count: int) -> None:
    """Every model is fed the tokens that xetile chooses in float32."""
    reference = models.get("float32") or XetileGPT2(checkpoint)
    tokens = list(reference.generate(prompt, count))[: checkpoint.positions - len(prompt)]
    if not tokens:
        raise InputError("the prompt leaves no position for a step to compare; shorten it")
    exact, _ = replay(reference, prompt, tokens)
    contenders = {"dpnp float32": DpnpGPT2(checkpoint)} | {f"xetile {dtype}": model for dtype, model in models.items()}
    print(f"{len(tokens)} decoding steps; errors are of the logits, against xetile float32")
    print(f"{'':16}{'tokens/s':>10}{'RMS error':>12}{'less mean':>12}{'same top':>10}")
    for name, model in contenders.items():
        replay(model, prompt, tokens)  # builds the kernels and the plans
        logits, seconds = replay(model, prompt, tokens)
        error, centred, same = errors(logits, exact)
        print(f"{name:16}{len(tokens) / seconds:10.1f}{error:12.2g}{centred:12.2g}{same:10.0%}", flush=True)


def run(options: argparse.Namespace) -> None:
    if options.tokens < 1:
        raise InputError(f"--tokens is {options.tokens}; ask for at least 1")
    checkpoint = load(options.model)
    prompt = checkpoint.encode(options.prompt)
    check_prompt(checkpoint, prompt, options.tokens)
    models = {}
    for dtype in dict.fromkeys(options.dtype):
        models[dtype] = XetileGPT2(checkpoint, dtype)
        text = checkpoint.decode([*prompt, *models[dtype].generate(prompt, options.tokens)])
        print(f"[{dtype}] {text}\n", flush=True)
    if options.compare:
        compare(checkpoint, models, prompt, options.tokens)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Generates text with GPT-2, with every matrix product in xetile.")
    add = parser.add_argument
    add("model", nargs="?", default="openai-community/gpt2", help="a hub name or a folder (default: %(default)s)")
    add("--prompt", default="The best way to learn a language is", help="the text to continue")
    add("--tokens", type=int, default=32, help="the most tokens to generate (default: %(default)s)")
    add("--dtype", nargs="+", choices=STORES, default=["float32"], help="the weights' types (default: float32)")
    add("--compare", action="store_true", help="also run plain dpnp, and print speeds and errors")
    try:
        run(parser.parse_args(arguments))
    except InputError as error:
        sys.exit(f"gpt2: {error}")


if __name__ == "__main__":
    main()
