"""What quantised weights hold, and what `pack` and `quantize` refuse."""

import pickle

import numpy as np
import pytest
from support import Guarded, bf16, random, wide

import xetile as xt


def values(weights):
    return xt.asnumpy(weights.dequantize())


def by_group(reduce, w, size):
    """Each element's group's value."""
    size = size or len(w)
    return np.repeat(reduce.reduceat(wide(w), np.arange(0, len(w), size)), size, axis=0)[: len(w)]


@pytest.mark.parametrize(
    ("bits", "size", "symmetric", "dtype", "layout"),
    [
        (4, 32, True, "f4", "C"),
        (4, 32, False, "f4", "c"),
        (8, None, True, bf16, "F"),
        (8, 7, False, "f2", "r"),
        (np.int64(4), np.int64(1), True, "f8", "s"),
    ],
)
def test_each_element_is_within_half_a_step(bits, size, symmetric, dtype, layout):
    w = (random((75, 37), "f8") * np.logspace(-2, 2, 37)).astype(dtype)
    w[:, :3], w[:, 3], w[:32, 4] = [0, 2.5, -2.5], abs(wide(w[:, 20])) + 10, 0
    weights = xt.quantize(Guarded(w, layout).array, bits, size, symmetric)
    assert (weights.shape, weights.bits, weights.group_size) == (w.shape, bits, size)
    got, low, high = values(weights), by_group(np.minimum, w, size), by_group(np.maximum, w, size)
    reach = np.maximum(-low, high)
    step = reach / (2 ** (bits - 1) - 1) if symmetric else (high - low) / (2**bits - 1)
    assert (np.abs(got - wide(w)) <= step * 0.5001 + 4e-7 * reach).all()
    assert not got[:, 0].any() and not got[:28, 4].any()


def check_search(bits, symmetric, size=32, shape=(150, 37)):
    w = (np.random.default_rng(0).standard_normal(shape) * np.logspace(-20, 20, shape[1])).astype("f4")
    w[:, 0], w[:, 1] = 0, 2.5
    weights = xt.quantize(xt.asarray(w), bits, size, symmetric, search=True)
    got, extremes = values(weights), values(xt.quantize(xt.asarray(w), bits, size, symmetric))
    errors = [np.linalg.norm((wide(x) - w)[:, 2:] / abs(w[:, 2:]).max(0)) for x in (got, extremes)]
    assert errors[0] < errors[1] and not got[:, 0].any()
    np.testing.assert_allclose(got[:, 1], 2.5, rtol=2**-8)
    assert all(len(set(column)) <= 2**bits for column in got[:size].T)
    return weights


@pytest.mark.parametrize("symmetric", [True, False])
def test_a_search_finds_a_smaller_error(symmetric, tmp_path):
    weights = check_search(4, symmetric)
    xt.save_weights(tmp_path / "w.safetensors", {"w": weights})
    for twin in xt.load_weights(tmp_path / "w.safetensors")["w"], pickle.loads(pickle.dumps(weights)):
        assert twin.nbytes == weights.nbytes and (values(twin) == values(weights)).all()
    for rows in 1, 40:
        a = random((rows, 150), "f4")
        got, exact = xt.asnumpy(xt.gemm(xt.asarray(a), weights)), wide(a) @ values(weights)
        assert (abs(got - exact) <= 1e-5 * (abs(wide(a)) @ abs(values(weights)))).all()


@pytest.mark.slow
@pytest.mark.parametrize(("target", "symmetric"), [("pvc", False), ("dg2", True)])
def test_a_search_on_xe(emulate, target, symmetric):
    emulate(target)
    check_search(4, symmetric, shape=(40, 12))


def test_a_search_keeps_a_nan_in_its_group():
    w = random((64, 3), "f4")
    w[40, 2], w[3, 1] = np.nan, np.inf
    got = values(xt.quantize(xt.asarray(w), 4, 32, False, search=True))
    np.testing.assert_array_equal(np.isfinite(got), by_group(np.minimum, np.isfinite(w), 32))


def test_extreme_groups_stay_finite_and_nan_stays_in_its_group():
    w = random((64, 4), "f4")
    w[:, 0] *= 1e-30
    w[:, 1] *= 1e37
    w[40, 2], w[3, 3] = np.nan, np.inf
    for symmetric in True, False:
        got = values(xt.quantize(xt.asarray(w), 4, 32, symmetric))
        np.testing.assert_array_equal(np.isfinite(got), by_group(np.minimum, np.isfinite(w), 32))
        assert (np.abs(got - w)[:, :2] <= np.abs(w[:, :2]).max(axis=0) / 13.9).all()


