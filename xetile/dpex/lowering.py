"""numba's lowering, writing into a tile kernel's module. A statement on tiles goes to the tile language instead.

A variable that is assigned once keeps its lazy tile or its descriptor. Any other lives in numba's memory, as registers.
A group tile's variable is the work-group's own.
"""

import collections
import operator
from typing import Any

from numba.core import funcdesc, ir, lowering, types
from numba.core.analysis import compute_cfg_from_blocks

from xetile.compiler.context import emitter
from xetile.compiler.descriptors import Descriptor
from xetile.compiler.facts import Facts
from xetile.compiler.linking import linked
from xetile.compiler.values import Scalar, Tile, facts_of
from xetile.compiler.work_group import Variable
from xetile.dpex.constants import assignments
from xetile.dpex.facts import facts_of_variables
from xetile.dpex.groups import GroupTileType, Step, Walk, holds_kept
from xetile.dpex.overloads import OPERATORS, TILES, CallType, applied
from xetile.dpex.symbols import TileType, array_of, from_numba, to_numba, transposed

_PASSING: dict[str, Any] = {
    "getiter": Walk,
    "iternext": Walk.step,
    "pair_first": lambda step: step,
    "pair_second": lambda step: step.is_valid,
    "exhaust_iter": tuple,
    "static_getitem": None,
    "cast": lambda x: x,
}


