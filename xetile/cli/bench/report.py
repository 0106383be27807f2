"""Results as a table and as JSON."""

import os
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import xetile
from xetile.cli.bench.results import LAUNCH_BOUND, Result
from xetile.runtime.adoption import default_device

ISA_VARIABLE = "ONEDNN_MAX_CPU_ISA"
OPENBLAS_VARIABLES = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")


@dataclass(frozen=True)
class Machine:
    device: str
    compute_units: int
    amd: bool  # the device is an AMD processor
    amx: bool
    versions: dict[str, str]
    environment: dict[str, str]


def describe_machine() -> Machine:
    device, cpuinfo = default_device(), Path("/proc/cpuinfo")
    cpu = cpuinfo.read_text() if cpuinfo.exists() else ""
    names = ("dpnp", "dpctl", "numpy", "torch")
    versions = {"xetile": xetile.__version__} | {
        name: found.version for name in names for found in metadata.distributions(name=name)
    }
    environment = {name: os.environ[name] for name in (ISA_VARIABLE, *OPENBLAS_VARIABLES) if os.environ.get(name)}
    units = device.queue.sycl_device.max_compute_units if hasattr(device, "queue") else device.machine.cores
    amd = device.machine.target.is_cpu and "AuthenticAMD" in cpu
    return Machine(device.name, units, amd, "amx_tile" in cpu, versions, environment)


def by_dtype(results: Sequence[Result]) -> dict[str, list[Result]]:
    return {dtype: [r for r in results if r.dtype == dtype] for dtype in dict.fromkeys(r.dtype for r in results)}


def peer_names(results: Sequence[Result]) -> list[str]:
    return list(dict.fromkeys(name for result in results for name in result.peers))


def summarise(results: Sequence[Result], peer: str = "best") -> dict[str, float] | None:
    """The geometric mean and the worst of the ratios to `peer`, and how many cases they cover."""
    ratios = [ratio for result in results if not result.launch_bound and (ratio := result.ratio(peer))]
    return (
        {"geomean": statistics.geometric_mean(ratios), "worst": min(ratios), "cases": len(ratios)} if ratios else None
    )


def notes(results: Sequence[Result], machine: Machine) -> list[str]:
    """What a reader must know about one type's figures."""
    timings = [(name, timing) for result in results for name, timing in result.peers.items()]
    engines = Counter((name, timing.engine) for name, timing in timings)
    skips = Counter(item for result in results for item in result.skipped.items())
    lines = [f"{name}: {engine}, in {count} of {len(results)} cases." for (name, engine), count in engines.items()]
    lines += [f"{name}: skipped in {count} of {len(results)} cases: {why}." for (name, why), count in skips.items()]
    if not timings and not skips:
        lines.append("No chosen peer has this type. PyTorch, in the 'peers' extra, has bf16, f16 and int8.")
    if any(result.launch_bound for result in results):
        lines.append(f"* The best peer takes under {LAUNCH_BOUND * 1e6:.0f} µs: left out of the mean and the worst.")
    if any(result.by_events for result in results):
        lines.append(
            "Times are the card's own, by events and with a cold cache; the host's time for a call is left out."
        )
    if any(timing.once for _, timing in timings):
        lines.append("~ Very slow, so timed once.")
    for name, fault in {name: timing.fault for name, timing in reversed(timings) if timing.fault}.items():
        lines.append(f"! {name} is inexact ({fault}), but may still count as the best peer.")
    if machine.amd and "dpnp" in peer_names(results):
        lines.append("† oneMKL, which is behind dpnp.matmul, is slow on AMD processors: this ratio flatters xetile.")
    if "numpy" in peer_names(results):
        forced = [name for name in OPENBLAS_VARIABLES if name in machine.environment]
        lines += [f"{name}={machine.environment[name]} may slow NumPy: unset it for this command." for name in forced]
    if any("oneDNN through" in engine for _, engine in engines):
        if ISA_VARIABLE in machine.environment:
            lines.append(f"oneDNN is held to {ISA_VARIABLE}={machine.environment[ISA_VARIABLE]}.")
        elif machine.amx:
            lines.append("oneDNN may use AMX, which xetile does not: run again with --onednn-isa AVX512_CORE_BF16.")
    return lines


def _section(results: Sequence[Result], machine: Machine) -> list[str]:
    first, peers = results[0], peer_names(results)
    against = [name for name in ("dpnp", "qlinear") if name in peers] + ["best"] * bool(peers)

    def ratio(value: float | None, flattered: bool) -> str:
        return "- " if value is None else f"{value:.2f}{'†' if flattered and machine.amd else ' '}"

    def speed(result: Result, peer: str) -> str:
        if timing := result.peers.get(peer):
            return f"{'~' * timing.once}{'!' * bool(timing.fault)}{result.gflops(peer):.1f}"
        return "-"

    unit = first.unit
    rows = [["case", "ms", unit, "of peak", *peers, *(f"vs {name} " for name in against)]]
    for r in results:
        share, limit = max((r.compute_share, "fma"), (r.bandwidth_share, "mem"))
        rows.append(
            [r.case.name + " *" * r.launch_bound, f"{r.seconds * 1e3:.3f}", f"{r.gflops():.1f}", f"{share:.0%} {limit}"]
            + [speed(r, name) for name in peers]
            + [ratio(r.ratio(name), (r.best_peer if name == "best" else name) == "dpnp") for name in against]
        )
    summaries = {name: summarise(results, name) for name in against}
    if any(summaries.values()):
        dpnp_best = any(r.best_peer == "dpnp" and not r.launch_bound for r in results)
        flattered = {"dpnp": True, "best": dpnp_best}
        for label, key in (("geometric mean", "geomean"), ("worst", "worst")):
            cells = [ratio(s[key] if s else None, flattered.get(name, False)) for name, s in summaries.items()]
            rows.append([label, *[""] * (3 + len(peers)), *cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in rows]
    title = (
        f"{first.dtype}, target {first.target}. Measured peaks: {first.peak / 1e9:.0f} {unit} (fma), "
        f"{first.bandwidth / 1e9:.1f} GB/s copied (mem). Peers are in {unit}; over 1, xetile is faster."
    )
    return ["", title, *lines, *notes(results, machine)]


def table(results: Sequence[Result], machine: Machine) -> str:
    sections = (line for group in by_dtype(results).values() for line in _section(group, machine))
    return "\n".join([f"Device: {machine.device}, {machine.compute_units} compute units", *sections])


def as_json(results: Sequence[Result], machine: Machine) -> dict[str, Any]:
    def row(result: Result) -> dict[str, Any]:
        derived = ("compute_share", "bandwidth_share", "best_peer", "launch_bound")
        peers = {
            name: asdict(timing) | {"gflops": result.gflops(name), "ratio": result.ratio(name)}
            for name, timing in result.peers.items()
        }
        figures = {"gflops": result.gflops(), "ratio": result.ratio(), "peers": peers}
        return asdict(result) | {name: getattr(result, name) for name in derived} | figures

    groups = by_dtype(results)
    return {
        "machine": asdict(machine),
        "results": [row(result) for result in results],
        "summary": {
            dtype: {name: summarise(group, name) for name in (*peer_names(group), "best")}
            for dtype, group in groups.items()
        },
        "notes": {dtype: notes(group, machine) for dtype, group in groups.items()},
    }
