"""Which kernel a call takes, and in which tiles."""

from xetile.core import round_up
from xetile.group.attention import Attention
from xetile.targets.attention.blocks import Tiling
from xetile.targets.cuda.attention import boxed, decoding
from xetile.targets.gpu import attention as plain


def _plain_tiling(call: Attention) -> Tiling:
    depth, width, size = round_up(call.q.shape[-1], 16), round_up(call.v.shape[-1], 8), call.out.dtype.itemsize
    if call.multiplied_as(call.q) == call.multiplied_as(call.v) == call.out.dtype and size == 2:
        return Tiling(
            16, 32, 16, depth if depth <= 128 and call.is_plain else None, min(width, 128 if call.is_plain else 64)
        )
    return Tiling(8, 32, 8, None, min(width, 64 if size < 8 else 32))


def attention(call: Attention) -> None:
    if call.is_decoding:
        return decoding.launch(call.with_heads_as_queries())
    if boxed.fits(call):
        return boxed.launch(call)
    return plain.launch(call, _plain_tiling(call))
