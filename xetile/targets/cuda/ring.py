"""The ring of stages in local memory, and the persistent work-groups whose warps fill it and empty it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from xetile import tile
from xetile.base import dtypes
from xetile.compiler.values import Scalar, scalar
from xetile.group.work import MainLoop
from xetile.targets.cuda.boxes import Outbox
from xetile.targets.cuda.instructions import Counter, cuda, ptx, wait, word
from xetile.targets.cuda.tiling import BARRIERS, COPIED, SLOT, TURNED, Tiling
from xetile.tile import Index


class Stage(NamedTuple):
    number: Scalar
    address: Scalar
    full: Scalar  # those of the barriers
    empty: Scalar
    landed: Scalar  # which boxes count on, where they are not ready as they land
    parity: Scalar  # of this round


def local_address(size: int) -> Scalar:
    code = cuda().code
    return Scalar(dtypes.int32, code.ptrtoint(tile.local_memory(size, dtypes.uint8).register, scalar(0).register.type))


def meet(cluster: int) -> None:
    """A work-group reaches the other's barriers, so they start and end together."""
    if cluster > 1:
        ptx("barrier.cluster.arrive.relaxed; barrier.cluster.wait;")


def begin(resident: int, cluster: int = 1) -> None:
    """All warps of the cluster call this together, once the rings are made."""
    emit = cuda()
    emit.hold(resident)
    emit.directives += "\n.explicitcluster\n.reqnctapercluster 2, 1, 1" * (cluster > 1)
    for number in range(emit.maps):
        ptx("@$0 prefetch.tensormap [$1];", (tile.sub_group_id() == 1) & (emit.lane == 0), emit.map_parameter(number))
    ptx("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta; bar.sync 0;")
    meet(cluster)


class Ring:
    """Stages of `size` bytes. A stage is full once so many `fillers` have arrived, and empty after its `readers`."""

    def __init__(self, stages: int, size: int, fillers: int, readers: int, cluster: int = 1) -> None:
        self._stages, self._size, self._cluster, self._counter = stages, size, cluster, Counter(2 * stages)
        self._start = local_address(stages * size + BARRIERS)
        self._barriers, self.rank = self._start + stages * size, tile.group_id() % cluster
        mine, own = (tile.sub_group_id() == 0) & (cuda().lane < stages), self._barriers + 24 * cuda().lane
        for place, count in enumerate([fillers, readers * cluster, 1]):
            ptx(f"@$0 mbarrier.init.shared::cta.b64 [$1+{8 * place}], {count};", mine, own)

    def take(self) -> Stage:
        count = self._counter.take()
        parity = (count >= self._stages).astype(dtypes.int32)
        index = count - parity * self._stages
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
        lane, cluster = cuda().lane, self._cluster
        if cluster > 1:
            empty = word("mapa.shared::cluster.u32 $0, $1, $2;", empty, lane % cluster)
        ptx(
            f"@$0 mbarrier.arrive.shared::{'cluster' if cluster > 1 else 'cta'}.b64 _, [$1];",
            (lane < cluster) & used,
            empty,
        )


@dataclass(frozen=True)
class Persistent:
    """Workers: the clusters that fit on the device take the pieces in turns, and their warps keep their roles."""

    tiling: Tiling
    pieces: Index
    clusters: Index

    groups = property(lambda self: int(self.clusters) * self.tiling.cluster)
    sub_groups = property(lambda self: self.tiling.warps)

    @tile.function
    def _work(self, loop: MainLoop, body: Callable[[Index, MainLoop], None]) -> None:
        for piece in tile.at_least_once(tile.group_id() // self.tiling.cluster, self.pieces, self.clusters):
            body(piece, loop)

    @tile.function
    def each(self, loop: Any, body: Callable[[Index, MainLoop], None]) -> None:
        tiling, emit, warp = self.tiling, cuda(), tile.sub_group_id()
        fillers = tiling.helpers + (COPIED in tiling.ways and TURNED not in tiling.ways)
        ring = Ring(tiling.stages, tiling.a.size + tiling.b.size, fillers, 4 * tiling.groups, tiling.cluster)
        slots = local_address(4 * tiling.groups * tiling.slots * SLOT) if tiling.slots else None
        begin(tiling.resident, tiling.cluster)
        if warp >= 4 * tiling.groups:
            if tiling.registers:
                ptx(f"setmaxnreg.dec.sync.aligned.u32 {tiling.registers[1]};")
            if tiling.helpers or warp == 4 * tiling.groups:
                self._work(loop.feeder(ring), body)
            meet(tiling.cluster)
        else:
            if tiling.registers:
                ptx(f"setmaxnreg.inc.sync.aligned.u32 {tiling.registers[0]};")
            outbox = Outbox(slots + warp * (tiling.slots * SLOT), tiling.slots) if slots is not None else None
            vars(emit).update(outbox=outbox, loads_fragments=True)
            self._work(loop.multiplier(ring), body)
            if outbox:
                outbox.drain()
            meet(tiling.cluster)
