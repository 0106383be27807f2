"""What a device can do at best, measured by kernels that do nothing else."""

import time
from collections.abc import Callable
from typing import Any

import dpctl
import dpnp

from xetile import tile
from xetile.hardware import dtypes
from xetile.hardware.dtypes import DType
from xetile.hardware.engines import accumulator, operand_types
from xetile.linalg import copies
from xetile.runtime.arguments import Buffer, Size, Stride
from xetile.runtime.views import View
from xetile.tile import Index, Shape
from xetile.tile.launching import Launch
from xetile.tile.machines import machine_of
from xetile.tile.products import from_vnni, per_word

_FLOATS = 1 << 26  # more than any cache holds
_STREAMS = 4


def _best_time(run: Callable[[], None], queue: dpctl.SyclQueue) -> float:
    times = []
    for _ in range(8):
        start = time.perf_counter()
        run()
        queue.wait()
        times.append(time.perf_counter() - start)
    return min(times)


@tile.function
def _chain(memory: tile.Pointer, types: tuple[DType, DType], shape: Shape, depth: int, trips: Index) -> None:
    """Multiplies the same zeros again and again, with as many independent sums as the registers hold."""
    share, surface = per_word(types[0]), tile.Descriptor(memory, None, None, 64)
    acc = tile.zeros(shape, memory.dtype)
    for trip in range(trips):
        row = (trip & 1) * 32 if tile.target().is_cpu else 0  # the CPU has no registers to keep the operands in
        left = from_vnni(tile.load(surface, row, 0, (shape[0], depth // share)).T, types[0]).T
        acc = tile.mma(left, from_vnni(tile.load(surface, row, 0, (depth // share, shape[1])), types[1]), acc)
    tile.store(surface, 64, 0, acc)


def chain(dtype: Any, queue: dpctl.SyclQueue) -> tuple[Callable[[], None], int]:
    """A launch of nothing but the instruction that multiplies `dtype` on this device, and its operations."""
    machine, dtype = machine_of(queue), dtypes.as_dtype(dtype, "dtype")
    target, acc = machine.target, accumulator(dtype)
    types = operand_types(target, dtypes.uint8 if dtype == dtypes.int8 else dtype, dtype, acc)
    wide = 2 * target.width * 4 // acc.itemsize
    shape, depth = (
        ((target.width * 3 // 4, wide), 4 * per_word(types[0]))
        if target.is_cpu
        else ((16, wide), 32 // types[0].itemsize)
    )
    members, trips = target.max_sub_groups, 8 if target.emulated else 1 << 15
    groups = machine.cores * (16 if target.is_cpu else 1)  # a CPU's cores are seldom equally fast
    launch = Launch(_chain, (Buffer("x", acc), types, shape, depth, Size(trips)), target, groups, members).prepare(
        queue
    )
    values = {"x": dpnp.zeros((128, 64), dtype=acc, sycl_queue=queue).get_array()}
    return lambda: launch(values), 2 * shape[0] * shape[1] * depth * trips * members * groups


def compute_peak(dtype: Any, queue: dpctl.SyclQueue) -> float:
    """Operations a second."""
    run, operations = chain(dtype, queue)
    return operations / _best_time(run, queue)


@tile.function
def _sum(memory: tile.Pointer, length: Index) -> None:
    member = tile.group_id() * tile.target().max_sub_groups + tile.sub_group_id()
    surface, shape = (
        tile.Descriptor(memory + member * length * _STREAMS, None, None, length),
        (_STREAMS, 2 * tile.target().width),
    )
    total = tile.zeros(shape, memory.dtype)
    for col in range(0, length, shape[1]):
        total += tile.load(surface, 0, col, shape)
    tile.store(surface, 0, 0, total)


def reader(queue: dpctl.SyclQueue) -> tuple[Callable[[], None], int]:
    """A launch that only reads memory, and how many bytes."""
    target = machine_of(queue).target
    groups, members = 256, target.max_sub_groups
    length = _FLOATS // (groups * members * _STREAMS) - 32  # not a power of two, which would alias in the caches
    launch = Launch(_sum, (Buffer("x", dtypes.float32), Stride(length)), target, groups, members).prepare(queue)
    values = {"x": copies.convert(dpnp.ones(_FLOATS, dtype="i1", sycl_queue=queue), dtypes.float32).get_array()}
    return lambda: launch(values), 4 * length * _STREAMS * groups * members


def copy_bandwidth(queue: dpctl.SyclQueue) -> float:
    """Bytes a second, read plus written."""
    source = copies.convert(dpnp.ones(_FLOATS // 2, dtype="i1", sycl_queue=queue), dtypes.float32)
    values = {"x": source.get_array(), "out": copies.convert(source, dtypes.float32).get_array()}
    views = [View.of(name, array, dtypes.float32) for name, array in values.items()]
    return float(2 * source.nbytes / _best_time(lambda: copies.copy(views[0], views[1], values, queue), queue))
