"""How Xe moves tiles: 2D block messages, 1D block reads, or one element for each lane."""

from typing import Any

from llvmlite import ir

from xetile.base import dtypes
from xetile.base.dtypes import DType
from xetile.compiler.code import I1, I8, I32, I64, Code, register_type, stored_type
from xetile.compiler.descriptors import FAR
from xetile.compiler.elements import from_memory, to_memory
from xetile.compiler.emitter import Emitter
from xetile.compiler.operations import maximum
from xetile.compiler.values import Index, Register, Tile, scalar
from xetile.compiler.windows import Window
from xetile.targets.gpu.emitter import Recipe
from xetile.targets.spirv.builtins import SpirvBuiltins
from xetile.targets.xe.backend import XeBackend
from xetile.targets.xe.builtins import Message, XeBuiltins
from xetile.targets.xe.local_matrices import LEFT, RIGHT, LocalMatrices
from xetile.targets.xe.panels import Panels
from xetile.tile.products import from_vnni, per_word

_CACHE_LINE = 64
_ALWAYS = I1(True)


def _piece(index: int, total: int, largest: int, smallest: int = 1) -> tuple[int, int]:
    """Covers `total` by powers of two, longest first, and gives the start and length of the one that holds `index`."""
    start, length = 0, largest
    while True:
        while length > smallest and start + length > total:
            length //= 2
        if index < start + length:
            return start, length
        start += length


