"""dpnp's products, with its signatures, on our kernels."""

import functools
from collections.abc import Callable
from typing import Any

import dpnp

from xetile.base import dtypes
from xetile.core.adoption import adopt
from xetile.core.public import planned
from xetile.core.tensor import is_array
from xetile.layout.views import TensorView
from xetile.linalg import execution
from xetile.linalg.matmul import Cores, Options, describe, matmul
from xetile.tensor.einsum.functions import einsum, tensordot

Function = Callable[..., Any]
_dpnp_dot, _dpnp_vdot, _dpnp_inner = dpnp.dot, dpnp.vdot, dpnp.inner  # They serve numbers, and call the others here.


def _matmul(x1: Any, x2: Any, /, out: Any = None, **options: Any) -> Any:
    """`xt.matmul`, but as in dpnp no `casting` forbids promotion: `dpnp.dot` passes "no" with operands of any types."""
    if options.get("casting") in ("no", "equiv") and options.get("dtype") is None:
        promoted = dtypes.promote(adopt(x1, "x1").dtype, adopt(x2, "x2").dtype)
        if out is None or adopt(out, "out").dtype == promoted:
            del options["casting"]
    return matmul(x1, x2, out, **options)


def _with_vectors(name: str, cores: Cores) -> Function:
    def product(x1: Any, x2: Any, /, out: Any = None, **options: Any) -> Any:
        return execution.product(describe(x1, x2, out, Options(**options), "", cores), out)

    product.__name__ = product.__qualname__ = name
    return planned(product)


def _for_dpnp(function: Function) -> Function:
    """It refuses other libraries' arrays, as dpnp does."""

    @functools.wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        sublists = function is einsum and args and not isinstance(args[0], str)
        operands = args[:2] if function is tensordot else args[:-1:2] if sublists else args
        named = (x for name, x in options.items() if name in ("a", "b", "out"))
        for x in (*operands, *named):
            x = x.buffer if isinstance(x, TensorView) else x
            if type(x) is not dpnp.ndarray and is_array(x) and not hasattr(x, "sycl_queue"):
                raise TypeError(
                    f"dpnp takes only its own arrays, not a {type(x).__name__}; use dpnp.asarray, or call xetile"
                )
        return function(*args, **options)

    return call


_CORES = {"vecdot": (1, 1), "matvec": (2, 1), "vecmat": (1, 2)}
_WITH_VECTORS = {name: _for_dpnp(_with_vectors(name, cores)) for name, cores in _CORES.items()}
_product, _vecdot = _for_dpnp(_matmul), _WITH_VECTORS["vecdot"]


def _are_vectors(a: Any, b: Any) -> bool:
    return getattr(a, "ndim", 0) == getattr(b, "ndim", 0) == 1


def _dot(a: Any, b: Any, out: Any = None) -> Any:
    if not _are_vectors(a, b):
        return _dpnp_dot(a, b, out)
    if getattr(out, "shape", ()) != ():
        raise ValueError(f"out has shape {out.shape}, but the result has shape (); pass an array of that shape")
    return _product(a, b) if out is None else _product(a, b, out, casting="no")


def _vdot(a: Any, b: Any) -> Any:
    if _are_vectors(a, b):
        return _vecdot(a, b)
    return _dpnp_vdot(a, b) if dpnp.isscalar(a) or dpnp.isscalar(b) else _vecdot(dpnp.ravel(a), dpnp.ravel(b))


def _inner(a: Any, b: Any) -> Any:
    return _product(a, b) if _are_vectors(a, b) else _dpnp_inner(a, b)


STAND_INS: dict[str, Function] = {
    "matmul": _product,
    "einsum": _for_dpnp(einsum),
    "tensordot": _for_dpnp(tensordot),
    **_WITH_VECTORS,
    "dot": _dot,
    "vdot": _vdot,
    "inner": _inner,
}
