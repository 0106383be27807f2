"""NumPy's arrays and other DLPack producers, in place."""

import gc
import pickle
import weakref

import dpctl
import dpnp
import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st
from producers import Bare, Old, WithNamespace
from support import assert_product, bf16, random

import xetile as xt
from xetile import epilogue as ep
from xetile import layout, nn, tile
from xetile.tensor import BlockSparseTensorDescriptor, Context, OperationDescriptor, Plan

A, B = random((37, 50), "f4"), random((50, 41), "f4", 1)


@hypothesis.settings(max_examples=25)
@hypothesis.given(*[st.sampled_from([1, 2, -1])] * 2, st.booleans(), st.integers(0, 3), st.integers(1, 40))
def test_any_strides(down, across, turned, skip, m):
    a = random((90, 90), "f4")[::down, ::across][skip:, skip:][:40, :40]
    a = (a.T if turned else a)[:m]
    result = xt.gemm(a, B[:40])
    assert type(result) is np.ndarray and result.flags.writeable and result.flags.c_contiguous
    assert_product(result, a, B[:40])


@pytest.mark.parametrize("dtype", [bf16, "i1", "c8"])
def test_other_types(dtype):
    a, b = random((37, 50), dtype), random((50, 41), dtype, 1)
    assert_product(xt.gemm(a, b), a, b)


def test_out_is_written_in_place_and_nothing_else():
    room = np.ones((40, 90), "f4")
    out = room[1:38, 3:85:2]
    assert xt.gemm(A, B, out=out) is out
    assert_product(out.copy(), A, B)
    out[...] = 1
    assert (room == 1).all()


@tile.kernel
def doubled(x, out):
    tile.store(out, 0, 0, 2 * tile.load(x, 0, 0, (4, 16)))


def test_each_kind_of_operation():
    close, exact = lambda x, y: np.testing.assert_allclose(x, y, atol=1e-4), A.astype("f8") @ B
    close(xt.gemm(A, xt.pack(B), epilogue=[ep.bias(B[0]), ep.relu()]), np.maximum(exact + B[0], 0))
    close(xt.matmul(A, w := xt.quantize(B, 8)), A @ w.dequantize())
    close(xt.gemm(A, pickle.loads(pickle.dumps(w))), A @ w.dequantize())
    close(xt.plan_gemm(A, B)(A, B), exact)
    close(xt.einsum("ik,kj,->ji", A, B, 2.0), 2 * exact.T)
    close(xt.permute(layout.make_tensor_view(A)), A.T)
    turned = xt.einsum("ij->ji", A)
    assert np.shares_memory(turned, A) and np.array_equal(turned, A.T)
    close(nn.softmax(A), np.exp(A) / np.exp(A).sum(1, keepdims=True))
    doubled[1](A[:4, :9], out := np.zeros((4, 9), "f4"))
    close(out, 2 * A[:4, :9])
    x = BlockSparseTensorDescriptor([[4], [4]], [(0, 0)], "f4", order="C")
    a, b, d = ([random((4, 4), "f4", seed)] for seed in range(3))
    Plan(Context(A), OperationDescriptor.block_sparse_contraction(x, "mk", x, "kn", x, "mn")).block_sparse_contract(
        1, a, b, 0, d, d
    )
    close(d[0], a[0] @ b[0])
    assert xt.gemm(A[:0], B).shape == (0, 41) and not xt.gemm(A[:, :0], B[:0]).any()


def read_only(x):
    x.flags.writeable = False
    return x


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: xt.gemm(A, dpnp.asarray(B)), "b is on .+, and a on the host"),
        (lambda: xt.gemm(dpnp.asarray(A), Bare(B)), "b is on the host .+ and a on"),
        (lambda: xt.gemm(A, B, out=read_only(A @ B)), "out is read-only"),
        (lambda: xt.gemm(A, B, out=Bare(read_only(A @ B))), "out is read-only"),
        (lambda: nn.softmax(A, out=read_only(A.copy())), "out is read-only"),
        (lambda: xt.gemm(A.astype(">f4"), B), "a is >f4.+byte order"),
        (lambda: xt.gemm(A.astype(object), B), "a is object"),
        (lambda: xt.gemm(np.ma.masked_less(A, 0), B), "a is a masked array"),
        (lambda: xt.gemm(Old(read_only(A.copy())), B), "a cannot be exported"),
        (lambda: xt.gemm(type("Far", (Bare,), {"__dlpack_device__": lambda _: (8, 0)})(A), B), "device type 8"),
        (lambda: xt.gemm(type("Odd", (Bare,), {"__dlpack__": lambda *_, **__: 3})(A), B), "no unused capsule"),
    ],
)
def test_refusals(call, words):
    with pytest.raises((TypeError, ValueError), match=words):
        call()


def test_patched_dpnp_still_refuses_other_arrays():
    with xt.patch_dpnp():
        for call in dpnp.matmul, dpnp.tensordot, lambda *x: dpnp.einsum("ik,kj", *x):
            with pytest.raises(TypeError, match="only its own arrays"):
                call(A, B)


