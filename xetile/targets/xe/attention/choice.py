"""The tiles of attention on Xe."""

from xetile import group
from xetile.base import dtypes
from xetile.core import Backend, cdiv, next_power_of_two, round_up
from xetile.kernels.attention import Tiling
from xetile.kernels.attention_backward import Tilings
from xetile.kernels.heads import Attention
from xetile.kernels.sums import sum_type
from xetile.targets.attention import attend
from xetile.targets.xe.attention import decoding

_DEEPEST = 128  # for which a product is unrolled
_LONG = 256  # keys from which one query's are split
_TEAM, _STAGED_TEAM = 8, 16  # sub-groups that read the same keys


def _with_team(target: Backend, call: Attention, rows: int, tiling: Tiling) -> None:
    team = min(_TEAM, target.max_sub_groups, cdiv(call.q.shape[2], rows))
    attend(call, tiling._replace(queries=team * rows, layout=group.Layout((team, 1))), team)


def _by_blocks(target: Backend, call: Attention) -> None:
    """Each sub-group loads its own operands with 2D block messages. A mask, a cap and pages each take registers."""
    depth, width = round_up(call.q.shape[-1], 32), min(round_up(call.v.shape[-1], 16), _DEEPEST)
    is_lean = call.mask is None and call.softcap is None and call.table is None and depth <= _DEEPEST
    rows = 16 if is_lean and call.q.shape[2] > 8 else 8
    keys = 16 if (rows == 16 and width > 64) or call.table else 32
    _with_team(target, call, rows, Tiling(0, keys, depth, width, stages=1, is_quick=True, is_lazy=True))


def _staged(target: Backend, call: Attention) -> None:
    """Through local memory. The compiler chooses the layout, which on Arc A has a query in each lane."""
    depth, width = (max(32, next_power_of_two(x.shape[-1])) for x in (call.q, call.v))
    runs = (target.runs(x.view("")) for x in (call.q, call.k, call.v))
    is_wide = call.mask is None and call.softcap is None and all(x and x.length >= 8 and not x.skewed for x in runs)
    team = min(_STAGED_TEAM, target.max_sub_groups)
    if max(depth, width) > _DEEPEST:
        width, is_wide = min(width, _DEEPEST // 2), False
    tiling = Tiling(8 * team, 32 if is_wide else 16, depth, width, stages=1, is_quick=True, is_lazy=target.block_2d)
    attend(call, tiling._replace(always_hides=not target.block_2d), team)


def _gathered(target: Backend, call: Attention, on_engine: bool) -> None:
    """Gathers need registers for their addresses."""
    lanes, registers = target.lanes, target.register_bytes // (target.lanes * sum_type(call.out).itemsize)
    depth, width = round_up(call.q.shape[-1], 16 if on_engine else 8), round_up(call.v.shape[-1], lanes)
    rows, most = (8, 2 * lanes) if on_engine else (max(1, registers // 32), lanes * (1 + (registers > 64)))
    tiling = Tiling(
        0, 16 if on_engine else lanes, depth, min(width, most), stages=1, is_quick=on_engine, always_hides=True
    )
    _with_team(target, call, rows, tiling)


def for_gradients(target: Backend, call: Attention) -> Tilings:
    depth, layout = round_up(max(call.q.shape[-1], call.v.shape[-1]), 32), group.Layout((_TEAM, 1))
    on_engine = target.xmx and call.q.itemsize == 2
    arrays = call.q, call.k, call.v, call.out
    if on_engine and target.block_2d and all(x.strides[-1] == 1 and target.takes_blocks(x.view("")) for x in arrays):
        is_lazy = call.q.dtype == dtypes.bfloat16  # float16 has no room for the greater weights
        step = depth if depth <= _DEEPEST else 64
        tiling = Tiling(8 * _TEAM, 32, step, step, layout, 1, True, is_lazy=is_lazy)
        taller = tiling._replace(queries=16 * _TEAM, keys=16) if depth <= 64 and call.mask is None else tiling
        return Tilings(taller, tiling, _TEAM, depth > step, depth > 64)
    if on_engine:
        step = next_power_of_two(depth) if depth <= _DEEPEST else 64
        team, keys = (
            (min(_STAGED_TEAM, target.max_sub_groups), 32) if depth <= 64 and call.softcap is None else (_TEAM, 16)
        )
        tiling = Tiling(8 * team, keys, step, min(step, 64), stages=1, is_quick=True, always_hides=not target.block_2d)
        return Tilings(tiling, tiling, team, depth > step, True)
    rows = max(1, target.register_bytes // (32 * target.lanes * sum_type(call.out).itemsize))
    tiling = Tiling(rows * _TEAM, target.lanes, 8, target.lanes, layout, 1, always_hides=True)
    return Tilings(tiling, tiling, _TEAM, True, True)


def for_parts(target: Backend, depth: int, width: int) -> Tiling:
    layout = group.Layout((_TEAM, 1))
    if target.block_2d:
        return Tiling(8 * _TEAM, 16, depth if depth <= 64 else 32, min(width, 64), layout)
    return Tiling(8 * _TEAM, 16, 16, 16, layout, always_hides=True)


def attention(target: Backend, call: Attention) -> None:
    if call.is_decoding:
        call = call.with_heads_as_queries()
        if call.keys >= _LONG:
            return decoding.launch(target, call)
    arrays, out = (call.q, call.k, call.v), call.out
    on_engine = target.xmx and out.dtype.itemsize == 2 and all(call.multiplied_as(x) == out.dtype for x in arrays)
    is_native = on_engine and call.k.size and all(x.dtype == out.dtype for x in arrays)
    if is_native and call.k_scales is None and call.v_scales is None:
        has_blocks = target.block_2d and all(x.strides[-1] == 1 and target.takes_blocks(x.view("")) for x in arrays)
        if has_blocks and call.form.page % 16 == 0:
            return _by_blocks(target, call)
        if call.is_plain and max(call.q.shape[-1], call.v.shape[-1]) <= 2 * _DEEPEST:
            return _staged(target, call)
    return _gathered(target, call, on_engine)
