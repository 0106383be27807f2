"""Messages that load, store or update the memory at each lane's address, or a run of memory at one address."""

import itertools
import re
from collections.abc import Iterator

import numpy as np

from xetile.targets.interpreter import atomics
from xetile.targets.interpreter.assembly import Instruction
from xetile.targets.interpreter.batch import Batch
from xetile.targets.interpreter.errors import KernelFaultError, NotModelledError
from xetile.targets.interpreter.memory import LOCAL, PAYLOAD, SCRATCH, out_of_bounds
from xetile.targets.interpreter.operands import (
    BITS,
    TYPES,
    UNSIGNED,
    Geometry,
    Guard,
    Region,
    general,
    require_written,
    span,
)
from xetile.targets.interpreter.threads import ADDRESS, SCALAR, Array

HINTS = r"(?:\.(?:ovf|df|uc|ca|cc|st|ri|wb|wt))*"  # They change no result.
_MESSAGE = re.compile(
    r"(?P<operation>load|store|atomic_\w+)\.(?P<unit>ugm|slm)\.d(?P<bits>8|16|32|64)(?P<padded>u32)?"
    rf"(?:x(?P<length>\d+))?(?P<transposed>t)?\.a(?P<address>16|32[us]?|64){HINTS}[. ]?"
    r"(?:flat|(?P<surface>bti|bss|ss|surf)\[(?P<handle>[\w.]+)\])?"
    r"(?:\[(?:s0\.(?P<base>\d+)\+)?(?:(?P<scale>0x\w+)\*)?(?:A|src0)(?P<offset>[-+]0x\w+)?\])?"
)
_POINTERS = {"16": "uw", "32": "ud", "32u": "ud", "32s": "d", "64": "q"}
_NOT_NULL = 1 << 28  # The compiler sets this bit in local addresses, and the hardware ignores it.


class _Addresses:
    """How a message forms each lane's address."""

    def __init__(self, found: re.Match[str], pointers: Region) -> None:
        self._pointers, self._is_local = pointers, found["unit"] == "slm"
        self._scale, self._offset = int(found["scale"] or "1", 0), int(found["offset"] or "0", 0)
        self._wraps = found["address"] in ("16", "32") or self._is_local
        self._base = span("q", SCALAR + int(found["base"]), 1) if found["base"] else None
        self._surface, self._handle = found["surface"], None
        if self._surface == "bti":
            self._surface = f"bti {found['handle']}"
        elif self._surface == "bss":
            self._handle = span("ud", ADDRESS + 4 * int(found["handle"].removeprefix("a0.")), 1)
        elif self._surface == "surf":
            self._handle = span("uq", SCALAR + int(found["handle"].removeprefix("s0.")), 1)

    def __call__(self, t: Batch, mask: Array | None, size: int) -> Array:
        """Those of the lanes that run, for accesses of `size` bytes."""
        for source in filter(None, (self._pointers, self._base, self._handle)):
            require_written(t, source, mask, "an address")
        offsets = self._pointers.get(t).astype(np.int64) * self._scale + self._offset
        if self._base is not None:
            offsets += self._base.get(t)
        if self._wraps:
            offsets &= 0xFFFFFFFF
        if self._is_local:
            return _running(offsets & ~_NOT_NULL, mask) + LOCAL
        if self._surface is None:
            return _running(offsets, mask)
        if self._handle is None:
            return self._within(t, self._surface, _running(offsets, mask), size)
        handles = _running(np.broadcast_to(self._handle.get(t), offsets.shape), mask)
        addresses = _running(offsets, mask)
        for handle in np.unique(handles[:1] if (handles == handles[:1]).all() else handles):
            chosen = handles == handle
            addresses[chosen] = self._within(t, f"handle {handle}", addresses[chosen], size)
        return addresses

    def _within(self, t: Batch, name: str, offsets: Array, size: int) -> Array:
        if name not in t.surfaces:
            raise KernelFaultError(f"no surface has the {name}")
        start, extent, _ = t.surfaces[name]
        if len(offsets) and offsets.max() + size > extent:
            raise out_of_bounds(int(offsets.max().astype(np.int32)), size, "a surface", extent)
        return offsets + start


