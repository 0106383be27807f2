import nn_reference as reference
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from nn_support import assert_close, on_device
from sample_kernels import clean_reports
from support import Guarded, bf16, random

import xetile as xt
from xetile import epilogue as ep
from xetile.nn import convolution
from xetile.targets.xe.devices import GPUS


def check(images, filters, dtype="f4", **options):
    x, w = random(images, dtype), random(filters, dtype, 1)
    assert_close(xt.nn.conv2d(*on_device(x, w), **options), reference.conv2d(x, w, **options))


pairs = st.tuples(st.integers(1, 3), st.integers(1, 3))
sides = st.tuples(st.integers(0, 3), st.integers(0, 3))


@settings(max_examples=300)
@given(size=pairs, taps=pairs, stride=pairs, dilation=pairs, padding=st.tuples(sides, sides), split=pairs)
def test_the_view_is_the_im2col_matrix(size, taps, stride, dilation, padding, split):
    (groups, each), options = split, {"stride": stride, "padding": padding, "dilation": dilation}
    x, w = random((2, 6 + size[0], 6 + size[1], groups * each), "f8"), random((groups * 2, *taps, each), "f8")
    images, filters = (xt.layout.make_tensor_view(y).descriptor for y in (x, w))
    offsets = convolution._im2col(images, *convolution._axes(x, w, **options), groups).offsets()
    a = np.where(offsets.mask, 0, x.ravel()[offsets.filled(0)])
    product = a @ w.ravel()[convolution._filters(filters, groups).offsets().data]
    exact = reference.conv2d(x, w, groups=groups, **options)
    np.testing.assert_allclose(product.transpose(1, 0, 2).reshape(exact.shape), exact, atol=1e-12)


@pytest.mark.parametrize(
    ("images", "filters", "options"),
    [
        ((2, 9, 11, 16), (20, 3, 3, 16), {"padding": ((1, 1), (1, 1))}),
        ((2, 23, 25, 3), (20, 7, 7, 3), {"stride": (2, 2), "padding": ((3, 3), (3, 3))}),
        ((1, 30, 41, 1), (20, 5, 20, 1), {"stride": (2, 2)}),
        ((2, 10, 10, 24), (20, 1, 1, 24), {"stride": (2, 2)}),
        ((2, 12, 9, 12), (18, 3, 2, 4), {"groups": 3, "dilation": (2, 3), "padding": ((2, 0), (0, 1))}),
        ((1, 3, 3, 1), (1, 2, 2, 1), {}),
    ],
)
def test_against_float64(images, filters, options):
    check(images, filters, **options)


@pytest.mark.parametrize(("dtype", "sums", "scale"), [(bf16, "f4", 1), (bf16, "f4", 2.0**-130), ("i1", "i4", 1)])
def test_runs_of_narrow_channels_that_start_inside_a_word(dtype, sums, scale):
    """Small integers sum exactly, and so do subnormal multiples of them."""
    rng, options = np.random.default_rng(0), {"padding": ((1, 1), (1, 1))}
    x = (rng.integers(0, 9, (2, 23, 21, 25)) * scale).astype(dtype)
    w = (rng.integers(-3, 4, (48, 3, 3, 25)) * scale**-0.5).astype(dtype)
    got = xt.nn.conv2d(*on_device(x, w), out=xt.empty((2, 23, 21, 48), sums), **options)
    np.testing.assert_array_equal(xt.asnumpy(got), reference.conv2d(x, w, **options))


@pytest.mark.parametrize(
    ("padding", "sides"), [("same", ((0, 1), (1, 1))), ("valid", ((0, 0),) * 2), ((1, 2), ((1, 1), (2, 2)))]
)
def test_ways_to_give_padding(padding, sides):
    axes = convolution._axes(np.empty((1, 8, 9, 1)), np.empty((1, 3, 3, 1)), 2, padding, 1)
    assert tuple(axis.padding for axis in axes) == sides


