"""A mistake in a user's kernel, told at the user's line."""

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
    theirs = [frame for frame in frames if frame[0] == code.co_filename or not frame[0].startswith(_LIBRARIES)]
    return list(dict.fromkeys(theirs))[-_MOST_FRAMES:] or [(code.co_filename, code.co_firstlineno)]


def explained(kernel: Callable[..., Any], error: Exception) -> KernelError:
    cause = error.msg if isinstance(error, SyntaxError) else str(error) or type(error).__name__
    if isinstance(error, NameError):
        cause += "; a variable that is set in only one arm of a run-time `if`, or only in a loop, ends with it"
    if isinstance(error, RecursionError):
        cause = "an expression or a recursion is too deep to compile; use a run-time loop"
    if "does not dominate" in cause:
        cause = "a value has left its run-time loop or `if` inside some object; pass it on in a variable, list or tuple"
    lines = (
        f'  File "{file}", line {line}\n    {linecache.getline(file, line).strip()}'.rstrip()
        for file, line in _places(kernel, error)
    )
    return KernelError("\n".join([f"kernel {kernel.__name__}: {cause}", *lines]))
