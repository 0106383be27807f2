"""Arrays, weights and descriptors survive pickle and deepcopy."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pytest
from support import bf16, random

import xetile as xt
from xetile import layout as ly

COPIES = pytest.mark.parametrize(
    "twin", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["deepcopy", "pickle"]
)
WEIGHTS = {
    "packed bf16": lambda w: xt.pack(xt.asarray(w, bf16)),
    "packed int8": lambda w: xt.pack(xt.asarray(w * 9, "i1")),
    "int4": lambda w: xt.quantize(xt.asarray(w), 4, 32),
    "int8 with zero points": lambda w: xt.quantize(xt.asarray(w), 8, None, symmetric=False),
}
W = random((71, 19), "f4")


def product(weights):
    return xt.asnumpy(xt.gemm(xt.asarray(np.eye(71, dtype="f4")), weights))


def chain():
    x = ly.ColumnMajor(8).descriptor((8, 8))
    x = ly.transform_tensor_descriptor(x, [ly.make_xor_transform((8, 8))], [[0, 1]], [[0, 1]])
    steps = [ly.make_indexing_transform(3, lambda i: 2 * i), ly.make_unmerge_transform((2, 4))]
    x = ly.transform_tensor_descriptor(x, steps, [[0], [1]], [[0], [1, 2]])
    return ly.transform_tensor_descriptor(
        x, [ly.make_pad_transform(3, 1, 1), ly.make_merge_transform((2, 4))], [[0], [1, 2]], [[0], [1]]
    )


@COPIES
@pytest.mark.parametrize("name", WEIGHTS)
def test_weights(name, twin):
    other = twin(weights := WEIGHTS[name](W))
    assert (type(other), repr(other), other.nbytes) == (type(weights), repr(weights), weights.nbytes)
    np.testing.assert_array_equal(product(other), product(weights))


@COPIES
def test_an_array_has_memory_of_its_own(twin):
    other = twin(x := xt.asarray(W, bf16).T[1:])
    x[...] = 0
    assert type(other) is type(x)
    np.testing.assert_array_equal(xt.asnumpy(other), W.astype(bf16).T[1:])


@COPIES
def test_a_descriptor(twin):
    steps = [ly.make_offset_transform(4, -1), ly.make_slice_transform(8, 1, 7)], [[0], [1]], [[0], [1]]
    ours, theirs = (ly.transform_tensor_descriptor(x, *twin(steps)) for x in (twin(chain()), chain()))
    assert twin(chain()) == chain() and ours.offsets().tolist() == theirs.offsets().tolist()


@pytest.mark.parametrize("target", ["cpu", pytest.param("pvc", marks=pytest.mark.slow)])
def test_what_format_1_saved_opens_on_any_target(emulate, target):
    emulate(target)
    weights, products, descriptor = pickle.loads((Path(__file__).parents[1] / "data/saved_v1.pickle").read_bytes())
    for name, expected in products.items():
        np.testing.assert_allclose(xt.asnumpy(weights[name]).astype("f4"), np.reshape(expected, W.shape), 1e-6)
    assert descriptor == chain()


def test_what_format_2_saved_opens():
    saved = pickle.loads((Path(__file__).parents[1] / "data/saved_v2.pickle").read_bytes())
    assert len(saved) == 6
    for x, expected in saved.values():
        np.testing.assert_allclose(xt.asnumpy(x).astype("f4"), expected, 1e-6)


def test_a_later_format_is_refused():
    weights = WEIGHTS["int4"](W)
    with pytest.raises(ValueError, match="format 3, by a later xetile"):
        weights.__setstate__(weights.__getstate__() | {"version": 3})


def test_einsum_takes_more_than_52_labels():
    x = xt.asarray([[1, 1], [0, 1]], "f4")
    operands = [item for i in range(60) for item in (x, [i, i + 1])]
    for options in {}, {"optimize": "optimal"}:
        assert xt.asnumpy(xt.einsum(*operands, **options)).tolist() == [[1, 60], [0, 1]]
    assert xt.asnumpy(xt.einsum(x, [70_000, 3], [3, 70_000])).tolist() == [[1, 0], [1, 1]]
