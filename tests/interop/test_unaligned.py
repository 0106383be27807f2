"""Arrays that no kernel can take as they lie: unaligned ones, and the fields of records."""

import ctypes

import numpy as np
import pytest
from producers import Bare
from support import assert_product, random

import xetile as xt
from xetile import epilogue as ep
from xetile import tile
from xetile.runtime.capsules import capsule_contents


def unaligned(x):
    copy = np.zeros(x.nbytes + 1, "u1")[1:].view(x.dtype).reshape(x.shape)
    copy[...] = x
    return copy


def field(x):
    records = np.zeros(x.shape[:-1], [("id", "i2"), ("x", x.dtype, x.shape[-1:])])
    records["id"], records["x"] = 77, x
    return records["x"]


@tile.kernel
def add_to(x, total):
    tile.store(total, 0, 0, tile.load(total, 0, 0, (8, 16)) + tile.load(x, 0, 0, (8, 16)))


@pytest.mark.parametrize("misfit", [unaligned, field])
def test_they_are_read(misfit):
    a, b = random((5, 3), "f8"), random((3, 3), "f8", 1)
    x, y = misfit(a), misfit(b)
    x.flags.writeable = False
    for scale in 1, 2:  # a repeated call makes a new copy
        y[...] = b * scale
        assert_product(xt.gemm(x, y), a, b * scale)
    np.testing.assert_allclose(xt.gemm(a, xt.pack(y), epilogue=[ep.residual(x[::-1])]), a @ b * 2 + a[::-1])
    np.testing.assert_allclose(xt.einsum("ij,ij->i", x, x), (a * a).sum(1))
    assert_product(xt.gemm(Bare(unaligned(a)), b), a, b)
    with pytest.raises(ValueError, match="out is read-only"):
        xt.gemm(a, b, out=x)


@pytest.mark.parametrize("misfit", [unaligned, field])
def test_they_are_written_back(misfit):
    a = random((5, 5), "f4")
    out = misfit(np.zeros_like(a))
    plan = xt.plan_gemm(a, a, out=out)
    for scale in 1, 2:
        assert plan(a * scale, a, out=out) is out
        assert_product(out, a * scale, a)
    xt.nn.softmax(a, out=out)
    add_to[1](misfit(a), out)
    np.testing.assert_allclose(out, np.exp(a) / np.exp(a).sum(1, keepdims=True) + a, atol=1e-6)
    assert misfit is unaligned or (out.base["id"] == 77).all()


@tile.kernel
def fill_some(rows, first, second, unused):
    tile.atomic("store", first.base + tile.atomic("load", rows.base), 7)
    for turn in range(1, rows.shape[1]):
        tile.scatter(second.base, tile.load(rows, 0, turn, (1, 1)), None, tile.load(unused, 0, 0, (1, 1)) + 7)


def test_a_kernel_is_known_to_write_only_what_it_stores_to():
    arrays = [unaligned(np.zeros(3, "i4")) for _ in range(3)]
    fill_some[1](np.array([2, 0], "i4"), *arrays)
    assert [x.tolist() for x in arrays] == [[0, 0, 7], [7, 0, 0], [0, 0, 0]]
    aligned = [np.zeros(3, "i4") for _ in range(4)]
    assert fill_some._planned.program((1,), *aligned).written == (1, 2)


def test_what_would_keep_the_copy_is_refused():
    x = field(random((4, 4), "f4"))
    with pytest.raises(RuntimeError, match="a has elements that are not aligned.+xt.record cannot replay"):
        xt.record(lambda: xt.gemm(x, x))
    with pytest.raises(ValueError, match="a has elements that are not aligned.+cannot be described"):
        xt.gemm(xt.layout.make_tensor_view(unaligned(x)), x)


@pytest.mark.parametrize("copy", [None, False, True])
@pytest.mark.parametrize("place", [None, (14, 0)])
def test_dlpack_says_whether_it_copied(copy, place):
    capsule = xt.asarray([1, 2], xt.bfloat16).__dlpack__(max_version=(1, 1), dl_device=place, copy=copy)
    flags = ctypes.c_uint64.from_address(capsule_contents(capsule) + 24).value
    assert flags == (2 if copy else 0)
