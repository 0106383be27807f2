"""A kernel with rings has warps that fill them and warps that multiply. This starts both, and gives them their work."""

from collections.abc import Callable
from typing import Any

from xetile import tile
from xetile.base import dtypes
from xetile.compiler.ranges import Range
from xetile.targets.cuda.feeding import Feeder
from xetile.targets.cuda.instructions import ARRIVE, Cell, Counter, cuda, ptx, wait, word
from xetile.targets.cuda.plan import Plan, RingPlan
from xetile.targets.cuda.ring import Ring, init_barrier
from xetile.targets.cuda.tiling import BARRIERS
from xetile.tile import Scalar


def _meet(cluster: int) -> None:
    """A work-group reaches the other's barriers, so they start and end together."""
    if cluster > 1:
        ptx("barrier.cluster.arrive.relaxed; barrier.cluster.wait;")


class Relay:
    """Two teams of warps take turns at one ring, so that one's epilogue runs beside the other's main loop.

    The team that has emptied its stages leaves the ring's place in local memory, for the other to go on from.
    """

    def __init__(self, ring: Ring, place: Scalar, members: int) -> None:
        """Each team has 16 bytes from `place` on: a barrier, and the ring's place."""
        self._ring, self._place, self._members = ring, place, members
        self.team, self._is_done, self._rounds = cuda().warp // members, Cell(), Counter(2)
        for team in 0, 1:
            init_barrier(place + 16 * team, 32 * members, cuda().warp == 0)

    @tile.function
    def begin(self) -> None:
        if self.team == 1:
            self.hand_over()

    def take_over(self) -> None:
        wait(own := self._place + 16 * self.team, self._rounds.take())
        self._ring.counter.write(word("ld.shared.b32 $0, [$1+8];", own))

    def hand_over(self) -> None:
        emit, other = cuda(), self._place + 16 * (self.team ^ 1)
        is_first = (emit.lane == 0) & (emit.warp % self._members == 0)
        ptx("@$0 st.shared.b32 [$1+8], $2;", is_first, other, self._ring.counter.read())
        ptx(f"{ARRIVE};", other)
        self._is_done.write(1)

    @tile.function
    def run(self, kernel: Callable[[], None]) -> None:
        """A work-group that never comes to its main loop must still have its turn."""
        self._is_done.write(0)
        kernel()
        if self._is_done.read() == 0:
            self.take_over()
            self.hand_over()


class Roles:
    def __init__(self, worker: Any) -> None:
        self._worker, self._emit = worker, cuda()
        self._plan: Plan = worker.plan
        plan, emit = self._plan, self._emit
        starts = [emit.local_address(ring.bytes, 1024) for ring in plan.rings]
        barriers, self.rings = emit.local_address(BARRIERS), dict[RingPlan, Ring]()
        for ring, start in zip(plan.rings, starts, strict=True):
            self.rings[ring] = Ring(start, barriers, ring, plan.helpers, plan.sub_groups)
            barriers += 24 * ring.stages
        self._spare = barriers
        init_barrier(barriers, 1, emit.warp == 0)
        self.relay = Relay(self.rings[plan.rings[0]], barriers + 8, plan.sub_groups) if plan.turns > 1 else None

    @tile.function
    def _each_group(self, kernel: Callable[[], None], relay: Relay | None) -> None:
        emit = self._emit
        if not self._plan.is_persistent:
            return self._staging(kernel)
        first, count, total = (Scalar(dtypes.int32, x) for x in emit.builtins.persistence())
        groups: Any = (
            Range(first, total, count, True) if relay is None else Range(first + relay.team * count, total, 2 * count)
        )
        for number in groups:
            emit.builtins.virtual_group = number.register
            self._staging(kernel) if relay is None else relay.run(lambda: self._staging(kernel))
        return None

    def _staging(self, kernel: Callable[[], None]) -> None:
        """The kernel's own loops and branches are its regions, and those around it are not."""
        group = self._emit.group
        group.is_busy = False
        kernel()
        with group.aside():
            group.finish()
        group.is_busy = True

    @tile.function
    def _work(self, kernel: Callable[[], None]) -> None:
        if registers := self._plan.registers:
            ptx(f"setmaxnreg.inc.sync.aligned.u32 {registers[0]};")
        self._worker.begin_work()
        if self.relay is not None:
            self.relay.begin()
        self._each_group(kernel, self.relay)
        self._worker.end_work()

    @tile.function
    def _feed(self, kernel: Callable[[], None]) -> None:
        plan, emit = self._plan, self._emit
        if registers := plan.registers:
            ptx(f"setmaxnreg.dec.sync.aligned.u32 {registers[1]};")
        if plan.helpers or emit.warp == plan.workers:
            self._follow(kernel)

    def _follow(self, kernel: Callable[[], None]) -> None:
        with self._emit.as_feeder(Feeder(self._emit, self._worker, self.rings, self._spare)):
            self._each_group(kernel, None)

    @tile.function
    def run(self, kernel: Callable[[], None]) -> None:
        plan, emit = self._plan, self._emit
        emit.hold(plan.resident)
        emit.warps, emit.cluster, emit.resident = plan.warps, plan.cluster, plan.resident * plan.is_persistent
        for number in range(emit.maps):
            ptx("@$0 prefetch.tensormap [$1];", (emit.warp == 1) & (emit.lane == 0), emit.map_parameter(number))
        ptx("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta; bar.sync 0;")
        _meet(plan.cluster)
        emit.builtins.meeting = lambda: self._worker.meet_all(plan.workers + (4 if plan.helpers else 1))
        if emit.warp < plan.workers:
            self._work(kernel)
            _meet(plan.cluster)
        else:
            self._feed(kernel)
            _meet(plan.cluster)
