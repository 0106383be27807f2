"""The epilogue's formulas in float64 NumPy, and a chain that uses every kind of argument."""

import math

import numpy as np
from support import Guarded, epsilon, random, wide

import xetile as xt
from xetile import epilogue as ep

SLOPE = math.sqrt(2 / math.pi)
erf = np.vectorize(math.erf)


def sigmoid(x):
    return 0.5 + 0.5 * np.tanh(x / 2)


def gelu(x):
    return 0.5 * x * (1 + np.tanh(SLOPE * x * (1 + 0.044715 * x**2)))


def gelu_slope(x):
    z = np.tanh(SLOPE * x * (1 + 0.044715 * x**2))
    return 0.5 * (1 + z) + 0.5 * x * (1 - z**2) * SLOPE * (1 + 0.134145 * x**2)


def exact_gelu(x):
    return 0.5 * x * (1 + erf(x / math.sqrt(2)))


def exact_gelu_slope(x):
    return 0.5 * (1 + erf(x / math.sqrt(2))) + x * np.exp(-(x**2) / 2) / math.sqrt(2 * math.pi)


def philox(counter, key, rounds=7):
    """Philox 4x32: four words from a counter of four and a key of two."""
    (c0, c1, c2, c3), (k0, k1), low = (np.asarray(x, np.uint64) for x in counter), key, 2**32 - 1
    for _ in range(rounds):
        p, q = c0 * 0xD2511F53, c2 * 0xCD9E8D57
        c0, c1, c2, c3 = (q >> 32) ^ c1 ^ k0, q & low, (p >> 32) ^ c3 ^ k1, p & low
        k0, k1 = (k0 + 0x9E3779B9) & low, (k1 + 0xBB67AE85) & low
    return np.stack([c0, c1, c2, c3], axis=-1)


def dropped(shape, probability, seed):
    size = math.prod(shape)
    words = philox([np.arange(size // 4 + 1), 0, 0, 0], (seed % 2**32, seed >> 32))
    return words.ravel()[:size].reshape(shape) < int(probability * 2**32)


def small(shape, dtype="f4", seed=0):
    """Eighths up to 1/2, whose products and sums are exact: all the error is then the epilogue's."""
    return (np.random.default_rng(seed).integers(-4, 5, shape) / 8).astype(dtype)


def on_device(*hosts):
    return [xt.asarray(x) for x in hosts]


def assert_close(got, exact, ulps=16, work="f4"):
    """Within `ulps` of the working type, counted at 1 for smaller values, and the result's own rounding."""
    assert got.shape == exact.shape
    bound = ulps * epsilon(work) * np.maximum(1, np.abs(exact)) + 0.51 * epsilon(got.dtype) * np.abs(exact)
    wrong = ~(np.abs(wide(got) - exact) <= bound)
    assert not wrong.any(), f"{wrong.sum()} of {wrong.size} elements are wrong, the first at {np.argwhere(wrong)[0]}"


def check_layer(m, n, k, dtype="f4", layouts="CCCCC", batch=(), tune=None, drop=True):
    """Numbers, vectors both ways, matrices, positions and stores. `layouts` are of a, b, out, c and the stores."""
    shape, seed = (*batch, m, n), 0x0123456789ABCDEF
    a, b, c = small((*batch, m, k), dtype, 1), small((k, n), dtype, 2), random(shape, dtype, 3)
    column, row, residual = random((1, n), dtype, 4), random((1, m), "f4", 5), random(shape, dtype, 6)
    hosts = a, b, residual, c, np.zeros(shape, dtype), np.full(shape, 7, "u1")
    left, right, out, addend, slope, mask = map(Guarded, hosts, layouts + layouts[-1])
    vectors = [Guarded(x, layouts[3].replace("F", "c")).array[0] for x in (column, row)]
    chain = [ep.bias(vectors[0]), ep.scale(vectors[1], 0.25, by="row"), ep.gelu(derivative=slope.array)]
    chain += [ep.dropout(0.25, seed=seed, mask_out=mask.array)] * drop + [ep.residual(out.array)]
    xt.gemm(left.array, right.array, addend.array, 0.5, -0.75, chain, out=out.array, tune=tune)
    x = (0.5 * wide(a) @ wide(b) - 0.75 * wide(c) + wide(column)) * wide(row.T) + 0.25
    y, work = gelu(x), "f8" if dtype == "f8" else "f4"
    if drop:
        np.testing.assert_array_equal(mask.read(), dropped(shape, 0.25, seed))
        y = np.where(mask.read(), 0, y / 0.75)
    assert_close(slope.read(), gelu_slope(x), 32, work)
    assert_close(out.read(), y + wide(residual), 32, work)
