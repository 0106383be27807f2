"""Vectors, batches, strides, `out`, `order`, `axes` and placement, against NumPy."""

import itertools

import numpy as np
import pytest
from support import Guarded, assert_product, bf16, check_gemm, dpctl, random, xp

import xetile as xt


def whole(shape, seed=0, dtype="f4"):
    """Small integers, whose products are exact in any order."""
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)


def same(got, expected):
    np.testing.assert_array_equal(xt.asnumpy(got), expected, strict=True)


SHAPES = [
    *itertools.product([(5,), (1, 5), (3, 5), (2, 3, 5), (4, 1, 3, 5)], [(5,), (5, 1), (5, 6), (1, 5, 6), (2, 5, 6)]),
    ((2, 1, 3, 1, 2, 4), (3, 1, 2, 4, 5)),
    ((3, 1), (1, 4)),
    ((1,), (1,)),
    ((0,), (0,)),
    ((3, 0), (0, 4)),
    ((300, 0), (0, 400)),
    ((2, 3, 0), (0,)),
    ((0, 5), (5, 4)),
    ((3, 5), (5, 0)),
    ((0, 3, 5), (5, 4)),
    ((2, 0, 3, 5), (2, 1, 5, 4)),
    ((20000,), (20000,)),
    ((700,), (700, 90)),
    ((90, 700), (700,)),
    ((3, 1, 33, 70), (2, 70, 45)),
    ((500, 3, 5), (500, 5, 4)),
]


@pytest.mark.parametrize(("left", "right"), SHAPES, ids=str)
def test_shapes(left, right):
    for seed in range(2):
        a, b = whole(left, seed), whole(right, seed + 2)
        x, y, expected = xt.asarray(a), xt.asarray(b), np.asarray(a @ b)
        result, out = xt.matmul(x, y), xp.full(expected.shape, np.nan, dtype="f4")
        assert type(result) is xp.ndarray and result.flags.c_contiguous
        assert xt.matmul(x, y, out) is out
        for got in result, out, xt.gemm(x, y):
            same(got, expected)


@pytest.mark.parametrize("dtype", ["f4", "i8", "c8", "?", bf16])
def test_every_layout_of_a_tiny_product(dtype):
    a, b = random((2, 5, 9), dtype), random((2, 9, 7), dtype, 1)
    for layouts in itertools.product("cfsr", repeat=3):
        x, y, out = map(Guarded, (a, b, random((2, 5, 7), dtype, 2)), layouts)
        xt.matmul(x.array, y.array, out.array)
        assert_product(out.read(), a, b)


@pytest.mark.parametrize(("dtype", "layouts"), [("f4", "fcf"), ("f4", "rsr"), ("c8", "frs"), ("c8", "ccf")])
def test_layouts_in_kernels_of_their_own(dtype, layouts):
    a, b = random((2, 45, 70), dtype), random((2, 70, 37), dtype, 1)
    x, y, out = map(Guarded, (a, b, random((2, 45, 37), dtype, 2)), layouts)
    xt.matmul(x.array[::-1], y.array[::-1], out.array[::-1])
    assert_product(out.read(), a, b)


@pytest.mark.parametrize(("dtype", "m", "tune"), [("c8", 1, {"sg_tile_shape": (8, 32)}), ("c16", 4, None)])
def test_few_complex_rows_times_contiguous_columns(dtype, m, tune):
    check_gemm(m, 41, 50, dtype, "cfc", tune=tune)


@pytest.mark.parametrize("size", [4, 40])
def test_zero_strides(size):
    full = 3, size, size
    for kept in itertools.product([True, False], repeat=3):
        a, b = whole([n if keep else 1 for n, keep in zip(full, kept, strict=True)]), whole(full, 1)
        x, y, a = xp.broadcast_to(xt.asarray(a), full), xt.asarray(b), np.broadcast_to(a, full)
        same(xt.matmul(x, y), a @ b)
        same(xt.matmul(y, x), b @ a)


@pytest.mark.sycl
def test_broadcast_on_a_sliced_cache_copies_nothing(monkeypatch):
    from xetile.runtime.sycl import memory, recycling

    q, cache = whole((8, 4, 1, 64)), whole((8, 1, 64, 600), 1)
    x, y = xt.asarray(q), xt.asarray(cache)[..., :500]
    xt.matmul(x, y)
    sizes, allocate = [], memory.allocate
    monkeypatch.setattr(recycling, "MOST", 0)
    monkeypatch.setattr(memory, "allocate", lambda size, *rest: sizes.append(size) or allocate(size, *rest))
    same(result := xt.matmul(x, y), q @ cache[..., :500])
    assert sizes == [result.nbytes]


OVERLAPS = {
    "both operands": lambda p, n: (p[:n, :n],) * 3,
    "the left operand": lambda p, n: (p[:n, :n], p[n:, n:], p[:n, :n]),
    "the right operand, transposed": lambda p, n: (p[:n, :n], p[n:, n:], p[n:, n:].T),
    "shifted": lambda p, n: (p[:n, :n], p[n:, n:], p[1 : n + 1, 1 : n + 1]),
    "reversed": lambda p, n: (p[:n, :n], p[:n, n:], p[n::-1, n - 1 :: -1][:n]),
    "interleaved": lambda p, n: (p[:n, ::2], p[n:, :n], p[:n, 1::2]),
    "a row": lambda p, n: (p[0, :n], p[:n, :n], p[1, :n]),
    "one element": lambda p, n: (p[0], p[1], p[0, 1, ...]),
}