@pytest.mark.parametrize("groups", [1, 2])
def test_an_epilogue_in_the_same_launch(groups, launches):
    x, w, bias, skip = (random(shape, "f4") for shape in ((2, 8, 8, 32), (20, 3, 3, 32 // groups), (20,), (8, 8, 20)))
    *arrays, dropped = on_device(x, w, bias, skip, np.zeros((2, 8, 8, 20), "u1"))
    chain = [ep.bias(arrays[2]), ep.residual(arrays[3]), ep.relu(), ep.dropout(0.5, seed=1, mask_out=dropped)]
    launches()
    got = xt.nn.conv2d(*arrays[:2], padding=1, groups=groups, epilogue=chain)
    assert launches() == 1
    exact = np.maximum(reference.conv2d(x, w, padding=((1, 1), (1, 1)), groups=groups) + bias + skip, 0)
    assert_close(got, np.where(xt.asnumpy(dropped), 0, 2 * exact))
    plain = xt.gemm(*on_device(np.ones((128, 1), "f4"), np.ones((1, 20), "f4")), epilogue=ep.dropout(0.5, seed=1))
    np.testing.assert_array_equal(xt.asnumpy(dropped).ravel(), xt.asnumpy(plain).ravel() == 0)


@pytest.mark.parametrize(("groups", "channels"), [(1, 24), (1, 3), (2, 24), (24, 24)])
def test_a_repeated_call_follows_its_new_arrays_and_options(groups, channels):
    for seed, stride, into in (0, 1, False), (1, 1, False), (2, 2, False), (3, 1, True), (4, 1, True):
        x, w = random((2, 9, 8, channels), "f4", seed), random((24, 3, 3, channels // groups), "f4", seed + 9)
        exact = reference.conv2d(x, w, stride=(stride, stride), padding=((1, 1), (1, 1)), groups=groups)
        extra, out = random(exact.shape, "f4", seed), xt.asarray(np.zeros(exact.shape, "f4")) if into else None
        chain = [ep.scale(seed + 2.0), ep.residual(xt.asarray(extra))]
        got = xt.nn.conv2d(xt.asarray(x), xt.asarray(w), stride, 1, groups=groups, epilogue=chain, out=out)
        np.testing.assert_allclose(xt.asnumpy(got), exact * (seed + 2) + extra, atol=1e-3)


def test_bytes_are_exact_and_images_may_be_strided():
    x, w = random((2, 16, 9, 11), "u1"), random((20, 3, 3, 16), "i1")
    got = xt.nn.conv2d(xt.asarray(x).transpose(0, 2, 3, 1), xt.asarray(w), padding=1)
    exact = reference.conv2d(x.transpose(0, 2, 3, 1), w, padding=((1, 1), (1, 1)))
    np.testing.assert_array_equal(xt.asnumpy(got), exact.astype("i4"), strict=True)


@pytest.mark.parametrize(
    ("filters", "options", "words"),
    [
        ((4, 3, 3), {}, "w has shape"),
        ((4, 3, 3, 5), {}, "6 channels"),
        ((5, 3, 3, 3), {"groups": 2}, "multiple of groups"),
        ((4, 9, 3, 6), {}, "do not fit"),
        ((4, 3, 3, 6), {"stride": 0}, "stride=0"),
        ((4, 3, 3, 6), {"padding": -1}, "padding=-1"),
        ((4, 3, 3, 6), {"dilation": (1, 1, 1)}, "dilation is"),
    ],
)
def test_bad_input(filters, options, words):
    with pytest.raises(ValueError, match=words):
        xt.nn.conv2d(*on_device(np.ones((1, 8, 8, 6), "f4"), np.ones(filters, "f4")), **options)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["pvc", "bmg"])
def test_emulated(emulate, target):
    emulate(target)
    check((1, 6, 5, 16), (16, 3, 3, 16), bf16, padding=((1, 1), (1, 1)))


@pytest.mark.slow
@pytest.mark.usefixtures("ocloc")
@pytest.mark.parametrize(("arch", "channels"), [("pvc", 64), ("bmg", 64), ("pvc", 3), ("dg2", 64), ("mtl", 64)])
def test_it_compiles_with_dpas_and_no_spill(arch, channels):
    x, w, bias = on_device(*(np.ones(shape, bf16) for shape in ((8, 56, 56, channels), (128, 3, 3, channels), (128,))))
    (report,) = clean_reports(arch, lambda: xt.nn.conv2d(x, w, padding=1, epilogue=[ep.bias(bias), ep.relu()]))
    assert bool(report.instructions.count("dpas")) == GPUS[arch].xmx


SLIDING = [  # the channels, the filters' shape, the groups, and the options
    (37, (37, 3, 3, 1), 37, {"padding": ((1, 1), (1, 1))}),
    (32, (32, 2, 5, 1), 32, {"stride": (1, 2), "padding": ((3, 0), (4, 2)), "dilation": (2, 2)}),
    (24, (24, 3, 3, 4), 6, {"padding": ((1, 1), (1, 1))}),
    (16, (16, 1, 7, 8), 2, {"padding": ((0, 0), (3, 3))}),
    (1000, (1000, 3, 3, 1), 1000, {"stride": (2, 2)}),
    (3, (70, 2, 19, 3), 1, {"padding": ((1, 1), (9, 9))}),
    (3, (40, 11, 11, 3), 1, {"stride": (1, 4), "padding": ((4, 4), (2, 2))}),
]


@pytest.mark.parametrize(("channels", "filters", "groups", "options"), SLIDING)
def test_filters_of_few_channels(channels, filters, groups, options):
    x, w = random((2, 5, 29, channels), "f4"), random(filters, "f4", 1)
    x[1, 2, 11, 1] = np.inf  # which must reach only its own windows and its own group
    exact, got = reference.conv2d(x, w, groups=groups, **options), Guarded(x).array
    got = xt.asnumpy(xt.nn.conv2d(got, Guarded(w, "s").array, groups=groups, **options))
    np.testing.assert_allclose(got, exact, atol=1e-4)


IN_RUNS = [  # as SLIDING
    (7, (40, 3, 3, 7), 1, {"padding": ((1, 2), (3, 0))}),
    (48, (70, 2, 3, 24), 2, {"stride": (1, 2), "padding": ((2, 0), (1, 1)), "dilation": (2, 1)}),
    (3, (20, 5, 7, 3), 1, {"stride": (2, 3), "padding": ((2, 2), (3, 3))}),
    (64, (16, 5, 7, 64), 1, {}),
    (7, (24, 2, 3, 7), 1, {"padding": ((1, 0), (4, 2)), "dilation": (1, 3)}),
    (48, (40, 3, 4, 24), 2, {"stride": (1, 3), "padding": ((2, 2), (1, 5)), "dilation": (2, 2)}),
]


@pytest.mark.parametrize("dtype", ["f4", bf16, pytest.param("f2", marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", [0, 4, *(pytest.param(x, marks=pytest.mark.slow) for x in (1, 2, 3, 5))])
def test_windows_that_are_runs_of_a_row(case, dtype):
    channels, filters, groups, options = IN_RUNS[case]
    x, w = random((2, 5, 29, channels), dtype), random(filters, dtype, 1)
    x[1, 2, 11, 0] = np.inf  # which follows the last element of a window that must not see it
    got = xt.nn.conv2d(Guarded(x).array, Guarded(w).array, groups=groups, out_dtype="f4", **options)
    np.testing.assert_allclose(xt.asnumpy(got), reference.conv2d(x, w, groups=groups, **options), atol=1e-3)


@pytest.mark.sycl
@pytest.mark.parametrize(("x_size", "w_size"), [(2.0**-130, 2.0**60), (2.0**60, 2.0**-130), (2.0**-66, 2.0**-66)])
def test_subnormal_bfloat16_pixels_filters_and_sums_count(x_size, w_size):
    x, w = (
        (abs(random(s, "f8")) * size).astype(bf16) for s, size in [((1, 5, 29, 7), x_size), ((40, 3, 3, 7), w_size)]
    )
    got = xt.asnumpy(xt.nn.conv2d(*on_device(x, w), out_dtype="f4"))
    np.testing.assert_allclose(got, reference.conv2d(x, w), rtol=1e-4)


def test_a_depthwise_epilogue_may_read_the_result_shifted():
    x, w, skip = random((1, 6, 9, 16), bf16), random((16, 3, 3, 1), bf16, 1), random((1, 7, 9, 16), "f4", 2)
    memory = xt.asarray(skip)
    xt.nn.conv2d(*on_device(x, w), 1, 1, 1, 16, [ep.residual(memory[:, :6]), ep.relu()], out=memory[:, 1:])
    exact = reference.conv2d(x, w, padding=((1, 1), (1, 1)), groups=16) + skip[:, :6]
    assert_close(memory[:, 1:], np.maximum(exact, 0))


@pytest.mark.slow
@pytest.mark.parametrize(("target", "case"), [("pvc", 0), ("dg2", 2), ("mtl", 1), ("mtl", 5)])
def test_few_channels_emulated(emulate, target, case):
    emulate(target)
    channels, filters, groups, options = SLIDING[case]
    check((1, 4, 11, channels), filters, bf16, groups=groups, **options)


@pytest.mark.slow
@pytest.mark.usefixtures("ocloc")
@pytest.mark.parametrize(
    ("arch", "taps", "each"),
    [("pvc", 3, 16), ("bmg", 7, 1), ("dg2", 3, 4), ("mtl", 3, 1), ("dg2", 3, 1), ("pvc", 5, 1)],
)
def test_few_channels_compile_with_no_spill(arch, taps, each):
    x, w = on_device(np.ones((8, 56, 56, 128), bf16), np.ones((128, taps, taps, each), bf16))
    assert len(clean_reports(arch, lambda: xt.nn.conv2d(x, w, 2, 1, 1, 128 // each, ep.relu()))) == 1


@pytest.mark.slow
@pytest.mark.usefixtures("ocloc")
@pytest.mark.parametrize(("arch", "taps", "channels"), [("pvc", 7, 3), ("bmg", 3, 1), ("dg2", 5, 1), ("mtl", 7, 3)])
def test_broadcast_channels_compile_with_no_spill(arch, taps, channels):
    x, w = np.ones((8, 224, 224, channels), "f4"), np.ones((64, taps, taps, channels), "f4")
    assert len(clean_reports(arch, lambda: xt.nn.conv2d(x, w, 2, 1))) == 1
