"""The rules that NVIDIA's driver holds a map to. Each check yields a broken rule's name and a sentence on it."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from xetile.base import dtypes
from xetile.layout.tensor_map.arrays import Memory
from xetile.layout.tensor_map.enums import Interleave, OobFill, span, spelling
from xetile.layout.tensor_map.errors import Result, refusal
from xetile.layout.tensor_map.geometry import geometry_of

if TYPE_CHECKING:
    from xetile.layout.tensor_map.handle import TensorMap

Broken = Iterator[tuple[str, str]]

MAX_RANK = 5
_BOX_BYTES = 228 << 10
_CORNER_BITS = {3: 16, 4: 8, 5: 5}


def check_rank(rank: int, kind: str, interleave: Interleave) -> None:
    which = "an im2col map" if kind == "im2col" else "a map with interleave" if span(interleave) else ""
    least = 3 if which else 1
    if not least <= rank <= MAX_RANK:
        reason = f"rank={rank} is out of range for {which or 'a tiled map'}; use {least} to {MAX_RANK} dimensions"
        raise refusal({"rank": reason}, Result.INVALID_ARGUMENT if rank < 3 else Result.INVALID_VALUE)


def _within(rule: str, argument: str, values: int | tuple[int, ...], low: int, high: int) -> Broken:
    named = {argument: values} if isinstance(values, int) else {f"{argument}[{i}]": x for i, x in enumerate(values)}
    for name, value in named.items():
        if not low <= value <= high:
            yield rule, f"{name}={value} is out of range; use {low:,} to {high:,}"


def _tensor(map: "TensorMap") -> Broken:
    unit = 32 if map.interleave is Interleave.B32 else 16
    if rest := map.address % unit:
        reason = f"global_address lies {rest} bytes past a multiple of {unit}; start the tensor on one"
        yield "address_alignment", reason
    if map.array is None:  # the limit is NVIDIA's, and another device's addresses may have their top bits set
        yield from _within("address_range", "global_address", map.address, 0, 2**57 - 1)
    yield from _within("global_dim", "global_dim", map.global_dim, 1, 2**32)
    yield from _within("global_strides", "global_strides", map.global_strides, 0, 2**40 - 1)
    for place, stride in enumerate(map.global_strides):
        if stride % unit:
            reason = f"global_strides[{place}]={stride} bytes is not a multiple of {unit}; pad that dimension to one"
            yield "global_strides", reason
    yield from _within("element_strides", "element_strides", map.element_strides, 1, 8)
    if map.oob_fill is OobFill.REQUEST_ZERO_FMA and not dtypes.is_float(map.dtype):
        yield "nan_fill", f"oob_fill is 'nan', but {spelling(map.data_type)} has no NaN; use 'zero' or a floating type"


def _row(map: "TensorMap", argument: str, count: int) -> Broken:
    size, limit = map.dtype.itemsize, span(map.swizzle)
    row = f"{argument}={count} makes a row of {count * size} bytes"
    if count * size % 16:
        yield "inner_multiple_of_16", f"{row}, not a multiple of 16; use a multiple of {16 // size} elements"
    if map.interleave is Interleave.NONE and 0 < limit < count * size:
        mend = f"use at most {limit // size} elements, or another swizzle"
        yield "inner_exceeds_swizzle", f"{row}, more than the swizzle's {limit}; {mend}"


def _box_bytes(map: "TensorMap", argument: str, elements: int) -> Broken:
    if (size := elements * map.dtype.itemsize) > _BOX_BYTES:
        yield "box_bytes", f"{argument} makes a box of {size:,} bytes; use a box of at most {_BOX_BYTES:,}"


def _tiled(map: "TensorMap") -> Broken:
    yield from _row(map, "box_dim[0]", map.box_dim[0])
    yield from _within("box_dim", "box_dim", map.box_dim, 1, 256)
    if all(map.element_strides):  # the driver rounds down here, although a copy rounds up
        counts = (size // step for size, step in zip(map.box_dim, map.element_strides, strict=True))
        yield from _box_bytes(map, f"box_dim={map.box_dim}", math.prod(counts))


def _im2col(map: "TensorMap") -> Broken:
    channels, pixels = map.channels_per_pixel, map.pixels_per_column
    yield from _row(map, "channels_per_pixel", channels)
    yield from _box_bytes(map, f"channels_per_pixel={channels} with pixels_per_column={pixels}", channels * pixels)
    yield from _within("channels", "channels_per_pixel", channels, 1, 256)
    yield from _within("pixels", "pixels_per_column", pixels, 1, 1024)
    half = 1 << _CORNER_BITS[map.rank] - 1
    yield from _within("corner_range", "lower_corner", map.lower_corner, -half, half - 1)
    yield from _within("corner_range", "upper_corner", map.upper_corner, -half, half - 1)
    for place, (lower, upper) in enumerate(zip(map.lower_corner, map.upper_corner, strict=True)):
        axis = place + (map.interleave is Interleave.NONE)
        end = map.global_dim[axis] + upper
        if (wrapped := (end + 2**31) % 2**32 - 2**31) <= lower:
            cause = f"is {end}" if wrapped == end else f"wraps to {wrapped} in 32 bits"
            mend = "move the corners apart" if wrapped == end else "keep the sum below 2**31"
            total = f"global_dim[{axis}] + upper_corner[{place}]"
            yield "corner_area", f"{total} {cause}, which is not above lower_corner[{place}]={lower}; {mend}"


def _array_bounds(map: "TensorMap", memory: Memory) -> Broken:
    geometry = geometry_of(map)
    if not memory.holds([(1, geometry.width), *((x.stride, x.extent) for x in geometry.dimensions)]):
        reason = (
            f"global_dim={map.global_dim} and global_strides={map.global_strides} span {geometry.reach:,} bytes and "
            f"leave the elements of global_address ({memory.dtype}, shape {memory.shape}, strides {memory.strides} "
            "in bytes); pass a contiguous array of that many bytes, or describe a smaller tensor"
        )
        yield "array_bounds", reason


def check(map: "TensorMap", memory: Memory | None) -> None:
    """Refuses the map with every rule that it breaks. `memory` is that of its array, if it has one."""
    found = [*_tensor(map), *(_tiled if map.kind == "tiled" else _im2col)(map)]
    if not found and memory is not None:
        found += _array_bounds(map, memory)
    broken: dict[str, str] = {}
    for rule, reason in found:
        broken.setdefault(rule, reason)
    if broken:
        raise refusal(broken)
