"""What a run yields, and the figures derived from it."""

from dataclasses import dataclass, field

from xetile.cli.bench.cases import DTYPES, Case

LAUNCH_BOUND = 200e-6  # under this many seconds, the launch is most of the cost


@dataclass(frozen=True)
class Timing:
    seconds: float
    engine: str
    fault: str | None = None  # how the result missed the bound
    once: bool = False  # too slow to race: this is its checked call


@dataclass(frozen=True)
class Result:
    case: Case
    dtype: str
    seconds: float
    target: str
    peak: float  # operations a second
    bandwidth: float  # bytes a second, read plus written
    peers: dict[str, Timing] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)  # peer: reason
    by_events: bool = False  # the times are a card's own, without the host's

    @property
    def operations(self) -> int:
        return self.case.operations_in(DTYPES[self.dtype])

    @property
    def unit(self) -> str:
        return "GOP/s" if DTYPES[self.dtype].kind in "biu" else "GFLOP/s"

    def gflops(self, peer: str | None = None) -> float:
        return self.operations / (self.peers[peer].seconds if peer else self.seconds) / 1e9

    @property
    def compute_share(self) -> float:
        return self.operations / self.seconds / self.peak

    @property
    def bandwidth_share(self) -> float:
        return self.case.nbytes(DTYPES[self.dtype]) / self.seconds / self.bandwidth

    @property
    def best_peer(self) -> str | None:
        """The fastest, even with an inexact result: leaving that one out would flatter us."""
        return min(self.peers, key=lambda name: self.peers[name].seconds, default=None)

    @property
    def launch_bound(self) -> bool:
        return not self.by_events and any(timing.seconds < LAUNCH_BOUND for timing in self.peers.values())

    def ratio(self, peer: str = "best") -> float | None:
        """Our speed over a peer's, or None if it was not timed."""
        name = self.best_peer if peer == "best" else peer
        return self.peers[name].seconds / self.seconds if name in self.peers else None
