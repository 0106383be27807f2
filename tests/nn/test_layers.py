"""Softmax, layer norm, row reduction and the fused products."""

from dataclasses import replace

import nn_reference as reference
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from nn_support import assert_close, on_device
from sample_kernels import clean_reports
from support import bf16, random

import xetile as xt
from xetile import nn
from xetile.core import Device
from xetile.runtime.devices import default_device


@settings(max_examples=25)
@given(rows=st.integers(2, 70), cols=st.integers(2, 300), scale=st.sampled_from([1.0, -0.5, 30.0]))
def test_softmax(rows, cols, scale):
    x = random((rows, cols), "f4")
    assert_close(nn.softmax(xt.asarray(x), scale=scale), reference.softmax(x.astype("f8") * scale), 8 * max(1, scale))


@pytest.mark.parametrize(
    ("shape", "axis", "dtype"), [((3, 20_001), -1, "f4"), ((4, 30, 5), 1, "f8"), ((2, 3, 200), 2, bf16)]
)
def test_softmax_of_long_rows_other_axes_and_other_types(shape, axis, dtype):
    x = random(shape, dtype)
    assert_close(nn.softmax(xt.asarray(x), axis), reference.softmax(x.astype("f8"), axis))


def test_softmax_with_infinities_and_nan():
    x = np.array([[0, -np.inf, 0], [1e30, 0, -1e30], [np.nan, 0, 1], [-np.inf] * 3], "f4")
    np.testing.assert_array_equal(
        xt.asnumpy(nn.softmax(xt.asarray(x))), [[0.5, 0, 0.5], [1, 0, 0], *[[np.nan] * 3] * 2]
    )


def check_softmax_backward():
    x, dy = random((5, 19), "f4"), random((5, 19), "f4", 1)
    got = nn.softmax_backward(xt.asarray(dy), nn.softmax(xt.asarray(x), scale=0.5), scale=0.5)
    assert_close(got, reference.gradient(lambda x: reference.softmax(0.5 * x), x, dy), 16)


@settings(max_examples=20)
@given(rows=st.integers(2, 70), cols=st.integers(8, 300))
def test_layer_norm_far_from_zero(rows, cols):
    x, weight, bias = random((rows, cols), "f4") + 100, random(cols, "f4", 1), random(cols, "f4", 2)
    assert_close(nn.layer_norm(*on_device(x, weight, bias)), reference.layer_norm(x, weight, bias), 300)


def check_layer_norm_backward(shape=(2, 3, 19)):
    x, dy, weight = random(shape, "f4"), random(shape, "f4", 1), random(shape[-1], "f4", 2)
    y, mean, rstd = nn.layer_norm(*on_device(x, weight), eps=0.1, return_stats=True)
    assert_close(y, reference.layer_norm(x, weight, eps=0.1))
    dx, dweight, dbias = nn.layer_norm_backward(*on_device(dy, x), mean, rstd, xt.asarray(weight))
    assert_close(dx, reference.gradient(lambda x: reference.layer_norm(x, weight, eps=0.1), x, dy), 16)
    assert_close(dweight, reference.gradient(lambda w: reference.layer_norm(x, w, eps=0.1), weight, dy), 16)
    assert_close(dbias, dy.astype("f8").sum((0, 1)))


def check_gemm_softmax(dtype="f4", m=230):
    a, b = random((2, m, 40), dtype), random((2, 150, 40), dtype, 1)
    got = nn.gemm_softmax(xt.asarray(a), xt.asarray(b).mT, scale=0.25)
    assert_close(got, reference.softmax(0.25 * a.astype("f8") @ b.astype("f8").mT), 32)


def check_mlp(rows=1000, dtype="f4"):
    x, w1, w2, b1, b2 = (random(shape, dtype) for shape in ((rows, 40), (40, 72), (72, 48), (72,), (48,)))
    hidden = np.maximum(x.astype("f8") @ w1.astype("f8") + b1.astype("f8"), 0)
    assert_close(nn.mlp(*on_device(x, w1, w2, b1, b2)), hidden @ w2.astype("f8") + b2.astype("f8"))


