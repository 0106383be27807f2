"""The loops that only sm_90 has: streamed weights, 8-bit floats, and attention with wgmma."""

import numpy as np
import pytest
from nn.nn_reference import attention, conv2d
from serving import check as check_attention
from support import Guarded, assert_product, bf16, check_gemm, random, wide

import xetile as xt
from xetile import epilogue as ep
from xetile.linalg.planning import repacking


@pytest.mark.parametrize(
    ("m", "dtype", "bits", "size", "symmetric", "tune"),
    [
        (1, bf16, 4, 128, True, {}),
        (16, bf16, 4, 128, False, {"wg_tile_shape": (16, 64), "global_kslicing_ratio": 2, "local_kslicing_ratio": 4}),
        (7, "f2", 4, 32, False, {"wg_tile_shape": (8, 64)}),
        (3, bf16, 4, 32, None, {}),
        (8, "f2", 8, 64, True, {"local_kslicing_ratio": 16}),
        (40, bf16, 8, None, False, {"wg_tile_shape": (16, 32)}),
    ],
)
def test_streamed_weights(m, dtype, bits, size, symmetric, tune):
    a, bias = random((m, 1408), dtype), random((300,), "f4")
    weights = xt.quantize(
        xt.asarray(random((1408, 300), "f4", 1)), bits, size, bool(symmetric), search=symmetric is None
    )
    out, given = Guarded(random((m, 300), "f4")), Guarded(a).array
    plan = xt.plan_gemm(given, weights, epilogue=[ep.bias(xt.asarray(bias))], out=out.array, tune=tune)
    assert "streaming" in str(plan)
    plan(given, weights, out=out.array)
    np.testing.assert_allclose(out.read(), wide(a) @ wide(xt.asnumpy(weights)) + bias, atol=2e-3)


@pytest.mark.parametrize(
    ("dtype", "recipe", "tune"),
    [
        (bf16, {"bits": 4}, {"wg_tile_shape": (256, 128), "dispatch_policy": "default"}),
        (bf16, {"bits": 4, "group_size": 32, "symmetric": False}, {"wg_tile_shape": (64, 192)}),
        (bf16, {"group_size": 32, "symmetric": False, "search": True}, {"global_kslicing_ratio": 6}),
        ("f2", {"bits": 4, "group_size": 48, "symmetric": False}, {"global_kslicing_ratio": 3}),
        ("f2", {"bits": 8, "group_size": None}, {"wg_tile_shape": (96, 128), "dispatch_policy": "stream_k"}),
        (bf16, {"bits": 8, "group_size": 64, "symmetric": False}, {"wg_tile_shape": (32, 192)}),
        (bf16, {"format": "fp8"}, {"wg_tile_shape": (192, 128)}),
        ("f2", {"format": "fp8", "group_size": 32}, {"wg_tile_shape": (32, 192), "wg_tile_k": 64}),
    ],
    ids=str,
)
def test_weights_that_are_dequantised_in_registers(dtype, recipe, tune):
    a, bias = random((2, 301, 1432), dtype), random((300,), "f4")
    weights = xt.quantize(xt.asarray(random((1432, 300), "f4", 1)), **recipe)
    out, given = Guarded(random((2, 301, 300), "f4")), xt.asarray(a)
    plan = xt.plan_gemm(given, weights, epilogue=[ep.bias(xt.asarray(bias))], out=out.array, tune=tune)
    assert "dequantised in registers" in str(plan)
    plan(given, weights, out=out.array)
    exact = xt.asnumpy(weights)
    errors = [x - (wide(a) @ wide(exact) + bias) for x in (out.read(), wide(a) @ wide(exact.astype(dtype)) + bias)]
    assert abs(errors[0]).max() <= 1.5 * abs(errors[1]).max()  # of rounding each weight once


@pytest.mark.parametrize(
    ("m", "n", "k", "dtype", "layouts"),
    [(1, 1001, 3001, "f4", "CCC"), (7, 70, 9000, "f4", "FCF"), (515, 3, 700, "f8", "FCC"), (2, 301, 777, "c8", "CCC")],
)
def test_a_few_wide_rows_are_streamed(m, n, k, dtype, layouts):
    a, b = (np.empty(shape, dtype, order) for shape, order in zip([(m, k), (k, n)], layouts, strict=False))
    assert "streamed from memory" in str(xt.plan_gemm(xt.asarray(a), xt.asarray(b)))
    check_gemm(m, n, k, dtype, layouts, batch=(2,))


@pytest.mark.parametrize("recipe", [{"symmetric": False}, {"bits": 8, "group_size": None}, {"format": "fp8"}], ids=str)
@pytest.mark.parametrize(("m", "way"), [(1, "streamed"), (19, "streamed"), (33, "of its own"), (700, "of its own")])
def test_float32_rows_meet_quantised_weights(m, way, recipe):
    a, weights = random((m, 1432), "f4"), xt.quantize(xt.asarray(random((1432, 300), "f4", 1)), **recipe)
    a[0] *= 1e35  # so that sums of the levels alone would overflow
    plan = xt.plan_gemm(given := xt.asarray(a), weights)
    assert way in str(plan)
    assert_product(xt.asnumpy(plan(given, weights)), a, xt.asnumpy(weights))


