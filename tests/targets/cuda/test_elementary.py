"""sm_90's own elementary functions. They are written in the tile language, so the CPU device can run them."""

import math

import numpy as np
import pytest

import xetile as xt
from xetile import tile
from xetile.compiler import elementary

REFERENCES = {
    **{
        name: getattr(np, name)
        for name in ["exp", "exp2", "expm1", "log", "log2", "log1p", "sinh", "cosh", "tanh", "sin", "cos", "tan"]
    },
    **{
        name: getattr(np, name) for name in ["asin", "acos", "atan", "asinh", "acosh", "atanh", "pow", "atan2", "hypot"]
    },
    **{name: getattr(np, name) for name in ["log10", "cbrt", "fmod"]},
    "erf": np.vectorize(math.erf),
    "erfc": np.vectorize(math.erfc),
    "rsqrt": lambda x: 1 / np.sqrt(x),
}
BINARY = "pow", "atan2", "hypot", "fmod"
SPECIAL = [0.0, 1.0, 0.5, 2.0, 3.0, 1e-310, 1e-42, 1e-20, 88.7, 709.7, 710.4, 1e22, 1e300, math.pi, math.inf, math.nan]


@tile.kernel
def apply(x, out, name):
    shape = 1, tile.target().width
    col = tile.group_id() * shape[1]
    operands = [tile.load(x, row, col, shape) for row in range(2 if name in BINARY else 1)]
    if name == "fmod":  # its chain of steps is too long for lazy tiles, and sm_90 calls it on scalars anyway
        for at in range(col, col + shape[1]):
            pair = [tile.item(tile.load(x, row, at, (1, 1))) for row in range(2)]
            tile.store(out, 0, at, tile.full((1, 1), elementary.fmod(*pair)))
        return
    tile.store(out, 0, col, getattr(elementary, name)(*operands))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("name", REFERENCES)
@np.errstate(all="ignore")
def test_within_a_few_units_in_the_last_place(name, dtype):
    rng, special = np.random.default_rng(0), np.array([*SPECIAL, *np.negative(SPECIAL)])
    drawn = [rng.standard_normal((2, 2000)) * scale for scale in (1e-3, 1, 5, 100, 10 ** rng.uniform(-300, 300, 2000))]
    x = np.hstack([np.reshape(np.meshgrid(special, special), (2, -1)), *drawn]).astype(dtype)
    out = xt.asarray(x[0])
    apply[x.shape[1] // 8](xt.asarray(x), out, name)
    exact = REFERENCES[name](*x.astype("f8")[: 2 if name in BINARY else 1])
    got, expected = xt.asnumpy(out), exact.astype(dtype)
    near = np.abs(got - exact) <= (32 if name in ("pow", "erfc") else 5) * np.spacing(np.abs(expected))
    right = (near | (got == expected)) & (np.signbit(got) == np.signbit(expected)) | (
        np.isnan(got) & np.isnan(expected)
    )
    assert right.all(), (x[:, ~right][:, :5], got[~right][:5], expected[~right][:5])
