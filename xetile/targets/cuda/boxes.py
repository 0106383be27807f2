"""Operands and results that the copy engine moves, through tensor maps."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from xetile import tile
from xetile.base import dtypes
from xetile.base.dtypes import DType
from xetile.compiler.values import Scalar, scalar
from xetile.core import ROW_MAJOR, MapOf, Size, View, layout_of
from xetile.core.views import pitch_of
from xetile.group.operands import Batch, Wrapped
from xetile.group.parts import Order
from xetile.layout.maps import Windows
from xetile.layout.tensor_map import encode_im2col, encode_tiled
from xetile.targets.cuda.feeds import TURNED, UNIT, Feed
from xetile.targets.cuda.instructions import ROW, Counter, cuda, once, ptx, publish, word
from xetile.targets.cuda.tiling import SLOT
from xetile.tile import Descriptor, Index, Shape, Tile

_COPY = "cp.async.bulk.tensor"


class Wanted(NamedTuple):
    """A map that a kernel asks for, of one of its arrays."""

    name: str
    box: Shape
    data_type: str
    swizzle: str


def _listed(map: Any, *places: Index) -> tuple[str, list[Any]]:
    """An instruction's map and coordinates, from `$0` on."""
    text = f"[$0, {{{', '.join(f'${at + 1}' for at in range(len(places)))}}}]"
    return text, [map, *(scalar(x, dtypes.int32) for x in places)]


def _fetch(source: str, values: list[Any], to: Index, barrier: Index, shared: bool, tap: Sequence[Index] = ()) -> None:
    at, mode = len(values), ".im2col" * bool(tap)
    name = (
        f"{_COPY}.{at - 1}d.shared::cluster.global{mode}.mbarrier::complete_tx::bytes" + ".multicast::cluster" * shared
    )
    text = f"{name} [${at}], {source}, [${at + 1}]" + f", {{${at + 2}, ${at + 3}}}" * bool(tap)
    halves = [scalar(x, dtypes.int16) for x in (*tap, *[3] * shared)]
    ptx(once(text + f", ${at + 2 + len(tap)}" * shared), *values, to, barrier, *halves)


def _data_type(dtype: DType, is_tf32: bool) -> str:
    """The copy engine rounds float32 to tf32 on the way."""
    return "tfloat32" if is_tf32 else f"uint{8 * dtype.itemsize}"


def _map(view: View, axes: Sequence[int], box: Shape, data_type: str, swizzle: str) -> MapOf:
    """For row-major matrices, with these axes of their batch. One along which they do not differ gets a length of 1."""
    size, pitch = view.dtype.itemsize, pitch_of(view)
    sides = [(view.shape[axis - 2], view.strides[axis - 2]) for axis in axes]
    sides = [(length, stride) if stride and length > 1 else (1, pitch) for length, stride in sides]
    encoded = encode_tiled(
        data_type=data_type,
        global_address=0,
        global_dim=[view.shape[-1], view.shape[-2], *(length for length, _ in sides)],
        global_strides=[size * pitch, *(size * stride for _, stride in sides)],
        box_dim=[box[1], box[0], *[1] * len(axes)],
        swizzle=swizzle,
        l2_promotion="128B",
    )
    return MapOf(view.name, encoded)


@functools.lru_cache(maxsize=256)
def wanted_map(view: View, wanted: Wanted) -> MapOf:
    view = view if layout_of(view) == ROW_MAJOR else view.mT
    return _map(view, range(-1, 1 - len(view.shape), -1), *wanted[1:])


