"""The calls that go from a room to a later one. `xetile/__init__.py` connects each, and the first is in `layout`."""

from collections.abc import Callable
from typing import Any

from xetile.core.backend import Machine
from xetile.hardware.dtypes import DType

machine_named: Callable[[Any, str], Machine]  # for `Kernel.compile`
matmul: Callable[..., Any]  # for `Array.__matmul__`
convert: Callable[[Any, DType], Any]  # for `Array.astype`
arithmetic: Callable[..., Any]  # for `Array`'s operators
as_operator: Callable[[str, Any, dict[str, Any]], Any]  # a call as one of PyTorch's operators; None if there is none
without_gradient: Callable[[str, Any, list[Any], list[Any]], Any]  # ties a result and written tensors to the inputs
