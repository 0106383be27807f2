"""Tile operations in kernels that numba-dpex types."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from sample_kernels import clean_reports
from support import GPUS, Guarded, bf16, random

import xetile as xt
from xetile import group, tile

if sys.version_info >= (3, 12):
    pytest.skip("numba-dpex has no release for this Python", allow_module_level=True)

from xetile import dpex
from xetile.dpex import kernel_api as kapi

SLOW = pytest.mark.slow
everywhere = pytest.mark.parametrize("target", ["cpu", *(pytest.param(x, marks=SLOW) for x in ("pvc", "dg2"))])
layer = runpy.run_path(str(Path(__file__).parents[2] / "examples/dpex_gemm.py"))["layer"]
ROWS, WIDTH = 8, 32


@pytest.mark.parametrize("target", ["cpu", *(pytest.param(x, marks=SLOW) for x in GPUS)])
@pytest.mark.parametrize(("dtype", "layouts"), [(bf16, "CC"), ("f4", "cF")])
def test_the_example(emulate, target, dtype, layouts):
    emulate(target)
    a, b, bias = random((45, 70), dtype), random((70, 72), dtype, 1), random(72, "f4")
    out = Guarded(np.zeros((45, 72), "f4"))
    layer(Guarded(a, layouts[0]).array, Guarded(b, layouts[1]).array, xt.asarray(bias), out.array)
    np.testing.assert_allclose(out.read(), np.maximum(a.astype("f8") @ b.astype("f8") + bias, 0), atol=1e-4)


@SLOW
@pytest.mark.parametrize("arch", ["pvc", "bmg"])
def test_the_examples_loop_has_at_most_3_instructions_for_a_dpas(ocloc, arch):
    x, bias = np.zeros((4096, 4096), bf16), np.zeros(4096, "f4")
    (report,) = clean_reports(arch, lambda: layer(x, x, bias, np.zeros((4096, 4096), "f4")))
    assert len(report.main_loop) <= 3 * report.main_loop.count("dpas") == 96
    assert all("block2d" in name for name in report.main_loop.messages)


@dpex.device_func
def extremes(x):
    return tile.reduce(x, "min", 1), tile.reduce(x, "max", axis=1)


@dpex.device_func
def stretched(x, gain):
    low, high = extremes(x)
    return (x - low) * gain / (high - low)


@everywhere
def test_arithmetic_slices_device_functions_and_control_flow(emulate, target):
    @dpex.kernel
    def mixed(x, out, places, gain, trips):
        batch = tile.group_id()
        y = tile.load(x[batch], 0, 0, (ROWS, WIDTH // 2), hints=("streaming", "cached"))
        old = total = tile.zeros(y.shape, np.float32)
        for trip in range(trips):
            if trip == batch:
                continue
            old, total = total, total + abs(-y) * trip
        tile.store(x[batch], 0, 0, tile.zeros((1, 1), x.dtype))
        tile.store(out[-1 - batch], 0, 0, total - old + stretched(y, gain) + (y > 0).astype("i4") + y[0:1, :] ** 2)
        tile.store(places.T, 0, batch, tile.argmax(y, 1))

    emulate(target)
    x, out, places = random((3, ROWS, WIDTH), "f2"), xt.zeros((3, ROWS, 16), "f4"), xt.zeros((3, ROWS), "i4")
    dpex.call_kernel(mixed, dpex.tile_range(3), xt.asarray(x), out, places, 0.5, 3)
    y = x[..., :16].astype("f8")
    scaled = (y - y.min(2, keepdims=True)) * 0.5 / np.ptp(y, 2, keepdims=True)
    wanted = abs(y) * np.reshape([2, 2, 1], (3, 1, 1)) + scaled + (y > 0) + y[:, :1] ** 2
    np.testing.assert_allclose(xt.asnumpy(out)[::-1], wanted, atol=1e-5)
    np.testing.assert_array_equal(xt.asnumpy(places), y.argmax(2))


@everywhere
def test_tiles_beside_items_local_accessors_barriers_and_atomics(emulate, target):
    @dpex.kernel
    def both(item, x, shared, sums, counts):
        own = kapi.PrivateArray(2, np.int32)
        own[0] = item.get_local_id(0)
        if own[0] == 0:
            for col in range(16):
                shared[1, col] = x[1, col]
            kapi.AtomicRef(counts, 0).fetch_add(np.int32(1))
        tile.store(shared, 0, 0, tile.load(x, 0, 0, (1, 16)))
        kapi.group_barrier(item.get_group())
        tile.atomic_update("fadd", sums, 0, 0, tile.load(shared, 0, 0, (2, 16)))
        tile.fence(scope="group")
        if tile.atomic("iadd", counts[1:], tile.sub_group_id() + 1, hints=("uncached", "write_back")) < 0:
            counts[0] = -1

    emulate(target)
    x, sums, counts = random((2, 16), "i1").astype("f4"), xt.zeros((2, 16), "f4"), xt.zeros(2, "i4")
    shared = kapi.LocalAccessor((2, 16), np.float32)
    dpex.call_kernel(both, dpex.tile_range(3, sub_groups=2), xt.asarray(x), shared, sums, counts)
    np.testing.assert_array_equal(xt.asnumpy(sums), 6 * x)
    assert xt.asnumpy(counts).tolist() == [3, 9]


def test_the_main_loop_printing_and_the_hosts_arrays(capsys):
    @dpex.kernel
    def product(a, out):
        group.gemm(a, a.T, out)
        tile.print("rows:", a.shape[0])

    a, out = random((20, 30), "f8"), np.zeros((20, 20))
    dpex.call_kernel(product, dpex.tile_range(1), a, out)
    np.testing.assert_allclose(out, a @ a.T, atol=1e-12)
    assert capsys.readouterr().out == "rows: 20\n"


@SLOW
def test_cache_hints_reach_the_messages(ocloc):
    @dpex.kernel
    def hinted(x):
        row, col = divmod(tile.group_id(), 4)
        y = tile.load(x[1], row, col * 16, (8, 16), ("streaming", "cached"))
        tile.store(x[0], row, min(col * 16, 32), y, hints=("uncached", "write_back"))

    (report,) = clean_reports("pvc", lambda: dpex.call_kernel(hinted, dpex.tile_range(8), np.zeros((2, 64, 64), "f4")))
    sent = {name for name in report.instructions.messages if ".a64" in name}
    assert sent == {"load_block2d.ugm.d32.a64.st.ca", "store_block2d.ugm.d32.a64.uc.wb"}


def run_time_shape(x):
    tile.store(x, 0, 0, tile.zeros((x.shape[0], 16)))


def shapes_differ(x):
    tile.store(x, 0, 0, tile.zeros((2, 16)) + tile.zeros((3, 16)))


def changes_shape(x):
    y = tile.zeros((2, 16))
    for _ in range(x.shape[0]):
        y = y[0:1, :]
    tile.store(x, 0, 0, y)


@dpex.device_func
def forever(x):
    return forever(x)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (run_time_shape, r"(?s)two positive constants.*tile.zeros\(\(x.shape"),
        (shapes_differ, "do not broadcast"),
        (changes_shape, r"Cannot unify tile\(2 x 16"),
        (lambda x: forever(x), "recursion"),
    ],
)
def test_mistakes(function, words):
    with pytest.raises(tile.KernelError, match=words):
        dpex.call_kernel(dpex.kernel(function), dpex.tile_range(1), xt.zeros((4, 16), "f4"))


def test_tiles_need_a_tile_range_and_spirv():
    kernel, x = dpex.kernel(shapes_differ), xt.zeros((4, 16), "f4")
    with pytest.raises(Exception, match=r"launched over dpex.tile_range"):
        dpex.call_kernel(kernel, dpex.Range(1), x)
    with xt.compiling_for("sm_90"), pytest.raises(TypeError, match="sm_90 cannot run"):
        dpex.call_kernel(kernel, dpex.tile_range(1), x)


def test_a_recording_refuses_these_kernels():
    @dpex.kernel
    def fill(item, x):
        x[item.get_id(0)] = 1

    x = xt.zeros((8, 32))
    for call in lambda: dpex.call_kernel(fill, dpex.Range(32), x[0]), lambda: layer(x, x.T, x[0, :8], xt.zeros((8, 8))):
        with pytest.raises(RuntimeError, match="numba-dpex compiles this kernel, which xt.record cannot replay"):
            xt.record(call)


@dpex.device_func
def softmax_of(x):
    weights = tile.exp(x - tile.reduce(x, "max", 1))
    return weights / tile.reduce(weights, "sum", 1), tile.argmax(x, 1)


@everywhere
def test_group_tiles_beside_numbas_own_statements(emulate, target):
    @dpex.kernel
    def mixed(x, gains, out, places):
        row = tile.group_id() * 16
        first = group.load(x, row, 0, (16, 64), clip=True)
        i, j = group.indices((16, 64))
        old = total = group.zeros((16, 64))
        bins = group.fold(total, "sum", 1)
        for k, part in group.pipeline(0, x.shape[0], group.down(x, 0, (16, 64))):
            if gains[k // 16] < np.float32(0):
                continue
            old, total = total, total + abs(part) * gains[k // 16]
            bins += group.fold(part, "sum", 1)
        shares, best = softmax_of(first)
        tile.store(out, row, 0, shares + total - 2 * old + tile.reduce(bins, "sum", 1) + (i - j).astype("f4"))
        tile.store(places, row, 0, best)

    emulate(target)
    x, gains = random((64, 50), "f4"), np.float32([2, -1, 3, 0.5])
    out, places = xt.zeros((64, 50), "f4"), xt.zeros((64, 1), "i4")
    dpex.call_kernel(mixed, dpex.tile_range(4), xt.asarray(x), xt.asarray(gains), out, places)
    parts, (i, j) = x.astype("f8").reshape(4, 16, 50), np.indices((16, 50))
    old = 2 * abs(parts[0]) + 3 * abs(parts[2])
    shared = 0.5 * abs(parts[3]) - old + parts[[0, 2, 3]].sum((0, 2))[:, None] + i - j
    wanted = np.exp(parts) / np.exp(parts).sum(2, keepdims=True) + shared
    np.testing.assert_allclose(xt.asnumpy(out).reshape(4, 16, 50), wanted, atol=1e-4)
    np.testing.assert_array_equal(xt.asnumpy(places)[:, 0], x.argmax(1))
