"""Attention over caches: lengths, pages, windows, caps and 8-bit types."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from nn_support import on_device
from sample_kernels import clean_reports
from serving import check, exact
from support import GPUS, SLOW_GPUS, bf16, epsilon, random, wide

import xetile as xt
from xetile.core.program import Planner

E4M3, E5M2 = map(np.dtype, (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2))


CASES = {
    "lower right": (40, [70, 70], 70, {"causal": "lower_right"}),
    "more queries than keys": (70, [30], 30, {"causal": "lower_right"}),
    "lengths": (37, [96, 0, 45], 96, {"causal": "lower_right"}),
    "a window": (150, [150], 150, {"causal": True, "window": 19}),
    "a cap": (20, [50, 33], 50, {"softcap": 0.7}),
    "pages": (37, [96, 3, 45], 96, {"causal": "lower_right", "page": 16, "window": 40}),
    "pages of 6": (9, [60, 45], 60, {"causal": "lower_right", "page": 6}),
    "int8": (20, [64, 45], 64, {"causal": "lower_right", "page": 32, "cache": "i1", "scales": "key"}),
    "decoding": (1, [2100, 0, 1, 777], 2112, {"page": 16, "depth": 128}),
    "decoding with no pages": (1, [1500, 1500], 1500, {"depth": 80, "heads": (18, 2), "window": 1100}),
    "decoding a short cache": (
        1,
        [40, 17],
        48,
        {"page": 8, "depth": 64, "softcap": 2.0, "mask": np.arange(48) % 3 > 0},
    ),
    "decoding int8": (1, [1100, 300], 1152, {"page": 64, "depth": 64, "cache": "i1", "scales": "key", "window": 500}),
    "decoding e4m3": (1, [1100, 300], 1100, {"depth": 128, "heads": (2, 2), "cache": E4M3, "scales": "head"}),
    "decoding e5m2": (1, [300], 300, {"page": 1, "cache": E5M2, "scales": "tensor", "causal": "lower_right"}),
}


@pytest.mark.parametrize("dtype", ["f4", bf16], ids=str)
@pytest.mark.parametrize("case", CASES)
def test_each_option(case, dtype):
    *sizes, options = CASES[case]
    check(*sizes, dtype, **options)


@pytest.mark.parametrize("target", SLOW_GPUS)
@pytest.mark.parametrize("case", CASES)
def test_on_xe(emulate, target, case):
    emulate(target)
    queries, lengths, room, options = CASES[case]
    check(queries, lengths, room, bf16, **options)


@pytest.mark.slow
@pytest.mark.parametrize("target", GPUS)
@pytest.mark.parametrize(("queries", "cache"), [(1, bf16), (1, E4M3), (512, bf16)], ids=str)
def test_intels_compiler_gives_clean_code(ocloc, target, queries, cache):
    q, k = np.empty((4, 8, queries, 128), bf16), np.empty((1024, 2, 16, 128), cache)
    options = {"lengths": np.empty(4, "i4"), "block_table": np.empty((4, 256), "i4"), "causal": "lower_right"}
    assert clean_reports(target, lambda: xt.nn.attention(q, k, k, **options))


@settings(max_examples=15)
@given(st.sampled_from([1, 30]), st.lists(st.integers(0, 160), min_size=2, max_size=2), st.integers(1, 200))
def test_any_lengths_and_window(queries, lengths, window):
    check(queries, lengths, 160, bf16, page=16, causal="lower_right", window=window)


def test_a_split_cache_gives_the_same_bits_each_time():
    q, k = on_device(random((1, 4, 1, 64), bf16), random((1, 1, 9000, 64), bf16, 1))
    assert len({xt.asnumpy(xt.nn.attention(q, k, k)).tobytes() for _ in range(20)}) == 1


@pytest.mark.parametrize("queries", [1, 5])
def test_no_length_or_page_reaches_outside(queries):
    q, k = on_device(np.ones((3, 1, queries, 32), bf16), np.ones((2, 1, 16, 32), bf16))
    table, lengths = on_device(np.array([[0, 2**40], [1, -5], [0, 1]]), np.array([2**50, 16, -7]))
    got = xt.asnumpy(xt.nn.attention(q, k, k, block_table=table, lengths=lengths, scale=0.0))
    np.testing.assert_array_equal(wide(got)[:, 0, 0, 0], [0.5, 1, 0])  # a page that does not exist holds zeros


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"causal": "yes"}, TypeError, "causal is 'yes'"),
        ({"lengths": [1]}, ValueError, r"lengths has shape \(1,\)"),
        ({"lengths": [1.5, 2]}, TypeError, "lengths holds float64"),
        ({"block_table": [[0], [0, 1]]}, ValueError, "block_table has lists of different lengths"),
        ({"block_table": [0, 1]}, ValueError, "block_table has shape"),
        ({"window": 0}, ValueError, "window=0"),
        ({"softcap": -1}, ValueError, "softcap is -1"),
        ({"k_scale": "2"}, ValueError, "k_scale is '2'"),
    ],
)
def test_mistakes(options, error, message):
    x = xt.zeros((2, 1, 4, 8))
    with pytest.raises(error, match=message):
        xt.nn.attention(x, x, x, **options)


@pytest.mark.parametrize(("cache", "page"), [(bf16, 0), ("i1", 4), (E4M3, 4)], ids=str)
def test_what_is_written_is_what_is_read(cache, page):
    q, k, v = (random((2, 2, 7, 24), "f4", seed) for seed in range(3))
    positions, shape = np.array([range(7), [-1, -1, 0, 1, 2, 3, 4]]), (5, 2, 4) if page else (2, 2, 8)
    caches = [xt.zeros((*shape, 24), cache) for _ in range(2)]
    options = {"block_table": xt.asarray([[4, 0], [1, 3]])} if page else {}
    options |= {name: xt.zeros(shape) for name in ("k_scale", "v_scale") if page}
    xt.nn.write_cache(*on_device(k, v), *caches, xt.asarray(positions), **options)
    got = xt.asnumpy(xt.nn.attention(xt.asarray(q), *caches, causal="lower_right", lengths=[7, 5], **options))
    k[1, :, :5], v[1, :, :5] = k[1, :, 2:].copy(), v[1, :, 2:].copy()
    np.testing.assert_allclose(got, exact(q, k, v, [7, 5], "lower_right"), atol=0.15 if cache == E4M3 else 0.03)
    assert not wide(xt.asnumpy(caches[0]))[2 if page else (1, ..., slice(5, None), slice(None))].any()


def test_writing_saturates_and_stays_inside():
    x, caches = xt.asarray(np.full((1, 1, 3, 8), 1e4, "f4")), [xt.zeros((2, 1, 2, 8), kind) for kind in ("i1", E4M3)]
    xt.nn.write_cache(x, x, *caches, xt.asarray([[1, 2, 4]]), block_table=xt.asarray([[1, 7]]), k_scale=2.0)
    for cache, most in zip(caches, (127, 448), strict=True):
        np.testing.assert_array_equal(wide(xt.asnumpy(cache))[:, 0, :, 0], [[0, 0], [0, most]])
    with pytest.raises(ValueError, match="k_cache is written to, but overlaps v_cache"):
        xt.nn.write_cache(x, x, caches[0], caches[0], [[0, 1, 2]], block_table=[[0, 1]])


@pytest.mark.parametrize(("dtype", "options"), [("f4", {}), (bf16, {"window": 300, "causal": "lower_right"})])
def test_a_cache_that_grows_by_copies_is_seldom_planned(monkeypatch, dtype, options):
    """As transformers keeps it: the strides change with the length. Each result has the bits of a plan of its own."""
    plans, finish = [], Planner.finish
    monkeypatch.setattr(Planner, "finish", lambda *args: plans.append(1) or finish(*args))
    q, k, v = (random((2, heads, rows, 32), dtype, rows + heads) for heads, rows in ((4, 1), (2, 1100), (2, 1101)))
    calls = [on_device(q, k[:, :, :length].copy(), v[:, :, :length].copy()) for length in range(1010, 1070, 3)]
    plans.clear()
    results = [xt.asnumpy(xt.nn.attention(*call, **options)) for call in calls]
    assert len(plans) <= 4
    for call, y in zip(calls, results, strict=True):
        seen = slice(call[1].shape[2] - options.get("window", call[1].shape[2]), call[1].shape[2])
        keys, values = (np.repeat(wide(x[:, :, seen]), 2, 1) for x in (k, v))
        weights = np.exp(wide(q) @ keys.mT / 32**0.5)
        np.testing.assert_allclose(wide(y), weights @ values / weights.sum(-1, keepdims=True), atol=2 * epsilon(dtype))
        own = xt.nn.attention(*call, **options, out=on_device(np.zeros_like(y))[0])
        assert xt.asnumpy(own).tobytes() == y.tobytes()
