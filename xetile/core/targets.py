"""The table that finds a target by its name. Each is imported when it is first asked for."""

import importlib
from typing import Any

from xetile.core.backend import Machine

# Each of these modules has `machine(name)`, the family's largest common part.
_HOMES = {
    **dict.fromkeys(("cpu", "avx512"), "cpu.backend"),
    **dict.fromkeys(("pvc", "bmg", "dg2", "mtl"), "xe.devices"),
    "sm_90": "cuda.backend",
}
GPU_NAMES = tuple(name for name, home in _HOMES.items() if home != "cpu.backend")


def machine_named(name: Any, argument: str) -> Machine:
    """What calls are planned for where there is no device to ask."""
    if not isinstance(name, str) or name not in _HOMES:
        raise ValueError(f"{argument} is {name!r}, which is not a target; use one of {', '.join(_HOMES)}")
    machine: Machine = importlib.import_module(f"xetile.targets.{_HOMES[name]}").machine(name)
    return machine
