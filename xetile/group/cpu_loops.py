"""The CPU's main loops. A work-group is one work-item, and its block of the result is the cache block."""

from dataclasses import dataclass

from xetile import tile
from xetile.group.operands import Loader, Transposed, Writer
from xetile.group.packing import Panels
from xetile.group.work import Slots, Visitor, Work, round_up
from xetile.hardware.dtypes import DType
from xetile.tile import Index, Shape, Tile


@dataclass(frozen=True)
class CpuLoop:
    shape: Shape  # of the tile in registers
    step: int  # of K, in one trip of the innermost loop
    dtype: DType  # of the sums
    engine: str

    members = 1

    @tile.function
    def sweep(self, work: Work, visit: Visitor) -> None:
        for row in range(work.row, work.row_end, self.shape[0]):
            for col in range(work.col, work.col_end, self.shape[1]):
                visit(row, col, self.shape)


@dataclass(frozen=True)
class Direct(CpuLoop):
    """For small matrices, which are in cache already and cannot repay packing."""

    @tile.function
    def _tile(self, a: Loader, b: Loader, work: Work, row: Index, col: Index) -> Tile:
        acc = tile.zeros(self.shape, self.dtype)
        for k in range(work.k, work.k_end, self.step):
            left, right = a.load(row, k, (self.shape[0], self.step)), b.load(k, col, (self.step, self.shape[1]))
            acc = tile.mma(left, right, acc, self.engine)
        return acc

    def multiply(self, a: Loader, b: Loader, work: Work, out: Writer) -> None:
        a, b = a.at(work.batch, work.extents[0], work.k_end), b.at(work.batch, work.k_end, work.extents[1])
        self.sweep(work, lambda row, col, _: out.store(row, col, self._tile(a, b, work, row, col)))


