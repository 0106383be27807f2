from collections import Counter

import numpy as np
import pytest

from xetile import hardware as hw

SMALLEST = hw.Surface(base=64, width=64, height=1, pitch=64, x=0)
LARGEST = hw.Surface(base=2**63, width=2**24 - 16, height=2**24, pitch=2**24 - 16, x=4)
BROKEN = [
    ({"base": 96}, "base address"),
    ({"width": 60}, "width must be 64 to"),
    ({"width": 2**24 + 4}, "width must be 64 to"),
    ({"width": 66, "pitch": 80}, "width must be a multiple of 4"),
    ({"height": 0}, "height"),
    ({"height": 2**24 + 1}, "height"),
    ({"width": 68}, "pitch must be at least"),
    ({"pitch": 72}, "pitch must be a multiple of 16"),
    ({"pitch": 2**24}, "pitch must be below"),
    ({"x": 2}, "x must"),
]


@pytest.mark.parametrize("surface", [SMALLEST, LARGEST])
def test_legal_extremes(surface):
    assert hw.broken_rule(surface) is None


@pytest.mark.parametrize(("change", "rule"), BROKEN)
def test_the_broken_rule_is_named(change, rule):
    assert rule in hw.broken_rule(SMALLEST._replace(**change))


@pytest.mark.parametrize("rule", hw.SURFACE_RULES, ids=lambda rule: rule.name)
def test_rules_do_not_branch(rule):
    """An array has no truth value, just as a symbolic value has none."""
    surfaces = [SMALLEST._replace(**change) for change, _ in BROKEN]
    verdicts = rule.holds(hw.Surface(*np.array(surfaces).T)).tolist()
    assert verdicts == [rule.holds(surface) for surface in surfaces]
    assert set(verdicts) == {True, False}


def test_block_shapes():
    counts = Counter(op for op, *_ in hw.BLOCK_SHAPES)
    assert counts == {"read": 45, "prefetch": 47, "read_transform": 7, "read_transpose": 1, "write": 16}
    assert not hw.BLOCK_SHAPES & {("read_transpose", 32, 32, 8, 1), ("write", 16, 16, 16, 1), ("read", 32, 8, 16, 2)}


def test_xetla_accepts_every_block_shape():
    for op, bits, rows, width, blocks in hw.BLOCK_SHAPES:
        desc = hw.get_tdesc(bits // 8, 0, 64, 64, 64, block_width=width, block_height=rows, array_len=blocks)
        if op == "write":
            hw.check_block_2d_store(desc, bits // 8)
        else:
            hw.check_block_2d_load(desc, bits // 8, transpose=op == "read_transpose", vnni=op == "read_transform")
