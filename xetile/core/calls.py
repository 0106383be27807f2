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
    __slots__ = "compared", "copies", "differentiable", "written"

    def __init__(self) -> None:
        self.compared: list[tuple[Tensor, Tensor]] = []  # its plan depends on whether these start at one address
        self.copies: dict[Hashable, tuple[Tensor, PlainCopy]] = {}  # each with its original, by where that lies
        self.differentiable: list[Any] = []  # PyTorch's tensors that require a gradient
        self.written: list[Tensor] = []

    def finish_writes(self) -> list[Tensor]:
        """Writes back the copies that were written to, and gives the caller's arrays that have changed."""
        for original, copy in self.copies.values():
            if any(x.owner is copy.tensor.owner for x in self.written):
                copy.write_back()
                self.written.append(original)
        for x in self.written:
            x.device.was_written(x.device.source(x))
        return self.written


current_call: ContextVar[CallNotes | None] = ContextVar("current_call", default=None)


def note_write(tensor: Tensor) -> None:
    """Tells the call that its launches write to the caller's array."""
    notes = current_call.get()
    if notes is not None:
        notes.written.append(tensor)


def start_together(x: Tensor, y: Tensor) -> bool:
    """Whether two arrays start at one address. No signature tells that, so the call's program tests it again."""
    notes = current_call.get()
    if notes is not None:
        notes.compared.append((x, y))
    return x.pointer == y.pointer
