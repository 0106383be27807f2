"""Descriptors: a view's lengths and its chain of transforms, without a buffer."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from xetile.base.checks import in_range
from xetile.layout.expressions import Sum, as_sum, axes
from xetile.layout.maps import Check, IndexMap, dot, nests, packed_strides
from xetile.layout.transforms import LARGEST, UNKNOWN, Promise, Transform, as_index, integers

Locate = Callable[[Sequence[Sum]], tuple[Any, list[Check]]]  # from an index to its offset and its checks


@dataclass(frozen=True)
class ViewDescriptor:
    """Lengths, a map from an index to an offset, and which indices are valid."""

    _map: IndexMap
    element_space_size: int
    _span: tuple[int, int] = field(compare=False)  # no valid element lies outside it
    _injective: bool = field(compare=False)  # known from the transforms alone
    _promises: tuple[Promise, ...] = field(compare=False)
    _locate: Locate = field(compare=False)  # holds outside the lengths too, where the simplified map does not

    @property
    def lengths(self) -> tuple[int, ...]:
        return self._map.lengths

    @property
    def vector_lengths(self) -> tuple[int, ...]:
        """Each dimension's guaranteed vector length; -1 if unknown."""
        return tuple(length for length, _ in self._promises)

    @property
    def vector_strides(self) -> tuple[int, ...]:
        return tuple(stride for _, stride in self._promises)

    @property
    def _collides(self) -> bool:
        return not self._injective and self._map.collides

    def calculate_offset(self, index: Sequence[int]) -> int:
        """In elements. It means nothing at an invalid index."""
        return int(self._map.offset_at(as_index(index, self.lengths, "index")))

    def is_valid(self, index: Sequence[int]) -> bool:
        return bool(self._map.valid_at(as_index(index, self.lengths, "index")))

    def offsets(self) -> np.ma.MaskedArray[Any, Any]:
        """Every element's offset, masked where it is invalid."""
        index = list(np.indices(self.lengths))
        offsets: np.ma.MaskedArray[Any, Any] = np.ma.MaskedArray(  # type: ignore[no-untyped-call]
            self._map.offset_at(index), np.logical_not(self._map.valid_at(index))
        )
        return offsets

    def __repr__(self) -> str:
        return f"ViewDescriptor(lengths={self.lengths}, element_space_size={self.element_space_size})"


def as_descriptor(x: Any) -> ViewDescriptor:
    if not isinstance(x, ViewDescriptor):
        raise TypeError(f"descriptor is a {type(x).__name__}; make one with make_naive_tensor_descriptor or its kin")
    return x


def _promise(lengths: tuple[int, ...], strides: tuple[int, ...], length: int, stride: int) -> tuple[Promise, ...]:
    """Upstream takes the promise on trust. Here a false one is refused."""
    length, stride = in_range(length, "vector_length", -1, LARGEST), in_range(stride, "vector_stride", -1, LARGEST)
    if length != -1 and (not length or not lengths or lengths[-1] % length):
        raise ValueError(f"vector_length is {length}, which does not divide the last of {lengths}; use one that does")
    if stride != -1 and lengths and stride != strides[-1]:
        raise ValueError(f"vector_stride is {stride}, but the last stride is {strides[-1]}; use that, or -1")
    return (*[UNKNOWN] * (len(lengths) - 1), (length, stride))[: len(lengths)]


def _strided(strides: tuple[int, ...], start: int, at: Sequence[Sum]) -> tuple[Any, list[Check]]:
    return dot(at, strides) + start, []


def make_naive_tensor_descriptor(
    lengths: Sequence[int], strides: Sequence[int], vector_length: int = -1, vector_stride: int = -1, *, offset: int = 0
) -> ViewDescriptor:
    """The offset of an index is `offset` plus its dot product with `strides`."""
    lengths, strides = integers(lengths, "lengths"), integers(strides, "strides", -LARGEST)
    if len(lengths) != len(strides):
        raise ValueError(f"strides has {len(strides)} items and lengths {len(lengths)}; give one stride for each")
    index = IndexMap.strided(lengths, strides, start := in_range(offset, "offset", 0, LARGEST))
    promises = _promise(lengths, strides, vector_length, vector_stride)
    size, injective = 1 + index.reach[1] - index.reach[0], nests(lengths, strides)
    return ViewDescriptor(index, size, index.reach, injective, promises, partial(_strided, strides, start))


def make_naive_tensor_descriptor_packed(
    lengths: Sequence[int], vector_length: int = -1, *, offset: int = 0
) -> ViewDescriptor:
    """Row-major, with no gaps."""
    lengths = integers(lengths, "lengths")
    return make_naive_tensor_descriptor(lengths, packed_strides(lengths), vector_length, 1, offset=offset)


