"""A view's map as a kernel computes it. Its form is compiled in and its numbers arrive at run time."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from xetile.base import dtypes
from xetile.compiler.descriptors import is_constant
from xetile.compiler.operations import maximum, minimum, where
from xetile.compiler.values import Index, Tile, cast, full
from xetile.core import Buffer, Size, Stride
from xetile.core.operands import table_name
from xetile.layout.expressions import Atom, Axis, Lookup, Quotient, Sum, Xor, expanded
from xetile.layout.maps import IndexMap
from xetile.tile.elements import gather
from xetile.tile.shaping import item

_LIMIT = 2**31


def _wide(x: Any) -> Any:
    """Of a 32-bit value that is not negative."""
    return cast(x, dtypes.int32).view(dtypes.uint32).astype(dtypes.int64)


def below(x: Any, extent: Index) -> Any:
    """Whether `x` is in range(extent)."""
    return cast(x, dtypes.int32).view(dtypes.uint32) < cast(extent, dtypes.int32).view(dtypes.uint32)


@dataclass(frozen=True)
class Linear:
    """A constant plus multiples of slots. The slots hold the indices, and then the atoms."""

    constant: Index
    terms: tuple[tuple[int, Index], ...]

    def step(self, slot: int) -> Index:
        return dict(self.terms).get(slot, 0)

    def parts(self, slots: Sequence[Any], convert: Callable[[int], Any]) -> tuple[Any, Any]:
        """The sum of the scalar terms and that of the tiles, which the rows of a tile then share."""
        sums = [self.constant, 0]
        for slot, factor in self.terms:
            sums[isinstance(slots[slot], Tile)] += convert(slot) * factor
        return sums[0], sums[1]

    def __call__(self, slots: Sequence[Any]) -> Any:
        return operator.add(*self.parts(slots, slots.__getitem__))


def reciprocal(divisor: int) -> tuple[int, int]:
    """A factor and a shift that divide anything in range(2**31)."""
    shift = 31 + (divisor - 1).bit_length()
    return -(-(1 << shift) // divisor), shift


@dataclass(frozen=True)
class Divided:
    x: Linear
    divisor: Index
    factor: Index
    shift: Index

    def __call__(self, slots: Sequence[Any]) -> Any:
        product = _wide(self.x(slots)) * _wide(self.factor)
        return (product.view(dtypes.uint64) >> cast(self.shift, dtypes.uint64)).astype(dtypes.int32)


@dataclass(frozen=True)
class Mixed:
    x: Linear
    y: Linear

    def __call__(self, slots: Sequence[Any]) -> Any:
        return self.x(slots) ^ self.y(slots)


@dataclass(frozen=True)
class Found:
    x: Linear
    table: Any
    last: Index

    def __call__(self, slots: Sequence[Any]) -> Any:
        at = maximum(minimum(self.x(slots), self.last), 0)
        return gather(self.table, at) if isinstance(at, Tile) else item(gather(self.table, full((1, 1), at)))


@dataclass(frozen=True)
class Program:
    atoms: tuple[Divided | Mixed | Found, ...]
    offset: Linear
    checks: tuple[tuple[Linear, Index], ...] = ()

    def slots(self, index: Sequence[Any]) -> list[Any]:
        slots = [cast(x, dtypes.int32) for x in index]
        for atom in self.atoms:
            slots.append(atom(slots))
        return slots

    def place(self, slots: Sequence[Any]) -> tuple[Any, Any]:
        """The offset, as its scalar part and the rest."""
        first = len(slots) - len(self.atoms)

        def widen(slot: int) -> Any:
            signed = slot >= first and isinstance(self.atoms[slot - first], Mixed)
            return slots[slot].astype(dtypes.int64) if signed else _wide(slots[slot])

        return self.offset.parts(slots, widen)

    def near_place(self, slots: Sequence[Any]) -> Any:
        """An offset that is known to fit in 32 bits, although the parts of its sum may wrap."""
        terms = tuple((slot, cast(factor, dtypes.int32)) for slot, factor in self.offset.terms)
        return Linear(cast(self.offset.constant, dtypes.int32), terms)(slots)

    def valid(self, slots: Sequence[Any]) -> Any:
        return functools.reduce(operator.and_, (below(x(slots), extent) for x, extent in self.checks), True)

    def continues(self, slots: Sequence[Any], axis: int, steps: int) -> Any:
        """Whether no atom and no check changes within so many steps along an axis."""
        same: Any = True
        for atom, quotient in zip(self.atoms, slots[len(slots) - len(self.atoms) :], strict=True):
            if isinstance(atom, Divided) and not is_constant(step := atom.x.step(axis), 0):
                same &= below(atom.x(slots) + step * steps - quotient * atom.divisor, atom.divisor)
        for x, extent in self.checks:
            if not is_constant(step := x.step(axis), 0):
                same &= below(x(slots), extent) & below(x(slots) + step * steps, extent)
        return same

    def counts_along(self, axis: int) -> bool:
        """Whether a step along an axis adds 0 or 1 to each dividend and to each checked value."""
        sums = [atom.x for atom in self.atoms if isinstance(atom, Divided)] + [x for x, _ in self.checks]
        return all(is_constant(x.step(axis), 0) or is_constant(x.step(axis), 1) for x in sums)

    def run_length(self, slots: Sequence[Any], axis: int, most: Any) -> Any:
        """For how many elements along an axis that it counts along no atom and no check changes."""
        for atom, quotient in zip(self.atoms, slots[len(slots) - len(self.atoms) :], strict=True):
            if isinstance(atom, Divided) and is_constant(atom.x.step(axis), 1):
                most = minimum(most, atom.divisor - (atom.x(slots) - quotient * atom.divisor))
        for x, extent in self.checks:
            if is_constant(x.step(axis), 1):
                at = x(slots)
                most = minimum(most, where(at < 0, -at, where(at < extent, extent - at, most)))
        return most


def _wrapped(number: int) -> int:
    """A part of a sum may overflow 32 bits, as long as the whole does not."""
    return (number + _LIMIT) % (2 * _LIMIT) - _LIMIT


def program_of(index: IndexMap, name: str, run_time: bool = True, atoms: int = 0) -> Program:
    """`name` is the buffer's, after which the look-up tables are named.

    With `atoms`, the program has that many, and every term that it could: it is slow, but many maps share it.
    """
    if (largest := index.largest) >= _LIMIT:
        raise ValueError(f"{name} computes with indices up to {largest:,}, and kernels have 31 bits; use it in parts")
    (narrow, wide), rank = (Size, Stride) if run_time else (int, int), len(index.lengths)

    def linear(x: Sum, number: Callable[[int], int] = lambda n: narrow(_wrapped(n)), spare: int = 0) -> Linear:
        factors = {atom.number if isinstance(atom, Axis) else rank + index.atoms.index(atom): n for atom, n in x.terms}
        if atoms:
            terms = ((slot, number(factors.get(slot, 0))) for slot in sorted({*range(rank + spare), *factors}))
        else:
            terms = ((slot, 1 if n == 1 and slot < rank else number(n)) for slot, n in sorted(factors.items()))
        return Linear(number(x.constant), tuple(terms))

    def compiled(atom: Atom) -> Divided | Mixed | Found:
        match atom:
            case Xor(x, y):
                return Mixed(linear(x), linear(y))
            case Lookup(x, table):
                memory = Buffer(table_name(name, index.tables.index(table)), dtypes.int32)
                return Found(linear(x), memory, Size(len(table.values) - 1))
        assert isinstance(atom, Quotient), "remainders are expanded"
        numbers = atom.divisor, *reciprocal(atom.divisor)
        return Divided(linear(atom.x), *(narrow(_wrapped(number)) for number in numbers))

    checks = tuple((linear(expanded(x)), narrow(extent)) for x, extent in index.checks)
    padded = *index.atoms, *[Quotient(Sum(), 1)] * (atoms - len(index.atoms))
    return Program(tuple(map(compiled, padded)), linear(expanded(index.offset), wide, atoms), checks)
