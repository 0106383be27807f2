"""A work-group's tiles, pipelines and products, against float64 NumPy."""

import math
import sys
from pathlib import Path

import numpy as np
import pytest
from support import Guarded, assert_product, bf16, random

import xetile as xt
from xetile import group, tile
from xetile.cli.bench.written import in_tile

sys.path.append(str(Path(__file__).parents[1] / "nn"))
import nn_reference as reference
from nn_support import assert_close

SLOW = [pytest.param(name, marks=pytest.mark.slow) for name in ("pvc", "dg2", "mtl")]
everywhere = pytest.mark.parametrize("target", ["cpu", *SLOW])


def launch(kernel, grid, hosts, out, *rest, layouts="CCCC", **options):
    """The last layout is that of the result, which has the shape and the type of `out`."""
    arrays, result = map(Guarded, hosts, layouts), Guarded(out, layouts[-1])
    kernel[grid](*(x.array for x in arrays), result.array, *rest, **options)
    return result.read()


@tile.kernel
def product(a, b, out, m: tile.Constant, n: tile.Constant, step: tile.Constant, sums: tile.Constant, engine="xmx"):
    row, col, acc = tile.group_id(0) * m, tile.group_id(1) * n, group.zeros((m, n), sums)
    for _, x, y in group.pipeline(0, a.cols, group.along(a, row, (m, step)), group.down(b, col, (step, n))):
        acc = tile.mma(x, y, acc, engine)
    tile.store(out, row, col, acc)


