"""Xe's emitter. A sub-group is 16 or 8 lanes."""

import functools
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from llvmlite import ir

from xetile.base import dtypes
from xetile.base.dtypes import DType
from xetile.compiler.code import F32, I32, I64
from xetile.compiler.context import source_line
from xetile.compiler.descriptors import Pointer
from xetile.compiler.elements import from_memory, to_memory
from xetile.compiler.hints import Hints
from xetile.compiler.liveness import most_live_bytes
from xetile.compiler.operations import to_tf32
from xetile.compiler.values import Register, Tile, full
from xetile.compiler.windows import Window
from xetile.compiler.work_group import WorkGroup
from xetile.core import Parameters
from xetile.hardware.engines import DPAS_DEPTH_BYTES, DPAS_ROWS
from xetile.hardware.enums import reduce_op
from xetile.targets.gpu.emitter import Lanes, Recipe
from xetile.targets.spirv.code import SpirvCode
from xetile.targets.xe.backend import XeBackend
from xetile.targets.xe.builtins import PlainBuiltins, Tf32Arithmetic, XeArithmetic, XeBuiltins, XmxArithmetic
from xetile.targets.xe.memory import XeMemory
from xetile.targets.xe.model import XeModel
from xetile.targets.xe.registers import fits_small_file
from xetile.targets.xe.work_group import XeWorkGroup
from xetile.targets.xe.workarounds import GROUP_ID, UNUSED_AXIS
from xetile.tile.products import from_vnni, per_word, to_vnni

_LARGE_REGISTER_FILE = 2
_MOST_ARGUMENT_BYTES = 2048
_OWN_ADDRESSES = "each element of a view or a gather has its own address"


def _differs_by_lane(instruction: Any) -> bool | None:
    name = getattr(getattr(instruction, "callee", None), "name", "")
    if "sub_group_broadcast" in name or "sub_group_reduce" in name:
        return False
    return True if instruction.opname == "alloca" or re.search("sub_group_local_id|intel_sub_group", name) else None