@pytest.mark.parametrize("store", [xt.pack, lambda w: w])
@pytest.mark.parametrize(("m", "k"), [(1, 520), (20, 4096)])
def test_a_gated_pair_of_few_rows_is_transposed(store, m, k):
    x, gate, up, bias = (random(shape, bf16, seed) for seed, shape in enumerate([(m, k), (k, 200), (k, 200), (200,)]))
    given = xt.asarray(x), *(store(xt.asarray(w)) for w in (gate, np.eye(200, dtype=bf16), up))
    assert "transposed" in str(xt.plan_gemm(*given[:2]))
    got = xt.asnumpy(xt.nn.mlp(*given[:3], w3=given[3], b3=xt.asarray(bias)))
    exact = np.maximum(wide(x) @ wide(gate), 0) * (wide(x) @ wide(up) + wide(bias))
    np.testing.assert_allclose(wide(got), exact, rtol=2**-6, atol=0.1)


def test_experts_in_mxfp4_and_a_gated_pair_of_them():
    rng, sizes = np.random.default_rng(0), [130, 0, 7, 263]
    codes, powers = rng.integers(0, 256, (3, 4, 320, 160), "u1"), rng.integers(120, 124, (3, 4, 320, 10), "u1")
    weights = [
        xt.quantize(xt.asarray(x), scales=xt.asarray(y), format="mxfp4") for x, y in zip(codes, powers, strict=True)
    ]
    x, (gate, down, up) = random((400, 320), bf16), (wide(xt.asnumpy(w)) for w in weights)
    got = xt.nn.mlp(xt.asarray(x), weights[0], weights[1], w3=weights[2], group_sizes=sizes)
    rows = np.split(wide(x), np.cumsum(sizes)[:-1])
    exact = np.vstack([(np.maximum(y @ gate[at], 0) * (y @ up[at])) @ down[at] for at, y in enumerate(rows)])
    np.testing.assert_allclose(wide(xt.asnumpy(got)), exact, atol=0.02 * abs(exact).max())


@pytest.mark.parametrize("dtype", [bf16, "i1", "f4"], ids=str)
@pytest.mark.parametrize("layouts", ["cc", "ff", "sc"])
def test_repacked_operands(monkeypatch, dtype, layouts):
    monkeypatch.setattr(repacking, "_is_cheaper", lambda *_: True)
    a, b, options = (
        random((3, 131, 203), dtype),
        random((203, 77), dtype, 1),
        {"precision": "tf32"} if dtype == "f4" else {},
    )
    given = Guarded(a, layouts[0]).array, Guarded(b, layouts[1]).array
    plan = xt.plan_gemm(*given, **options)
    assert str(plan).count("repacked") == 2
    assert_product(xt.asnumpy(plan(*given)), a, b, tf32=dtype == "f4")


def test_a_chain_of_launches_that_overlap_keeps_its_order():
    """Each product moves the columns one place, so any that read too early would show."""
    shift = xt.asarray(np.roll(np.eye(1024), 1, 1).astype(bf16))
    x, weights = np.arange(4 * 1024).reshape(4, 1024) % 251, xt.quantize(xt.asarray(shift, "f4") * 127, 8, None)
    here, there = (xt.asarray(x.astype(bf16)) for _ in range(2))

    def steps():
        for _ in range(50):
            xt.gemm(xt.gemm(here, weights, alpha=1 / 127, out=there), shift, out=here)

    replay = xt.record(steps)
    for _ in range(5):
        replay()
    np.testing.assert_array_equal(wide(xt.asnumpy(here)), np.roll(x, 600, 1))


def test_an_infinity_meets_streamed_weights():
    a, w = random((3, 512), bf16), np.abs(random((512, 64), "f4")) + 1
    a[1, 300] = np.inf
    got = wide(xt.asnumpy(xt.gemm(xt.asarray(a), xt.quantize(xt.asarray(w)))))
    assert (got[1] == np.inf).all() and np.isfinite(got[::2]).all()


@pytest.mark.parametrize("block", [(64, 64), (128, 128), (128, 192), (256, 192)])
def test_tiles_of_8_bit_floats(block):
    a, b = random((300, 528), xt.float8_e4m3fn), random((400, 528), xt.float8_e5m2, 1)
    got = xt.gemm(xt.asarray(a), xt.asarray(b).T, tune={"wg_tile_shape": block})
    assert_product(xt.asnumpy(got), a, b.T, tf32=True)


