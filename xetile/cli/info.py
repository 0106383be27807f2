"""`xetile info`: versions, folders, and the target chosen for each device."""

import argparse
import os
import platform
from importlib import metadata

import dpctl

from xetile.hardware.home import home
from xetile.runtime import devices, offline
from xetile.tuning import store

_PACKAGES = ("xetile", "dpnp", "dpctl", "numba", "numba-dpex", "intel-opencl-rt", "numpy")
_VARIABLES = ("XETILE_EMULATE", "XETILE_HOME", "ONEAPI_DEVICE_SELECTOR", "CL_CONFIG_CPU_TARGET_ARCH")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def show(facts: dict[str, object]) -> None:
    print("\n".join(f"{name:26}{value}" for name, value in facts.items()), flush=True)


def software() -> dict[str, object]:
    """The versions, and those environment variables that are set and bear on the kernels."""
    versions = {name: next((x.version for x in metadata.distributions(name=name)), "absent") for name in _PACKAGES}
    settings = {name: os.environ[name] for name in _VARIABLES if os.environ.get(name)}
    return {**versions, "python": platform.python_version(), "system": platform.platform(), **settings}


def hardware(device: dpctl.SyclDevice, machine: devices.Machine) -> dict[str, object]:
    record = devices.describe(device)
    return {
        "device": record.name + (f" (PCI ID {record.pci_id:#06x})" if record.pci_id else ""),
        "driver": f"{record.driver} ({device.backend.name})",
        "memory": f"{device.global_mem_size / 2**30:.1f} GiB",
        "target": machine.target,
        "cores": machine.cores,
        "float64": "yes" if machine.target.fp64 else "no",
    }


def _tuning_file() -> str:
    try:
        store.timings("", "")
    except store.TuningFileError as error:
        return str(error)
    return f"{store.path()}{'' if store.path().exists() else ' (not written yet)'}"


def run(args: argparse.Namespace) -> int:
    ocloc = offline.find_ocloc() or "not on PATH"
    show(software() | {"ocloc": ocloc, "home": home(), "tuning file": _tuning_file()})
    default = devices.default_queue().sycl_device
    for device in dpctl.get_devices():
        machine = devices.machine_for(devices.describe(device), "" if device.is_gpu else devices.emulation())
        print()
        show(hardware(device, machine) | {"selector": device.filter_string + " (the default)" * (device == default)})
    return 0
