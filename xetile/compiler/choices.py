"""`and`, `or`, `not`, `x if c else y` and `a < b < c` on run-time scalars. As in Python, only what is chosen runs."""

import ast
from collections.abc import Callable
from typing import Any

from xetile.base import dtypes
from xetile.compiler.carrying import branched, carriable, frame_of, leaves_of, rebuild
from xetile.compiler.snapshots import unchanged
from xetile.compiler.values import Scalar, Tile, Value, broadcast_shape, full, joined

Later = Callable[[], Any]
_BOUND_TO_ITS_FRAME = ast.NamedExpr, ast.Yield, ast.YieldFrom, ast.Await


def _like_both(x: Any, other: Any) -> Any:
    tiles = [y for y in (x, other) if isinstance(y, Tile)]
    x = joined(x, other)
    return full(broadcast_shape(tiles), x) if tiles else x


def _choose(condition: Any, first: Later, second: Later) -> Any:
    if not isinstance(condition, Scalar):
        return first() if condition else second()
    arms: list[Any] = []

    def results(side: int) -> list[Value]:
        if not all(map(carriable, arms)) or frame_of(arms[0]) != frame_of(arms[1]):
            raise TypeError(
                f"a run-time condition cannot choose between {arms[0]!r} and {arms[1]!r}; "
                "choose between numbers or tiles, or write an `if` statement"
            )
        return list(map(_like_both, leaves_of(arms[side]), leaves_of(arms[1 - side])))

    def arm(side: int) -> None:
        expression = (first, second)[side]
        with unchanged({"": expression}, "its side of a run-time choice"):
            arms.append(expression())

    merged = branched(condition, arm, results)
    return rebuild(arms[0], merged)


def _both(x: Any, second: Later) -> Any:
    return _choose(x, second, lambda: x)


def _either(x: Any, second: Later) -> Any:
    return _choose(x, lambda: x, second)


def _negated(x: Any) -> Any:
    return ~x.astype(dtypes.bool_) if isinstance(x, Scalar) else not x


def _chain(left: Any, compare: Callable[[Any, Any], Any], right: Later, *more: Any) -> Any:
    verdict = compare(left, value := right())
    return _both(verdict, lambda: _chain(value, *more)) if more else verdict


HELPERS = {f"_{x.__name__}__": x for x in (_choose, _both, _either, _negated, _chain)}


def _call(name: str, *arguments: ast.expr) -> ast.expr:
    return ast.Call(ast.Name(f"__{name}__", ast.Load()), list(arguments), [])


def _lambda(body: ast.expr, *names: str) -> ast.expr:
    return ast.Lambda(ast.arguments([], list(map(ast.arg, names)), None, [], [], None, []), body)


class _Calls(ast.NodeTransformer):
    def visit(self, node: ast.AST) -> Any:
        self.generic_visit(node)
        if not isinstance(node, ast.BoolOp | ast.IfExp | ast.Compare | ast.UnaryOp):
            return node
        if any(isinstance(x, _BOUND_TO_ITS_FRAME) for x in ast.walk(node)):
            return node
        return ast.fix_missing_locations(ast.copy_location(self._rewritten(node), node))

    def _rewritten(self, node: ast.expr) -> ast.expr:
        match node:
            case ast.UnaryOp(ast.Not(), operand):
                return _call("negated", operand)
            case ast.IfExp(test, first, second):
                return _call("choose", test, _lambda(first), _lambda(second))
            case ast.BoolOp(op, [first, *rest]):
                second = self._rewritten(ast.BoolOp(op, rest)) if rest[1:] else rest[0]
                return _call("both" if isinstance(op, ast.And) else "either", first, _lambda(second))
            case ast.Compare(left, [_, _, *_] as ops, rights):
                x, y = ast.Name("x", ast.Load()), ast.Name("y", ast.Load())
                tests = (_lambda(ast.Compare(x, [op], [y]), "x", "y") for op in ops)
                return _call(
                    "chain", left, *(z for pair in zip(tests, map(_lambda, rights), strict=True) for z in pair)
                )
        return node


def with_choices(body: list[ast.stmt]) -> list[ast.stmt]:
    """With calls of the `HELPERS` in place of those expressions."""
    return [_Calls().visit(node) for node in body]
