"""Products of 32- and 64-bit elements from stages in local memory, by multiply-adds or by float64's `mma.sync`.

The sums are in fragments, so a lane has some rows and some columns of its warp's tile, and reads only those.
"""

import functools
import itertools
from dataclasses import dataclass
from typing import Any

from xetile import tile
from xetile.base import dtypes
from xetile.compiler.code import stored_type
from xetile.compiler.values import Fragment, Register, Scalar, scalar
from xetile.targets.cuda.feeds import Feed
from xetile.targets.cuda.instructions import ROW, cuda
from xetile.targets.cuda.memory import fragments_of
from xetile.tile import Index, Tile

STEP = 16  # of K, that a product is a multiple of
_UNROLLED = 2048  # multiply-adds of a lane in a trip
_CHUNKS, _LINES = 0x70, 0x380  # the bits of an address that the swizzle changes, and that change them


def _swizzled(offset: Any) -> Any:
    return offset ^ (offset & _LINES) >> 3


@dataclass(frozen=True)
class Operand:
    """A warp's part of a stage, as x by k, where x is A's rows or B's columns. It starts at a multiple of its size."""

    address: Scalar
    feed: Feed
    start: Index

    def _offset(self, x: Any, k: Any) -> Any:
        feed, (line, inner) = self.feed, (x, k) if self.feed.along_k else (k, x)
        return (inner // feed.length * feed.lines + line) * ROW + inner % feed.length * feed.dtype.itemsize

    def reader(self, x: Any, k: Any) -> Any:
        """For a lane whose places are these and a constant each, whose bits are flipped or else only added."""
        code, kind = cuda().code, stored_type(self.feed.dtype)
        first = self.address + _swizzled(self._offset(self.start + x, k))
        flipped = _CHUNKS | (_LINES if kind == stored_type(dtypes.float64) and not self.feed.along_k else 0)
        place = functools.cache(lambda bits: (first ^ bits).register)

        @functools.cache
        def run(x: int, k: int, count: int) -> list[Register]:
            offset, own = _swizzled(self._offset(x, k)), ", ".join(f"${at}" for at in range(count))
            name = f"ld.shared{f'.v{count}' * (count > 1)}.b{8 * self.feed.dtype.itemsize}"
            text = f"{name} {{{own}}}, [${count}+{offset & ~flipped}];"
            return code.ptx(text, [place(offset & flipped)], [kind] * count)

        def read(x: int, k: int, neighbours: tuple[int, int]) -> Register:
            """`neighbours` has how many elements the lane takes together along x, and along k."""
            count = neighbours[self.feed.along_k]
            at = (k if self.feed.along_k else x) % count
            return (run(x, k - at, count) if self.feed.along_k else run(x - at, k, count))[at]

        return read


def _by_multiply_adds(sums: dict[Fragment, Register], a: Operand, b: Operand, start: Index, depth: int) -> None:
    emit, dtype = cuda(), a.feed.dtype
    down, across = emit.place(Fragment(0, 0, 0))
    left, right = a.reader(down, start), b.reader(across, start)
    for k in range(depth):
        for at, total in sums.items():
            x, y = left(at.row, k, (1, 4)), right(at.col + at.half, k, (2, 4))
            sums[at] = emit.math.apply("fma", dtype, x, y, total)


def _by_mma(sums: dict[Fragment, Register], a: Operand, b: Operand, start: Index, depth: int) -> None:
    """A sum has no order, so the lanes take those steps of K that keep them in different banks."""
    emit, quad = cuda(), cuda().lane & 3
    own = start + ((quad & 1) * 3 | (quad & 2) * 6)
    left, right = (x.reader(emit.lane >> 2, own) for x in (a, b))
    operands = "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$0, $1, $2, $3}"
    text = f"mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64 {operands};"
    corners = [at for at in sums if at.row % 16 == at.half == 0]
    for step, pair, corner in itertools.product(range(0, depth, STEP), (0, 4), corners):
        places = [Fragment(corner.row + down, corner.col, half) for down in (0, 8) for half in (0, 1)]
        factors = [left(corner.row + down, step + pair + k, (1, 1)) for k in (0, 2) for down in (0, 8)]
        factors += [right(corner.col, step + pair + k, (1, 1)) for k in (0, 2)]
        added = emit.code.ptx(text, factors, effect="readnone", tied=[sums[at] for at in places])
        sums.update(zip(places, added, strict=True))


def _added(x: Tile, a: Operand, b: Operand, start: Index, depth: int) -> Tile:
    sums = {at: x.fragment(at) for at in fragments_of(x.shape)}
    (_by_mma if x.dtype == dtypes.float64 else _by_multiply_adds)(sums, a, b, start, depth)
    return cuda().from_fragments(x.shape, x.dtype, list(sums.values()))


@tile.function
def multiply(sums: Tile, a: Operand, b: Operand, depth: int) -> Tile:
    step = 2 * STEP if depth % (2 * STEP) == 0 and len(fragments_of(sums.shape)) * 2 * STEP <= _UNROLLED else STEP
    for start in [0] if step == depth else tile.at_least_once(scalar(0), depth, step):
        sums = _added(sums, a, b, start, step)
    return sums
