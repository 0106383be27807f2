import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tuning_oracle import ORACLE, as_tune

from xetile.tuning import decision_tree_optimizer, default_param_t, dummy_optimizer, optimize
from xetile.tuning.keys import RATIOS, normalize
from xetile.tuning.optimizers import TREE_TILES, Tiles, nearest

PERFORMANCE = {*Tiles._fields, *RATIOS, "dispatch_policy", "prefetch_distance", "periodic_sync_interval"}


def xetlas_answer_with_the_request_kept(case):
    return {key: value for key, value in as_tune(case["result"]).items() if key in PERFORMANCE} | as_tune(
        case["request"]
    )


@pytest.mark.parametrize("case", ORACLE["decision_tree_optimizer"]["cases"])
def test_decision_tree(case):
    request, expected = as_tune(case["request"]), xetlas_answer_with_the_request_kept(case)
    assert nearest(TREE_TILES, request)._asdict() == as_tune(case["nearest_candidate"])
    if request == {"local_kslicing_ratio": 2}:  # XeTLA keeps the default dispatch, which ignores the ratio
        expected |= {"dispatch_policy": "kslicing", "wg_tile_shape": (64, 128), "sg_tile_shape": (16, 32)}
    assert decision_tree_optimizer(request) == expected


@pytest.mark.parametrize("case", ORACLE["dummy_optimizer"]["cases"])
def test_dummy(case):
    request, expected = as_tune(case["request"]), xetlas_answer_with_the_request_kept(case)
    ratio = request.get("local_kslicing_ratio", 1)
    if ratio != case["result"]["local_kslicing_ratio"]:  # XeTLA lowers the ratio; its tile would not fit the one asked
        expected |= {"wg_tile_shape": {2: (64, 128), 4: (64, 64)}[ratio], "sg_tile_shape": (16, 32)}
    assert dummy_optimizer(request, case["level"]) == expected


@pytest.mark.parametrize(
    ("optimizer", "wg", "sg", "k"),
    [
        ("decision_tree", (512, 128), (64, 32), 16),
        ("dummy", (64, 128), (16, 32), 32),
        ("dummy", (8, 16), (8, 16), 32),
        ("dummy", (512, 256), (64, 64), 32),
    ],
)
def test_the_missing_tiles_suit_the_given_one(optimizer, wg, sg, k):
    result = optimize({"param_optimizer_type": optimizer, "wg_tile_shape": wg})
    assert (result["sg_tile_shape"], result["wg_tile_k"]) == (sg, k)


def test_the_default_optimizer_is_the_dummy():
    assert optimize(None) == dummy_optimizer({}) != decision_tree_optimizer({})
    assert optimize(default_param_t) == dict(default_param_t)


shapes = st.tuples(st.integers(1, 1024), st.integers(1, 1024))
other_keys = {
    "wg_tile_k": st.integers(1, 256),
    "global_kslicing_ratio": st.integers(1, 8),
    "local_kslicing_ratio": st.sampled_from([1, 2, 4, 8, 16, 32]),
    "param_optimizer_type": st.sampled_from(["dummy", "decision_tree"]),
    "data_type_acc": st.just("int32"),
    "group_swizzle_policy": st.just("snake"),
}


@settings(deadline=None)
@given(st.fixed_dictionaries({}, optional=other_keys), st.sampled_from(["wg_tile_shape", "sg_tile_shape"]), shapes)
def test_a_request_is_kept_and_completed_to_fit_a_work_group(request, key, shape):
    request = normalize(request | {key: shape})
    result = optimize(request)
    assert result == normalize(result) == result | request
    assert set(result) == set(request) | PERFORMANCE
    grid = [math.ceil(wg / sg) for wg, sg in zip(result["wg_tile_shape"], result["sg_tile_shape"], strict=True)]
    assert math.prod(grid) * result["local_kslicing_ratio"] <= 32


@pytest.mark.parametrize("policy", ["default", "stream_k"])
def test_an_explicit_dispatch_policy_gets_no_slices(policy):
    result = optimize({"dispatch_policy": policy, "wg_tile_shape": (64, 128), "sg_tile_shape": (16, 32)})
    assert [result[key] for key in ("dispatch_policy", *RATIOS)] == [policy, 1, 1]
