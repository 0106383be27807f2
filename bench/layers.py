"""Fused layers, packed and quantised weights, and a whole model."""

import statistics
import sys
from collections.abc import Iterator
from pathlib import Path

import dpnp
import numpy as np
from measuring import Figure, awaited, checked, normal, speedups

import xetile as xt
from xetile import epilogue as ep
from xetile.cli.bench.peak import reader
from xetile.runtime.sycl.device import device_of


def _layer(xp, a, w, bias, residual):
    x = xp.matmul(a, w) + bias
    return 0.5 * x * (1 + xp.tanh(0.7978845608 * (x + 0.044715 * x * x * x))) + residual


def fused() -> Iterator[Figure]:
    hosts = normal(512, 768), normal(768, 3072) / 28, normal(3072), normal(512, 3072)
    a, w, bias, residual = arrays = [xt.asarray(x) for x in hosts]

    def ours() -> object:
        return xt.gemm(a, w, epilogue=[ep.bias(bias), ep.gelu(), ep.residual(residual)])

    np.testing.assert_allclose(xt.asnumpy(ours()), _layer(np, *(x.astype("f8") for x in hosts)), atol=1e-4)
    bare = speedups(awaited(ours), {"bare": checked(lambda: xt.gemm(a, w), *hosts[:2])}, 25, 0)[1]["bare"]
    yield Figure("bias + gelu + residual at 512 x 3072 x 768, time over the bare product's", 1 / bare, "x", most=1.15)
    yield Figure(
        "the same, over dpnp",
        speedups(awaited(ours), {"dpnp": awaited(lambda: _layer(dpnp, *arrays))})[1]["dpnp"],
        "x",
        2,
    )


def decoding() -> Iterator[Figure]:
    a, w = normal(1, 4096), normal(14336, 4096).T
    narrow = a.astype(xt.bfloat16), w.astype(xt.bfloat16)
    x, packed = xt.asarray(narrow[0]), xt.pack(xt.asarray(narrow[1]))
    read, size = reader(device_of(x.sycl_queue))
    ratio = speedups(checked(lambda: xt.gemm(x, packed), *narrow), {"read": awaited(read)}, 15, 0)[1]["read"]
    yield Figure(
        "1 x 14336 x 4096, packed bfloat16, share of the read bandwidth", 100 * ratio * packed.nbytes / size, "%", 85
    )
    row = xt.asarray(a)
    for bits in 8, 4:
        weights = xt.quantize(xt.asarray(w), bits)
        ours = checked(lambda weights=weights: xt.gemm(row, weights), a, xt.asnumpy(weights.dequantize()))
        ratio = speedups(ours, {"numpy": lambda: a @ w})[1]["numpy"]
        yield Figure(f"the same with int{bits} weights, over NumPy's float32", ratio, "x", 4.5 if bits == 4 else None)


def model() -> Iterator[Figure]:
    sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
    import gpt2

    checkpoint = gpt2.load("distilbert/distilgpt2")
    prompt = checkpoint.encode("A matrix product is the workhorse of")
    models = {"plain dpnp": gpt2.DpnpGPT2(checkpoint)}
    models |= {dtype: gpt2.XetileGPT2(checkpoint, dtype) for dtype in ("float32", "bfloat16", "int8", "int4")}
    tokens = list(models["float32"].generate(prompt, 24))
    logits = {name: gpt2.replay(model, prompt, tokens)[0] for name, model in models.items()}
    np.testing.assert_allclose(logits["float32"], logits["plain dpnp"], atol=2e-3)
    laps = [{name: gpt2.replay(model, prompt, tokens)[1] for name, model in models.items()} for _ in range(5)]
    for name in models:
        _, error, same = gpt2.errors(logits[name], logits["float32"])
        rate = len(tokens) / statistics.median(lap[name] for lap in laps)
        yield Figure(f"distilgpt2, {name} (logits' error {error:.2g}, same top token {same:.0%})", rate, "tokens/s")
    yield Figure(
        "distilgpt2 decoding, float32 over plain dpnp",
        statistics.median(lap["plain dpnp"] / lap["float32"] for lap in laps),
        "x",
        2,
    )
