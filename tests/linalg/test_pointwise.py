"""Products that need no main loop: element-wise ones, dot products, and large batches of small matrices."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sample_kernels import clean_reports
from support import GPUS, Guarded, assert_product, bf16, random

import xetile as xt
from xetile.linalg.planning import pointwise
from xetile.targets.cuda.offline import assemble

SLOW = pytest.mark.slow
ELEMENTS, SUMS, LANES, SUB_GROUPS = "only multiplied", "as they are read", "each lane", "each sub-group"


def check(batch, m, n, k, dtype="f4", layouts="CCC", way=None):
    """A layout of "d" is dense, with no guard values."""
    a, b = random((*batch, m, k), dtype), random((*batch, k, n), dtype, 1)
    hosts = a, b, np.zeros((*batch, m, n), dtype)
    guarded = [None if layout == "d" else Guarded(x, layout) for x, layout in zip(hosts, layouts, strict=True)]
    left, right, out = (xt.asarray(x) if y is None else y.array for x, y in zip(hosts, guarded, strict=True))
    assert way is None or way in str(xt.plan_gemm(left, right, out=out if np.dtype(dtype).kind != "i" else None))
    xt.matmul(left, right, out)
    assert_product(xt.asnumpy(out) if guarded[2] is None else guarded[2].read(), a, b)


@pytest.mark.parametrize(
    ("batch", "m", "n", "k", "dtype", "layouts", "way"),
    [
        ((5001,), 1, 1, 1, "f4", "ddd", ELEMENTS),
        ((7,), 300, 1, 1, "f4", "dcc", ELEMENTS),
        ((), 1, 1, 300_001, "f4", "ddd", SUMS),
        ((301,), 1, 1, 37, "f8", "cfc", SUMS),
        ((), 130, 1, 77, "c8", "cdd", SUMS),
        ((1031,), 1, 1, 3, "f4", "ddd", LANES),
        ((), 1031, 3, 3, "f4", "ddd", LANES),
        ((1031,), 2, 2, 2, "c8", "ddd", LANES),
        ((1031,), 9, 11, 7, bf16, "ccc", SUB_GROUPS),
        pytest.param((), 1031, 3, 5, "i4", "fsc", LANES, marks=SLOW),
        pytest.param((), 3, 1031, 2, "c16", "rcf", LANES, marks=SLOW),
        pytest.param((3, 1031), 5, 1, 20, "f4", "cdd", None, marks=SLOW),
        pytest.param((1031,), 27, 27, 27, "f2", "dfd", SUB_GROUPS, marks=SLOW),
        pytest.param((1031,), 10, 6, 9, "i1", "dsf", SUB_GROUPS, marks=SLOW),
        pytest.param((5,), 1, 1, 4000, "i8", "srd", SUMS, marks=SLOW),
    ],
)
def test_each_way(batch, m, n, k, dtype, layouts, way):
    check(batch, m, n, k, dtype, layouts, way)


@SLOW
@settings(max_examples=25)
@given(
    sides=st.tuples(*[st.sampled_from([1, 1, 2, 3, 5, 17])] * 3),
    dtype=st.sampled_from(["f4", "f8", "c8", "i2", bf16]),
    layouts=st.text("dddcfr", min_size=3, max_size=3),
    count=st.integers(1024, 1100),
)
def test_any_small_sizes_and_layouts(sides, dtype, layouts, count):
    check((count,), *sides, dtype, layouts)


@pytest.mark.parametrize("subscripts", ["ijn,jn->in", "nj,nj->j", "ni,n->ni", "ni,i->ni", "nij,j->ni"])
def test_subscripts_with_a_long_axis_anywhere(subscripts):
    terms = subscripts.split("->")[0].split(",")
    hosts = [random([{"n": 2100, "i": 2, "j": 3}[x] for x in term], "f4", seed) for seed, term in enumerate(terms)]
    got = xt.asnumpy(xt.einsum(subscripts, *map(xt.asarray, hosts)))
    np.testing.assert_allclose(got, np.einsum(subscripts, *hosts, dtype="f8"), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("sides", [(1, 1, 1), (1, 1, 3), (1, 1, 40), (9, 9, 9)], ids=str)
def test_alpha_and_what_is_not_finite(sides):
    m, n, k = sides
    a, b = random((3000, m, k), "f4"), random((3000, k, n), "f4", 1)
    a[5, 0, -1], a[6, 0, 0], b[-1, -1, -1] = np.nan, np.inf, -np.inf
    got = xt.asnumpy(xt.gemm(xt.asarray(a), xt.asarray(b), alpha=-2.5))
    np.testing.assert_allclose(got, -2.5 * (a.astype("f8")[..., None] * b[:, None]).sum(2), atol=1e-4)


def test_a_long_dot_product_keeps_its_accuracy():
    x = xt.asarray(np.full(1 << 22, 0.1, "f4"))
    np.testing.assert_allclose(xt.asnumpy(xt.matmul(x, x)), float(np.float32(0.1)) ** 2 * 2**22, rtol=1e-6)


def test_such_a_plan_has_no_keys_and_any_key_asks_for_a_main_loop():
    x = xt.asarray(random((2000, 3, 3), "f4"))
    plain, tuned = xt.plan_gemm(x, x), xt.plan_gemm(x, x, tune={"dispatch_policy": "default"})
    assert plain.tune == {} and "wg_tile_shape" in tuned.tune
    np.testing.assert_allclose(xt.asnumpy(plain(x, x)), xt.asnumpy(tuned(x, x)), atol=1e-5)


@SLOW
@pytest.mark.parametrize("target", GPUS)
def test_on_xe(emulate, target, monkeypatch):
    emulate(target)
    monkeypatch.setattr(pointwise, "FEWEST", 12)
    check((37,), 3, 3, 3, bf16, "ddc", LANES)
    check((13,), 9, 11, 7, bf16, "dcd", SUB_GROUPS)
    check((5,), 1, 1, 70, "c8", "dfd", SUMS)


def typical():
    for side in 3, 16, 27:
        xt.matmul(*[np.empty((20000, side, side), bf16)] * 2)
    for subscripts in "ij,ij->ij", "ij,ij->i", "ij,ij->j", "ij,ij->":
        xt.einsum(subscripts, *[np.empty((200000, 16), "f4")] * 2)


@SLOW
@pytest.mark.usefixtures("ocloc")
@pytest.mark.parametrize("target", ["pvc", "dg2"])
def test_on_xe_nothing_spills(target):
    assert clean_reports(target, typical)


@SLOW
@pytest.mark.sycl
def test_on_sm_90_nothing_spills():
    with xt.compiling_for("sm_90") as kernels:
        typical()
    assert {"small_products", "products_in_lanes"} < {x.name for x in kernels}
    assert not any(assemble(x.code).spill_size for x in kernels)
