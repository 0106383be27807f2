"""The layout of each `tile.local_matrix`. A kernel that only loads and stores tiles cannot tell what it is.

The first staging shows whether DPAS takes a matrix as A or as B, and the next lays it out for that. If anything then
uses its base address, as a gather does, a last staging makes it row-major again.
"""

from dataclasses import replace
from typing import Any, NamedTuple

from xetile.base import dtypes
from xetile.compiler.descriptors import Descriptor, Pointer, is_constant
from xetile.compiler.emitter import Emitter
from xetile.compiler.hints import checked_hints
from xetile.compiler.values import zeros
from xetile.compiler.windows import Window
from xetile.targets.gpu.loop import ENGINE_DEPTH_BYTES
from xetile.targets.xe.panels import Panels
from xetile.tile import barrier, local_memory
from xetile.tile.products import per_word

LEFT, RIGHT, ROWS = "left", "right", "rows"
_ZEROS, _ZERO_ROWS = "local zeros", 16  # the key of a fact, and the words that a lane may read at once


class _Matrix(NamedTuple):
    key: tuple[str, int]  # of its layout, among the emitter's facts
    panels: Panels


class LocalMatrices:
    def __init__(self, emitter: Emitter) -> None:
        self._emitter = emitter
        self._by_base: dict[Any, _Matrix] = {}
        self._zeros: Pointer | None = None
        self._can_have_zeros = self._wants_zeros = False

    def _panels(self, memory: Pointer, rows: int, cols: int, role: str) -> Panels | None:
        lanes, share = self._emitter.target.lanes, per_word(memory.dtype) if role == RIGHT else 1
        width = {LEFT: ENGINE_DEPTH_BYTES // memory.dtype.itemsize, RIGHT: lanes, ROWS: cols}[role]
        fits = role == ROWS or not (width % lanes or cols % width or rows % share)
        return Panels(memory, rows, width, share, role == ROWS, cols, self._zeros) if fits else None

    def _prepare_zeros(self) -> None:
        """Once an earlier staging has shown that they are wanted, and fit. Their barrier must be in no branch."""
        emit, lanes = self._emitter, self._emitter.target.lanes
        self._can_have_zeros = emit.is_outermost and emit.loop_facts.get(_ZEROS, True)
        if emit.loop_facts.get(_ZEROS):
            self._zeros = local_memory(_ZERO_ROWS * lanes, dtypes.int32)
            x, surface = zeros((_ZERO_ROWS, lanes), dtypes.int32), Descriptor(self._zeros, None, None, lanes)
            window = Window(surface, 0, 0, x.shape, checked_hints("store", None))
            Panels(self._zeros, _ZERO_ROWS, lanes).store(window, x)
            barrier()

    def add(self, memory: Pointer, rows: int, cols: int) -> Pointer:
        """The same address in a register of its own, whose uses can be told from those of block messages."""
        if not self._by_base:
            self._prepare_zeros()
        key = "local matrix", len(self._by_base)
        panels = self._panels(memory, rows, cols, self._emitter.loop_facts.get(key, ROWS))
        assert panels is not None
        base = replace(memory, register=self._emitter.code.at(memory.register, 0))
        self._by_base[base.register] = _Matrix(key, panels)
        return base

    def placed(self, window: Window, storing: bool) -> Window:
        """With its `layout`, if block messages can move it."""
        surface, matrix = window.surface, self._by_base.get(window.surface.base.register)
        if matrix is None:
            return window
        geometry = surface.rows, surface.cols, surface.row_stride, surface.col_stride
        if not all(map(is_constant, geometry, (matrix.panels.rows, matrix.panels.cols, matrix.panels.cols, 1))):
            reason = "the local matrix is transposed, or has another shape or strides"
        elif not (reason := matrix.panels.obstacle(window, storing)):
            wants_zeros = not storing and any(matrix.panels.grain(window))
            if self._can_have_zeros or not wants_zeros:
                self._wants_zeros |= wants_zeros
                return replace(window, layout=matrix.panels)
            reason = "it is not known to lie inside the local matrix, and there is no room for zeros to read instead"
        return replace(window, surface=replace(surface, gather_reason=reason))

    def note_role(self, window: Window, role: str) -> None:
        matrix = self._by_base.get(window.surface.base.register)
        if matrix and self._panels(matrix.panels.base, matrix.panels.rows, matrix.panels.cols, role):
            self._emitter.loop_facts.setdefault(matrix.key, role)

    def close(self) -> None:
        if self._wants_zeros:
            needed = self._emitter.local_bytes + 4 * _ZERO_ROWS * self._emitter.target.lanes
            self._emitter.loop_facts.setdefault(_ZEROS, needed <= self._emitter.target.local_memory)
        laid_out = {base: x.key for base, x in self._by_base.items() if not x.panels.whole}
        blocks = self._emitter.code.function.blocks if laid_out else ()
        used = {id(x) for block in blocks for instruction in block.instructions for x in instruction.operands}
        self._emitter.loop_facts |= {key: ROWS for base, key in laid_out.items() if id(base) in used}
