"""Each operation against its formula."""

import epilogue_oracle as oracle
import numpy as np
import pytest
from epilogue_oracle import assert_close, on_device, small
from support import Guarded, bf16, random, wide

import xetile as xt
from xetile import epilogue as ep

FAR = np.array([20, 50, 89, 104, 800, 1e4, 1e13, 1e20, 3e38], "f4")
GRID = np.concatenate([np.linspace(-12, 12, 193), FAR, -FAR, [1e-30, -1e-30]]).astype("f4")
ENDS = np.array([-np.inf, np.inf, np.nan], "f4")


def through(x, *chain, **options):
    """The chain's values at `x`, from a product with 1."""
    return xt.asnumpy(xt.gemm(*on_device(np.ones(1, x.dtype), x[None]), epilogue=chain, **options))


@pytest.mark.parametrize(
    ("operation", "formula", "limits"),
    [
        (ep.relu(), lambda x: np.maximum(x, 0), (0, np.inf)),
        (ep.tanh(), np.tanh, (-1, 1)),
        (ep.sigmoid(), oracle.sigmoid, (0, 1)),
        (ep.silu(), lambda x: x * oracle.sigmoid(x), (0, np.inf)),
        (ep.gelu(), oracle.gelu, (0, np.inf)),
    ],
    ids=["relu", "tanh", "sigmoid", "silu", "gelu"],
)
def test_an_activation_is_right_out_to_infinity_and_passes_nan(operation, formula, limits):
    got = through(np.concatenate([GRID, ENDS]), operation)
    assert_close(got[:-3], formula(wide(GRID)), 4)
    np.testing.assert_array_equal(got[-3:], [*limits, np.nan])


@pytest.mark.parametrize("name", ["sigmoid", "silu", "gelu"])
def test_an_activation_keeps_its_tail_down_to_the_subnormal_numbers(name):
    x = np.linspace(*((-10.7, -9.5) if name == "gelu" else (-105, -85)), 216).astype("f4")
    argument = np.sqrt(8 / np.pi) * (wide(x) + 0.044715 * wide(x) ** 3) if name == "gelu" else wide(x)
    exact = (1 if name == "sigmoid" else wide(x)) / (1 + np.exp(-argument))
    np.testing.assert_allclose(through(x, getattr(ep, name)()), exact, 5e-5, 2e-43)


@pytest.mark.parametrize(
    ("form", "formula", "slope"),
    [("tanh", oracle.gelu, oracle.gelu_slope), ("none", oracle.exact_gelu, oracle.exact_gelu_slope)],
)
def test_gelu_stores_its_slope_and_the_backward_pass_multiplies_by_it(form, formula, slope):
    x = np.concatenate([GRID, ENDS])
    stored, inputs = Guarded(np.zeros_like(x)[None]), np.resize(GRID[::-1], x.size)
    got = through(x, ep.gelu(form, derivative=stored.array[0]), ep.gelu_backward(xt.asarray(inputs), form))
    assert_close(stored.read()[0, :-3], slope(wide(GRID)))
    np.testing.assert_array_equal(stored.read()[0, -3:], [0, 1, np.nan])
    size = np.maximum(1, wide(GRID))
    assert_close((got[:-3] / size).astype("f4"), formula(wide(GRID)) * slope(wide(inputs[:-3])) / size)
    assert got[-3] == 0


def test_the_element_wise_operations_broadcast_against_a_batch():
    a, b, shape = small((2, 3, 5, 7)), small((7, 9), seed=1), (2, 3, 5, 9)
    shapes = shape, (3, 1, 9), (2, 1, 5, 1), (), (9,), (9,), (3, 5)
    up, factor, low, high, scale, offset, rows = hosts = [np.asarray(random(s, "f4", i)) for i, s in enumerate(shapes)]
    low[0, 0, 0], mask = np.nan, np.random.default_rng(0).integers(-1, 2, (5, 9), "i1")
    on = on_device(*hosts, mask)
    chain = [ep.gated_silu(on[0]), ep.multiply(on[1]), ep.maximum(on[2]), ep.scale(on[4], on[5]), ep.minimum(on[3])]
    chain += [ep.bias(on[6], by="row"), ep.gelu("none")]
    x = wide(a) @ wide(b)
    x = np.minimum(np.maximum(x * oracle.sigmoid(x) * up * factor, low) * scale + offset, high) + rows[..., None]
    x = oracle.exact_gelu(x)
    for probability in 0.5, 1e-9, 0:
        got = xt.asnumpy(xt.gemm(*on_device(a, b), epilogue=[*chain, ep.dropout(probability, mask=on[7])]))
        exact = np.where((mask > 0) & (probability > 0), 0, x / (1 - probability))
        np.testing.assert_allclose(got, exact, rtol=1e-5, atol=1e-5)


def test_scale_and_bias_apply_in_the_order_given():
    a, v = on_device(np.array([[1, 2], [3, 4]], "f4"), np.array([2, 4], "f4"))
    assert xt.asnumpy(xt.gemm(a, a, epilogue=[ep.bias(v), ep.scale(0.5)])).tolist() == [[4.5, 7], [8.5, 13]]
    assert xt.asnumpy(xt.gemm(a, a, epilogue=[ep.scale(0.5), ep.bias(v)])).tolist() == [[5.5, 9], [9.5, 15]]


def test_a_long_chain_compiles():
    x = GRID[:193]
    exact = wide(x)
    for _ in range(40):
        exact = oracle.gelu(exact)
    assert_close(through(x, *[ep.gelu()] * 40), exact, 160)


