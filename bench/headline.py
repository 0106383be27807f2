"""Draws the README's plot from the first table of the CPU and of the card in docs/performance.md."""

import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
PANELS = {"CPU": "Two cores of an AMD EPYC (Zen 5)", "NVIDIA H200": "One NVIDIA H200"}
ROWS = 14  # Of each table, those with the most cases.


def rows(section: str) -> list[tuple[str, float, float]]:
    """What is compared, the mean and the worst case."""
    text = (DOCS / "performance.md").read_text().partition(f"\n## {section}\n")[2]
    lines = re.search(r"(?m)(^\|.*\n)+", text)[0].replace("`", "").splitlines()
    headings, _, *cells = ([cell.strip() for cell in line.split("|")] for line in lines)
    table = [dict(zip(headings, row, strict=True)) for row in cells]
    table = [x for x in table if x["Worst"]]
    largest = sorted(table, key=lambda x: -int(x["Cases"]))[:ROWS]
    shown = [x for x in table if x in largest]
    names = [x["Work"] for x in shown]
    means, worsts = ([float(x[column].rstrip("×")) for x in shown] for column in ("Mean", "Worst"))
    return list(zip(names, means, worsts, strict=True))


def main() -> None:
    tables = {title: rows(section) for section, title in PANELS.items()}
    figure = Figure(figsize=(10, 1.6 + 0.27 * sum(map(len, tables.values()))), layout="constrained")
    panels = figure.subplots(len(tables), sharex=True, height_ratios=list(map(len, tables.values())))
    for axes, (title, table) in zip(panels, tables.items(), strict=True):
        names, means, worsts = zip(*table, strict=True)
        axes.barh(names, [mean - 1 for mean in means], 0.6, left=1, label="geometric mean")
        axes.plot(worsts, names, "o", color="C1", markersize=4, label="worst case")
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(title=title, xscale="log", ylim=(len(table) - 0.5, -0.5))
    panels[0].legend(loc="upper right", fontsize="small")
    ticks = [0.125, 0.25, 0.5, 1, 2, 4, 8]
    panels[-1].set_xticks(ticks, [f"{x:g}×" for x in ticks])
    panels[-1].set_xticks([], minor=True)
    panels[-1].set_xlabel("xetile's speed over the fastest peer's. No Intel GPU has been measured.")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "xetile"}):
        figure.savefig(DOCS / "headline.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
