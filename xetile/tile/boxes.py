"""Copies between a tensor and a box, through a tensor map.

A copy walks the box row by row, with one 32-bit word in each column of a tile. A word is taken apart into bytes only
where it is misaligned or the tensor ends inside it.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from xetile.base import dtypes
from xetile.base.checks import as_integer, in_range
from xetile.compiler.context import target
from xetile.compiler.descriptors import Pointer
from xetile.compiler.operations import indices, minimum, where
from xetile.compiler.staging import function
from xetile.compiler.values import Index, Scalar, Tile, scalar
from xetile.layout.tensor_map.geometry import LINE, PERIOD
from xetile.tile.elements import gather, scatter, writable
from xetile.tile.surfaces.box_maps import BoxMap, MapSurface, Origin, Walk

Wanted = Callable[[int], Tile]  # for each of a word's four bytes, the columns in which it moves


def _is_run_time(value: Any, argument: str) -> bool:
    if isinstance(value, Scalar) and value.dtype.kind not in "iu":
        raise TypeError(f"{argument} must be an integer, not a scalar of {value.dtype}")
    return isinstance(value, Scalar)


def _numbers(values: Any, argument: str, count: int, each: str, low: int, high: int) -> tuple[Index, ...]:
    values = values.tolist() if isinstance(values, np.ndarray) else values
    if not isinstance(values, tuple | list | range):
        raise TypeError(f"{argument} must be a tuple or list of integers, not {type(values).__name__}")
    if len(values) != count:
        raise ValueError(f"{argument} has {len(values)} entries; give {count}, {each}")
    named = ((x, f"{argument}[{place}]") for place, x in enumerate(values))
    return tuple(x if _is_run_time(x, name) else in_range(x, name, low, high) for x, name in named)


def origin_of(map: BoxMap, coords: Any, offsets: Any, smem_offset: Index, *, storing: bool) -> Origin:
    """Checks a copy's arguments, as far as they are constants."""
    if storing and map.kind == "im2col":
        raise ValueError("map is an im2col map, which only loads; store through a tiled map")
    coords = _numbers(coords, "coords", map.rank, "one for each dimension, the fastest first", -(2**31), 2**31 - 1)
    if offsets is None:
        offsets = ()
    elif map.kind == "im2col":
        offsets = _numbers(offsets, "offsets", map.rank - 2, "one for each spatial dimension, W first", 0, 2**16 - 1)
    else:
        offsets = _numbers(offsets, "offsets", 0, "or leave it out: only an im2col map takes offsets", 0, 0)
    if not _is_run_time(smem_offset, "smem_offset"):
        if (smem_offset := as_integer(smem_offset, "smem_offset")) < 0 or smem_offset % LINE:
            raise ValueError(f"smem_offset={smem_offset} is not where a box can start; use 0 or a multiple of {LINE}")
        smem_offset %= PERIOD
    cell, coords = (0, coords) if map.interleaved else (coords[0], coords[1:])
    return Origin(cell, coords, offsets + (0,) * (len(coords) - len(offsets)), smem_offset)


def _round_to_tf32(bits: Tile) -> Tile:
    """To nearest even, with the one NaN that NVIDIA's copy engine gives."""
    rounded = (bits + 0xFFF + (bits >> 13 & 1)) & 0xFFFFE000
    result: Tile = where(bits & 0x7FFFFFFF > 0x7F800000, 0x7FFFE000, rounded)
    return result


def _read_bytes(base: Pointer, at: Tile, wanted: Wanted, fill: Scalar) -> Tile:
    parts = (gather(base, at + byte, wanted(byte)).astype(dtypes.uint32) << 8 * byte for byte in range(4))
    filled = (where(wanted(byte), part, fill & 0xFF << 8 * byte) for byte, part in enumerate(parts))
    words: Tile = functools.reduce(operator.or_, filled)
    return words


