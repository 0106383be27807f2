"""What a run yields, and the figures derived from it."""

from dataclasses import dataclass, field

from xetile.cli.bench.cases import Job
from xetile.cli.bench.contenders import TINY_GEMM


@dataclass(frozen=True)
class Timing:
    seconds: float
    engine: str = ""  # What did the work, where the peer's name does not say so.
    fault: str | None = None  # How the result missed the bound.
    once: bool = False  # It is too slow to race, so this is its checked call.
    yardstick: bool = False  # It does other work than xetile's.
    host_seconds: float | None = None  # On a GPU, the host's time for a call.


@dataclass(frozen=True)
class Result:
    case: Job
    seconds: float
    operations: float = 0
    limits: dict[str, float] = field(default_factory=dict)  # The least seconds of "fma", "read", "copy" and "mem".
    peers: dict[str, Timing] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)  # The reason for each peer.
    host_seconds: float | None = None

    @property
    def dtype(self) -> str:
        return self.case.dtype

    def gflops(self, peer: str | None = None) -> float:
        return self.operations / (self.peers[peer].seconds if peer else self.seconds) / 1e9

    @property
    def compute_share(self) -> float:
        return self.limits.get("fma", 0) / self.seconds

    @property
    def bandwidth_share(self) -> float:
        return self.limits.get("mem", 0) / self.seconds

    @property
    def best_peer(self) -> str | None:
        """The fastest, even with an inexact result: leaving that one out would flatter us.

        A yardstick counts only where there is no true peer, and one of our own only where there is no other.
        """

        def rank(name: str) -> tuple[bool, bool, float]:
            return self.peers[name].yardstick, name.startswith("xetile"), self.peers[name].seconds

        return min((name for name in self.peers if name != TINY_GEMM), key=rank, default=None)

    def ratio(self, peer: str = "best") -> float | None:
        """Our speed over a peer's or a limit's, or None if it was not timed."""
        name = self.best_peer if peer == "best" else peer
        seconds = self.peers[name].seconds if name in self.peers else self.limits.get(peer)
        return seconds and seconds / self.seconds
