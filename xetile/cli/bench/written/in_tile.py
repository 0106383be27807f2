"""In the tile language, with the tiles that the manual and `examples/tile_gemm.py` use."""

from xetile import group, tile
from xetile.cli.bench.work import Array
from xetile.tile import Descriptor


@tile.kernel
def _add(x: Descriptor, y: Descriptor, out: Descriptor) -> None:
    row, col = tile.group_id(1) * 8, tile.group_id(0) * 64
    tile.store(out, row, col, tile.load(x, row, col, (8, 64)) + tile.load(y, row, col, (8, 64)))


def add(x: Array, y: Array, out: Array) -> Array:
    rows, columns = out.shape
    _add[(columns + 63) // 64, (rows + 7) // 8](x, y, out)
    return out


@tile.kernel
def _norm(x: Array, weight: Descriptor, out: Descriptor) -> None:
    row, squares = tile.group_id() * 4, tile.zeros((4, 32))
    for col in range(0, x.cols, 32):
        squares += tile.load(x, row, col, (4, 32)) ** 2
    factor = tile.rsqrt(tile.reduce(squares, "sum", axis=1) / x.cols + 1e-5)
    for col in range(0, x.cols, 32):
        tile.store(out, row, col, tile.load(x, row, col, (4, 32)) * factor * tile.load(weight, 0, col, (1, 32)))


def norm(x: Array, weight: Array, out: Array) -> Array:
    _norm[(len(x) + 3) // 4](x, weight, out)
    return out


@tile.kernel
def _matmul(a: Array, b: Descriptor, out: Descriptor, shape: tuple[int, int, int]) -> None:
    rows, columns, depth = shape
    top, left = tile.group_id(1) * rows, tile.group_id(0) * columns
    sums = tile.zeros((rows, columns))
    for k in tile.at_least_once(0, a.cols, depth):
        tile.prefetch(b, k + depth, left, (depth, columns))
        sums = tile.mma(tile.load(a, top, k, (rows, depth)), tile.load(b, k, left, (depth, columns)), sums)
    tile.store(out, top, left, sums)


def matmul(a: Array, b: Array, out: Array) -> Array:
    target = tile.target_of(a)
    has_room = target.is_cpu or (target.block_2d and a.itemsize == 2)
    shape = (32, 64, 32) if has_room else (4, target.width, 8)
    _matmul[tile.cdiv(out.shape[1], shape[1]), tile.cdiv(out.shape[0], shape[0])](a, b, out, shape)
    return out


@tile.kernel(sub_groups=8)
def _group_matmul(a: Descriptor, b: Descriptor, out: Descriptor) -> None:
    group.gemm(a, b, out, tile.group_id(1) * 128, tile.group_id(0) * 128, (128, 128))


def group_matmul(a: Array, b: Array, out: Array) -> Array:
    _group_matmul[tile.cdiv(out.shape[1], 128), tile.cdiv(out.shape[0], 128)](a, b, out)
    return out
