"""Undoing what an import of numba-dpex's modules leaves in the process."""

import contextlib
import sys
from collections.abc import Iterator
from types import ModuleType


def take_modules() -> dict[str, ModuleType]:
    """numba-dpex's, out of `sys.modules`."""
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "numba_dpex"}


@contextlib.contextmanager
def keeping_warnings() -> Iterator[None]:
    """numba-dpex silences numba's warnings about speed, for the whole process."""
    from numba.core import config

    before = config.DISABLE_PERFORMANCE_WARNINGS
    try:
        yield
    finally:
        config.DISABLE_PERFORMANCE_WARNINGS = before
