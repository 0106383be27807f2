"""A work-group's product on the CPU: the operands are packed as words, and a micro-kernel makes each piece of sums."""

from dataclasses import dataclass
from typing import Any

from xetile import tile
from xetile.base import dtypes
from xetile.base.dtypes import DType
from xetile.core import cdiv, round_up
from xetile.group.layouts import Blocks
from xetile.targets.cpu import large_tiles, subnormals
from xetile.tile import Descriptor, Index, Shape, Tile
from xetile.tile.products import from_vnni, per_word, to_vnni
from xetile.tile.shaping import pad

_STEP = 4  # words of K in a trip


@dataclass(frozen=True)
class Packed:
    """An operand with K down its rows, as words, in panels of `width` columns."""

    words: Descriptor  # the first panel
    dtype: DType
    width: int
    stride: int = 0  # from one panel to the next; 0 where there is one
    tiny: Descriptor | None = None  # a register that is not zero if `vdpbf16ps` could lose something of it

    def _panel(self, col: Index) -> tuple[Descriptor, Index]:
        if not self.stride:
            return self.words, col
        return self.words.set_base(self.words.base + col // self.width * self.stride), col % self.width

    def read(self, word: Index, col: Index, shape: Shape) -> Tile:
        surface, left = self._panel(col)
        return from_vnni(tile.load(surface, word, left, shape), self.dtype)

    def write(self, share: Blocks, x: Tile) -> None:
        count, (surface, left) = per_word(self.dtype), self._panel(share.cols.offset)
        rows = round_up(x.shape[0], count)
        if x.flipped is not None and rows > x.shape[0]:
            x = pad(x.T, x.shape[1], rows).T
        words = to_vnni(pad(x, rows, x.shape[1]))
        tile.store(surface, share.rows.offset // count, left, words)
        if self.tiny is not None:
            subnormals.note_tiny(self.tiny, words if words.flipped is None or not surface.column_major else words.T)


def register_tile(emit: Any, shape: Shape, dtype: DType) -> Shape:
    """Rows, by registers: the usual one, or a narrower one that leaves no rest."""
    blocks = cdiv(shape[1], emit.target.width)
    usual = large_tiles.register_tile(emit, blocks, dtype)
    other = large_tiles.register_tile(emit, max(1, usual[1] - 1), dtype)
    return other if usual[1] > 2 and blocks % other[1] == 0 == shape[0] % other[0] else usual


def room_for(memory: Any, depth: int, size: int, dtype: DType, width: int, runs_down: bool, is_guarded: bool) -> Packed:
    """`memory(count, dtype)` allocates. With a `width` it has panels, and otherwise the order of its source."""
    words, lanes = cdiv(depth, per_word(dtype)), tile.target().width
    word, tiny = dtype if dtype.itemsize >= 4 else dtypes.int32, None
    if is_guarded:
        tiny = Descriptor(memory(lanes, dtypes.int32), None, None, lanes)
        tile.store(tiny, 0, 0, tile.zeros((1, lanes), dtypes.int32))
    if width:
        first = Descriptor(memory(cdiv(size, width) * words * width, word), None, None, width)
        return Packed(first, dtype, width, words * width * (size > width), tiny)
    lines, length = (size, words) if runs_down else (words, size)
    pitch = round_up(length, lanes) | lanes  # an odd count of cache lines, so that the lines evict no others
    surface = Descriptor(memory(lines * pitch, word), None, None, pitch)
    return Packed(surface.T if runs_down else surface, dtype, size, 0, tiny)


@tile.function
def _sum(a: Packed, b: Packed, depth: int, share: Blocks, dtype: DType, is_widened: bool) -> Tile:
    (top, height), (left, width) = ((x.offset, x.length) for x in (share.rows, share.cols))
    words, sums = cdiv(depth, per_word(a.dtype)), tile.zeros((height, width), dtype)
    step = 1 if is_widened else min(_STEP, words)

    def added(word: Index, count: int, sums: Tile) -> Any:
        x, y = a.read(word, top, (count, height)).T, b.read(word, left, (count, width))
        with subnormals.flushing(not is_widened):
            return tile.mma(x, y, sums)

    for word in tile.at_least_once(tile.scalar(0, tile.target().habits.counter), words // step * step, step):
        sums = added(word, step, sums)
    return added(words // step * step, words % step, sums) if words % step else sums


@tile.function
def product(a: Packed, b: Packed, depth: int, share: Blocks, dtype: DType, has_tiny: Any) -> Tile:
    if has_tiny:
        sums = _sum(a, b, depth, share, dtype, True)
    else:
        sums = _sum(a, b, depth, share, dtype, False)
    return sums
