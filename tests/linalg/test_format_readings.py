"""Quantised data whose shapes fit two readings is refused, until an argument settles it."""

import numpy as np
import pytest

import xetile as xt

E4M3 = xt.float8_e4m3fn


def quantize(w, **options):
    arrays = {key: xt.asarray(x) for key, x in options.items() if isinstance(x, np.ndarray)}
    return xt.quantize(xt.asarray(w), **options | arrays)


def column_sums(weights):
    return xt.asnumpy(xt.gemm(xt.asarray(np.ones((1, weights.shape[0]), "f4")), weights)).tolist()


def ones(name, k, groups, **options):
    """Levels of 1 in 8 columns. Group g has the scale g + 1."""
    scales, words = np.arange(1, groups + 1, dtype="f4")[:, None].repeat(8, 1), np.zeros((groups, 1), "i4")
    w, zeros = {
        None: (np.ones((k, 8), "i1"), None),
        "fp8": (np.ones((k, 8), E4M3), None),
        "xetla": (np.full((k, 4), 0x22, "u1"), np.zeros((groups, 4), "u1")),
        "awq": (np.full((k, 1), 0x11111111, "i4"), words),
        "gptq": (np.full((k // 8, 8), 0x22222222, "i4"), words),
        "gptq_v2": (np.full((k // 8, 8), 0x11111111, "i4"), words),
    }[name]
    return quantize(w, scales=scales, zero_points=zeros, format=name, **options)


@pytest.mark.parametrize("name", [None, "fp8", "xetla", "awq", "gptq", "gptq_v2"])
def test_two_groups_of_192_rows(name):
    with pytest.raises(ValueError, match="group_size is not given, and 192 rows in the 2 groups.*pass the group_size"):
        ones(name, 192, 2)
    assert [column_sums(ones(name, 192, 2, group_size=size))[0][0] for size in (96, 128)] == [288, 256]


@pytest.mark.parametrize(
    ("name", "k", "groups", "size"),
    [
        *(("awq", *x) for x in [(256, 2, 128), (192, 3, 64), (960, 10, 96), (4544, 36, 128), (192, 1, None)]),
        *(("awq", *x, "refused") for x in [(160, 2), (288, 3), (320, 3), (352, 4), (200, 3), (480, 4)]),
        (None, 320, 3, 128),
        ("fp8", 320, 3, 128),
        ("fp8", 200, 2, "refused"),
    ],
)
def test_a_group_size_follows_from_the_shapes_only_if_they_leave_one(name, k, groups, size):
    if size == "refused":
        with pytest.raises(ValueError, match="group_size is not given"):
            ones(name, k, groups)
    else:
        assert ones(name, k, groups).group_size == size


@pytest.mark.parametrize("size", [96, 128, 160])
def test_g_idx_settles_the_group_size(size):
    weights = ones("gptq", 192, 2, g_idx=np.arange(192) // size)
    assert weights.group_size == size and "scattered" not in repr(weights)
    assert xt.asnumpy(weights.dequantize())[:, 0].tolist() == [1] * size + [2] * (192 - size)


@pytest.mark.parametrize(
    ("shape", "scales", "options"),
    [
        ((2, 2), (2, 1), {}),
        ((64, 4), (4, 1), {}),
        ((256, 2), (2, 1), {}),
        ((3, 8, 4), (3, 4, 1), {}),
        ((128, 256), (2, 1), {}),
        ((64, 256), (2,), {}),
        ((192, 192), (2, 2), {}),
        ((192, 192), (2, 2), {"group_size": 96}),
    ],
    ids=str,
)
def test_fp8_scales_with_no_one_meaning(shape, scales, options):
    with pytest.raises(ValueError, match="scales has shape.*group_size"):
        quantize(np.ones(shape, E4M3), scales=np.ones(scales, "f4"), **options)


def test_fp8_scales_that_are_settled():
    w, scales = np.ones((2, 2), E4M3), np.float32([[1], [2]])
    assert column_sums(quantize(w, scales=scales.T)) == column_sums(quantize(w, scales=scales[:, 0])) == [[2, 4]]
    assert column_sums(quantize(w, scales=scales, group_size=1)) == [[3, 3]]
    blocks = quantize(np.ones((192, 192), E4M3), scales=np.float32([[1, 2], [3, 4]]), group_size=128)
    assert xt.asnumpy(blocks.dequantize())[127:129, 127:129].tolist() == [[1, 2], [3, 4]]


def test_bytes_as_scales_are_exponents_only_in_a_format_that_says_so():
    w, scales = np.ones((64, 2), E4M3), np.uint8([[127, 127], [128, 126]])
    assert column_sums(quantize(w, scales=scales, format="mxfp8")) == [[96, 48]]
    for levels, given in (w, scales), (w, scales.astype("i4")), (w.astype("i1"), scales):
        with pytest.raises(TypeError, match="may hold factors or exponents.*format='mxfp8'"):
            quantize(levels, scales=given, group_size=32)


@pytest.mark.parametrize("name", ["gptq", "gptq_v2"])
@pytest.mark.parametrize("bits", [2, 3])
@pytest.mark.parametrize("given", ["nothing", "bits", "wrong bits", "g_idx"])
def test_gptq_of_other_bits_is_named(name, bits, given):
    options = {
        "nothing": {},
        "bits": {"bits": bits},
        "wrong bits": {"bits": 4},
        "g_idx": {"g_idx": np.arange(128) // 32},
    }
    arrays = {"scales": np.ones((4, 32), "f2"), "zero_points": np.zeros((4, bits), "i4")}
    with pytest.raises(ValueError, match=f"({bits}-bit GPTQ|bits is {bits}), but .* only 4 and 8 bits; .*dequantise"):
        quantize(np.zeros((4 * bits, 32), "i4"), format=name, **arrays, **options[given])


def test_the_bits_of_narrow_gptq_weights_must_be_settled():
    w, arrays = np.zeros((4, 3), "i4"), {"scales": np.ones((1, 3), "f2"), "zero_points": np.zeros((1, 1), "i4")}
    with pytest.raises(ValueError, match="bits is not given.*fit 2 or 4 or 8"):
        quantize(w, format="gptq", **arrays)
    assert quantize(w, format="gptq", bits=4, **arrays).shape == (32, 3)
    assert quantize(w, format="gptq", g_idx=np.zeros(16, "i4"), **arrays).bits == 8
