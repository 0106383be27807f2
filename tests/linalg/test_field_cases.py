"""Kinds of fault that users have reported in other GEMM libraries, on the CPU and on emulated GPUs."""

import numpy as np
import pytest
from support import Guarded, assert_product, bf16, random, xp

import xetile as xt

A = [[1, 2], [3, 4]]


def on(*gpus):
    """The CPU with and without its kernel for tiny products, and these GPUs."""
    targets = ["cpu", "cpu, own kernels", *(pytest.param(name, marks=pytest.mark.slow) for name in gpus)]
    return pytest.mark.parametrize("target", targets, indirect=True)


@pytest.fixture
def target(request, emulate, monkeypatch):
    emulate(request.param.partition(",")[0])
    if request.param == "cpu, own kernels":
        for module in "kernels", "pointwise":
            monkeypatch.setattr(f"xetile.linalg.planning.{module}.is_universal", lambda *_: False)
        for module in "linalg.execution", "tensor.einsum.launches":
            monkeypatch.setattr(f"xetile.{module}.tuning_stamp", lambda: request.param)
    return request.param


def ar(count, dtype="f4"):
    return xp.arange(count, dtype=dtype)


def ones(*shape, dtype="f4"):
    return xt.asarray(np.ones(shape, dtype))


def values(x):
    return xt.asnumpy(x).tolist()


def rows(sums, width):
    return [[x] * width for x in sums]


@on("pvc")
def test_f_ordered_out(target):
    b = ar(4).reshape(2, 2)
    assert values(xt.matmul(b, b, xp.empty((2, 2), dtype="f4", order="F"))) == [[2, 3], [6, 11]]


@on("pvc")
def test_stack_times_vector(target):
    assert values(xt.matmul(ones(2, 1, 2), ones(2))) == [[2], [2]]


@on("pvc", "dg2")
def test_integers_do_not_pass_through_floats(target):
    a = xt.asarray([[94906267, 0], [0, 1]], "i8")
    assert values(xt.matmul(a, a.T)) == [[9007199515875289, 0], [0, 1]]


@on("pvc", "dg2")
def test_unaligned_base(target):
    assert values(xt.matmul(ar(7)[1:].reshape(2, 3), ones(3, 2))) == [[6, 6], [15, 15]]


@on("pvc", "mtl")
def test_matrix_smaller_than_a_tile(target):
    assert values(xt.matmul(ar(25).reshape(5, 5), ones(5, 5))) == rows([10, 35, 60, 85, 110], 5)
    assert values(xt.matmul(ones(3, 7, dtype=bf16), ones(7, 5, dtype=bf16))) == rows([7] * 3, 5)


@on("dg2")
def test_device_without_doubles(target):
    a = xt.asarray(A, "f4")
    assert values(xt.gemm(a, a, alpha=0.5)) == [[3.5, 5], [7.5, 11]]
    if target == "dg2":
        for wide in "f8", "c16":
            with pytest.raises(TypeError, match="x2 needs float64, but dg2 lacks the fp64 feature"):
                xt.matmul(a, a.astype(wide))


@on("bmg")
def test_odd_pitch(target):
    assert values(xt.matmul(ar(119).reshape(7, 17), ones(17, 16))) == rows(range(136, 1871, 289), 16)


@on("pvc", "dg2")
def test_stride_0(target):
    a = xp.broadcast_to(ar(32, "f2"), (16, 32))
    assert values(xt.matmul(a, ones(32, 16, dtype="f2"))) == rows([496] * 16, 16)


@on("pvc")
def test_small_m(target):
    b = ones(512, 4096, dtype="f2")
    for m in 4, 1:
        plan = xt.plan_gemm(a := ones(m, 512, dtype="f2"), b)
        assert plan.tune["sg_tile_shape"][0] <= 8
        assert (xt.asnumpy(plan(a, b)) == 512).all()


@on("pvc")
def test_addend(target):
    a, p = xt.asarray(A, "f4"), ones(2, 2)
    assert values(xt.gemm(a, a, p, beta=2)) == [[9, 12], [17, 24]]
    assert values(p) == [[1, 1], [1, 1]]
    xt.gemm(a, ones(2, 1), y := p[:, :1], out=y)
    assert values(p) == [[4, 1], [8, 1]]


