"""Loads of 16 bytes a lane, straight into fragments.

A lane's elements then lie together in memory, and not where a fragment has them. So the tile's columns come in another
order. That does no harm along a summed axis, if both operands have it, and along another axis the store undoes it.
"""

from xetile import tile
from xetile.base import dtypes
from xetile.base.dtypes import DType
from xetile.compiler.code import F32, I32, I64, stored_type
from xetile.compiler.values import Fragment, Register, scalar
from xetile.core import View
from xetile.targets.cuda.instructions import cuda, type_name
from xetile.tile import Index, Shape, Tile

RUN = 16  # bytes


def is_wide(view: View) -> bool:
    """Whether its rows are whole, aligned runs."""
    steps = [stride for stride, size in zip(view.strides[:-1], view.shape, strict=False) if size > 1]
    counts = (count * view.dtype.itemsize for count in (view.shape[-1], *steps))
    return view.strides[-1] == 1 and view.mapping is None and not any(x % RUN for x in (view.misalignment, *counts))


def _address(surface: tile.Descriptor, row: Index, col: Index) -> Register:
    """A stride of 32 bits is that of a panel of weights, which is so short that a row takes one instruction."""
    code, stride = cuda().code, scalar(surface.row_stride)
    if stride.dtype != dtypes.int32 or isinstance(row, int):
        return code.ptrtoint((surface.base + scalar(row, dtypes.int64) * stride + col).register, I64)
    factors = scalar(row, dtypes.int32), stride * surface.dtype.itemsize
    start = code.ptrtoint((surface.base + col).register, I64)
    return code.pure("mad.wide.u32 $0, $1, $2, $3;", I64, *(x.register for x in factors), start)


def words(surface: tile.Descriptor, row: Index, col: Index, streaming: bool = True, count: int = 4) -> list[Register]:
    """Each lane's run from its own place, which is not negative; zeros if that is outside."""
    row, col = row + surface.row_offset, col + surface.col_offset
    inside = [at < end for at, end in ((row, surface.rows), (col, surface.cols)) if end is not None]
    code, own, given = cuda().code, [f"${at}" for at in range(count)], [_address(surface, row, col)]
    text = f"ld.global{'.L1::no_allocate' * streaming}.v{count}.b32 {{{', '.join(own)}}}, [${count}];"
    if inside:
        text = f"{' '.join(f'mov.b32 {x}, 0;' for x in own)} @${count + 1} {text}"
        given.append(scalar(inside[0] & inside[-1]).register)
    return code.ptx(text, given, [I32] * count)


def _element(run: list[Register], place: int, dtype: DType) -> Register:
    """Of 16 bits; or a byte, as a float32."""
    code, (word, part) = cuda().code, divmod(place * dtype.itemsize, 4)
    if dtype == dtypes.int8:  # through a mantissa
        moved = code.pure(f"prmt.b32 $0, $1, 0x4B000000, {0x7650 + part};", F32, code.xor(run[word], I32(0x80808080)))
        return code.fsub(moved, F32(2.0**23 + 128))
    if dtype in dtypes.FLOAT8:  # two at once
        text = f"mov.b32 {{x, y}}, $1; cvt.rn.f16x2.{type_name(dtype)}x2 $0, {'xy'[part // 2]};"
        pair = code.pure(f"{{ .reg .b16 x, y; {text} }}", I32, run[word])
        return code.pure(f"{{ .reg .b16 x, y; mov.b32 {{x, y}}, $1; cvt.f32.f16 $0, {'xy'[part % 2]}; }}", F32, pair)
    return code.trunc(code.lshr(run[word], I32(8 * part)), stored_type(dtype))


def _loaded(dtype: DType) -> DType:
    return dtypes.float32 if dtype.itemsize == 1 else dtype


def along(surface: tile.Descriptor, row: Index, shape: Shape, count: int, streaming: bool = True) -> Tile:
    """For a product that sums along the rows. A lane has `count` elements together, in one run or several."""
    emit, dtype, length = cuda(), surface.dtype, RUN // surface.dtype.itemsize
    down, across = emit.lane >> 2, (emit.lane & 3) * count
    runs = {
        (top, left + at): words(surface, row + down + top, across + (left + at), streaming)
        for left in range(0, shape[1], 4 * count)
        for at in range(0, count, length)
        for top in range(0, shape[0], 8)
    }

    def fragment(at: Fragment) -> Register:
        block, place = divmod(at.col // 4 + at.half, count)
        run, place = divmod(place, length)
        return None if at.turned else _element(runs[at.row, block * 4 * count + run * length], place, dtype)

    return emit.of_fragments(shape, _loaded(dtype), fragment)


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

    return emit.of_fragments(shape, _loaded(surface.dtype), fragment)


def store_across(surface: tile.Descriptor, x: Tile, count: int) -> None:
    """A whole matrix whose columns are in the order that `across` gave, in runs of `count`. `x` is its transpose."""
    comb = surface.set_shape(None, None).set_strides(count, surface.row_stride)
    for top in range(0, x.shape[0], 8):
        block, place = divmod(top // 8, count)
        tile.store(comb.set_base(comb.base + (block * 8 * count + place)), 0, 0, x[top : top + 8])
