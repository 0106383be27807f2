"""Integer expressions in a view's indices. They simplify as they are built, and so spare a kernel most divisions."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Axis:
    number: int
    extent: int


@dataclass(frozen=True)
class Quotient:
    x: "Sum"
    divisor: int


@dataclass(frozen=True)
class Remainder:
    x: "Sum"
    divisor: int


@dataclass(frozen=True)
class Xor:
    x: "Sum"
    y: "Sum"


@dataclass(frozen=True)
class Table:
    """32-bit integers, as bytes so that they hash."""

    content: bytes = field(repr=False)

    @property
    def values(self) -> np.ndarray[Any, Any]:
        return np.frombuffer(self.content, np.int32)

    def __getitem__(self, index: Any) -> Any:
        """An index in some padding finds the nearest entry."""
        if isinstance(index, Sum):
            return Sum(((Lookup(index, self), 1),))
        return self.values.take(index, mode="clip").astype(np.int64)


@dataclass(frozen=True)
class Lookup:
    x: "Sum"
    table: Table


Atom = Axis | Quotient | Remainder | Xor | Lookup


def _bounds(atom: Atom) -> tuple[int, int]:
    match atom:
        case Axis(_, extent):
            return 0, extent - 1
        case Quotient(x, divisor):
            return x.bounds[0] // divisor, x.bounds[1] // divisor
        case Remainder(_, divisor):
            return 0, divisor - 1
        case Xor(x, y):
            limit = 1 << max(abs(end) for end in x.bounds + y.bounds).bit_length()
            return -limit * (min(x.bounds + y.bounds) < 0), limit - 1
        case Lookup(_, table):
            return int(table.values.min()), int(table.values.max())


@dataclass(frozen=True)
class Sum:
    """A constant plus multiples of atoms. It has the arithmetic of Python's integers."""

    terms: tuple[tuple[Atom, int], ...] = ()
    constant: int = 0

    @functools.cached_property
    def bounds(self) -> tuple[int, int]:
        """No value is outside these two."""
        ends = [sorted(factor * end for end in _bounds(atom)) for atom, factor in self.terms]
        return self.constant + sum(low for low, _ in ends), self.constant + sum(high for _, high in ends)

    def within(self, extent: int) -> bool:
        return self.bounds[0] >= 0 and self.bounds[1] < extent

    def step(self, number: int) -> int:
        """What one step along an axis adds, for as long as no other atom changes."""
        return sum(factor for atom, factor in self.terms if isinstance(atom, Axis) and atom.number == number)

    def atoms(self) -> Iterator[Atom]:
        """Each after those that it is made of."""
        for atom, _ in self.terms:
            for part in operands(atom):
                yield from part.atoms()
            yield atom

    def __add__(self, other: "Sum | int") -> "Sum":
        other, factors = as_sum(other), dict(self.terms)
        for atom, factor in other.terms:
            factors[atom] = factors.get(atom, 0) + factor
        return Sum(tuple(term for term in factors.items() if term[1]), self.constant + other.constant)

    def __mul__(self, number: int) -> "Sum":
        return Sum(tuple((atom, factor * number) for atom, factor in self.terms if number), self.constant * number)

    def __sub__(self, other: "Sum | int") -> "Sum":
        return self + other * -1

    def __divmod__(self, divisor: int) -> tuple["Sum", "Sum"]:
        exact = tuple((atom, factor // divisor) for atom, factor in self.terms if factor % divisor == 0)
        whole = Sum(exact)
        rest = self - whole * divisor
        lowest = rest.bounds[0] // divisor  # taken out, so that a kernel divides nothing negative
        whole, rest = whole + lowest, rest - lowest * divisor
        if rest.within(divisor):
            return whole, rest
        quotient = Quotient(rest, divisor)
        match rest:
            case Sum(((Quotient(x, inner), 1),), 0):
                quotient = Quotient(x, inner * divisor)
        return whole + Sum(((quotient, 1),)), Sum(((Remainder(rest, divisor), 1),))

    def __floordiv__(self, divisor: int) -> "Sum":
        return divmod(self, divisor)[0]

    def __mod__(self, divisor: int) -> "Sum":
        return divmod(self, divisor)[1]

    def __xor__(self, other: "Sum | int") -> "Sum":
        other = as_sum(other)
        if not self.terms and not other.terms:
            return Sum((), self.constant ^ other.constant)
        return self + other if Sum() in (self, other) else Sum(((Xor(self, other), 1),))

    __radd__, __rmul__, __rxor__ = __add__, __mul__, __xor__


def as_sum(x: Any) -> Sum:
    return x if isinstance(x, Sum) else Sum((), int(x))


def axes(lengths: Sequence[int]) -> list[Sum]:
    return [Sum(((Axis(number, extent), 1),) * (extent > 1)) for number, extent in enumerate(lengths)]


def operands(atom: Atom) -> tuple[Sum, ...]:
    return () if isinstance(atom, Axis) else (atom.x, atom.y) if isinstance(atom, Xor) else (atom.x,)


def evaluate(x: Sum, index: Sequence[Any]) -> Any:
    """The value at an index of integers or of NumPy arrays. With an index of Sums, this is a substitution."""

    def value(atom: Atom) -> Any:
        match atom:
            case Axis(number, _):
                return index[number]
            case Quotient(inner, divisor):
                return evaluate(inner, index) // divisor
            case Remainder(inner, divisor):
                return evaluate(inner, index) % divisor
            case Xor(left, right):
                return evaluate(left, index) ^ evaluate(right, index)
            case Lookup(inner, table):
                return table[evaluate(inner, index)]

    return sum((value(atom) * factor for atom, factor in x.terms), x.constant)


@functools.lru_cache(maxsize=1024)
def expanded(x: Sum) -> Sum:
    """With each remainder as a difference. Where dimensions lie end to end, their quotients then cancel."""

    def value(atom: Atom) -> Sum:
        match atom:
            case Quotient(inner, divisor) | Remainder(inner, divisor):
                inner = expanded(inner)
                match inner:
                    case Sum(((Quotient(first, factor), 1),), 0):
                        quotient = Sum(((Quotient(first, factor * divisor), 1),))
                    case _:
                        quotient = Sum(((Quotient(inner, divisor), 1),))
                return quotient if isinstance(atom, Quotient) else inner - quotient * divisor
            case Xor(left, right):
                return expanded(left) ^ expanded(right)
            case Lookup(inner, table):
                return as_sum(table[expanded(inner)])
        return Sum(((atom, 1),))

    return sum((value(atom) * factor for atom, factor in x.terms), Sum((), x.constant))
