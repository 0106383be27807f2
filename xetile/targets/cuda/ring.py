"""A ring of stages in local memory, which some warps fill and the others empty."""

from typing import Any, NamedTuple

from xetile.base import dtypes
from xetile.compiler.values import Scalar
from xetile.targets.cuda.feeds import COPIED, TURNED
from xetile.targets.cuda.instructions import ARRIVE, Counter, cuda, once, ptx, publish, wait, word
from xetile.targets.cuda.plan import RingPlan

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
    """A stage is full once the copier and the helping warps have arrived, and empty after the warps that read it."""

    def __init__(self, start: Scalar, barriers: Scalar, plan: RingPlan, helpers: int, readers: int) -> None:
        self.stages, self.cluster, self.counter = plan.stages, plan.cluster, Counter(2 * plan.stages)
        self._start, self._barriers, self._size, self._by_lanes = start, barriers, plan.size, plan.by_lanes
        arrivals, warp = 32 if plan.by_lanes else 1, cuda().warp
        fillers = helpers * arrivals * bool(plan.ways - {COPIED}) + (COPIED in plan.ways and TURNED not in plan.ways)
        for first in range(0, plan.stages, _STARTERS):
            is_mine = warp < min(_STARTERS, plan.stages - first)
            for place, count in enumerate([fillers, readers * arrivals * plan.cluster, 1]):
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

    def announce(self, stage: Stage) -> None:
        """A helping warp has filled its part of the stage."""
        publish()
        ptx(f"{ARRIVE};" if self._by_lanes else once(ARRIVE), stage.full)

    def release(self, empty: Scalar, used: Any = True) -> None:
        """Each warp tells each work-group of the cluster that it has read a stage."""
        lane, cluster = cuda().lane, self.cluster
        if cluster > 1:
            empty = word("mapa.shared::cluster.u32 $0, $1, $2;", empty, lane % cluster)
        ptx(
            f"@$0 mbarrier.arrive.shared::{'cluster' if cluster > 1 else 'cta'}.b64 _, [$1];",
            (lane < (32 if self._by_lanes else cluster)) & used,
            empty,
        )
