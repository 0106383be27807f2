"""A call that resembles a remembered one gets its own answer and all of its checks."""

import dpctl
import dpnp
import numpy as np
import pytest
from support import bf16

import xetile as xt
from xetile.linalg import execution

A, B, C = np.random.default_rng(0).integers(1, 5, (3, 4, 4)).astype("f4")


def same(got, expected):
    np.testing.assert_array_equal(xt.asnumpy(got), expected, strict=True)


@pytest.fixture(params=["matmul", "gemm", "plan"])
def multiply(request):
    """With the plain calls already remembered."""
    a, b, out = map(xt.asarray, (A, B, C))
    call = xt.plan_gemm(a, b) if request.param == "plan" else getattr(xt, request.param)
    call(a, b)
    call(a, b, out=out)
    return call


def test_a_repeat_is_not_planned_again_and_has_its_own_data(multiply, monkeypatch):
    monkeypatch.setattr(execution, "run", None)
    stack = xt.asarray(np.stack([A, B, C]))
    first, second = multiply(stack[1], stack[2]), multiply(stack[2], stack[2])
    multiply(stack[1], stack[0], out=stack[2])
    for got, expected in (first, B @ C), (second, C @ C), (stack[2], B @ A):
        same(got, expected)


def test_other_strides_and_offsets(multiply):
    host = np.arange(100, dtype="f4").reshape(10, 10)
    device = xt.asarray(host)
    for view in (lambda x: x[:4, :4], lambda x: x[:4, :4].T, lambda x: x[1:5, 3:7], lambda x: x[8:0:-2, 3::-1]) * 2:
        same(multiply(view(device), xt.asarray(B)), view(host) @ B)


def test_out_is_checked_again(multiply):
    a, b, out = map(xt.asarray, (A, B, C))
    out.flags.writable = False
    with pytest.raises(ValueError, match="read-only"):
        multiply(a, b, out=out)
    same(out, C)
    with pytest.raises(dpnp.exceptions.ExecutionPlacementError):
        multiply(a, b, out=xt.asarray(C, sycl_queue=dpctl.SyclQueue()))
    with pytest.raises(ValueError, match="different SYCL queues"):
        multiply(a, xt.asarray(B, sycl_queue=dpctl.SyclQueue()))


def test_the_target_is_read_again(multiply, emulate):
    emulate("z80")
    with pytest.raises(ValueError, match="XETILE_EMULATE"):
        multiply(xt.asarray(A), xt.asarray(B))


def test_bfloat16_is_not_its_bits():
    x = xt.asarray(A, bf16)
    bits = xt.asnumpy(x.bits)
    for _ in range(2):
        same(xt.matmul(x, x), (A @ A).astype(bf16))
        same(xt.matmul(x.bits, x.bits), bits @ bits)


def test_an_array_reshaped_in_place():
    x = xt.asarray(A)
    same(xt.matmul(x, x), A @ A)
    x.shape = (16,)
    same(xt.matmul(x, x), np.asarray(A.ravel() @ A.ravel()))


def test_options_are_not_forgotten():
    a, b = xt.asarray(A), xt.asarray(B, "f2")
    for _ in range(2):
        assert xt.matmul(a, b).flags.c_contiguous and xt.matmul(a, b, order="F").flags.f_contiguous
        assert [xt.matmul(a, b, dtype=x).dtype for x in (None, "f8", "f2")] == ["f4", "f8", "f2"]
        assert [xt.gemm(a, b, out_dtype=x).dtype for x in (None, float, "f2", xt.bfloat16)] == ["f4", "f8", "f2", bf16]
        with pytest.raises(TypeError, match="casting='no'"):
            xt.matmul(a, b, casting="no")


@pytest.mark.parametrize("dtype", ["f4", "c8", "i4"])
def test_every_alpha_and_beta_counts(dtype):
    a, b, c = (xt.asarray(x, dtype) for x in (A, B, C))
    pairs = [(1, 1), (2, 3), (1.0, 0), (1, 2), (0, 1), (-4, 0.0), (2.5, 0.5), (3, 2), (True, np.float32(2)), (1, 1)]
    for alpha, beta in pairs + [(2j, 1), (2, 1 + 1j), (2 + 0j, 3)] * (dtype == "c8"):
        expected = alpha * (A @ B) + beta * C
        same(xt.gemm(a, b, c, alpha, beta), (np.rint(expected) if dtype == "i4" else expected).astype(dtype))


def test_a_number_that_was_unused_is_checked_when_it_is_used():
    a, b, c = map(xt.asarray, (A, B, C))
    xt.gemm(a, b, c, 2, 3)
    for name in "alpha", "beta":
        with pytest.raises(ValueError, match=f"{name} is too large"):
            xt.gemm(a, b, c, **{"alpha": 2, "beta": 3, name: 10**400})


def test_the_addend_becomes_out():
    a, b, c, out = map(xt.asarray, (A, B, C, C))
    same(xt.gemm(a, b, c.T, out=out), A @ B + C.T)
    same(xt.gemm(a, b, out=out, c=c), A @ B + C)
    same(xt.gemm(a, b, c, out=c), A @ B + C)
    same(xt.gemm(a, b, c.T, out=c), A @ B + (A @ B + C).T)


def test_more_shapes_than_are_remembered(monkeypatch):
    monkeypatch.setattr("xetile.core.device._REMEMBERED", 3)
    x = dpnp.ones(20, dtype="f4")
    assert [float(xt.matmul(x[:k], x[:k])) for k in [*range(20)] * 2] == [*range(20)] * 2


@pytest.mark.parametrize("step", [1, -1])
def test_a_repeated_out_may_lie_anywhere_beside_its_operand(step):
    """Rows of 64 bytes, so that every one of these calls resembles the first."""
    b, host = np.ones((16, 16), "f4"), np.arange(16 * 16, dtype="f4").reshape(16, 16)
    for top in [12, 12, *range(12)]:
        rows, expected = host.copy(), host.copy()
        xt.matmul(rows[6:10][::step], b, out=rows[top : top + 4])
        expected[top : top + 4] = host[6:10][::step] @ b
        np.testing.assert_array_equal(rows, expected)
