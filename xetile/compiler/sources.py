"""A function's statements. Its file may have been edited since, so they count only if they compile to its code."""

import ast
import dis
import functools
import hashlib
import inspect
import linecache
import os
import sys
import textwrap
import warnings
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, cast

_INCIDENTAL = {"NOP", "PUSH_NULL", "EXTENDED_ARG"}  # with jumps' targets, these depend on the rest of the file
_LIBRARIES = {"xetile", "numpy", "ml_dtypes", "llvmlite", "numba", "numba_dpex", "dpctl", "dpnp", "torch", "cupy"}


def is_library(module: object) -> bool:
    """Whether a module of this name is Python's or xetile's, or one that xetile works with, and so not the user's."""
    package = str(module).partition(".")[0]
    return package in _LIBRARIES or package in sys.stdlib_module_names


def _steps(code: CodeType) -> list[Any]:
    steps: list[Any] = [code.co_name, code.co_varnames]
    for step in (step for step in dis.get_instructions(code) if step.opname not in _INCIDENTAL):
        value = _steps(step.argval) if isinstance(step.argval, CodeType) else step.argval
        value = None if step.opcode in dis.hasjrel else value if isinstance(value, frozenset | list) else repr(value)
        steps.append((step.opname.replace("LOAD_METHOD", "LOAD_ATTR"), value))
    return steps


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        yield from _nested(inner) if isinstance(inner, CodeType) else ()


@functools.lru_cache(maxsize=64)
def _compiled(text: str) -> list[CodeType]:
    try:
        with warnings.catch_warnings(action="ignore"):
            return list(_nested(compile(text, "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)))
    except (SyntaxError, ValueError):
        return []


def _is_in(code: CodeType, lines: list[str]) -> bool:
    """pytest rewrites `assert`, so of such a function only the place can be compared."""
    rewritten = any(name.startswith("@") for part in _nested(code) for name in part.co_names + part.co_varnames)
    there = (
        x for x in _compiled("".join(lines)) if (x.co_firstlineno, x.co_name) == (code.co_firstlineno, code.co_name)
    )
    return any(rewritten or _steps(x) == _steps(code) for x in there)


def digest(fn: Any) -> str:
    """Of a function's own code, wherever that stands in its file."""
    return hashlib.sha256(repr(_steps(fn.__code__)).encode()).hexdigest()[:12]


@functools.lru_cache(maxsize=1024)
def words_of(code: CodeType) -> frozenset[str]:
    """The globals and attributes that code may name, in quotes too."""
    words = (x for part in _nested(code) for x in (*part.co_names, *part.co_consts))
    return frozenset(x for x in words if isinstance(x, str) and x.isidentifier())


def outer_names(fn: Any) -> dict[str, Any]:
    """The globals that a function may read, and its closure."""
    used = (name for code in _nested(fn.__code__) for name in code.co_names if name in fn.__globals__)
    cells = zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True)
    closure = {name: x.cell_contents for name, x in cells if x != CellType()}
    return {name: fn.__globals__[name] for name in used} | closure


def with_callees(fn: Any) -> list[FunctionType]:
    """A function, and the user's functions that it names, directly or through others, modules and classes."""
    found = [inspect.unwrap(fn)]
    for caller in found:
        named = list(outer_names(caller).values())
        for x in named:
            if isinstance(x, type | ModuleType) and not is_library(getattr(x, "__module__", x.__name__)):
                members = (y for name, y in vars(x).items() if isinstance(x, type) or name in words_of(caller.__code__))
                named += [y for y in members if not any(y is z for z in named)]
            elif inspect.isfunction(x) and (x := inspect.unwrap(x)) not in found and not is_library(x.__module__):
                found += [x] * inspect.isfunction(x)
    return found


def statements(fn: FunctionType) -> Callable[[], list[ast.stmt] | None]:
    """The file is read now, and parsed when it is needed. None means that no text at hand is this function's."""
    code = fn.__code__
    earlier = linecache.getlines(code.co_filename, fn.__globals__)
    linecache.checkcache(code.co_filename)
    current = linecache.getlines(code.co_filename, fn.__globals__)

    def texts() -> Iterator[list[str]]:
        yield from (current, earlier)
        if os.path.isfile(code.co_filename):  # an edit may leave the size and the time as they were
            yield linecache.updatecache(code.co_filename)

    def body() -> list[ast.stmt] | None:
        lines = None if code.co_name == "<lambda>" else next((x for x in texts() if _is_in(code, x)), None)
        if lines is None:
            return None
        tree = ast.parse(textwrap.dedent("".join(inspect.getblock(lines[code.co_firstlineno - 1 :]))))
        return cast(ast.FunctionDef, ast.increment_lineno(tree, code.co_firstlineno - 1).body[0]).body

    return body
