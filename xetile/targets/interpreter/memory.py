"""The memory that a kernel may reach, as one space of addresses, and the bounds of each part."""

import bisect
import ctypes
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from xetile.targets.interpreter.errors import KernelFaultError
from xetile.targets.interpreter.threads import Array

# The addresses of what is not the caller's memory. Linux maps nothing of a process there.
CONSTANTS, PAYLOAD, LOCAL, SCRATCH, PRIVATE = (0x2000_0000_0000 + (index << 36) for index in range(5))


class Allocation(NamedTuple):
    """Memory of this process, which the kernel works on in place."""

    address: int
    size: int
    writable: bool = True


class Space:
    """`size` bytes. With `sharers`, so many neighbouring threads have a copy to themselves, which starts unwritten."""

    def __init__(self, name: str, start: int, size: int, data: Array, sharers: int = 0, writable: bool = True) -> None:
        self.name, self.start, self.size, self.data = name, start, size, data
        self.sharers, self.writable = sharers, writable
        self.unwritten = np.full_like(data, 0xFF) if sharers else None

    @classmethod
    def of(cls, allocation: Allocation) -> "Space":
        data = np.ctypeslib.as_array((ctypes.c_uint8 * allocation.size).from_address(allocation.address))
        return cls("an array", allocation.address, allocation.size, data, writable=allocation.writable)

    @classmethod
    def copies(cls, name: str, start: int, size: int, threads: int, sharers: int) -> "Space":
        return cls(name, start, size, np.zeros(threads // sharers * size, np.uint8), sharers)

    def places(self, threads: Array, addresses: Array) -> Array:
        """In `data`."""
        offsets = addresses - self.start
        return offsets + threads // self.sharers * self.size if self.sharers else offsets


def _runs(data: Array, size: int) -> Array:
    """Element `i` is the `size` bytes from byte `i` on."""
    return np.ndarray(len(data) - size + 1, f"V{size}", data, 0, (1,))


def gather(data: Array, places: Array, size: int) -> Array:
    """A row of `size` bytes from each place."""
    return _runs(data, size)[places].view(np.uint8).reshape(-1, size)


def scatter(data: Array, places: Array, rows: Array) -> None:
    runs = _runs(data, rows.shape[1])
    runs[places] = np.ascontiguousarray(rows).view(runs.dtype)[:, 0]


def merged(allocations: Iterable[Allocation]) -> list[Allocation]:
    """Views of one array may overlap."""
    result: list[Allocation] = []
    for address, size, writable in sorted(x for x in allocations if x.size):
        if result and address < result[-1].address + result[-1].size:
            last = result.pop()
            size = max(last.size, address + size - last.address)
            address, writable = last.address, writable or last.writable
        result.append(Allocation(address, size, writable))
    return result


class AddressSpace:
    def __init__(self, spaces: Iterable[Space]) -> None:
        self._spaces = sorted(spaces, key=lambda space: space.start)
        self._starts = [space.start for space in self._spaces]

    def parts(self, addresses: Array, size: int, writes: bool) -> Iterator[tuple[Space, slice | Array]]:
        """The spaces that accesses of `size` bytes lie in, each with the selection of those that do."""
        low, high = int(addresses.min()), int(addresses.max())
        first, last = (bisect.bisect_right(self._starts, address) - 1 for address in (low, high))
        if first == last:
            yield self._checked(first, low, high, size, writes), slice(None)
            return
        homes = np.searchsorted(self._starts, addresses, "right") - 1
        for home in np.unique(homes):
            inside = addresses[chosen := homes == home]
            yield self._checked(home, int(inside.min()), int(inside.max()), size, writes), chosen

    def _checked(self, home: int, low: int, high: int, size: int, writes: bool) -> Space:
        space = self._spaces[home]
        if home < 0 or high + size > space.start + space.size:
            address = low if home < 0 else high
            near = min(self._spaces, key=lambda x: max(x.start - address, address - x.start - x.size))
            raise out_of_bounds(address - near.start, size, near.name, near.size)
        if writes and not space.writable:
            raise KernelFaultError(f"it writes to {space.name} that is read-only")
        return space


def out_of_bounds(offset: int, size: int, name: str, extent: int) -> KernelFaultError:
    return KernelFaultError(
        f"an access is out of bounds: bytes {offset:,} to {offset + size:,} of {name} of {extent:,}"
    )
