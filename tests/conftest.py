import os
import shutil
import tempfile
import types
from pathlib import Path

import hypothesis
import pytest

PHASES = hypothesis.Phase.explicit, hypothesis.Phase.generate  # shrinking would compile kernel after kernel
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, phases=PHASES)
hypothesis.settings.load_profile("seeded")


# What `--card` runs. Elsewhere, tests/card is left out.
SHARED = (
    "epilogue",
    "group",
    "linalg",
    "nn",
    "tensor",
    "tile",
    "layout/test_views_on_device.py",
    "interop/test_torch",
)
OTHER_TARGETS = "pvc", "bmg", "dg2", "mtl", "avx512", "cpu, own kernels"
SYCL_ONLY = "test_bad_input.py", "test_gemm_cpu.py", "test_matmul_repeats.py", "test_tensor_kernels_on_xe.py"


def pytest_ignore_collect(collection_path, config):
    name, card = os.path.relpath(collection_path, Path(__file__).parent), config.getoption("--card")
    if not card:
        return name.startswith("card") or None
    return (collection_path.is_file() and (name.endswith(SYCL_ONLY) or not name.startswith((*SHARED, "card")))) or None


def pytest_collection_modifyitems(config, items):
    """On the card, the real target takes the place of "cpu", and the emulated ones are left out."""

    def needs_sycl(item):
        given = item.callspec.params.values() if hasattr(item, "callspec") else ()
        named = any(isinstance(x, str) and x in OTHER_TARGETS for x in given)
        return named or item.get_closest_marker("sycl") or "ocloc" in item.fixturenames

    def is_left_out(item):
        beyond = item.get_closest_marker("sweep") and not config.getoption("--sweep")
        return beyond or (config.getoption("--card") and needs_sycl(item))

    config.hook.pytest_deselected(items=list(filter(is_left_out, items)))
    items[:] = [item for item in items if not is_left_out(item)]


def pytest_addoption(parser):
    parser.addoption(
        "--card", action="store_true", help="run the tests of kernels on an NVIDIA card, with CuPy's arrays"
    )
    parser.addoption(
        "--sweep",
        action="store_true",
        help="also run the cases that only `make sweep` has time for",
    )
    parser.addoption("--in-order", action="store_true", help="make the default SYCL queue an in-order one")


@pytest.fixture(scope="session", autouse=True)
def default_queue(request):
    """With `--in-order`, it is like one of PyTorch's XPU streams."""
    if request.config.getoption("--in-order"):
        import dpctl
        import dpnp

        queue = dpctl.SyclQueue(property="in_order")
        cache = types.SimpleNamespace(get_or_create=lambda _: (queue, False))
        dpctl._sycl_queue_manager._global_device_queue_cache.set(cache)
        assert dpnp.ones(1).sycl_queue.is_in_order


def pytest_configure(config):
    """One empty home for the run, so that no user's cache or tuning file takes part.

    Workers share its compiled kernels, but each has a tuning file of its own. Several runs share theirs too if
    XETILE_TEST_KERNELS names a folder for them. Tests of the cache itself set another home.
    """
    if hasattr(config, "workerinput"):
        shared = Path(os.environ["XETILE_HOME"])
        home = tempfile.mkdtemp(dir=shared)
        Path(home, "kernels").symlink_to(shared / "kernels")
    else:
        home = tempfile.mkdtemp(prefix="xetile-tests-")
        if kept := os.environ.get("XETILE_TEST_KERNELS"):
            Path(kept).mkdir(parents=True, exist_ok=True)
            Path(home, "kernels").symlink_to(Path(kept).resolve())
        else:
            Path(home, "kernels").mkdir()
        config.add_cleanup(lambda: shutil.rmtree(home, ignore_errors=True))
    os.environ["XETILE_HOME"] = home
    os.environ["CL_CONFIG_CPU_O0_VECTORIZATION"] = "1"  # the emulator's builds take far longer than its runs
    os.environ.pop("XETILE_EMULATE", None)
    os.environ.pop("XETILE_DEVICE", None)
    os.environ.update({"XETILE_DEVICE": "cuda"} if config.getoption("--card") else {})


@pytest.fixture
def emulate(monkeypatch):
    """`emulate("pvc")` runs the rest of the test on that target; "cpu" is the real one."""
    return lambda target: monkeypatch.setenv("XETILE_EMULATE", "" if target == "cpu" else target)


@pytest.fixture(autouse=True)
def no_programs():
    """A test may change how calls are planned, which no signature tells."""
    from xetile.core import table

    table.programs.clear()


@pytest.fixture
def launches():
    """`launches()` counts the launches on all queues and cards since the test began, or since it was last called."""
    from xetile.core.device import devices

    before = {device: device.launches for device in devices}

    def count():
        now = {device: device.launches for device in devices}
        total = sum(x - before.get(device, 0) for device, x in now.items())
        before.update(now)
        return total

    return count


@pytest.fixture
def terminal(capsys, monkeypatch):
    """`terminal()` makes the captured error stream pose as one."""
    return lambda: monkeypatch.setattr("sys.stderr.isatty", lambda: True)


@pytest.fixture(scope="session")
def ocloc():
    if shutil.which("ocloc") is None:
        if os.environ.get("XETILE_REQUIRE_OCLOC"):
            pytest.fail("XETILE_REQUIRE_OCLOC is set, but ocloc is not on PATH")
        pytest.skip("Intel's offline compiler, ocloc, is not on PATH; tools/get-ocloc fetches it")
