"""Attention, contractions and convolutions beside PyTorch's."""

import functools
import itertools
import json
from pathlib import Path

import torch
from racing import Cases, Race, is_near, normal
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import xetile as xt


def each_of(workload: str, make) -> Cases:
    cases = json.loads((Path(__file__).parents[1] / f"{workload}.json").read_text())["cases"]
    return {case["name"]: functools.partial(make, case) for case in cases}


def attention() -> Cases:
    """As in the FlashAttention papers: 16,384 tokens in all, and 2,048 for the heads' depths together."""

    def make(depth, causal, length):
        q, k, v = (normal(16384 // length, 2048 // depth, length, depth) for _ in range(3))

        def peer(back_end):
            with sdpa_kernel(back_end):
                return functional.scaled_dot_product_attention(q, k, v, is_causal=causal)

        exact = functional.scaled_dot_product_attention(*(x[-1:, -1:].float() for x in (q, k, v)), is_causal=causal)
        return Race(
            lambda: xt.nn.attention(q, k, v, causal=causal),
            {x.name: functools.partial(peer, x) for x in (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION)},
            lambda result: is_near(result[-1:, -1:], exact),
            q.numel() * length * (2 if causal else 4),
        )

    kinds = itertools.product((64, 128), (False, True), (1024, 4096, 16384))
    return {f"depth {x[0]}, {x[2]} tokens{', causal' * x[1]}": functools.partial(make, *x) for x in kinds}


def contractions() -> Cases:
    """Both give a row-major result."""

    def make(case):
        spec = case["einsum"]
        a, b = (normal(*(case["extents"][mode] for mode in term)) for term in spec.partition("->")[0].split(","))
        return Race(
            lambda: xt.einsum(spec, a, b, order="C"),
            {"": lambda: torch.einsum(spec, a, b).contiguous()},
            lambda result: is_near(result, torch.einsum(spec, a.float(), b.float())),
            2 * case["m"] * case["n"] * case["k"],
        )

    return each_of("contractions", make)


def convolutions() -> Cases:
    """Both have the channels last, and cuDNN picks its fastest kernel by trial."""

    def make(case):
        torch.backends.cudnn.benchmark = True
        x, w = normal(case["n"], case["h"], case["w"], case["c"]), normal(case["k"], case["r"], case["s"], case["c"])
        given, steps = [y.permute(0, 3, 1, 2) for y in (x, w)], (case["stride"], case["pad"])
        return Race(
            lambda: xt.nn.conv2d(x, w, *steps),
            {"": lambda: functional.conv2d(*given, None, *steps)},
            lambda result: is_near(
                result.permute(0, 3, 1, 2), functional.conv2d(*(y.float() for y in given), None, *steps)
            ),
            2 * case["n"] * case["out_h"] * case["out_w"] * w.numel(),
        )

    return each_of("convolutions", make)
