"""The launches of attention, for the tiles that a target has chosen."""

from xetile.core import View, cdiv
from xetile.kernels import attention, decoding
from xetile.kernels.heads import Attention
from xetile.kernels.sums import sum_type

MOST_PARTS = 128


def attend(call: Attention, tiling: attention.Tiling, sub_groups: int) -> None:
    attention.attend[tiling.grid(call)](call, tiling, sub_groups=sub_groups)


def decode(call: Attention, reader: decoding.Reader, parts: int) -> None:
    """A part of the keys is a work-group's."""
    (batch, heads, queries, width), device, grid = call.out.shape, call.out.device, reader.grid(call)
    if (parts := min(parts, MOST_PARTS)) <= 1:
        decoding.attend[(*grid, 1)](call, None, None, reader, sub_groups=reader.team)
        return
    shapes = ((batch, heads, queries, *sides) for sides in ((parts, width), (2, parts)))
    sums, notes = (device.empty(View.dense("", sum_type(call.out), shape)) for shape in shapes)
    by_part = sums.transpose(0, 1, 3, 2, 4), notes.transpose(0, 1, 4, 2, 3)
    decoding.attend[(*grid, parts)](call, *by_part, reader, sub_groups=reader.team)
    decoding.merge[batch, heads, queries, cdiv(width, device.machine.target.width)](call, sums, notes, reader.merged)
