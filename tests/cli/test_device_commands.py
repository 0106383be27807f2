"""`xetile info`, `check`, `tune` and `compile`."""

import json
import os
import re
import subprocess
import sys
from importlib import metadata

import numpy as np
import pytest
from support import random

import xetile as xt
from xetile.cli import check, type_names
from xetile.cli.compile import schedule_for
from xetile.cli.main import main
from xetile.linalg.autotune.reference import Reference
from xetile.linalg.plan import Plan
from xetile.tuning import store
from xetile.tuning.keys import from_json

COMPILE = ["compile", "--arch", "pvc", "--dtype", "bf16", "-m", "4096", "-n", "4096", "-k", "4096"]
QUICK = ["check", "--quick", "--dtypes", "fp32"]


@pytest.fixture
def no_timings():
    store.path().unlink(missing_ok=True)
    yield
    store.path().unlink(missing_ok=True)


def without_device(*argv):
    """With no ocloc either."""
    environment = os.environ | {"ONEAPI_DEVICE_SELECTOR": "!*:*", "PATH": os.path.dirname(sys.executable)}
    return subprocess.run([sys.executable, "-m", "xetile", *argv], env=environment, capture_output=True, text=True)


def test_info(capsys, emulate):
    assert main(["info"]) == 0
    out = capsys.readouterr().out
    assert re.search(rf"^dpnp +{metadata.version('dpnp')}$", out, re.M)
    assert re.search(r"^target +cpu \(AVX", out, re.M)
    assert str(store.path()) in out
    emulate("dg2")
    assert main(["info"]) == 0
    assert re.search(r"^target +dg2 .*emulated", capsys.readouterr().out, re.M)
    emulate("xe9")
    assert main(["info"]) == 2
    assert "'xe9' is not a target" in capsys.readouterr().err


def test_info_reports_a_damaged_tuning_file(capsys, no_timings):
    store.path().write_text("{")
    assert main(["info"]) == 0
    assert "is damaged" in capsys.readouterr().out


@pytest.mark.parametrize("command", ["info", "check"])
def test_no_device(command):
    done = without_device(command)
    assert (done.returncode, "dpctl" in done.stdout, "Traceback" in done.stderr) == (2, True, False)
    assert "no SYCL device was found; install" in done.stderr


def test_check_passes(capsys):
    assert main(QUICK) == 0
    out = capsys.readouterr().out
    assert (out.count("  ok\n"), "driver" in out, "All 2 cases are right" in out) == (2, True, True)


@pytest.mark.parametrize(
    ("fault", "message"), [("element", "element (3, 4)"), ("frame", "outside the result"), ("driver", "no kernel")]
)
def test_check_finds_a_planted_fault_and_goes_on(monkeypatch, capsys, fault, message):
    call, framed, frames = Plan.__call__, check._Framed, []

    def faulty(self, a, b, out):
        if fault == "driver":
            raise RuntimeError("no kernel")
        call(self, a, b, out=out)
        out.device.wrap(out if fault == "element" else frames[-1]._whole)[(3, 4) if fault == "element" else (0, 0)] = 0

    monkeypatch.setattr(check, "_Framed", lambda *args: frames.append(framed(*args)) or frames[-1])
    monkeypatch.setattr(Plan, "__call__", faulty)
    assert main(QUICK) == 1
    out = capsys.readouterr().out
    assert (out.count(message), "2 of 2 cases FAILED" in out) == (2, True)


@pytest.mark.slow
def test_check_runs_every_case(capsys):
    assert main(["check", "--dtypes", "uint8"]) == 0
    assert capsys.readouterr().out.count("  ok\n") == sum(not case.types for case in check.CASES)


@pytest.mark.parametrize(
    ("spellings", "names"),
    [
        (["f64", "float64", "fp64", "uint64"], ["fp64", "uint64"]),
        pytest.param(list(type_names.SPELLINGS), list(type_names.TYPES), marks=pytest.mark.slow),
    ],
)
def test_check_takes_each_name_of_a_type(capsys, monkeypatch, spellings, names):
    monkeypatch.setattr(check, "CASES", [check.Case("tiny", (5, 9, 7), "rrr")])
    assert main(["check", "--dtypes", *spellings]) == 0
    assert re.findall(r"^(\w+) .* ok$", capsys.readouterr().out, re.M) == names


def test_every_type_has_a_name():
    assert set(type_names.TYPES.values()) == set(xt.base.dtypes.ALL)


@pytest.mark.parametrize("dtype", ["i4", "i8", "u8"])
def test_the_reference_finds_an_error_in_the_last_bit_of_a_wrapped_sum(dtype):
    a, b = random((4, 9), dtype), random((9, 5), dtype, 1)
    reference, product = Reference(a, b), (a.astype(object) @ b.astype(object) % 2**64).astype("u8").astype(dtype)
    assert reference.fault(product) is None
    product[2, 3] ^= 1
    assert "element (2, 3)" in reference.fault(product)


