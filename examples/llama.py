"""Continues a batch of prompts with a model of the Llama family, all of it in xetile.

    python examples/llama.py --prompt "The capital of France is" "Gravity is" --precision bfloat16 int4

The model itself is in llama_model.py.
"""

import argparse
import itertools
import sys
import time
from collections.abc import Sequence

from checkpoints import Files, InputError, read
from llama_model import STORES, Batch, Llama, check_config

PROMPTS = ["The capital of France is", "When the rain had stopped, the children went outside and"]


def complete(files: Files, precision: str, prompts: list[list[int]], count: int) -> None:
    start, ends = time.perf_counter(), files.config.get("eos_token_id")
    batch = Batch(Llama(files, precision), len(prompts), max(map(len, prompts)) + count - 1)
    times, steps, ends = [time.perf_counter()], [], ends if isinstance(ends, list) else [ends]
    for tokens in batch.generate(prompts, count):
        steps.append(tokens)
        times.append(time.perf_counter())
        if all(set(row) & set(ends) for row in zip(*steps, strict=True)):
            break
    speed = (
        f", then {len(prompts) * (len(steps) - 1) / (times[-1] - times[1]):.1f} tokens a second" if steps[1:] else ""
    )
    print(f"[{precision}] ready in {times[0] - start:.1f} s; the prompts took {times[1] - times[0]:.3f} s{speed}")
    for prompt, row in zip(prompts, zip(*steps, strict=True), strict=True):
        print(
            files.decode([*prompt, *itertools.takewhile(lambda token: token not in ends, row)]), end="\n\n", flush=True
        )


def run(options: argparse.Namespace) -> None:
    if options.tokens < 1:
        raise InputError(f"--tokens is {options.tokens}; ask for at least 1")
    files = read(options.model, check_config)
    if not all(prompts := [files.encode(text) for text in options.prompt]):
        raise InputError("a prompt is empty; give each at least one character")
    for precision in dict.fromkeys(options.precision):
        complete(files, precision, prompts, options.tokens)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M", help="a hub name or a folder (default: %(default)s)")
    add("--prompt", nargs="+", default=PROMPTS, help="the texts to continue, as one batch")
    add("--tokens", type=int, default=32, help="the most tokens to generate for each (default: %(default)s)")
    add(
        "--precision",
        "--dtype",
        nargs="+",
        choices=STORES,
        default=["bfloat16"],
        help="of the weights (default: bfloat16)",
    )
    try:
        run(parser.parse_args(arguments))
    except InputError as error:
        sys.exit(f"llama: {error}")


if __name__ == "__main__":
    main()
