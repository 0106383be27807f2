"""XeTLA's tensor descriptors in kernels."""

import copy
import gc
import weakref

import numpy as np
import pytest
from sample_kernels import clean_reports
from support import Guarded, assert_product, bf16, random

import xetile as xt
from xetile import hardware as hw
from xetile import tile

SLOW = pytest.mark.slow
everywhere = pytest.mark.parametrize("target", ["cpu", *(pytest.param(x, marks=SLOW) for x in ("pvc", "dg2"))])
BLOCKS = [("f4", 16, 8), (bf16, 32, 8), ("i1", 64, 4), ("u1", 32, 2), ("f2", 16, 1)]


@tile.kernel
def move(source, out):
    tile.prefetch(source)
    tile.store(out, tile.load(source))


@everywhere
@pytest.mark.parametrize(("dtype", "width", "height"), [*BLOCKS, ("f8", 8, 3), ("i4", 4, 7)])
def test_the_block_that_the_words_describe_is_moved(emulate, target, dtype, width, height):
    emulate(target)
    x = random((21, 136), dtype)
    for (row, col), (to_row, to_col) in (
        ((3, 4), (2, 8)),
        ((19, 132), (0, 0)),
        ((-1, -4), (20, 128)),
        ((0, 0), (-1, -4)),
    ):
        out = Guarded(np.zeros_like(x))
        descriptors = [hw.tdesc_of(y.array, width, height) for y in (Guarded(x), out)]
        for desc, y, z in zip(descriptors, (row, to_row), (col, to_col), strict=True):
            hw.set_tensor_offset_x(desc, z), hw.update_tdesc_offsety(desc, y)
        if (target, dtype) == ("dg2", "f8"):
            with pytest.raises(tile.KernelError, match="float64, which this device lacks"):
                move[1](*descriptors)
            continue
        move[1](*descriptors)
        wanted, block = np.pad(np.zeros_like(x), 64), np.pad(x, 64)[64 + row :, 64 + col :][:height, :width]
        wanted[64 + to_row :, 64 + to_col :][:height, :width] = block
        np.testing.assert_array_equal(out.read(), wanted[64:-64, 64:-64])


@tile.kernel
def product(a, b, c):
    hw.update_tdesc_offsety(a, 32 * tile.group_id(0))
    hw.set_tensor_offset_x(b, 32 * tile.group_id(1))
    acc = tile.zeros((32, 32))
    for _ in tile.at_least_once(0, hw.get_tensor_width_y(b) + 1, 32):
        acc = tile.mma(tile.load(a), tile.load(b), acc)
        hw.update_tdesc_offsetx(a, 32)
        hw.update_tdesc_offsety(b, 32)
    out = hw.tdesc_of(c, 16, 8)
    for row in range(0, 32, 8):
        for col in 0, 16:
            hw.set_tensor_offset_x(out, hw.get_tensor_offset_x(b) + col)
            hw.set_tensor_offset_y(out, hw.get_tensor_offset_y(a) + row)
            tile.store(out, acc[row : row + 8, col : col + 16])


@everywhere
def test_a_product_in_xetlas_style(emulate, target):
    emulate(target)
    a, b, c = random((50, 72), bf16), random((72, 40), bf16, 1), Guarded(np.zeros((50, 40), "f4"))
    left, right = hw.tdesc_of(Guarded(a).array, 16, 32, array_len=2), hw.tdesc_of(Guarded(b).array, 32, 32)
    before = bytes(left)
    product[2, 2](left, right, c.array)
    assert_product(c.read(), a, b)
    assert bytes(left) == before


@everywhere
def test_getters_setters_copies_and_closures(emulate, target):
    emulate(target)
    x, out, words = random((8, 32), "i4"), xt.zeros((4, 16), "i4"), xt.zeros(9, "i8")
    outer = hw.tdesc_of(xt.asarray(x), 16, 2)
    getters = [getattr(hw, name) for name in hw.__all__ if name.startswith(("get_tensor", "get_block"))]

    @tile.kernel
    def alter(out, words, rows):
        for at, getter in enumerate(getters):
            tile.store(words, 0, at, tile.full((1, 1), getter(outer)))
        twin = copy.copy(outer)
        hw.set_tensor_base_address(twin, hw.get_tensor_base_address(outer) + 64)
        hw.set_tensor_width_x(twin, 63)
        hw.set_tensor_pitch_x(twin, 255)
        hw.set_tensor_width_y(twin, rows - 1)
        hw.set_block_widthx_widthy_arrlen(twin, 15 | 3 << 8)
        built = hw.get_tdesc("i4", out.base, out.cols, out.rows, out.row_stride, block_width=16, block_height=4)
        tile.store(built, tile.load(twin) + tile.load(outer)[0])

    alter[1](out, words, 3)
    assert xt.asnumpy(words).tolist() == [getter(outer) for getter in getters]
    np.testing.assert_array_equal(xt.asnumpy(out), np.pad(x[:6:2, 16:], ((0, 1), (0, 0))) + x[0, :16])
    hw.update_tdesc_offsety(outer, 1)
    alter[1](out, words, 3)
    np.testing.assert_array_equal(xt.asnumpy(out)[3], x[1, :16])