@pytest.mark.parametrize(
    ("queries", "lengths", "room", "options"),
    [
        (380, [700] * 2, 700, {"depth": 64}),
        (570, [570], 570, {"depth": 64, "causal": True}),
        (300, [400] * 2, 400, {"depth": 128, "heads": (2, 1)}),
        (520, [520], 520, {"depth": 128, "causal": True}),
        (130, [130] * 40, 130, {"depth": 80, "causal": True}),
        (200, [640, 77], 640, {"depth": 128, "causal": "lower_right", "page": 16, "window": 300, "softcap": 3.0}),
        (200, [512, 300], 512, {"depth": 64, "causal": "lower_right", "page": 256}),
    ],
)
@pytest.mark.parametrize("dtype", [bf16, "f2"], ids=str)
def test_attention_over_several_blocks(dtype, queries, lengths, room, options):
    check_attention(queries, lengths, room, dtype, **options)


@pytest.mark.parametrize(("depth", "heads"), [(16, 1), (64, 20), (80, 5), (128, 12), (208, 7), (256, 9)])
@pytest.mark.parametrize(
    ("dtype", "cache"), [(bf16, None), ("f2", "i1"), (bf16, xt.float8_e5m2), ("f2", xt.float8_e4m3fn)], ids=str
)
def test_decoding_in_one_launch_and_in_two(dtype, cache, depth, heads):
    options = {"page": 8, "depth": depth, "heads": (2 * heads, 2), "scales": None if cache is None else "head"}
    for room in 56, 1504:
        check_attention(1, [room, 9, room - 35], room, dtype, cache, **options)


@pytest.mark.parametrize(
    ("images", "filters", "dtype", "options"),
    [
        ((2, 14, 15, 64), (64, 3, 3), bf16, {}),
        ((40, 28, 28, 64), (256, 3, 3), bf16, {}),
        ((3, 17, 9, 128), (200, 3, 2), "f2", {"stride": (2, 3), "padding": ((2, 0), (1, 3)), "dilation": (2, 1)}),
        ((1, 7, 7, 512), (512, 3, 3), bf16, {}),
        ((2, 9, 9, 64), (24, 1, 1), bf16, {"stride": (2, 2), "padding": ((0, 0), (0, 0))}),
        ((2, 12, 11, 96), (40, 3, 5), bf16, {}),
        ((1, 1, 30, 24), (1, 1, 3), "f2", {"stride": (8, 8)}),
        ((2, 30, 31, 3), (64, 7, 7), bf16, {"stride": (2, 2), "padding": ((3, 3), (3, 3))}),
        ((2, 12, 11, 48), (40, 3, 3), "i1", {}),
        ((2, 12, 11, 48), (40, 3, 3), "f4", {"stride": (1, 2)}),
        ((2, 12, 11, 16), (40, 2, 3), "f8", {}),
        ((3, 20, 45, 2), (16, 2, 9), "f2", {"stride": (1, 3), "dilation": (2, 2), "padding": ((0, 1), (5, 2))}),
        ((2, 12, 40, 30), (40, 3, 5), "i1", {}),
    ],
)
def test_convolutions_through_im2col_maps(images, filters, dtype, options):
    x, w, options = random(images, dtype), random((*filters, images[3]), dtype, 1), {"padding": ((1, 1),) * 2} | options
    with xt.compiling_for("sm_90") as kernels:
        xt.nn.conv2d(x, w, **options)
    assert any(b".im2col" in x.code for x in kernels)
    got = xt.nn.conv2d(Guarded(x).array, xt.asarray(w), **options, out_dtype={"i1": "i4", "f8": "f8"}.get(dtype, "f4"))
    np.testing.assert_allclose(xt.asnumpy(got), conv2d(x, w, **options), atol=5e-3)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("block", [(128, 64), (64, 64)])
def test_a_stage_is_not_filled_again_before_the_lanes_have_read_it(dtype, block):
    """That takes a busy card to show. Sums of small integers are exact."""
    a, b = (np.rint(random((2048, 2048), dtype, seed)) for seed in (0, 1))
    got = xt.gemm(xt.asarray(a), xt.asarray(b), tune={"wg_tile_shape": block, "sg_tile_shape": (32, 32)})
    np.testing.assert_array_equal(xt.asnumpy(got), a @ b)


@pytest.mark.parametrize("depth", [32, 64, 128, 192, 256])
@pytest.mark.parametrize(
    ("kind", "rows", "causal"),
    [(None, 0, True), (bool, 1, False), (bool, 1, True), (bool, 640, False), (bf16, 640, True), ("f4", 640, False)],
    ids=str,
)
def test_attention_with_more_blocks_than_the_card_holds(depth, kind, rows, causal):
    q, k, v = (random((1, 1, 640, depth), bf16, seed) for seed in range(3))
    mask = kind and (random((rows, 640), "f4") > -0.5 if kind is bool else random((rows, 640), kind))
    heads = [xt.asarray(x.repeat(120, 1)) for x in (q, k, v)]
    got = wide(xt.asnumpy(xt.nn.attention(*heads, kind and xt.asarray(mask), causal)))
    assert (got == got[:, :1]).all()
    np.testing.assert_allclose(got[:, :1], attention(q, k, v, mask, causal), atol=0.03)
