"""8-bit floats as operands, results and weights."""

import numpy as np
import pytest
from sample_kernels import clean_reports
from support import GPUS, ON_CARD, TARGETS, Guarded, assert_product, bf16, random, wide

import xetile as xt
from xetile import epilogue as ep

E4M3, E5M2 = TYPES = [np.dtype(xt.float8_e4m3fn), np.dtype(xt.float8_e5m2)]


def assert_close(got, a, b):
    """sm_90's tensor cores keep about 13 bits within a run of 128 terms."""
    assert_product(got, a, b, tf32=ON_CARD)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_all_values_convert_as_in_ml_dtypes(emulate, target, dtype):
    emulate(target)
    every = np.arange(256, dtype="u1").view(dtype)
    for wider in "f4", bf16:
        np.testing.assert_array_equal(wide(xt.asnumpy(xt.asarray(xt.asarray(every), wider))), wide(every))
    levels = np.unique(wide(every)[np.isfinite(wide(every))])
    levels = np.concatenate([levels, [2 * levels[-1] - levels[-2]]])  # the first that overflows
    expected = None  # from float32 for both, since older releases of ml_dtypes round a float64 twice
    for source in ["f4", "f8"][: 1 + (target == "cpu")]:
        ties = ((levels[1:] + levels[:-1]) / 2).astype(source)
        odd = np.array([-0.0, 1e-30, 1e30, np.inf, -np.inf, np.nan], source)
        values = np.concatenate(
            [levels.astype(source), ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), odd]
        )
        with np.errstate(all="ignore"):
            expected = expected or values.astype(dtype).tobytes()
        assert xt.asnumpy(xt.asarray(xt.asarray(values), dtype)).tobytes() == expected


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("types", "layouts", "result"),
    [((E4M3, E4M3), "CF", bf16), ((E5M2, E4M3), "CC", bf16), ((E4M3, E5M2), "fc", bf16), (("f2", E4M3), "CC", "f2")],
    ids=str,
)
def test_products(emulate, target, types, layouts, result):
    emulate(target)
    a, b = random((70, 320), types[0]), random((320, 208), types[1], 1)
    got = xt.asnumpy(xt.gemm(*(Guarded(x, layout).array for x, layout in zip((a, b), layouts, strict=True))))
    assert got.dtype == result
    assert_close(got, a, b)


def test_a_long_sum_keeps_its_small_terms():
    a = np.abs(random((16, 8192), "f4")).astype(E4M3)
    got = xt.asnumpy(xt.gemm(xt.asarray(a), xt.asarray(a).T, out_dtype="f4"))
    np.testing.assert_allclose(got, wide(a) @ wide(a).T, rtol=1e-3)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_scales_by_tensor_row_and_column_and_an_8_bit_result(dtype):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-3, 4, shape).astype(dtype) for shape in ((33, 48), (48, 64)))
    tensor, rows, cols = (np.array(2.0 ** rng.integers(-2, 1, shape), "f4") for shape in ((), 33, 64))
    chain = [ep.scale(xt.asarray(tensor)), ep.scale(xt.asarray(rows), by="row"), ep.scale(xt.asarray(cols))]
    got = xt.gemm(xt.asarray(a), xt.asarray(b), epilogue=chain, out_dtype=dtype)
    np.testing.assert_array_equal(
        wide(xt.asnumpy(got)), wide((wide(a) @ wide(b) * tensor * rows[:, None] * cols).astype(dtype))
    )


def test_other_operations_take_them():
    a, b = random((5, 40), E4M3), random((40, 24), E4M3, 1)
    x, y = xt.asarray(a), xt.asarray(b)
    for got in xt.matmul(x, y), xt.einsum("ik,kj->ij", x, y), xt.gemm(x, xt.pack(y)):
        assert xt.asnumpy(got).dtype == bf16
        assert_close(xt.asnumpy(got), a, b)
    assert xt.asnumpy(xt.permute(x)).tobytes() == a.T.tobytes()


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("m", "dtype", "shape"), [(70, E4M3, (3, 2)), (1, bf16, (3, 2)), (40, bf16, (200,)), (70, E5M2, ())], ids=str
)
def test_scaled_weights(emulate, target, m, dtype, shape):
    emulate(target)
    a, w = random((m, 320), dtype), random((200, 320), E4M3, 1)
    scales = np.array(2.0 ** np.random.default_rng(0).integers(-4, 4, shape), "f4")
    full = wide(w).T * (np.kron(scales, np.ones((128, 128)))[:320, :200] if len(shape) == 2 else scales)
    weights = xt.quantize(xt.asarray(w).T, scales=xt.asarray(scales))
    np.testing.assert_array_equal(xt.asnumpy(weights.dequantize()), full)
    assert_close(xt.asnumpy(xt.gemm(xt.asarray(a), weights)), a, full)


def test_floats_are_rounded_to_the_nearest_8_bit_level():
    w = random((256, 40), "f4") * np.float32([1e-3, 50])[np.arange(256) // 128, None]
    scales = np.abs(w).reshape(2, 128, 40).max(1).repeat(128, 0) / np.float32(448)
    got = xt.asnumpy(xt.quantize(xt.asarray(w), format="fp8").dequantize())
    np.testing.assert_allclose(got, wide((w / scales).astype(E4M3)) * scales, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("target", GPUS)
def test_intels_compiler_gives_clean_code(ocloc, target):
    a, b = np.empty((2, 2048, 2048), E4M3)
    for x, tune in (b, None), (b, {"global_kslicing_ratio": 4}), (a, None):
        reports = clean_reports(target, lambda x=x, tune=tune: xt.gemm(a, x.T, tune=tune))
        assert ("dpas" in reports[0].assembly) == (target != "mtl")


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_the_autotuner_accepts_right_sums():
    a, b = random((128, 512), E4M3), random((512, 128), E4M3)
    left, right = xt.asarray(a), xt.asarray(b)
    tune = xt.autotune(left, right, out_dtype="f4", candidates=[{"global_kslicing_ratio": 2}])
    assert_close(xt.asnumpy(xt.gemm(left, right, out_dtype="f4", tune=tune)), a, b)
