"""The layers and the activations near zero, at the ends of their range, and beside what is masked out."""

import math

import numpy as np
import pytest
from support import bf16, random

import xetile as xt
from xetile import epilogue as ep
from xetile import nn

ON_GPUS = ["cpu", *(pytest.param(name, marks=pytest.mark.slow) for name in ("pvc", "mtl"))]


def result(layer, *hosts, **options):
    return xt.asnumpy(layer(*(None if x is None else xt.asarray(x) for x in hosts), **options))


@pytest.mark.parametrize("length", [3, 100, 4096, 70_000])
def test_a_constant_row_normalises_to_zero(length):
    x = np.float32([12345.678, 1000.1, 1e-30, 3e38, -7e20, 0])[:, None].repeat(length, 1)
    assert not result(nn.layer_norm, x).any()


@pytest.mark.parametrize(("size", "eps"), [(1e-30, 0), (1e-30, 1e-5), (1e30, 1e-5), (5e37, 1e-5)])
def test_layer_norm_of_tiny_and_huge_rows(size, eps):
    wide = (x := random((3, 200), "f4") * np.float32(size)).astype("f8")
    exact = (wide - wide.mean(1, keepdims=True)) / np.sqrt(wide.var(1, keepdims=True) + eps)
    np.testing.assert_allclose(result(nn.layer_norm, x, eps=eps), exact, 0, 2e-6 * abs(exact).max())


def test_the_gru_keeps_small_values():
    x = np.float32([1e-6, 1e-8, -1e-30, 0.3, 40]).reshape(1, 5, 1)
    weights = xt.asarray([[0], [0], [1]], "f4"), xt.asarray(np.zeros((3, 1), "f4"))
    np.testing.assert_allclose(xt.asnumpy(nn.gru(xt.asarray(x), [weights])[0]), np.tanh(x.astype("f8")) / 2, 1e-6)


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


ACTIVATIONS = {
    "tanh": (ep.tanh(), np.tanh),
    "sigmoid": (ep.sigmoid(), sigmoid),
    "silu": (ep.silu(), lambda x: x * sigmoid(x)),
    "gelu": (ep.gelu(), lambda x: x * sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))),
    "exact gelu": (ep.gelu("none"), lambda x: x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_keeps_its_relative_accuracy(name, pytestconfig):
    sizes = np.concatenate([np.logspace(-36, 38, 300), np.linspace(1, 91, 400)])
    x, (operation, exact) = np.float32([*sizes, *-sizes])[None], ACTIVATIONS[name]
    got = result(xt.gemm, np.ones((1, 1), "f4"), x, epilogue=operation)
    least = 1.2e-38 * (88 if pytestconfig.getoption("--card") else 1)  # there a sigmoid below 2**-126 is zero
    np.testing.assert_allclose(got, exact(x.astype("f8")), 3e-5 if "gelu" in name else 1e-6, least)


@pytest.mark.parametrize("target", ON_GPUS)
@pytest.mark.parametrize("dtype", ["f4", bf16])
@pytest.mark.parametrize("hiding", ["booleans", "floats", "causal"])
def test_hidden_keys_and_values_do_not_count(emulate, target, dtype, hiding):
    emulate(target)
    q, k, v = (random((1, 1, 70, 40), dtype, seed) for seed in range(3))
    shown = np.tri(70, dtype=bool) if hiding == "causal" else np.random.default_rng(0).random((70, 70)) < 0.5
    shown[5] &= hiding == "causal"
    mask = {"booleans": shown, "floats": np.where(shown, 0, -np.inf).astype("f4"), "causal": None}[hiding]
    expected = result(nn.attention, q, k, v, mask, causal=mask is None).astype("f4")[0, 0]
    v[0, 0, 20, 3], v[0, 0, 41, 39], v[0, 0, 66], k[0, 0, 60] = np.inf, -np.inf, np.nan, np.nan
    expected[shown[:, 20], 3], expected[shown[:, 41], 39] = np.inf, -np.inf
    expected[shown[:, 66] | shown[:, 60]] = np.nan
    got = result(nn.attention, q, k, v, mask, causal=mask is None).astype("f4")[0, 0]
    np.testing.assert_allclose(got, expected, 2**-7, 1e-5 if dtype == "f4" else 2**-9)  # weights round to 16 bits


def test_one_query_beside_a_masked_nan():
    q, k, v = np.zeros((1, 1, 1, 1), "f4"), np.zeros((1, 1, 2, 1), "f4"), np.float32([[[[5], [np.nan]]]])
    assert [result(nn.attention, q, k, v, np.array([first, False])).item() for first in (True, False)] == [5, 0]


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("rows", [1, 2, 40])
def test_an_infinity_times_quantised_weights(rows, bits):
    a, weights = np.ones((rows, 256), "f4"), xt.quantize(xt.asarray(np.float32([[7, -7]]).repeat(256, 0)), bits)
    a[0, 130] = np.inf
    got = xt.asnumpy(xt.gemm(xt.asarray(a), weights))
    np.testing.assert_allclose(got, [[np.inf, -np.inf], *[[1792, -1792]] * (rows - 1)], 1e-5)


@pytest.mark.parametrize("prepare", [xt.pack, lambda w: xt.quantize(w, 8, 32)], ids=["packed", "quantised"])
def test_an_mlp_takes_prepared_weights(prepare):
    x, w1, w2 = (xt.asarray(random(shape, "f4")) for shape in ((5, 64), (64, 96), (96, 8)))
    first, second = prepare(w1), prepare(w2)
    expected = np.maximum(xt.asnumpy(x) @ xt.asnumpy(first), 0) @ xt.asnumpy(second)
    np.testing.assert_allclose(xt.asnumpy(nn.mlp(x, first, second)), expected, 1e-4, 1e-3)
    with pytest.raises(TypeError, match=r"pass xt.asarray\(x\)"):
        nn.softmax(first)
    assert nn.softmax(xt.asarray(first)).shape == (64, 96)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("causal", lambda x, flag: nn.attention(*[x[None, None]] * 3, causal=flag)),
        ("return_stats", lambda x, flag: nn.layer_norm(x, return_stats=flag)),
        ("subok", lambda x, flag: xt.matmul(x, x, subok=flag)),
        ("progress", lambda x, flag: xt.autotune(x, x, progress=flag)),
        ("jit", lambda x, flag: xt.tensor.PlanPreference(jit=flag)),
        ("cache", lambda x, flag: xt.tensor.PlanPreference(cache=flag)),
        ("skip_check", lambda x, flag: xt.layout.make_left_pad_transform(4, 1, flag)),
        ("do_pads", lambda x, flag: xt.layout.pad_tensor_view(xt.layout.make_tensor_view(x), (3, 3), (flag, True))),
        ("vnni", lambda x, flag: xt.hardware.load_message(2, 16, vnni=flag)),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_flag_takes_only_true_and_false(name, call):
    for flag in "bottom_right", "False", 2, [False]:
        with pytest.raises(TypeError, match=f"{name} is .*; use True or False"):
            call(xt.asarray(np.ones((4, 4), "f4")), flag)
