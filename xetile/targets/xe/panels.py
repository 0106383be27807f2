"""Matrices in local memory, in panels that block messages move as DPAS wants them.

A panel is a run of columns, with its rows end to end. DPAS takes eight rows of A's panels, which are 32 bytes wide.
It takes eight rows of B's, which have a VNNI word for each lane. Either is one block read of consecutive addresses,
so no read has a bank conflict.
"""

import contextlib
import functools
import math
import operator
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from xetile.base import dtypes
from xetile.base.dtypes import DType
from xetile.compiler.code import stored_type
from xetile.compiler.context import emitter
from xetile.compiler.descriptors import Pointer
from xetile.compiler.elements import from_memory, to_memory
from xetile.compiler.operations import indices
from xetile.compiler.values import Index, Register, Tile, facts_of, scalar
from xetile.compiler.windows import Window
from xetile.targets.gpu.emitter import Recipe
from xetile.targets.gpu.loop import ENGINE_DEPTH_BYTES
from xetile.tile.products import from_vnni, to_vnni
from xetile.tile.surfaces.indexing import below

Cell = tuple[int, int]
_MOST = 8  # registers in a message
_READ_ALIGNMENT, _WRITE_ALIGNMENT = 4, 16  # bytes


def _messages(places: dict[Cell, tuple[Cell, int]], pitch: int) -> list[tuple[Cell, int, list[Cell]]]:
    """Registers of one piece that lie `pitch` apart travel together. Gives a message's piece, start and registers."""
    cells, found = sorted(places, key=places.__getitem__), []
    while cells:
        (piece, start), count = places[cells[0]], _MOST
        while count > len(cells) or places[cells[count - 1]] != (piece, start + (count - 1) * pitch):
            count //= 2
        found.append((piece, start, cells[:count]))
        cells = cells[count:]
    return found


