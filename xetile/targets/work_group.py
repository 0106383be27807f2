"""What all targets' lowerings of group tiles share: the survey's findings, and loads straight from their sources."""

import contextlib
import functools
import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from xetile import tile
from xetile.compiler.emitter import Emitter, LoadPoint
from xetile.compiler.group_tiles import GroupTile
from xetile.compiler.origins import origins
from xetile.compiler.values import Value
from xetile.compiler.work_group import Load, Site, WorkGroup
from xetile.group.sources import is_column_major
from xetile.hardware.enums import reduce_op
from xetile.tile import Index, Scalar, Shape, Tile
from xetile.tile.memory import is_surface
from xetile.tile.shaping import identity

_LOCAL = "local memory"


def _arrays(emit: Emitter, surfaces: list[Any]) -> set[str]:
    bases = [x.base for x in surfaces if is_surface(x)]
    named = origins(emit.code.function, [base.register for base in bases], emit.arrays)
    return named | {_LOCAL for base in bases if emit.is_local(base.register)}


def reduced_shape(shape: Shape, axis: int) -> Shape:
    return (shape[0], 1) if axis else (1, shape[1])


def clipped_to(out: Any, row: Index, col: Index, x: GroupTile) -> Any:
    """So that a store drops the elements that a load has clipped."""
    ends = [None if extent is None else at + extent for at, extent in zip((row, col), x.extents, strict=True)]
    if all(end is None for end in ends):
        return out
    if not hasattr(out, "clipped"):
        raise TypeError("a clipped tile goes only to a surface, or to a writer with a `clipped` method")
    return out.clipped(*ends)


class Lowering(WorkGroup, ABC):
    layout: Any  # the kernel's own

    def __init__(self, emit: Emitter, survey: WorkGroup) -> None:
        super().__init__(emit)
        self.survey = survey
        self.loads = [load for site in survey.sites for load in site.loads]
        loaded = _arrays(survey.emit, [load.source for load in self.loads])
        self._rewritten = loaded & _arrays(survey.emit, [out for out, *_ in survey.stores])
        self._unchanged: dict[int, int] = {}  # for an epoch that only a lowering's own memory began, the one before
        self._now = emit.epoch

    @property
    def is_by_columns(self) -> bool:
        """Whether the largest tile is loaded from memory that runs down its columns."""
        largest = max(self.loads, key=lambda load: math.prod(load.shape), default=None)
        return largest is not None and is_column_major(largest.source) and largest.shape[0] > 1

    def surveyed(self, site: Site) -> Site:
        """The same site, with all its uses."""
        known = self.survey.sites[site.number] if site.number < len(self.survey.sites) else None
        if known is None or [x.shape for x in known.loads] != [x.shape for x in site.loads]:
            raise TypeError(
                "its Python runs more than once, and loads other group tiles each time; keep no state in it"
            )
        return known

    def rewrites(self, out: Any) -> bool:
        return bool(self._rewritten and self._rewritten & _arrays(self.emit, [out]))

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        if self.is_busy:
            yield
            return
        self._now = self._logical_epoch()
        with super().aside():
            yield
        self._unchanged[self.emit.epoch] = self._now

    def _logical_epoch(self) -> int:
        return self._unchanged.get(self.emit.epoch, self.emit.epoch)

    def branch(
        self,
        condition: Scalar,
        arm: Callable[[int], None],
        results: Callable[[int], list[Value]],
        assigned: Sequence[Any] = (),
    ) -> list[Value]:
        """Loads stay fresh across a branch whose arms change only the lowering's own memory."""
        epochs = {self._logical_epoch()}

        def watched(side: int) -> None:
            arm(side)
            epochs.add(self._logical_epoch())

        merged = super().branch(condition, watched, results, assigned)
        if len(epochs) == 1 and not self.is_busy:
            self._unchanged[self.emit.epoch] = epochs.pop()
        return merged

    def wrote(self) -> None:
        self.emit.memory_changed()

    def is_fresh(self, point: LoadPoint) -> bool:
        """Whether the kernel's memory was as it is now when the load was asked for."""
        return self._unchanged.get(point.place.epoch, point.place.epoch) == self._now

    def loaded(self, load: Load, k: Index) -> GroupTile:
        """Straight from its source, when it is used."""
        row, col = load.place(k)
        now = GroupTile(load.shape, load.source.dtype, functools.partial(self.part_of, load, row, col))
        if load.is_lasting:
            return now
        point = self.emit.load_point()
        x = GroupTile(
            load.shape,
            now.dtype,
            lambda share: now.recipe(share) if self.is_fresh(point) else self.as_it_was(now, x, point, share),
        )
        x.notes["point"] = point
        return x

    def part_of(self, load: Load, row: Index, col: Index, share: Any) -> Tile:
        part: Tile = share.load(load.source, row, col, load.shape, load.hints)
        return part

    @abstractmethod
    def as_it_was(self, now: GroupTile, x: GroupTile, point: LoadPoint, share: Any) -> Tile:
        """A share of the load `x`, whose memory may have changed since `point`. `now` reads that memory as it is."""

    def fetch(self, site: Site, k: Index = None) -> list[GroupTile]:
        return [self.loaded(load, k) for load in site.loads]

    def branching(self, tiles: list[GroupTile]) -> None:
        for x in tiles:
            x.notes["held"] = self.emit.regions[-1], self.hold(x)

    def masked(self, x: GroupTile, share: Any, op: reduce_op, axes: Iterable[int]) -> Tile:
        """A share of `x`, with what a reduction ignores in place of the padding and of the clipped elements."""
        ends = [(axis, x.shape[axis]) for axis in axes if share.is_padded(x.shape, axis)]
        ends += [(axis, x.extents[axis]) for axis in axes if x.extents[axis] is not None]
        if not ends:
            return x.part(share)
        inside = functools.reduce(operator.and_, (share.is_below(x.shape, axis, end) for axis, end in ends))
        kept: Tile = tile.where(inside, x.part(share), tile.scalar(identity(op, x.dtype), x.dtype))
        return kept
