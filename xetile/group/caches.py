"""Attention's keys or values: in one matrix or in pages, as they are or quantised."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from xetile import tile
from xetile.base.dtypes import DType
from xetile.core import cdiv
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
    dtype: DType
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
            rows = cdiv(x.keys, parts)
            tile.prefetch(x.surface, x.row + part * rows, 0, (rows, width), ("uncached", "cached"))


@dataclass(frozen=True)
class Cache:
    """One head's, of one request. Keys beyond those in use read as zeros, and so does a page that does not exist."""

    surface: tile.Descriptor  # the matrix; or all pages, of all heads
    dtype: DType  # in which it is multiplied
    scales: "Cache | None" = None  # a column
    table: tile.Descriptor | None = None  # a row, with the request's pages
    page: int = 0  # keys
    head: Index = 0
    keys: Index = 0

    cols = property(lambda self: self.surface.cols)

    def _run(self, key: Index, count: int) -> Run:
        if self.table is None:
            return Run(self.surface, key, count)
        place, row = divmod(key, self.page)
        page = self.surface[tile.item(tile.load(self.table, 0, place, (1, 1))), self.head]
        return Run(page.clipped(self.keys - place * self.page, None), row, count)

    def block(self, key: Index, count: int) -> Block:
        """In pages, `key` must be a multiple of `count`."""
        run = math.gcd(self.page, count)
        runs = [self._run(key + at if at else key, run) for at in range(0, count, run)]
        return Block(runs, self.dtype, self.scales.block(key, count) if self.scales else None)

    def load(self, key: Index, col: Index, shape: Shape) -> Any:
        """With its scales."""
        block = self.block(key, shape[0])
        return block.scaled(block.load(col, shape[1]), True)

    def unchecked(self) -> "Cache":
        return replace(self, surface=replace(self.surface, rows=None, cols=None))