class _Lower(lowering.Lower):
    def run(self, arguments: list[Any]) -> None:
        self._emit = emit = emitter()
        self.builder, self.module, self.function = emit.code, emit.code.module, emit.code.function
        self.call_helper = self.call_conv.init_call_helper(code := emit.code)
        self._arguments, self._kept = arguments, dict[str, Any]()
        self._variables, emit.group.is_foreign = dict[str, Variable](), True
        self._facts = facts_of_variables(self.func_ir, self.fndesc.typemap, list(map(facts_of, arguments)))
        self._counts = collections.Counter(x.target.name for _, _, x in assignments(self.func_ir))
        self.fnargs = list(map(self._argument, arguments, self.fndesc.argtypes))
        self.blkmap, self._end = {label: code.append_basic_block() for label in self.blocks}, code.append_basic_block()
        code.branch(self.blkmap[self.firstblk])
        code.ret = lambda _status: code.branch(self._end)  # as an exception does
        self.pre_lower()
        for label in compute_cfg_from_blocks(self.func_ir.blocks).topo_order():
            emit.enter_block(self.blkmap[label])
            self.lower_block(self.blocks[label])
        emit.enter_block(self._end)

    def _argument(self, x: Any, kind: Any) -> Any:
        if isinstance(x, Descriptor):
            return array_of(x, kind)
        return to_numba(x, kind) if isinstance(x, Scalar | int | float) else self.context.get_value_type(kind)(None)

    def _variable(self, name: str) -> Variable:
        if name not in self._variables:
            self._variables[name] = self._emit.group.variable(self.typeof(name).placeholder())
        return self._variables[name]

    def _symbol(self, variable: Any, kind: Any = None) -> Any:
        if variable.name in self._kept:
            return self._kept[variable.name]
        if isinstance(own := self.typeof(variable.name), GroupTileType):
            with self._emit.group.using():
                return self._variable(variable.name).read().like(own.placeholder())
        own = types.unliteral(own) if isinstance(kind, types.Number) and not isinstance(kind, types.Literal) else own
        x = from_numba(self.loadvar(variable.name), own)
        if isinstance(x, Scalar) and x.dtype.kind == "i" and x.dtype.itemsize >= 4:
            x.facts = self._facts.get(variable.name, Facts())
        return x

    def _operation(self, x: Any) -> tuple[Any, list[Any]] | None:
        """The function and the operands of an expression that is the tile language's."""
        if x.op == "call" and isinstance(kind := self.typeof(x.func.name), CallType):
            return kind.call, x.args
        if not any(isinstance(self.typeof(y.name), TILES) for y in x.list_vars()):
            return None
        if x.op in ("binop", "inplace_binop", "unary"):
            return OPERATORS[x.fn], [x.value] if x.op == "unary" else [x.lhs, x.rhs]
        if x.op in ("getattr", "static_getitem"):
            return operator.attrgetter(x.attr) if x.op == "getattr" else operator.itemgetter(x.index), [x.value]
        return (
            (abs, x.args) if x.op == "call" and getattr(self.typeof(x.func.name), "typing_key", None) is abs else None
        )

    def _descriptor(self, x: Any) -> Any:
        """Of an argument, its transpose or one of its batch: these keep what the launch knows of their alignment."""
        if isinstance(x, ir.Arg):
            return self._arguments[x.index]
        if isinstance(x, ir.Var):
            return self._kept.get(x.name)
        if not isinstance(x, ir.Expr) or x.op not in ("getattr", "getitem", "static_getitem"):
            return None
        if (found := self._kept.get((whole := x.value).name)) is None:
            return None
        if x.op == "getattr":
            return found.T if x.attr == "T" and self.typeof(whole.name).ndim == 2 else None
        index = x.index_var if x.op == "static_getitem" else x.index
        if index is None or not found.batch or not isinstance(self.typeof(index.name), types.Integer):
            return None
        return found[place] if facts_of(place := self._symbol(index)).natural else None  # numba counts from the end

    def _passed_on(self, value: Any) -> Any:
        """A statement that only moves group tiles, or steps through their pipeline."""
        if isinstance(value, ir.Var):
            return self._symbol(value)
        if value.op == "build_tuple":
            return tuple(map(self._symbol, value.items))
        if value.op not in _PASSING:
            raise TypeError("group tiles go only to variables, tuples and tile operations; use @tile.kernel for more")
        x = self._symbol(value.value)
        x = x.items() if isinstance(x, Step) and value.op in ("exhaust_iter", "static_getitem") else x
        return x[value.index] if value.op == "static_getitem" else _PASSING[value.op](x)

    def _keep(self, name: str, x: Any) -> None:
        if isinstance(kind := self.typeof(name), GroupTileType):
            x = x.astype(kind.element).marked(kind.weak)
        if self._counts[name] == 1:
            self._kept[name] = x
        elif isinstance(kind, GroupTileType):
            with self._emit.group.using(x):
                self._variable(name).write(x)
        else:
            raise TypeError(
                f"`{name.split('.')[0]}` holds a {kind}, and is assigned twice; give each a name of its own"
            )

    def _assign(self, inst: Any) -> None:
        name, value, kind = inst.target.name, inst.value, self.typeof(inst.target.name)
        once = self._counts[name] == 1
        if isinstance(kind, CallType):
            self.storevar(self.context.get_dummy_value(), name)
            return
        if isinstance(value, ir.Expr) and (found := self._operation(value)):
            kinds = getattr(self.fndesc.calltypes.get(value), "args", [None])
            result = applied(found[0], list(map(self._symbol, found[1], kinds)))
        elif isinstance(value, ir.Expr) and value.op == "null" and holds_kept(kind):
            return
        elif isinstance(value, ir.Var | ir.Expr) and any(holds_kept(self.typeof(x.name)) for x in _sources(value)):
            result = self._passed_on(value)
        elif isinstance(value, ir.Var) and isinstance(self.typeof(value.name), TileType) and isinstance(kind, TileType):
            result = self._symbol(value)
        else:
            if once and isinstance(kind, types.Array) and (descriptor := self._descriptor(value)) is not None:
                self._kept[name] = descriptor
            if isinstance(kind, types.Array) and _is_transpose(value):  # which numba-dpex lacks
                self.storevar(transposed(self.loadvar(value.value.name), self.typeof(value.value.name), kind), name)
            else:
                super().lower_inst(inst)
            if isinstance(value, ir.Expr) and value.op in ("call", "inplace_binop"):
                self._emit.memory_changed()
            return
        if holds_kept(kind):
            self._keep(name, result)
            return
        if isinstance(result, Tile) and isinstance(kind, TileType):
            result = result.astype(kind.element).marked(kind.weak)
        if once and isinstance(result, Tile) and isinstance(kind, TileType):
            self._kept[name] = result
        else:
            own = kind if isinstance(result, Tile) else getattr(self.fndesc.calltypes.get(value), "return_type", kind)
            self.storevar(self.context.cast(self.builder, to_numba(result, own), own, kind), name)

    def loadvar(self, name: str) -> Any:
        return to_numba(x, None) if isinstance(x := self._kept.get(name), Tile) else super().loadvar(name)

    def lower_inst(self, inst: Any) -> None:
        if inst.is_terminator:
            with self._emit.group.aside():
                self._emit.group.leave_block()
        if isinstance(inst, ir.Assign):
            self._assign(inst)
        elif isinstance(inst, ir.Return):
            self.builder.branch(self._end)
        elif not isinstance(inst, ir.Del):  # no value of a kernel's has a reference count
            super().lower_inst(inst)
            self._emit.memory_changed()


def _sources(x: Any) -> list[Any]:
    return [x] if isinstance(x, ir.Var) else list(x.list_vars())


def _is_transpose(x: Any) -> bool:
    return isinstance(x, ir.Expr) and x.op == "getattr" and x.attr == "T"


def lower(state: Any, arguments: list[Any]) -> None:
    """Emits the typed function as the body of the kernel that is being staged."""
    context, library = state.targetctx, state.targetctx.codegen().create_library("xetile")
    description = funcdesc.PythonFunctionDescriptor.from_specialized_function(
        state.func_ir,
        state.typemap,
        state.return_type,
        state.calltypes,
        context.mangler,
        inline=False,
        noalias=False,
        abi_tags=(),
    )
    with context.push_code_library(library):
        _Lower(context, library, description, state.func_ir, state.metadata).run(arguments)
    called = dict.fromkeys(library._linking_libraries)
    emitter().link = lambda text: linked(text, (x._get_module_for_linking() for x in called))
