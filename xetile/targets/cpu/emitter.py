"""The CPU: a sub-group is one work-item, and a register is a vector of one row's columns."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

from xetile.base import dtypes
from xetile.base.dtypes import DType
from xetile.compiler import elementary
from xetile.compiler.code import F32, GENERIC, I1, I16, I32, I64, Vector, register_type, stored_type
from xetile.compiler.context import emitter
from xetile.compiler.descriptors import Pointer
from xetile.compiler.elements import from_memory, to_memory
from xetile.compiler.emitter import Emitter, settled
from xetile.compiler.hints import Hints
from xetile.compiler.values import Register, Tile
from xetile.compiler.windows import Window
from xetile.compiler.work_group import WorkGroup
from xetile.core import Backend, Parameters, round_up
from xetile.hardware.enums import atomic_op, cache_hint
from xetile.targets.cpu import edges, large_tiles, scattered, x86
from xetile.targets.cpu.large_tiles import Address, addressing
from xetile.targets.cpu.work_group import CpuWorkGroup
from xetile.targets.spirv.builtins import SpirvBuiltins
from xetile.targets.spirv.code import SpirvArithmetic, SpirvCode
from xetile.tile.products import per_word, to_vnni

_CACHE_LINE = 64
_UNBOUNDED = 1 << 62
_LONGEST = 512  # instructions of an unrolled mma


def _streams(hints: Hints) -> bool:
    return hints.l2 == cache_hint.uncached and hints.l1 in (cache_hint.uncached, cache_hint.streaming)


class _Arithmetic(SpirvArithmetic):
    """The activations' functions are in line. A call would cost every register, and only SYCL could link it."""

    def function(self, name: str, x: Any, *more: Any) -> Any:
        if name == "rsqrt":
            ones = [1.0] * x.type.count if isinstance(x.type, ir.VectorType) else 1.0
            return self.code.fdiv(ir.Constant(x.type, ones), self.function("sqrt", x))
        if name not in ("exp", "log2", "tanh", "erfc") or x.type != Vector(F32, emitter().target.width):
            return super().function(name, x, *more)
        return getattr(elementary, name)(Tile((1, x.type.count), dtypes.float32, lambda *_: x))(0, 0)

    def _widen(self, x: Any, source: DType) -> Any:
        if source == dtypes.float16 and x.type == Vector(I16, emitter().target.width):
            return x86.widen_halves(self.code, x)
        return super()._widen(x, source)


