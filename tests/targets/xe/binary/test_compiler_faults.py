"""The faults of Intel's compiler that xetile works round. Each has a control in compiler_faults/ to send to Intel.

A control's test is an expected failure while the compiler has the fault, so a pass tells that it has been mended.
"""

import numpy as np
import pytest
from opencl import HERE, Control
from support import random

import xetile as xt
from xetile import tile
from xetile.targets.interpreter.errors import KernelFaultError
from xetile.targets.spirv.translation import translated
from xetile.targets.xe.workarounds import worked_round

pytestmark = pytest.mark.slow
has_fault = pytest.mark.xfail(raises=(AssertionError, KernelFaultError), reason="a fault of Intel's compiler 26.27")


@pytest.mark.parametrize(
    ("part", "lanes"),
    [("pvc", 16), *(pytest.param(*x, marks=has_fault) for x in (("dg2", 8), ("mtl", 16), ("pvc", 32), ("bmg", 32)))],
)
def test_the_control_of_a_broadcast_factor(ocloc, part, lanes):
    a, b, out = random(lanes, "i8"), random(lanes, "i8", 1), np.zeros(lanes, "i8")
    Control(part, "compiler_faults/broadcast_product.cl", "product", f"-DLANES={lanes}")(a, b, out, local=lanes)
    np.testing.assert_array_equal(out, a[3] * b)


@has_fault
@pytest.mark.parametrize("part", ["pvc", "dg2"])
def test_the_control_of_a_broadcast_byte(ocloc, part):
    a, b, out = random(16, "i4"), random(16, "i4", 1), np.zeros(16, "i4")
    Control(part, "compiler_faults/broadcast_byte.cl", "scaled")(a, b, out, local=16)
    np.testing.assert_array_equal(out, a[1:2].astype("i1") * b)


@pytest.mark.parametrize("rewrite", [worked_round, pytest.param(str, marks=has_fault)], ids=["mended", "as is"])
def test_the_control_of_a_boolean_phi(ocloc, rewrite):
    module = translated(rewrite((HERE / "compiler_faults/boolean_phi.ll").read_text()), [])
    Control("pvc", module, "sum", "")(out := np.zeros(1, "i4"), 9, 7)
    assert out[0] == 16


@pytest.mark.parametrize("part", ["pvc", *(pytest.param(x, marks=has_fault) for x in ("dg2", "mtl"))])
def test_the_control_of_a_widened_sum(ocloc, part):
    table, x, y, out = random(512, "i4"), random(32, "u1"), random(32, "u1", 1), np.zeros(32, "i4")
    Control(part, "compiler_faults/widened_sum.cl", "look_up")(table, x, y, out)
    np.testing.assert_array_equal(out, table[x.astype("i8") + y])


@pytest.mark.parametrize("part", ["bmg", pytest.param("cri", marks=has_fault)])
def test_the_control_of_both_halves_of_a_product(ocloc, part):
    a, b, out = random(16, "i8"), random(16, "i8", 1), np.zeros((2, 16), "i8")
    Control(part, "compiler_faults/both_halves.cl", "product")(a, b, out, local=16)
    np.testing.assert_array_equal(out, [a * b + 1, a.astype(object) * b.astype(object) >> 64])


@tile.kernel
def looked_up(table, x, y, out):
    a, b = (tile.load(z, 0, 0, (1, 16)).astype("i8") for z in (x, y))
    middle = tile.Descriptor(table.base + 2**17, None, None, 1)
    for row, places in enumerate([a + b, a - b, a + 100, a - 100]):
        tile.store(out, row, 0, tile.gather(middle.base, places))
    tile.store(out, 4, 0, tile.load(table, 0, 0, (5, 1)))


@pytest.mark.parametrize(("part", "dtype"), [("dg2", "u1"), ("mtl", "i1"), ("dg2", "i2")])
def test_an_index_may_be_a_sum_of_narrow_integers(interpret, part, dtype):
    interpret(part)
    table, out = random((2**18, 1), "f4"), np.zeros((9, 16), "f4")
    x, y = random((1, 16), dtype), random((1, 16), dtype, 1)
    looked_up[1](table, x, y, out)
    a, b = x.astype("i8"), y.astype("i8")
    np.testing.assert_array_equal(out[:4], table[2**17 + np.vstack([a + b, a - b, a + 100, a - 100]), 0])
    np.testing.assert_array_equal(out[4:, :1], table[:5])


