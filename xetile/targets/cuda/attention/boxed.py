"""16-bit attention with wgmma. One warp copies boxes of queries, keys and values, and each warp group has 64 queries.

A warp group works out a block's softmax while the tensor cores add up its values of the block before, and the groups
take turns at starting their products.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from xetile import tile
from xetile.base import dtypes
from xetile.core import Tensor, View, cdiv, round_up
from xetile.core.arguments import MappedTensor
from xetile.group import scores
from xetile.group.attention import Attention, Head
from xetile.group.sums import has_non_finite
from xetile.targets.attention.blocks import work_out_again
from xetile.targets.cuda import wgmma
from xetile.targets.cuda.boxes import Boxes, BoxWriter, Outbox, expect
from xetile.targets.cuda.instructions import ROW, cuda, ptx, wait
from xetile.targets.cuda.ring import Ring, begin, local_address
from xetile.targets.cuda.tiling import SLOT, can_map
from xetile.targets.cuda.wgmma import Shared, no_sums
from xetile.tile import Index, Tile

KEYS = 128  # in a block
_BOX = ROW // 2  # columns
_REGISTERS = {2: (232, 40), 3: (160, 32)}  # of a lane that multiplies and of one that copies, by the warp groups


class Sizes(NamedTuple):
    groups: int
    depth: int  # of all three, in whole boxes
    run: int  # keys in a box
    axes: tuple[tuple[int, ...], ...]  # of the maps of q, k, v and the result

    @property
    def queries(self) -> int:
        return 64 * self.groups


def fits(call: Attention) -> bool:
    q, k, v, out, page = call.q, call.k, call.v, call.out, call.form.page
    plain = call.mask is None and call.k_scales is None and call.v_scales is None and call.scale > 1e-30
    mapped = all(x.size and x.strides[-1] == 1 and can_map(x.view(""), out.dtype) for x in (q, k, v, out))
    pages = not page or (math.gcd(page, KEYS) >= 8 and k.shape[0] > 1 and k.strides[0] > 0 < v.strides[0])
    return bool(plain and mapped and pages and out.dtype in dtypes.HALVES and max(q.shape[-1], v.shape[-1]) <= 128)


@functools.lru_cache(maxsize=256)
def _boxes(view: View, rows: int) -> Boxes:
    return Boxes.of(view, (rows, _BOX), "uint16")


def launch(call: Attention) -> None:
    (batch, heads, queries, width), run = call.out.shape, math.gcd(call.form.page, KEYS)
    depth = round_up(max(call.q.shape[-1], width), _BOX)
    light = depth == _BOX and call.is_plain and not call.form.causal and call.window is None  # others would spill
    groups = 3 if light and round_up(queries, 192) < 1.2 * round_up(queries, 128) else 2
    arrays: tuple[Tensor, ...] = call.q, call.k, call.v, call.out
    boxes = [_boxes(x.view(""), rows) for x, rows in zip(arrays, (64 * groups, run, run, 16), strict=True)]
    sizes, maps = (
        Sizes(groups, depth, run, tuple(x.axes for x in boxes)),
        [MappedTensor(x, y.map.map) for x, y in zip(arrays, boxes, strict=True)],
    )
    pieces = batch * heads * cdiv(queries, sizes.queries * (2 if call.form.causal else 1))
    attend[min(pieces, call.out.device.machine.cores)](call, *maps, pieces, sizes, sub_groups=4 * groups + 4)


class _Task(NamedTuple):
    """A work-group's queries, and the keys that any of them sees."""

    place: tuple[Index, Index]
    head: Head
    row: Index
    start: Index
    end: Index  # leaves at least one block


@tile.function
def _each_task(call: Attention, pieces: Index, sizes: Sizes, work: Callable[[_Task], None]) -> None:
    """With a causal mask, a piece is a block of queries from each end, so that all take equally long."""
    blocks, pair = cdiv(call.q.rows, sizes.queries), 2 if call.form.causal else 1
    for piece in tile.at_least_once(tile.group_id(), pieces, tile.num_groups()):
        which, block = divmod(piece, cdiv(blocks, pair))
        place, last = divmod(which, call.q.shape[1]), blocks - 1 - block
        for turn in range(1) if pair == 1 else tile.at_least_once(0, tile.where(last > block, 2, 1)):
            head, row = call.head(*place), tile.where(turn == 0, last, block) * sizes.queries
            start = head.start(row, KEYS)
            work(_Task(place, head, row, start, tile.maximum(head.end(row + sizes.queries - 1), start + 1)))