@pytest.mark.parametrize("kind", [Bare, Old, WithNamespace])
def test_a_producer_on_the_host(kind):
    result = xt.gemm(kind(A[::-1]), kind(B))
    assert type(result) is (kind if kind is WithNamespace else np.ndarray)
    assert_product(np.from_dlpack(result), A[::-1], B)
    xt.gemm(A, B, out=kind(out := np.empty((37, 41), "f4")))
    assert_product(out, A, B)


def test_a_view_of_a_producer_keeps_its_memory_and_a_product_does_not():
    watched = weakref.ref(x := A.copy())
    view, _ = xt.einsum("ij->ji", WithNamespace(x)), xt.gemm(x, B)
    del x
    gc.collect()
    assert watched() is not None and np.array_equal(view.array, A.T)
    del view
    gc.collect()
    assert watched() is None


def test_a_producer_on_a_sycl_device_is_ordered_by_the_protocol():
    """It has a queue of its own, on which its values are still being made."""
    theirs = dpctl.SyclQueue()
    x = dpnp.ones((600, 600), dtype="f4", sycl_queue=theirs)
    for _ in range(6):
        x = x @ x / 600
    out = Bare(dpnp.zeros((300, 600), dtype="f4", sycl_queue=theirs))
    xt.gemm(producer := Bare(x[::-2]), dpnp.ones((600, 600), dtype="f4"), out=out)
    assert producer.asked[0]["stream"] == dpnp.ones(1).sycl_queue
    np.testing.assert_allclose(dpnp.asnumpy(out.array), 600, 1e-4)
    assert type(result := xt.matmul(producer, Bare(x))) is dpnp.ndarray and abs(float(result[0, 0]) - 600) < 0.1
    np.testing.assert_array_equal(xt.asnumpy(xt.asarray(producer)), dpnp.asnumpy(x[::-2]))


def test_a_brief_product_waits_for_a_producers_queue_too():
    x, b = dpnp.zeros((1500, 1500), dtype="f4", sycl_queue=dpctl.SyclQueue()), dpnp.ones((32, 32), dtype="f4")
    for turn in range(1, 4):  # the first compiles
        x += (y := dpnp.ones_like(x)) @ y / 1500
        np.testing.assert_array_equal(xt.asnumpy(xt.gemm(Bare(x[:32, :32]), b)), 32 * turn)


@pytest.mark.parametrize("like", [None, A, WithNamespace(A)], ids=["default", "NumPy", "producer"])
def test_new_arrays(like):
    for dtype in None, "i2", "c16":
        x = xt.zeros((3, 70), dtype, like=like)
        assert type(x) is type(xt.empty(0, like=like)) is (dpnp.ndarray if like is None else type(like))
        np.testing.assert_array_equal(xt.asnumpy(x), np.zeros((3, 70), dtype or "f4"), strict=True)
    with pytest.raises(ValueError, match=r"shape\[1\]"):
        xt.empty((3, -1), like=like)
    with pytest.raises(MemoryError):
        xt.empty((2**40, 2**40), like=like)


X = random((2, 3, 8, 8), "f4")
LAYERS = {
    "attention": lambda **out: nn.attention(X, X, X, **out),
    "conv2d": lambda **out: nn.conv2d(X, X[:, :2, :2], **out),
    "conv2d in groups": lambda **out: nn.conv2d(X, X[:, :2, :2, :4], groups=2, **out),
    "softmax": lambda **out: nn.softmax(X, **out),
    "softmax_backward": lambda **out: nn.softmax_backward(X, X, **out),
    "layer_norm": lambda **out: nn.layer_norm(X, **out),
    "layer_norm_backward": lambda **out: nn.layer_norm_backward(X, X, X[..., :1], X[..., 1:2], **out),
    "reduce_rows": lambda **out: nn.reduce_rows(X, **out),
    "gemm_softmax": lambda **out: nn.gemm_softmax(X[0], X[1], **out),
    "mlp": lambda **out: nn.mlp(X, X[0, 0], X[0, 1], **out),
    "gru": lambda **out: nn.gru(X[0], [(X[0].reshape(24, 8), X[1].reshape(24, 8))], **out),
}


@pytest.mark.parametrize("name", LAYERS)
def test_out_on_the_layers(name):
    several = isinstance(expected := LAYERS[name](), tuple)
    expected = expected if several else (expected,)
    for step in 1, 2:
        outs = tuple(np.full((*x.shape[:-1], step * x.shape[-1]), np.nan, "f4")[..., ::step] for x in expected)
        given = LAYERS[name](out=outs if several else outs[0])
        for x, y, out in zip(given if several else [given], expected, outs, strict=True):
            assert x is out and np.array_equal(x, y)
    with pytest.raises(ValueError, match="out.* has shape"):
        LAYERS[name](out=(A,) * len(expected) if several else A)


def test_a_layer_may_overwrite_its_input():
    x = X.copy()
    np.testing.assert_array_equal(nn.attention(x, x, x, out=x), nn.attention(X, X, X))
