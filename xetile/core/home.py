"""Where xetile keeps its kernel cache and its tuning file."""

import ctypes
import functools
import os
import time
from pathlib import Path

IMPORTED = time.time()  # with the package

# An environment variable as bytes, or None. `os.environ` takes as long as a tenth of a small call to find none.
getenv = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.c_char_p)(("getenv", ctypes.CDLL(None)))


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
