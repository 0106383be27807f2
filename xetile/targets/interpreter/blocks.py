"""2D block messages. Elements outside the surface read as zero, and are not written.

The rules for a surface are those of cl_intel_subgroup_2d_block_io 1.1.0, which is stricter about the pitch than
SPV_INTEL_2d_block_io. The limits of a block are the vISA verifier's, and its layout is the vISA manual's.
"""

import functools
import re

import numpy as np

from xetile.targets.interpreter.assembly import Instruction
from xetile.targets.interpreter.batch import Batch
from xetile.targets.interpreter.errors import KernelFaultError, NotModelledError
from xetile.targets.interpreter.messages import HINTS
from xetile.targets.interpreter.operands import (
    BITS,
    UNSIGNED,
    Geometry,
    Guard,
    UnwrittenError,
    general,
    require_written,
)
from xetile.targets.interpreter.threads import Array

_MESSAGE = re.compile(
    rf"(?P<operation>load|store)_block2d\.ugm\.d(?P<bits>8|16|32|64)(?P<order>[tv]?)\.a64{HINTS}"
    r"(?:(?:\.flat| )\[(?:A|src0)(?:\+\((?P<x>-?\w+), ?(?P<y>-?\w+)\))?\])?"
)
_MOST = 1 << 24


def _check_surface(base: Array, width: Array, height: Array, pitch: Array, left: Array, size: int) -> None:
    """`left` is in bytes."""
    word = max(4, size)
    rules = {
        "its base must be a multiple of 64 bytes": base & 63 == 0,
        "its width must be 64 to 2**24 bytes": (width >= 64) & (width <= _MOST),
        f"its width must be a multiple of {word} bytes": width & word - 1 == 0,
        "its height must be 1 to 2**24 rows": (height > 0) & (height <= _MOST),
        "its pitch must be at least its width, and a multiple of 16 bytes": (pitch >= width) & (pitch & 15 == 0),
        "its first column must be at a multiple of 4 bytes": left & 3 == 0,
    }
    for rule, holds in rules.items():
        if not holds.all():
            at = holds.argmin()
            facts = f"base {base[at]:#x}, width {width[at]}, height {height[at]}, pitch {pitch[at]}"
            raise KernelFaultError(f"a 2D block message breaks a rule: {rule} ({facts}, column {left[at] // size})")


