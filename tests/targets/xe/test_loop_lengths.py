"""The limits of `bench/xe_loops.py`. They are counts of instructions, so they hold on any machine."""

import pytest

from bench.xe_loops import ARCHES, CASES, measure
from xetile.cli.compile import schedule_for
from xetile.targets.xe.devices import GPUS

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("ocloc")]
LIMITS = [(name, arch, most) for name in CASES for arch, most in zip(ARCHES, CASES[name].most, strict=True) if most]


@pytest.mark.parametrize(
    ("name", "arch", "most"), [pytest.param(*x, marks=[pytest.mark.sweep] * (x[1] == "bmg")) for x in LIMITS]
)
def test_a_main_loop_is_short_and_nothing_spills(name, arch, most):
    ratio, spill, _ = measure(name, arch)
    assert ratio <= most and spill == 0


@pytest.mark.parametrize(
    ("arch", "dtype", "least"),
    [
        ("pvc", "fp32", 0.85),
        ("pvc", "fp64", 0.83),
        ("bmg", "fp64", 0.85),
        ("pvc", "complex64", 0.85),
        ("pvc", "complex128", 0.83),
        ("dg2", "fp32", 0.85),
    ],
)
def test_a_loop_with_no_dpas_is_mostly_multiply_adds(arch, dtype, least):
    report = GPUS[arch].inspect(schedule_for(arch, dtype, 4096, 4096, 4096).launch.code())
    assert report.main_loop.count("mad") >= least * len(report.main_loop) and report.spill_size == 0
