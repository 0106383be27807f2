"""Check, then race, xetile and its peers on each case."""

import contextlib
import functools
import math
import multiprocessing
import os
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec

import numpy as np
from tqdm import tqdm

import xetile as xt
from xetile.base.checks import as_flag
from xetile.cli.bench import contenders
from xetile.cli.bench.cases import MAX_BYTES, MAX_OPERATIONS, Case, Job, among
from xetile.cli.bench.contenders import LIBRARIES, OURS, TINY_GEMM, Bench, Library
from xetile.cli.bench.operations import work_of
from xetile.cli.bench.results import Result, Timing
from xetile.cli.bench.timing import PAUSE, Call, Clock, take_turn
from xetile.cli.bench.work import Array, Host, Input, Judge, Way, Work
from xetile.cli.type_names import DTYPES, SPELLINGS, needs_fp64

# A peer is slow when it takes SLOW times as long as the compute peak would. A slow peer is timed once if a call takes
# over ONCE seconds, and skipped if a probe foretells over SKIP.
SLOW, ONCE, SKIP = 10, 0.5, 4.0
ROTATED_BYTES = 200 << 20  # A graph's calls take turns at so many bytes of arguments, which is four times the cache.
GRAPH_CALLS = 20  # A graph has at least so many.
_TINY = Case("tiny", 16, 16, 16)


def _nbytes(arrays: Iterable[Array]) -> int:
    return sum(getattr(x, "nbytes", 0) for x in arrays)


def _draw(work: Work) -> list[Host]:
    rng = np.random.default_rng(0)
    return [x.draw(rng) if isinstance(x, Input) else x for x in work.inputs]


@dataclass
class _Entrant:
    """A contender whose arguments are in place."""

    way: Way
    library: Library
    module: Array
    arguments: Sequence[Array]

    @property
    def call(self) -> Call:
        return functools.partial(self.way.call, self.module, *self.arguments)

    def within_context(self, clock: Clock) -> Clock:
        def seconds() -> float:
            with self.way.context(self.module):
                return clock()

        return seconds

    def first_call(self) -> tuple[list[Array], float]:
        with self.way.context(self.module):
            start = time.perf_counter()
            result = self.call()
            if self.library.wait:
                self.library.wait()
            seconds = time.perf_counter() - start
        return list(result) if isinstance(result, tuple) else [result], seconds

    def fault(self, results: list[Array], judge: Judge | None) -> str | None:
        if judge is None or self.way.yardstick:
            return None
        return judge([self.way.finish(np.asarray(x) if np.isscalar(x) else xt.asnumpy(x)) for x in results])

    def host_clock(self) -> Clock:
        """The call is not awaited. Its result is released within the time."""
        call = self.call

        def seconds() -> float:
            start = time.perf_counter()
            call()
            return time.perf_counter() - start

        return self.within_context(seconds)


