"""The main loop for many rows times quantised weights, and the cost of its configurations.

wgmma can take only its left operand from registers, so the product is transposed. A stage of the ring holds rows of A,
and the weights' words and tables as they are stored. A warp group dequantises its part while another multiplies.
"""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from xetile import group, tile
from xetile.base import dtypes
from xetile.base.dtypes import DType
from xetile.compiler.values import Fragment, Register, Scalar
from xetile.core import ROW_MAJOR, View, Workload, cdiv, round_up
from xetile.core.constants import Pace
from xetile.group.operands import Batch, Writer
from xetile.group.weights import Groups, Paneled, Quantised
from xetile.group.work import Visitor, Work
from xetile.kernels.products import Operand
from xetile.targets.cuda import slices
from xetile.targets.cuda.boxes import Boxes
from xetile.targets.cuda.feeds import Feed, OwnFeed
from xetile.targets.cuda.instructions import ROW, cuda, from_local_memory, masked, pure_word, type_name
from xetile.targets.cuda.memory import fragments_of
from xetile.targets.cuda.streaming import subtrahend_of, twice
from xetile.targets.cuda.tiling import BARRIERS, can_map, room_of
from xetile.targets.cuda.wgmma import from_pairs
from xetile.tile import Index, Shape, Tile
from xetile.tuning.config import Config, splits

DEQUANTISING = "wgmma, with weights dequantised in registers"
_BAND, _PIECE = 16, 32  # a warp's columns, and the rows that go to the writer at once
_STAGES = 8
_SHAPES = (*((rows, 128) for rows in (64, 96, 128, 192, 256)), *((rows, 192) for rows in (32, 64, 96, 128)))
_RATIOS = 2, 3, 4, 6, 8, 12, 16


@dataclass(frozen=True)
class _Part:
    """The words, or a table. A step's box has `shape`: its rows of the array, and the tile's columns."""

    boxes: Boxes
    dtype: DType
    each: int  # steps of K in a row; 0 for all
    shape: Shape
    by_columns: bool  # as 8-bit floats are
    depth: int  # of a step

    size = property(lambda self: math.prod(self.shape) * self.dtype.itemsize)

    @classmethod
    def of(cls, values: Paneled, each: int, matrices: int, config: Config) -> Self:
        columns, depth = config.wg_tile_shape[1], config.wg_tile_k
        strides: Any = values.strides()
        sides = int(values.height), int(values.width)
        view = View(values.base.name, values.base.dtype, (matrices, *sides), (math.prod(sides), *strides))
        shape, by_columns = (each and cdiv(depth - math.gcd(each, depth), each)) + 1, strides[1] > 1
        box = (columns, shape) if by_columns else (shape, columns)
        boxes = Boxes.of(view.mT if by_columns else view, box, swizzle=f"{depth}B" if by_columns else "none")
        return cls(boxes, view.dtype, each, (shape, columns), by_columns, depth)

    def copy(self, col: Index, k: Index, to: Index, barrier: Index) -> None:
        row = self.each and k // self.each
        line, inner = (col, row) if self.by_columns else (row, col)
        self.boxes.copy(line, inner, to, barrier)

    def read(self, address: Scalar, k: Index, col: Index, at: Fragment, dtype: DType) -> Scalar:
        """The start of the element that stands for each lane's of a fragment. The warp's columns start at `col`."""
        across, step = cuda().place(Fragment(0, 0, 0))
        row = (
            self.each
            and (at.col + (step if self.each < 8 else k % self.each * (self.depth % self.each > 0))) // self.each
        )
        place = row * self.shape[1] + col + across
        return from_local_memory(address + place * self.dtype.itemsize, at.row * self.dtype.itemsize, dtype)

    def read_pair(self, address: Scalar, col: Index, at: Fragment) -> Scalar:
        """The two bytes of a fragment, where they lie by columns. Those are swizzled, or all would be in one bank."""
        across, step = cuda().place(Fragment(0, 0, 0))
        line = (col + across) * self.depth
        chunk = at.col & -16 ^ line >> 3 & self.depth - 16
        return from_local_memory(address + line + step + chunk, at.row * self.depth + at.col % 16, dtypes.uint16)


