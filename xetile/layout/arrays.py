"""How views and tensor maps learn about a caller's array, without importing any array library."""

from collections.abc import Callable
from typing import Any

# Each gives an array's `core.Tensor`. They are `runtime/adoption.py`'s, and `xetile/__init__.py` connects them.
adopt: Callable[..., Any]
adopt_in_place: Callable[[Any, str], Any]
adopt_plainly: Callable[[Any], Any]
reader_for: Callable[[type], Any]
