"""PyTorch's tensors that are only marked as conjugated or negated."""

import itertools

import pytest
from torch_support import close, normal, torch

import xetile as xt
from xetile import epilogue as ep
from xetile.runtime.pytorch import TorchArrays

pytestmark = pytest.mark.slow
MARKS = [lambda x: x, torch.conj, torch._neg_view, lambda x: torch._neg_view(x.conj())]
PRODUCTS = {
    "gemm": (lambda a, b: xt.gemm(a.mT, b, b[:20], 2, 3), lambda a, b: 2 * a.mT @ b + 3 * b[:20]),
    "matmul": (lambda a, b: xt.matmul(a[0], b.mT), lambda a, b: a[0] @ b.mT),
    "tensordot": (lambda a, b: xt.tensordot(a, b), lambda a, b: (a * b).sum()),
    "a chain": (lambda a, b: xt.einsum("ij,kl,kl->i", a, b, a), lambda a, b: a.sum(1) * (a * b).sum()),
    "a sum": (lambda a, b: xt.einsum("ij->j", a), lambda a, b: a.sum(0)),
    "a view": (lambda a, b: xt.einsum("ij->ji", a), lambda a, b: a.T),
    "permute": (lambda a, b: xt.permute(a), lambda a, b: a.T),
}


@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.parametrize("dtype", [torch.complex128, torch.float64], ids=str)
def test_a_product_takes_them_with_no_copy(name, dtype, monkeypatch):
    monkeypatch.delattr(TorchArrays, "plain_copy")
    (ours, theirs), (x, y) = PRODUCTS[name], normal(2, 30, 20, dtype=dtype)
    for first, second in [*itertools.product(MARKS, MARKS)] * 2:  # the second time, each call is a repeat
        close(ours(first(x), second(y)), theirs(first(x), second(y)))


def test_an_epilogue_takes_a_conjugated_one_with_no_copy(monkeypatch):
    monkeypatch.delattr(TorchArrays, "plain_copy")
    z = normal(20, 20, dtype=torch.complex128)
    close(xt.gemm(z, z, epilogue=[ep.bias(z[0].conj()), ep.multiply(z.mH)]), (z @ z + z[0].conj()) * z.mH)


def test_the_other_calls_copy_them_and_write_back():
    z = normal(20, 20, dtype=torch.complex64)
    x, out = z.conj().imag, torch.zeros_like(z)
    assert x.is_neg()
    close(xt.nn.softmax(x), x.softmax(-1))
    close(xt.gemm(x, xt.pack(x), epilogue=[ep.bias(x[0])]), x @ x + x[0])
    close(xt.matmul(z.mH, z, casting="unsafe", dtype="f4"), z.real.T @ z.real)
    close(torch.from_numpy(xt.asnumpy(z.conj())), z.conj().cpu())
    for _ in range(2):
        xt.gemm(z, z, out=out.zero_().conj())
        close(out, (z @ z).conj())
    close(xt.gemm(*[torch._neg_view(torch.ones(1, 1, dtype=torch.int8, device=z.device))] * 2).item(), 1)
    with pytest.raises(ValueError, match="buffer is only marked as conjugated or negated"):
        xt.layout.make_tensor_view(x)
    with pytest.raises(RuntimeError, match="copied for the call, which xt.record cannot replay"):
        xt.record(lambda: xt.nn.softmax(x))
