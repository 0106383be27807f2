"""Attention on the CPU. All is transposed, with a query in each lane, so the softmax never crosses a register."""

import math
from typing import Any, NamedTuple

from xetile import tile
from xetile.core import Backend, cdiv, round_up
from xetile.group import scores
from xetile.group.attention import Attention, Head
from xetile.group.caches import Block, Cache
from xetile.group.scores import greater, sum_type
from xetile.group.sums import has_non_finite
from xetile.targets.attention import decoding
from xetile.targets.cpu import subnormals
from xetile.tile import Index, Shape, Tile

_STEP = 4  # of the summed axis, in a trip
_PARTS_PER_CORE, _SHORT_PART = 4, 512  # of decoding; keys


class Tiling(NamedTuple):
    shape: Shape  # in registers: keys or depths, by queries
    panels: int  # of that many queries, in a work-group
    keys: int  # in a block
    depth: int  # of q, padded to whole registers
    width: int  # the same of v
    lanes: int  # in use: fewer than a register's where that many queries and keys do not fit local memory


def plan(q: Any, v: Any, out: Any, target: Backend) -> tuple[tuple[int, ...], Tiling]:
    (batch, heads, queries, _), lanes, size = q.shape, target.width, sum_type(out).itemsize
    depth, width = (tile.cdiv(x.shape[-1], lanes) * lanes for x in (q, v))
    rows = (target.local_memory - (16 << 10)) // ((depth + width) * size)  # queries and keys that fit
    while lanes > _STEP and rows < 2 * lanes:
        lanes //= 2
    wide = size == 4 and queries > 2 * lanes and rows >= 6 * lanes
    shape = (lanes // 2, 3 * lanes) if wide else (32 // size, lanes)
    keys = max(lanes, min(64, rows // 2 // lanes * lanes))
    panels = max(1, min(6, (rows - keys) // shape[1])) if queries > shape[1] else 1
    return (batch, heads, tile.cdiv(queries, panels * shape[1])), Tiling(shape, panels, keys, depth, width, lanes)


class _Reader(decoding.Reader):
    """For a product that would count subnormal numbers as zero. That can show in a score only with an odd query."""

    @tile.function
    def asking(self, head: Head, row: Index) -> Any:
        room = decoding.Reader.asking(self, head, row)
        is_odd = abs(head.call.scale) > subnormals.LARGE
        for at in range(0, tile.scalar(self.depth), self.step):
            is_odd |= subnormals.has_odd(tile.load(room, 0, at, (self.queries, self.step)))
        return room, is_odd

    @tile.function
    def scores(self, asking: Any, keys: Block, acc: Tile, coming: list[Block]) -> Tile:
        room, is_odd = asking
        if is_odd:
            for at in range(0, tile.scalar(self.depth), self.step):
                queries = tile.load(room, 0, at, (self.queries, self.step))
                acc = tile.mma(queries.astype(acc.dtype), keys.turned(at, self.step), acc)
        else:
            acc = decoding.Reader.scores(self, room, keys, acc, coming)
        return acc


def _decode(call: Attention, target: Backend) -> None:
    """A key is in each lane. A strip's sums fill half of the registers."""
    (_, _, queries, width), lanes, size = call.out.shape, target.width, sum_type(call.out).itemsize
    queries, step = cdiv(queries, cdiv(queries, 8)), lanes * (2 if call.multiplied_as(call.k).itemsize == 2 else 1)
    strip = lanes << max(1, min(4, target.register_bytes // (2 * lanes * size * queries))).bit_length() - 1
    sizes = queries, lanes, step, round_up(call.q.shape[-1], step), min(round_up(width, lanes), 128), strip
    flushes = subnormals.are_flushed(call.q.dtype, call.k.dtype, sum_type(call.out), target)
    reader = (_Reader if flushes else decoding.Reader)(*sizes, prefetches=True)
    wanted = cdiv(_PARTS_PER_CORE * call.out.device.machine.cores, math.prod(decoding.grid_of(call, reader)))
    decoding.launch(call, reader, min(wanted, decoding.reach(call) // _SHORT_PART))


def launch(call: Attention, target: Backend) -> None:
    if call.is_decoding:
        return _decode(call.with_heads_as_queries(), target)
    grid, tiling = plan(call.q, call.v, call.out, target)
    return attend[grid](call, tiling)


def _room(rows: int, cols: int, dtype: Any) -> tile.Descriptor:
    return tile.Descriptor(tile.local_memory(rows * cols, dtype), None, None, cols)


@tile.function
def _product(a: Any, row: Index, b: Any, length: Index, acc: Tile) -> Tile:
    for at in tile.at_least_once(0, length, _STEP):
        acc = tile.mma(tile.load(a, row, at, (acc.shape[0], _STEP)), tile.load(b, at, 0, (_STEP, acc.shape[1])), acc)
    return acc


@tile.function
def _copy(source: Any, row: Index, to: Any, rows: Index, cols: Index, shape: Shape, factor: Any = None) -> None:
    for top in range(0, tile.scalar(rows), shape[0]):
        for left in range(0, tile.scalar(cols), shape[1]):
            x = (
                source.load(row + top, left, shape)
                if isinstance(source, Cache)
                else tile.load(source, row + top, left, shape)
            )
            tile.store(to, top, left, x if factor is None else x.astype(to.dtype) * factor)


@tile.function
def _clean(values: Any, rows: Index, cols: Index, shape: Shape) -> Any:
    """Leaves only finite values, and tells whether there were others."""
    probe = tile.zeros(shape, values.dtype)
    for top in range(0, rows, shape[0]):
        for left in range(0, tile.scalar(cols), shape[1]):
            probe = tile.multiply_add(tile.load(values, top, left, shape), 0, probe)
    found = has_non_finite(probe)
    if found:
        for top in range(0, rows, shape[0]):
            for left in range(0, tile.scalar(cols), shape[1]):
                tile.store(values, top, left, scores.finite(tile.load(values, top, left, shape)))
    return found


@tile.function
def _hide(table: Any, head: Head, query: Index, key: Index, count: Index, tiling: Tiling) -> None:
    shape, queries = (tiling.lanes, tiling.lanes), tiling.shape[1]
    for top in range(0, count, shape[0]):
        for left in range(0, tile.scalar(queries), shape[1]):
            x = head.bent(tile.load(table, top, left, shape), query + left, key + top, True)
            tile.store(table, top, left, head.hidden(x, query + left, key + top, True))


@tile.function
def _softmax(table: Any, count: Index, stats: Any, queries: int) -> Any:
    """Turns scores into weights, and updates the maxima and the totals. It gives the factor for earlier results."""
    line = 1, queries
    highest = before = tile.load(stats, 0, 0, line)
    for key in range(0, count, 2):
        highest = greater(greater(tile.load(table, key, 0, line), tile.load(table, key + 1, 0, line)), highest)
    origin = scores.origin(highest)
    fading = scores.weights(before, origin)
    total = tile.zeros(line, fading.dtype)
    for key in range(count):
        weights = scores.weights(tile.load(table, key, 0, line), origin)
        tile.store(table, key, 0, weights)
        total += weights
    tile.store(stats, 0, 0, tile.concatenate_rows([highest, tile.load(stats, 1, 0, line) * fading + total]))
    return fading


@tile.kernel
def attend(call: Attention, tiling: Tiling) -> None:
    head, (shape, panels, block, depth, width, lanes) = call.head(), tiling
    q, out = head.q, head.out
    dtype, (height, queries), piece = sum_type(out), shape, (min(8, lanes), lanes)
    keys, values, table = _room(block, depth, dtype), _room(block, width, dtype), _room(block, queries, dtype)
    own = _room(panels * (depth + width + 2), queries, dtype)

    def parts(panel: Index) -> list[tile.Descriptor]:
        """A panel's queries, results and statistics."""
        return [
            own.set_base(own.base + (panel * (depth + width + 2) + row) * queries) for row in (0, depth, depth + width)
        ]

    first = tile.group_id(2) * panels * queries
    used = tile.cdiv(min(panels * queries, q.rows - first), queries)
    for panel in range(used):
        question, answer, stats = parts(panel)
        _copy(q, first + panel * queries, question.T, queries, depth, (lanes, lanes), call.scale)
        for row in range(tile.scalar(width)):
            tile.store(answer, row, 0, tile.zeros((1, queries), dtype))
        tile.store(stats, 0, 0, tile.where(tile.indices((2, 1))[0] == 0, tile.full((2, queries), -math.inf, dtype), 0))

    end, spoilt = head.end(first + used * queries - 1), False
    for key in range(head.start(first, lanes), end, block):
        filled = tile.cdiv(min(block, end - key), lanes) * lanes
        _copy(head.k, key, keys, filled, depth, piece)
        _copy(head.v, key, values, filled, width, piece)
        if head.hides:
            spoilt |= _clean(values, filled, width, piece)
        for panel in range(used):
            (question, answer, stats), query = parts(panel), first + panel * queries
            count = min(filled, tile.cdiv(head.end(query + queries - 1) - key, lanes) * lanes)
            if (count > 0) & (key + count > head.start(query)):
                for row in range(0, count, height):
                    tile.store(table, row, 0, _product(keys, row, question, depth, tile.zeros(shape, dtype)))
                if not head.is_linear or ~head.sees_all((query, query + queries), (key, key + count)):
                    _hide(table, head, query, key, count, tiling)
                fading = _softmax(table, count, stats, queries)
                for row in range(0, tile.scalar(width), height):
                    product = _product(values.T, row, table, count, tile.zeros(shape, dtype))
                    tile.store(answer, row, 0, tile.multiply_add(tile.load(answer, row, 0, shape), fading, product))

    for panel in range(used):
        _, answer, stats = parts(panel)
        for left in range(0, tile.scalar(queries), lanes):
            share = head.share(tile.load(stats, 1, left, (1, lanes)))
            for row in range(0, tile.scalar(width), lanes):
                tile.store(
                    out.T, row, first + panel * queries + left, tile.load(answer, row, left, (lanes, lanes)) * share
                )

    if head.hides and spoilt:
        head.restore((first, first + used * queries), (0, out.cols))
