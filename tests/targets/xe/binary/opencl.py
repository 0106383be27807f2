"""Running the controls, which are kernels that xetile's compiler has no part in."""

import functools
from pathlib import Path

import numpy as np

from xetile.targets.interpreter.dispatch import LocalMemory, Pointer
from xetile.targets.interpreter.kernel import Kernel
from xetile.targets.interpreter.memory import Allocation
from xetile.targets.xe import machine_code, ocloc
from xetile.targets.xe.devices import PARTS

HERE = Path(__file__).parent
OPTIONS = "-cl-std=CL3.0 -cl-fp32-correctly-rounded-divide-sqrt"


def aligned(x):
    """A copy that starts a cache line, as a driver's buffers do."""
    block = np.empty(x.nbytes + 64, "u1")
    copy = block[-block.ctypes.data % 64 :][: x.nbytes].view(x.dtype).reshape(x.shape)
    copy[...] = x
    return copy


def _argument(x):
    if isinstance(x, np.ndarray):
        return Pointer(x.ctypes.data, Allocation(x.ctypes.data, x.nbytes, x.flags.writeable))
    return x if isinstance(x, LocalMemory) else np.int32(x).tobytes()


@functools.cache
def _built(module, part, options):
    return ocloc.build(module, part, options)[0]


class Control:
    """The kernel `name` of a file of OpenCL C, or of a module of SPIR-V. A test may change its `assembly`."""

    def __init__(self, part, module, name, options=OPTIONS):
        module = (HERE / module).read_text() if isinstance(module, str) else module
        self.binary, self.assembly = machine_code.loaded(_built(module, part, options), name, part)
        self.name, self.part = name, part

    def __call__(self, *arguments, groups=1, local=32):
        kernel = Kernel(self.binary, self.assembly, self.name, PARTS[self.part].register_bytes // 256, self.name)
        extents = ((x, 1, 1) if isinstance(x, int) else x for x in (groups, local))
        return kernel.run([_argument(x) for x in arguments], *extents)
