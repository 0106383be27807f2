"""Results as a chart of ratios, with the worst at the top."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from xetile.cli.bench.report import Machine, grouped
from xetile.cli.bench.results import Result

_MOST_ROWS = 80  # With more cases, each operation has a row, and each of its cases a dot.


def require_plottable(path: Path) -> None:
    if not find_spec("matplotlib"):
        raise RuntimeError("--plot needs matplotlib, which is not installed; run pip install matplotlib")
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--plot: {path} names no known format; end it in .png, .svg or .pdf")


def plot(results: Sequence[Result], machine: Machine, path: str | Path) -> None:
    require_plottable(Path(path))
    if not results:
        raise ValueError("results: there is nothing to plot; measure at least one case")
    import matplotlib
    from matplotlib.figure import Figure

    def label(result: Result) -> str:
        return f"{result.case}, {result.case.interface}" if len(results) <= _MOST_ROWS else result.case.operation

    rows = {name: place for place, name in enumerate(grouped(results, label))}
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none"}):
        figure = Figure(figsize=(12, 1.8 + 0.22 * len(rows)), layout="constrained")
        axes = figure.subplots()
        for dtype, group in grouped(results, lambda result: result.dtype).items():
            ratios = [result.ratio() or float("nan") for result in group]
            axes.plot(ratios, [rows[label(result)] for result in group], "o", markersize=4, label=dtype)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter(lambda ratio, _: f"{ratio:.3g}×")
        axes.set_yticks(range(len(rows)), rows, fontsize="small")
        axes.set_ylim(len(rows) - 0.5, -0.5)
        axes.grid(alpha=0.3)
        axes.set_xlabel("xetile's speed over the fastest peer's")
        axes.set_title(f"{machine.device}, target {machine.target}")
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize="small", frameon=False)
        figure.savefig(path, dpi=120)
