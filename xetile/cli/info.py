"""`xetile info`: versions, folders, and the target chosen for each device."""

import argparse
import os
import platform
from importlib import metadata

import xetile
from xetile.core import Machine
from xetile.core.home import home
from xetile.runtime import offline
from xetile.runtime.devices import survey
from xetile.tuning import store

_PACKAGES = ("dpnp", "dpctl", "numba", "numba-dpex", "intel-opencl-rt", "llvmlite", "cuda-bindings", "numpy")
_VARIABLES = (
    "XETILE_DEVICE",
    "XETILE_DRY_RUN",
    "XETILE_EMULATE",
    "XETILE_HOME",
    "ONEAPI_DEVICE_SELECTOR",
    "CL_CONFIG_CPU_TARGET_ARCH",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def lines(facts: dict[str, object]) -> list[str]:
    return [f"{name:26}{value}" for name, value in facts.items()]


def show(facts: dict[str, object]) -> None:
    print("\n".join(lines(facts)), flush=True)


def software() -> dict[str, object]:
    """The versions, and those environment variables that are set and bear on the kernels."""
    versions = {name: next((x.version for x in metadata.distributions(name=name)), "absent") for name in _PACKAGES}
    settings = {name: os.environ[name] for name in _VARIABLES if os.environ.get(name)}
    return {
        "xetile": xetile.__version__,
        **versions,
        "python": platform.python_version(),
        "system": platform.platform(),
        **settings,
    }


def hardware(facts: dict[str, object], machine: Machine) -> dict[str, object]:
    return facts | {"target": machine.target, "cores": machine.cores, "float64": "yes" if machine.target.fp64 else "no"}


def _tuning_file() -> str:
    try:
        store.timings("", "")
    except store.TuningFileError as error:
        return str(error)
    return f"{store.path()}{'' if store.path().exists() else ' (not written yet)'}"


def run(args: argparse.Namespace) -> int:
    ocloc = offline.find_ocloc() or "not on PATH"
    show(software() | {"ocloc": ocloc, "home": home(), "tuning file": _tuning_file()})
    for facts, machine in survey():
        print()
        show(hardware(facts, machine) if machine else facts)
    return 0
