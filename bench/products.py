"""Plain products against their peers."""

import os
import tracemalloc
from collections.abc import Iterator
from pathlib import Path

import dpnp
import numpy as np
from measuring import Figure, awaited, checked, normal, speedups, summary

import xetile as xt
from xetile.cli import bench
from xetile.cli.bench import peak
from xetile.cli.bench.cases import DTYPES
from xetile.runtime.sycl.device import device_of


def _all(dtype: str, peers: list[str]) -> list[bench.Result]:
    """Every shape within 4 GB and 300 GFLOP."""
    results = bench.measure(bench.select("all"), [dtype], peers, progress=True)
    print(bench.table(results, machine := bench.describe_machine()), flush=True)
    if folder := os.environ.get("XETILE_PLOTS"):
        bench.plot(results, machine, Path(folder) / f"performance-{dtype}.svg")
    return results


def float32() -> Iterator[Figure]:
    results = _all("f32", ["dpnp", "numpy", "torch"])
    yield from summary("float32 over the best peer", [result.ratio() for result in results], 1.15, 0.85)
    yield from summary("float32 over dpnp", [ratio for result in results if (ratio := result.ratio("dpnp"))], None)


def narrow() -> Iterator[Figure]:
    import torch

    for dtype, targets in ("bf16", (1, 0.85)), ("int8", (1.05, 0.75)):
        results = _all(dtype, ["torch"]) if dtype == "int8" or torch.ops.mkldnn._is_mkldnn_bf16_supported() else []
        rivals = [(x, [t.seconds for t in x.peers.values() if t.engine.startswith("oneDNN")]) for x in results]
        yield from summary(f"{dtype} over oneDNN", [min(times) / x.seconds for x, times in rivals if times], *targets)


def squares(size: int = 3072) -> Iterator[Figure]:
    """The peak is measured between the products, because a shared machine's speed drifts."""
    for name in "f32", "bf16", "int8":
        a, b = bench.operands(case := bench.Case("", size, size, size), DTYPES[name])
        left, right = xt.asarray(a), xt.asarray(b)
        chain, operations = peak.chain(name, device_of(left.sycl_queue))
        ours = checked(lambda: xt.gemm(left, right), a, b)
        share = speedups(ours, {"peak": awaited(chain)}, 5, 0)[1]["peak"] * case.operations / operations
        yield Figure(f"{name} at {size} cubed, share of its instruction's peak", share, "", 0.85)


def halves() -> Iterator[Figure]:
    ratios: dict[str, list[float]] = {"float16": [], "bfloat16": []}
    for case in bench.select("quick"):
        calls = {}
        for dtype in "float32", *ratios:
            a, b = bench.operands(case, xt.asarray([0], dtype).dtype)
            left, right = (xt.asarray(x) if x.flags.c_contiguous else xt.asarray(x.mT).mT for x in (a, b))
            calls[dtype] = checked(lambda left=left, right=right: xt.gemm(left, right), a, b)
        for dtype, slowdown in speedups(calls.pop("float32"), calls, 5, 0)[1].items():
            ratios[dtype].append(1 / slowdown)
    yield from summary("float16 over our float32", ratios["float16"], 0.85)
    yield from summary("bfloat16 over our float32", ratios["bfloat16"], 0)


def wide() -> Iterator[Figure]:
    for dtype in "float64", "complex64":
        ratios = []
        for m, n, k, order in (
            (1024, 1024, 1024, "C"),
            (512, 3072, 768, "F"),
            (128, 1760, 1760, "C"),
            (700, 2048, 176, "F"),
        ):
            a, b = normal(m, k, dtype=dtype), normal(k, n, dtype=dtype).copy(order)
            left, right = xt.asarray(a), xt.asarray(b)
            peers = {"numpy": lambda a=a, b=b: a @ b, "dpnp": awaited(lambda x=left, y=right: dpnp.matmul(x, y))}
            ratios.append(min(speedups(checked(lambda x=left, y=right: xt.matmul(x, y), a, b), peers, 7)[1].values()))
        yield from summary(f"{dtype} over the best of OpenBLAS and oneMKL", ratios, 0.85)


def broadcast() -> Iterator[Figure]:
    """Four query heads share each head of a cache that is half full."""
    queries, cache = normal(8, 4, 1, 64), normal(8, 1, 64, 4096)
    q, keys = xt.asarray(queries), xt.asarray(cache)[..., :2048]
    folded, dense = q.reshape(8, 4, 64), keys[:, 0].copy()
    ours = checked(lambda: xt.matmul(q, keys), queries, np.broadcast_to(cache[..., :2048], (8, 4, 64, 2048)))
    ratios = speedups(
        ours, {"dense": awaited(lambda: xt.matmul(folded, dense)), "dpnp": awaited(lambda: dpnp.matmul(q, keys))}
    )[1]
    yield Figure("broadcast on a sliced cache, time over the dense product's", 1 / ratios["dense"], "x", most=1.3)
    yield Figure("broadcast on a sliced cache, over dpnp", ratios["dpnp"], "x")


def growth() -> Iterator[Figure]:
    """Ten times the work, along each axis in turn."""
    usual = {"the batch": 1, "M": 512, "N": 1024, "K": 1024}
    calls = {}
    for axis in "", *usual:
        batch, m, n, k = (size * (10 if name == axis else 1) for name, size in usual.items())
        a, b = normal(batch, m, k), normal(batch, k, n)
        left, right = xt.asarray(a), xt.asarray(b)
        calls[axis] = checked(lambda x=left, y=right: xt.matmul(x, y), a, b)
    for axis, ratio in speedups(calls.pop(""), calls, 7, 0)[1].items():
        yield Figure(f"time at ten times {axis}", ratio, "x", most=12)
    tracemalloc.start()
    for call in calls.values():
        call()
    extra = tracemalloc.get_traced_memory()[1] + sum(
        block.nbytes for block in device_of(left.sycl_queue).stream.workspaces.values()
    )
    tracemalloc.stop()
    yield Figure("memory beyond operands and result, at most, in those", extra / 2**20, "MiB", most=64)
