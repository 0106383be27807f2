"""A GPU's copy between strided layouts. A work-group reads a box in the source's order and writes it in the result's.

No access needs a mask: the last box along an axis overlaps the one before, and spare lanes repeat a box's last element.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from xetile import tile
from xetile.base import dtypes
from xetile.base.dtypes import DType
from xetile.core import SIZE_LIMIT, Backend, Buffer, Launch, Size, Stride, View, cdiv
from xetile.core.views import merge_axes
from xetile.linalg.traversal import TINY
from xetile.tile import Index, Tile

_SUB_GROUPS, _EACH = 8, 16  # and the elements of a lane
_SECTOR, _BANKS = 32, 128  # bytes of the least access to memory, and of a row of local memory's banks


def _word(number: int) -> Size:
    return Size((number + 2**31) % 2**32 - 2**31)


@dataclass(frozen=True)
class _Places:
    """The offset of each element of a box from its number: a step for each, and a carry where an axis wraps."""

    step: Index
    carries: tuple[tuple[Index, Index], ...]  # each after the reciprocal of its period, in 32 bits

    @classmethod
    def of(cls, order: Sequence[int], box: Sequence[int], strides: Sequence[int]) -> Self:
        periods = itertools.accumulate((box[axis] for axis in order), int.__mul__)
        carries = (strides[outer] - box[inner] * strides[inner] for inner, outer in itertools.pairwise(order))
        pairs = ((_word(cdiv(2**32, period)), _word(carry)) for period, carry in zip(periods, carries, strict=False))
        return cls(_word(strides[order[0]]), tuple(pairs))

    def at(self, number: Tile) -> Any:
        offset = number * self.step
        for reciprocal, carry in self.carries:
            product = number.view(dtypes.uint32).astype(dtypes.uint64) * reciprocal.view(dtypes.uint32)
            offset += (product >> 32).astype(dtypes.int32) * carry
        return offset


@dataclass(frozen=True)
class _Axis:
    """Along which there are several boxes."""

    count: Index
    length: Index
    last: Index  # where the last one starts
    strides: tuple[Index, ...]  # of the source and of the result


def _skewed(place: Tile, dtype: DType) -> Any:
    """A word is left out after each row of banks, so that round strides spread over them."""
    return place + (place >> (_BANKS // dtype.itemsize).bit_length() - 1) * max(1, 4 // dtype.itemsize)


def _permute(
    source: Any, out: Any, axes: tuple[_Axis, ...], volume: Index, read: _Places, kept: _Places | None, written: _Places
) -> None:
    rest, lanes = tile.group_id(), tile.target().width
    for axis in axes:
        rest, index = divmod(rest, axis.count)
        start = tile.minimum(index * axis.length, axis.last).astype(dtypes.int64)
        source, out = source + start * axis.strides[0], out + start * axis.strides[1]
    i, j = tile.indices((_EACH, lanes))
    own = i * lanes + (j + tile.sub_group_id() * (_EACH * lanes))
    number = tile.minimum(own, volume - 1)
    x = tile.gather(source, read.at(number))
    if kept is not None:
        room = tile.local_memory(_capacity(tile.target()) * 17 // 16, x.dtype)
        tile.scatter(room, _skewed(own, x.dtype), None, x)
        tile.barrier()
        x = tile.gather(room, _skewed(kept.at(number), x.dtype))
    tile.scatter(out, written.at(number), None, x)


def _capacity(target: Backend) -> int:
    return _SUB_GROUPS * _EACH * target.width


def _box(shape: Sequence[int], orders: Sequence[Sequence[int]], size: int, capacity: int) -> list[int]:
    """The one that wastes the least of its lanes, and of the sectors at the ends of its runs."""

    def grown(run: int) -> list[int]:
        box = [1] * len(shape)
        for order, limit in (orders[0], run), (orders[1], capacity), (orders[0], capacity):
            for axis in order:
                box[axis] = cdiv(shape[axis], cdiv(shape[axis], limit * box[axis] // math.prod(box)))
                if box[axis] < shape[axis]:
                    break
        return box

    def run_of(order: Sequence[int], box: list[int]) -> int:
        whole = len(list(itertools.takewhile(lambda axis: box[axis] == shape[axis], order)))
        return math.prod(box[axis] for axis in order[: whole + 1])

    def cost(box: list[int]) -> float:
        return math.prod(map(cdiv, shape, box)) * (1 + sum(_SECTOR / size / run_of(order, box) for order in orders))

    return min(map(grown, range(8, 513, 4)), key=cost)


def _in_halves(x: View) -> View:
    """A complex128 is two words."""
    if x.dtype.itemsize <= 8:
        return x
    return x._replace(dtype=dtypes.uint64, shape=(*x.shape, 2), strides=(*(2 * stride for stride in x.strides), 1))


def _in_words(source: View, out: View) -> list[View]:
    """With the fewest axes, the result's fastest last. Where both run along that, several elements move as one."""
    order = sorted((axis for axis, x in enumerate(out.strides) if x), key=lambda axis: -abs(out.strides[axis]))
    views, size = merge_axes([x.take(order) for x in (source, out)], len(order)), out.dtype.itemsize
    counts = (n for x in views for n in (x.misalignment // size, x.shape[-1], *x.strides[:-1]))
    share = math.gcd(8 // size, *counts) if all(x.strides[-1] == 1 for x in views) else 1
    return [
        x._replace(
            dtype=dtypes.as_dtype(f"u{size * share}", "x"),
            shape=(*x.shape[:-1], x.shape[-1] // share),
            strides=(*(stride // share for stride in x.strides[:-1]), x.strides[-1]),
        )
        for x in views
    ]


def suits(source: View, out: View) -> bool:
    """Whether the bits move as they are, and all offsets fit in a word."""
    same = source.shape == out.shape and source.dtype == out.dtype
    plain = all(x.mapping is None and x.hints is None and x.operation == "set" for x in (source, out))
    source, out = map(_in_halves, (source, out))
    spans = (sum(abs(stride) * size for stride, size in zip(x.strides, x.shape, strict=True)) for x in (source, out))
    count = math.prod(size for size, stride in zip(out.shape, out.strides, strict=True) if stride)
    return same and plain and count > TINY and max(spans) <= SIZE_LIMIT


def launch_of(source: View, out: View, target: Backend) -> Launch:
    source, out = views = _in_words(_in_halves(source), _in_halves(out))
    axes = range(len(out.shape))
    orders = [sorted(axes, key=lambda axis: abs(x.strides[axis]) or math.inf) for x in views]
    box = _box(out.shape, orders, out.dtype.itemsize, _capacity(target))
    first, second = ([axis for axis in order if box[axis] > 1] for order in orders)
    local = [math.prod(box[x] for x in first[: first.index(axis)]) if axis in first else 0 for axis in axes]
    outer = tuple(
        _Axis(
            Size(cdiv(size, box[axis])),
            Size(box[axis]),
            Size(size - box[axis]),
            tuple(Stride(x.strides[axis]) for x in views),
        )
        for axis in orders[1]
        if (size := out.shape[axis]) > box[axis]
    )
    kept = None if first == second else _Places.of(second, box, local)
    places = _Places.of(first, box, source.strides), kept, _Places.of(second, box, out.strides)
    arguments = *(Buffer(x.name, x.dtype) for x in views), outer, Size(math.prod(box)), *places
    groups = math.prod(x.count for x in outer)
    return Launch(_permute, arguments, target, groups, _SUB_GROUPS, elements=math.prod(out.shape))
