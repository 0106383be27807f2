"""Runs a kernel's Python at compile time, turning the control flow that depends on run-time values into code.

Expressions and simple statements are Python's own, so constants, objects, methods and errors all behave as usual. Only
`if`, `while` and `for ... in range(...)` are interpreted, and only where their condition or bounds are Scalars. `jumps`
and `choices` first rewrite the rest of Python's control flow in their terms.
"""

import ast
import builtins
import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import CodeType
from typing import Any, ParamSpec, TypeVar, cast

from xetile.base import dtypes
from xetile.compiler import choices, jumps
from xetile.compiler.carrying import (
    Carried,
    branched,
    carriable,
    copied,
    disagreement,
    frame_of,
    leaves_of,
    lists_in,
    rebuild,
)
from xetile.compiler.context import emitter
from xetile.compiler.descriptors import Descriptor
from xetile.compiler.group_tiles import GroupTile
from xetile.compiler.ranges import BUILTINS, Range, Trips
from xetile.compiler.scopes import Scope, assigned_in, indexed_in, words_in
from xetile.compiler.snapshots import Snapshot, refusal
from xetile.compiler.sources import statements
from xetile.compiler.values import Index, Scalar, Tile, Value, joined, scalar

_P = ParamSpec("_P")
_R = TypeVar("_R")
_SIMPLE = ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Expr, ast.Assert, ast.Raise, ast.Pass, ast.FunctionDef
_PACKAGE = str(Path(__file__).parents[1])
_MOST_UNROLLED, _MOST_GUARDED, _LAZY_TRIPS = 128, 1024, 17
_IMPORTS = ast.Import, ast.ImportFrom
_BUILTINS = vars(builtins) | BUILTINS | choices.HELPERS


def at_least_once(start: Index, stop: Index, step: Index = 1) -> Any:
    """A run-time `range` that makes one trip even if it is empty.

    A path around a loop that carries large tiles makes Intel's GPU compiler copy them, and spill.
    """
    return Range(start, stop, step, surely=True)


@dataclass(frozen=True)
class _Returned:
    value: Any


@functools.cache
def _compile(node: ast.stmt | ast.expr, code: CodeType) -> CodeType:
    tree = ast.Expression(node) if isinstance(node, ast.expr) else ast.Module([node], [])
    return compile(tree, code.co_filename, "eval" if isinstance(node, ast.expr) else "exec").replace(
        co_name=code.co_name
    )