class _Block:
    """`count` blocks side by side, each of `height` rows of `width` elements."""

    def __init__(self, shape: int, size: int, order: str, stores: bool, register_bytes: int) -> None:
        width, self.height, count = (shape & 0xFF) + 1, (shape >> 8 & 0xFF) + 1, (shape >> 16 & 0xF) + 1
        self.row_bytes, per_word = width * count * size, max(1, 4 // size)
        rules = {
            "a row takes at most 64 bytes": self.row_bytes <= 64,
            "a block's width is a multiple of 4 bytes": width % per_word == 0,
            "a load takes at most 32 rows, and a store 8": self.height <= (8 if stores else 32),
            "there are 1, 2 or 4 blocks, and at most 2 of words": count in (1, 2, 4) and count * size <= 8,
            "a store or a transposed load has one block": count == 1 or not (stores or order == "t"),
            "only a load of 32 or 64 bits is transposed": order != "t" or (size >= 4 and not stores),
            "only a load of 8 or 16 bits is packed": order != "v" or (size < 4 and not stores),
        }
        for rule in (rule for rule, holds in rules.items() if not holds):
            facts = f"{count} blocks of {self.height} rows of {width} elements of {size} bytes"
            raise KernelFaultError(f"a 2D block message breaks a rule: {rule} ({facts})")
        row, block, column = np.indices((self.height, count, width)).reshape(3, -1)
        along, across, length, lines = (
            (row, column, self.height, width) if order == "t" else (column, row, width, self.height)
        )
        packed, per_register = per_word if order == "v" else 1, register_bytes // size
        pitch = 1 << (length - 1).bit_length()
        room = -(-pitch * (lines + -lines % packed) // per_register) * per_register
        self.registers = count * room // per_register
        # Where each element lies in the registers, and for each place there its element, or else one past the last.
        self.places = block * room + across // packed * packed * pitch + along * packed + across % packed
        self.elements = np.full(count * room, len(self.places))
        self.elements[self.places] = np.arange(len(self.places))


_block = functools.cache(_Block)


class BlockMessage:
    def __init__(self, instruction: Instruction, geometry: Geometry) -> None:
        found = _MESSAGE.fullmatch(instruction.message)
        if found is None:
            raise NotModelledError(f"the message {instruction.message!r} is not modelled")
        self._guard, self._geometry, self._order = Guard(instruction), geometry, found["order"]
        self._stores, self._size = found["operation"] == "store", int(found["bits"]) // 8
        self._shift = int(found["x"] or "0", 0), int(found["y"] or "0", 0)
        target, header, data = instruction.operands[:3]
        self._header = general("d", geometry.start(header), 8, geometry)
        self._payload = data if self._stores else target
        received = re.search(r"rd:(\d+)$", instruction.lengths)
        self._registers = int(received[1]) if received else None  # The descriptor of a `sendg` has no length.
        if self._stores:
            self._registers = int(data.partition(":")[2])

    def __call__(self, t: Batch) -> None:
        mask = self._guard.lanes(t, "the predicate of a message")
        mask = None if mask is None or mask[:, 0].all() else mask[:, :1]
        runs = slice(None) if mask is None else mask[:, 0]
        threads = t.ids[runs]
        if not len(threads):
            return
        if not t.active[threads, :16].all() or t.simd != 16:
            raise KernelFaultError("a 2D block message breaks a rule: all 16 lanes of a sub-group must send it")
        require_written(t, self._header, mask, "the description of a 2D block")
        low, high, width, height, pitch, left, top, shapes = self._header.get(t)[runs].astype(np.int64).T
        base, left = high << 32 | low & 0xFFFFFFFF, (left + self._shift[0]) * self._size
        width, height, pitch = width + 1, height + 1, pitch + 1
        _check_surface(base, width, height, pitch, left, self._size)
        if (shapes != shapes[0]).any():
            raise NotModelledError("blocks of different shapes in one instruction are not modelled")
        block = _block(int(shapes[0]), self._size, self._order, self._stores, self._geometry.register_bytes)
        if self._payload.startswith("null"):  # It is a prefetch.
            return
        if self._registers not in (None, min(block.registers, 31)):  # The descriptor's field cannot hold 32.
            raise KernelFaultError(
                f"the block takes {block.registers} registers, but the message has {self._registers}"
            )
        # Whole rows move at once, unless a block crosses the left or the right edge.
        is_whole = ((left >= 0) & (left + block.row_bytes <= width)).all()
        unit = block.row_bytes if is_whole else 4
        y = (top + self._shift[1])[:, None] + np.arange(block.height)
        x = left[:, None] + np.arange(0, block.row_bytes, unit)
        inside = ((y >= 0) & (y < height[:, None]))[:, :, None] & ((x >= 0) & (x < width[:, None]))[:, None]
        addresses = (base[:, None] + y * pitch[:, None])[:, :, None] + x[:, None]
        inside = inside.reshape(len(threads), -1)
        accesses = threads.repeat(inside.sum(axis=1)), addresses.reshape(inside.shape)[inside]
        (self._store if self._stores else self._load)(t, block, mask, inside, accesses)

    def _load(self, t: Batch, block: _Block, mask: Array | None, inside: Array, accesses: tuple[Array, Array]) -> None:
        unit = block.row_bytes * block.height // inside.shape[1]
        rows, shadows = t.read(*accesses, unit)
        if shadows is not None:
            raise NotModelledError("a 2D block load of private memory that nothing wrote is not modelled")
        # The zeros after the last unit are those that pad the registers.
        units = np.zeros((len(inside), inside.shape[1] + 2), f"V{unit}")
        units[:, :-2][inside] = rows.view(units.dtype)[:, 0]
        loaded = units.view(BITS[self._size]).take(block.elements, axis=1)
        if mask is not None:
            running, loaded = loaded, np.zeros((len(mask), loaded.shape[1]), loaded.dtype)
            loaded[mask[:, 0]] = running
        start = self._geometry.start(self._payload)
        general(UNSIGNED[self._size], start, len(block.elements), self._geometry).put(t, loaded, mask)

    def _store(self, t: Batch, block: _Block, mask: Array | None, inside: Array, accesses: tuple[Array, Array]) -> None:
        source = general(UNSIGNED[self._size], self._geometry.start(self._payload), len(block.elements), self._geometry)

        def rows(registers: Array) -> Array:
            elements = (registers if mask is None else registers[mask[:, 0]]).take(block.places, axis=1)
            chosen: Array = elements.view(np.uint8).reshape(*inside.shape, -1)[inside]
            return chosen

        shadow = source.shadow(t)
        if not t.write(*accesses, rows(source.get(t)), None if shadow is None else rows(shadow)):
            raise UnwrittenError(t, source, "a value that is stored")
