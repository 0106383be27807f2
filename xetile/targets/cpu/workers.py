"""How the CPU's cores share the pieces of a product."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from xetile import tile
from xetile.base import dtypes
from xetile.core import COUNTERS, Size
from xetile.group.work import Arena, Slots
from xetile.tile import Index

_DRAWS = 64  # how often a CPU core comes back for work, at most


@dataclass(frozen=True)
class WorkerPool:
    """A work-group for each core draws `chunk` pieces of work at a time, and keeps its scratch memory."""

    pieces: Index
    chunk: Index
    workers: Index
    counter: Slots
    sub_groups = 1

    @classmethod
    def of(cls, pieces: int, cores: int, arena: Arena) -> Self:
        workers = max(1, min(cores, pieces))
        chunk = max(1, pieces // (_DRAWS * workers))
        return cls(Size(pieces), Size(chunk), Size(workers), arena.take(COUNTERS, dtypes.int32, 1))

    @property
    def groups(self) -> int:
        return int(self.workers)

    @tile.function
    def each(self, body: Callable[[Index], None]) -> None:
        draws = (self.pieces + self.chunk - 1) // self.chunk
        ticket = tile.atomic("iadd", self.counter[0], 1)
        while ticket < draws:
            for piece in range(ticket * self.chunk, tile.minimum((ticket + 1) * self.chunk, self.pieces)):
                body(piece)
            ticket = tile.atomic("iadd", self.counter[0], 1)
        if ticket == draws + self.workers - 1:  # the last to leave
            tile.atomic("store", self.counter[0], 0)
