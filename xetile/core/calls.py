"""What one public call notes about its arrays, for the runtime to act on when the call ends."""

from collections.abc import Callable, Hashable
from contextvars import ContextVar
from typing import Any, NamedTuple

from xetile.core.tensor import Tensor


class PlainCopy(NamedTuple):
    """It stands for an array that a kernel cannot take as it lies."""

    tensor: Tensor
    write_back: Callable[[], object]


class CallNotes:
    __slots__ = "copies", "differentiable", "written"

    def __init__(self) -> None:
        self.copies: dict[Hashable, tuple[Tensor, PlainCopy]] = {}  # each with its original, by where that lies
        self.differentiable: list[Any] = []  # PyTorch's tensors that require a gradient
        self.written: list[Tensor] = []


current_call: ContextVar[CallNotes | None] = ContextVar("current_call", default=None)


def note_write(tensor: Tensor) -> None:
    """Tells the call that its launches write to the caller's array."""
    notes = current_call.get()
    if notes is not None:
        notes.written.append(tensor)
