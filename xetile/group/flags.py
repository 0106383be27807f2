"""A word of memory by which one launch tells later ones whether to do their work. So the host need not wait."""

from dataclasses import dataclass, replace
from typing import Any, Self

from xetile import tile
from xetile.base.dtypes import int32
from xetile.group.operands import Batch, Writer
from xetile.tile import Index, Shape, Tile


def _word(flag: tile.Pointer) -> tile.Descriptor:
    return tile.Descriptor(flag, 1, 1, 1)


def _value(flag: tile.Pointer) -> tile.Scalar:
    return tile.item(tile.load(_word(flag), 0, 0, (1, 1)))


def set_flag(flag: tile.Pointer, like: tile.Pointer | None = None) -> None:
    """A kernel that lowers it, or gives it another's value."""
    tile.store(_word(flag), 0, 0, tile.full((1, 1), 0 if like is None else _value(like), int32))


def raise_if_any(flag: tile.Pointer, truths: Tile) -> None:
    found = tile.reduce(truths.astype(int32), "max", 0)
    tile.scatter(flag, tile.zeros(found.shape, int32), found != 0, found)


@dataclass(frozen=True)
class Raising:
    """A writer that stores nothing, and raises the flag at any element but zero."""

    flag: Any

    def at(self, batch: Batch, rows: Index, cols: Index) -> Self:
        return self

    def store(self, row: Index, col: Index, x: Tile) -> None:
        raise_if_any(self.flag, x != 0)

    def prefetch(self, row: Index, col: Index, shape: Shape) -> None:
        """Nothing is read."""


@dataclass(frozen=True)
class UnlessFlag:
    """A writer that passes nothing on while the flag is up."""

    out: Writer
    flag: Any
    is_down: Any = False

    def at(self, batch: Batch, rows: Index, cols: Index) -> Self:
        return replace(self, out=self.out.at(batch, rows, cols), is_down=_value(self.flag) == 0)

    @tile.function
    def store(self, row: Index, col: Index, x: Tile) -> None:
        if self.is_down:
            self.out.store(row, col, x)

    def prefetch(self, row: Index, col: Index, shape: Shape) -> None:
        self.out.prefetch(row, col, shape)


@dataclass(frozen=True)
class IfFlag:
    """A dispatch policy that does nothing unless the flag is as wanted."""

    dispatch: Any
    flag: Any
    wanted: int

    @tile.function
    def run(self, group: Index, product: Any) -> None:
        if _value(self.flag) == self.wanted:
            self.dispatch.run(group, product)
