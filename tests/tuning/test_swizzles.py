import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tuning_oracle import ORACLE, RunTime, values

from xetile.tuning import DefaultSwizzle, SnakeSwizzle

SWIZZLES = [DefaultSwizzle(), *(SnakeSwizzle(1 << power) for power in range(7))]


@pytest.mark.parametrize("case", ORACLE["swizzle"]["cases"])
def test_maps_equal_xetlas(case):
    swizzle = SnakeSwizzle(case["wg_num_n"]) if case["policy"] == "snake" else DefaultSwizzle()
    assert swizzle.padded_grid(*case["grid"]) == tuple(case["padded_grid"])
    assert swizzle.tiles(*case["grid"]) == list(zip(case["tile_m"], case["tile_n"], strict=True))


@settings(deadline=None)
@given(st.sampled_from(SWIZZLES), st.integers(0, 70), st.integers(0, 70))
def test_every_tile_has_exactly_one_group(swizzle, groups_m, groups_n):
    inside = [(m, n) for m, n in swizzle.tiles(groups_m, groups_n) if m < groups_m and n < groups_n]
    assert sorted(inside) == list(itertools.product(range(groups_m), range(groups_n)))


@pytest.mark.parametrize("swizzle", SWIZZLES[:5], ids=repr)
def test_tile_runs_on_a_kernels_integers(swizzle):
    rows, columns = swizzle.padded_grid(17, 9)
    tiles = [values(swizzle.tile(RunTime(index), RunTime(columns))) for index in range(rows * columns)]
    assert tiles == swizzle.tiles(17, 9)


@pytest.mark.parametrize("width", [0, -8, 3, 128, 8.0, "8", True, None])
def test_a_width_must_divide_64(width):
    with pytest.raises(ValueError, match="width: .* divide 64"):
        SnakeSwizzle(width)


@pytest.mark.parametrize("groups_n", [-1, 2.5])
def test_a_grid_is_counted_in_whole_groups(groups_n):
    with pytest.raises(ValueError, match="groups_n"):
        SnakeSwizzle(8).tiles(4, groups_n)
