"""Standing in for dpnp's products. Its `@`, its methods and `linalg` look them up at each call, and so follow."""

import threading
from typing import Any, Self

import dpnp

from xetile.interop.products import STAND_INS

_lock = threading.RLock()
_active: set["Patch"] = set()
_originals: dict[str, Any] = {}


class Patch:
    """Made by `patch_dpnp`. dpnp has its own functions back once every patch is undone, in any order."""

    def __init__(self) -> None:
        with _lock:
            if not _active:
                _originals.update({name: getattr(dpnp, name) for name in STAND_INS})
                vars(dpnp).update(STAND_INS)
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
    """Routes dpnp's products, from `@` and `dot` to `einsum`, through xetile, until `.undo()` or a `with` ends."""
    return Patch()
