"""A numba-dpex kernel keeps float64's precision, leaves read-only arrays alone, and runs on in-order queues."""

import math
import sys

import dpnp
import numpy as np
import pytest
from processes import run
from support import random

import xetile as xt
from xetile import tile

if sys.version_info >= (3, 12):
    pytest.skip("numba-dpex has no release for this Python", allow_module_level=True)

from xetile import dpex
from xetile.dpex import kernel_api as kapi

import numba_dpex  # isort: skip

SLOW = pytest.mark.slow


@dpex.kernel
def product(a, b, out, m: tile.Constant):
    acc = tile.zeros((m, 16))
    for k in range(0, a.shape[1], 16):
        acc = tile.mma(tile.load(a, 0, k, (m, 16)), tile.load(b, k, 0, (16, 16)), acc)
    tile.store(out, 0, 0, acc)


@pytest.mark.parametrize(
    ("target", "dtype", "rows"),
    [
        ("cpu", "f8", 24),
        *(pytest.param(*x, marks=SLOW) for x in [("cpu", "f4", 8), ("cpu", "f4", 40), ("pvc", "f8", 8)]),
    ],
)
def test_a_loop_of_products_whose_sums_exceed_the_registers(emulate, target, dtype, rows):
    emulate(target)
    a, b, out = random((rows, 40), dtype), random((40, 16), dtype, 1), xt.zeros((rows, 16), "f8")
    dpex.call_kernel(product, dpex.tile_range(1), xt.asarray(a), xt.asarray(b), out, rows)
    np.testing.assert_allclose(xt.asnumpy(out), a.astype("f8") @ b, rtol=0, atol=100 * np.finfo(dtype).eps)


@dpex.device_func
def stepped(total, narrow, x, step):
    return total + step, narrow + x


@dpex.kernel
def floats(x, out, step, factor: tile.Constant):
    y, j = tile.load(x, 0, 0, (1, 16)), tile.indices((1, 16))[1]
    total, narrow = tile.zeros((1, 16)), tile.zeros((1, 16), "f4")
    for i in range(x.shape[0]):
        total, narrow = stepped(total, narrow, y, j * step + tile.full((1, 16), x[i]))
    tile.store(out, 0, 0, total / 16 + narrow / 16 + j * 0.1 + j / 3 + tile.sqrt(j) * factor + tile.exp(step))


def test_floats_are_as_wide_as_the_arrays():
    x, j = random(16, "f8"), np.arange(16)
    dpex.call_kernel(floats, dpex.tile_range(1), xt.asarray(x), out := xt.zeros(16, "f8"), 0.3, 0.7)
    wanted = j * 0.3 + x.mean() + x + j * 0.1 + j / 3 + np.sqrt(j) * 0.7 + np.exp(0.3)
    np.testing.assert_allclose(xt.asnumpy(out), wanted, rtol=0, atol=1e-14)


def test_numbas_functions_of_integers_are_float64():
    @dpex.kernel
    def functions(item, small, out):
        i = small[item.get_id(0)]
        out[item.get_id(0)] = math.sqrt(i) + dpnp.log(i) + math.atan2(i, i + 1) + math.pow(i, 0.3) + i / 7 + i * 0.1

    for dtype in "i1", "i4":
        i = np.arange(1.0, 5)
        dpex.call_kernel(functions, dpex.Range(4), dpnp.asarray(i, dtype), out := dpnp.zeros(4))
        wanted = np.sqrt(i) + np.log(i) + np.arctan2(i, i + 1) + i**0.3 + i / 7 + i * 0.1
        np.testing.assert_allclose(dpnp.asnumpy(out), wanted, rtol=1e-15)


def test_a_helper_that_changes_state_is_refused():
    rows = iter(range(9))
    following = tile.function(lambda x: tile.load(x, next(rows), 0, (1, 1)))

    @dpex.kernel
    def walk(x):
        for _ in range(x.shape[0]):
            tile.store(x, 0, 0, following(x))

    with pytest.raises(tile.KernelError, match=r"(?s)`rows`|has changed.*following\(x\)"):
        dpex.call_kernel(walk, dpex.tile_range(1), xt.zeros((3, 1), "f4"))


MATRIX = numba_dpex.DpnpNdArray(2, "C", numba_dpex.int32)


