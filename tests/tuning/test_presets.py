import pytest
from tuning_oracle import ORACLE, as_tune

from xetile import tuning
from xetile.tuning import default_param_t, param_memlayout_rrr, param_performance_default, tune_key
from xetile.tuning.keys import normalize


@pytest.mark.parametrize(("name", "recorded"), ORACLE["presets"]["values"].items())
def test_values_equal_xetlas(name, recorded):
    assert {key: getattr(tuning, name)[key] for key in recorded} == as_tune(recorded)


@pytest.mark.parametrize(("name", "keys"), ORACLE["presets"]["key_order"].items())
def test_keys_are_in_xetlas_order(name, keys):
    assert list(getattr(tuning, name)) == keys


@pytest.mark.parametrize("case", ORACLE["dict_update"]["cases"])
def test_merging_is_xetlas_update(case):
    empty = type(default_param_t)({})
    assert [list(pair) for pair in (empty | dict(case["start"]) | dict(case["update"])).items()] == case["result"]


def test_the_right_side_wins_and_the_result_is_a_dict():
    for merged, expected in [
        (param_performance_default | {"wg_tile_k": 16}, 16),
        ({"wg_tile_k": 16} | param_performance_default, 32),
        (param_memlayout_rrr | param_performance_default, 32),
    ]:
        assert isinstance(merged, dict)
        assert merged["wg_tile_k"] == expected


def test_a_member_key_overrides_its_name_anywhere_in_a_chain():
    assert normalize(default_param_t | param_memlayout_rrr | {tune_key.wg_tile_k: 16})["wg_tile_k"] == 16
    assert normalize({tune_key.wg_tile_k: 16} | default_param_t)["wg_tile_k"] == default_param_t[tune_key.wg_tile_k]


def test_merging_does_not_hide_a_key_given_twice():
    with pytest.raises(ValueError, match="given twice"):
        normalize(default_param_t | {tune_key.wg_tile_k: 16, "wg_tile_k": 64})


def test_presets_cannot_be_changed():
    with pytest.raises(TypeError):
        default_param_t["wg_tile_k"] = 16
    tune = default_param_t
    tune |= {"wg_tile_k": 16}
    assert (tune["wg_tile_k"], default_param_t["wg_tile_k"]) == (16, 32)
