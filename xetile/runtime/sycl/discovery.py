"""From a SYCL device to the target that its kernels are lowered for."""

import contextvars
import functools
import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import dpctl
import dpctl.utils

from xetile.core import Backend, Machine
from xetile.core.targets import machine_named
from xetile.runtime.sycl.dry_run import is_dry_run
from xetile.runtime.sycl.installation import OLDEST_DRIVER, Unseen, unseen_gpus
from xetile.targets.cpu import backend as cpu
from xetile.targets.xe import devices as xe
from xetile.targets.xe.backend import XeBackend
from xetile.targets.xe.trial import trial

_BINARY = ":binary"
_EMULATED = *xe.GPUS, "avx512", *(part + _BINARY for part in xe.PARTS)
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
class DeviceRecord:
    """What a driver says about a device."""

    name: str
    driver: str
    is_gpu: bool
    compute_units: int
    pci_id: int = 0  # of an Intel GPU
    fp64: bool = True
    local_memory: int = 64 << 10
    max_work_group_size: int = 1024
    cache_bytes: int = 1 << 20
    fewest_lanes: int = 8  # of a sub-group
    cpu_flags: frozenset[str] = frozenset()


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
    flags = frozenset(
        flag for flag in cpu.processor_flags() if "avx512" not in flag or device.native_vector_width_float >= 16
    )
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
        fewest_lanes=min(device.sub_group_sizes, default=1),
        cpu_flags=frozenset() if device.is_gpu else _cpu_flags(device),
    )


def fitted(target: XeBackend, device: DeviceRecord) -> XeBackend:
    return target.fitted(device.fp64, device.local_memory, device.max_work_group_size)


def target_for(device: DeviceRecord) -> Backend:
    return (
        fitted(xe.target_for(device.pci_id), device) if device.is_gpu else cpu.target_for(device.name, device.cpu_flags)
    )


def machine_for(device: DeviceRecord, emulate: str = "") -> Machine:
    if emulate and emulate not in _EMULATED:
        raise ValueError(f"XETILE_EMULATE={emulate!r} is not a target; unset it or use one of {', '.join(_EMULATED)}")
    if emulate and device.is_gpu:
        raise ValueError(f"XETILE_EMULATE runs on the CPU device, not on {device.name}; unset it or use device='cpu'")
    target, cores = target_for(device), device.compute_units
    if emulate.endswith(_BINARY):
        part = emulate.removesuffix(_BINARY)
        target = replace(xe.PARTS[part], interpreted=part)
        cores = xe.XE_CORES[target.name]
    elif emulate:
        model = machine_named(emulate, "XETILE_EMULATE")
        target, cores = replace(model.target, emulated=True), model.cores if emulate in xe.GPUS else cores
    elif device.is_gpu:  # its driver counts vector engines
        cores = max(1, cores // (8 if target.block_2d else 16))
    return Machine(target, cores, device.cache_bytes, f"{device.name}, {cores} cores, driver {device.driver}, {target}")


@functools.cache
def confirmed(context: dpctl.SyclContext, device: dpctl.SyclDevice, emulate: str, open_queue: Any) -> Machine:
    """A GPU gets its fast path only once that has proved to work on `open_queue(a new queue)`."""
    machine, dry = machine_for(record := describe(device), emulate), is_dry_run()
    fast = record.is_gpu and xe.target_for(record.pci_id).intel
    at_once = contextvars.Context().run  # The call that asks may be one that is only planned, or recorded.
    fault = fast and at_once(trial, open_queue(dpctl.SyclQueue(context, device)), machine.target, checked=not dry)
    if fault:
        message = (
            f"xetile's {machine.target.name} kernels do not work on {record.name} with driver {record.driver} "
            f"({fault}), so it uses slower plain ones. They need {OLDEST_DRIVER} or later. If you have that, please "
            "send us the file from `xetile report -o report.txt`"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        return replace(machine, target=fitted(xe.PLAIN, record), identity=f"{machine.identity}, plain")
    # dpctl does not tell of a matrix engine. Every Intel GPU whose sub-groups start at 16 lanes is new enough for one.
    if record.pci_id and record.is_gpu and not fast and record.fewest_lanes == 16:
        message = (
            f"xetile does not know {record.name} (PCI ID {record.pci_id:#06x}), so it uses slower plain kernels and "
            "not the matrix engine. Update xetile, or send us the file from `xetile report -o report.txt`"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    if not (record.is_gpu or emulate or os.environ.get("ONEAPI_DEVICE_SELECTOR")):
        for gpu in _unseen()[:1]:
            message = f"xetile is using the CPU, because SYCL does not see {gpu.name}: {gpu.cause}; {gpu.mend}. "
            warnings.warn(message + "To choose the CPU, set ONEAPI_DEVICE_SELECTOR=opencl:cpu", RuntimeWarning, 1)
    return machine


def _unseen() -> list[Unseen]:
    return unseen_gpus({describe(device).pci_id for device in dpctl.get_devices(device_type="gpu")})


def facts(device: dpctl.SyclDevice) -> dict[str, object]:
    record = describe(device)
    return {
        "device": record.name + (f" (PCI ID {record.pci_id:#06x})" if record.pci_id else ""),
        "driver": f"{record.driver} ({device.backend.name})",
        "memory": f"{device.global_mem_size / 2**30:.1f} GiB",
    }


def survey() -> Iterator[tuple[dict[str, object], Machine | None]]:
    """Each device, with nothing run on it."""
    for gpu in _unseen():
        yield {"device": gpu.name, "NOT USABLE": gpu.cause, "mend": gpu.mend}, None
    default = default_queue().sycl_device
    for device in dpctl.get_devices():
        machine = machine_for(describe(device), "" if device.is_gpu else os.environ.get("XETILE_EMULATE", ""))
        yield facts(device) | {"selector": device.filter_string + " (the default)" * (device == default)}, machine
