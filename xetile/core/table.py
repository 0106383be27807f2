"""The one table from signatures to loaded programs."""

import os
import threading
from collections.abc import Hashable

from xetile.core.device import Device
from xetile.core.loading import LoadedProgram

MOST_PROGRAMS = 4096
_MOST_DEVICES = 16  # Nothing tells when a SYCL queue is dropped, and a program keeps its device alive.

# False marks a call that cannot be planned. A reader needs no lock, and an entry is whole or absent, even after Ctrl-C.
programs: dict[Hashable, LoadedProgram | bool] = {}
_keys: dict[Device | None, set[Hashable]] = {}  # of each device's programs, with the last to have got one last
_lock = threading.RLock()


def enter(key: Hashable, program: LoadedProgram | bool, device: Device | None) -> None:
    """The oldest entries make room."""
    with _lock:
        _keys[device] = keys = _keys.pop(device, set())
        keys.add(key)
        programs[key] = program
        while len(_keys) > _MOST_DEVICES:
            for old in _keys.pop(next(iter(_keys))):
                programs.pop(old, None)
        while len(programs) > MOST_PROGRAMS:
            oldest = next(iter(programs))
            del programs[oldest]
            for keys in _keys.values():
                keys.discard(oldest)


os.register_at_fork(after_in_child=programs.clear)  # Planning again tells the child that its device is of no use.