@dpex.device_func(numba_dpex.void(MATRIX))
def clear(x):
    x[0, 0] = 0


@dpex.device_func(numba_dpex.int32(MATRIX))
def first(x):
    return x[0, 0]


@dpex.device_func
def rows_of(x, y):
    return x[0], y[0]


def stores(item, x, out):
    x[0, 0] = out[0, 0]


def through_a_view(item, x, out):
    rows_of(x, out)[0][::2][1] += 1


def through_a_choice(item, x, out):
    (out, x)[out[0, 0] + 1][0, 1] = 0


def through_a_signature(item, x, out):
    clear(x)


def atomically(item, x, out):
    kapi.AtomicRef(x[1], 0).fetch_add(np.int32(1))


def through_flat(item, x, out):
    x.flat[1] = 0


def only_reads(item, x, out):
    source, target = rows_of(x, out)
    target[::2][1] = source[::2][1] + first(x) + kapi.AtomicRef(x[1], 0).load()
    either = x if out[1, 0] == 0 else out
    kapi.AtomicRef(target, 0).fetch_add(either[1, 1])


def read_only():
    x = dpnp.ones((2, 4), dtype="i4")
    x.flags.writable = False
    return x


WRITERS = stores, through_a_view, through_a_choice, through_a_signature, atomically, through_flat
OFTEN = {(stores, "Range"), (atomically, "tile_range"), (through_a_view, "NdRange")}
SPACES = {"Range": dpex.Range(1), "NdRange": dpex.NdRange((1,), (1,)), "tile_range": dpex.tile_range(1)}
WRITES = [*OFTEN, *((x, space) for x in WRITERS for space in ("Range", "tile_range") if (x, space) not in OFTEN)]


@pytest.mark.parametrize(
    ("function", "space"), [pytest.param(*x, marks=[SLOW] * (x not in OFTEN)) for x in sorted(WRITES, key=str)]
)
def test_a_read_only_array_is_not_written(function, space):
    x, out, kernel = read_only(), dpnp.zeros((2, 4), dtype="i4"), dpex.kernel(function)
    with pytest.raises(ValueError, match="x is read-only|readonly"):
        dpex.call_kernel(kernel, SPACES[space], x, out)
    with pytest.raises(ValueError, match="x is read-only|readonly"):
        dpex.call_kernel_async(kernel, SPACES[space], (), x.get_array() if function is stores else x, out)
    assert (x == 1).all()


@pytest.mark.parametrize("space", ["Range", pytest.param("tile_range", marks=SLOW)])
def test_a_read_only_array_is_read(space):
    dpex.call_kernel(dpex.kernel(only_reads), SPACES[space], read_only(), out := dpnp.zeros((2, 4), dtype="i4"))
    assert dpnp.asnumpy(out)[0].tolist() == [1, 0, 3, 0]


@SLOW
def test_an_in_order_queue_drains_while_the_gil_is_held(tmp_path):
    script = """
        import ctypes, dpctl, faulthandler, glob, math, os
        from xetile import dpex, tile
        faulthandler.dump_traceback_later(100, exit=True)

        @dpex.kernel
        def slow(item, x):
            for _ in range(20):
                x[item.get_id(0)] = math.cos(x[item.get_id(0)])

        queue = dpctl.SyclQueue(property="in_order")
        x = dpnp.asarray(np.zeros(10_000_000, "f4"), sycl_queue=queue)
        queue.wait()
        library = ctypes.PyDLL(glob.glob(os.path.dirname(dpctl.__file__) + "/libDPCTLSyclInterface.so*")[0])
        event = dpex.call_kernel_async(slow, dpex.Range(x.size), (), x)[1]
        dpex.call_kernel_async(slow, dpex.Range(x.size), (event,), x)
        library.DPCTLQueue_Wait(ctypes.c_void_p(queue.addressof_ref()))
        doubled = dpex.kernel(lambda x: tile.store(x, 0, 0, 2 * tile.load(x, 0, 0, (1, 1))))
        dpex.call_kernel_async(doubled, dpex.tile_range(1), (event,), x)
        print(f"{float(x[0]):.4f} {float(x[-1]):.4f}")
    """
    assert run(script, tmp_path) == "1.4782 0.7391"
