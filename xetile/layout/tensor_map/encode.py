"""The ways to make a map: UR's two encode functions, and a short one for arrays."""

from collections.abc import Sequence
from typing import Any

from xetile.layout.tensor_map.arrays import memory_of
from xetile.layout.tensor_map.enums import Interleave, L2Promotion, OobFill, Swizzle, as_data_type, numpy_type
from xetile.layout.tensor_map.errors import Result, TensorMapError, refusal
from xetile.layout.tensor_map.handle import STAND_INS, TensorMap, integers


def _encode(**arguments: Any) -> TensorMap:
    """Fills in the defaults that follow from the number of dimensions."""
    extents = arguments["global_dim"]
    if extents is not None:
        extents = arguments["global_dim"] = integers(extents, "global_dim")
    if arguments["rank"] is None:
        arguments["rank"] = len(extents or ())
    if arguments["element_strides"] is None:
        arguments["element_strides"] = (1,) * len(extents or ())
    return TensorMap(**arguments)


def encode_tiled(
    *,
    data_type: Any,
    rank: int | None = None,
    global_address: Any,
    global_dim: Sequence[int],
    global_strides: Sequence[int] = (),
    box_dim: Sequence[int],
    element_strides: Sequence[int] | None = None,
    interleave: Interleave | str | int = "none",
    swizzle: Swizzle | str | int = "none",
    l2_promotion: L2Promotion | str | int = "none",
    oob_fill: OobFill | str | int = "zero",
) -> TensorMap:
    """A map whose box is a block of the tensor, as from `urTensorMapEncodeTiledExp`. Raises `TensorMapError`.

    Index 0 of every sequence is the fastest dimension. `global_strides` are in bytes, and start at dimension 1.
    `global_address` is a device array or, for a map that is only checked or given to CUDA, a number.
    """
    return _encode(kind="tiled", **locals())


def encode_im2col(
    *,
    data_type: Any,
    rank: int | None = None,
    global_address: Any,
    global_dim: Sequence[int],
    global_strides: Sequence[int],
    lower_corner: Sequence[int],
    upper_corner: Sequence[int],
    channels_per_pixel: int,
    pixels_per_column: int,
    element_strides: Sequence[int] | None = None,
    interleave: Interleave | str | int = "none",
    swizzle: Swizzle | str | int = "none",
    l2_promotion: L2Promotion | str | int = "none",
    oob_fill: OobFill | str | int = "zero",
) -> TensorMap:
    """A map whose box has a pixel in each row, as from `urTensorMapEncodeIm2ColExp`. Raises `TensorMapError`.

    The dimensions are C, W, [H, [D,]] N, and the corners start with W. The rest is as in `encode_tiled`.
    """
    return _encode(kind="im2col", **locals())


def from_array(
    x: Any,
    box: Sequence[int],
    *,
    data_type: Any = None,
    element_strides: Sequence[int] | None = None,
    swizzle: Swizzle | str | int = "none",
    l2_promotion: L2Promotion | str | int = "none",
    oob_fill: OobFill | str | int = "zero",
) -> TensorMap:
    """A tiled map over a device array. `box` and `element_strides` are in NumPy's order of axes, as `x.shape` is.

    `data_type` reads the elements as another type of their size, such as "tfloat32".
    """
    memory = memory_of(x, "x")
    rank, size = len(memory.shape), memory.dtype.itemsize
    if data_type is None and memory.dtype.kind == "c":
        raise TypeError(f"x is {memory.dtype}, which no map holds; pass a view of it as real numbers")
    data_type = as_data_type(STAND_INS.get(memory.dtype, memory.dtype) if data_type is None else data_type)
    if numpy_type(data_type).itemsize != size:
        reason = f"data_type {data_type.name.lower()} differs in size from x's {memory.dtype}; use one of {size} bytes"
        raise refusal({"data_type": reason}, Result.INVALID_ARGUMENT)
    box = integers(box, "box")
    steps = (1,) * rank if element_strides is None else integers(element_strides, "element_strides")
    for name, values in ("box", box), ("element_strides", steps):
        if len(values) != rank:
            reason = f"{name} has {len(values)} entries, but x has shape {memory.shape}; give one for each axis"
            raise refusal({"lengths": reason}, Result.INVALID_ARGUMENT)
    extents, strides = memory.shape[::-1], list(memory.strides[::-1])
    if rank and extents[0] > 1 and strides[0] != size and all(extents):
        reason = f"the last axis of x has a stride of {strides[0]} bytes, not {size}; pass a row-major copy of x"
        raise refusal({"contiguous_rows": reason})
    for axis in range(rank):
        if extents[axis] == 1:  # its stride is never used and may be anything, so take one that the rules allow
            strides[axis] = -(-abs(strides[axis - 1]) * extents[axis - 1] // 16) * 16 if axis else size
    try:
        return encode_tiled(
            data_type=data_type,
            global_address=x,
            global_dim=extents,
            global_strides=strides[1:],
            box_dim=box[::-1],
            element_strides=steps[::-1],
            swizzle=swizzle,
            l2_promotion=l2_promotion,
            oob_fill=oob_fill,
        )
    except TensorMapError as error:
        context = f"x of shape {memory.shape} and box={box} make no map, in which dimension 0 is the last axis"
        raise TensorMapError(f"{context}: {error}", error.rules, error.result) from None
