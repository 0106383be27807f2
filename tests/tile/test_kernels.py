"""The language as users have it: `@tile.kernel` on arrays."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sample_kernels import assert_clean
from support import Guarded, assert_product, bf16, random, xp

import xetile as xt
from xetile import group, tile
from xetile.layout import tensor_map
from xetile.targets.xe.devices import GPUS

SLOW = pytest.mark.slow
everywhere = pytest.mark.parametrize("target", ["cpu", *(pytest.param(x, marks=SLOW) for x in ("pvc", "dg2"))])


def run(kernel, grid, *arguments, **options):
    """NumPy arrays go to the device, and are updated from it."""
    given = [xt.asarray(x) if isinstance(x, np.ndarray) else x for x in arguments]
    kernel[grid](*given, **options)
    for x, y in zip(arguments, given, strict=True):
        if isinstance(x, np.ndarray):
            x[...] = xt.asnumpy(y)


@tile.kernel
def axpy(x, y, factor, shift):
    batch, row, col = tile.group_id(0), tile.group_id(1) * 4, tile.group_id(2) * 16
    tile.store(y[batch], row, col, factor * tile.load(x[batch - shift], row, col + shift, (4, 16)))


@everywhere
@pytest.mark.parametrize("shift", [0, -1])
def test_arrays_numbers_and_a_grid_that_overhangs(emulate, target, shift):
    emulate(target)
    host = random((3, 6, 40), bf16)
    x, y = Guarded(host), Guarded(np.zeros((3, 6, 40), "f4"), "c")
    axpy[4, 2, 3](x.array, y.array, 0.5, shift)
    padded = np.pad(host.astype("f4"), ((0, 1), (0, 0), (1, 0)))
    np.testing.assert_array_equal(y.read(), 0.5 * padded[-shift : 3 - shift, :, 1 + shift : 41 + shift])


SHAPINGS = [
    lambda x, _: x[1:4, 3:22],
    lambda x, _: x[::-2, 20:1:-3],
    lambda x, _: x[2, 17] + x[:, -1] + x[0],
    lambda x, _: x[:, 2:9].T,
    lambda x, m: m.concatenate_columns([x[:, :3], x[:, 5], x[:, 1:20]]),
    lambda x, m: m.concatenate_rows([x[3:], x[:1]]),
    lambda x, m: m.reduce(x, "sum", 1) - m.reduce(x, "min", 0),
    lambda x, m: m.reduce(-abs(x), "max", 1, skip_nan=True) * m.reduce(x[:, :3], "prod", -1),
    lambda x, m: m.item(x[4, 9]) * x**2,
]


class OnHost:
    concatenate_columns, concatenate_rows, item = np.hstack, np.vstack, np.ndarray.item

    @staticmethod
    def reduce(x, op, axis, skip_nan=False):
        return getattr(np, op)(x, axis, keepdims=True)


class Keeping(np.ndarray):
    def __getitem__(self, key):
        keys = key if isinstance(key, tuple) else (key,)
        return super().__getitem__(tuple(slice(i, i + 1 or None) if isinstance(i, int) else i for i in keys))


@tile.kernel
def shapings(x, out):
    for number, shaping in enumerate(SHAPINGS):
        tile.store(out[number], 0, 0, shaping(tile.load(x, 0, 0, (5, 23)), tile))


@everywhere
def test_sub_tiles_joins_and_reductions(emulate, target):
    emulate(target)
    x, out = np.random.default_rng(0).integers(1, 50, (5, 23)).astype("f4"), np.zeros((len(SHAPINGS), 8, 24), "f4")
    run(shapings, 1, x, out)
    for shaping, got in zip(SHAPINGS, out, strict=True):
        exact = np.asarray(shaping(x.view(Keeping), OnHost))
        np.testing.assert_array_equal(
            got, np.pad(exact, [(0, a - b) for a, b in zip(got.shape, exact.shape, strict=True)])
        )


MATH = {
    **{
        name: getattr(np, name)
        for name in ("exp", "exp2", "expm1", "log", "log2", "log1p", "sqrt", "sin", "cos", "tan")
    },
    **{name: getattr(np, name) for name in ("sinh", "cosh", "tanh", "asin", "acos", "atan", "asinh", "atanh")},
    **{name: getattr(np, name) for name in ("rint", "floor", "ceil")},
    "rsqrt": lambda x: x**-0.5,
}


@tile.kernel
def functions(x, out):
    for number, name in enumerate(MATH):
        tile.store(out, number, 0, getattr(tile, name)(tile.load(x, 0, 0, (1, 16))))


def test_math():
    x, out = np.linspace(0.05, 0.95, 16, dtype="f4"), np.zeros((len(MATH), 16), "f4")
    run(functions, 1, x, out)
    np.testing.assert_allclose(out, [f(x.astype("f8")) for f in MATH.values()], rtol=1e-6)


@tile.kernel
def powers(x):
    tile.store(x, 0, tile.group_id() * 16, tile.exp2(tile.load(x, 0, tile.group_id() * 16, (1, 16))))


def test_exp2_is_within_four_ulp_and_has_its_limits():
    x = np.r_[np.linspace(-125, 127.4, 100_000), -np.inf, -200, 200, np.inf, np.nan, 0].astype("f4")
    got = x.copy()
    run(powers, tile.cdiv(x.size, 16), got)
    np.testing.assert_array_max_ulp(got[:-6], np.exp2(x[:-6].astype("f8")).astype("f4"), 4)
    np.testing.assert_array_equal(got[-6:], [0, 0, np.inf, np.inf, np.nan, 1])


@tile.kernel
def product(a, b, c, shape: tile.Constant, step: tile.Constant):
    row, col = tile.group_id(0) * shape[0], tile.group_id(1) * shape[1]
    left, right, acc = a.set_offset(row, 0), b.set_offset(0, col), tile.zeros(shape, c.dtype)
    for _ in tile.at_least_once(0, a.cols, step):
        acc = tile.mma(tile.load(left, 0, 0, (shape[0], step)), tile.load(right, 0, 0, (step, shape[1])), acc)
        left, right = left.advance(0, step), right.advance(step, 0)
    tile.store(c, row, col, acc)


def check_product(m, n, k, shape, step, dtype="f4", layouts="CCC"):
    a, b = random((m, k), dtype), random((k, n), dtype, 1)
    left, right, out = map(Guarded, (a, b, np.zeros((m, n), "i4" if dtype == "i1" else "f4")), layouts)
    product[tile.cdiv(m, shape[0]), tile.cdiv(n, shape[1])](left.array, right.array, out.array, shape, step)
    assert_product(out.read(), a, b)


@settings(max_examples=15)
@given(m=st.integers(2, 80), n=st.integers(2, 150), k=st.integers(2, 80))
def test_a_tile_too_large_for_the_cpus_registers(m, n, k):
    check_product(m, n, k, (32, 64), 32)


@pytest.mark.parametrize(
    ("dtype", "shape", "step", "layouts"), [("i1", (13, 27), 7, "CFC"), (bf16, (20, 24), 18, "Fsc")]
)
def test_any_tile_shape_type_and_layout(dtype, shape, step, layouts):
    check_product(30, 50, 40, shape, step, dtype, layouts)


@SLOW
@pytest.mark.parametrize(
    ("target", "shape", "step"), [("pvc", (8, 32), 32), ("dg2", (5, 11), 7), ("avx512", (20, 48), 9)]
)
def test_the_same_source_on_other_targets(emulate, target, shape, step):
    emulate(target)
    check_product(20, 40, 48, shape, step, bf16)


@SLOW
@pytest.mark.usefixtures("ocloc")
@pytest.mark.parametrize("arch", ["pvc", "bmg"])
def test_block_messages_serve_where_coordinates_are_known_to_be_legal(arch):
    x, out = (xt.asarray(np.ones((256, 256), dtype)) for dtype in (bf16, "f4"))
    report = product.compile(arch, (8, 4), x, x, out, (32, 64), 32)
    assert_clean(report, GPUS[arch])
    assert report.main_loop.count("dpas") == 32 and len(report.main_loop) < 80
    assert all("block2d" in message for message in report.main_loop.messages)
    odd = product.compile(arch, (8, 4), x, x, out, (8, 16), 15).main_loop.messages
    assert not all("block2d" in message for message in odd)


@tile.kernel
def juggle(out, trips):
    """Large tiles trade places, and one is kept from the trip before."""
    i, j = tile.indices((24, 24))
    tiles = [i * 24 + j, tile.full((24, 24), 7)]
    before = tiles[1]
    for trip in range(trips, 0, -1):
        before = tiles[0]
        tiles[0], tiles[1] = tiles[1].T, tiles[0]
        if trip == 2:
            tiles[1] += min(trip, 100)
    for number, x in enumerate([*tiles, before]):
        tile.store(out[number], 0, 0, x)


def test_large_tiles_are_values_too():
    out, x, y = np.zeros((3, 24, 24), "i4"), np.arange(576).reshape(24, 24), np.full((24, 24), 7)
    run(juggle, 1, out, 4)
    for trip in 4, 3, 2, 1:
        before, (x, y) = x, (y.T, x + 2 * (trip == 2))
    np.testing.assert_array_equal(out, [x, y, before])


@tile.kernel
def tally(cells, olds, op):
    i, j = tile.indices((2, 20))
    old = tile.atomic_update(op, cells, -1, 1, i + j + tile.group_id())
    tile.store(olds[tile.group_id()], 0, 0, old)


@everywhere
@pytest.mark.parametrize(("op", "dtype"), [("iadd", "i8"), ("fadd", bf16), ("fmax", "f4")])
def test_atomics_on_a_tile(emulate, target, op, dtype):
    emulate(target)
    cells, olds = Guarded(np.ones((2, 17), dtype)), xt.asarray(np.zeros((5, 2, 20), dtype))
    tally[5](cells.array, olds, op)
    exact, values = np.ones((2, 17)), np.add.outer(np.arange(5), np.arange(1, 17))
    exact[0, 1:] = values.max(0) if op == "fmax" else 1 + values.sum(0)
    np.testing.assert_array_equal(cells.read().astype("f8"), exact)
    np.testing.assert_array_equal(xt.asnumpy(olds).astype("f8").min(0), np.pad(np.ones((1, 16)), ((1, 0), (0, 4))))


@tile.kernel
def chained(a, b, c, out, rows: tile.Constant):
    """relu(a @ b) stays in local memory."""
    hidden, row = tile.local_matrix((rows, 48), a.dtype), tile.group_id() * rows
    group.gemm(a.advance(row, 0), b, hidden, epilogue=lambda x, *_: tile.maximum(x, 0))
    tile.barrier()
    group.gemm(hidden, c, out.advance(row, 0), 0, 0, (rows, None))


@pytest.mark.parametrize(
    ("target", "sub_groups"),
    [("cpu", 1), ("cpu", 32), pytest.param("bmg", 2, marks=SLOW), pytest.param("mtl", 3, marks=SLOW)],
)
def test_the_main_loop_with_operands_in_global_and_local_memory(emulate, target, sub_groups):
    emulate(target)
    rng = np.random.default_rng(0)
    a, b, c = (rng.integers(-2, 3, shape).astype(bf16) for shape in ((70, 40), (40, 48), (48, 72)))
    out = Guarded(np.zeros((70, 72), "f4"))
    chained[3](*map(xt.asarray, (a, b, c)), out.array, 28, sub_groups=sub_groups)
    np.testing.assert_array_equal(out.read(), np.maximum(a.astype("f8") @ b.astype("f8"), 0) @ c.astype("f8"))


@tile.kernel
def one_block(a, b, out, row, col, rows, cols):
    group.gemm(a, b.T, out, row, col, (rows, cols))


def test_the_main_loop_stores_its_block_alone():
    a, b, out = random((300, 700), "f4"), random((900, 700), "f4", 1), np.zeros((300, 900), "f4")
    run(one_block, 1, a, b, out, 5, 7, 250, 601)
    assert_product(out[5:255, 7:608], a[5:255], b[7:608].T)
    assert np.count_nonzero(out) == 250 * 601


@tile.kernel
def through_maps(source, out):
    tile.store(out[0], 0, 0, tile.load(source, 4, 8, source.box))
    box = tile.local_matrix(source.box, "float32")
    tile.load_box(source, (8, 4), box.base)
    tile.barrier()
    tile.store(out[1], 0, 0, tile.load(box, 0, 0, source.box))


@everywhere
def test_a_tensor_map_is_a_surface_and_copies_boxes(emulate, target):
    emulate(target)
    x, out = random((6, 20), "f4"), np.zeros((2, 4, 16), "f4")
    options = {"data_type": "tfloat32", "oob_fill": "nan", "l2_promotion": "128B"}
    run(through_maps, 1, tensor_map.from_array(xt.asarray(x), (4, 16), **options), out)
    exact = np.pad(x[4:, 8:].astype("f2").astype("f4"), ((0, 2), (0, 4)), constant_values=np.nan)
    np.testing.assert_array_equal(out, [exact, exact])
    np.testing.assert_array_equal(out[0].view("u4"), out[1].view("u4"))


@SLOW
@pytest.mark.usefixtures("ocloc")
def test_a_plain_map_gets_block_messages_and_its_promotion_a_prefetch():
    x, out = xt.asarray(np.ones((64, 64), "f4")), xt.asarray(np.ones((2, 4, 16), "f4"))
    for promotion in "none", "128B":
        source = tensor_map.from_array(x, (4, 16), l2_promotion=promotion)
        messages = through_maps.compile("pvc", 1, source, out).instructions.messages
        assert any(message.startswith("load_block2d") for message in messages)
        assert any(m.startswith("prefetch_block2d") and m.endswith("uc.ca") for m in messages) == (promotion != "none")


def test_tensor_maps_as_operands_of_gemm():
    a, b = random((50, 64), "f4"), random((64, 40), "f4", 1)
    flat, out = xt.asarray(np.r_[np.zeros(16, "f4"), a.ravel()].view("u1")), xt.asarray(np.zeros((50, 40), "f4"))
    keys = {"rank": 2, "global_dim": (64, 50), "global_strides": (256,), "box_dim": (16, 8), "element_strides": (1, 1)}
    left = tensor_map.encode_tiled(data_type="tfloat32", global_address=flat[64:], l2_promotion="64B", **keys)
    xt.gemm(left, tensor_map.from_array(xt.asarray(b), (8, 8)), out=tensor_map.from_array(out, (8, 8)))
    assert_product(xt.asnumpy(out), a.astype("f2").astype("f4"), b)
    with pytest.raises(ValueError, match="a has a bare number"):
        xt.gemm(tensor_map.encode_tiled(data_type="float32", global_address=4096, **keys), xt.asarray(b))


def test_kernels_that_differ_only_in_a_closure_or_a_constants_type_stay_apart():
    def make(step):
        @tile.kernel
        def fill(x, value: tile.Constant):
            tile.store(x, 0, 0, tile.full((1, 4), (tile.scalar(value) * 2**30 * 4 + step).astype("float32")))

        return fill

    x, found = xp.zeros(4, dtype="f4"), []
    for kernel, value in (make(1), 1), (second := make(2), 1), (second, 1.0):
        kernel[1](x, value)
        found.append(float(x[0]))
    assert found == [1, 2, 2**32]


@tile.kernel
def counting(kept, scratch):
    total = tile.zeros((1, 4))
    for _ in range(10**6):
        total += 1
    for i in range(128):
        total = (total + i + 1 - 1) * 1
    tile.store(kept, 0, 0, total + scratch)


def test_long_loops_over_constants_and_any_names():
    out = np.zeros(4, "f4")
    run(counting, 1, out, 5)
    assert out.tolist() == [10**6 + sum(range(128)) + 5] * 4
