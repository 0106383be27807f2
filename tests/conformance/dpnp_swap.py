"""A pytest plugin that runs the matmul tests of dpnp's wheel on xetile's matmul. Run this file to use it."""

import os
import re
import sys
import tempfile

import pytest

MODULES = {
    "test_product": "TestMatmul",
    "third_party.cupy.math_tests.test_matmul": "",
    "test_sycl_queue": "matmul",
    "test_usm_type": "matmul",
}
ALL_TYPES = "DPNP_TEST_FLOAT_16", "DPNP_TEST_ALL_INT_TYPES", "DPNP_TEST_COMPLEX_TYPES", "DPNP_TEST_BOOL_TYPES"


class Swap:
    calls = 0

    def pytest_configure(self, config):
        from xetile.interop import patch

        def counted(*args, matmul=patch.matmul, **options):
            self.calls += 1
            return matmul(*args, **options)

        patch.matmul = counted
        config.add_cleanup(patch.patch_dpnp().undo)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self, items):
        def wanted(item):
            pattern = next(x for name, x in MODULES.items() if name.endswith(item.path.stem))
            return re.search(pattern, item.nodeid.partition("::")[2])

        items[:] = filter(wanted, items)

    def pytest_sessionfinish(self, session):
        if not self.calls:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        terminalreporter.write_line(f"xetile's matmul was called {self.calls} times", red=not self.calls)


if __name__ == "__main__":
    for name in ALL_TYPES:
        os.environ.setdefault(name, "1")
    with tempfile.TemporaryDirectory() as folder:  # away from this project's pytest settings
        os.chdir(folder)
        modules = [f"dpnp.tests.{name}" for name in MODULES]
        sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", "--pyargs", *modules, *sys.argv[1:]], [Swap()]))
