"""Promotion, `dtype`, `casting` and the type of `out`, against NumPy."""

import itertools

import numpy as np
import pytest
from support import assert_product, bf16, random, xp

import xetile as xt

TYPES = list("?bBhHiIlLefdFD")
pytestmark = pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")


def product(a, b, **options):
    """Twice, since a repeated call takes another path."""
    x, y = xt.asarray(a), xt.asarray(b)
    first, second = (xt.asnumpy(xt.matmul(x, y, **options)) for _ in range(2))
    assert (first.dtype, first.shape, first.tobytes()) == (second.dtype, second.shape, second.tobytes())
    return first


def check_pair(left, right, m, n, k):
    a, b = random((m, k), left), random((k, n), right, 1)
    got = product(a, b)
    assert got.dtype == np.promote_types(left, right)
    if got.dtype.kind in "biu":
        np.testing.assert_array_equal(got, a @ b)
    else:
        assert_product(got, a, b)


@pytest.mark.parametrize("left", TYPES)
def test_every_pair_promotes_as_in_numpy(left):
    for right in TYPES:
        check_pair(left, right, 5, 7, 9)


@pytest.mark.parametrize("pair", ["??", "bb", "bB", "Ii", "ee", "bf", "FF", "fD"])
def test_kernels_of_their_own(pair):
    check_pair(*pair, 61, 67, 71)


@pytest.mark.slow
@pytest.mark.parametrize(
    "pair", ["BB", "hh", "HH", "II", "ll", "LL", "Ll", "Hb", "?b", "?e", "Be", "eh", "if", "DD", "Fd"]
)
def test_more_kernels_of_their_own(pair):
    check_pair(*pair, 61, 67, 71)


@pytest.mark.parametrize(
    ("other", "result"), [(bf16, bf16), ("?", bf16), ("b", bf16), ("h", "f"), ("e", "f"), ("i", "d"), ("F", "F")]
)
def test_bfloat16_promotes(other, result):
    a, b = random((5, 9), bf16), random((9, 7), other, 1)
    for x, y in (a, b), (b.T, a.T):
        got = product(x, y)
        assert got.dtype == result
        assert_product(got, x, y)


@pytest.mark.parametrize("casting", ["no", "equiv", "safe", "same_kind"])
def test_casting_allows_what_numpy_allows(casting):
    for left, right, to in itertools.product("?bfF", "bIf", "?bIlefF"):
        a, b = np.ones((2, 1), left), np.ones((1, 2), right)
        x, y = xt.asarray(a), xt.asarray(b)
        for ours, theirs in (
            ({"dtype": to},) * 2,
            ({"out": xp.empty((2, 2), dtype=to)}, {"out": np.empty((2, 2), to)}),
        ):
            try:
                expected = np.matmul(a, b, casting=casting, **theirs)
            except TypeError:
                with pytest.raises(TypeError, match="cannot cast"):
                    xt.matmul(x, y, casting=casting, **ours)
            else:
                got = xt.asnumpy(xt.matmul(x, y, casting=casting, **ours))
                np.testing.assert_array_equal(got, expected, strict=True)


def test_as_in_dpnp_the_promoted_type_must_cast_too():
    with pytest.raises(TypeError, match="the product from float64 to int64"):
        xt.matmul(xp.ones(2, dtype="l"), xp.ones(2, dtype="L"), dtype="l")


def fractions(shape, dtype, seed):
    """Halves, so that every sum is exact, with many zeros."""
    rng = np.random.default_rng(seed)
    real, imaginary = rng.integers(-7, 8, (2, *shape)) / 2 * (rng.random((2, *shape)) < 0.3)
    return (real + 1j * imaginary if dtype in "FD" else real).astype(dtype)


def check_unsafe(source, to, m, n, k):
    a, b = fractions((m, k), source, 0), fractions((k, n), source, 1)
    expected = np.matmul(a, b, dtype=to, casting="unsafe")
    np.testing.assert_array_equal(product(a, b, dtype=to, casting="unsafe"), expected, strict=True)
    got = product(a, b, out=xp.empty((m, n), dtype=to), casting="unsafe")
    np.testing.assert_array_equal(got, (a @ b).astype(to), strict=True)


