"""`range`, `min` and `max` of run-time values."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from xetile.compiler.context import emitter
from xetile.compiler.operations import maximum, minimum, where
from xetile.compiler.promotion import common_type
from xetile.compiler.values import Index, Scalar, Value, as_index, facts_of, scalar
from xetile.core import SIZE_LIMIT


@dataclass(frozen=True)
class Range:
    start: Index
    stop: Index
    step: Index = 1
    surely: bool = False  # it makes its first trip in any case

    def __post_init__(self) -> None:
        for bound in self.start, self.stop, self.step:
            as_index(bound, "a bound of the range")

    def __iter__(self) -> NoReturn:
        raise TypeError("a range over run-time values serves only as the whole of a `for` statement's iterable")

    def first(self) -> Scalar:
        """The counter, with only those facts that its steps will keep, which spares the kernel a second staging."""
        start = scalar(self.start, common_type(self.start, self.stop, self.step, scalar(0)))
        return Scalar(start.dtype, start.register, start.facts.after("add", facts_of(self.step)).unbounded())

    def holds(self, counter: Scalar) -> Any:
        if isinstance(self.step, int):
            return counter < self.stop if self.step > 0 else counter > self.stop
        if not emitter().guarded:
            return counter < self.stop
        return where(self.step > 0, counter < self.stop, (counter > self.stop) & (self.step < 0))

    def item(self, counter: Scalar) -> Scalar:
        """The counter, with what is known of it inside the loop."""
        if not (emitter().guarded and isinstance(self.step, int) and self.step > 0):
            return counter
        end = max(facts_of(self.stop).most, facts_of(self.start).most + 1 if self.surely else 0)
        return Scalar(counter.dtype, counter.register, counter.facts.below(end))

    def after(self, counter: Scalar) -> Scalar:
        """A user's step may be so long that the counter would wrap. It then stops at the end."""
        moved: Scalar = counter + self.step
        if not emitter().guarded or (isinstance(self.step, int) and abs(self.step) <= 2**31 - SIZE_LIMIT):
            return moved
        safe: Scalar = where((moved < counter) == (self.step < 0), moved, scalar(self.stop, moved.dtype))
        safe.facts = moved.facts  # the end is never a value inside the loop
        return safe


class Trips(NamedTuple):
    """A run-time loop that stands among the items of a `for`. A trip gets `item(counter)`, which may be a loop too."""

    steps: Range
    item: Callable[[Scalar], Any]


def _range(*bounds: Index) -> range | Range:
    if not any(isinstance(bound, Value) for bound in bounds):
        return range(*bounds)
    return Range(0, *bounds) if len(bounds) == 1 else Range(*bounds)


def _extreme(ours: Callable[[Any, Any], Any], theirs: Callable[..., Any]) -> Callable[..., Any]:
    def extreme(*items: Any, **options: Any) -> Any:
        staged = len(items) > 1 and any(isinstance(x, Value) for x in items)
        return functools.reduce(ours, items) if staged else theirs(*items, **options)

    return extreme


BUILTINS = {"range": _range, "min": _extreme(minimum, min), "max": _extreme(maximum, max)}
