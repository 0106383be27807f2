"""Workspaces, the cache, and what plans refuse."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
from plan_model import operation, plan_of, tensors
from support import ON_CARD, dpctl, xp

from xetile.core import Device
from xetile.tensor import Context, Plan, PlanPreference, TensorDescriptor, estimate_workspace_size
from xetile.tensor import OperationDescriptor as Op

CASES = json.loads((Path(__file__).parents[2] / "xetile/cli/bench/workloads/contractions.json").read_text())["cases"]
EXTENTS = {"m": 150, "n": 140, "k": 130}
T = TensorDescriptor
X = T((4, 4))


def test_the_benchmarks_contractions_need_little_workspace():
    """A card also splits and copies operands there, within the larger of 256 MiB and the tensors' own bytes."""
    for case in CASES:
        terms = case["einsum"].replace("->", ",").split(",")
        described = (x for term in terms for x in (T([case["extents"][mode] for mode in term], order="C"), term))
        own = 4 * sum(math.prod(case["extents"][mode] for mode in term) for term in terms)
        most = max(own, 256 << 20) if ON_CARD else 64 << 20
        assert estimate_workspace_size(Context(), Op.contraction(*described)) <= most, case["name"]


def test_workspace_limits():
    a, b, c = tensors("mk,kn,mn", EXTENTS | {"k": 8192})
    op = operation(Op.contraction, a, b, c)
    least, usual, most = (estimate_workspace_size(Context(), op, workspace=x) for x in ("min", "default", "max"))
    assert 0 == least < usual == Plan(Context(), op).required_workspace_size <= most
    for limit in usual, usual - 1, 0:
        plan = Plan(Context(), op, workspace_limit=limit)
        assert plan.required_workspace_size <= limit
        room = xp.full(plan.required_workspace_size + 64, 85, dtype="u1")
        c.x.fill(0)
        plan.contract(1, a.x, b.x, 0, None, c.x, room[:-64])
        c.check(a.host @ b.host)
        assert (room[-64:] == 85).all()


def test_limits_of_reductions_and_of_three_factors():
    long = Op.reduction(T((1 << 22,)), "a", T(()), "")
    assert [bool(Plan(Context(), long, workspace_limit=x).required_workspace_size) for x in (None, 255)] == [
        True,
        False,
    ]
    three = Op.contraction_trinary(X, "ab", X, "bc", X, "cd", X, "ad")
    least = estimate_workspace_size(Context(), three, workspace="min")
    assert Plan(Context(), three, workspace_limit=least).required_workspace_size == least
    with pytest.raises(ValueError, match="workspace_limit"):
        Plan(Context(), three, workspace_limit=least - 1)


def test_the_cache_evicts_the_least_recent():
    context = Context(cache_size=2)

    def executor(tag, **preference):
        return Plan(context, Op.permutation(X, "ab", X, "ba", tag=tag), PlanPreference(**preference))._executor

    first, second = executor(0), executor(1)
    assert executor(0) is first is not second and executor(0, cache=False) is not first
    executor(2)
    assert context.cached_plans == 2 and executor(0) is first and executor(1) is not second
    context.resize_cache(0)
    assert executor(0) is not executor(0) and context.cached_plans == 0


def test_autotune_tries_each_kernel_and_keeps_the_fastest():
    a, b, c = tensors("mk,kn,mn", EXTENTS)
    context, op, ranks = Context(), operation(Op.contraction, a, b, c), []
    expected = c.host
    for _ in range(3):
        plan = Plan(context, op, PlanPreference(autotune=2))
        plan.contract(1, a.x, b.x, 1, c.x, c.x)
        c.check(expected := expected + a.host @ b.host)
        ranks.append(plan.kernel_rank)
    seconds = plan._entry.seconds
    assert ranks == [0, 1, min(seconds, key=seconds.get)]


def test_jit_leaves_nothing_to_build(monkeypatch):
    a, b, c = tensors("mk,kn,mn", EXTENTS)
    plan = Plan(Context(), operation(Op.contraction, a, b, c), PlanPreference(jit=True))
    monkeypatch.delattr(Device, "prepare")
    plan.contract(2, a.x, b.x, 0, None, c.x)
    c.check(2 * a.host @ b.host)


