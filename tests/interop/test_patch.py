import dpnp
import numpy as np
import pytest
from support import bf16, random

import xetile as xt

ORIGINAL = dpnp.matmul
A = np.array([[1, 2], [3, 4]], "f4")


@pytest.fixture(autouse=True)
def restored():
    yield
    assert dpnp.matmul is ORIGINAL


@pytest.mark.parametrize(
    "product",
    [
        lambda a, b: dpnp.matmul(a, b, order="F"),
        lambda a, b: a @ b,
        lambda a, b: a.__imatmul__(b),
        lambda a, b: dpnp.dot(a, b),
        lambda a, b: dpnp.dot(a, b, out=dpnp.empty_like(a)),
        lambda a, b: dpnp.tensordot(a, b, axes=1),
        lambda a, b: dpnp.einsum("ij,jk", a, b),
        lambda a, b: dpnp.linalg.matmul(a, b),
    ],
)
@pytest.mark.parametrize("dtype", ["f4", "i1"])
def test_routes_and_stops_routing(launches, product, dtype):
    with xt.patch_dpnp():
        np.testing.assert_array_equal(product(dpnp.array(A), dpnp.array(A, dtype)).asnumpy(), A @ A, strict=True)
    assert launches()
    product(dpnp.array(A), dpnp.array(A))
    assert not launches()


VECTOR_PRODUCTS = {
    "dot": lambda xp, x, y: xp.dot(x[0, 0], y[0, 1]),
    "a method": lambda xp, x, y: x[0, 0].dot(y[0, :, 1]),
    "vdot": lambda xp, x, y: xp.vdot(x, y.transpose()),
    "inner": lambda xp, x, y: xp.inner(x[0, 0], y[0, 0]),
    "vecdot": lambda xp, x, y: xp.vecdot(x, y[0], axis=-2),
    "vecdot with axes": lambda xp, x, y: xp.vecdot(x, y, axes=[1, 2]),
    "matvec": lambda xp, x, y: xp.matvec(x, y[:, 0]),
    "matvec with axes": lambda xp, x, y: xp.matvec(x, y[:, 0], axes=[(2, 1), 1, 0]),
    "vecmat": lambda xp, x, y: xp.vecmat(x[0, 0], y, out=xp.zeros_like(y[:, 0])),
    "multi_dot": lambda xp, x, y: xp.linalg.multi_dot([x[0, 0], y[0], y[1], x[1, 1]]),
}


@pytest.mark.parametrize("name", VECTOR_PRODUCTS)
@pytest.mark.parametrize("dtype", ["c8", "i4"])
def test_products_of_vectors(launches, name, dtype):
    hosts = [random((2, 5, 5), dtype, seed) for seed in (0, 1)]
    with xt.patch_dpnp():
        got = VECTOR_PRODUCTS[name](dpnp, *map(dpnp.array, hosts))
    assert launches()
    np.testing.assert_allclose(
        got.asnumpy(), VECTOR_PRODUCTS[name](np, *hosts), rtol=1e-4 * (dtype == "c8"), strict=True
    )


def test_a_vector_with_itself_has_no_imaginary_part():
    x = dpnp.array(random(5000, "c8"))
    with xt.patch_dpnp():
        assert dpnp.vdot(x, x).imag == 0


def test_dot_still_refuses_an_out_of_another_type():
    with xt.patch_dpnp(), pytest.raises(TypeError, match="cannot cast"):
        dpnp.dot(dpnp.array(A), dpnp.array(A), out=dpnp.empty((2, 2), dtype="f8"))


def test_bfloat16_on_the_right():
    a, b = dpnp.array(A), xt.asarray(A, bf16)
    with xt.patch_dpnp():
        np.testing.assert_array_equal((a @ b).asnumpy(), A @ A, strict=True)
        a @= b
    np.testing.assert_array_equal(a.asnumpy(), A @ A)


def test_nests_and_survives_an_exception():
    with xt.patch_dpnp():
        with pytest.raises(ZeroDivisionError), xt.patch_dpnp():
            raise ZeroDivisionError
        assert dpnp.matmul is not ORIGINAL


def test_undone_in_any_order_and_only_once():
    first, second = xt.patch_dpnp(), xt.patch_dpnp()
    first.undo()
    first.undo()
    assert dpnp.matmul is not ORIGINAL
    second.undo()
