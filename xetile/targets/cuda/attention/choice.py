"""The tiles of attention on sm_90."""

import math

from xetile import group
from xetile.base import dtypes
from xetile.core import cdiv, round_up
from xetile.kernels.attention import Tiling
from xetile.kernels.heads import Attention
from xetile.targets.attention import attend
from xetile.targets.cuda.attention import decoding

_DEEPEST = 256  # of the queries that local memory holds, and of the results that the registers do


def _keys(call: Attention, depth: int, width: int) -> int:
    """As many as local memory has two stages for, beside those of a mask, and the registers have scores for."""
    mask_bytes = 0 if call.mask is None or call.form.has_one_row else call.mask.dtype.itemsize
    if max(depth, width) <= 128:
        return 128 if mask_bytes <= 2 and call.is_plain else 64
    return 64 if call.mask is not None or not call.is_plain else 96 if max(depth, width) <= 192 else 80


def _on_wgmma(call: Attention) -> Tiling:
    (batch, heads, queries, width), depth = call.out.shape, round_up(call.q.shape[-1], 16)
    width, cores = round_up(cdiv(width, cdiv(width, _DEEPEST)), 16), call.out.device.machine.cores
    is_even = not call.form.causal and call.window is None
    is_light = max(depth, width) <= 64 and call.is_plain and call.mask is None and is_even

    def waves(groups: int) -> float:
        """The time, in that of one warp group alone. Two or three hide each other's softmax."""
        return math.ceil(batch * heads * cdiv(queries, 64 * groups) / cores) * (1, 1.35, 1.85)[groups - 1]

    groups = min((3, 2, 1)[not is_light :], key=waves)
    is_many = batch * heads * cdiv(queries, 64 * groups) > cores
    is_paired = call.form.causal and call.window is None and is_many and depth <= 128 and call.mask is None
    return Tiling(
        64 * groups,
        _keys(call, depth, width),
        depth,
        width,
        group.Layout((4 * groups, 1), 16),
        is_quick=True,
        overlaps=True,
        is_paired=is_paired,
        is_persistent=is_paired or not call.form.causal or call.window is not None,
        resident=1,
    )


def attention(call: Attention) -> None:
    if call.is_decoding:
        return decoding.launch(call.with_heads_as_queries())
    out, depth, width = call.out, round_up(call.q.shape[-1], 16), round_up(call.v.shape[-1], 32)
    is_halves = out.dtype in dtypes.HALVES and all(call.multiplied_as(x) == out.dtype for x in (call.q, call.k, call.v))
    if is_halves and depth <= _DEEPEST:
        tiling = _on_wgmma(call)
        return attend(call, tiling, tiling.queries // 16)
    rows = 16 if is_halves else 8
    team, width = min(8, cdiv(out.shape[2], rows)), min(width, 256 // out.dtype.itemsize)
    return attend(call, Tiling(team * rows, 32, depth, width, group.Layout((team, 1)), 1, is_halves), team)