def test_check_honours_emulation(emulate, capsys):
    emulate("dg2")
    assert main(["check", "--dtypes", "fp64", "complex128"]) == 2
    out, err = capsys.readouterr()
    assert ("emulated on the CPU" in out, "dg2 lacks the fp64 feature" in err) == (True, True)


def test_tune_stores_what_later_calls_find(tmp_path, capsys, no_timings, monkeypatch):
    monkeypatch.setattr("xetile.targets.cpu.backend.CpuBackend.neighbours", lambda *_: ())
    (shapes := tmp_path / "shapes.csv").write_text(
        "\ufeffM;N;K;Batch;Order\n\n40;48;56;;\n40;48;56;1;C\n40;48;56;3;F\n"
    )
    assert main(["tune", str(shapes), "--budget", "300"]) == 0
    out, err = capsys.readouterr()
    assert not err  # it is no terminal
    plain, batched = (from_json(json.loads(line.partition(": ")[2])) for line in out.splitlines()[:-1])
    a, b = (xt.asarray(np.ones((3, 56, side), "f4")) for side in (40, 48))
    down = xt.asarray(np.ones((3, 48, 56), "f4")).mT
    for plan, winner in [
        (xt.plan_gemm(a[0].T.copy(order="C"), b[0]), plain),
        (xt.plan_gemm(a.mT, down, tune={"memory_layout_c": "col_major"}), batched),
    ]:
        assert ("from the tuning file" in str(plan), winner.items() <= plan.tune.items()) == (True, True)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [("8,8,8\n8,x,8", [], "line 3: n is 'x'"), ("8,8,8", ["--budget", "-1"], "budget is -1"), (None, [], "shapes.csv")],
)
def test_tune_refuses_before_it_times(tmp_path, capsys, no_timings, rows, options, message):
    if rows:
        (tmp_path / "shapes.csv").write_text(f"m,n,k\n{rows}")
    assert main(["tune", str(tmp_path / "shapes.csv"), *options]) == 2
    assert message in capsys.readouterr().err
    assert not store.path().exists()


def test_compile_needs_no_device(tmp_path):
    done = without_device(*COMPILE, "--tune", '{"prefetch_distance": 2}', "-o", str(tmp_path / "new" / "folder"))
    assert done.returncode == 0, done.stderr
    (file,) = (tmp_path / "new" / "folder").glob("*.spv")
    expected = schedule_for("pvc", "bf16", 4096, 4096, 4096, tune={"prefetch_distance": 2}).launch.spirv()
    assert (file.read_bytes() == expected, expected[:4]) == (True, b"\x03\x02\x23\x07")
    assert re.search(r"^prefetch_distance +2$", done.stdout, re.M)
    assert "Put ocloc" in done.stdout


@pytest.mark.parametrize(
    ("dtype", "batch", "layout_a", "tune"),
    [
        ("bf16", 1, "row_major", {}),
        ("tf32", 3, "col_major", {"memory_layout_c": "col_major"}),
        ("int8", 1, "row_major", {"data_type_c": "fp16"}),
        ("fp32", 1, "row_major", {"data_type_acc": "fp64"}),
    ],
)
def test_compile_schedules_what_gemm_would(emulate, monkeypatch, dtype, batch, layout_a, tune):
    monkeypatch.setattr("xetile.core.Device.prepare", lambda *_: None)
    kind = xt.base.dtypes.as_dtype(dtype.replace("tf32", "fp32"), "dtype")
    a = xt.asarray(np.zeros((batch, 128, 128), kind))
    b = xt.asarray(np.zeros((batch, 128, 192), kind))
    emulate("pvc")
    options = {"tune": tune, "precision": "tf32" if dtype == "tf32" else None}
    real = xt.plan_gemm(a.mT if layout_a == "col_major" else a, b, **options)._schedule
    ours = schedule_for("pvc", dtype, 128, 192, 128, batch=batch, layout_a=layout_a, tune=tune)
    assert (ours.config, ours.launch.arguments) == (real.config, real.launch.arguments)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--tune", "{'wg_tile_k': 32}"], "--tune is not valid JSON"),
        (["--tune", "[1]"], "not a JSON object"),
        (["--tune", '{"sg_tile_shape": [256, 256]}'], "does not fit the registers"),
        (["-m", "0"], "m: 0 is out of range"),
        (["-k", str(2**31)], "beyond the limit"),
        (["--arch", "dg2", "--dtype", "fp64"], "lacks the fp64 feature"),
        (["-o", f"{os.devnull}/folder"], "-o: cannot make the folder"),
    ],
)
def test_compile_refuses(tmp_path, capsys, options, message):
    assert main([*COMPILE, "-o", str(tmp_path / "folder"), *options]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_compile_prints_the_loops_figures(ocloc, tmp_path, capsys):
    assert main([*COMPILE, "-o", str(tmp_path)]) == 0
    out = capsys.readouterr().out
    assert re.search(r"^loop +\d+ instructions", out, re.M)
    assert re.search(r"^loop opcodes .*\d+ dpas", out, re.M)
    assert re.search(r"^loop messages .*\d+ load_block2d", out, re.M)
