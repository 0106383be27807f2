"""The product of a matrix and its own transpose takes one triangle, and is exactly symmetric or Hermitian."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Guarded, assert_product, bf16, random

import xetile as xt
from xetile.core import Workload
from xetile.linalg import problem
from xetile.tuning.config import Config

SLOW = pytest.mark.slow


@pytest.fixture
def halved(monkeypatch):
    """Small products take a triangle too."""
    monkeypatch.setattr(problem, "_SHORTEST_HALVED", 1)
    monkeypatch.setattr(problem, "_LEAST_HALVED", 1)


def check(shape, dtype, layouts="CC", is_outer=True):
    host = random(shape, dtype)
    x, left = Guarded(host, layouts[0]).array, host if is_outer else host.mT
    turned = x.transpose(*range(x.ndim - 2), -1, -2)
    out = Guarded(random((*left.shape[:-1], left.shape[-2]), "i4" if dtype == "i1" else dtype), layouts[1])
    xt.gemm(*((x, turned) if is_outer else (turned, x)), out=out.array)
    assert_product(got := out.read(), left, left.mT)
    np.testing.assert_array_equal(got, got.mT)


@pytest.mark.usefixtures("halved")
@pytest.mark.parametrize(
    ("target", "shape", "dtype", "layouts", "is_outer"),
    [
        ("cpu", (700, 450), "f4", "CC", True),
        ("cpu", (9000, 70), "f8", "CF", False),
        ("cpu", (2, 3, 101, 77), "c8", "CC", True),
        pytest.param("cpu", (300, 523), "c16", "FF", False, marks=SLOW),
        pytest.param("cpu", (1100, 200), bf16, "Cs", True, marks=SLOW),
        pytest.param("cpu", (130, 600), "i1", "CC", False, marks=SLOW),
        pytest.param("pvc", (200, 64), bf16, "CC", True, marks=SLOW),
        pytest.param("dg2", (40, 70), "c8", "CF", False, marks=SLOW),
    ],
    ids=str,
)
def test_one_triangle_gives_the_whole(emulate, launches, target, shape, dtype, layouts, is_outer):
    emulate(target)
    check(shape, dtype, layouts, is_outer)
    assert launches() >= 2


@settings(max_examples=15)
@given(rows=st.integers(2, 400), cols=st.integers(1, 3000), is_outer=st.booleans())
def test_any_size_is_exactly_symmetric(rows, cols, is_outer):
    check((rows, cols) if is_outer else (cols, rows), "f4", is_outer=is_outer)


def test_another_matrix_of_the_same_geometry_is_no_gram_matrix():
    hosts = random((2, 300, 300), "f4")
    x, y = (xt.asarray(z) for z in hosts)
    for first, second in (0, 0), (0, 1), (1, 1), (1, 0):
        got = xt.matmul((x, y)[first], (x, y)[second].T)
        assert_product(xt.asnumpy(got), hosts[first], hosts[second].T)
    assert "mirror" in str(xt.gemm.program(x, x.T)) and "mirror" not in str(xt.gemm.program(x, y.T))


def test_what_spoils_the_symmetry_gets_the_whole_product():
    host, c = random((300, 300), "f4"), random((300, 300), "f4", 1)
    x = xt.asarray(host)
    np.testing.assert_allclose(xt.asnumpy(xt.gemm(x, x.T, xt.asarray(c))), host @ host.T + c, atol=1e-3)
    xt.gemm(x, x.T, alpha=-2, out=x)
    np.testing.assert_allclose(xt.asnumpy(x), -2 * host @ host.T, atol=1e-3)


@pytest.mark.parametrize("alpha", [0.5, 1j])
def test_a_conjugate_gives_a_hermitian_matrix(alpha):
    torch = pytest.importorskip("torch")
    host = random((90, 70), "c8")
    x = torch.from_numpy(host).to("cpu" if xt.tile.target_of(xt.empty(1)).is_cpu else "cuda")
    got = xt.gemm(x.mH, x, alpha=alpha).cpu().numpy()
    np.testing.assert_allclose(got, alpha * host.conj().T @ host, atol=1e-3)
    assert alpha == 1j or (got == got.conj().T).all()


@settings(max_examples=300)
@given(st.integers(1, 500), st.integers(1, 70), st.integers(1, 70), st.integers(1, 2))
def test_the_folded_grid_has_room_for_every_block(size, height, width, slope):
    work = Workload(1, size, size * slope, 1, (None, None), None, (), triangle=slope)
    rows, cols = Config("", False, (height, width), 1, (1, 1), "fpu", 0).blocks(work)
    lengths = [-(-min(top + height, size) * slope // width) for top in range(0, size, height)]
    pairs = [sum(lengths[j] for j in {i, len(lengths) - 1 - i}) for i in range(len(lengths))]
    assert 2 * rows - len(lengths) in (0, 1) and max(pairs) <= cols <= max(pairs) + height * slope // width + 2
