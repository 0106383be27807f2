"""The tile language's operations as numba types them: each is rehearsed in a scratch module, for what it gives."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from numba.core import imputils, types
from numba.core.datamodel import models
from numba.core.errors import TypingError
from numba.core.target_extension import target_override
from numba.core.typing import signature, templates
from numba.extending import overload, typeof_impl

from xetile import tile
from xetile.base import dtypes
from xetile.compiler import context
from xetile.compiler.descriptors import Descriptor
from xetile.compiler.facts import Facts
from xetile.compiler.group_tiles import GroupTile
from xetile.compiler.snapshots import unchanged
from xetile.compiler.values import Scalar, Tile, facts_of
from xetile.dpex.groups import GroupTileType
from xetile.dpex.symbols import CONTEXT, TileType, lowered_cast, placeholder, rehearsal, type_of
from xetile.group.pipelines import Pipeline

TILES = TileType, GroupTileType
RUN_TIME = object()  # stands among a call's constants for each other argument
_TAKE_POINTERS = tile.atomic, tile.atomic_scatter, tile.gather, tile.scatter
_BINARY = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"
OPERATORS = {
    getattr(operator, f"__{i}{name}__"): getattr(operator, f"__{name}__") for name in _BINARY for i in ("", "i")
}
_OTHERS = "lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "invert"
OPERATORS |= {x: x for x in (abs, *(getattr(operator, name) for name in _OTHERS))}


def applied(function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """numba's floats are float64. Unless they meet a float64, they take the default type, as Python's do."""
    wide = any(isinstance(x, Tile | GroupTile | Descriptor) and x.dtype == dtypes.float64 for x in arguments)
    real = context.emitter().real

    def taken(x: Any) -> Any:
        if not (isinstance(x, Scalar) and x.dtype == dtypes.float64):
            return x
        return x.marked(True) if real == dtypes.float64 else x if wide else x.astype(real)

    return function(*map(taken, arguments))


def _rehearsed(function: Callable[..., Any], kinds: Sequence[Any]) -> tuple[Any, Facts]:
    with rehearsal():
        result = applied(function, list(map(placeholder, kinds)))
        return type_of(result), facts_of(result.steps.first() if isinstance(result, Pipeline) else result)


@dataclass(eq=False)
class Call:
    """One call of a tile operation, with its constant arguments. numba sees a function of the others."""

    function: Callable[..., Any]
    arguments: list[tuple[str | None, Any]]  # each with its keyword
    file: str
    line: int
    facts: Facts = field(default_factory=Facts)  # of its result

    def __call__(self, *values: Any) -> Any:
        rest = (x.base if isinstance(x, Descriptor) and self.function in _TAKE_POINTERS else x for x in values)
        given = [(name, next(rest) if x is RUN_TIME else x) for name, x in self.arguments]
        context.emitter().line = f'File "{self.file}", line {self.line}'
        try:
            with unchanged({"": (self.function, given)}, "this call"):  # numba runs it to type it, too
                return self.function(*(x for name, x in given if not name), **{name: x for name, x in given if name})
        except (TypeError, ValueError, AttributeError) as error:
            raise SyntaxError(str(error), (self.file, self.line, 1, None)) from error


class CallType(types.Callable, types.Dummy):
    def __init__(self, call: Call) -> None:
        self.call, self._signatures = call, dict[Any, Any]()
        super().__init__(f"tile operation at line {call.line}")

    key = property(lambda self: self.call)

    def get_call_type(self, _context: Any, kinds: tuple[Any, ...], _keywords: Any) -> Any:
        if (kinds := tuple(kinds)) not in self._signatures:
            result, self.call.facts = _rehearsed(self.call, kinds)
            self._signatures[kinds] = signature(result, *kinds)
        return self._signatures[kinds]

    def get_call_signatures(self) -> tuple[list[Any], bool]:
        return [], True

    def get_impl_key(self, _signature: Any) -> Call:
        return self.call


def _typed(function: Callable[..., Any], kinds: Sequence[Any]) -> Any:
    try:
        return _rehearsed(function, kinds)[0]
    except (TypeError, ValueError, IndexError) as error:
        raise TypingError(str(error)) from None


class _Operator(templates.AbstractTemplate):
    prefer_literal = True

    def generic(self, kinds: tuple[Any, ...], _keywords: Any) -> Any:
        if not any(isinstance(x, TILES) for x in kinds):
            return None
        return signature(_typed(OPERATORS[type(self).key], kinds), *kinds)


class _Slice(templates.AbstractTemplate):
    key = "static_getitem"

    def generic(self, arguments: tuple[Any, Any], _keywords: Any) -> Any:
        x, index = arguments
        return signature(_typed(operator.itemgetter(index), [x]), x, index) if isinstance(x, TILES) else None


class _Attributes(templates.AttributeTemplate):
    def generic_resolve(self, x: Any, name: str) -> Any:
        return _typed(operator.attrgetter(name), [x]) if name in ("T", "shape", "dtype") else None


@overload(tile.at_least_once, target="spirv", strict=False)
def _at_least_once(start: Any, stop: Any, step: Any = 1) -> Any:
    return lambda start, stop, step=1: range(start, max(stop, start + 1) if step > 0 else min(stop, start - 1), step)


def _install() -> None:
    """In numba-dpex's contexts alone, so stock numba never meets a tile."""
    registry = templates.Registry()
    for function in OPERATORS:
        registry.register_global(function)(type("Operator", (_Operator,), {"key": function}))
    registry.register(_Slice)
    for kind in TILES:
        registry.register_attr(type("Attributes", (_Attributes,), {"key": kind}))
    typeof_impl.register(Call, lambda call, _: CallType(call))
    CONTEXT.data_model_manager.register(CallType, models.OpaqueModel)
    with target_override("spirv"):  # under another, the first refresh would drop numba-dpex's own overloads for good
        CONTEXT.refresh()
        CONTEXT.typing_context.install_registry(registry)
    casts = imputils.Registry()
    casts.lower_cast(TileType, TileType)(lowered_cast)
    CONTEXT.install_registry(casts)  # after the refresh, since numba puts intrinsics in the first registry


_install()
