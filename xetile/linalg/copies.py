"""Copies between any loader and any writer: conversions, and results that had to be computed aside."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any, Self

import dpctl

from xetile import tile
from xetile.group.dispatch import Grid
from xetile.group.operands import Batch, Loader, Wrapped, Writer
from xetile.hardware import dtypes
from xetile.hardware.architectures import Target
from xetile.hardware.dtypes import DType
from xetile.linalg import surfaces
from xetile.runtime import launch
from xetile.runtime.arguments import Size
from xetile.runtime.array import check_support, wrap
from xetile.runtime.blocks import SIZE_LIMIT
from xetile.runtime.data import Data, fresh
from xetile.runtime.views import View, merge_axes
from xetile.tile import Index, Shape, Tile
from xetile.tile.launching import Launch
from xetile.tile.machines import machine_of
from xetile.tuning.kslicing import cdiv


@dataclass(frozen=True)
class _Truth(Wrapped):
    """1 where a complex number is not zero. `source` loads the real parts."""

    imaginary: Loader

    def at(self, batch: Batch, rows: Index | None, cols: Index | None) -> Self:
        return replace(super().at(batch, rows, cols), imaginary=self.imaginary.at(batch, rows, cols))

    def load(self, row: Index, col: Index, shape: Shape) -> Tile:
        truth: Tile = (self.source.load(row, col, shape) != 0) | (self.imaginary.load(row, col, shape) != 0)
        return truth.astype(self.dtype)


@tile.function
def _copy(source: Loader, out: Writer, grid: Grid, blocks: tuple[Index, Index], shape: Shape) -> None:
    batch, block = divmod(tile.group_id(), blocks[0] * blocks[1])
    i, j = divmod(block, blocks[1])
    work = grid.work(batch, i, j, 0, 0)
    source, out = source.at(work.batch, *work.extents), out.at(work.batch, work.row_end, work.col_end)
    for row in range(work.row, work.row_end, shape[0]):
        for col in range(work.col, work.col_end, shape[1]):
            out.store(row, col, source.load(row, col, shape))


def copy_launch(source: Loader, out: Writer, shape: tuple[int, ...], target: Target, piece: Shape = (0, 0)) -> Launch:
    """`shape` is the batch and then the matrix, which moves a `piece` at a time."""
    *batch, m, n = (1,) * (4 - len(shape)) + shape
    piece = piece if all(piece) else (1, 4 * target.width)
    rows, area = piece[0], 1 << 16 if target.is_cpu else 1 << 10
    width = min(cdiv(n, piece[1]), max(1, area // rows // piece[1])) * piece[1]
    block = max(1, area // width // rows) * rows, width
    blocks = Size(cdiv(m, block[0])), Size(cdiv(n, block[1]))
    if max(m, n, groups := math.prod(batch) * math.prod(blocks)) > SIZE_LIMIT:
        raise ValueError(
            f"an array of shape {shape} has an axis beyond the limit of {SIZE_LIMIT:,}; convert it in parts"
        )
    grid = Grid(tuple(map(Size, batch)), (Size(m), Size(n)), (Size(block[0]), Size(block[1])))
    return Launch(_copy, (source, out, grid, blocks, piece), target, groups)


@functools.lru_cache(maxsize=256)
def _launcher(source: View, out: View, queue: dpctl.SyclQueue, target: Target) -> launch.Launcher:
    axes = sorted(range(len(out.shape)), key=lambda axis: -abs(out.strides[axis]))
    source, out = merge_axes([source.take(axes), out.take(axes)], len(axes))
    source, out = (x.take([*[None] * (2 - len(x.shape)), *range(len(x.shape))]) for x in (source, out))
    if out.dtype.kind == "c":
        shape = (*out.shape[:-1], 2 * out.shape[-1])
        return copy_launch(surfaces.pairs(source), surfaces.pairs(out), shape, target).prepare(queue)
    real = surfaces.matrix(surfaces.real_parts(source) if source.dtype.kind == "c" else source)
    loader: Loader = real
    if source.dtype.kind == "c" and out.dtype == dtypes.bool_:
        loader = _Truth(real, replace(real, base=replace(real.base, offset=real.dtype.itemsize)))
    return copy_launch(loader, surfaces.matrix(out), out.shape, target).prepare(queue)


def copy(source: View, out: View, values: dict[str, Any], queue: dpctl.SyclQueue) -> None:
    if all(out.shape):
        _launcher(source.broadcast(out.shape), out, queue, machine_of(queue).target)(values)


def convert(x: Any, dtype: DType) -> Any:
    """A copy of a device array or a view in another type, with the order of its axes in memory."""
    data = Data()
    source = data.add("x", x)
    array, own = data.arrays["x"], source.dtype
    check_support(dtype, array.sycl_queue, "dtype")
    if own.kind == "c" and dtype.kind != "c":
        raise TypeError(f"x is {own}, which has no {dtype} form; convert x.real and x.imag apart")
    view = View.dense("out", dtype, source.shape, "F" if array.flags.fnc and source.index is None else "C")
    out = fresh(view, array.sycl_queue, array.usm_type)
    copy(source, view, data.values | {"out": out}, array.sycl_queue)
    return wrap(out, dtype)
