"""The tiles of attention on sm_90."""

from xetile import group
from xetile.base import dtypes
from xetile.core import cdiv, round_up
from xetile.kernels.attention import Tiling
from xetile.kernels.attention_backward import Tilings
from xetile.kernels.heads import Attention
from xetile.targets.attention import attend
from xetile.targets.cuda.attention import decoding
from xetile.targets.cuda.tiling import can_map

_DEEPEST = 256  # of the queries that local memory holds, and of the results that the registers do
_SHORT = 128  # keys, that cannot repay splitting
_FEWEST, _LEAST = 32, 1 << 20  # queries, and multiplications for the scores, that repay products of their own


def _mask_bytes(call: Attention) -> int:
    """Of an element, where it goes through local memory."""
    return 0 if call.mask is None or call.form.has_one_row else int(call.mask.dtype.itemsize)


def _keys(call: Attention, side: int) -> int:
    """As many as local memory has two stages for, beside those of a mask, and the registers have scores for."""
    if side <= 128:
        return 128 if _mask_bytes(call) <= 2 and call.is_plain else 64
    return 96 if side <= 192 and call.mask is None and call.is_plain else 64


def _on_wgmma(call: Attention) -> Tiling:
    """Shallow heads spend most time on their softmax, and do best with more warps in place of an overlap."""
    (batch, heads, queries, width), depth = call.out.shape, round_up(call.q.shape[-1], 16)
    width, cores = round_up(cdiv(width, cdiv(width, _DEEPEST)), 16), call.out.device.machine.cores
    side, groups = max(depth, width), 1 if batch * heads * cdiv(queries, 64) <= cores or queries <= 64 else 2
    blocks = batch * heads * cdiv(queries, 64 * groups)
    is_boxed = call.is_plain and all(can_map(x.view(""), x.dtype) for x in (call.q, call.k, call.v))
    resident = 2 if side <= 64 and groups == 2 and blocks > cores and is_boxed and _mask_bytes(call) <= 2 else 1
    is_even = not call.form.causal or call.window is not None
    is_paired = not is_even and blocks > resident * cores and side <= 128 and not _mask_bytes(call)
    return Tiling(
        64 * groups,
        64 if resident > 1 else _keys(call, side),
        depth,
        width,
        group.Layout((4 * groups, 1), 16),
        is_quick=True,
        overlaps=resident == 1,
        is_paired=is_paired,
        is_persistent=is_paired or (is_even and side <= 128 and not (resident > 1 and _mask_bytes(call))),
        resident=resident,
    )


def stores_scores(call: Attention, can_split: bool) -> bool:
    """A plain product would read the keys that lie past a request's length."""
    deepest = _DEEPEST if call.q.dtype in dtypes.HALVES else _DEEPEST // 2 * (can_split and call.keys > _SHORT)
    is_large = call.q.shape[2] >= _FEWEST and call.q.size * call.keys >= _LEAST
    is_plain = call.is_plain and call.lengths is None and call.q.itemsize > 1
    return is_plain and is_large and max(call.q.shape[-1], call.v.shape[-1]) > deepest


def for_gradients(call: Attention) -> Tilings:
    """Both gradients by a block of keys stay in the registers, beside its scores and the gradient by those."""
    depth = round_up(max(call.q.shape[-1], call.v.shape[-1]), 32)
    if call.q.dtype == dtypes.float64:
        tiling = Tiling(64, 16, 32, min(depth, 64), group.Layout((4, 1)), 1)
        return Tilings(tiling, tiling, 4, is_in_steps=True, are_apart=True)
    if call.q.dtype not in dtypes.HALVES:
        tiling = Tiling(32, 32, 32, min(depth, 64), group.Layout((8, 1)), 1)
        return Tilings(tiling, tiling._replace(queries=64, keys=16), 8, is_in_steps=True, are_apart=True)
    width, is_deep = round_up(cdiv(depth, cdiv(depth, 128)), 32), depth > _DEEPEST
    rows = 128 if depth <= 128 else 64
    tiling = Tiling(rows, 64, 64 if is_deep else depth, width, group.Layout((rows // 16, 1), 16), is_quick=True)
    is_even = not call.form.causal or call.window is not None
    is_light = depth <= 128 and call.mask is None and call.softcap is None  # it has registers for a longer step
    tiling = tiling._replace(is_persistent=is_even and depth <= 64)
    by_keys = tiling._replace(keys=64 if width <= 64 else 48 if is_light else 32, overlaps=not is_deep)
    return Tilings(tiling._replace(keys=128 if depth <= 64 else 96 if is_light else 64), by_keys, rows // 16, is_deep)


def for_parts(depth: int, width: int) -> Tiling:
    """Local memory holds the parts of the queries, and the registers two sets of sums."""
    width = round_up(cdiv(width, cdiv(width, 128)), 32)
    return Tiling(128 if depth <= 128 else 64, 64 if max(depth, width) <= 64 else 32, depth, width)


def attention(call: Attention) -> None:
    if call.is_decoding:
        return decoding.launch(call.with_heads_as_queries())
    out, depth, width = call.out, round_up(call.q.shape[-1], 16), round_up(call.v.shape[-1], 32)
    is_halves = out.dtype in dtypes.HALVES and all(call.multiplied_as(x) == out.dtype for x in (call.q, call.k, call.v))
    if is_halves and depth <= _DEEPEST:
        tiling = _on_wgmma(call)
        return attend(call, tiling, tiling.queries // 16)
    rows, keys, warps = (16, 16, 4) if out.dtype == dtypes.float64 else (16 if is_halves else 8, 32, 8)
    team, width = min(warps, cdiv(out.shape[2], rows)), min(width, 128 if is_halves else 64)
    return attend(call, Tiling(team * rows, keys, depth, width, group.Layout((team, 1)), 1, is_halves), team)
