"""What `xt.Array` does between two products, and the types that it only stores."""

import operator
import pickle

import dpnp
import ml_dtypes
import numpy as np
import pytest
from support import bf16, random

import xetile as xt
from xetile.base import dtypes

X, Y = random((9, 40), bf16), random(40, bf16, 1)


def same(x, expected):
    assert x.dtype == expected.dtype
    np.testing.assert_array_equal(xt.asnumpy(x).astype("f8"), expected.astype("f8"))


@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv"])
def test_arithmetic_is_rounded_once(name):
    op, x, y, wide = getattr(operator, name), xt.asarray(X), xt.asarray(Y), X.astype("f4")
    same(op(x, y), op(X, Y))
    same(op(3, x), op(3, wide).astype(bf16))
    same(op(x, y.astype("f4")), op(wide, Y.astype("f4")))
    assert getattr(operator, f"i{name}")(x, x[0]) is x
    same(x, op(X, X[0]))


def test_bad_operands():
    x = xt.asarray(X)
    same(-x, -X)
    for other, error, words in (
        (x.T, ValueError, "do not broadcast"),
        (X, TypeError, "the host"),
        ("1", TypeError, "str"),
    ):
        with pytest.raises(error, match=words):
            x + other
    with pytest.raises(ValueError, match="the left operand has shape"):
        x[0] += x


@pytest.mark.parametrize("make", [list, np.array, dpnp.array])
def test_rows_by_index(make):
    x, expected = xt.asarray(X), X.copy()
    same(x[make([3, 0, -1, 3])], X[[3, 0, -1, 3]])
    x[make([1, 5])], expected[[1, 5]] = x[:2] * 2, X[:2] * bf16.type(2)
    same(x, expected)
    with pytest.raises(IndexError, match="9 is out of bounds"):
        x[make([0, 9])]


def test_assignment_converts():
    x, expected, wide = xt.zeros((4, 40), bf16), np.zeros((4, 40), bf16), random(40, "f4")
    x[0], x[1, ::-1], x[2:, :2], x[3, 5] = dpnp.asarray(wide), wide, [1.1, 2.2], 0.3
    expected[0], expected[1, ::-1], expected[2:, :2], expected[3, 5] = wide, wide, [1.1, 2.2], 0.3
    same(x, expected)


def test_dlpack_gives_the_same_memory():
    class Bare:
        __dlpack__, __dlpack_device__ = (x := xt.asarray(X).T).__dlpack__, x.__dlpack_device__

    same(xt.permute(Bare()), X)
    xt.permute(X[::-1], out=Bare())
    same(Bare.x, X[::-1].T)


@pytest.mark.parametrize("dtype", [x for x in dtypes.NARROW + dtypes.FLOAT8 if x.name.startswith("float")], ids=str)
def test_narrow_floats_convert_as_in_ml_dtypes(dtype):
    every = np.arange(1 << ml_dtypes.finfo(dtype).bits, dtype="u1").view(dtype)
    same(x := pickle.loads(pickle.dumps(xt.asarray(every)))[::-1], every[::-1])
    same(x.astype("f4"), every[::-1].astype("f4"))
    levels = np.unique(every.astype("f8")[np.isfinite(every.astype("f8"))])
    ties = ((levels[1:] + levels[:-1]) / 2).astype("f4")
    values = np.concatenate([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), np.float32([1e9, np.inf])])
    with np.errstate(all="ignore"):
        same(xt.asarray(dpnp.asarray(values), dtype), values.astype(dtype))


def test_a_narrow_type_between_products():
    e4m3 = ml_dtypes.float8_e4m3fnuz
    x, host = xt.asarray(X, e4m3), X.astype(e4m3)
    same(x * x + 1, ((host * host).astype("f4") + 1).astype(e4m3))
    same(xt.zeros(3, ml_dtypes.int4, like=x), np.zeros(3, ml_dtypes.int4))
    with pytest.raises(TypeError, match=r"a is float8_e4m3fnuz, which is only stored; pass a.astype"):
        xt.gemm(x, x.T)
