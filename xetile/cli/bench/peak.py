"""What a device can do at best, measured by kernels that do nothing else."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from xetile import tile
from xetile.core import Buffer, Device, Launch, Stride, Tensor, View
from xetile.hardware import dtypes
from xetile.hardware.dtypes import accumulator
from xetile.linalg import copies
from xetile.tile import Index

_FLOATS = 1 << 26  # more than any cache holds
_STREAMS = 4


def _best_time(run: Callable[[], None], device: Device) -> float:
    return min(device.seconds(run) for _ in range(8))


def _ones(device: Device, count: int) -> Tensor:
    """Written by the device itself, so that the pages lie where its cores want them."""
    one, out = device.constant(np.ones(1, np.float32)), device.empty(View.dense("", dtypes.float32, (count,)))
    copies.copy(one.view("x"), out.view("out"), {"x": one, "out": out}, device)
    return out


def chain(dtype: Any, device: Device) -> tuple[Callable[[], None], int]:
    """A launch of nothing but products, and how many operations."""
    launch, operations = device.machine.target.peak(dtype := dtypes.as_dtype(dtype, "dtype"), device.machine)
    values = {"x": device.constant(np.zeros((128, 64), accumulator(dtype)))}
    return functools.partial(device.prepare(launch), values), operations


def compute_peak(dtype: Any, device: Device) -> float:
    """Real operations a second. A matrix engine is taken to multiply tf32 at half of its rate for bfloat16."""
    if dtype == "tf32":
        return compute_peak("bf16", device) / 2 if device.machine.target.tf32 else compute_peak("fp32", device)
    dtype = dtypes.real_part(dtypes.as_dtype(dtype, "dtype"))
    run, operations = chain(dtypes.int8 if dtype in (dtypes.bool_, dtypes.uint8) else dtype, device)
    return operations / _best_time(run, device)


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


def reader(device: Device) -> tuple[Callable[[], None], int]:
    """A launch that only reads memory, and how many bytes."""
    target = device.machine.target
    groups, members = 256, target.max_sub_groups
    length = _FLOATS // (groups * members * _STREAMS) - 32  # not a power of two, which would alias in the caches
    launch = device.prepare(Launch(_sum, (Buffer("x", dtypes.float32), Stride(length)), target, groups, members))
    values = {"x": _ones(device, _FLOATS)}
    return lambda: launch(values), 4 * length * _STREAMS * groups * members


def copy_bandwidth(device: Device) -> float:
    """Bytes a second, read plus written."""
    x, out = _ones(device, _FLOATS // 2), _ones(device, _FLOATS // 2)
    copy = functools.partial(copies.copy, x.view("x"), out.view("out"), {"x": x, "out": out}, device)
    return float(2 * x.nbytes / _best_time(copy, device))