@dataclass(frozen=True)
class Weights:
    """The source of the weights' transpose, for a pipeline."""

    b: Quantised
    parts: tuple[_Part, ...]  # the words, the scales, and any zero points
    place: Any = None  # once they are in a stage: its address, and its start along K

    dtype = property(lambda self: self.b.dtype)
    starts = property(lambda self: [0, *itertools.accumulate(round_up(x.size, ROW) for x in self.parts)])
    feed = property(lambda self: OwnFeed(sum(x.size for x in self.parts), round_up(self.starts[-1], 1024)))

    @classmethod
    def of(cls, b: Quantised, work: Workload, config: Config) -> Self:
        assert work.coding is not None
        arrays = [(b.words, b.share), *((x.values, x.size) for x in (b.scales, b.zeros) if isinstance(x, Groups))]
        return cls(b, tuple(_Part.of(*x, work.coding.matrices, config) for x in arrays))

    def at(self, batch: Batch) -> Self:
        return replace(self, parts=tuple(replace(x, boxes=x.boxes.at((self.b.index(batch),))) for x in self.parts))

    def copy(self, col: Index, k: Index, to: Index, barrier: Index) -> None:
        for part, start in zip(self.parts, self.starts, strict=False):
            part.copy(col, k, to + start, barrier)

    def staged(self, _col: Index, k: Index, address: Scalar) -> Self:
        return replace(self, place=(address, k))

    def _value(self, word: Any, scale: Any, zeros: list[Any], half: int) -> Register:
        b, bits = self.b, self.b.bits * half
        word, scale = word >> cuda().place(Fragment(0, 0, 0))[1] % b.share * b.bits, scale.astype(dtypes.float32)
        if b.floats is not None:
            return (b.floats_of(word >> bits & 2**b.bits - 1) * scale).register
        zero = zeros[0].astype(dtypes.float32) if zeros else b.zeros
        level, bias = b.nearest_level(zero), np.float32(2.0 ** (23 - bits))  # whose last place is the code's lowest bit
        steps = masked(word, 2**b.bits - 1 << bits, int(bias.view(np.int32))).view(dtypes.float32) - (level + bias)
        return (
            steps * scale if b.has_whole_zeros else tile.multiply_add(steps, scale, (level - zero) * scale)
        ).register

    def _pair(self, byte: Scalar, scale: Any, zeros: list[Any]) -> Register:
        """Two 4-bit levels at once, in bfloat16. A float32 scale is the sum of two such numbers."""
        b, wide = self.b, scale.astype(dtypes.float32)
        zero = zeros[0].astype(dtypes.float32) if zeros else b.zeros
        level, high = b.nearest_level(zero), (wide.view(dtypes.int32) & -0x10000).view(dtypes.float32)
        biased = masked(byte * 0x1001, 0xF000F, twice(128, b.dtype))
        steps = pure_word("sub.rn.bf16x2 $0, $1, $2;", biased, subtrahend_of(level, b))
        x = tile.scalar(0) if b.has_whole_zeros else _doubled((level - zero) * wide)
        for part in [wide - high, high][scale.dtype == b.dtype :]:
            x = pure_word("fma.rn.bf16x2 $0, $1, $2, $3;", steps, _doubled(part), x)
        return x.register

    def _floats(self, codes: Scalar, scale: Any) -> Register:
        """Two of 8 bits at once."""
        pair = pure_word(f"cvt.rn.f16x2.{type_name(self.b.floats)}x2 $0, $1;", codes)  # type: ignore[arg-type]
        halves = (x.astype(dtypes.uint16).view(dtypes.float16) for x in (pair, pair >> 16))
        low, high = (x.astype(dtypes.float32) * scale.astype(dtypes.float32) for x in halves)
        return pure_word(f"cvt.rn.{type_name(self.b.dtype)}x2.f32 $0, $2, $1;", low, high).register

    def load(self, row: Index, col: Index, shape: Shape) -> Tile:
        """A warp's part of the stage."""
        (address, k), b = self.place, self.b
        in_pairs = b.bits == 4 and b.floats is None and b.dtype == dtypes.bfloat16

        @functools.cache
        def read(number: int, at: Fragment) -> Scalar:
            part, start = self.parts[number], address + self.starts[number]
            if in_pairs and not number:
                return part.read(start + (cuda().lane & 3), k, row, at, dtypes.uint8)
            return part.read(start, k, row, at, part.dtype)

        def of_part(number: int, at: Fragment) -> Scalar:
            part = self.parts[number]
            return read(number, Fragment(at.row, at.col - at.col % math.gcd(part.each, part.depth), 0))

        def stored(at: Fragment) -> tuple[Any, Any, list[Any]]:
            word, scale, *zeros = (of_part(number, at) for number in range(len(self.parts)))
            return word, scale, zeros

        if self.parts[0].by_columns:
            places = fragments_of(shape)[::2]
            pairs = [self._floats(self.parts[0].read_pair(address, row, at), of_part(1, at)) for at in places]
            return from_pairs(shape, b.dtype, pairs)
        if in_pairs:
            return from_pairs(shape, b.dtype, [self._pair(*stored(at)) for at in fragments_of(shape)[::2]])
        return cuda().of_fragments(shape, dtypes.float32, lambda at: self._value(*stored(at), at.half)).astype(b.dtype)


def _doubled(x: Scalar) -> Scalar:
    return pure_word("cvt.rn.bf16x2.f32 $0, $1, $1;", x)


@dataclass(frozen=True)
class _Turning:
    """A writer of the result's transpose."""

    put: Callable[[Index, Index, Tile], None]
    work: Work

    @tile.function
    def store(self, row: Index, col: Index, x: Tile) -> None:
        for top in range(0, x.shape[1], _PIECE):
            if (row < self.work.col_end) & (col + top < self.work.row_end):
                self.put(col + top, row, x[:, top : top + _PIECE].T)


