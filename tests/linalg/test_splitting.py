"""Split products: as accurate as native ones, and the same where parts or residues will not do."""

import copy
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Guarded, assert_product, bf16, random, wide

import xetile as xt
from xetile import epilogue as ep
from xetile.linalg.planning.splitting import blocks

SLOW = pytest.mark.slow


def product(a, b, precision="split", **options):
    return xt.asnumpy(xt.gemm(xt.asarray(a), xt.asarray(b), precision=precision, **options))


def error(a, b, precision):
    """The worst element's, in units of `eps * (|a| @ |b|)`."""
    wider = np.result_type(a, np.longdouble) if np.finfo(a.dtype).bits == 64 else wide(a).dtype
    errors = abs(product(a, b, precision) - a.astype(wider) @ b.astype(wider))
    return float((errors / (abs(wide(a)) @ abs(wide(b)))).max() / np.finfo(a.dtype).eps)


def samples(k, side=48):
    a, b, c, d = np.random.default_rng(k).standard_normal((4, side, k))
    units = 10 ** np.linspace(-5, 5, k)
    yield "normal", a, b
    yield "positive", abs(a), abs(b)
    yield "widely scaled", a * np.exp(2 * c), b * np.exp(2 * d)
    yield "graded", a * units, b / units
    yield "cancelling", a + 100, (b + 100) * (-1) ** np.arange(k)


@pytest.mark.parametrize("k", [500, pytest.param(8192, marks=SLOW), pytest.param(1_000_000, marks=SLOW)])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_the_error_is_at_most_twice_the_native_one(dtype, k):
    worst = {"split": {}, "native": {}}
    for name, a, b in samples(k, 48 if k < 10_000 else 12):
        for precision, errors in worst.items():
            errors[name] = error(a.astype(dtype), b.T.astype(dtype, "C"), precision)
    assert max(worst["split"].values()) <= 2 * max(worst["native"].values()), worst


@pytest.mark.parametrize(
    ("target", "dtype", "shape", "layouts"),
    [
        ("cpu", "f8", (50, 70, 333), "CCC"),
        pytest.param("cpu", "f8", (3, 130, 17000), "FsF", marks=SLOW),
        pytest.param("cpu", "c16", (37, 45, 70), "CFC", marks=SLOW),
        pytest.param("pvc", "f8", (12, 20, 140), "CCC", marks=SLOW),
        pytest.param("bmg", "c16", (9, 10, 40), "FCC", marks=SLOW),
    ],
    ids=str,
)
def test_residues_give_nearly_the_rounded_product(emulate, target, dtype, shape, layouts):
    """A native product is off in most elements, so this also shows that the device has not fallen back."""
    emulate(target)
    m, n, k = shape
    hosts = random((m, k), dtype), random((k, n), dtype, 1), random((m, n), dtype)
    hosts[0][m // 2] = hosts[1][:, 0] = 0
    a, b, out = map(Guarded, hosts, layouts)
    xt.gemm(a.array, b.array, out=out.array, precision="split")
    exact, got = hosts[0].astype(np.result_type(dtype, np.longdouble)) @ hosts[1], out.read()
    assert (abs(got - exact) <= 2.0**-53 * abs(hosts[0]) @ abs(hosts[1])).all()
    assert (got == exact.astype(dtype)).mean() > (0.9 if k < 1000 else 0.5)


@SLOW
@settings(max_examples=20)
@given(st.integers(0, 2**32), st.floats(0, 3), st.floats(0, 0.9), st.integers(-300, 300))
def test_no_data_makes_residues_worse_than_the_native_loop(seed, spread, zeros, exponent):
    rng = np.random.default_rng(seed)
    a, b = rng.standard_normal((2, 70, 70)) * np.exp(spread * rng.standard_normal((2, 70, 70)))
    a = np.ldexp(a * (rng.random(a.shape) > zeros), exponent)
    got, exact = product(a, b), a.astype(np.longdouble) @ b
    assert (got == product(a, b, "native")).all() or (abs(got - exact) <= 1.25 * 2.0**-52 * abs(a) @ abs(b)).all()


def test_residues_are_exact_where_the_sums_are_as_large_as_they_can_be():
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (20, 256))
    for size in 1, 1.2, 1.37, 1.4, 1.7, 1.99:
        x = signs * np.float16(size)
        np.testing.assert_array_equal(product(x, np.hstack([x.T, -x.T])), x @ np.hstack([x.T, -x.T]))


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
@given(st.sampled_from(["f4", "f8"]), *[st.integers(1, 300)] * 3)
def test_batches_and_epilogues(dtype, m, n, k):
    a, b, bias = random((2, 1, m, k), dtype), random((3, k, n), dtype, 1), random(n, dtype, 2)
    got = product(a, b, alpha=2, epilogue=[ep.bias(xt.asarray(bias)), ep.relu()])
    np.testing.assert_allclose(got, np.maximum(2 * wide(a) @ wide(b) + bias, 0), atol=16 * np.finfo(dtype).eps * k)


