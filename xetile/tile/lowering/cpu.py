"""The CPU: a sub-group is one work-item, and a register is a vector of one row's columns."""

import functools
from collections.abc import Callable
from typing import Any

from xetile.hardware import dtypes
from xetile.hardware.architectures import Target
from xetile.hardware.dtypes import DType
from xetile.hardware.engines import operand_types
from xetile.hardware.enums import cache_hint
from xetile.tile.lowering import cpu_edges, x86
from xetile.tile.lowering.arithmetic import Arithmetic
from xetile.tile.lowering.builtins import Builtins
from xetile.tile.lowering.code import GENERIC, I1, I32, I64, Code, Vector, register_type, stored_type
from xetile.tile.lowering.elements import from_memory, to_memory
from xetile.tile.lowering.emitter import Emitter, settled
from xetile.tile.memory import Pointer, Window
from xetile.tile.operations import per_word, to_vnni
from xetile.tile.values import Register, Tile

_CACHE_LINE = 64
_UNBOUNDED = 1 << 62


class Cpu(Emitter):
    def __init__(self, target: Target, code: Code) -> None:
        super().__init__(target, code)
        self.math, self.builtins, self.width = Arithmetic(code), Builtins(code, 1), target.width
        self.builtins.extensions.add(x86.EXTENSION)

    # Moving data between registers

    def splat(self, x: Register) -> Register:
        return self.code.broadcast(x, self.width)

    def columns(self, block: int) -> Register:
        return Vector(I32, self.width)(list(range(block * self.width, (block + 1) * self.width)))

    def exchange(self, x: Register, mask: int) -> Register:
        return self.code.shuffle(x, (lane ^ mask for lane in range(self.width)))

    def _padded(self, x: Tile, row: int, block: int) -> Register:
        inside = (row < x.shape[0] or x.shape[0] == 1) and block < x.blocks
        return x(row, block) if inside else Vector(register_type(x.dtype), self.width)(None)

    def transpose(self, x: Tile) -> Callable[[int, int], Register]:
        """Each square of registers swaps its 128-bit groups first, then the elements inside the groups."""
        width, memo = self.width, dict[Any, Any]()
        swaps = [1 << bit for bit in reversed(range(2, width.bit_length() - 1))]

        def stage(level: int, row: int, block: int) -> Register:
            if level == 0:
                return self._padded(x, row, block)
            if level <= len(swaps):
                bit = swaps[level - 1]
                high = row & bit
                order = [(lane & ~bit | high) + width * bool(lane & bit) for lane in range(width)]
            elif level == len(swaps) + 1:  # unpack low, unpack high
                bit, high = 1, row & 1
                order = [(lane & ~3) + 2 * high + (lane >> 1 & 1) + width * (lane & 1) for lane in range(width)]
            else:
                bit, high = 2, row & 2
                order = [(lane & ~2 | high) + width * bool(lane & 2) for lane in range(width)]
            sources = [(level - 1, row & ~bit | side, block) for side in (0, bit)]
            low_half, high_half = (self.once(memo, key, functools.partial(stage, *key)) for key in sources)
            return self.code.shuffle(low_half, order, high_half)

        def recipe(column: int, block: int) -> Register:
            place = column % width & ~3 | (column & 1) << 1 | column >> 1 & 1  # the last two stages swap two bits
            return stage(len(swaps) + 2, block * width + place, column // width)

        return recipe

    def to_vnni(self, x: Tile) -> Tile:
        code, count, words = self.code, per_word(x.dtype), Vector(I32, self.width)

        def side_by_side(row: int, block: int) -> Register:
            parts = [self._padded(x.T, row, block * count + part) for part in range(count)]
            parts = [code.bitcast(part, Vector(I32, self.width // count)) for part in parts]
            while len(parts) > 1:
                order = range(2 * parts[0].type.count)
                parts = [code.shuffle(low, order, high) for low, high in zip(parts[::2], parts[1::2], strict=True)]
            return parts[0]

        def interleaved(row: int, block: int) -> Register:
            parts = (code.zext(x(row * count + part, block), words) for part in range(count))
            return functools.reduce(code.or_, (code.shl(y, words(part * 32 // count)) for part, y in enumerate(parts)))

        if x.flipped is not None:
            return Tile((x.shape[1], x.shape[0] // count), dtypes.int32, side_by_side).T
        return Tile((x.shape[0] // count, x.shape[1]), dtypes.int32, interleaved)

    def unpack(self, word: Register, index: int, dtype: DType) -> Register:
        part = self.code.lshr(word, word.type(8 * dtype.itemsize * index))
        return self.code.trunc(part, Vector(stored_type(dtype), self.width))

    # Memory

    def _address(self, window: Window) -> Register:
        surface, code = window.surface, self.code
        start = code.add(code.mul(self.wide(window.row), self.wide(surface.row_stride)), self.wide(window.col))
        return code.at(surface.base.register, start)

    def _locate(self, window: Window, reading: bool) -> tuple[Callable[[int, int], Register], Callable[[], None]]:
        """The address of each element, and a copy to run before reading them or after writing them."""
        code, surface, (height, width) = self.code, window.surface, window.shape

        def addressing(first: Register, pitch: Register) -> Callable[[int, int], Register]:
            return lambda row, col: code.at(code.at(first, code.mul(pitch, I64(row))), col)

        if surface.row_major and surface.rows is None and surface.cols is None:
            return addressing(self._address(window), self.wide(surface.row_stride)), lambda: None
        private = code.private(stored_type(window.dtype), -(-height * width // cpu_edges.CHUNK) * cpu_edges.CHUNK)
        extents = [_UNBOUNDED if extent is None else extent for extent in (surface.rows, surface.cols)]
        sizes = window.row, window.col, height, width, *extents, surface.row_stride, surface.col_stride
        geometry = [self.wide(size) for size in sizes]
        edge = I1(True)
        if surface.row_major:
            slack = [code.sub(code.sub(geometry[4 + axis], geometry[2 + axis]), geometry[axis]) for axis in (0, 1)]
            edge = code.icmp_signed("<", functools.reduce(code.or_, slack + geometry[:2]), I64(0))

        def copy() -> None:
            with code.if_then(edge, likely=False):
                elements = self.elements(surface.base)
                cpu_edges.copy(code, elements, private, geometry, reading=reading, dense=surface.row_major)

        if not surface.row_major:
            return addressing(private, I64(width)), copy
        generic = private.type.pointee.as_pointer(GENERIC)
        places = (code.addrspacecast(pointer, generic) for pointer in (private, self._address(window)))
        return addressing(code.select(edge, *places), code.select(edge, I64(width), geometry[6])), copy

    def _readable(self, window: Window) -> Callable[[int, int], Register]:
        def locate() -> Callable[[int, int], Register]:
            address, fill = self._locate(window, reading=True)
            fill()
            return address

        address: Callable[[int, int], Register] = window.read("address", locate)
        return address

    def load(self, window: Window) -> Tile:
        if window.surface.column_major:
            return self.load(window.T).T

        def read(row: int, block: int) -> Register:
            first, count = self._readable(window)(row, block * self.width), window.shape[1] - block * self.width
            if count >= self.width:
                value = self.code.read(first, self.width)
            else:
                parts = [self.code.read(self.code.at(first, col)) for col in range(count)]
                value = self.code.bundle(parts + parts[-1:] * (self.width - count))
            return from_memory(self.code, value, window.dtype)

        x = Tile(window.shape, window.dtype, lambda *cell: window.read(cell, lambda: read(*cell)))
        x.window = window
        return x

    def store(self, window: Window, x: Tile) -> None:
        if window.surface.column_major:
            return self.store(window.T, x.T)
        registers = {cell: to_memory(self.code, x(*cell)) for cell in x.cells}
        address, drain = self._locate(window, reading=False)
        for (row, block), register in registers.items():
            first, count = block * self.width, x.shape[1] - block * self.width
            if count >= self.width:
                self.code.write(address(row, first), register)
            else:
                for col in range(count):
                    self.code.write(address(row, first + col), self.code.part(register, col))
        return drain()

    def prefetch(self, window: Window) -> None:
        """x86 ignores a prefetch of a bad address, so there are no edges."""
        if window.surface.column_major:
            self.prefetch(window.T)
        elif window.surface.row_major:
            code, first, pitch = self.code, self._address(window), self.wide(window.surface.row_stride)
            for row in range(window.shape[0]):
                for col in range(0, window.shape[1], _CACHE_LINE // window.dtype.itemsize):
                    address = code.at(code.at(first, code.mul(pitch, I64(row))), col)
                    x86.prefetch(code, address, window.hints.l1 != cache_hint.uncached)

    def _in_private(self, x: Tile) -> Register:
        memory = self.code.private(stored_type(x.dtype), len(x.cells) * self.width)
        for index, cell in enumerate(x.cells):
            self.code.write(self.code.at(memory, index * self.width), to_memory(self.code, x(*cell)))
        return memory

    def _each_element(self, offsets: Tile, mask: Tile, move: Callable[[Register, Register], None]) -> None:
        code = self.code
        places, wanted = self._in_private(offsets), self._in_private(mask)
        with (
            code.counting(I64(0), I64(len(offsets.cells) * self.width)) as index,
            code.if_then(from_memory(code, code.read(code.at(wanted, index)), dtypes.bool_)),
        ):
            move(index, code.read(code.at(places, index)))

    def gather(self, base: Pointer, offsets: Tile, mask: Tile) -> Tile:
        code, elements = self.code, self.elements(base)
        like = Tile(offsets.shape, base.dtype, lambda *_: Vector(register_type(base.dtype), self.width)(None))
        values = self._in_private(like)
        self._each_element(offsets, mask, lambda i, offset: code.write(code.at(values, i), elements.read(code, offset)))
        rows = (code.read(code.at(values, index * self.width), self.width) for index in range(len(like.cells)))
        return self.from_registers(like, [from_memory(code, register, base.dtype) for register in rows])

    def scatter(self, base: Pointer, offsets: Tile, mask: Tile, x: Tile) -> None:
        code, elements, values = self.code, self.elements(base), self._in_private(x)
        self._each_element(offsets, mask, lambda i, offset: elements.write(code, offset, code.read(code.at(values, i))))

    # Products

    def _element(self, x: Tile, row: int, col: int) -> Register:
        """One element, read straight from memory where that is still possible: a broadcast from memory is free."""
        if x.flipped is not None:
            return self._element(x.flipped, col, row)
        if x.window is not None and self.is_fresh(x.window):
            return self.code.read(self._readable(x.window)(row, col))
        return self.code.part(x(row, col // self.width), col % self.width)

    def _dot(self, types: tuple[DType, DType], acc_type: DType, a: Register, b: Register, acc: Register) -> Register:
        if types[0] == acc_type:
            return self.math.apply("fma", acc_type, a, b, acc)
        if not self.target.emulated:
            return x86.dot(self.code, types[0], a, b, acc)
        for part in range(per_word(types[0])):
            pairs = zip((a, b), types, strict=True)
            factors = (self.math.convert(self.unpack(word, part, kind), kind, acc_type) for word, kind in pairs)
            acc = self.math.apply("fma", acc_type, *factors, acc)
        return acc

    def _operands(self, a: Tile, b: Tile, acc: Tile) -> tuple[Tile, Tile, Callable[..., Register]]:
        types = operand_types(self.target, a.dtype, b.dtype, acc.dtype)
        return a.astype(types[0]), b.astype(types[1]), functools.partial(self._dot, types, acc.dtype)

    def mma(self, a: Tile, b: Tile, acc: Tile, engine: str) -> Tile:
        a, b, dot = self._operands(a, b, acc)
        a, b = to_vnni(a.T).T, to_vnni(b)
        sums = {cell: acc(*cell) for cell in acc.cells}
        for k in range(b.shape[0]):
            row_of_b = [b(k, block) for block in range(acc.blocks)]
            for row in range(acc.shape[0]):
                x = self.splat(self._element(a, row, k))
                for block, y in enumerate(row_of_b):
                    sums[row, block] = dot(x, y, sums[row, block])
        return settled(acc, sums)

    def fold(self, a: Tile, b: Tile, acc: Tile) -> Tile:
        a, b, dot = self._operands(a, b, acc)
        a, b = to_vnni(a.T).T, to_vnni(b.T).T
        sums = {cell: acc(*cell) for cell in acc.cells}
        for row, block in b.cells:
            cell = row, block % acc.blocks
            sums[cell] = dot(a(row, block), b(row, block), sums[cell])
        return settled(acc, sums)
