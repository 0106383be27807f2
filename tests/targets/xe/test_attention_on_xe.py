"""Each of Xe's attention kernels as machine code, and what decoding reads."""

import sys
from pathlib import Path

import numpy as np
import pytest
from support import bf16, random

import xetile as xt
from xetile.cli.compile import schedule_for

sys.path.append(str(Path(__file__).parents[2] / "nn"))
import nn_reference as reference
from nn_support import assert_close, on_device

pytestmark = pytest.mark.slow


def operands(queries, keys, depth, dtype=bf16, heads=(2, 1)):
    shapes = (heads[0], queries, depth), (heads[1], keys, depth), (heads[1], keys, depth)
    return [random((1, *shape), dtype, seed) for seed, shape in enumerate(shapes)]


def check(q, k, v, mask=None, **options):
    expected = reference.attention(q, *(np.nan_to_num(x.astype("f4")) for x in (k, v)), mask, **options)
    assert_close(xt.nn.attention(*on_device(q, k, v, mask), **options), expected, 16)


@pytest.mark.parametrize(
    ("target", "depth", "keys", "dtype", "causal"),
    [
        ("pvc", 64, 200, "f2", False), ("bmg", 72, 99, bf16, True), ("pvc", 20, 70, bf16, True),
        ("dg2", 64, 101, "f2", False), ("dg2", 160, 40, bf16, True), ("dg2", 128, 70, bf16, True),
    ],
)  # fmt: skip
def test_scores_that_rise_fall_and_are_huge(interpret, target, depth, keys, dtype, causal):
    interpret(target)
    q, k, v = operands(75, keys, depth, dtype)
    rising = (k * np.linspace(0.1, 6, keys)[:, None]).astype(dtype)
    for x, scale in (k, None), (rising, None), (rising[:, :, ::-1].copy(), 1.0), (k, 1e4):
        check(q, x, v, causal=causal, scale=scale)


@pytest.mark.parametrize("scale", [0.0, -0.5])
def test_scales_that_are_not_positive(interpret, scale):
    interpret("pvc")
    check(*operands(20, 40, 32), causal=True, scale=scale)


@pytest.mark.parametrize(("target", "queries"), [("pvc", 20), ("dg2", 20), ("pvc", 1), ("dg2", 1), ("mtl", 1)])
def test_masks_hide_whole_blocks_and_what_is_in_them(interpret, target, queries):
    interpret(target)
    q, k, v = operands(queries, 301, 32)
    mask = random((2, 1, 301), "f4") - 1000
    mask[..., :70] = mask[..., 280:] = mask[1, :, 100:200] = -np.inf
    check(q, k, v, mask)
    k[:, :, 290], v[:, :, 5] = np.nan, np.nan
    check(q, k, v, mask)


@pytest.mark.parametrize(("target", "cores", "heads"), [("pvc", 64, (8, 2)), ("dg2", 32, (8, 1))])
def test_one_query_reads_a_long_cache_once_in_block_messages(emulate, target, cores, heads):
    emulate(target)
    q, k, v = operands(1, 1024, 128, heads=heads)
    with xt.counting_traffic() as launches:
        check(q, k, v)
    assert launches[0].groups >= cores
    assert k.nbytes + v.nbytes <= launches[0].block_loads.bytes <= k.nbytes + v.nbytes + launches[0].groups * q.nbytes
    assert launches[0].gathers.bytes <= launches[0].groups * q.nbytes


@pytest.mark.parametrize(("target", "cores"), [("pvc", 64), ("dg2", 32)])
@pytest.mark.parametrize("bits", [None, 4])
def test_decoding_reads_each_weight_once_in_block_messages(emulate, target, cores, bits):
    emulate(target)
    a, w = xt.asarray(random((3, 1024), bf16)), xt.asarray(random((1024, 1024), bf16))
    w = xt.quantize(w, bits=bits) if bits else xt.pack(w)
    with xt.counting_traffic() as launches:
        xt.gemm(a, w)
    (moved,), words = launches, 1024 * 1024 * (bits or 16) // 8
    activations = 1024 // xt.plan_gemm(a, w).tune["sg_tile_shape"][1] * a.nbytes
    assert moved.groups >= cores and moved.block_loads.bytes >= words
    assert moved.block_loads.bytes + moved.gathers.bytes <= activations + words + 5 * (w.nbytes - words)  # and scales


@pytest.mark.parametrize("arch", ["pvc", "bmg", "dg2"])
@pytest.mark.parametrize("sizes", [(1, 768, 768), (8, 14336, 4096), (2, 256, 8192), (5, 4096, 11008)], ids=str)
def test_decoding_has_a_group_for_each_core_and_one_row_of_sub_groups(arch, sizes):
    schedule = schedule_for(arch, "bf16", *sizes)
    assert schedule.launch.groups >= schedule.machine.cores and schedule.config.team[0] == 1
