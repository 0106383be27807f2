"""Random shapes × strides × types × tune keys. XETILE_CASES sets how many.

Types, layouts and some keys are compiled in, so they come from a seeded pool that grows with the number of cases.
"""

import os
import random as draws

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import Guarded, assert_product, bf16, random

import xetile as xt
from xetile.tuning import SnakeSwizzle

CASES = int(os.environ.get("XETILE_CASES", "300"))
TYPES = [("f4",) * 3, (bf16, bf16, "f4"), ("i1", "u1", "i4"), ("c8",) * 3, ("f2",) * 3, ("f8",) * 3, ("i8",) * 3]
TYPES += [("?",) * 3, ("i1", "f4", "f4"), ("f4", "c16", "c16"), ("i2", "u1", "i2"), (bf16,) * 3]
POLICIES = [{"dispatch_policy": "default"}, {"dispatch_policy": "stream_k"}, {"dispatch_policy": "kslicing"}]


def recipe(number):
    rng = draws.Random(number)
    return TYPES[number % len(TYPES)], "".join(rng.choices("CFcfsr", k=3)), rng.choice(POLICIES)


sizes = st.one_of(st.integers(1, 150), st.integers(30, 100), st.sampled_from([0, 1, 2, 16, 31, 32, 33, 64, 65, 257]))
batches = st.lists(st.tuples(st.integers(1, 3), st.sampled_from(["both", "left", "right"])), max_size=2)


@st.composite
def tunes(draw, policy):
    tune = policy | {
        "wg_tile_shape": (draw(st.sampled_from([16, 48, 96])), draw(st.sampled_from([32, 64, 192]))),
        "wg_tile_k": draw(st.sampled_from([16, 32, 128])),
        "sg_tile_shape": (8, 32),
    }
    if policy["dispatch_policy"] == "kslicing":
        tune["global_kslicing_ratio"] = draw(st.integers(2, 5))
        tune["group_swizzle_policy"] = SnakeSwizzle(2)
    return tune


@pytest.mark.slow
@pytest.mark.parametrize("number", range(pool := 4 + CASES // 1000))
def test_random_products(number):
    types, layouts, policy = recipe(number)

    @settings(max_examples=-(-CASES // pool), suppress_health_check=list(HealthCheck))
    @given(sizes, sizes, sizes, batches, st.booleans(), st.none() | tunes(policy), st.integers(0, 2**16))
    def check(m, n, k, batch, backwards, tune, seed):
        left, right = ([1 if side == other else size for size, side in batch] for other in ("right", "left"))
        a, b = random((*left, m, k), types[0], seed), random((*right, k, n), types[1], seed + 1)
        old = random((*(size for size, _ in batch), m, n), types[2], seed + 2)
        x, y, out = map(Guarded, (a, b, old), layouts)
        flip = slice(None, None, -1 if batch and backwards else 1)
        xt.gemm(x.array[flip], y.array[flip], out=out.array[flip], tune=tune)
        assert_product(out.read(), a, b)

    check()
