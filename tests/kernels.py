"""Running and compiling small kernels of the tests' own."""

import dpnp
import numpy as np

import xetile as xt
from xetile.hardware.architectures import GPUS
from xetile.runtime import launch, offline
from xetile.runtime.arguments import Buffer
from xetile.runtime.array import unwrap
from xetile.tile.launching import Launch
from xetile.tile.machines import machine_of


def run(kernel, *arguments, groups=1, sub_groups=1):
    """NumPy arrays reach the kernel as pointers, and are updated from the device afterwards."""
    hosts = {f"x{place}": x for place, x in enumerate(arguments) if isinstance(x, np.ndarray)}
    arrays = {name: xt.asarray(x) for name, x in hosts.items()}
    tree = tuple(Buffer(f"x{i}", x.dtype) if isinstance(x, np.ndarray) else x for i, x in enumerate(arguments))
    queue = dpnp.empty(1).sycl_queue
    launcher = Launch(kernel, tree, machine_of(queue).target, groups, sub_groups).prepare(queue)
    launcher({name: unwrap(x, name)[0] for name, x in arrays.items()})
    for name, x in hosts.items():
        x[...] = xt.asnumpy(arrays[name])


def disassemble(work, arch):
    return offline.compile_offline(work.spirv(), launch.ENTRY, arch, launch.build_options(work.target))


def compile_kernel(kernel, arch, *arguments):
    return disassemble(Launch(kernel, arguments, GPUS[arch], 1), arch)


def assert_clean(report, target, doubles=False):
    assert (report.spill_size, report.private_size, report.has_stack_calls) == (0, 0, False)
    assert report.uses_double == doubles
    assert report.simd_size == target.lanes
    assert report.grf_count == 256 or not target.intel
