"""The interpreter gets the known answers of kernels in OpenCL C."""

import math
import re
from fractions import Fraction

import numpy as np
import pytest
from opencl import Control, aligned
from support import random

from xetile.targets.interpreter.dispatch import LocalMemory

pytestmark = pytest.mark.slow
ARITHMETIC, FLOW, GROUPS, MATRICES = (f"controls/{name}.cl" for name in ("arithmetic", "flow", "groups", "matrices"))
INTEGERS = {"char": "i1", "ushort": "u2", "int": "i4", "uint": "u4", "long": "i8", "ulong": "u8"}
FLOATS = {"float": "f4", "double": "f8"}
WITH_BLOCKS = ["pvc", pytest.param("bmg", marks=pytest.mark.sweep), "cri"]


def integer_rows(a, b, limits):
    """In Python's integers."""
    bits, word = limits.bits, 2**limits.bits - 1
    quotient = abs(a) // abs(b) * (-1 if (a < 0) != (b < 0) else 1)
    return [
        a * b + (a ^ ~b) - (a & b | 5),
        quotient,
        a - quotient * b,
        a * b >> bits,
        a >> (b & 7),
        a << 3 | (a & word) >> bits - 3,
        (a & word).bit_count() + bits - (b & word).bit_length(),
        min(max(a + b, limits.min), limits.max),
        max(a, b) - min(a, 9),
    ]


@pytest.mark.parametrize("name", INTEGERS)
def test_integers(part, name):
    dtype, limits = INTEGERS[name], np.iinfo(INTEGERS[name])
    if part == "cri" and limits.bits == 64:
        pytest.xfail("see compiler_faults/both_halves.cl")
    x, y = random(64, dtype), random(64, dtype, 1) >> (np.arange(64) % (limits.bits - 2)).astype(dtype)
    y[(y == 0) | (y == -1)] = 3
    out = np.zeros((9, 64), dtype)
    Control(part, ARITHMETIC, f"of_{name}")(x, y, out, groups=2)
    expected = np.array([integer_rows(a, b, limits) for a, b in zip(x.tolist(), y.tolist(), strict=True)], object)
    np.testing.assert_array_equal(out, (expected.T % 2**64).astype("u8").astype(dtype))


@pytest.fixture(params=FLOATS)
def floats(request, part):
    """A function that gives a kernel of that type, and the type. Meteor Lake stands in for Arc A's missing doubles."""
    part = "mtl" if (part, request.param) == ("dg2", "double") else part
    return lambda prefix: Control(part, ARITHMETIC, f"{prefix}_{request.param}"), np.dtype(FLOATS[request.param])


def test_division_and_square_roots_are_rounded_as_ieee_says(floats):
    control, dtype = floats
    limits = np.finfo(dtype)
    special = np.array([0, -0.0, np.inf, np.nan, -2.5, limits.max, limits.tiny, limits.smallest_subnormal], dtype)
    x, y = (random(4096, f"u{dtype.itemsize}", seed).view(dtype) for seed in range(2))
    x[np.isnan(x)], y[np.isnan(y)] = 1, 3
    x[:64], y[:64] = special.repeat(8), np.tile(special, 8)
    out = np.zeros((5, 4096), dtype)
    (kernel := control("of"))(x, y, out, groups=128)
    with np.errstate(all="ignore"):
        whole = np.trunc(np.nan_to_num(x.astype("f8")).clip(-(2**31), 2**31 - 1)).astype(dtype)
        np.testing.assert_array_equal(out, [x / y, np.sqrt(x), np.fmax(x, y), np.floor(x), whole])
    assert "madm" in kernel.assembly or kernel.part in ("dg2", "mtl")  # They divide in software.


def test_a_multiply_add_is_rounded_once(floats):
    control, dtype = floats
    x, y, z = (random(2048, dtype, seed) for seed in range(3))
    out = np.array([x * y, z])
    exact = [Fraction(float(a)) * Fraction(float(b)) for a, b in zip(x, y, strict=True)]
    expected = [[float(p + Fraction(float(c))) for p, c in zip(exact, row, strict=True)] for row in (-out[0], z)]
    control("fma_of")(x, y, out, groups=64)
    np.testing.assert_array_equal(out, np.array(expected, dtype))


def test_intels_library_of_functions(floats):
    """OpenCL allows them up to 16 units in the last place. A sine that is so far out needs a table of constants."""
    control, dtype = floats
    x, out = np.linspace(0.1, 9, 64, dtype=dtype), np.zeros((5, 64), dtype)
    control("library_of")(x, out, groups=2)
    expected = [(math.sin(a * 2**40), math.exp(a), math.log(a), a**a, math.erf(a)) for a in x.tolist()]
    np.testing.assert_allclose(out.T, expected, 16 * np.finfo(dtype).eps)


def test_each_mode_of_rounding(part):
    x, out = random(64, "i4"), np.zeros((4, 64), "f4")
    Control(part, ARITHMETIC, "rounded")(x, out, groups=2)
    unit = np.maximum(1, 2.0 ** (np.frexp(x)[1] - 24))
    np.testing.assert_array_equal(out, [way(x / unit) * unit for way in (np.rint, np.ceil, np.floor, np.trunc)])


