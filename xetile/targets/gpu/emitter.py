"""What the GPUs' emitters share: a register is one row of a tile, with one column in each lane."""

import functools
import math
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, Protocol

from llvmlite import ir

from xetile.base import dtypes
from xetile.base.dtypes import DType
from xetile.compiler.builtins import Builtins
from xetile.compiler.code import I32, stored_type, vector_of
from xetile.compiler.descriptors import Pointer
from xetile.compiler.elements import from_memory, to_memory
from xetile.compiler.emitter import Emitter, settled
from xetile.compiler.hints import Hints
from xetile.compiler.values import Register
from xetile.hardware.enums import atomic_op
from xetile.targets.gpu.loop import ENGINE_DEPTH_BYTES
from xetile.tile import Tile
from xetile.tile.products import per_word

Recipe = Callable[[int, int], Register]


class LaneBuiltins(Builtins, Protocol):
    def lane(self) -> Any: ...

    def broadcast(self, x: Any, lane: int) -> Any: ...

    def shuffle(self, x: Any, lane: Any) -> Any: ...


class Lanes(Emitter):
    builtins: LaneBuiltins
    lanes = property(lambda self: self.target.lanes)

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

    def _broadcast(self, x: Register, lane: int) -> Register:
        return self._across_lanes(x, lambda value: self.builtins.broadcast(value, lane % self.lanes))

    def permute(self, x: Register, first: int, step: int) -> Register:
        if not step:
            return self._broadcast(x, first)
        lane = self.code.add(self.code.mul(self.builtins.lane(), I32(step)), I32(first))
        return self._across_lanes(x, lambda y: self.builtins.shuffle(y, self.code.and_(lane, I32(self.lanes - 1))))

    def element(self, x: Tile, row: int, col: int) -> Register:
        return self.permute(x(row, col // self.lanes), col, 0)

    def _pack(self, parts: list[Register]) -> Register:
        code, bits = self.code, parts[0].type.width
        word = ir.IntType(bits * len(parts))
        return functools.reduce(code.or_, (code.shl(code.zext(x, word), word(bits * at)) for at, x in enumerate(parts)))

    def to_vnni(self, x: Tile) -> Tile:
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

    def _from_first_lane(self, x: Tile) -> Tile:
        """Only lane 0 reaches memory for a tile of one column, and all lanes must hold its value."""
        return self.settle(Tile(x.shape, x.dtype, lambda row, _: self.element(x, row, 0))) if x.shape[1] == 1 else x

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

    @abstractmethod
    def read_words(
        self, base: Register, address: Register, wanted: Register, count: int, hints: Hints
    ) -> list[Register]:
        """So many neighbours of the address's type for each lane, or zeros. The element at `base` is safe to read."""

    @abstractmethod
    def write_words(self, address: Register, wanted: Register, words: list[Register], hints: Hints) -> None: ...

    def load_run(self, base: Pointer, start: Pointer, wanted: Register, count: int, hints: Hints) -> list[Register]:
        """Each lane's `count` elements, which are aligned to their size in all."""
        code, dtype = self.code, start.dtype
        share = min(count, per_word(dtype))
        kind = stored_type(dtype) if share == 1 else ir.IntType(8 * dtype.itemsize * share)
        places = (code.as_pointer_to(x.register, kind) for x in (base, start))
        words = self.read_words(*places, wanted, count // share, hints)  # type: ignore[call-arg]
        if share > 1:
            shifts = range(0, kind.width, 8 * dtype.itemsize)
            words = [code.trunc(code.lshr(x, kind(bits)), stored_type(dtype)) for x in words for bits in shifts]
        return [from_memory(code, x, dtype) for x in words]

    def store_run(self, start: Pointer, wanted: Register, values: list[Register], hints: Hints) -> None:
        share, values = min(len(values), per_word(start.dtype)), [to_memory(self.code, x) for x in values]
        words = values if share == 1 else [self._pack(values[at : at + share]) for at in range(0, len(values), share)]
        self.write_words(self.code.as_pointer_to(start.register, words[0].type), wanted, words, hints)

    def in_order(self, x: Register) -> Register:
        """An integer sum that must be formed here. LLVM would put it off, and keep all of its terms in registers."""
        return x

    def multiply_on_fpu(self, a: Tile, b: Tile, acc: Tile) -> Tile:
        a, b = a.astype(acc.dtype), b.astype(acc.dtype)
        sums = {cell: acc(*cell) for cell in acc.cells}
        is_wide = acc.dtype.itemsize == 8  # Only such a factor may need what a target adds to `permute`.
        for k in range(a.shape[1]):
            for row in range(acc.shape[0]):
                x = self.element(a, row, k) if is_wide else self._broadcast(a(row, k // self.lanes), k)
                for block in range(acc.blocks):
                    total = self.math.apply("fma", acc.dtype, x, b(k, block), sums[row, block])
                    sums[row, block] = self.in_order(total) if acc.dtype.kind == "i" else total
        return settled(acc, sums)

    def depth(self, a: DType, b: DType, acc: DType, engine: str) -> int:
        size = self.target.operand_types(a, b, acc, engine)[0].itemsize
        return ENGINE_DEPTH_BYTES // size if self.target.uses_engine(a, b, acc, engine) else 1
