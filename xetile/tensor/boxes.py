"""Box copies through a tensor map, launched from the host."""

import functools
from collections.abc import Sequence
from typing import Any

import dpctl
import numpy as np

from xetile import tile
from xetile.hardware import dtypes
from xetile.hardware.architectures import Target
from xetile.layout.tensor_map import TensorMap
from xetile.layout.tensor_map.geometry import Geometry
from xetile.layout.tensor_map.rules import MAX_RANK
from xetile.runtime import launch
from xetile.runtime.arguments import Buffer, Number, Size
from xetile.runtime.array import unwrap
from xetile.tile import Index, Pointer
from xetile.tile.box_maps import BoxMap, Origin, Walk
from xetile.tile.boxes import copy_rows, origin_of
from xetile.tile.launching import Launch
from xetile.tile.machines import machine_of
from xetile.tuning.kslicing import cdiv

_NUMBERS = Origin(
    Number("cell", dtypes.int32),
    tuple(Number(f"coords {axis}", dtypes.int32) for axis in range(MAX_RANK)),
    tuple(Number(f"offsets {axis}", dtypes.int32) for axis in range(MAX_RANK)),
    Number("smem_offset", dtypes.int32),
)


def _kernel(walk: Walk, origin: Origin, box: Pointer, share: Index, storing: bool, aligned: bool) -> None:
    first = tile.group_id() * share
    copy_rows(walk, origin, box, first, tile.minimum(first + share, walk.rows), storing=storing, aligned=aligned)


def box_launch(walk: Walk, target: Target, storing: bool, aligned: bool) -> Launch:
    """Each work-group takes a share of the rows. One kernel serves every map."""
    share = cdiv(1 << 16 if target.is_cpu else 1 << 9, walk.length)
    arguments = walk.padded(), _NUMBERS, Buffer("box", dtypes.uint8), Size(share), storing, aligned
    return Launch(_kernel, arguments, target, cdiv(walk.rows, share))


@functools.lru_cache(maxsize=256)
def _launcher(walk: Walk, target: Target, storing: bool, aligned: bool, queue: dpctl.SyclQueue) -> launch.Launcher:
    return box_launch(walk, target, storing, aligned).prepare(queue)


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


def _checked_box(map: TensorMap, box: Any, queue: dpctl.SyclQueue, smem_offset: int) -> Any:
    array, dtype = unwrap(box, "box")
    if dtype != dtypes.uint8:
        raise TypeError(f"box is {dtype}, but a box is bytes; pass a uint8 array, and view the result as {map.dtype}")
    if array.sycl_queue != queue:
        raise ValueError(
            "box and the map's array are on different SYCL queues; make box with sycl_queue=map.array.sycl_queue"
        )
    if not array.flags.c_contiguous:
        raise ValueError("box is not C-contiguous; pass an array whose bytes follow one another")
    if array.size < (end := map._geometry.box_end(smem_offset)):
        raise ValueError(
            f"box has {array.size:,} bytes, too few for the {end:,} that this copy spans; "
            f"give it map.box_nbytes, which is {map.box_nbytes:,}"
        )
    if array._pointer < map.address + map._geometry.reach and map.address < array._pointer + end:
        raise ValueError("box overlaps the map's tensor; give it memory of its own")
    return array


def _copy(map: TensorMap, coords: Any, box: Any, offsets: Any, smem_offset: int, *, storing: bool) -> None:
    if not isinstance(map, TensorMap):
        raise TypeError(
            f"map is a {type(map).__name__}, not a TensorMap; make one with encode_tiled, encode_im2col or from_array"
        )
    launch.check_process()
    form = BoxMap.of(map, "tensor")
    origin = origin_of(form, coords, offsets, smem_offset, storing=storing)
    tensor = unwrap(map.array, "map.array")[0]
    queue = tensor.sycl_queue
    box = _checked_box(map, box, queue, origin.smem_offset)
    if storing and not tensor.flags.writable:
        raise ValueError("the array of map is read-only; encode the map with a writable array")
    if not storing and not box.flags.writable:
        raise ValueError("box is read-only; pass a writable array")
    if storing and _rows_collide(map._geometry, origin):
        raise ValueError(
            f"map has global_strides={map.global_strides}, so rows of this box overlap in the tensor; "
            "store through strides that keep them apart"
        )
    launcher = _launcher(form.walk, machine_of(queue).target, storing, box._pointer % 4 == 0, queue)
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
