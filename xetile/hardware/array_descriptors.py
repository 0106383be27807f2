"""Tensor descriptors of arrays, which a kernel can load from and store to."""

import copy
from typing import Any, cast

from xetile.base.arrays import adopt_in_place
from xetile.base.dtypes import DType
from xetile.hardware.enums import mem_space
from xetile.hardware.limits import broken_block_rule
from xetile.hardware.surfaces import SURFACE_RULES, Surface
from xetile.hardware.tdescriptor import (
    DecodedTDescriptor,
    TDescriptor,
    as_descriptor,
    block_word,
    get_tdesc,
    is_run_time,
    live_kind,
)


class ArrayDescriptor(TDescriptor):
    """`origin` is the address that `array` had when the words were filled."""

    __slots__ = "array", "origin"

    def __init__(self, words: Any, array: Any, origin: int) -> None:
        super().__init__(words)
        self.array, self.origin = array, origin

    def __copy__(self) -> Any:
        live = as_descriptor(self)
        return ArrayDescriptor(self.words, self.array, self.origin) if live is self else copy.copy(live)

    def decode(self, space: mem_space | str = mem_space.global_) -> DecodedTDescriptor:
        return super().decode(space) if (live := as_descriptor(self)) is self else live.decode()


def verdicts(d: DecodedTDescriptor, size: int) -> dict[str, Any]:
    """Whether each rule of a surface holds. They are the same on every target, so that a kernel is right for all."""
    surface = Surface(d.base, d.width, d.height, d.pitch, d.offset_x * size)
    whole = {"the width must be whole elements": d.width % size == 0}
    return {rule.name: rule.holds(surface) for rule in SURFACE_RULES} | whole


def check_rules(d: DecodedTDescriptor, dtype: DType, argument: str) -> None:
    broken = (name for name, holds in verdicts(d, dtype.itemsize).items() if not holds)
    if rule := next(broken, None) or broken_block_rule(d, dtype.itemsize, storing=False):
        raise ValueError(
            f"{argument} breaks a rule of 2D block messages: {rule}. It has {d}; use a smaller block, an array from "
            "xt.empty with rows of a multiple of 64 bytes, or tile.load(array, row, col, shape), which has no rules"
        )


def tdesc_of(array: Any, block_width: int, block_height: int, *, array_len: int = 1) -> TDescriptor:
    """The descriptor of a matrix with contiguous rows, at offset (0, 0). It keeps the array alive, as `.array`.

    A kernel takes it as an argument. In a kernel, `array` is one of the kernel's own matrices.
    """
    if is_run_time(getattr(array, "base", None)):
        return cast(TDescriptor, live_kind().of_matrix(array, block_word(block_width, block_height, array_len)))
    x = adopt_in_place(array, "array")
    if x.ndim not in (1, 2) or not x.size:
        raise ValueError(f"array has shape {x.shape}; pass a matrix or a vector that is not empty")
    if x.dtype.kind not in "iufV":
        raise TypeError(f"array is {x.dtype}, which no block message moves; pass integers or floats")
    (rows, cols), (pitch, step) = (1, *x.shape)[-2:], (0, *x.strides)[-2:]
    if step != 1 or (rows > 1 and pitch < cols):
        raise ValueError(f"array has strides {x.strides}, but its rows must be contiguous and in order; pass a copy")
    block: dict[str, Any] = {"block_width": block_width, "block_height": block_height, "array_len": array_len}
    desc = get_tdesc(x.itemsize, x.pointer, cols, rows, pitch if rows > 1 else cols + -cols % 16, **block)
    check_rules(desc.decode(), x.dtype, "array")
    return ArrayDescriptor(desc.words, array, x.pointer)