@pytest.mark.parametrize(("dtype", "largest"), [("f4", 300), ("f8", 7_000_000)])
def test_permutations_and_integers_stay_exact(dtype, largest):
    x, order = random((150, 150), dtype), np.random.default_rng(0).permutation(150)
    np.testing.assert_array_equal(product(x, np.eye(150, dtype=dtype)[:, order].copy()), x[:, order])
    a, b = (np.rint(random((150, 150), dtype, seed).clip(-1, 1) * largest) for seed in (0, 1))
    np.testing.assert_array_equal(product(a, b), a.astype("i8") @ b.astype("i8"))


@pytest.mark.parametrize(
    ("dtype", "odd"),
    [
        *(("f4", x) for x in (np.inf, np.nan, 1e-42, 3.4e38, 1e-30)),
        *(("f8", x) for x in (-np.inf, np.nan, 1e-320, 1.7e308, 1e20)),
    ],
)
def test_what_cannot_be_split_comes_out_as_it_does_natively(dtype, odd):
    for place in range(2):
        pair = random((150, 150), dtype), random((150, 150), dtype, 1)
        clean = product(*pair)
        pair[place][-1, -1], before = odd, pair[place][-1, -1]
        native = product(*pair, "native")
        np.testing.assert_array_equal(product(*pair), native)
        pair[place][-1, -1] = before
        assert (product(*pair) == clean).all() and (clean != product(*pair, "native")).any()


@pytest.mark.parametrize(("dtype", "way"), [("f4", "6 products of bfloat16 parts"), ("f8", "16 products of int8")])
def test_a_plan_tells_of_it_and_its_tune_gives_the_same_bits(dtype, way):
    a, b = xt.asarray(random((150, 150), dtype)), xt.asarray(random((150, 150), dtype, 1))
    plan = xt.plan_gemm(a, b, precision="split")
    assert way in str(plan) and "none, as precision='native'" in str(xt.plan_gemm(a, b, precision="native"))
    np.testing.assert_array_equal(xt.asnumpy(plan(a, b)), xt.asnumpy(xt.gemm(a, b, tune=plan.tune)))


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        ("f4", (1, 130, 140, 1500)),
        ("f8", (1, 257, 300, 200)),
        *(pytest.param(*x, marks=SLOW) for x in [("f4", (5, 700, 9, 20)), ("c8", (1, 260, 129, 600))]),
        *(pytest.param(*x, marks=SLOW) for x in [("f8", (3, 20, 30, 900)), ("c16", (1, 200, 400, 50))]),
    ],
    ids=str,
)
def test_blocks_keep_the_temporaries_within_the_arrays_own_size(monkeypatch, dtype, shape):
    """The result is also `c`, so a block that goes native must find its own part unchanged."""
    monkeypatch.setattr(blocks, "LEAST_ROOM", 1 << 19)
    count, m, n, k = shape
    a, b, c = (random((count, *sides), dtype, seed) for seed, sides in enumerate([(m, k), (k, n), (m, n)]))
    a[-1, -1, -1] = 1e-300 if np.finfo(dtype).bits == 64 else 1e-30
    x, y, out = (xt.asarray(z.copy()) for z in (a, b, c))
    program = xt.gemm.program(x, y, out, out=out, precision="split")
    assert sum(x.view.nbytes for x in program.allocations) <= max(1 << 19, a.nbytes + b.nbytes + c.nbytes)
    assert "blocks in turn" in str(xt.plan_gemm(x, y, precision="split"))
    xt.gemm(x, y, out, 1, 2, out=out, precision="split")
    terms = k * (2 if a.dtype.kind == "c" else 1)
    np.testing.assert_allclose(xt.asnumpy(out), wide(a) @ wide(b) + 2 * c, atol=np.finfo(dtype).eps * terms)