@dataclass(frozen=True)
class DequantisingLoop:
    shape: Shape  # of the result's tile
    depth: int
    stages: int

    stays_inside, member = True, staticmethod(tile.sub_group_id)
    members = property(lambda self: self.shape[1] // _BAND)

    def _zeros(self) -> Any:
        return group.zeros(self.shape[::-1], dtypes.float32, group.Layout((self.members, 1), _BAND))

    @tile.function
    def multiply(self, a: Any, b: Any, work: Work, out: Writer) -> None:
        group.schedule(persistent=True)
        a, sums = Operand.of(a, work, work.extents[0], work.k_end, a.dtype), self._zeros()
        walks = (
            group.along(x, start, (side, self.depth), fill=False, staged=True)
            for x, start, side in zip((a, b.at(work.batch)), (work.row, work.col), self.shape, strict=True)
        )
        for _, rows, weights in group.pipeline(work.k, work.k + work.longest, *walks, stages=self.stages):
            sums = tile.mma(weights, rows.T, sums)
        tile.store(_Turning(out.store, work), work.col, work.row, sums)

    def sweep(self, work: Work, visit: Visitor) -> None:
        tile.store(_Turning(lambda row, col, x: visit(row, col, x.shape), work), work.col, work.row, self._zeros())


def feed(work: Workload, config: Config) -> Feed:
    return Feed.of(True, work.types[0], config.wg_tile_shape[0], True, config.wg_tile_k)


def loop(config: Config) -> DequantisingLoop:
    return DequantisingLoop(config.wg_tile_shape, config.wg_tile_k, config.prefetch_distance + 1)


class Rates(NamedTuple):
    """Times are in cycles, and rates in bytes a cycle."""

    product: float = 1.96  # for each row of A and each warp group, in a step
    dequantising: float = 255  # of a warp group's step, in issuing its instructions
    latency: float = 50  # and in waiting
    memory: float = 28  # for each multiprocessor, as far as its time shows
    block: float = 2150  # for starting one
    stored: float = 43  # for each row of its results
    drift: float = 1.3  # how much longer stream-K takes, whose pieces do not share boxes in the cache
    meeting: float = 2300  # of the parts of a block
    part: float = 57  # for each row of each part


_RATES = Rates()


def _cycles(work: Workload, config: Config, pace: Pace) -> float:
    assert work.coding is not None
    rates, (height, width), parts = _RATES, config.wg_tile_shape, config.global_kslicing_ratio
    blocks, steps, groups = work.batch * math.prod(config.blocks(work)), cdiv(work.k, 64), width // 64
    turns = cdiv(blocks * parts, pace.cores)
    trips = turns * cdiv(steps, parts)
    if config.dispatch_policy == "stream_k":
        trips, turns, parts = blocks * steps / pace.cores, turns + 1, cdiv(pace.cores, blocks) + 1
    chain = rates.product * height + rates.dequantising + rates.latency * 64 / config.wg_tile_k
    step = sum(x**3 for x in (groups * rates.product * height, groups * rates.dequantising, chain)) ** (1 / 3)
    busy = trips * step + turns * (rates.block + height * rates.stored)
    moved = work.batch * (work.n * work.k * work.coding.bits / 8 + 2 * work.m * (work.k + work.n))
    summing = (parts > 1) * (rates.meeting + parts * height * rates.part)
    summing = slices.cycles_apart(work, config) if slices.are_apart(work, config, width // _BAND) else summing
    cycles = math.hypot(busy, moved * pace.traffic / (rates.memory * pace.cores)) + summing
    return cycles * (rates.drift if config.dispatch_policy == "stream_k" else 1)


def _suits(work: Workload) -> bool:
    dtype, coding = work.types[0], work.coding
    is_boxed = dtype in dtypes.HALVES and work.layouts[0] == ROW_MAJOR and can_map(work.plain[0], dtype)
    return is_boxed and coding is not None and coding.group % 16 == 0 and work.acc == dtypes.float32


def _depth(work: Workload, shape: Shape) -> int:
    """A warp group's waits weigh less in a deeper step, but the ring needs three stages."""
    assert work.coding is not None
    each = 2 * shape[0] + shape[1] * (work.coding.bits / 8 + 4 / (work.coding.group or 128))
    return 128 if 3 * 128 * each <= room_of(1) - BARRIERS else 64


def options(work: Workload, given: dict[str, Any], pace: Pace) -> dict[Config, float]:
    """None, unless the copy engine can load the rows of A, and the tune keys suit this loop."""
    found: dict[Config, float] = {}
    ahead = max(1, min(given.get("prefetch_distance", _STAGES), _STAGES - 1))
    for shape in _SHAPES if _suits(work) else ():
        depth = 64 if given.get("wg_tile_k") == 64 else _depth(work, shape)
        base = Config(DEQUANTISING, False, shape, depth, (shape[0], _BAND), "xmx", ahead)
        most = min(4 * pace.cores // (work.batch * math.prod(base.blocks(work))), work.k // (4 * depth))
        ratios = [x for x in _RATIOS if x <= most and not work.no_scratch]
        configs = (base.but(**split) for split in splits(given, [1, *ratios]))
        found |= {x: _cycles(work, x, pace) for x in configs if all(getattr(x, key) == y for key, y in given.items())}
    return found
