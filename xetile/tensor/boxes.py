"""Box copies through a tensor map, launched from the host."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from xetile import tile
from xetile.base import dtypes
from xetile.core import Backend, Buffer, Device, Launch, Launcher, Number, Size, Tensor, cdiv
from xetile.core.adoption import adopt
from xetile.core.calls import note_write
from xetile.core.public import unplanned
from xetile.layout.tensor_map import TensorMap
from xetile.layout.tensor_map.geometry import Geometry
from xetile.layout.tensor_map.rules import MAX_RANK
from xetile.tile import Index, Pointer
from xetile.tile.boxes import copy_rows, origin_of
from xetile.tile.surfaces.box_maps import BoxMap, Origin, Walk

_NUMBERS = Origin(
    Number("cell", dtypes.int32),
    tuple(Number(f"coords {axis}", dtypes.int32) for axis in range(MAX_RANK)),
    tuple(Number(f"offsets {axis}", dtypes.int32) for axis in range(MAX_RANK)),
    Number("smem_offset", dtypes.int32),
)


def _kernel(walk: Walk, origin: Origin, box: Pointer, share: Index, storing: bool, aligned: bool) -> None:
    first = tile.group_id() * share
    copy_rows(walk, origin, box, first, tile.minimum(first + share, walk.rows), storing=storing, aligned=aligned)


def box_launch(walk: Walk, target: Backend, storing: bool, aligned: bool) -> Launch:
    """Each work-group takes a share of the rows. One kernel serves every map."""
    share = cdiv(target.habits.box_block, walk.length)
    arguments = walk.padded(), _NUMBERS, Buffer("box", dtypes.uint8), Size(share), storing, aligned
    return Launch(_kernel, arguments, target, cdiv(walk.rows, share), elements=walk.rows * walk.length)


def _launcher(device: Device, walk: Walk, storing: bool, aligned: bool) -> Launcher:
    return device.prepare(box_launch(walk, device.machine.target, storing, aligned))


def _values(origin: Origin) -> dict[str, Any]:
    names, numbers = ((x.cell, *x.coords, *x.offsets, x.smem_offset) for x in (_NUMBERS, origin.padded()))
    return {leaf.name: number for leaf, number in zip(names, numbers, strict=True)}


def _rows_collide(geometry: Geometry, origin: Origin) -> bool:
    """Whether a store would write some byte of the tensor twice."""
    start = origin.cell * geometry.cell
    written = min(start + geometry.length, geometry.width) - max(start, 0)
    span, nested = written, True
    for x in sorted((x for x in geometry.dimensions if x.count > 1), key=lambda x: x.stride * x.step):
        nested &= x.stride * x.step >= span
        span += x.stride * x.step * (x.count - 1)
    if nested or written <= 0:
        return False
    starts = np.zeros(1, np.int64)
    for x, first in zip(geometry.dimensions, origin.coords, strict=True):
        positions = first + x.step * np.arange(x.count)
        starts = np.add.outer(positions[(positions >= 0) & (positions < x.extent)] * x.stride, starts).ravel()
    return bool((np.diff(np.sort(starts)) < written).any())


def _checked_box(map: TensorMap, box: Any, device: Device, smem_offset: int) -> Tensor:
    array = adopt(box, "box")
    if (dtype := array.dtype) != dtypes.uint8:
        raise TypeError(f"box is {dtype}, but a box is bytes; pass a uint8 array, and view the result as {map.dtype}")
    device.check_beside(array.device, "box", "map.array")
    if not array.is_row_major:
        raise ValueError("box is not C-contiguous; pass an array whose bytes follow one another")
    if array.size < (end := map._geometry.box_end(smem_offset)):
        raise ValueError(
            f"box has {array.size:,} bytes, too few for the {end:,} that this copy spans; "
            f"give it map.box_nbytes, which is {map.box_nbytes:,}"
        )
    if array.pointer < map.address + map._geometry.reach and map.address < array.pointer + end:
        raise ValueError("box overlaps the map's tensor; give it memory of its own")
    return array


@unplanned
def _copy(map: TensorMap, coords: Any, box: Any, offsets: Any, smem_offset: int, *, storing: bool) -> None:
    if not isinstance(map, TensorMap):
        raise TypeError(
            f"map is a {type(map).__name__}, not a TensorMap; make one with encode_tiled, encode_im2col or from_array"
        )
    form = BoxMap.of(map, "tensor")
    origin = origin_of(form, coords, offsets, smem_offset, storing=storing)
    tensor = adopt(map.array, "map.array")
    box = _checked_box(map, box, tensor.device, origin.smem_offset)
    if storing and not tensor.writable:
        raise ValueError("the array of map is read-only; encode the map with a writable array")
    if not storing and not box.writable:
        raise ValueError("box is read-only; pass a writable array")
    if storing and _rows_collide(map._geometry, origin):
        raise ValueError(
            f"map has global_strides={map.global_strides}, so rows of this box overlap in the tensor; "
            "store through strides that keep them apart"
        )
    launcher = tensor.device.cached(_launcher, form.walk, storing, box.pointer % 4 == 0)
    note_write(tensor if storing else box)
    launcher(_values(origin) | {"tensor": tensor, "box": box})


def load_box(
    map: TensorMap, coords: Sequence[int], box: Any, offsets: Sequence[int] | None = None, smem_offset: int = 0
) -> None:
    """Copies the box at `coords`, fastest dimension first, from the map's tensor into `box`, a uint8 device array.

    `offsets` shift an im2col map's pixels. `box` gets the bytes that shared memory would, had the box started
    `smem_offset` bytes past a multiple of 1,024. The copy is queued in order with dpnp's work, and is not waited for.
    """
    _copy(map, coords, box, offsets, smem_offset, storing=False)


def store_box(
    map: TensorMap, coords: Sequence[int], box: Any, offsets: Sequence[int] | None = None, smem_offset: int = 0
) -> None:
    """The reverse of `load_box`, for a tiled map. It converts nothing, and writes no byte outside the tensor."""
    _copy(map, coords, box, offsets, smem_offset, storing=True)
