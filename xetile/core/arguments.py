"""A kernel's arguments: a tree of tuples and frozen dataclasses.

The five kinds of leaf below reach the kernel at run time. All else in the tree is a constant, and is compiled in.
"""

import dataclasses
import functools
import struct
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from xetile.base.dtypes import REAL, DType, int32, int64
from xetile.layout.tensor_map import TensorMap

_PLAIN = frozenset([int, bool, str, bytes, type(None)])  # Two equal constants of one such type print alike.
_MOST_TEXTS = 1024
_texts: dict[tuple[Any, ...], str] = {}  # Printing a tree takes several times as long as walking it.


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
    read_only: bool = False


@dataclass(frozen=True)
class Number:
    """A scalar that each launch gives under `name`."""

    name: str
    dtype: DType


@dataclass(frozen=True)
class MapOf:
    """A tensor map for NVIDIA's copy engine, over the array that each launch gives under `name`."""

    name: str
    map: TensorMap  # over the address 0


Leaf = Size | Stride | Buffer | Number | MapOf


def substitute(tree: Any, replace: Callable[[Any], Any], kind: Any = Leaf) -> Any:
    """A copy of `tree` with `replace` applied to each leaf, in the order of the kernel's parameters."""
    if isinstance(tree, kind):
        return replace(tree)
    if type(tree) is tuple:
        return tuple(substitute(item, replace, kind) for item in tree)
    if (names := _fields(tree.__class__)) is not None:
        twin = object.__new__(type(tree))
        vars(twin).update({name: substitute(getattr(tree, name), replace, kind) for name in names})
        return twin
    return tree


class Parameters(NamedTuple):
    """A kernel's parameters: a pointer for each array, any tensor maps, and then one block that holds all scalars.

    The block starts with each array's offset in bytes. Each scalar has the bytes of its own type, in a slot of eight.
    """

    arrays: tuple[str, ...]
    scalars: tuple[Size | Stride | Number, ...]
    maps: tuple[MapOf, ...] = ()

    @classmethod
    def of(cls, leaves: list[Leaf]) -> "Parameters":
        arrays = tuple(dict.fromkeys(leaf.name for leaf in leaves if isinstance(leaf, Buffer)))
        scalars: list[Size | Stride | Number] = [Stride(0)] * len(arrays)
        maps: list[MapOf] = []
        for leaf in leaves:
            if isinstance(leaf, MapOf):
                maps.append(leaf)
            elif not isinstance(leaf, Buffer):
                scalars.append(leaf)
            elif leaf.stored is None:
                scalars.append(Stride(leaf.offset))
            else:
                scalars += Stride(leaf.offset), Size(REAL.index(leaf.stored)), Size(leaf.stored.itemsize)
        return cls(arrays, tuple(scalars), tuple(maps))


class ScalarBlock:
    """The last parameter of a launch, with the planned scalars in place."""

    def __init__(self, parameters: Parameters) -> None:
        scalars = parameters.scalars
        self.planned: list[Any] = [0 if isinstance(x, Number) else int(x) for x in scalars]
        self.numbers = [(at, x.name, _converter(x.dtype)) for at, x in enumerate(scalars) if isinstance(x, Number)]
        self.codes = ["ixxxx" if type(x) is Size else "q" for x in scalars]
        for at, _, _ in self.numbers:
            dtype = type_of(scalars[at])
            self.codes[at] = dtype.char + "xxxx" * (dtype.itemsize == 4)
        self.format = struct.Struct("".join(self.codes))

    def filled(self, values: Mapping[str, Any]) -> list[Any]:
        """The scalars, with this launch's numbers."""
        scalars = self.planned.copy()
        for at, name, convert in self.numbers:
            scalars[at] = convert(values[name])
        return scalars


@functools.cache
def _converter(dtype: DType) -> Callable[[Any], float]:
    """Integers wrap, and floats round, or overflow to infinity."""
    kind: Any = np.ctypeslib.as_ctypes_type(dtype)
    return (lambda x: kind(x).value) if dtype.kind == "f" else lambda x: kind(int(x)).value


def type_of(scalar: Size | Stride | Number) -> DType:
    return scalar.dtype if isinstance(scalar, Number) else int32 if isinstance(scalar, Size) else int64


@functools.cache
def _fields(kind: Any) -> tuple[str, ...] | None:
    return tuple(x.name for x in dataclasses.fields(kind)) if dataclasses.is_dataclass(kind) else None


def _gather(items: Iterable[Any], traits: list[Any], leaves: list[Leaf], arrays: dict[str, int]) -> None:
    """Appends the leaves, and all that the tree's text depends on."""
    for x in items:
        kind: Any = type(x)
        traits.append(kind)
        if kind is Size or kind is Stride or kind is MapOf:
            leaves.append(x)
        elif kind in _PLAIN or isinstance(x, np.dtype):
            traits.append(x)
        elif kind is tuple:
            traits.append(len(x))
            _gather(x, traits, leaves, arrays)
        elif kind is Buffer:
            leaves.append(x)
            traits += x.dtype, arrays.setdefault(x.name, len(arrays)), x.stored is None, x.read_only
        elif kind is Number:
            leaves.append(x)
            traits.append(x.dtype)
        elif (names := _fields(kind)) is not None:
            _gather([getattr(x, name) for name in names], traits, leaves, arrays)
        else:
            traits.append(repr(x))


def flatten(tree: Any) -> tuple[str, list[Leaf]]:
    """A text that is equal for trees that share a kernel, and the leaves."""
    traits: list[Any] = []
    leaves: list[Leaf] = []
    arrays: dict[str, int] = {}
    _gather([tree], traits, leaves, arrays)

    def kind(leaf: Leaf) -> str:
        if isinstance(leaf, Buffer):
            place = f"{leaf.dtype} in array {arrays[leaf.name]}"
            return place + " of any type" * (leaf.stored is not None) + "!" * leaf.read_only
        return "a map" if isinstance(leaf, MapOf) else str(type_of(leaf))

    text = _texts.get(key := tuple(traits))
    if text is None:
        if len(_texts) >= _MOST_TEXTS:
            _texts.clear()
        text = _texts[key] = repr(substitute(tree, kind))
    return text, leaves
