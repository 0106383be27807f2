"""A product as a back end sees it."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from xetile.base.dtypes import DType
from xetile.core.integers import cdiv
from xetile.core.views import COL_MAJOR, ROW_MAJOR, STRIDED, Runs, View

_OTHER_WAY = {ROW_MAJOR: COL_MAJOR, COL_MAJOR: ROW_MAJOR, STRIDED: STRIDED}


class Coding(NamedTuple):
    """Of quantised weights."""

    bits: int
    floats: DType | None  # of the levels, unless they are integers
    group: int  # from each multiple of this, so many rows share their scales; 0 for all
    has_whole_zeros: bool  # each zero point is a level
    matrices: int = 1


@dataclass(frozen=True)
class Workload:
    """What a cost model and a main loop need to know. A kernel that multiplies parts of its own makes one up."""

    batch: int
    m: int
    n: int
    k: int
    types: tuple[DType, DType]
    acc: DType
    layouts: tuple[str, str, str]  # of A, B and the result
    tf32: bool = False
    aligned: bool = True  # A and B can use the target's block messages
    fixed: bool = False  # A and B cannot change places
    granule: int = 1  # slices of K start at multiples of this
    n_granule: int = 1  # and so do blocks of N
    universal: bool = False  # so tiny that it takes the kernel for all types and layouts
    packed: bool = False  # B was laid out beforehand
    coding: Coding | None = None  # and is quantised
    fused: bool = False  # there is an epilogue beyond alpha
    mapped: bool = False  # an operand or the result is a view whose addresses take registers
    no_scratch: bool = False  # there is no scratch memory to be had
    direct: bool = False  # its loop is part of another kernel, and may use neither barriers nor local memory
    plain: tuple[View | None, ...] = (None,) * 3  # A, B and the result, where each is used just as it lies in memory
    blocks: tuple[bool, bool] = (False, False)  # whether A and B, each by itself, can use block messages
    runs: tuple[Runs | None, Runs | None] = (None, None)  # of each one whose loader has them
    groups: int = 0  # of rows, each with a B of its own, and with a size that only the device knows
    paired: bool = False  # a work-group goes through its main loop twice, for two products of one A
    uneven: bool = False  # its batch stands for such groups
    triangle: int = 0  # only the lower one is wanted, whose diagonal has so many columns for each row; 0 for all
    fixed_run: int = 0  # of K, that must be summed from zero, and that no slice may cut

    encoded = property(lambda self: self.coding is not None)

    @property
    def typical(self) -> Self:
        """What a cost model can judge. Most rows of uneven groups are in those above the mean."""
        if not self.groups:
            return self
        count = cdiv(2 * min(self.groups, self.m), 3)
        return replace(self, batch=count, m=cdiv(self.m, count), groups=0, uneven=True)

    def run(self, on_engine: bool) -> int:
        """How much of a long K a loop sums from zero, before it adds that to its totals; 0 if K is not that long.

        One running sum loses more the longer it gets. A second one takes registers, which a matrix engine needs more.
        """
        longest, run = (1 << 15, 2048) if on_engine else (1024, 512)
        return self.fixed_run or (run if self.acc.kind == "f" and self.k > longest else 0)

    def transposed(self) -> Self:
        a, b, c = (_OTHER_WAY[layout] for layout in self.layouts)
        left, right, out = (view and view.mT for view in self.plain)
        down, across = (x and x._replace(axis=-3 - x.axis) for x in self.runs)
        turned = replace(self, m=self.n, n=self.m, types=self.types[::-1], layouts=(b, a, c), plain=(right, left, out))
        return replace(turned, blocks=self.blocks[::-1], runs=(across, down))
