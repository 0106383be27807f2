"""How sm_90 reads a cache for one query: each warp streams its own part, with no local memory."""

import functools
import math
from dataclasses import dataclass
from typing import Any

from xetile import tile
from xetile.core import cdiv, round_up
from xetile.group.attention import Attention, Head
from xetile.group.caches import Block
from xetile.hardware import dtypes
from xetile.targets.attention import decoding
from xetile.targets.cuda import wide
from xetile.tile import Index, Tile

_WARPS = 12  # that a multiprocessor holds
_SHORT_PART, _START = 64, 48  # the fewest keys of a part, and those that take as long as its start and its end
_DEEPEST = 256


@dataclass(frozen=True)
class _Wide(decoding.Reader):
    """A step is four runs of the keys, and a strip eight of the values."""

    def asking(self, head: Head, row: Index) -> Any:
        return wide.along(head.q, row, (self.queries, self.depth), self.step // 4, False).astype(head.k.dtype)

    def scores(self, asking: Any, keys: Block, acc: Tile, coming: list[Block]) -> Tile:
        x = tile.concatenate_rows(
            [wide.along(run.surface, run.row, (run.keys, self.depth), self.step // 4) for run in keys.runs]
        )
        return tile.mma(asking, x.astype(keys.dtype).T, acc)

    def fetch(self, values: Block, col: Index) -> Any:
        parts = [wide.across(run.surface, run.row, col, (run.keys, self.width)) for run in values.runs]
        return tile.concatenate_rows(parts).astype(values.dtype)

    def add_values(self, shares: Tile, values: Any, col: Index, acc: Tile) -> Tile:
        return tile.mma(shares.astype(values.dtype), values, acc)

    def store(self, surface: tile.Descriptor, row: Index, col: Index, acc: Tile) -> None:
        wide.store_across(surface, row, col, acc, self.strip // 8)


def _reader(call: Attention) -> decoding.Reader:
    (_, _, queries, width), depth, caches = call.out.shape, call.q.shape[-1], (call.k, call.v)
    halves = call.out.dtype in dtypes.HALVES and all(call.multiplied_as(x) == call.out.dtype for x in (call.q, *caches))
    if not (halves and depth <= _DEEPEST and call.form.page % 8 == 0 and all(wide.is_wide(x.view("")) for x in caches)):
        rows = 16 if halves else min(queries, 4)
        return decoding.Reader(rows, 32, 16, round_up(depth, 16), min(round_up(width, 32), 64), 64, 16)
    step, strip = (count * wide.RUN // x.dtype.itemsize for count, x in zip((4, 8), caches, strict=True))
    depth, width = round_up(depth, step), min(round_up(width, strip), 256 if queries <= 8 and depth <= 128 else 128)
    keys = 32 if depth * call.k.dtype.itemsize + width * call.v.dtype.itemsize <= 256 else 16
    return _Wide(8 if queries <= 8 or depth > 128 else 16, keys, step, depth, width, strip, 16)


@functools.lru_cache(maxsize=256)
def _parts(count: int, keys: int, room: int) -> int:
    options = range(1, max(1, min(keys // _SHORT_PART, decoding.MOST_PARTS)) + 1)
    return min(options, key=lambda parts: cdiv(count * parts, room) * (keys / parts + _START))


def launch(call: Attention) -> None:
    """With the parts that fill whole waves of warps best."""
    reader, keys, room = _reader(call), decoding.reach(call), _WARPS * call.out.device.machine.cores
    decoding.launch(call, reader, _parts(math.prod(decoding.grid_of(call, reader)), keys, room))
