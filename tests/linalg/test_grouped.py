"""`grouped_gemm` against a loop of NumPy's products."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sample_kernels import clean_reports
from support import GPUS, Guarded, assert_product, assert_quantised_product, bf16, random, wide

import xetile as xt
from xetile import epilogue as ep
from xetile.group.groups import FEW_GROUPS

SIZES = [5, 0, 70, 1, 0, 33]


def spans(sizes, rows):
    ends = np.minimum(np.cumsum(np.clip(np.array(sizes, object), 0, rows)), rows)
    return [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]


def check(sizes, m, n=72, k=64, dtype="f4", layouts="CCC", store=None, kind="i4", **options):
    a, b = random((m, k), dtype), random((len(sizes), k, n), dtype, 1)
    out = Guarded(random((m, n), "i4" if dtype == "i1" else dtype), layouts[2])
    weights = Guarded(b, layouts[1]).array
    if store:
        b = xt.asnumpy(weights := store(weights))
    xt.grouped_gemm(Guarded(a, layouts[0]).array, weights, xt.asarray(np.array(sizes, kind)), out=out.array, **options)
    got, parts = out.read(), spans(sizes, m)
    for rows, matrix in zip(parts, b, strict=True):
        (assert_quantised_product if store else assert_product)(got[rows], a[rows], matrix)
    assert not got[parts[-1].stop :].astype(bool).any()


@pytest.mark.parametrize(
    ("dtype", "layouts"), [("f4", "CCC"), (bf16, "CCC"), (bf16, "CFC"), ("f2", "FcF"), ("i1", "CFC"), ("c8", "CCF")]
)
def test_types_and_layouts(dtype, layouts):
    check(SIZES, 130, dtype=dtype, layouts=layouts)


@pytest.mark.parametrize(
    "tune",
    [
        {"global_kslicing_ratio": 3},
        {"dispatch_policy": "stream_k"},
        {"group_swizzle_policy": xt.tuning.SnakeSwizzle(2)},
    ],
    ids=str,
)
def test_dispatch_policies(tune):
    check(SIZES, 130, k=320, dtype=bf16, tune=tune)


@pytest.mark.parametrize("store", [xt.pack, lambda w: xt.quantize(w, 4, 32, False)], ids=["packed", "int4"])
@pytest.mark.parametrize("sizes", [SIZES, [1, 0, 2, 1]])
def test_weights(store, sizes):
    check(sizes, sum(sizes) + 1, store=store)


@settings(max_examples=25)
@given(
    st.lists(st.integers(-3, 9) | st.sampled_from([0, 40, 2**31 - 1, 2**63 - 1, -(2**63)]), min_size=150, max_size=150)
)
def test_no_sizes_reach_outside(sizes):
    check(sizes, 300, n=24, k=16, dtype=bf16, kind="i8")


def check_many(sizes, m, **options):
    """Group g's matrix is g + 1 times the first, and all sums are exact."""
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-2, 3, shape).astype("f4") for shape in ((m, 16), (16, 24)))
    factors, exact = np.arange(1, len(sizes) + 1, dtype="f4"), np.zeros((m, 24), "f4")
    for rows, factor in zip(spans(sizes, m), factors, strict=True):
        exact[rows] = a[rows] @ b * factor
    out, weights = Guarded(exact + 1), xt.asarray(factors[:, None, None] * b)
    xt.grouped_gemm(xt.asarray(a), weights, xt.asarray(np.repeat(sizes, 2))[::2], out=out.array, **options)
    np.testing.assert_array_equal(out.read(), exact)


@pytest.mark.parametrize("m", [1, 300, 2500, 9000])
@pytest.mark.parametrize("count", [FEW_GROUPS, FEW_GROUPS + 1, 1500])
def test_many_groups(count, m):
    for seed, choices in enumerate(
        [[2], [0] * 9 + [1], [-5, 0, 0, 1, 3, 12, 13], [0] * 99 + [700], [1] * 400 + [2**62]]
    ):
        check_many(np.random.default_rng(seed).choice(choices, count), m)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["pvc", "dg2"])
def test_many_groups_on_xe(emulate, target):
    emulate(target)
    check_many(np.random.default_rng(0).choice([0] * 20 + [1, 19], FEW_GROUPS + 9), 700)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["pvc", "dg2"])
def test_intels_compiler_gives_clean_code_for_many_groups(ocloc, target):
    a, b, sizes = np.empty((8192, 512), bf16), np.empty((1024, 512, 256), bf16), np.empty(1024, "i8")
    assert len(clean_reports(target, lambda: xt.grouped_gemm(a, b, sizes))) == 2


