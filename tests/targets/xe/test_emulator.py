"""The emulator can fail: each test plants a fault that real hardware would answer with silent garbage."""

import numpy as np
import pytest
from sample_kernels import run
from support import bf16, random

from xetile import tile
from xetile.base import dtypes
from xetile.compiler.code import I8, I32
from xetile.compiler.context import emitter
from xetile.compiler.hints import checked_hints
from xetile.core import Size, Stride
from xetile.core.adoption import adopt
from xetile.hardware.surfaces import BLOCK_SHAPES
from xetile.runtime.sycl.device import device_of
from xetile.targets.xe import emitter as xe
from xetile.targets.xe.builtins import Message
from xetile.tile.products import to_vnni

LEGAL = {"offset": 0, "rows": 8, "cols": 32, "pitch": 64, "row": 0, "col": 0}


@pytest.fixture(autouse=True)
def pvc(emulate):
    emulate("pvc")


def lane():
    return tile.Scalar(dtypes.int32, emitter().builtins.lane())


def touch(x, out, offset, rows, cols, pitch, row, col, action):
    surface, plain = tile.Descriptor(x + offset, rows, cols, pitch, blocks=True), tile.Descriptor(out, None, None, 16)
    if action == "prefetch":
        tile.prefetch(surface, row, col, (8, 16))
    elif action == "store":
        tile.store(surface, row, col, tile.zeros((8, 16), bf16))
    else:
        tile.store(plain, 0, 0, tile.load(surface, row + lane() * (action == "load by lane"), col, (8, 16)))


def attempt(action, **changes):
    x, out = random((32, 64), bf16), np.zeros((8, 16), bf16)
    run(touch, x, out, *map(Size, (LEGAL | changes).values()), action)
    return x, out


def test_a_legal_surface_passes():
    x, out = attempt("load", offset=64, row=2, col=20)
    np.testing.assert_array_equal(out, np.pad(x[3:9, 20:32], ((0, 2), (0, 4))))


@pytest.mark.parametrize("action", ["load", "store", "prefetch"])
@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"offset": 8}, "base address"),
        ({"cols": 30}, "width must be 64"),
        ({"cols": 33}, "width must be a multiple"),
        ({"rows": 0}, "height"),
        ({"pitch": 24}, "at least the width"),
        ({"pitch": 36}, "pitch must be a multiple"),
        ({"pitch": 1 << 23, "rows": 1}, "below 2"),
        ({"col": 1}, "x must be"),
        ({"col": -2}, "negative"),
    ],
)
def test_a_broken_surface_rule(action, changes, words):
    with pytest.raises(RuntimeError, match=words):
        attempt(action, **changes)


def test_rows_above_a_surface_are_zeros():
    x, out = attempt("load", row=-3)
    np.testing.assert_array_equal(out, np.pad(x[:5, :16], ((3, 0), (0, 0))))


def pack_rows(x, out, rows, row, vouched):
    surface = tile.Descriptor(x, rows, 64, 64, blocks=True, whole_words=vouched)
    tile.store(tile.Descriptor(out, None, None, 16), 0, 0, to_vnni(tile.load(surface, row, 0, (32, 16))))


@pytest.mark.parametrize(("dtype", "rows", "row"), [("u2", 31, 0), ("u2", 32, 1), ("u1", 30, 0)])
def test_a_vnni_load_may_not_straddle_the_last_row(dtype, rows, row):
    x, out = random((32, 64), dtype), np.zeros((8 * np.dtype(dtype).itemsize, 16), "i4")
    with pytest.raises(RuntimeError, match="Max 1100"):
        run(pack_rows, x, out, Size(rows), Size(row), True)
    run(pack_rows, x, out, Size(rows), Size(row), False)
    padded = np.pad(x[row:rows, :16], ((0, 32 - rows + row), (0, 0)))
    np.testing.assert_array_equal(out, padded.T.copy().view("i4").T)


def test_a_coordinate_that_differs_between_lanes():
    with pytest.raises(RuntimeError, match="differ between lanes"):
        attempt("load by lane")


@tile.function
def diverge(x):
    if lane() < 8:
        tile.prefetch(tile.Descriptor(x, 8, 32, 64, blocks=True), 0, 0, (8, 16))


def test_a_message_that_only_some_lanes_send():
    with pytest.raises(RuntimeError, match="every lane"):
        run(diverge, np.zeros((8, 64), bf16))


def wait_first(x):
    tile.barrier_wait()


def test_a_wait_without_its_arrival():
    with pytest.raises(RuntimeError, match="alternate"):
        run(wait_first, np.zeros(1, "f4"))


def test_a_misaligned_1d_read(emulate):
    def read(x, out, col):
        tile.store(
            tile.Descriptor(out, None, None, 8),
            0,
            0,
            tile.load(tile.Descriptor(x, None, None, 8, blocks=True), 0, col, (1, 8)),
        )

    emulate("dg2")
    x, out = np.arange(16, dtype="i2"), np.zeros(8, "i2")
    run(read, x, out, Size(2))
    np.testing.assert_array_equal(out, x[2:10])
    with pytest.raises(RuntimeError, match="aligned to 4"):
        run(read, x, out, Size(1))


