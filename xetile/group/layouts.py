"""Layouts of group tiles in which each sub-group holds an ordinary tile, or a few bands of one."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from xetile import tile
from xetile.base.checks import in_range
from xetile.compiler.context import emitter
from xetile.core import cdiv, round_up
from xetile.group.sources import load_part, store_part, transposed
from xetile.hardware.enums import reduce_op
from xetile.tile import Index, Shape, Tile
from xetile.tile.shaping import finish_fold, fold_lanes


@dataclass(frozen=True)
class Split:
    """How the sub-groups divide one axis. With a `length`, it names only so much of each one's share, from `offset`."""

    count: int = 1
    period: int = 1  # sub-groups with consecutive numbers that have the same share
    grain: int = 1  # a share is a multiple of this
    is_banded: bool = False  # the sub-groups take turns at bands of `grain`
    offset: Index = 0
    length: int = 0

    @property
    def member(self) -> Index:
        return 0 if self.count == 1 else emitter().group.member() // self.period % self.count

    @property
    def whole(self) -> "Split":
        return Split() if self.count == 1 else replace(self, offset=0, length=0)

    def share(self, size: int) -> int:
        """Of each sub-group. An axis of length 1 is broadcast, so all of them hold it."""
        return size if 1 in (size, self.count) else int(round_up(cdiv(size, self.count), self.grain))

    def local(self, size: int) -> int:
        return 1 if size == 1 else self.length or self.share(size)

    def is_padded(self, size: int) -> bool:
        return size > 1 and self.share(size) * self.count > size

    def cut(self, offset: Index, length: int) -> Self:
        return replace(
            self,
            offset=offset if isinstance(self.offset, int) and not self.offset else self.offset + offset,
            length=length,
        )

    def spans(self, size: int) -> list[tuple[Index, int]]:
        """The start and the length of each run of this sub-group's elements."""
        if size == 1:
            return [(0, 1)]
        length = self.local(size)
        if not self.is_banded or self.count == 1:
            return [(self.member * self.share(size) + self.offset, length)]
        bands = (divmod(at, self.grain) for at in range(self.offset, self.offset + length, self.grain))
        return [((band * self.count + self.member) * self.grain + at, min(self.grain, length)) for band, at in bands]


