import os
import shutil
import tempfile
from pathlib import Path

import hypothesis
import pytest

PHASES = hypothesis.Phase.explicit, hypothesis.Phase.generate  # shrinking would compile kernel after kernel
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, phases=PHASES)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--sweep", action="store_true", help="run every one of XeTLA's GEMM cases on every emulated target"
    )


def pytest_configure(config):
    """One empty home for the run, so that no user's cache or tuning file takes part.

    Workers share its compiled kernels, but each has a tuning file of its own.
    """
    if hasattr(config, "workerinput"):
        shared = Path(os.environ["XETILE_HOME"])
        home = tempfile.mkdtemp(dir=shared)
        Path(home, "kernels").symlink_to(shared / "kernels")
    else:
        home = tempfile.mkdtemp(prefix="xetile-tests-")
        Path(home, "kernels").mkdir()
        config.add_cleanup(lambda: shutil.rmtree(home, ignore_errors=True))
    os.environ["XETILE_HOME"] = home
    os.environ.pop("XETILE_EMULATE", None)


@pytest.fixture
def emulate(monkeypatch):
    """`emulate("pvc")` runs the rest of the test on that target; "cpu" is the real one."""
    return lambda target: monkeypatch.setenv("XETILE_EMULATE", "" if target == "cpu" else target)


@pytest.fixture(scope="session")
def ocloc():
    if shutil.which("ocloc") is None:
        if os.environ.get("XETILE_REQUIRE_OCLOC"):
            pytest.fail("XETILE_REQUIRE_OCLOC is set, but ocloc is not on PATH")
        pytest.skip("Intel's offline compiler, ocloc, is not on PATH; tools/get-ocloc fetches it")
