"""Running and compiling small kernels of the tests' own."""

import numpy as np

import xetile as xt
from xetile.core import ENTRY, Buffer, Launch
from xetile.core.adoption import adopt
from xetile.runtime import offline
from xetile.runtime.devices import default_device
from xetile.targets.xe.devices import GPUS


def run(kernel, *arguments, groups=1, sub_groups=1):
    """NumPy arrays reach the kernel as pointers, and are updated from the device afterwards."""
    hosts = {f"x{place}": x for place, x in enumerate(arguments) if isinstance(x, np.ndarray)}
    arrays = {name: xt.asarray(x) for name, x in hosts.items()}
    tree = tuple(Buffer(f"x{i}", x.dtype) if isinstance(x, np.ndarray) else x for i, x in enumerate(arguments))
    launcher = default_device().prepare(Launch(kernel, tree, default_device().machine.target, groups, sub_groups))
    launcher({name: adopt(x, name) for name, x in arrays.items()})
    for name, x in hosts.items():
        x[...] = xt.asnumpy(arrays[name])


def disassemble(work, arch):
    return offline.compile_offline(work.spirv(), ENTRY, arch, work.target.options(work.code()))


def compile_kernel(kernel, arch, *arguments):
    return disassemble(Launch(kernel, arguments, GPUS[arch], 1), arch)


def assert_clean(report, target, doubles=False):
    assert (report.spill_size, report.private_size, report.has_stack_calls) == (0, 0, False)
    assert report.uses_double == doubles
    assert report.simd_size == target.lanes
    assert report.grf_count in ((128, 256) if target.intel else (128,))


def clean_reports(arch, call):
    """Of each kernel that `call` would launch on this Xe GPU."""
    with xt.compiling_for(arch) as kernels:
        call()
    reports = [GPUS[arch].inspect(kernel.code) for kernel in kernels]
    for report in reports:
        assert_clean(report, GPUS[arch])
    return reports
