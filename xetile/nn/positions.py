"""What depends on a token's position: rotary embeddings, and its place in a cache."""

from typing import Any

import ml_dtypes
import numpy as np

from xetile import tile
from xetile.base import dtypes
from xetile.base.checks import as_flag
from xetile.core import cdiv, round_up
from xetile.core.public import planned
from xetile.epilogue.formulas import saturate
from xetile.kernels.sums import sum_type
from xetile.linalg.integers import check_known
from xetile.nn import pages
from xetile.nn.arrays import Arrays
from xetile.nn.attention import add_cache, add_scale
from xetile.tile import Index, Shape


def _grid(x: Any, arrays: Arrays) -> tuple[tuple[int, int, int], int]:
    """Over the batch, the heads and the sequence; and the tokens of a work-group."""
    share = max(1, arrays.target.habits.copy_block // (2 * x.shape[3]))
    return (*x.shape[:2], cdiv(x.shape[2], share)), share


def _tokens(x: Any, share: Index) -> tuple[Index, Index]:
    return tile.group_id(2) * share, tile.minimum((tile.group_id(2) + 1) * share, x.rows)


def _piece(cols: int, arrays: Arrays) -> Shape:
    """A GPU waits for each, so there a head is best one piece."""
    width = arrays.target.width
    return 1, width if arrays.target.habits.long_pieces else min(round_up(cols, width), 8 * width)


def _position(positions: Any, token: Index) -> Any:
    """-1 if it does not fit 32 bits."""
    position = tile.item(tile.load(positions, tile.group_id(0), token, (1, 1))).astype(dtypes.int64)
    return tile.where((position >= 0) & (position < pages.MOST_KEYS), position, -1).astype(dtypes.int32)


@tile.kernel(streams=True)
def _rope(
    first: Any, second: Any, cos: Any, sin: Any, positions: Any, left: Any, right: Any, share: int, shape: tile.Constant
) -> None:
    own, dtype = (tile.group_id(0), tile.group_id(1)), sum_type(first, cos, sin)
    for token in range(*_tokens(first, share)):
        position = token if positions is None else _position(positions, token)
        for col in range(0, first.cols, shape[1]):
            x, y = (tile.load(half[own], token, col, shape).astype(dtype) for half in (first, second))
            c, s = (tile.load(table, position, col, shape).astype(dtype) for table in (cos, sin))
            tile.store(left[own], token, col, x * c - y * s)
            tile.store(right[own], token, col, y * c + x * s)


@planned
def rope(x: Any, cos: Any, sin: Any, interleaved: bool = False, *, positions: Any = None, out: Any = None) -> Any:
    """Turns each pair of the last axis of `x`, which is (batch, heads, sequence, depth), by its token's angle.

    The tables are (sequence, depth / 2). Pair i is elements i and i + depth / 2 or, if `interleaved`, 2i and 2i + 1.
    `positions`, of (batch, sequence), names each token's row in tables of any length. A negative one marks padding,
    and gives zeros. One past the end is refused if the host knows it, and on a device gives zeros too.
    """
    x, cos, sin = (arrays := Arrays(x=x, cos=cos, sin=sin)).given
    batch, _, tokens, depth = arrays.expect("x", ("batch", "heads", "sequence", "depth"))
    if depth % 2:
        raise ValueError(f"x has a depth of {depth}, but its elements turn in pairs; use an even depth")
    positions, given = arrays.integers("positions", positions, (batch, tokens))
    rows, _ = arrays.expect("sin", arrays.expect("cos", (tokens if positions is None else "positions", depth // 2)))
    room = min(rows, pages.MOST_KEYS)
    check_known(lambda x: pages.check_positions(x, room, "cos and sin", "pass longer tables"), given)
    halves = (
        (np.s_[::2], np.s_[1::2]) if as_flag(interleaved, "interleaved") else (np.s_[: depth // 2], np.s_[depth // 2 :])
    )
    out = arrays.result(x.shape, x.dtype, out)
    if x.size:
        grid, share = _grid(x, arrays)
        _rope[grid](
            *(x[..., at] for at in halves),
            cos,
            sin,
            positions,
            *(out[..., at] for at in halves),
            share,
            _piece(depth // 2, arrays),
        )
    return arrays.wrap(out)


@tile.function
def _put(x: Any, token: Index, cache: Any, row: Index, factor: Any, scales: Any, shape: Shape) -> None:
    """With `scales`, each key gets the one that just fits it."""
    dtype = sum_type(x)
    most = float((ml_dtypes.finfo if dtypes.is_float(cache.dtype) else np.iinfo)(cache.dtype).max)
    if scales is not None:
        reach = tile.zeros(shape, dtype)
        for col in range(0, x.cols, shape[1]):
            reach = tile.maximum(reach, abs(tile.load(x, token, col, shape).astype(dtype)))
        factor = (tile.reduce(reach, "max", 1) / most).astype(scales.dtype)
        tile.store(scales, row, 0, factor)
    for col in range(0, x.cols, shape[1]):
        y = tile.load(x, token, col, shape)
        y = y if factor is None else tile.where(y == 0, 0, y.astype(dtype) / factor)
        if cache.dtype in dtypes.FLOAT8:
            y = tile.maximum(tile.minimum(y, most), -most)
        tile.store(cache, row, col, saturate(y, cache.dtype) if cache.dtype == dtypes.int8 else y)


@tile.kernel(streams=True)
def _write(
    k: Any,
    v: Any,
    k_cache: Any,
    v_cache: Any,
    positions: Any,
    table: Any,
    k_factor: Any,
    v_factor: Any,
    k_scales: Any,
    v_scales: Any,
    share: int,
    shape: tile.Constant,
) -> None:
    own = tile.group_id(0), tile.group_id(1)
    for token in range(*_tokens(k, share)):
        place, row, known = own, _position(positions, token), True
        if table is not None:
            page, row = divmod(row, k_cache.rows)
            place, known = (
                (tile.item(tile.load(table, own[0], page, (1, 1))), own[1]),
                (page >= 0) & (page < table.cols),
            )
        if known & (row >= 0):
            for x, cache, factor, scales in (k, k_cache, k_factor, k_scales), (v, v_cache, v_factor, v_scales):
                _put(x[own], token, cache[place], row, factor, None if scales is None else scales[place], shape)


@planned
def write_cache(
    k: Any,
    v: Any,
    k_cache: Any,
    v_cache: Any,
    positions: Any,
    *,
    block_table: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
) -> None:
    """Puts new keys and values, of (batch, heads, sequence, depth), into caches as `attention` reads them.

    `positions` is (batch, sequence). A token whose position is negative is left out, so padding can be marked with -1.
    A position or a page beyond the cache is refused if the host knows it, and on a device its token is left out too.
    A scale is a number, which the elements are divided by. Or it is an array with the shape of an 8-bit cache's first
    three axes, and gets each new key's own scale.
    """
    k, v = (arrays := Arrays(k=k, v=v)).given
    batch, heads, tokens, depth = arrays.expect("k", ("batch", "heads", "sequence", "depth"))
    width = arrays.expect("v", (batch, heads, tokens, "depth"))[-1]
    table, given_table = arrays.integers("block_table", block_table, (batch, "pages"))
    caches = [add_cache(arrays, name, x) for name, x in (("k_cache", k_cache), ("v_cache", v_cache))]
    sides = arrays.expect("k_cache", (batch if table is None else "pages", heads, "keys", depth))[:3]
    arrays.expect("v_cache", (*sides, width))
    positions, given_positions = arrays.integers("positions", positions, (batch, tokens))
    arrays.expect("positions", (batch, tokens))
    room = sides[2] * (1 if table is None else table.shape[1])
    pages.check_room(room, "k_cache", table is not None)
    holder = "k_cache" if table is None else "block_table"
    check_known(lambda x: pages.check_positions(x, room, holder, "pass a longer one"), given_positions)
    check_known(lambda x, y: pages.check_written_pages(x, y, sides[0], sides[2]), given_table, given_positions)
    factors, scales = zip(
        add_scale(arrays, "k_scale", k_scale, caches[0]), add_scale(arrays, "v_scale", v_scale, caches[1]), strict=True
    )
    for name, cache, factor, own in zip("kv", caches, factors, scales, strict=True):
        if factor == 0 or (own is not None and cache.itemsize > 1):
            raise ValueError(
                f"{name}_scale is 0, or an array for a cache of {cache.dtype}; use another number, or an 8-bit cache"
            )
        arrays.expect(f"{name}_scale", sides, optional=True)
    arrays.check_written("k_cache", "v_cache", "k_scale", "v_scale")
    if k.size and v.size and all(sides):
        grid, share = _grid(k, arrays)
        _write[grid](k, v, *caches, positions, table, *factors, *scales, share, _piece(max(depth, width), arrays))
