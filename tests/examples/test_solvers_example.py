import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_both_ways_agree_and_are_timed():
    command = [sys.executable, Path(__file__).parents[2] / "examples/solvers.py", "200"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("times as fast") == 2
