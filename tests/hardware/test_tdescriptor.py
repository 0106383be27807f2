import copy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from xetile import hardware as hw

quick = settings(max_examples=50, derandomize=True, deadline=None, database=None)
int32 = st.integers(-(2**31), 2**31 - 1)
words = st.lists(st.integers(0, 2**32 - 1), min_size=16, max_size=16)
sizes = st.tuples(*[st.integers(0, 2**28)] * 3)


@quick
@given(
    words, st.sampled_from([1, 2, 4, 8]), st.integers(0, 2**32 - 1), sizes, int32, int32, st.sampled_from(hw.mem_space)
)
def test_decode_undoes_fill_whatever_was_there(start, size, base, shape, x, y, space):
    desc, (width, height, pitch) = hw.TDescriptor(start), shape
    hw.fill_tdesc(desc, size, base, width, height, pitch, x, y, space=space)
    assert desc.decode(space)[:6] == (base, width * size, height, pitch * size, x, y)
    assert desc.words[8:].tolist() == start[8:]


@quick
@given(words, int32)
def test_a_step_wraps_and_changes_one_word(start, step):
    desc = hw.TDescriptor(start)
    hw.update_tdesc_offsety(desc, step)
    assert desc.words.tolist() == [*start[:6], (start[6] + step) % 2**32, *start[7:]]


def test_a_refused_fill_changes_nothing():
    desc = hw.TDescriptor(range(16))
    with pytest.raises(ValueError, match="offset_y"):
        hw.fill_tdesc(desc, 2, 4096, 64, 64, 64, 0, 2**31)
    assert desc == hw.TDescriptor(range(16))


def test_a_copy_has_its_own_words():
    desc = hw.TDescriptor()
    other = copy.copy(desc)
    hw.set_tensor_base_address(other, 0x0102)
    assert desc != other
    assert bytes(other) == b"\x02\x01" + bytes(62)


@pytest.mark.parametrize(
    ("change", "mode", "rule"),
    [
        ({"base": 32}, {}, "base address must be a multiple of 64"),
        ({"width": 16}, {}, "width must be 64 to"),
        ({"pitch": 66}, {}, "pitch must be a multiple of 8"),
        ({"offset_x": 1}, {}, "offset_x must come to a multiple of 4"),
        ({"block_width": 12}, {}, "power of two"),
        ({"array_len": 4}, {}, "at most 64 bytes wide"),
        ({"block_height": 3}, {"vnni": True}, "multiple of 2 rows"),
        ({}, {"transpose": True}, "4 or 8 bytes"),
    ],
)
def test_a_limit_check_names_the_rule(change, mode, rule):
    legal = {"base": 64, "width": 64, "height": 64, "pitch": 64, "block_width": 16, "block_height": 8}
    with pytest.raises(ValueError, match=rule):
        hw.check_block_2d_load(hw.get_tdesc("bf16", **legal | change), "bf16", **mode)