class _Race:
    """One job's inputs, in each library that needs them."""

    def __init__(self, bench: Bench, job: Job) -> None:
        self.bench, self.job, self.work = bench, job, work_of(job)
        self.hosts = _draw(self.work)
        self.is_graph = (job.clock, bench.kind, job.interface) == ("graph", "card", "torch")
        self.placed: dict[str, list[Array]] = {}
        self.ways = {OURS: self.work.ours, **self.work.peers}
        if job.interface == "patch_dpnp":
            self.ways[OURS] = self.work.peers["dpnp"]._replace(context=lambda _: xt.patch_dpnp())
        elif job.clock == "host" and job.operation != "gemm":
            tiny = work_of(_TINY.job(job.dtype))
            operands = [bench.library(job.interface).put(x) for x in _draw(tiny)]
            self.ways[TINY_GEMM] = tiny.ours._replace(prepare=lambda *_: operands, yardstick=True)
        bench.set_precision(job.dtype)

    def peers(self, libraries: Iterable[str] | None) -> Iterator[str]:
        """A patched dpnp meets only dpnp. CuPy is a peer only for its own arrays, unless it is asked for."""
        job = self.job
        if libraries is None:
            libraries = [name for name in LIBRARIES if name != "cupy" or name == job.interface]
        allowed = {*libraries, OURS}
        if job.interface == "patch_dpnp":
            allowed &= {"dpnp"}
        if job.clock == "host":
            allowed -= {"inductor"}
        for name, way in self.ways.items():
            library = name.split()[0]
            if name == OURS or library not in allowed or self.bench.kind not in way.devices:
                continue
            if library == OURS or (
                self.bench.has(library) and self.bench.library(library).computes_in(DTYPES[job.dtype])
            ):
                yield name

    def enter(self, name: str, shared: bool = True) -> _Entrant:
        way, is_ours = self.ways[name], name.startswith(OURS)
        library = self.bench.library(self.job.interface if is_ours else name.split()[0])
        module = xt if is_ours and self.job.interface != "patch_dpnp" else library.module
        owner = LIBRARIES.get(library.name, (OURS, OURS))[1]
        if owner == "numpy" and not is_ours:
            arrays = [x.astype(np.float32) if contenders.is_narrow(x.dtype) else x for x in self.hosts]
        else:
            if owner not in self.placed or not shared:
                self.placed[owner] = [library.put(x) for x in self.hosts]
            arrays = self.placed[owner]
        if library.name == "inductor":
            module.compiler.reset()
            way = way._replace(call=module.compile(way.call, dynamic=False))
        return _Entrant(way, library, module, tuple(way.prepare(module, *arrays)))

    def clock(self, name: str, entrant: _Entrant) -> Clock:
        bench = self.bench
        if bench.kind != "cpu" and (self.job.clock == "host" or bench.dry_run):
            return entrant.host_clock()
        if not self.is_graph:
            return entrant.within_context(bench.clock(entrant.call, entrant.library))
        copies = min(math.ceil(ROTATED_BYTES / _nbytes(entrant.arguments)), 64)
        calls = [entrant.call, *(self.enter(name, shared=False).call for _ in range(copies - 1))]
        calls *= math.ceil(GRAPH_CALLS / copies)
        replay = bench.clock(contenders.as_graph(calls, name.startswith(OURS)), entrant.library)
        return lambda: replay() / len(calls)

    def foretell(self, name: str) -> float:
        """A peer's seconds for a product, scaled up from a corner of it that grows until it can be timed."""
        arguments = self.job.arguments
        for size in 128, 256, 512, 1024:
            corner = {key: min(arguments[key], size) for key in "mnk"}
            corner |= {"batch": min(arguments["batch"], 2)} if "batch" in arguments else {}
            probe = _Race(self.bench, replace(self.job, arguments={**arguments, **corner}))
            entrant = probe.enter(name)
            seconds = min(entrant.first_call()[1] for _ in range(3))
            foretold = seconds * self.work.operations / probe.work.operations
            if foretold < SKIP or seconds > 0.1:
                break
        return foretold

    def admit(self, name: str, judge: Judge | None, slow: float) -> tuple[_Entrant, Timing]:
        """A peer, and the timing of its checked call."""
        on_cpu, is_probed = self.bench.kind == "cpu", {*"mnk"} <= {*self.job.arguments} and not name.startswith(OURS)
        if on_cpu and is_probed and self.foretell(name) > max(SKIP, slow):
            raise TimeoutError(f"a small probe foretold over {SKIP:g} s a call, under 1/{SLOW} of the peak")
        entrant, engines = self.enter(name), list[str]()
        with contenders.watching_onednn(engines) if on_cpu and name.startswith("torch") else contextlib.nullcontext():
            results, seconds = entrant.first_call()
        if name in ("numpy", "pytblis") and contenders.is_narrow(DTYPES[self.job.dtype]):
            engines.append("float32")
        if on_cpu and seconds > max(ONCE, slow) and not is_probed:  # No probe has built its kernels.
            seconds = entrant.first_call()[1]
        once = on_cpu and seconds > max(ONCE, slow)
        return entrant, Timing(seconds, ", ".join(engines), entrant.fault(results, judge), once, entrant.way.yardstick)

    def turn(self, clock: Clock, entrant: _Entrant, pause: float, calls: range) -> float:
        seconds = take_turn(clock, pause, calls=calls)
        if entrant.library.wait:
            entrant.library.wait()
        return seconds

    def run(self, libraries: Iterable[str] | None, repeats: int, pause: float) -> Result:
        from xetile.cli.bench import limits

        job, on_cpu, is_host = self.job, self.bench.kind == "cpu", self.job.clock == "host" or self.bench.dry_run
        judge = None if self.bench.dry_run else self.work.check(*self.hosts)
        ours = self.enter(OURS)
        results, _ = ours.first_call()
        if fault := ours.fault(results, judge):
            raise RuntimeError(f"wrong {job.dtype} result for {job.name}: {fault}; please report this as a bug")
        traffic = _nbytes({id(x): x for x in (*ours.arguments, *results)}.values()) if self.work.streams else 0
        mostly_reads = 10 * _nbytes(results) < traffic
        del results
        together = GRAPH_CALLS if self.is_graph else 1
        bounds = (
            {} if is_host else limits.clocks(self.bench, SPELLINGS[job.dtype], self.work.operations, traffic, together)
        )

        slow = SLOW * bounds["fma"]() if "fma" in bounds else 0
        racing, timings, skipped = {}, {}, {}
        for name in self.peers(libraries):
            try:
                with warnings.catch_warnings(action="ignore"):  # PyTorch explains each kernel that it passes over.
                    entrant, timing = self.admit(name, judge, slow)
                if not timing.once:
                    racing[name] = self.clock(name, entrant), entrant
                timings[name] = timing
            except Exception as error:  # A peer may lack the type, the shape or the memory, and says so in any way.
                skipped[name] = " ".join(str(error).split())[:160] or type(error).__name__
        racing[OURS] = self.clock(OURS, ours), ours  # Ours is last, so that the limits meet no peer's spinning threads.

        pause = 0 if not on_cpu else pause / 10 if is_host else pause
        calls = range(25, 200) if is_host else range(1, 200 if on_cpu else 10)  # New sizes may compile a few kernels.
        turns, least = [], dict.fromkeys(bounds, math.inf)
        for _ in range(repeats):
            turns.append({name: self.turn(*entry, pause, calls) for name, entry in racing.items()})
            for name, clock in bounds.items():
                least[name] = min(least[name], limits.best_of(clock, 0.08 if on_cpu else 0.005))
        if "read" in least:  # A CPU reads and writes over separate paths, so a copy's rate is beyond a mere reader.
            least["mem"] = least["read"] if on_cpu and mostly_reads else min(least["read"], least["copy"])
        seconds = {name: statistics.median(turn[name] for turn in turns) for name in racing}
        host: dict[str, float] = {} if on_cpu else seconds
        if not on_cpu and not is_host:
            host = {name: self.turn(x.host_clock(), x, 0, range(1, 7)) for name, (_, x) in racing.items()}
        for name in timings.keys() & seconds.keys():
            timings[name] = replace(timings[name], seconds=seconds[name], host_seconds=host.get(name))
        return Result(job, seconds[OURS], self.work.operations, least, timings, skipped, host.get(OURS))


