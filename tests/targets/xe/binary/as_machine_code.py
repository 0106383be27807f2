"""A plugin of pytest, under which the tests that emulate an Xe GPU run as its machine code.

The file that XETILE_TEST_LAUNCHES names gets a line for each test that had a launch interpreted.
"""

import os

import pytest

GPUS = "pvc", "bmg", "dg2", "mtl"
NEED_THE_LANE_EMULATOR = {
    "test_the_cpu_and_its_emulator_refuse",
    "test_every_real_ufunc",  # Its one kernel has more arguments than a GPU takes.
}


def pytest_collection_modifyitems(items):
    def is_on_xe(item):
        given = item.callspec.params.values() if hasattr(item, "callspec") else ()
        return "ocloc" not in item.fixturenames and any(isinstance(x, str) and x in GPUS for x in given)

    items[:] = [item for item in items if is_on_xe(item) and item.originalname not in NEED_THE_LANE_EMULATOR]


@pytest.fixture(autouse=True)
def _as_machine_code(request, monkeypatch):
    from xetile.runtime.sycl import discovery
    from xetile.targets.interpreter.kernel import Kernel

    machine_for, run = discovery.machine_for, Kernel.run

    def noted(self, *arguments):
        with open(os.environ["XETILE_TEST_LAUNCHES"], "a") as file:
            print(request.node.nodeid, file=file)
        return run(self, *arguments)

    monkeypatch.setattr(discovery, "machine_for", lambda device, x="": machine_for(device, x + ":binary" * (x in GPUS)))
    monkeypatch.setattr(Kernel, "run", noted)
