"""From a view to the loader or writer that a kernel gets for it."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from xetile.group.complex import Pairs
from xetile.group.operands import Matrix
from xetile.hardware import dtypes
from xetile.hardware.architectures import Target
from xetile.hardware.dtypes import DType
from xetile.hardware.surfaces import Surface, broken_rule
from xetile.linalg.problem import layout_of
from xetile.runtime.arguments import Buffer, Stride
from xetile.runtime.views import View
from xetile.tuning.config import COL_MAJOR, ROW_MAJOR, STRIDED
from xetile.tuning.kslicing import round_up


class Cuts(NamedTuple):
    """How a kernel divides an axis: tiles start at sums of multiples of `starts`, and it is cut off at `ends`."""

    starts: Iterable[int] = ()
    ends: Iterable[int] = ()


WHOLE = Cuts()


def batch_strides(view: View, scale: int = 1) -> tuple[Stride, ...]:
    """At least two, so that nearly all batches share one kernel."""
    strides = view.strides[:-2]
    return tuple(Stride(stride * scale) for stride in (0,) * (2 - len(strides)) + strides)


def _strides(view: View, scale: int = 1) -> tuple[Stride, Stride]:
    return Stride(view.strides[-2] * scale), Stride(view.strides[-1] * scale)


def _pitch(view: View) -> int:
    """Of a row-major view. A single row may have any, so it gets one that block messages accept."""
    return view.strides[-2] if view.shape[-2] > 1 else int(round_up(view.shape[-1], 16))


def takes_blocks(view: View, target: Target, rows: Cuts = WHOLE, cols: Cuts = WHOLE) -> bool:
    """Whether every tile of every matrix meets the rules of the target's block messages."""
    layout, size = layout_of(view), view.dtype.itemsize
    if layout == STRIDED or not (target.block_2d or target.block_1d) or size > 4 or view.dtype == dtypes.bool_:
        return False
    view, rows, cols = (view.mT, cols, rows) if layout == COL_MAJOR else (view, rows, cols)
    bases = [view.misalignment, *(stride * size for stride in view.strides[:-2])]
    pitch, starts = _pitch(view) * size, [0, *(start * size for start in cols.starts)]
    if target.block_1d:
        return all(x % 4 == 0 for x in (*bases, pitch, *starts))
    whole = Surface(0, view.shape[-1] * size, view.shape[-2], pitch, 0)
    surfaces = [
        *(whole._replace(base=base) for base in bases),
        *(whole._replace(x=x) for x in starts),
        *(whole._replace(width=min(end, view.shape[-1]) * size) for end in cols.ends),
    ]
    return not any(map(broken_rule, surfaces))


def matrix(view: View, blocks: bool = False) -> Matrix:
    """The stride of a contiguous axis is compiled in."""
    strides: tuple[Any, Any] = _strides(view)
    if (layout := layout_of(view)) != STRIDED:
        strides = (Stride(_pitch(view)), 1) if layout == ROW_MAJOR else (1, Stride(_pitch(view.mT)))
    return Matrix(Buffer(view.name, view.dtype), batch_strides(view), *strides, blocks=blocks)


def any_matrix(view: View, dtype: DType) -> Matrix:
    """Slow, but one kernel serves every type and layout. Of a complex view it takes the real parts."""
    parts = 2 if view.dtype.kind == "c" else 1
    base = Buffer(view.name, dtype, stored=dtypes.real_part(view.dtype))
    return Matrix(base, batch_strides(view, parts), *_strides(view, parts))


def real_parts(view: View) -> View:
    return view._replace(dtype=dtypes.real_part(view.dtype), strides=tuple(2 * stride for stride in view.strides))


def side_by_side(view: View) -> View | None:
    """A complex view as a real one of twice the columns, if its rows are contiguous."""
    if view.dtype.kind != "c" or layout_of(view) != ROW_MAJOR:
        return None
    real = real_parts(view)
    return real._replace(shape=(*view.shape[:-1], 2 * view.shape[-1]), strides=(*real.strides[:-1], 1))


def pairs(view: View, dtype: DType | None = None) -> Pairs:
    """With `dtype`, one kernel serves every stored type."""
    parts, real = 2 if view.dtype.kind == "c" else 1, dtypes.real_part(view.dtype)
    base = Buffer(view.name, real) if dtype is None else Buffer(view.name, dtype, stored=real)
    down = dtype is None and layout_of(view) == COL_MAJOR
    return Pairs(base, batch_strides(view, parts), *_strides(view, parts), parts=Stride(parts), column_major=down)