class _Frame:
    def __init__(self, code: CodeType, scope: Scope) -> None:
        self.code, self.scope = code, scope
        self.shared: dict[tuple[ast.stmt, str], list[Any]] = {}  # the lists that a variable has in common with others
        self.forks: list[tuple[ast.stmt, str, Snapshot]] = []  # those and their copies, which must not change

    def evaluate(self, node: ast.stmt | ast.expr) -> Any:
        return eval(_compile(node, self.code), self.scope)

    def refuse(self, node: ast.stmt, reason: str) -> SyntaxError:
        return SyntaxError(reason, (self.code.co_filename, node.lineno, 1, None))

    def bind(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Tuple | ast.List):
            if isinstance(value, tuple | list) and len(value) != len(target.elts):
                reason = f"each item has {len(value)} values, but the loop names {len(target.elts)}; name them all"
                raise self.refuse(cast(ast.stmt, target), reason)
            for item, part in zip(target.elts, value, strict=True):
                self.bind(item, part)
        else:
            self.scope[cast(ast.Name, target).id] = value

    def run(self, body: list[ast.stmt]) -> _Returned | None:
        for node in body:
            try:
                if (returned := self.statement(node)) is not None:
                    return returned
            except Exception as error:  # A loop or a branch may fail in a lazy tile, with none of its lines running.
                vars(error).setdefault("statements", []).insert(0, (self.code.co_filename, node.lineno))
                raise
        return None

    def statement(self, node: ast.stmt) -> _Returned | None:
        if isinstance(node, _SIMPLE + _IMPORTS):
            self.evaluate(node)
        elif isinstance(node, ast.Return):
            return _Returned(None if node.value is None else self.evaluate(node.value))
        elif isinstance(node, ast.If):
            if isinstance(condition := self.evaluate(node.test), Tile | GroupTile):
                raise self.refuse(node, "`if` takes one answer, and a tile has many; use tile.where, or tile.item")
            if not isinstance(condition, Scalar):
                return self.run(node.body if condition else node.orelse)
            self.branch(node, condition)
        elif isinstance(node, ast.While):
            self.repeat(node)
        elif isinstance(node, ast.For):
            return self.iterate(node, self.evaluate(node.iter))
        else:
            raise self.refuse(node, f"a kernel cannot hold this {type(node).__name__.lower()} statement")
        return None

    @contextlib.contextmanager
    def watching(self, node: ast.stmt, part: ast.AST) -> Iterator[None]:
        """Refuses any change that this part of a user's loop or branch makes, but to the variables that it assigns."""
        if self.code.co_filename.startswith(_PACKAGE):
            yield
            return
        lists = [x for name in indexed_in(part) for x in lists_in(self.scope.get(name))]
        snapshot = Snapshot({}, words_in(part), self.scope, assigned_in(part), lists)
        yield
        if name := snapshot.changed():
            raise self.refuse(node, refusal(name, "its run-time loop or `if`"))

    def nested(self, node: ast.stmt, body: list[ast.stmt]) -> None:
        with self.watching(node, node):
            if self.run(body) is not None:
                raise self.refuse(node, "cannot return from run-time control flow; set a variable and return after it")
        self.note_forks(node)

    def note_forks(self, node: ast.stmt) -> None:
        """A list that `node` assigns as a whole comes out as a copy. That shows if another variable has it too."""
        if self.code.co_filename.startswith(_PACKAGE):
            return
        assigned = assigned_in(node)
        for name in (name for name in assigned if name not in indexed_in(node) and type(self.scope.get(name)) is list):
            others = (y for other, x in self.scope.items() if other not in assigned for y in lists_in(x))
            if shared := [x for x in others if any(x is y for y in lists_in(self.scope[name]))]:
                self.shared.setdefault((node, name), []).extend(shared)

    def leave(self, node: ast.stmt, values: dict[str, Any]) -> None:
        self.settle(node, values)
        for name in values:
            if shared := self.shared.pop((node, name), None):
                self.forks.append((node, name, Snapshot({name: (shared, self.scope[name])})))

    def call(self, body: list[ast.stmt]) -> Any:
        returned = self.run(body)
        for node, name, snapshot in self.forks:
            if snapshot.changed():
                raise self.refuse(
                    node, f"after this, `{name}` may be another variable's list, and one of them changes; copy the list"
                )
        return None if returned is None else returned.value

    def borrow(self, node: ast.stmt) -> None:
        """Makes variables of the outer lists whose items `node` assigns. They get their items back after staging."""
        for name in indexed_in(node):
            if (x := self.scope.visible(name)) is not None:
                self.scope[name] = x
                emitter().borrowed += [(items, list(items)) for items in lists_in(x)]
        self.note_forks(node)

    def settle(self, node: ast.stmt, values: dict[str, Any]) -> None:
        """Gives the variables that `node` assigns these values, and leaves the others undefined.

        A list whose items it assigns stays the same list, since a caller or another variable may have it too.
        """
        self.scope.update({name: x for name, x in values.items() if not name.isidentifier()})
        for name in assigned_in(node):
            old = self.scope.pop(name, None)
            if name in indexed_in(node) and not carriable(old):
                self.scope[name] = old  # it must not change, which `nested` sees to
            elif name in values:
                self.scope[name] = copied(values[name], old if name in indexed_in(node) else None)

    def check_agreement(self, node: ast.stmt, name: str, value: Any, other: Any) -> None:
        if reason := disagreement(value, other):
            raise self.refuse(node, f"`{name}` {reason}")

    def unroll(self, node: ast.For, items: Any) -> _Returned | None:
        """Tiles are lazy, so those that build up over many trips are emitted now and then."""
        growing = [name for name in assigned_in(node) if isinstance(self.scope.get(name), Tile | GroupTile)]
        for trip, item in enumerate(items, 1):
            if isinstance(item, Trips):
                self.count(node, item)
                continue
            if isinstance(node, jumps.Breakable):
                if trip > _MOST_GUARDED and isinstance(self.scope[node.flag], Scalar):
                    raise self.refuse(node, "this loop is too long to unroll; loop over a range, or use `while`")
                self.scope[jumps.ITEM] = item
            else:
                self.bind(node.target, item)
            if (returned := self.run([node.trip] if isinstance(node, jumps.Breakable) else node.body)) is not None:
                return returned
            if isinstance(node, jumps.Breakable) and self.scope[node.flag] is False:
                break
            for name in growing if trip % _LAZY_TRIPS == 0 else ():
                if isinstance(x := self.scope.get(name), Tile) and x.window is None and x.stowed is None:
                    self.scope[name] = emitter().settle(x)
                elif isinstance(x, GroupTile) and x.is_elementwise:
                    with emitter().group.using(x):
                        self.scope[name] = emitter().group.hold(x)
        return None

    def iterate(self, node: ast.For, items: Any) -> _Returned | None:
        if isinstance(items, range) and len(items) > _MOST_UNROLLED and emitter().guarded:
            items = Range(items.start, items.stop, items.step, surely=True)
        if not isinstance(items, Range):
            return self.unroll(node, items)
        if isinstance(items.step, int) and not items.step:
            raise self.refuse(node, "a range needs a step other than 0")
        self.count(node, Trips(items, lambda x: x))
        return None

    def count(self, node: ast.For, trips: Trips, level: int = 0) -> None:
        items, counter, more = trips.steps, f"{node.lineno} counter {level}", f"{node.lineno} more {level}"
        self.scope[counter] = items.first()

        def inside() -> Any:
            holds = items.holds(self.scope[counter])
            return self.scope[node.flag] & holds if isinstance(node, jumps.Breakable) else holds

        def step() -> None:
            if isinstance(item := trips.item(items.item(self.scope[counter])), Trips):
                self.count(node, item, level + 1)
            else:
                self.bind(node.target, item)
                self.nested(node, node.body)
            self.scope[counter] = items.after(self.scope[counter])
            self.scope[more] = inside()

        if items.surely:
            self.scope[more] = self.scope[node.flag] if isinstance(node, jumps.Breakable) else True
            self.loop(node, lambda: self.scope[more], step, counter, more)
        else:
            self.loop(node, inside, step, counter)

    def repeat(self, node: ast.While) -> None:
        def condition() -> Any:
            with self.watching(node, node.test):
                return self.evaluate(node.test)

        self.loop(node, condition, lambda: self.nested(node, node.body))

    def loop(self, node: ast.stmt, condition: Callable[[], Any], step: Callable[[], None], *hidden: str) -> None:
        self.borrow(node)
        names = [name for name in (*hidden, *assigned_in(node)) if carriable(self.scope.get(name))]
        before = [copied(self.scope[name]) for name in names]
        carried = Carried(node, leaves_of(before))
        tested: dict[str, Any] = {}  # the variables as the condition leaves them, which is how the loop ends

        def test(values: list[Value]) -> Scalar:
            carried.enter(values)
            self.settle(node, dict(zip(names, rebuild(before, list(values)), strict=True)))
            if not isinstance(verdict := condition(), Scalar) and verdict:
                raise self.refuse(
                    node, "this loop would never end, as its condition is always true; test a variable, or `break`"
                )
            tested.update({name: copied(self.scope[name]) for name in names})
            return scalar(verdict, dtypes.bool_)

        def body(values: list[Value]) -> list[Value]:
            step()
            for name, like in zip(names, rebuild(before, list(values)), strict=True):
                self.check_agreement(node, name, self.scope.get(name), like)
            return carried.following(values, leaves_of([self.scope[name] for name in names]))

        emitter().group.loop(carried.start, test, body)
        self.leave(node, tested)

    def branch(self, node: ast.If, condition: Scalar) -> None:
        self.borrow(node)
        before = {name: copied(self.scope[name]) for name in assigned_in(node) if name in self.scope}
        arms: list[dict[str, Any]] = []

        def arm(body: list[ast.stmt]) -> None:
            self.settle(node, before)
            self.nested(node, body)
            arms.append(
                {name: copied(self.scope[name]) for name in assigned_in(node) if carriable(self.scope.get(name))}
            )

        def alike(name: str) -> bool:
            return not (disagreement(arms[0][name], arms[1][name]) or disagreement(arms[1][name], arms[0][name]))

        def shared() -> list[str]:
            """Two different descriptors cannot be joined, and need not be if the name is not used again."""
            both = (name for name in arms[0] if name in arms[1] and (not isinstance(node, jumps.Guard) or alike(name)))
            return [
                x
                for x in both
                if not isinstance(arms[0][x], Descriptor) or frame_of(arms[0][x]) == frame_of(arms[1][x])
            ]

        def results(side: int) -> list[Value]:
            for name in shared():
                self.check_agreement(node, name, arms[side][name], arms[1 - side][name])
            own, other = (leaves_of([arms[at][name] for name in shared()]) for at in (side, 1 - side))
            return list(map(joined, own, other))

        assigned = leaves_of([x for x in before.values() if carriable(x)])
        merged = branched(condition, lambda side: arm((node.body, node.orelse)[side]), results, assigned)
        self.leave(node, {name: rebuild(arms[0][name], merged) for name in shared()})


def function(fn: Callable[_P, _R]) -> Callable[_P, _R]:
    """Marks a function, called from a kernel, that branches or loops on run-time values. It is inlined."""
    if not inspect.isfunction(fn):
        raise TypeError(f"tile.function and tile.kernel take a Python function, not a {type(fn).__name__}")
    code, source = fn.__code__, statements(fn)

    @functools.cache
    def body() -> list[ast.stmt] | None:
        if (nodes := source()) is None or code.co_filename.startswith(_PACKAGE):
            return nodes
        return choices.with_choices(jumps.without_jumps(nodes))

    @functools.wraps(fn)
    def staged(*args: _P.args, **kwargs: _P.kwargs) -> Any:
        if (nodes := body()) is None:  # with no statements to read, it runs as plain Python
            return fn(*args, **kwargs)
        bound = inspect.signature(fn).bind(*args, **kwargs)
        bound.apply_defaults()
        return _Frame(code, Scope(fn, bound.arguments, _BUILTINS)).call(nodes)

    return staged
