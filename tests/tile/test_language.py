"""The language's meaning, which is the same on the CPU and on the emulated GPUs."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sample_kernels import run
from support import bf16, random

from xetile import tile
from xetile.base import dtypes
from xetile.core import Size
from xetile.tile.shaping import row_sum

pytestmark = pytest.mark.usefixtures("target")


@pytest.fixture(params=["cpu", "avx512", "pvc", "dg2"], scope="module")
def target(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XETILE_EMULATE", request.param.replace("cpu", ""))
        yield request.param


def rows_of(pointer, cols):
    return tile.Descriptor(pointer, None, None, cols)


def copy_window(source, out, rows, cols, row, col, turned):
    surface = tile.Descriptor(source, rows, cols, cols)
    x = tile.load(surface.T, col, row, (16, 3)).T if turned else tile.load(surface, row, col, (3, 16))
    tile.store(rows_of(out, 16), 0, 0, x)


@pytest.mark.parametrize("turned", [False, True])
@settings(max_examples=25)
@given(rows=st.integers(1, 6), cols=st.integers(1, 40), row=st.integers(-4, 7), col=st.integers(-20, 42))
def test_a_load_is_zero_outside_its_surface(turned, rows, cols, row, col):
    source, out = random((rows, cols), "f4"), np.full((3, 16), np.nan, "f4")
    run(copy_window, source, out, *map(Size, (rows, cols, row, col)), turned)
    np.testing.assert_array_equal(out, np.pad(source, 60)[60 + row : 63 + row, 60 + col : 76 + col])


def fill_window(out, rows, cols, row, col):
    i, j = tile.indices((3, 19))
    tile.store(tile.Descriptor(out + 50, rows, cols, 50), row, col, 100 * i + j + 1)


@settings(max_examples=25)
@given(rows=st.integers(1, 6), cols=st.integers(1, 40), row=st.integers(-4, 7), col=st.integers(-20, 42))
def test_a_store_is_dropped_outside_its_surface(rows, cols, row, col):
    out, expected = np.zeros((8, 50), "i4"), np.zeros((8, 50), "i4")
    run(fill_window, out, *map(Size, (rows, cols, row, col)))
    for i, j in np.ndindex(3, 19):
        if 0 <= row + i < rows and 0 <= col + j < cols:
            expected[1 + row + i, col + j] = 100 * i + j + 1
    np.testing.assert_array_equal(out, expected)


@tile.function
def swap_and_sum(x, out, trips):
    """A load gives what memory held when it was made, however late its tile is used."""
    surface = rows_of(x, 16)
    first = tile.load(surface, 0, 0, (1, 16))
    tile.store(surface, 0, 0, tile.load(surface, 1, 0, (1, 16)))
    total = old = tile.zeros((1, 16), dtypes.float32)
    early = tile.load(surface, 2, 0, (1, 16))
    for trip in range(trips):
        old = total
        if trip % 2 == 0:
            total += early
        else:
            total *= 2
        tile.store(surface, 2, 0, total)
    tile.store(surface, 1, 0, first)
    tile.store(rows_of(out, 16), 0, 0, tile.concatenate_rows([total, old]))


@pytest.mark.parametrize(("trips", "total", "old"), [(0, 0, 0), (1, 1, 0), (4, 6, 3)])
def test_tiles_are_values(trips, total, old):
    x, out = np.arange(48, dtype="f4").reshape(3, 16), np.zeros((2, 16), "f4")
    before = x.copy()
    run(swap_and_sum, x, out, Size(trips))
    np.testing.assert_array_equal(x[:2], before[1::-1])
    np.testing.assert_array_equal(out, np.outer([total, old], before[2]))


@tile.function
def divide(x, y, out, count):
    for col in range(0, count, 16):
        pair = [tile.load(rows_of(pointer, 1), 0, col, (1, 16)) for pointer in (x, y)]
        tile.store(rows_of(out, count), 0, col, tile.concatenate_rows(divmod(*pair)))


def test_integer_division_is_pythons():
    rng = np.random.default_rng(0)
    x, y = (random(1 << 16, "i4", seed) >> rng.integers(0, 31, 1 << 16).astype("i4") for seed in (1, 2))
    y[(y == 0) | (y == -1)] = 1
    x[:4096] = (x[:4096] // y[:4096]) * y[:4096] - rng.integers(0, 2, 4096)  # on and just below a multiple
    out = np.zeros((2, x.size), "i4")
    run(divide, x, y, out, Size(x.size))
    np.testing.assert_array_equal(out, divmod(x, y))


def narrow(x, brain, half, tf32):
    values = tile.load(rows_of(x, 16), 0, 0, (2, 16))
    for out, y in (brain, values), (half, values), (tf32, tile.to_tf32(values)):
        tile.store(rows_of(out, 16), 0, 0, y)


def test_narrowing_rounds_to_even_and_keeps_nan():
    ties = [1 + 2.0**-8, 1 + 3 * 2.0**-8, 1 + 2.0**-11, 1 + 3 * 2.0**-11]
    x = np.array([*ties, np.inf, -np.inf, 0, 0, *random(24, "f4")], "f4")
    x.view("u4")[6:8] = 0x7F800001, 0xFFFFFFFF
    brain, half, tf32 = np.zeros(32, bf16), np.zeros(32, "f2"), np.zeros(32, "f4")
    run(narrow, x, brain, half, tf32)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(brain.astype("f4"), x.astype(bf16).astype("f4"))
        np.testing.assert_array_equal(half, x.astype("f2"))
        np.testing.assert_array_equal(tf32, x.astype("f2").astype("f4"))  # both have ten bits of mantissa


def product_of_registers(a, b, out, depth, engine):
    """Arithmetic on the operands keeps them from being read straight into the engine's layout."""
    left, right = tile.load(rows_of(a, depth), 0, 0, (3, depth)), tile.load(rows_of(b, 16), 0, 0, (depth, 16))
    left, right = (tile.where(x == 0, x, x) for x in (left, right))
    product = tile.mma(left, right, tile.full((3, 16), 1, out.dtype), engine)
    tile.store(rows_of(out, 17), 0, 0, product)
    tile.store(rows_of(out, 17), 0, 16, row_sum(product))


