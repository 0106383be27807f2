"""The products that the tensor cores are still working on, and the stages that cannot be given back before they end.

A product begins where the kernel calls `mma`, and is waited for where its sums are first used.
"""

from dataclasses import dataclass, field
from typing import Any

from xetile import tile
from xetile.compiler.group_tiles import GroupTile
from xetile.compiler.work_group import Site
from xetile.targets.cuda import wgmma
from xetile.targets.cuda.instructions import TURNS, Cell, cuda, ptx, publish, wait
from xetile.targets.cuda.ring import Ring, Stage
from xetile.tile import Tile

TAKES_TURNS, NEVER_CHAINED = "warp groups take turns", "sums are read between products"  # facts for the next staging
LANDS_AT_BRANCHES = "a branch needs a stage that a product before it reads"


@dataclass(eq=False)
class Taken:
    """A stage that this warp has not given back."""

    site: Site  # as it was surveyed
    ring: Ring
    stage: Stage
    regions: tuple[int, ...]
    is_read: bool = False  # by the lanes themselves


@dataclass(eq=False)
class Flight:
    sums: Tile
    regions: tuple[int, ...]
    stages: list[Taken]
    root: GroupTile | None  # the tile that its chain of products began with, if only stages are its operands
    is_continued: bool = False  # a later product has its registers
    memo: dict[Any, Any] = field(default_factory=dict)


def _is_around(regions: tuple[int, ...]) -> bool:
    return cuda().regions[: len(regions)] == regions


class Flights:
    def __init__(self, warp_groups: int) -> None:
        self._flights: list[Flight] = []
        self._taken: list[Taken] = []
        self._late: list[tuple[Ring, Cell]] = []  # for the loop that has just ended, the stages of its last trip
        self._warp_groups = warp_groups if warp_groups > 1 and cuda().loop_facts.get(TAKES_TURNS) else 0
        self._has_turn = False

    @property
    def running(self) -> list[Flight]:
        return [x for x in self._flights if _is_around(x.regions)]

    @property
    def own(self) -> list[Flight]:
        """Those that began in this very loop or branch."""
        return [x for x in self._flights if x.regions == cuda().regions]

    # Where products come in pairs, the warp groups take turns at starting them, so one's softmax meets another's pair.

    def _signal(self, instruction: str, further: int) -> None:
        ptx(f"bar.{instruction} $0, 256;", (cuda().warp // 4 + further) % self._warp_groups + TURNS)

    @tile.function
    def begin_turns(self) -> None:
        if self._warp_groups and cuda().warp // 4 == self._warp_groups - 1:
            self._signal("arrive", 1)

    @tile.function
    def end_turns(self) -> None:
        if self._warp_groups and cuda().warp < 4:
            self._signal("sync", 0)

    def take_turn(self) -> None:
        if self._warp_groups and not self._has_turn:
            self._signal("sync", 0)
            self._has_turn = True

    def end_turn(self) -> None:
        if self._has_turn:
            self._signal("arrive", 1)
            self._has_turn = False

    # Products

    def add(self, flight: Flight, before: Flight | None) -> None:
        if before is not None:
            before.is_continued = True
        elif self.own and flight.root is None:
            cuda().loop_facts[TAKES_TURNS] = True
        self._flights.append(flight)

    def make_way(self) -> None:
        """After a product whose left operand the warps work out. They do that again during the others' turns."""
        cuda().loop_facts[TAKES_TURNS] = True
        self.end_turn()
        self.keep_in_order()

    def land(self, flight: Flight) -> Tile:
        """Its sums, once it has ended."""

        def ended() -> Tile:
            self.end_turn()
            running = self.running
            earlier = running[: running.index(flight) + 1] if flight in running else []
            sums = wgmma.wait(flight.sums, len(running) - len(earlier))
            self._flights = [x for x in self._flights if x not in earlier or x.regions != cuda().regions]
            return sums

        if flight.is_continued:
            cuda().loop_facts[NEVER_CHAINED] = True
        sums: Tile = cuda().once(flight.memo, "sums", ended)
        return sums

    def land_all(self, flights: list[Flight]) -> None:
        self.end_turn()
        for flight in reversed([x for x in flights if not x.is_continued]):
            self.land(flight)

    def keep_in_order(self) -> None:
        """Waits for a stage that is full already. The assembler moves no arithmetic past that, or a wait before it."""
        for taken in [x for flight in self.own for x in flight.stages][-1:]:
            wait(taken.stage.full, taken.stage.parity)

    # Stages

    def take(self, site: Site, ring: Ring) -> Taken:
        for earlier in [x for x in self._taken if x.ring is ring and _is_around(x.regions)]:
            self.land_all([x for x in self.running if earlier in x.stages])
            if earlier.regions == cuda().regions:
                self._give_back(earlier)
            else:
                cuda().loop_facts[LANDS_AT_BRANCHES] = True
        self._taken.append(Taken(site, ring, ring.when_full(), cuda().regions))
        return self._taken[-1]

    def _give_back(self, taken: Taken) -> None:
        """Without the fence, the copy engine does overwrite a stage that the lanes' loads have not yet read."""
        if taken.is_read:
            publish()
        taken.ring.release(taken.stage.empty)
        self._taken.remove(taken)

    def tidy(self, tick: float) -> None:
        """Gives back each stage of this loop or branch whose last use is over."""
        needed = [x for flight in self.running for x in flight.stages]
        for taken in [
            x for x in self._taken if x.regions == cuda().regions and x.site.last <= tick and x not in needed
        ]:
            self._give_back(taken)

    def can_run_on(self, head: GroupTile, last: Flight) -> bool:
        """Whether these products may run on into the next trip: all add to `head`, and read this trip's stages."""
        own = self.own
        stages = [x for flight in own for x in flight.stages]
        is_chain = own and own[-1] is last and all(x.root is head for x in own)
        return bool(is_chain) and all(x.regions == cuda().regions and x.ring.stages > 1 for x in stages)

    def run_on(self) -> Tile:
        """Waits only for the trip before, whose stages it then gives back."""
        own = self.own
        sums, self._late = wgmma.wait(own[-1].sums, len(own)), []
        for taken in dict.fromkeys(x for flight in own for x in flight.stages):
            before = Cell()
            if taken.is_read:
                publish()
            taken.ring.release(before.read(), before.read() != 0)
            before.write(taken.stage.empty)
            self._late.append((taken.ring, before))
            self._taken.remove(taken)
        self._flights = [x for x in self._flights if x not in own]
        return sums

    def after_loop(self, sums: Tile) -> Tile:
        """For a loop whose products ran on."""
        sums = wgmma.wait(sums)
        for ring, before in self._late:
            ring.release(before.read(), before.read() != 0)
            before.write(0)
        return sums
