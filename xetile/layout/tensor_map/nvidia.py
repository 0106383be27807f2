"""A map as NVIDIA's driver encodes it, through cuda-bindings."""

import contextlib
import importlib
from collections.abc import Iterator
from enum import IntEnum
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from xetile.layout.tensor_map.handle import TensorMap

_NEEDS = "to_cuda needs an NVIDIA card of sm_90 or later and a driver for CUDA 12 or later"


def _call(driver: Any, name: str, *arguments: Any) -> Any:
    try:
        status, *results = getattr(driver, name)(*arguments)
    except RuntimeError as error:  # the driver's library, or this function of it, is missing
        raise RuntimeError(f"{_NEEDS}, but {name} could not be called: {error}") from error
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"{_NEEDS}; {name} returned {status.name}")
    return results[0] if results else None


@contextlib.contextmanager
def _context(driver: Any) -> Iterator[None]:
    """The thread's current context or, for the time being, the first card's primary one."""
    _call(driver, "cuInit", 0)
    with contextlib.ExitStack() as stack:
        if not int(_call(driver, "cuCtxGetCurrent")):
            device = _call(driver, "cuDeviceGet", 0)
            context = _call(driver, "cuDevicePrimaryCtxRetain", device)
            stack.callback(driver.cuDevicePrimaryCtxRelease, device)
            _call(driver, "cuCtxPushCurrent", context)
            stack.callback(driver.cuCtxPopCurrent)
        yield


def _number(flag: IntEnum) -> int:
    return flag.bit_length() - 1


def encode(map: "TensorMap") -> Any:
    try:
        driver = importlib.import_module("cuda.bindings.driver")
    except ImportError as error:
        raise ImportError("to_cuda needs cuda-bindings; install it with pip install 'xetile[cuda]'") from error
    box: list[Any]
    if map.kind == "tiled":
        name, box = "cuTensorMapEncodeTiled", [[driver.cuuint32_t(x) for x in map.box_dim]]
    else:
        name = "cuTensorMapEncodeIm2col"
        box = [list(map.lower_corner), list(map.upper_corner), map.channels_per_pixel, map.pixels_per_column]
    with _context(driver):
        return _call(
            driver,
            name,
            driver.CUtensorMapDataType(_number(map.data_type)),
            map.rank,
            map.address,
            [driver.cuuint64_t(x) for x in map.global_dim],
            [driver.cuuint64_t(x) for x in map.global_strides or (0,)],  # an empty list would become a null pointer
            *box,
            [driver.cuuint32_t(x) for x in map.element_strides],
            driver.CUtensorMapInterleave(_number(map.interleave)),
            driver.CUtensorMapSwizzle(_number(map.swizzle)),
            driver.CUtensorMapL2promotion(_number(map.l2_promotion)),
            driver.CUtensorMapFloatOOBfill(_number(map.oob_fill)),
        )