@on("pvc")
def test_nan_in_an_unused_addend(target):
    a, c, out = xt.asarray(A, "f4"), *xp.full((2, 2, 2), np.nan, dtype="f4")
    assert values(xt.gemm(a, a, c, beta=0, out=out)) == [[7, 10], [15, 22]]
    assert values(xt.gemm(a, a, c, beta=0, out=c)) == [[7, 10], [15, 22]]


@on()
def test_order_of_scale_and_addend(target):
    a, v = xt.asarray(A, "f4"), xt.asarray([2, 4], "f4")
    assert values(xt.gemm(a, a, v, alpha=0.5, beta=0.5)) == [[4.5, 7], [8.5, 13]]
    assert values(xt.gemm(a, a, v, alpha=0.5)) == [[5.5, 9], [9.5, 15]]


@on("pvc")
def test_zero_stride_on_an_axis_of_extent_1(target):
    assert values(xt.matmul(ar(3)[None, :], ar(6).reshape(2, 3).T)) == [[5, 14]]


@pytest.mark.parametrize("target", ["cpu", pytest.param("pvc", marks=pytest.mark.slow)], indirect=True)
@pytest.mark.parametrize("policy", ["default", "kslicing", "stream_k"])
def test_results_do_not_vary_between_runs(target, policy):
    m, n, k = (65, 4096, 1024) if target == "cpu" else (17, 64, 512)
    a, b = random((m, k), "f4"), random((k, n), "f4", 1)
    tune = {"dispatch_policy": policy} | ({"global_kslicing_ratio": 4} if policy == "kslicing" else {})
    x, y = xt.asarray(a), xt.asarray(b)
    results = [xt.gemm(x, y, tune=tune) for _ in range(20)]
    assert len({xt.asnumpy(result).tobytes() for result in results}) == 1
    assert_product(xt.asnumpy(results[0]), a, b)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["pvc", "dg2"], indirect=True)
@pytest.mark.parametrize(("left", "right"), ["FF", "??", "bB", "be", "fF"])
def test_other_types_on_xe(target, left, right):
    a, b = random((9, 21), left), random((21, 19), right, 1)
    got = xt.asnumpy(xt.matmul(Guarded(a).array, Guarded(b, "f").array))
    assert got.dtype == np.promote_types(left, right)
    assert_product(got, a, b)


def check_nan_and_infinity(dtype, m, n, k, layouts):
    """The operands lie among NaNs, and the special values sit at the edges, beside the padding."""
    a, b = (np.random.default_rng(seed).integers(-2, 3, x).astype(dtype) for seed, x in enumerate([(m, k), (k, n)]))
    a[-1, -1], b[-1, -1], b[0, 0], b[k // 2, 1] = np.inf, -np.inf, np.inf, np.nan
    x, y, out = map(Guarded, (a, b, np.zeros((m, n), dtype)), layouts)
    xt.matmul(x.array, y.array, out.array)
    wide = "c16" if a.dtype.kind == "c" else "f8"
    with np.errstate(invalid="ignore"):
        got, expected = out.read().astype(wide), (a.astype(wide)[:, :, None] * b.astype(wide)).sum(axis=1)
    assert np.isnan(expected).any() and np.isfinite(expected).any()
    np.testing.assert_array_equal(got.real, expected.real)
    np.testing.assert_array_equal(got.imag, expected.imag)


@pytest.mark.parametrize("dtype", ["f4", "f2", bf16, "c8"], ids=str)
@pytest.mark.parametrize("sizes", [(5, 7, 9), (2, 301, 67), (61, 67, 71)], ids=str)
def test_nan_and_infinity_spread_as_in_numpy(dtype, sizes):
    check_nan_and_infinity(dtype, *sizes, "ccc")


@pytest.mark.slow
@pytest.mark.parametrize("target", ["pvc", "dg2"], indirect=True)
@pytest.mark.parametrize(("dtype", "k", "layouts"), [(bf16, 34, "CCC"), ("f2", 35, "CFc")], ids=str)
def test_nan_and_infinity_on_xe(target, dtype, k, layouts):
    check_nan_and_infinity(dtype, 9, 34, k, layouts)