@dataclass(frozen=True)
class Boxes:
    """A batch of matrices behind a tensor map. A place in one is a line, and where the box starts in it."""

    map: Any  # a `MapOf`; in the kernel, its address
    axes: tuple[int, ...]  # of the batch, which the map has
    batch: Batch = ()
    cluster: int = 1  # consecutive work-groups that load the same tiles
    orders: tuple[Order | None, Order | None] = None, None  # of a split operand's parts, down the lines or along them

    @classmethod
    def of(cls, view: View, box: Shape, is_tf32: bool = False, swizzle: str = "128B") -> Self:
        """For row-major matrices."""
        batch = range(-1, 1 - len(view.shape), -1)
        axes = tuple(axis for axis in batch if view.strides[axis - 2] and view.shape[axis - 2] > 1)
        return cls(_map(view, axes, box, _data_type(view.dtype, is_tf32), swizzle), axes)

    @classmethod
    def wanted(cls, matrix: Descriptor, box: Shape, is_tf32: bool, swizzle: str = "128B") -> Self:
        """In a kernel, for a matrix of one of its arguments. The launch then passes the map."""
        assert matrix.origin is not None
        place = matrix.origin.place
        request = Wanted(matrix.origin.name, box, _data_type(matrix.dtype, is_tf32), swizzle)
        return cls(cuda().wanted_map(request), tuple(range(-1, -1 - len(place), -1)), place)

    def at(self, batch: Batch) -> Self:
        return replace(self, batch=batch)

    def _operands(self, line: Index, inner: Index) -> tuple[str, list[Any]]:
        return _listed(self.map, inner, line, *(self.batch[axis] for axis in self.axes))

    def copy(self, line: Index, inner: Index, to: Index, barrier: Index, shared: bool = False) -> None:
        """A `shared` box goes to the same place in both work-groups of a cluster, and counts on both barriers."""
        line, inner = (at if x is None else x.stored(at) for at, x in zip((line, inner), self.orders, strict=True))
        _fetch(*self._operands(line, inner), to, barrier, shared)

    def store(self, row: Index, col: Index, source: Index) -> None:
        to, values = self._operands(row, col)
        text = f"{_COPY}.{len(values) - 1}d.global.shared::cta.bulk_group {to}, [${len(values)}]"
        ptx(once(text, "cp.async.bulk.commit_group"), *values, source)


@dataclass(frozen=True)
class _Walk:
    """Of the windows along one axis."""

    count: Index
    first: Index
    stride: Index
    taps: int
    dilation: int


