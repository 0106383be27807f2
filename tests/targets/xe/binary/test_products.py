"""The GEMM on each GPU target, as machine code."""

import pytest
from support import GPUS, assert_product, bf16, check_gemm, random

import xetile as xt
from xetile.cli import check
from xetile.cli.type_names import TYPES, needs_fp64
from xetile.linalg.planning import schedule as planning
from xetile.runtime.devices import default_device
from xetile.targets.xe.backend import XeBackend
from xetile.targets.xe.devices import PARTS
from xetile.targets.xe.trial import trial

pytestmark = pytest.mark.slow
SWEEP = pytest.mark.sweep
TILES = {"wg_tile_shape": (32, 64), "sg_tile_shape": (16, 32)}
SMALL_TILES = {"wg_tile_shape": (16, 32), "sg_tile_shape": (8, 16)}

# bmg shares pvc's lowering, and mtl reads every layout alike, so they take fewer cases.
CASES = [
    ("pvc", bf16, "CCC"), ("pvc", "f2", "FFC"), ("pvc", "i1", "CCC"), ("pvc", "u1", "FFC"), ("pvc", "tf32", "CCC"),
    ("pvc", "tf32", "FFC"), ("pvc", "f4", "FCC"), ("pvc", "f8", "CFC"), ("pvc", bf16, "cfs"), ("pvc", "i1", "cCc"),
    ("bmg", bf16, "CFF"), ("bmg", "i1", "FCC"), ("bmg", "tf32", "cFc"), ("bmg", "f2", "rsC"),
    ("dg2", bf16, "CCC"), ("dg2", "f2", "FFC"), ("dg2", "i1", "CCC"), ("dg2", "u1", "FFC"), ("dg2", bf16, "fcr"),
    ("dg2", "f4", "CFC"), ("dg2", "tf32", "FCC"),
    ("mtl", bf16, "CFC"), ("mtl", "i1", "fcc"), ("mtl", "f8", "CCF"),
]  # fmt: skip


@pytest.mark.parametrize(("target", "dtype", "layouts"), CASES, ids=lambda x: str(x))
def test_types_and_layouts(interpret, target, dtype, layouts):
    interpret(target)
    big = layouts == "CCC" and (target == "pvc" or dtype == bf16)  # messages of several blocks
    options = {"precision": "tf32"} if dtype == "tf32" else {}
    sizes = (76, 140, 340) if layouts.isupper() else (77, 139, 101)
    check_gemm(*sizes, "f4" if options else dtype, layouts, batch=(2,), tune=TILES if big else SMALL_TILES, **options)


@pytest.mark.parametrize("target", ["pvc", "dg2"])
def test_bytes_of_either_sign(interpret, target):
    interpret(target)
    check_gemm(20, 64, 128, "u1", b_dtype="i1", tune=SMALL_TILES)
    check_gemm(20, 64, 128, "i1", "CFC", b_dtype="u1", tune=SMALL_TILES)


@pytest.mark.parametrize("target", GPUS)
def test_the_default_choice_for_decoding_and_tiny_sizes(interpret, target):
    interpret(target)
    a, b = random((1, 512), "f2"), random((512, 1024), "f2", 1)
    plan = xt.plan_gemm(xt.asarray(a), xt.asarray(b))
    assert (plan.target, plan.tune["sg_tile_shape"][0]) == (target, 8)
    assert_product(xt.asnumpy(plan(xt.asarray(a), xt.asarray(b))), a, b)
    for size in [(5, 7, 3), (2, 3, 0)] if target in ("pvc", "dg2") else []:
        check_gemm(*size, "f2", "ccc")


@pytest.mark.parametrize("target", ["pvc", "dg2"])
def test_the_vector_engine_and_odd_tiles(interpret, target):
    interpret(target)
    tune = {"mma_engine": "fpu", "wg_tile_shape": (7, 40), "sg_tile_shape": (3, 16), "wg_tile_k": 8}
    check_gemm(30, 96, 72, "f2", tune=tune | {"prefetch_distance": 0, "periodic_sync_interval": 1})


def test_a_tile_too_large_for_the_registers_is_taken_in_passes(interpret):
    interpret("dg2")
    check_gemm(70, 136, 72, bf16, tune={"wg_tile_shape": (32, 128), "sg_tile_shape": (32, 64), "wg_tile_k": 16})


def test_two_long_column_major_operands_are_multiplied_as_their_transposes(interpret):
    interpret("pvc")
    check_gemm(40, 48, 1056, bf16, "FFC", tune={"sg_tile_shape": (16, 16), "wg_tile_shape": (32, 32)})


def checks():
    """Each type meets each case of `xetile check` on each family in the sweep. CI takes two of those for each type."""
    for row, name in enumerate(TYPES):
        parts = [part for part in GPUS if part != "dg2" or not needs_fp64(name)]
        cases = [case for case in check.CASES if case.serves(name, False)]
        covering = {((row + turn) % len(parts), (2 * row + turn) % len(cases)) for turn in range(2)}
        for column, case in enumerate(cases):
            for place, part in enumerate(parts):
                marks = [] if (place, column) in covering else pytest.mark.sweep
                yield pytest.param(part, name, case, marks=marks, id=f"{part}-{name}-{case.name}")


@pytest.mark.parametrize(("part", "name", "case"), list(checks()))
def test_every_type_and_case_of_the_check_command(interpret, part, name, case):
    interpret(part)
    assert check.fault_of(case, name, default_device()) is None


@pytest.mark.parametrize("part", PARTS)
def test_the_trial_that_a_gpu_must_pass(interpret, part):
    interpret(part)
    assert trial(default_device(), default_device().machine.target) is None


@pytest.mark.parametrize(
    ("name", "case"),
    [
        pytest.param(name, case, id=f"{name}-{case.name}", marks=[] if (name, case.quick) == ("bf16", True) else SWEEP)
        for name in TYPES
        for case in check.CASES
        if case.serves(name, name not in ("bf16", "int8"))
    ],
)
@pytest.mark.parametrize("part", ["nvl-s", "nvl-p", "cri"])
def test_nova_lake_and_crescent_island(interpret, part, name, case):
    interpret(part)
    assert check.fault_of(case, name, default_device()) is None


@pytest.mark.parametrize(
    ("part", "tune"),
    [
        ("pvc", {"group_swizzle_policy": "snake:4"}),
        ("mtl", {"global_kslicing_ratio": 3}),
        ("dg2", {"dispatch_policy": "stream_k"}),
    ],
    ids=str,
)
def test_a_long_product_runs_in_pieces(interpret, monkeypatch, part, tune):
    launches, tune = interpret(part), SMALL_TILES | tune
    monkeypatch.setattr(XeBackend, "longest_launch", 1e-9)
    monkeypatch.setattr(planning, "repacked", lambda problem, _: (problem, ()))
    check_gemm(150, 200, 1000, bf16, batch=(2,), tune=tune)
    assert len(launches) > 2