def multiply(a, b, out, label):
    left, right = (tile.Descriptor(x, 32, 32, 32, blocks=True, whole_words=True) for x in (a, b))
    product = tile.mma(tile.load(left, 0, 0, (8, 16)), tile.load(right, 0, 0, (16, 16)), tile.zeros((8, 16), out.dtype))
    tile.store(tile.Descriptor(out, 8, 16, 16, blocks=True), 0, 0, product)


@pytest.mark.parametrize("planted", [False, True])
def test_a_wrong_lane_layout_gives_a_wrong_product(monkeypatch, planted):
    def pairs_far_apart(self, x):  # rows k and k + 8 in a word, where DPAS wants k and k + 1
        return tile.Tile((8, 16), dtypes.int32, lambda row, block: self._pack([x(row, block), x(row + 8, block)]))

    if planted:
        monkeypatch.setattr(xe.Xe, "to_vnni", pairs_far_apart)
    a, b = np.random.default_rng(0).integers(-9, 9, (2, 32, 32))
    out = np.zeros((8, 16), "f4")
    run(multiply, a.astype(bf16), b.astype(bf16), out, planted)
    assert np.array_equal(out, a[:8, :16] @ b[:16, :16]) != planted


def far_rows(x, out, pitch):
    tile.store(
        tile.Descriptor(out, None, None, 16),
        0,
        0,
        tile.load(tile.Descriptor(x, 600, 32, pitch, blocks=True), 599, 0, (1, 16)),
    )


@pytest.mark.slow
def test_offsets_beyond_32_bits():
    import dpnp

    from xetile.core import Buffer, Launch

    pitch = 1 << 22
    x, out = dpnp.empty((600, pitch), dtype="i2"), dpnp.zeros(16, dtype="i2")  # untouched, but for one row's start
    x[599, :32] = dpnp.arange(32)
    arguments = Buffer("x", x.dtype), Buffer("out", x.dtype), Stride(pitch)
    launch = device_of(x.sycl_queue).prepare(Launch(far_rows, arguments, device_of(x.sycl_queue).machine.target, 1))
    launch({"x": adopt(x, "x"), "out": adopt(out, "out")})
    assert out.tolist() == list(range(16))


def dump_lanes(x, out, shapes):
    """Sends each message as it is, and stores lane l's value v at [message, v, l]."""
    lowering, code = emitter(), emitter().code
    for place, shape in enumerate(shapes):
        message = Message(*shape)
        data, base = code.private(message.unit, message.values), code.as_pointer_to(x.register, I8)
        lowering.builtins.block_2d(
            message, base, [I32(256), I32(40), I32(256)], I32(4), I32(3), data, checked_hints("load", None)
        )
        values = [code.zext(code.read(code.at(data, index)), I32) for index in range(message.values)]
        held = tile.Tile((len(values), 16), dtypes.uint32, lambda row, _, values=values: values[row])
        tile.store(tile.Descriptor(out, None, None, 16), 32 * place, 0, held)


def as_specified(memory, op, bits, rows, width, blocks):
    """[value, lane] by the extension's tables, for a message at x = 4, y = 3."""
    m, share = memory.view(f"u{bits // 8}")[3:, 4:].astype("u8"), 32 // bits

    def value(block, index, lane):
        x = block * width
        if op == "read_transpose":
            return m[lane, index]
        if op == "read_transform":
            return sum(m[index * share + part, x + lane] << np.uint64(bits * part) for part in range(share))
        if width == 32:
            return m[index, x + 2 * lane] | m[index, x + 2 * lane + 1] << np.uint64(8)
        return m[2 * index + lane // 8, x + lane % 8] if width == 8 else m[index, x + lane]

    count = (
        8 if op == "read_transpose" else rows // share if op == "read_transform" else rows // 2 if width == 8 else rows
    )
    return [[value(block, index, lane) for lane in range(16)] for block in range(blocks) for index in range(count)]


def test_each_kind_of_read_fills_the_lanes_as_specified():
    shapes = (
        ("read", 8, 2, 32, 2), ("read", 8, 8, 16, 4), ("read", 16, 4, 16, 2), ("read", 32, 2, 16, 1),
        ("read", 32, 4, 8, 2), ("read_transform", 8, 32, 16, 2), ("read_transform", 16, 16, 16, 2),
        ("read_transpose", 32, 16, 8, 1),
    )  # fmt: skip
    assert set(shapes) <= BLOCK_SHAPES
    memory, out = random((40, 256), "u1"), np.zeros((len(shapes), 32, 16), "u4")
    run(dump_lanes, memory, out, shapes)
    for shape, held in zip(shapes, out, strict=True):
        expected = as_specified(memory, *shape)
        np.testing.assert_array_equal(held[: len(expected)], expected, err_msg=str(shape))


def test_a_shape_that_does_not_exist_is_refused():
    with pytest.raises(ValueError, match="no 2D block message"):
        run(dump_lanes, np.zeros((40, 256), "u1"), np.zeros((32, 16), "u4"), (("read_transpose", 16, 16, 16, 1),))
