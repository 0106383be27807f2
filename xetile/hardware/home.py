"""Where xetile keeps its kernel cache and its tuning file."""

import os
from pathlib import Path


def home() -> Path:
    chosen = os.environ.get("XETILE_HOME")
    return Path(chosen or os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "xetile"))