def test_counts():
    op = Op.contraction(T((2, 3)), "mk", T((3, 5)), "kn", T((2, 5)), "mn")
    assert (op.flops, op.moved_bytes, op.scalar_type) == (60, 4 * (6 + 15 + 20), np.float32)
    half = T((4, 4), dtype="f2")
    assert Op.contraction(half, "mk", half, "kn", half, "mn").scalar_type == np.float32


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: T((2, 0)), ValueError, "extents"),
        (lambda: T((2, 2), (1, 1)), ValueError, "overlap"),
        (lambda: T((2, 2), (1, -2)), ValueError, "strides"),
        (lambda: T((2, 2), (1,)), ValueError, "strides"),
        (lambda: T((2,), dtype="i4"), TypeError, "dtype"),
        (lambda: T((2,), alignment=3), ValueError, "alignment"),
        (lambda: Op.permutation(X, "a", X, "ab"), ValueError, "modes_a"),
        (lambda: Op.permutation(X, "aa", X, "ab"), ValueError, "twice"),
        (lambda: Op.permutation(X, "ab", X, "ac"), ValueError, "not in the result"),
        (lambda: Op.permutation(X, "ab", T((4, 5)), "ab"), ValueError, "make them equal"),
        (lambda: Op.permutation(X, "ab", X, "ab", op_a="add"), ValueError, "op_a"),
        (lambda: Op.permutation(X, "ab", X, "ab", compute="TF32"), ValueError, "compute"),
        (lambda: Op.permutation(X, "ab", X, "ab", padding=[(1, 1)]), ValueError, "padding"),
        (lambda: Op.permutation(T((4,), dtype="c8"), "a", T((4,)), "a"), TypeError, "complex"),
        (lambda: Op.permutation(*[T((4,), dtype="c8"), "a"] * 2, op_a="ceil"), TypeError, "CEIL"),
        (lambda: Op.permutation([1], "a", T((4,)), "a"), TypeError, "cannot be described"),
        (lambda: Op.reduction(X, "ab", X, "ab", op_reduce="exp"), ValueError, "op_reduce"),
        (lambda: Op.contraction(X, "ab", X, "bc", X, "ac", op_a="exp"), ValueError, "op_a"),
        (lambda: Op.contraction(X, "ab", X, "bc", X, "aa"), ValueError, "twice"),
        (lambda: Op.block_sparse_contraction(X, "ab", X, "bc", X, "ac"), TypeError, "BlockSparse"),
        (lambda: PlanPreference("TTGT"), ValueError, "not supported"),
        (lambda: PlanPreference(autotune=2, cache=False), ValueError, "cache"),
        (lambda: Plan(None, None), TypeError, "context"),
        (lambda: Context("cpu"), TypeError, "queue"),
    ],
)
def test_wrong_descriptions(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.sycl
def test_a_wrong_execution_writes_nothing():
    a, b, c, d = tensors("mk,kn,mn,mn", dict.fromkeys("mnk", 150))
    plan, queue = plan_of(Op.contraction, a, b, c), dpctl.SyclQueue(a.x.sycl_context, a.x.sycl_device)
    size, good = plan.required_workspace_size, {"alpha": 1, "a": a.x, "b": b.x, "beta": 1, "c": c.x, "d": d.x}
    for error, message, change in [
        (TypeError, "float64", {"a": a.x.astype("f8")}),
        (TypeError, "alpha", {"alpha": 1j}),
        (TypeError, "not an array", {"c": None}),
        (ValueError, "extents", {"b": b.x[1:]}),
        (ValueError, "does not lie", {"b": b.x.T}),
        (ValueError, "queue", {"b": xp.asarray(b.x, sycl_queue=queue)}),
        (ValueError, "different SYCL queues", {name: xp.asarray(good[name], sycl_queue=queue) for name in "abcd"}),
        (ValueError, "overlaps a", {"a": d.x}),
        (ValueError, "overlaps c", {"c": d.whole[65:-63].reshape(150, 150)}),
        (ValueError, "workspace has", {"workspace": xp.empty(size - 1, dtype="u1")}),
        (ValueError, "aligned", {"workspace": xp.empty(size + 1, dtype="u1")[1:]}),
        (ValueError, "workspace must", {"workspace": xp.empty(size, dtype="u1", sycl_queue=queue)}),
    ]:
        with pytest.raises(error, match=message):
            plan.contract(**good | change)
    with pytest.raises(TypeError, match="for contract"):
        plan.permute(1, a.x, d.x)
    aligned = T((150, 150), order="C", alignment=64)
    with pytest.raises(ValueError, match="aligned"):
        Plan(Context(), Op.permutation(aligned, "ab", d.x, "ab")).permute(1, a.whole[1:-127].reshape(150, 150), d.x)
    with pytest.raises(ValueError, match="workspace overlaps"):
        plan_of(Op.reduction, c, d).reduce(1, c.x, 0, None, d.x, d.whole)
    d.check(d.host, 0)
