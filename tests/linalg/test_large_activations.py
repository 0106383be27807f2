"""A few rows times quantised weights are as accurate as float32 arithmetic, whatever the rows hold."""

import numpy as np
import pytest
from support import assert_product, assert_quantised_product, bf16, random, wide

import xetile as xt

K, N = 384, 40
KINDS = [(1, "f4", 4, 128, "none"), (2, bf16, 4, 32, "integers"), (3, bf16, 8, 64, "any"), (1, "f2", 8, 128, "none")]


def weights_with_gaps(bits, size, points):
    """The weights and their exact values. Every 16th row is zero, and column 0 has just one other element."""
    rng, rows = np.random.default_rng(0), np.arange(K) // size
    levels, zeros = (rng.integers(0, 2**bits, (count, N)) for count in (K, K // size))
    zeros = np.full_like(zeros, 2 ** (bits - 1)) if points == "none" else zeros
    is_gap = (np.arange(K) % 16 == 0)[:, None] | ((np.arange(N) == 0) & (np.arange(K) != 37)[:, None])
    levels = np.where(is_gap, zeros[rows], levels)
    if points == "any":
        zeros = zeros + np.resize([0, 0, 2.0**-16, 0.5, -0.25, 1000, -1000], N)
    scales = 2.0 ** rng.integers(-9, -5, zeros.shape) * rng.choice([-1, 1], zeros.shape)
    given = {"scales": xt.asarray(scales, "f4"), "zero_points": None if points == "none" else xt.asarray(zeros, "f4")}
    stored = (levels - zeros[rows]).astype("i1") if points == "none" else levels.astype("u1")
    return xt.quantize(xt.asarray(stored), bits, size, **given), (levels - zeros[rows]) * scales[rows]


def hard_rows(m, dtype):
    largest, ordinary = 6e4 if dtype == "f2" else 1e38, random((m, K), "f8")
    for size in 1, 1e3, 1e6, 1e12, 1e30, 1e38:
        for places in [0], [128, 144, 368], [37], slice(None, None, 16):
            a = ordinary.copy()
            a[-1, places] = min(size, largest / 1e3 if places == [37] else largest)
            yield a
    yield from (ordinary * size for size in ([1e-3, 1e2] if dtype == "f2" else [1e-30, 1e32]))
    yield ordinary * np.float64(largest) ** np.random.default_rng(1).uniform(-0.7, 0.5, K)


def check(m, dtype, bits, size, points):
    weights, w = weights_with_gaps(bits, size, points)

    def product(a):
        return xt.asnumpy(xt.gemm(xt.asarray(a), weights, out_dtype="f4"))

    for a in hard_rows(m, dtype):
        a = (a / 1e3 if points == "any" else a).astype(dtype)
        assert_quantised_product(product(a), a, w)
    for special in [np.inf, 1], [1, -np.inf], [np.inf, np.inf], [np.nan, 1]:
        a = random((m, K), dtype)
        a[-1, [37, 300]] = special
        with np.errstate(invalid="ignore"):
            got, exact = product(a), (wide(a[-1, :, None]) * w).sum(0)
        np.testing.assert_array_equal(got[-1], exact)
        assert_quantised_product(got[:-1], a[:-1], w)


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_no_row_is_spoilt(kind):
    check(*kind)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["avx512", "pvc"])
def test_no_row_is_spoilt_on_an_emulated_target(emulate, target):
    emulate(target)
    check(*KINDS[1])


@pytest.mark.parametrize("m", [1, 2])
def test_a_million_beside_small_elements(m):
    a, levels = np.float32([[1e6] + [0.3] * 127] * m), np.int8([[0]] + [[7]] * 127)
    weights = xt.quantize(xt.asarray(levels), scales=xt.asarray([1], "f4"))
    assert_product(xt.asnumpy(xt.gemm(xt.asarray(a), weights)), a, levels)
