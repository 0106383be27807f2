"""Check, then race, xetile and its peers on each case."""

import os
import statistics
import time
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from importlib.util import find_spec

from tqdm import tqdm

from xetile.cli.bench import contenders
from xetile.cli.bench.cases import DTYPES, Case, Host, among, operands
from xetile.cli.bench.contenders import LIBRARIES, OURS, PEERS, Peer, Product
from xetile.cli.bench.results import Result, Timing
from xetile.cli.bench.timing import LONG, PAUSE, race, timed
from xetile.hardware.arguments import as_flag
from xetile.linalg.autotune.reference import Reference
from xetile.runtime.adoption import default_device

# A peer is slow when it takes this many times as long as the compute peak would. A slow peer is timed once if a call
# takes over ONCE seconds, and skipped if a probe foretells over SKIP.
SLOW, ONCE, SKIP = 10, 0.5, 4.0


def _choose_peers(libraries: Iterable[str] | None, dtype: str) -> list[Peer]:
    peers = contenders.CARD_PEERS if contenders.on_card() else PEERS
    if libraries is None:
        return [peer for peer in peers if peer.takes(dtype) and find_spec(peer.library)]
    return [peer for peer in peers if peer.takes(dtype, is_requested=True) and peer.library in libraries]


def _require_memory(case: Case, dtype: str) -> None:
    needed = 4 * case.nbytes(DTYPES[dtype])  # copies for the host, xetile and dpnp, and room for the check
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > installed:
        raise MemoryError(
            f"shapes: {case.name} needs about {needed / 1e9:.0f} GB in {dtype} and this machine has "
            f"{installed / 1e9:.0f}; choose a smaller one"
        )


@dataclass
class _Bench:
    """The run for one element type."""

    dtype: str
    peers: list[Peer]
    repeats: int
    pause: float
    peak: float
    bandwidth: float
    probed: dict[tuple[str, Case], float] = field(default_factory=dict)

    def foretell(self, peer: Peer, case: Case) -> float:
        """A peer's seconds for `case`, scaled up from a corner of it that grows until it can be timed."""
        for size in (128, 256, 512, 1024):
            m, n, k = (min(size, length) for length in (case.m, case.n, case.k))
            corner = replace(case, name="probe", batch=min(case.batch, 2), m=m, n=n, k=k)
            if (peer.name, corner) not in self.probed:
                call = peer.prepare(*operands(corner, DTYPES[self.dtype])).call
                self.probed[peer.name, corner] = min(timed(call) for _ in range(3))
            seconds = self.probed[peer.name, corner]
            foretold = seconds * case.operations / corner.operations
            if foretold < SKIP or seconds > 0.1:
                break
        return foretold

    def enter(self, peer: Peer, case: Case, a: Host, b: Host, reference: Reference) -> tuple[Product, Timing] | str:
        """A peer's product and the timing of its checked call, or the reason to skip it."""
        if case.batch > 1 and not peer.batched:
            return "it has no batched product"
        slow = SLOW * case.operations_in(a.dtype) / self.peak
        time.sleep(self.pause)
        if not contenders.on_card() and self.foretell(peer, case) > max(SKIP, slow):
            return f"a small probe foretold over {SKIP:g} s a call, under 1/{SLOW} of the peak"
        product = peer.prepare(a, b)
        result, seconds = product.first_call()
        return product, Timing(
            seconds,
            product.engine(),
            reference.fault(result),
            once=seconds > max(ONCE, slow) and not contenders.on_card(),
        )

    def run(self, case: Case) -> Result:
        a, b = operands(case, DTYPES[self.dtype])
        reference = Reference(a, b, tf32=self.dtype == "tf32", boolean=self.dtype == "bool")
        options = {"precision": "tf32"} if self.dtype == "tf32" else {}
        ours = contenders.ours(contenders.to_device(a), contenders.to_device(b), **options)
        target = ours.engine()  # builds the kernel
        time.sleep(self.pause)
        result, seconds = ours.first_call()
        if fault := reference.fault(result):
            raise RuntimeError(f"wrong {self.dtype} result for {case.name}: {fault}; please report this as a bug")
        del result
        calls, timings, skipped = {OURS: ours.call}, {}, {}
        for peer in self.peers:
            try:
                entry = self.enter(peer, case, a, b, reference)
            except (RuntimeError, TypeError, ValueError) as error:
                entry = f"it failed: {' '.join(str(error).split())}"
            if isinstance(entry, str):
                skipped[peer.name] = entry
                continue
            product, timings[peer.name] = entry
            if not timings[peer.name].once:
                calls[peer.name] = product.call
        checked = {name: timings[name].seconds if name in timings else seconds for name in calls}
        timer = default_device().seconds if (card := contenders.on_card()) else timed
        turns = [checked] if min(checked.values()) > LONG and not card else []  # such calls need no warming up
        turns += [race(calls, 1, pause=self.pause, long=LONG, timer=timer) for _ in range(self.repeats - len(turns))]
        medians = {name: statistics.median(turn[name] for turn in turns) for name in calls}
        timings = {name: replace(first, seconds=medians.get(name, first.seconds)) for name, first in timings.items()}
        return Result(case, self.dtype, medians[OURS], target, self.peak, self.bandwidth, timings, skipped, card)


def measure(
    cases: Iterable[Case],
    dtypes: Iterable[str] = ("f32",),
    peers: Iterable[str] | None = None,
    *,
    repeats: int = 3,
    pause: float = PAUSE,
    progress: bool = False,
) -> list[Result]:
    """A result for each type and case. `peers` defaults to the installed libraries that suit each type.

    A wrong result from xetile raises RuntimeError; a peer's is recorded in its `Timing`.
    """
    cases, dtypes = list(cases), among(dtypes, DTYPES, "dtypes")
    libraries = None if peers is None else among(peers, LIBRARIES, "peers")
    if "torch" in (libraries or ()) and not find_spec("torch"):
        raise ValueError("peers: torch is not installed; leave it out, or run pip install '.[peers]' in the checkout")
    if repeats < 1:
        raise ValueError(f"repeats: {repeats} leaves nothing to time; use 1 or more")
    for dtype in dtypes:
        for case in cases:
            _require_memory(case, dtype)

    from xetile.cli.bench.peak import compute_peak, copy_bandwidth

    device, results = default_device(), []
    if device.machine.target.interpreted:
        raise ValueError("no figure from the interpreter of machine code is a speed; unset XETILE_EMULATE")
    for dtype in dtypes:
        device.check_type(DTYPES[dtype], "dtypes")
    with tqdm(
        total=len(cases) * len(dtypes),
        desc="peaks",
        unit="case",
        leave=False,
        disable=not as_flag(progress, "progress") or None,
    ) as bar:
        bandwidth = copy_bandwidth(device)
        for dtype in dtypes:
            time.sleep(pause)
            peak = compute_peak(dtype, device)
            bench = _Bench(dtype, _choose_peers(libraries, dtype), repeats, pause, peak, bandwidth)
            for case in cases:
                bar.set_description(f"{dtype} {case.name}")
                results.append(bench.run(case))
                bar.update()
    return results
