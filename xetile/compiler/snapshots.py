"""What Python objects hold. The body of a run-time loop or branch is staged once, so it must not change any."""

import collections
import contextlib
import ctypes
import functools
import gc
import io
import logging
import operator
import random
import sys
import warnings
import weakref
import zlib
from collections.abc import Container, Iterable, Iterator, Mapping
from contextvars import ContextVar
from types import CellType, CodeType, FrameType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xetile.compiler.sources import is_library, words_of
from xetile.hardware.tdescriptor import TDescriptor

_PLAIN = int, float, complex, str, bytes, np.generic, type(None)
_SEALED = *_PLAIN, CodeType, FrameType, logging.Logger, np.dtype, np.ufunc
_COMPILERS = "xetile", "llvmlite", "numba", "numba_dpex"  # staging itself changes their objects
_Cached = type(functools.cache(len))


def _package(x: object) -> str:
    return str(getattr(x, "__module__", "")).partition(".")[0]


def _numbers(x: object, depth: int = 3) -> Iterator[object]:
    """Those of an object's pickled state."""
    if isinstance(x, _PLAIN):
        yield x
    elif isinstance(x, np.ndarray):
        yield x.tobytes()
    elif isinstance(x, Iterator):
        yield operator.length_hint(x)
    elif depth and isinstance(x, tuple | list | dict):
        for part in x.values() if isinstance(x, dict) else x:
            yield from _numbers(part, depth - 1)


def _checksum(x: NDArray[Any]) -> int:
    return zlib.crc32(np.ravel(np.asarray(x), "K").view(np.uint8).data)


def _position(file: object) -> list[object]:
    """A kernel may print to a file, but not read on in one. Where Python cannot tell the place, it counts as new."""
    with contextlib.suppress(ValueError):  # it is closed
        if isinstance(file, io.IOBase) and file.readable() and file not in (sys.stdout, sys.stderr):
            try:
                return [file.tell()]
            except OSError:
                return [object()]
    return []


def _inner_state(x: Any) -> list[object]:
    """What an object that is written in C holds besides other objects."""
    if isinstance(x, GeneratorType):
        return [x.gi_frame and x.gi_frame.f_lasti]
    if isinstance(x, ContextVar | weakref.ref):
        return [x.get(None) if isinstance(x, ContextVar) else x()]
    if isinstance(x, np.ndarray):
        if x.dtype.hasobject:
            return list(x.flat)
        return [*x.shape, x.base, x.flags.writeable and _checksum(x)]
    if hasattr(type(x), "__dlpack__"):
        with contextlib.suppress(AttributeError, RuntimeError):
            return [x._version]  # PyTorch counts the writes to a tensor
        with contextlib.suppress(AttributeError, BufferError, RuntimeError, TypeError):
            return [_checksum(x.get() if _package(type(x)) == "cupy" else np.from_dlpack(x, device="cpu"))]
        return []  # an `xt.Array` of a type that NumPy lacks is followed to its bits
    with contextlib.suppress(TypeError, ValueError, NotImplementedError):
        if not isinstance(x, Iterator | random.Random) and not str(type(x).__module__).startswith("numpy.random"):
            return [zlib.crc32(memoryview(x).tobytes())]
        with warnings.catch_warnings(action="ignore"):  # Python 3.12 deprecates the pickling of itertools
            return list(_numbers(x.__reduce_ex__(2)[1:]))
    if type(x).__module__ == "itertools":  # Python 3.14 cannot pickle these, so their fields are read from memory
        return [ctypes.string_at(id(x), type(x).__basicsize__)[object.__basicsize__ :]]
    return []


def _members(x: type | ModuleType) -> list[object]:
    """Python itself adds attributes such as `__annotations__` and submodules when they are first asked for."""
    members = {name: y for name, y in vars(x).items() if not isinstance(y, ModuleType) and name != "_abc_impl"}
    return [y for name, y in members.items() if callable(y) or not (name.startswith("_") and name.endswith("_"))]


def _is_sealed(x: object) -> bool:
    """Whether it holds none of the user's state. A library's object that hashes by value is immutable."""
    kind = type(x)
    if isinstance(x, _SEALED) or _package(kind) in _COMPILERS:
        return not (isinstance(x, TDescriptor) or hasattr(kind, "__dlpack__"))
    if isinstance(x, type):
        return is_library(x.__module__)
    by_value = kind.__hash__ not in (None, object.__hash__) and kind.__module__ != "builtins"
    return (
        by_value
        and is_library(kind.__module__)
        and not (isinstance(x, ContextVar | weakref.ref) or hasattr(kind, "__dlpack__"))
    )