def test_no_block_adds_up_the_sizes_of_very_many_groups():
    """If each did, this would take about an hour."""
    count = 1_000_000
    a, b = xt.asarray(np.ones((2 * count, 1), "f4")), xt.asarray(np.arange(count, dtype="f4").reshape(-1, 1, 1))
    got = xt.asnumpy(xt.grouped_gemm(a, b, xt.asarray(np.full(count, 2, "i4"))))
    np.testing.assert_array_equal(got[:, 0], np.arange(count).repeat(2))


def test_a_layer_of_many_experts():
    count = FEW_GROUPS + 1
    x, w = random((count, 8), "f4"), random((count, 8, 8), "f4", 1)
    hidden = np.einsum("gi,gij->gj", wide(x), w)
    got = xt.nn.mlp(xt.asarray(x), *[xt.asarray(w)] * 2, w3=xt.asarray(w), group_sizes=[1] * count)
    exact = np.einsum("gi,gij->gj", np.maximum(hidden, 0) * hidden, w)
    np.testing.assert_allclose(xt.asnumpy(got), exact, atol=1e-3)


@pytest.mark.sycl
def test_sizes_on_the_host_are_checked():
    with pytest.raises(ValueError, match="group_sizes adds up to 5"):
        xt.grouped_gemm(np.ones((4, 3), "f4"), np.ones((2, 3, 2), "f4"), np.array([3, 2], "u1"))


def test_new_sizes_take_one_launch_and_no_new_kernel(monkeypatch):
    a, b = xt.asarray(random((40, 16), "f4")), xt.asarray(random((3, 16, 8), "f4"))
    sizes = [xt.asarray(np.array(x, "i4")) for x in ([10, 20, 10], [0, 40, 0])]
    xt.grouped_gemm(a, b, sizes[0])
    monkeypatch.setattr("xetile.core.public.Planner", None)
    device = xt.core.adoption.adopt(a, "a").device
    before, result = device.launches, xt.grouped_gemm(a, b, sizes[1])
    assert device.launches == before + 1
    assert_product(xt.asnumpy(result), xt.asnumpy(a), xt.asnumpy(b)[1])


def test_each_group_has_its_own_bias_and_the_rest_stays_zero():
    a, b, bias, other = (random(shape, "f4") for shape in ((30, 16), (2, 16, 40), (2, 1, 40), (30, 40)))
    a[25:] = np.nan
    chain = [ep.bias(xt.asarray(bias)), ep.relu(), ep.residual(xt.asarray(other))]
    exact = np.zeros((30, 40))
    for g, rows in enumerate(spans([7, 18], 30)):
        exact[rows] = np.maximum(wide(a[rows]) @ b[g] + bias[g], 0) + other[rows]
    np.testing.assert_allclose(
        xt.asnumpy(xt.grouped_gemm(xt.asarray(a), xt.asarray(b), [7, 18], chain)), exact, atol=1e-4
    )


@pytest.mark.parametrize(("m", "n", "k"), [(0, 4, 4), (4, 0, 4), (4, 4, 0)])
def test_empty_sides(m, n, k):
    result = xt.grouped_gemm(xt.zeros((m, k)), xt.zeros((2, k, n)), [1, 2])
    np.testing.assert_array_equal(xt.asnumpy(result), np.zeros((m, n), "f4"), strict=True)


@pytest.mark.parametrize(
    ("a", "b", "sizes", "error", "message"),
    [
        ((4, 3), (3, 2), [4], ValueError, r"b \(3, 2\); give"),
        ((4, 3), (2, 5, 2), [2, 2], ValueError, "3 columns"),
        ((4, 3), (2, 3, 2), [4], ValueError, "group_sizes has shape"),
        ((4, 3), (2, 3, 2), [4, -1], ValueError, "group_sizes has -1"),
        ((4, 3), (2, 3, 2), [2**63 - 1] * 2, ValueError, "but there are 4 rows"),
        ((4, 3), (2, 3, 2), [3, 2], ValueError, "adds up to 5, but there are 4 rows"),
        ((4, 3), (2, 3, 2), None, TypeError, "group_sizes is a NoneType"),
        ((4, 3), (2, 3, 2), (2,), ValueError, "group_sizes"),
    ],
)
def test_mistakes(a, b, sizes, error, message):
    with pytest.raises(error, match=message):
        xt.grouped_gemm(xt.zeros(a), xt.zeros(b), sizes)


def test_sizes_are_integers():
    with pytest.raises(TypeError, match="group_sizes is float32"):
        xt.grouped_gemm(xt.zeros((4, 3)), xt.zeros((2, 3, 2)), xt.zeros(2))


@pytest.mark.slow
@pytest.mark.parametrize("target", GPUS)
@pytest.mark.parametrize(("layouts", "store"), [("CCC", None), ("FCF", None), ("CCC", lambda w: xt.quantize(w, 4, 32))])
def test_on_xe(emulate, target, layouts, store):
    emulate(target)
    check(SIZES, 130, dtype=bf16, layouts=layouts, store=store)