def test_beta_and_an_addend_that_is_out():
    a, nan, ones = on_device(np.array([[1, 2], [3, 4]], "f4"), np.full((2, 2), np.nan, "f4"), np.ones((2, 2), "f4"))
    assert xt.asnumpy(xt.gemm(a, a, ones, beta=2)).tolist() == [[9, 12], [17, 24]]
    assert (xt.asnumpy(ones) == 1).all()
    for beta in 0, 0.0, np.float32(0):
        assert xt.asnumpy(xt.gemm(a, a, nan, beta=beta, out=nan.copy())).tolist() == [[7, 10], [15, 22]]
    p = ones.copy()
    xt.gemm(a, ones[:, :1], p[:, :1], out=p[:, :1])
    assert xt.asnumpy(p).tolist() == [[4, 1], [8, 1]]
    xt.gemm(a, a, p.T, out=p)
    assert xt.asnumpy(p).tolist() == [[11, 18], [16, 23]]
    xt.gemm(a, a, p[0], out=p)
    assert xt.asnumpy(p).tolist() == [[18, 28], [26, 40]]


def test_vectors_and_empty_sizes():
    a, u, v = small((3, 3)), small(3, seed=1), random(3, "f4")
    matrix, vector, bias = on_device(a, u, v)
    for left, right, operation, exact in (
        (vector, matrix, ep.bias(bias), u @ a + v),
        (matrix, vector, ep.bias(bias), a @ u + v),
        (matrix, vector, ep.bias(bias, by="row"), a @ u + v),
        (vector, vector, ep.bias(bias[1]), u @ u + v[1]),
        (matrix[:, :0], matrix[:0], ep.bias(bias), np.tile(v, (3, 1))),
        (matrix[:0], matrix, ep.bias(bias), np.zeros((0, 3), "f4")),
    ):
        np.testing.assert_array_equal(xt.asnumpy(xt.gemm(left, right, epilogue=operation)), exact, strict=True)


def test_a_complex_product_takes_alpha_beta_and_a_real_bias():
    a, c, v = random((3, 3), "c8"), random((3, 3), "c8", 1), random(3, "f4")
    got = xt.gemm(*on_device(a, a, c), 1 + 2j, -1j, [ep.bias(xt.asarray(v))])
    np.testing.assert_allclose(xt.asnumpy(got), (1 + 2j) * wide(a) @ wide(a) - 1j * c + v, rtol=1e-5, atol=1e-5)


def test_integer_sums_stay_exact_beyond_24_bits():
    a, b = np.full((13, 1501), 127, "i1"), np.full((1501, 19), 127, "i1")
    a[:, 0], b[0] = random(13, "i1"), random(19, "i1", 1)
    c, v = random((13, 19), "i2", 2), random(19, "i4", 3) >> 4
    chain = [ep.bias(xt.asarray(v)), ep.relu(), ep.scale(3.0, -1), ep.minimum(2**29 + 1)]
    got = xt.asnumpy(xt.gemm(*on_device(a, b, c), 2, -3, chain))
    exact = np.minimum(np.maximum(2 * (a.astype("i8") @ b) - 3 * c.astype("i8") + v, 0) * 3 - 1, 2**29 + 1)
    np.testing.assert_array_equal(got, exact.astype("i4"), strict=True)


def test_a_whole_factor_does_not_wrap_sums_that_become_floats():
    x = np.array([30_000, -(2**24) - 1], "i4")
    np.testing.assert_allclose(through(x, alpha=1e6, out_dtype="f4"), x * 1e6, rtol=2e-7)
    assert through(x, ep.requantize("int8", 1e-9), alpha=10**6).tolist() == [30, -128]
    assert through(x, ep.scale(0.1), out_dtype="f8").tolist() == (x * 0.1).tolist()


@pytest.mark.parametrize(("source", "dtype"), [("f4", "i1"), ("f4", "i4"), ("f4", "u4"), ("f8", "i8")])
def test_floats_round_half_to_even_and_saturate(source, dtype):
    sizes = [0.5, 1.5, 2.5, 2.51, 126.5, 127.5, 128.5, 2**31 - 128, 2**31, 2**32 - 256, 2**32, 2.0**63, 1e30]
    x, limits = np.array([*sizes, *np.negative(sizes)], source), np.iinfo(dtype)
    exact = [min(max(round(value), limits.min), limits.max) for value in x.tolist()]
    assert through(np.concatenate([x, ENDS]), out_dtype=dtype).tolist() == [*exact, limits.min, limits.max, 0]


@pytest.mark.parametrize(("dtype", "by"), [("int8", "row"), ("uint8", "column")])
def test_requantize_rounds_before_it_adds_the_zero_point(dtype, by):
    a, b = random((37, 41), "i1") >> 4, random((41, 37), "i1", 1) >> 4
    scale, zero = np.resize([0.5, 0.25, 2], 37).astype("f4"), np.arange(37, dtype="i4")
    got = xt.asnumpy(xt.gemm(*on_device(a, b), epilogue=ep.requantize(dtype, *on_device(scale, zero), by=by)))
    scale, zero = (x[:, None] if by == "row" else x for x in (scale, zero))
    exact = np.clip(np.rint(wide(a) @ wide(b) * scale) + zero, np.iinfo(dtype).min, np.iinfo(dtype).max)
    np.testing.assert_array_equal(got, exact.astype(dtype), strict=True)


def test_a_16_bit_result_is_rounded_once():
    x = np.array([256, 1], bf16)
    assert through(x, ep.bias(1), ep.bias(-256)).tolist() == [1, -254]