def _running(x: Array, mask: Array | None) -> Array:
    """From rows of lanes to a list of those that run."""
    return x.reshape(-1, *x.shape[2:]) if mask is None else x[mask]


class Message:
    """Element `i` of each lane's vector lies in the `i`-th run of registers. A transposed message has one lane."""

    def __init__(self, instruction: Instruction, geometry: Geometry, listed: tuple[int, ...] = ()) -> None:
        """The registers of the addresses and the data may be `listed`, in place of the instruction's operands."""
        found = _MESSAGE.fullmatch(instruction.message)
        operation = found["operation"] if found else ""
        self._atomic = operation.removeprefix("atomic_") if operation.startswith("atomic_") else ""
        if found is None or (self._atomic and self._atomic not in atomics.ATOMICS):
            raise NotModelledError(f"the message {instruction.message!r} is not modelled")
        self._count, self._guard, self._stores = instruction.count, Guard(instruction), operation == "store"
        self._size, self._length = int(found["bits"]) // 8, int(found["length"] or 1)
        is_transposed = bool(found["transposed"])
        if is_transposed and self._count != 1:
            raise KernelFaultError("a transposed message has more than one lane")
        self._alignment = self._size if is_transposed or self._length > 1 or self._atomic else 1
        slot, register_bytes = 4 if found["padded"] else self._size, geometry.register_bytes

        def following(name: str) -> Iterator[int]:
            return itertools.count(geometry.start(name), register_bytes)

        def taken(kind: str, count: int, starts: Iterator[int]) -> Region:
            """The next elements, which begin a register."""
            per_register = register_bytes // TYPES[kind].itemsize
            registers = list(itertools.islice(starts, -(-count // per_register)))
            if registers == list(range(registers[0], registers[-1] + 1, register_bytes)):
                return general(kind, registers[0], count, geometry)
            firsts = [(start - min(registers)) // TYPES[kind].itemsize for start in registers]
            return Region(kind, min(registers), [first + index for first in firsts for index in range(per_register)])

        def vectors(starts: Iterator[int], length: int) -> list[Region]:
            counts = [length] if is_transposed else [self._count] * length
            return [taken(UNSIGNED[slot], count, starts) for count in counts]

        target, source, data = instruction.operands[:3]
        starts = (geometry.start(f"r{number}") for number in listed) if listed else following(source)
        self._addresses = _Addresses(found, taken(_POINTERS[found["address"]], self._count, starts))
        self._results = [] if target == "null" else vectors(following(target), self._length)
        length = atomics.ATOMICS[self._atomic][1] if self._atomic else self._length * self._stores
        self._data = vectors(starts if listed else following(data), length) if length else []

    def _outgoing(self, t: Batch, parts: list[Array], mask: Array | None) -> Array:
        """From the registers' layout to a row of bytes for each lane that runs."""
        vectors = np.stack(parts, axis=2).reshape(len(t.ids), self._count, -1)
        return np.ascontiguousarray(_running(vectors, mask), BITS[self._size]).view(np.uint8)

    def _incoming(self, t: Batch, rows: Array, mask: Array | None) -> list[Array]:
        vectors = rows.view(BITS[self._size])
        if mask is not None:
            running, vectors = vectors, np.zeros((*mask.shape, self._length), vectors.dtype)
            vectors[mask] = running
        vectors = vectors.reshape(len(t.ids), -1, len(self._results)).astype(self._results[0].dtype, copy=False)
        return [vectors[:, :, index] for index in range(len(self._results))]

    def _data_shadows(self, t: Batch, mask: Array | None) -> Array | None:
        shadows = [x.shadow(t) for x in self._data]
        if all(x is None for x in shadows):
            return None
        pairs = zip(self._data, shadows, strict=True)
        return self._outgoing(t, [np.zeros_like(x.get(t)) if shadow is None else shadow for x, shadow in pairs], mask)

    def _refuse_data(self, t: Batch, mask: Array | None) -> None:
        for source in self._data:
            require_written(t, source, mask, "a value that is stored")

    def __call__(self, t: Batch) -> None:
        if not (self._results or self._stores or self._atomic):  # A prefetch may name any address.
            return
        mask = self._guard.lanes(t, "the predicate of a message")
        if mask is not None:
            mask = np.broadcast_to(mask, (len(t.ids), self._count))
        size = self._size * self._length
        addresses = self._addresses(t, mask, size)
        if np.count_nonzero(addresses & self._alignment - 1):
            raise KernelFaultError(f"an address is not a multiple of {self._alignment}")
        threads = t.ids.repeat(self._count) if mask is None else t.ids[mask.nonzero()[0]]
        data: Array = np.empty((len(addresses), 0), np.uint8)
        shadows = None
        if self._data:
            data, shadows = self._outgoing(t, [x.get(t) for x in self._data], mask), self._data_shadows(t, mask)
        if self._stores:
            if not t.write(threads, addresses, data, shadows):
                self._refuse_data(t, mask)
            return
        if self._atomic:
            if shadows is not None and shadows.any():
                self._refuse_data(t, mask)
            rows, shadows = atomics.apply(t, self._atomic, threads, addresses, data, size), None
        else:
            rows, shadows = t.read(threads, addresses, size)
        if self._results:
            self._receive(t, rows, shadows, mask)

    def _receive(self, t: Batch, rows: Array, shadows: Array | None, mask: Array | None) -> None:
        doubts = None if shadows is None else self._incoming(t, shadows, mask)
        for index, (target, values) in enumerate(zip(self._results, self._incoming(t, rows, mask), strict=True)):
            target.put(t, values, mask, None if doubts is None else doubts[index])
            if doubts is not None:
                t.first_readers[target.start] = t.pc


class OlderBlockMessage:
    """With these, a kernel fetches its arguments or spills. Their words belong to each lane in turn."""

    def __init__(self, instruction: Instruction, geometry: Geometry) -> None:
        found = re.fullmatch(r"(oword aligned|hword scratch) block (read|write) x(\d)", instruction.message)
        target, header, data, *_, descriptor = instruction.operands
        is_scratch = instruction.message.startswith("hword")
        if found is None or not (is_scratch or (descriptor.endswith("FD") and found[2] == "read")):
            raise NotModelledError(f"the message {instruction.message!r} is not modelled")
        self._guard, self._stores = Guard(instruction), found[2] == "write"
        self._words = int(found[3]) * (8 if is_scratch else 4)
        self._registers = general("ud", geometry.start(data if self._stores else target), self._words, geometry)
        self._start = SCRATCH + 32 * (int(descriptor, 0) & 0xFFF) if is_scratch else PAYLOAD
        self._offset = None if is_scratch else general("ud", geometry.start(header) + 8, 1, geometry)

    def __call__(self, t: Batch) -> None:
        addresses = np.full((len(t.ids), 1), self._start) + 4 * np.arange(self._words)
        if self._offset is not None:
            require_written(t, self._offset, None, "an address")
            addresses += self._offset.get(t)
        lanes = self._guard.lanes(t, "the predicate of a message")
        mask = np.ones(addresses.shape, bool) if lanes is None else lanes[:, np.arange(self._words) % lanes.shape[1]]
        accesses = t.ids[mask.nonzero()[0]], addresses[mask]

        def as_rows(words: Array) -> Array:
            rows: Array = words[mask][:, None].view(np.uint8)
            return rows

        def as_words(rows: Array) -> Array:
            words = np.zeros(mask.shape, np.uint32)
            words[mask] = rows.view(np.uint32)[:, 0]
            return words

        if self._stores:
            shadow = self._registers.shadow(t)
            t.write(*accesses, as_rows(self._registers.get(t)), None if shadow is None else as_rows(shadow))
        else:
            rows, shadows = t.read(*accesses, 4)
            self._registers.put(t, as_words(rows), mask, None if shadows is None else as_words(shadows))
