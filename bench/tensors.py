"""Contractions, permutations, element-wise operations, reductions and block-sparse products."""

from collections.abc import Iterator

import dpnp
import numpy as np
from measuring import Figure, awaited, bandwidth_shares, normal, speedups, summary, verified, workload

import xetile as xt
from xetile import tensor
from xetile.tensor import OperationDescriptor as Operation


def _contraction(case: dict) -> tuple[float, int]:
    """The best peer's time over ours, and our workspace."""
    import pytblis

    formula, (terms, result) = case["einsum"], case["einsum"].split("->")
    a, b = (normal(*(case["extents"][mode] for mode in term)) for term in terms.split(","))
    left, right = xt.asarray(a), xt.asarray(b)
    peers = {
        "numpy": lambda: np.einsum(formula, a, b, optimize=True),
        "pytblis": lambda: pytblis.einsum(formula, a, b),
        "dpnp": awaited(lambda: dpnp.einsum(formula, left, right)),
    }
    ours = verified(lambda: xt.einsum(formula, left, right), peers["numpy"]())
    seconds, ratios = speedups(ours, peers, 3 if case["quick"] else 1)
    print(f"  {formula:22}{case['gflop'] / seconds:6.1f} GFLOP/s", *(f"{name} {x:.2f}x" for name, x in ratios.items()))
    out = tensor.TensorDescriptor([case["extents"][mode] for mode in result], order="C")
    operation = Operation.contraction(left, terms.split(",")[0], right, terms.split(",")[1], out, result)
    return min(ratios.values()), tensor.estimate_workspace_size(tensor.Context(), operation)


def contractions() -> Iterator[Figure]:
    cases = workload("contractions")
    ratios, sizes = zip(*map(_contraction, cases), strict=True)
    quick = [ratio for ratio, case in zip(ratios, cases, strict=True) if case["quick"]]
    yield from summary("quick contractions over the best peer", quick, 1.3)
    yield from summary("all contractions over the best peer", list(ratios), None, 0.85)
    yield Figure("scratch memory of a contraction, at most", max(sizes) / 2**20, "MiB", most=64)


def _permutation(case: dict) -> tuple[float, float, float]:
    host, axes = normal(*case["shape"]), case["axes"]
    x, exact = xt.asarray(host), np.ascontiguousarray(host.transpose(axes))
    out = xt.permute(x, axes)
    ours = verified(lambda: xt.permute(x, axes, out=out), exact, 0)
    peers = {
        "numpy": lambda: np.copyto(exact, host.transpose(axes)),
        "dpnp": awaited(lambda: dpnp.copyto(out, x.transpose(axes))),
    }
    figures = *bandwidth_shares(ours, 2 * x.nbytes, 3), min(speedups(ours, peers, 1, 0)[1].values())
    print(f"  {case['name']:36}", *(f"{figure:.2f}" for figure in figures))
    return figures


def permutations() -> Iterator[Figure]:
    plain, streaming, peers = zip(
        *(_permutation(case) for case in workload("permutations") if case["quick"]), strict=True
    )
    yield from summary("permutations, share of a plain copy's bandwidth", list(plain), 0.7, 0.7)
    yield from summary("permutations, share of a streaming copy's", list(streaming), None)
    yield from summary("permutations over the better of NumPy and dpnp", list(peers), 1, 1)


def elementwise() -> Iterator[Figure]:
    context, hosts = tensor.Context(), (normal(232, 232, 232), normal(232, 232, 232)[::-1].copy())
    (a, c), (x, z) = map(xt.asarray, hosts), hosts
    out = xt.permute(c)

    def plan(kind: str, *tensors: object, **options: str) -> tensor.Plan:
        return tensor.Plan(context, getattr(Operation, kind)(*tensors, **options))

    def reduction(kept: str, axes: tuple[int, ...], op: str = "add") -> tuple:
        exact = {"add": np.sum, "max": np.max}[op](x.astype("f8"), axes)
        result = dpnp.empty(exact.shape, dtype="f4")
        ready = plan("reduction", a, "ijk", result, kept, op_reduce=op)
        return lambda: ready.reduce(1, a, 0, None, result), exact, 1

    binary, turned = plan("elementwise_binary", a, "ijk", c, "ijk"), plan("elementwise_binary", a, "ikj", c, "ijk")
    trinary = plan("elementwise_trinary", a, "jik", c[0], "jk", c, "ijk", op_a="relu", op_ab="mul")
    cases = {
        "2a + 3c": (lambda: binary.elementwise_binary(2, a, 3, c, out), 2 * x + 3 * z, 3),
        "2a + 3c, a transposed": (lambda: turned.elementwise_binary(2, a, 3, c, out), 2 * x.mT + 3 * z, 3),
        "relu(a) * b + c, a permuted and b broadcast": (
            lambda row=c[0]: trinary.elementwise_trinary(1, a, 1, row, 1, c, out),
            np.maximum(x, 0).transpose(1, 0, 2) * z[0] + z,
            3,
        ),
        "sum over the last mode": reduction("ij", (2,)),
        "sum over the first mode": reduction("jk", (0,)),
        "sum over the middle mode": reduction("ik", (1,)),
        "max over the outer modes": reduction("j", (0, 2), "max"),
        "sum over all modes": reduction("", (0, 1, 2)),
    }
    for name, (call, exact, arrays) in cases.items():
        shares = bandwidth_shares(verified(call, exact), arrays * a.nbytes)
        yield Figure(f"{name}, share of a plain copy's bandwidth", shares[0], f"({shares[1]:.2f})", 0.7)


def block_sparse(size: int = 4096, side: int = 64) -> Iterator[Figure]:
    """A tenth of A's blocks are stored. B and the result have all of theirs."""
    count, b = size // side, normal(size, size)
    stored = np.random.default_rng(0).permutation(list(np.ndindex(count, count)))[: round(count * count / 10)]
    blocks, dense = normal(len(stored), side, side), np.zeros((count, side, count, side), "f4")
    dense[stored[:, 0], :, stored[:, 1]] = blocks
    a, sections = dense.reshape(size, size), [side] * count
    sparse = tensor.BlockSparseTensorDescriptor([sections, sections], stored, order="C")
    whole = tensor.BlockSparseTensorDescriptor([sections, sections], list(np.ndindex(count, count)), order="C")
    plan = tensor.Plan(tensor.Context(), Operation.block_sparse_contraction(sparse, "ik", whole, "kj", whole, "ij"))

    def blocked(x: np.ndarray) -> np.ndarray:
        return x.reshape(count, side, count, side).transpose(0, 2, 1, 3).reshape(-1, side, side)

    left, right, stacks = xt.asarray(a), xt.asarray(b), [xt.asarray(x) for x in (blocks, blocked(b), blocked(b))]
    lists = [list(stack) for stack in stacks]
    ours = verified(lambda: plan.block_sparse_contract(1, *stacks[:2], 0, None, stacks[2]), blocked(a @ b))
    listed = awaited(lambda: plan.block_sparse_contract(1, *lists[:2], 0, None, lists[2]))
    ratios = speedups(ours, {"dense": awaited(lambda: xt.gemm(left, right))}, 2, 0)[1]
    ratios |= speedups(ours, {"lists": listed}, 3, 0)[1]
    yield Figure("block-sparse, a tenth of A's 64 x 64 blocks, over the dense product", ratios["dense"], "x", 5)
    yield Figure("the same, with each block an array of its own", ratios["dense"] / ratios["lists"], "x", 5)
