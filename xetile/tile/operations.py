"""Operations on tiles beyond Python's operators."""

import functools
from collections.abc import Sequence
from typing import Any

from xetile.hardware import dtypes
from xetile.hardware.dtypes import DType
from xetile.tile.context import emitter
from xetile.tile.values import Shape, Tile, Value, cast, common_type, elementwise, lift, scalar

exp, log, tanh, erf, sqrt, rint = (
    functools.partial(elementwise, name) for name in ("exp", "log", "tanh", "erf", "sqrt", "rint")
)


power = functools.partial(elementwise, "pow")


def minimum(x: Any, y: Any) -> Any:
    """NaN if either is, as in NumPy."""
    return elementwise("min", x, y) if isinstance(x, Value) or isinstance(y, Value) else min(x, y)


def maximum(x: Any, y: Any) -> Any:
    """NaN if either is, as in NumPy."""
    return elementwise("max", x, y) if isinstance(x, Value) or isinstance(y, Value) else max(x, y)


def where(condition: Any, x: Any, y: Any) -> Any:
    if not isinstance(condition, Value):
        return x if condition else y
    kinds = {value.dtype for value in (x, y) if isinstance(value, Value)}
    same = isinstance(x, Value) and isinstance(y, Value) and len(kinds) == 1
    dtype = kinds.pop() if same else common_type(x, y)
    return lift(emitter().math.select, dtype, condition.astype(dtypes.bool_), cast(x, dtype), cast(y, dtype))


def to_tf32(x: Tile) -> Tile:
    """float32 rounded to 10 bits of mantissa."""
    result: Tile = lift(emitter().math.round_to_tf32, dtypes.float32, x.astype(dtypes.float32))
    return result


def indices(shape: Shape) -> tuple[Tile, Tile]:
    """Each element's row, as one column, and its column, as one row."""
    rows = Tile((shape[0], 1), dtypes.int32, lambda row, _: emitter().splat(scalar(row).register))
    return rows, Tile((1, shape[1]), dtypes.int32, lambda _, block: emitter().columns(block))


def interleave_rows(*tiles: Tile) -> Tile:
    """Row 0 of each tile, then row 1 of each, and so on."""
    (rows, cols), count = tiles[0].shape, len(tiles)
    return Tile((rows * count, cols), tiles[0].dtype, lambda row, block: tiles[row % count](row // count, block))


def concatenate_rows(tiles: Sequence[Tile]) -> Tile:
    """Tiles of one shape, one below another."""
    rows, cols = tiles[0].shape
    return Tile((rows * len(tiles), cols), tiles[0].dtype, lambda row, block: tiles[row // rows](row % rows, block))


def concatenate_columns(tiles: Sequence[Tile]) -> Tile:
    """Tiles of one shape and of whole registers, side by side."""
    (rows, cols), blocks = tiles[0].shape, tiles[0].blocks
    return Tile(
        (rows, cols * len(tiles)), tiles[0].dtype, lambda row, block: tiles[block // blocks](row, block % blocks)
    )


def multiply_add(x: Any, y: Any, z: Any) -> Any:
    """`x * y + z`, rounded once."""
    return elementwise("fma", x, y, z)


def exchange_columns(x: Tile, mask: int) -> Tile:
    """Column j takes the place of column `j ^ mask`, within a register."""
    return Tile(x.shape, x.dtype, lambda row, block: emitter().exchange(x(row, block), mask))


def row_sum(x: Tile) -> Tile:
    """Each row's sum, as one column."""
    width = emitter().target.width
    if x.shape[1] % width:
        raise ValueError(f"row_sum needs a multiple of {width} columns, not {x.shape[1]}")
    parts = [Tile((x.shape[0], width), x.dtype, lambda row, _, j=j: x(row, j)) for j in range(x.blocks)]  # type: ignore[misc]
    total: Tile = functools.reduce(lambda left, right: left + right, parts)
    for step in reversed(range(width.bit_length() - 1)):
        total = total + exchange_columns(total, 1 << step)
    return Tile((x.shape[0], 1), total.dtype, total)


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


def mma(a: Tile, b: Tile, acc: Tile, engine: str = "xmx") -> Tile:
    """`acc + a @ b`, on the matrix engine if the target has one for these types and `engine` is not "fpu".

    float32 operands stay float32 unless `engine` is "tf32".
    """
    if (a.shape[0], a.shape[1], b.shape[1]) != (acc.shape[0], b.shape[0], acc.shape[1]):
        raise ValueError(f"mma cannot add the product of {a.shape} and {b.shape} to {acc.shape}")
    if engine == "tf32" and not emitter().target.tf32:
        a, b, engine = to_tf32(a), to_tf32(b), "fpu"
    return emitter().mma(a, b, acc, engine)


def fold(a: Tile, b: Tile, acc: Tile) -> Tile:
    """Adds the products `a * b` to `acc`, each to some column of its own row. `row_sum` then gives the dot products."""
    return emitter().fold(a, b, acc)
