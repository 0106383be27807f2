"""Panels: the CPU's copies of an operand, converted and laid out in the order in which the main loop reads them.

Both operands are seen with K down the rows, so A comes transposed. A panel is `width` columns of VNNI words.
"""

from collections.abc import Callable
from dataclasses import dataclass

from xetile import tile
from xetile.base.dtypes import DType
from xetile.core import round_up
from xetile.group.operands import Changed, Loader, Transposed
from xetile.group.work import Slots
from xetile.tile import Index, Shape, Tile
from xetile.tile.products import from_vnni, per_word, to_vnni
from xetile.tile.surfaces.mapped import Mapped

_ROWS_AT_ONCE = 8  # of words, from a source whose rows are contiguous


def _view_in_runs(source: Loader) -> tuple[Mapped, Callable[[Tile], Tile]] | None:
    """The view whose rows the source transposes, and what it does to their elements."""
    view, change = source.source if isinstance(source, Transposed) else None, lambda x: x
    if isinstance(view, Changed):
        change, view = view.changed, view.source
    return (view, change) if isinstance(view, Mapped) and view.has_runs else None


@dataclass(frozen=True)
class Panels:
    memory: Slots
    stride: Index  # from one panel to the next
    dtype: DType
    width: int
    pitch: int  # from one column to the next where K is contiguous, else 0
    ahead: int  # how many steps ahead the source is prefetched

    @property
    def _padded_width(self) -> int:
        return self.width if self.pitch else round_up(self.width, tile.target().width)

    def _surface(self, panel: Index) -> tile.Descriptor:
        strides = (1, self.pitch) if self.pitch else (self._padded_width, 1)
        return tile.Descriptor(self.memory.mine + panel * self.stride, None, None, *strides)

    def _converted(self, x: Tile) -> Tile:
        if x.dtype.itemsize == self.dtype.itemsize == 1 and x.dtype != self.dtype:
            x = x ^ tile.scalar(0x80, x.dtype)  # the other sign, for an instruction that wants one of each
        return x.astype(self.dtype)

    def _copy(
        self, source: Loader, k: Index, col: Index, shape: Shape, to: tile.Descriptor, word: Index, at: Index
    ) -> None:
        tile.store(to, word, at, to_vnni(self._converted(source.load(k, col, shape))))

    @tile.function
    def _follow(
        self,
        view: Mapped,
        change: Callable[[Tile], Tile],
        k: Index,
        k_end: Index,
        words: Index,
        top: Index,
        panel: Index,
    ) -> None:
        """One panel of a view's rows, such as those of an im2col matrix. A run may start inside a word."""
        share, lanes = per_word(self.dtype), tile.target().width
        first = self._surface(panel).base

        def put(at: Index, x: Tile) -> None:
            start = first.view(self.dtype) + at
            if share > 1 and x.shape[1] == share * lanes:
                tile.store(tile.Descriptor(start.view(first.dtype), None, None, self.pitch), 0, 0, to_vnni(x.T).T)
            else:
                tile.store(tile.Descriptor(start, None, None, self.pitch * share), 0, 0, x)

        together = share if view.dtype == self.dtype else 1
        view.follow_runs(top, self.width, k, k_end, together, lambda at, x: put(at - k, self._converted(change(x))))
        for at in range(tile.maximum(k_end - k, 0), words * share, lanes):
            put(at, tile.zeros((self.width, lanes), self.dtype))

    @tile.function
    def fill(
        self, source: Loader, k: Index, k_end: Index, col: Index, col_end: Index, step: int = 1, first: Index = 0
    ) -> None:
        """Copies a block to the panels from `first` on, following the source's memory, in whole steps of K."""
        share, lanes = per_word(self.dtype), tile.target().width
        words, panels = (round_up(k_end - k, step) + share - 1) // share, (col_end - col + self.width - 1) // self.width
        if self.pitch and (runs := _view_in_runs(source)) is not None:
            for panel in range(panels):
                self._follow(*runs, k, k_end, words, col + panel * self.width, first + panel)
        elif source.column_major:
            shape = lanes * share, self.width if self.pitch else lanes
            for panel in range(panels):
                for at in range(0, tile.scalar(self._padded_width, words.dtype), shape[1]):
                    left = col + panel * self.width + at
                    for word in range(0, words, lanes):
                        if self.ahead:
                            source.prefetch(k + word * share, left + self.ahead * shape[1], shape)
                        self._copy(source, k + word * share, left, shape, self._surface(first + panel), word, at)
        else:
            shape = (lanes if self.pitch else _ROWS_AT_ONCE) * share, self._padded_width
            for word in range(0, words, shape[0] // share):
                for panel in range(panels):
                    top, left = k + word * share, col + panel * self.width
                    if self.ahead:
                        source.prefetch(top + self.ahead * shape[0], left, shape)
                    self._copy(source, top, left, shape, self._surface(first + panel), word, 0)

    def read(self, panel: Index, word: Index, depth: int, col: int = 0, width: int = 0) -> Tile:
        """`depth` rows of a panel, from the word at `word` on."""
        shape = depth // per_word(self.dtype), width or self.width
        return from_vnni(tile.load(self._surface(panel), word, col, shape), self.dtype)
