"""Published formats, stacks of weights, their rows and columns, and the file that keeps them."""

import json
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from support import GPUS, TARGETS, assert_product, assert_quantised_product, bf16, random, wide

import xetile as xt

DATA = Path(__file__).parents[1] / "data"
MADE = safetensors.numpy.load_file(DATA / "published.safetensors")  # by tools/make-published, with the makers' own code
FORMATS = ["gptq", "gptq in order", "gptq 8", "awq", "mxfp4"]
RELATIVES = sorted({key.partition(":")[0] for key in MADE} - {*FORMATS})  # their products take the same kernels
W = random((3, 71, 45), "f4")


def published(name, change=lambda x: x, **options):
    arrays = {key.partition(":")[2]: change(x) for key, x in MADE.items() if key.startswith(name + ":")}
    exact = arrays.pop("values")
    if "fp8" in name:
        arrays["w"] = arrays["w"].view(getattr(xt, f"float8_{name.split()[1]}"))
    return xt.quantize(**{key: xt.asarray(x) for key, x in arrays.items()} | options, format=name.split()[0]), exact


KINDS = {
    "packed bf16": lambda: xt.pack(xt.asarray(W, bf16)),
    "packed int8": lambda: xt.pack(xt.asarray(W[0] * 9, "i1")),
    "packed e5m2": lambda: xt.pack(xt.asarray(W[0], xt.float8_e5m2)),
    "int4": lambda: xt.quantize(xt.asarray(W), 4, 32, False),
    "int8": lambda: xt.quantize(xt.asarray(W[0]), 8, None),
    "fp8": lambda: xt.quantize(xt.asarray(W), group_size=32, format="fp8"),
    "gptq": lambda: published("gptq", lambda x: np.stack([x, x[::-1]]))[0],
    "mxfp4": lambda: published("mxfp4")[0],
}


def values(weights):
    return wide(xt.asnumpy(weights))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", FORMATS)
def test_a_makers_packing_gives_the_makers_values(emulate, target, name):
    emulate(target)
    weights, exact = published(name)
    np.testing.assert_array_equal(values(weights), exact)
    assert ("scattered" in repr(weights)) == (name == "gptq")
    for rows, dtype in [(1, "f4"), (19, bf16)][target != "cpu" :]:
        a = random((rows, exact.shape[-2]), dtype)
        got = xt.asnumpy(xt.gemm(xt.asarray(a), weights))
        assert_quantised_product(got, a, exact)


