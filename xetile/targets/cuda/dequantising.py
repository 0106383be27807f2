"""The main loop for many rows times quantised weights, and the cost of its configurations.

wgmma can take only its left operand from registers, so the product is transposed. Each lane loads the words that hold
its fragments of the weights, a step ahead, and dequantises them while another warp group has the tensor cores. The
rows of A come through a ring.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from xetile import group, tile
from xetile.base import dtypes
from xetile.compiler.values import Fragment, Register, Scalar
from xetile.core import ROW_MAJOR, Workload, cdiv
from xetile.core.constants import Pace
from xetile.group.operands import Writer
from xetile.group.weights import GRANULE, Groups, Paneled, Quantised
from xetile.group.work import Visitor, Work
from xetile.kernels.products import Operand
from xetile.targets.cuda import wide
from xetile.targets.cuda.feeds import Feed
from xetile.targets.cuda.instructions import cuda, masked
from xetile.targets.cuda.tiling import can_map
from xetile.tile import Index, Shape, Tile
from xetile.tuning.config import Config, splits

DEQUANTISING = "wgmma, with weights dequantised in registers"
_STEP, _BAND, _PIECE = 64, 16, 32  # of K; a warp's columns; and the rows that go to the writer at once
_AHEAD, _STAGES = 4, 6  # steps that a prefetch of the weights runs ahead, and that the ring holds
_SHAPES = (32, 128), (64, 128), (96, 128), (128, 128), (192, 128), (256, 128), (64, 192), (96, 192), (128, 192)
_RATIOS = 2, 3, 4, 6, 8, 12, 16


Fetched = list[list[Scalar]]  # for each stretch of a step that has a row of its own, the lane's two columns


@dataclass(frozen=True)
class _Rows:
    """The weights' words, or one of their tables, as a warp with the columns from `col` on reads them."""

    values: Paneled
    each: int  # steps of K in a row; 0 for all
    col: Index
    depth: Index  # K, padded. Its last granule stands for any beyond, where A has zeros.

    stretch = property(lambda self: max(8, math.gcd(self.each, _STEP)))

    def fetch(self, k: Index) -> Fetched:
        emit, surface, fetched = cuda(), self.values.pieces(0, (1, 1))[0][0], Fetched()
        col, step = emit.place(Fragment(0, 0, 0))
        base = surface.base + (self.col + col) * surface.col_stride
        for granule, further in (divmod(at, GRANULE) for at in range(0, _STEP, self.stretch)):
            start = tile.minimum(k + granule * GRANULE, self.depth - GRANULE)
            if self.each > 8:
                first = base + tile.minimum((start + further) // self.each, self.values.height - 1) * surface.row_stride
            else:
                first = base + (self.each and start // self.each + step // self.each) * surface.row_stride
                first += tile.scalar(self.each and further // self.each, dtypes.int64) * surface.row_stride
            fetched.append([wide.element(first + at * surface.col_stride) for at in (0, 8)])
        return fetched

    def prefetch(self, k: Index, depth: int) -> None:
        if self.each:
            self.values.cut(self.values.height).prefetch(k // self.each, self.col, (cdiv(depth, self.each), _BAND))


@dataclass(frozen=True)
class _Dequantised:
    """A loader of a warp's part of one step of the weights' transpose."""

    b: Quantised
    fetched: list[Fetched]  # the words, the scales, and any zero points

    dtype = property(lambda self: self.b.dtype)

    def _value(self, at: Fragment) -> Register:
        b, bits = self.b, self.b.bits * at.half
        word, scale, *zeros = (x[at.col * len(x) // _STEP][at.row // 8] for x in self.fetched)
        word, scale = word >> cuda().place(Fragment(0, 0, 0))[1] % b.share * b.bits, scale.astype(dtypes.float32)
        if b.floats is not None:
            return (b.floats_of(word >> bits & 2**b.bits - 1) * scale).register
        zero = zeros[0].astype(dtypes.float32) if zeros else b.zeros
        level, bias = b.nearest_level(zero), np.float32(2.0 ** (23 - bits))  # whose last place is the code's lowest bit
        steps = masked(word, 2**b.bits - 1 << bits, int(bias.view(np.int32))).view(dtypes.float32) - (level + bias)
        return (tile.multiply_add(steps, scale, (level - zero) * scale) if zeros else steps * scale).register

    def load(self, row: Index, col: Index, shape: Shape) -> Tile:
        return cuda().of_fragments(shape, dtypes.float32, self._value).astype(self.dtype)


@dataclass(frozen=True)
class _Turning:
    """A writer of the result's transpose."""

    out: Writer
    work: Work

    @tile.function
    def store(self, row: Index, col: Index, x: Tile) -> None:
        for top in range(0, x.shape[1], _PIECE):
            if (row < self.work.col_end) & (col + top < self.work.row_end):
                self.out.store(col + top, row, x[:, top : top + _PIECE].T)


@dataclass(frozen=True)
class DequantisingLoop:
    shape: Shape  # of the result's tile
    stages: int
    resident: int

    stays_inside, member = True, staticmethod(tile.sub_group_id)
    members = property(lambda self: self.shape[1] // _BAND)

    @tile.function
    def multiply(self, a: Any, b: Any, work: Work, out: Writer) -> None:
        group.schedule(True, self.resident)
        a, b = Operand.of(a, work, work.extents[0], work.k_end, a.dtype), b.at(work.batch, None, None)
        place = tile.minimum(work.col + self.member() * _BAND, b.words.width - _BAND), b.words.height * b.share
        sources = [_Rows(b.words, b.share, *place)]
        sources += [_Rows(x.values, x.size, *place) for x in (b.scales, b.zeros) if isinstance(x, Groups)]
        for x in sources:
            x.prefetch(work.k, _AHEAD * _STEP)
        fetched = [x.fetch(work.k) for x in sources]
        sums = group.zeros(self.shape[::-1], dtypes.float32, group.Layout((self.members, 1), _BAND))
        walk = group.along(a, work.row, (self.shape[0], _STEP), fill=False, staged=True)
        for k, rows in group.pipeline(work.k, work.k + work.longest, walk, stages=self.stages):
            following = [x.fetch(k + _STEP) for x in sources]
            weights = group.hold(group.load(_Dequantised(b, fetched), 0, 0, (self.shape[1], _STEP)))
            sums, fetched = tile.mma(weights, rows.T, sums), following
            for x in sources:
                x.prefetch(k + _AHEAD * _STEP, _STEP)
        tile.store(_Turning(out, work), work.col, work.row, sums)

    @tile.function
    def sweep(self, work: Work, visit: Visitor) -> None:
        if (col := work.col + self.member() * _BAND) < work.col_end:
            for row in tile.at_least_once(work.row, work.row_end, _PIECE):
                visit(row, col, (_PIECE, _BAND))


def feed(work: Workload, config: Config) -> Feed:
    return Feed.of(True, work.types[0], config.wg_tile_shape[0], True, _STEP)


def resident(config: Config) -> int:
    return 2 if math.prod(config.wg_tile_shape) <= 64 * 128 else 1


def loop(config: Config) -> DequantisingLoop:
    return DequantisingLoop(config.wg_tile_shape, config.prefetch_distance + 1, resident(config))


class Rates(NamedTuple):
    """Times are in cycles, and rates in bytes a cycle."""

    product: float = 1.7  # for each row of A and each warp group, in a step
    dequantising: float = 170  # of a warp group's step, in issuing its instructions
    latency: float = 250  # and in waiting
    memory: float = 13.64  # for each multiprocessor
    block: float = 2500  # for starting one
    stored: float = 25  # for each row of its results
    meeting: float = 2500  # of the parts of a block
    part: float = 6  # for each row of each part


_RATES = Rates()


def _cycles(work: Workload, config: Config, pace: Pace) -> float:
    assert work.coding is not None
    rates, (height, width), parts = _RATES, config.wg_tile_shape, config.global_kslicing_ratio
    blocks, steps, groups = work.batch * math.prod(config.blocks(work)), cdiv(work.k, _STEP), width // 64
    turns = cdiv(blocks * parts, pace.cores)
    trips, together = turns * cdiv(steps, parts), min(turns, resident(config))
    if config.dispatch_policy == "stream_k":
        trips, turns, parts = blocks * steps / pace.cores, turns + 1, cdiv(pace.cores * resident(config), blocks) + 1
    chain = rates.product * height + rates.dequantising + rates.latency
    step = sum(x**3 for x in (groups * rates.product * height, groups * rates.dequantising, chain / together)) ** (
        1 / 3
    )
    busy = trips * step + turns / together * (rates.block + height * rates.stored)
    moved = work.batch * (work.n * work.k * work.coding.bits / 8 + 2 * work.m * (work.k + work.n))
    summing = (parts > 1) * (rates.meeting + parts * height * rates.part)
    return math.hypot(busy, moved * pace.traffic / (rates.memory * pace.cores)) + summing


def _suits(work: Workload) -> bool:
    dtype, coding = work.types[0], work.coding
    is_boxed = dtype in dtypes.HALVES and work.layouts[0] == ROW_MAJOR and can_map(work.plain[0], dtype)
    return is_boxed and coding is not None and coding.group % 16 == 0 and work.acc == dtypes.float32


def options(work: Workload, given: dict[str, Any], pace: Pace) -> dict[Config, float]:
    """None, unless the copy engine can load the rows of A, and the tune keys suit this loop."""
    found: dict[Config, float] = {}
    ahead = max(1, min(given.get("prefetch_distance", _STAGES), _STAGES - 1))
    for shape in _SHAPES if _suits(work) else ():
        base = Config(DEQUANTISING, False, shape, _STEP, (shape[0], _BAND), "xmx", ahead)
        most = min(4 * pace.cores // (work.batch * math.prod(base.blocks(work))), work.k // (4 * _STEP))
        ratios = [x for x in _RATIOS if x <= most and not work.no_scratch]
        configs = (base.but(**split) for split in splits(given, [1, *ratios]))
        found |= {x: _cycles(work, x, pace) for x in configs if all(getattr(x, key) == y for key, y in given.items())}
    return found
