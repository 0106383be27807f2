"""Planning a reduction. Where few elements are kept, the reduced ones go in parts that a second launch joins."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

from xetile.base.dtypes import DType
from xetile.core import SIZE_LIMIT, Launch, Machine, Size, View, cdiv, round_up
from xetile.linalg.traversal import TINY
from xetile.tensor.enums import Operator
from xetile.tensor.kernels import reducing
from xetile.tensor.kernels.elementwise import Term, surface
from xetile.tensor.modes import Digit, Labelled, Mode, extents_of
from xetile.tile import Shape

PARTIALS = "partials"
_LEAST_PART = 1 << 14  # elements that repay a work-group
_LONGEST_PART = 1 << 20  # beyond it, rounding errors would gather in one sum
_AHEAD = 256  # columns, between a prefetch and its load in a long row
_SHORT = 16  # reduced elements, that are too few to fill registers


@dataclass(frozen=True)
class Reduction:
    """`out = alpha * op-reduction(operator(a)) + addend`, in `dtype`. The addend's view has the modes of `out`."""

    a: Labelled
    out: Labelled
    dtype: DType
    operator: Operator = Operator.IDENTITY
    op: Operator = Operator.ADD
    alpha: tuple[Any, ...] = ()
    addend: Term | None = None

    @functools.cached_property
    def _modes(self) -> tuple[list[Mode], list[Mode]]:
        """The kept and the reduced ones, slowest first."""
        kept = self.a.by_speed(self.out.by_speed())[::-1]
        return kept, [mode for mode in self.a.by_speed()[::-1] if mode not in kept]

    @functools.cached_property
    def _counts(self) -> tuple[int, int]:
        extents = extents_of(self.a, self.out)
        kept, reduced = (math.prod(extents[mode] for mode in modes) for modes in self._modes)
        if max(kept, reduced) > SIZE_LIMIT // 2:
            raise ValueError(
                f"it keeps {kept:,} elements of {reduced:,} each; take at most {SIZE_LIMIT // 2:,} at once"
            )
        return kept, reduced

    @property
    def _is_along(self) -> bool:
        kept, reduced = self._counts
        fastest = self.a.by_speed()[:1]
        return kept * reduced > TINY and reduced >= _SHORT and (fastest[0] in self._modes[1] or kept == 1)

    @property
    def _reals(self) -> int:
        """In an element."""
        return 2 if self.dtype.kind == "c" else 1

    def _geometry(self, machine: Machine) -> tuple[Shape, int]:
        """The piece, and the kept elements of a work-group."""
        target, (kept, reduced) = machine.target, self._counts
        height = (4 if kept >= 4 else 1) if self._is_along else (8 if kept * reduced > TINY else 1)
        long = (
            target.habits.long_pieces
            and self.dtype.itemsize <= 4
            and (reduced if self._is_along else kept) >= 4 * _SHORT
        )
        piece = height, target.width * (1 if not long else 4 if self._is_along and height == 1 else 2)
        if self._is_along:
            return piece, round_up(cdiv(target.habits.reduced_block, reduced), height)
        blocks = cdiv(kept * self._reals, target.habits.reduced_columns)
        return piece, round_up(cdiv(kept, blocks), piece[1])

    def _parts(self, machine: Machine, limit: float) -> int:
        """Into how many the reduced elements are cut, with at most `limit` bytes of partial results."""
        (kept, reduced), block = self._counts, self._geometry(machine)[1]
        wanted = cdiv(machine.cores * machine.target.habits.groups_per_core, cdiv(kept, block))
        wanted = min(
            max(wanted, reduced // _LONGEST_PART), reduced * min(kept, block) // _LEAST_PART, reduced // _SHORT
        )
        parts = max(1, int(min(wanted, limit / (kept * self.dtype.itemsize))))
        return int(cdiv(reduced, round_up(cdiv(reduced, parts), 64)))

    def _partials(self, parts: int) -> Labelled:
        extents = extents_of(self.a, self.out)
        shape = parts, *(extents[mode] for mode in self._modes[0])
        return Labelled(View.dense(PARTIALS, self.dtype, shape), (PARTIALS, *self._modes[0]))

    def _launch(self, machine: Machine, result: Labelled, parts: int) -> Launch:
        """`result` has the further mode PARTIALS if there are several parts."""
        target, (kept, reduced), (piece, block) = machine.target, self._counts, self._geometry(machine)
        extents, along = {PARTIALS: parts} | extents_of(self.a, self.out), self._is_along
        kept_digits, reduced_digits = ([Digit(mode, extents[mode]) for mode in modes] for modes in self._modes)

        def matrix(x: Labelled, others: list[Digit], *batch: list[Digit]) -> Any:
            sides = (kept_digits, others) if along else (others, kept_digits)
            return surface(
                x.grouped([*batch, *sides], extents), self.dtype, target.habits.shares_tiny and kept * reduced <= TINY
            )

        addend, share = self.addend, round_up(cdiv(reduced, parts), 64)
        if addend is not None:
            addend = replace(addend, source=matrix(self.out._replace(view=addend.source), []))
        per_kept, per_reduced = (1, self._reals) if along else (self._reals, 1)
        long_rows = along and min(reduced, share) * per_reduced >= 2 * _AHEAD
        ahead = (0, _AHEAD) if long_rows else (piece[0] * (2 if along else 1), 0)
        job = reducing.Job(
            term=Term(matrix(self.a, reduced_digits), self.operator),
            op=self.op,
            dtype=self.dtype,
            alpha=self.alpha,
            addend=addend,
            out=matrix(result, [], [Digit(PARTIALS, parts)]) if parts > 1 else matrix(result, []),
            kept=Size(kept * per_kept),
            reduced=Size(reduced * per_reduced),
            block=Size(block * per_kept),
            share=Size(share * per_reduced),
            piece=piece,
            ahead=(Size(ahead[0]), Size(ahead[1])),
        )
        groups = cdiv(kept, block) * parts
        if along:
            return Launch(reducing.along, (job,), target, groups)
        return Launch(reducing.down, (job, target.habits.reduced_columns + 2 * piece[1]), target, groups)

    def launches(self, machine: Machine, limit: float = math.inf) -> tuple[list[Launch], View | None]:
        """And the array of partial results that they share, if any."""
        if (parts := self._parts(machine, limit)) == 1:
            return [self._launch(machine, self.out, 1)], None
        partials = self._partials(parts)
        second = replace(self, a=partials, operator=Operator.IDENTITY)
        first = replace(self, alpha=(), addend=None)
        return [first._launch(machine, partials, parts), second._launch(machine, self.out, 1)], partials.view