def make_naive_tensor_descriptor_aligned(lengths: Sequence[int], alignment: int) -> ViewDescriptor:
    """Row-major, with the pitch rounded up to a multiple of `alignment`."""
    lengths, alignment = integers(lengths, "lengths"), in_range(alignment, "alignment", 1, LARGEST)
    padded = *lengths[:-1], *(-(-length // alignment) * alignment for length in lengths[-1:])
    return make_naive_tensor_descriptor(lengths, packed_strides(padded))


def _ids(groups: Any, argument: str, counts: list[int], total: int) -> list[tuple[int, ...]]:
    if not isinstance(groups, list | tuple) or len(groups) != len(counts):
        raise ValueError(f"{argument} is {groups!r}; give a list of ids for each of the {len(counts)} transforms")
    ids = [integers(group, f"{argument}[{place}]", 0) for place, group in enumerate(groups)]
    for place, (group, count) in enumerate(zip(ids, counts, strict=True)):
        if len(group) != count:
            raise ValueError(f"{argument}[{place}] is {group}, but that transform has {count} such dimensions")
    if sorted(number for group in ids for number in group) != list(range(total)):
        raise ValueError(
            f"{argument} is {ids}, which does not name each of {total} dimensions once; "
            "a dimension that stays as it is needs a pass-through"
        )
    return ids


def _lowered(
    stage: list[tuple[Transform, tuple[int, ...], tuple[int, ...]]], upper: Sequence[Sum], lengths: tuple[int, ...]
) -> tuple[list[Sum], list[Check]]:
    """The index into `lengths` that transforms, with their lower and upper ids, make of `upper`; and their checks."""
    index, checks = [Sum()] * len(lengths), list[Check]()
    for transform, lower_ids, upper_ids in stage:
        for number, value in zip(lower_ids, transform._lower(*(upper[i] for i in upper_ids)), strict=True):
            index[number] = as_sum(value)
            if transform._edge == "invalid":
                checks.append((index[number], lengths[number]))
    return index, checks


def _located(stage: Any, old: ViewDescriptor, upper: Sequence[Sum]) -> tuple[Any, list[Check]]:
    below, own = _lowered(stage, upper, old.lengths)
    offset, deeper = old._locate(below)
    return offset, deeper + own


def transform_tensor_descriptor(
    descriptor: ViewDescriptor,
    transforms: Sequence[Transform],
    lower_ids: Sequence[Sequence[int]],
    upper_ids: Sequence[Sequence[int]],
) -> ViewDescriptor:
    """Transform t consumes the old dimensions `lower_ids[t]`, and gives the new dimensions `upper_ids[t]`."""
    old = as_descriptor(descriptor)
    if not isinstance(transforms, list | tuple) or not all(isinstance(x, Transform) for x in transforms):
        raise TypeError(f"transforms is {transforms!r}; give a list of what the make_..._transform functions return")
    counts = [len(x.upper_lengths) for x in transforms]
    lowers = _ids(lower_ids, "lower_ids", [len(x.lower_lengths) for x in transforms], len(old.lengths))
    uppers = _ids(upper_ids, "upper_ids", counts, sum(counts))
    named = sorted(
        pair for x, ids in zip(transforms, uppers, strict=True) for pair in zip(ids, x.upper_lengths, strict=True)
    )
    lengths = [length for _, length in named]
    if math.prod(lengths) > LARGEST:
        raise ValueError(f"transforms give lengths {tuple(lengths)}, more elements than 64 bits count; use fewer")
    stage = list(zip(transforms, lowers, uppers, strict=True))
    index, checks = _lowered(stage, axes(lengths), old.lengths)
    contained, promises = True, [UNKNOWN] * len(lengths)
    for place, (transform, lower, ids) in enumerate(stage):
        for number, stated in zip(lower, transform.lower_lengths, strict=True):
            x, real = index[number], old.lengths[number]
            where = f"transforms[{place}], a {transform.name},"
            if stated not in (None, real):
                raise ValueError(f"{where} is for a length of {stated}, but dimension {number} has {real}; use that")
            if transform._edge == "unchecked":
                contained &= x.within(real)
            elif stated is None and not x.within(real):
                raise ValueError(
                    f"{where} gives indices from {x.bounds[0]} to {x.bounds[1]}, but dimension {number} has length "
                    f"{real}; pad that dimension first, or use a smaller transform"
                )
        if transform._promise is not None:
            for number, promise in zip(ids, transform._promise([old._promises[i] for i in lower]), strict=True):
                promises[number] = promise

    locate = partial(_located, stage, old)
    if contained:
        new, span = old._map.through(lengths, index, checks), old._span
    else:
        new = IndexMap.checked(lengths, *locate(axes(lengths)))
        span = new.reach
    injective = old._injective and contained and all(x._injective for x in transforms)
    return ViewDescriptor(new, old.element_space_size, span, injective, tuple(promises), locate)
