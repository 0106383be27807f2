"""The variables that a run-time loop or branch can pass on, taken apart into their values and put together again."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from xetile.base import dtypes
from xetile.compiler.context import emitter
from xetile.compiler.descriptors import Descriptor
from xetile.compiler.group_tiles import GroupTile
from xetile.compiler.promotion import is_weak, joined_type
from xetile.compiler.values import Scalar, Tile, Value, cast, facts_of, joined, scalar


def carriable(x: Any) -> bool:
    return all(map(carriable, x)) if isinstance(x, list | tuple) else isinstance(x, Value | int | float | Descriptor)


def leaves_of(x: Any) -> list[Any]:
    if isinstance(x, Descriptor):
        return [x.row_offset, x.col_offset]
    return [leaf for item in x for leaf in leaves_of(item)] if isinstance(x, list | tuple) else [x]


def rebuild(like: Any, leaves: list[Any]) -> Any:
    if isinstance(like, Descriptor):
        return replace(like, row_offset=leaves.pop(0), col_offset=leaves.pop(0))
    if isinstance(like, list | tuple):
        return getattr(like, "_make", type(like))(rebuild(item, leaves) for item in like)
    return leaves.pop(0)


def lists_in(x: Any) -> list[Any]:
    return [x, *(y for item in x for y in lists_in(item))] if type(x) is list and carriable(x) else []


def copied(x: Any, into: Any = None) -> Any:
    """With lists of its own, which are those of `into` where that has them."""
    if type(x) is not list:
        return x
    into = into if type(into) is list and len(into) == len(x) else [None] * len(x)
    into[:] = map(copied, x, list(into))
    return into


def frame_of(x: Any) -> Any:
    """What must be the same on every path: how a variable is built, and all of a descriptor but its offsets."""
    if isinstance(x, Descriptor):
        return [y if isinstance(y, int) else id(y) for name, y in vars(x).items() if not name.endswith("offset")]
    return tuple(map(frame_of, x)) if isinstance(x, list | tuple) else None


def _kind(x: Value) -> str:
    if isinstance(x, GroupTile):
        return f"a {x.shape} {'folded ' * (x.folded is not None)}group tile of {x.dtype}"
    return f"a {x.shape} tile of {x.dtype}" if isinstance(x, Tile) else f"a scalar of {x.dtype}"


def _form(x: Value) -> tuple[Any, ...]:
    return isinstance(x, GroupTile), getattr(x, "shape", None), getattr(x, "folded", None)


def disagreement(value: Any, other: Any) -> str | None:
    """Why a variable cannot hold these on two paths. Floats of any two types agree, since they can be joined."""
    if not carriable(value) or frame_of(value) != frame_of(other):
        return "must hold as many scalars and tiles on every path, and a descriptor may only move"
    for x, y in zip(leaves_of(value), leaves_of(other), strict=True):
        if isinstance(y, Value):
            x = x if isinstance(x, Value) else joined(x, y)
            types_agree = x.dtype == y.dtype or (dtypes.is_float(x.dtype) and dtypes.is_float(y.dtype))
            if not types_agree or _form(x) != _form(y):
                return f"is {_kind(x)} on one path and {_kind(y)} on another"
    return None


def branched(
    condition: Scalar, arm: Callable[[int], None], results: Callable[[int], list[Value]], assigned: Sequence[Any] = ()
) -> list[Value]:
    """`WorkGroup.branch`, whose results keep what holds of them on both sides."""
    sides: list[list[Value]] = []

    def noted(side: int) -> list[Value]:
        sides.append(results(side))
        return sides[-1]

    merged = emitter().group.branch(condition.astype(dtypes.bool_), arm, noted, assigned)
    for x, first, second in zip(merged, *sides, strict=True):
        x.weak = first.weak
        if isinstance(x, Scalar) and x.dtype.kind == "i":
            x.facts = facts_of(first).meet(facts_of(second))
    return merged


class Carried:
    """The values that one loop carries. What its body shows of their types and facts holds in the next staging."""

    def __init__(self, statement: object, leaves: list[Any]) -> None:
        self._known = emitter().loop_facts
        emitter().visits[statement] += 1
        self._statement, self._visit = statement, emitter().visits[statement]
        self.start = [self._typed(place, x if isinstance(x, Value) else scalar(x)) for place, x in enumerate(leaves)]

    def _typed(self, place: int, x: Value) -> Value:
        dtype = self._known.get((self._statement, self._visit, place))
        return x if dtype is None or not dtypes.is_float(x.dtype) else x.astype(dtype)

    def enter(self, values: list[Value]) -> None:
        """Tells the values at the loop's head what is known of them."""
        for place, (x, first) in enumerate(zip(values, self.start, strict=True)):
            x.weak = first.weak
            if isinstance(x, Scalar) and emitter().guarded:
                facts = facts_of(first)
                x.facts = facts.meet(self._known.get((self._statement, place), facts)).unbounded()

    def following(self, values: list[Value], results: list[Any]) -> list[Value]:
        """The results of a trip, as the next one takes them. A float whose type has to widen is staged again."""
        for place, (x, result) in enumerate(zip(values, results, strict=True)):
            dtype = joined_type(x, result)
            if dtype != x.dtype or x.weak != is_weak(dtype, x, result):
                self._known[self._statement, self._visit, place] = dtype
            if isinstance(x, Scalar) and (facts := x.facts.meet(facts_of(result))) != x.facts:
                self._known[self._statement, place] = facts
        return [cast(result, x.dtype) for x, result in zip(values, results, strict=True)]
