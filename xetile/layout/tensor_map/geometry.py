"""Which bytes a map reaches in its tensor, and how they lie in its box."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from xetile.layout.tensor_map.enums import span

if TYPE_CHECKING:
    from xetile.layout.tensor_map.handle import TensorMap

PIECE = 16  # bytes that a swizzle keeps together
LINE = 128  # a swizzle moves no byte out of its line, and a box starts on one
PERIOD = 8 * LINE  # of the widest swizzle's pattern


@dataclass(frozen=True)
class Dimension:
    """A dimension that a copy steps along from row to row."""

    extent: int
    stride: int  # in bytes
    step: int
    count: int  # positions in one round
    window: tuple[int, int] | None = None  # of im2col: where a round starts again, and where it ends


@dataclass(frozen=True)
class Geometry:
    """A copy as a list of rows, each of neighbouring bytes. With interleave a row is one cell."""

    cell: int  # bytes of one step along the tensor's dimension 0
    width: int  # bytes of a row of the tensor
    length: int  # bytes of a row of the box
    pitch: int
    rows: int
    swizzle: int  # the bits of an address that the swizzle may flip
    dimensions: tuple[Dimension, ...]  # the fastest first

    @property
    def reach(self) -> int:
        """From the tensor's first byte to just past its last."""
        return self.width + sum((x.extent - 1) * x.stride for x in self.dimensions)

    def box_end(self, smem_offset: int) -> int:
        """Just past the last byte of the box that a copy touches."""
        end = (self.rows - 1) * self.pitch + self.length
        last = (at for at in range(max(0, end - LINE), end, PIECE) if at % self.pitch < self.length)
        return max(at ^ ((at + smem_offset) >> 3 & self.swizzle) for at in last) + PIECE


def geometry_of(map: "TensorMap") -> Geometry:
    group, swizzle = span(map.interleave), span(map.swizzle)
    cell, first = group or map.dtype.itemsize, 0 if group else 1
    strides, dimensions = (cell, *map.global_strides), []
    for axis in range(first, map.rank):
        extent, step, window = map.global_dim[axis], map.element_strides[axis], None
        if group and axis == map.rank - 2:
            count = 1
        elif map.kind == "tiled":
            count = -(-map.box_dim[axis] // step)
        elif axis == map.rank - 1:
            count = map.pixels_per_column
        else:
            window = map.lower_corner[axis - first], extent + map.upper_corner[axis - first]
            count = min(-(-(window[1] - window[0]) // step), map.pixels_per_column)
        dimensions.append(Dimension(extent, strides[axis], step, count, window))
    if map.kind == "tiled":
        cells, rows = map.box_dim[0], math.prod(x.count for x in dimensions)
    else:
        cells, rows = map.channels_per_pixel, map.pixels_per_column
    width, length = (cell, cell) if group else (cell * map.global_dim[0], cell * cells)
    pitch = group or swizzle or length
    return Geometry(cell, width, length, pitch, rows, max(0, swizzle - PIECE), tuple(dimensions))
