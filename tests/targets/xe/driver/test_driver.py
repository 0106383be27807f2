"""Every kind of call through Intel's own driver, which builds and launches with no GPU. `make sweep` runs them all."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from xetile.targets.xe import offline

HERE = Path(__file__).parent
ROOT = HERE.parents[3]
DRIVER = ROOT / ".venv/driver"
TARGETS = {
    "pvc": "pvc",
    "bmg": "bmg",
    "lnl": "bmg",
    "ptl": "bmg",
    "nvl-s": "bmg",
    "nvl-p": "bmg",
    "cri": "bmg",
    "dg2": "dg2",
    "arl-h": "dg2",
    "mtl": "mtl",
    "adl": "mtl",
}
COVERING = {
    ("pvc", "level_zero"): "bf16 RR|odd K|^softmax$|gemm_softmax|sparse|boxes|64 causal|run-time|decoding$|^conv2d$",
    ("bmg", "opencl"): "tf32 RR|bool|int16|bf16 odd|attention 128$|descriptors",
    ("lnl", "opencl"): "int4 M=1|dpex|experts$|paged decoding|^rope",
    ("ptl", "opencl"): "layer_norm$",
    ("nvl-s", "opencl"): "bf16 RR",
    ("cri", "level_zero"): "bf16 RR",
    ("dg2", "level_zero"): "bf16 CR|fp64 RR|attention 128$|decoding 8|3 GB",
    ("arl-h", "opencl"): "int8 RR",
    ("mtl", "opencl"): "^conv2d$|bool",
    ("adl", "level_zero"): "attention 64 causal|^conv2d$|einsum fp32|int64|int8 weights|fp32 RR",
}
MANY_FILES = "ptl", "nvl-s", "nvl-p", "cri"  # The compiler chooses among many sizes of their register files.
pytestmark = pytest.mark.slow


def pytest_generate_tests(metafunc):
    if "pattern" in metafunc.fixturenames:
        every = {(device, backend): "" for device in TARGETS for backend in ("level_zero", "opencl")}
        # On Xe3P, the receiver that drops the commands aborts at a kernel with a table of constants.
        every |= {key: "gemm (bf16|int8|fp32|tf32) RR" for key in every if key[0] in ("nvl-p", "cri")}
        cases = every if metafunc.config.getoption("--sweep") else COVERING
        metafunc.parametrize(
            ("device", "backend", "pattern"), [pytest.param(*x, cases[x], id="-".join(x)) for x in cases]
        )


@pytest.fixture
def dry_run(tmp_path):
    if not (DRIVER / "driver-files").exists():
        (pytest.fail if os.environ.get("XETILE_REQUIRE_OCLOC") else pytest.skip)("`make driver` fetches Intel's driver")

    def run(device, backend, *arguments):
        command = [ROOT / "tools/dry-run", DRIVER, device, backend, sys.executable, *arguments]
        environment = os.environ | {"NEO_CACHE_DIR": str(tmp_path / "cache"), "PYTHONPATH": str(ROOT)}
        environment.pop("ONEAPI_DEVICE_SELECTOR", None)
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=3000, check=False)

    return run


def calls(dry_run, device, backend, pattern):
    done = dry_run(device, backend, HERE / "launches.py", pattern)
    assert done.returncode == 0 and "do not work" not in done.stderr, done.stderr
    found, *records = (json.loads(line) for line in done.stdout.splitlines() if line.startswith("{"))
    assert (found["target"], found["fast"]) == (TARGETS[device], device != "adl") and backend in found["driver"]
    assert records
    return records


def faults(launch, device):
    (lanes, planned_lanes), (registers, planned), (local, wanted) = map(
        launch.get, ("lanes", "registers", "local memory")
    )
    checks = {
        "lanes": lanes == planned_lanes,
        "registers": registers == planned or (device in MANY_FILES and planned == 128),
        "local memory": wanted <= local < wanted + 256,
        "work-items": launch["work-items"][0] <= launch["work-items"][1],
        "spill": not launch["spill"],
    }
    return [f"{launch['kernel']}: {name} {launch[name]}" for name, holds in checks.items() if not holds]


def test_each_kernel_is_as_planned(dry_run, device, backend, pattern):
    found = {}
    for record in calls(dry_run, device, backend, pattern):
        if device in ("dg2", "adl") and re.search("fp64|complex128", record["call"]):
            assert re.search("lacks fp64|double-precision", record["error"]) and not record["launches"]
        else:
            assert record["launches"] or record["error"] or "DPAS" in record["call"], record
            found[record["call"]] = record["error"] or [x for y in record["launches"] for x in faults(y, device)]
    assert not {name: fault for name, fault in found.items() if fault}


def test_only_kernels_that_need_them_take_256_registers(dry_run):
    registers = {
        x["call"]: x["launches"][0]["registers"][0] for x in calls(dry_run, "pvc", "opencl", "^softmax$|bf16 RR")
    }
    assert registers == {"gemm bf16 RR": 256, "softmax": 128}


@pytest.mark.usefixtures("ocloc")
@pytest.mark.parametrize(("device", "name"), [("dg2", "dg2"), ("mtl", "mtl"), ("adl", "adl-p")])
def test_far_memory_is_reached_by_64_bit_addresses(dry_run, tmp_path, device, name):
    def stores(launch):
        """Whether each store to global memory has such an address."""
        folder = tmp_path / Path(launch["binary"]).stem
        subprocess.run(["ocloc", "disasm", "-file", launch["binary"], "-device", name, "-dump", folder], check=True)
        parts = ((folder / part).read_text() for part in (".ze_info", ".text.xetile_kernel.asm"))
        sent = (x for x in offline.parse_report("xetile_kernel", *parts).instructions if x.opcode == "send")
        stored = (x for x in sent if re.search("store.ugm|write", x.message) and "scratch" not in x.message)
        return {"a64" in x.message for x in stored if not re.search(r"FE\b", x.operands)}

    sparse, large = (x["launches"] for x in calls(dry_run, device, "level_zero", "sparse|3 GB"))
    assert (stores(sparse[0]), stores(large[0]), stores(large[-1])) == ({True}, {False}, {True})
    binary = Path(sparse[0]["binary"]).read_bytes()
    assert re.search(rb"indirect_stateless_count: +[1-9]", binary)  # so the driver makes all blocks resident


@pytest.mark.parametrize("backend", ["level_zero", "opencl"])
def test_the_setting_that_a_refused_allocation_names_lifts_the_limit(dry_run, monkeypatch, backend):
    script = "import xetile as xt; xt.empty(4300 << 20, 'u1')"
    found = re.search(
        r"MemoryError: .* limits one allocation to 4 GiB.* with (.*)", dry_run("dg2", backend, "-c", script).stderr
    )
    for setting in found[1].split():
        monkeypatch.setenv(*setting.split("="))
    assert dry_run("dg2", backend, "-c", script).returncode == 0


def test_the_report_of_a_dry_run_has_its_device_and_no_speed(dry_run, tmp_path):
    done = dry_run("bmg", "opencl", "-m", "xetile", "report", "--quick", "-o", tmp_path / "report.txt")
    text = (tmp_path / "report.txt").read_text()
    assert done.returncode == 1 and "0xe20b" in text and "were not measured" in text and "GFLOP" not in text
