"""Planning a reduction. Where few elements are kept, the reduced ones go in parts that a second launch joins."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from xetile.base.dtypes import DType
from xetile.core import SIZE_LIMIT, Backend, Launch, Machine, Size, View, cdiv, next_power_of_two, round_up
from xetile.kernels.sums import RUN
from xetile.linalg.pointwise import reducing
from xetile.linalg.pointwise.elementwise import Combined, Term, conjugating, surface
from xetile.linalg.pointwise.modes import Digit, Labelled, Mode, extents_of
from xetile.linalg.pointwise.operators import Operator
from xetile.linalg.traversal import TINY
from xetile.tile import Shape

ALIGNMENT = 256  # of the partial results, in a workspace
_LEAST_PART = 1 << 14  # elements that repay a work-group
_LONGEST_PART = 1 << 20  # beyond it, rounding errors would gather in one sum
_MOST_JOINED = 128  # parts that one launch joins; a GPU waits for each piece, and joins a quarter as many
_AHEAD = 1024  # elements of all its rows, between a prefetch and its load in a long row
_MANY = 1 << 17  # kept elements, that are too many for a GPU to start a work-group for each register of
_SHORT = 16  # reduced elements, that are too few to fill registers


@dataclass(frozen=True)
class Reduction:
    """`out = alpha * op-reduction(operator(a) * factor) + addend`, in `dtype`.

    The addend's view has the modes of `out`, and the factor has those of `a`.
    """

    a: Labelled
    out: Labelled
    dtype: DType
    operator: Operator = Operator.IDENTITY
    op: Operator = Operator.ADD
    alpha: tuple[Any, ...] = ()
    addend: Term | None = None
    factor: Labelled | None = None
    partials: str = "partials"  # names the array of its parts' results, and that array's first mode

    @functools.cached_property
    def _modes(self) -> tuple[list[Mode], list[Mode]]:
        """The kept and the reduced ones, slowest first."""
        kept = self.a.by_speed(self.out.by_speed())[::-1]
        return kept, [mode for mode in self.a.by_speed()[::-1] if mode not in kept]

    @functools.cached_property
    def _batch(self) -> list[Mode]:
        """The kept modes that lie outside the reduced ones, where enough others lie inside. Rows then need no map."""
        extents, kept = extents_of(self.a, self.out), self._modes[0]
        inner = list(itertools.takewhile(kept.__contains__, self.a.by_speed()))
        is_worth = math.prod(extents[mode] for mode in inner) >= 2 * _SHORT and self.a.size > TINY
        return [mode for mode in kept if mode not in inner] if is_worth and self._modes[1] else []

    @property
    def _matrices(self) -> int:
        return math.prod(map(extents_of(self.a, self.out).__getitem__, self._batch))

    @functools.cached_property
    def _counts(self) -> tuple[int, int]:
        """The kept and the reduced elements of one matrix of the batch."""
        extents = extents_of(self.a, self.out)
        kept, reduced = (math.prod(extents[mode] for mode in modes) for modes in self._modes)
        if max(kept, reduced) > SIZE_LIMIT // 2:
            raise ValueError(
                f"it keeps {kept:,} elements of {reduced:,} each; take at most {SIZE_LIMIT // 2:,} at once"
            )
        return kept // self._matrices, reduced

    def _is_tiny(self, target: Backend) -> bool:
        """Tiny products have a kernel of their own, and do not come here."""
        return target.habits.shares_tiny and self._matrices * math.prod(self._counts) <= TINY and self.factor is None

    def _is_along(self, target: Backend) -> bool:
        kept, reduced = self._counts
        fastest = self.a.by_speed()[:1]
        return not self._is_tiny(target) and reduced >= _SHORT and (kept == 1 or fastest[0] in self._modes[1])

    @property
    def _reals(self) -> int:
        """In an element."""
        return 2 if self.dtype.kind == "c" else 1

    def _piece(self, target: Backend) -> Shape:
        (kept, reduced), is_along = self._counts, self._is_along(target)
        columns = (reduced if is_along else kept) * self._reals
        height = (4 if kept >= 4 else 1) if is_along else (1 if self._is_tiny(target) else 8)
        if self._is_tiny(target):
            return height, target.width
        if not (target.habits.long_pieces or is_along) and reduced <= _SHORT and self._matrices * kept >= _MANY:
            height = min(height, next_power_of_two(reduced))
            return height, target.width * min(32 // max(height, 4), next_power_of_two(cdiv(columns, target.width)))
        if not target.habits.long_pieces:  # A GPU waits for each piece, so that of a long row is wide.
            most = max(8, target.habits.awaited_words * 2 // max(4, self.dtype.itemsize)) // height if is_along else 1
            return height, target.width * min(most, next_power_of_two(cdiv(columns, target.width)))
        if columns < 4 * _SHORT:  # More rows share the cost of an edge.
            is_narrow = kept >= 8 if is_along else columns <= target.width
            return height * (1 if not is_narrow else 2 if is_along else 4), target.width
        registers = (4 if height == 1 else 2) * 4 // max(4, self.dtype.itemsize // self._reals)
        return height, target.width * registers

    def _geometry(self, machine: Machine) -> tuple[Shape, int]:
        """The piece, and the kept elements of a work-group."""
        target, (kept, reduced) = machine.target, self._counts
        piece = self._piece(target)
        if self._is_along(target):
            fair = max(kept * reduced // (machine.cores * target.habits.groups_per_core), target.habits.copy_block)
            return piece, round_up(cdiv(min(target.habits.reduced_block, fair), reduced), piece[0])
        blocks = cdiv(kept * self._reals, target.habits.reduced_columns)
        return piece, round_up(cdiv(kept, blocks), piece[1])

    def _share(self, parts: int, target: Backend) -> int:
        """The reduced elements of a part."""
        return int(
            round_up(cdiv(self._counts[1], parts), 64 if self._is_along(target) or target.habits.long_pieces else 32)
        )

    def _parts(self, machine: Machine, limit: float) -> int:
        """Into how many the reduced elements are cut, with at most `limit` bytes of partial results."""
        (kept, reduced), block = self._counts, self._geometry(machine)[1]
        wanted = cdiv(machine.cores * machine.target.habits.groups_per_core, self._matrices * cdiv(kept, block))
        least = min(_LEAST_PART, machine.target.habits.copy_block)
        wanted = min(max(wanted, reduced // _LONGEST_PART), reduced * min(kept, block) // least, reduced // _SHORT)
        parts = max(1, int(min(wanted, limit / (self._matrices * kept * self.dtype.itemsize))))
        return int(cdiv(reduced, self._share(parts, machine.target)))

    def _partials(self, parts: int) -> Labelled:
        extents = extents_of(self.a, self.out)
        shape = parts, *(extents[mode] for mode in self._modes[0])
        return Labelled(View.dense(self.partials, self.dtype, shape), (self.partials, *self._modes[0]))

    def _launch(self, machine: Machine, result: Labelled, parts: int) -> Launch:
        """`result` has a further mode if there are several parts."""
        target, (kept, reduced), (piece, block) = machine.target, self._counts, self._geometry(machine)
        extents, along = {self.partials: parts} | extents_of(self.a, self.out), self._is_along(target)
        groups = self._batch, [mode for mode in self._modes[0] if mode not in self._batch], self._modes[1]
        batch_digits, kept_digits, reduced_digits = ([Digit(mode, extents[mode]) for mode in x] for x in groups)

        def matrix(x: Labelled, others: list[Digit], part: Sequence[Digit] = ()) -> Any:
            sides = (kept_digits, others) if along else (others, kept_digits)
            return surface(x.grouped([batch_digits, part, *sides], extents), self.dtype, self._is_tiny(target))

        addend, share = self.addend, self._share(parts, target)
        if addend is not None:
            addend = replace(addend, source=matrix(self.out._replace(view=addend.source), []))
        per_kept, per_reduced = (1, self._reals) if along else (self._reals, 1)
        long_rows = along and min(reduced, share) * per_reduced >= 2 * _AHEAD // piece[0]
        ahead = (0, _AHEAD // piece[0]) if long_rows else (piece[0] * (2 if along else 1), 0)
        terms = [Term(matrix(self.a, reduced_digits), self.operator)]
        if self.factor is not None:
            terms.append(Term(matrix(self.factor, reduced_digits), conjugating(self.factor.view)))
        count = self._matrices
        job = reducing.Job(
            matrices=Size(count) if self._batch else None,
            source=Combined(tuple(terms), (Operator.MUL,) * (len(terms) - 1), self.dtype),
            op=self.op,
            dtype=self.dtype,
            alpha=self.alpha,
            addend=addend,
            out=matrix(result, [], [Digit(self.partials, parts)]) if parts > 1 else matrix(result, []),
            kept=Size(kept * per_kept),
            reduced=Size(reduced * per_reduced),
            block=Size(block * per_kept),
            share=Size(share * per_reduced),
            piece=piece,
            ahead=(Size(ahead[0]), Size(ahead[1])),
            is_long=min(reduced, share) * per_reduced > RUN * piece[1],
        )
        room = target.habits.reduced_columns + 2 * piece[1]
        kernel, arguments = (reducing.along, (job,)) if along else (reducing.down, (job, room))
        return Launch(kernel, arguments, target, count * cdiv(kept, block) * parts, elements=count * kept * reduced)

    def launches(self, machine: Machine, limit: float = math.inf) -> tuple[list[Launch], tuple[View, ...]]:
        """And the arrays of partial results that they pass on. Very many parts are themselves joined in parts."""
        if (parts := self._parts(machine, limit)) == 1:
            return [self._launch(machine, self.out, 1)], ()
        partials = self._partials(parts)
        first = replace(self, alpha=(), addend=None)._launch(machine, partials, parts)
        rest = replace(self, a=partials, operator=Operator.IDENTITY, factor=None, partials=f"{self.partials} of parts")
        most = _MOST_JOINED if machine.target.habits.long_pieces else _MOST_JOINED // 4
        room = limit - round_up(partials.view.nbytes, ALIGNMENT) if parts > most else 0
        launches, arrays = rest.launches(machine, room)
        return [first, *launches], (partials.view, *arrays)