@pytest.mark.parametrize(("dtype", "depth", "engine"), [(bf16, 16, "xmx"), ("i1", 32, "xmx"), ("f4", 16, "tf32")])
def test_mma_takes_tiles_in_registers(dtype, depth, engine):
    rng = np.random.default_rng(0)
    a, b = rng.integers(-9, 9, (3, depth)), rng.integers(-9, 9, (depth, 16))
    out = np.zeros((3, 17), "i4" if dtype == "i1" else "f4")
    run(product_of_registers, a.astype(dtype), b.astype(dtype), out, depth, engine)
    np.testing.assert_array_equal(out, np.c_[a @ b + 1, (a @ b + 1).sum(1)])


def pass_round(out, members):
    me, shared = tile.sub_group_id(), rows_of(tile.local_memory(members * 16, dtypes.int32), 16)
    tile.store(shared, me, 0, tile.indices((1, 16))[1] + 100 * me + 1000 * tile.group_id())
    tile.barrier_arrive()
    tile.barrier_wait()
    tile.fence("shared_local", "none", "group")
    tile.barrier()
    tile.store(rows_of(out, 16), tile.group_id() * members + me, 0, tile.load(shared, (me + 1) % members, 0, (1, 16)))


def test_sub_groups_share_local_memory():
    out = np.zeros((2, 3, 16), "i4")
    run(pass_round, out, 3, groups=2, sub_groups=3)
    group, member, col = np.indices(out.shape)
    np.testing.assert_array_equal(out, col + 100 * ((member + 1) % 3) + 1000 * group)


INTEGER_ATOMICS = {  # operands, and what becomes of 6
    "iinc": ((), 7), "idec": ((), 5), "iadd": ((3,), 9), "isub": ((8,), -2), "smin": ((-1,), -1), "smax": ((-1,), 6),
    "umin": ((-1,), 6), "umax": ((-1,), -1), "bit_and": ((3,), 2), "bit_or": ((3,), 7), "bit_xor": ((3,), 5),
    "load": ((), 6), "store": ((4,), 4), "cmpxchg": ((6, 1), 1),
}  # fmt: skip
FLOAT_ATOMICS = {
    "fadd": ((0.5,), 6.5), "fsub": ((0.5,), 5.5), "fmin": ((2,), 2), "fmax": ((2,), 6), "fcmpxchg": ((5, 1), 6),
}  # fmt: skip


def every_atomic(cells, olds):
    for place, (op, (operands, _)) in enumerate(
        (FLOAT_ATOMICS if cells.dtype.kind == "f" else INTEGER_ATOMICS).items()
    ):
        tile.store(rows_of(olds, 16), place, 0, tile.full((1, 16), tile.atomic(op, cells + place, *operands)))


@pytest.mark.parametrize(("table", "dtype"), [(INTEGER_ATOMICS, "i4"), (FLOAT_ATOMICS, "f4")])
def test_an_atomic_acts_once_and_tells_every_lane(table, dtype):
    cells, olds = np.full(len(table), 6, dtype), np.zeros((len(table), 16), dtype)
    run(every_atomic, cells, olds)
    assert dict(zip(table, cells, strict=True)) == {op: result for op, (_, result) in table.items()}
    assert (olds == 6).all()
