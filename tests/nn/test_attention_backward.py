"""Attention's sinks and gradients, against the formulas in float64."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from nn_support import on_device
from sample_kernels import clean_reports
from support import GPUS, bf16, epsilon, random, wide

import xetile as xt
from xetile.core import table
from xetile.nn import stored_scores

SLOW = pytest.mark.slow


def expected(dy, q, k, v, mask=None, causal=False, scale=None, lengths=None, window=None, softcap=None, sinks=None):
    """The result and the gradients."""
    served, (queries, keys) = q.shape[1] // k.shape[1], (q.shape[2], k.shape[2])
    dy, q, k, v = (np.repeat(wide(x), q.shape[1] // x.shape[1], 1) for x in (dy, q, k, v))
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    x = q @ k.mT * scale
    x, slope = (softcap * np.tanh(x / softcap), np.cosh(x / softcap) ** -2) if softcap else (x, 1)
    ends = np.reshape(keys if lengths is None else lengths, (-1, 1, 1, 1))
    behind = np.arange(queries)[:, None] + (0 if causal is True else ends - queries) - np.arange(keys)
    seen = (np.arange(keys) < ends) & ((behind >= 0) | (not causal)) & (behind < (window or np.inf))
    if mask is not None:
        seen, x = (seen & mask, x) if mask.dtype == bool else (seen, x + wide(mask))
    sunk = np.broadcast_to(-np.inf if sinks is None else wide(sinks)[:, None, None], (*x.shape[:3], 1))
    x = np.concatenate([np.where(seen, x, -np.inf), sunk], -1)
    p = np.exp(x - np.maximum(x.max(-1, keepdims=True), -1e300))
    p /= np.maximum(p.sum(-1, keepdims=True), 1e-300)
    p, lost = p[..., :-1], p[..., -1:]
    dots = (dy * (y := p @ v)).sum(-1, keepdims=True)
    ds = p * (dy @ v.mT - dots) * slope * scale
    dk, dv = (x.reshape(len(x), -1, served, *x.shape[2:]).sum(2) for x in (ds.mT @ q, p.mT @ dy))
    return y, ds @ k, dk, dv, -(lost * dots).sum((0, 2, 3))


def check(queries, keys, depth=24, width=40, dtype="f4", heads=(4, 2), batch=2, mask=None, sinks=None, **options):
    shapes = (heads[0], queries, width), (heads[0], queries, depth), (heads[1], keys, depth), (heads[1], keys, width)
    hosts = [random((batch, *shape), dtype, seed) for seed, shape in enumerate(shapes)]
    dy, q, k, v, shown, sunk = on_device(*hosts, mask, sinks)
    y = xt.nn.attention(q, k, v, shown, sinks=sunk, **options)
    got = [xt.asnumpy(x) for x in (y, *xt.nn.attention_backward(dy, y, q, k, v, shown, sinks=sunk, **options))]
    assert len(got) == 4 + (sinks is not None)
    for x, exact in zip(got, expected(*hosts, mask, sinks=sinks, **options), strict=False):
        units = 4 if np.dtype(dtype).itemsize == 2 else 64
        np.testing.assert_allclose(wide(x), exact, atol=units * epsilon(dtype) * max(1, abs(exact).max()))
    return got


@pytest.mark.parametrize("causal", [True, pytest.param(False, marks=SLOW), pytest.param("lower_right", marks=SLOW)])
@settings(max_examples=10)
@given(queries=st.integers(49, 230), keys=st.integers(2, 230))
def test_any_lengths_with_grouped_heads(causal, queries, keys):
    check(queries, keys, causal=causal)


def blinding(queries, keys):
    mask = random((queries, keys), "f4") > -0.5
    mask[3] = False
    return mask


CASES = {
    "a boolean mask": {"mask": blinding(70, 150), "causal": "lower_right"},
    "an added mask": {"mask": random((2, 4, 70, 150), "f4"), "scale": -0.2},
    "padding": {"mask": np.arange(150) >= np.reshape([0, 90], (2, 1, 1, 1)), "dtype": bf16},
    "a window": {"window": 20, "causal": "lower_right", "lengths": [150, 77]},
    "a cap and sinks": {"softcap": 1.5, "sinks": np.float32([-1, 0, 3, 200]), "dtype": "f2"},
    "doubles": {"dtype": "f8", "sinks": np.float64([-1, 0, 3, -np.inf]), "window": 2**40},
}


@SLOW
@pytest.mark.parametrize("case", CASES)
def test_options(case):
    first, second = (check(70, 150, **CASES[case]) for _ in range(2))
    assert all(x.tobytes() == y.tobytes() for x, y in zip(first, second, strict=True))


@pytest.fixture
def in_bands(monkeypatch):
    """Any target stores the scores, of 128 queries at a time."""
    monkeypatch.setattr(type(xt.tile.target_of(xt.empty(1))), "stores_scores", lambda *_, **__: True)
    monkeypatch.setattr(stored_scores, "LEAST_ROOM", 0)
    table.programs.clear()
    yield
    table.programs.clear()


BANDED = {
    "plain": (100, 150, {}),
    "causal": (300, 270, {"causal": True, "dtype": bf16}),
    "a window": (300, 420, {"causal": "lower_right", "window": 50, "heads": (2, 2)}),
    "more queries than keys": (400, 130, {"causal": "lower_right"}),
    "a mask": (300, 150, {"mask": blinding(300, 150), "softcap": 1.5, "sinks": np.float32([-1, 0, 3, 200])}),
    "doubles": (130, 290, {"dtype": "f8", "mask": random((2, 4, 130, 290), "f8"), "scale": -0.2, "window": 2**40}),
}


@pytest.mark.parametrize("case", [pytest.param(x, marks=[SLOW] * (x != "a window")) for x in BANDED])
def test_with_stored_scores(in_bands, case):
    queries, keys, options = BANDED[case]
    check(queries, keys, depth=8, width=12, **options)


@SLOW
def test_stored_scores_hide_values_that_are_not_finite(in_bands):
    q, k, v = (random((1, 2, 131, 8), "f8", seed) for seed in range(3))
    exact = expected(q, q, k, v, causal=True)[0]
    k[:, :, 100], v[:, :, 100] = np.inf, np.nan
    assert "weigh" in str(xt.nn.attention.program(*on_device(q, k, v), causal=True))
    y = xt.asnumpy(xt.nn.attention(*on_device(q, k, v), causal=True))
    np.testing.assert_allclose(y[:, :, :100], exact[:, :, :100], atol=1e-14)
    assert np.isnan(y[:, :, 100:]).all()


@SLOW
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("dtype", "depth"), [(bf16, 64), ("f2", 128), (bf16, 320), ("f4", 160), ("f8", 40)])
def test_larger_calls(dtype, depth, causal):
    check(333, 290, depth, depth, dtype, heads=(36, 18), batch=3, causal=causal)


@SLOW
@pytest.mark.parametrize("dtype", ["f4", bf16])
def test_one_head_of_few_keys_is_summed_in_parts(dtype):
    check(60, 20, dtype=dtype, heads=(6, 1), batch=1, causal="lower_right", lengths=[17])


@SLOW
@pytest.mark.parametrize("keys", [9, 3000])
def test_sinks_in_decoding(keys):
    check(1, keys, sinks=np.float32([-1, 0, 3, 9]))


@SLOW
def test_a_row_that_a_mask_lowers_as_far_as_it_can_keeps_its_gradient():
    """Its scores all round to one number, of which the logarithm of a sum would keep nothing."""
    mask = np.zeros((70, 150), "f4")
    mask[5] = np.finfo("f4").min
    check(70, 150, mask=mask, scale=-0.2)


@SLOW
@pytest.mark.parametrize(
    ("target", "dtype", "options"),
    [
        ("pvc", bf16, {"causal": True, "depth": 96, "width": 32}),
        ("bmg", "f2", {"mask": blinding(20, 40), "depth": 32, "width": 32}),
        ("dg2", bf16, {"causal": "lower_right", "window": 9, "depth": 32, "width": 32}),
        ("mtl", "f4", {"softcap": 2, "sinks": np.float32([0, 2]), "depth": 8, "width": 8}),
    ],
    ids=GPUS,
)
def test_on_xe(emulate, target, dtype, options):
    emulate(target)
    check(20, 40, dtype=dtype, heads=(2, 1), batch=1, **options)


@SLOW
@pytest.mark.parametrize("depth", [64, 128])
@pytest.mark.parametrize("target", GPUS)
def test_intels_compiler_gives_clean_code(ocloc, target, depth):
    q = np.empty((2, 16, 2048, depth), bf16)
    reports = clean_reports(target, lambda: xt.nn.attention_backward(q, q, q, q[:, :4], q[:, :4], causal=True))
    assert all(("dpas" in x.assembly) == (target != "mtl") for x in reports)


def test_with_no_keys_the_gradients_are_zero():
    q, k = on_device(random((1, 2, 3, 8), "f4"), random((1, 2, 0, 8), "f4"))
    dq, dk, _ = xt.nn.attention_backward(q, q, q, k, k)
    assert not xt.asnumpy(dq).any() and dk.shape == k.shape


def test_refusals():
    q, half = on_device(random((1, 2, 3, 8), "f4"), random((1, 2, 3, 8), "f2"))
    with pytest.raises(TypeError, match="dy is float16, and q is float32"):
        xt.nn.attention_backward(half, q, q, q, q)
    with pytest.raises(ValueError, match=r"sinks has shape \(8,\)"):
        xt.nn.attention(q, q, q, sinks=q[0, 0, 0])
