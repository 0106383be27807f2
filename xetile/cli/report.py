"""`xetile report`: the checks and a short benchmark, as one file for a bug report. It sends nothing."""

import argparse
import contextlib
import getpass
import platform
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from xetile.cli import check, info
from xetile.cli.bench import contenders
from xetile.cli.bench.cases import Case, operands
from xetile.cli.bench.command import require_writable
from xetile.cli.bench.timing import race, timed
from xetile.cli.isolation import StepError, Worker
from xetile.cli.type_names import TYPES, needs_fp64
from xetile.linalg import engine_trial
from xetile.linalg.autotune.reference import Reference
from xetile.linalg.plan import plan_gemm
from xetile.runtime.devices import default_device, survey

_SIZES = (1024, 1024, 1024), (2048, 2048, 2048), (512, 4096, 1024), (8, 4096, 4096), (1000, 1001, 1003)
_DAY = 86_400
_TIMED = "fp32", "fp16", "bf16"


def _device() -> dict[str, Any]:
    device = default_device()
    with warnings.catch_warnings(record=True) as caught:  # of a fast path that failed its known answer
        warnings.simplefilter("always")
        facts = info.hardware(device.facts(), device.machine) | ({"warning": caught[-1].message} if caught else {})
    return {
        "facts": facts,
        "fp64": device.machine.target.fp64,
        "timed": device.has_real_times,
        "engine": device.machine.target.xmx,
    }


def _unusable() -> list[Any]:
    return [facts for facts, machine in survey() if machine is None]


def _check(case: int, name: str) -> str | None:
    return check.fault_of(check.CASES[case], name, default_device())


def _speed(sizes: list[int], name: str) -> str:
    """Ours, the cost model's guess, and the vendor's library where that has the type."""
    m, n, k = sizes
    a, b = operands(case := Case("report", m=m, n=n, k=k), TYPES[name])
    x, y, card = contenders.to_device(a), contenders.to_device(b), contenders.on_card()
    ours, guess = contenders.ours(x, y), plan_gemm(x, y)._schedule.config.seconds
    if fault := Reference(a, b).fault(ours.first_call()[0]):
        raise RuntimeError(fault)
    peer, vendor = (contenders.CARD_PEERS[0], "cuBLAS") if card else (contenders.PEERS[0], "oneMKL")
    calls, theirs = {"ours": ours.call}, "none of this type"
    try:
        if peer.takes(name):
            (product := peer.prepare(a, b)).first_call()
            calls[vendor] = product.call
    except Exception as error:  # the vendor's library has a device check of its own
        theirs = f"failed ({type(error).__name__})"
    seconds = race(calls, 3, long=0.5, timer=default_device().seconds if card else timed)

    def figures(time: float) -> str:
        return f"{time * 1e3:9.3f} ms {case.operations / time / 1e9:9.1f} GFLOP/s"

    theirs = figures(seconds[vendor]) if vendor in seconds else theirs
    return f"xetile {figures(seconds['ours'])}   model's guess {guess * 1e3:9.3f} ms   {vendor} {theirs}"


def _splitting(name: str) -> str:
    """The trial's two findings, made anew."""
    device, dtype = default_device(), TYPES[name]
    error = engine_trial.inaccuracy(device, dtype) or "the error is within twice the native one"
    return f"{engine_trial.gain(device, dtype):.2f} times the native speed; {error}"


def anonymous(text: str) -> str:
    """Without paths, and without the user's and the machine's names, which a driver's message may hold."""
    text = re.sub(r"""(?<=['"])[~.]*/[^'"\n]*|(?<![\w)])[~.]*/[^\s'",)]+""", "<path>", text)
    with contextlib.suppress(KeyError, OSError):
        text = re.sub(rf"(?<![\w-]){re.escape(getpass.getuser())}(?![\w-])", "<user>", text)
    return re.sub(rf"(?<![\w-]){re.escape(platform.node() or '<host>')}(?![\w-])", "<host>", text)


class _Report:
    def __init__(self, worker: Worker) -> None:
        self._worker, self.failures = worker, 0

    def _step(self, function: Any, *arguments: Any) -> tuple[Any, str]:
        """Its result, and what to write if it has none."""
        try:
            return self._worker.call(f"{__name__}:{function.__name__}", *arguments), ""
        except StepError as failure:
            self.failures += 1
            return None, f"FAILED: {anonymous(str(failure))}"

    def lines(self, quick: bool) -> Iterator[str]:
        yield from info.lines({name: x for name, x in info.software().items() if name != "XETILE_HOME"})
        device, failure = self._step(_device)
        device = device or {"facts": {"device": failure}, "fp64": False, "timed": False}
        for facts in device["facts"], *(self._step(_unusable)[0] or ()):
            yield from ("", *info.lines(facts | {x: anonymous(facts[x]) for x in facts.keys() & {"warning"}}))
        yield "\nChecks"
        for name in (x for x in (check.QUICK_TYPES if quick else TYPES) if device["fp64"] or not needs_fp64(x)):
            for number, case in ((number, x) for number, x in enumerate(check.CASES) if x.serves(name, quick)):
                fault, failure = self._step(_check, number, name)
                self.failures += bool(fault)
                yield check.label(case, name) + (failure or (f"FAILED: {fault}" if fault else "ok"))
        yield "\nSpeeds" + ("" if device["timed"] else " were not measured: no real device ran the kernels")
        for name in _TIMED[: 1 if quick else None] if device["timed"] else ():
            for sizes in _SIZES[:: 3 if quick else 1]:
                figures, failure = self._step(_speed, sizes, name)
                yield f"{name:6}{'x'.join(map(str, sizes)):16}{failure or figures}"
        if device["timed"] and device["engine"] and not quick:
            yield "\nSplit products"
            for name in ("fp32", "fp64")[: 1 + device["fp64"]]:
                findings, failure = self._step(_splitting, name)
                yield f"{name:6}{failure or findings}"
        yield f"\n{self.failures} steps FAILED" if self.failures else "\nAll steps succeeded"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-o", "--output", type=Path, required=True, metavar="FILE", help="the text file to write")
    add("--quick", action="store_true", help="only the checks of `xetile check --quick`, and two speeds")
    add("--timeout", type=float, default=120, metavar="S", help="seconds after which a step has hung (default: 120)")


def run(args: argparse.Namespace) -> int:
    if not 0 < args.timeout <= _DAY:
        raise ValueError(f"--timeout is {args.timeout:g}; give a positive number of seconds, up to {_DAY}")
    require_writable(args.output, "-o")
    with contextlib.closing(Worker(args.timeout)) as worker, args.output.open("w", encoding="utf-8") as file:
        report = _Report(worker)
        for line in report.lines(args.quick):
            print(line, file=file, flush=True)  # at once, as a fault of a GPU can take the machine down
            print(line, flush=True)
    print(f"The report is in {args.output}. Nothing was sent.")
    return int(report.failures > 0)