class Cpu(Emitter):
    builtins: SpirvBuiltins

    def __init__(self, target: Backend, parameters: Parameters) -> None:
        # The kernel has its own vectors, so the driver must not vectorise across work-items.
        code = SpirvCode.of(parameters, False, vec_type_hint=[Vector(I32, 8)(ir.Undefined), I32(1)])
        super().__init__(target, code)
        self.math, self.builtins, self.width = _Arithmetic(code), SpirvBuiltins(code, 1), target.width
        self.builtins.extensions.add(x86.EXTENSION)
        self._carried: list[Register] = []

    def work_group(self, survey: WorkGroup) -> WorkGroup:
        return CpuWorkGroup(self, survey)

    # Moving data between registers

    def splat(self, x: Register) -> Register:
        return self.code.broadcast(x, self.width)

    def columns(self, block: int) -> Register:
        return Vector(I32, self.width)(list(range(block * self.width, (block + 1) * self.width)))

    def exchange(self, x: Register, mask: int) -> Register:
        return self.code.shuffle(x, (lane ^ mask for lane in range(self.width)))

    def permute(self, x: Register, first: int, step: int) -> Register:
        return self.code.shuffle(x, ((first + lane * step) % self.width for lane in range(self.width)))

    def _flatten(self, values: Sequence[Any]) -> list[list[Register]]:
        """A large tile crosses control flow as a copy. A copy may be a source too, so all are read first."""
        large = [isinstance(x, Tile) and large_tiles.is_large(self, x) for x in values]
        sources: list[Any] = [
            self._apart(x) if big else super(Cpu, self)._flatten([x])[0] for x, big in zip(values, large, strict=True)
        ]
        return [[large_tiles.copy(self, y, x)] if big else y for x, y, big in zip(values, sources, large, strict=True)]

    def _apart(self, x: Tile) -> Any:
        address = large_tiles.private_address(self, x)
        carried = x.stowed is not None and x.stowed in self._carried
        return large_tiles.private_address(self, x, large_tiles.copy(self, address, x)) if carried else address

    def from_registers(self, like: Tile, registers: list[Register]) -> Tile:
        """`_flatten` gives a large tile's address, but numba carries any tile as its registers."""
        if not registers[0].type.is_pointer:
            return super().from_registers(like, registers)
        self._carried.append(registers[0])
        return large_tiles.stowed_in(self, like, registers[0])

    def _padded(self, x: Tile, row: int, block: int) -> Register:
        inside = (row < x.shape[0] or x.shape[0] == 1) and block < x.blocks
        return x(row, block) if inside else Vector(register_type(x.dtype), self.width)(None)

    def transposed(self, x: Tile) -> Tile:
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
            sources: list[Any] = [(level - 1, row & ~bit | side, block) for side in (0, bit)]
            low_half, high_half = (self.once(memo, key, functools.partial(stage, *key)) for key in sources)
            return self.code.shuffle(low_half, order, high_half)

        def recipe(column: int, block: int) -> Register:
            place = column % width & ~3 | (column & 1) << 1 | column >> 1 & 1  # the last two stages swap two bits
            return stage(len(swaps) + 2, block * width + place, column // width)

        return Tile((x.shape[1], x.shape[0]), x.dtype, recipe)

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

    def _locate(self, window: Window, reading: bool) -> tuple[Address, Callable[[], None]]:
        """The address of each element, and a copy to run before reading them or after writing them."""
        code, surface, (height, width) = self.code, window.surface, window.shape
        if surface.row_major and surface.rows is None and surface.cols is None:
            return addressing(code, self._address(window), self.wide(surface.row_stride)), lambda: None
        room = round_up(height * width, edges.CHUNK) + edges.SLACK // window.dtype.itemsize
        private = code.private(stored_type(window.dtype), room)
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
                if surface.row_major and edges.can_mask(self.target, elements, width):
                    edges.copy_masked(
                        code, self.target, self._address(window), private, geometry, window.shape, reading
                    )
                else:
                    edges.copy(code, elements, private, geometry, reading=reading, dense=surface.row_major)

        if not surface.row_major:
            return addressing(code, private, I64(width)), copy
        generic = private.type.pointee.as_pointer(GENERIC)
        places = (code.addrspacecast(pointer, generic) for pointer in (private, self._address(window)))
        return addressing(code, code.select(edge, *places), code.select(edge, I64(width), geometry[6])), copy

    def _readable(self, window: Window) -> Address:
        def locate() -> Address:
            found, fill = self._locate(window, reading=True)
            fill()
            return found

        readable: Address = window.read("address", locate)
        return readable

    def load(self, window: Window) -> Tile:
        if window.surface.column_major:
            return self.load(window.T).T

        def read(row: int, block: int) -> Register:
            first, count = self._readable(window)(I64(row), block * self.width), window.shape[1] - block * self.width
            return from_memory(self.code, scattered.read_run(self, first, count), window.dtype)

        x = Tile(window.shape, window.dtype, lambda *cell: window.read(cell, lambda: read(*cell)))
        x.window = window
        return x

    def store(self, window: Window, x: Tile) -> None:
        if window.surface.column_major:
            return self.store(window.T, x.T)
        if large_tiles.is_large(self, x) and x.stowed is None and x.shape[0] * x.blocks > _LONGEST // 8:
            x = large_tiles.stowed_in(self, x, scattered.in_private(self, x))
        if x.stowed is not None and x.shape[1] % self.width == 0:
            return self._store_rows(window, x)
        registers = {cell: to_memory(self.code, x(*cell)) for cell in x.cells}
        address, drain = self._locate(window, reading=False)
        for (row, block), register in registers.items():
            first, count = address(I64(row), block * self.width), x.shape[1] - block * self.width
            scattered.write_run(self, first, register, count, _streams(window.hints))
        return drain()

    def _store_rows(self, window: Window, x: Tile) -> None:
        source, (address, drain) = large_tiles.private_address(self, x), self._locate(window, reading=False)
        with self.code.counting(I64(0), I64(x.shape[0])) as row:
            for col in range(0, x.shape[1], self.width):
                register = self.code.read(source(row, col), self.width)
                scattered.write_run(self, address(row, col), register, self.width, _streams(window.hints))
        drain()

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

    def gather(self, base: Pointer, offsets: Tile, mask: Tile, hints: Hints) -> Tile:
        return scattered.gather(self, base, offsets, mask)

    def scatter(self, base: Pointer, offsets: Tile, mask: Tile, x: Tile, hints: Hints) -> None:
        scattered.scatter(self, base, offsets, mask, x)

    def atomic_scatter(
        self, op: atomic_op, base: Pointer, offsets: Tile, mask: Tile, operands: list[Tile], hints: Hints
    ) -> Tile:
        def update(offset: Register, *values: Register) -> Register:
            return self.atomic(op, base.dtype, self.code.at(base.register, offset), list(values), hints)

        olds = scattered.each_element(self, base, offsets, mask, operands, update)
        return (
            olds if olds.shape[1] > 1 else Tile(olds.shape, olds.dtype, lambda *cell: self.permute(olds(*cell), 0, 0))
        )

    def load_runs(self, runs: scattered.Runs, count: int) -> Tile:
        return scattered.load_runs(self, runs, count)

    def store_runs(self, runs: scattered.Runs, x: Tile, hints: Hints) -> None:
        scattered.store_runs(self, runs, x, _streams(hints))
        self.memory_changed()

    # Products

    def depth(self, a: DType, b: DType, acc: DType, engine: str) -> int:
        return per_word(self.target.operand_types(a, b, acc)[0])

    def element(self, x: Tile, row: int, col: int) -> Register:
        """One element, read straight from memory where that is still possible: a broadcast from memory is free."""
        if x.flipped is not None:
            return self.element(x.flipped, col, row)
        if x.window is not None and self.is_fresh(x.window):
            return from_memory(self.code, self.code.read(self._readable(x.window)(I64(row), col)), x.dtype)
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
        types = self.target.operand_types(a.dtype, b.dtype, acc.dtype)
        if dtypes.bfloat16 in (a.dtype, b.dtype) and not self.may_flush:
            types = acc.dtype, acc.dtype
        return a.astype(types[0]), b.astype(types[1]), functools.partial(self._dot, types, acc.dtype)

    def _addressed(self, x: Tile) -> Address:
        """Where a loop can read the elements: in place, if memory still has them."""
        if x.window is not None and self.is_fresh(x.window):
            return self._readable(x.window)
        if x.flipped is not None and (x.flipped.window is not None or x.flipped.stowed is not None):
            turned = self._addressed(x.flipped)
            return lambda row, col: turned(col, row)
        return large_tiles.private_address(self, x)

    def _packed(self, x: Tile) -> Address:
        """Rows that lie far apart would evict one another."""
        if x.window is not None and self.is_fresh(x.window) and x.shape[1] % self.width == 0:
            return large_tiles.private_address(self, x, large_tiles.copy(self, self._readable(x.window), x))
        return large_tiles.private_address(self, x)

    def mma(self, a: Tile, b: Tile, acc: Tile, engine: str) -> Tile:
        a, b, dot = self._operands(a, b, acc)
        a, b = to_vnni(a.T).T, to_vnni(b)
        if large_tiles.is_large(self, acc) or len(acc.cells) * b.shape[0] > _LONGEST:
            return large_tiles.multiply(self, self._addressed(a), self._packed(b), b.shape[0], acc, dot)
        sums = {cell: acc(*cell) for cell in acc.cells}
        for k in range(b.shape[0]):
            row_of_b = [b(k, block) for block in range(acc.blocks)]
            for row in range(acc.shape[0]):
                x = self.splat(self.element(a, row, k))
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
