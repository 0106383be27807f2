"""Every dispatch policy as a real kernel: right for any K, and the same bits on every run."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import GPUS, assert_product, bf16, check_gemm, random

import xetile as xt
from xetile.runtime.devices import default_device
from xetile.tuning import SnakeSwizzle

POLICIES = {
    "global": {"global_kslicing_ratio": 3},
    "local": {"local_kslicing_ratio": 4},
    "both, snake": {"global_kslicing_ratio": 2, "local_kslicing_ratio": 2, "group_swizzle_policy": SnakeSwizzle(2)},
    "stream_k": {"dispatch_policy": "stream_k"},
}
SMALL_TILES = {"wg_tile_shape": (16, 32), "sg_tile_shape": (8, 16)}
each_policy = pytest.mark.parametrize("policy", POLICIES)


@each_policy
@settings(max_examples=25)
@given(
    m=st.integers(40, 90),
    n=st.integers(100, 150),
    k=st.sampled_from([3, 5, 31, 64, 257, 1120, 2001]),
    block=st.tuples(st.integers(5, 100), st.integers(5, 200)),
    depth=st.sampled_from([7, 32, 256]),
    batch=st.integers(1, 3),
)
def test_any_problem_on_the_cpu(policy, m, n, k, block, depth, batch):
    check_gemm(m, n, k, batch=(batch,), tune=POLICIES[policy] | {"wg_tile_shape": block, "wg_tile_k": depth})


@each_policy
def test_the_other_cpu_loops_and_an_empty_k(policy):
    check_gemm(2, 100, 3001, "i1", "CFC", tune=POLICIES[policy] | {"wg_tile_k": 64})
    check_gemm(9, 11, 0, tune=POLICIES[policy])
    check_gemm(9, 11, 29, tune=POLICIES[policy])


@each_policy
def test_the_same_bits_on_every_run(policy):
    a, b = random((65, 1024), "f4"), random((1024, 4096), "f4", 1)
    plan = xt.plan_gemm(
        *(arrays := (xt.asarray(a), xt.asarray(b))), tune=POLICIES[policy] | {"wg_tile_shape": (65, 900)}
    )
    results = [xt.asnumpy(plan(*arrays)) for _ in range(20)]
    assert_product(results[0], a, b)
    assert all(result.tobytes() == results[0].tobytes() for result in results)


def test_slices_are_summed_in_order_of_k():
    """2**24 + 1 is not a float32, so the order shows."""
    a = np.zeros((40, 600), "f4")
    a[:, 0], a[:, 200], a[:, 400] = 1, 2**24, -(2**24)
    b = xt.asarray(np.ones((600, 40), "f4"))
    assert not xt.asnumpy(xt.gemm(xt.asarray(a), b, tune={"global_kslicing_ratio": 3})).any()
    assert (xt.asnumpy(xt.gemm(xt.asarray(a[:, ::-1].copy()), b, tune={"global_kslicing_ratio": 3})) == 1).all()


def test_a_deep_product_is_split_by_default():
    a = xt.asarray(np.zeros((64, 262144), "f4"))
    tune = xt.plan_gemm(a, a.T).tune
    if default_device().machine.cores > 1:
        assert tune["global_kslicing_ratio"] > 1 or tune["dispatch_policy"] == "stream_k"


@pytest.mark.slow
@pytest.mark.parametrize("target", GPUS)
@each_policy
def test_on_the_emulated_gpus(emulate, target, policy):
    emulate(target)
    tune = POLICIES[policy] | SMALL_TILES
    runs = [check_gemm(37, 72, 1152, bf16, batch=(2,), out_dtype="f4", tune=tune) for _ in range(3)]
    assert runs[0].tobytes() == runs[1].tobytes() == runs[2].tobytes()
    if target != "bmg":  # whose gathers are pvc's
        for k in 1002, 131, 3:  # slices that are ragged, start inside a word, or are empty
            check_gemm(37, 71, k, bf16, "ccc", out_dtype="f4", tune=tune)


@pytest.mark.slow
def test_slices_that_start_inside_a_word_of_an_aligned_matrix(emulate):
    emulate("pvc")
    for k, ratio in (1002, 2), (40, 4):
        check_gemm(37, 72, k, bf16, tune=SMALL_TILES | {"global_kslicing_ratio": ratio})


@pytest.mark.slow
def test_stream_k_with_several_regions_of_uneven_groups(emulate):
    """XeTLA's partition of 1024 x 1024 x 1120, where it finds a tile's first group wrongly: 4 x 4 tiles of 35 steps."""
    emulate("pvc")
    check_gemm(64, 128, 1120, bf16, out_dtype="f4", tune=SMALL_TILES | {"dispatch_policy": "stream_k"})
