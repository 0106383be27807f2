"""PyTorch's and CuPy's arrays: their kinds, streams, allocators and graphs."""

import gc
import types

import cupy
import numpy as np
import pytest
import torch

import xetile as xt
from xetile import epilogue as ep
from xetile.cli.main import main
from xetile.core.adoption import adopt
from xetile.runtime.cuda import cards, libraries

SPLIT = {"global_kslicing_ratio": 4}


def whole(*shape, dtype=torch.bfloat16):
    return torch.randint(-3, 4, shape, device="cuda").to(dtype)


def product(a, b):
    return (a.double() @ b.double()).to(a.dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64], ids=str)
def test_a_tensor_gives_a_tensor_and_is_not_copied(dtype):
    a, b = whole(3, 70, 48, dtype=dtype)[1:, 5:], whole(40, 48, dtype=dtype).T
    assert adopt(a, "a").pointer == a.data_ptr()
    for _ in range(2):
        got = xt.matmul(a, b)
        assert (type(got), got.dtype, got.is_contiguous(), got._base) == (torch.Tensor, dtype, True, None)
        assert torch.equal(got, product(a, b))
    assert xt.gemm(a, b, alpha=2, out=got) is got
    assert torch.equal(got, 2 * product(a, b))


def test_other_operations_give_tensors():
    x, w = whole(2, 8, 8, 16), whole(16, 3, 3, 16)
    expected = torch.nn.functional.conv2d(x.permute(0, 3, 1, 2).double(), w.permute(0, 3, 1, 2).double())
    assert torch.equal(xt.nn.conv2d(x, w), expected.permute(0, 2, 3, 1).to(x.dtype))
    assert torch.equal(xt.einsum("aiic->ca", x[1:]), torch.einsum("aiic->ca", x[1:]))
    assert torch.equal(
        xt.gemm(x, xt.pack(w[:, 0, 0]), epilogue=ep.bias(x[0, 0, 0])), product(x, w[:, 0, 0]) + x[0, 0, 0]
    )
    torch.testing.assert_close(xt.nn.softmax(x), x.softmax(-1))
    assert xt.gemm(x[:0], w[:, 0, 0]).shape == (0, 8, 8, 16)


def test_the_first_operand_gives_the_kind():
    a = whole(32, 32, dtype=torch.float32)
    with cupy.cuda.Stream(non_blocking=True):
        b = cupy.ones((32, 32), "f4")
        assert torch.equal(xt.gemm(a, b), a.sum(1, keepdim=True).expand(32, 32))
        assert type(xt.gemm(b, a)) is cupy.ndarray


def test_work_follows_the_current_stream():
    a, b = whole(256, 1024), whole(1024, 256)
    xt.gemm(a, b, tune=SPLIT)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(300_000_000)
        a.fill_(1)
        got = xt.gemm(a, b, tune=SPLIT)
    stream.synchronize()
    assert torch.equal(got, product(a, b))


def test_memory_is_the_callers():
    a, pool = whole(1024, 1024), cupy.get_default_memory_pool()
    b = cupy.ones((1024, 1024), "f4")
    gc.collect()
    before = torch.cuda.memory_allocated(), pool.used_bytes()
    results = [xt.gemm(x, x, tune={"dispatch_policy": "default"}) for x in (a, b)]
    assert (torch.cuda.memory_allocated() - before[0], pool.used_bytes() - before[1]) == (2 << 20, 4 << 20)
    del results
    assert (torch.cuda.memory_allocated(), pool.used_bytes()) == before


@pytest.mark.parametrize("tune", [None, SPLIT, {"dispatch_policy": "stream_k"}], ids=str)
def test_a_torch_graph(tune):
    a, b, graph = whole(304, 2048), whole(2048, 200), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = xt.gemm(a, b, tune=tune)
    for _ in range(3):
        a.copy_(whole(304, 2048))
        xt.gemm(a.clone(), b.clone(), tune=tune)
        graph.replay()
        assert torch.equal(got, product(a, b))


def test_a_cupy_graph_keeps_its_scratch_memory():
    with cupy.cuda.Stream(non_blocking=True) as stream:
        a = cupy.ones((512, 512), "f4")
        stream.begin_capture()
        got = xt.gemm(a, a, tune=SPLIT)
        graph = stream.end_capture()
        later = [cupy.full(size, 7, "u1") for size in (512, 1 << 20, 4 << 20)]
        a *= 2
        graph.launch()
        assert (got == 2048).all() and all((x == 7).all() for x in later)


@pytest.mark.parametrize("order", [1, -1])
def test_two_devices_are_both_named(order):
    a = whole(8, 8)
    with pytest.raises(ValueError, match=r"(?=.*cuda:0 \(NVIDIA)(?=.*the host)"):
        xt.gemm(*(a, a.cpu())[::order])


def test_what_dlpack_would_lose_is_kept_or_refused():
    a = whole(8, 8, dtype=torch.float32)
    assert torch.equal(xt.gemm((a * 1j).conj(), a), product(a, a) * -1j)
    with pytest.raises(TypeError, match="a is torch.float8_e4m3fnuz"):
        xt.gemm(a.to(torch.float8_e4m3fnuz), a)
    with torch.no_grad():
        assert torch.equal(xt.gemm(a, torch.nn.Parameter(a)), product(a, a))


def test_another_generation_is_refused():
    card = cards.Card(0)
    card.arch = "sm_80"
    x = libraries.BareDevice(card).constant(np.ones((2, 2), "f4"))
    with pytest.raises(RuntimeError, match="is sm_80, but xetile needs sm_90"):
        xt.gemm(x, x)


@pytest.mark.parametrize("library", [True, False])
def test_the_commands(library, tmp_path, capsys, monkeypatch):
    if not library:
        monkeypatch.setattr(libraries, "find_spec", lambda _: None)
    (shapes := tmp_path / "shapes.csv").write_text("m,n,k,dtype\n256,512,1024,bf16\n")
    for command in (
        ["info"],
        ["check", "--quick"],
        ["tune", str(shapes), "--budget", "10"],
        ["bench", "--shapes", "1024x1024x1024", "--dtypes", "bf16", "f32"],
    ):
        assert main(command) == 0
        assert ("wg_tile_shape" if command[0] == "tune" else "sm_90") in capsys.readouterr().out


def test_any_other_producer_is_ordered_by_the_protocol():
    class Bare:
        def __init__(self, x):
            self.x = x

        __dlpack__ = lambda self, **options: self.x.__dlpack__(**options)  # noqa: E731
        __dlpack_device__ = lambda self: self.x.__dlpack_device__()  # noqa: E731
        __array_namespace__ = lambda self: types.SimpleNamespace(from_dlpack=lambda x: Bare(torch.from_dlpack(x)))  # noqa: E731

    a, late = whole(256, 256), torch.zeros(256, 256, dtype=torch.bfloat16, device="cuda")
    xt.gemm(Bare(a), Bare(late.T))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        late.copy_(a)
        got = xt.gemm(Bare(a), Bare(late.T))
        assert type(got) is Bare and torch.equal(got.x, product(a, a.T))
    del Bare.__array_namespace__
    assert type(xt.gemm(Bare(a.float()), a.float())) is cupy.ndarray
