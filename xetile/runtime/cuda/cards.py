"""The driver's calls, and the cards that it has."""

import functools
import importlib
import os
from collections.abc import Iterator
from typing import Any

from xetile.core import ENTRY, Launch, Machine
from xetile.targets.cuda.backend import SM_90
from xetile.targets.cuda.offline import Needs

try:
    driver = importlib.import_module("cuda.bindings.driver")
except ImportError as error:
    raise ImportError("NVIDIA's cards need cuda-bindings; install xetile with its 'cuda' extra") from error

_H100_BANDWIDTH = 3.352e12  # bytes a second
_LEAST_DRIVER = 12040  # for PTX 8.4
_owner = os.getpid()


def check(name: str, status: Any) -> None:
    if status:
        kind = MemoryError if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY else RuntimeError
        raise kind(f"NVIDIA's driver answered {name} with {status.name}")


def call(name: str, *arguments: Any) -> Any:
    status, *results = getattr(driver, name)(*arguments)
    check(name, status)
    return results[0] if results else None


def count() -> int:
    """Of the cards. There are none without a driver."""
    try:
        call("cuInit", 0)
    except (RuntimeError, OSError):
        return 0
    return int(call("cuDeviceGetCount"))


class Card:
    """`with card:` makes its primary context, which PyTorch and CuPy use too, the thread's current one."""

    def __init__(self, index: int) -> None:
        if index >= (found := count()):
            raise RuntimeError(f"there is no cuda:{index}, since NVIDIA's driver shows {found} cards; check nvidia-smi")
        self.index, self._handle = index, call("cuDeviceGet", index)
        self.name = call("cuDeviceGetName", 256, self._handle).partition(b"\0")[0].decode()
        self.version, self.memory = call("cuDriverGetVersion"), call("cuDeviceTotalMem", self._handle)
        self.arch = f"sm_{self._attribute('COMPUTE_CAPABILITY_MAJOR')}{self._attribute('COMPUTE_CAPABILITY_MINOR')}"
        self.cores, self.cache_bytes = self._attribute("MULTIPROCESSOR_COUNT"), self._attribute("L2_CACHE_SIZE")
        self._kernels: dict[str, tuple[Any, Needs]] = {}

    def _attribute(self, name: str) -> int:
        return int(
            call(
                "cuDeviceGetAttribute", getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), self._handle
            )
        )

    @functools.cached_property
    def _context(self) -> Any:
        return call("cuDevicePrimaryCtxRetain", self._handle)

    def is_current(self) -> bool:
        """As it is on a thread where a library has used the card. Entering then has no use."""
        return bool(driver.cuCtxGetCurrent()[1] == self._context)

    def __enter__(self) -> None:
        if os.getpid() != _owner:
            raise RuntimeError("this process was forked after CUDA had started; use the 'spawn' start method")
        call("cuCtxPushCurrent", self._context)

    def __exit__(self, *_: object) -> None:
        driver.cuCtxPopCurrent()

    def facts(self) -> dict[str, object]:
        cuda = f"for CUDA {self.version // 1000}.{self.version % 1000 // 10}"
        return {"device": f"{self.name} ({self.arch})", "driver": cuda, "memory": f"{self.memory / 2**30:.1f} GiB"}

    @functools.cached_property
    def machine(self) -> Machine:
        if self.arch != SM_90.name:
            raise RuntimeError(
                f"cuda:{self.index}, {self.name}, is {self.arch}, but xetile needs sm_90; use an H100 or H200"
            )
        if self.version < _LEAST_DRIVER:
            raise RuntimeError(f"NVIDIA's driver is {self.facts()['driver']}; install one for CUDA 12.4 or later")
        driver_major, bindings_major = self.version // 1000, driver.CUDA_VERSION // 1000
        if driver_major < bindings_major:
            raise RuntimeError(
                f"NVIDIA's driver is {self.facts()['driver']}, but cuda-bindings needs one for CUDA {bindings_major}; "
                f"run pip install 'cuda-bindings<{driver_major + 1}', or update the driver"
            )
        bandwidth = self._attribute("MEMORY_CLOCK_RATE") * self._attribute("GLOBAL_MEMORY_BUS_WIDTH") * 250  # from kHz
        identity = f"{self.name}, {self.cores} cores, driver {self.version}, {SM_90}"
        return Machine(SM_90, self.cores, self.cache_bytes, identity, memory_speed=bandwidth / _H100_BANDWIDTH)

    def kernel(self, launch: Launch) -> tuple[Any, Needs]:
        """And what it needs. The driver compiles the PTX, and has a cache of its own for that."""
        if launch.key not in self._kernels:
            needs = Needs.of(code := launch.code())
            with self:
                function = call("cuModuleGetFunction", call("cuModuleLoadData", code + b"\0"), ENTRY.encode())
                limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                call("cuFuncSetAttribute", function, limit, needs.most_local_bytes)
            self._kernels[launch.key] = function, needs
        return self._kernels[launch.key]


card = functools.cache(Card)


def survey() -> Iterator[tuple[dict[str, object], Machine | None]]:
    for found in map(card, range(count())):
        try:
            yield found.facts() | {"selector": f"cuda:{found.index}"}, found.machine
        except RuntimeError as error:
            yield found.facts() | {"target": f"none: {error}"}, None
