"""Products of tiles, and the VNNI words in which matrix engines take them."""

from typing import Any, overload

from xetile.base import dtypes
from xetile.base.dtypes import DType
from xetile.compiler.context import emitter
from xetile.compiler.group_tiles import GroupTile
from xetile.compiler.operations import to_tf32
from xetile.compiler.promotion import common_type, is_weak
from xetile.compiler.values import Tile, as_tile
from xetile.tile.shaping import pad

_SUMS = dtypes.float32, dtypes.float64, dtypes.int32, dtypes.int64
_ENGINES = "xmx", "fpu", "tf32", "fp8"


def per_word(dtype: DType) -> int:
    """How many elements share a 32-bit word."""
    return max(1, 4 // dtype.itemsize)


def to_vnni(x: Tile) -> Tile:
    """Packs consecutive rows of 8- or 16-bit elements into 32-bit words, the first row in the lowest bits."""
    if per_word(x.dtype) == 1:
        return x
    if x.shape[0] % per_word(x.dtype):
        raise ValueError(f"{x.shape[0]} rows of {x.dtype} do not fill whole words")
    return emitter().to_vnni(x) if x.words is None else x.words


def from_vnni(words: Tile, dtype: DType) -> Tile:
    """The inverse of `to_vnni`."""
    count = per_word(dtype)
    if count == 1:
        return words
    result = Tile(
        (words.shape[0] * count, words.shape[1]),
        dtype,
        lambda row, block: emitter().unpack(words(row // count, block), row % count, dtype),
    )
    result.words = words
    return result


@overload
def mma(a: Any, b: Any, acc: Tile, engine: str = "xmx") -> Tile: ...
@overload
def mma(a: Any, b: Any, acc: GroupTile, engine: str = "xmx") -> GroupTile: ...
def mma(a: Any, b: Any, acc: Any, engine: str = "xmx") -> Any:
    """`acc + a @ b`, on the matrix engine if the target has one for these types and `engine` is not "fpu".

    float32 operands stay float32 unless `engine` is "tf32". Sums of float32 widen for a float64 operand.
    Three group tiles are multiplied by the whole work-group.
    """
    together = [isinstance(x, GroupTile) for x in (a, b, acc)]
    if any(together) and not all(together):
        raise TypeError("mma takes three group tiles, or three tiles of a sub-group; start the sums with group.zeros")
    if not any(together):
        a, b, acc = as_tile(a, "a"), as_tile(b, "b"), as_tile(acc, "acc")
    if (a.shape[0], a.shape[1], b.shape[1]) != (acc.shape[0], b.shape[0], acc.shape[1]):
        raise ValueError(f"mma cannot add the product of {a.shape} and {b.shape} to {acc.shape}")
    engine = getattr(engine, "name", engine)
    if emitter().guarded and (acc.weak or acc.dtype == dtypes.float32):
        dtype = dtypes.float32 if engine == "tf32" else common_type(a, b, acc)
        acc = acc.astype(dtype).marked(is_weak(dtype, a, b, acc))
    if acc.dtype not in _SUMS or (acc.dtype.kind == "i" and (dtypes.is_float(a.dtype) or dtypes.is_float(b.dtype))):
        raise TypeError(f"mma cannot sum {a.dtype} times {b.dtype} in {acc.dtype}; use float32, or int32 for integers")
    if engine not in _ENGINES or (engine == "tf32" and acc.dtype != _SUMS[0]):
        raise ValueError(f"engine is {engine!r}; use 'xmx', 'fpu', 'fp8', or 'tf32' with float32 sums")
    if all(together):
        return emitter().group.mma(a, b, acc, engine).marked(acc.weak)
    engine = "xmx" if engine == "fp8" else engine
    if engine == "tf32" and not emitter().target.tf32:
        a, b, engine = to_tf32(a), to_tf32(b), "fpu"
    depth = a.shape[1] + -a.shape[1] % emitter().depth(a.dtype, b.dtype, acc.dtype, engine)
    return emitter().mma(pad(a, a.shape[0], depth), pad(b, depth, b.shape[1]), acc, engine).marked(acc.weak)


def fold(a: Tile, b: Tile, acc: Tile) -> Tile:
    """Adds the products `a * b` to `acc`, each to some column of its own row. `row_sum` then gives the dot products."""
    return emitter().fold(a, b, acc)
