"""The map from a view's indices to offsets in its buffer, in the one form that kernels are compiled from."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from xetile.layout.expressions import (
    Atom,
    Axis,
    Lookup,
    Quotient,
    Sum,
    Table,
    as_sum,
    axes,
    evaluate,
    expanded,
    operands,
)

Check = tuple[Sum, int]  # holds where the expression is in range(extent)
_SHORTEST_RUN = 8
_CHUNK, _MOST_VISITED = 1 << 18, 1 << 28


def digits(x: Any, lengths: Sequence[int]) -> list[Any]:
    """`x` as a row-major index into `lengths`."""
    places = [x // math.prod(lengths[axis + 1 :]) for axis in range(len(lengths))]
    return [place % length if axis else place for axis, (place, length) in enumerate(zip(places, lengths, strict=True))]


def dot(index: Sequence[Any], strides: Sequence[int]) -> Any:
    return sum(x * stride for x, stride in zip(index, strides, strict=True))


def packed_strides(lengths: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(lengths[axis + 1 :]) for axis in range(len(lengths)))


def nests(lengths: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether each stride steps over all that the lesser ones span, which proves that no two elements meet."""
    span = 0
    for stride, length in sorted(zip(map(abs, strides), lengths, strict=True)):
        if length > 1 and stride <= span:
            return False
        span += stride * (length - 1)
    return True


class Slide(NamedTuple):
    """How a window moves along one axis of an image."""

    length: int
    taps: int
    stride: int
    padding: tuple[int, int]
    dilation: int

    @property
    def outputs(self) -> int:
        return (self.length + sum(self.padding) - self.dilation * (self.taps - 1) - 1) // self.stride + 1


class Windows(NamedTuple):
    """A matrix with a row for each window of some images, and in it a run of `depth` elements for each tap."""

    images: int
    down: Slide
    across: Slide
    channels: int  # the rest of a run is zeros
    depth: int
    strides: tuple[int, ...]  # of an image, a row of it and a pixel