class XeMemory:
    def __init__(self, emitter: Emitter, target: XeBackend, builtins: SpirvBuiltins) -> None:
        self.emitter, self.target, self.builtins = emitter, target, builtins
        self.code: Code = emitter.code
        self.local = LocalMatrices(emitter)

    @property
    def xe(self) -> XeBuiltins:
        assert isinstance(self.builtins, XeBuiltins)
        return self.builtins

    def _narrow(self, index: Index) -> Register:
        return scalar(index, dtypes.int32).register

    def _blockable(self, window: Window) -> bool:
        return window.surface.blocks and window.dtype.itemsize <= 4 and window.dtype != dtypes.bool_

    def has_2d(self, window: Window) -> bool:
        surface = window.surface
        return self.target.block_2d and self._blockable(window) and (surface.row_major or surface.column_major)

    def has_1d(self, window: Window) -> bool:
        """These reads have no bounds and no hints, so only a window that is known to be inside may use them."""
        surface, whole = window.surface, window.shape[1] % self.target.lanes == 0 and not window.hints.code
        return self.target.block_1d and self._blockable(window) and surface.rows is surface.cols is None and whole

    # 2D block messages

    def _send(self, window: Window, message: Message, row: int, col: int, data: Register = None) -> None:
        """`window` is row-major, and (row, col) is the message's place in it."""
        code, surface, size = self.code, window.surface, window.dtype.itemsize
        rows, y = surface.rows, self._narrow(window.row + row)
        if surface.may_be_empty:  # which a message's surface cannot be
            rows, y = maximum(rows, 1), code.select(scalar(rows > 0).register, y, I32(FAR))
        sizes = surface.cols * size, rows, scalar(surface.row_stride, dtypes.int32) * size  # type: ignore[operator]
        x = self._narrow((window.col + col) // (message.bits // 8 // size))
        base = code.as_pointer_to(surface.base.register, I8)
        self.xe.block_2d(message, base, [*map(self._narrow, sizes)], x, y, data, window.hints)

    def _receive(self, window: Window, message: Message, row: int, col: int, index: int) -> Register:
        """Value `index` of a message. Values are read eight at a time, as DPAS takes them."""
        code, count = self.code, min(8, message.values)

        def send() -> list[Register]:
            data = code.private(message.unit, message.values)
            self._send(window, message, row, col, data)
            return [code.read(code.at(data, start), count) for start in range(0, message.values, count)]

        return code.part(window.read((message, row, col), send)[index // count], index % count)

    def _rows_2d(self, window: Window, op: str, width: int, most: int, shortest: int = 1, packed: int = 1) -> Recipe:
        """Registers of `packed` rows by `width` columns each, from messages of up to `most` blocks."""

        def recipe(row: int, block: int) -> Register:
            top, height = _piece(row * packed, window.shape[0], 32, shortest)
            first, blocks = _piece(block, -(-window.shape[1] // width), most)
            message = Message(op, 8 * window.dtype.itemsize, height, width, blocks)
            index = (block - first) * (height // packed) + row - top // packed
            return self._receive(window, message, top, first * width, index)

        return recipe

    def _bytes_2d(self, window: Window) -> Recipe:
        """The one message that gives a lane a column of bytes has four blocks of eight rows or more."""

        def recipe(row: int, block: int) -> Register:
            top, height = _piece(row, window.shape[0], 32, 8)
            message, left = Message("read", 8, height, 16, 4), block // 4 * 64
            return self._receive(window, message, top, left, block % 4 * height + row - top)

        return recipe

    def _transposed_2d(self, window: Window) -> Recipe:
        message, depth = Message("read_transpose", 32, 16, 8), 8 * per_word(window.dtype)
        return lambda row, block: self._receive(window.T, message, 16 * block, row // 8 * depth, row % 8)

    # 1D block reads

    def _start(self, window: Window, row: Register, col: Register) -> Register:
        code, surface, wide = self.code, window.surface, self.emitter.wide
        corner = code.add(
            code.mul(wide(window.row), wide(surface.row_stride)), code.mul(wide(window.col), wide(surface.col_stride))
        )
        step = code.add(code.mul(row, wide(surface.row_stride)), code.mul(col, wide(surface.col_stride)))
        return code.at(code.at(surface.base.register, corner), step)

    def _rows_1d(self, window: Window, unit: Any, most: int = 8) -> Recipe:
        width = self.target.lanes * unit.width // (8 * window.dtype.itemsize)

        def recipe(row: int, block: int) -> Register:
            first, count = _piece(block, window.shape[1] // width, most)

            def send() -> Register:
                start = self._start(window, I64(row), I64(first * width))
                start = self.code.as_pointer_to(start, unit)
                return self.builtins.block_1d(start, count, window.line)

            return self.code.part(window.read((unit, row, first), send), block - first)

        return recipe

    def load_flat(self, window: Window) -> Tile:
        """Of a row-major window that is inside and aligned."""
        recipe = self._rows_1d(window, ir.IntType(8 * window.dtype.itemsize))
        return self._tile(window, recipe, window.dtype, window.shape[0])

    def store_flat(self, window: Window, x: Tile) -> None:
        code, unit = self.code, ir.IntType(8 * window.dtype.itemsize)
        for row, (first, count) in dict.fromkeys((row, _piece(block, x.blocks, 8)) for row, block in x.cells):
            values = code.bundle([code.bitcast(x(row, first + block), unit) for block in range(count)])
            start = self._start(window, I64(row), I64(first * self.target.lanes))
            self.builtins.block_write_1d(code.as_pointer_to(start, unit), values, window.line)

    def _columns_1d(self, window: Window) -> Recipe:
        """Each lane reads the words of its own column."""
        code, share = self.code, per_word(window.dtype)

        def recipe(row: int, block: int) -> Register:
            top, count = _piece(row, window.shape[0] // share, 8)

            def send() -> Register:
                column = code.zext(self.emitter.columns(block), I64)
                return self.read(code.as_pointer_to(self._start(window, I64(top * share), column), I32), window, count)

            return code.part(window.read(("column", top, block), send), row - top)

        return recipe

    # An address for each lane

    def read(self, address: Register, window: Window, count: int = 1, wanted: Register = _ALWAYS) -> Register:
        self.builtins.observe(address, count, wanted, False, window.line)
        return self.builtins.read(address, window.hints) if count == 1 else self.code.read(address, count)

    def write(self, address: Register, values: Register, window: Window) -> None:
        self.builtins.observe(address, getattr(values.type, "count", 1), _ALWAYS, True, window.line)
        self.code.write(address, values)

    def note_gather(self, action: str, line: str, reason: str) -> None:
        self.emitter.gathers[f"{line}: a {action} takes no block message, because {reason}"] = None

    def _note_window(self, action: str, window: Window) -> None:
        if not window.surface.blocks:
            reason = window.surface.gather_reason or "nothing shows that its surface meets their rules"
        elif not self.target.block_2d:
            reason = f"{self.target.name}'s have no bounds"
        else:
            reason = "none can store a tile of this shape or layout"
        self.note_gather(action, window.line, reason)

    def _axis(self, start: Index, step: Register, extent: Index | None, stride: Index) -> tuple[Register, Register]:
        """Whether a coordinate is inside, and its offset; outside, that of one that is inside."""
        code = self.code
        at = code.add(self._narrow(start), step)
        inside = I1(True) if extent is None else code.icmp_unsigned("<", at, self._narrow(extent))
        return inside, code.mul(code.zext(code.select(inside, at, I32(0)), I64), self.emitter.wide(stride))

    def _rows(self, window: Window) -> list[tuple[Register, Register]]:
        """As `_axis` for each row. Each offset follows from the last, because a 64-bit product is dear."""
        code, surface, stride = self.code, window.surface, self.emitter.wide(window.surface.row_stride)
        rows = [self._axis(window.row, I32(0), surface.rows, surface.row_stride)]
        for row in range(1, window.shape[0]):
            inside, (was_inside, offset) = self._axis(window.row, I32(row), surface.rows, 0)[0], rows[-1]
            rows.append((inside, code.add(offset, code.select(code.and_(inside, was_inside), stride, I64(0)))))
        return rows

    def _column(self, window: Window, block: int) -> tuple[Register, Register]:
        code, columns, last = self.code, self.emitter.columns(block), I32(window.shape[1] - 1)
        if (block + 1) * self.target.lanes <= window.shape[1]:
            return self._axis(window.col, columns, window.surface.cols, window.surface.col_stride)
        return self._axis(window.col, code.least(columns, last), window.surface.cols, window.surface.col_stride)

    def _gathered(self, window: Window) -> Recipe:
        code = self.code

        def read(row: int, block: int) -> Register:
            row_inside, row_offset = window.read("rows", lambda: self._rows(window))[row]
            col_inside, col_offset = window.read(("col", block), lambda: self._column(window, block))
            address = code.at(window.surface.base.register, code.add(row_offset, col_offset))
            value = self.read(address, window, 1, inside := code.and_(row_inside, col_inside))
            return from_memory(code, code.select(inside, value, value.type(None)), window.dtype)

        self._note_window("load", window)

        return lambda *cell: window.read(cell, lambda: read(*cell))

    # What the emitter asks for

    def _tile(self, window: Window, recipe: Recipe, dtype: DType, rows: int) -> Tile:
        kind = register_type(dtype)
        return Tile((rows, window.shape[1]), dtype, lambda *cell: self.code.bitcast(recipe(*cell), kind))

    def words(self, window: Window) -> Tile | None:
        """The window as VNNI words, if memory gives them directly."""
        share, surface = per_word(window.dtype), window.surface
        if window.layout:
            self.local.note_role(window, RIGHT)
        if window.layout or window.shape[0] % share:
            return None
        if self.has_2d(window) and surface.column_major:
            recipe = self._transposed_2d(window)
        elif self.has_2d(window) and share > 1 and surface.whole_words:  # or a Max 1100 would lose the last row
            recipe = self._rows_2d(window, "read_transform", 16, share, 8 * share, share)
        elif self.has_1d(window) and surface.column_major:
            recipe = self._columns_1d(window)
        else:
            return None
        return self._tile(window, recipe, window.dtype if share == 1 else dtypes.int32, window.shape[0] // share)

    def left_operand(self, window: Window) -> Recipe | None:
        """Registers that each hold one DPAS step of A's rows (tf32: of two rows), if memory gives them directly."""
        if window.layout:
            self.local.note_role(window, LEFT)
            panels: Panels = window.layout
            return panels.left_operand(window)
        if not window.surface.row_major:
            return None
        if self.has_2d(window):
            size = window.dtype.itemsize
            return self._rows_2d(window, "read", 32 // size, 2, packed=2 if size == 4 else 1)
        return self._rows_1d(window, I32, most=1) if self.has_1d(window) else None

    def load(self, window: Window) -> Tile:
        if window.layout:
            panels: Panels = window.layout
            return panels.load(window)
        row_major, size = window.surface.row_major, window.dtype.itemsize
        if self.has_2d(window) and row_major and size > 1:
            recipe = self._rows_2d(window, "read", 16, 4 // size)
        elif self.has_2d(window) and row_major and not window.surface.whole_words:
            recipe = self._bytes_2d(window)
        elif self.has_1d(window) and row_major:
            recipe = self._rows_1d(window, ir.IntType(8 * size))
        elif (words := self.words(window)) is not None:
            return from_vnni(words, window.dtype)
        else:
            recipe = self._gathered(window)
        return self._tile(window, recipe, window.dtype, window.shape[0])

    def store(self, window: Window, x: Tile) -> None:
        if window.layout:
            window.layout.store(window, x)
            return
        code, (height, width) = self.code, window.shape
        by_column = [(row, block) for block in range(x.blocks) for row in range(height)]
        registers = {cell: to_memory(code, x(*cell)) for cell in by_column}
        if self.has_2d(window) and window.surface.row_major and width % 16 == 0:
            for (top, rows), block in dict.fromkeys((_piece(row, height, 8), block) for row, block in by_column):
                message = Message("write", 8 * window.dtype.itemsize, rows, 16)
                data = code.private(message.unit, rows)
                values = code.bundle([registers[top + row, block] for row in range(rows)])
                code.write(code.as_pointer_to(data, stored_type(window.dtype)), values)
                self._send(window, message, top, 16 * block, data)
            return
        self._note_window("store", window)
        places = self._rows(window)
        for block in range(x.blocks):
            inside, col_offset = self._column(window, block)
            if (block + 1) * self.target.lanes > width:
                inside = code.and_(inside, code.icmp_signed("<", self.emitter.columns(block), I32(width)))
            for row_inside, row_offset in places if self.target.emulated else ():
                address = code.at(window.surface.base.register, code.add(row_offset, col_offset))
                self.builtins.observe(address, 1, code.and_(inside, row_inside), True, window.line)
            with code.if_then(inside):
                for row, (inside, row_offset) in enumerate(places):
                    with code.if_then(inside):
                        address = code.at(window.surface.base.register, code.add(row_offset, col_offset))
                        self.builtins.write(address, registers[row, block], window.hints)

    def _pushed_inside(
        self, start: Index, step: Register, size: int, extent: Index | None, stride: Index
    ) -> list[Register]:
        """The offsets of a window that is moved to fit, and of each lane in it. A loop changes only the first."""
        code, at = self.code, self._narrow(start)
        if extent is not None:
            at = code.greatest(code.least(at, self._narrow(extent - size)), I32(0))
            step = code.greatest(code.least(step, self._narrow(extent - 1)), I32(0))
        return [code.mul(code.zext(x, I64), self.emitter.wide(stride)) for x in (at, step)]

    def prefetch(self, window: Window) -> None:
        if window.surface.column_major:
            return self.prefetch(window.T)
        code, (height, width), size = self.code, window.shape, window.dtype.itemsize
        lines = -(-width * size // _CACHE_LINE)
        if self.has_2d(window):
            pieces = dict.fromkeys(_piece(row, height, 32) for row in range(height))
            for (top, rows), col in ((piece, col) for piece in pieces for col in range(0, width, _CACHE_LINE // size)):
                block = 32 if size == 1 else 16
                blocks = min(-(-(width - col) // block), _CACHE_LINE // size // block)
                self._send(window, Message("prefetch", 8 * size, rows, block, blocks), top, col)
        elif self.target.intel and window.surface.row_major:
            surface = window.surface
            for block in range(-(-height * lines // self.target.lanes)):  # one cache line for each lane
                line = code.least(self.emitter.columns(block), I32(height * lines - 1))
                row, col = code.udiv(line, I32(lines)), code.mul(code.urem(line, I32(lines)), I32(_CACHE_LINE // size))
                down = self._pushed_inside(window.row, row, height, surface.rows, surface.row_stride)
                along = self._pushed_inside(window.col, col, width, surface.cols, 1)
                address = code.at(
                    code.at(surface.base.register, code.add(down[0], along[0])), code.add(down[1], along[1])
                )
                self.xe.prefetch(code.as_pointer_to(address, I8), window.hints)
        return None
