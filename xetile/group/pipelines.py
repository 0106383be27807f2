"""A pipeline: a loop whose tiles are fetched some steps before they are used."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from xetile import tile
from xetile.base.checks import as_flag, in_range
from xetile.compiler.context import emitter
from xetile.compiler.ranges import Range
from xetile.compiler.values import as_index, as_shape
from xetile.compiler.work_group import Load, Site
from xetile.group.sources import ends_of
from xetile.group.tiles import as_source
from xetile.tile import Index, Shape
from xetile.tile.memory import is_surface

_MOST_STAGES = 128


def _walk(source: Any, axis: int, at: Index, shape: Shape, fill: bool, staged: bool | None) -> Load:
    row, col = (at, 0) if axis else (0, at)
    staged = None if staged is None else as_flag(staged, "staged")
    return Load(as_source(source, row, col), row, col, as_shape(shape), None, axis, as_flag(fill, "fill"), staged)


def along(source: Any, row: Index, shape: Shape, fill: bool = True, staged: bool | None = None) -> Load:
    """For a pipeline: the tiles of `source` that start at `row`, from left to right.

    Without `fill`, the rows beyond its last may hold anything. `staged` says whether the tiles go through local
    memory where they can, which the target otherwise decides.
    """
    return _walk(source, 1, row, shape, fill, staged)


def down(source: Any, col: Index, shape: Shape, fill: bool = True, staged: bool | None = None) -> Load:
    """For a pipeline: the tiles of `source` that start at `col`, from top to bottom. The options are `along`'s."""
    return _walk(source, 0, col, shape, fill, staged)


@dataclass(frozen=True)
class Pipeline:
    """Made by `pipeline`, for a `for` statement."""

    loads: tuple[Load, ...]
    steps: Range
    stages: int | None
    sync: int

    def open(self) -> Site:
        work_group = emitter().group
        work_group.check_together("group.pipeline")
        loads = tuple(replace(load, roles=set()) for load in self.loads)
        return work_group.open(Site(loads, self.steps, self.stages, self.sync))

    def __iter__(self) -> Iterator[Any]:
        work_group, site = emitter().group, self.open()
        sites, tick = len(work_group.sites), work_group.tick

        def step(k: Index) -> tuple[Any, ...]:
            del work_group.sites[sites:]  # A target may stage the body more than once, and the survey did so once.
            work_group.tick = tick
            return k, *work_group.take(site, k)

        return work_group.trips(site, step)


def pipeline(start: Index, stop: Index, *loaders: Load, stages: int | None = None, sync: int = 0) -> Pipeline:
    """For `for k, x, y in group.pipeline(...)`: each `k` of a range, with each loader's tile at that place.

    The range's step is the tiles' length along their walk. An empty range makes one trip, beyond the end of its
    surfaces. At most `stages` steps are on their way at once. Where sub-groups load for themselves, they meet after
    every `sync` steps, and so stay on the same cache lines.
    """
    if not loaders or not all(isinstance(x, Load) and x.axis is not None for x in loaders):
        raise TypeError("a pipeline takes a start, a stop, and one or more loaders from group.along or group.down")
    lengths = sorted({x.shape[x.axis or 0] for x in loaders})
    if len(lengths) > 1:
        raise ValueError(
            f"the loaders' tiles are {' and '.join(map(str, lengths))} long along their walks; use one length"
        )
    start, stop = as_index(start, "start"), as_index(stop, "stop")
    ends = [ends_of(x.source)[x.axis or 0] for x in loaders if is_surface(x.source)]
    if ends := [end for end in ends if end is not None]:
        start = tile.where(start < stop, start, (functools.reduce(tile.maximum, ends, 0) + 63) // 64 * 64)
    stages = None if stages is None else in_range(stages, "stages", 1, _MOST_STAGES)
    return Pipeline(loaders, Range(start, stop, lengths[0], surely=True), stages, in_range(sync, "sync", 0, 1 << 20))