def _contents(x: Any) -> tuple[list[object], list[object]]:
    """What `x` holds: first what must stay, and then what a cache may come to hold, which must only stay unchanged."""
    if isinstance(x, dict):
        return [*x, *x.values(), *getattr(x, "__dict__", {}).values()], []
    if isinstance(x, CellType):
        return gc.get_referents(x), []
    if isinstance(x, MethodType):
        return [x.__self__, x.__func__], []
    if isinstance(x, _Cached):
        return [x.__wrapped__], [y for cache in gc.get_referents(x) if type(cache) is dict for y in cache.values()]
    if isinstance(x, FunctionType):
        if is_library(x.__globals__.get("__name__")) and "__wrapped__" in vars(x):
            return [vars(x)["__wrapped__"]], []
        return [*(x.__closure__ or ()), x.__defaults__, x.__kwdefaults__, vars(x)], []
    if isinstance(x, ModuleType):
        return [] if is_library(x.__name__) else _members(x), []
    if isinstance(x, type):
        return [*x.__bases__, *_members(x)], []
    if hasattr(type(x), "fileno") and not hasattr(type(x), "getvalue"):
        return _position(x), []
    state = _inner_state(x)
    attributes = vars(x) if type(x).__dictoffset__ else {}
    cached = {name for name in attributes if isinstance(getattr(type(x), name, None), functools.cached_property)}
    state += [y for y in gc.get_referents(x) if y is not attributes]
    state += [y for name, y in attributes.items() if name not in cached]
    return state, [attributes[name] for name in cached]


def _is_same(x: object, y: object) -> bool:
    return x is y or (type(x) is type(y) and isinstance(x, _PLAIN) and bool(x == y))


def _lookup(namespace: Mapping[str, object], name: str) -> object:
    try:
        return namespace[name]
    except KeyError:
        return None


class Snapshot:
    """All that some objects reach, through containers, attributes, closures and the globals that their code names.

    The loop or branch itself assigns the `variables` of `scope`, and the items of the lists in `passed_on`.
    """

    def __init__(
        self,
        roots: Mapping[str, object],
        words: Iterable[str] = (),
        scope: Mapping[str, object] | None = None,
        variables: Container[str] = (),
        passed_on: Iterable[object] = (),
    ) -> None:
        self._scope, self._variables = scope, variables
        self._waiting = collections.deque(roots.items())
        self._seen = {id(x): x for x in passed_on}
        self._objects: list[tuple[str, object, list[object]]] = []
        self._globals: list[tuple[str, Mapping[str, object], str, object]] = []
        self._words: set[str] = set()
        self._modules: list[tuple[str, ModuleType, set[str]]] = []  # each with the attributes not yet followed
        if scope is not None:
            self._follow_names("", scope, words)
        while self._waiting:
            self._follow(*self._waiting.popleft())
            if not self._waiting:
                self._follow_modules()

    def _follow_names(self, label: str, namespace: Mapping[str, object], words: Iterable[str]) -> None:
        for name in sorted(words):
            self._words.add(name)
            x = _lookup(namespace, name)
            if namespace is not self._scope or name not in self._variables:
                self._globals.append((label or name, namespace, name, x))
            self._waiting.append((label or name, sys.modules.get(name) if x is None else x))  # it may be imported

    def _follow_modules(self) -> None:
        for label, module, attributes in self._modules:
            self._waiting += [(label, getattr(module, name, None)) for name in attributes & self._words]
            attributes -= self._words

    def _follow(self, label: str, x: object) -> None:
        if id(x) in self._seen or _is_sealed(x):
            return
        self._seen[id(x)] = x
        held, cached = _contents(x)
        self._objects.append((label, x, held))
        if isinstance(x, ModuleType):
            if x.__name__.partition(".")[0] not in (*_COMPILERS, "sys", "warnings"):
                self._modules.append((label, x, set(dir(x))))
            return
        self._waiting += [(label, y) for y in (*held, *cached) if not isinstance(y, _PLAIN)]
        if isinstance(x, FunctionType) and not is_library(x.__globals__.get("__name__")):
            self._follow_names(label, x.__globals__, words_of(x.__code__))

    def changed(self) -> str | None:
        """A name that reaches something which is no longer as it was."""
        for label, x, before in self._objects:
            after = _contents(x)[0]
            if len(after) != len(before):
                return label
            if not (all(map(operator.is_, before, after)) or all(map(_is_same, before, after))):
                return label
        return next((label for label, home, name, x in self._globals if not _is_same(x, _lookup(home, name))), None)


def refusal(name: str, place: str) -> str:
    return (
        f"something that `{name}` holds has changed, and so left {place} in an object; "
        "keep it in a variable, and assign to that"
    )


@contextlib.contextmanager
def unchanged(roots: Mapping[str, object], place: str) -> Iterator[None]:
    """Refuses a change to anything that the roots reach. A root named "" goes by the names that its code reads."""
    snapshot = Snapshot(roots)
    yield
    if (name := snapshot.changed()) is not None:
        raise TypeError(refusal(name or "a function", place))
