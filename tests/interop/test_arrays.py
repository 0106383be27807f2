import dpctl
import dpnp
import numpy as np
import pytest
from support import bf16, random

import xetile as xt
from xetile.base import dtypes


@pytest.mark.parametrize("dtype", dtypes.ALL, ids=str)
def test_round_trip(dtype):
    host = random((3, 4), dtype)
    for x in host, host.T, host[::-1, ::2], host[:0], host[1, 2], np.broadcast_to(host[0], (2, 4)):
        device = xt.asarray(x)
        assert type(device) is (xt.Array if dtype in (bf16, xt.float8_e4m3fn, xt.float8_e5m2) else dpnp.ndarray)
        np.testing.assert_array_equal(xt.asnumpy(device), np.asarray(x), strict=True)


@pytest.mark.parametrize("dtype", [xt.bfloat16, "bf16", "bfloat16", bf16])
def test_lists_and_names_of_bfloat16(dtype):
    np.testing.assert_array_equal(xt.asnumpy(xt.asarray([[1, 2.7]], dtype)), np.array([[1, 2.7]], bf16), strict=True)


def test_other_byte_order():
    assert xt.asnumpy(xt.asarray(np.array([1, 2], ">f4"))).tolist() == [1, 2]


def test_rounding_to_bfloat16_on_the_device():
    """Each bfloat16, with the tie above it and that tie's neighbours."""
    host = (np.arange(1 << 16, dtype="u4")[:, None] << 16 | np.array([0, 0x7FFF, 0x8000, 0x8001], "u4")).view("f4")
    got = xt.asnumpy(xt.asarray(dpnp.asarray(host), bf16))
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(got.astype("f4"), host.astype(bf16).astype("f4"))


@pytest.mark.parametrize("dtype", ["?", "u2", "i8", "f8"])
def test_other_types_to_bfloat16_on_the_device(dtype):
    host = random((3, 5, 7), dtype)
    got = xt.asarray(dpnp.asarray(host).get_array()[:, ::-1, ::2], bf16)
    np.testing.assert_array_equal(xt.asnumpy(got), host[:, ::-1, ::2].astype(bf16), strict=True)


@pytest.mark.parametrize("dtype", ["f4", bf16], ids=str)
def test_copies_only_if_it_has_to(dtype):
    x = xt.asarray([1, 2], dtype)
    moved = xt.asarray(x, usm_type="host", sycl_queue=(queue := dpctl.SyclQueue()))
    assert (moved.usm_type, moved.sycl_queue, moved.dtype) == ("host", queue, dtype)
    queue.wait()
    xt.asarray(x)[0] = 5
    xt.asarray(x, dtype)[1] = 6
    assert xt.asnumpy(x).tolist() == [5, 6] and xt.asnumpy(moved).tolist() == [1, 2]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: xt.asarray(["a"]), "x: .* not a supported type"),
        (lambda: xt.asarray([1], "U1"), "dtype: .* not a supported type"),
        (lambda: xt.asarray([1j], bf16), "x.real and x.imag"),
        (lambda: xt.asarray(dpnp.asarray([1j]), bf16), "x.real and x.imag"),
        (lambda: xt.asnumpy([1]), "x is a list"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(TypeError, match=message):
        call()


@pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")
@pytest.mark.parametrize(
    ("source", "dtype"),
    [("f8", "f2"), ("f2", "f4"), ("i1", "f8"), ("f4", "i2"), ("f4", "c8"), ("c8", "f4"), ("c8", "?")],
)
def test_a_conversion_on_the_device_is_numpys(source, dtype):
    host = random((5, 70), source) * 9
    host[0, :2] = 0, 1j if host.dtype.kind == "c" else 1
    got = xt.asarray(dpnp.asarray(host, usm_type="shared")[:, :67].T, dtype)
    assert got.usm_type == "shared"
    np.testing.assert_array_equal(got.asnumpy(), host[:, :67].T.astype(dtype), strict=True)


def test_a_conversion_keeps_the_order_of_the_axes_in_memory():
    host = random((4, 6, 5), "i2")
    got = xt.asarray(dpnp.asarray(host)[:, ::2].transpose(2, 0, 1), "f8")
    np.testing.assert_array_equal(got.asnumpy(), host[:, ::2].transpose(2, 0, 1))
    assert got.transpose(1, 2, 0).flags.c_contiguous
