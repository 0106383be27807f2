"""The benchmark's suite: that it covers the public operations, and that its cases run and are checked."""

import inspect
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import xetile as xt
from xetile.cli import bench
from xetile.cli.bench import contenders, limits, timing
from xetile.cli.bench.operations import OPERATIONS, work_of
from xetile.cli.bench.work import Input
from xetile.cli.main import main
from xetile.cli.type_names import TYPES

JOBS = bench.suite(0)
# These launch no kernel of their own, or only move bytes to the host or to a file.
UNTIMED = {
    "asnumpy", "benchmark", "compiling_for", "counting_traffic", "empty", "load_weights", "save_weights",
    "tensor.estimate_workspace_size", "distributed.local_queue", "distributed.scatter", "torch.load", "torch.summary",
}  # fmt: skip


def functions_of(module, prefix=""):
    members = {name: getattr(module, name) for name in module.__all__}
    return {prefix + name for name, x in members.items() if callable(x) and not inspect.isclass(x)}


def test_every_public_operation_has_a_case():
    from tools.api_pages import public_names

    public = functions_of(xt) | {"tile.kernel", "group.gemm", "dpex.call_kernel"}
    for room in "nn", "epilogue", "tensor":
        public |= functions_of(getattr(xt, room), f"{room}.")
    public |= {f"tensor.{name}" for name, x in vars(xt.tensor.Plan).items() if inspect.isfunction(x) and name[0] != "_"}
    for room in "torch", "distributed":  # Importing these needs an extra.
        public |= {f"{room}.{name}" for name in public_names(f"xetile.{room}") if name.islower()}

    covered = {job.operation for job in JOBS} | {job.operation.rpartition(".")[0] for job in JOBS}
    covered |= {f"epilogue.{name}" for job in JOBS for name in job.arguments.get("epilogue", ())}
    ranks = (Path(__file__).parents[2] / "bench/ranks.py").read_text()
    covered |= {f"distributed.{name}" for name in public_names("xetile.distributed") if f'"{name}"' in ranks}
    assert public - covered == UNTIMED
    assert {job.operation for job in JOBS} == set(OPERATIONS)


def test_every_type_and_interface_has_cases():
    assert {job.dtype for job in JOBS if job.operation == "gemm"} == set(TYPES)
    assert {job.interface for job in JOBS} == set(contenders.INTERFACES)
    for operation in functions_of(xt.nn, "nn."):
        own = [job for job in JOBS if job.operation == operation]
        assert {job.dtype for job in own} >= {"fp16", "bf16", "fp32", "fp64"}, operation
        assert {job.interface for job in own} >= {"device", "numpy", "torch", "cupy"}, operation


def test_every_case_can_be_described_and_has_a_name_of_its_own():
    assert all(work_of(job).peers for job in JOBS)
    names = [(job.group, str(job), job.dtype, job.interface) for job in JOBS]
    assert len(set(names)) == len(names)


def test_the_seed_decides_the_random_cases_and_no_others():
    assert bench.suite(0) == JOBS
    assert {one.group for one, other in zip(JOBS, bench.suite(1), strict=True) if one != other} == {"random"}


def test_a_large_input_repeats_no_row():
    x = Input((4096, 2048), np.dtype("f4")).draw(np.random.default_rng(0))
    assert len(np.unique(x[:, :4], axis=0)) == len(x)


def tiny(operation, interface="device"):
    return next(x for x in JOBS if (x.operation, x.interface, x.clock) == (operation, interface, "host"))


def test_a_wrong_result_costs_only_its_case(monkeypatch, capsys, tmp_path):
    softmax = xt.nn.softmax
    monkeypatch.setattr(xt.nn, "softmax", lambda x, axis: softmax(x, axis) * 1.001)
    chosen = "--operations", "nn.softmax", "matmul", "--dtypes", "f32", "--interfaces", "numpy", "--peers", "numpy"
    assert main(["bench", "--groups", "host", *chosen, "--repeats", "1", "--json", str(tmp_path / "r.json")]) == 2
    whole = json.loads((tmp_path / "r.json").read_text())
    assert [row["case"]["operation"] for row in whole["results"]] == ["matmul"]
    assert "wrong fp32 result" in whole["failures"][0] and "FAILED: nn.softmax" in capsys.readouterr().err


def test_only_our_turns_are_patched(monkeypatch):
    import dpnp

    own, seen = dpnp.matmul, set()

    def matmul(xp, a, b):
        seen.add(xp is dpnp and xp.matmul is own)
        return xp.matmul(a, b)

    monkeypatch.setattr("xetile.cli.bench.operations.tensors.matmul", matmul)
    (result,) = bench.measure([tiny("matmul", "patch_dpnp")], repeats=1, pause=0)
    assert list(result.peers) == ["dpnp"] and seen == {False, True} and dpnp.matmul is own


@pytest.mark.slow
def test_the_limits_move_as_many_bytes_as_the_case(monkeypatch):
    device, calls = contenders.Bench(), []
    monkeypatch.setattr(device, "clock", lambda call, _: calls.append(call) or (lambda: call() is None or 1))
    clocks = limits.clocks(device, "fp32", 0, 20_000_000)
    x, sums, _ = calls[0].args[-3:]
    assert x.nbytes * clocks["read"]() == pytest.approx(20e6) and x.nbytes == pytest.approx(20e6, rel=0.01)
    assert xt.asnumpy(sums)[: len(x) // 4].sum() == x.size


@pytest.mark.slow
def test_an_intel_gpu_is_timed_by_events_and_on_the_host(monkeypatch):
    """The CPU device stands in for the GPU."""
    import dpctl

    def pose(self, original=contenders.Bench.__init__):
        original(self)
        self.kind, self._queue = "xe", queue
        self._place, self._eviction = {"sycl_queue": queue}, xt.empty(64, sycl_queue=queue)

    queue = dpctl.SyclQueue(property="enable_profiling")
    monkeypatch.setattr(contenders.Bench, "__init__", pose)
    (result,) = bench.measure([replace(tiny("gemm"), clock="device")], peers=["dpnp"], repeats=1)
    theirs = result.peers["dpnp"]
    assert min(result.seconds, result.host_seconds, theirs.seconds, theirs.host_seconds) > 0 and theirs.fault is None


@pytest.mark.slow
def test_each_tiny_case_runs_and_agrees_with_numpy_and_pytorch(monkeypatch):
    monkeypatch.setattr("xetile.cli.bench.runner.take_turn", lambda clock, *_, **__: timing.timed(clock))
    jobs = [job for job in bench.suited(JOBS) if job.clock == "host" and job.dtype == "fp32"]
    jobs = {job.operation: job for job in jobs if job.interface in ("torch", "dpnp")}
    peers = ["numpy", *["torch"] * contenders.Bench().has("torch")]
    results = bench.measure(jobs.values(), peers=peers, repeats=1)
    assert len(results) > 30
    assert not [(str(x.case), x.skipped) for x in results if x.skipped or any(y.fault for y in x.peers.values())]
