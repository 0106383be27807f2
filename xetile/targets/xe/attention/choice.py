"""Which kernel a call takes, and in which tiles."""

from xetile.base.dtypes import accumulator
from xetile.core import Backend, round_up
from xetile.group.attention import Attention
from xetile.targets.attention.blocks import Tiling
from xetile.targets.gpu import attention as plain
from xetile.targets.xe.attention import decoding, direct, staged

_DEEPEST = 128  # for the kernels that unroll the depth
_LONG = 256  # keys from which one query's are split


def plain_tiling(target: Backend, call: Attention) -> Tiling:
    """Gathers need registers for their addresses."""
    q, v, out, masked = call.q, call.v, call.out, call.mask is not None or not call.is_plain
    depth, width = q.shape[-1], round_up(v.shape[-1], target.width)
    if target.uses_engine(q.dtype, call.multiplied_as(v), accumulator(out.dtype), "xmx"):
        if target.block_2d and depth % 8 == v.shape[-1] % 8 == 0 and min(depth, width) >= 32:
            return Tiling(8, 32, 32, None, min(width, 64 if masked else 128))
        return Tiling(8, 16, 16, None, min(width, 2 * target.width))
    registers = target.register_bytes // (target.lanes * accumulator(out.dtype).itemsize)
    rows = max(1, registers // 32)
    return Tiling(rows, target.width, min(8, 2 * rows), None, min(width, target.width * (1 + (registers > 64))))


def attention(target: Backend, call: Attention) -> None:
    if call.is_decoding:
        call = call.with_heads_as_queries()
        if call.keys >= _LONG:
            return decoding.launch(target, call)
    q, k, v = call.q, call.k, call.v
    halves = target.xmx and q.dtype == k.dtype == v.dtype and q.dtype.itemsize == 2
    if halves and k.size and max(q.shape[-1], v.shape[-1]) <= _DEEPEST and call.k_scales is call.v_scales is None:
        blocks = target.block_2d and all(x.strides[-1] == 1 and target.takes_blocks(x.view("")) for x in (q, k, v))
        if blocks and call.scale > 1e-30 and call.form.page % 16 == 0:
            return direct.launch(target, call)
        if call.is_plain and call.lengths is None:
            return staged.launch(target, call)
    return plain.launch(call, plain_tiling(target, call))
