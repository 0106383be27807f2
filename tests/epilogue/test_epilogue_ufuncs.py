"""NumPy's element-wise functions in `ep.apply`, and the epilogues of complex products."""

import numpy as np
import pytest
from epilogue_oracle import dropped, on_device, small
from support import Guarded, epsilon, random, wide

import xetile as xt
from xetile import epilogue as ep
from xetile import tile

SLOW = pytest.mark.slow
UFUNCS = {x.__name__: x for x in vars(np).values() if isinstance(x, np.ufunc) and x.signature is None}
REAL = {name: x for name, x in UFUNCS.items() if any(kinds.startswith("d") for kinds in x.types)}
EXACT = {"fmod", "remainder", "nextafter", "spacing", "ldexp", "frexp", "modf", "trunc", "sign", "rint", "copysign"}
SPECIAL = [0.0, 0.1, 0.5, 1.0, 2.5, 3.0, 1000.0, 127.9, 1e-20, 1e30, np.inf, np.nan]


def results(ufunc, x, y):
    """As a list. `ldexp` takes whole numbers."""
    if ufunc is np.ldexp:
        y = np.rint(np.clip(np.where(np.isnan(y), 0, y), -50, 50))
        y = y.astype(int) if isinstance(y, np.ndarray) else y
    found = ufunc(*(x, y)[: ufunc.nin])
    return list(found) if ufunc.nout > 1 else [found]


@tile.kernel
def each_operation(x, y, out, operations):
    col = tile.group_id() * 16
    for row, operation in enumerate(operations):
        tile.store(out, row, col, operation(tile.load(x, 0, col, (1, 16)), 0, col))


def applied_to(x, y, outputs):
    """One kernel serves all the functions, as one product for each would take minutes to build."""
    x, y, out = *on_device(x, y), xt.zeros((len(outputs), len(x)), x.dtype)
    operations = [ep.apply(lambda p, q, f=ufunc, at=at: results(f, p, q)[at], y) for ufunc, at in outputs]
    each_operation[tile.cdiv(x.shape[0], 16)](x, y, out, operations)
    return out


OUTPUTS = [(ufunc, at) for ufunc in REAL.values() for at in range(ufunc.nout)]


@pytest.mark.parametrize(
    ("target", "dtype"),
    [("cpu", "f4"), *(pytest.param(*x, marks=SLOW) for x in [("cpu", "f8"), ("dg2", "f4")])],
)
@np.errstate(all="ignore")
def test_every_real_ufunc(emulate, target, dtype):
    emulate(target)
    special, drawn = [*SPECIAL, *np.negative(SPECIAL)], random((2, 3, 200), "f8") * [[1e-3], [1], [30]]
    x, y = np.hstack([np.reshape(np.meshgrid(special, special), (2, -1)), drawn.reshape(2, -1)]).astype(dtype)
    for (ufunc, at), got in zip(OUTPUTS, xt.asnumpy(applied_to(x, y, OUTPUTS)), strict=True):
        name = ufunc.__name__
        wanted = results(ufunc, *((x, y) if name in ("nextafter", "spacing") else (wide(x), wide(y))))[at].astype(dtype)
        ulps = 0 if name in EXACT else 32 if "power" in name else 6
        cancelled = np.abs(np.nan_to_num(np.maximum(x, y), posinf=0, neginf=0)) * name.startswith("logaddexp")
        near = np.abs(got - wanted) <= ulps * (epsilon(dtype) * (np.abs(wanted) + cancelled) + np.finfo(dtype).tiny)
        right = (near & np.isfinite(wanted)) | (got == wanted) | (np.isnan(got) & np.isnan(wanted))
        assert right.all(), (name, x[~right][:4], y[~right][:4], got[~right][:4], wanted[~right][:4])


@SLOW
@pytest.mark.sycl
def test_every_real_ufunc_compiles_for_sm_90():
    with xt.compiling_for("sm_90") as kernels:
        applied_to(np.ones(16, "f4"), np.ones(16, "f4"), OUTPUTS)
    assert kernels[-1].name == "each_operation" and b".extern .func" not in kernels[-1].code


def test_functions_and_operators_in_a_product():
    def function(x):
        rounded = np.round(x, 1) + round(x) + np.clip(x, None, 0.25) + np.clip(x, min=0) + x // 0.375 + x % 0.375
        return np.cos(x) + np.log1p(abs(x)) + rounded + ((x > 0) ^ (x > 0.5))

    a, b = small((9, 16)), small((16, 11), seed=1)
    got = xt.asnumpy(xt.gemm(*on_device(a, b), epilogue=ep.apply(function)))
    np.testing.assert_allclose(got, np.vectorize(function)(wide(a) @ wide(b)), atol=2e-6)


def operands(dtype):
    a, b = (small(shape, seed=seed) + 1j * small(shape, seed=seed + 1) for shape, seed in [((9, 16), 0), ((16, 11), 2)])
    return a.astype(dtype), b.astype(dtype)


