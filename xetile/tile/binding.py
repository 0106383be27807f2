"""From a caller's arrays, views and numbers to what a kernel gets for them."""

import functools
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from xetile.base import dtypes
from xetile.compiler.descriptors import Descriptor, Origin
from xetile.compiler.facts import NATURAL, Facts
from xetile.compiler.values import Scalar
from xetile.core import COL_MAJOR, SIZE_LIMIT, Backend, Buffer, Number, Operands, Size, Stride, View, growing, layout_of
from xetile.core.arguments import type_of
from xetile.core.program import Variable
from xetile.core.tensor import is_array
from xetile.core.views import matrix_strides
from xetile.hardware.array_descriptors import ArrayDescriptor, check_rules
from xetile.hardware.tdescriptor import BLOCK, TDescriptor
from xetile.layout.tensor_map import Interleave, OobFill, TensorMap
from xetile.layout.views import NullTensorView, TensorView
from xetile.tile.surfaces.box_maps import BoxMap, MapSurface
from xetile.tile.surfaces.live import Received
from xetile.tile.surfaces.mapped import Mapped


class Fixed:
    """A constant. There is one of these for each value, so its address can stand for the value in a kernel's key."""

    def __init__(self, value: Any) -> None:
        self.value = value

    @staticmethod
    def of(name: str, value: Any) -> "Fixed":
        try:
            return _fixed(
                repr(value), _Frozen(value) if isinstance(value, Mapping) and not isinstance(value, Hashable) else value
            )
        except TypeError:
            raise TypeError(
                f"{name} is a {type(value).__name__}; pass an array, a number, "
                "or a constant that can be hashed, such as a tuple"
            ) from None


class _Frozen(dict[Any, Any]):
    """A copy of a dict, such as a tune dict, that later changes to the caller's do not reach."""

    def __init__(self, items: Mapping[Any, Any]) -> None:
        super().__init__({key: tuple(x) if isinstance(x, list) else x for key, x in items.items()})
        self._hash = hash(tuple(self.items()))

    def __hash__(self) -> int:  # type: ignore[override]
        return self._hash


@functools.cache
def _fixed(_text: str, value: Any) -> Fixed:
    """The text keeps 1, 1.0 and True apart."""
    return Fixed(value)


@dataclass(frozen=True)
class Known:
    """An integer, with what the kernel may assume of it."""

    value: Any
    facts: Facts


@dataclass(frozen=True)
class Operand:
    view: View
    read_only: bool
    extras: tuple[tuple[str, Any], ...] = ()  # a tensor map's
    grows: bool = False  # each call gives its rows and its batch's strides


@dataclass(frozen=True)
class Assembled:
    """An object that the kernel makes by calling a constant with run-time parts."""

    make: Fixed
    parts: tuple[Any, ...]


def has_parts(x: Any) -> bool:
    """Whether it is a tensor descriptor, an epilogue's operation or a list of those, and so never a constant."""
    if type(x) in (list, tuple):
        return bool(x) and all(map(has_parts, x))
    return isinstance(x, TDescriptor) or hasattr(type(x), "taken_apart")


def _together(*parts: Any) -> tuple[Any, ...]:
    return parts


def _tensor_descriptor(name: str, x: TDescriptor, data: Operands) -> Assembled:
    if not isinstance(x, ArrayDescriptor):
        raise TypeError(f"{name} has a bare address, and no type or device; make it with hardware.tdesc_of(array, ...)")
    data.add(name, x.array, action="")
    d, array = x.decode(), data.arrays[name]
    d, (low, high) = d._replace(base=d.base - x.origin + array.pointer), array.byte_bounds
    check_rules(d, array.dtype, name)
    if d.base < low or d.base + (d.height - 1) * d.pitch + d.width > high:
        raise ValueError(
            f"{name} reaches outside its array, with {d}; mend its words, or use tdesc_of on another array"
        )
    data.values[name] = array.restrided((1,), (1,), skip=d.base - array.pointer)
    words = d.width - 1, d.height - 1, d.pitch - 1, d.offset_x, d.offset_y
    data.values |= {f"{name} word {at}": word for at, word in enumerate(words)}
    facts = NATURAL, NATURAL, NATURAL, Facts.of_argument(d.offset_x), Facts.of_argument(d.offset_y)
    numbers = (Known(Number(f"{name} word {at}", dtypes.int32), known) for at, known in enumerate(facts))
    make = Received(int(x.words[BLOCK]), array.itemsize < 4 and d.height * array.itemsize % 4 == 0)
    return Assembled(Fixed.of(name, make), (Buffer(name, array.dtype, read_only=not array.writable), *numbers))