@dataclass(frozen=True)
class WindowBoxes:
    """The windows of images behind an im2col tensor map. A box holds some channels of one tap of each."""

    map: Any
    down: _Walk
    across: _Walk
    depth: int
    cluster: int = 1

    @classmethod
    def of(cls, view: View, x: Windows, box: Shape, data_type: str) -> Self:
        slides, size = (x.across, x.down), view.dtype.itemsize
        encoded = encode_im2col(
            data_type=data_type,
            global_address=0,
            global_dim=[x.channels, x.across.length, x.down.length, x.images],
            global_strides=[size * stride or ROW for stride in x.strides[::-1]],  # an axis of length 1 has none
            lower_corner=[-s.padding[0] for s in slides],
            upper_corner=[s.padding[1] - s.dilation * (s.taps - 1) for s in slides],
            channels_per_pixel=box[1],
            pixels_per_column=box[0],
            element_strides=[1, x.across.stride, x.down.stride, 1],
            swizzle="128B",
            l2_promotion="128B",
        )
        across, down = (_Walk(Size(s.outputs), Size(-s.padding[0]), Size(s.stride), s.taps, s.dilation) for s in slides)
        return cls(MapOf(view.name, encoded), down, across, x.depth)

    def at(self, batch: Batch) -> Self:
        return self

    def copy(self, row: Index, col: Index, to: Index, barrier: Index, shared: bool = False) -> None:
        """Beyond the last tap it fetches channels that do not exist, which are zeros."""
        down, across = self.down, self.across
        line, x = divmod(row, across.count)
        image, y = divmod(line, down.count)
        tap = tile.minimum(col // self.depth, down.taps * across.taps - 1)
        channel = tile.minimum(col - tap * self.depth, self.depth)
        corner = x * across.stride + across.first, y * down.stride + down.first
        offsets = tap % across.taps * across.dilation, tap // across.taps * down.dilation
        _fetch(*_listed(self.map, channel, *corner, image), to, barrier, shared, offsets)


def expect(barrier: Index, size: int) -> None:
    """Arrives at the barrier, which then also waits for so many bytes of boxes."""
    ptx(once(f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {size}"), barrier)


@dataclass(frozen=True)
class Boxed:
    """An operand of a main loop that only the copy engine loads."""

    boxes: Boxes | WindowBoxes
    dtype: DType
    column_major: bool
    weights: Any = None  # the loader of quantised weights, where the boxes hold their levels

    stage_scales = property(lambda self: self.weights and self.weights.scales)

    @classmethod
    def of(
        cls, view: View, feed: Feed, cluster: int, is_left: bool, weights: Any = None, order: Order | None = None
    ) -> Self:
        """`view` has K along its rows."""
        box, is_tf32 = feed.box(cluster), feed.is_tf32
        along_k = feed.along_k and feed.way != TURNED
        if view.windows:
            boxes: Any = WindowBoxes.of(view, view.windows, box, _data_type(view.dtype, is_tf32))
        else:
            boxes = Boxes.of(view if along_k else view.mT, box, is_tf32, "none" if feed.way == TURNED else "128B")
            boxes = replace(boxes, orders=(None, order) if along_k else (order, None))
        return cls(replace(boxes, cluster=cluster), feed.dtype, along_k != is_left, weights)

    def at(self, batch: Batch, rows: Index | None, cols: Index | None) -> Self:
        return replace(self, boxes=self.boxes.at(batch), weights=self.weights and self.weights.at(batch, None, None))


@dataclass(frozen=True)
class Banded(Wrapped):
    """An operand of a main loop that warps load."""

    column_major: bool = False
    band: int = 8  # lines that a warp loads at once


def _bytes_turned(words: list[Scalar], skew: Scalar) -> list[Scalar]:
    """Transposes 4 by 4 bytes, of which word i holds row `i ^ skew`."""

    def permuted(x: Scalar, y: Scalar, selector: Any) -> Scalar:
        return word("prmt.b32 $0, $1, $2, $3;", x, y, selector)

    order = (0x3210 ^ skew * 0x1111) & 0x1111 | ((0x3210 ^ skew * 0x1111) & 0x2222) << 1
    pairs = [[permuted(words[at], words[at + 1], selector) for at in (0, 2)] for selector in (0x5140, 0x7362)]
    return [permuted(x, y, order + further) for x, y in pairs for further in (0, 0x2222)]


def turn(address: Scalar, dtype: DType) -> None:
    """Transposes a box of `UNIT` columns in its own place, to rows of K with the 128-byte swizzle."""
    lane, pieces = cuda().lane, list[tuple[Any, Any, list[Scalar]]]()
    if dtype.itemsize == 4:
        words = [word(f"ld.shared.b32 $0, [$1+{ROW * k}];", address + 4 * lane) for k in range(32)]
        pieces = [(lane, piece, words[4 * piece : 4 * piece + 4]) for piece in range(8)]
    else:  # a lane has four columns of 32 steps, and reads them in an order that keeps the lanes in different banks
        quad, skew = lane >> 2, lane & 3
        starts = [address + (16 * skew + (i ^ skew)) * UNIT + 4 * quad for i in range(4)]
        for half in 0, 1:
            steps = range(64 * half, 64 * half + 16, 4)
            fours = [
                _bytes_turned([word(f"ld.shared.b32 $0, [$1+{UNIT * k}];", x) for x in starts], skew) for k in steps
            ]
            pieces += [(4 * quad + i, skew + 4 * half, [four[i] for four in fours]) for i in range(4)]
    cuda().builtins.converge()
    for row, piece, words in pieces:
        ptx("st.shared.v4.b32 [$0], {$1, $2, $3, $4};", address + row * ROW + ((piece ^ row & 7) << 4), *words)


class Outbox:
    """A warp's slots in local memory, which it fills in turn."""

    def __init__(self, start: Scalar, slots: int) -> None:
        self._start, self._slots, self._counter = start, slots, Counter(slots)

    def take(self) -> Scalar:
        """Once the copy engine has read what the slot held."""
        self.drain(self._slots - 1)
        slot: Scalar = self._start + self._counter.take() * SLOT
        return slot

    def drain(self, left: int = 0) -> None:
        ptx(once(f"cp.async.bulk.wait_group.read {left}") + " bar.warp.sync -1;")


@dataclass(frozen=True)
class BoxWriter:
    """A writer of tiles that are 16 rows of whole slots. The warp does not wait for the result to reach memory."""

    boxes: Boxes
    dtype: DType
    edge: Any  # a plain writer, for rows that the map cannot take
    rows: Index = None  # from which on they are the edge's
    slots: int = 0  # that each warp needs for it

    @classmethod
    def of(cls, view: View, edge: Any, slots: int) -> Self:
        return cls(Boxes.of(view, (16, ROW // view.dtype.itemsize)), view.dtype, edge, slots=slots)

    def at(self, batch: Batch, rows: Index, cols: Index) -> Self:
        cuda().given_slots = self.slots
        return replace(self, boxes=self.boxes.at(batch), edge=self.edge and self.edge.at(batch, rows, cols), rows=rows)

    @tile.function
    def store(self, row: Index, col: Index, x: Tile) -> None:
        emit, step = cuda(), ROW // self.dtype.itemsize
        if self.edge is None or (row >= 0) & (row + x.shape[0] <= self.rows):
            for left in range(0, x.shape[1], step):
                part = emit.settle(x[:, left : left + step]).astype(self.dtype)
                emit.store_swizzled(slot := emit.outbox.take(), part)
                publish()
                self.boxes.store(row, col + left, slot)
        else:
            self.edge.store(row, col, x)

    def prefetch(self, row: Index, col: Index, shape: Shape) -> None:
        """Whole lines are written, so none is read."""
