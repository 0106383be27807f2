"""`xetile report`, and `xetile tune --calibrate`."""

import contextlib
import getpass
import json
import re
from unittest import mock

import numpy as np
import pytest

import xetile as xt
from xetile.cli.compile import schedule_for
from xetile.cli.isolation import StepError, Worker
from xetile.cli.main import main
from xetile.cli.report import anonymous
from xetile.core.constants import Constants
from xetile.linalg.autotune import calibration
from xetile.runtime.devices import default_device
from xetile.tuning import store


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("XETILE_HOME", str(tmp_path))
    return tmp_path


def test_a_step_that_crashes_hangs_or_raises_costs_only_itself():
    with contextlib.closing(Worker(60)) as worker:
        for step, seconds, words in (
            (("ctypes:string_at", 0), 60, "crashed .Segm"),
            (("time:sleep", 99), 0.5, "hung"),
            (("math:sqrt", -1), 60, "ValueError"),
        ):
            with mock.patch.object(worker, "_seconds", seconds), pytest.raises(StepError, match=words):
                worker.call(*step)
            assert worker.call("math:sqrt", 4) == 2


@pytest.mark.slow
def test_the_report(home):
    assert main(["report", "--quick", "-o", str(home / "report.txt")]) == 0
    text = (home / "report.txt").read_text()
    assert "driver" in text and text.count(" ok\n") == 6 and str(home) not in text
    assert len(re.findall(r"GFLOP/s +model's guess +[\d.]+ ms +oneMKL +[\d.]+ ms", text)) == 2


def test_steps_that_hang_are_recorded_and_the_rest_still_run(home):
    assert main(["report", "--quick", "--timeout", "0.01", "-o", str(home / "report.txt")]) == 1
    assert (home / "report.txt").read_text().count("FAILED: it hung") == 7


def test_no_path_or_name_is_kept():
    text = anonymous(f"[Errno 2] '/home/a b/x.bin' of {getpass.getuser()}, in /opt/lib.so at 3 GFLOP/s")
    assert text == "[Errno 2] '<path>' of <user>, in <path> at 3 GFLOP/s"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["report", "-o", "/"], "-o: cannot write"),
        (["report", "-o", "x", "--timeout", "nan"], "--timeout is nan"),
        (["tune"], "--calibrate"),
    ],
)
def test_bad_arguments(capsys, arguments, words):
    assert main(arguments) == 2 and words in capsys.readouterr().err


@pytest.mark.parametrize("arch", ["pvc", "sm_90"])
def test_a_fit_finds_the_constants_that_made_the_times(arch):
    plans = [schedule_for(arch, "bf16", *sizes) for sizes in calibration._sizes(1e15)]
    machine = plans[0].machine
    true = Constants(*np.multiply(machine.target.nominal.constants(machine.pace), (0.5, 0.25, 3)))
    samples = [calibration.Sample(x.problem, x.tune, 0) for x in plans]
    samples = [x._replace(seconds=x.guess(machine, true)) for x in samples]
    np.testing.assert_allclose(calibration.fit(samples, machine), true, 1e-3)


@pytest.mark.slow
def test_calibration_replaces_wrong_constants_and_keeps_the_timings(home, capsys):
    identity, x = default_device().machine.identity, xt.asarray(np.ones((700, 700), "f4"))
    store.record(identity, "a problem", timings := [store.Timing({"wg_tile_k": 32}, 1.0)])
    store.record_constants(identity, wrong := Constants(1e18, 1e18, 0))
    assert xt.plan_gemm(x, x)._schedule.config.seconds < 1e-7
    assert main(["tune", "--calibrate"]) == 0 and "fitted" in capsys.readouterr().out
    assert store.constants(identity) != wrong and store.timings(identity, "a problem") == timings
    assert xt.plan_gemm(x, x)._schedule.config.seconds > 1e-5
    assert json.loads(store.path().read_text())["version"] == 1


def test_the_emulator_is_not_calibrated(home, emulate, capsys):
    emulate("pvc")
    assert main(["tune", "--calibrate"]) == 2 and "needs real times" in capsys.readouterr().err


@pytest.mark.parametrize("entry", [{"peak": 0}, {"peak": "1e9"}, {"launch": float("nan")}, {"bandwidth": None}])
def test_constants_that_were_edited_badly_are_named_and_ignored(home, entry):
    constants = {"here": Constants(1e9, 1e9, 0)._asdict() | entry}
    store.path().write_text(json.dumps({"version": 1, "devices": {}, "constants": constants}))
    with pytest.warns(RuntimeWarning, match=f"the constant '{next(iter(entry))}' of 'here'"):
        assert store.constants("here") is None
