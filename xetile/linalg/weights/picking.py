"""Rows and columns of weights, by their indices."""

import functools
import math
from typing import Any

import numpy as np

from xetile import tile
from xetile.base import dtypes
from xetile.base.dtypes import DType
from xetile.core import SIZE_LIMIT, Buffer, Device, Launch, Launcher, Size, Tensor, View, cdiv
from xetile.linalg import copies
from xetile.linalg.integers import Known, check_known, first_outside, integers
from xetile.linalg.weights.formats import Format
from xetile.tile import Index, Shape

_ROWS = 8  # whole words of any format
_STRETCH = 512  # elements of a vector that a work-group takes


@tile.function
def _pick(weights: Any, indices: Any, out: Any, count: Index, sides: Any, axis: int, piece: Shape) -> None:
    """Loads the aligned tiles that hold a row or a column, and stores them so that all else falls outside."""
    extent, length = sides[axis], sides[1 - axis]
    vector, stretch = divmod(tile.group_id(), cdiv(length, _STRETCH))
    index = tile.item(tile.load(tile.Descriptor(indices, None, None, 1), 0, vector % count, (1, 1)))
    inside = (index >= -extent) & (index < extent)
    index = tile.where(inside, index.astype(dtypes.int32), 0) % tile.maximum(extent, 1)
    source, start = weights.at((0, vector // count), *sides), index // piece[axis] * piece[axis]
    to = tile.Descriptor(out + vector * length.astype(dtypes.int64), 1, length, length)
    for at in range(stretch * _STRETCH, min((stretch + 1) * _STRETCH, length), piece[1 - axis]):
        x = source.load(at, start, piece).T if axis else source.load(start, at, piece)
        tile.store(to, start - index, at, tile.where(inside, x, tile.scalar(0, x.dtype)))


def _launcher(device: Device, layout: Format, kind: DType, count: int, axis: int, dtype: DType) -> Launcher:
    target, sides = layout.target, (Size(layout.k), Size(layout.n))
    if (groups := math.prod(layout.batch) * count * cdiv(sides[1 - axis], _STRETCH)) > SIZE_LIMIT:
        raise ValueError(f"indices has {count:,} elements, too many for one call; take them in parts")
    arrays = layout.loader(layout.view("w"), dtype), Buffer("indices", kind), Buffer("out", dtype)
    arguments = *arrays, Size(count), sides, axis, (_ROWS, target.width)
    return device.prepare(Launch(_pick, arguments, target, groups, elements=groups * _STRETCH))


def _check_indices(extent: int, known: Known | None) -> None:
    if (index := first_outside(known, -extent, extent - 1)) is not None:
        raise IndexError(f"indices has {index}, but the axis has {extent}; use one inside it")


def _as_indices(indices: Any, extent: int, device: Device) -> Tensor:
    if isinstance(indices, int | np.integer):
        return _as_indices([indices], extent, device)[0]
    given = integers(device, indices, "indices")
    check_known(functools.partial(_check_indices, extent), given)
    x = given.tensor
    device.check_beside(x.device, "indices", "the weights")
    if x.is_row_major:
        return x
    dense = device.empty(view := View.dense("out", x.dtype, x.shape))
    copies.copy(x.view("x"), view, {"x": x, "out": dense}, device)
    return dense


def pick(layout: Format, parts: dict[str, Tensor], indices: Any, axis: int, dtype: DType) -> Tensor:
    """`parts` are the arrays of weights that are named "w"."""
    device, sides = parts["w"].device, (layout.k, layout.n)
    device.check_type(dtype, "dtype")
    x = _as_indices(indices, sides[axis], device)
    view = View.dense("out", dtype, (*layout.batch, *x.shape, sides[1 - axis]))
    launcher = device.cached(_launcher, layout, x.dtype, x.size, axis, dtype)
    out: Tensor = device.empty(view, parts["w"].space)
    if out.size:
        launcher(parts | {"indices": x, "out": out})
    return out
