"""How sm_90 reads a cache for one query: each warp streams its own keys straight into registers."""

import functools
import math
from dataclasses import dataclass
from typing import Any

from xetile import tile
from xetile.base import dtypes
from xetile.base.dtypes import DType
from xetile.core import cdiv, round_up
from xetile.core.growing import rounded_rows
from xetile.kernels import decoding
from xetile.kernels.caches import Block
from xetile.kernels.heads import Attention, Head
from xetile.targets.attention import MOST_PARTS, decode
from xetile.targets.cuda import wide
from xetile.targets.cuda.instructions import cuda
from xetile.tile import Index, Tile

_START, _MERGE = 24, 10  # the keys that take as long as a warp's start and end, and as the second launch
_ENOUGH = 0.6  # of a wave of warps, to keep the memory busy
_DEEPEST = 256


def _resident(reader: decoding.Reader) -> int:
    """The work-groups that a multiprocessor has registers for."""
    light = isinstance(reader, _Wide) and reader.queries == 8 and max(reader.depth, reader.width) <= 128
    return (16 if light else 12) // reader.team


@dataclass(frozen=True)
class _Wide(decoding.Reader):
    """A step is four runs of the keys, and a strip eight of the values.

    The sums have a query in each column, because the tensor cores' product has 16 rows but only 8 columns.
    """

    def asking(self, head: Head, row: Index) -> Any:
        cuda().hold(_resident(self))
        return wide.along(head.q, row, (self.queries, self.depth), self.step // 4, False).astype(head.k.dtype)

    def scores(self, asking: Any, keys: Block, acc: Tile, coming: list[Block]) -> Tile:
        x = tile.concatenate_rows(
            [wide.along(run.surface, run.row, (run.keys, self.depth), self.step // 4) for run in keys.runs]
        )
        return tile.mma(asking, x.astype(keys.dtype).T, acc)

    def fetch(self, values: Block, col: Index) -> Any:
        parts = [wide.across(run.surface, run.row, col, (run.keys, self.width)) for run in values.runs]
        return tile.concatenate_rows(parts).astype(values.dtype)

    def no_sums(self, dtype: DType) -> Tile:
        return tile.zeros((self.width, self.queries), dtype)

    def add_values(self, shares: Tile, values: Any, col: Index, acc: Tile, fading: Tile) -> Tile:
        faded: Tile = acc * fading.T
        return tile.mma(values.T, shares.astype(values.dtype).T, faded)

    def hand_over(self, room: tile.Descriptor, acc: Tile) -> None:
        wide.store_across(room, acc, self.strip // 8)


def _reader(call: Attention) -> decoding.Reader:
    (_, _, queries, width), depth, caches = call.out.shape, call.q.shape[-1], (call.k, call.v)
    halves = call.out.dtype in dtypes.HALVES and all(call.multiplied_as(x) == call.out.dtype for x in (call.q, *caches))
    runs = all(wide.is_wide(x.view("")) for x in (call.q, *caches)) and call.q.dtype.itemsize >= call.k.dtype.itemsize
    if not (halves and runs and depth <= _DEEPEST and call.form.page % 8 == 0):
        rows = 16 if halves else min(queries, 4)
        return decoding.Reader(rows, 32, 16, round_up(depth, 16), min(round_up(width, 32), 64), 64, 16)
    step, strip = (count * wide.RUN // x.dtype.itemsize for count, x in zip((4, 8), caches, strict=True))
    depth, width = round_up(depth, step), min(round_up(width, strip), 256 if queries <= 8 and depth <= 128 else 128)
    keys = 32 if depth * call.k.dtype.itemsize + width * call.v.dtype.itemsize <= 256 else 16
    return _Wide(8 if queries <= 8 or depth > 128 else 16, keys, step, depth, width, strip, 32, team=4)


@functools.lru_cache(maxsize=256)
def _parts(reader: decoding.Reader, count: int, keys: int, cores: int) -> int:
    """Those that fill whole waves of work-groups best."""

    def cost(parts: int) -> float:
        waves, rest = divmod(count * parts / (_resident(reader) * cores), 1)
        own: int = round_up(cdiv(keys, parts * reader.team), reader.keys)
        return (waves + (rest and max(rest, _ENOUGH))) * (own + _START) + (parts > 1) * _MERGE

    return min(range(1, MOST_PARTS + 1), key=cost)


def launch(call: Attention) -> None:
    reader = _reader(call)
    count = math.prod(reader.grid(call))
    decode(call, reader, _parts(reader, count, rounded_rows(call.reach), call.out.device.machine.cores))