@dataclass(frozen=True)
class Panels:
    base: Pointer
    rows: int
    width: int  # of a panel; a row-major matrix is one panel
    share: int = 1  # rows in a word
    whole: bool = False  # it is the only panel
    cols: int = 0  # of a user's matrix, whose edges are checked
    zeros: Pointer | None = None  # what a message reads in place of a piece outside it

    @property
    def unit(self) -> DType:
        """What offsets count."""
        return self.base.dtype if self.share == 1 else dtypes.int32

    def offset(self, row: Any, col: Any) -> Any:
        panel, col = (0, col) if self.whole else (_quotient(col, self.width), col & self.width - 1)
        return (panel * (self.rows // self.share) + _quotient(row, self.share)) * self.width + col

    def grain(self, window: Window) -> tuple[int, ...]:
        """The sides of a window's pieces, each of which lies wholly inside or outside; 0 where all is inside."""
        sides = zip(map(facts_of, (window.row, window.col)), window.shape, (self.rows, self.cols), strict=True)
        return tuple(
            math.gcd(at.multiple, size, end) * (bool(self.cols) and at.most + size > end) for at, size, end in sides
        )

    def obstacle(self, window: Window, storing: bool) -> str:
        """Why a user's window takes no block messages; or nothing."""
        (height, width), row, col = window.shape, facts_of(window.row), facts_of(window.col)
        alignment, lanes = (
            (_WRITE_ALIGNMENT if storing else _READ_ALIGNMENT) // min(4, self.unit.itemsize),
            emitter().target.lanes,
        )
        if width % lanes or height % self.share:
            return "its shape does not fill whole registers"
        if (
            row.multiple % self.share
            or col.multiple % (alignment if self.whole else self.width)
            or self.cols % alignment
        ):
            return "its place in the local matrix is not known to be aligned"
        if self.grain(window)[1] % lanes:
            return "a register of it may straddle the edge of the local matrix"
        return ""

    def _inside(self, window: Window, piece: Cell) -> Any:
        sides = zip(self.grain(window), (window.row, window.col), piece, (self.rows, self.cols), strict=True)
        return functools.reduce(operator.and_, (below(at + step, end) for grain, at, step, end in sides if grain), True)

    def _if_inside(self, window: Window, piece: Cell) -> Any:
        inside = self._inside(window, piece)
        return contextlib.nullcontext() if inside is True else emitter().code.if_then(inside.register)

    def _place(self, window: Window, row: int, col: int) -> tuple[Cell, int]:
        """The corner of an element's piece, and its offset, both from the window's corner."""
        down, across = (
            at - at % grain if grain else 0 for at, grain in zip((row, col), self.grain(window), strict=True)
        )
        return (down, across), self.offset(row, col)

    def _address(self, window: Window, offset: Index, kind: Any) -> Register:
        start = self.base.view(self.unit) + scalar(self.offset(window.row, window.col)) + offset
        return emitter().code.as_pointer_to(start.register, kind)

    def _reader(self, window: Window, places: dict[Cell, tuple[Cell, int]], kind: Any) -> Recipe:
        """Of registers that have a `kind` in each lane."""
        emit: Any = emitter()
        pitch = emit.lanes * kind.width // (8 * self.unit.itemsize)
        homes = {cell: message for message in _messages(places, pitch) for cell in message[2]}

        def recipe(*cell: Any) -> Register:
            piece, start, cells = homes[cell]

            def send() -> Register:
                address = self._address(window, start, kind)
                if self.zeros is not None and (inside := self._inside(window, piece)) is not True:
                    address = emit.code.select(
                        inside.register, address, emit.code.as_pointer_to(self.zeros.register, kind)
                    )
                return emit.builtins.block_1d(address, len(cells), window.line)

            return emit.code.part(window.read((kind, start), send), cells.index(cell))

        return recipe

    def _places(self, window: Window) -> dict[Cell, tuple[Cell, int]]:
        lanes, (height, width) = emitter().target.lanes, window.shape
        rows, blocks = range(height // self.share), range(width // lanes)
        return {(row, block): self._place(window, row * self.share, block * lanes) for row in rows for block in blocks}

    def _by_lane(self, window: Window, row: int, block: int) -> Register:
        """The addresses of a register that is wider than a panel."""
        offsets = self.offset(window.row + row * self.share, indices((1, window.shape[1]))[1] + window.col)
        return emitter().code.at(self.base.view(self.unit).register, offsets(0, block))

    def load(self, window: Window) -> Tile:
        emit: Any = emitter()
        read = self._reader(window, self._places(window), ir.IntType(8 * self.unit.itemsize))

        def recipe(row: int, block: int) -> Register:
            if self.width < emit.lanes:
                return window.read((row, block), lambda: emit.memory.read(self._by_lane(window, row, block), window))
            return from_memory(emit.code, emit.code.bitcast(read(row, block), stored_type(self.unit)), self.unit)

        x = Tile((window.shape[0] // self.share, window.shape[1]), self.unit, recipe)
        return x if self.share == 1 else from_vnni(x, self.base.dtype)

    def left_operand(self, window: Window) -> Recipe | None:
        """As `XeMemory.left_operand`."""
        lanes, size, (height, width) = emitter().target.lanes, self.base.dtype.itemsize, window.shape
        depth, packed = ENGINE_DEPTH_BYTES // size, 2 if size == 4 else 1
        if (
            self.share > 1
            or width % depth
            or height % packed
            or (self.width != depth and (packed > 1 or not self.whole))
        ):
            return None
        if self.grain(window)[1] % depth:
            return None
        rows, steps = range(height // packed), range(width // depth)
        places = {(row, step): self._place(window, row * packed, step * depth) for row in rows for step in steps}
        return self._reader(window, places, ir.IntType(8 * ENGINE_DEPTH_BYTES * packed // lanes))

    def store(self, window: Window, x: Tile) -> None:
        emit: Any = emitter()
        x, kind = to_vnni(x) if self.share > 1 else x, ir.IntType(8 * self.unit.itemsize)
        registers = {cell: to_memory(emit.code, x(*cell)) for cell in x.cells}
        if self.width < emit.lanes or emit.lanes * self.unit.itemsize < _WRITE_ALIGNMENT:
            for cell, register in registers.items():
                address = self._by_lane(window, *cell)
                with self._if_inside(window, self._place(window, cell[0] * self.share, cell[1] * emit.lanes)[0]):
                    emit.memory.write(address, register, window)
            return
        for piece, start, cells in _messages(self._places(window), emit.lanes):
            values = emit.code.bundle([emit.code.bitcast(registers[cell], kind) for cell in cells])
            with self._if_inside(window, piece):
                emit.builtins.block_write_1d(self._address(window, start, kind), values, window.line)


def _quotient(x: Any, power: int) -> Any:
    return x >> power.bit_length() - 1 if power > 1 else x