class Xe(Lanes):
    builtins: PlainBuiltins
    folds_by_lane = True

    def __init__(self, target: XeBackend, parameters: Parameters) -> None:
        argument_bytes = 8 * (len(parameters.arrays) + len(parameters.scalars))
        if argument_bytes > _MOST_ARGUMENT_BYTES and not target.emulated:
            raise ValueError(
                f"the kernel's arguments take {argument_bytes:,} bytes, but an Intel GPU takes at most "
                f"{_MOST_ARGUMENT_BYTES:,}; use fewer arrays and numbers, or split the epilogue over several calls"
            )
        code = SpirvCode.of(parameters, target.emulated, intel_reqd_sub_group_size=[I32(target.lanes)])
        super().__init__(target, code)
        self._chooses_registers = target.intel and not target.emulated
        native = target.xmx and not target.emulated
        self.math = (XeArithmetic if not native else Tf32Arithmetic if target.tf32 else XmxArithmetic)(code)
        self.math.is_emulated = target.emulated
        builtins = PlainBuiltins if not target.intel else XeModel if target.emulated else XeBuiltins
        self.builtins = builtins(code, target.lanes)
        self.builtins.is_before_max = not target.block_2d
        self.memory = XeMemory(self, target, self.builtins)

    def work_group(self, survey: WorkGroup) -> WorkGroup:
        return XeWorkGroup(self, survey)

    def close(self) -> None:
        self.memory.local.close()
        if isinstance(self.builtins, XeModel):
            self.builtins.watch.close()
        super().close()
        entry = self.code.function
        if self._chooses_registers and not fits_small_file(
            most_live_bytes(entry, self.lanes, _differs_by_lane), self.target
        ):
            entry.set_metadata("RegisterAllocMode", entry.module.add_metadata([I32(_LARGE_REGISTER_FILE)]))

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

    def permute(self, x: Register, first: int, step: int) -> Register:
        """Hides from Intel's compiler that an integer is a broadcast, by adding a zero that it cannot know.

        That compiler folds a broadcast into the instructions that use it, and gets some of them wrong. It takes a low
        byte from the first lane. Before Max, it also applies the lane's offset to the product of two low words
        (`EmitPass::EmitMulPair`), and any integer may later be widened and multiplied, if only to form an address.
        """
        code, moved = self.code, super().permute(x, first, step)
        if step or not isinstance(x.type, ir.IntType):
            return moved
        zero = code.external(GROUP_ID, I64, I32(UNUSED_AXIS), attributes=["readnone"])
        return code.add(moved, code.trunc(zero, x.type))  # An exclusive or could cancel that of another work-round.

    def transposed(self, x: Tile) -> Tile:
        def recipe(row: int, block: int) -> Register:
            register = self.element(x, block * self.lanes, row)
            for col in range(block * self.lanes + 1, min((block + 1) * self.lanes, x.shape[0])):
                here = self.code.icmp_signed("==", self.columns(block), I32(col))
                register = self.code.select(here, self.element(x, col, row), register)
            return register

        return Tile((x.shape[1], x.shape[0]), x.dtype, recipe)

    def to_vnni(self, x: Tile) -> Tile:
        words = None if x.window is None else self.memory.words(x.window)
        return super().to_vnni(x) if words is None else words

    def lane_extreme(self, op: reduce_op) -> Callable[[Register], Register]:
        return functools.partial(self.builtins.reduce, op)

    # Memory

    def _place_local(self, count: int, dtype: DType) -> Register:
        memory = super()._place_local(count, dtype)
        if isinstance(self.builtins, XeModel):
            self.builtins.watch.add(memory, count * dtype.itemsize)
        return memory

    def shared_with_front_end(self) -> None:
        if isinstance(self.builtins, XeModel):
            self.builtins.watch.blind = True

    def local_matrix(self, memory: Pointer, shape: tuple[int, int]) -> Pointer:
        return self.memory.local.add(memory, *shape)

    def load(self, window: Window) -> Tile:
        x = self.memory.load(window := self.memory.local.placed(replace(window, line=source_line()), False))
        x.window = window
        return x

    def store(self, window: Window, x: Tile) -> None:
        self.memory.store(self.memory.local.placed(replace(window, line=source_line()), True), x)

    def prefetch(self, window: Window) -> None:
        self.memory.prefetch(window)

    def gather(self, base: Pointer, offsets: Tile, mask: Tile, hints: Hints) -> Tile:
        code, values = self.code, {}
        self.memory.note_gather("load", line := source_line(), _OWN_ADDRESSES)
        for cell in offsets.cells:
            wanted = mask(*cell)
            address = code.at(base.register, code.select(wanted, offsets(*cell), I64(0)))
            self.builtins.observe(address, 1, wanted, False, line)
            value = self.builtins.read(address, hints)
            values[cell] = from_memory(code, code.select(wanted, value, value.type(None)), base.dtype)
        return self._from_first_lane(Tile(offsets.shape, base.dtype, lambda row, block: values[row, block]))

    def scatter(self, base: Pointer, offsets: Tile, mask: Tile, x: Tile, hints: Hints) -> None:
        items = [(mask(*cell), offsets(*cell), to_memory(self.code, x(*cell))) for cell in x.cells]
        self.memory.note_gather("store", line := source_line(), _OWN_ADDRESSES)
        for wanted, offset, value in items:
            self.builtins.observe(address := self.code.at(base.register, offset), 1, wanted, True, line)
            with self.code.if_then(wanted):
                self.builtins.write(address, value, hints)

    def read_words(
        self, base: Register, address: Register, wanted: Register, count: int, hints: Hints
    ) -> list[Register]:
        code = self.code
        address = code.select(wanted, address, base)
        self.builtins.observe(address, count, wanted, False, source_line())
        words = self.builtins.read(address, hints) if count == 1 else code.read(address, count)
        return [code.select(wanted, x, x.type(None)) for x in (code.part(words, at) for at in range(count))]

    def write_words(self, address: Register, wanted: Register, words: list[Register], hints: Hints) -> None:
        self.builtins.observe(address, len(words), wanted, True, source_line())
        with self.code.if_then(wanted):
            if len(words) == 1:
                self.builtins.write(address, words[0], hints)
            else:
                self.code.write(address, self.code.bundle(words))

    def gather_runs(self, base: Pointer, offsets: Tile, valid: Any, count: int, is_skewed: bool = False) -> Tile:
        """A message of one word for each lane can have any address."""
        code, share = self.code, per_word(base.dtype) if count > 1 else 1
        unit, wanted = base.dtype if share == 1 else dtypes.int32, full((1, self.lanes), valid)(0, 0)
        address = self.retype(code.at(base.register, offsets(0, 0)), unit)
        self.builtins.observe(address, count // share, wanted, False, "")
        if is_skewed and share > 1:
            parts = [code.read(code.at(address, index), align=1) for index in range(count // share)]
        else:
            values = code.read(address, count // share)
            parts = [code.part(values, index) for index in range(count // share)]
        parts = [from_memory(code, x if valid is True else code.select(wanted, x, x.type(None)), unit) for x in parts]
        x = Tile((len(parts), self.lanes), unit, lambda row, _: parts[row])
        return x if share == 1 else from_vnni(x, base.dtype)

    def named_barrier(self, producers: int, consumers: int, members: int) -> Callable[[bool, bool], None]:
        if not self.target.block_2d or self.target.emulated:  # the emulator runs sub-groups in turn
            return super().named_barrier(producers, consumers, members)
        return self.memory.xe.named_barrier(producers, consumers)

    # Products

    def mma(self, a: Tile, b: Tile, acc: Tile, engine: str) -> Tile:
        if not self.target.uses_engine(a.dtype, b.dtype, acc.dtype, engine):
            return self.multiply_on_fpu(a, b, acc)
        types = self.target.operand_types(a.dtype, b.dtype, acc.dtype, engine)
        return self._dpas(a.astype(types[0]), b.astype(types[1]), acc)

    def in_order(self, x: Register) -> Register:
        return self.builtins.opaque(x)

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

        tops, most = (
            range(0, height, DPAS_ROWS),
            self.lanes // 2,
        )  # so many of A's blocks take an eighth of the registers
        sums = {(top, block): rows(acc, top, block) for block in range(acc.blocks) for top in tops}
        for step in range(a.shape[1] // depth):
            for band in (tops[at : at + most] for at in range(0, len(tops), most)):
                lefts = {top: rows(left, top, step, packed) for top in band}
                for block in range(acc.blocks):
                    column = code.bundle([right(8 * step + word, block) for word in range(8)])
                    for top in band:
                        sums[top, block] = self.memory.xe.dpas(types, lefts[top], column, sums[top, block])
        return Tile(acc.shape, acc.dtype, lambda row, block: code.part(sums[row - row % 8, block], row % 8))
