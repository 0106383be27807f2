"""Copies of views: conversions, permutations, and results that had to be computed aside."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from xetile.base import dtypes
from xetile.base.dtypes import DType
from xetile.core import Backend, Device, Launch, Launcher, Operands, Size, Tensor, View
from xetile.core.public import planned
from xetile.group.operands import Batch, Loader, Wrapped
from xetile.group.quantising import Padded
from xetile.linalg import permuting, surfaces, traversal
from xetile.tile import Index, Shape, Tile


@dataclass(frozen=True)
class _Truth(Wrapped):
    """1 where a complex number is not zero. `source` loads the real parts."""

    imaginary: Loader

    def at(self, batch: Batch, rows: Index | None, cols: Index | None) -> Self:
        return replace(super().at(batch, rows, cols), imaginary=self.imaginary.at(batch, rows, cols))

    def load(self, row: Index, col: Index, shape: Shape) -> Tile:
        truth: Tile = (self.source.load(row, col, shape) != 0) | (self.imaginary.load(row, col, shape) != 0)
        return truth.astype(self.dtype)


def launch_of(source: View, out: View, target: Backend) -> Launch:
    if target.habits.permutes and permuting.suits(source, out):
        return permuting.launch_of(source, out, target)
    if source.dtype == out.dtype and out.dtype.itemsize <= 8 and out.operation == "set":  # one kernel for each size
        source, out = (x._replace(dtype=dtypes.as_dtype(f"u{x.dtype.itemsize}", "x")) for x in (source, out))
    out, source = views = traversal.arranged(out, [source])
    if out.dtype.kind == "c":
        return traversal.traversal(surfaces.pairs(source), surfaces.pairs(out), views, target)
    loader = real = surfaces.matrix(surfaces.real_parts(source) if source.dtype.kind == "c" else source)
    if source.dtype.kind == "c" and out.dtype == dtypes.bool_:
        loader = _Truth(real, replace(real, base=replace(real.base, offset=real.dtype.itemsize)))
    return traversal.traversal(loader, surfaces.matrix(traversal.streamed(out, target)), views, target)


def padding_launch(source: View, out: View, target: Backend) -> Launch:
    """Into row-major matrices of the same type that are as large or larger, with zeros in the rest."""
    if target.habits.permutes and permuting.suits(source, out):
        return permuting.launch_of(source, out, target)
    shape = tuple(size if stride else 1 for size, stride in zip(out.shape, out.strides, strict=True))
    bits = dtypes.as_dtype(f"u{out.dtype.itemsize}", "x")  # one kernel for each size
    loader, writer = (surfaces.matrix(x._replace(dtype=bits)) for x in (source, out))
    padded = Padded(loader, *map(Size, source.shape[-2:]))
    return traversal.copy_launch(padded, writer, shape, target, (4 if source.mapping else 8, 2 * target.width))


def padding_launcher(device: Device, source: View, out: View) -> Launcher:
    return device.prepare(padding_launch(source, out, device.machine.target))


def _launcher(device: Device, source: View, out: View) -> Launcher:
    return device.prepare(launch_of(source.broadcast(out.shape), out, device.machine.target))


def copy(source: View, out: View, values: dict[str, Any], device: Device) -> None:
    if all(out.shape):
        device.cached(_launcher, source, out)(values)


def _zero(device: Device, dtype: DType) -> Tensor:
    return device.constant(np.zeros(1, dtype))


def clear(out: Tensor) -> None:
    copy(
        View("x", out.dtype, (), ()),
        out.view("out"),
        {"x": out.device.cached(_zero, out.dtype), "out": out},
        out.device,
    )


@planned
def convert(x: Any, dtype: DType) -> Any:
    """A copy of a device array or a view in another type, with the order of an array's axes in memory."""
    data = Operands()
    source, array = data.add("x", x), data.arrays["x"]
    data.device.check_type(dtype, "dtype")
    if source.dtype.kind == "c" and dtype.kind not in "cb":
        raise TypeError(f"x is {source.dtype}, which has no {dtype} form; convert x.real and x.imag apart")
    view = View.dense("out", dtype, source.shape, "F" if array.is_column_major and source.mapping is None else "C")
    data.allocate(view)
    copy(source, view, data.values, data.device)
    return data.result()
