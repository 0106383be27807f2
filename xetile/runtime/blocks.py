"""How a matrix lies in memory, and whether Xe's block messages can move it."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from xetile.hardware import dtypes
from xetile.hardware.architectures import Target
from xetile.hardware.surfaces import Surface, broken_rule
from xetile.runtime.arguments import Stride
from xetile.runtime.views import View
from xetile.tuning.config import COL_MAJOR, ROW_MAJOR, STRIDED
from xetile.tuning.kslicing import round_up

SIZE_LIMIT = 2**31 - 2**24  # of an extent, so that 32-bit coordinates can overhang


def layout_of(view: View) -> str:
    """Which of the last two axes is contiguous. A vector's own axis counts before the one of length 1."""
    (rows, cols), (row_stride, col_stride) = view.shape[-2:], view.strides[-2:]
    if col_stride == 1 and cols > 1:
        return ROW_MAJOR
    if row_stride == 1 and rows > 1:
        return COL_MAJOR
    return ROW_MAJOR if cols == 1 else STRIDED


class Cuts(NamedTuple):
    """How a kernel divides an axis: tiles start at sums of multiples of `starts`, and it is cut off at `ends`."""

    starts: Iterable[int] = ()
    ends: Iterable[int] = ()


WHOLE = Cuts()


def pitch_of(view: View) -> int:
    """Of a row-major view. A single row may have any, so it gets one that block messages accept."""
    return view.strides[-2] if view.shape[-2] > 1 else int(round_up(view.shape[-1], 16))


def takes_blocks(view: View, target: Target, rows: Cuts = WHOLE, cols: Cuts = WHOLE) -> bool:
    """Whether every tile of every matrix meets the rules of the target's block messages."""
    layout, size = layout_of(view), view.dtype.itemsize
    if view.mapping is not None:
        return False
    if layout == STRIDED or not (target.block_2d or target.block_1d) or size > 4 or view.dtype == dtypes.bool_:
        return False
    view, rows, cols = (view.mT, cols, rows) if layout == COL_MAJOR else (view, rows, cols)
    bases = [view.misalignment, *(stride * size for stride in view.strides[:-2])]
    pitch, starts = pitch_of(view) * size, [0, *(start * size for start in cols.starts)]
    if target.block_1d:
        return all(x % 4 == 0 for x in (*bases, pitch, *starts))
    whole = Surface(0, view.shape[-1] * size, view.shape[-2], pitch, 0)
    surfaces = [
        *(whole._replace(base=base) for base in bases),
        *(whole._replace(x=x) for x in starts),
        *(whole._replace(width=min(end, view.shape[-1]) * size) for end in cols.ends),
    ]
    return not any(map(broken_rule, surfaces))


def matrix_strides(view: View) -> tuple[Any, Any]:
    """As a kernel's arguments. The stride of a contiguous axis is compiled in."""
    if (layout := layout_of(view)) == STRIDED:
        return Stride(view.strides[-2]), Stride(view.strides[-1])
    return (Stride(pitch_of(view)), 1) if layout == ROW_MAJOR else (1, Stride(pitch_of(view.mT)))
