"""Operands that DPAS cannot take straight from memory, after XeTLA's unaligned main loop.

The work-group loads each step once, together, into a ring of two stages in local memory. A sub-group fetches its part
of the next step, multiplies this one, stores what it fetched, and meets the others.
"""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from xetile import tile
from xetile.base import dtypes
from xetile.base.dtypes import DType
from xetile.compiler.context import emitter, source_line
from xetile.compiler.hints import checked_hints
from xetile.compiler.windows import Window
from xetile.group.sources import load_from
from xetile.targets.gpu.loop import ENGINE_DEPTH_BYTES
from xetile.targets.xe.panels import Panels
from xetile.targets.xe.sharing import Operand, Sharing, sharing
from xetile.tile import Index, Shape, Tile
from xetile.tile.products import from_vnni, per_word, to_vnni
from xetile.tile.shaping import interleave_rows
from xetile.tile.surfaces.indexing import below

Put = Callable[[Index], None]  # stores what was fetched, into this stage


def _transposed(words: list[Any]) -> list[Tile]:
    """Part j of word i becomes part i of word j. Halves change places first, and then bytes."""
    words = list(words)
    for apart, bits, mask in ((len(words) // 2, 16, 0xFFFF), (1, 8, 0xFF00FF))[: len(words) // 2]:
        for i in (i for i in range(len(words)) if not i & apart):
            x, y = words[i], words[i + apart]
            words[i], words[i + apart] = x & mask | (y & mask) << bits, x >> bits & mask | y & mask << bits
    return words


@dataclass(frozen=True)
class Ring:
    """One operand's stages, and this sub-group's part in filling them. A second stage follows the first along x."""

    source: Any
    operand: Operand
    sharing: Sharing
    panels: Panels
    start: Index = 0  # of the work-group's block along x
    end: Index = None  # of the matrix, unless the block is known to be inside
    is_loose: bool = False  # any element may stand for those beyond the matrix along x

    @classmethod
    def of(
        cls, source: Any, left: bool, shape: Shape, dtype: DType, on_engine: bool, members: int, stages: int
    ) -> "Ring":
        """`shape` is a stage's, as x by k."""
        (extent, step), lanes, share = shape, tile.target().lanes, per_word(dtype)
        operand = Operand(left, extent, step, share, source.dtype.itemsize, getattr(source, "runs", None))
        memory, depth = tile.local_memory(stages * extent * step, dtype), ENGINE_DEPTH_BYTES // dtype.itemsize
        panels = (
            Panels(memory, stages * extent, depth if on_engine else lanes)
            if left
            else Panels(memory, step, lanes, share)
        )
        return cls(source, operand, sharing(operand, lanes, members), panels)

    def _turned(self, x: Any, k: Any) -> Any:
        """As a row and a column."""
        return (x, k) if self.operand.left else (k, x)

    def window(self, stage: Index, x: Index, k: Index, shape: Shape, loading: bool = False) -> Window:
        surface, (row, col) = (
            tile.Descriptor(self.panels.base, None, None, 0),
            self._turned(stage * self.operand.extent + x, k),
        )
        window = Window.of(surface, row, col, self._turned(*shape), checked_hints("load", None), loading)
        return replace(window, layout=self.panels)

    def read(self, stage: Index, x: Index, k: Index, shape: Shape) -> Tile:
        return emitter().load(self.window(stage, x, k, shape, True))

    def _corner(self) -> tuple[Index, Index]:
        (across, _), part, member = self.sharing.team, self.sharing.part, tile.sub_group_id()
        return member % across * part[0], 0 if self.sharing.team[1] == 1 else member // across * part[1]

    def _fetch_tile(self, k: Index) -> Put:
        (x, at), part = self._corner(), self.sharing.part
        row, col = self._turned(self.start + x, k + at)
        loaded = load_from(self.source, row, col, self._turned(*part))
        loaded = loaded.astype(self.panels.base.dtype)
        emitter().touch(loaded if self.operand.left else to_vnni(loaded))
        return lambda stage: emitter().store(self.window(stage, x, at, part), loaded)

    def _run(self, x: Any, k: Index, corner: Index, step: Any, k_end: Index | None, run: int) -> Any:
        """One for each lane."""
        is_inside, is_skewed = True, self.operand.runs is not None and self.operand.runs.skewed
        if self.end is not None and self.is_loose:
            x = tile.minimum(x, self.end - (1 if is_skewed else self.sharing.cell[0]))
        elif self.end is not None:
            is_inside = below(x, tile.maximum(self.end, 0))
            x = tile.where(is_inside, x, 0)
        terms, valid = [(0, k), (0, corner), (x, step)], is_inside
        if k_end is not None:
            own = step + (k + corner)
            has_k = own < k_end if self.is_loose else below(own, tile.maximum(k_end, 0))
            terms, valid = [(x, tile.where(has_k, own, 0))], has_k if is_inside is True else has_k & is_inside
        return self.source.load_runs([self._turned(*term) for term in terms], valid, run)

    def _cell(self, x: Any, k: Index, corner: Index, step: Any, k_end: Index | None) -> list[Tile]:
        """Each lane's runs. A skewed one may cross an edge, so near the end of K its elements come one by one."""
        x, run, operand = x + self.start, self.sharing.run, self.operand
        is_cut = (
            operand.runs is not None and operand.runs.skewed and run > 1 and (k_end is not None or not self.is_loose)
        )
        moves = [(0, at) if operand.along_k else (at, 0) for at in range(run)]

        def load(at: int) -> Any:
            if not is_cut:
                return self._run(x, k, corner + at, step, k_end, run)
            return tile.concatenate_rows([self._run(x + i, k, corner + (at + j), step, k_end, 1) for i, j in moves])

        places = range(0, self.sharing.cell[1], run if operand.along_k else 1)
        return [load(at).astype(self.panels.base.dtype) for at in places]

    def _words(self, loads: list[Tile]) -> Tile:
        if self.operand.along_k or len(loads) == 1:
            return to_vnni(loads[0] if len(loads) == 1 else tile.concatenate_rows(loads))
        if loads[0].words is None:
            return to_vnni(interleave_rows(*loads))
        return interleave_rows(*_transposed([to_vnni(x).view(dtypes.uint32) for x in loads])).view(dtypes.int32)

    def _fetch_runs(self, k: Index, k_end: Index | None) -> Put:
        (_, cell, patch, _, part), corner = self.sharing, self._corner()
        lane, cells = tile.indices((1, tile.target().lanes))[1], []
        across, down = (
            (lane // patch[1], lane % patch[1]) if self.operand.along_k else (lane % patch[0], lane // patch[0])
        )
        across, down = across * cell[0], down * cell[1] if patch[1] > 1 else 0
        for i, j in itertools.product(*(range(0, part[axis], patch[axis] * cell[axis]) for axis in (0, 1))):
            loads = self._cell(across + (corner[0] + i), k, corner[1] + j, down, k_end)
            cells.append((corner[0] + i, corner[1] + j, self._words(loads)))
        return lambda stage: self._put_runs(stage, cells, across, down)

    def _put_runs(self, stage: Index, cells: list[tuple[Index, Index, Tile]], across: Tile, down: Any) -> None:
        emit: Any = emitter()
        operand, panels = self.operand, self.panels
        for x, k, words in cells:
            if not operand.left and self.sharing.patch[1] == self.sharing.cell[0] == 1:
                shape = tile.target().lanes, self.sharing.cell[1]
                emit.store(self.window(stage, x, k, shape), from_vnni(words, panels.base.dtype))
                continue
            window = replace(self.window(stage, 0, 0, (1, 1)), line=source_line())
            start = panels.base.view(panels.unit) + panels.offset(window.row, window.col)
            together, count = operand.left == operand.along_k, words.shape[0]
            for at in range(0, count, count if together else 1):
                moved = (0, at * operand.share) if operand.along_k else (at, 0)
                offsets = panels.offset(*self._turned(across + (x + moved[0]), down + (k + moved[1])))
                address = emit.retype(emit.code.at(start.register, offsets(0, 0)), words.dtype)
                rows = range(count) if together else [at]
                emit.memory.write(address, emit.code.bundle([words(row, 0) for row in rows]), window)
        emit.memory_changed()

    @tile.function
    def _fetch_and_put(self, k: Index, k_end: Index | None, stage: Index) -> None:
        if tile.sub_group_id() < math.prod(self.sharing.team):
            self._fetch(k, k_end)(stage)

    def _fetch(self, k: Index, k_end: Index | None) -> Put:
        return self._fetch_runs(k, k_end) if self.sharing.run else self._fetch_tile(k)

    def fetch(self, k: Index, k_end: Index | None, members: int) -> Put:
        """With no `k_end`, the step is whole. Where only some sub-groups have a part, they fetch it when they store."""
        return (
            self._fetch(k, k_end)
            if math.prod(self.sharing.team) == members
            else functools.partial(self._fetch_and_put, k, k_end)
        )
