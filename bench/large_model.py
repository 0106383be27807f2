"""A model in Llama 3 8B's shapes, with random weights: `python bench/large_model.py`.

It needs a GPU that PyTorch can use, as xetile's default device. Times are the host's, up to the end of the GPU's work.
"""

import argparse
import copy
import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.path[1:1] = [str(Path(__file__).parents[1]), str(Path(__file__).parents[1] / "examples")]

import torch  # noqa: E402
from checkpoints import Files  # noqa: E402
from llama_model import Batch, Llama  # noqa: E402
from transformers import AutoModelForCausalLM, LlamaConfig  # noqa: E402

import xetile as xt  # noqa: E402
import xetile.torch  # noqa: E402
from xetile.cli.bench import race  # noqa: E402

SHAPES = {
    "hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8,
    "vocab_size": 128256, "max_position_embeddings": 8192,
}  # fmt: skip
PROMPT, DEVICE = 2048, torch.accelerator.current_accelerator()


def seconds(calls: dict[str, Callable[[], object]]) -> dict[str, float]:
    awaited = {name: lambda call=call: (call(), torch.accelerator.synchronize()) for name, call in calls.items()}
    return race(awaited, 3, pause=0, burst=0.05)


def report(title: str, calls: dict[str, Callable[[], object]]) -> None:
    """The first call is the peer."""
    times = seconds(calls)
    peer = next(iter(times.values()))
    print(
        f"{title}: " + "; ".join(f"{name} {1e3 * x:.2f} ms, {peer / x:.2f}×" for name, x in times.items()), flush=True
    )


def as_graph(call: Callable[[], object]) -> Callable[[], object]:
    graph = torch.cuda.CUDAGraph()
    call()
    with torch.cuda.graph(graph):
        call()
    return graph.replay


def reading(model: Any, tokens: torch.Tensor) -> Callable[[], object]:
    return functools.partial(model, tokens, use_cache=False, logits_to_keep=1)


@torch.no_grad()
def optimised(plain: Any, prompt: torch.Tensor) -> None:
    models, size = {"plain": plain}, sum(x.nbytes for x in plain.state_dict().values())
    for bits in None, 8, 4:
        before = torch.accelerator.memory_allocated()
        models[f"bits={bits}"] = xetile.torch.optimize(copy.deepcopy(plain), bits)
        print(f"Memory, bits={bits}: {(torch.accelerator.memory_allocated() - before) / size:.2f}× the plain model's")
    report(f"{PROMPT} tokens", {name: reading(x, prompt) for name, x in models.items()})
    single = {name: reading(x, prompt[:, :1]) for name, x in models.items()}
    report("One token, eager", single)
    if DEVICE.type == "cuda":
        report("One token, as a CUDA graph", {name: as_graph(call) for name, call in single.items()})


def training(plain: Any, prompt: torch.Tensor) -> None:
    def step(mlp: Any, x: torch.Tensor) -> None:
        mlp.zero_grad()
        mlp(x).backward(x.detach())

    mlp = plain.model.layers[0].mlp
    layers = {"plain": mlp, "optimised": xetile.torch.optimize(copy.deepcopy(mlp))}
    x = torch.randn(*prompt.shape, plain.config.hidden_size, dtype=plain.dtype, device=DEVICE, requires_grad=True)
    report("A training step of one MLP", {name: functools.partial(step, layer, x) for name, layer in layers.items()})


@torch.no_grad()
def example(plain: Any, prompt: torch.Tensor) -> None:
    """A token's bytes are those of the weights that it multiplies by. Every layer has the first one's values."""
    first = {
        name.replace(".0.", ".{}."): x
        for name, x in plain.state_dict().items()
        if ".0." in name or "layers" not in name
    }
    hosts, layers = {name: xt.asnumpy(x) for name, x in first.items()}, range(plain.config.num_hidden_layers)
    tensors = {name.format(layer): x for name, x in hosts.items() for layer in layers}
    files, tokens = Files("the model", plain.config.to_dict(), tensors, None), prompt.tolist()
    source = torch.ones(1 << 28, device=DEVICE)
    bandwidth = 2 * source.nbytes / seconds({"copy": functools.partial(torch.empty_like(source).copy_, source)})["copy"]
    for precision in "bfloat16", "int4":
        batch = Batch(model := Llama(files, precision), 1, PROMPT + 1)

        def feed(tokens: list[list[int]], start: int, batch: Batch = batch) -> None:
            batch.lengths[:] = start
            batch.feed(tokens)

        calls = {"transformers": reading(plain, prompt), precision: functools.partial(feed, tokens, 0)}
        report(f"The example, {PROMPT} tokens", calls)
        size = model.head.nbytes + sum(x.weights.nbytes for layer in model.layers for x in layer[1:])
        time = seconds({"token": functools.partial(feed, [[1]], 128)})["token"]
        print(f"The example in {precision}, a token: {1e3 * time:.2f} ms, {size / time / bandwidth:.0%} of a copy")


def main() -> None:
    parts = {"optimised": optimised, "training": training, "example": example}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    args = parser.parse_args()
    if DEVICE is None:
        parser.error("PyTorch finds no GPU")
    with DEVICE:
        config = LlamaConfig(**SHAPES, num_hidden_layers=args.layers)
        plain = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        prompt = torch.randint(config.vocab_size, (1, PROMPT))
    for name in args.parts:
        parts[name](plain, prompt)


if __name__ == "__main__":
    main()
