import dataclasses
import itertools

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tuning_oracle import ORACLE, RunTime, values

from xetile.tuning import plan_stream_k


@pytest.mark.parametrize("case", ORACLE["stream_k"]["cases"], ids=lambda c: "{m}x{n}x{k}-{xecores}".format(**c))
def test_partitions_equal_xetlas(case):
    theirs = case["plan"]
    plan = plan_stream_k(theirs["tiles_m"], theirs["tiles_n"], theirs["iters_per_tile"], case["xecores"])
    assert (plan.sk_tiles, plan.dp_groups) == (theirs["sk_tiles"], theirs["dp_groups"])
    assert plan.sk_groups == theirs["sk_regions"] * theirs["sk_groups_per_region"]
    assert plan.groups == theirs["num_workgroups"] - case["idle_groups"]
    assert plan.segments(case["k"], case["wg_k"]) == [tuple(row[:7]) for row in case["segments"]]
    whole_tiles = [plan.span(group)[0] // plan.iters_per_tile for group in range(plan.sk_groups, plan.groups)]
    assert list(map(plan.coordinates, whole_tiles)) == list(zip(case["dp_tiles_m"], case["dp_tiles_n"], strict=True))


def test_the_first_group_of_a_tile_is_found_across_regions():
    """XeTLA answers 17 here, and would wait for one partial sum too few."""
    plan = plan_stream_k(4, 4, 1120 // 32, 64)
    assert plan.owner(4 * plan.iters_per_tile) == 16


@settings(deadline=None)
@given(st.integers(0, 9), st.integers(0, 9), st.integers(0, 70), st.integers(1, 80))
@example(4, 4, 35, 64)
@example(3, 1, 0, 2)
@example(3, 1, 1, 2)
def test_every_k_step_has_exactly_one_group(tiles_m, tiles_n, iters_per_tile, cores):
    plan = plan_stream_k(tiles_m, tiles_n, iters_per_tile, cores)
    assert plan.sk_groups <= cores
    assert plan.iters_per_tile == max(1, iters_per_tile)
    covered = []
    for group in range(plan.groups):
        span = range(*plan.span(group))
        assert {plan.owner(iteration) for iteration in span} == {group}
        covered += [(*plan.coordinates(t // plan.iters_per_tile), t % plan.iters_per_tile) for t in span]
    assert sorted(covered) == list(itertools.product(range(tiles_m), range(tiles_n), range(plan.iters_per_tile)))


@pytest.mark.parametrize("arguments", [(4, 4, 35, 64), (1, 10, 49, 4), (5, 4, 16, 8), (2, 2, 1, 3)])
def test_the_plan_runs_on_a_kernels_integers(arguments):
    plan = plan_stream_k(*arguments)
    symbolic = dataclasses.replace(plan, **{name: RunTime(value) for name, value in dataclasses.asdict(plan).items()})
    for group in range(plan.groups):
        first, end = symbolic.span(RunTime(group))
        assert values((first, end)) == plan.span(group)
        assert values((symbolic.owner(first), symbolic.owner(end - 1))) == (group, group)
    for tile in range(plan.tiles_m * plan.tiles_n):
        assert values(symbolic.coordinates(RunTime(tile))) == plan.coordinates(tile)


def test_cores_beyond_any_use_change_nothing():
    assert plan_stream_k(1, 1, 10**6, 10**12) == plan_stream_k(1, 1, 10**6, 5000)


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="cores: 0"):
        plan_stream_k(4, 4, 8, 0)
    with pytest.raises(TypeError, match="iters_per_tile: 8.0"):
        plan_stream_k(4, 4, 8.0, 2)
    with pytest.raises(ValueError, match="not 35 k-steps"):
        plan_stream_k(4, 4, 35, 64).segments(4096, 32)
