"""What a language model's server runs: experts, and decoding over pages."""

from collections.abc import Iterator

import numpy as np
from measuring import Figure, normal, speedups, summary, verified

import xetile as xt

EXPERTS = (8, 3584, 1024), (32, 1408, 1024), (64, 1024, 2048), (128, 768, 1024)  # and the N and K of each
CACHES = (
    (1, 32, 8, 128, 4096),
    (1, 32, 8, 128, 32768),
    (8, 32, 8, 128, 4096),
    (4, 16, 16, 64, 8192),
    (8, 9, 3, 64, 4096),
)
PAGE = 16


def _experts(count: int, m: int, n: int, k: int) -> float:
    """Each expert's share of the rows is drawn from an exponential distribution. The peers write into one result."""
    import torch

    sizes = np.random.default_rng(count).multinomial(m, np.random.default_rng(m).dirichlet(np.ones(count)))
    a, b, exact = normal(m, k), normal(count, n, k).mT, np.empty((m, n), "f4")
    spans = [
        (g, slice(end - size, end)) for g, (size, end) in enumerate(zip(sizes, sizes.cumsum(), strict=True)) if size
    ]
    tensors, arrays = (
        [torch.from_numpy(x) for x in (a, b, exact)],
        (xt.asarray(a), xt.asarray(b.mT).mT, xt.asarray(sizes)),
    )
    peers = {
        "numpy": lambda: [np.matmul(a[rows], b[g], out=exact[rows]) for g, rows in spans],
        "torch": lambda: [torch.mm(tensors[0][rows], tensors[1][g], out=tensors[2][rows]) for g, rows in spans],
    }
    peers["numpy"]()
    seconds, ratios = speedups(verified(lambda: xt.grouped_gemm(*arrays), exact), peers, 3)
    print(f"  {count} experts, {m} x {n} x {k}: {seconds * 1e3:.1f} ms,", *(f"{x} {y:.2f}" for x, y in ratios.items()))
    return min(ratios.values())


def experts() -> Iterator[Figure]:
    ratios = [_experts(count, m, n, k) for count, n, k in EXPERTS for m in (128, 1024, 4096)]
    yield from summary("grouped float32 products over a loop of the best peer's", ratios, 1.2)


def _paged(batch: int, heads: int, shared: int, depth: int, keys: int, dtype: str) -> float:
    import torch

    q, (k, v) = normal(batch, heads, 1, depth), normal(2, batch, shared, keys, depth)
    table = np.random.default_rng(0).permutation(batch * keys // PAGE).reshape(batch, -1)
    pages = (
        np.moveaxis(x.reshape(batch, shared, -1, PAGE, depth), 2, 1).reshape(-1, shared, PAGE, depth) for x in (k, v)
    )
    given = [xt.asarray(x, dtype) for x in (q, *(x[table.argsort(None)] for x in pages))]
    options = {"block_table": xt.asarray(table), "lengths": xt.asarray([keys] * batch)}
    tensors = [torch.from_numpy(x).to(getattr(torch, dtype)) for x in (q, k, v)]

    def theirs(q=tensors[0]):
        return torch.nn.functional.scaled_dot_product_attention(q, *tensors[1:], enable_gqa=True)

    peers = {"plain": theirs, "with heads as queries": lambda: theirs(tensors[0].reshape(batch, shared, -1, depth))}
    seconds, ratios = speedups(
        verified(lambda: xt.nn.attention(*given, **options), theirs().float().numpy(), 0.02), peers, 3
    )
    print(
        f"  {batch} x {heads}/{shared} heads x {depth}, {keys} keys, {dtype}: {seconds * 1e3:.1f} ms,",
        *(f"{x} {y:.2f}" for x, y in ratios.items()),
    )
    return min(ratios.values())


def paged() -> Iterator[Figure]:
    for dtype in "float32", "bfloat16":
        ratios = [_paged(*cache, dtype) for cache in CACHES]
        yield from summary(f"paged decoding in {dtype}, over PyTorch on a contiguous cache", ratios, 1)
