"""Operands and results that the copy engine moves, through tensor maps."""

from dataclasses import dataclass, replace
from typing import Any, Self

from xetile import tile
from xetile.compiler.values import Scalar, scalar
from xetile.core import MapOf, View
from xetile.core.views import pitch_of
from xetile.group.operands import Batch
from xetile.hardware import dtypes
from xetile.hardware.dtypes import DType
from xetile.layout.tensor_map import encode_tiled
from xetile.targets.cuda.instructions import ROW, Counter, cuda, once, ptx, publish, word
from xetile.targets.cuda.tiling import SLOT, TURNED, Feed
from xetile.tile import Index, Shape, Tile

_COPY = "cp.async.bulk.tensor"
UNIT = 32  # rows that one warp transposes


@dataclass(frozen=True)
class Boxes:
    """A batch of matrices behind a tensor map."""

    map: Any  # a `MapOf`; in the kernel, its address
    axes: tuple[int, ...]  # of the batch, along which the matrices differ
    scaled: Any = None  # the loader of quantised weights, where the boxes hold their levels

    @classmethod
    def of(cls, view: View, box: Shape, data_type: str, swizzle: str = "128B") -> Self:
        """For row-major matrices."""
        size, batch = view.dtype.itemsize, len(view.shape) - 2
        axes = tuple(axis for axis in range(-1, -batch - 1, -1) if view.strides[axis - 2] and view.shape[axis - 2] > 1)
        encoded = encode_tiled(
            data_type=data_type,
            global_address=0,
            global_dim=[view.shape[axis - 2] for axis in (1, 0, *axes)],
            global_strides=[size * pitch_of(view), *(size * view.strides[axis - 2] for axis in axes)],
            box_dim=[box[1], box[0], *[1] * len(axes)],
            swizzle=swizzle,
            l2_promotion="128B",
        )
        return cls(MapOf(view.name, encoded), axes)

    def _operands(self, batch: Batch, row: Index, col: Index) -> tuple[str, list[Any]]:
        """An instruction's map and coordinates, from `$0` on."""
        places = [scalar(x, dtypes.int32) for x in (col, row, *(batch[axis] for axis in self.axes))]
        return f"[$0, {{{', '.join(f'${at + 1}' for at in range(len(places)))}}}]", [self.map, *places]

    def load(self, batch: Batch, row: Index, col: Index, to: Index, barrier: Index, shared: bool) -> None:
        """A `shared` box goes to the same place in both work-groups of a cluster, and counts on both barriers."""
        source, values = self._operands(batch, row, col)
        name = (
            f"{_COPY}.{len(values) - 1}d.shared::cluster.global.mbarrier::complete_tx::bytes"
            + ".multicast::cluster" * shared
        )
        text = f"{name} [${len(values)}], {source}, [${len(values) + 1}]" + f", ${len(values) + 2}" * shared
        ptx(once(text), *values, to, barrier, *[scalar(3, dtypes.int16)] * shared)

    def store(self, batch: Batch, row: Index, col: Index, source: Index) -> None:
        to, values = self._operands(batch, row, col)
        text = f"{_COPY}.{len(values) - 1}d.global.shared::cta.bulk_group {to}, [${len(values)}]"
        ptx(once(text, "cp.async.bulk.commit_group"), *values, source)


def expect(barrier: Index, size: int) -> None:
    """Arrives at the barrier, which then also waits for so many bytes of boxes."""
    ptx(once(f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {size}"), barrier)


def box_of(feed: Feed, cluster: int) -> Shape:
    """In the order of the operand's axes in memory."""
    depth = ROW // feed.dtype.itemsize
    return (depth, UNIT) if feed.way == TURNED else (feed.rows // cluster, depth) if feed.along_k else (depth, depth)


def operand_boxes(view: View, feed: Feed, cluster: int) -> Boxes:
    """`view` has K along its rows. The copy engine rounds float32 to tf32 on the way."""
    data_type = {1: "uint8", 2: "uint16", 4: "tfloat32"}[view.dtype.itemsize]
    if feed.way == TURNED:
        return Boxes.of(view.mT, box_of(feed, 1), data_type, "none")
    return Boxes.of(view if feed.along_k else view.mT, box_of(feed, cluster), data_type)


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
    edge: Any  # a plain writer, where rows may end inside the matrix
    batch: Batch = ()
    rows: Index = None

    @classmethod
    def of(cls, view: View, edge: Any) -> Self:
        size = view.dtype.itemsize
        return cls(Boxes.of(view, (16, ROW // size), f"uint{8 * size}"), view.dtype, edge)

    def at(self, batch: Batch, rows: Index, cols: Index) -> Self:
        return replace(self, edge=self.edge and self.edge.at(batch, rows, cols), batch=batch, rows=rows)

    @tile.function
    def store(self, row: Index, col: Index, x: Tile) -> None:
        emit, step = cuda(), ROW // self.dtype.itemsize
        if self.edge is None or row + x.shape[0] <= self.rows:
            for left in range(0, x.shape[1], step):
                part = emit.settle(x[:, left : left + step]).astype(self.dtype)
                emit.store_swizzled(slot := emit.outbox.take(), part)
                publish()
                self.boxes.store(self.batch, row, col + left, slot)
        else:
            self.edge.store(row, col, x)

    def prefetch(self, row: Index, col: Index, shape: Shape) -> None:
        """Whole lines are written, so none is read."""
