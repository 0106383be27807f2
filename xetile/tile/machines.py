"""The machine that a queue's kernels are planned for. A GPU gets its fast path only once that has proved to work."""

import functools
import warnings
from dataclasses import replace
from typing import Any

import dpctl
import dpnp
import numpy as np

from xetile.hardware import dtypes
from xetile.hardware.architectures import PLAIN, Target, fit
from xetile.runtime import devices
from xetile.runtime.arguments import Buffer, Size
from xetile.runtime.data import Data
from xetile.runtime.devices import Machine
from xetile.tile.descriptors import Descriptor, Pointer
from xetile.tile.launching import Launch
from xetile.tile.memory import load, prefetch, store
from xetile.tile.products import mma
from xetile.tile.staging import at_least_once, function
from xetile.tile.sync import barrier_arrive, barrier_wait, group_id, sub_group_id
from xetile.tile.values import Index, zeros

_M, _N, _K = 40, 80, 80  # ragged against the tile, and legal for block messages
_TILE, _GROUPS, _MEMBERS = (16, 32), 3, 3


@function
def _product(a: Pointer, b: Pointer, out: Pointer, m: Index, n: Index, k: Index, turned: bool) -> None:
    """Uses each kind of built-in that the GEMM does."""
    left, result = Descriptor(a, m, k, k, blocks=True), Descriptor(out, m, n, n, blocks=True)
    right = Descriptor(b, n, k, k, blocks=True).T if turned else Descriptor(b, k, n, n, blocks=True)
    row, col, acc = group_id() * _TILE[0], sub_group_id() * _TILE[1], zeros(_TILE)
    for at in at_least_once(0, k, 32):
        barrier_arrive()
        prefetch(left, row, at + 32, (_TILE[0], 32))
        acc = mma(load(left, row, at, (_TILE[0], 32), ("cached", "cached")), load(right, at, col, (32, _TILE[1])), acc)
        barrier_wait()
    store(result, row, col, acc, ("streaming", "write_back"))


def _trial(queue: dpctl.SyclQueue, machine: Machine) -> str | None:
    """What went wrong, or None. Small integers are exact in bfloat16, so the answer is too."""
    rng = np.random.default_rng(0)
    a, b = rng.integers(-8, 9, (_M, _K)), rng.integers(-8, 9, (_K, _N))
    expected = (a[:, :, None] * b).sum(axis=1)
    for arrange in np.ascontiguousarray, np.asfortranarray:
        hosts = {
            "a": a.astype(dtypes.bfloat16),
            "b": arrange(b.astype(dtypes.bfloat16)),
            "out": np.zeros((_M, _N), "f4"),
        }
        bits = {name: x if name == "out" else x.view(np.uint16) for name, x in hosts.items()}
        arrays = {name: dpnp.asarray(x, sycl_queue=queue).get_array() for name, x in bits.items()}
        buffers = (Buffer(name, x.dtype) for name, x in hosts.items())
        arguments = *buffers, Size(_M), Size(_N), Size(_K), arrange is np.asfortranarray
        try:
            Launch(_product, arguments, machine.target, _GROUPS, _MEMBERS).prepare(queue)(arrays)
            result = dpnp.asnumpy(arrays["out"])
        except Exception as error:  # a driver may refuse at the build, at the kernel's creation or at the launch
            return f"{type(error).__name__}: {error}"
        if not np.array_equal(result, expected):
            return "a product with a known answer came out wrong"
    return None


@functools.cache
def _confirmed(context: dpctl.SyclContext, device: dpctl.SyclDevice, emulate: str) -> Machine:
    record = devices.describe(device)
    machine = devices.machine_for(record, emulate)
    if record.is_gpu and machine.target.intel and (fault := _trial(dpctl.SyclQueue(context, device), machine)):
        message = (
            f"xetile's {machine.target.name} kernels do not work on {record.name} ({fault}), so it uses slower plain "
            "ones; please report this with the output of `xetile check`"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        return replace(machine, target=fit(PLAIN, record), identity=f"{machine.identity}, plain")
    return machine


def target_of(x: Any) -> Target:
    """The target that kernels on this array's device are lowered for, so that the host can size a grid for it."""
    data = Data()
    data.add("x", x, action="")
    return machine_of(data.queue).target


def machine_of(queue: dpctl.SyclQueue) -> Machine:
    return _confirmed(queue.sycl_context, queue.sycl_device, devices.emulation())
