"""Runs a kernel's Python at compile time, turning the control flow that depends on run-time values into code.

Expressions and simple statements are Python's own, so constants, objects, methods and errors all behave as usual. Only
`if`, `while` and `for ... in range(...)` are interpreted, and only where their condition or bounds are Scalars.
"""

import ast
import builtins
import functools
import inspect
import linecache
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType
from typing import Any, ParamSpec, TypeVar, cast

from xetile.hardware import dtypes
from xetile.tile.context import emitter
from xetile.tile.values import Scalar, Tile, Value, common_type, scalar

_P = ParamSpec("_P")
_R = TypeVar("_R")
_SIMPLE = ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Expr, ast.Assert, ast.Raise, ast.Pass


@dataclass(frozen=True)
class _Range:
    start: Any
    stop: Any
    step: Any = 1
    surely: bool = False


def _range(*bounds: Any) -> Any:
    if not any(isinstance(bound, Value) for bound in bounds):
        return range(*bounds)
    return _Range(0, *bounds) if len(bounds) == 1 else _Range(*bounds)


def at_least_once(start: Any, stop: Any, step: Any = 1) -> Any:
    """A run-time `range` that makes one trip even if it is empty.

    A path around a loop that carries large tiles makes Intel's GPU compiler copy them, and spill.
    """
    return _Range(start, stop, step, surely=True)


@dataclass(frozen=True)
class _Returned:
    value: Any


def _carriable(x: Any) -> bool:
    return all(map(_carriable, x)) if isinstance(x, list | tuple) else isinstance(x, Value | int | float)


def _leaves(x: Any) -> list[Any]:
    return [leaf for item in x for leaf in _leaves(item)] if isinstance(x, list | tuple) else [x]


def _rebuild(like: Any, leaves: list[Any]) -> Any:
    return type(like)(_rebuild(item, leaves) for item in like) if isinstance(like, list | tuple) else leaves.pop(0)


def _kind(x: Any) -> str:
    return f"a {x.shape} tile of {x.dtype}" if isinstance(x, Tile) else f"a scalar of {scalar(x).dtype}"


def _parse(lines: list[str], first: int) -> list[ast.stmt]:
    source = textwrap.dedent("".join(inspect.getblock(lines[first - 1 :])))
    return cast(ast.FunctionDef, ast.increment_lineno(ast.parse(source), first - 1).body[0]).body


@functools.cache
def _compile(node: ast.stmt | ast.expr, code: CodeType) -> CodeType:
    tree = ast.Expression(node) if isinstance(node, ast.expr) else ast.Module([node], [])
    return compile(tree, code.co_filename, "eval" if isinstance(node, ast.expr) else "exec").replace(
        co_name=code.co_name
    )


