"""A kernel with float64 arrays never passes through float32 unasked, and no other kernel gains a double."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from support import bf16, random

import xetile as xt
from xetile import epilogue as ep
from xetile import group, tile

SHAPE = 2, 16
X, J = random(SHAPE, "f8"), np.arange(16)
with_doubles = pytest.mark.parametrize("target", ["cpu", pytest.param("pvc", marks=pytest.mark.slow)])


@tile.function
def in_a_loop(x, j, n):
    total, step, narrow = tile.zeros(SHAPE), 0.1, tile.zeros(SHAPE, "f4")
    for i in range(n):
        total, step, narrow = total + j * step + i / 7, step + 0.1, narrow + x
    return total + narrow + step


@tile.function
def in_a_branch(x, j, n):
    if n > 2:
        factor, term = 0.1, tile.full(SHAPE, 0.7)
    else:
        factor, term = 0.3, x
    return x * factor + term + (0.3 if n > 1 else 1)


def square(x):
    return x[:, :2]


CASES = {
    "index": (lambda x, j, n: x + j * 0.1, X + J * 0.1),
    "quotient": (lambda x, j, n: x + j / 3 + n / 7 + (j + 1) ** -1, X + J / 3 + 3 / 7 + 1 / (J + 1)),
    "function": (lambda x, j, n: tile.sqrt(j) + tile.exp(n) * tile.log(2) / 20, np.sqrt(J) + np.e**3 * np.log(2) / 20),
    "making": (lambda x, j, n: x + tile.full(SHAPE, 0.1) * tile.scalar(np.float64(0.3)), X + 0.1 * 0.3),
    "choice": (lambda x, j, n: tile.where(j > 3, 0.1, j) + tile.maximum(n, 3.3), np.where(J > 3, 0.1, J) + 3.3),
    "comparison": (lambda x, j, n: j + 2**24 > 2**24 + 0.5, J > 0),
    "sums": (lambda x, j, n: tile.cumsum(j * 0.1, 1) + tile.reduce(j, "sum", 1) / 70, np.cumsum(J * 0.1) + 120 / 70),
    "product": (lambda x, j, n: tile.mma(square(x), x, tile.zeros(SHAPE)), square(X) @ X),
    "narrow sums": (lambda x, j, n: tile.mma(square(x), x, tile.zeros(SHAPE, "f4")), square(X) @ X),
    "loop": (in_a_loop, J * 0.6 + 3 / 7 + 3 * X + 0.4),
    "branch": (in_a_branch, X * 0.1 + 1.0),
}


@tile.kernel
def each_case(x, out, n, spare):
    for at, (function, _) in enumerate(CASES.values()):
        y = function(tile.load(x, 0, 0, SHAPE), tile.indices(SHAPE)[1], n)
        tile.store(out[at], 0, 0, tile.full(SHAPE, y))


@with_doubles
@pytest.mark.parametrize("spare", ["f8", "f2"])
def test_every_way_to_a_float(emulate, target, spare):
    emulate(target)
    each_case[1](xt.asarray(X), out := xt.zeros((len(CASES), *SHAPE), "f8"), 3, xt.zeros(1, spare))
    for (name, (_, wanted)), got in zip(CASES.items(), xt.asnumpy(out), strict=True):
        np.testing.assert_allclose(got, np.broadcast_to(wanted, SHAPE), rtol=0, atol=1e-14, err_msg=name)


@pytest.mark.sycl
def test_other_types_need_no_doubles():
    with xt.compiling_for("dg2") as kernels:  # which refuses a kernel that has one
        each_case[1](X.astype("f4"), np.zeros((len(CASES), *SHAPE), bf16), 3, np.zeros(1, "i8"))
    assert len(kernels) == 1


def test_default_floats_give_way_to_narrower_ones():
    types = set()

    @tile.kernel
    def mixed(x, out, n):
        y, acc, top = tile.load(x, 0, 0, SHAPE), tile.zeros(SHAPE), tile.full(SHAPE, -np.inf)
        for _ in range(n):
            acc, top = tile.mma(square(y), y, acc), tile.maximum(top, y)
        both = tile.concatenate_rows([y, tile.zeros(SHAPE)])
        rounded = tile.mma(square(y), y, tile.zeros(SHAPE), "tf32")
        types.add(tuple(str(z.dtype) for z in (acc, top, both, rounded, y * tile.full(SHAPE, 0.1))))
        tile.store(out, 0, 0, acc + tile.full(SHAPE, 0.0).view("i4") + (y + tile.full(SHAPE, 0.1).astype("f8")))

    x = np.round(X * 8).astype("f4")
    mixed[1](xt.asarray(x), out := xt.zeros(SHAPE, "f8"), 2)
    np.testing.assert_allclose(xt.asnumpy(out), 2 * square(x) @ x + (x.astype("f8") + 0.1), rtol=1e-15)
    assert ("float32",) * 5 in types


def test_memory_that_is_viewed_as_float64_counts():
    @tile.kernel
    def fill(words, step):
        j = tile.indices((1, 16))[1]
        tile.scatter(words.base.view("f8"), j, None, j * 0.1 + step)

    fill[1](words := xt.zeros(16, "i8"), 0.3)
    np.testing.assert_allclose(xt.asnumpy(words).view("f8"), J * 0.1 + 0.3, rtol=1e-15)


def test_an_epilogue_of_integer_sums():
    @tile.kernel
    def product(a, out):
        group.gemm(a, a.T, out, epilogue=[ep.scale(0.01), ep.tanh()])
        group.gemm(a, a.T, out.advance(2, 0), epilogue=ep.sigmoid())

    a = np.int8([[1, 2], [3, -1]])
    product[1](xt.asarray(a), out := xt.zeros((4, 2), "f8"))
    sums = a.astype("f8") @ a.T
    np.testing.assert_allclose(xt.asnumpy(out), np.vstack([np.tanh(sums * 0.01), 1 / (1 + np.exp(-sums))]), rtol=1e-14)


@tile.kernel
def mapped(x, out, function):
    tile.store(out, 0, 0, function(tile.load(x, 0, 0, (1, 16))))


def test_a_float64_is_rounded_once_to_16_bits():
    for dtype, bits in ("f2", 11), (bf16, 8):
        mapped[1](xt.asarray([1 + 2.0**-bits + 2.0**-40]), out := xt.zeros(1, dtype), abs)
        assert float(xt.asnumpy(out)[0]) == 1 + 2.0 ** (1 - bits)


@with_doubles
@np.errstate(over="ignore")
def test_exp2_reaches_the_ends_of_float32(emulate, target):
    emulate(target)
    x = np.float32([-np.inf, -200, -151, -149, -140.3, -126.5, -3.7, 0, 1, 127.4, 127.99, 128, 1e9, np.inf, np.nan])
    mapped[1](xt.asarray(x), out := xt.zeros(len(x), "f4"), tile.exp2)
    np.testing.assert_allclose(xt.asnumpy(out), np.exp2(x), rtol=5e-7, atol=1e-45)


@pytest.fixture(scope="module")
def tutorial(tmp_path_factory):
    """Its kernels, without the lines that launch them."""
    blocks = re.findall(r"(?s)```python\n(.*?)```", (Path(__file__).parents[2] / "docs/kernels.md").read_text())
    kept = re.findall(r"(?m)^(?:import|from|[A-Z]+, |@tile.kernel|def (?!normal\()).*\n(?:    .*\n)*", "".join(blocks))
    (path := tmp_path_factory.mktemp("tutorial") / "kernels.py").write_text("".join(kept))
    return runpy.run_path(str(path))


@pytest.mark.parametrize(
    ("target", "dtype"),
    [("cpu", "f8"), *(pytest.param(*x, marks=pytest.mark.slow) for x in [("cpu", "f2"), ("cpu", "i1"), ("pvc", "f8")])],
)
def test_the_tutorials_kernels_in_other_types(emulate, tutorial, target, dtype):
    emulate(target)
    result, tolerance = ("f8", 1e-13) if dtype == "f8" else ("f4", 1e-5)

    def check(name, grid, arrays, wanted, *more, tolerance=tolerance):
        out = xt.zeros(wanted.shape, result)
        tutorial[name][grid](*(xt.asarray(x.astype(dtype) if x.dtype == "f8" else x) for x in arrays), out, *more)
        np.testing.assert_allclose(xt.asnumpy(out), wanted, rtol=tolerance, atol=tolerance, err_msg=name)

    def values(*shape):
        return random(shape, "f8").astype(dtype).astype("f8")

    x, w, bias, experts = values(6, 40), values(40, 40), values(40), values(2, 40, 16)
    check("copy", (1, 1), [x], x)
    check("linear", (1, 1), [x, w, bias], np.maximum(x @ w + bias, 0), tutorial["relu"])
    runs = np.vstack([x[:2] @ experts[0], x[2:] @ experts[1]])
    check("grouped", (2, 1), [x, experts, np.int32([0, 2, 6])], np.maximum(runs, 0), 64)
    if dtype != "i1":  # the others keep values of their own in the arrays' type
        rounding = tolerance if dtype == "f8" else 0.02
        check("softmax", 6, [x], np.exp(x) / np.exp(x).sum(1, keepdims=True), 64, tolerance=rounding)
        check("two_layers", 1, [x, w, w], np.maximum(x @ w, 0) @ w, tolerance=rounding)
        q, pages = values(1, 4, 32), values(2, 16, 32)
        keys = pages.reshape(-1, 32)[:20]
        weights = np.exp(q @ keys.T / 32**0.5)
        wanted = weights @ keys / weights.sum(2, keepdims=True)
        check("paged_attention", 1, [q, pages, pages, np.int32([[0, 1]]), np.int32([20])], wanted, tolerance=rounding)