@pytest.mark.parametrize("target", ["cpu", pytest.param("pvc", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", RELATIVES)
def test_other_makers_packing_gives_their_values(emulate, target, name):
    emulate(target)
    weights, exact = published(name)
    np.testing.assert_array_equal(values(weights), wide(exact))


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("gptq", {"g_idx": np.full(128, 4, "i4")}, ValueError, "g_idx runs from 4 to 4, but scales has 4 groups"),
        ("gptq", {"g_idx": np.zeros(64, "i4")}, ValueError, "g_idx has shape"),
        ("gptq", {"zero_points": None}, ValueError, "has scales and zero_points"),
        ("gptq in order", {"group_size": 64, "g_idx": None}, ValueError, "scales has shape"),
        ("awq", {"w": np.zeros((128, 4), "u1")}, TypeError, "w is uint8; in this format it is int32"),
        ("awq", {"g_idx": np.zeros(128, "i4")}, ValueError, "g_idx belongs to"),
        ("awq", {"bits": 8}, ValueError, "bits is 8"),
        ("mxfp4", {"scales": np.zeros((2, 3), "u1")}, ValueError, "w has shape"),
        ("mxfp4", {"group_size": 64}, ValueError, "MXFP4's is 32"),
        ("mxfp8 e5m2", {"group_size": 64}, ValueError, "MXFP8's is 32"),
        ("mxfp8 e5m2", {"scales": np.zeros((32, 4), "u1")}, ValueError, "pass w.mT and scales.mT"),
        ("mxfp8 e5m2", {"scales": np.zeros((4, 32), "f4")}, TypeError, "in this format it is uint8"),
    ],
)
def test_mistakes_in_published_weights(name, options, error, message):
    with pytest.raises(error, match=message):
        published(name, **{key: xt.asarray(x) if isinstance(x, np.ndarray) else x for key, x in options.items()})


@pytest.mark.parametrize("kind", ["packed bf16", "int4", "fp8"])
def test_a_stack_is_a_batch(kind):
    weights, a = KINDS[kind](), random((2, 3, 5, 71), "f4")
    assert weights.shape == W.shape and np.abs(values(weights) - W).max() < 0.3
    assert_product(xt.asnumpy(xt.matmul(xt.asarray(a), weights)), a, values(weights))
    np.testing.assert_array_equal(values(weights[-1]), values(weights)[2])
    with pytest.raises(IndexError, match="3 matrices"):
        weights[3]


@pytest.mark.parametrize(
    ("kind", "target"), [*((x, "cpu") for x in KINDS), *(pytest.param("int4", x, marks=pytest.mark.slow) for x in GPUS)]
)
def test_rows_and_columns(emulate, kind, target):
    emulate(target)
    weights, indices = KINDS[kind](), np.array([[0, 17, -1], [9, 9, 23]])
    np.testing.assert_array_equal(values(weights.rows(indices.tolist())), values(weights)[..., indices, :])
    np.testing.assert_array_equal(values(weights.columns(xt.asarray(indices.T).T)), values(weights).mT[..., indices, :])


def test_an_index_that_is_out_of_range():
    weights = xt.pack(xt.asarray(random((700, 9), "f4")))
    got = xt.asnumpy(weights.columns(xt.asarray(np.array([9, 2**40, -10, 8])), bf16))
    assert got.dtype == bf16 and wide(got).any(1).tolist() == [False, False, False, True]
    with pytest.raises(IndexError, match="the axis has 9"):
        weights.columns([9])


@pytest.mark.sycl
def test_an_index_on_the_host_is_checked():
    with pytest.raises(IndexError, match="indices has -4, but the axis has 3"):
        xt.pack(np.ones((3, 9), "f4")).rows(np.array([0, -4]))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    weights = {name: make() for name, make in KINDS.items()}
    weights |= {"a:gain": xt.asarray(W[0], bf16).T, "é": xt.asarray(W[0], xt.float8_e4m3fn), "none": xt.zeros((0, 3))}
    xt.save_weights(path := tmp_path_factory.mktemp("saved") / "all.safetensors", weights)
    return path, weights


def assert_same(loaded, weights):
    assert list(loaded) == list(weights)
    for name, x in loaded.items():
        assert type(x) is type(weights[name]) and repr(x) == repr(weights[name])
        np.testing.assert_array_equal(values(x), values(weights[name]))


def test_what_is_saved_is_loaded(saved):
    assert_same(xt.load_weights(saved[0], like=xt.zeros(1)), saved[1])
    assert_same(pickle.loads(pickle.dumps(kept := {name: saved[1][name] for name in KINDS})), kept)


def test_a_file_of_version_1_opens():
    loaded = xt.load_weights(DATA / "weights_v1.safetensors")
    for name in KINDS:
        np.testing.assert_allclose(values(loaded[name]), values(loaded[f"{name} as an array"]), rtol=1e-6)


@pytest.mark.sycl
@pytest.mark.parametrize("target", ["cpu", pytest.param("dg2", marks=pytest.mark.slow)])
def test_every_device_writes_the_same_file(emulate, saved, tmp_path, target):
    emulate(target)
    xt.save_weights(tmp_path / "again", xt.load_weights(saved[0], like=np.empty(0)))
    assert (tmp_path / "again").read_bytes() == saved[0].read_bytes()


@settings(max_examples=40)
@given(st.floats(0, 1, exclude_max=True), st.sampled_from([0, 1, 16]))
def test_damage_is_found(saved, place, flipped):
    data, path = bytearray(saved[0].read_bytes()), saved[0].with_name("damaged")
    at = int(place**2 * len(data))
    data[at] ^= flipped
    path.write_bytes(data if flipped else data[:at])
    try:
        loaded = xt.load_weights(path)
    except ValueError as error:
        assert str(error).startswith(f"path: {path} ")
    else:  # such as a type's name in the header, which only other readers go by
        assert_same(loaded, saved[1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text.replace("layer0", "layer1"), "the name 'layer1' 2 times"),
        (lambda text: text.replace("layer1", "layer0"), "the name 'layer0' 2 times"),
        (lambda text: text.replace("layer1", "layer2"), "disagree about 'layer1:array'"),
        (lambda text: text[: text.index(', "layer1"')] + "}}", "disagree about 'layer1:array'"),
        (lambda text: text.replace('}, "layer1"', '}}, "layer1"')[:-1], "disagree about 'layer1:array'"),
        (lambda text: text.replace('"version": 1', '"version": 0'), "no format 0"),
    ],
)
def test_no_entry_is_lost_to_damaged_metadata(tmp_path, change, message):
    xt.save_weights(path := tmp_path / "model", {"layer0": xt.asarray(W[0]), "layer1": xt.asarray(W[1])})
    with safetensors.safe_open(path, "numpy") as stored:
        text = stored.metadata()["xetile"]
    safetensors.numpy.save_file(safetensors.numpy.load(path.read_bytes()), path, {"xetile": change(text)})
    with pytest.raises(ValueError, match=f"is damaged.*{message}"):
        xt.load_weights(path)


def test_files_that_are_not_ours(tmp_path):
    with pytest.raises(FileNotFoundError):
        xt.load_weights(path := tmp_path / "model.safetensors")
    for metadata, message in (
        (None, "is not from save_weights"),
        ({"xetile": json.dumps({"version": 2})}, "later xetile"),
    ):
        safetensors.numpy.save_file({"w": W}, path, metadata)
        with pytest.raises(ValueError, match=message):
            xt.load_weights(path)


def test_a_failed_save_leaves_the_earlier_file(tmp_path, monkeypatch):
    def fail(_):
        raise OSError(28, "No space left on device")

    (path := tmp_path / "weights").write_text("earlier")
    with pytest.raises(TypeError, match=r"weights\['b'\] is a int"):
        xt.save_weights(path, {"a": xt.zeros(3), "b": 1})
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="cannot be written .No space left"):
        xt.save_weights(path, {"a": xt.zeros(3)})
    assert [x.read_text() for x in tmp_path.iterdir()] == ["earlier"]