@pytest.mark.sycl
def test_it_keeps_its_array_alive():
    block = np.arange(1024 + 16, dtype="f4")
    x = block[-block.ctypes.data % 64 // 4 :][:1024].reshape(32, 32)
    desc, alive = copy.copy(hw.tdesc_of(x, 16, 8)), weakref.ref(block)
    wanted = x[:8, :16].copy()
    del block, x
    gc.collect()
    move[1](desc, hw.tdesc_of(out := xt.zeros((8, 16), "f4", like=wanted), 16, 8))
    np.testing.assert_array_equal(out, wanted)
    del desc
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize(
    ("part", "block", "words"),
    [
        (np.s_[:, 1:33], (16, 8), "base address must be a multiple of 64"),
        (np.s_[:, :8], (8, 8), "width must be 64 to"),
        (np.s_[:, ::2], (16, 8), "rows must be contiguous"),
        (np.s_[:0], (16, 8), "not empty"),
        (np.s_[:], (12, 8), "power of two"),
        (np.s_[:], (32, 8), "at most 64 bytes wide"),
        (np.s_[:], (16, 33), "at most 32 rows"),
        (np.s_[:], (0, 8), "block_width"),
    ],
)
def test_a_descriptor_that_breaks_a_rule_is_not_made(part, block, words):
    with pytest.raises(ValueError, match=words):
        hw.tdesc_of(xt.zeros((64, 64), "f4")[part], *block)


@pytest.mark.parametrize(
    ("setter", "value", "words"),
    [
        (hw.set_tensor_offset_x, 1, "x must be a multiple of 4 bytes"),
        (hw.set_tensor_pitch_x, 135, "pitch must be a multiple of 16"),
        (hw.set_tensor_width_x, 255, "pitch must be at least the width"),
        (hw.set_block_widthx_widthy_arrlen, 15 | 15 << 8, "stored block must be at most 8 rows"),
    ],
)
@pytest.mark.parametrize("where", ["host", "cpu", pytest.param("pvc", marks=SLOW)])
def test_a_setter_that_breaks_a_rule_is_refused_and_nothing_is_stored(emulate, where, setter, value, words):
    @tile.kernel
    def fill(desc, inside: tile.Constant):
        if inside:
            setter(desc, value)
        tile.store(desc, tile.full((hw.get_block_width_y(desc) + 1, 16), 1))

    emulate("cpu" if where == "host" else where)
    desc = hw.tdesc_of(out := xt.zeros((16, 64), "f2"), 16, 8)
    if where == "host":
        setter(desc, value)
    with pytest.raises(ValueError, match=words):
        fill[1](desc, where != "host")
    assert not xt.asnumpy(out).any()


def test_descriptors_that_no_kernel_can_use():
    good, tall = (hw.tdesc_of(xt.zeros((8, 16), "f4"), 16, 8) for _ in range(2))
    hw.set_tensor_width_y(tall, 8)
    with pytest.raises(ValueError, match="source reaches outside its array"):
        move[1](tall, good)
    with pytest.raises(TypeError, match=r"out has a bare address.*tdesc_of"):
        move[1](good, hw.TDescriptor(good.words))
    with pytest.raises(tile.KernelError, match=r"block has \(4, 16\)"):
        move[1](good, hw.tdesc_of(good.array, 16, 4))


@SLOW
@pytest.mark.parametrize("arch", ["pvc", "bmg"])
def test_each_access_is_one_block_message(ocloc, arch):
    def launch():
        for dtype, width, height in BLOCKS:
            move[1](*(hw.tdesc_of(np.zeros((64, 128), dtype), width, height) for _ in range(2)))
        a, c = np.zeros((256, 256), bf16), np.zeros((256, 256), "f4")
        product[1, 1](hw.tdesc_of(a, 32, 32), hw.tdesc_of(a, 32, 32), c)

    *moves, whole = clean_reports(arch, launch)
    for report in moves:
        sent = [name.split(".")[0] for name in report.instructions.messages.elements() if ".a64" in name]
        assert sorted(sent) == ["load_block2d", "prefetch_block2d", "store_block2d"]
    assert len(moves) == len(BLOCKS) and whole.main_loop.messages.total() == 2
    assert len(whole.main_loop) <= 3 * whole.main_loop.count("dpas")
