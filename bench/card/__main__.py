"""Every speed target on an NVIDIA card: `python bench/card [SECTION ...] [--cases PART OF A NAME ...]`.

It needs PyTorch, and neither dpnp nor an installed xetile. The section "llama" also needs CuPy and transformers.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
from pathlib import Path

sys.path[1:1] = [str(Path(__file__).parents[2]), str(Path(__file__).parents[2] / "examples")]

import torch  # noqa: E402
from sections import SECTIONS, build  # noqa: E402


def measure(section, names: list[str]) -> bool:
    """Whether a target is missed."""
    print(f"\n{section.title}\n{'case':44}{'xetile µs':>11}{'peer µs':>11}{'ratio':>7}")
    ratios, cases = [], section.cases()
    for name in names:
        if (race := cases[name]()) is None:
            print(f"{name:44} the peer cannot do it")
            continue
        if not race.is_right(race.ours()):
            raise RuntimeError(f"the result for {name} is wrong")
        ours, (theirs, peer) = race.run()
        ratios.append(theirs / ours)
        print(f"{name:44}{ours * 1e6:11.1f}{theirs * 1e6:11.1f}{ratios[-1]:7.2f}  {peer} {race.note(ours)}", flush=True)
    figures = ("geometric mean", statistics.geometric_mean(ratios), section.mean), ("worst", min(ratios), section.worst)
    for what, value, least in figures:
        verdict = f"; at least {least}: {'met' if value >= least else 'MISSED'}" if least else ""
        print(f"The {what} of {len(ratios)}: {value:.3f}{verdict}")
    return any(value < least for _, value, least in figures)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"all by default: {', '.join(SECTIONS)}")
    parser.add_argument("--cases", nargs="+", default=[""])
    args = parser.parse_args()
    if unknown := [name for name in args.sections if name not in SECTIONS]:
        parser.error(f"{unknown[0]!r} is not a section; use some of {', '.join(SECTIONS)}")
    chosen = {
        x: [y for y in SECTIONS[x].cases() if any(part in y for part in args.cases)]
        for x in SECTIONS
        if x in (args.sections or SECTIONS)
    }
    with multiprocessing.get_context("spawn").Pool(min(12, os.cpu_count())) as pool:
        pool.starmap(build, [(x, name) for x, names in chosen.items() for name in names if SECTIONS[x].built_ahead], 1)
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    return int(sum(measure(SECTIONS[x], names) for x, names in chosen.items() if names) > 0)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["XETILE_HOME"]:  # so that no tuning file is read or left
        sys.exit(main())
