"""From a caller's array to the `Tensor` that a call's kernels take, which may be that of a copy."""

from typing import Any

from xetile.base.arrays import as_it_lies, cause_of_marks
from xetile.core.calls import current_call
from xetile.core.device import check_not_recording
from xetile.core.program import check_not_planning
from xetile.core.tensor import Tensor, is_array


def _plain_copy(x: Tensor, argument: str) -> Tensor:
    """A public call makes one copy of an array, and writes it back if it must. Any other copy is read-only."""
    check_not_planning()
    check_not_recording(f"{argument} {cause_of_marks(x)}, so it is copied for the call", "pass a plain copy")
    notes = current_call.get()
    copies = {} if notes is None else notes.copies
    place = x.pointer, x.shape, x.strides, x.dtype, x.marks, x.writable
    if place not in copies:
        copies[place] = x, x.device.plain_copy(x, argument)
    tensor: Tensor = copies[place][1].tensor
    tensor.writable = x.writable and notes is not None
    return tensor


def check_is_argument(x: object) -> None:
    """A program could not follow an array that came in another way than by its call's signature."""
    if not isinstance(x, Tensor) and is_array(x):
        check_not_planning()


def adopt(x: Any, argument: str, marks: int = 0) -> Tensor:
    """The array's `Tensor`, or that of a copy if it has other marks than these. A `Tensor` stays as it is."""
    check_is_argument(x)
    tensor = as_it_lies(x, argument)
    return _plain_copy(tensor, argument) if tensor.marks & ~marks and tensor is not x else tensor


def adopt_factor(x: Any, argument: str, marks: int) -> Any:
    """For an operand whose product takes care of these marks. What is no array, such as a view, stays as it is."""
    if not is_array(x):
        return x
    tensor = adopt(x, argument, marks)
    return _plain_copy(tensor, argument) if tensor.marks and tensor.dtype.kind in "biu" else tensor  # Integers wrap.
