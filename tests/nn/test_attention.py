import nn_reference as reference
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from nn_support import assert_close, on_device
from sample_kernels import clean_reports
from support import bf16, random

import xetile as xt
from xetile.targets.xe.devices import GPUS


def operands(queries, keys, depth=16, width=None, heads=(2, 2), batch=1, dtype="f4"):
    shapes = (heads[0], queries, depth), (heads[1], keys, depth), (heads[1], keys, width or depth)
    return [random((batch, *shape), dtype, seed) for seed, shape in enumerate(shapes)]


def check(q, k, v, mask=None, **options):
    got = xt.nn.attention(*on_device(q, k, v, mask), **options)
    assert got.dtype == q.dtype
    assert_close(got, reference.attention(q, k, v, mask, **options), 16)


@pytest.mark.parametrize("causal", [False, True])
@settings(max_examples=20)
@given(queries=st.integers(49, 330), keys=st.integers(2, 200), depth=st.integers(17, 24), width=st.integers(33, 40))
def test_any_lengths_with_grouped_heads(causal, queries, keys, depth, width):
    check(*operands(queries, keys, depth, width, heads=(4, 2), batch=2), causal=causal)


@pytest.mark.parametrize(("queries", "dtype"), [(1, "f4"), (5, bf16), (20, "f8")])
def test_few_queries_and_other_types(queries, dtype):
    check(*operands(queries, 77, dtype=dtype), scale=0.3)


def test_a_boolean_mask_keeps_and_a_blind_query_gives_zeros():
    mask = np.random.default_rng(0).random((60, 90)) < 0.7
    mask[7], mask[9, :70] = False, False
    check(*operands(60, 90), mask, causal=True)


def test_a_float_mask_is_added_and_broadcast():
    mask = random((2, 1, 1, 90), "f4")
    mask[0, ..., 30:], mask[1] = -np.inf, np.finfo("f4").min  # the second hides all alike, and so nothing
    q, k, v = operands(60, 90, batch=2)
    got = xt.nn.attention(*on_device(q, k, v, mask))
    assert_close(
        got, reference.attention(q * np.array([1, 0]).reshape(2, 1, 1, 1), k, v, mask * [[[[1]]], [[[0]]]]), 16
    )


def test_large_scores_do_not_overflow_and_nan_spreads_to_its_own_query():
    q, k, v = operands(60, 90)
    q[0, 0, 3, 0] = np.nan
    got = xt.asnumpy(xt.nn.attention(*on_device(q, k, v), scale=200.0))
    np.testing.assert_allclose(got, reference.attention(q, k, v, scale=200), atol=2e-3)
    assert np.isnan(got).any(-1).sum() == 1


def test_strided_operands_of_a_half_full_cache():
    q, k, v = operands(60, 90)
    spoilt = [xt.asarray(np.concatenate([x, np.full_like(x, np.nan)], 2).transpose(0, 2, 1, 3).copy()) for x in (k, v)]
    got = xt.nn.attention(xt.asarray(q), *(x.transpose(0, 2, 1, 3)[:, :, :90] for x in spoilt))
    assert_close(got, reference.attention(q, k, v), 16)


def test_no_keys_give_zeros_and_no_queries_nothing():
    assert not xt.asnumpy(xt.nn.attention(*on_device(*operands(60, 0)))).any()
    assert xt.nn.attention(*on_device(*operands(0, 5))).shape == (1, 2, 0, 16)


@pytest.mark.sycl
def test_memory_is_the_result_alone(monkeypatch):
    from xetile.runtime.sycl import memory

    arrays, sizes, allocate = on_device(*operands(2000, 2000)), [], memory.allocate
    monkeypatch.setattr(memory, "allocate", lambda size, *rest: sizes.append(size) or allocate(size, *rest))
    assert [xt.nn.attention(*arrays).nbytes] == sizes


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", "avx512"])
@pytest.mark.parametrize(("depth", "dtype"), [(1024, "f4"), (1024, "f8"), (601, "f8")])
def test_the_deepest(emulate, target, depth, dtype):
    emulate(target)
    mask = np.random.default_rng(0).random((30, 43)) < 0.8
    check(*operands(30, 43, depth, dtype=dtype), mask, causal=dtype == "f8")


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        pytest.param({"q": np.ones((1, 2, 4, 8), "f4")}, TypeError, "q on the host", marks=pytest.mark.sycl),
        ({"q": (2, 4, 8)}, ValueError, r"q has shape \(2, 4, 8\); it must have shape \(batch, heads"),
        ({"k": (1, 2, 5, 9)}, ValueError, "k has shape"),
        ({"v": (1, 2, 6, 8)}, ValueError, "v has shape"),
        ({"v": None}, TypeError, "v is None"),
        ({"q": (1, 3, 4, 8)}, ValueError, "multiple"),
        ({"mask": (4, 4)}, ValueError, "mask has shape"),
        ({"scale": "big"}, ValueError, "scale is"),
        ({"v": (1, 2, 5, 2000)}, ValueError, "1 to 1024"),
    ],
)
def test_bad_input(change, error, words):
    given = {"q": (1, 2, 4, 8), "k": (1, 2, 5, 8), "v": (1, 2, 5, 8)} | change
    with pytest.raises(error, match=words):
        xt.nn.attention(**{n: xt.asarray(np.ones(x, "f4")) if isinstance(x, tuple) else x for n, x in given.items()})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "dtype", "depth", "masked"),
    [
        ("pvc", bf16, 64, False),
        ("bmg", bf16, 40, True),
        ("dg2", "f2", 20, False),
        ("mtl", "f4", 9, True),
        ("avx512", "f4", 20, True),
    ],
)
def test_emulated(emulate, target, dtype, depth, masked):
    emulate(target)
    mask = np.random.default_rng(0).random((50, 70)) < 0.8 if masked else None
    check(*operands(50, 70, depth, heads=(2, 1), dtype=dtype), mask, causal=not masked)


def compiled(arch, dtype, depth, causal, mask=None):
    q, k, v = on_device(*operands(256, 256, depth, dtype=dtype))
    mask = None if mask is None else xt.asarray(np.ones((1, 2, 256, 256), mask))
    return clean_reports(arch, lambda: xt.nn.attention(q, k, v, mask, causal))[0]


@pytest.mark.slow
@pytest.mark.usefixtures("ocloc")
@pytest.mark.parametrize(
    ("arch", "dtype", "depth", "mask"),
    [("pvc", bf16, 64, bool), ("bmg", bf16, 256, bf16), ("dg2", bf16, 64, None), ("mtl", "f4", 64, bool)],
)
def test_other_forms_compile_clean(arch, dtype, depth, mask):
    assert bool(compiled(arch, dtype, depth, False, mask).instructions.count("dpas")) == GPUS[arch].xmx
