"""A ring of stages in local memory, which some warps fill and the others empty."""

from typing import Any, NamedTuple

from xetile.base import dtypes
from xetile.compiler.values import Scalar
from xetile.targets.cuda.instructions import Counter, cuda, ptx, wait, word

_STARTERS = 5  # warps that set up the barriers, since the lanes of one would take turns


class Stage(NamedTuple):
    number: Scalar
    address: Scalar
    full: Scalar  # those of the barriers
    empty: Scalar
    landed: Scalar  # which boxes count on, where they are not ready as they land
    parity: Scalar  # of this round


def init_barrier(address: Scalar, count: int, wanted: Any) -> None:
    ptx(f"@$0 mbarrier.init.shared::cta.b64 [$1], {count};", wanted & (cuda().lane == 0), address)


class Ring:
    """Stages of `size` bytes. A stage is full once so many `fillers` have arrived, and empty after its `readers`."""

    def __init__(
        self, start: Scalar, barriers: Scalar, stages: int, size: int, fillers: int, readers: int, cluster: int
    ) -> None:
        self.stages, self.cluster, self.counter = stages, cluster, Counter(2 * stages)
        self._start, self._barriers, self._size, warp = start, barriers, size, cuda().warp
        for first in range(0, stages, _STARTERS):
            is_mine = warp < min(_STARTERS, stages - first)
            for place, count in enumerate([fillers, readers * cluster, 1]):
                init_barrier(barriers + 24 * (warp + first) + 8 * place, count, is_mine)

    def take(self) -> Stage:
        count = self.counter.take()
        parity = (count >= self.stages).astype(dtypes.int32)
        index = count - parity * self.stages
        full = self._barriers + index * 24
        return Stage(index, self._start + index * self._size, full, full + 8, full + 16, parity)

    def when_empty(self) -> Stage:
        wait((stage := self.take()).empty, stage.parity ^ 1)
        return stage

    def when_full(self) -> Stage:
        wait((stage := self.take()).full, stage.parity)
        return stage

    def release(self, empty: Scalar, used: Any = True) -> None:
        """Each warp tells each work-group of the cluster that it has read a stage."""
        lane, cluster = cuda().lane, self.cluster
        if cluster > 1:
            empty = word("mapa.shared::cluster.u32 $0, $1, $2;", empty, lane % cluster)
        ptx(
            f"@$0 mbarrier.arrive.shared::{'cluster' if cluster > 1 else 'cta'}.b64 _, [$1];",
            (lane < cluster) & used,
            empty,
        )
