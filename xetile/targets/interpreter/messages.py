"""Messages that load, store or update the memory at each lane's address, or a run of memory at one address."""

import functools
import re

import numpy as np

from xetile.targets.interpreter import atomics
from xetile.targets.interpreter.assembly import Instruction
from xetile.targets.interpreter.batch import Batch
from xetile.targets.interpreter.errors import KernelFaultError, NotModelledError
from xetile.targets.interpreter.memory import LOCAL, PAYLOAD, out_of_bounds
from xetile.targets.interpreter.operands import (
    BITS,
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

    def __init__(self, instruction: Instruction, geometry: Geometry) -> None:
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
        target, source, data = instruction.operands[:3]
        pointers = general(_POINTERS[found["address"]], geometry.start(source), self._count, geometry)
        self._addresses = _Addresses(found, pointers)
        slot = 4 if found["padded"] else self._size

        def vectors(name: str, length: int) -> list[Region]:
            if name.startswith("null"):
                return []
            if is_transposed:
                return [general(UNSIGNED[slot], geometry.start(name), length, geometry)]
            pitch = -(-self._count * slot // geometry.register_bytes) * geometry.register_bytes
            starts = (geometry.start(name) + index * pitch for index in range(length))
            return [general(UNSIGNED[slot], start, self._count, geometry) for start in starts]

        self._results = vectors(target, self._length)
        self._data = vectors(data, atomics.ATOMICS[self._atomic][1] if self._atomic else self._length)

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
            t.write(threads, addresses, data, shadows, functools.partial(self._refuse_data, t, mask))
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


class PayloadRead:
    """The older kind of block read, with which a kernel for Arc A or Meteor Lake fetches its arguments."""

    def __init__(self, instruction: Instruction, geometry: Geometry) -> None:
        found = re.search(r"oword aligned block read x(\d)$", instruction.message)
        if found is None or not instruction.operands[-1].endswith("FD") or not instruction.ignores_mask:
            raise NotModelledError(f"the message {instruction.message!r} is not modelled")
        self._size = 16 * int(found[1])
        self._target = general("ub", geometry.start(instruction.operands[0]), self._size, geometry)
        self._offset = general("ud", geometry.start(instruction.operands[1]) + 8, 1, geometry)

    def __call__(self, t: Batch) -> None:
        require_written(t, self._offset, None, "an address")
        rows, _ = t.read(t.ids, self._offset.get(t)[:, 0].astype(np.int64) + PAYLOAD, self._size)
        self._target.put(t, rows, None)
