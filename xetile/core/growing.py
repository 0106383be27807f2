"""Arrays that gain rows from call to call, as a cache does, and for which one program serves many lengths.

Such an array is planned with a typical number of rows and typical strides for its batch. Its kernels get the real ones
with each call, as they get variables.
"""

import math

from xetile.core.program import IntVariable, Program, Slot
from xetile.core.tensor import Spec, Tensor
from xetile.core.views import ALIGNMENT

_DIGITS, _DROPPED = 4, 6  # binary digits that the lengths of one program share, and the fewest that they do not
_FEWEST, _MOST = 2, 1 << 24  # rows. Beyond those, some targets need other kernels.


def rounded_rows(rows: int) -> int:
    """All that a choice of tiles or of parts may depend on."""
    dropped = max(rows.bit_length() - _DIGITS, _DROPPED)
    return rows >> dropped << dropped


def can_grow(x: Spec) -> bool:
    return _FEWEST <= x.shape[-2] < _MOST and x.strides[-1] == 1 < x.shape[-1] and min(x.strides[:-1]) > 1


def make_typical(x: Spec, numbers: list[float]) -> None:
    """It is no better aligned than it was, and its rows pair up only if they did. The real sizes join the `numbers`."""
    variables = []
    for size in x.shape[-2], *x.strides[:-2]:
        variables.append(variable := IntVariable(size))
        variable.index = len(numbers)
        numbers.append(size)
    x.owner.sizes = tuple(variables)
    x.shape = *x.shape[:-2], rounded_rows(x.shape[-2]) + 3 - (x.itemsize == 2 and x.shape[-2] % 2 == 0), x.shape[-1]
    x.strides = *(math.gcd(stride, ALIGNMENT) for stride in x.strides[:-2]), *x.strides[-2:]


def sizes_of(x: Tensor) -> tuple[IntVariable, ...]:
    """The rows and the batch's strides of a whole array that has been made typical; of any other, none."""
    slot = x.owner
    return slot.sizes if type(slot) is Slot and x.pointer == slot.pointer and x.ndim == len(slot.sizes) + 1 else ()


def is_general(program: Program) -> bool:
    """Whether every launch that takes such an array takes it whole, and with its real sizes."""

    def is_told(x: Tensor, values: list[object]) -> bool:
        whole = program.arguments[x.owner.index]
        is_whole = x.view("") == whole.view("") and x.pointer == whole.pointer
        return is_whole and any(value is x.owner.sizes[0] for value in values)

    return not (program.written or program.checks) and all(
        is_told(x, list(step.values.values()))
        for step in program.steps
        for x in step.tensors()
        if type(x.owner) is Slot and x.owner.sizes
    )
