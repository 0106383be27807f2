"""float32 attention from bfloat16 parts."""

import nn_reference as reference
import numpy as np
import pytest
from nn_support import assert_close, on_device
from sample_kernels import clean_reports
from support import GPUS, bf16, random

import xetile as xt
from xetile.core import Device
from xetile.linalg.planning.splitting import blocks, choice
from xetile.nn import split_attention

SLOW = pytest.mark.slow


@pytest.fixture(autouse=True)
def native_is_fused(monkeypatch):
    """As the kernel is that a split call falls back on."""
    monkeypatch.setattr(type(xt.tile.target_of(xt.empty(1))), "stores_scores", lambda *_, **__: False)


def operands(queries, keys, depth, width, batch=2):
    shapes = (4, queries, depth), (2, keys, depth), (2, keys, width)
    return [random((batch, *shape), "f4", seed) for seed, shape in enumerate(shapes)]


def attention(*arrays, precision="split", **options):
    return xt.asnumpy(xt.nn.attention(*on_device(*arrays), precision=precision, **options))


@pytest.mark.parametrize(
    ("target", "sizes"),
    [
        ("cpu", (150, 300, 40, 24)),
        *(pytest.param(*x, marks=SLOW) for x in [("cpu", (1, 140, 40, 24)), ("pvc", (20, 140, 80, 24, 1))]),
        pytest.param("dg2", (12, 30, 24, 16, 1), marks=SLOW),
    ],
    ids=str,
)
def test_it_is_as_accurate_as_the_native_kernel(emulate, target, sizes):
    emulate(target)
    q, k, v = operands(*sizes)
    mask = random((sizes[0], sizes[1]), "f4") > -1
    exact = reference.attention(q, k, v, mask, causal=sizes[0] > 1)
    split, native = (attention(q, k, v, mask, causal=sizes[0] > 1, precision=x) for x in ("split", "native"))
    assert abs(split - exact).max() <= 2 * abs(native - exact).max() and (split != native).any()


@SLOW
def test_heads_take_turns_where_their_parts_would_be_too_large(monkeypatch, launches):
    monkeypatch.setattr(blocks, "LEAST_ROOM", 1)
    (q, k, v), lengths = operands(100, 256, 32, 32, 3), [256, 7, 100]
    mask = np.arange(256) < np.reshape(lengths, (3, 1, 1, 1))
    assert_close(attention(q, k, v, lengths=lengths), reference.attention(q, k, v, mask), 16)
    assert launches() >= 12


@SLOW
@pytest.mark.parametrize("odd", [np.inf, np.nan, 1e-42])
def test_what_parts_cannot_stand_for_comes_out_as_it_does_natively(odd):
    q, k, v = operands(150, 300, 40, 24)
    v[1, 1, 200, 3] = odd
    np.testing.assert_array_equal(attention(q, k, v), attention(q, k, v, precision="native"))


@SLOW
@pytest.mark.parametrize("target", GPUS)
def test_intels_compiler_gives_clean_code(ocloc, target):
    q = np.empty((2, 16, 2048, 128), "f4")
    reports = clean_reports(target, lambda: xt.nn.attention(q, q, q, causal=True, precision="split"))
    assert ("dpas" in reports[-2].assembly) == (target != "mtl")


@SLOW
def test_it_is_the_default_where_products_are_split_and_the_memory_can_be_had(monkeypatch):
    q, k, v = operands(150, 300, 40, 24)
    split, native = (attention(q, k, v, precision=x) for x in ("split", "native"))
    monkeypatch.setattr(choice, "doubt", lambda *_: "")
    monkeypatch.setattr(split_attention, "_LEAST", 1 << 20)
    np.testing.assert_array_equal(attention(q, k, v, precision=None), split)
    assert (attention(q[:, :, :8], k, v, precision=None) == attention(q[:, :, :8], k, v, precision="native")).all()
    empty = Device.empty

    def grudging(self, view, *more):
        if view.dtype == bf16:
            raise MemoryError
        return empty(self, view, *more)

    monkeypatch.setattr(Device, "empty", grudging)
    np.testing.assert_array_equal(attention(q, k, v, precision=None, causal=False), native)


def test_other_types_are_refused():
    with pytest.raises(ValueError, match="splits float32 q, k and v"):
        attention(*(x.astype(bf16) for x in operands(8, 8, 8, 8)))
