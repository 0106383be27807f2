"""XeTLA's row reduction: all rows of a matrix become one."""

import math
from collections.abc import Callable
from typing import Any

from xetile import tile
from xetile.base.dtypes import DType
from xetile.core.public import planned
from xetile.group.scores import sum_type
from xetile.group.sums import add_to
from xetile.hardware.enums import as_member, reduce_op
from xetile.nn.arrays import Arrays, as_rows
from xetile.tile import Index, Tile

_IGNORED = {reduce_op.sum: 0, reduce_op.prod: 1, reduce_op.min: math.inf, reduce_op.max: -math.inf}
_BAND, _LEAST_ROWS = 8, 64


@tile.function
def reduce_block(term: Callable[..., Tile], rows: Index, share: Index, out: Any, op: reduce_op, dtype: DType) -> None:
    """Work-group (i, j) reduces its `share` of the rows of `term(row, col, shape)`, over block j, to row i of `out`."""
    width, shape = tile.target().habits.reduced_columns, (_BAND, tile.target().width)
    totals = tile.Descriptor(tile.local_memory(2 * width, dtype), None, None, width)
    first, left = tile.group_id(0) * share, tile.group_id(1) * width
    last, count = min(first + share, rows), min(width, out.cols - left)
    for col in range(0, count, shape[1]):
        tile.store(totals, 0, col, tile.full((2, shape[1]), _IGNORED[op], dtype))
    for row in range(first, last, _BAND):
        for col in range(0, count, shape[1]):
            x = tile.where(
                tile.indices(shape)[0] < last - row, term(row, left + col, shape).astype(dtype), _IGNORED[op]
            )
            if op == reduce_op.sum:
                add_to(totals, col, tile.reduce(x, op, 0))
            else:
                so_far = tile.load(totals, 0, col, (1, shape[1]))
                tile.store(totals, 0, col, tile.reduce(tile.concatenate_rows([x, so_far]), op, 0))
    for col in range(0, count, shape[1]):
        tile.store(out, tile.group_id(0), left + col, tile.load(totals, 0, col, (1, shape[1])))


@tile.kernel
def _reduce(x: Any, out: Any, share: int, op: tile.Constant) -> None:
    reduce_block(lambda *place: tile.load(x, *place), x.shape[0], share, out, op, sum_type(x))


def split(rows: int, cols: int, arrays: Arrays) -> tuple[tuple[int, int], int]:
    """A grid that fills the device, and the rows of each work-group."""
    blocks = tile.cdiv(cols, arrays.target.habits.reduced_columns)
    parts = tile.cdiv(arrays.cores * arrays.target.habits.groups_per_core, blocks)
    share = tile.cdiv(min(max(tile.cdiv(rows, parts), _LEAST_ROWS), 1 << 16), _BAND) * _BAND
    return (max(1, tile.cdiv(rows, share)), blocks), share


def join(partials: Any, out: Any, op: reduce_op, arrays: Arrays) -> None:
    _reduce[1, tile.cdiv(partials.shape[1], arrays.target.habits.reduced_columns)](partials, out, partials.shape[0], op)


@planned
def reduce_rows(x: Any, op: Any = "sum", *, out: Any = None) -> Any:
    """The sum, prod, min or max over all axes but the last."""
    arrays, op = Arrays(x=x), as_member(reduce_op, op, "op")
    if not (x := arrays.given[0]).ndim:
        raise ValueError("x is 0-dimensional; give it at least one axis")
    matrix, out = as_rows(x), arrays.result(x.shape[-1:], x.dtype, out)
    if not matrix.shape[0] and op in (reduce_op.min, reduce_op.max):
        raise ValueError(f"x has no rows, so they have no {op.name}; give it at least one")
    if out.size:
        grid, share = split(matrix.shape[0], out.size, arrays)
        partials = out if grid[0] == 1 else arrays.empty((grid[0], out.size), sum_type(x))
        _reduce[grid](matrix, partials, share, op)
        if partials is not out:
            join(partials, out, op, arrays)
    return arrays.wrap(out)
