"""How a tile lies in a stage of local memory, and the way by which it gets there.

A stage holds *lines* of 128 swizzled bytes, as the copy engine writes them and as wgmma reads them. A tile that is
longer than a line is cut into *panels*, one after another.
"""

from dataclasses import dataclass
from typing import Any

from xetile import tile
from xetile.base.dtypes import DType
from xetile.core import cdiv, round_up
from xetile.targets.cuda.instructions import ROW
from xetile.tile import Shape

COPIED, TURNED, LOADED = "box copies", "box copies that are then transposed", "loads"
UNIT = 32  # lines that one warp transposes
_TALLEST = 256  # lines of a box


@dataclass(frozen=True)
class Feed:
    """The tile is seen as rows by K, so B is transposed."""

    way: str
    dtype: DType
    rows: int  # of M or N
    along_k: bool  # its lines are, as wgmma needs those of all but 16-bit operands to be
    depth: int
    is_tf32: bool = False

    @classmethod
    def of(cls, is_mapped: bool, dtype: DType, rows: int, along_k: bool, depth: int) -> "Feed":
        """`along_k` tells how the source lies in memory."""
        halves = dtype.itemsize == 2
        way = LOADED if not is_mapped else COPIED if along_k or halves else TURNED
        grain = 64 if halves and not along_k else 8 if way == COPIED else UNIT
        return cls(way, dtype, round_up(rows, grain), along_k or not halves, depth, dtype.itemsize == 4)

    @classmethod
    def as_it_lies(cls, is_mapped: bool, dtype: DType, rows: int, along_k: bool, depth: int) -> "Feed":
        """For the lanes to read, which they can either way."""
        return cls(COPIED if is_mapped else LOADED, dtype, round_up(rows, 8 if is_mapped else UNIT), along_k, depth)

    @property
    def length(self) -> int:
        """The elements of a line."""
        return ROW // self.dtype.itemsize

    @property
    def lines(self) -> int:
        """Of a panel."""
        return self.rows if self.along_k else int(round_up(self.depth, 8 if self.way == COPIED else UNIT))

    @property
    def panels(self) -> int:
        return int(cdiv(self.depth if self.along_k else self.rows, self.length))

    @property
    def size(self) -> int:
        return self.panels * self.lines * ROW

    copied = property(lambda self: self.size, doc="The bytes that arrive.")

    def converted(self, x: Any) -> Any:
        return tile.to_tf32(x) if self.is_tf32 else x.astype(self.dtype)

    def box(self, cluster: int = 1) -> Shape:
        """In the order of the source's axes in memory. In a cluster, each work-group fetches every other one."""
        if self.way == TURNED:
            return self.length, UNIT
        lines = self.lines // cluster if self.along_k else self.lines
        return next(count for count in range(min(lines, _TALLEST), 0, -8) if lines % count == 0), self.length


@dataclass(frozen=True)
class OwnFeed:
    """Of a source that starts its own box copies, with `copy`, and gives a loader of what they bring, with `staged`."""

    copied: int  # bytes
    size: int  # with the gaps between the boxes

    way = COPIED
