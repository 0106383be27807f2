# mypy: ignore-errors
"""In Triton, for dense arrays, with the methods and the best tiles of its tutorials.

Triton reads the annotations, so only constants have one.
"""

import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor


@triton.jit
def _add(x, y, out, count, block: tl.constexpr):
    places = tl.program_id(0) * block + tl.arange(0, block)
    inside = places < count
    tl.store(out + places, tl.load(x + places, inside) + tl.load(y + places, inside), inside)


def add(x, y, out):
    count = out.numel()
    _add[((count + 1023) // 1024,)](x, y, out, count, 1024)
    return out


@triton.jit
def _norm(x, weight, out, columns, block: tl.constexpr):
    start, places = tl.program_id(0) * columns, tl.arange(0, block)
    inside = places < columns
    row = tl.load(x + start + places, inside, 0.0).to(tl.float32)
    factor = tl.rsqrt(tl.sum(row * row) / columns + 1e-5)
    tl.store(out + start + places, row * factor * tl.load(weight + places, inside), inside)


def norm(x, weight, out):
    rows, columns = x.shape
    _norm[(rows,)](x, weight, out, columns, 1 << (columns - 1).bit_length())
    return out


_PRODUCT_TILES = (
    (128, 256, 64, 3, 8),
    (128, 256, 64, 4, 8),
    (128, 128, 32, 4, 4),
    (64, 256, 32, 4, 4),
    (64, 64, 32, 4, 4),
)
_BAND = tl.constexpr(8)  # rows of blocks that run side by side


@triton.autotune(
    [
        triton.Config({"height": m, "width": n, "depth": k}, num_stages=stages, num_warps=warps)
        for m, n, k, stages, warps in _PRODUCT_TILES
    ],
    key=["m", "n", "k"],
)
@triton.jit
def _matmul(a, b, out, m, n, k, height: tl.constexpr, width: tl.constexpr, depth: tl.constexpr):
    in_band = _BAND * tl.cdiv(n, width)
    top, place = tl.program_id(0) // in_band * _BAND, tl.program_id(0) % in_band
    band = min(tl.cdiv(m, height) - top, _BAND)
    rows = (top + place % band) * height + tl.arange(0, height)[:, None]
    columns = place // band * width + tl.arange(0, width)[None, :]
    steps, sums = tl.arange(0, depth), tl.zeros((height, width), tl.float32)
    left, right = a + rows % m * k + steps[None, :], b + steps[:, None] * n + columns % n
    for start in range(0, k, depth):
        x, y = tl.load(left, steps[None, :] < k - start, 0.0), tl.load(right, steps[:, None] < k - start, 0.0)
        sums = tl.dot(x, y, sums, input_precision="ieee")
        left, right = left + depth, right + depth * n
    tl.store(out + rows * n + columns, sums, (rows < m) & (columns < n))


def matmul(a, b, out):
    (m, k), n = a.shape, b.shape[1]
    _matmul[lambda tiles: (triton.cdiv(m, tiles["height"]) * triton.cdiv(n, tiles["width"]),)](a, b, out, m, n, k)
    return out


_ATTENTION_TILES = (128, 128, 2, 8), (128, 128, 3, 8), (128, 64, 3, 8), (128, 64, 3, 4), (64, 64, 3, 4), (64, 128, 2, 4)


def _set_boxes(given):
    for name, rows in ("q", "height"), ("k", "keys"), ("v", "keys"), ("out", "height"):
        given[name].block_shape = [given[rows], given["depth"]]


@triton.jit
def _over_keys(
    sums, total, highest, queries, k, v, first, start, stop, rows, factor, keys: tl.constexpr, hides: tl.constexpr
):
    for key in tl.range(start, stop, keys):
        scores = tl.dot(queries, k.load([first + key, 0]).T)
        if hides:
            scores = tl.where(key + tl.arange(0, keys)[None, :] <= rows[:, None], scores, -1e30)
        raised = tl.maximum(highest, tl.max(scores, 1) * factor)
        weights, fading = tl.math.exp2(scores * factor - raised[:, None]), tl.math.exp2(highest - raised)
        sums = tl.dot(weights.to(queries.dtype), v.load([first + key, 0]), sums * fading[:, None])
        total, highest = total * fading + tl.sum(weights, 1), raised
    return sums, total, highest


@triton.autotune(
    [
        triton.Config({"height": m, "keys": n}, num_stages=stages, num_warps=warps, pre_hook=_set_boxes)
        for m, n, stages, warps in _ATTENTION_TILES
    ],
    key=["length", "depth", "causal"],
)
@triton.jit
def _attention(
    q, k, v, out, length, factor, depth: tl.constexpr, causal: tl.constexpr, height: tl.constexpr, keys: tl.constexpr
):
    first, top = tl.program_id(1) * length, tl.program_id(0) * height
    queries, rows = q.load([first + top, 0]), top + tl.arange(0, height)
    sums, total = tl.zeros((height, depth), tl.float32), tl.zeros((height,), tl.float32)
    highest, seen = tl.full((height,), -float("inf"), tl.float32), top // keys * keys if causal else length
    sums, total, highest = _over_keys(sums, total, highest, queries, k, v, first, 0, seen, rows, factor, keys, False)
    if causal:
        end = top + height
        sums, total, highest = _over_keys(
            sums, total, highest, queries, k, v, first, seen, end, rows, factor, keys, True
        )
    out.store([first + top, 0], (sums / total[:, None]).to(queries.dtype))


def attention(q, k, v, out, causal=False):
    """The length is a multiple of 128."""
    batch, heads, length, depth = q.shape
    maps = [TensorDescriptor(x, [batch * heads * length, depth], [depth, 1], [1, 1]) for x in (q, k, v, out)]
    _attention[lambda tiles: (length // tiles["height"], batch * heads)](
        *maps, length, 1.44269504 * depth**-0.5, depth, causal
    )
    return out
