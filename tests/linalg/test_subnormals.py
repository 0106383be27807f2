"""bfloat16 numbers and sums below 2**-126, which one of the CPU's instructions counts as zero."""

import numpy as np
import pytest
from support import assert_product, bf16, random, wide

import xetile as xt
from xetile import group, tile

pytestmark = pytest.mark.sycl
SLOW = pytest.mark.slow


def extremes(m, n, k):
    """Pairs of operands, each with one kind of term that a flush would lose."""
    a, b = random((m, k), "f8"), random((k, n), "f8", 1)
    yield a * 1e-39, b * 1e37
    yield a * 1e37, b * 1e-39
    yield a * 1e3, b * 1e-39
    yield abs(a) * 1e-19, abs(b) * 1e-20
    for left, right in (1e-39, 1e38), (1e38, 1e-39), (np.inf, 1e-39), (1e-39, np.inf):
        x, y = a.copy(), b.copy()
        x[:, -1], y[-1] = 0, 0
        x[-1, -1], y[-1, -1] = left, right
        yield x, y
    yield np.triu(a), np.tril(b)


@pytest.mark.parametrize(
    ("sizes", "form", "tune"),
    [
        ((50, 70, 900), "C", None),
        ((3, 70, 300), "packed", None),
        ((1, 300, 200), "F", None),
        pytest.param((3, 300, 200), "C", None, marks=SLOW),
        pytest.param((20, 30, 31), "C", None, marks=SLOW),
        pytest.param((50, 70, 900), "F", {"dispatch_policy": "kslicing", "global_kslicing_ratio": 2}, marks=SLOW),
    ],
)
def test_products(sizes, form, tune):
    for case, pair in enumerate(extremes(*sizes)):
        a, b = (x.astype(bf16) for x in pair)
        right = xt.asarray(b.T.copy()).T if form == "F" else xt.asarray(b)
        got = xt.gemm(xt.asarray(a), xt.pack(right) if form == "packed" else right, out_dtype="f4", tune=tune)
        with np.errstate(invalid="ignore"):
            exact, size = wide(a) @ wide(b), abs(wide(a)) @ abs(wide(b))
            got, finite = xt.asnumpy(got), np.isfinite(exact)
            assert (abs(got - exact) <= 4e-6 * size + sizes[2] * 2.0**-149)[finite].all(), case
        np.testing.assert_array_equal(got[~finite], exact[~finite])


@tile.kernel
def by_hand(a, b, out, owner: tile.Constant):
    left, right = owner.load(a, 0, 0, (8, 32)), owner.load(b, 0, 0, (32, 16))
    tile.store(out, 0, 0, tile.mma(left, right, owner.zeros((8, 16))))


@pytest.mark.parametrize("owner", [tile, group])
def test_a_users_product(owner):
    for pair in list(extremes(8, 16, 32))[:4]:
        (a, b), out = (x.astype(bf16) for x in pair), xt.empty((8, 16), "f4")
        by_hand[1](xt.asarray(a), xt.asarray(b), out, owner)
        size = abs(wide(a)) @ abs(wide(b))
        assert (abs(xt.asnumpy(out) - wide(a) @ wide(b)) <= 4e-6 * size + 32 * 2.0**-149).all()


def test_attention_for_one_query():
    v = random((1, 1, 40, 32), bf16, 2)
    for q_size, k_size, scale in (2e-39, 5e37, 1), (5e37, 2e-39, 1), (1, 2e-39, 5e37), (1, 1, 0.2):
        q, k = (random((1, 1, 1, 32), "f8") * q_size).astype(bf16), (random(v.shape, "f8", 1) * k_size).astype(bf16)
        weights = np.exp(wide(q) @ wide(k).mT * scale)
        got = xt.nn.attention(*map(xt.asarray, (q, k, v)), scale=scale)
        np.testing.assert_allclose(wide(xt.asnumpy(got)), weights / weights.sum() @ wide(v), 2.0**-8, 1e-5)


@pytest.mark.parametrize(
    "recipe",
    [
        {"group_size": 96},
        pytest.param({"bits": 8, "group_size": None}, marks=pytest.mark.slow),
        pytest.param({"group_size": 32, "symmetric": False, "search": True}, marks=pytest.mark.slow),
        pytest.param({"format": "fp8"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_many_rows_meet_quantised_weights_of_any_size(recipe):
    """Where the CPU multiplies the levels in bfloat16, the results are as exact as float32 makes them."""
    for a_size, w_size in (1, 1), (2.0**-125, 2.0**90), (2.0**-130, 2.0**40), (2.0**120, 2.0**-110):
        a = (random((45, 1700), "f8") * a_size).astype(bf16)
        weights = xt.quantize(xt.asarray(random((1700, 70), "f4", 1) * np.float32(w_size)), **recipe)
        got = xt.gemm(xt.asarray(a), weights, out_dtype="f4", tune={"global_kslicing_ratio": 3})
        assert_product(xt.asnumpy(got), a, xt.asnumpy(weights))
