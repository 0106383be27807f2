"""The table from an array's library to the runtime that describes its arrays. Each is imported when it is first met."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from xetile.base.dtypes import DType
    from xetile.core.tensor import Tensor

    Adopter = Callable[[Any, str], Tensor | None]

# By the package of an array's class. Each module has `adopt(array, argument)`, and may have `reader_for(its class)`.
_RUNTIMES = {
    "dpnp": "xetile.runtime.sycl.device",
    "xetile": "xetile.runtime.array",
    "cupy": "xetile.runtime.cuda.libraries",
    "torch": "xetile.runtime.pytorch",
    "numpy": "xetile.runtime.host",
}
_ANY_PRODUCER = "xetile.runtime.producers"
adopters: dict[type, Adopter] = {}  # by the classes of arrays that have been met
_dtypes: dict[tuple[type, Any], DType] = {}  # by such a class and its own name for a type

# The marks of a tensor whose values are not plainly its memory. Only code that asks `adopt` for such a one gets it.
CONJUGATED, NEGATED = 1, 2
MISFIT = 4  # No kernel can take it as it lies, and its strides are in bytes.
SIGNS, ALL_MARKS = CONJUGATED | NEGATED, CONJUGATED | NEGATED | MISFIT


def runtime_of(kind: type) -> Any:
    """The module for this class of arrays, or None if it is no such class."""
    if not (hasattr(kind, "__dlpack__") and hasattr(kind, "__dlpack_device__")):
        return None
    packages = (base.__module__.partition(".")[0] for base in kind.__mro__ if hasattr(base, "nbytes"))
    return pkgutil.resolve_name(next((_RUNTIMES[name] for name in packages if name in _RUNTIMES), _ANY_PRODUCER))


def as_it_lies(x: Any, argument: str) -> Tensor:
    """The array's `Tensor`, with whatever marks it has."""
    adopter = adopters.get(type(x))
    if adopter is None and (runtime := runtime_of(type(x))) is not None:
        adopter = adopters[type(x)] = runtime.adopt
    tensor = None if adopter is None else adopter(x, argument)
    if tensor is None:
        kind = f"{type(x).__module__}.{type(x).__name__}".removeprefix("builtins.")
        mend = "pass one" if x is None or isinstance(x, str | bytes | dict | set) else f"pass xt.asarray({argument})"
        raise TypeError(f"{argument} is a {kind}, not an array; {mend}")
    return tensor


def dtype_of(x: Any, argument: str) -> DType:
    """It takes a tenth of the time of adopting the array."""
    key = type(x), getattr(x, "dtype", None)
    if key[0] not in adopters or key[1] is None:
        return as_it_lies(x, argument).dtype
    if key not in _dtypes:
        _dtypes[key] = as_it_lies(x, argument).dtype
    return _dtypes[key]


def cause_of_marks(x: Tensor) -> str:
    if x.marks & MISFIT:
        return "has elements that are not aligned, or that are not a whole number of elements apart"
    return "is only marked as conjugated or negated"


def adopt_in_place(x: Any, argument: str) -> Tensor:
    """For a view, a tensor map or a descriptor, each of which describes the array's own memory."""
    tensor = as_it_lies(x, argument)
    if tensor.marks:
        raise ValueError(f"{argument} {cause_of_marks(tensor)}, so its memory cannot be described; pass a plain copy")
    return tensor
