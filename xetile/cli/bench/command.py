"""The command line of `xetile bench`."""

import argparse
import json
import math
import os
import random
import sys
from pathlib import Path

from xetile.cli.bench.cases import Job, among, select, suite
from xetile.cli.bench.contenders import INTERFACES, LIBRARIES, Bench
from xetile.cli.bench.plot import plot, require_plottable
from xetile.cli.bench.report import ISA_VARIABLE, as_json, describe_machine, table
from xetile.cli.bench.runner import build_ahead, measure, suited
from xetile.cli.bench.timing import PAUSE
from xetile.cli.type_names import DTYPES, HELP, SPELLINGS

ISAS = ("AVX2", "AVX2_VNNI", "AVX512_CORE", "AVX512_CORE_VNNI", "AVX512_CORE_BF16")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    shapes = "quick (the default), all (up to 4 GB and 300 GFLOP), a part of a workload's name, or MxNxK"
    add("--shapes", nargs="+", metavar="SHAPE", help=f"{shapes}; in the suite, a part of a case's name")
    add("--groups", nargs="+", metavar="GROUP", help="run these groups of the suite, or all, instead of plain products")
    add("--operations", nargs="+", metavar="NAME", help="run the suite's cases of these, such as nn.softmax")
    add("--dtypes", nargs="+", choices=DTYPES, metavar="TYPE", help=f"{HELP} (default: f32, or all in the suite)")
    add("--interfaces", nargs="+", choices=INTERFACES, help="only the suite's cases that give xetile such arrays")
    add("--peers", nargs="*", choices=LIBRARIES, help="libraries to race (default: those installed that suit the case)")
    add("--repeats", type=int, default=3, metavar="N", help="turns for each contender (default: 3)")
    add("--pause", type=float, default=PAUSE, metavar="S", help=f"a CPU's rest between libraries (default: {PAUSE})")
    add("--seed", type=int, metavar="N", help="the seed of the group 'random' (default: a new one)")
    add("--budget", type=float, default=math.inf, metavar="S", help="start no case after so many seconds of timing")
    add("--jobs", type=int, default=1, metavar="N", help="first compile the kernels in so many processes")
    add("--onednn-isa", choices=ISAS, metavar="ISA", help=f"hold oneDNN to one of {', '.join(ISAS)}, so without AMX")
    add("--json", type=Path, metavar="FILE", help="also write the results as JSON")
    add("--plot", type=Path, metavar="FILE", help="also draw them, as .png, .svg or .pdf (needs matplotlib)")
    add("--list", action="store_true", help="print the chosen cases and time nothing")


def require_writable(path: Path, option: str) -> None:
    """Fail before the run, not after it, and leave the file as it was."""
    existed = os.path.lexists(path)
    try:
        path.open("ab").close()
    except OSError as error:
        raise OSError(f"{option}: cannot write {path} ({error.strerror}); choose another path") from None
    if not existed:
        path.unlink()


def _from_suite(args: argparse.Namespace, seed: int) -> list[Job]:
    jobs = suite(seed)
    groups = among(args.groups or ["all"], ["all", *(job.group for job in jobs)], "--groups")
    jobs = [job for job in jobs if "all" in groups or job.group in groups]
    if args.operations:
        operations = among(args.operations, (job.operation for job in jobs), "--operations")
        jobs = [job for job in jobs if job.operation in operations]
    if args.dtypes:
        jobs = [job for job in jobs if job.dtype in map(SPELLINGS.get, args.dtypes)]
    jobs = suited(job for job in jobs if any(part in job.name for part in args.shapes or [""]))
    interfaces = list(map(Bench().interface, args.interfaces or INTERFACES))
    jobs = [job for job in jobs if job.interface in interfaces]
    if not jobs:
        raise ValueError("no case of the suite is of that kind and can run here; see --groups all --list")
    return jobs


def run(args: argparse.Namespace) -> int:
    if not args.budget > 0 or args.jobs < 1:
        raise ValueError(f"--budget is {args.budget:g} and --jobs is {args.jobs}; make both positive")
    if not 0 <= args.pause <= 60:
        raise ValueError(f"--pause is {args.pause:g}; use 0 to 60 seconds")
    if args.json:
        require_writable(args.json, "--json")
    if args.plot:
        require_plottable(args.plot)
        require_writable(args.plot, "--plot")
    if args.onednn_isa and os.environ.get(ISA_VARIABLE) != args.onednn_isa:
        if "torch" in sys.modules:
            raise RuntimeError("--onednn-isa: torch is already loaded; run the command in a process of its own")
        os.environ[ISA_VARIABLE] = args.onednn_isa

    seed = random.randrange(1_000_000) if args.seed is None else args.seed
    is_suite = bool(args.groups or args.operations or args.interfaces)
    if is_suite:
        jobs = _from_suite(args, seed)
    else:
        cases = select(*args.shapes or ["quick"])
        jobs = [case.job(dtype) for dtype in dict.fromkeys(args.dtypes or ["f32"]) for case in cases]
    if args.list:
        for job in jobs:
            sizes = "" if is_suite else ": {batch} × {m}x{n}x{k}".format_map(job.arguments)
            print(f"{job.group:14}{job.dtype:14}{job.interface:12}{job}{sizes}")
        return 0

    failures = []

    def record(job: Job, error: Exception) -> None:
        """One failure must not cost the rest of a long run."""
        failures.append(f"{job}, {job.dtype}, {job.interface}: {type(error).__name__}: {error}")
        print(f"FAILED: {failures[-1]}", file=sys.stderr, flush=True)

    if args.jobs > 1:
        build_ahead(jobs, args.peers, args.jobs)
    on_error = record if is_suite else None
    pace = {"repeats": args.repeats, "pause": args.pause, "budget": args.budget}
    results = measure(jobs, (), args.peers, progress=True, on_error=on_error, **pace)
    machine = describe_machine()
    print(table(results, machine))
    if len(results) < len(jobs):
        print(f"Of {len(jobs)} cases, {len(results)} were timed and {len(failures)} failed.")
    if any(job.group == "random" for job in jobs):
        print(f"--seed {seed} draws the same random cases again.")
    if args.json:
        whole = as_json(results, machine) | {"seed": seed, "failures": failures}
        args.json.write_text(json.dumps(whole, indent=1) + "\n")
    if args.plot and results:
        plot(results, machine, args.plot)
    return 2 if failures else 0
