"""What a plan knows of a tensor: everything but its data."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from xetile.base import dtypes
from xetile.base.checks import in_range
from xetile.base.dtypes import DType
from xetile.core import Operands, Tensor, View
from xetile.core.program import check_each_call
from xetile.layout.maps import IndexMap, packed_strides
from xetile.layout.transforms import integers


def _dtype(dtype: Any, argument: str, allowed: tuple[DType, ...] = dtypes.FLOATS + dtypes.COMPLEX) -> DType:
    if (kind := dtypes.as_dtype(dtype, argument)) not in allowed:
        raise TypeError(f"{argument} is {kind}; use one of {', '.join(map(str, allowed))}, or call xt.einsum")
    return kind


def _strides(extents: tuple[int, ...], strides: Any, order: str, argument: str) -> tuple[int, ...]:
    if order not in ("C", "F"):
        raise ValueError(f"order is {order!r}; use 'F' for the first mode fastest, or 'C' for the last")
    if strides is None:
        return packed_strides(extents) if order == "C" else packed_strides(extents[::-1])[::-1]
    if len(given := integers(strides, argument)) != len(extents):
        raise ValueError(f"{argument} has {len(given)} items for {len(extents)} modes; give one for each")
    if IndexMap.strided(extents, given).collides:
        raise ValueError(f"{argument} is {given}, so elements of extents {extents} overlap; use larger strides")
    return given


def same_strides(shape: Sequence[int], first: Sequence[int], second: Sequence[int]) -> bool:
    return all(extent == 1 or x == y for extent, x, y in zip(shape, first, second, strict=True))


@dataclass(frozen=True, init=False)
class TensorDescriptor:
    """Extents, strides in elements, and a type. Omitted strides are packed, and as in cuTENSOR column-major.

    `alignment`, in bytes, is a promise about each array's address, which every execution checks.
    """

    _view: View
    alignment: int

    def __init__(
        self,
        extents: Sequence[int],
        strides: Any = None,
        dtype: Any = "float32",
        *,
        order: str = "F",
        alignment: int = 1,
    ) -> None:
        shape = integers(extents, "extents")
        if in_range(alignment, "alignment", 1, 1 << 30).bit_count() != 1:
            raise ValueError(f"alignment is {alignment}; use a power of two")
        view = View("", _dtype(dtype, "dtype"), shape, _strides(shape, strides, order, "strides"))
        vars(self).update(_view=view, alignment=int(alignment))

    @classmethod
    def of(cls, x: Any) -> Self:
        """Of an array or a view, whatever its strides."""
        view, descriptor = Operands().add("x", x, action=""), object.__new__(cls)
        if not all(view.shape):
            raise ValueError(f"x has shape {view.shape}, and plans take no empty tensor; call xt.einsum")
        _dtype(view.dtype, "x")
        vars(descriptor).update(_view=view._replace(name="", misalignment=0, hints=None), alignment=1)
        return descriptor

    @property
    def extents(self) -> tuple[int, ...]:
        return self._view.shape

    @property
    def strides(self) -> tuple[int, ...] | None:
        """None for a view that strides cannot describe."""
        index = self._view.map
        return self._view.strides if self._view.mapping is None else index.steps if index.is_strided else None

    @property
    def dtype(self) -> DType:
        return self._view.dtype

    @property
    def nbytes(self) -> int:
        return self._view.nbytes

    def _check(self, view: View, array: Tensor) -> None:
        own, name = self._view, view.name
        if view.dtype != own.dtype:
            raise TypeError(
                f"{name} is {view.dtype}, but the plan is for {own.dtype}; convert it, or make another plan"
            )
        if view.shape != own.shape:
            raise ValueError(f"{name} has extents {view.shape}, but the plan is for {own.shape}; make another plan")
        if view.map != own.map and not (view.map.is_strided and view.map.steps == own.map.steps and own.map.is_strided):
            raise ValueError(
                f"{name} does not lie in memory as the plan's tensor does (strides {view.strides} and {own.strides}); "
                f"describe it with TensorDescriptor.of({name}), or give its descriptor order='C'"
            )
        check_each_call(functools.partial(self._check_address, name), array)

    def _check_address(self, name: str, array: Tensor) -> None:
        if array.pointer % self.alignment:
            raise ValueError(f"{name} is not aligned to the {self.alignment} bytes of its descriptor; promise less")

    def __repr__(self) -> str:
        return f"TensorDescriptor(extents={self.extents}, strides={self.strides}, dtype={self.dtype})"


@dataclass(frozen=True, init=False, repr=False)
class BlockSparseTensorDescriptor:
    """`sections` has, for each mode, the extents that it is cut into. Block i is at the sections `coordinates[i]`.

    `strides` has those of each block. Omitted, each block is packed, and as in cuTENSOR column-major.
    """

    sections: tuple[tuple[int, ...], ...]
    coordinates: tuple[tuple[int, ...], ...]
    dtype: DType
    strides: tuple[tuple[int, ...], ...]

    def __init__(
        self, sections: Any, coordinates: Any, dtype: Any = "float32", strides: Any = None, *, order: str = "F"
    ) -> None:
        cuts = tuple(integers(x, f"sections[{mode}]") for mode, x in enumerate(_listed(sections, "sections")))
        if not all(cuts):
            raise ValueError("sections has a mode with no section; give each at least one")
        places = tuple(integers(x, f"coordinates[{i}]", 0) for i, x in enumerate(_listed(coordinates, "coordinates")))
        for block, place in enumerate(places):
            if len(place) != len(cuts) or any(number >= len(cut) for number, cut in zip(place, cuts, strict=True)):
                counts = tuple(map(len, cuts))
                raise ValueError(f"coordinates[{block}] is {place}, but the modes have {counts} sections; stay in them")
        if len(set(places)) < len(places):
            raise ValueError("coordinates lists a block twice; add the two up, and list it once")
        given = [None] * len(places) if strides is None else _listed(strides, "strides")
        if len(given) != len(places):
            raise ValueError(f"strides has {len(given)} items for {len(places)} blocks; give one tuple for each")
        kind = _dtype(dtype, "dtype", (dtypes.float32, dtypes.float64, *dtypes.COMPLEX))
        vars(self).update(sections=cuts, coordinates=places, dtype=kind)
        vars(self)["strides"] = tuple(
            _strides(self.block_extents(block), x, order, f"strides[{block}]") for block, x in enumerate(given)
        )

    @property
    def extents(self) -> tuple[int, ...]:
        return tuple(map(sum, self.sections))

    @functools.cached_property
    def _geometries(self) -> list[tuple[tuple[int, ...], tuple[int, ...]]]:
        """Each block's extents and strides."""
        return [(self.block_extents(block), strides) for block, strides in enumerate(self.strides)]

    @functools.cached_property
    def _distinct_geometries(self) -> set[tuple[tuple[int, ...], tuple[int, ...]]]:
        return set(self._geometries)

    def block_extents(self, block: int) -> tuple[int, ...]:
        return tuple(cut[number] for cut, number in zip(self.sections, self.coordinates[block], strict=True))

    @property
    def nbytes(self) -> int:
        """Of the stored blocks."""
        return sum(math.prod(self.block_extents(block)) for block in range(len(self.coordinates))) * self.dtype.itemsize

    def __repr__(self) -> str:
        return (
            f"BlockSparseTensorDescriptor(extents={self.extents}, {len(self.coordinates)} blocks, dtype={self.dtype})"
        )


def _listed(items: Any, argument: str) -> list[Any]:
    if isinstance(items, str) or not hasattr(items, "__iter__"):
        raise TypeError(f"{argument} is {items!r}; use a list of tuples")
    return list(items)
