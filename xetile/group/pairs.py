"""Two products of one A in one launch, where the second's epilogue reads the first's result."""

from dataclasses import dataclass, replace
from typing import Any, Self

from xetile import tile
from xetile.compiler.context import emitter
from xetile.core import substitute
from xetile.group.dispatch import BlockDispatch, Product
from xetile.group.operands import Batch, Writer
from xetile.tile import Index, Shape, Tile

_RUN_TIME = tile.Scalar | tile.Pointer


def _either(first: tile.Scalar, this: Any, that: Any) -> Any:
    """One of two loaders that differ only in what they get at run time."""
    others: list[Any] = []
    substitute(that, others.append, _RUN_TIME)

    def chosen(x: Any) -> Any:
        y = others.pop(0)
        if isinstance(x, tile.Scalar):
            return tile.where(first, x, y)
        return replace(x, register=emitter().code.select(first.register, x.register, y.register))

    return substitute(this, chosen, _RUN_TIME)


@dataclass(frozen=True)
class _EitherWriter:
    first: tile.Scalar
    this: Writer
    that: Writer

    def at(self, batch: Batch, rows: Index, cols: Index) -> Self:
        return replace(self, this=self.this.at(batch, rows, cols), that=self.that.at(batch, rows, cols))

    @tile.function
    def store(self, row: Index, col: Index, x: Tile) -> None:
        x = emitter().settle(x)
        if self.first:
            self.this.store(row, col, x)
        else:
            self.that.store(row, col, x)

    def prefetch(self, row: Index, col: Index, shape: Shape) -> None:
        self.that.prefetch(row, col, shape)


@dataclass(frozen=True)
class PairDispatch:
    """The two are a batch, and a work-group takes the same piece of each in turn, through one main loop.

    So whoever finishes a tile of the second has stored that of the first, or has met the one who did.
    """

    dispatch: BlockDispatch
    pieces: Index  # of each product
    role: str  # of the operand in which they differ: "b", or "a" if they are transposed
    operand: Any  # of the first
    out: Writer

    @tile.function
    def run(self, group: Index, product: Product) -> None:
        for turn in range(tile.scalar(2)):
            first: Any = turn == 0
            own = {self.role: _either(first, self.operand, getattr(product, self.role))}
            own["out"] = _EitherWriter(first, self.out, product.out)
            self.dispatch.run(group + turn * self.pieces, replace(product, **own))
            tile.fence(scope="group")
