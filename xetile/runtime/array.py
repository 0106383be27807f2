"""What the runtimes know of `xt.Array`, which holds a type that dpnp or CuPy lacks.

The class is in `interop`, above the operations that it calls. Stored pickles name it as a member of this module.
"""

import pkgutil
from typing import Any

from xetile.base import arrays, dtypes
from xetile.base.dtypes import DType
from xetile.core import Tensor


def __getattr__(name: str) -> Any:
    if name != "Array":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = pkgutil.resolve_name("xetile.interop.array:Array")
    return globals()[name]


def is_held(dtype: DType) -> bool:
    """Whether a SYCL array of this type is an `Array`."""
    return dtype in dtypes.FOREIGN or dtype in dtypes.NARROW


def bits_type(dtype: DType) -> DType:
    return dtypes.uint16 if dtype.itemsize == 2 else dtypes.uint8


def holding(bits: Any, dtype: DType) -> Any:
    return (globals().get("Array") or __getattr__("Array"))(bits, dtype)


def adopt(x: Any, argument: str) -> Tensor:
    if x.dtype not in dtypes.FOREIGN:
        raise TypeError(f"{argument} is {x.dtype}, which is only stored; pass {argument}.astype(xt.bfloat16)")
    tensor = arrays.as_it_lies(x.bits, argument)
    tensor.dtype = x.dtype
    return tensor
