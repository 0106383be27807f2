"""The launches of the layers that work on rows. Their kernels are in `kernels/rows.py`."""

import math
from typing import Any

from xetile.core import Tensor, cdiv
from xetile.kernels import rows
from xetile.kernels.rows import Layer, Reduction, Tiling
from xetile.kernels.sums import sum_type
from xetile.nn.arrays import Arrays, as_rows

_SHORTEST_SUM, _LONGEST_SUM = 2, 128  # tiles that a work-group adds up, one after another
_WORTH_A_LAUNCH = 1 << 23  # elements, from which the notes of a row's parts are merged once, and not for each part
_STREAMED_ROW = 64  # elements, below which most stores fill only a part of a cache line
_WORTH_A_CORE = 1 << 13  # elements
_NARROW, _FOLDED = 32, 512  # columns that leave registers part empty, and the most that several such rows become
_SUMMING_GROUPS = 4  # for each core, where each leaves a row of sums


def along(axis: int, *arrays: Any) -> list[Any]:
    """Matrices whose rows run along this axis, with no copy. They come in batches, where that keeps them strided.

    The arrays have one shape, but for the last axis if it is that one.
    """
    shape, axis = arrays[0].shape, axis % arrays[0].ndim
    if math.prod(shape[axis + 1 :]) > 1 and all(x.is_row_major for x in arrays):
        sides = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
        return [x.reshape(*sides).transpose(0, 2, 1) for x in arrays]
    is_batch = len(shape) == 3 and axis == 2 and _is_turned(arrays[0])
    return [x if is_batch else as_rows(x, axis) for x in arrays]


def _is_turned(x: Any) -> bool:
    return isinstance(x, Tensor) and x.strides[-2] == 1 != x.strides[-1] and min(x.shape[-2:]) > 1


class Plan:
    """How work-groups share out matrices like `x`."""

    def __init__(self, arrays: Arrays, x: Any, held: int, sums_columns: bool = False, tiling: Any = None) -> None:
        self._arrays, self._sides, target = arrays, tuple(x.shape), arrays.target
        *batch, height, length = self._sides
        tiling = tiling or target.row_tiling(height, length, x.dtype, _is_turned(x), held, arrays.cores)
        shape = tiling.shape
        fair = max(math.prod(self._sides) // (2 * arrays.cores), _WORTH_A_CORE)
        tiles = cdiv(min(target.habits.row_block, fair), shape[0] * max(1, min(length, shape[1])))
        if sums_columns:
            groups = cdiv((tiling.resident or _SUMMING_GROUPS) * arrays.cores, cdiv(length, shape[1]))
            tiles = min(max(tiles, cdiv(height, groups * shape[0]), _SHORTEST_SUM), _LONGEST_SUM)
            tiling = tiling._replace(is_looped=True, ahead=1)
        is_large = math.prod(self._sides) * x.dtype.itemsize >= target.habits.streams_from and length >= _STREAMED_ROW
        self.tiling: Tiling = tiling._replace(
            hints=("streaming", "uncached") if is_large else None,
            most_parts=1 if math.prod(self._sides) > _WORTH_A_LAUNCH else max(1, min(256, shape[1] // 16)),
        )
        self.share = tiles * shape[0]
        self.groups, self._batch = max(1, cdiv(height, self.share)), math.prod(batch)

    def launch(self, kernel: Any, length: int, *arguments: Any) -> None:
        grid = self.tiling.grid(self._batch, self.groups, cdiv(length, self.tiling.shape[1]))
        kernel[grid](*arguments, self.tiling, sub_groups=self.tiling.sub_groups)

    def notes(self, layer: Layer, length: int) -> Tensor:
        """Room for those of rows so long."""
        return self._arrays.empty((layer.notes, *self._sides[:-1], cdiv(length, self.tiling.shape[1])), layer.dtype)

    def summarise(self, layer: Layer, notes: Tensor | None = None) -> Tensor | None:
        """Until the launch that writes can merge what is left. A row that fits needs no notes."""
        parts, most = (
            (self._sides[-1], self.tiling.shape[1]) if notes is None else (notes.shape[-1], self.tiling.most_parts)
        )
        if parts <= most:
            return notes
        self.launch(rows.summarise, parts, layer, notes, (merged := self.notes(layer, parts)), self.share)
        return self.summarise(layer, merged)

    def finish(self, layer: Layer, notes: Tensor | None) -> None:
        self.launch(rows.finish, self._sides[-1], layer, notes, self.share)


def run(arrays: Arrays, layer: Layer) -> None:
    plan = Plan(arrays, layer.inputs[0], layer.held)
    plan.finish(layer, plan.summarise(layer))


def _side_by_side(x: Any) -> int:
    """How many of a narrow matrix's rows are best read as one."""
    height, length = x.shape
    if not (isinstance(x, Tensor) and x.is_row_major and 0 < length < _NARROW and x.size > 8 * _WORTH_A_CORE):
        return 1
    return next(count for count in range(_FOLDED // length, 0, -1) if height % count == 0)


def reduce_columns(arrays: Arrays, jobs: list[Reduction], op: str) -> None:
    """Each `out` is a vector. Work-groups leave a row each, and further launches reduce those."""
    (height, length), target = jobs[0].x.shape, arrays.target
    if target.habits.long_pieces and (count := min(_side_by_side(job.x) for job in jobs)) > 1:
        rooms = [(job, arrays.empty((count * length,), sum_type(job.x))) for job in jobs]
        reduce_columns(arrays, [Reduction(job.x.reshape(height // count, x.size), x) for job, x in rooms], op)
        reduce_columns(arrays, [Reduction(x.reshape(count, length), job.out) for job, x in rooms], op)
        return
    tiling = target.column_tiling(height, length, jobs[0].x.dtype, _is_turned(jobs[0].x), arrays.cores)
    shape = tiling.shape
    groups = cdiv(_SUMMING_GROUPS * arrays.cores, cdiv(length, shape[1]))
    share = shape[0] * min(max(cdiv(height, groups * shape[0]), 4), _LONGEST_SUM)
    groups = max(1, cdiv(height, share))
    parts = jobs if groups == 1 else [Reduction(job.x, arrays.empty((groups, length), sum_type(job.x))) for job in jobs]
    grid = tiling.grid(1, groups, cdiv(length, shape[1]))
    rows.reduce_columns[grid](parts, share, op, tiling, sub_groups=tiling.sub_groups)
    if groups > 1:
        reduce_columns(arrays, [Reduction(part.out, job.out) for part, job in zip(parts, jobs, strict=True)], op)
