"""The block-sparse kernel: one launch, in which the GEMM's main loop adds each pair of blocks to its result."""

import functools
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from xetile import tile
from xetile.base import dtypes
from xetile.base.dtypes import DType, accumulator
from xetile.core import Buffer, Launch, Machine, Size, Workload, substitute
from xetile.epilogue.scaling import times
from xetile.group.complex import Rotated
from xetile.group.operands import Batch
from xetile.group.work import Arena, MainLoop, Work, Workers
from xetile.linalg.pointwise.elementwise import scalar_parts
from xetile.tensor.plans.sparse_tables import Column, Forms, Tables
from xetile.tile import Index, Shape, Tile

ADDRESSES = "addresses"  # of the blocks


@dataclass(frozen=True)
class _Table:
    base: Any
    width: Index

    def __call__(self, row: Index, col: int = 0, dtype: DType = dtypes.int32) -> tile.Scalar:
        return tile.item(tile.load(tile.Descriptor(self.base, None, None, self.width), row, col, (1, 1))).astype(dtype)


@dataclass(frozen=True)
class _Blocks:
    template: Any
    forms: _Table
    dtype: DType
    addresses: _Table

    def matrix(self, block: Index, form: Index) -> Any:
        matrix = substitute(self.template, lambda x: self.forms(form, x.number, x.dtype), Column)
        return replace(matrix, base=tile.Pointer.at_address(self.addresses(block, 0, dtypes.int64), self.dtype))


@dataclass(frozen=True)
class _Adding:
    out: Any
    alpha: tuple[Any, ...]

    def at(self, batch: Batch, rows: Index, cols: Index) -> Self:
        return self

    def store(self, row: Index, col: Index, x: Tile) -> None:
        self.out.store(row, col, self.out.load(row, col, x.shape) + times(x, *self.alpha))

    def prefetch(self, row: Index, col: Index, shape: Shape) -> None:
        """The block was written just before."""


@dataclass(frozen=True)
class _Job:
    a: _Blocks
    b: _Blocks
    out: _Blocks
    tasks: _Table
    pairs: _Table
    first_addend: Index
    count: Index  # of the result's blocks
    block: tuple[Index, Index]
    loop: MainLoop
    is_complex: bool
    alpha: tuple[Any, ...]
    beta: tuple[Any, ...]

    def _start(self, addend: Any, out: Any, row: Index, col: Index, shape: Shape) -> None:
        x = times(addend.load(row, col, shape), *self.beta) if self.beta else tile.zeros(shape, out.dtype)
        out.store(row, col, x)

    @tile.function
    def run(self, task: Index) -> None:
        block, form, batch, row, col, first, last = (self.tasks(task, column) for column in range(7))
        extents = self.out.forms(form, 1), self.out.forms(form, 2)
        rows, cols = (row, min(row + self.block[0], extents[0])), (col, min(col + self.block[1], extents[1]))
        addend = self.out.matrix(self.first_addend + block, form).at((batch,), rows[1], cols[1])
        out = self.out.matrix(self.first_addend + self.count + block, form).at((batch,), rows[1], cols[1])
        self.loop.sweep(Work.of((batch,), extents, rows, cols, (0, 0)), functools.partial(self._start, addend, out))
        for pair in range(first, last) if self.alpha else ():
            block_a, form_a, block_b, form_b = (self.pairs(pair, column) for column in range(4))
            a, b = self.a.matrix(block_a, form_a), self.b.matrix(block_b, form_b)
            work = Work.of((batch,), extents, rows, cols, (0, self.a.forms(form_a, 2)))
            self.loop.multiply(a, Rotated(b) if self.is_complex else b, work, _Adding(out, self.alpha))


def _kernel(job: _Job, workers: Workers) -> None:
    workers.each(job.run)


def launch_of(
    tables: Tables, dtype: DType, parts: tuple[int, ...], machine: Machine, no_scratch: bool
) -> tuple[Launch, dict[str, np.ndarray[Any, Any]]]:
    """And the tables that it reads. `parts` counts those of alpha and of beta."""
    target, arena, real, twice = machine.target, Arena(), accumulator(dtype), 1 + (dtype.kind == "c")
    (m, n), k = map(int, tables.out.table[:, 1:3].max(axis=0)), int(tables.a.table[:, 2].max())
    layouts = tables.a.layout, tables.b.layout, tables.out.layout
    work = Workload(max(1, tables.count), m, n, k, (real, real), real, layouts, aligned=False, fixed=True)
    work = replace(work, granule=twice, n_granule=twice, fused=True, no_scratch=no_scratch)
    config = target.sparse_config(work, machine)
    arrays = {"tasks": tables.tasks(config.wg_tile_shape), "pairs": tables.pairs}

    def table(name: str) -> _Table:
        return _Table(Buffer(name, dtypes.int64), Size(arrays[name].shape[1]))

    def blocks(name: str, forms: Forms) -> _Blocks:
        arrays[name] = forms.table
        return _Blocks(forms.template, table(name), real, _Table(Buffer(ADDRESSES, dtypes.int64), 1))

    loop, workers = target.main_loop(work, config, machine, arena, len(arrays["tasks"]), (False, False))
    alpha, beta = (scalar_parts(number, count, real) for number, count in enumerate(parts))
    job = _Job(
        blocks("forms of a", tables.a), blocks("forms of b", tables.b), blocks("forms of d", tables.out),
        table("tasks"), table("pairs"), Size(tables.first_addend), Size(tables.count),
        (Size(config.wg_tile_shape[0]), Size(config.wg_tile_shape[1])), loop, dtype.kind == "c",
        alpha, beta,
    )  # fmt: skip
    return Launch(_kernel, (job, workers), target, workers.groups, workers.sub_groups, arena.sizes), arrays
