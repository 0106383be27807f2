"""Xe: a sub-group is 16 or 8 lanes, and a register is one row of a tile, with one column in each lane."""

import functools
import math
from collections.abc import Callable
from typing import Any

from llvmlite import ir

from xetile.hardware import dtypes
from xetile.hardware.architectures import Target
from xetile.hardware.dtypes import DType
from xetile.hardware.engines import DPAS_DEPTH_BYTES, DPAS_ROWS, operand_types, uses_dpas
from xetile.hardware.enums import atomic_op
from xetile.tile.descriptors import Pointer
from xetile.tile.hints import Hints
from xetile.tile.lowering.builtins import Builtins
from xetile.tile.lowering.code import F32, I32, I64, Code, stored_type, vector_of
from xetile.tile.lowering.elements import from_memory, to_memory
from xetile.tile.lowering.emitter import Emitter, settled
from xetile.tile.lowering.xe_builtins import Tf32Arithmetic, XeArithmetic, XeBuiltins, XmxArithmetic
from xetile.tile.lowering.xe_memory import Recipe, XeMemory
from xetile.tile.lowering.xe_model import XeModel
from xetile.tile.operations import to_tf32
from xetile.tile.products import per_word, to_vnni
from xetile.tile.values import Register, Tile
from xetile.tile.windows import Window


