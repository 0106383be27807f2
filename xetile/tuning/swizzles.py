"""Group swizzles: which tile of the result each work-group computes.

Kernels call `tile` on their run-time integers, so it is plain arithmetic on non-negative values, without branches.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from numbers import Integral
from typing import Any

_BLOCK = 64


class Swizzle(ABC):
    @abstractmethod
    def padded_grid(self, groups_m: int, groups_n: int) -> tuple[int, int]:
        """The grid to launch. Groups whose tile lies outside the unpadded grid have nothing to do."""

    @abstractmethod
    def tile(self, index: Any, groups_n: Any) -> tuple[Any, Any]:
        """The (m, n) tile of the group with this row-major index in a padded grid `groups_n` wide."""

    def tiles(self, groups_m: int, groups_n: int) -> list[tuple[int, int]]:
        """The (m, n) tile of every launched group, padding included."""
        for name, groups in ("groups_m", groups_m), ("groups_n", groups_n):
            if not isinstance(groups, Integral) or groups < 0:
                raise ValueError(f"{name}: {groups!r} is not a number of work-groups; pass an integer of 0 or more")
        rows, columns = self.padded_grid(int(groups_m), int(groups_n))
        return [self.tile(index, columns) for index in range(rows * columns)]


@dataclass(frozen=True)
class DefaultSwizzle(Swizzle):
    """Groups take the tiles row by row."""

    def padded_grid(self, groups_m: int, groups_n: int) -> tuple[int, int]:
        return groups_m, groups_n

    def tile(self, index: Any, groups_n: Any) -> tuple[Any, Any]:
        return index // groups_n, index % groups_n


@dataclass(frozen=True)
class SnakeSwizzle(Swizzle):
    """Every 64 groups take a block of tiles `width` wide, and rows of blocks run in alternate directions.

    Groups that run at the same time then share their panels of A and B in the cache.
    """

    width: int = 8

    def __post_init__(self) -> None:
        width: object = self.width
        if isinstance(width, bool) or not isinstance(width, Integral) or self.width < 1 or _BLOCK % int(width):
            raise ValueError(f"width: a snake's width must divide {_BLOCK}, not be {width!r}; use 1, 2, 4, ... or 64")
        object.__setattr__(self, "width", int(width))

    def padded_grid(self, groups_m: int, groups_n: int) -> tuple[int, int]:
        height, width = _BLOCK // self.width, self.width
        return (groups_m + height - 1) // height * height, (groups_n + width - 1) // width * width

    def tile(self, index: Any, groups_n: Any) -> tuple[Any, Any]:
        block, inside = divmod(index, _BLOCK)
        blocks_per_row = groups_n // self.width
        row, step = divmod(block, blocks_per_row)
        backwards = row & 1
        column = backwards * (blocks_per_row - 1 - step) + (1 - backwards) * step
        return row * (_BLOCK // self.width) + inside // self.width, column * self.width + inside % self.width