@dataclass(frozen=True)
class _Team:
    sizes: Sizes
    q: Boxes
    k: Boxes
    v: Boxes
    out: Boxes
    asking: Ring
    ring: Ring  # of keys and values, in the order of their use

    @tile.function
    def _copy(self, boxes: Boxes, task: _Task, key: Index) -> None:
        (call, cache), stage, run = (task.head.call, task.head.k), self.ring.when_empty(), self.sizes.run
        expect(stage.full, KEYS * self.sizes.depth * 2)
        for top in range(1) if run == KEYS else tile.at_least_once(0, KEYS, run):
            which, row = task.place[0], key + top
            if cache.table is not None:
                page = tile.item(tile.load(cache.table, 0, row // cache.page, (1, 1))).astype(dtypes.int64)
                known = (page >= 0) & (page < call.k.shape[0]) & (row < cache.keys)
                which, row = tile.where(known, page, -1), row % cache.page
            for col in range(0, self.sizes.depth, _BOX):
                to = stage.address + (col // _BOX * KEYS + top) * ROW
                boxes.load(
                    (which, task.place[1] // (call.q.shape[1] // call.k.shape[1])), row, col, to, stage.full, False
                )

    @tile.function
    def feed(self, task: _Task) -> None:
        stage, queries = self.asking.when_empty(), self.sizes.queries
        expect(stage.full, queries * self.sizes.depth * 2)
        for col in range(0, self.sizes.depth, _BOX):
            self.q.load(task.place, task.row, col, stage.address + col // _BOX * queries * ROW, stage.full, False)
        self._copy(self.k, task, task.start)
        for key in tile.at_least_once(task.start, task.end, KEYS):
            if key + KEYS < task.end:
                self._copy(self.k, task, key + KEYS)
            self._copy(self.v, task, key)

    def turn(self, instruction: str, group: Index) -> None:
        ptx(f"bar.{instruction} $0, 256;", group % self.sizes.groups + 1)

    @tile.function
    def _weights(self, head: Head, x: Tile, row: Index, key: Index, highest: Tile, total: Tile) -> list[Any]:
        """And the factor for the sums so far, the greatest scores, and each lane's part of the totals."""
        factor = head.call.scale * scores.LOG2_E
        if not head.is_linear:
            x, factor = cuda().settle(head.bent(x * head.call.scale, row, key)), scores.LOG2_E
        if ~head.sees_all((row, row + 16), (key, key + KEYS)):
            x = wgmma.pinned(head.hidden(x, row, key))
        greatest = tile.fmax(highest, tile.reduce(x, "max", 1, skip_nan=True))
        origin = scores.origin(greatest) * -factor
        fading, x = (cuda().settle(tile.exp2(tile.multiply_add(y, factor, origin))) for y in (highest, x))
        return [
            x,
            fading,
            greatest,
            cuda().settle(sum((x[:, left : left + 8] for left in range(0, KEYS, 8)), total * fading)),
        ]

    @tile.function
    def answer(self, task: _Task) -> None:
        head, depth, group, dtype = task.head, self.sizes.depth, tile.sub_group_id() // 4, task.head.out.dtype
        row, asking = task.row + 16 * tile.sub_group_id(), self.asking.when_full()
        q = Shared(asking.address + group * (64 * ROW), dtype, True, self.sizes.queries)

        def start_scores(keys: Any) -> Tile:
            self.turn("sync", group)
            return wgmma.start(
                no_sums(KEYS, dtypes.float32), q, Shared(keys.address, dtype, True, KEYS), depth // 16, True
            )

        def start_values(acc: Tile, shares: list[Any], values: Any) -> Tile:
            return wgmma.start(acc, shares, Shared(values.address, dtype, False, KEYS), KEYS // 16)

        x = start_scores(keys := self.ring.when_full())
        self.turn("arrive", group + 1)
        x = wgmma.wait(x)
        self.ring.release(keys.empty)
        x, fading, highest, total = self._weights(
            head, x, row, task.start, tile.full((16, 1), -math.inf), no_sums(8, x.dtype)
        )
        acc, shares = no_sums(depth, dtypes.float32), wgmma.as_left(x.astype(dtype))
        for key in range(task.start + KEYS, task.end, KEYS):
            following = self.ring.when_full()
            y = start_scores(following)
            acc = cuda().settle(acc * fading)
            values = self.ring.when_full()
            acc = start_values(acc, shares, values)
            self.turn("arrive", group + 1)
            y = wgmma.wait(y, 1)
            self.ring.release(following.empty)
            y, fading, highest, total = self._weights(head, y, row, key, highest, total)
            y = wgmma.pinned(y)
            wait(values.full, values.parity)  # is over already, but the assembler cannot move the next wait above it
            acc = wgmma.wait(acc)
            self.ring.release(values.empty)
            shares = wgmma.as_left(y.astype(dtype))
        self.asking.release(asking.empty)
        last = self.ring.when_full()
        acc = wgmma.wait(start_values(cuda().settle(acc * fading), shares, last))
        self.ring.release(last.empty)
        result = cuda().settle(acc * head.share(tile.reduce(total, "sum", 1)))
        if (head.hides or head.call.lengths is not None or head.call.table is not None) and has_non_finite(
            tile.reduce(result, "sum", 1)
        ):
            work_out_again(head.call.head(*task.place), (row, row + 16), (0, depth))
        else:
            BoxWriter(self.out, dtype, None, task.place).store(row, 0, result)


@tile.kernel
def attend(call: Attention, q: Any, k: Any, v: Any, out: Any, pieces: int, sizes: Sizes) -> None:
    warp, warps, row_bytes = tile.sub_group_id(), 4 * sizes.groups, 2 * sizes.depth
    rings = Ring(2, sizes.queries * row_bytes, 1, warps), Ring(1024 // row_bytes, KEYS * row_bytes, 1, warps)
    q, k, v, out = map(Boxes, (q, k, v, out), sizes.axes)
    slots, team = local_address(warps * SLOT), _Team(sizes, q, k, v, out, *rings)
    begin(1)
    if warp >= warps:
        ptx(f"setmaxnreg.dec.sync.aligned.u32 {_REGISTERS[sizes.groups][1]};")
        if warp == warps:
            _each_task(call, pieces, sizes, team.feed)
    else:
        ptx(f"setmaxnreg.inc.sync.aligned.u32 {_REGISTERS[sizes.groups][0]};")
        vars(cuda()).update(outbox=(outbox := Outbox(slots + warp * SLOT, 1)))
        if warp >= warps - 4:
            team.turn("arrive", 0)
        _each_task(call, pieces, sizes, team.answer)
        if warp < 4:
            team.turn("sync", 0)
        outbox.drain()
