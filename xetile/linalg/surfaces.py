"""From a view to the loader or writer that a kernel gets for it."""

from dataclasses import replace
from typing import Any

from xetile.base import dtypes
from xetile.base.dtypes import DType
from xetile.core import COL_MAJOR, ROW_MAJOR, Buffer, Stride, View, layout_of, round_up
from xetile.core.views import matrix_strides
from xetile.epilogue.operation import Broadcast
from xetile.group.complex import Pairs
from xetile.group.operands import Matrix
from xetile.tile.surfaces.mapped import Mapped

_ATOMS = 4  # the kernels for all maps come in sizes this far apart


def batch_strides(view: View, scale: int = 1) -> tuple[Stride, ...]:
    """At least two, so that nearly all batches share one kernel."""
    strides = view.strides[:-2]
    return tuple(Stride(stride * scale) for stride in (0,) * (2 - len(strides)) + strides)


def _strides(view: View, scale: int = 1) -> tuple[Stride, Stride]:
    return Stride(view.strides[-2] * scale), Stride(view.strides[-1] * scale)


def matrix(view: View, blocks: bool = False, whole_words: bool = False) -> Any:
    base = Buffer(view.name, view.dtype)
    if view.mapping is not None:
        return Mapped.of(base, view.mapping, view.operation, view.hints)
    plain = Matrix(base, batch_strides(view), *matrix_strides(view), hints=view.hints, promotion=view.promotion)
    return replace(plain, blocks=blocks, whole_words=whole_words)


def broadcast(view: View, blocks: bool = False) -> Broadcast:
    """For a view that repeats a row or a column."""
    row_stride, col_stride = (stride if stride in (0, 1) else Stride(stride) for stride in view.strides[-2:])
    return Broadcast(Buffer(view.name, view.dtype), batch_strides(view), row_stride, col_stride, blocks=blocks)


def any_matrix(view: View, dtype: DType) -> Any:
    """Slow, but one kernel serves every type and layout. Of a complex view it takes the real parts."""
    parts = 2 if view.dtype.kind == "c" else 1
    base = Buffer(view.name, dtype, stored=dtypes.real_part(view.dtype))
    if view.mapping is not None:
        return _any_map(base, real_parts(view) if parts == 2 else view)
    return Matrix(base, batch_strides(view, parts), *_strides(view, parts))


def _any_map(base: Buffer, view: View) -> Mapped:
    index = view.take([*[None] * (4 - len(view.shape)), *range(len(view.shape))]).map
    return Mapped.of(base, index, view.operation, atoms=round_up(len(index.atoms), _ATOMS) or _ATOMS)


def real_parts(view: View) -> View:
    real = view._replace(dtype=dtypes.real_part(view.dtype), strides=tuple(2 * stride for stride in view.strides))
    return real if view.mapping is None else real.mapped(replace(view.mapping, offset=view.mapping.offset * 2))


def side_by_side(view: View) -> View | None:
    """A complex view as a real one of twice the columns, if its rows are contiguous or it has a map."""
    if view.mapping is not None:
        return view._replace(dtype=dtypes.real_part(view.dtype)).mapped(
            view.mapping.paired(1 + (view.dtype.kind == "c"))
        )
    if view.dtype.kind != "c" or layout_of(view) != ROW_MAJOR:
        return None
    real = real_parts(view)
    return real._replace(shape=(*view.shape[:-1], 2 * view.shape[-1]), strides=(*real.strides[:-1], 1))


def pairs(view: View, dtype: DType | None = None) -> Any:
    """Real and imaginary parts in alternate columns. With `dtype`, one kernel serves every stored type."""
    if dtype is None and (flat := side_by_side(view)) is not None:
        return matrix(flat)
    parts, real = 2 if view.dtype.kind == "c" else 1, dtypes.real_part(view.dtype)
    base = Buffer(view.name, real) if dtype is None else Buffer(view.name, dtype, stored=real)
    if view.mapping is not None:
        return _any_map(base, view.mapped(view.mapping.paired(parts)))
    down = dtype is None and layout_of(view) == COL_MAJOR
    return Pairs(base, batch_strides(view, parts), *_strides(view, parts), parts=Stride(parts), column_major=down)
