# mypy: ignore-errors
"""In Triton, for dense arrays. Triton reads the annotations, so only constants have one."""

import triton
import triton.language as tl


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


@triton.jit
def _matmul(a, b, out, m, n, k, side: tl.constexpr, depth: tl.constexpr):
    rows = tl.program_id(1) * side + tl.arange(0, side)[:, None]
    columns = tl.program_id(0) * side + tl.arange(0, side)[None, :]
    sums = tl.zeros((side, side), tl.float32)
    for start in range(0, k, depth):
        steps = start + tl.arange(0, depth)
        left = tl.load(a + rows * k + steps[None, :], (rows < m) & (steps[None, :] < k), 0.0)
        right = tl.load(b + steps[:, None] * n + columns, (steps[:, None] < k) & (columns < n), 0.0)
        sums = tl.dot(left, right, sums, input_precision="ieee")
    tl.store(out + rows * n + columns, sums, (rows < m) & (columns < n))


def matmul(a, b, out):
    (m, k), n = a.shape, b.shape[1]
    _matmul[((n + 127) // 128, (m + 127) // 128)](a, b, out, m, n, k, 128, 128 // a.itemsize, num_warps=8)
    return out
