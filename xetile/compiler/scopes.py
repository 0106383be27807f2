"""A staged function's variables, and which of them a statement names or assigns."""

import ast
import functools
from collections.abc import Iterator
from types import CellType, FunctionType
from typing import Any

from xetile.compiler import jumps


class Scope(dict[str, Any]):
    """A function's variables. Behind them are its closure and its globals, which its helpers may change meanwhile."""

    def __init__(self, fn: FunctionType, arguments: dict[str, Any], builtins: dict[str, Any]) -> None:
        module = {name: fn.__globals__.get(name) for name in ("__name__", "__package__", "__spec__")}
        super().__init__(arguments, __builtins__=builtins, **module)
        code, self._globals = fn.__code__, fn.__globals__
        self._cells = dict(zip(code.co_freevars, fn.__closure__ or (), strict=True))
        self._locals = code.co_varnames + code.co_cellvars

    def __missing__(self, name: str) -> Any:
        if name in self._locals or (name in self._cells and self._cells[name] == CellType()):
            raise KeyError(name)
        return self._cells[name].cell_contents if name in self._cells else self._globals[name]

    def visible(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            return None


def _rebound(node: ast.AST) -> Iterator[str]:
    """The variables that `node` assigns as a whole."""
    for part in ast.walk(node):
        if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store):
            yield part.id
        elif isinstance(part, ast.FunctionDef):
            yield part.name
        elif isinstance(part, ast.alias):
            yield part.asname or part.name.partition(".")[0]


@functools.cache
def assigned_in(node: ast.AST) -> list[str]:
    """The variables that `node` assigns, or whose items it assigns."""
    names = []
    for part in (part for part in ast.walk(node) if isinstance(getattr(part, "ctx", None), ast.Store)):
        while isinstance(part, ast.Subscript):
            part = part.value
        names += [part.id] if isinstance(part, ast.Name) else []
    return list(dict.fromkeys([*names, *_rebound(node)]))


@functools.cache
def indexed_in(node: ast.AST) -> set[str]:
    """The variables whose items `node` assigns, and that it does not assign as a whole."""
    return set(assigned_in(node)) - set(_rebound(node))


@functools.cache
def words_in(node: ast.AST) -> set[str]:
    """The variables and attributes that `node` may name, in quotes too."""
    fields = (field for part in ast.walk(node) for _, field in ast.iter_fields(part))
    return {field for field in fields if isinstance(field, str) and field.isidentifier()} - {jumps.ITEM}
