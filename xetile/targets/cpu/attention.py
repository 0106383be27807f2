"""The tiles of attention on the CPU. A work-group's scores have a query in each lane, and decoding's have a key."""

import math
from typing import Any

from xetile import tile
from xetile.core import Backend, cdiv, round_up
from xetile.core.growing import rounded_rows
from xetile.kernels import decoding
from xetile.kernels.attention import Tiling
from xetile.kernels.attention_backward import Tilings
from xetile.kernels.caches import Block
from xetile.kernels.heads import Attention, Head
from xetile.kernels.sums import sum_type
from xetile.targets.attention import attend, decode
from xetile.targets.cpu import subnormals
from xetile.tile import Index, Tile

_PARTS_PER_CORE, _SHORT_PART = 4, 512  # of decoding; keys
_KEYS = 64  # in a block
_PACKING = 0.3  # the time of packing its keys and values, over that of a panel of queries


class _Reader(decoding.Reader):
    """For a product that would count subnormal numbers as zero. That can show in a score only with an odd query."""

    @tile.function
    def asking(self, head: Head, row: Index) -> Any:
        room = decoding.Reader.asking(self, head, row)
        is_odd = abs(head.call.scale) > subnormals.LARGE
        for at in range(0, tile.scalar(self.depth), self.step):
            is_odd |= subnormals.has_odd(tile.load(room, 0, at, (self.queries, self.step)))
        return room, is_odd

    def _scores(self, room: Any, keys: Block, acc: Tile, coming: list[Block], flushes: bool) -> Tile:
        with subnormals.flushing(flushes):
            return decoding.Reader.scores(self, room, keys, acc, coming)

    @tile.function
    def scores(self, asking: Any, keys: Block, acc: Tile, coming: list[Block]) -> Tile:
        room, is_odd = asking
        if is_odd:
            acc = self._scores(room, keys, acc, [], False)
        else:
            acc = self._scores(room, keys, acc, coming, True)
        return acc


def _decode(call: Attention, target: Backend) -> None:
    """A key is in each lane. A strip's sums fill half of the registers."""
    (_, _, queries, width), lanes, size = call.out.shape, target.width, sum_type(call.out).itemsize
    queries, step = cdiv(queries, cdiv(queries, 8)), lanes * (2 if call.multiplied_as(call.k).itemsize == 2 else 1)
    strip = lanes << max(1, min(4, target.register_bytes // (2 * lanes * size * queries))).bit_length() - 1
    sizes = queries, lanes, step, round_up(call.q.shape[-1], step), min(round_up(width, lanes), 128), strip
    flushes = subnormals.are_flushed(call.q.dtype, call.k.dtype, sum_type(call.out), target)
    reader = (_Reader if flushes else decoding.Reader)(*sizes, prefetches=True)
    wanted = cdiv(_PARTS_PER_CORE * call.out.device.machine.cores, math.prod(reader.grid(call)))
    decode(call, reader, min(wanted, rounded_rows(call.reach) // _SHORT_PART))


def for_parts(depth: int, width: int) -> Tiling:
    return Tiling(64, _KEYS, depth, width)


def for_gradients(call: Attention, target: Backend) -> Tilings:
    depth = round_up(max(call.q.shape[-1], call.v.shape[-1]), 8)
    tiling = Tiling(6 * target.width, _KEYS, depth, depth)
    return Tilings(tiling, tiling._replace(keys=3 * target.width), 1)


def launch(call: Attention, target: Backend) -> None:
    if call.is_decoding:
        return _decode(call.with_heads_as_queries(), target)
    queries, panel = call.q.shape[2], 3 * target.width
    panels = min((2, 3, 1) if call.form.causal else (3, 2, 1), key=lambda n: cdiv(queries, n * panel) * (n + _PACKING))
    height = panels * panel if queries > target.width else target.width
    depth, width = (round_up(x.shape[-1], 8) for x in (call.q, call.v))
    return attend(call, Tiling(height, _KEYS, depth, width), 1)
