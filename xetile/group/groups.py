"""A result whose rows come in groups, of sizes that only the device knows. Each group has blocks of its own."""

from dataclasses import dataclass
from typing import Any

from xetile import tile
from xetile.core import cdiv
from xetile.group.dispatch import Grid
from xetile.group.work import Span, Work
from xetile.hardware import dtypes
from xetile.tile import Index


def _extreme(x: Any, op: str) -> Any:
    return tile.item(tile.reduce(x, op, 1))


@dataclass(frozen=True)
class GroupedGrid(Grid):
    """Its batch is (whether the rows lie past the last group, the group). Such rows take none of K.

    A negative size counts as zero, and the groups end where the rows do.
    """

    sizes: tile.Descriptor  # one row
    searched: int  # sizes at once

    @tile.function
    def _find(self, i: Index) -> tuple[Index, Index, Index, Index]:
        """The group of row i of the blocks, its first such row, and the rows of the result that it lies between."""
        (rows, _), (height, _), shape = self.extents, self.block, (1, self.searched)
        group = searched = first = start = tile.scalar(0)
        end = rows
        while (group == searched) & (searched < self.sizes.cols):
            places = (tile.indices(shape)[1] + searched).astype(dtypes.int64)
            sizes = tile.gather(self.sizes.base, places * self.sizes.col_stride, places < self.sizes.cols)
            sizes = tile.minimum(tile.maximum(sizes.astype(dtypes.int64), 0), rows)
            total = tile.cumsum(sizes, 1) + start
            starts, ends = (tile.minimum(x, rows).astype(dtypes.int32) for x in (total - sizes, total))
            lasts = tile.cumsum(cdiv(ends - starts, height), 1) + first
            before = lasts <= i
            group, searched = group + _extreme(before, "sum"), searched + shape[1]
            first, start = (_extreme(tile.where(before, x, y), "max") for x, y in ((lasts, first), (ends, start)))
            end = _extreme(tile.where(before, rows, ends), "min")
        return group, first, start, end

    def work(self, batch: Index, i: Index, j: Index, k: Index, k_end: Index, lengths: Span | None = None) -> Work:
        (group, first, start, end), height = self._find(i), self.block[0]
        row = tile.minimum(tile.scalar(i - first, dtypes.int64) * height + start, end).astype(dtypes.int32)
        count: Any = self.sizes.cols
        past, columns = group >= count, super().work(0, 0, j, k, k_end)
        index = past.astype(dtypes.int32), tile.minimum(group, count - 1)
        rows, depth = (row, row + tile.minimum(end - row, height)), (tile.where(past, tile.maximum(k, k_end), k), k_end)
        lengths = lengths and (tile.where(past, 0, lengths[0]), tile.where(past, 0, lengths[1]))
        return Work.of(index, self.extents, rows, (columns.col, columns.col_end), depth, lengths)
