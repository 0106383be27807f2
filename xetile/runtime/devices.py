"""From a SYCL device to the target that its kernels are lowered for."""

import functools
import os
from dataclasses import dataclass, replace
from pathlib import Path

import dpctl
import dpctl.utils

from xetile.hardware.architectures import AVX512, GPUS, DeviceRecord, Target, cores_of, target_for

_EMULATED = {name: replace(target, emulated=True) for name, target in (GPUS | {"avx512": AVX512}).items()}

# The CPU runtime can be told to compile for an older processor, and then still reports the real one's vector width.
_AVX512 = {"avx2", "avx512f", "avx512bw"}
_FLAGS_OF_ARCH = {
    "corei7": set[str](),
    "corei7-avx": set[str](),
    "core-avx2": {"avx2"},
    "skx": _AVX512,
    "cascadelake": _AVX512 | {"avx512_vnni"},
    "icelake-client": _AVX512 | {"avx512_vnni"},
    "icelake-server": _AVX512 | {"avx512_vnni"},
}


@dataclass(frozen=True)
class Machine:
    """A device as the planner sees it."""

    target: Target
    cores: int
    cache_bytes: int  # a CPU core's second-level cache
    identity: str  # device and driver, as the tuning file names them


def default_queue() -> dpctl.SyclQueue:
    try:
        return dpctl.get_device_cached_queue(dpctl.select_default_device())
    except dpctl.SyclDeviceCreationError:
        raise RuntimeError(
            "no SYCL device was found; install intel-opencl-rt (CPU) or Intel's GPU driver, "
            "and check that ONEAPI_DEVICE_SELECTOR does not hide it"
        ) from None


def _cpu_flags(device: dpctl.SyclDevice) -> frozenset[str]:
    """The processor's instructions that its driver also compiles for."""
    line = next(line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("flags"))
    flags = frozenset(flag for flag in line.split() if "avx512" not in flag or device.native_vector_width_float >= 16)
    return flags.intersection(_FLAGS_OF_ARCH.get(os.environ.get("CL_CONFIG_CPU_TARGET_ARCH", ""), flags))


@functools.cache
def describe(device: dpctl.SyclDevice) -> DeviceRecord:
    return DeviceRecord(
        name=device.name.strip(),
        driver=device.driver_version,
        is_gpu=device.is_gpu,
        compute_units=device.max_compute_units,
        pci_id=dpctl.utils.intel_device_info(device).get("device_id", 0) if device.is_gpu else 0,
        fp64=device.has_aspect_fp64,
        local_memory=device.local_mem_size,
        max_work_group_size=device.max_work_group_size,
        cache_bytes=device.global_mem_cache_size,
        cpu_flags=frozenset() if device.is_gpu else _cpu_flags(device),
    )


def emulation() -> str:
    return os.environ.get("XETILE_EMULATE", "")


def machine_for(device: DeviceRecord, emulate: str = "") -> Machine:
    if emulate and emulate not in _EMULATED:
        raise ValueError(f"XETILE_EMULATE={emulate!r} is not a target; unset it or use one of {', '.join(_EMULATED)}")
    if emulate and device.is_gpu:
        raise ValueError(f"XETILE_EMULATE runs on the CPU device, not on {device.name}; unset it or use device='cpu'")
    target = _EMULATED[emulate] if emulate else target_for(device)
    cores = cores_of(device, target)
    return Machine(target, cores, device.cache_bytes, f"{device.name}, {cores} cores, driver {device.driver}, {target}")
