"""Completes a symmetric or Hermitian matrix, of which a product has stored the lower triangle."""

from typing import Any

from xetile import group, tile

SIDE = 32


@tile.kernel(streams=True)
def mirror(x: Any, conjugates: tile.Constant) -> None:
    """The grid has the axes of `x`. If it `conjugates`, the first of them has the real parts and the imaginary ones."""
    *batch, down, across = map(tile.group_id, range(len(x.shape)))
    matrix, row, col = x[tuple(batch)] if batch else x, down * SIDE, across * SIDE
    if col <= row:
        lower, (i, j) = group.load(matrix, row, col, (SIDE, SIDE)), group.indices((SIDE, SIDE))
        upper, below = lower.T, col + i - (row + j)
        if conjugates:
            upper = tile.where(batch[0] == 0, upper, tile.where(below == 0, 0, -upper))
        tile.store(matrix, col, row, tile.where(below > 0, lower, upper))
