import json

import ml_dtypes
import numpy as np
import pytest
from tuning_oracle import ORACLE

from xetile import tuning
from xetile.hardware.enums import gpu_arch, mem_layout, mem_space, mma_engine
from xetile.tuning import DefaultSwizzle, SnakeSwizzle, default_param_t, tune_key, tune_key_value
from xetile.tuning.keys import from_json, normalize, to_json

OPERATION = object()


@pytest.mark.parametrize("name", ["tune_key", "tune_key_value", "param_optimizer_tag", "param_adaptor_tag"])
def test_enums_equal_xetlas(name):
    assert {member.name: member.value for member in getattr(tuning, name)} == ORACLE["enums"]["values"][name]


@pytest.mark.parametrize(
    ("key", "canonical", "spellings"),
    [
        ("data_type_a", "bf16", ["bfloat16", ml_dtypes.bfloat16]),
        ("data_type_b", "tf32", []),
        ("data_type_acc", "fp32", [np.float32, np.dtype("float32")]),
        ("memory_layout_b", "col_major", [mem_layout.col_major]),
        ("memory_space_c", "global", [mem_space.global_]),
        ("mma_engine", "fpu", [mma_engine.fpu]),
        ("gpu_arch", "Xe", [gpu_arch.Xe]),
        ("dispatch_policy", "stream_k", ["dispatch_policy_stream_k", tune_key_value.dispatch_policy_stream_k]),
        ("pre_processing", "mata_neg_filter", [tune_key_value.pre_processing_mata_neg_filter]),
        ("param_optimizer_type", "decision_tree", ["param_optimizer_decision_tree"]),
        ("wg_tile_shape", (64, 128), [[64, np.int64(128)]]),
        ("prefetch_distance", 0, [np.uint8(0)]),
        ("group_swizzle_policy", DefaultSwizzle(), ["default"]),
        ("group_swizzle_policy", SnakeSwizzle(8), ["snake", "snake:8"]),
        ("group_swizzle_policy", SnakeSwizzle(4), ["snake:4"]),
        ("epilogue_policy", (), ["default", None, []]),
        ("epilogue_policy", (OPERATION,), [OPERATION, [OPERATION]]),
        ("source_location", "model.py:7", []),
    ],
)
def test_every_spelling_gives_the_canonical_value(key, canonical, spellings):
    for spelling in canonical, *spellings:
        for tune in {key: spelling}, {tune_key[key]: spelling}, {key: canonical, tune_key[key]: spelling}:
            assert repr(normalize(tune)) == repr({key: canonical})


@pytest.mark.parametrize(
    ("tune", "message"),
    [
        ([("wg_tile_k", 32)], "tune: got a list"),
        ({"wg_tile_shap": (8, 8)}, "did you mean 'wg_tile_shape'"),
        ({"?": 1}, "the keys are .*wg_tile_k"),
        ({16: 32}, "16 is not a key"),
        ({"wg_tile_k": 32, tune_key.wg_tile_k: 16}, "wg_tile_k is given twice"),
        ({"wg_tile_k": True}, "wg_tile_k: True is a bool"),
        ({"wg_tile_k": 32.0}, "wg_tile_k: 32.0 is a float"),
        ({"wg_tile_k": tune_key.wg_tile_k}, "is a tune_key"),
        ({"wg_tile_k": 0}, "wg_tile_k: 0 is out of range"),
        ({"global_kslicing_ratio": 10**9}, "from 1 to 4096"),
        ({"local_kslicing_ratio": 6}, "not a power of two; use 4 or 8"),
        ({"prefetch_distance": -1}, "from 0 to"),
        ({"sg_tile_shape": 32}, "sg_tile_shape: 32 is not a pair"),
        ({"sg_tile_shape": (8, 16, 32)}, "not a pair"),
        ({"sg_tile_shape": (8, 0)}, r"sg_tile_shape\[1\]"),
        ({"data_type_c": "fp31"}, "data_type_c"),
        ({"memory_layout_a": mem_space.local}, "memory_layout_a"),
        ({"dispatch_policy": tune_key_value.pre_processing_default}, "'default', 'kslicing', 'stream_k'"),
        ({"dispatch_policy": 3}, "dispatch_policy: 3"),
        ({"group_swizzle_policy": "snake:3"}, "group_swizzle_policy: .*divide 64"),
        ({"group_swizzle_policy": SnakeSwizzle}, "is not a swizzle"),
        ({"epilogue_policy": "relu"}, "'relu' is not an operation"),
        ({"source_location": 7}, "use a string"),
        ({"dispatch_policy": "default", "local_kslicing_ratio": 2}, "set dispatch_policy to 'kslicing'"),
        ({"dispatch_policy": "stream_k", "global_kslicing_ratio": 2}, "or global_kslicing_ratio to 1"),
        ({"dispatch_policy": "stream_k", "group_swizzle_policy": "snake"}, "orders the tiles itself"),
    ],
)
def test_bad_dicts_are_refused_with_the_cause(tune, message):
    with pytest.raises((TypeError, ValueError), match=message):
        normalize(tune)


def test_no_dict_is_an_empty_one():
    assert normalize(None) == {}


@pytest.mark.parametrize("swizzle", ["default", "snake:4"])
def test_every_key_survives_json_and_hashes(swizzle):
    tune = normalize(default_param_t | {"group_swizzle_policy": swizzle, "source_location": "here"})
    assert set(tune) == set(tune_key.__members__)
    assert frozenset(from_json(json.loads(json.dumps(to_json(tune)))).items()) == frozenset(tune.items())


def test_json_refuses_what_it_cannot_hold():
    with pytest.raises(ValueError, match="epilogue_policy"):
        to_json({"epilogue_policy": OPERATION})
    with pytest.raises(TypeError, match="not a JSON object"):
        from_json(None)
