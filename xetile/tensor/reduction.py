"""The reduction kernels. Where few elements are kept, the reduced ones go in parts that a second launch joins."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

from xetile import tile
from xetile.epilogue.scaling import times
from xetile.hardware import dtypes
from xetile.hardware.dtypes import DType
from xetile.linalg.traversal import TINY
from xetile.runtime.arguments import Size
from xetile.runtime.blocks import SIZE_LIMIT
from xetile.runtime.devices import Machine
from xetile.runtime.views import View
from xetile.tensor import operators
from xetile.tensor.elementwise import Term, surface
from xetile.tensor.enums import Operator
from xetile.tensor.modes import Digit, Labelled, Mode, extents_of
from xetile.tile import Index, Shape, Tile
from xetile.tile.launching import Launch
from xetile.tile.shaping import exchange_columns
from xetile.tuning.kslicing import cdiv, round_up

PARTIALS = "partials"
_LEAST_PART = 1 << 14  # elements that repay a work-group
_LONGEST_PART = 1 << 20  # beyond it, rounding errors would gather in one sum
_AHEAD = 256  # columns, between a prefetch and its load in a long row
_SHORT = 16  # reduced elements, that are too few to fill registers


@dataclass(frozen=True)
class _Job:
    """A work-group takes `block` kept elements, and `share` reduced ones. Counts of columns are of real numbers."""

    term: Term
    op: Operator
    dtype: DType
    alpha: tuple[Any, ...]
    addend: Term | None
    out: Any
    kept: Index
    reduced: Index
    block: Index
    share: Index
    piece: Shape
    ahead: tuple[Index, Index]  # from a load to its prefetch

    def combine(self, x: Tile, y: Tile) -> Tile:
        return operators.apply(self.op, self.dtype.kind == "c", x, y)

    def start(self, shape: Shape) -> Tile:
        return operators.identity(self.op, self.dtype.kind == "c", shape, dtypes.real_part(self.dtype))

    def place(self) -> tuple[Index, Index, Index, Index, Index]:
        """The part, and the bounds of the kept and of the reduced elements."""
        part, block = divmod(tile.group_id(), cdiv(self.kept, self.block))
        first, begin = block * self.block, part * self.share
        return (
            part,
            first,
            tile.minimum(first + self.block, self.kept),
            begin,
            tile.minimum(self.reduced - begin, self.share) + begin,
        )

    def finish(self, part: Index, extents: tuple[Index, Index], row: Index, col: Index, x: Tile) -> None:
        x = times(x, *self.alpha) if self.alpha else x
        if self.addend is not None:
            x += self.addend.at((0, 0), *extents).value(row, col, x.shape, self.dtype)
        self.out.at((0, part), *extents).store(row, col, x)


@tile.function
def _along(job: _Job) -> None:
    """The reduced elements are the columns: each row's are combined in registers."""
    (part, first, last, begin, end), lanes, parts = job.place(), tile.target().width, 1 + (job.dtype.kind == "c")
    term, (height, width) = job.term.at((0, 0), job.kept, job.reduced), job.piece
    for row in range(first, last, height):
        acc = job.start(job.piece)
        for col in range(begin, end, width):
            term.source.prefetch(row + job.ahead[0], col + job.ahead[1], job.piece)
            x = term.value(row, col, job.piece, job.dtype)
            if end - col < width:
                x = tile.where(tile.indices(job.piece)[1] < end - col, x, job.start(job.piece))
            acc = job.combine(acc, x)
        total = functools.reduce(job.combine, [acc[:, left : left + lanes] for left in range(0, width, lanes)])
        for bit in range(parts - 1, lanes.bit_length() - 1):
            total = job.combine(total, exchange_columns(total, 1 << bit))
        job.finish(part, (last, parts), row, 0, total[:, :parts])


@tile.function
def _down(job: _Job, room: int) -> None:
    """The reduced elements are the rows: a few at a time join a long row of results in local memory."""
    (part, first, last, begin, end), (height, width) = job.place(), job.piece
    term = job.term.at((0, 0), job.reduced, job.kept)
    totals = tile.Descriptor(tile.local_memory(room, dtypes.real_part(job.dtype)), None, None, 0)
    for col in range(0, last - first, width):
        tile.store(totals, 0, col, job.start((1, width)))
    for row in range(begin, end, height):
        for col in range(0, last - first, width):
            term.source.prefetch(row + job.ahead[0], first + col + job.ahead[1], job.piece)
            x, total = term.value(row, first + col, job.piece, job.dtype), tile.load(totals, 0, col, (1, width))
            rows = [tile.where(row + i < end, x[i], job.start((1, width))) for i in range(height)]
            tile.store(totals, 0, col, job.combine(total, functools.reduce(job.combine, rows)))
    for col in range(0, last - first, width):
        job.finish(part, (1, last), 0, first + col, tile.load(totals, 0, col, (1, width)))