@pytest.mark.parametrize(
    ("dtype", "bits", "size", "zeros"),
    [("i1", 4, 32, False), ("u1", 4, 32, True), ("i1", 8, 7, True), ("u1", 8, None, False)],
)
def test_quantised_data_keeps_its_levels(dtype, bits, size, zeros):
    groups, rows = -(-75 // (size or 75)), np.arange(75) // (size or 75)
    levels, points = (random(shape, dtype, shape[0]) >> 8 - bits for shape in [(75, 37), (groups, 37)])
    scales = (np.random.default_rng(0).integers(-64, 64, (groups, 37)) / 32).astype("f2")
    given = {"scales": xt.asarray(scales if size else scales[0]), "zero_points": xt.asarray(points) if zeros else None}
    got = values(xt.quantize(Guarded(levels, "c").array, bits, size, **given))
    np.testing.assert_array_equal(got, (wide(levels) - zeros * wide(points)[rows]) * scales[rows])


@pytest.mark.parametrize("n", [38, 37])
def test_xetlas_int4_format(n):
    pairs, zeros, scales = random((75, 19), "u1"), random((3, 19), "u1", 1), random((3, n), "f2", 2)
    given = {"scales": xt.asarray(scales), "zero_points": Guarded(zeros, "s").array, "format": "xetla"}
    k, j = np.indices((75, n))
    level, zero = (wide(x >> j % 2 * 4 & 15) for x in (pairs[k, j // 2], zeros[k // 32, j // 2]))
    got = values(xt.quantize(Guarded(pairs, "F").array, 4, 32, **given))
    np.testing.assert_array_equal(got, (level - (zero + 1)) * scales[k // 32, j])


def test_nbytes_counts_levels_scales_and_zero_points():
    w = xt.asarray(random((256, 64), "f4"))
    assert xt.pack(xt.asarray(random((256, 64), "f2"))).nbytes == 256 * 64 * 2
    assert xt.quantize(w, 4, 32).nbytes == 256 * 64 // 2 + 8 * 64 * 4
    assert xt.quantize(w, 4, 32, False).nbytes == 256 * 64 // 2 + 2 * 8 * 64 * 4
    whole = xt.quantize(w, 8, 1000)
    assert (whole.nbytes, whole.group_size) == (256 * 64 + 64 * 4, None)


def ones(*shape, dtype="f4"):
    return xt.asarray(np.ones(shape, dtype))


def imported(w=None, **options):
    return xt.quantize(ones(4, 6, dtype="u1") if w is None else w, **{"scales": ones(6)} | options)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: xt.pack([[1]]), TypeError, "w is a list"),
        (lambda: xt.pack(ones(2, 2, 2, 2)), ValueError, "w has shape"),
        (lambda: xt.pack(ones(2, 2, dtype="i4")), TypeError, "w is int32"),
        (lambda: xt.pack(ones(1 << 22, 0)), ValueError, "beyond the limit"),
        (lambda: xt.quantize(ones(2, 2), bits=3), ValueError, "bits is 3"),
        (lambda: xt.quantize(ones(2, 2), group_size=0), ValueError, "group_size"),
        (lambda: xt.quantize(ones(2, 2), group_size=1.5), TypeError, "group_size"),
        (lambda: xt.quantize(ones(2, 2), symmetric="no"), TypeError, "symmetric"),
        (lambda: xt.quantize(ones(2, 2, dtype="i1")), TypeError, "w is int8.*scales"),
        (lambda: xt.quantize(ones(2, 2), zero_points=ones(2)), ValueError, "without scales"),
        (lambda: imported(ones(4, 6)), TypeError, "w is float32"),
        (lambda: imported(ones(4, 6, dtype="i1") * 8), ValueError, "hold -8 to 7"),
        (lambda: imported(ones(4, 6, dtype="u1") * 16), ValueError, "hold 0 to 15"),
        (lambda: imported(group_size=2), ValueError, r"scales has shape \(6,\).*\(2, 6\)"),
        (lambda: imported(scales=ones(6, dtype="c8")), TypeError, "scales is complex64"),
        (lambda: imported(zero_points=ones(5)), ValueError, "zero_points has shape"),
        (lambda: imported(symmetric=False), ValueError, "no zero_points"),
        (lambda: imported(format="xetla"), ValueError, "format"),
        (
            lambda: imported(format="xetla", scales=ones(12), zero_points=ones(6)),
            TypeError,
            "zero_points is float32; in this format it is int8 or uint8",
        ),
        (lambda: xt.quantize(ones(2, 2)).dequantize("i4"), TypeError, "dtype is int32"),
        (lambda: xt.gemm(ones(2, 2, dtype="i1"), xt.quantize(ones(2, 2))), TypeError, "a is int8"),
        (lambda: xt.gemm(ones(2, 3), xt.pack(ones(2, 2))), ValueError, "3 columns"),
        (lambda: xt.gemm(xt.pack(ones(2, 2)), ones(2, 2)), TypeError, "only b"),
        (lambda: xt.pack(ones(2, 2)) @ ones(2, 2), TypeError, "on the right"),
        (lambda: xt.gemm(ones(2, 2), xt.pack(ones(2, 2)), out_dtype="c8"), TypeError, "no complex64 product"),
        (lambda: xt.matmul(ones(2, 2), xt.pack(ones(2, 2)), dtype="c8"), TypeError, "no complex64 product"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.sycl
def test_weights_refuse_another_target(emulate):
    a = ones(2, 2)
    weights = xt.pack(a)
    emulate("pvc")
    with pytest.raises(ValueError, match="b was laid out for cpu.*make it again"):
        xt.gemm(a, weights)
