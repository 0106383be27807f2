"""Unified Runtime's tensor maps: a tensor in memory, and the box that one copy moves. They need no device."""

from xetile.layout.tensor_map.encode import encode_im2col, encode_tiled, from_array
from xetile.layout.tensor_map.enums import DataType, Interleave, L2Promotion, OobFill, Swizzle
from xetile.layout.tensor_map.errors import Result, TensorMapError
from xetile.layout.tensor_map.handle import TensorMap

__all__ = [
    "DataType",
    "Interleave",
    "L2Promotion",
    "OobFill",
    "Result",
    "Swizzle",
    "TensorMap",
    "TensorMapError",
    "encode_im2col",
    "encode_tiled",
    "from_array",
]
