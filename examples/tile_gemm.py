"""A whole GEMM in the tile language. It uses DPAS on Xe, wgmma on an NVIDIA card, and vectors on the CPU."""

import numpy as np

import xetile as xt
from xetile import group, tile

M, N, STEP = 128, 256, 64


@tile.kernel
def product(a, b, c):
    row, col = tile.group_id(0) * M, tile.group_id(1) * N
    acc = group.zeros((M, N))
    for _, x, y in group.pipeline(0, a.cols, group.along(a, row, (M, STEP)), group.down(b, col, (STEP, N))):
        acc = tile.mma(x, y, acc)
    tile.store(c, row, col, acc)


def matmul(a, b, c):
    product[tile.cdiv(c.shape[0], M), tile.cdiv(c.shape[1], N)](a, b, c)
    return c


if __name__ == "__main__":
    x, y = np.random.default_rng(0).standard_normal((2, 200, 200), "float32")
    got = matmul(xt.asarray(x), xt.asarray(y), xt.asarray(np.empty_like(x)))
    np.testing.assert_allclose(xt.asnumpy(got), x @ y, atol=1e-3)
