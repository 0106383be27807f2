"""Composable Kernel's coordinate transforms. Each takes upper indices, the user's, to lower ones, nearer to memory."""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from xetile.base.checks import as_flag, in_range
from xetile.layout.expressions import Table, as_sum
from xetile.layout.maps import digits, dot, nests, packed_strides

LARGEST = 2**62
Promise = tuple[int, int]  # a dimension's guaranteed vector length and stride
UNKNOWN: Promise = (-1, -1)


@dataclass(frozen=True, eq=False)
class Transform:
    """Made by the `make_..._transform` functions."""

    name: str
    lower_lengths: tuple[int | None, ...]  # None where any length will do that the indices stay inside
    upper_lengths: tuple[int, ...]
    _lower: Callable[..., Sequence[Any]] = field(repr=False)
    _injective: bool = field(default=True, repr=False)
    _edge: str = field(default="inside", repr=False)  # a lower index is "inside", or else is "invalid" or "unchecked"
    _promise: Callable[[list[Promise]], list[Promise]] | None = field(default=None, repr=False)

    def calculate_lower_index(self, upper_index: Sequence[int]) -> tuple[int, ...]:
        return tuple(map(int, self._lower(*as_index(upper_index, self.upper_lengths, "upper_index"))))


def integers(values: Any, argument: str, low: int = 1) -> tuple[int, ...]:
    if not isinstance(values, Iterable) or isinstance(values, str):
        raise TypeError(f"{argument} is {values!r}; use a sequence of integers, one for each dimension")
    return tuple(in_range(x, f"{argument}[{place}]", low, LARGEST) for place, x in enumerate(values))


def as_index(index: Any, lengths: Sequence[int], argument: str) -> tuple[int, ...]:
    if len(index := integers(index, argument, 0)) != len(lengths) or any(map(int.__ge__, index, lengths)):
        raise ValueError(
            f"{argument} is {index}, which is not an index into lengths {tuple(lengths)}; stay within them"
        )
    return tuple(index)


def _length(value: Any, argument: str = "length", low: int = 1) -> int:
    return in_range(value, argument, low, LARGEST)


def _lengths(values: Any, argument: str) -> tuple[int, ...]:
    if not (lengths := integers(values, argument)):
        raise ValueError(f"{argument} is empty; give at least one length")
    return lengths


def _sum(factors: tuple[int, ...], offset: int, *upper: Any) -> list[Any]:
    return [dot(upper, factors) + offset]


def _affine(factors: Sequence[int] = (1,), offset: int = 0) -> Callable[..., list[Any]]:
    """Transforms hold no closures, so that they can be pickled."""
    return partial(_sum, tuple(factors), offset)


def _digits(lengths: tuple[int, ...], upper: Any) -> Any:
    return digits(upper, lengths)


def _remainder(modulus: int, upper: Any) -> list[Any]:
    return [upper % modulus]


def _nothing(*_: Any) -> list[Any]:
    return []


def _entry(table: Table, upper: Any) -> list[Any]:
    return [table[upper]]


