"""The kernel that is being compiled."""

import inspect
import re
import traceback
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING

from xetile.core import Backend

if TYPE_CHECKING:
    from xetile.compiler.emitter import Emitter

active: ContextVar["Emitter"] = ContextVar("emitter")


class DoublesNeededError(Exception):
    """Starts a user's kernel's staging again, with float64 as its default type."""


def emitter() -> "Emitter":
    try:
        return active.get()
    except LookupError:
        raise RuntimeError(
            "tile operations work only inside a kernel; launch the function instead of calling it"
        ) from None


def target() -> Backend:
    """The target that the kernel is being lowered for: a constant."""
    return emitter().target


_PACKAGE = str(Path(__file__).parents[1])


def source_line() -> str:
    """The user's innermost line in the kernel or, in one of xetile's own, its innermost outside the lowering."""
    if own := emitter().line:
        return own
    for frame, line in traceback.walk_stack(inspect.currentframe()):
        file = frame.f_code.co_filename
        if frame.f_globals.get("__name__") == "xetile.compiler.module":
            break
        if not file.startswith((_PACKAGE, "<")):
            return f'File "{file}", line {line}'
        if not own and not re.search(r"/(compiler|tile)/|/(emitter|memory|panels)\.py|^<", file.removeprefix(_PACKAGE)):
            own = f'File "{file}", line {line}'
    return own
