"""A user's own function as an epilogue."""

import math

import numpy as np
import pytest
from epilogue_oracle import assert_close, on_device, small
from support import bf16, random, wide, xp

import xetile as xt
from xetile import epilogue as ep

A, B = small((9, 16)), small((16, 11), seed=1)


def branches(x):
    if x > 0.5:
        return np.log(x) + np.sqrt(x) ** 1.5
    if -0.25 < x <= 0 or x == 0.25:
        return 7
    x *= 3
    return max(x, -1) + abs(x) / 2 - 2**x


def ufuncs(x):
    y = np.where((x > 0) & ~(x >= 1) | (x != x), np.exp(-x), np.tanh(np.float32(2) * x))
    return np.clip(y, -0.5, 0.75) + np.rint(4 * x) + np.minimum(x, 0) * np.square(x) + (x < 0) + x**3


def deep(x):
    y = x
    for _ in range(300):
        y = y + x
    return y


@pytest.mark.parametrize("function", [lambda x: x * x + 2 * x + 4, branches, ufuncs, deep])
def test_a_function_gives_what_it_gives_on_each_number(function):
    got = xt.asnumpy(xt.gemm(*on_device(A, B), epilogue=ep.apply(function)))
    assert_close(got, np.array([[function(x) for x in row] for row in wide(A) @ wide(B)]))


def test_operands_broadcast_and_may_be_of_any_real_type():
    y, z = random((9, 1), bf16), random(11, "i1")
    chain = ep.apply(lambda x, y, z, w: (x - y) * w if z > 0 else z / 4, *on_device(y, z), 3)
    got = xt.asnumpy(xt.gemm(*on_device(A, B), epilogue=chain))
    assert_close(got, np.where(z > 0, (wide(A) @ wide(B) - wide(y)) * 3, z / 4))


def endless(x):
    while x > 1:
        x = x / 2
    return x


def calls_math(x):
    y = x + 1
    return math.sin(y)


@pytest.mark.parametrize(
    ("function", "line", "cause"),
    [
        (calls_math, "return math.sin(y)", "`math` module"),
        (endless, "while x > 1:", "branches"),
        (lambda x: np.gcd(x, 2), "np.gcd(x, 2)", "gcd is not supported"),
        (lambda x: np.sum(x), "np.sum(x)", "sum is not supported"),
        (lambda x: xp.exp(x), "xp.exp(x)", "NumPy's exp"),
        (lambda x: x + xt.asarray(A), "x + xt.asarray(A)", "Pass arrays as operands"),
        (lambda x: x + A, "x + A", "ndarray is neither"),
        (lambda x: None, "lambda x: None", "NoneType"),
        (lambda x, y: x, "lambda x, y: x", "missing 1 required"),
    ],
)
def test_a_function_that_cannot_compile_points_at_its_line(function, line, cause):
    with pytest.raises(TypeError, match="ep.apply cannot compile") as caught:
        ep.apply(function)
    place = str(caught.value).splitlines()[-2]
    assert __file__ in place and line in place and cause in str(caught.value)