def _xor(cols: int, row: Any, col: Any) -> list[Any]:
    low = 1 << as_sum(row % cols).bounds[1].bit_length()  # higher bits stay, which keeps the bounds tight
    return [row, col // low * low + (col % low ^ row % cols)]


def _split_promise(lengths: tuple[int, ...], lower: list[Promise]) -> list[Promise]:
    ((length, stride),) = lower
    return [*[UNKNOWN] * (len(lengths) - 1), (math.gcd(length, lengths[-1]) if length > 0 else -1, stride)]


def make_pass_through_transform(length: int) -> Transform:
    """lower = upper."""
    return Transform("pass_through", (_length(length),), (int(length),), _affine(), _promise=list)


def make_pad_transform(length: int, left: int, right: int, skip_check: bool = False) -> Transform:
    """lower = upper - left. The padding is invalid, unless `skip_check` lets it reach the neighbouring memory."""
    length, left, right = _length(length), _length(left, "left", 0), _length(right, "right", 0)
    edge = "unchecked" if as_flag(skip_check, "skip_check") else "invalid"
    return Transform("pad", (length,), (left + length + right,), _affine(offset=-left), not skip_check, edge)


def make_left_pad_transform(length: int, left: int, skip_check: bool = False) -> Transform:
    return replace(make_pad_transform(length, left, 0, skip_check), name="left_pad", _promise=list)


def make_right_pad_transform(length: int, right: int, skip_check: bool = False) -> Transform:
    return replace(make_pad_transform(length, 0, right, skip_check), name="right_pad", _promise=list)


def make_embed_transform(upper_lengths: Sequence[int], coefficients: Sequence[int]) -> Transform:
    """lower = the sum of each upper index times its coefficient."""
    lengths, factors = _lengths(upper_lengths, "upper_lengths"), integers(coefficients, "coefficients", -LARGEST)
    if len(lengths) != len(factors):
        raise ValueError(f"coefficients has {len(factors)} items and upper_lengths {len(lengths)}; give one for each")
    return Transform("embed", (None,), lengths, _affine(factors), nests(lengths, factors))


def make_unmerge_transform(upper_lengths: Sequence[int]) -> Transform:
    """Splits one dimension, row-major."""
    lengths = _lengths(upper_lengths, "upper_lengths")

    strides = packed_strides(lengths)
    return Transform(
        "unmerge", (math.prod(lengths),), lengths, _affine(strides), _promise=partial(_split_promise, lengths)
    )


def make_merge_transform(lower_lengths: Sequence[int]) -> Transform:
    """Joins dimensions, row-major."""
    lengths = _lengths(lower_lengths, "lower_lengths")
    return Transform(
        "merge",
        lengths,
        (math.prod(lengths),),
        partial(_digits, lengths),
        _promise=operator.itemgetter(slice(-1, None)),
    )


def make_freeze_transform(index: int) -> Transform:
    """Removes a dimension by fixing its index."""
    index = _length(index, "index", 0)
    return Transform("freeze", (None,), (), _affine((), index))


def make_slice_transform(length: int, begin: int, end: int) -> Transform:
    """lower = upper + begin."""
    begin = in_range(begin, "begin", 0, _length(length) - 1)
    return Transform("slice", (int(length),), (in_range(end, "end", begin + 1, length) - begin,), _affine(offset=begin))


def make_offset_transform(length: int, offset: int) -> Transform:
    """lower = upper + offset. It may leave the dimension, though not the buffer."""
    offset = _length(offset, "offset", -LARGEST)
    return Transform("offset", (None,), (_length(length),), _affine(offset=offset), _edge="unchecked")


def make_modulo_transform(modulus: int, upper_length: int) -> Transform:
    """lower = upper % modulus."""
    modulus, length = _length(modulus, "modulus"), _length(upper_length, "upper_length")
    return Transform("modulo", (None,), (length,), partial(_remainder, modulus), length <= modulus)


def make_replicate_transform(upper_lengths: Sequence[int]) -> Transform:
    """New dimensions, along which the view is broadcast."""
    lengths = _lengths(upper_lengths, "upper_lengths")
    return Transform("replicate", (), lengths, _nothing, math.prod(lengths) == 1)


def make_insert_transform(upper_length: int) -> Transform:
    """One new dimension, along which the view is broadcast."""
    return replace(make_replicate_transform([_length(upper_length, "upper_length")]), name="insert")


def make_xor_transform(lengths: Sequence[int]) -> Transform:
    """lower = (u0, u1 ^ u0 % lengths[1])."""
    if len(both := integers(lengths, "lengths")) != 2:
        raise ValueError(f"lengths is {both}; xor takes two dimensions")
    rows, cols = both
    if cols % (needed := 1 << (min(rows, cols) - 1).bit_length()):
        raise ValueError(f"lengths is {both}, so xor would leave the second dimension; make it a multiple of {needed}")

    return Transform("xor", both, both, partial(_xor, cols), _promise=list)


def make_indexing_transform(upper_length: int, lookup: Any) -> Transform:
    """lower = lookup[upper], or lookup(upper): a gather. The table is read now, on the host."""
    length = in_range(upper_length, "upper_length", 1, 2**31 - 1)
    given = list(map(lookup, range(length))) if callable(lookup) else lookup
    values = np.asarray(given.asnumpy() if hasattr(given, "asnumpy") else given)
    if values.dtype.kind not in "iu":
        raise TypeError(f"lookup gives {values.dtype}; use integers")
    if values.shape != (length,):
        raise ValueError(f"lookup has shape {values.shape}; give one index for each of the {length} upper ones")
    if values.min() < 0 or values.max() >= 2**31:
        raise ValueError(f"lookup runs from {values.min()} to {values.max()}; use indices from 0 to 2**31 - 1")
    table = Table(values.astype(np.int32).tobytes())
    return Transform("indexing", (None,), (length,), partial(_entry, table), len(np.unique(values)) == length)
