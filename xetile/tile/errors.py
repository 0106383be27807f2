"""A mistake in a user's kernel, told at the user's line."""

import itertools
import linecache
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

_LIBRARIES = (
    str(Path(__file__).parents[1]),
    str(Path(np.__file__).parents[1]),
    str(Path(traceback.__file__).parent),
    "<",
)
_MOST_FRAMES = 3


class KernelError(TypeError, ValueError):
    """A kernel cannot be compiled. Nothing has been launched."""


def _places(kernel: Callable[..., Any], error: Exception) -> list[tuple[str, int]]:
    """The user's lines that led to the error, outermost first."""
    code = kernel.__code__
    frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        frames.append((error.filename, error.lineno))

    def theirs(places: list[tuple[str, int]]) -> list[tuple[str, int]]:
        return [place for place in places if place[0] == code.co_filename or not place[0].startswith(_LIBRARIES)]

    found = theirs(frames) or theirs(vars(error).get("statements", []))[-1:]
    return list(dict.fromkeys(found))[-_MOST_FRAMES:] or [(code.co_filename, code.co_firstlineno)]


def _is_our_fault(error: Exception) -> bool:
    """A user's mistake is refused with a reason. It does not make a target or LLVM stumble."""
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
    ours = itertools.takewhile(lambda file: file.startswith(_LIBRARIES), reversed(files))  # below the user's last line
    inside = any(Path(file).match(pattern) for file in ours for pattern in ("xetile/targets/*/*.py", "llvmlite/*/*.py"))
    refusals = TypeError, ValueError, SyntaxError, RecursionError, OSError, MemoryError
    return inside and not isinstance(error, refusals)


def explained(kernel: Callable[..., Any], error: Exception) -> KernelError:
    if _is_our_fault(error):
        return KernelError(
            f"kernel {kernel.__name__}: xetile's compiler has failed, by a fault of its own; please report this as a "
            f"bug, with the kernel and this message\n  {type(error).__name__}: {str(error)[:500]}"
        )
    cause = error.msg if isinstance(error, SyntaxError) else str(error) or type(error).__name__
    if isinstance(error, NameError):
        cause += "; a variable that is set in only one arm of a run-time `if`, or only in a loop, ends with it"
    if isinstance(error, RecursionError):
        cause = "an expression or a recursion is too deep to compile; use a run-time loop"
    lines = (
        f'  File "{file}", line {line}\n    {linecache.getline(file, line).strip()}'.rstrip()
        for file, line in _places(kernel, error)
    )
    return KernelError("\n".join([f"kernel {kernel.__name__}: {cause}", *lines]))