@dataclass(frozen=True)
class Reduction:
    """`out = alpha * op-reduction(operator(a)) + addend`, in `dtype`. The addend's view has the modes of `out`."""

    a: Labelled
    out: Labelled
    dtype: DType
    operator: Operator = Operator.IDENTITY
    op: Operator = Operator.ADD
    alpha: tuple[Any, ...] = ()
    addend: Term | None = None

    @functools.cached_property
    def _modes(self) -> tuple[list[Mode], list[Mode]]:
        """The kept and the reduced ones, slowest first."""
        kept = self.a.by_speed(self.out.by_speed())[::-1]
        return kept, [mode for mode in self.a.by_speed()[::-1] if mode not in kept]

    @functools.cached_property
    def _counts(self) -> tuple[int, int]:
        extents = extents_of(self.a, self.out)
        kept, reduced = (math.prod(extents[mode] for mode in modes) for modes in self._modes)
        if max(kept, reduced) > SIZE_LIMIT // 2:
            raise ValueError(
                f"it keeps {kept:,} elements of {reduced:,} each; take at most {SIZE_LIMIT // 2:,} at once"
            )
        return kept, reduced

    @property
    def _is_along(self) -> bool:
        kept, reduced = self._counts
        fastest = self.a.by_speed()[:1]
        return kept * reduced > TINY and reduced >= _SHORT and (fastest[0] in self._modes[1] or kept == 1)

    def _geometry(self, machine: Machine) -> tuple[Shape, int]:
        """The piece, and the kept elements of a work-group."""
        target, (kept, reduced), parts = machine.target, self._counts, 1 + (self.dtype.kind == "c")
        wide = target.is_cpu and self.dtype.itemsize <= 4 * parts and parts == 1
        if self._is_along:
            height = 4 if kept >= 4 else 1
            piece = height, target.width * ((4 if height == 1 else 2 if reduced >= 4 * _SHORT else 1) if wide else 1)
            return piece, round_up(cdiv(_LEAST_PART * (4 if target.is_cpu else 1), reduced), height)
        piece = (8 if kept * reduced > TINY else 1), target.width * (2 if wide and kept >= 4 * _SHORT else 1)
        most = (2048 if target.is_cpu else 64) // parts
        return piece, round_up(cdiv(kept, cdiv(kept, most)), piece[1])

    def _parts(self, machine: Machine, limit: float) -> int:
        """Into how many the reduced elements are cut, with at most `limit` bytes of partial results."""
        (kept, reduced), block = self._counts, self._geometry(machine)[1]
        wanted = cdiv(machine.cores * (4 if machine.target.is_cpu else 64), cdiv(kept, block))
        wanted = min(
            max(wanted, reduced // _LONGEST_PART), reduced * min(kept, block) // _LEAST_PART, reduced // _SHORT
        )
        parts = max(1, int(min(wanted, limit / (kept * self.dtype.itemsize))))
        return int(cdiv(reduced, round_up(cdiv(reduced, parts), 64)))

    def _partials(self, parts: int) -> Labelled:
        extents = extents_of(self.a, self.out)
        shape = parts, *(extents[mode] for mode in self._modes[0])
        return Labelled(View.dense(PARTIALS, self.dtype, shape), (PARTIALS, *self._modes[0]))

    def _launch(self, machine: Machine, result: Labelled, parts: int) -> Launch:
        target, extents, (kept, reduced) = machine.target, extents_of(self.a, self.out), self._counts
        groups = [[Digit(mode, extents[mode]) for mode in modes] for modes in self._modes]
        (piece, block), along, two = self._geometry(machine), self._is_along, 1 + (self.dtype.kind == "c")
        tiny = target.is_cpu and kept * reduced <= TINY

        def loader(x: Labelled, rows: list[Digit], cols: list[Digit], *batch: list[Digit]) -> Any:
            return surface(x.grouped([*batch, *((rows, cols) if along else (cols, rows))], extents), self.dtype, tiny)

        extents, share = {PARTIALS: parts} | extents, round_up(cdiv(reduced, parts), 64)
        out = loader(result, groups[0], [], *[[Digit(PARTIALS, parts)]] * (parts > 1))
        addend = self.addend and replace(
            self.addend, source=loader(self.out._replace(view=self.addend.source), groups[0], [])
        )
        sizes = (kept, reduced * two, block, share * two) if along else (kept * two, reduced, block * two, share)
        short = min(sizes[1], sizes[3]) < _AHEAD * 2 if along else True
        ahead = Size(short * piece[0] * (2 if along else 1)), Size(0 if short else _AHEAD)
        term = Term(loader(self.a, *groups), self.operator)
        job = _Job(term, self.op, self.dtype, self.alpha, addend, out, *map(Size, sizes), piece, ahead)  # type: ignore[call-arg, arg-type]
        room = 2048 + 2 * piece[1] if target.is_cpu else 64 + 2 * piece[1]
        groups_in_all = cdiv(kept, block) * parts
        return (
            Launch(_along, (job,), target, groups_in_all)
            if along
            else Launch(_down, (job, room), target, groups_in_all)
        )

    def launches(self, machine: Machine, limit: float = math.inf) -> tuple[list[Launch], View | None]:
        """And the array of partial results that they share, if any."""
        if (parts := self._parts(machine, limit)) == 1:
            return [self._launch(machine, self.out, 1)], None
        partials = self._partials(parts)
        second = replace(self, a=partials, operator=Operator.IDENTITY)
        first = replace(self, alpha=(), addend=None)
        return [first._launch(machine, partials, parts), second._launch(machine, self.out, 1)], partials.view
