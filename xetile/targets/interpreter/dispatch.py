"""What the driver and the hardware set up for a launch: the arguments, the first registers and each thread's memory."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from xetile.targets.interpreter.batch import Batch
from xetile.targets.interpreter.errors import NotModelledError
from xetile.targets.interpreter.memory import CONSTANTS, LOCAL, PAYLOAD, PRIVATE, SCRATCH, Allocation, Space, merged
from xetile.targets.interpreter.operands import Geometry
from xetile.targets.interpreter.races import LARGEST_PIECE
from xetile.targets.interpreter.threads import CONTROL, GENERAL, MESSAGE, STATE, Array
from xetile.targets.interpreter.zebin import KernelInfo

BATCH_THREADS = 256  # More of them would not fit the processor's caches.
_BATCH_BYTES = 64 << 20  # of the threads' own memory
_SLACK = 512  # bytes; a kernel fetches its arguments in whole registers

Extents = tuple[int, int, int]


class Pointer(NamedTuple):
    """An argument that points into an allocation."""

    address: int
    allocation: Allocation


class LocalMemory(NamedTuple):
    """An argument that asks for so many bytes of it."""

    size: int


Argument = Pointer | LocalMemory | bytes


def _aligned(size: int, unit: int) -> int:
    return -(-size // unit) * unit


class Dispatch:
    def __init__(
        self,
        info: KernelInfo,
        geometry: Geometry,
        constants: bytes,
        arguments: Sequence[Argument],
        groups: Extents,
        local: Extents,
    ) -> None:
        self._info, self._geometry, self._arguments, self._groups, self._local = (
            info,
            geometry,
            arguments,
            groups,
            local,
        )
        self._constants = np.frombuffer(constants, np.uint8)
        self._simd = info.number("simd_size")
        self.members = -(-math.prod(local) // self._simd)
        self._local_bytes = info.number("slm_size")
        self._own_bytes = {"scratch": 0, "global": 0}
        for buffer in info.items("per_thread_memory_buffers"):
            self._own_bytes[buffer["type"]] += int(buffer["size"]) * (self._simd if "is_simt_thread" in buffer else 1)
        self._own_bytes["global"] = max(self._own_bytes["global"], info.number("private_size"))
        scratch = Allocation(SCRATCH, self._own_bytes["scratch"])
        self._surfaces = {"ss": scratch, "handle 0": scratch}
        for entry in info.items("binding_table_indices"):
            self._surfaces[f"bti {entry['bti_value']}"] = self._allocation_of(entry)
        self._inline, self._payload = self._lay_out_payload()
        self._surfaces["bti 255"] = Allocation(PAYLOAD, len(self._payload))

    def _pointer_of(self, item: dict[str, str]) -> Pointer:
        if item.get("arg_type") == "const_base":
            return Pointer(CONSTANTS, Allocation(CONSTANTS, len(self._constants)))
        argument = self._arguments[int(item["arg_index"])]
        if not isinstance(argument, Pointer):
            raise TypeError(f"argument {item['arg_index']} must be a pointer, not {type(argument).__name__}")
        return argument

    def _allocation_of(self, item: dict[str, str]) -> Allocation:
        return self._pointer_of(item).allocation

    def _value(self, item: dict[str, str]) -> bytes:
        """Of one entry of the kernel's list of arguments."""
        kind, mode = item["arg_type"], item.get("addrmode")
        argument = self._arguments[int(item["arg_index"])] if "arg_index" in item else None
        sizes = {
            "local_size": self._local,
            "enqueued_local_size": self._local,
            "group_count": self._groups,
            "global_size": np.multiply(self._groups, self._local),
            "global_id_offset": (0, 0, 0),
            "work_dimensions": (3,),
        }
        addresses = {"private_base_stateless": PRIVATE, "indirect_data_pointer": PAYLOAD, "scratch_pointer": 0}
        if kind in sizes:
            return np.array(sizes[kind], np.uint32).tobytes()
        if kind == "arg_byvalue" and isinstance(argument, bytes):
            return argument[int(item.get("source_offset", 0)) :]
        if "bti_value" in item:
            self._surfaces[f"bti {item['bti_value']}"] = self._allocation_of(item)
        if mode == "slm" and isinstance(argument, LocalMemory):
            number = _aligned(self._local_bytes, int(item.get("slm_alignment", 16)))
            self._local_bytes = number + argument.size
        elif mode == "bindless":
            number = len(self._surfaces) << 6
            self._surfaces[f"handle {number}"] = self._allocation_of(item)
        elif kind in ("arg_bypointer", "buffer_address", "const_base"):
            number = self._pointer_of(item).address
        elif kind == "buffer_offset":
            number = self._pointer_of(item).address - self._allocation_of(item).address
        elif kind in addresses:
            number = addresses[kind]
        else:
            raise NotModelledError(f"an argument of the kind {kind} is not modelled")
        return number.to_bytes(8, "little")

    def _lay_out_payload(self) -> tuple[Array, Array]:
        """The arguments that come in a register; and the rest, with each thread's local ids, which the kernel loads."""
        inline_bytes = self._info.number("inline_data_payload_size")
        shared = bytearray(self._info.argument_bytes)
        for item in self._info.items("payload_arguments"):
            offset, value = int(item["offset"]), self._value(item)[: int(item["size"])]
            shared[offset : offset + len(value)] = value
        own = b""
        for item in self._info.items("per_thread_payload_arguments"):
            if item["arg_type"] != "local_id":
                raise NotModelledError(f"an argument of the kind {item['arg_type']} is not modelled")
            flat = np.arange(self.members * self._simd).reshape(self.members, self._simd)
            ids = np.zeros((self.members, 3, max(self._simd, self._geometry.register_bytes // 2)), np.uint16)
            ids[:, :, : self._simd] = np.stack(
                np.unravel_index(flat % math.prod(self._local), self._local[::-1])[::-1], axis=1
            )
            own = ids.reshape(self.members, -1).view(np.uint8)[:, : int(item["size"])].tobytes()
        payload = np.frombuffer(shared + own + bytes(_SLACK), np.uint8)
        return payload[:inline_bytes], payload[inline_bytes:]

    def batches(self, reachable: Iterable[Allocation]) -> Iterator[tuple[Batch, int]]:
        """Each with the number of its first work-group."""
        allocations = [x.allocation for x in self._arguments if isinstance(x, Pointer)]
        shared = [Space.of(allocation) for allocation in merged([*allocations, *reachable])]
        shared.append(Space("a constant", CONSTANTS, len(self._constants), self._constants, writable=False))
        shared.append(Space("the block of arguments", PAYLOAD, len(self._payload), self._payload, writable=False))
        threads = min(BATCH_THREADS, _BATCH_BYTES // max(1, sum(self._own_bytes.values())))
        total, at_once = math.prod(self._groups), max(1, threads // self.members)
        for first in range(0, total, at_once):
            yield self._batch(np.arange(first, min(total, first + at_once)), shared), first

    def _batch(self, groups: Array, shared: list[Space]) -> Batch:
        members, (register_bytes, registers) = self.members, self._geometry
        count, member = len(groups) * members, np.tile(np.arange(members), len(groups))
        active = member[:, None] * self._simd + np.arange(self._simd) < math.prod(self._local)
        local = Space.copies("local memory", LOCAL, _aligned(self._local_bytes, LARGEST_PIECE), count, members)
        # The kernel finds its private memory by the number of its hardware thread, which is zero for all of these.
        own = [
            Space.copies("scratch memory", SCRATCH, self._own_bytes["scratch"], count, 1),
            Space.copies("private memory", PRIVATE, self._own_bytes["global"], count, 1),
        ]
        batch = Batch(active, registers * register_bytes, local, [*shared, *own], self._surfaces)
        header = np.zeros((count, register_bytes // 4), np.uint32)
        header[:, 7], header[:, 6], header[:, 1] = np.unravel_index(groups.repeat(members), self._groups[::-1])
        header[:, 2] = member | members << 24
        if register_bytes == 64:
            header.view(np.uint64)[:, 7] = PAYLOAD
        state = np.zeros((count, 4), np.uint32)
        state[:, 2:] = np.packbits(batch.active, axis=1, bitorder="little").view(np.uint32)
        batch.preset(GENERAL, header)
        batch.preset(GENERAL + register_bytes, self._inline)
        batch.preset(STATE, state)
        for start in CONTROL, MESSAGE:
            batch.preset(start, np.zeros(4, np.uint32))
        return batch
