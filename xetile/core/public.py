"""What surrounds every public operation: copies that go back to the caller's arrays, and PyTorch's autograd."""

import functools
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from xetile.core import links
from xetile.core.calls import CallNotes, current_call
from xetile.core.tensor import Tensor
from xetile.core.torch_state import is_followed

_P = ParamSpec("_P")
_T = TypeVar("_T")


def _finish_writes(notes: CallNotes) -> list[Tensor]:
    """Writes the copies back that were written to, and gives the caller's arrays that have changed."""
    changed = notes.written
    for original, copy in notes.copies.values():
        if any(x.owner is copy.tensor.owner for x in changed):
            copy.write_back()
            changed.append(original)
    for x in changed:
        x.device.was_written(x)
    return changed


def without_writes(function: Callable[_P, _T], /, *args: _P.args, **options: _P.kwargs) -> _T:
    """Calls a function that checks a call's arguments and launches nothing."""
    outer = current_call.get()
    try:
        current_call.set(CallNotes())
        return function(*args, **options)
    finally:
        current_call.set(outer)


def _run(function: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    notes = CallNotes()
    try:
        current_call.set(notes)
        result = function(*args, **options)
    finally:
        current_call.set(None)
    changed = _finish_writes(notes) if notes.written else []
    if notes.differentiable:
        written = [x.device.source(x) for x in changed]
        return links.without_gradient(function.__name__, result, written, notes.differentiable)
    return result


def public_operation(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Marks a public operation. Where PyTorch follows a call, it becomes one of our operators.

    If there is none for these arguments, its results raise when they are asked for a gradient, and a transform or a
    tracer that would miss the call is refused.
    """

    @functools.wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch is not None and torch.compiler.is_dynamo_compiling():
            result = links.as_operator(function.__name__, args, options)
            return torch.compiler.disable(call)(*args, **options) if result is None else result
        if current_call.get() is not None:
            return function(*args, **options)
        if torch is not None and is_followed(torch, (*args, *options.values()) if options else args):
            result = links.as_operator(function.__name__, args, options)
            if result is not None:
                return result
        return _run(function, args, options)

    return call