@dataclass(frozen=True)
class IndexMap:
    lengths: tuple[int, ...]
    offset: Sum
    checks: tuple[Check, ...] = ()  # an element is valid where all hold
    windows: Windows | None = None  # the same map, as a copy engine takes it

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.lengths, self.offset, self.checks))

    @classmethod
    def strided(cls, lengths: Sequence[int], strides: Sequence[int], start: int = 0) -> "IndexMap":
        return cls(tuple(lengths), as_sum(dot(axes(lengths), strides) + start))

    @classmethod
    def checked(cls, lengths: Sequence[int], offset: Any, checks: Sequence[Check]) -> "IndexMap":
        """With those of the checks that can fail."""
        kept = dict.fromkeys((x, extent) for x, extent in checks if not x.within(extent))
        return cls(tuple(lengths), as_sum(offset), tuple(kept))

    def through(self, lengths: Sequence[int], index: Sequence[Any], checks: Sequence[Check] = ()) -> "IndexMap":
        """A map over `lengths`. `index` gives this one's indices as expressions in `axes(lengths)`."""
        index = [as_sum(x) for x in index]
        every = [*((as_sum(evaluate(x, index)), extent) for x, extent in self.checks), *checks]
        return IndexMap.checked(lengths, evaluate(self.offset, index), every)

    def regrouped(self, groups: Sequence[Sequence[tuple[int | None, int]]]) -> "IndexMap":
        """A new axis for each group of (old axis, length), slowest first. An old axis of None is a broadcast."""
        lengths = [math.prod(length for _, length in group) for group in groups]
        index: list[Any] = [0] * len(self.lengths)
        for x, group in zip(axes(lengths), groups, strict=True):
            for (old, _), digit in zip(group, digits(x, [length for _, length in group]), strict=True):
                if old is not None and self.lengths[old] > 1:
                    index[old] = digit
        return self.through(lengths, index)

    def paired(self, parts: int) -> "IndexMap":
        """Of real numbers, with twice the columns: real and imaginary parts. With one part, the second is invalid."""
        *outer, last = axes(lengths := (*self.lengths[:-1], 2 * self.lengths[-1]))
        inner = self.through(lengths, [*outer, last // 2], [(last % 2, parts)])
        return IndexMap(lengths, inner.offset * 2 + last % 2 if parts == 2 else inner.offset, inner.checks)

    @functools.cached_property
    def atoms(self) -> tuple[Atom, ...]:
        """What a kernel must compute besides sums, in order."""
        found = (atom for x in (self.offset, *(x for x, _ in self.checks)) for atom in expanded(x).atoms())
        return tuple(atom for atom in dict.fromkeys(found) if not isinstance(atom, Axis))

    @property
    def largest(self) -> int:
        """The greatest magnitude among the indices, and all that is divided or compared."""
        sums = [x for x, _ in self.checks]
        sums += [x for whole in (self.offset, *sums) for atom in whole.atoms() for x in operands(atom)]
        ends = (abs(end) for x in sums for end in x.bounds)
        return max([0, *self.lengths, *(extent for _, extent in self.checks), *ends])

    @functools.cached_property
    def tables(self) -> tuple[Table, ...]:
        return tuple(dict.fromkeys(atom.table for atom in self.atoms if isinstance(atom, Lookup)))

    @property
    def is_strided(self) -> bool:
        return not self.atoms and not self.checks

    @functools.cached_property
    def start(self) -> int:
        """The constant part of every offset."""
        return expanded(self.offset).constant

    @functools.cached_property
    def steps(self) -> tuple[int, ...]:
        """The strides within a run."""
        return tuple(expanded(self.offset).step(axis) for axis in range(len(self.lengths)))

    def run(self, axis: int) -> int:
        """For how many steps along an axis the offset typically keeps its stride."""
        runs = [
            atom.divisor // abs(x.step(axis)) if isinstance(atom, Quotient) else 1
            for atom in self.atoms
            for x in operands(atom)
            if x.step(axis)
        ]
        return max(1, min([self.lengths[axis], *runs]))

    def has_runs(self, axis: int, length: int, alignment: int) -> bool:
        """Whether `length` elements from each multiple of it on are neighbours, aligned, and valid or not alike."""

        def keeps_step(x: Sum, multiple: int) -> bool:
            others = (n for atom, n in x.terms if not (isinstance(atom, Axis) and atom.number == axis))
            return x.step(axis) == 1 and all(n % multiple == 0 for n in (x.constant, *others))

        def is_alike(x: Sum, bound: int | None) -> bool:
            """Whether a run stays between two multiples of `bound`."""
            return not x.step(axis) or (bound is not None and bound % length == 0 and keeps_step(x, length))

        parts = [(x, getattr(atom, "divisor", None)) for atom in self.atoms for x in operands(atom)]
        alike = all(is_alike(expanded(x), bound) for x, bound in (*parts, *self.checks))
        return alike and self.lengths[axis] % length == 0 and keeps_step(expanded(self.offset), alignment)

    def is_flat(self, run: int) -> bool:
        """Whether the last two axes keep their strides for at least `run` steps, each whatever the other does."""
        last = len(self.lengths) - 1
        both = any(x.step(last) and x.step(last - 1) for atom in self.atoms for x in operands(atom))
        long = all(self.run(axis) >= min(run, self.lengths[axis]) for axis in (last - 1, last))
        return long and not both and not self.checks and all(isinstance(atom, Quotient) for atom in self.atoms)

    def typical_stride(self, axis: int) -> int:
        """1 only where runs are long enough to repay looking for them, and 0 only for a broadcast."""
        step, run = self.steps[axis], self.run(axis)
        plain = run == self.lengths[axis] and not any(x.step(axis) for x, _ in self.checks)
        return step if plain or abs(step) > 1 or (step == 1 and run >= _SHORTEST_RUN) else _SHORTEST_RUN

    def offset_at(self, index: Sequence[Any]) -> Any:
        return evaluate(self.offset, index) + 0 * sum(index)

    def valid_at(self, index: Sequence[Any]) -> Any:
        valid = 0 * sum(index) == 0
        for x, extent in self.checks:
            valid = valid & ((value := evaluate(x, index)) >= 0) & (value < extent)
        return valid

    def visit(self) -> Iterator[np.ndarray[Any, Any]]:
        """The offsets of all valid elements, some at a time. It settles what the form of the map leaves open."""
        if (count := math.prod(self.lengths)) > _MOST_VISITED:
            raise ValueError(
                f"a view of lengths {self.lengths} is too large to be checked element by element, and its transforms "
                "do not show that it is safe; use it in parts"
            )
        for start in range(0, count, _CHUNK):
            index = digits(np.arange(start, min(start + _CHUNK, count)), (1, *self.lengths))
            yield (self.offset_at(index[1:]) + index[0])[self.valid_at(index[1:]) & (index[0] == 0)]

    @functools.cached_property
    def reach(self) -> tuple[int, int]:
        """The least and the greatest offset of a valid element."""
        if self.is_strided:
            return expanded(self.offset).bounds
        ends = [(int(offsets.min()), int(offsets.max())) for offsets in self.visit() if offsets.size] or [(0, 0)]
        return min(low for low, _ in ends), max(high for _, high in ends)

    @functools.cached_property
    def collides(self) -> bool:
        """Whether two valid elements share an offset."""
        if self.is_strided and nests(self.lengths, self.steps):
            return False
        low, high = self.reach
        seen, count = np.zeros(high - low + 1, bool), 0
        for offsets in self.visit():
            seen[offsets - low], count = True, count + offsets.size
        return int(np.count_nonzero(seen)) < count
