"""The tensor map itself."""

import functools
from collections.abc import Mapping, Set
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

import numpy as np

from xetile.base import dtypes
from xetile.base.checks import as_integer
from xetile.base.dtypes import DType
from xetile.layout.tensor_map import nvidia, rules
from xetile.layout.tensor_map.arrays import Memory, memory_of
from xetile.layout.tensor_map.enums import (
    DataType,
    Interleave,
    L2Promotion,
    OobFill,
    Swizzle,
    as_data_type,
    as_flag,
    numpy_type,
    spelling,
)
from xetile.layout.tensor_map.errors import Result, refusal
from xetile.layout.tensor_map.geometry import PIECE, Geometry, geometry_of

STAND_INS = {dtypes.int8: DataType.UINT8, dtypes.bool_: DataType.UINT8, dtypes.int16: DataType.UINT16}  # UR lacks them

_FLAGS = {"interleave": Interleave, "swizzle": Swizzle, "l2_promotion": L2Promotion, "oob_fill": OobFill}
_OWN = {
    "tiled": ("box_dim",),
    "im2col": ("lower_corner", "upper_corner", "channels_per_pixel", "pixels_per_column"),
}
_FEWER_THAN_RANK = {
    "global_dim": 0,
    "global_strides": 1,
    "box_dim": 0,
    "lower_corner": 2,
    "upper_corner": 2,
    "element_strides": 0,
}


def integers(values: Any, argument: str) -> tuple[int, ...]:
    try:
        items = None if isinstance(values, str | bytes | Set | Mapping) else list(values)
    except TypeError:
        items = None
    if items is None:
        raise TypeError(f"{argument} must be a sequence of integers, not {values!r}")
    return tuple(as_integer(item, f"{argument}[{place}]") for place, item in enumerate(items))


@dataclass(frozen=True, kw_only=True, repr=False)
class TensorMap:
    """A checked, immutable map, made by `encode_tiled`, `encode_im2col` or `from_array`. It keeps its array alive.

    Index 0 of every tuple is the fastest dimension. The fields of the other kind of map are empty or 0.
    """

    kind: Literal["tiled", "im2col"]
    data_type: DataType
    rank: int
    global_address: Any = field(compare=False)
    global_dim: tuple[int, ...]
    global_strides: tuple[int, ...]
    box_dim: tuple[int, ...] = ()
    lower_corner: tuple[int, ...] = ()
    upper_corner: tuple[int, ...] = ()
    channels_per_pixel: int = 0
    pixels_per_column: int = 0
    element_strides: tuple[int, ...]
    interleave: Interleave
    swizzle: Swizzle
    l2_promotion: L2Promotion
    oob_fill: OobFill
    address: int = field(init=False)  # `global_address` as a number
    dtype: DType = field(init=False)  # of the elements, for NumPy

    def __post_init__(self) -> None:
        if self.kind not in _OWN:
            raise ValueError(f"kind={self.kind!r} is neither 'tiled' nor 'im2col'; use encode_tiled or encode_im2col")
        names = self._arguments()
        for name in names:
            if (name == "global_address" or name in _FEWER_THAN_RANK) and getattr(self, name) is None:
                raise refusal({"null_pointer": f"{name} is None; give it a value"}, Result.INVALID_NULL_POINTER)
        for name in names:
            vars(self)[name] = self._normal(name, getattr(self, name))
        memory = None if self.array is None else memory_of(self.array, "global_address", "an integer or a device array")
        vars(self).update(address=self.global_address if memory is None else memory.address, dtype=self._type(memory))
        rules.check_rank(self.rank, self.kind, self.interleave)
        for name, fewer in _FEWER_THAN_RANK.items():
            if name in names and (count := len(getattr(self, name))) != self.rank - fewer:
                reason = f"{name} has {count} entries, but rank={self.rank}; give it {self.rank - fewer}"
                raise refusal({"lengths": reason}, Result.INVALID_ARGUMENT)
        rules.check(self, memory)

    def _arguments(self) -> list[str]:
        """Those of the function that encodes this kind of map."""
        foreign = "kind", *_OWN["im2col" if self.kind == "tiled" else "tiled"]
        return [x.name for x in fields(self) if x.init and x.name not in foreign]

    @staticmethod
    def _normal(name: str, value: Any) -> Any:
        if name == "data_type":
            return as_data_type(value)
        if name in _FLAGS:
            return as_flag(_FLAGS[name], value, name)
        if name in _FEWER_THAN_RANK:
            return integers(value, name)
        if name == "global_address" and not isinstance(value, int | float | np.generic):
            return value
        return as_integer(value, name)

    def _type(self, memory: Memory | None) -> DType:
        if memory is not None and STAND_INS.get(memory.dtype) is self.data_type:
            return memory.dtype
        return numpy_type(self.data_type)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is encoded anew, because a copy of the array lies elsewhere."""
        return functools.partial(TensorMap, **{name: getattr(self, name) for name in ("kind", *self._arguments())}), ()

    def __repr__(self) -> str:
        texts = {name: repr(spelling(getattr(self, name))) for name in ("data_type", *_FLAGS)}
        texts["global_address"] = f"{self.address:#x}" if self.array is None else f"<array at {self.address:#x}>"
        pairs = (f"{name}={texts.get(name) or getattr(self, name)}" for name in self._arguments())
        return f"TensorMap(kind={self.kind!r}, {', '.join(pairs)})"

    @property
    def array(self) -> Any:
        """The device array that holds the tensor, or None for a map over a bare address."""
        return None if isinstance(self.global_address, int) else self.global_address

    @property
    def box_nbytes(self) -> int:
        """The size of a buffer that holds the box, with the padding of a swizzle, at any `smem_offset`."""
        geometry = self._geometry
        unit = geometry.swizzle + PIECE
        return -(-geometry.rows * geometry.pitch // unit) * unit

    @functools.cached_property
    def _geometry(self) -> Geometry:
        return geometry_of(self)

    def _tensor(self, argument: str = "map") -> tuple[tuple[int, ...], tuple[int, ...], DType]:
        """The shape, strides in elements and type of a plain tiled map's tensor, in NumPy's order of axes."""
        if self.kind != "tiled" or self.interleave is not Interleave.NONE:
            what = "an im2col map" if self.kind == "im2col" else "a map with interleave"
            raise ValueError(f"{argument} is {what}, which is no strided array; use a tiled map without interleave")
        strides = (1, *(stride // self.dtype.itemsize for stride in self.global_strides))
        return self.global_dim[::-1], strides[::-1], self.dtype

    def to_cuda(self, global_address: int | None = None) -> Any:
        """The same map as a `cuda.bindings.driver.CUtensorMap`, encoded by NVIDIA's driver.

        `global_address` is where the tensor lies in the CUDA device's memory. The default is the map's own address.
        """
        address = self.address if global_address is None else as_integer(global_address, "global_address")
        return nvidia.encode(replace(self, global_address=address))
