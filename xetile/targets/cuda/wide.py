"""Loads of 16 bytes a lane, straight into fragments.

A lane's elements then lie together in memory, and not where a fragment has them. So the tile's columns come in another
order. That does no harm along a summed axis, if both operands have it, and along another axis the store undoes it.
"""

from typing import Any

from xetile import tile
from xetile.compiler.code import I32, I64, stored_type
from xetile.compiler.values import Fragment, Register, scalar
from xetile.core import View
from xetile.hardware import dtypes
from xetile.targets.cuda.instructions import cuda
from xetile.tile import Index, Shape, Tile

RUN = 16  # bytes


def is_wide(view: View) -> bool:
    """Whether its rows are whole, aligned runs."""
    steps = [stride for stride, size in zip(view.strides[:-1], view.shape, strict=False) if size > 1]
    counts = (count * view.dtype.itemsize for count in (view.shape[-1], *steps))
    return view.strides[-1] == 1 and view.mapping is None and not any(x % RUN for x in (view.misalignment, *counts))


def words(surface: tile.Descriptor, row: Index, col: Index, streaming: bool = True, count: int = 4) -> list[Register]:
    """Each lane's run from its own place, which is not negative; zeros if that is outside."""
    row, col = row + surface.row_offset, col + surface.col_offset
    inside = [at < end for at, end in ((row, surface.rows), (col, surface.cols)) if end is not None]
    code, pointer = cuda().code, surface.base + scalar(row, dtypes.int64) * surface.row_stride + col
    own, given = [f"${at}" for at in range(count)], [code.ptrtoint(pointer.register, I64)]
    text = f"ld.global{'.L1::no_allocate' * streaming}.v{count}.b32 {{{', '.join(own)}}}, [${count}];"
    if inside:
        text = f"{' '.join(f'mov.b32 {x}, 0;' for x in own)} @${count + 1} {text}"
        given.append(scalar(inside[0] & inside[-1]).register)
    return code.ptx(text, given, [I32] * count)


def _element(run: list[Register], place: int, dtype: Any) -> Register:
    code, (word, part) = cuda().code, divmod(place * dtype.itemsize, 4)
    return code.trunc(code.lshr(run[word], I32(8 * part)), stored_type(dtype))


def along(surface: tile.Descriptor, row: Index, shape: Shape, count: int, wide: bool = True) -> Tile:
    """For a product that sums along the rows. A lane has runs of `count`, which if `wide` it loads at once."""
    emit, dtype = cuda(), surface.dtype
    down, across = emit.lane >> 2, (emit.lane & 3) * count

    def run(top: int, left: int) -> list[Register]:
        if wide:
            loaded = words(surface, row + down + top, across + left)
            return [_element(loaded, place, dtype) for place in range(count)]
        places = (surface.advance(row + down + top, across + (left + place)) for place in range(count))
        return [tile.load(x, 0, 0, (1, 1)).fragment(Fragment(0, 0, 0)) for x in places]

    runs = {(top, left): run(top, left) for left in range(0, shape[1], 4 * count) for top in range(0, shape[0], 8)}

    def fragment(at: Fragment) -> Register:
        block, place = divmod(at.col // 4 + at.half, count)
        return None if at.turned else runs[at.row, block * 4 * count][place]

    return emit.of_fragments(shape, dtype, fragment)


def across(surface: tile.Descriptor, row: Index, col: Index, shape: Shape) -> Tile:
    """For a product that sums down the columns. Of each 8 runs, column `8 * i + j` is element i of run j."""
    emit, count = cuda(), RUN // surface.dtype.itemsize
    down, right = (emit.lane & 3) * 2, (emit.lane >> 2) * count
    runs = {
        (top + half, left): words(surface, row + down + (top + half), col + right + left)
        for top in range(0, shape[0], 8)
        for half in (0, 1)
        for left in range(0, shape[1], 8 * count)
    }

    def fragment(at: Fragment) -> Register:
        block, place = divmod(at.col // 8, count)
        return _element(runs[at.row + at.half, block * 8 * count], place, surface.dtype) if at.turned else None

    return emit.of_fragments(shape, surface.dtype, fragment)


def store_across(surface: tile.Descriptor, row: Index, col: Index, x: Tile, count: int) -> None:
    """A product whose right operand came by `across`, in runs of `count`."""
    for left in range(0, x.shape[1], 8):
        block, place = divmod(left // 8, count)
        start = col + (block * 8 * count + place)
        comb = surface.set_base(surface.base + start * surface.col_stride).set_strides(
            surface.row_stride, count * surface.col_stride
        )
        tile.store(comb.set_shape(surface.rows, tile.cdiv(surface.cols - start, count)), row, 0, x[:, left : left + 8])
