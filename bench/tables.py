"""Rewrites a device's table in docs/performance.md from the files that `xetile bench --json` wrote on it.

python bench/tables.py SECTION FILE...

Where several files have the same case, the last one counts. A case that races only against xetile itself is left out.
"""

import argparse
import json
import re
import statistics
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

Result = dict[str, Any]

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
SHORT = 20e-6  # A call that the peer finishes sooner is judged by the difference of the times, not by their ratio.
HEADINGS = "Work", "Peer", "Mean", "Worst", "Cases", "Short calls"
LIBRARIES = {"numpy": "NumPy", "torch": "PyTorch", "inductor": "PyTorch", "triton": "Triton", "cupy": "CuPy"}
TYPES = {"fp32": "float32", "tf32": "float32", "fp64": "float64", "bf16": "bfloat16", "fp16": "float16", "int8": "int8"}


def work_of(result: Result) -> str:
    """The row: an operation, or for plain products a kind of type."""
    operation, dtype, interface = (result["case"][key] for key in ("operation", "dtype", "interface"))
    if interface == "patch_dpnp":
        return "dpnp's calls under `patch_dpnp`"
    if weights := result["case"]["arguments"].get("weights"):
        return f"`gemm` with {weights} weights"
    if operation != "gemm":
        return f"`{operation}`"
    kinds = {"complex": "complex types", "float8": "fp8"}
    others = next((kind for start, kind in kinds.items() if dtype.startswith(start)), "other integers and bool")
    return f"`gemm` in {TYPES.get(dtype, others)}"


def peer_of(results: list[Result]) -> str:
    """The library that was the fastest peer most often."""
    ((name, _),) = Counter(x["best_peer"].split()[0] for x in results).most_common(1)
    return LIBRARIES.get(name, name)


def cells(work: str, results: list[Result]) -> list[str]:
    times = [(x["seconds"], x["peers"][x["best_peer"]]["seconds"]) for x in results]
    ratios = [theirs / ours for ours, theirs in times if theirs >= SHORT]
    delays = [1e6 * (ours - theirs) for ours, theirs in times if theirs < SHORT]
    figures = [f"{f(ratios):.2f}×" if ratios else "" for f in (statistics.geometric_mean, min)]
    short = f"{statistics.median(delays):+.0f} and {max(delays):+.0f} µs" if delays else ""
    return [work, peer_of(results), *figures, str(len(results)), short]


def table(runs: list[dict[str, Any]]) -> str:
    if len(devices := {run["machine"]["device"] for run in runs}) > 1:
        raise SystemExit(f"the files are from {' and '.join(sorted(devices))}; give those of one device")
    if failures := [failure for run in runs for failure in run["failures"]]:
        raise SystemExit(f"a case failed, so mend it and run its group again: {failures[0]}")
    latest = {json.dumps(x["case"], sort_keys=True): x for run in runs for x in run["results"]}
    rows = defaultdict(list)
    for result in latest.values():
        if not (result["best_peer"] or "xetile").startswith("xetile"):
            rows[work_of(result)].append(result)
    order = sorted(rows, key=lambda work: ("patch" not in work, not work.startswith("`gemm`"), work.replace("`", "")))
    lines = [f"| {' | '.join(row)} |" for row in (HEADINGS, *(cells(work, rows[work]) for work in order))]
    return "\n".join([lines[0], "|---" * len(HEADINGS) + "|", *lines[1:], ""])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("section", help="the heading of the device, such as CPU")
    parser.add_argument("files", nargs="+", type=Path)
    args = parser.parse_args()
    before, heading, rest = PAGE.read_text().partition(f"\n## {args.section}\n")
    if not heading:
        parser.error(f"{PAGE.name} has no section {args.section!r}; add one, with an empty table")
    made = table([json.loads(path.read_text()) for path in args.files])
    PAGE.write_text(before + heading + re.sub(r"(?m)(^\|.*\n)+", lambda _: made, rest, count=1))


if __name__ == "__main__":
    main()
