"""Every operator, many to a kernel."""

import numpy as np
import pytest
from plan_model import BINARY, UNARY
from support import wide

import xetile as xt
from xetile import tile
from xetile.linalg.pointwise import operators
from xetile.tensor import Operator

NAMES = [*UNARY, *BINARY]
SPECIAL = [0.0, -0.0, 1, -1, 0.5, -0.5, 2, -2, 1e-6, -1e-6, 30, -30, 80, -80]
LIMITS = {"swish": (0, np.inf), "mish": (0, np.inf), "soft_sign": (-1, 1)}


@tile.kernel
def each_operator(x, y, out, names: tile.Constant, is_complex: tile.Constant):
    shape = 1, tile.target().width
    col = tile.group_id() * shape[1]
    for row, name in enumerate(names):
        inputs = (tile.load(source, 0, col, shape) for source in (x, y)[: 1 + (name in BINARY)])
        tile.store(out, row, col, operators.apply(Operator[name.upper()], is_complex, *inputs))


def results(x, names):
    """By name: the kernel's, and NumPy's in 64 bits."""
    y, real = np.roll(x, 5), x.real.dtype
    out = xt.asarray(np.zeros((len(names), x.view(real).size), real))
    inputs = (xt.asarray(z.view(real)) for z in (x, y))
    each_operator[-(-out.shape[1] // 8)](*inputs, out, tuple(names), x.dtype.kind == "c")
    rows = xt.asnumpy(out).view(x.dtype)
    x, y = wide(x), wide(y)
    with np.errstate(all="ignore"):
        exact = [(BINARY[name](x, y) if name in BINARY else UNARY[name](x)).astype(rows.dtype) for name in names]
    return dict(zip(names, zip(rows, exact, strict=True), strict=True))


def test_the_model_has_every_operator():
    assert (len(UNARY), len(BINARY)) == (28, 4) and {name.upper() for name in NAMES} == set(Operator.__members__)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_real(dtype):
    x = np.array(
        [*SPECIAL, 1e30, -1e30, 1e-20, -1e-20, 1 + 1e-5, 1 - 1e-5, np.nan, np.inf, -np.inf, *np.linspace(-6, 6, 101)],
        dtype,
    )
    for name, (got, exact) in results(x, NAMES).items():
        if name in LIMITS:  # the formula gives NaN at an infinity, and the kernel its limit
            exact = np.select([x == -np.inf, x == np.inf], LIMITS[name], exact)
        np.testing.assert_allclose(got, exact, 32 * np.finfo(dtype).eps, 1e-32, err_msg=name)


@pytest.mark.parametrize(("dtype", "huge"), [("c8", 1e30), ("c16", 1e200)])
def test_complex(dtype, huge):
    """The grid has both sides of each branch cut, as signed zeros."""
    grid = [complex(a, b) for a in SPECIAL for b in SPECIAL]
    large = [complex(a * huge, b * huge) for a, b in ((1, 0), (-1, 0), (0, 1), (1, 1), (-1, -2))]
    near = [centre + 1e-4 * step for centre in (0, 1, -1, 1j, -1j) for step in (1, -1j, 1 + 1j, -2 + 1j)]
    tiny = [1e-20 * step for step in (1, 1j, 1 - 2j)]
    x = np.array([*grid, complex(np.nan, 1), complex(1, np.nan), *large, *near, *tiny], dtype)
    bounded = "sqrt", "log", "abs", "rcp", "asin", "acos", "atan", "asinh", "acosh", "atanh", "soft_sign"
    wrong = {}
    for name, (got, exact) in results(x, [name for name in NAMES if name not in ("ceil", "floor")]).items():
        known = np.isfinite(exact) & ((abs(x) < 1000) | (name in bounded))
        floor = np.finfo(dtype).eps * (name in ("log", "soft_plus", "mish")) + 1e-32
        bad = known & ~np.isclose(got, exact, 64 * np.finfo(dtype).eps, floor)
        bad |= np.isnan(x) & (np.isnan(exact) != np.isnan(got))
        if bad.any():
            wrong[name] = x[bad][:3], got[bad][:3], exact[bad][:3]
    assert not wrong, "\n".join(map(str, wrong.items()))


def edges(dtype):
    """Every pair of zeros, poles, infinities, NaNs and numbers near the ends of the range or of the exponential's."""
    limits = np.finfo(dtype)
    steep = float(np.log(limits.max))
    sizes = [0, limits.smallest_subnormal * 64, limits.tiny, 1e-20, 0.5, 1, 2, 25, steep + 0.25, 1.5 * steep]
    sizes += [1e12, limits.max**0.5 * 2, limits.max * 0.875, np.inf]
    parts = [*sizes, *(-float(x) for x in sizes), np.nan]
    return np.array([complex(a, b) for a in parts for b in parts], dtype)


def wrong_parts(x, got, exact):
    """Each part by itself. C leaves a sign open only where a part of the argument is a NaN or an infinity."""
    limits, is_open = np.finfo(x.dtype), np.repeat(~np.isfinite(x), 2)
    got, exact = got.view(limits.dtype), exact.view(limits.dtype)
    floor = 4 * limits.smallest_subnormal
    wrong = ~np.isclose(abs(got), abs(exact), 32 * limits.eps, floor, equal_nan=True)
    is_open &= np.repeat(np.isnan(x) | np.isnan(exact.view(x.dtype)) | (np.isinf(x.real) & np.isinf(x.imag)), 2)
    return (wrong | ((np.signbit(got) != np.signbit(exact)) & ~np.isnan(exact) & ~is_open)).reshape(-1, 2).any(1)


@pytest.mark.parametrize("dtype", ["c8", "c16"])
def test_complex_at_the_edges(dtype):
    """It shares the kernel of `test_complex`."""
    x, wrong = edges(dtype), {}
    found = results(x, [name for name in NAMES if name not in ("ceil", "floor")])
    with np.errstate(all="ignore"):
        found["rcp"] = found["rcp"][0], np.reciprocal(x.astype(np.clongdouble)).astype(dtype)
    for name in found.keys() - {"sigmoid", "swish", "soft_plus", "mish", "soft_sign", "mul", "add"}:
        got, exact = found[name]
        # C's libraries disagree on acosh(0 + NaN i).
        is_settled = (name != "acosh") | (x.real != 0) | ~np.isnan(x.imag)
        if (bad := wrong_parts(x, got, exact) & is_settled).any():
            wrong[name] = bad.sum(), x[bad][:4], got[bad][:4], exact[bad][:4]
    assert not wrong, "\n".join(map(str, wrong.items()))
    ends = [np.flatnonzero(x == end)[0] for end in (-np.inf, np.inf)]
    for name, limits in (LIMITS | {"sigmoid": (0, 1), "soft_plus": (0, np.inf)}).items():
        assert found[name][0][ends].tolist() == list(limits), name
