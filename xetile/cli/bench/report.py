"""Results as tables and as JSON, with the worst ratios first."""

import math
import os
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path

import xetile
from xetile.cli.bench.contenders import Bench
from xetile.cli.bench.results import Result, Timing

ISA_VARIABLE = "ONEDNN_MAX_CPU_ISA"
OPENBLAS_VARIABLES = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")


@dataclass(frozen=True)
class Machine:
    device: str
    compute_units: int
    amd: bool  # The device is an AMD processor.
    amx: bool
    versions: dict[str, str]
    environment: dict[str, str]
    target: str = "cpu"
    kind: str = "cpu"  # Or "xe" or "card"; or "dry run" for a driver with no GPU.


def describe_machine() -> Machine:
    bench, cpuinfo = Bench(), Path("/proc/cpuinfo")
    cpu = cpuinfo.read_text() if cpuinfo.exists() and bench.kind == "cpu" else ""
    names = "dpnp", "dpctl", "numpy", "torch", "triton", "pytblis"
    versions = {"xetile": xetile.__version__} | {
        name: found.version for name in names for found in metadata.distributions(name=name)
    }
    environment = {name: os.environ[name] for name in (ISA_VARIABLE, *OPENBLAS_VARIABLES) if os.environ.get(name)}
    kind = "dry run" if bench.dry_run else bench.kind
    amd, amx = "AuthenticAMD" in cpu, "amx_tile" in cpu
    return Machine(bench.name, bench.cores, amd, amx, versions, environment, bench.target.name, kind)


def worst_first(results: Iterable[Result]) -> list[Result]:
    return sorted(results, key=lambda result: result.ratio() or math.inf)


def grouped(results: Iterable[Result], key: Callable[[Result], str]) -> dict[str, list[Result]]:
    """The group with the worst ratio comes first."""
    groups: dict[str, list[Result]] = {}
    for result in worst_first(results):
        groups.setdefault(key(result), []).append(result)
    return groups


def section_of(result: Result) -> str:
    return f"{result.case.group}: {result.case.operation} {result.dtype}"


def summarise(results: Sequence[Result], peer: str = "best") -> dict[str, float] | None:
    """The geometric mean and the worst of the ratios to `peer`, and how many cases they cover."""
    ratios = list(filter(None, (result.ratio(peer) for result in results)))
    if not ratios:
        return None
    return {"geomean": statistics.geometric_mean(ratios), "worst": min(ratios), "cases": len(ratios)}


def _summaries(results: Sequence[Result]) -> dict[str, dict[str, float]]:
    names = dict.fromkeys(["best", *(name for result in results for name in result.peers)])
    if not any(result.operations for result in results):
        names["copy"] = None
    return {name: summary for name in names if (summary := summarise(results, name))}


def _share(result: Result) -> str:
    share, limit = max((result.compute_share, "fma"), (result.bandwidth_share, "mem"))
    return "?" if share > 1 else f"{share:.0%} {limit}" if share else "-"


def notes(results: Sequence[Result], machine: Machine) -> list[str]:
    """What a reader must know about the figures."""
    timings = [(name, timing) for result in results for name, timing in result.peers.items()]
    engines = Counter((name, timing.engine) for name, timing in timings if timing.engine)
    names = {name for name, _ in timings}
    skips = Counter(name for result in results for name in result.skipped)
    reasons = {name: why for result in results for name, why in result.skipped.items()}
    faults = {name: timing.fault for name, timing in timings if timing.fault}
    lines = [f"{name} used {engine} in {count} of {len(results)} cases." for (name, engine), count in engines.items()]
    lines += [f"{name} was skipped in {count} cases, in one because: {reasons[name]}" for name, count in skips.items()]
    lines += [f"! {name} is inexact ({fault}), but may still count as the best peer." for name, fault in faults.items()]
    has_onednn = any("oneDNN" in engine for _, engine in engines)
    held = machine.environment.get(ISA_VARIABLE)
    conditions = {
        "~ It is very slow, so it was timed once.": any(timing.once for _, timing in timings),
        "( ) A yardstick, which does other work, or the same at another precision.": any(
            timing.yardstick for _, timing in timings
        ),
        "? The case outran the kernel that measures the limit, so its share is not known.": "?" in map(_share, results),
        "No chosen peer has these types. PyTorch is in the 'peers' extra.": not timings and not skips,
        "Times are the GPU's own, by events and with a cold cache, except in the group 'host'.": machine.kind
        in ("xe", "card"),
        "The driver has no GPU: times are the host's alone, and no result was checked.": machine.kind == "dry run",
        "oneMKL, which is behind dpnp, is slow on AMD processors: a ratio to dpnp flatters xetile.": machine.amd
        and "dpnp" in names,
        f"oneDNN is held to {ISA_VARIABLE}={held}.": has_onednn and held,
        "oneDNN may use AMX, which xetile does not: run again with --onednn-isa AVX512_CORE_BF16.": has_onednn
        and machine.amx
        and not held,
    }
    lines += [line for line, applies in conditions.items() if applies]
    forced = [name for name in OPENBLAS_VARIABLES if name in machine.environment and "numpy" in names]
    return lines + [f"{name}={machine.environment[name]} may slow NumPy: unset it for this command." for name in forced]


