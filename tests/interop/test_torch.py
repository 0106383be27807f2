"""PyTorch's tensors and operators: on the CPU, or with `--card` on the card."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import random
from torch_support import DEVICE, close, network, normal, torch

import xetile as xt
from xetile import epilogue as ep
from xetile import tile

pytestmark = pytest.mark.slow


def test_tensors_of_any_strides_and_bfloat16():
    a, b = normal(50, 80, dtype=torch.bfloat16).T[::2], torch.nn.Parameter(normal(50, 33, dtype=torch.bfloat16))
    close(xt.gemm(a, b), (a.double() @ b.double()).bfloat16())
    close(xt.gemm(a, xt.pack(b)), xt.gemm(a, b))
    np.testing.assert_array_equal(xt.asnumpy(xt.asarray(b)).astype("f4"), b.detach().float().cpu())
    assert xt.zeros(3, like=a).tolist() == [0] * 3 and xt.einsum("ij->ji", a).data_ptr() == a.data_ptr()
    for bad, words in (
        (a.to_sparse(), "sparse"),
        (a.to(torch.float8_e5m2fnuz), "float8_e5m2fnuz"),
        (a.to("meta"), "meta"),
    ):
        with pytest.raises((TypeError, ValueError), match=words):
            xt.gemm(bad, b)
    with pytest.raises(ValueError, match="requires a gradient"):
        xt.gemm(a.T[:, :33], b[:33], out=b)


@pytest.mark.sycl
@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn"])
def test_torch_takes_our_arrays(name):
    x = xt.asarray(np.arange(6).reshape(2, 3), name)
    taken, copied = torch.from_dlpack(x.T), torch.from_dlpack(x, copy=True)
    x[0, 0] = 8
    xt.asnumpy(x)
    del x
    assert taken.dtype == getattr(torch, name) and taken.float().tolist() == [[8, 3], [1, 4], [2, 5]]
    assert copied.float().tolist() == [[0, 1, 2], [3, 4, 5]]


@pytest.mark.parametrize(
    "shapes",
    [((4, 5), (5, 3)), ((2, 4, 5), (5, 3)), ((5,), (2, 5, 3)), ((2, 1, 4, 5), (3, 5, 2)), ((4, 5), (5,)), ((5,), (5,))],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_gradients_of_gemm(shapes, dtype):
    a, b = (normal(*shape, dtype=dtype, grad=True) for shape in shapes)
    c = normal(*(a @ b).shape[-1:], dtype=dtype, grad=True)
    slope = torch.ones_like(expected := 0.5 * a @ b + 2 * c).cumsum(-1)
    close(*(torch.autograd.grad(y, (a, b, c), slope) for y in (xt.gemm(a, b, c, 0.5, 2), expected)))


def test_the_operators_pass_pytorchs_own_checks():
    q = normal(1, 2, 9, 16)
    torch.library.opcheck(xt.torch.gemm, (normal(2, 4, 5, grad=True), normal(5, 3, grad=True), normal(3), 0.5))
    torch.library.opcheck(torch.ops.xetile.attention, (q, q, q, None, True))
    assert torch.autograd.gradgradcheck(xt.matmul, [normal(n, 2, 2, dtype=torch.float64, grad=True) for n in (1, 2)])


@pytest.mark.parametrize(
    "call",
    [
        lambda x: xt.nn.attention(*[x.detach()[None, None]] * 3, mask=x),
        lambda x: xt.nn.attention(*[x[None, None]] * 3, k_scale=0.5),
        lambda x: xt.nn.layer_norm(x.detach(), x[0], return_stats=True)[0],
        lambda x: xt.gemm(x.detach(), x.detach(), epilogue=[ep.apply(lambda y, z: y * z, x[0])]),
        lambda x: xt.nn.conv2d(*[x[None, None]] * 2),
    ],
)
def test_what_has_no_gradient_raises_when_asked_for_one(call):
    result = call(x := normal(8, 8, grad=True))
    with pytest.raises(RuntimeError, match="xetile has no gradient for"):
        (result.sum() + x.sum()).backward()


def test_compile_has_no_break():
    def block(x, w):
        y = xt.gemm(x, w, alpha=0.5, out_dtype="float32")
        return xt.nn.attention(y, y, y, causal=True) + 1, model(xt.matmul(y, w.T)).sum()

    model, x, w = xt.torch.optimize(network()), normal(1, 2, 9, 200), normal(200, 16, grad=True)
    got, expected = torch.compile(block, fullgraph=True, backend="aot_eager")(x, w), block(x, w)
    close(got, expected)
    product = torch.compile(lambda a, b: xt.gemm(a, b).sum(), fullgraph=True, backend="aot_eager")
    close(*(torch.autograd.grad(y, w) for y in (product(x, w), (x @ w).sum())), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("options", [{"window": 3}, {"softcap": 2.0}, {"causal": "lower_right"}], ids=str)
def test_compile_has_no_break_at_attentions_options(options):
    def block(q, k, lengths):
        return xt.nn.attention(q, k, k, lengths=lengths, k_scale=0.5, **{"causal": True} | options) + 1

    arguments = normal(2, 2, 4, 16), normal(2, 2, 9, 16), torch.tensor([9, 6], device=DEVICE)
    torch.compiler.reset()
    close(torch.compile(block, fullgraph=True, backend="aot_eager")(*arguments), block(*arguments))


@tile.kernel
def double(x, out):
    tile.store(out, 0, 0, tile.load(x, 0, 0, (8, 16)) * 2)


def permuted(x, out):
    operation = xt.tensor.OperationDescriptor.permutation(out, "ij", out, "ji")
    xt.tensor.Plan(xt.tensor.Context(out), operation).permute(1, x, out)


def cached(x, out):
    xt.nn.write_cache(*[x[None, None]] * 2, out[None, None], torch.zeros_like(out)[None, None], [[*range(8)]])


WRITERS = {
    "out": lambda x, out: xt.gemm(x, x, out=out),
    "a layer's out": lambda x, out: xt.nn.softmax(x, out=out),
    "an epilogue": lambda x, out: xt.gemm(x, x, epilogue=[ep.gelu(derivative=out)]),
    "a cache": cached,
    "a kernel": lambda x, out: double[1](x, out),
    "a tensor plan": permuted,
}


@pytest.mark.parametrize("name", WRITERS)
def test_autograd_hears_of_each_write(name):
    x, saved, leaf = normal(8, 8), normal(8, 8) + 1, normal(8, 8, grad=True)
    for _ in range(2):  # the second call is a repeat
        untouched, overwritten = (leaf * x).sum(), (leaf * saved).sum()
        WRITERS[name](x, saved)
        untouched.backward()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            overwritten.backward()
    out = torch.zeros_like(x)
    for _ in range(2):
        WRITERS[name](leaf, out)
    with pytest.raises(RuntimeError, match="xetile has no gradient for"):
        (out.sum() + leaf.sum()).backward()


def test_compile_runs_the_other_calls_as_they_are():
    def block(x):
        return xt.permute(xt.gemm(x * 2, x, epilogue=[ep.bias(x[0]), ep.apply(abs)])) + 1

    close(torch.compile(block, backend="eager")(x := normal(8, 8)), block(x))


@pytest.mark.sycl
def test_an_xpu_stand_in_works_on_its_own_queue(monkeypatch):
    """Tensors over USM memory of the CPU device, whose stream is an in-order SYCL queue, as PyTorch's is."""
    import dpctl.memory

    from xetile.runtime.sycl import borrowed

    class OnXpu(torch.Tensor):
        is_cpu, is_xpu = False, True

    def new(_, view):
        memory = dpctl.memory.MemoryUSMShared(max(view.nbytes, 4), queue=queue)
        return torch.frombuffer(memory, dtype=torch.float32).as_strided(view.shape, view.strides).as_subclass(OnXpu)

    queue = dpctl.SyclQueue("cpu", property="in_order")
    stream = type("Stream", (), {"sycl_queue": queue.addressof_ref(), "device": torch.device("xpu:0")})
    monkeypatch.setattr(torch.xpu, "current_stream", lambda _: stream)
    monkeypatch.setattr(borrowed.TorchXpu, "_array", new)
    a = new(None, xt.core.View.dense("", np.dtype("f4"), (400, 400))).copy_(normal(400, 400))
    expected, result = torch.softmax(a[3:] @ a.T, -1), xt.nn.softmax(xt.gemm(a[3:], a.T))
    with pytest.raises(ValueError, match="b is on the host .+ and a on xpu:0"):
        xt.gemm(a, normal(400, 400))
    repeated = xt.nn.softmax(xt.gemm(a[3:], a.T))
    del a
    queue.wait()
    assert type(result) is type(repeated) is OnXpu
    close(result, expected)
    close(repeated, expected)


@pytest.mark.sycl
@pytest.mark.parametrize(
    ("dtype", "sizes", "tune"),
    [
        ("float32", (300, 200, 500), {"dispatch_policy": "stream_k"}),
        ("float16", (3, 1000, 4000), {"global_kslicing_ratio": 4}),
        ("int8", (130, 70, 99), None),
        ("complex64", (65, 33, 40), None),
    ],
)
def test_pytorchs_threads_give_the_bits_that_sycls_do(monkeypatch, dtype, sizes, tune):
    from xetile.runtime.sycl import host

    a, b = random(sizes[::2], dtype), random(sizes[:0:-1], dtype, 1)
    expected = xt.gemm(a, b, tune=tune)
    monkeypatch.delattr(host.Stream, "submit")
    with ThreadPoolExecutor(3) as threads:
        for got in threads.map(lambda _: xt.gemm(*map(torch.from_numpy, (a, b)), tune=tune), range(6)):
            np.testing.assert_array_equal(got, expected)
