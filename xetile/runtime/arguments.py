"""A kernel's arguments: a tree of tuples and frozen dataclasses.

The four kinds of leaf below reach the kernel at run time. Everything else in the tree is a constant, and is compiled in.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from xetile.hardware.dtypes import DType


class Size(int):
    """A 32-bit integer that is fixed when the launch is planned."""


class Stride(int):
    """A 64-bit integer that is fixed when the launch is planned."""


@dataclass(frozen=True)
class Buffer:
    """A pointer to `offset` bytes into the array that each launch gives under `name`.

    With `stored`, memory holds that type and the kernel sees `dtype`. One kernel then serves every stored type.
    """

    name: str
    dtype: DType
    offset: int = 0
    stored: DType | None = None


@dataclass(frozen=True)
class Number:
    """A scalar that each launch gives under `name`."""

    name: str
    dtype: DType


Leaf = Size | Stride | Buffer | Number


def substitute(tree: Any, replace: Callable[[Leaf], Any]) -> Any:
    """A copy of `tree` with `replace` applied to each leaf, in the order of the kernel's parameters."""
    if isinstance(tree, Leaf):
        return replace(tree)
    if type(tree) is tuple:
        return tuple(substitute(item, replace) for item in tree)
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        twin = object.__new__(type(tree))
        vars(twin).update({f.name: substitute(getattr(tree, f.name), replace) for f in dataclasses.fields(tree)})
        return twin
    return tree


def flatten(tree: Any) -> tuple[str, list[Leaf]]:
    """A text that is equal for trees that share a kernel, and the leaves."""
    leaves: list[Leaf] = []

    def kind(leaf: Leaf) -> str:
        leaves.append(leaf)
        if isinstance(leaf, Buffer):
            return f"{leaf.dtype}*" if leaf.stored is None else f"any* as {leaf.dtype}"
        return str(leaf.dtype) if isinstance(leaf, Number) else type(leaf).__name__

    return repr(substitute(tree, kind)), leaves
