"""Operands with guard values around them, and the comparison of a product with NumPy's in float64."""

import importlib
import os

import ml_dtypes
import numpy as np
import pytest

import xetile as xt

ON_CARD = os.environ.get("XETILE_DEVICE", "").startswith("cuda")
xp = importlib.import_module("cupy" if ON_CARD else "dpnp")  # makes the tests' arrays
dpctl = None if ON_CARD else importlib.import_module("dpctl")
bf16 = np.dtype(ml_dtypes.bfloat16)
GPUS = ["pvc", "bmg", "dg2", "mtl"]
# For a test of many cases. In the emulator bmg runs pvc's kernels, so it is left to `make sweep`.
SLOW_GPUS = [pytest.param(x, marks=[pytest.mark.slow, *[pytest.mark.sweep] * (x == "bmg")]) for x in GPUS]
TARGETS = ["cpu", *SLOW_GPUS]


def random(shape, dtype, seed=0):
    """Signed values; integers cover their type's whole range."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < 0.1
    if dtype.kind in "iu":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    if dtype.kind == "c":
        return (rng.standard_normal(shape) + 1j * rng.standard_normal(shape)).astype(dtype)
    return rng.standard_normal(shape).astype(dtype)


class Guarded:
    """`host` as a view, `.array`, into a larger device array full of NaN (or of a pattern, for integers).

    Layouts of the last two axes: "C" and "F" are aligned for block messages, "c" and "f" have an odd pitch and offset,
    "s" takes every other element, and "r" runs backwards.
    """

    def __init__(self, host, layout="C"):
        self.flip = layout in "Ff"
        host = host.mT if self.flip else host
        (rows, cols), step = host.shape[-2:], {"s": 2, "r": -1}.get(layout, 1)
        margin = 64 if layout in "CF" else 3
        pitch = -(-(cols * abs(step) + 2 * margin) // 64) * 64 + (layout not in "CF")
        self.before = np.full(
            (*host.shape[:-2], rows + 2, pitch), 85 if host.dtype.kind in "biu" else np.nan, host.dtype
        )
        inside = slice(margin + cols - 1, margin - 1, -1) if step < 0 else slice(margin, margin + cols * step, step)
        self.index = ..., slice(rows, 0, -1) if step < 0 else slice(1, rows + 1), inside
        self.before[self.index] = host
        self.whole = xt.asarray(self.before)
        self.array = self.whole[self.index].mT if self.flip else self.whole[self.index]

    def read(self):
        """The view's contents, after checking that nothing around it has changed."""
        after, expected = xt.asnumpy(self.whole), self.before.copy()
        expected[self.index] = after[self.index]
        assert after.tobytes() == expected.tobytes(), "a guard value was overwritten"
        return after[self.index].mT if self.flip else after[self.index]


def wide(x):
    return x.astype(np.complex128 if x.dtype.kind == "c" else np.float64)


def epsilon(dtype):
    return float(ml_dtypes.finfo(dtype).eps)


def assert_product(got, a, b, tf32=False):
    """Integers must be exact. Floats get the rounding of K sums and of the result, element by element."""
    if got.dtype.kind in "biu":
        exact = (
            a.astype(got.dtype) @ b.astype(got.dtype) if got.dtype.itemsize > 4 or a.itemsize + b.itemsize > 2 else None
        )
        np.testing.assert_array_equal(
            got, (wide(a) @ wide(b)).astype(np.int64).astype(got.dtype) if exact is None else exact
        )
        return
    exact, size = wide(a) @ wide(b), np.abs(wide(a)) @ np.abs(wide(b))
    sums = epsilon(np.float64 if got.dtype in (np.float64, np.complex128) else np.float32)
    bound = ((np.sqrt(a.shape[-1]) + 4) * sums + tf32 * 2.0**-10) * size + epsilon(got.dtype) * 0.51 * np.abs(exact)
    assert got.shape == exact.shape
    wrong = ~(np.abs(wide(got) - exact) <= bound + float(ml_dtypes.finfo(got.dtype).smallest_subnormal))
    assert not wrong.any(), f"{wrong.sum()} of {wrong.size} elements are wrong, the first at {np.argwhere(wrong)[0]}"


def check_gemm(m, n, k, dtype="f4", layouts="CCC", batch=(), b_dtype=None, out_dtype=None, seed=0, **options):
    """Multiplies guarded random operands into a guarded result, checks every element, and gives the result."""
    a, b = random((*batch, m, k), dtype, seed), random((*batch, k, n), b_dtype or dtype, seed + 1)
    out_dtype = out_dtype or ("i4" if a.dtype.kind in "iu" and a.itemsize == 1 else a.dtype)
    left, right, out = map(Guarded, (a, b, random((*batch, m, n), out_dtype, seed + 2)), layouts)
    xt.gemm(left.array, right.array, out=out.array, **options)
    got = out.read()
    assert_product(got, a, b, tf32=options.get("precision") == "tf32")
    return got


def assert_quantised_product(got, a, w):
    """A matrix engine may round the weights to the type of `a` first."""
    try:
        assert_product(got, a, w)
    except AssertionError:
        assert xt.tile.target_of(xt.asarray(a)).xmx
        assert_product(got, a, w.astype(a.dtype))