def describe(name: str, x: Any, data: Operands) -> Any:
    """All that a kernel depends on of a run-time argument, whose contents go into `data`."""
    if isinstance(x, TensorView) or is_array(x):
        view = data.add(name, x, action="")
        sizes = growing.sizes_of(data.arrays[name])
        data.values |= {f"{name} size {at}": size for at, size in enumerate(sizes)}
        return Operand(view, not data.arrays[name].writable, grows=bool(sizes))
    if isinstance(x, TensorMap):
        boxes = replace(BoxMap.of(x, f"{name} boxes", name), nbytes=x.box_nbytes)
        data.add(f"{name} boxes", x.array, name)
        if x.kind != "tiled" or x.interleave is not Interleave.NONE:
            return boxes
        view, nan_fill = data.add(name, x, action=""), x.oob_fill is OobFill.REQUEST_ZERO_FMA
        extras = ("boxes", boxes), ("box", x.box_dim[::-1]), ("tf32", view.tf32), ("nan_fill", nan_fill)
        return Operand(view, not data.arrays[name].writable, extras)
    if isinstance(x, TDescriptor):
        return _tensor_descriptor(name, x, data)
    if has_parts(x):
        make, parts = (_together, x) if isinstance(x, list | tuple) else x.taken_apart()
        return Assembled(Fixed.of(name, make), tuple(describe(f"{name}[{at}]", y, data) for at, y in enumerate(parts)))
    if isinstance(x, bool | np.bool_ | NullTensorView):
        return Fixed.of(name, x)
    if isinstance(x, int | np.integer):
        if not -(2**63) <= (number := int(x)) < 2**63:
            raise ValueError(f"{name} does not fit in 64 bits; use a smaller integer")
        data.values[name] = x if isinstance(x, Variable) else number
        narrow = abs(number) <= SIZE_LIMIT and not isinstance(x, np.int64)
        return Known(Number(name, dtypes.int32 if narrow else dtypes.int64), Facts.of_argument(number))
    if isinstance(x, float | np.floating | dtypes.bfloat16.type):
        data.values[name] = x if isinstance(x, Variable) else float(x)
        return Number(name, dtypes.float32)
    return Fixed.of(name, x)


def as_matrices(view: View) -> View:
    """A vector is one row."""
    return view.take([*[None] * (2 - len(view.shape)), *range(len(view.shape))])


def views_in(described: tuple[Any, ...]) -> dict[str, View]:
    """Those of the arguments, by name."""
    found = {x.view.name: as_matrices(x.view) for x in described if isinstance(x, Operand)}
    for x in (x for x in described if isinstance(x, Assembled)):
        found |= views_in(x.parts)
    return found


def _surface(operand: Operand, target: Backend) -> Descriptor | Mapped:
    view, dtype = operand.view, operand.view.dtype
    if dtype.kind == "c":
        raise TypeError(f"{view.name} is {dtype}, but tiles hold real numbers; pass its .real and .imag")
    if max(view.shape, default=0) > SIZE_LIMIT:
        raise ValueError(
            f"{view.name} has shape {view.shape}, beyond the limit of {SIZE_LIMIT:,} on an axis; reshape it"
        )
    base: Any = Buffer(view.name, dtype, read_only=operand.read_only)
    view = as_matrices(view)
    if view.mapping is not None:
        return Mapped.of(base, view.mapping, view.operation, view.hints)
    view = view if all(view.shape) else view._replace(strides=(0,) * len(view.shape))
    sizes: list[Any] = [Size(view.shape[-2]), *map(Stride, view.strides[:-2])]
    if operand.grows:
        sizes = [Number(f"{view.name} size {at}", type_of(x)) for at, x in enumerate(sizes)]
    rows, cols, batch = sizes[0], Size(view.shape[-1]), tuple(zip(map(Size, view.shape[:-2]), sizes[1:], strict=True))
    blocks = all(view.shape) and target.takes_blocks(view)
    reason = "" if blocks or not all(view.shape) else target.gather_reason(view)
    more: dict[str, Any] = {"batch": batch, "hints": view.hints, "promotion": view.promotion, **dict(operand.extras)}
    more |= {"whole_words": blocks and target.has_whole_words(view), "gather_reason": reason}
    more["alignment"] = target.alignment_of(view)
    if not (operand.extras or operand.grows) and all(view.shape) and target.can_map(view):
        more["origin"] = Origin(view.name, layout_of(view) == COL_MAJOR)
    return (MapSurface if operand.extras else Descriptor)(base, rows, cols, *matrix_strides(view), blocks, **more)


def arguments(described: tuple[Any, ...], target: Backend) -> tuple[Any, ...]:
    def argument(x: Any) -> Any:
        if isinstance(x, Assembled):
            return replace(x, parts=arguments(x.parts, target))
        return _surface(x, target) if isinstance(x, Operand) else x

    return tuple(map(argument, described))


def with_doubles(given: tuple[Any, ...]) -> tuple[Any, ...]:
    """With the floats among the arguments as float64."""

    def argument(x: Any) -> Any:
        if isinstance(x, Assembled):
            return replace(x, parts=with_doubles(x.parts))
        return replace(x, dtype=dtypes.float64) if isinstance(x, Number) else x

    return tuple(map(argument, given))


def received(x: Any) -> Any:
    """An argument inside the kernel."""
    if isinstance(x, Fixed):
        return x.value
    if isinstance(x, Assembled):
        return x.make.value(*map(received, x.parts))
    if isinstance(x, Known):
        return Scalar(x.value.dtype, x.value.register, x.facts)
    for extent in x.shape if isinstance(x, Descriptor | Mapped) else ():
        extent.facts = NATURAL
    if isinstance(x, Descriptor) and x.alignment:
        x.shape[-2 if x.column_major else -1].facts = Facts(max(1, x.alignment // x.dtype.itemsize), True)
    return x
