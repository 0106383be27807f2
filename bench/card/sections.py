"""The benchmarks and their targets."""

import contextlib
import functools
from collections.abc import Callable
from typing import NamedTuple

import layers
import products
import serving
import torch
from racing import Cases


class Section(NamedTuple):
    title: str
    cases: Callable[[], Cases]
    mean: float = 0  # the least of the ratios' geometric mean
    worst: float = 0
    built_ahead: bool = True
    kernels: Callable[[], Cases] | None = None  # what is built ahead, if not the cases themselves


def _products(name: str, *targets: float) -> Section:
    return Section(f"{name} products, over cuBLAS", functools.partial(products.plain, name), *targets)


SECTIONS = {
    "bf16": _products("bf16", 1.0, 0.8),
    "f16": _products("f16", 1.0, 0.8),
    "int8": _products("int8", 0.95),
    "tf32": _products("tf32", 0.95),
    "f32": _products("f32"),
    "fp8": Section("fp8 products, over torch._scaled_mm", products.float8, 0.9),
    "fused": Section("bias, gelu and residual in bf16, over PyTorch", products.fused, 1.1),
    "int4": Section("Decoding with int4 weights, over cuBLAS in bf16", products.decoding, 2.5),
    "grouped": Section("Grouped bf16 products, over torch._grouped_mm", products.grouped, 1.0),
    "host": Section("The host's time for a repeated call, over torch.matmul's", products.host, 0.5),
    "attention": Section("bf16 attention, over PyTorch's fastest back end", layers.attention, 0.85),
    "contractions": Section("bf16 contractions, over torch.einsum", layers.contractions, 1.2),
    "conv2d": Section("bf16 convolutions, over cuDNN", layers.convolutions, 0.8),
    "paged": Section("Paged decoding, over the time of a copy that moves as many bytes", serving.paged, 0.7),
    "llama": Section(
        "A token of the example in int4, over PyTorch's eager bf16", serving.llama, 2.0, built_ahead=False
    ),
    "tuned": Section("Untuned bf16 products, over tuned ones", products.tuned, 0.91, kernels=products.candidates),
}


def build(section: str, name: str) -> None:
    """Fills the caches of kernels. A failure, such as a lack of memory beside the other processes, shows later."""
    with contextlib.suppress(Exception):
        (SECTIONS[section].kernels or SECTIONS[section].cases)()[name]().ours()
    torch.cuda.empty_cache()