@has_fault
def test_the_control_of_the_least_integer(ocloc):
    x, out = np.arange(-128, -96, dtype="i1"), np.zeros(32, "f4")
    Control("pvc", "compiler_faults/least_integer.cl", "magnitudes")(x, out)
    np.testing.assert_array_equal(out, abs(x))


def with_other_signs(a):
    return [
        use(x).astype("f4") for x in (abs(a), -a, 0 - a) for use in (lambda y: y, lambda y: y > 3, lambda y: y // 3)
    ]


@tile.kernel
def signs_changed(x, out):
    for row, values in enumerate(with_other_signs(tile.load(x, 0, 0, (1, 16)))):
        tile.store(out, row, 0, values)


@pytest.mark.parametrize(("part", "dtype"), [("pvc", "i1"), ("dg2", "i2"), ("bmg", "i4"), ("mtl", "i8")])
def test_the_least_integer_wraps_to_itself(interpret, part, dtype):
    interpret(part)
    x, out = random((1, 16), dtype), np.zeros((9, 16), "f4")
    x[0, 5] = np.iinfo(dtype).min
    signs_changed[1](x, out)
    np.testing.assert_array_equal(out, np.vstack(with_other_signs(x)))


@tile.kernel
def divided(x, y, out):
    a, b = (tile.load(z, tile.group_id(), 0, (1, 64)) for z in (x, y))
    tile.store(out, 2 * tile.group_id(), 0, a / b)
    tile.store(out, 2 * tile.group_id() + 1, 0, tile.sqrt(abs(a)))


@pytest.mark.parametrize("part", ["pvc", "dg2"])
def test_float32_is_divided_as_on_other_devices(interpret, part):
    interpret(part)
    x, y, out = random((16, 64), "f4"), random((16, 64), "f4", 1), np.zeros((32, 64), "f4")
    divided[16](x, y, out)
    np.testing.assert_array_equal(out.reshape(16, 2, 64), np.stack([x / y, np.sqrt(abs(x))], 1))


@pytest.mark.parametrize(("part", "dtype"), [("dg2", "i8"), ("mtl", "u8")])
def test_products_of_64_bit_integers(interpret, part, dtype):
    interpret(part)
    a = xt.asarray(np.array([[1, 2], [3, 4]], dtype))
    assert xt.asnumpy(xt.gemm(a, a.T)).tolist() == [[5, 11], [11, 25]]


@tile.kernel
def scaled_by_a_column(x, y, out):
    a, b = tile.load(x, 0, 0, (2, 16)), tile.load(y, 0, 0, (2, 16))
    tile.store(out, 0, 0, a[:, 3:4].astype("i8") * b)
    tile.store(out, 2, 0, b * (a[:, 5:6].astype("i8") >> 32))
    tile.store(out, 4, 0, tile.item(a[0:1, 7:8]).astype("i8") * tile.item(b[1:2, 2:3]) + b)
    tile.store(out, 6, 0, a[:, 1:2] * b.astype("i4"))


@pytest.mark.parametrize(("part", "dtype"), [("dg2", "i8"), ("mtl", "i4"), ("dg2", "u2"), ("pvc", "i1")])
def test_any_integer_from_another_lane_may_be_a_wide_factor(interpret, part, dtype):
    interpret(part)
    x, y, out = random((2, 16), dtype), random((2, 16), "i8", 1), np.zeros((8, 16), "i8")
    scaled_by_a_column[1](x, y, out)
    a = x.astype("i8")
    rows = [a[:, 3:4] * y, y * (a[:, 5:6] >> 32), a[:1, 7:8] * y[1:, 2:3] + y, x[:, 1:2] * y.astype("i4")]
    np.testing.assert_array_equal(out, np.vstack(rows))


@tile.kernel
def scaled_by_bits(x, y, out):
    a, b = tile.load(x, 0, 0, (1, 16)), tile.load(y, 0, 0, (1, 16))
    tile.store(out, 0, 0, a[:, 1:2].view("i4").astype("i1") * b)
    tile.store(out, 1, 0, a[:, 3:4].view("u4").astype("i8") * b)


@pytest.mark.parametrize("part", ["pvc", "dg2"])
def test_the_bits_of_a_float_from_another_lane(interpret, part):
    interpret(part)
    x, y, out = random((1, 16), "f4"), random((1, 16), "i4"), np.zeros((2, 16), "i8")
    scaled_by_bits[1](x, y, out)
    np.testing.assert_array_equal(out, [x.view("i4")[0, 1].astype("i1") * y[0], x.view("u4")[0, 3] * y[0].astype("i8")])