def check_gru(steps=5, given=True):
    shapes = [[(60, size), (60, 20), (60,), (60,)] for size in (7, 20)]
    layers = [[random(shape, "f4", seed) / 4 for seed, shape in enumerate(layer)] for layer in shapes]
    x, h0 = random((steps, 3, 7), "f4"), random((2, 3, 20), "f4") * given
    got = nn.gru(xt.asarray(x), [on_device(*layer) for layer in layers], xt.asarray(h0) if given else None)
    for ours, exact in zip(got, reference.gru(x, layers, h0), strict=True):
        assert_close(ours, exact, 16)


CHECKS = check_softmax_backward, check_layer_norm_backward, check_gemm_softmax, check_mlp, check_gru


@pytest.mark.parametrize("check", CHECKS)
def test_against_float64(check):
    check()


def test_an_mlp_of_few_rows_and_a_gru_from_zero():
    check_mlp(rows=3)
    check_gru(steps=2, given=False)


@pytest.mark.parametrize("op", ["sum", "max"])
@pytest.mark.parametrize("shape", [(3, 500, 37), (5, 2100), (30000, 3), (10007, 8)])
def test_reduce_rows(shape, op):
    x = random(shape, "f4") - 1
    assert_close(nn.reduce_rows(xt.asarray(x), op), getattr(np, op)(x.astype("f8").reshape(-1, shape[-1]), 0))


def test_empty_batches():
    x = xt.asarray(np.ones((0, 7), "f4"))
    assert nn.softmax(x).shape == nn.layer_norm(x).shape == (0, 7)
    np.testing.assert_array_equal(xt.asnumpy(nn.reduce_rows(x)), np.zeros(7))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: nn.softmax(x.astype("i4")), TypeError, "x is int32"),
        (lambda x: nn.softmax(x, 2), ValueError, "axis"),
        (lambda x: nn.softmax_backward(x, x[1:]), ValueError, "y has shape"),
        (lambda x: nn.layer_norm(x, x), ValueError, "weight has shape"),
        (lambda x: nn.layer_norm(x, eps=-1), ValueError, "eps"),
        (lambda x: nn.layer_norm_backward(x, x, x, x), ValueError, "mean has shape"),
        (lambda x: nn.reduce_rows(x, "mean"), ValueError, "op='mean'"),
        (lambda x: nn.gemm_softmax(x, x), ValueError, "b has shape"),
        (lambda x: nn.mlp(x, x.T, x, activation="step"), ValueError, "activation"),
        (lambda x: nn.gru(x[None], [(x,)]), TypeError, "layers must"),
        (lambda x: nn.gru(x[None], [(x, x)]), ValueError, "w_ih of layer 0"),
    ],
)
def test_bad_input(call, error, words):
    with pytest.raises(error, match=words):
        call(xt.asarray(np.ones((4, 6), "f4")))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "check"),
    [
        ("dg2", check_softmax_backward),
        ("pvc", check_layer_norm_backward),
        ("bmg", lambda: check_gemm_softmax(bf16, 70)),
        ("pvc", lambda: check_mlp(130, bf16)),
        ("mtl", lambda: check_gru(2)),
    ],
)
def test_emulated(emulate, target, check, monkeypatch):
    emulate(target)
    machine = replace(default_device().machine, cores=2)
    monkeypatch.setattr(Device, "machine", machine)
    check()


@pytest.mark.slow
@pytest.mark.usefixtures("ocloc")
@pytest.mark.parametrize(
    ("arch", "layer", "products"),
    [
        ("pvc", lambda x: nn.softmax_backward(x, nn.softmax(x)), False),
        ("dg2", lambda x: nn.layer_norm_backward(x, *nn.layer_norm(x, x[0], x[0], return_stats=True), x[0]), False),
        ("bmg", lambda x: nn.gemm_softmax(x, x.T), True),
        ("pvc", lambda x: nn.mlp(x, x[:256], x[:256], x[0], activation="gelu"), True),
        ("mtl", lambda x: nn.gru(x[None], [(x[:768], x[:768])]), False),
    ],
)
def test_each_kernel_compiles_clean(arch, layer, products):
    reports = clean_reports(arch, lambda: layer(xt.asarray(np.ones((4096, 256), bf16))))
    assert reports
    assert any(report.instructions.count("dpas") for report in reports) == products
