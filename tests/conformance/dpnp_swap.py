"""A pytest plugin that runs tests of dpnp's wheel on xetile's products and on `permute`. Run this file to use it."""

import collections
import os
import re
import sys
import tempfile
import zlib

import pytest

PRODUCTS = "(?i)matmul|einsum|dot|inner|matvec|vecmat"
MODULES = {
    "test_product": "TestMatmul|TestTensordot|TestDot|TestInner|TestMatvec|TestMultiDot|TestVdot|TestVecdot|TestVecmat",
    "test_linalg": "TestEinsum",
    "test_manipulation": "TestTranspose",
    "third_party.cupy.math_tests.test_matmul": "",
    "third_party.cupy.linalg_tests.test_einsum": "",
    "third_party.cupy.linalg_tests.test_product": "(?i)dot|inner",
    "third_party.cupy.manipulation_tests.test_transpose": "test_(external_)?transpose",
    "test_sycl_queue": PRODUCTS,
    "test_usm_type": PRODUCTS,
}
EXCLUDED = {
    "TestEinsum::test_output_order": "it demands that order='K' give a result that is neither C- nor F-contiguous",
}
ALL_TYPES = "DPNP_TEST_FLOAT_16", "DPNP_TEST_ALL_INT_TYPES", "DPNP_TEST_COMPLEX_TYPES", "DPNP_TEST_BOOL_TYPES"


def is_of(pattern, item):
    return re.search(pattern, f"{item.path.stem}::{item.nodeid.partition('::')[2]}")


class Swap:
    def __init__(self):
        self.calls = collections.Counter()

    def counted(self, name, function):
        def call(*args, **options):
            self.calls[name] += 1
            return function(*args, **options)

        return call

    def pytest_addoption(self, parser):
        parser.addoption("--one-in", type=int, default=1, help="run a fixed fraction of the tests of the products")

    def pytest_configure(self, config):
        from xetile.interop import patch

        patch.STAND_INS.update({name: self.counted(name, x) for name, x in patch.STAND_INS.items()})
        config.add_cleanup(patch.patch_dpnp().undo)

    @pytest.fixture(autouse=True)
    def transposes_are_copies(self, request, monkeypatch):
        """Only in the tests of transposes: elsewhere dpnp relies on getting a view."""
        import dpnp

        import xetile as xt

        if re.search("(?i)transpose", request.node.parent.name):
            permute = self.counted("permute", xt.permute)
            monkeypatch.setattr(dpnp, "transpose", lambda a, axes=None: permute(a, axes))

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self, config, items):
        def wanted(item):
            name = item.nodeid.partition("::")[2]
            if is_of(PRODUCTS, item) and zlib.crc32(name.encode()) % config.getoption("one_in"):
                return False
            module = ".".join(item.path.with_suffix("").parts)
            return any(module.endswith(f".tests.{x}") and re.search(pattern, name) for x, pattern in MODULES.items())

        items[:] = filter(wanted, items)
        for pattern, reason in EXCLUDED.items():
            for item in (item for item in items if is_of(pattern, item)):
                item.add_marker(pytest.mark.xfail(reason=reason, strict=True))

    def pytest_sessionfinish(self, session):
        if not self.calls:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        from xetile.interop.products import STAND_INS

        for name in *STAND_INS, "permute":
            terminalreporter.write_line(f"xetile's {name} was called {self.calls[name]} times", red=not self.calls)


if __name__ == "__main__":
    for name in ALL_TYPES:
        os.environ.setdefault(name, "1")
    with tempfile.TemporaryDirectory() as folder:  # away from this project's pytest settings
        os.chdir(folder)
        modules = [f"dpnp.tests.{name}" for name in MODULES]
        sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", "--pyargs", *modules, *sys.argv[1:]], [Swap()]))
