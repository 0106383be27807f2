"""The loop that stages operands through local memory, and repacking, on the emulated GPUs."""

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st
from support import Guarded, assert_product, bf16, check_gemm, random

import xetile as xt
from xetile.cli.compile import schedule_for
from xetile.core import Runs, View
from xetile.core.views import runs_of
from xetile.layout.maps import IndexMap, Slide
from xetile.linalg.planning import repacking
from xetile.nn.convolution import _im2col
from xetile.targets.xe.sharing import Operand, sharing

TILES = {"wg_tile_shape": (64, 64), "sg_tile_shape": (16, 16)}
slow = pytest.mark.slow


def is_staged(m, n, k, dtype, layouts, **options):
    a, b = Guarded(random((m, k), dtype), layouts[0]), Guarded(random((k, n), dtype), layouts[1])
    return "staged through local memory" in str(xt.plan_gemm(a.array, b.array, **options))


@pytest.mark.parametrize(
    ("target", "dtype", "layouts", "sizes", "tune"),
    [
        ("pvc", bf16, "ccC", (45, 77, 99), TILES),
        ("dg2", bf16, "CCC", (40, 72, 112), TILES),
        pytest.param("pvc", bf16, "ffC", (45, 77, 99), TILES, marks=slow),
        pytest.param("bmg", "i1", "sCC", (45, 80, 71), TILES, marks=slow),
        pytest.param("pvc", "f8", "CFC", (45, 77, 1099), TILES, marks=slow),
        pytest.param("dg2", bf16, "FFC", (40, 72, 104), TILES, marks=slow),
        pytest.param("dg2", "i1", "FCC", (40, 72, 100), {}, marks=slow),
        pytest.param("dg2", "i1", "CFC", (41, 70, 160), TILES | {"global_kslicing_ratio": 3}, marks=slow),
        pytest.param("dg2", "f2", "rfC", (41, 70, 7), {}, marks=slow),
        pytest.param("mtl", "f4", "FCC", (70, 72, 900), TILES | {"dispatch_policy": "stream_k"}, marks=slow),
        pytest.param("mtl", bf16, "CCC", (40, 64, 200), TILES | {"global_kslicing_ratio": 3}, marks=slow),
        pytest.param(
            "mtl",
            "f4",
            "CFC",
            (40, 64, 208),
            TILES | {"global_kslicing_ratio": 4},
            marks=slow,
        ),
        pytest.param("mtl", "c8", "CCC", (45, 37, 33), {}, marks=slow),
        pytest.param("mtl", "?", "CFC", (45, 37, 33), {}, marks=slow),
    ],
    ids=str,
)
def test_staged_products(request, target, dtype, layouts, sizes, tune):
    """The slow cases run as machine code."""
    request.getfixturevalue("interpret" if request.node.get_closest_marker("slow") else "emulate")(target)
    check_gemm(*sizes, dtype, layouts, tune=tune)
    assert is_staged(*sizes, dtype, layouts, tune=tune)


@slow
def test_tf32_from_local_memory(emulate, monkeypatch):
    monkeypatch.delenv("CL_CONFIG_CPU_O0_VECTORIZATION")  # as users have the emulator
    emulate("pvc")
    check_gemm(45, 77, 35, "f4", "cfC", precision="tf32")


@slow
@pytest.mark.parametrize(
    ("target", "dtype", "layouts", "sizes"), [("pvc", bf16, "cc", (45, 77, 99)), ("dg2", "i1", "fs", (45, 80, 100))]
)
def test_repacked_products(interpret, monkeypatch, target, dtype, layouts, sizes):
    interpret(target)
    monkeypatch.setattr(repacking, "_is_cheaper", lambda *_: True)
    (m, n, k), out = sizes, "i4" if dtype == "i1" else "f4"
    a, b = random((2, 1, m, k), dtype), random((3, k, n), dtype, 1)
    plan = xt.plan_gemm(
        *(arrays := [Guarded(x, layout).array for x, layout in zip((a, b), layouts, strict=True)]), out_dtype=out
    )
    assert str(plan).count("repacked by a launch of its own") == 2
    assert_product(xt.asnumpy(plan(*arrays)), a, b)


@pytest.mark.parametrize(
    ("arch", "sizes", "words"),
    [
        ("pvc", (4096, 4096, 4096), "access to a             block messages"),
        ("pvc", (4095, 4095, 4095), "repacked by a launch of its own, as the width must be a multiple of 4 bytes"),
        ("pvc", (60, 64, 68), "into local memory, then block reads; no direct block message, as the pitch must be"),
        ("pvc", (4, 64, 68), "access to a             gathers; no block message, as the pitch must be a multiple"),
        ("pvc", (64, 65, 64), "access to out           scatters; no block message, as the width must be"),
    ],
)
def test_a_plan_says_how_each_array_moves_and_why(arch, sizes, words):
    assert words in schedule_for(arch, "bf16", *sizes).summary({})


@hypothesis.given(st.data())
def test_runs_are_what_the_map_gives(data):
    channels, stride, pad = data.draw(st.integers(1, 24)), data.draw(st.integers(1, 2)), data.draw(st.integers(0, 1))
    images = xt.layout.make_naive_tensor_descriptor((2, 5, 6, channels), (30 * channels, 6 * channels, channels, 1))
    index: IndexMap = _im2col(images, Slide(5, 2, 1, (pad, 0), 1), Slide(6, 3, stride, (pad, pad), 1), 1)._map
    axis, length, *_ = runs_of(View("x", bf16, (), ()).mapped(index))
    assert length >= np.gcd(channels, 16) and (axis == -1 or length == 1)
    places = list(np.indices(index.lengths))
    offsets, valid = (
        np.broadcast_to(x(places), index.lengths).reshape(-1, length) for x in (index.offset_at, index.valid_at)
    )
    assert (offsets == offsets[:, :1] + np.arange(length)).all() and (valid == valid[:, :1]).all()
    assert length == 1 or not (offsets[:, 0] % 2).any()


@hypothesis.given(
    st.booleans(), st.integers(1, 20), st.sampled_from([32, 64]), st.sampled_from([1, 2, 4]), st.sampled_from([8, 16]),
    st.integers(1, 64), st.sampled_from([-1, -2]), st.sampled_from([1, 4, 8]), st.booleans(),
)  # fmt: skip
def test_the_sub_groups_parts_tile_a_step(left, count, step, size, lanes, members, axis, length, mapped):
    operand = Operand(left, count * lanes, step, 4 // size, size, Runs(axis, length, mapped))
    run, cell, patch, team, part = sharing(operand, lanes, members)
    assert run <= length and np.prod(patch) == lanes and np.prod(team) <= members and cell[1] % operand.share == 0
    assert tuple(np.multiply(team, part)) == (operand.extent, step) and not np.mod(part, np.multiply(cell, patch)).any()
