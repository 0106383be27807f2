"""The command line of `xetile bench`."""

import argparse
import json
import os
import sys
from pathlib import Path

from xetile.cli.bench.cases import DTYPES, select
from xetile.cli.bench.contenders import LIBRARIES
from xetile.cli.bench.plot import plot, require_plottable
from xetile.cli.bench.report import ISA_VARIABLE, as_json, describe_machine, table
from xetile.cli.bench.runner import measure
from xetile.cli.type_names import HELP

ISAS = ("AVX2", "AVX2_VNNI", "AVX512_CORE", "AVX512_CORE_VNNI", "AVX512_CORE_BF16")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    shapes = "quick (the default), all (up to 4 GB and 300 GFLOP), a part of a workload's name, or MxNxK"
    add("--shapes", nargs="+", default=["quick"], metavar="SHAPE", help=shapes)
    add("--dtypes", nargs="+", default=["f32"], choices=DTYPES, metavar="TYPE", help=f"{HELP} (default: f32)")
    add("--peers", nargs="*", choices=LIBRARIES, help="libraries to race (default: those installed that suit the type)")
    add("--repeats", type=int, default=3, metavar="N", help="turns for each contender (default: 3)")
    add("--onednn-isa", choices=ISAS, metavar="ISA", help=f"hold oneDNN to one of {', '.join(ISAS)}, so without AMX")
    add("--json", type=Path, metavar="FILE", help="also write the results as JSON")
    add("--plot", type=Path, metavar="FILE", help="also draw them, as .png, .svg or .pdf (needs matplotlib)")
    add("--list", action="store_true", help="print the chosen shapes and time nothing")


def require_writable(path: Path, option: str) -> None:
    """Fail before the run, not after it, and leave the file as it was."""
    existed = os.path.lexists(path)
    try:
        path.open("ab").close()
    except OSError as error:
        raise OSError(f"{option}: cannot write {path} ({error.strerror}); choose another path") from None
    if not existed:
        path.unlink()


def run(args: argparse.Namespace) -> int:
    cases = select(*args.shapes)
    if args.list:
        for case in cases:
            print(f"{case.name:44} {case.batch:5} × {case.m}x{case.n}x{case.k}, {case.operations / 1e9:.3g} GFLOP")
        return 0
    if args.json:
        require_writable(args.json, "--json")
    if args.plot:
        require_plottable(args.plot)
        require_writable(args.plot, "--plot")
    if args.onednn_isa and os.environ.get(ISA_VARIABLE) != args.onednn_isa:
        if "torch" in sys.modules:
            raise RuntimeError("--onednn-isa: torch is already loaded; run the command in a process of its own")
        os.environ[ISA_VARIABLE] = args.onednn_isa

    results = measure(cases, args.dtypes, args.peers, repeats=args.repeats, progress=True)
    machine = describe_machine()
    print(table(results, machine))
    if args.json:
        args.json.write_text(json.dumps(as_json(results, machine), indent=1) + "\n")
    if args.plot:
        plot(results, machine, args.plot)
    return 0
