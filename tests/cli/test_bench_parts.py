"""The parts of the benchmark that need no device."""

import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from xetile.cli import bench
from xetile.cli.bench import Case, Reference, Result, Timing, operands, select, timing
from xetile.cli.bench.report import Machine
from xetile.cli.type_names import DTYPES
from xetile.linalg.autotune import reference

MACHINE = Machine("Some CPU", 2, amd=False, amx=False, versions={}, environment={})


def result(name, seconds, **peers):
    timings = {peer: t if isinstance(t, Timing) else Timing(t) for peer, t in peers.items()}
    return Result(Case(name, 1000, 1000, 500).job("f32"), seconds, 1e9, {"fma": 0.005}, timings)


def product(a, b):
    wide = {"int8": np.int32, "float64": np.float64}.get(a.dtype.name, np.float32)
    return (a.astype(wide) @ b.astype(wide)).astype(wide if a.dtype == np.int8 else a.dtype)


def test_selection():
    quick, everything = select("quick"), select("all")
    assert len(quick) == 12
    assert set(quick) < set(everything)
    assert all(c.operations <= 300e9 and c.nbytes(DTYPES["f32"]) <= 4e9 for c in everything)
    assert set(select("triton")) - set(everything)
    assert select("quick", "decode1-ffn-up") == quick
    assert select("3x4x5") == [Case("3x4x5", m=3, n=4, k=5)]


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize(
    ("order", "trans_a", "trans_b", "shapes", "strides"),
    [
        ("C", False, False, [(3, 7), (7, 5)], [(7, 1), (5, 1)]),
        ("C", False, True, [(3, 7), (7, 5)], [(7, 1), (1, 7)]),
        ("F", False, False, [(5, 7), (7, 3)], [(7, 1), (3, 1)]),
        ("F", True, False, [(5, 7), (7, 3)], [(7, 1), (1, 7)]),
        ("F", False, True, [(5, 7), (7, 3)], [(1, 5), (3, 1)]),
    ],
)
def test_operands_lie_in_memory_as_the_case_says(batch, order, trans_a, trans_b, shapes, strides):
    pair = operands(Case("x", 3, 5, 7, batch, trans_a, trans_b, order), DTYPES["int8"])
    assert [x.shape for x in pair] == [(2,) * (batch - 1) + shape for shape in shapes]
    assert [x.strides[-2:] for x in pair] == strides
    assert all(x.min() < 0 < x.max() for x in pair)


@pytest.mark.parametrize("dtype", ["f32", "f64", "bf16", "f16", "int8"])
def test_reference_finds_one_bad_element(dtype, monkeypatch):
    monkeypatch.setattr(reference, "CHUNK", 1000)
    a, b = operands(Case("x", 9, 11, 300, batch=2), DTYPES[dtype])
    check, c = Reference(a, b), product(a, b)
    assert check.fault(c) is None
    assert "shape" in check.fault(c[0])
    c[1, 8, 10] += {"int8": 1, "f64": 1e-10, "f32": 1e-3}.get(dtype, 0.1)
    assert "element (8, 10) of matrix 1" in check.fault(c)


@pytest.mark.parametrize("row", [0, 99])
def test_a_sample_has_the_first_and_last_rows(row, monkeypatch):
    monkeypatch.setattr(reference, "FULL_ELEMENTS", 40)
    a, b = operands(Case("x", 100, 4, 4), DTYPES["f32"])
    check, c = Reference(a, b), a @ b
    assert len(check.rows) < 20
    assert check.fault(c) is None
    c[row, 1] = np.nan
    assert f"({row}, 1)" in check.fault(c)


def test_zeros_fail_at_the_largest_k():
    a, b = operands(Case("x", 2, 2, 500_000), DTYPES["f32"])
    assert Reference(a, b).fault(a @ b) is None
    assert Reference(a, b).fault(np.zeros((2, 2), np.float32))


def test_race_alternates_pauses_warms_and_takes_medians(monkeypatch):
    log, now = [], [0.0]
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: now[0], sleep=log.append))
    costs = {"a": iter([99, 1, 99, 9, 99, 2]), "b": iter([99, 5] * 3)}

    def call(name):
        log.append(name)
        now[0] += next(costs[name])

    assert bench.race({"a": lambda: call("a"), "b": lambda: call("b")}) == {"a": 2, "b": 5}
    assert log == [0.2, "a", "a", 0.2, "b", "b"] * 3


def test_the_worst_ratios_come_first():
    results = [
        result("one", 0.01, dpnp=0.04, numpy=0.02),
        result("none", 0.01),
        result("two", 0.01, dpnp=0.01, numpy=0.005),
    ]
    assert bench.summarise(results) == pytest.approx({"geomean": 1, "worst": 0.5, "cases": 2})
    assert bench.summarise(results, "dpnp") == pytest.approx({"geomean": 2, "worst": 1, "cases": 2})
    rows = [" ".join(line.split()) for line in bench.table(results, MACHINE).splitlines()]
    assert rows[4:7] == [
        "0.50 10000.0 5000.0 100.0 50% fma f32 device gemm two numpy 0.50, dpnp 1.00",
        "2.00 10000.0 20000.0 100.0 50% fma f32 device gemm one numpy 2.00, dpnp 4.00",
        "- 10000.0 - 100.0 50% fma f32 device gemm none",
    ]
    assert "0.50 1.00 2 products: gemm f32 dpnp 2.00 and 1.00, numpy 1.00 and 0.50" in rows
    whole = bench.as_json(results, MACHINE)
    assert [row["case"]["name"] for row in whole["results"]] == ["two", "one", "none"]
    assert whole["operations"]["gemm"]["best"]["worst"] == 0.5


def test_a_yardstick_yields_to_a_true_peer():
    ours, other = {"xetile bare": Timing(1, yardstick=True)}, {"numpy": Timing(2, yardstick=True)}
    assert result("x", 1, **ours, **other, torch=3).best_peer == "torch"
    assert result("x", 1, **ours, **other).best_peer == "numpy"
    assert result("x", 1, **ours).best_peer == "xetile bare"


def test_a_share_is_of_the_nearer_limit_and_never_over_the_whole():
    streaming = replace(result("x", 0.01), limits={"fma": 0.002, "mem": 0.008})
    assert "80% mem" in bench.table([streaming], MACHINE)
    text = bench.table([result("x", 0.004)], MACHINE)
    assert "%" not in text and "share is not known" in text


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"amd": True}, "slow on AMD"),
        ({"amx": True}, "--onednn-isa AVX512_CORE_BF16"),
        ({"environment": {"OPENBLAS_CORETYPE": "Haswell"}}, "OPENBLAS_CORETYPE=Haswell"),
        ({"environment": {"ONEDNN_MAX_CPU_ISA": "AVX2"}}, "held to ONEDNN_MAX_CPU_ISA=AVX2"),
    ],
)
def test_notes_appear_only_where_they_apply(change, words):
    results = [result("x", 0.01, dpnp=0.02, numpy=0.01, torch=Timing(0.01, "oneDNN"))]
    assert words in bench.table(results, replace(MACHINE, **change))
    assert words not in bench.table(results, MACHINE)


def test_names_stay_text(tmp_path):
    name = r'$\nonsense{$ "x"'
    results = [result(name, 0.01, dpnp=0.02)]
    assert json.loads(json.dumps(bench.as_json(results, MACHINE)))["results"][0]["case"]["name"] == name
    bench.plot(results, MACHINE, tmp_path / "plot.svg")
    assert r"$\nonsense{$" in (tmp_path / "plot.svg").read_text()