@dataclass(frozen=True)
class Blocks:
    """A layout, or a share of one. If it is `turned`, a sub-group holds the transpose of its elements."""

    rows: Split = Split()
    cols: Split = Split()
    turned: bool = False
    is_inside: bool = False  # a clipped load need not check its edges

    key = property(lambda self: self)

    @property
    def T(self) -> Self:
        return replace(self, rows=self.cols, cols=self.rows, turned=not self.turned)

    @property
    def members(self) -> int:
        return self.rows.count * self.cols.count

    def split(self, axis: int) -> Split:
        return self.cols if axis else self.rows

    def with_split(self, axis: int, split: Split) -> Self:
        return replace(self, cols=split) if axis else replace(self, rows=split)

    def unsplit(self, axis: int) -> Self:
        """Each sub-group has all of this axis."""
        return self.with_split(axis, Split())

    def cut(self, axis: int, offset: Index, length: int) -> Self:
        return self.with_split(axis, self.split(axis).cut(offset, length))

    def local_shape(self, shape: Shape) -> Shape:
        local = self.rows.local(shape[0]), self.cols.local(shape[1])
        return local[::-1] if self.turned else local

    def is_padded(self, shape: Shape, axis: int) -> bool:
        return self.split(axis).is_padded(shape[axis])

    def pieces(self, shape: Shape, most: Shape) -> Iterator[Self]:
        """Shares that cover this one. None is larger than `most`, which is as the sub-group holds them."""
        if self.turned:
            yield from (piece.T for piece in self.T.pieces(shape[::-1], most))
            return
        height, width = self.local_shape(shape)
        band = min(most[0], self.rows.grain) if self.rows.is_banded else most[0]
        for top in range(0, height, band):
            rows = self if band >= height else self.cut(0, top, min(band, height - top))
            for left in range(0, width, most[1]):
                yield rows if most[1] >= width else rows.cut(1, left, min(most[1], width - left))

    def sliced(self, whole: Shape, rows: range, cols: range) -> Self | None:
        share = self
        for axis, span in enumerate((rows, cols)):
            if len(span) == 1 < whole[axis]:
                share = share.with_split(axis, Split().cut(span.start, 1))
            elif len(span) < whole[axis] and self.split(axis).count > 1:
                return None
            elif len(span) < whole[axis]:
                share = share.cut(axis, span.start, self.split(axis).local(len(span)))
        return share

    def within(self, local: Tile, shape: Shape, share: Any) -> Tile | None:
        """Another share of a tile that has this layout, if the sub-group holds all of it."""
        if not isinstance(share, Blocks):
            return None
        slices = []
        for axis, size in enumerate(shape):
            wanted = share.split(axis)
            if size > 1 and not (isinstance(wanted.offset, int) and wanted.whole == self.split(axis).whole):
                return None
            slices.append(slice(wanted.offset, wanted.offset + wanted.length) if size > 1 and wanted.length else None)
        if any(slices):
            local = local[tuple(x or slice(None) for x in (slices[::-1] if self.turned else slices))]
        return local if share.turned == self.turned else local.T

    def indices(self, shape: Shape) -> tuple[Tile, Tile]:
        if self.turned:
            j, i = self.T.indices(shape[::-1])
            return i, j

        def places(axis: int, start: Index, length: int) -> Any:
            return tile.indices((1, length) if axis else (length, 1))[axis] + tile.scalar(start, "int32")

        rows, cols = ([places(axis, *span) for span in self.split(axis).spans(shape[axis])] for axis in (0, 1))
        return rows[0] if len(rows) == 1 else tile.concatenate_rows(rows), tile.concatenate_columns(cols)

    def is_below(self, shape: Shape, axis: int, end: Index) -> Any:
        return self.indices(shape)[axis] < end

    def load(self, source: Any, row: Index, col: Index, shape: Shape, hints: Any = None) -> Tile:
        if self.turned:
            return self.T.load(transposed(source), col, row, shape[::-1], hints)
        source = self._within_tile(source, row, col, shape, True)
        bands = [
            tile.concatenate_columns(
                [
                    load_part(source, row + top, col + left, (height, width), hints)
                    for left, width in self.cols.spans(shape[1])
                ]
            )
            for top, height in self.rows.spans(shape[0])
        ]
        return bands[0] if len(bands) == 1 else tile.concatenate_rows(bands)

    def _within_tile(self, surface: Any, row: Index, col: Index, shape: Shape, is_load: bool) -> Any:
        """The padding of a share must reach no memory that the kernel has not vouched for, and write to none."""
        ends = [at + shape[axis] if self.is_padded(shape, axis) else None for axis, at in enumerate((row, col))]
        if is_load:
            is_open = [isinstance(surface, tile.Descriptor) and surface.shape[axis] is None for axis in (0, 1)]
            ends = [end if needed else None for end, needed in zip(ends, is_open, strict=True)]
        if all(end is None for end in ends):
            return surface
        if not hasattr(surface, "clipped"):
            raise TypeError(f"a tile of {shape} does not divide evenly here, so its writer needs a `clipped` method")
        return surface.clipped(*ends)

    @tile.function
    def store(self, out: Any, row: Index, col: Index, shape: Shape, x: Tile, hints: Any = None) -> None:
        if self.turned:
            return self.T.store(transposed(out), col, row, shape[::-1], x, hints)
        out, is_owner = self._within_tile(out, row, col, shape, False), True
        for axis in (axis for axis in (0, 1) if shape[axis] == 1):
            is_owner = is_owner & (self.split(axis).member == 0)
        if is_owner:
            for band, (top, height) in enumerate(self.rows.spans(shape[0])):
                for strip, (left, width) in enumerate(self.cols.spans(shape[1])):
                    part = (
                        x[band * height : (band + 1) * height, strip * width : (strip + 1) * width]
                        if x.shape != (height, width)
                        else x
                    )
                    store_part(out, row + top, col + left, part, hints)
        return None

    def fold(self, x: Tile, op: reduce_op, axis: int, skip_nan: bool) -> Tile:
        """With no exchange between lanes, where the target can spare it."""
        return fold_lanes(x, op, skip_nan) if axis ^ self.turned else tile.reduce(x, op, 0, skip_nan)

    def finish(self, x: Tile, op: reduce_op, axis: int, skip_nan: bool) -> Tile:
        """Joins the sub-group's bins."""
        return finish_fold(x, op, skip_nan) if axis ^ self.turned else x


class Layout(NamedTuple):
    """How a work-group holds a tile: `team` is the sub-groups down and across it.

    Each holds one block of the tile or, with a `band`, they take turns at bands of so many rows.
    """

    team: tuple[int, int]
    band: int = 0


def blocks_of(layout: Any) -> Blocks | None:
    if layout is None or isinstance(layout, Blocks):
        return layout
    if not isinstance(layout, Layout) or not isinstance(layout.team, tuple | list) or len(layout.team) != 2:
        raise TypeError(f"layout is {layout!r}; use group.Layout((sub_groups_down, sub_groups_across)), or None")
    most = emitter().target.sub_group_limit
    down, across = (in_range(count, "each side of the layout's team", 1, most) for count in layout.team)
    if band := in_range(layout.band, "the layout's band", 0, 1024):
        return Blocks(Split(down, 1, band, True).whole, Split(across, down).whole)
    return Blocks(Split(down, across).whole, Split(across).whole)