@dataclass(frozen=True)
class Blocked(CpuLoop):
    """Goto's algorithm: a panel of A stays in the first-level cache while a block of B streams from the second."""

    depth: Index  # of a block of K
    width: Index  # of a block of B
    a_panels: Panels
    b_panels: Panels
    sums: Slots  # the tiles between blocks of K, in the order of their visits
    excess: Slots | None  # where packing changes A's sign: what that adds to each column

    @tile.function
    def _tile(self, left: Tile | Index, panel: Index, words: Index) -> Tile:
        """The product of one panel of A, or of a constant tile, and one panel of B."""
        acc = tile.zeros((left.shape[0] if isinstance(left, Tile) else self.shape[0], self.shape[1]), self.dtype)
        for word in range(0, words, self.step // tile.per_word(self.b_panels.dtype)):
            x = left if isinstance(left, Tile) else self.a_panels.read(left, word, self.step).T
            acc = tile.mma(x, self.b_panels.read(panel, word, self.step), acc, self.engine)
        return acc

    def _in(self, slots: Slots, index: Index, rows: int) -> tile.Descriptor:
        return tile.Descriptor(slots.mine + index * (rows * self.shape[1]), None, None, self.shape[1])

    @tile.function
    def multiply(self, a: Loader, b: Loader, work: Work, out: Writer) -> None:
        (height, width), share = self.shape, tile.per_word(self.b_panels.dtype)
        for k in range(work.k, tile.maximum(work.k_end, work.k + 1), self.depth):
            k_end = tile.minimum(k + self.depth, work.k_end)
            words, visit = (k_end - k + share - 1) // share, k * 0
            self.a_panels.fill(Transposed(a).at(work.batch, k_end, work.extents[0]), k, k_end, work.row, work.row_end)
            for left in range(work.col, work.col_end, self.width):
                right = tile.minimum(left + self.width, work.col_end)
                self.b_panels.fill(b.at(work.batch, k_end, work.extents[1]), k, k_end, left, right)
                panels = (right - left + width - 1) // width
                if self.excess is not None:
                    for j in range(panels):
                        signs = tile.full((1, self.step), 0x80, self.a_panels.dtype)
                        tile.store(self._in(self.excess, j, 1), 0, 0, self._tile(signs, j, words))
                for i in range((work.row_end - work.row + height - 1) // height):
                    for j in range(panels):
                        sums = self._in(self.sums, visit, height)
                        if self.depth < work.longest:
                            tile.prefetch(sums, 0, 0, self.shape)
                        acc = self._tile(i, j, words)
                        if self.excess is not None:
                            acc -= tile.load(self._in(self.excess, j, 1), 0, 0, (1, width))
                        if k > work.k:
                            acc += tile.load(sums, 0, 0, self.shape)
                        if k_end < work.k_end:
                            tile.store(sums, 0, 0, acc)
                        else:
                            out.store(work.row + i * height, left + j * width, acc)
                        visit += 1


@dataclass(frozen=True)
class Thin(CpuLoop):
    """For a few rows, as in decoding. B is read once, in the order of its memory, and is never packed."""

    depth: Index  # of a block of K
    a_panels: Panels
    sums: Slots
    ahead: int  # how many cache lines ahead B is prefetched

    @tile.function
    def _across(self, b: Loader, work: Work, k: Index, k_end: Index, panel: Index, sums: tile.Descriptor) -> None:
        """Adds multiples of a few rows of B at a time to all of the sums."""
        share, piece = tile.per_word(self.a_panels.dtype), (self.step, self.shape[1])
        for done in range(0, k_end - k, self.step):
            for col in range(work.col, work.col_end, self.shape[1]):
                if self.ahead:
                    b.prefetch(k + done, col + self.ahead * 64 // b.dtype.itemsize, piece)
                left = self.a_panels.read(panel, done // share, self.step).T
                acc = tile.load(sums, 0, col - work.col, self.shape)
                tile.store(sums, 0, col - work.col, tile.mma(left, b.load(k + done, col, piece), acc, self.engine))

    @tile.function
    def _down(self, b: Loader, work: Work, k: Index, k_end: Index, panel: Index, sums: tile.Descriptor) -> None:
        """Takes the dot products of A's rows with a few columns of B at a time."""
        share, lanes, rows = tile.per_word(self.a_panels.dtype), tile.target().width, range(self.shape[0])
        piece = self.step, dot_columns(self.shape[0], tile.target().register_bytes // lanes // self.dtype.itemsize)
        for col in range(work.col, work.col_end, piece[1]):
            accs = [tile.zeros((piece[1], lanes), self.dtype) for _ in rows]
            for done in range(0, k_end - k, self.step):
                if self.ahead:
                    b.prefetch(k + done + self.ahead * 64 // b.dtype.itemsize, col, piece)
                right = b.load(k + done, col, piece).T
                lefts = [self.a_panels.read(panel, done // share, self.step, row, 1).T for row in rows]
                accs = [tile.fold(x, right, acc, self.engine) for x, acc in zip(lefts, accs, strict=True)]
            for row in rows:
                column = tile.Descriptor(sums.base + row * sums.row_stride + (col - work.col), None, None, 1)
                tile.store(column, 0, 0, tile.load(column, 0, 0, (piece[1], 1)) + tile.row_sum(accs[row]))

    @tile.function
    def multiply(self, a: Loader, b: Loader, work: Work, out: Writer) -> None:
        pitch = round_up(work.col_end - work.col, self.shape[1])
        sums = lambda row: tile.Descriptor(self.sums.mine + (row - work.row) * pitch, None, None, pitch)  # noqa: E731
        self.sweep(
            work, lambda row, col, shape: tile.store(sums(row), 0, col - work.col, tile.zeros(shape, self.dtype))
        )
        for k in range(work.k, work.k_end, self.depth):
            k_end = tile.minimum(k + self.depth, work.k_end)
            self.a_panels.fill(
                Transposed(a).at(work.batch, k_end, work.extents[0]), k, k_end, work.row, work.row_end, self.step
            )
            right, accumulate = b.at(work.batch, k_end, work.extents[1]), self._down if b.column_major else self._across
            for row in range(work.row, work.row_end, self.shape[0]):
                accumulate(right, work, k, k_end, (row - work.row) // self.shape[0], sums(row))
        self.sweep(work, lambda row, col, shape: out.store(row, col, tile.load(sums(row), 0, col - work.col, shape)))


def dot_columns(rows: int, registers: int) -> int:
    """How many columns' dot products fit in half of the registers: a power of two."""
    return 1 << max(0, min(8, registers // 2 // rows).bit_length() - 1)