@pytest.mark.parametrize(
    ("target", "dtype", "layout"),
    [("cpu", "c8", "C"), *(pytest.param(*x, marks=SLOW) for x in [("cpu", "c16", "F"), ("dg2", "c8", "s")])],
)
def test_the_operations_on_a_complex_product(emulate, target, dtype, layout):
    emulate(target)
    a, b = operands(dtype)
    column, row, other, mask = random(11, dtype), random(9, "f4", 1), random((9, 11), dtype, 2) / 4, random(11, "?")
    out, mask_out = Guarded(other, layout), Guarded(np.full((9, 11), 7, "u1"), layout)
    u, v, w, m = on_device(column, row, other, mask)
    chain = [ep.scale(0.5 - 0.25j, u), ep.scale(v, 1.5, by="row"), ep.multiply(w), ep.bias(0.1j), ep.scale(0.1)]
    chain += [ep.tanh(), ep.sigmoid(), ep.gated_silu(w), ep.dropout(0.5, mask=m), ep.residual(2)]
    chain += [ep.apply(lambda z, r: np.exp(1j * z.conj()) / (z + r * r) if abs(z) > 2 else z.imag, v[:, None])]
    xt.gemm(*on_device(a, b), epilogue=[*chain, ep.dropout(0.25, seed=5, mask_out=mask_out.array)], out=out.array)

    z = (((wide(a) @ wide(b)) * (0.5 - 0.25j) + column) * wide(row)[:, None] + 1.5) * other + 0.1j
    z = 1 / (1 + np.exp(-np.tanh(z * 0.1)))
    z = np.where(mask, 0, 2 * z / (1 + np.exp(-z)) * other) + 2
    z = np.where(abs(z) > 2, np.exp(1j * z.conj()) / (z + wide(row)[:, None] ** 2), z.imag)
    np.testing.assert_array_equal(mask_out.read(), dropped((9, 11), 0.25, 5))
    np.testing.assert_allclose(out.read(), np.where(mask_out.read(), 0, z / 0.75), rtol=0, atol=16 * epsilon(dtype))


def test_a_new_number_in_a_complex_epilogue():
    a, b = operands("c8")
    for factor in 2, 3.5, 1j, 2 - 1j, 2:
        got = xt.asnumpy(xt.gemm(*on_device(a, b), epilogue=ep.scale(factor)))
        np.testing.assert_array_equal(got, a @ b * factor)
    with pytest.raises(TypeError, match=r"greater takes real numbers.*x.real"):
        xt.gemm(*on_device(a, b), epilogue=ep.apply(lambda z: z if z > 0 else 0))


@SLOW
def test_every_complex_ufunc_but_those_that_order():
    ordering = {"maximum", "minimum", "fmax", "fmin", "less", "less_equal", "greater", "greater_equal"}
    ufuncs = [x for name, x in UFUNCS.items() if name not in ordering and any(y.startswith("D") for y in x.types)]
    z, w = random((2, len(ufuncs) + 3, 1, 8), "c16")
    functions = [lambda p, q, f=f: f(*(p, q)[: f.nin]) for f in ufuncs]
    functions += [lambda p, q: np.angle(p), lambda p, q: 2 / p + 2**q, lambda p, q: np.where(p, q.real, 1j)]

    def chosen(p, q, which):
        found = 0
        for at, function in enumerate(functions):
            found = np.where(which == at, function(p, q), found)
        return found

    which = np.arange(len(functions)).reshape(-1, 1, 1)
    got = xt.gemm(*on_device(np.ones((1, 1), "c16"), z), epilogue=ep.apply(chosen, *on_device(w, which)))
    np.testing.assert_allclose(xt.asnumpy(got), chosen(z, w, which), rtol=1e-14)


@SLOW
@pytest.mark.parametrize("ufunc", [np.divide, np.sign, np.power])
def test_complex_ufuncs_at_zeros_infinities_and_the_end_of_the_range(ufunc):
    parts = [0, 2] if ufunc is np.power else [0, 2, 3e38, np.inf]
    parts = [*parts, *(-float(x) for x in parts)] + [np.nan] * (ufunc is not np.power)
    z = np.array([complex(a, b) for a in parts for b in parts], "c8")
    w, ones = z[:, None], np.ones((len(z), 1), "c8")
    step = ep.apply(lambda _, p, q: ufunc(*(p, q)[: ufunc.nin]), *on_device(z, w))
    got = xt.asnumpy(xt.gemm(*on_device(ones, ones.T), epilogue=step))
    with np.errstate(all="ignore"):
        exact = np.broadcast_to(ufunc(*(wide(z), wide(w))[: ufunc.nin]), got.shape).astype("c8", "C")
    known = np.isfinite(exact)
    np.testing.assert_allclose(got[known], exact[known], 2e-6, 1e-44)
    np.testing.assert_array_equal(*(np.where(np.isfinite(x), 0, x) for x in (got.view("f4"), exact.view("f4"))))


@SLOW
@pytest.mark.parametrize(("dtype", "function"), [("f4", np.exp2), ("c8", np.arctanh)])
def test_a_long_chain_of_long_functions(dtype, function):
    def chain(x):
        for _ in range(12):
            x = function(-x / 2)
        return x

    x = operands("c8")[1]
    x = x if dtype == "c8" else x.real.copy()
    got = xt.gemm(*on_device(np.eye(16, dtype=dtype), x), epilogue=ep.apply(chain))
    np.testing.assert_allclose(xt.asnumpy(got), chain(wide(x)), rtol=1e-5)
