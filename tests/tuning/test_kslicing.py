import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tuning_oracle import ORACLE, RunTime, values

from xetile.tuning import KSlicing


@pytest.mark.parametrize("case", ORACLE["k_slicing"]["cases"])
def test_slices_equal_xetlas(case):
    slicing = KSlicing(case["k"], case["global_ratio"], case["local_ratio"])
    assert slicing.slices(case["k_stride"]) == [tuple(row) for row in case["slices"]]


@settings(deadline=None)
@given(st.integers(0, 2000), st.integers(1, 9), st.sampled_from([1, 2, 4, 16]), st.integers(1, 40), st.integers(1, 64))
def test_slices_cover_k_exactly_once(k, global_ratio, local_ratio, granule, k_stride):
    covered = []
    symbolic = KSlicing(RunTime(k), RunTime(global_ratio), local_ratio, granule)
    for outer, inner, begin, end, loops in KSlicing(k, global_ratio, local_ratio, granule).slices(k_stride):
        assert begin % granule == 0
        assert loops * k_stride >= end - begin
        assert values(symbolic.bounds(RunTime(outer), RunTime(inner))) == (begin, end)
        covered += range(begin, end)
    assert covered == list(range(k))


def test_a_granule_rounds_both_lengths_up():
    assert [row[2:4] for row in KSlicing(1002, 2, 2, 48).slices(48)] == [(0, 288), (288, 528), (528, 816), (816, 1002)]


@pytest.mark.parametrize(
    ("slicing", "k_stride", "name"),
    [(KSlicing(-1, 1, 1), 8, "k"), (KSlicing(8, 0, 1), 8, "global_ratio"), (KSlicing(8, 1, 1), 0, "k_stride")],
)
def test_slices_name_a_bad_argument(slicing, k_stride, name):
    with pytest.raises(ValueError, match=f"^{name}: "):
        slicing.slices(k_stride)