@pytest.mark.parametrize("dtype", ["f4", pytest.param("f8", marks=SLOW)])
def test_packed_weights(dtype, launches):
    a, w = random((2, 40, 300), dtype), random((300, 50), dtype, 1)
    plain, x = product(a, w), xt.asarray(a)
    for precision in ("native", "split") if dtype == "f4" else ("native",):
        packed = xt.pack(xt.asarray(w), precision=precision)
        launches()
        np.testing.assert_allclose(xt.asnumpy(xt.gemm(x, packed, precision="split")), plain, atol=1e-5)
        assert precision == "native" or launches() == 4  # the flag, the parts of A, and the two products
        np.testing.assert_array_equal(xt.asnumpy(pickle.loads(pickle.dumps(packed)).unpack()), w)


def test_a_packed_weight_remembers_that_it_cannot_be_split():
    a, w = xt.asarray(random((40, 300), "f4")), random((300, 50), "f4", 1)
    w[7, 7] = np.inf
    packed = copy.deepcopy(xt.pack(xt.asarray(w), precision="split"))
    got, native = (xt.asnumpy(xt.gemm(a, packed, precision=x)) for x in ("split", "native"))
    np.testing.assert_array_equal(got, native)


@pytest.mark.parametrize("dtype", ["f4", *(pytest.param(x, marks=SLOW) for x in ("f8", "c8"))])
def test_a_split_gram_matrix_is_exactly_symmetric(monkeypatch, dtype):
    monkeypatch.setattr(blocks, "LEAST_ROOM", 1 << 19)
    x = xt.asarray(host := random((900, 150), dtype))
    got = xt.asnumpy(xt.matmul(x.T, x, precision="split"))
    assert_product(got, host.T, host)
    np.testing.assert_array_equal(got, got.T)


@pytest.mark.parametrize("dtype", ["f4", pytest.param("f8", marks=SLOW)])
def test_contractions_and_convolution(dtype):
    a, b = random((7, 20, 9, 11), dtype), random((11, 30, 20), dtype, 1)
    images, filters = random((2, 9, 8, 20), dtype), random((24, 3, 3, 20), dtype, 1)
    windows = np.lib.stride_tricks.sliding_window_view(wide(images), (3, 3), (1, 2))
    calls = [
        (lambda x, y, **o: xt.einsum("akbl,lnk->bna", x, y, **o), a, b, np.einsum("akbl,lnk->bna", wide(a), wide(b))),
        (lambda x, y, **o: xt.tensordot(x, y, 1, **o), a, b, np.tensordot(wide(a), wide(b), 1)),
        (xt.nn.conv2d, images, filters, np.einsum("nhwcrs,krsc->nhwk", windows, wide(filters))),
    ]
    for call, x, y, expected in calls:
        split, native = (xt.asnumpy(call(xt.asarray(x), xt.asarray(y), precision=p)) for p in ("split", "native"))
        np.testing.assert_allclose(split, expected, atol=300 * np.finfo(dtype).eps)
        assert (split != native).any()


@pytest.mark.parametrize(
    ("dtype", "tune", "words"),
    [
        (bf16, None, "cannot split this product, as it is bfloat16"),
        ("f4", {"precision": "native"}, "the call's is 'split'"),
        ("f4", {"dispatch_policy": "stream_k"}, "stream-K"),
        ("f4", {"wg_tile_k": 48}, "wg_tile_k"),
        ("f4", {"data_type_a": "tf32"}, "uses tf32"),
    ],
)
def test_refusals(dtype, tune, words):
    with pytest.raises(ValueError, match=words):
        product(*[random((8, 8), dtype)] * 2, tune=tune)