@function
def _read(base: Pointer, at: Tile, wanted: Wanted, whole: Any, fill: Index = 0) -> Tile:
    """The words that start at these bytes. `whole` says that each is aligned, and wanted entirely or not at all."""
    words: Tile
    if whole:
        words = where(wanted(0), gather(base.view(dtypes.uint32), at >> 2, wanted(0)), scalar(fill, dtypes.uint32))
    else:
        words = _read_bytes(base, at, wanted, scalar(fill, dtypes.uint32))
    return words


@function
def _write(base: Pointer, at: Tile, wanted: Wanted, whole: Any, words: Tile) -> None:
    if whole:
        scatter(base.view(dtypes.uint32), at >> 2, wanted(0), words)
    else:
        for byte in range(4):
            scatter(base, at + byte, wanted(byte), words >> 8 * byte)


def _masks(live: Tile, byte: Tile, width: Scalar) -> tuple[Wanted, Wanted]:
    """For the tensor and for the box."""
    return functools.cache(lambda k: live & (byte + k >= 0) & (byte + k < width)), lambda _: live


@function
def copy_rows(
    walk: Walk, origin: Origin, box: Pointer, first: Index, last: Index, *, storing: bool, aligned: bool = True
) -> None:
    """Copies the box's rows from `first` to just before `last`. `aligned` says that `box` starts on a word."""
    box, lanes = box.view(dtypes.uint8), target().width
    start = scalar(origin.cell, dtypes.int64) * walk.cell
    whole = ((start | minimum(start + walk.length, walk.width)) & 3 == 0) & (walk.width >= 4)
    phase = scalar(origin.smem_offset, dtypes.int32) & PERIOD - LINE
    for row in range(first, last):
        at, width = walk.locate(origin, row)
        for done in range(0, walk.length, 4 * lanes):
            column = done + 4 * indices((1, lanes))[1]
            place = row * walk.pitch + column
            place ^= (place + phase) >> 3 & walk.swizzle
            byte = start + column
            in_tensor, in_box = _masks(column < walk.length, byte, width)
            if storing:
                _write(walk.base, at + byte, in_tensor, whole, _read(box, place, in_box, aligned))
            else:
                words = _read(walk.base, at + byte, in_tensor, whole, walk.fill)
                words = where(in_tensor(0) & (walk.rounds != 0), _round_to_tf32(words), words)
                _write(box, place, in_box, aligned, words)


def _copy(map: Any, coords: Any, box: Pointer, offsets: Any, smem_offset: Index, *, storing: bool) -> None:
    map = map.boxes if isinstance(map, MapSurface) else map
    if not isinstance(map, BoxMap):
        raise TypeError(f"map is a {type(map).__name__}; pass a tensor map as an argument of the kernel, and use that")
    if not isinstance(box, Pointer):
        raise TypeError(f"box is a {type(box).__name__}; pass a pointer to global or local memory")
    if 0 < (room := box.count * box.dtype.itemsize) < map.nbytes:
        raise ValueError(f"box has {room:,} bytes, and the map's box needs {map.nbytes:,}; give it that many")
    writable(map.walk.base if storing else box)
    origin = origin_of(map, coords, offsets, smem_offset, storing=storing)
    copy_rows(map.walk, origin, box, 0, map.walk.rows, storing=storing)


def load_box(
    map: Any, coords: Sequence[Index], box: Pointer, offsets: Sequence[Index] | None = None, smem_offset: Index = 0
) -> None:
    """The calling sub-group copies the box at `coords`, fastest dimension first, from the tensor to `box`.

    `box` must start on a multiple of 4 bytes and have room for the map's `box_nbytes`. Pass a `barrier` before any
    sub-group reads it.
    """
    _copy(map, coords, box, offsets, smem_offset, storing=False)


def store_box(
    map: Any, coords: Sequence[Index], box: Pointer, offsets: Sequence[Index] | None = None, smem_offset: Index = 0
) -> None:
    """The reverse of `load_box`, for a tiled map. It drops what lies outside the tensor.

    Pass a `barrier` between writing `box` and this call.
    """
    _copy(map, coords, box, offsets, smem_offset, storing=True)
