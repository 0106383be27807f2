"""Attention's keys or values: in one matrix or in pages, as they are or quantised."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from xetile import group, tile
from xetile.tile import Index, Shape, Tile


class Run(NamedTuple):
    """Consecutive keys in one matrix."""

    surface: tile.Descriptor
    row: Index
    keys: int


@dataclass(frozen=True)
class Block:
    """Consecutive keys. Tiles of it come as `dtype`, and without their scales."""

    runs: list[Run]
    dtype: Any
    scales: "Block | None"

    def load(self, col: Index, width: int) -> Tile:
        parts = [tile.load(x.surface, x.row, col, (x.keys, width)) for x in self.runs]
        return (parts[0] if len(parts) == 1 else tile.concatenate_rows(parts)).astype(self.dtype)

    def turned(self, col: Index, width: int) -> Tile:
        """With a key in each column."""
        if self.runs[0].keys % 8 and len(self.runs) > 1:
            return self.load(col, width).T
        parts = [tile.load(x.surface.T, col, x.row, (width, x.keys)) for x in self.runs]
        return tile.concatenate_columns(parts).astype(self.dtype)

    def scaled(self, x: Tile, turned: bool = False) -> Any:
        """`x` has a key in each column or, if `turned`, in each row."""
        return x if self.scales is None else x * (self.scales.load(0, 1) if turned else self.scales.turned(0, 1))

    def prefetch(self, width: int, part: Index, parts: int) -> None:
        """One of so many bands of it, into the second-level cache."""
        for x in self.runs:
            rows = tile.cdiv(x.keys, parts)
            tile.prefetch(x.surface, x.row + part * rows, 0, (rows, width), ("uncached", "cached"))


@dataclass(frozen=True)
class Cache:
    """One head's, of one request. Keys beyond those in use read as zeros, and so does a page that does not exist.

    It is a loader, whose tiles come without their scales.
    """

    surface: tile.Descriptor  # the matrix; or all pages, of all heads
    dtype: Any  # in which it is multiplied
    scales: "Cache | None" = None  # a column
    table: tile.Descriptor | None = None  # a row, with the request's pages
    page: int = 0  # keys
    head: Index = 0
    keys: Index = 0

    shape = property(lambda self: (self.keys, self.surface.cols))
    pages = property(lambda self: self.surface if self.table is not None and self.dtype == self.surface.dtype else None)
    blocks = property(lambda self: self.surface.blocks)
    T = property(lambda self: _Turned(self))

    @property
    def source(self) -> Any:
        """For a group tile: the matrix itself, if it needs no loader."""
        return self.surface if self.table is None and self.dtype == self.surface.dtype else self

    def locate(self, key: Index) -> tuple[tile.Descriptor, Index]:
        """The matrix that holds a key, and its row there."""
        if self.table is None:
            return self.surface, key
        place, row = divmod(key, self.page)
        page = self.surface[tile.item(tile.load(self.table, 0, place, (1, 1))), self.head]
        return page.clipped(self.keys - place * self.page, None), row

    def block(self, key: Index, count: int) -> Block:
        """In pages, `key` must be a multiple of `count`."""
        run = math.gcd(self.page, count)
        runs = [Run(*self.locate(key + at if at else key), run) for at in range(0, count, run)]
        return Block(runs, self.dtype, self.scales.block(key, count) if self.scales else None)

    def load(self, key: Index, col: Index, shape: Shape) -> Tile:
        return self.block(key, shape[0]).load(col, shape[1])

    def scaled(self, x: group.GroupTile, key: Index) -> Any:
        """`x` has a key in each column, from this one on."""
        return x if self.scales is None else x * group.load(self.scales.T, 0, key, (1, x.shape[1]), lasting=True)

    def without_edges(self) -> "Cache":
        return replace(self, surface=replace(self.surface, rows=None, cols=None))


@dataclass(frozen=True)
class _Turned:
    T: Cache

    column_major = True
    dtype = property(lambda self: self.T.dtype)
    shape = property(lambda self: self.T.shape[::-1])

    def load(self, row: Index, key: Index, shape: Shape) -> Tile:
        return self.T.block(key, shape[1]).turned(row, shape[0])
