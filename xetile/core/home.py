"""Where xetile keeps its kernel cache and its tuning file."""

import functools
import os
import sys
import time
from collections.abc import Hashable
from pathlib import Path

IMPORTED = time.time()  # with the package

TUNING_FILE = "tuning.json"

# The variables of `os.environ`, as bytes. Its own `get` takes as long as a tenth of a small call to find none.
environment: dict[bytes, bytes] = os.environ._data  # type: ignore[attr-defined]


@functools.cache
def _folder(chosen: str | None, caches: str | None, user: str | None) -> Path:
    return Path(chosen or Path(caches or Path(user or Path.home(), ".cache"), "xetile"))


def home() -> Path:
    chosen = os.environ.get("XETILE_HOME")
    return (
        _folder(chosen, None, None)
        if chosen
        else _folder(None, os.environ.get("XDG_CACHE_HOME"), os.environ.get("HOME"))
    )


@functools.cache
def _tuning_path(*_settings: bytes | None) -> str:
    return f"{home()}/{TUNING_FILE}"


def tuning_stamp() -> Hashable:
    """A value that changes whenever the tuning file does, or XETILE_HOME. It costs one `os.stat`."""
    file = _tuning_path(environment.get(b"XETILE_HOME"), environment.get(b"XDG_CACHE_HOME"), environment.get(b"HOME"))
    try:
        status = os.stat(file)
    except OSError as error:
        return file, error.errno
    return file, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


_expiry, _stamp = 0.0, ""


def recent_tuning_stamp() -> str:
    """As `tuning_stamp`, but it may miss another process's change for a millisecond. Text keeps its hash."""
    global _expiry, _stamp
    if time.monotonic() > _expiry:
        _stamp = sys.intern(repr(tuning_stamp()))
        _expiry = time.monotonic() + 1e-3
    return _stamp


def forget_tuning_stamp() -> None:
    global _expiry
    _expiry = 0.0
