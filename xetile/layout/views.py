"""Views: a descriptor over a buffer, and how the buffer is accessed. A view never copies."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

import numpy as np

from xetile.base import arrays, dtypes
from xetile.base.checks import as_flag
from xetile.base.dtypes import DType
from xetile.hardware.cache_hints import is_legal
from xetile.hardware.enums import as_member, cache_hint, lsc_action
from xetile.layout.descriptors import (
    ViewDescriptor,
    as_descriptor,
    make_naive_tensor_descriptor,
    make_naive_tensor_descriptor_packed,
    transform_tensor_descriptor,
)
from xetile.layout.transforms import Transform, integers, make_pass_through_transform, make_right_pad_transform

_ATOMIC_TYPES = *dtypes.FLOATS, dtypes.int32, dtypes.uint32, dtypes.int64, dtypes.uint64


class address_space_enum(IntEnum):
    """Where a buffer is: anywhere, device memory, a work-group's local memory, or registers."""

    generic = 0
    global_ = 1
    lds = 2
    sgpr = 3
    vgpr = 4


class memory_operation_enum(IntEnum):
    """What a write through a view does to a valid element."""

    set = 0
    atomic_add = 1
    atomic_max = 2
    add = 3


@dataclass(frozen=True, eq=False)
class TensorView:
    """Made by `make_tensor_view` and its kin. Invalid elements read as zero and are not written."""

    buffer: Any
    descriptor: ViewDescriptor
    address_space: address_space_enum
    operation: memory_operation_enum
    coherence: tuple[cache_hint, cache_hint] | None

    def _split(self) -> tuple[tuple[Any, ...], tuple[Any]]:
        return (self.descriptor, self.operation, self.coherence), (self.buffer,)

    def _joined(self, parts: list[Any]) -> "TensorView":
        return TensorView(parts[0], self.descriptor, self.address_space, self.operation, self.coherence)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.descriptor.lengths

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> DType:
        dtype: DType = _described(self.buffer).dtype
        return dtype

    def __repr__(self) -> str:
        return f"TensorView(shape={self.shape}, dtype={self.dtype}, operation={self.operation.name})"


@dataclass(frozen=True)
class NullTensorView:
    """Stands for an operand that is left out. Loads give zeros and stores do nothing; neither touches memory."""

    def __bool__(self) -> bool:
        return False


_strided = functools.lru_cache(maxsize=256)(make_naive_tensor_descriptor)


def _is_pointer(buffer: Any) -> bool:
    return hasattr(buffer, "is_local")


def _described(buffer: Any) -> Any:
    """A device array as its `Tensor`. A pointer and a NumPy array describe themselves."""
    is_described = _is_pointer(buffer) or isinstance(buffer, np.ndarray)
    return buffer if is_described else arrays.adopt_in_place(buffer, "buffer")


