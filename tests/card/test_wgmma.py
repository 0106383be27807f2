"""The wgmma loop: each way to a stage and from it, under each dispatch policy. compute-sanitizer runs this file too."""

import numpy as np
import pytest
from support import Guarded, assert_product, bf16, check_gemm, random

import xetile as xt
from xetile import epilogue as ep

TYPES = {"bf16": (bf16, {}), "fp16": ("f2", {}), "tf32": ("f4", {"precision": "tf32"}), "int8": ("i1", {})}
POLICIES = {
    "default": {"dispatch_policy": "default"},
    "snake": {"dispatch_policy": "default", "group_swizzle_policy": "snake:4"},
    "global k-slicing": {"global_kslicing_ratio": 3},
    "local k-slicing": {"local_kslicing_ratio": 4, "global_kslicing_ratio": 2},
    "stream-K": {"dispatch_policy": "stream_k"},
}


def tile(rows, cols, **more):
    return {"wg_tile_shape": (rows, cols), "sg_tile_shape": (16, cols), "dispatch_policy": "default"} | more


@pytest.mark.parametrize("layouts", ["CCC", "CFC", "FCF", "FFC", "cCc", "Ffs"])
@pytest.mark.parametrize("name", TYPES)
def test_types_and_layouts(name, layouts):
    dtype, options = TYPES[name]
    check_gemm(200, 328, 1100, dtype, layouts, (2,), tune=tile(128, 128), **options)


@pytest.mark.parametrize("layouts", ["CCC", "FFC", "fcc"])
@pytest.mark.parametrize(
    "shape", [(64, 8), (64, 96), (64, 256), (128, 24), (128, 192), (128, 256), (256, 64), (256, 256)], ids=str
)
def test_tiles(shape, layouts):
    check_gemm(600, 520, 330, bf16, layouts, tune=tile(*shape, prefetch_distance=2))


@pytest.mark.parametrize(("a", "b"), [("u1", "i1"), ("i1", "u1"), ("u1", "u1")])
def test_bytes_of_either_sign(a, b):
    check_gemm(130, 300, 700, a, b_dtype=b, tune=tile(128, 256))


@pytest.mark.parametrize("out", ["f4", "f2", "f8"])
def test_other_results(out):
    a, b = random((136, 96), bf16) // 1, random((96, 256), bf16, 1) // 1
    got = xt.gemm(xt.asarray(a), xt.asarray(b), out_dtype=out, tune=tile(128, 256))
    np.testing.assert_array_equal(xt.asnumpy(got), a.astype("f8") @ b.astype("f8"))


@pytest.mark.parametrize("block", [(512, 512), (40, 72), (384, 320), (7, 3)], ids=str)
def test_blocks_that_are_not_the_hardwares(block):
    check_gemm(
        530, 400, 200, bf16, tune={"wg_tile_shape": block, "sg_tile_shape": (32, 64), "global_kslicing_ratio": 2}
    )


def test_work_groups_take_many_blocks_in_turn():
    check_gemm(256, 384, 136, bf16, batch=(3, 50), tune=tile(256, 128))


def test_empty_slices_of_k():
    check_gemm(64, 64, 200, bf16, tune={"global_kslicing_ratio": 3, "local_kslicing_ratio": 4})


@pytest.mark.parametrize("rows", [128, 256])
@pytest.mark.parametrize("policy", POLICIES)
def test_an_epilogue_is_applied_once(policy, rows):
    a, b, bias = random((700, 2500), bf16) // 1, random((2500, 520), bf16, 1) // 1, random((520,), "f4") // 1
    tune = {"wg_tile_shape": (rows, 128), "sg_tile_shape": (16, 128)} | POLICIES[policy]
    got = xt.gemm(*map(xt.asarray, (a, b)), epilogue=[ep.bias(xt.asarray(bias)), ep.relu()], out_dtype="f4", tune=tune)
    np.testing.assert_array_equal(xt.asnumpy(got), np.maximum(a.astype("f8") @ b.astype("f8") + bias, 0))


@pytest.mark.parametrize(
    ("dtype", "shape", "layouts", "ratio"),
    [(bf16, (70, 23, 40000), "CFF", 100), ("f4", (130, 75, 9000), "FCC", 13), ("f8", (5, 9, 70000), "CCs", 256)],
    ids=str,
)
def test_a_second_launch_adds_many_slices(dtype, shape, layouts, ratio):
    m, n, k = shape
    hosts = random((m, k), dtype) // 1, random((k, n), dtype, 1) // 1, random((m, n), "f4") // 1
    (a, b, out), tune = map(Guarded, hosts, layouts), {"global_kslicing_ratio": ratio}
    plan = xt.plan_gemm(a.array, b.array, out.array, out=out.array, tune=tune)
    assert "in 2 pieces" in str(plan)
    plan(a.array, b.array, out=out.array)
    np.testing.assert_array_equal(out.read(), hosts[0].astype("f8") @ hosts[1].astype("f8") + hosts[2])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [bf16, "f4"], ids=["wgmma", "plain"])
@pytest.mark.parametrize("policy", POLICIES)
def test_a_thousand_runs_give_the_same_bits(policy, dtype):
    a, b = random((1500, 3000), dtype), random((3000, 1400), dtype, 1)
    left, right = xt.asarray(a), xt.asarray(b)
    first, differs = xt.gemm(left, right, out_dtype="f4", tune=POLICIES[policy]), False
    assert_product(xt.asnumpy(first), a, b)
    for _ in range(1000):
        out = first * np.nan
        xt.gemm(left, right, out=out, tune=POLICIES[policy])
        differs = differs | (out.view("i4") != first.view("i4")).any()
    assert not differs
