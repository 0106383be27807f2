"""Every sum stays within ten times NumPy's error, however long it is."""

import numpy as np
import pytest
from support import bf16

import xetile as xt
from xetile import nn


def uniform(*shape):
    return np.random.default_rng(0).random(shape, "f4")


def assert_as_good(got, ours_in_numpy, *hosts):
    """An error below one rounding counts as that much."""
    exact = ours_in_numpy(*(x.astype("f8") for x in hosts))
    ours, theirs = (np.abs(x - exact).max() / np.abs(exact).max() for x in (xt.asnumpy(got), ours_in_numpy(*hosts)))
    assert ours <= 10 * max(theirs, 2.0**-24)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(("k", "n"), [(3000, 3), (100_000, 1), (10_000_000, 3), (300_000, 24)])
def test_gram_matrices(k, n, order):
    x = np.asarray(uniform(k, n), order=order)
    assert_as_good(xt.matmul((y := xt.asarray(x)).T, y), lambda x: x.T @ x, x)


@pytest.mark.parametrize("dtype", ["f4", bf16])
def test_forty_million_ones(dtype):
    x = xt.asarray(np.ones((40_000_000, 2), dtype))
    for tune in None, {"dispatch_policy": "default"}:
        assert xt.asnumpy(xt.gemm(x.T, x[:, 0], out_dtype="f4", tune=tune)).tolist() == [40_000_000] * 2


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", "mtl", "pvc"])
def test_one_work_group_takes_all_of_k(emulate, target):
    emulate(target)
    x = uniform(200_000, 2)
    assert_as_good(xt.gemm((y := xt.asarray(x)).T, y, tune={"dispatch_policy": "default"}), lambda x: x.T @ x, x)


def softmax(x):
    return (powers := np.exp(x - x.max(-1, keepdims=True))) / powers.sum(-1, keepdims=True)


OPERATIONS = {
    "einsum along": (lambda x: xt.einsum("ab->a", x), lambda x: x.sum(1)),
    "einsum down": (lambda x: xt.einsum("ab->b", x.reshape(-1, 32)), lambda x: x.reshape(-1, 32).T.copy().sum(1)),
    "reduce_rows": (lambda x: nn.reduce_rows(x.reshape(-1, 1)), lambda x: x.sum().reshape(1)),
    "softmax": (nn.softmax, softmax),
    "layer_norm": (
        lambda x: nn.layer_norm(x, return_stats=True)[2],
        lambda x: (x.var(1, keepdims=True) + 1e-5) ** -0.5,
    ),
    "softmax_backward": (lambda x: nn.softmax_backward(x, x), lambda x: (x - (x * x).sum(1, keepdims=True)) * x),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_reductions(name):
    ours, theirs = OPERATIONS[name]
    for x in uniform(1, 1 << 23), np.tile(np.float32([0.1, 0.1, 0.1, 0.7]), (1, 1 << 21)):
        assert_as_good(ours(xt.asarray(x)), theirs, x)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["pvc"])
def test_very_many_parts_are_joined_in_parts(emulate, target):
    emulate(target)
    x = np.random.default_rng(0).integers(-9, 9, (40_000, 20), "i4")
    assert len(xt.einsum.program("ab->b", xt.asarray(x)).steps) == 3
    np.testing.assert_array_equal(xt.asnumpy(xt.einsum("ab->b", xt.asarray(x))), x.sum(0))


def test_attention_over_many_keys():
    q, k, v = uniform(1, 1, 2, 8), uniform(1, 1, 1_000_000, 8), uniform(1, 1, 1_000_000, 8)
    assert_as_good(nn.attention(*map(xt.asarray, (q, k, v)), scale=1), lambda q, k, v: softmax(q @ k.mT) @ v, q, k, v)


def test_a_partial_result_may_leave_the_range_of_float16():
    big, small = xt.asarray([300, 300], "f2"), xt.asarray([2**-10] * 2, "f2")
    for operands in (big, big, small), (small, big, big):
        assert xt.asnumpy(xt.einsum("i,i,i", *operands)) == np.float16(175.78125)
    square, tiny = (xt.asarray(np.full((2, 2), x, "f2")) for x in (300, 2**-10))
    operand = xt.tensor.TensorDescriptor((2, 2), dtype="f2", order="C")
    operation = xt.tensor.OperationDescriptor.contraction_trinary(
        operand, "ab", operand, "bc", operand, "cd", operand, "ad"
    )
    for factors in (square, square, tiny), (tiny, square, square):
        out = xt.tensor.Plan(xt.tensor.Context(), operation).contract_trinary(1, *factors, 0, None, tiny.copy())
        assert (xt.asnumpy(out) == np.float16(351.5625)).all()