def _own_descriptor(array: Any) -> ViewDescriptor:
    """Offsets count from the array's first element, so they may be negative."""
    if not all(shape := (array := _described(array)).shape):
        raise ValueError(f"buffer has shape {shape}, and a view cannot be empty; give it at least one element")
    size = array.itemsize if isinstance(array, np.ndarray) else 1
    return _strided(shape, tuple(stride // size for stride in array.strides))


def derived_view(array: Any, derive: Callable[..., ViewDescriptor], *arguments: Any) -> TensorView:
    """A view by `derive(the array's own descriptor, *arguments)`. Transforms stay inside, so it needs no check."""
    descriptor = derive(_own_descriptor(array), *arguments)
    return TensorView(array, descriptor, address_space_enum.generic, memory_operation_enum.set, None)


def _check_reach(buffer: Any, descriptor: ViewDescriptor) -> None:
    if _is_pointer(buffer):
        low, high = (0, buffer.count - 1) if buffer.count else descriptor._span
    else:
        low, high = _own_descriptor(buffer)._span
    first, last = descriptor._span
    if not low <= first <= last <= high:  # the span may be loose
        first, last = descriptor._map.reach
    if low <= first <= last <= high:
        return
    raise ValueError(
        f"the view reaches from element {first:,} to {last:,}, but buffer has only {low:,} to {high:,}; "
        "use a larger buffer, or smaller lengths or strides"
    )


def _space(buffer: Any, address_space: Any) -> address_space_enum:
    space = as_member(address_space_enum, address_space, "address_space")
    if space in (address_space_enum.sgpr, address_space_enum.vgpr):
        raise ValueError(f"address_space is {space.name}, but registers have no addresses here; index a tile instead")
    if space and (space == address_space_enum.lds) != (local := _is_pointer(buffer) and buffer.is_local):
        real = "lds" if local else "global"
        raise ValueError(f"address_space is {space.name.rstrip('_')}, but buffer is in {real} memory; use {real!r}")
    return space


def _coherence(pair: Any) -> tuple[cache_hint, cache_hint] | None:
    if pair is None:
        return None
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError(f"coherence is {pair!r}; use a pair of cache hints for L1 and L2, as ('streaming', 'cached')")
    l1, l2 = (as_member(cache_hint, hint, "coherence") for hint in pair)
    if not any(is_legal(action, l1, l2) for action in lsc_action):
        raise ValueError(f"coherence is ({l1.name}, {l2.name}), which no access takes; use a load's or a store's hints")
    return l1, l2


def make_tensor_view(
    buffer: Any,
    descriptor: ViewDescriptor | None = None,
    *,
    address_space: Any = "generic",
    operation: Any = "set",
    coherence: Any = None,
) -> TensorView:
    """A view of a contiguous array's memory or, inside a kernel, of a pointer's.

    Without `descriptor` it has the array's own shape and strides, whatever they are.
    """
    if not (_is_pointer(buffer) or hasattr(buffer, "nbytes")):
        raise TypeError(f"buffer is a {type(buffer).__name__}; use a device array, or a tile.Pointer inside a kernel")
    array = _described(buffer)
    if descriptor is None and not _is_pointer(buffer):
        descriptor = _own_descriptor(buffer)
    elif not (_is_pointer(buffer) or (array.flags.forc if isinstance(array, np.ndarray) else array.is_dense)):
        raise ValueError("buffer is not contiguous; pass the array that it was cut from, or transform a view of it")
    _check_reach(buffer, descriptor := as_descriptor(descriptor))
    operation = as_member(memory_operation_enum, operation, "operation")
    if operation.name.startswith("atomic") and array.dtype not in _ATOMIC_TYPES:
        raise TypeError(
            f"operation {operation.name} cannot update {array.dtype}; use floats, or 32- or 64-bit integers"
        )
    return TensorView(buffer, descriptor, _space(buffer, address_space), operation, _coherence(coherence))


def make_naive_tensor_view(
    buffer: Any,
    lengths: Sequence[int],
    strides: Sequence[int],
    vector_length: int = -1,
    vector_stride: int = -1,
    **access: Any,
) -> TensorView:
    """Strides count elements. `access` is `make_tensor_view`'s address_space, operation and coherence."""
    return make_tensor_view(
        buffer, make_naive_tensor_descriptor(lengths, strides, vector_length, vector_stride), **access
    )


def make_naive_tensor_view_packed(
    buffer: Any, lengths: Sequence[int], vector_length: int = -1, **access: Any
) -> TensorView:
    """Row-major, with no gaps."""
    return make_tensor_view(buffer, make_naive_tensor_descriptor_packed(lengths, vector_length), **access)


def _as_view(view: Any) -> TensorView:
    if not isinstance(view, TensorView):
        raise TypeError(f"view is a {type(view).__name__}; make one with make_tensor_view(array)")
    return view


def transform_tensor_view(
    view: TensorView,
    transforms: Sequence[Transform],
    lower_ids: Sequence[Sequence[int]],
    upper_ids: Sequence[Sequence[int]],
) -> TensorView:
    """Transform t consumes the old dimensions `lower_ids[t]`, and gives the new dimensions `upper_ids[t]`."""
    descriptor = transform_tensor_descriptor(_as_view(view).descriptor, transforms, lower_ids, upper_ids)
    _check_reach(view.buffer, descriptor)
    return replace(view, descriptor=descriptor)


def pad_tensor_view(view: TensorView, tile_lengths: Sequence[int], do_pads: Sequence[bool]) -> TensorView:
    """Pads each flagged dimension on the right, to a multiple of its tile length."""
    lengths, tiles = _as_view(view).shape, integers(tile_lengths, "tile_lengths")
    for argument, given in ("tile_lengths", tiles), ("do_pads", do_pads):
        if not isinstance(given, list | tuple) or len(given) != len(lengths):
            raise ValueError(f"{argument} is {given!r}; give one item for each of the view's {len(lengths)} dimensions")
    transforms = [
        make_right_pad_transform(length, -length % tile)
        if as_flag(flagged, "an item of do_pads")
        else make_pass_through_transform(length)
        for length, tile, flagged in zip(lengths, tiles, do_pads, strict=True)
    ]
    ids = [[number] for number in range(len(lengths))]
    return transform_tensor_view(view, transforms, ids, ids)
