"""Before numba types a kernel: its device functions are inlined, and each tile operation takes in its constants.

So shapes, types and hints are any Python values, as in a tile kernel, and numba needs no types for them.
"""

import operator
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from numba.core import ir, ir_utils, types
from numba.core.inline_closurecall import InlineWorker, callee_ir_validator
from numba_dpex.kernel_api_impl.spirv.dispatcher import SPIRVKernelDispatcher

from xetile import group, tile
from xetile.compiler import staging
from xetile.dpex.overloads import RUN_TIME, Call
from xetile.dpex.symbols import dtype_of

_MOST_INLINED = 500
_OPERATIONS = [
    *(getattr(group, name) for name in group.__all__ if name.islower()),
    *(getattr(tile, name) for name in tile.__all__ if name.islower() and name != "at_least_once"),
]


def assignments(code: Any) -> Iterator[tuple[Any, int, Any]]:
    """Each with its block and its place there."""
    for block in list(code.blocks.values()):
        yield from ((block, at, x) for at, x in enumerate(block.body) if isinstance(x, ir.Assign))


class Constants:
    """`given` holds the kernel's constant arguments, by place."""

    def __init__(self, code: Any, given: dict[int, Any]) -> None:
        self._code, self._given = code, given
        self._definitions = code._definitions = ir_utils.build_definitions(code.blocks)

    def definition(self, variable: Any) -> Any:
        return found[0] if len(found := self._definitions[variable.name]) == 1 else None

    def of(self, x: Any) -> Any:
        """The value of a variable or an expression, or `RUN_TIME`."""
        if isinstance(x, ir.Var):
            return self.of(self.definition(x))
        if isinstance(x, ir.Const | ir.Global | ir.FreeVar):
            return x.value
        if isinstance(x, ir.Arg):
            return self._given.get(x.index, RUN_TIME)
        if not isinstance(x, ir.Expr) or x.op in ("phi", "call"):
            return RUN_TIME
        if any(part is RUN_TIME for part in map(self.of, x.list_vars())):
            return RUN_TIME
        if x.op == "getattr" and isinstance(owner := self.of(x.value), ModuleType | type | tuple):
            return getattr(owner, x.attr, RUN_TIME)
        if x.op == "build_tuple":
            return tuple(map(self.of, x.items))
        if x.op in ("static_getitem", "exhaust_iter") and isinstance(items := self.of(x.value), tuple):
            return items if x.op == "exhaust_iter" else items[x.index]
        operands = [self.of(y) for y in ((x.lhs, x.rhs) if x.op == "binop" else (x.value,) if x.op == "unary" else ())]
        return x.fn(*operands) if operands and all(type(y) in (int, float) for y in operands) else RUN_TIME


def _is_call(statement: Any) -> bool:
    return isinstance(statement.value, ir.Expr) and statement.value.op == "call"


def inline_device_functions(state: Any, given: dict[int, Any]) -> None:
    """One emitter serves the whole kernel. A function with signatures takes no tiles, so it stays a call."""
    code = state.func_ir
    worker = InlineWorker(
        state.typingctx, state.targetctx, state.locals, state.pipeline, state.flags, callee_ir_validator
    )
    for _ in range(_MOST_INLINED):
        constants = Constants(code, given)
        calls = ((block, at, constants.of(x.value.func)) for block, at, x in assignments(code) if _is_call(x))
        wanted = (x for x in calls if isinstance(x[2], SPIRVKernelDispatcher) and x[2]._can_compile)
        if (found := next(wanted, None)) is None:
            code.blocks = ir_utils.simplify_CFG(code.blocks)
            code._definitions = ir_utils.build_definitions(code.blocks)
            return
        worker.inline_function(code, found[0], found[1], found[2].py_func)
    raise TypeError(f"it makes more than {_MOST_INLINED} calls of device functions; write a recursion as a loop")


def _operation(constants: Constants, call: Any) -> tuple[Any, list[Any]] | None:
    """The tile operation that is called, and the tile whose method it is."""
    function, method = constants.of(call.func), constants.definition(call.func)
    if any(function is x for x in _OPERATIONS) or getattr(function, "__globals__", None) is vars(staging):
        return None if function is tile.at_least_once else (function, [])
    if isinstance(method, ir.Expr) and method.op == "getattr" and method.attr in ("astype", "view"):
        return (lambda x, *rest: operator.methodcaller(method.attr, *rest)(x)), [method.value]
    return None


def bind_constants(code: Any, given: dict[int, Any]) -> None:
    constants, spent = Constants(code, given), set()
    for block, _, statement in list(assignments(code)):
        if not _is_call(statement) or (found := _operation(constants, call := statement.value)) is None:
            continue
        if call.vararg or call.varkwarg:
            raise SyntaxError(
                "a tile operation takes no `*` or `**`; list its arguments", (call.loc.filename, call.loc.line, 1, None)
            )
        variables = [*((None, x) for x in (*found[1], *call.args)), *call.kws]
        values = [dtype_of(x) if isinstance(x := constants.of(y), types.Number) else x for _, y in variables]
        bound = Call(
            found[0],
            [(name, x) for (name, _), x in zip(variables, values, strict=True)],
            call.loc.filename,
            call.loc.line,
        )
        function = block.scope.redefine("$tile", call.loc)
        block.body.insert(
            block.body.index(statement), ir.Assign(ir.Global("tile", bound, call.loc), function, call.loc)
        )
        rest = [y for (_, y), x in zip(variables, values, strict=True) if x is RUN_TIME]
        statement.value = ir.Expr.call(function, rest, (), call.loc)
        spent.add(call.func.name)
    spent |= {x.target.name for _, _, x in assignments(code) if constants.of(x.value) is not RUN_TIME}
    _drop_unused(code, spent)


def _drop_unused(code: Any, names: set[str]) -> None:
    def is_spent(x: Any) -> bool:
        return isinstance(x, ir.Assign) and x.target.name in names and x.target.name not in used

    while True:
        statements = [x for block in code.blocks.values() for x in block.body]
        used = {
            y.name
            for x in statements
            for y in x.list_vars()
            if y is not getattr(x, "target", None) or not isinstance(x, ir.Assign)
        }
        if not any(map(is_spent, statements)):
            code._definitions = ir_utils.build_definitions(code.blocks)
            return
        for block in code.blocks.values():
            block.body = [x for x in block.body if not is_spent(x)]
