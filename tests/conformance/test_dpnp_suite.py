import re
import subprocess
import sys
from pathlib import Path

import pytest


def run_suite(*options):
    command = [sys.executable, Path(__file__).with_name("dpnp_swap.py"), "--tb=short", *options]
    return subprocess.run(command, capture_output=True, text=True, timeout=1800)


@pytest.mark.slow
def test_dpnp_own_tests_pass():
    result = run_suite("--one-in=16")
    assert result.returncode == 0, result.stdout[-5000:] + result.stderr
    assert int(re.search(r"(\d+) passed", result.stdout)[1]) > 500
    assert "called 0 times" not in result.stdout


@pytest.mark.slow
def test_a_run_that_never_reaches_xetile_fails():
    result = run_suite("-k", "test_zero_dim and numpy")
    assert result.returncode == 1 and result.stdout.count("called 0 times") == 10 and "failed" not in result.stdout
