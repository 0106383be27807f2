"""Some work-groups that run together: their threads, with the memory and the barriers that those reach."""

import numpy as np

from xetile.targets.interpreter.barriers import Barriers
from xetile.targets.interpreter.memory import AddressSpace, Allocation, Space, gather, scatter
from xetile.targets.interpreter.races import Races
from xetile.targets.interpreter.threads import Array, Threads


class Batch(Threads):
    """Each access is given by the number of its thread, in rising order, and its address."""

    def __init__(
        self, active: Array, file_bytes: int, local: Space, others: list[Space], surfaces: dict[str, Allocation]
    ) -> None:
        super().__init__(active, file_bytes)
        self.local, self.memory, self.surfaces = local, AddressSpace([local, *others]), surfaces
        self.barriers = Barriers(len(active) // local.sharers, local.sharers)
        self.races = Races(local.data, self.barriers)
        self.changes = 0  # of memory that another thread could be waiting for

    def read(self, threads: Array, addresses: Array, size: int) -> tuple[Array, Array | None]:
        """A row of `size` bytes for each access, and their shadows if there are any."""
        rows, shadows = np.empty((len(addresses), size), np.uint8), None
        for space, chosen in self.memory.parts(addresses, size, False) if len(addresses) else ():
            places = space.places(threads[chosen], addresses[chosen])
            if space is self.local:
                self.races.read(threads[chosen], places, size)
            rows[chosen] = gather(space.data, places, size)
            if space.unwritten is not None and np.count_nonzero(found := gather(space.unwritten, places, size)):
                shadows = np.zeros_like(rows) if shadows is None else shadows
                shadows[chosen] = found
        return rows, shadows

    def write(self, threads: Array, addresses: Array, rows: Array, shadows: Array | None) -> bool:
        """Only the kernel's own memory keeps shadows. This gives False, and stops, if any would go to other memory."""
        for space, chosen in self.memory.parts(addresses, rows.shape[1], True) if len(addresses) else ():
            places, data = space.places(threads[chosen], addresses[chosen]), rows[chosen]
            if space.unwritten is not None:
                scatter(space.unwritten, places, np.zeros_like(data) if shadows is None else shadows[chosen])
            elif shadows is not None and shadows[chosen].any():
                return False
            if space is self.local:
                pieces = self.races.before_write(threads[chosen], places, data)
                scatter(space.data, places, data)
                self.races.after_write(threads[chosen], places, data, pieces)
            else:
                scatter(space.data, places, data)
            self.changes += space.sharers != 1 or space is self.local
        return True
