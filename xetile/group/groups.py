"""A result whose rows come in groups, of sizes that only the device knows. Each group has blocks of its own."""

from dataclasses import dataclass
from typing import Any

from xetile import tile
from xetile.base import dtypes
from xetile.core import SIZE_LIMIT, cdiv
from xetile.group.dispatch import Grid
from xetile.group.work import Span, Work
from xetile.tile import Index

FEW_GROUPS = 512  # up to which each block adds up the sizes itself, and so spares a launch
Found = tuple[Index, Index, Index, Index]  # a group, its first row of blocks, and the result's rows that bound it


@tile.kernel(streams=True)
def running_totals(sizes: tile.Descriptor, totals: tile.Descriptor) -> None:
    """Where each group ends. One sub-group takes them all, which costs little beside a block for each group."""
    shape, before = (1, 4 * tile.target().width), tile.scalar(0, dtypes.int64)
    count: Any = sizes.cols
    for col in range(0, count, shape[1]):
        own = tile.minimum(tile.maximum(tile.load(sizes, 0, col, shape).astype(dtypes.int64), 0), SIZE_LIMIT)
        ends = tile.cumsum(own, 1) + before
        tile.store(totals, 0, col, tile.minimum(ends, SIZE_LIMIT))
        before = tile.item(ends[:, -1])


def _extreme(x: Any, op: str) -> Any:
    return tile.item(tile.reduce(x, op, 1))


@dataclass(frozen=True)
class GroupedGrid(Grid):
    """Its batch is (whether the rows lie past the last group, the group). Such rows take none of K.

    A negative size counts as zero, and the groups end where the rows do.
    """

    sizes: tile.Descriptor  # one row; of more than FEW_GROUPS, it has their running totals
    searched: int  # sizes at once

    @tile.function
    def _bisect(self, i: Index) -> Found:
        """A group's first row of blocks follows from its start alone, so a row that no group needs may come before it.

        The grid has a row for each of the result's if that makes fewer, and otherwise a spare one for each group.
        """
        (rows, _), (height, _) = self.extents, self.block
        count: Any = self.sizes.cols
        is_by_rows = rows - cdiv(rows, height) <= count
        group = first = start = tile.scalar(0)
        last, end = count, rows
        while group < last:
            middle = group + (last - group) // 2
            middle_end = tile.minimum(tile.item(tile.load(self.sizes, 0, middle, (1, 1))).astype(dtypes.int32), rows)
            next_first = tile.where(is_by_rows, middle_end, middle_end // height + middle + 1)
            if next_first <= i:
                group, first, start = middle + 1, next_first, middle_end
            else:
                last, end = middle, middle_end
        return group, first, start, end

    @tile.function
    def _add_up(self, i: Index) -> Found:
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

    @tile.function
    def _find(self, i: Index) -> Found:
        """The group of row i of the blocks."""
        if self.searched == tile.target().width:  # one register holds all sizes
            return self._add_up(i)
        count: Any = self.sizes.cols
        if count > FEW_GROUPS:
            found = self._bisect(i)
        else:
            found = self._add_up(i)
        return found

    def work(self, batch: Index, i: Index, j: Index, k: Index, k_end: Index, lengths: Span | None = None) -> Work:
        (group, first, start, end), height = self._find(i), self.block[0]
        row = tile.minimum(tile.scalar(i - first, dtypes.int64) * height + start, end).astype(dtypes.int32)
        count: Any = self.sizes.cols
        past, columns = group >= count, super().work(0, 0, j, k, k_end)
        index = past.astype(dtypes.int32), tile.minimum(group, count - 1)
        rows, depth = (row, row + tile.minimum(end - row, height)), (tile.where(past, tile.maximum(k, k_end), k), k_end)
        lengths = lengths and (tile.where(past, 0, lengths[0]), tile.where(past, 0, lengths[1]))
        return Work.of(index, self.extents, rows, (columns.col, columns.col_end), depth, lengths)
