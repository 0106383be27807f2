"""The order in which an element-wise kernel walks tensors whose axes lie differently in memory.

The result's fastest axes become the columns of a matrix, the fastest of the source that differs most become its rows,
and the others are a batch. So both are touched in long runs, and tiles are transposed in registers.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from xetile import tile
from xetile.core import SIZE_LIMIT, Backend, Launch, Size, View, cdiv, round_up
from xetile.core.views import merge_axes
from xetile.group.dispatch import Grid
from xetile.group.operands import Loader, Writer
from xetile.tile import Index, Shape

_LINE, _PAGE = 64, 4096  # bytes
_BAND, _WIDEST = 8, 512  # rows and columns
_GPU_PIECE = 32  # bytes of a lane
_GROUPS = 2048  # of one sub-group each, which keep a large GPU busy
TINY = 1 << 12  # elements, for which a launch takes longer than any way of walking them


def by_speed(view: View) -> list[int]:
    """The axes along which the view moves, fastest first."""
    moving = (axis for axis, stride in enumerate(view.strides) if stride and view.shape[axis] > 1)
    return sorted(moving, key=lambda axis: abs(view.strides[axis]))


def _sides(out: View, sources: Sequence[View]) -> tuple[list[int], list[int]]:
    """The axes of the rows and of the columns, fastest first."""
    natural = list(reversed(range(len(out.shape))))
    orders = [order for order in map(by_speed, sources) if order != sorted(order, reverse=True)]
    turned = [order for order in orders if order[0] != natural[0]]
    queues, sides = (list((turned or orders or [natural])[0]), list(natural)), (list[int](), natural[:1])
    long_enough = _PAGE // out.dtype.itemsize
    for side in (1, 0) if not orders else (0, 1) * len(natural):
        queue, taken = queues[side], sides[side]
        while queue and math.prod(out.shape[axis] for axis in taken) < long_enough:
            axis = queue.pop(0)
            if axis not in sides[0] + sides[1]:
                taken.append(axis)
                break
    return sides


def arranged(out: View, sources: Sequence[View]) -> list[View]:
    """The result and its sources, which have its shape, each as a batch of matrices."""
    order = sorted(range(len(out.shape)), key=lambda axis: -abs(out.strides[axis]))
    out, *sources = views = merge_axes([x.take(order) for x in (out, *sources)], len(order))
    if len(out.shape) < 2 or math.prod(out.shape) <= TINY:
        return [x.take([*[None] * (2 - len(x.shape)), *range(len(x.shape))]) for x in views]
    rows, cols = _sides(out, sources)
    groups = [*([axis] for axis in range(len(out.shape)) if axis not in rows + cols), rows[::-1], cols[::-1]]
    return [x.through(x.map.regrouped([[(axis, x.shape[axis]) for axis in group] for group in groups])) for x in views]


@dataclass(frozen=True)
class Walk:
    grid: Grid
    blocks: tuple[Index, Index]
    piece: Shape  # moves at once
    ahead: Index | None  # rows between a prefetch and its load


@tile.function
def _copy(source: Loader, out: Writer, walk: Walk) -> None:
    batch, block = divmod(tile.group_id(), walk.blocks[0] * walk.blocks[1])
    work = walk.grid.work(batch, block // walk.blocks[1], block % walk.blocks[1], 0, 0)
    source, out = source.at(work.batch, *work.extents), out.at(work.batch, work.row_end, work.col_end)
    for row in range(work.row, work.row_end, walk.piece[0]):
        for col in range(work.col, work.col_end, walk.piece[1]):
            if walk.ahead is not None:
                source.prefetch(row + walk.ahead, col, walk.piece)
            out.store(row, col, source.load(row, col, walk.piece))


def copy_launch(
    source: Loader, out: Writer, shape: tuple[int, ...], target: Backend, piece: Shape, widest: int = 0
) -> Launch:
    """`shape` is the batch and then the matrix, which moves a `piece` at a time, in blocks at most `widest` wide."""
    *batch, m, n = (1,) * (4 - len(shape)) + shape
    area = target.habits.copy_block
    if not target.habits.long_pieces:  # A GPU waits for each piece, so a small copy gives few to each work-group.
        pieces = math.prod(batch) * cdiv(m, piece[0]) * cdiv(n, piece[1])
        if (each := max(1, pieces // _GROUPS) * math.prod(piece)) < max(area, piece[0] * widest):
            area, widest = min(area, each), min(widest, each // piece[0])
    width = round_up(cdiv(n, cdiv(n, max(piece[1], widest or area // piece[0]))), piece[1])
    block = round_up(cdiv(m, cdiv(m, max(1, area // width))), piece[0]), width
    blocks = Size(cdiv(m, block[0])), Size(cdiv(n, block[1]))
    if max(m, n, groups := math.prod(batch) * math.prod(blocks)) > SIZE_LIMIT:
        raise ValueError(f"an array of shape {shape} has an axis beyond the limit of {SIZE_LIMIT:,}; take it in parts")
    grid = Grid(tuple(map(Size, batch)), (Size(m), Size(n)), (Size(block[0]), Size(block[1])))
    ahead = Size(piece[0] * (4 if width <= 64 else 2)) if widest and target.habits.long_pieces else None
    return Launch(_copy, (source, out, Walk(grid, blocks, piece, ahead)), target, groups, elements=math.prod(shape))


def _widest(x: View) -> int:
    """How many of a transposed source's columns stay in cache. Round strides put them all into a few of its sets."""
    return max(_WIDEST // 16, _WIDEST * _LINE // max(_LINE, math.gcd(x.strides[-1] * x.dtype.itemsize, _PAGE)))


def _registers(out: View, target: Backend) -> int:
    """Of a piece of a plain row. A GPU waits for each piece, so there it must have enough bytes."""
    return (
        4
        if target.habits.long_pieces
        else min(max(_GPU_PIECE // out.dtype.itemsize, 4), 16, cdiv(out.shape[-1], 128) * 4)
    )


def traversal(source: Loader, out: Writer, views: Sequence[View], target: Backend) -> Launch:
    """`views` are arranged, the result's first. Loader and writer see a complex number as two columns."""
    first, large = views[0], math.prod(views[0].shape) > TINY
    shape = *first.shape[:-1], first.shape[-1] * (2 if first.dtype.kind == "c" else 1)
    crooked = [x for x in views if x.mapping is not None or x.strides[-1] not in (0, 1) or x.shape[-1] < _LINE]
    if not (large and crooked and shape[-2] > 1):
        return copy_launch(source, out, shape, target, (1, target.width * (_registers(first, target) if large else 1)))
    piece = _BAND, target.width if not target.habits.long_pieces or shape[-1] <= target.width else 16
    return copy_launch(source, out, shape, target, piece, min(map(_widest, crooked)))


def streamed(out: View, target: Backend) -> View:
    """A result that no cache could hold is written past them."""
    large = out.nbytes >= target.habits.streams_from
    return (
        out._replace(hints=("streaming", "uncached")) if large and out.hints is None and out.operation == "set" else out
    )