def test_lanes_that_part_and_meet(part):
    def steps(n, taken=0):
        return taken if n == 1 or taken == 40 else steps(3 * n + 1 if n % 2 else n // 2, taken + 1)

    out = np.zeros(111, "i4")
    Control(part, FLOW, "collatz")(out, groups=3, local=37)
    assert out.tolist() == [steps(n) for n in range(1, 112)]


def test_calls(part):
    table, out, i = random(64, "i4"), np.zeros(64, "i4"), np.arange(64)
    (kernel := Control(part, FLOW, "calls"))(table, out, groups=2)
    np.testing.assert_array_equal(out, np.where(i % 3, np.where(i % 2, table, -i), 0))
    (recursive := Control(part, FLOW, "recursion"))(out, groups=2)
    np.testing.assert_array_equal(out, np.array([0, 1, 1, 2, 3, 5, 8])[i % 7])
    assert all(re.search(r"\bcall\b", x.assembly) for x in (kernel, recursive))


def test_spills(part):
    x = random((140, 32), "u4")
    expected = x.copy()
    for j in [*range(140)] * 3:
        expected[j] = 3 * expected[j] + expected[(j + 1) % 140]
    (kernel := Control(part, FLOW, "spills"))(x, 3, groups=2, local=16)
    np.testing.assert_array_equal(x, expected)
    assert "scratch block write" in kernel.assembly or ".ss[" in kernel.assembly or part == "cri"  # It has room.


def test_private_memory(part):
    places, out = random(64, "u1").astype("i4"), np.zeros(64, "i4")
    Control(part, FLOW, "private_array")(places, out, 400, groups=2)
    np.testing.assert_array_equal(out, places * np.arange(64))


def test_ids_in_three_dimensions(part):
    out = np.zeros((6, 6, 10), "i4")
    Control(part, GROUPS, "ids")(out, groups=(2, 2, 2), local=(5, 3, 3))
    z, y, x = np.indices(out.shape)
    np.testing.assert_array_equal(out, x % 5 + 10 * (y % 3) + 100 * (z % 3) + 1000 * (z // 3))


def test_local_memory_of_more_work_groups_than_run_together(part):
    x = random((200, 64), "i4")
    expected = x[:, ::-1].copy()
    Control(part, GROUPS, "reversed")(x, LocalMemory(256), groups=200, local=64)
    np.testing.assert_array_equal(x, expected)


def test_values_that_cross_lanes(part):
    x, out = random((4, 16), "i2").astype("i4"), np.zeros((4, 16, 3), "i4")
    Control(part, GROUPS, "across_lanes")(x, out, groups=2)
    expected = x.cumsum(1), x.max(1, keepdims=True).repeat(16, 1), np.take_along_axis(x, x & 15, 1)
    np.testing.assert_array_equal(out, np.stack(expected, 2))


def test_atomics(part):
    x, out = random(192, "i4"), np.zeros(10, "i4")
    Control(part, GROUPS, "histogram")(x, out, groups=3, local=64)
    assert out.tolist() == [*np.bincount(x & 7), x.min(), 3 * 192]


def test_a_sub_group_that_spins_lets_the_others_run(part):
    flag = np.zeros(1, "i4")
    Control(part, GROUPS, "spins")(flag, 1)
    assert flag[0] == 1


@pytest.mark.parametrize("part", ["pvc", "dg2", pytest.param("cri", marks=pytest.mark.sweep)])
def test_the_matrix_engine(ocloc, part):
    lanes = 8 if part == "dg2" else 16
    a, b, c = random((8, 32), "i1"), random((32, lanes), "i1", 1), aligned(random((8, lanes), "i4", 2))
    expected = c + a.astype("i4") @ b
    Control(part, MATRICES, "product")(aligned(a), aligned(b.reshape(8, 4, lanes).mT), c, local=lanes)
    np.testing.assert_array_equal(c, expected)


# From the block in memory to each lane's values, as SPV_INTEL_2d_block_io maps them.
LAYOUTS = {
    "read_16b_8r16x2c": ("u2", (8, 32), lambda m: np.vstack(np.hsplit(m, 2))),
    "read_32b_4r8x1c": ("u4", (4, 8), lambda m: m.reshape(2, 16)),
    "read_transform_8b_32r16x2c": ("u1", (32, 32), lambda m: np.vstack(np.hsplit(m, 2)).reshape(16, 4, 16).mT),
    "read_transpose_32b_16r8x1c": ("u4", (16, 8), lambda m: m.T),
}


@pytest.mark.parametrize("part", WITH_BLOCKS)
@pytest.mark.parametrize("name", LAYOUTS)
def test_2d_blocks_are_zero_beyond_each_edge(ocloc, part, name):
    (dtype, (rows, cols), arranged), kernel = LAYOUTS[name], Control(part, MATRICES, name)
    memory = aligned(random((36, 80), dtype))
    padded = np.pad(memory[:, :72], 40)
    for y, x in (1, 4), (-3, -4), (34, 68), (40, 0):
        expected = np.ascontiguousarray(arranged(padded[40 + y :, 40 + x :][:rows, :cols]))
        kernel(memory, 0, 72 * memory.itemsize, 36, memory.strides[0], x, y, out := np.ones_like(expected), local=16)
        np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize("part", WITH_BLOCKS)
def test_a_2d_store_drops_what_is_outside(ocloc, part):
    memory, expected = aligned(np.zeros((8, 48), "u2")), np.zeros((8, 48), "u2")
    Control(part, MATRICES, "write_16b_4r16x1c")(memory, 0, 80, 6, 96, 30, 4, local=16)
    expected[4:6, 30:40] = np.arange(10) + np.array([[0], [100]])
    np.testing.assert_array_equal(memory, expected)
