"""RMS norm, rotary embeddings and the gated MLP."""

import numpy as np
import pytest
from nn_support import assert_close, on_device
from sample_kernels import clean_reports
from support import GPUS, TARGETS, Guarded, bf16, random, wide

import xetile as xt
from xetile import epilogue as ep
from xetile.runtime.devices import default_device


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("shape", "dtype"), [((2, 5, 70), "f4"), ((3, 1000), bf16)])
def test_rms_norm(emulate, target, shape, dtype):
    emulate(target)
    x, weight = random(shape, dtype), random(shape[-1:], dtype, 1)
    exact = wide(x) / np.sqrt((wide(x) ** 2).mean(-1, keepdims=True) + 0.1) * wide(weight)
    assert_close(xt.nn.rms_norm(*on_device(x, weight), 0.1), exact)


def test_rms_norm_of_rows_whose_squares_overflow_or_vanish():
    x = random((3, 70), "f4") * np.float32([[1e30], [1], [1e-30]])
    assert_close(xt.nn.rms_norm(xt.asarray(x), eps=0), wide(x) / np.sqrt((wide(x) ** 2).mean(-1, keepdims=True)))
    assert not xt.asnumpy(xt.nn.rms_norm(xt.zeros((3, 70)))).any()


def turned(x, angles, interleaved):
    """As a product of complex numbers."""
    pairs = (x[..., ::2], x[..., 1::2]) if interleaved else np.split(x, 2, -1)
    z = (wide(pairs[0]) + 1j * wide(pairs[1])) * np.exp(1j * angles)
    return np.stack([z.real, z.imag], -1 if interleaved else -2).reshape(x.shape)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("interleaved", "dtype"), [(False, bf16), (True, "f4")])
def test_rope(emulate, target, interleaved, dtype):
    emulate(target)
    x, angles = random((2, 3, 21, 44), dtype), random((21, 22), "f8") * 9
    tables = on_device(np.cos(angles).astype("f4"), np.sin(angles).astype("f4"))
    assert_close(xt.nn.rope(Guarded(x).array, *tables, interleaved), turned(x, angles, interleaved))


def test_rope_at_each_requests_own_positions():
    x, angles, positions = random((2, 3, 2, 16), "f4"), random((9, 8), "f8"), np.array([[8, 0], [3, 9]])
    tables = on_device(np.cos(angles).astype("f4"), np.sin(angles).astype("f4"))
    exact = turned(x, angles[positions % 9][:, None], False) * (positions < 9)[:, None, :, None]
    assert_close(xt.nn.rope(xt.asarray(x), *tables, positions=xt.asarray(positions)), exact)
    with pytest.raises(ValueError, match=r"cos has shape \(9, 8\); it must have shape \(2, 8\)"):
        xt.nn.rope(xt.asarray(x), *tables)
    with pytest.raises(ValueError, match="even depth"):
        xt.nn.rope(xt.zeros((1, 1, 9, 17)), *tables)


def silu(x):
    return x / (1 + np.exp(-x))


STORES = {"plain": lambda w: w, "packed": xt.pack, "int4": lambda w: xt.quantize(w, 4, 32)}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("rows", "store", "dtype"), [(150, "plain", bf16), (2, "int4", bf16), (40, "packed", "f4")])
def test_a_gated_mlp_is_two_launches(emulate, target, rows, store, dtype):
    emulate(target)
    x, b1, b3 = random((rows, 1024), dtype), random((200,), dtype, 1), random((200,), dtype, 2)
    shapes = (1024, 200), (200, 1024), (1024, 200)
    weights = [STORES[store](xt.asarray(random(shape, "f4", seed) / 32, dtype)) for seed, shape in enumerate(shapes)]
    (w1, w2, w3), given = (wide(xt.asnumpy(w)) for w in weights), on_device(x, b1, b3)
    options = {"activation": "silu", "w3": weights[2], "b3": given[2], "epilogue": [ep.residual(given[0])]}
    before, got = default_device().launches, xt.nn.mlp(given[0], *weights[:2], given[1], **options)
    assert default_device().launches - before == 2 or target != "cpu"  # Xe may repack the second's operands
    assert_close(got, (silu(wide(x) @ w1 + wide(b1)) * (wide(x) @ w3 + wide(b3))) @ w2 + wide(x), 32)


def test_gate_and_up_may_be_halves_of_one_matrix_or_quite_unlike():
    x, both, down = random((2, 9, 40), "f4"), random((40, 64), "f4", 1), random((32, 8), "f4", 2)
    exact = (silu(wide(x) @ both[:, :32]) * (wide(x) @ both[:, 32:])) @ down
    x, both, down = on_device(x, both, down)
    for up in both[:, 32:], xt.pack(both[:, 32:]):
        assert_close(xt.nn.mlp(x, both[:, :32], down, w3=up, activation="silu"), exact, 32)


@pytest.mark.parametrize("store", STORES)
def test_a_mixture_of_experts(store):
    x, bias = random((50, 64), "f4"), random((3, 24), "f4")
    weights = [
        STORES[store](xt.asarray(random((3, *shape), "f4", seed)))
        for seed, shape in enumerate([(64, 40), (40, 24), (64, 40)])
    ]
    (w1, w2, w3), exact = (wide(xt.asnumpy(w)) for w in weights), np.zeros((50, 24))
    for g, rows in (0, slice(0, 31)), (2, slice(31, 44)):
        exact[rows] = (silu(x[rows] @ w1[g]) * (x[rows] @ w3[g])) @ w2[g] + bias[g]
    options = {"w3": weights[2], "b2": xt.asarray(bias), "activation": "silu", "group_sizes": [31, 0, 13]}
    assert_close(xt.nn.mlp(xt.asarray(x), *weights[:2], **options), exact, 32)


@pytest.mark.slow
@pytest.mark.parametrize("target", GPUS)
def test_intels_compiler_gives_clean_code(ocloc, target):
    x, w, table = np.empty((512, 1024), bf16), np.empty((8, 1024, 1024), bf16), np.empty((512, 64), "f4")

    def layers():
        xt.nn.rms_norm(x, x[0])
        xt.nn.rope(x.reshape(1, 8, 512, 128), table, table)
        xt.nn.mlp(x, w[0], w[1], w3=w[2], activation="silu")
        xt.grouped_gemm(x, w, np.empty(8, "i4"))

    assert len(clean_reports(target, layers)) == 5
