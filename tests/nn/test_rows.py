"""Each way in which the layers share out their rows: several in a tile, one in a tile, and in parts."""

from dataclasses import replace

import nn_reference as reference
import numpy as np
import pytest
from nn_support import assert_close, on_device
from sample_kernels import clean_reports
from support import bf16, random, wide

import xetile as xt
from xetile import nn
from xetile.core import Device
from xetile.nn import rows
from xetile.runtime.devices import default_device


def check_layers(shape, dtype):
    x, dy, weight, bias = (random(size, dtype, seed) for seed, size in enumerate([shape, shape, *[shape[1]] * 2]))
    x = (x + np.linspace(0, 3, shape[1])).astype(dtype)  # so that the parts of a row differ
    on_x, on_dy, on_weight, on_bias = on_device(x, dy, weight, bias)
    x, dy, weight, bias = map(wide, (x, dy, weight, bias))

    assert_close(shares := nn.softmax(on_x), reference.softmax(x), 16)
    y = wide(xt.asnumpy(shares))
    assert_close(nn.softmax_backward(on_dy, shares), y * (dy - (y * dy).sum(1, keepdims=True)), 16)
    root, slope = np.sqrt((x * x).mean(1, keepdims=True) + 1e-6), dy * weight
    y, rstd = nn.rms_norm(on_x, on_weight, return_stats=True)
    assert_close(y, x / root * weight)
    wanted = (slope - x * (slope * x).mean(1, keepdims=True) / root**2) / root, (dy * x / root).sum(0)
    for got, exact in zip(nn.rms_norm_backward(on_dy, on_x, rstd, on_weight), wanted, strict=True):
        assert_close(got, exact, 32)
    y, mean, rstd = nn.layer_norm(on_x, on_weight, on_bias, return_stats=True)
    assert_close(y, reference.layer_norm(x, weight, bias))

    normal = reference.layer_norm(x)
    centred = slope - slope.mean(1, keepdims=True) - normal * (slope * normal).mean(1, keepdims=True)
    wanted = centred / np.sqrt(x.var(1, keepdims=True) + 1e-5), (dy * normal).sum(0), dy.sum(0)
    for got, exact in zip(nn.layer_norm_backward(on_dy, on_x, mean, rstd, on_weight), wanted, strict=True):
        assert_close(got, exact, 32)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((3001, 8), "f4"),
        ((3, 300_001), "f4"),
        pytest.param((300, 1000), bf16, marks=pytest.mark.slow),
        pytest.param((40, 5001), bf16, marks=pytest.mark.slow),
        pytest.param((66, 40_001), "f4", marks=pytest.mark.slow),
        pytest.param((9, 1_000_000), "f4", marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_rows_of_any_length(shape, dtype):
    check_layers(shape, dtype)


@pytest.mark.parametrize("shape", [(3, 37, 70), pytest.param((2, 2500, 5), marks=pytest.mark.slow)])
def test_a_batch_of_transposed_matrices(shape):
    given = on_device(x := random(shape, "f4"))[0].transpose(0, 2, 1)
    y, mean, _ = nn.layer_norm(given, return_stats=True)
    assert_close(y, reference.layer_norm(x := wide(x).mT))
    np.testing.assert_allclose(xt.asnumpy(mean), x.mean(-1, keepdims=True), atol=1e-6)


@pytest.mark.sycl
def test_a_layer_does_not_count_as_writing_what_another_writes():
    """They share their kernels, in which a norm's weight has the place of a softmax's result."""
    x, weight = random((4, 24), "f4"), random(24, "f4", 1)
    weight.flags.writeable = False
    nn.softmax(x)
    assert nn.rms_norm.program(x, weight).written == ()


def check_gemm_softmax(m, n, k):
    a, b = random((m, k), bf16), (random((k, n), "f4", 1) * np.linspace(0.1, 1, n)).astype(bf16)
    got, exact = wide(xt.asnumpy(nn.gemm_softmax(*on_device(a, b), scale=0.25))), wide(a) @ wide(b)
    np.testing.assert_allclose(got, reference.softmax(0.25 * exact), 2.0**-6, 1e-30)


@pytest.mark.parametrize("sizes", [(300, 200, 40), (200, 1000, 72), (70, 3000, 320)], ids=str)
@pytest.mark.parametrize("is_large", [False, True])
def test_a_product_with_a_softmax(monkeypatch, sizes, is_large):
    monkeypatch.setattr(rows, "_WORTH_A_LAUNCH", 0 if is_large else 1 << 40)
    check_gemm_softmax(*sizes)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["pvc", "dg2"])
@pytest.mark.parametrize(
    "check",
    [
        lambda: check_layers((9, 768), bf16),
        lambda: check_layers((2, 40_001), "f4"),
        lambda: check_gemm_softmax(70, 600, 40),
    ],
)
def test_emulated(emulate, target, check, monkeypatch):
    emulate(target)
    monkeypatch.setattr(Device, "machine", replace(default_device().machine, cores=2))
    check()


@pytest.mark.slow
@pytest.mark.parametrize("target", ["pvc", "dg2"])
@pytest.mark.parametrize("layer", [nn.softmax, nn.rms_norm, nn.layer_norm])
def test_on_xe_a_row_that_fits_is_read_once_in_block_messages(emulate, target, layer):
    emulate(target)
    x = xt.asarray(random((8, 4096), bf16))
    with xt.counting_traffic() as launches:
        layer(x)
    (moved,) = launches
    assert moved.block_loads.bytes == moved.block_stores.bytes == x.nbytes
    assert moved.gathers.bytes == moved.scatters.bytes == 0


@pytest.mark.slow
@pytest.mark.usefixtures("ocloc")
@pytest.mark.parametrize("arch", ["pvc", "dg2"])
@pytest.mark.parametrize("shape", [(1 << 16, 8), (4096, 4096), (4096, 5001), (8, 1 << 20)], ids=str)
def test_on_xe_nothing_spills(arch, shape):
    def layers(x):
        nn.softmax_backward(x, nn.softmax(x)), nn.reduce_rows(x)
        nn.rms_norm_backward(x, *nn.rms_norm(x, x[0], return_stats=True), x[0])
        nn.layer_norm_backward(x, *nn.layer_norm(x, x[0], x[0], return_stats=True), x[0])

    assert clean_reports(arch, lambda: layers(np.empty(shape, bf16)))
