"""Standing in for dpnp's products. Its `@`, `@=` and `dot` look `matmul` up at each call, and so follow."""

import functools
import threading
from collections.abc import Callable
from typing import Any, Self

import dpnp

from xetile.base import dtypes
from xetile.core.adoption import adopt
from xetile.core.tensor import is_array
from xetile.layout.views import TensorView
from xetile.linalg.matmul import matmul
from xetile.tensor.einsum.functions import einsum, tensordot

_lock = threading.RLock()
_active: set["Patch"] = set()
_originals: dict[str, Any] = {}


def _matmul(x1: Any, x2: Any, /, out: Any = None, **options: Any) -> Any:
    """`xt.matmul`, but as in dpnp no `casting` forbids promotion: `dpnp.dot` passes "no" with operands of any types."""
    if options.get("casting") in ("no", "equiv") and options.get("dtype") is None:
        promoted = dtypes.promote(adopt(x1, "x1").dtype, adopt(x2, "x2").dtype)
        if out is None or adopt(out, "out").dtype == promoted:
            options["casting"] = "safe"
    return matmul(x1, x2, out, **options)


def _for_dpnp(function: Callable[..., Any]) -> Callable[..., Any]:
    """It refuses other libraries' arrays, as dpnp does."""

    @functools.wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        sublists = function is einsum and args and not isinstance(args[0], str)
        operands = args[:2] if function is tensordot else args[:-1:2] if sublists else args
        named = (x for name, x in options.items() if name in ("a", "b", "out"))
        for x in (*operands, *named):
            x = x.buffer if isinstance(x, TensorView) else x
            if is_array(x) and not hasattr(x, "sycl_queue"):
                raise TypeError(
                    f"dpnp takes only its own arrays, not a {type(x).__name__}; use dpnp.asarray, or call xetile"
                )
        return function(*args, **options)

    return call


_STAND_INS = {"matmul": _for_dpnp(_matmul), "einsum": _for_dpnp(einsum), "tensordot": _for_dpnp(tensordot)}


class Patch:
    """Made by `patch_dpnp`. dpnp has its own functions back once every patch is undone, in any order."""

    def __init__(self) -> None:
        with _lock:
            if not _active:
                _originals.update({name: getattr(dpnp, name) for name in _STAND_INS})
                vars(dpnp).update(_STAND_INS)
            _active.add(self)

    def undo(self) -> None:
        with _lock:
            if _active == {self}:
                vars(dpnp).update(_originals)
            _active.discard(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def patch_dpnp() -> Patch:
    """Routes dpnp's `matmul`, `@`, `einsum` and `tensordot` through xetile, until `.undo()` or a `with` ends."""
    return Patch()
