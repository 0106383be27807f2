"""Results as a bar chart, one panel for each type."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from xetile.cli.bench.contenders import OURS, PEERS
from xetile.cli.bench.report import Machine, by_dtype, peer_names
from xetile.cli.bench.results import Result

COLOURS = {name: f"C{index}" for index, name in enumerate(dict.fromkeys([OURS, *(peer.name for peer in PEERS)]))}


def require_plottable(path: Path) -> None:
    if not find_spec("matplotlib"):
        raise RuntimeError("--plot needs matplotlib, which is not installed; run pip install matplotlib")
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--plot: {path} names no known format; end it in .png, .svg or .pdf")


def _label(name: str, results: Sequence[Result], machine: Machine) -> str:
    timings = [result.peers[name] for result in results if name in result.peers]
    facts = list(dict.fromkeys(timing.engine for timing in timings))
    facts += ["inexact"] * any(timing.fault for timing in timings)
    facts += ["oneMKL is slow on AMD"] * (name == "dpnp" and machine.amd)
    return f"{name}: {'; '.join(facts)}"


def plot(results: Sequence[Result], machine: Machine, path: str | Path) -> None:
    require_plottable(Path(path))
    if not results:
        raise ValueError("results: there is nothing to plot; measure at least one case")
    import matplotlib
    from matplotlib.figure import Figure

    groups = by_dtype(results)
    heights = [1.8 + 0.45 * len(group) for group in groups.values()]
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none"}):
        figure = Figure(figsize=(11, sum(heights)), layout="constrained")
        panels = figure.subplots(len(groups), squeeze=False, height_ratios=heights)[:, 0]
        for axes, (dtype, group) in zip(panels, groups.items(), strict=True):
            names = [None, *peer_names(group)]
            thickness = 0.8 / len(names)
            for slot, name in enumerate(names):
                bars = {row: r.gflops(name) for row, r in enumerate(group) if name is None or name in r.peers}
                places = [row - 0.4 + (slot + 0.5) * thickness for row in bars]
                label = _label(name, group, machine) if name else OURS
                axes.barh(places, list(bars.values()), thickness, label=label, color=COLOURS.get(name or OURS))
            axes.axvline(group[0].peak / 1e9, color="grey", linestyle="--", label="measured peak")
            axes.set_yticks(range(len(group)), [result.case.name for result in group])
            axes.invert_yaxis()
            axes.set_xlabel(group[0].unit)
            axes.set_title(f"{dtype} on {machine.device}, target {group[0].target}")
            axes.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize="small", frameon=False)
        figure.savefig(path, dpi=120)