class Xe(Emitter):
    def __init__(self, target: Target, code: Code) -> None:
        super().__init__(target, code)
        self.lanes, native = target.lanes, target.xmx and not target.emulated
        self.math = (XeArithmetic if not native else Tf32Arithmetic if target.tf32 else XmxArithmetic)(code)
        self.builtins = (Builtins if not target.intel else XeModel if target.emulated else XeBuiltins)(code, self.lanes)
        self.memory = XeMemory(self)

    # Registers

    def _bundles(self, x: Tile) -> list[tuple[range, int]]:
        """Eight rows of a block travel together, as DPAS takes them; a vector cannot have just any length."""
        whole = x.shape[0] // DPAS_ROWS * DPAS_ROWS if x.dtype != dtypes.bool_ else 0
        rows = [range(top, top + DPAS_ROWS) for top in range(0, whole, DPAS_ROWS)]
        rows += [range(row, row + 1) for row in range(whole, x.shape[0])]
        return [(bundle, block) for block in range(x.blocks) for bundle in rows]

    def registers(self, x: Tile) -> list[Register]:
        return [self.code.bundle([x(row, block) for row in rows]) for rows, block in self._bundles(x)]

    def from_registers(self, like: Tile, registers: list[Register]) -> Tile:
        pairs = zip(self._bundles(like), registers, strict=True)
        places = {(row, block): (vector, row - rows[0]) for (rows, block), vector in pairs for row in rows}
        return Tile(like.shape, like.dtype, lambda row, block: self.code.part(*places[row, block]))

    def splat(self, x: Register) -> Register:
        return x

    def columns(self, block: int) -> Register:
        return self.code.add(self.builtins.lane(), I32(block * self.lanes))

    def _across_lanes(self, x: Register, move: Callable[[Register], Register]) -> Register:
        if isinstance(x.type, ir.IntType) and x.type.width < 32:
            return self.code.trunc(move(self.code.zext(x, I32)), x.type)
        return move(x)

    def exchange(self, x: Register, mask: int) -> Register:
        lane = self.code.xor(self.builtins.lane(), I32(mask))
        return self._across_lanes(x, lambda value: self.builtins.shuffle(value, lane))

    def permute(self, x: Register, first: int, step: int) -> Register:
        if not step:
            return self._across_lanes(x, lambda value: self.builtins.broadcast(value, first % self.lanes))
        lane = self.code.add(self.code.mul(self.builtins.lane(), I32(step)), I32(first))
        return self._across_lanes(x, lambda y: self.builtins.shuffle(y, self.code.and_(lane, I32(self.lanes - 1))))

    def element(self, x: Tile, row: int, col: int) -> Register:
        return self.permute(x(row, col // self.lanes), col, 0)

    def transpose(self, x: Tile) -> Recipe:
        def recipe(row: int, block: int) -> Register:
            register = self.element(x, block * self.lanes, row)
            for col in range(block * self.lanes + 1, min((block + 1) * self.lanes, x.shape[0])):
                here = self.code.icmp_signed("==", self.columns(block), I32(col))
                register = self.code.select(here, self.element(x, col, row), register)
            return register

        return recipe

    def _pack(self, parts: list[Register]) -> Register:
        code, bits = self.code, parts[0].type.width
        word = ir.IntType(bits * len(parts))
        return functools.reduce(code.or_, (code.shl(code.zext(x, word), word(bits * at)) for at, x in enumerate(parts)))

    def to_vnni(self, x: Tile) -> Tile:
        if x.window is not None and (words := self.memory.words(x.window)) is not None:
            return words
        count, memo = per_word(x.dtype), dict[Any, Any]()
        run = math.gcd(x.shape[0], 16)  # packed as one vector, each element costs a single move

        def packed(top: int, block: int) -> Register:
            rows = self.code.bundle([x(row, block) for row in range(top, top + run)])
            return self.code.bitcast(rows, vector_of(I32, run // count))

        def recipe(row: int, block: int) -> Register:
            top = row * count // run * run
            return self.code.part(self.once(memo, (top, block), lambda: packed(top, block)), row - top // count)

        return Tile((x.shape[0] // count, x.shape[1]), dtypes.int32, recipe)

    def unpack(self, word: Register, index: int, dtype: DType) -> Register:
        return self.code.trunc(self.code.lshr(word, I32(8 * dtype.itemsize * index)), stored_type(dtype))

    # Memory

    def load(self, window: Window) -> Tile:
        x = self.memory.load(window)
        x.window = window
        return x

    def store(self, window: Window, x: Tile) -> None:
        self.memory.store(window, x)

    def prefetch(self, window: Window) -> None:
        self.memory.prefetch(window)

    def gather(self, base: Pointer, offsets: Tile, mask: Tile, hints: Hints) -> Tile:
        code, values = self.code, {}
        for cell in offsets.cells:
            wanted = mask(*cell)
            value = self.builtins.read(code.at(base.register, code.select(wanted, offsets(*cell), I64(0))), hints)
            values[cell] = from_memory(code, code.select(wanted, value, value.type(None)), base.dtype)
        return self._from_first_lane(Tile(offsets.shape, base.dtype, lambda row, block: values[row, block]))

    def _from_first_lane(self, x: Tile) -> Tile:
        """Only lane 0 reaches memory for a tile of one column, and all lanes must hold its value."""
        return self.settle(Tile(x.shape, x.dtype, lambda row, _: self.element(x, row, 0))) if x.shape[1] == 1 else x

    def scatter(self, base: Pointer, offsets: Tile, mask: Tile, x: Tile, hints: Hints) -> None:
        items = [(mask(*cell), offsets(*cell), to_memory(self.code, x(*cell))) for cell in x.cells]
        for wanted, offset, value in items:
            with self.code.if_then(wanted):
                self.builtins.write(self.code.at(base.register, offset), value, hints)

    def _atomic_if(self, wanted: Register, *arguments: Any) -> Register:
        code, before = self.code, self.code.block
        with code.if_then(wanted):
            old, inside = super().atomic(*arguments), code.block
        merged = code.phi(old.type)
        merged.add_incoming(old, inside)
        merged.add_incoming(old.type(None), before)
        return merged

    def atomic(self, op: atomic_op, dtype: DType, pointer: Register, operands: list[Register], hints: Hints) -> Any:
        # A driver that saw `lane == 0` twice would copy the last broadcast into both arms, and so split the lanes.
        first = self.code.icmp_signed("==", lane := self.builtins.lane(), self.builtins.broadcast(lane, 0))
        return self.permute(self._atomic_if(first, op, dtype, pointer, operands, hints), 0, 0)

    def atomic_scatter(
        self, op: atomic_op, base: Pointer, offsets: Tile, mask: Tile, operands: list[Tile], hints: Hints
    ) -> Tile:
        olds = {}
        for cell in offsets.cells:
            address, values = self.code.at(base.register, offsets(*cell)), [x(*cell) for x in operands]
            olds[cell] = self._atomic_if(mask(*cell), op, base.dtype, address, values, hints)
        return self._from_first_lane(Tile(offsets.shape, base.dtype, lambda row, block: olds[row, block]))

    # Products

    def depth(self, a: DType, b: DType, acc: DType, engine: str) -> int:
        size = operand_types(self.target, a, b, acc, engine)[0].itemsize
        return DPAS_DEPTH_BYTES // size if uses_dpas(self.target, a, b, acc, engine) else 1

    def mma(self, a: Tile, b: Tile, acc: Tile, engine: str) -> Tile:
        if uses_dpas(self.target, a.dtype, b.dtype, acc.dtype, engine):
            types = operand_types(self.target, a.dtype, b.dtype, acc.dtype, engine)
            return self._dpas(a.astype(types[0]), b.astype(types[1]), acc)
        a, b = a.astype(acc.dtype), b.astype(acc.dtype)
        sums = {cell: acc(*cell) for cell in acc.cells}
        for k in range(a.shape[1]):
            for row in range(acc.shape[0]):
                x = self.element(a, row, k)
                for block in range(acc.blocks):
                    sums[row, block] = self.math.apply("fma", acc.dtype, x, b(k, block), sums[row, block])
        return settled(acc, sums)

    def _paired_rows(self, a: Tile) -> Recipe:
        """tf32's A operand: lanes 0 to 7 hold eight columns of an even row, and lanes 8 to 15 those of the next."""

        def recipe(pair: int, step: int) -> Register:
            rows = [a(min(2 * pair + half, a.shape[0] - 1), step // 2) for half in (0, 1)]
            rows[1 - step % 2] = self.exchange(rows[1 - step % 2], 8)
            return self.code.select(self.code.icmp_signed("<", self.builtins.lane(), I32(8)), *rows)

        return recipe

    def _left_operand(self, a: Tile, b: Tile) -> tuple[Recipe, Tile]:
        """A's registers for each step, and B in the same order of k."""
        direct = None if a.window is None or a.shape[0] == 1 else self.memory.left_operand(a.window)
        depth = DPAS_DEPTH_BYTES // a.dtype.itemsize
        if a.dtype == dtypes.float32:
            pairs = direct or self._paired_rows(a)
            return lambda *cell: self.math.round_to_tf32(self.code.bitcast(pairs(*cell), F32)), to_tf32(b)
        if direct is not None or (share := depth // self.lanes) == 1:
            return direct or a, b

        # A lane wants neighbouring k but holds every `lanes`-th. A sum has no order, so B's rows follow suit.
        def reordered(row: int, block: int) -> Register:
            return b(row - row % depth + row % share * self.lanes + row % depth // share, block)

        def packed(row: int, step: int) -> Register:
            return self._pack([a(row, step * share + part) for part in range(share)])

        return packed, Tile(b.shape, b.dtype, reordered)

    def _dpas(self, a: Tile, b: Tile, acc: Tile) -> Tile:
        code, height, depth = self.code, acc.shape[0], DPAS_DEPTH_BYTES // a.dtype.itemsize
        types, (left, b) = (a.dtype, b.dtype), self._left_operand(a, b)
        right, packed = to_vnni(b), 2 if a.dtype == dtypes.float32 else 1

        def rows(x: Recipe, top: int, block: int, per: int = 1) -> Any:
            """A tile's last rows are repeated to fill the engine's eight."""
            return code.bundle([x(min(row, height - 1) // per, block) for row in range(top, top + DPAS_ROWS, per)])

        tops = range(0, height, DPAS_ROWS)
        sums = {(top, block): rows(acc, top, block) for block in range(acc.blocks) for top in tops}
        for step in range(a.shape[1] // depth):
            lefts = {top: rows(left, top, step, packed) for top in tops}
            for block in range(acc.blocks):
                column = code.bundle([right(8 * step + word, block) for word in range(8)])
                for top in tops:
                    sums[top, block] = self.memory.xe.dpas(types, lefts[top], column, sums[top, block])
        return Tile(acc.shape, acc.dtype, lambda row, block: code.part(sums[row - row % 8, block], row % 8))
