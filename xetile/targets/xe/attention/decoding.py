"""How Xe reads a cache for one query."""

import math
from dataclasses import dataclass
from typing import Any

from xetile import tile
from xetile.core import Backend, cdiv, round_up
from xetile.core.growing import rounded_rows
from xetile.kernels import decoding
from xetile.kernels.caches import Block
from xetile.kernels.heads import Attention, Head
from xetile.kernels.sums import sum_type
from xetile.targets.attention import decode
from xetile.tile import Index, Tile

_UNROLLED = 128  # of depth. Around an inner loop, Arc A's compiler keeps two copies of the sums
_GROUPS_PER_CORE, _LONG_PART, _SHORT_PART = 16, 256, 32  # short parts serve only to give each core one


@dataclass(frozen=True)
class _Turned(decoding.Reader):
    """The keys are the left operand, so they need no transposing load."""

    piece: int = 4  # of the queries' depth, that moves at once

    @tile.function
    def asking(self, head: Head, row: Index) -> Any:
        lanes = tile.target().width
        room = tile.local_matrix((self.depth, lanes), head.call.multiplied_as(head.q))
        for at in tile.at_least_once(0, self.depth, self.piece):
            tile.store(room, at, 0, tile.load(head.q.T, at, row, (self.piece, lanes)))
        tile.barrier()
        return room

    @tile.function
    def scores(self, asking: Any, keys: Block, acc: Tile, coming: list[Block]) -> Tile:
        lanes, depth, step = tile.target().width, self.depth, self.step
        turned = tile.zeros((self.keys, lanes), acc.dtype)
        for at in range(0, depth, step) if self.inside and depth <= _UNROLLED else tile.at_least_once(0, depth, step):
            turned = tile.mma(keys.load(at, step), tile.load(asking, at, 0, (step, lanes)), turned)
        return turned[:, : self.queries].T if self.queries > 1 else turned.T[0]


def _reader(target: Backend, call: Attention) -> decoding.Reader:
    (q, k, v), sums, lanes = (call.q, call.k, call.v), sum_type(call.out), target.lanes
    types = [call.multiplied_as(x) for x in (q, k, v)]
    on_engine = target.uses_engine(types[0], types[1], sums, "xmx") and types[0] == types[2]
    blocks = all(x.strides[-1] == 1 and target.takes_blocks(x.view("")) for x in (k, v))
    whole = call.is_plain and call.lengths is None and not (q.shape[-1] % 16 or v.shape[-1] % lanes)
    inside = blocks and whole and not target.block_2d
    registers = target.register_bytes // (lanes * sums.itemsize)
    room = registers // (2 if on_engine and (inside or (blocks and target.block_2d)) else 8)  # for sums
    queries = min(lanes, q.shape[2]) if on_engine else min(q.shape[2], 8, room // 2)
    width = min(round_up(v.shape[-1], lanes), room // queries * lanes)
    width = math.gcd(width, v.shape[-1]) if inside else width
    step = (32 if blocks and target.block_2d else 16) if on_engine else lanes
    sizes = queries, 16 if on_engine else 4, step, round_up(q.shape[-1], step), width
    return _Turned(*sizes, inside=inside, piece=16 if target.block_2d and on_engine else 4)


def launch(target: Backend, call: Attention) -> None:
    reader, keys, cores = _reader(target, call), rounded_rows(call.reach), call.out.device.machine.cores
    filling, enough = (cdiv(count * cores, math.prod(reader.grid(call))) for count in (_GROUPS_PER_CORE, 1))
    decode(call, reader, max(min(filling, keys // _LONG_PART), min(enough, keys // _SHORT_PART), 2))