class _Frame:
    def __init__(self, code: CodeType, scope: dict[str, Any]) -> None:
        self.code, self.scope = code, scope

    def evaluate(self, node: ast.stmt | ast.expr) -> Any:
        return eval(_compile(node, self.code), self.scope)

    def refuse(self, node: ast.stmt, reason: str) -> SyntaxError:
        return SyntaxError(reason, (self.code.co_filename, node.lineno, 1, None))

    def bind(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Tuple):
            for item, part in zip(target.elts, value, strict=True):
                self.bind(item, part)
        else:
            self.scope[cast(ast.Name, target).id] = value

    def run(self, body: list[ast.stmt]) -> _Returned | None:
        for node in body:
            if (returned := self.statement(node)) is not None:
                return returned
        return None

    def statement(self, node: ast.stmt) -> _Returned | None:
        if isinstance(node, _SIMPLE):
            self.evaluate(node)
        elif isinstance(node, ast.Return):
            return _Returned(None if node.value is None else self.evaluate(node.value))
        elif isinstance(node, ast.If):
            if not isinstance(condition := self.evaluate(node.test), Scalar):
                return self.run(node.body if condition else node.orelse)
            self.branch(node, condition)
        elif isinstance(node, ast.While) and not node.orelse:
            self.loop(node, lambda: self.evaluate(node.test), lambda: self.nested(node, node.body))
        elif isinstance(node, ast.For) and not node.orelse:
            return self.iterate(node, self.evaluate(node.iter))
        else:
            raise self.refuse(node, f"a kernel cannot hold this {type(node).__name__.lower()} statement")
        return None

    def nested(self, node: ast.stmt, body: list[ast.stmt]) -> None:
        if self.run(body) is not None:
            raise self.refuse(node, "cannot return from run-time control flow; set a variable and return after it")

    def assigned(self, node: ast.stmt) -> list[str]:
        stores = (name.id for name in ast.walk(node) if isinstance(name, ast.Name) and isinstance(name.ctx, ast.Store))
        return list(dict.fromkeys(stores))

    def settle(self, node: ast.stmt, values: dict[str, Any]) -> None:
        """Gives the variables that `node` assigns these values, and leaves the others undefined."""
        for name in self.assigned(node):
            self.scope.pop(name, None)
        self.scope.update(values)

    def agree(self, node: ast.stmt, name: str, value: Any, like: Any) -> list[Value]:
        """The leaves of a variable, in the types that it has on the other path."""
        leaves, models = _leaves(value), _leaves(like)
        if _carriable(value) and len(leaves) == len(models):
            pairs = list(zip(leaves, models, strict=True))
            leaves = [x if isinstance(x, Value) else scalar(x, common_type(x, y)) for x, y in pairs]
            for x, y in zip(leaves, models, strict=True):
                if isinstance(y, Value) and _kind(x) != _kind(y):
                    raise self.refuse(node, f"`{name}` is {_kind(x)} on one path and {_kind(y)} on another")
            return leaves
        raise self.refuse(node, f"`{name}` must hold the same number of scalars and tiles on every path")

    def iterate(self, node: ast.For, items: Any) -> _Returned | None:
        if not isinstance(items, _Range):
            for item in items:
                self.bind(node.target, item)
                if (returned := self.run(node.body)) is not None:
                    return returned
            return None
        if isinstance(items.step, int) and items.step <= 0:
            raise self.refuse(node, "a run-time range needs a positive step")
        counter, more = f"{node.lineno} counter", f"{node.lineno} more"
        self.scope[counter] = scalar(items.start, common_type(items.start, items.stop, items.step))

        def step() -> None:
            self.bind(node.target, self.scope[counter])
            self.nested(node, node.body)
            self.scope[counter] += items.step
            self.scope[more] = self.scope[counter] < items.stop

        if items.surely:
            self.scope[more] = True
            self.loop(node, lambda: self.scope[more], step, counter, more)
        else:
            self.loop(node, lambda: self.scope[counter] < items.stop, step, counter)
        return None

    def loop(self, node: ast.stmt, condition: Callable[[], Any], step: Callable[[], None], *hidden: str) -> None:
        names = [name for name in (*hidden, *self.assigned(node)) if _carriable(self.scope.get(name))]
        before = [self.scope[name] for name in names]

        def enter(values: list[Value]) -> None:
            self.settle(node, dict(zip(names, _rebuild(before, list(values)), strict=True)))

        def test(values: list[Value]) -> Scalar:
            enter(values)
            return scalar(condition(), dtypes.bool_)

        def body(values: list[Value]) -> list[Value]:
            step()
            likes = zip(names, _rebuild(before, list(values)), strict=True)
            return [x for name, like in likes for x in self.agree(node, name, self.scope.get(name), like)]

        enter(emitter().loop([x if isinstance(x, Value) else scalar(x) for x in _leaves(before)], test, body))

    def branch(self, node: ast.If, condition: Scalar) -> None:
        before = {name: self.scope[name] for name in self.assigned(node) if name in self.scope}
        arms: list[dict[str, Any]] = []

        def arm(body: list[ast.stmt]) -> None:
            self.settle(node, before)
            self.nested(node, body)
            arms.append({name: self.scope[name] for name in self.assigned(node) if _carriable(self.scope.get(name))})

        def results(side: int) -> list[Value]:
            shared = (name for name in arms[0] if name in arms[1])
            return [x for name in shared for x in self.agree(node, name, arms[side][name], arms[1 - side][name])]

        bodies = node.body, node.orelse
        merged = emitter().branch(condition.astype(dtypes.bool_), lambda side: arm(bodies[side]), results)
        self.settle(node, {name: _rebuild(value, merged) for name, value in arms[0].items() if name in arms[1]})


def function(fn: Callable[_P, _R]) -> Callable[_P, _R]:
    """Marks a function, called from a kernel, that branches or loops on run-time values. It is inlined."""
    code = fn.__code__
    lines = linecache.getlines(code.co_filename, fn.__globals__)  # read now: the file may be replaced while we run
    body = functools.cache(lambda: _parse(lines, code.co_firstlineno))

    @functools.wraps(fn)
    def staged(*args: _P.args, **kwargs: _P.kwargs) -> Any:
        bound = inspect.signature(fn).bind(*args, **kwargs)
        bound.apply_defaults()
        closure = {name: cell.cell_contents for name, cell in zip(code.co_freevars, fn.__closure__ or (), strict=True)}
        scope = {name: value for name, value in fn.__globals__.items() if name not in code.co_varnames}
        scope |= {"__builtins__": vars(builtins) | {"range": _range}} | closure | bound.arguments
        returned = _Frame(code, scope).run(body())
        return None if returned is None else returned.value

    return staged