@everywhere
@pytest.mark.parametrize(
    ("dtype", "sizes", "block", "layouts", "sub_groups"),
    [
        (bf16, (200, 328, 200), (128, 256, 64), "CCC", None),
        (bf16, (131, 77, 99), (64, 64, 32), "ccc", None),
        ("f2", (136, 136, 264), (128, 128, 64), "FFF", None),
        (bf16, (72, 40, 130), (64, 32, 128), "CFC", 4),
        (bf16, (50, 30, 41), (24, 20, 12), "srs", None),
        (bf16, (70, 90, 64), (64, 64, 64), "CCC", 3),
        ("i1", (144, 80, 272), (128, 64, 128), "CCC", None),
        ("f4", (70, 90, 50), (64, 64, 16), "CCC", None),
        ("f8", (40, 33, 20), (32, 32, 8), "CfC", None),
    ],
    ids=str,
)
def test_a_pipelined_product(emulate, target, dtype, sizes, block, layouts, sub_groups):
    emulate(target)
    if dtype == "f8" and target == "dg2":
        pytest.skip("Arc A has no doubles")
    (m, n, k), sums = sizes, {"i1": "i4", "f8": "f8"}.get(dtype, "f4")
    a, b, grid = random((m, k), dtype), random((k, n), dtype, 1), (-(-m // block[0]), -(-n // block[1]))
    out = random((m, n), dtype if dtype == bf16 else sums)
    assert_product(launch(product, grid, (a, b), out, *block, sums, layouts=layouts, sub_groups=sub_groups), a, b)


@everywhere
@pytest.mark.parametrize("function", [in_tile.matmul, in_tile.group_matmul])
def test_the_benchmarks_products(emulate, target, function):
    emulate(target)
    a, b, out = random((136, 200), bf16), random((200, 264), bf16, 1), Guarded(random((136, 264), bf16))
    function(xt.asarray(a), xt.asarray(b), out.array)
    assert_product(out.read(), a, b)


@everywhere
@pytest.mark.parametrize(("depth", "causal"), [(64, True), (128, False)])
def test_the_benchmarks_attention(emulate, target, depth, causal):
    emulate(target)
    q, k, v = (random((1, 2, 300, depth), bf16, seed) for seed in range(3))
    got = in_tile.attention(*map(xt.asarray, (q, k, v, q)), causal)
    assert_close(got, reference.attention(q, k, v, causal=causal))


@tile.kernel
def centred(x, out, shape: tile.Constant, axis: tile.Constant, op: tile.Constant):
    row, col = (tile.group_id() * shape[0], 0) if axis else (0, tile.group_id() * shape[1])
    values = group.load(x, row, col, shape, clip=True)
    tile.store(out, row, col, values - tile.reduce(values, op, axis))


@everywhere
@pytest.mark.parametrize(
    ("dtype", "sizes", "shape", "axis", "op", "layouts"),
    [
        ("f4", (5, 1000), (1, 1024), 1, "max", "CC"),
        (bf16, (3, 5000), (1, 8192), 1, "sum", "CC"),
        ("f2", (70, 8), (64, 8), 1, "min", "CC"),
        ("f4", (37, 45), (8, 48), 1, "sum", "cc"),
        ("i4", (37, 45), (40, 16), 0, "max", "CC"),
        ("f4", (200, 24), (256, 8), 0, "sum", "FF"),
        ("f4", (30, 100), (16, 128), 1, "min", "Fs"),
        ("f4", (9, 3), (4, 3), 1, "prod", "rC"),
    ],
    ids=str,
)
def test_a_reduction_leaves_out_what_is_clipped(emulate, target, dtype, sizes, shape, axis, op, layouts):
    emulate(target)
    x = random(sizes, dtype)
    x = x // 4 - 2**29 if dtype == "i4" else (abs(x) + 1).astype(dtype) if op == "min" else x
    grid, out = -(-sizes[1 - axis] // shape[1 - axis]), np.zeros(sizes, "i4" if dtype == "i4" else "f4")
    got = launch(centred, grid, [x], out, shape, axis, op, layouts=layouts)
    exact = x.astype("f8") - getattr(np, op)(x.astype("f8"), axis, keepdims=True)
    np.testing.assert_allclose(got, exact, 1e-5, 1e-4)


@tile.kernel
def reshaped(x, out):
    values, (i, j) = group.load(x, 0, 0, (32, 64)) * 2, group.indices((64, 32))
    turned = values.T + (100 * i + j)
    tile.store(out, 0, 0, turned)
    tile.store(out, 0, 32, turned[8:40, 3:20] - values[:1, :17])
    tile.store(out, 40, 32, tile.argmax(values, 1)[:20])
    tile.store(out, 60, 32, group.full((1, 4), tile.item(tile.reduce(tile.reduce(values, "sum", 0), "sum", 1))))


@everywhere
def test_transposes_slices_indices_and_items(emulate, target):
    emulate(target)
    x, exact = random((32, 64), "f4"), np.zeros((64, 50))
    got = launch(reshaped, 1, [x], exact.astype("f4"))
    exact[:, :32] = 2 * x.T + 100 * np.arange(64)[:, None] + np.arange(32)
    exact[:32, 32:49] = exact[8:40, 3:20] - 2 * x[0, :17]
    exact[40:60, 32], exact[60, 32:36] = x.argmax(1)[:20], 2 * x.sum()
    np.testing.assert_allclose(got, exact, 1e-5, 1e-3)


@tile.kernel
def recurrence(x, out, count):
    """Tiles that change places in a loop, a branch that assigns one, and bins that are joined once."""
    a, b = group.load(x, 0, 0, (16, 16)), group.load(x, 16, 0, (16, 16))
    total = group.fold(group.zeros((16, 16)), "sum", 1)
    for trip in range(count):
        a, b = b.T, a + b
        if trip % 2 == 1:
            a = a * 0.5
        total += group.fold(a, "sum", 1)
    tile.store(out, 0, 0, a - b + tile.reduce(total, "sum", 1))


@everywhere
@pytest.mark.parametrize("count", [0, 5])
def test_tiles_cross_loops_and_branches(emulate, target, count):
    emulate(target)
    x = random((32, 16), "f4")
    a, b, total = *np.split(x.astype("f8"), 2), 0
    for trip in range(count):
        a, b = b.T * (0.5 if trip % 2 else 1), a + b
        total += a.sum(1, keepdims=True)
    np.testing.assert_allclose(launch(recurrence, 1, [x], x[:16], count), a - b + total, 1e-5, 1e-4)


@tile.kernel
def in_place(x):
    before = group.load(x, 0, 0, (32, 32))
    tile.store(x, 0, 0, before.T)
    tile.store(x, 32, 0, before - group.load(x, 0, 0, (32, 32)))


@everywhere
def test_a_load_has_what_memory_held_when_it_was_made(emulate, target):
    emulate(target)
    x = Guarded(host := random((64, 32), "f4"))
    in_place[1](x.array)
    np.testing.assert_array_equal(x.read(), np.vstack([host[:32].T, host[:32] - host[:32].T]))


@tile.kernel
def chain(x, w1, w2, out):
    """A product as the left operand of one, and as the right operand of another."""
    left, zeros = group.load(x, 0, 0, (64, 64)), group.zeros((64, 64))
    hidden = tile.maximum(tile.mma(left, group.load(w1, 0, 0, (64, 64)), zeros), 0).astype(x.dtype)
    second = group.load(w2, 0, 0, (64, 64))
    tile.store(out, 0, 0, tile.mma(second.T, hidden, tile.mma(hidden, second, zeros)))


@everywhere
@pytest.mark.parametrize("dtype", [bf16, "f4"])
def test_products_of_products(emulate, target, dtype):
    emulate(target)
    x, w1, w2 = (np.rint(random((64, 64), "f8", seed)) for seed in range(3))
    hidden = np.maximum(x @ w1, 0)
    got = launch(chain, 1, [y.astype(dtype) for y in (x, w1, w2)], x.astype("f4"))
    np.testing.assert_array_equal(got, w2.T @ hidden + hidden @ w2)


class Ramp:
    """A loader that reads no memory."""

    dtype = bf16

    def load(self, row, col, shape):
        i, j = tile.indices(shape)
        return ((i + row + 2 * (j + col)) % 7).astype(bf16)


class Halving:
    def __init__(self, out):
        self.out = out

    def store(self, row, col, x):
        tile.store(self.out, row, col, x / 2)


@tile.kernel
def own_ends(a, out):
    acc = group.zeros((64, 64))
    for _, x, y in group.pipeline(0, a.cols, group.along(a, 0, (64, 64)), group.down(Ramp(), 0, (64, 64))):
        acc = tile.mma(x, y, acc)
    tile.store(Halving(out), 0, 0, acc)


@everywhere
def test_loaders_and_writers_of_the_kernels_own(emulate, target):
    emulate(target)
    a, (i, j) = random((60, 200), bf16), np.indices((200, 64))
    assert_product(2 * launch(own_ends, 1, [a], np.zeros((60, 64), "f4")), a, (i + 2 * j) % 7)


@tile.kernel
def column_sums(x, out, start, stop):
    total = group.zeros((16, 64))
    for _, part in group.pipeline(start, stop, group.down(x, 0, (16, 64))):
        total += part
    tile.store(out, 0, 0, tile.reduce(total, "sum", 0))


@everywhere
@pytest.mark.parametrize(("start", "stop"), [(0, 100), (32, 64), (48, 48), (64, 0)])
def test_a_pipeline_with_no_product_and_an_empty_one(emulate, target, start, stop):
    emulate(target)
    x = random((100, 60), "f4")
    got = launch(column_sums, 1, [x], x[:1], start, stop)
    np.testing.assert_allclose(got[0], x[start:stop].sum(0), 1e-5, 1e-5)


def _in_one_sub_group(x):
    if tile.sub_group_id() == 0:
        tile.store(x, 0, 0, group.zeros((8, 16)))


MISUSES = {
    "cannot meet a sub-group's tile": lambda x: group.zeros((8, 16)) + tile.zeros((8, 16)),
    "three group tiles": lambda x: tile.mma(group.zeros((8, 8)), group.zeros((8, 8)), tile.zeros((8, 8))),
    "cannot add the product": lambda x: tile.mma(*(group.zeros((8, n)) for n in (16, 8, 8))),
    "no clipped tile": lambda x: tile.mma(*[group.load(x, 0, 0, (8, 8), clip=True)] * 3),
    "needs all sub-groups": tile.function(_in_one_sub_group),
    "use one length": lambda x: group.pipeline(0, 8, group.along(x, 0, (8, 8)), group.down(x, 0, (16, 8))),
    "one or more loaders": lambda x: group.pipeline(0, 8, x),
    "stages": lambda x: group.pipeline(0, 8, group.along(x, 0, (8, 8)), stages=0),
    "too large": lambda x: group.zeros((1024, 1024)),
    "a folded tile": lambda x: tile.store(x, 0, 0, group.fold(group.zeros((8, 16)), "sum", 1)),
    "two constant slices": lambda x: group.zeros((8, 16))[::2],
    "sub-group's tile is needed": lambda x: tile.cumsum(group.zeros((8, 16)), 1),
    "use group.Layout": lambda x: group.zeros((8, 16), layout=(2, 2)),
    "not a group tile": lambda x: group.hold(tile.zeros((8, 16))),
    "one element": lambda x: tile.item(group.zeros((8, 16))),
}


@pytest.mark.parametrize("words", MISUSES)
def test_a_misuse_is_refused_with_the_users_line(words):
    @tile.kernel(sub_groups=4)
    def wrong(x):
        MISUSES[words](x)

    x = xt.asarray(np.full((8, 16), math.pi, "f4"))
    with pytest.raises(tile.KernelError, match=words) as caught:
        wrong[1](x)
    assert "MISUSES[words](x)" in str(caught.value) and xt.asnumpy(x).all()
