"""A GEMM as a numba-dpex kernel. numba types it, and its tile operations are those of every other xetile kernel."""

import numpy as np

import xetile as xt
from xetile import dpex, group, tile


@dpex.device_func
def relu(x):
    return tile.maximum(x, 0)


@dpex.kernel
def linear(a, b, bias, c):
    row, col = tile.group_id(0) * 128, tile.group_id(1) * 128
    acc = group.zeros((128, 128))
    for _, x, y in group.pipeline(0, a.shape[1], group.along(a, row, (128, 32)), group.down(b, col, (32, 128))):
        acc = tile.mma(x, y, acc)
    tile.store(c, row, col, relu(acc + group.load(bias, 0, col, (1, 128))))


def layer(a, b, bias, c):
    """`c = relu(a @ b + bias)`."""
    groups = tile.cdiv(c.shape[0], 128), tile.cdiv(c.shape[1], 128)
    dpex.call_kernel(linear, dpex.tile_range(groups), a, b, bias, c)
    return c


if __name__ == "__main__":
    x, y = np.random.default_rng(0).standard_normal((2, 200, 200), "float32")
    got = layer(xt.asarray(x), xt.asarray(y), xt.asarray(x[0]), xt.asarray(np.empty_like(x)))
    np.testing.assert_allclose(xt.asnumpy(got), np.maximum(x @ y + x[0], 0), atol=1e-3)
