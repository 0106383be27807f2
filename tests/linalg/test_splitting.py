"""float32 products from bfloat16 parts: as accurate as native ones, and the same where parts will not do."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Guarded, assert_product, bf16, random, wide

import xetile as xt
from xetile import epilogue as ep

SLOW = pytest.mark.slow


def product(a, b, precision="split", **options):
    return xt.asnumpy(xt.gemm(xt.asarray(a), xt.asarray(b), precision=precision, **options))


def error(a, b, precision):
    """The worst element's, in units of `eps * (|a| @ |b|)`."""
    return (abs(product(a, b, precision) - wide(a) @ wide(b)) / (abs(wide(a)) @ abs(wide(b)))).max() * 2.0**23


def samples(k, side=48):
    a, b, c, d = np.random.default_rng(k).standard_normal((4, side, k))
    units = 10 ** np.linspace(-5, 5, k)
    yield "normal", a, b
    yield "positive", abs(a), abs(b)
    yield "widely scaled", a * np.exp(2 * c), b * np.exp(2 * d)
    yield "graded", a * units, b / units
    yield "cancelling", a + 100, (b + 100) * (-1) ** np.arange(k)


@pytest.mark.parametrize("k", [500, pytest.param(8192, marks=SLOW), pytest.param(1_000_000, marks=SLOW)])
def test_the_error_is_at_most_twice_the_native_one(k):
    worst = {"split": {}, "native": {}}
    for name, a, b in samples(k, 48 if k < 10_000 else 12):
        for precision, errors in worst.items():
            errors[name] = error(a.astype("f4"), b.T.astype("f4", "C"), precision)
    assert max(worst["split"].values()) <= 2 * max(worst["native"].values()), worst


def test_the_cheaper_precisions_keep_16_and_8_bits():
    a, b = random((40, 300), "f4"), random((300, 50), "f4", 1)
    assert error(a, b, "split") < 4 < error(a, b, "bf16x2") < 2**8 < error(a, b, "bf16")
    assert_product(product(a, b, "bf16"), a.astype(bf16), b.astype(bf16))


@pytest.mark.parametrize(
    ("target", "shape", "layouts", "tune"),
    [
        ("cpu", (150, 200, 333), "CCC", None),
        pytest.param("cpu", (300, 70, 1000), "FFF", {"global_kslicing_ratio": 3}, marks=SLOW),
        pytest.param("cpu", (3, 200, 129), "sFC", None, marks=SLOW),
        pytest.param("cpu", (200, 1, 700), "cCC", None, marks=SLOW),
        pytest.param("pvc", (40, 70, 200), "CCC", None, marks=SLOW),
        pytest.param("bmg", (70, 40, 300), "FFC", {"global_kslicing_ratio": 2}, marks=SLOW),
        pytest.param("dg2", (40, 33, 130), "CFC", None, marks=SLOW),
        pytest.param("mtl", (20, 33, 40), "CCC", None, marks=SLOW),
    ],
    ids=str,
)
def test_layouts_and_slices(emulate, target, shape, layouts, tune):
    emulate(target)
    m, n, k = shape
    hosts = random((m, k), "f4"), random((k, n), "f4", 1), random((m, n), "f4")
    a, b, out = map(Guarded, hosts, layouts)
    xt.gemm(a.array, b.array, out=out.array, precision="split", tune=tune)
    assert_product(out.read(), *hosts[:2])


@pytest.mark.parametrize(
    ("target", "layouts"),
    [("cpu", "CCC"), *(pytest.param(*x, marks=SLOW) for x in [("cpu", "FsF"), ("pvc", "CFC"), ("dg2", "CCF")])],
)
def test_complex_products(emulate, target, layouts):
    emulate(target)
    hosts = random((37, 70), "c8"), random((70, 45), "c8", 1), random((37, 45), "c8", 2)
    a, b, out = map(Guarded, hosts, layouts)
    xt.gemm(a.array, b.array, out.array, 1j, 2, out=out.array, precision="split")
    np.testing.assert_allclose(out.read(), 1j * wide(hosts[0]) @ wide(hosts[1]) + 2 * hosts[2], atol=3e-5)
    real = hosts[1].real.copy()
    assert_product(product(hosts[0], real), hosts[0], real)


@SLOW
@settings(max_examples=10)
@given(*[st.integers(1, 300)] * 3)
def test_batches_and_epilogues(m, n, k):
    a, b, bias = random((2, 1, m, k), "f4"), random((3, k, n), "f4", 1), random(n, "f4", 2)
    got = product(a, b, alpha=2, epilogue=[ep.bias(xt.asarray(bias)), ep.relu()])
    np.testing.assert_allclose(got, np.maximum(2 * wide(a) @ wide(b) + bias, 0), atol=2e-6 * k)


def test_permutations_and_integers_stay_exact():
    x, order = random((150, 150), "f4"), np.random.default_rng(0).permutation(150)
    np.testing.assert_array_equal(product(x, np.eye(150, dtype="f4")[:, order].copy()), x[:, order])
    a, b = (np.rint(random((150, 150), "f4", seed).clip(-1, 1) * 300) for seed in (0, 1))
    np.testing.assert_array_equal(product(a, b), wide(a) @ wide(b))


@pytest.mark.parametrize("odd", [np.inf, np.nan, 1e-42, 3.4e38, 1e-30])
def test_what_parts_cannot_stand_for_comes_out_as_it_does_natively(odd):
    for place in range(2):
        pair = random((150, 150), "f4"), random((150, 150), "f4", 1)
        clean = product(*pair)
        pair[place][-1, -1], before = odd, pair[place][-1, -1]
        native = product(*pair, "native")
        np.testing.assert_array_equal(product(*pair), native)
        pair[place][-1, -1] = before
        assert (product(*pair) == clean).all() and (clean != product(*pair, "native")).any()


def test_a_plan_tells_of_it_and_its_tune_gives_the_same_bits():
    a, b = xt.asarray(random((150, 150), "f4")), xt.asarray(random((150, 150), "f4", 1))
    plan = xt.plan_gemm(a, b, precision="split")
    assert "6 products of bfloat16 parts" in str(plan) and "splitting" not in str(xt.plan_gemm(a, b))
    np.testing.assert_array_equal(xt.asnumpy(plan(a, b)), xt.asnumpy(xt.gemm(a, b, precision="split", tune=plan.tune)))


@pytest.mark.parametrize(
    ("dtype", "tune", "words"),
    [
        ("f8", None, "splits float32"),
        (bf16, None, "splits float32"),
        ("f4", {"dispatch_policy": "stream_k"}, "stream-K"),
        ("f4", {"wg_tile_k": 48}, "wg_tile_k"),
        ("f4", {"data_type_a": "tf32"}, "neither tf32"),
    ],
)
def test_refusals(dtype, tune, words):
    with pytest.raises(ValueError, match=words):
        product(*[random((8, 8), dtype)] * 2, tune=tune)
