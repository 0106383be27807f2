"""The GEMM's main loop as a piece of a user's kernel."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from xetile import tile
from xetile.base import dtypes
from xetile.base.dtypes import DType, accumulator
from xetile.compiler.context import emitter
from xetile.compiler.snapshots import unchanged
from xetile.compiler.values import as_index, as_tile
from xetile.core import COL_MAJOR, ROW_MAJOR, Workload
from xetile.group.operands import Batch, Tf32
from xetile.group.sources import ends_of, store_part
from xetile.group.tunes import checked_tune, loop_keys
from xetile.group.work import Work, counter
from xetile.tile import Index, Shape, Tile
from xetile.tile.binding import has_parts
from xetile.tile.memory import as_surface

Epilogue = Callable[[Tile, Index, Index], Tile]
_LONG = 1 << 16  # stands for an extent that only the launch tells


@dataclass(frozen=True)
class _Surface:
    """A loader and a writer. A surface knows its own edges, so only a writer is ever cut."""

    surface: Any
    steps: tuple[Any, ...] = ()  # of the epilogue
    width: Index = None  # of the whole result

    plain = property(lambda self: self.surface, doc="What a work-group's pipeline can load from.")

    @property
    def dtype(self) -> DType:
        dtype: DType = self.surface.dtype
        return dtype

    @property
    def column_major(self) -> bool:
        return bool(self.surface.column_major)

    def at(self, batch: Batch, rows: Index | None, cols: Index | None) -> Self:
        return self

    def load(self, row: Index, col: Index, shape: Shape) -> Tile:
        return tile.load(self.surface, row, col, shape)

    def prefetch(self, row: Index, col: Index, shape: Shape) -> None:
        if not self.surface.base.is_local:
            tile.prefetch(self.surface, row, col, shape)

    def store(self, row: Index, col: Index, x: Tile) -> None:
        band = (bool(self.steps) and tile.target().habits.band) or x.shape[0]
        for top in range(0, x.shape[0], band):
            part = x if band == x.shape[0] else x[top : top + band]
            for step in self.steps:
                more = {"width": self.width, "ends": ends_of(self.surface)} if has_parts(step) else {}
                with unchanged({"epilogue": step}, "the main loop"):
                    part = tile.full(part.shape, as_tile(step(part, row + top, col, **more), "what epilogue returns"))
            if self.steps and has_parts(last := self.steps[-1]):
                part = last.finished(part, self.dtype)
            store_part(self.surface, row + top, col, part)


def _steps(epilogue: Any) -> tuple[Any, ...]:
    steps = tuple(epilogue) if isinstance(epilogue, list | tuple) else () if epilogue is None else (epilogue,)
    if not all(map(callable, steps)):
        raise TypeError(f"epilogue is {epilogue!r}; use operations such as ep.relu(), or functions of (x, row, col)")
    return steps


def _is_whole_tiles(x: Any) -> bool:
    """Whether it is a local matrix that block reads are likely to serve."""
    sizes = (*x.shape, x.row_offset, x.col_offset) if isinstance(x, tile.Descriptor) and x.base.is_local else (None,)
    return all(isinstance(size, int) and size % 64 == 0 for size in sizes) and x.row_major


def _workload(a: Any, b: Any, shape: tuple[Any, Any], dtype: DType, tf32: bool) -> Workload:
    m, n = (size if isinstance(size, int) else _LONG for size in shape)
    left, right = (COL_MAJOR if x.column_major else ROW_MAJOR for x in (a, b))
    mapped = not all(isinstance(x, tile.Descriptor) for x in (a, b))
    aligned = all(getattr(x, "blocks", False) or _is_whole_tiles(x) for x in (a, b)) and tile.target().block_2d
    types, layouts = (a.dtype, b.dtype), (left, right, ROW_MAJOR)
    return Workload(
        1, m, n, _LONG // 2, types, dtype, layouts, tf32, aligned, fixed=True, fused=True, mapped=mapped, direct=True
    )


@tile.function
def gemm(
    a: Any,
    b: Any,
    out: Any,
    row: Index = 0,
    col: Index = 0,
    shape: tuple[Index | None, Index | None] = (None, None),
    epilogue: Epilogue | Sequence[Epilogue] | None = None,
    precision: str | None = None,
    tune: Any = None,
) -> None:
    """Stores the block of `a @ b` that starts at (row, col), to the same place in `out`.

    All of a work-group's sub-groups call it, and share the work. The operands and `out` are descriptors or views, in
    global or local memory. An extent of None in `shape` reaches the edge of `out`. `epilogue` changes each
    finished tile: it is an operation of `xetile.epilogue`, a function of (x, row, col), or a list of them. `tune` is a
    dict of tune keys. It has no barrier: put one before it if others wrote the operands, and after it before they read
    the result.
    """
    a, b, out = (as_surface(x, row, col) for x in (a, b, out))
    if precision not in (None, "tf32"):
        raise ValueError(f"precision is {precision!r}; use 'tf32' or None")
    if any(extent is None for extent in (a.shape[1], *out.shape)):
        raise ValueError("a needs its number of columns, and out both of its extents; give them with set_shape")
    emit, promoted = emitter(), dtypes.promote(a.dtype, b.dtype)
    tune, width, work_group = checked_tune(tune, a, b, out), out.shape[1], emit.group
    steps, tf32 = _steps(tune.get("epilogue_policy")) + _steps(epilogue), "tf32" in (precision, *tune.values())
    work = _workload(a, b, shape, accumulator(promoted), tf32 and promoted == dtypes.float32)
    work_group.check_together("group.gemm")
    members = None if emit.is_open else emit.sub_groups
    loop, block = emit.target.inner_loop(work, members, loop_keys(tune))
    ends = [None if size is None else at + as_index(size, "shape") for at, size in zip((row, col), shape, strict=True)]
    counts = [
        size // step if isinstance(size, int) and size % step == 0 else 0
        for size, step in zip(shape, block, strict=True)
    ]
    out = out.clipped(*(None if count and loop.stays_inside else end for count, end in zip(counts, ends, strict=True)))
    edges = ends_of(out)
    row_end, col_end = (edge if end is None else tile.minimum(end, edge) for end, edge in zip(ends, edges, strict=True))
    left, right = (Tf32(_Surface(x)) if work.tf32 and not emit.target.tf32 else _Surface(x) for x in (a, b))
    work_group.main_loops += 1
    work_group.is_in_main_loop = True
    for top in [row] if counts[0] == 1 else range(counter(row), row_end, block[0]):
        for start in [col] if counts[1] == 1 else range(counter(col), col_end, block[1]):
            bottom, stop = tile.minimum(top + block[0], row_end), tile.minimum(start + block[1], col_end)
            if (
                (top < bottom)
                & (start < stop)
                & (members in (None, loop.members) or tile.sub_group_id() < loop.members)
            ):
                part = Work.of((), (row_end, col_end), (top, bottom), (start, stop), (0, ends_of(a)[1]))
                own = out if loop.stays_inside else out.clipped(bottom, stop)
                loop.multiply(left, right, part, _Surface(own, steps, width))
    work_group.is_in_main_loop = False