def _lacks_memory(work: Work) -> str | None:
    needed = 4 * _nbytes(work.inputs)  # The host, xetile and a peer have a copy each, and the check needs room.
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed <= installed:
        return None
    return f"needs about {needed / 1e9:.0f} GB and this machine has {installed / 1e9:.0f}; choose a smaller one"


def suited(jobs: Iterable[Job]) -> list[Job]:
    """Those that the default device and the installed libraries can run, once each. A CPU is spared the largest."""
    bench, chosen = Bench(), {}
    for job in jobs:
        job, work = replace(job, interface=bench.interface(job.interface)), work_of(job)
        library = job.interface.removeprefix("patch_")
        as_float32 = _nbytes(work.inputs) * max(1, 4 // DTYPES[job.dtype].itemsize)
        too_large = bench.kind == "cpu" and (work.operations > MAX_OPERATIONS or as_float32 > MAX_BYTES / 2)
        lacks_type = needs_fp64(job.dtype) and not bench.target.fp64
        lacks_dpex = job.operation.startswith("dpex") and not find_spec("numba_dpex")
        if (library == "device" or bench.has(library)) and not (
            too_large or lacks_type or lacks_dpex or _lacks_memory(work)
        ):
            chosen[job.group, str(job), job.dtype, job.interface] = job
    return list(chosen.values())


def _build(libraries: list[str], job: Job) -> None:
    with contextlib.suppress(Exception):  # A failure shows again in the race.
        race = _Race(Bench(), job)
        for name in OURS, *race.peers(libraries):
            if name != "xetile tuned":
                race.enter(name).first_call()
    if "torch" in sys.modules:
        sys.modules["torch"].cuda.empty_cache()


def build_ahead(jobs: Sequence[Job], peers: Iterable[str] | None, processes: int) -> None:
    """Fills the kernel caches in parallel. Nothing is timed meanwhile."""
    compilers = [name for name in ("triton", "inductor") if peers is None or name in peers]
    with multiprocessing.get_context("spawn").Pool(processes) as pool:
        pool.map(functools.partial(_build, compilers), jobs, 1)


def measure(
    cases: Iterable[Case | Job],
    dtypes: Iterable[str] = ("f32",),
    peers: Iterable[str] | None = None,
    *,
    repeats: int = 3,
    pause: float = PAUSE,
    progress: bool = False,
    budget: float = math.inf,
    on_error: Callable[[Job, Exception], None] | None = None,
) -> list[Result]:
    """A result for each job, and for each product in each of `dtypes`. No case starts after `budget` seconds.

    `peers` defaults to the installed libraries. A peer's wrong result is recorded in its `Timing`. A wrong result from
    xetile raises RuntimeError, unless there is an `on_error` to pass that and any other error to.
    """
    cases, dtypes = list(cases), among(dtypes, DTYPES, "dtypes")
    jobs = [case.job(dtype) for dtype in dtypes for case in cases if isinstance(case, Case)]
    jobs += [case for case in cases if isinstance(case, Job)]
    libraries = None if peers is None else among(peers, LIBRARIES, "peers")
    for module in (LIBRARIES[name][0] for name in libraries or ()):
        if not find_spec(module):
            raise ValueError(f"peers: {module} is not installed; leave it out, or run pip install {module}")
    if repeats < 1:
        raise ValueError(f"repeats: {repeats} leaves nothing to time; use 1 or more")
    for job in jobs:
        if lack := _lacks_memory(work_of(job)):
            raise MemoryError(f"shapes: {job.name} in {job.dtype} {lack}")
    bench, results, end = Bench(), [], time.perf_counter() + budget
    if bench.target.interpreted:
        raise ValueError("no figure from the interpreter of machine code is a speed; unset XETILE_EMULATE")
    if not bench.target.fp64 and (wide := [job.dtype for job in jobs if needs_fp64(job.dtype)]):
        raise TypeError(f"dtypes has {wide[0]}, but {bench.name} lacks fp64; use 32-bit types")

    with tqdm(jobs, unit="case", leave=False, disable=not as_flag(progress, "progress") or None) as bar:
        for job in bar:
            if time.perf_counter() > end:
                break
            bar.set_description(f"{job.dtype} {job}")
            try:
                race = _Race(bench, replace(job, interface=bench.interface(job.interface)))
                results.append(race.run(libraries, repeats, pause))
            except Exception as error:
                if on_error is None:
                    raise
                on_error(job, error)
    return results
