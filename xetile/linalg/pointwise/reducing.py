"""The two reduction kernels: along a matrix's rows, and down its columns."""

import functools
from dataclasses import dataclass
from typing import Any

from xetile import tile
from xetile.base import dtypes
from xetile.base.dtypes import DType
from xetile.core import cdiv
from xetile.epilogue.scaling import times
from xetile.group.operands import Batch
from xetile.kernels.sums import RUN, Total, add_to
from xetile.linalg.pointwise import operators
from xetile.linalg.pointwise.elementwise import Combined, Term
from xetile.linalg.pointwise.operators import Operator
from xetile.tile import Index, Shape, Tile
from xetile.tile.shaping import exchange_columns, in_pairs


@dataclass(frozen=True)
class Job:
    """A work-group takes `block` kept elements, and `share` reduced ones. Counts of columns are of real numbers."""

    source: Combined
    op: Operator
    dtype: DType
    alpha: tuple[Any, ...]
    addend: Term | None
    out: Any
    matrices: Index | None  # of a batch
    kept: Index
    reduced: Index
    block: Index
    share: Index
    piece: Shape
    ahead: tuple[Index, Index]  # from a load to its prefetch
    is_long: bool  # a row's sum needs more than one run

    def combine(self, x: Tile, y: Tile) -> Tile:
        return operators.apply(self.op, self.dtype.kind == "c", x, y)

    @property
    def adds_floats(self) -> bool:
        return self.op is Operator.ADD and self.dtype.kind in "fc"

    def start(self, shape: Shape) -> Tile:
        return operators.identity(self.op, self.dtype.kind == "c", shape, dtypes.real_part(self.dtype))

    def place(self) -> tuple[Batch, Index, Index, Index, Index]:
        """The matrix and the part, and the bounds of the kept and of the reduced elements."""
        part, block = divmod(tile.group_id(), cdiv(self.kept, self.block))
        part, matrix = (part, 0) if self.matrices is None else divmod(part, self.matrices)
        first, begin = block * self.block, part * self.share
        last, end = tile.minimum(first + self.block, self.kept), tile.minimum(self.reduced - begin, self.share) + begin
        return (matrix, part), first, last, begin, end

    def finish(self, place: Batch, extents: tuple[Index, Index], row: Index, col: Index, x: Tile) -> None:
        x = times(x, *self.alpha) if self.alpha else x
        if self.addend is not None:
            x += self.addend.at((place[0], 0), *extents).value(row, col, x.shape, self.dtype)
        self.out.at(place, *extents).store(row, col, x)


@tile.function
def _run_along(job: Job, source: Combined, row: Index, begin: Index, end: Index) -> Tile:
    acc = job.start(job.piece)
    for col in range(begin, end, job.piece[1]):
        source.prefetch(row + job.ahead[0], col + job.ahead[1], job.piece)
        x = source.load(row, col, job.piece)
        if end - col < job.piece[1]:
            x = tile.where(tile.indices(job.piece)[1] < end - col, x, job.start(job.piece))
        acc = job.combine(acc, x)
    return acc


@tile.function
def along(job: Job) -> None:
    """The reduced elements are the columns: each row's are combined in registers."""
    (place, first, last, begin, end), lanes, parts = job.place(), tile.target().width, 1 + (job.dtype.kind == "c")
    source, (height, width) = job.source.at((place[0], 0), job.kept, job.reduced), job.piece
    for row in range(first, last, height):
        if job.adds_floats and job.is_long:
            sums = Total.zeros(job.piece, dtypes.real_part(job.dtype))
            for col in range(begin, end, RUN * width):
                sums = sums.plus(_run_along(job, source, row, col, tile.minimum(col + RUN * width, end)))
            acc = sums.value
        else:
            acc = _run_along(job, source, row, begin, end)
        total = functools.reduce(job.combine, [acc[:, left : left + lanes] for left in range(0, width, lanes)])
        for bit in range(parts - 1, lanes.bit_length() - 1):
            total = job.combine(total, exchange_columns(total, 1 << bit))
        job.finish(place, (last, parts), row, 0, total[:, :parts])


@tile.function
def down(job: Job, room: int) -> None:
    """The reduced elements are the rows: a few at a time join a long row of results in local memory."""
    (place, first, last, begin, end), (height, width) = job.place(), job.piece
    source = job.source.at((place[0], 0), job.reduced, job.kept)
    totals = tile.Descriptor(tile.local_memory(2 * room, dtypes.real_part(job.dtype)), None, None, room)
    for col in range(0, last - first, width):
        tile.store(totals, 0, col, job.start((2, width)))
    for row in range(begin, end, height):
        for col in range(0, last - first, width):
            source.prefetch(row + job.ahead[0], first + col + job.ahead[1], job.piece)
            x = source.load(row, first + col, job.piece)
            rows = [tile.where(row + i < end, x[i], job.start((1, width))) for i in range(height)]
            if job.adds_floats:
                add_to(totals, col, in_pairs(job.combine, rows))
            else:
                tile.store(totals, 0, col, functools.reduce(job.combine, rows, tile.load(totals, 0, col, (1, width))))
    for col in range(0, last - first, width):
        job.finish(place, (1, last), 0, first + col, tile.load(totals, 0, col, (1, width)))