def _aligned(rows: list[list[str]], numbers: int) -> list[str]:
    """The first columns hold numbers. A column with nothing under its heading is left out."""
    columns = [
        [cell.rjust(width) if place < numbers else cell.ljust(width) for cell in column]
        for place, column in enumerate(zip(*rows, strict=True))
        if any(cell not in ("", "-") for cell in column[1:])
        for width in [max(map(len, column))]
    ]
    return ["  ".join(row).rstrip() for row in zip(*columns, strict=True)]


def _ratio(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}" if value >= 0.1 else f"{value:.2g}"


def _row(result: Result) -> list[str]:
    def microseconds(seconds: float | None) -> str:
        return f"{seconds * 1e6:.1f}" if seconds else "-"

    def peer(name: str) -> str:
        timing = result.peers[name]
        text = f"{'~' * timing.once}{'!' * bool(timing.fault)}{name} {_ratio(result.ratio(name))}"
        return f"({text})" if timing.yardstick else text

    job, theirs = result.case, result.peers.get(result.best_peer or "", Timing(0))
    hosts = [result.host_seconds, theirs.host_seconds] if job.clock != "host" else [None, None]
    return [
        _ratio(result.ratio()),
        *map(microseconds, (result.seconds, theirs.seconds, *hosts)),
        f"{result.gflops():.1f}" if result.operations and job.clock != "host" else "-",
        _share(result),
        job.dtype,
        job.interface,
        str(job),
        ", ".join(map(peer, sorted(result.peers, key=lambda name: name != result.best_peer))),
    ]


def table(results: Sequence[Result], machine: Machine) -> str:
    numbers = ["ratio", "µs", "peer µs", "host µs", "peer host µs", "GFLOP/s", "of peak"]
    cases = [[*numbers, "type", "arrays", "case", "ratio to each peer"], *map(_row, worst_first(results))]
    means = [["worst", "mean", "cases", "group: operation", "mean and worst for each peer"]]
    for name, section in grouped(results, section_of).items():
        summaries = _summaries(section)
        if len(section) > 1 and (best := summaries.pop("best", None)):
            each = (f"{peer} {_ratio(x['geomean'])} and {_ratio(x['worst'])}" for peer, x in summaries.items())
            means.append([_ratio(best["worst"]), _ratio(best["geomean"]), str(best["cases"]), name, ", ".join(each)])
    title = f"{machine.device}, {machine.compute_units} compute units, target {machine.target}"
    legend = "A ratio is xetile's speed over the fastest peer's, so over 1 xetile is faster. A mean is geometric."
    parts = [title, legend], _aligned(cases, len(numbers)), _aligned(means, 3), notes(results, machine)
    return "\n\n".join("\n".join(lines) for lines in parts if lines)


def as_json(results: Sequence[Result], machine: Machine) -> dict[str, object]:
    def row(result: Result) -> dict[str, object]:
        derived = {name: getattr(result, name) for name in ("dtype", "compute_share", "bandwidth_share", "best_peer")}
        peers = {
            name: asdict(timing) | {"gflops": result.gflops(name), "ratio": result.ratio(name)}
            for name, timing in result.peers.items()
        }
        return asdict(result) | derived | {"gflops": result.gflops(), "ratio": result.ratio(), "peers": peers}

    def summaries(key: Callable[[Result], str]) -> dict[str, object]:
        return {name: _summaries(group) for name, group in grouped(results, key).items()}

    return {
        "machine": asdict(machine),
        "results": [row(result) for result in worst_first(results)],
        "summary": summaries(lambda result: result.dtype),
        "operations": summaries(lambda result: result.case.operation),
        "sections": summaries(section_of),
        "notes": notes(results, machine),
    }
