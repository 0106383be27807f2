import runpy
from pathlib import Path

import numpy as np
import pytest

import xetile as xt

EXAMPLES = Path(__file__).parents[2] / "examples"
SCRIPTS = sorted(EXAMPLES.glob("xetla/[01]*.py"))


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES / "xetla")


@pytest.mark.slow
@pytest.mark.parametrize("number", range(11))
def test_each_runs_and_checks_its_result(number, capsys):
    runpy.run_path(str(SCRIPTS[number]))
    assert "the largest error" in capsys.readouterr().out


def test_their_check_can_fail():
    check = runpy.run_path(str(EXAMPLES / "xetla/operands.py"))["check"]
    with pytest.raises(SystemExit, match="wrong"):
        check(xt.asarray([1.0, np.nan], "f4"), np.ones(2))


def test_the_tile_gemm():
    runpy.run_path(str(EXAMPLES / "tile_gemm.py"), run_name="__main__")
