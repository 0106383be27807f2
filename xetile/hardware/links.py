"""The calls that go from this room to a later one. `xetile/__init__.py` connects each."""

from collections.abc import Callable
from typing import Any

adopt_in_place: Callable[[Any, str], Any]  # a caller's array as a `Tensor`
blank_descriptor: Callable[[Any, Any], Any]  # in a kernel, for an element type and a pointer
descriptor_of: Callable[[Any, int], Any]  # in a kernel, for a matrix and a block's word
