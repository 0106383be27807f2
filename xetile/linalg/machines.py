"""The machine that a queue's kernels are planned for. A GPU gets its fast path only once that has proved to work."""

import functools
import warnings
from dataclasses import replace

import dpctl
import dpnp
import numpy as np

from xetile.hardware import dtypes
from xetile.hardware.architectures import PLAIN, fit
from xetile.linalg import kernels
from xetile.linalg.problem import Problem
from xetile.runtime import devices
from xetile.runtime.devices import Machine
from xetile.runtime.views import View

_M, _N, _K = 40, 80, 80  # ragged against every tile, and legal for block messages
_TUNE = {"wg_tile_shape": (32, 64), "sg_tile_shape": (16, 32), "global_kslicing_ratio": 1}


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
        views = [View.of(name, array, hosts[name].dtype) for name, array in arrays.items()]
        problem = Problem.of(views[0], views[1], views[2], (), dtypes.bfloat16)
        try:
            config = kernels.configurations(problem, _TUNE, machine)[0]
            kernels.launch_of(problem, config, machine).prepare(queue)(arrays)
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


def machine_of(queue: dpctl.SyclQueue) -> Machine:
    return _confirmed(queue.sycl_context, queue.sycl_device, devices.emulation())