def test_the_product_is_rounded_before_it_changes_kind():
    wraps, rounds = np.full((1, 1), 16, "b"), np.array([[2048, 1]], "e")
    assert not product(wraps, wraps, out=xp.ones((1, 1), dtype="?"), casting="unsafe")
    assert product(rounds, np.ones((2, 1), "e"), out=xp.ones((1, 1), dtype="i"), casting="unsafe") == 2048


@pytest.mark.parametrize(("source", "to"), ["fi", "dl", "fb", "f?", "i?", "Ff", "Di", "F?", "DF", "lh", "de", "?F"])
def test_dtype_converts_the_operands_and_out_the_product(source, to):
    check_unsafe(source, to, 6, 7, 9)


@pytest.mark.slow
@pytest.mark.parametrize(("source", "to"), ["fi", "f?", "Ff", "F?", "lh", "df"])
def test_unsafe_casts_in_kernels_of_their_own(source, to):
    check_unsafe(source, to, 90, 100, 17)


@pytest.mark.parametrize(
    ("source", "dtype", "out", "sizes"),
    [
        ("f", "e", "f", (2, 3, 4)),
        pytest.param("f", bf16, "f", (70, 80, 90), marks=pytest.mark.slow),
        pytest.param("D", "F", "D", (2, 3, 4), marks=pytest.mark.slow),
    ],
)
def test_a_narrower_dtype_rounds_the_operands(source, dtype, out, sizes):
    m, n, k = sizes
    a, b = random((m, k), source), random((k, n), source, 1)
    assert_product(product(a, b, dtype=dtype, out=xp.empty((m, n), dtype=out)), a.astype(dtype), b.astype(dtype))


def full(shape, value, dtype):
    return np.full(shape, value, dtype)


@pytest.mark.parametrize(
    ("a", "b", "dtype", "out", "expected"),
    [
        (full((1, 4), 100, "b"), full((4, 1), 100, "b"), None, None, 64),
        (full((1, 4), 100, "b"), full((4, 1), 100, "b"), "i", None, 40000),
        (full((1, 4), 100, "b"), full((4, 1), 100, "b"), None, "i", 40000),  # dpnp's answer; NumPy's is 64
        (full((2, 1), 100, "b"), full((1, 2), 100, "b"), "i", None, 10000),
        (full(4, 100, "b"), full(4, 100, "b"), "i", None, 40000),
        (full((2, 3), 1, "?"), full((3, 2), 1, "?"), None, "f", 1),
        (full((2, 3), 1, "?"), full((3, 2), 1, "?"), "f", None, 3),
        (full(256, 1, "?"), full(256, 1, "?"), None, None, True),
        (full(1, 60000, "I"), full(1, 60000, "I"), None, "l", 3_600_000_000),
        (full(1, 60000, "I"), full(1, 60000, "I"), None, "d", 3_600_000_000),
        (full((1, 4), 1, "e"), full((4, 3), 1, "e"), None, None, 4),
        (full((3, 4), 1, "e"), full(4, 1, "e"), None, None, 4),
        (full(4096, 1, "e"), full(4096, 1, "e"), None, None, 4096),
        (full((2, 1), 256, "e"), full((1, 2), 256, "e"), None, None, np.inf),
        (full((2, 1), 256, "e"), full((1, 2), 256, "e"), "f", None, 65536),
        (full((2, 2), 1e5, "f"), full((2, 2), 1e-3, "f"), None, "e", 200),
        (np.array([[1e8, 1, -1e8]] * 2, "f"), full((3, 2), 1, "f"), "d", "f", 1),
    ],
)
def test_width_of_the_sums(a, b, dtype, out, expected):
    out = out and xp.empty(np.shape(np.zeros_like(a) @ b), dtype=out)
    assert (product(a, b, dtype=dtype, out=out) == expected).all()


@pytest.mark.parametrize(
    ("rows", "dtype", "first"),
    [([[94906267, 0], [0, 1]], "l", 9007199515875289), ([[50000, 50000], [1, 1]], "i", 705032704), ([[3, 4]], "e", 25)],
)
def test_product_with_its_own_transpose(rows, dtype, first):
    a = xt.asarray(rows, dtype)
    assert xt.asnumpy(xt.matmul(a, a.T))[0, 0] == first


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", "mtl"])
def test_a_16_bit_operand_beside_a_complex_one_and_floats_cast_to_integers(emulate, target):
    emulate(target)
    check_pair("F", "e", 90, 100, 17)
    check_unsafe("f", "i", 90, 100, 17)
