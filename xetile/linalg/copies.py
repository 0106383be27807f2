"""Copies of views: conversions, permutations, and results that had to be computed aside."""

import functools
from dataclasses import dataclass, replace
from typing import Any, Self

import dpctl

from xetile.group.operands import Batch, Loader, Wrapped
from xetile.hardware import dtypes
from xetile.hardware.architectures import Target
from xetile.hardware.dtypes import DType
from xetile.linalg import surfaces, traversal
from xetile.runtime import launch
from xetile.runtime.array import check_support, wrap
from xetile.runtime.data import Data, fresh
from xetile.runtime.views import View
from xetile.tile import Index, Shape, Tile
from xetile.tile.launching import Launch
from xetile.tile.machines import machine_of


@dataclass(frozen=True)
class _Truth(Wrapped):
    """1 where a complex number is not zero. `source` loads the real parts."""

    imaginary: Loader

    def at(self, batch: Batch, rows: Index | None, cols: Index | None) -> Self:
        return replace(super().at(batch, rows, cols), imaginary=self.imaginary.at(batch, rows, cols))

    def load(self, row: Index, col: Index, shape: Shape) -> Tile:
        truth: Tile = (self.source.load(row, col, shape) != 0) | (self.imaginary.load(row, col, shape) != 0)
        return truth.astype(self.dtype)


def launch_of(source: View, out: View, target: Target) -> Launch:
    if source.dtype == out.dtype and out.dtype.itemsize <= 8 and out.operation == "set":  # one kernel for each size
        source, out = (x._replace(dtype=dtypes.as_dtype(f"u{x.dtype.itemsize}", "x")) for x in (source, out))
    out, source = views = traversal.arranged(out, [source])
    if out.dtype.kind == "c":
        return traversal.traversal(surfaces.pairs(source), surfaces.pairs(out), views, target)
    loader = real = surfaces.matrix(surfaces.real_parts(source) if source.dtype.kind == "c" else source)
    if source.dtype.kind == "c" and out.dtype == dtypes.bool_:
        loader = _Truth(real, replace(real, base=replace(real.base, offset=real.dtype.itemsize)))
    return traversal.traversal(loader, surfaces.matrix(traversal.streamed(out, target)), views, target)


@functools.lru_cache(maxsize=256)
def _launcher(source: View, out: View, queue: dpctl.SyclQueue, target: Target) -> launch.Launcher:
    return launch_of(source.broadcast(out.shape), out, target).prepare(queue)


def copy(source: View, out: View, values: dict[str, Any], queue: dpctl.SyclQueue) -> None:
    if all(out.shape):
        _launcher(source, out, queue, machine_of(queue).target)(values)


def convert(x: Any, dtype: DType) -> Any:
    """A copy of a device array or a view in another type, with the order of an array's axes in memory."""
    data = Data()
    source, array = data.add("x", x), data.arrays["x"]
    check_support(dtype, data.queue, "dtype")
    if source.dtype.kind == "c" and dtype.kind != "c":
        raise TypeError(f"x is {source.dtype}, which has no {dtype} form; convert x.real and x.imag apart")
    view = View.dense("out", dtype, source.shape, "F" if array.flags.fnc and source.mapping is None else "C")
    out = fresh(view, data.queue, array.usm_type)
    copy(source, view, data.values | {"out": out}, data.queue)
    return wrap(out, dtype)
