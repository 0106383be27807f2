"""In the tile language, as the manual teaches."""

import math

from xetile import group, tile
from xetile.cli.bench.work import Array
from xetile.tile import Descriptor


@tile.kernel
def _add(x: Descriptor, y: Descriptor, out: Descriptor) -> None:
    row, col = tile.group_id(0) * 8, tile.group_id(1) * 256
    tile.store(out, row, col, group.load(x, row, col, (8, 256)) + group.load(y, row, col, (8, 256)))


def add(x: Array, y: Array, out: Array) -> Array:
    rows, columns = out.shape
    _add[(rows + 7) // 8, (columns + 255) // 256](x, y, out)
    return out


@tile.kernel
def _norm(x: Array, weight: Descriptor, out: Descriptor, width: tile.Constant) -> None:
    row = tile.group_id()
    values = group.load(x, row, 0, (1, width), clip=True).astype("float32")
    factor = tile.rsqrt(tile.reduce(values**2, "sum", axis=1) / x.cols + 1e-5)
    tile.store(out, row, 0, values * factor * group.load(weight, 0, 0, (1, width), clip=True))


def norm(x: Array, weight: Array, out: Array) -> Array:
    rows, columns = x.shape
    _norm[rows](x, weight, out, 1 << (columns - 1).bit_length())
    return out


@tile.kernel
def _matmul(a: Array, b: Descriptor, out: Descriptor) -> None:
    row, col = tile.group_id(0) * 128, tile.group_id(1) * 256
    sums = group.zeros((128, 256))
    for _, left, right in group.pipeline(0, a.cols, group.along(a, row, (128, 64)), group.down(b, col, (64, 256))):
        sums = tile.mma(left, right, sums)
    tile.store(out, row, col, sums)


def matmul(a: Array, b: Array, out: Array) -> Array:
    rows, columns = out.shape
    _matmul[(rows + 127) // 128, (columns + 255) // 256](a, b, out)
    return out


@tile.kernel
def _group_matmul(a: Descriptor, b: Descriptor, out: Descriptor) -> None:
    group.gemm(a, b, out, tile.group_id(0) * 128, tile.group_id(1) * 256, (128, 256))


def group_matmul(a: Array, b: Array, out: Array) -> Array:
    rows, columns = out.shape
    _group_matmul[(rows + 127) // 128, (columns + 255) // 256](a, b, out)
    return out


@tile.kernel
def _attention(q: Array, k: Array, v: Array, out: Array, depth: tile.Constant, causal: tile.Constant) -> None:
    head, row = (tile.group_id(0), tile.group_id(1)), (tile.num_groups(2) - 1 - tile.group_id(2)) * 128
    queries, factor = group.load(q[head], row, 0, (128, depth), lasting=True), depth**-0.5 * math.log2(math.e)
    highest, total = group.full((128, 1), -math.inf), group.zeros((128, 1))
    sums, end = group.zeros((128, depth)), min(row + 128, k.rows) if causal else k.rows
    for key, keys, values in group.pipeline(0, end, *(group.down(x[head], 0, (64, depth)) for x in (k, v))):
        scores = tile.mma(queries, keys.T, group.zeros((128, 64)))
        if key + 64 > (row if causal else end):
            i, j = group.indices(scores.shape)
            scores = tile.where(key + j < (tile.minimum(row + i + 1, end) if causal else end), scores, -math.inf)
        before, highest = highest, tile.fmax(highest, tile.reduce(scores, "max", axis=1, skip_nan=True) * factor)
        weights = tile.exp2(tile.multiply_add(scores, factor, -highest), flush=True)
        fading = tile.exp2(before - highest, flush=True)
        total = total * fading + tile.reduce(weights, "sum", axis=1)
        sums = tile.mma(weights.astype(values.dtype), values, sums * fading)
    tile.store(out[head], row, 0, sums * (1 / total))


def attention(q: Array, k: Array, v: Array, out: Array, causal: bool = False) -> Array:
    batch, heads, queries, depth = q.shape
    _attention[batch, heads, (queries + 127) // 128](q, k, v, out, depth, causal)
    return out