@pytest.mark.parametrize("n", [3, 70])
@pytest.mark.parametrize("views", OVERLAPS.values(), ids=OVERLAPS)
def test_out_overlaps_an_operand(views, n):
    """The same call into other memory comes first, so that it is remembered."""
    host = whole((2 * n, 2 * n))
    device, other = xt.asarray(host), xt.asarray(host)
    xt.matmul(*views(device, n)[:2], views(other, n)[2])
    a, b, out = views(host, n)
    out[...] = a @ b
    xt.matmul(*views(device, n))
    same(device, host)
    same(other, host)


@pytest.mark.parametrize("dtype", ["?", "i1", "u8", "f2", "c16", bf16])
def test_squaring_in_place_in_any_type(dtype):
    a = random((2, 5, 5), dtype)
    x = Guarded(a, "f")
    xt.matmul(x.array, x.array, out=x.array)
    assert_product(x.read(), a, a)


def test_out_overlaps_as_another_type():
    a = whole((6, 6), dtype="i4")
    x = xt.asarray(a)
    same(xt.matmul(x, x, out=x.view("f4")), (a @ a).astype("f4"))


@pytest.mark.parametrize("shape", [(), (1,), (3,), (2, 0), (2, 3, 4)])
@pytest.mark.parametrize("dtype", ["f4", "c8"])
def test_dot_product_fills_any_out(shape, dtype):
    x = xp.arange(4, dtype="f4")
    for _ in range(2):
        out = xp.zeros(shape, dtype=dtype)
        assert xt.matmul(x, x, out) is out
        same(out, np.full(shape, 14, dtype))


@pytest.mark.parametrize("order", [*"CFAKcfak", None])
@pytest.mark.parametrize("orders", ["CC", "CF", "FF"])
def test_order(order, orders):
    for batch in (), (2,):
        a, b = (np.asarray(whole((*batch, *x)), order=o) for x, o in zip([(3, 4), (4, 5)], orders, strict=True))
        got = xt.matmul(xt.asarray(a), xt.asarray(b), order=order)
        same(got, a @ b)
        assert got.flags[
            "F_CONTIGUOUS" if order in ("F", "f") or (order in ("A", "a") and orders == "FF") else "C_CONTIGUOUS"
        ]


def test_axes():
    a, b, v = whole((3, 3, 3)), whole((3, 3, 3), 1), whole(3, 2)
    pairs = list(itertools.permutations((0, 1, -1), 2))
    cases = [(a, b, list(axes)) for axes in itertools.product(pairs, repeat=3)]
    cases += [(a, v, [pair, 0, (axis,)]) for pair in pairs for axis in (0, -1)]
    cases += [(v, b, [(-1,), pair, axis]) for pair in pairs for axis in (0, -1)]
    cases += [(v, v, [0, 0, ()]), (whole((4, 2, 5, 3)), whole((6, 4, 1)), [(3, 0), (1, 0), (2, 0)])]
    for left, right, axes in cases:
        expected, x, y = np.asarray(np.matmul(left, right, axes=axes)), xt.asarray(left), xt.asarray(right)
        same(xt.matmul(x, y, axes=axes), expected)
        same(xt.matmul(x, y, xp.empty(expected.shape, dtype="f4"), axes=axes), expected)
        if expected.shape == left.shape:
            same(xt.matmul(x, y, x, axes=axes), expected)


@pytest.mark.sycl
def test_usm_ndarrays():
    a = whole((4, 4))
    x, out = xt.asarray(a).get_array(), xp.tensor.empty((3, 4), dtype="f4")
    for result in xt.matmul(x[1:], x), xt.matmul(x[1:], x, out), xt.gemm(x[1:], x):
        assert type(result) is xp.ndarray
        same(result, a[1:] @ a)
    same(out, a[1:] @ a)


@pytest.mark.sycl
def test_usm_type():
    kinds = "device", "shared", "host"
    for left, right in [*itertools.product(kinds, repeat=2)] * 2:
        x, y = xp.ones((2, 2), dtype="f4", usm_type=left), xp.ones((2, 2), dtype="f4", usm_type=right)
        expected = xp.tensor.get_coerced_usm_type([left, right])
        for result in xt.matmul(x, y), xt.matmul(x, y, axes=[(0, 1)] * 3), xt.gemm(x, y):
            assert result.usm_type == expected
            same(result, np.full((2, 2), 2, "f4"))
        assert xt.matmul(x, y, xp.empty((2, 2), dtype="f4", usm_type="host")).usm_type == "host"


@pytest.mark.sycl
def test_compute_follows_data():
    a, device = whole((4, 4)), dpctl.select_default_device()
    queues = dpctl.SyclQueue(), dpctl.SyclQueue(property="in_order"), dpctl.SyclQueue(dpctl.SyclContext(device), device)
    for queue in queues * 2:
        x = xt.asarray(a, sycl_queue=queue)
        result = xt.matmul(x, x)
        assert result.sycl_queue == queue
        same(result, a @ a)
