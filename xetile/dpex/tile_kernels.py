"""A numba-dpex kernel over a `tile_range`. It is launched as a tile kernel, whose body numba-dpex types and lowers."""

import functools
import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numba.core import types
from numba.core.compiler import CompilerBase
from numba.core.compiler_lock import global_compiler_lock
from numba.core.compiler_machinery import FunctionPass, LoweringPass, register_pass
from numba.core.dispatcher import _FunctionCompiler
from numba.core.target_extension import target_override
from numba.core.typed_passes import IRLegalization
from numba.core.untyped_passes import LiteralUnroll, ReconstructSSA
from numba_dpex.core.pipelines.kernel_compiler import KernelCompiler
from numba_dpex.core.types import DpnpNdArray
from numba_dpex.core.types.kernel_api.index_space_ids import NdItemType
from numba_dpex.core.types.kernel_api.local_accessor import LocalAccessorType
from numba_dpex.kernel_api import LocalAccessor

from xetile import tile
from xetile.base import dtypes
from xetile.base.checks import in_range
from xetile.compiler.context import emitter
from xetile.compiler.writes import written_parameters
from xetile.core import ENTRY, View
from xetile.core.adoption import adopt
from xetile.core.tensor import is_array
from xetile.dpex.constants import bind_constants, inline_device_functions
from xetile.dpex.lowering import lower
from xetile.dpex.symbols import number_type
from xetile.tile.jit import MOST_SUB_GROUPS, Kernel, as_grid


class TileRange(NamedTuple):
    groups: tuple[int, ...]
    sub_groups: int | None


def tile_range(groups: Any, sub_groups: int | None = None) -> TileRange:
    """The range for a kernel that uses tiles: a number or a grid of work-groups, each of so many sub-groups.

    The kernel's item is an `NdItem` of one dimension. A sub-group is one work-item on the CPU, and 8 or 16 on Xe.
    Without `sub_groups` a work-group has one, or as many as suit its group tiles.
    """
    return TileRange(
        as_grid(groups), None if sub_groups is None else in_range(sub_groups, "sub_groups", 1, MOST_SUB_GROUPS)
    )


class _Typed(NamedTuple):
    """An argument in the kernel, with the type that numba is to see."""

    value: Any
    kind: Any


@dataclass(frozen=True)
class _Item:
    def __call__(self) -> _Typed:
        return _Typed(self, NdItemType(1))


@dataclass(frozen=True)
class _Array:
    ndim: int
    layout: str

    def __call__(self, x: tile.Descriptor) -> _Typed:
        return _Typed(x, DpnpNdArray(self.ndim, self.layout, number_type(x.dtype), readonly=x.base.read_only))


@dataclass(frozen=True)
class _Local:
    shape: tuple[int, ...]
    dtype: dtypes.DType

    def __call__(self) -> _Typed:
        emitter().shared_with_front_end()
        view = View.dense("", self.dtype, (1, *self.shape)[len(self.shape) > 1 :])
        base, batch = (
            tile.local_memory(math.prod(self.shape), self.dtype),
            zip(view.shape[:-2], view.strides, strict=False),
        )
        matrix = tile.Descriptor(base, view.shape[-2], view.shape[-1], view.shape[-1], batch=tuple(batch))
        return _Typed(matrix, LocalAccessorType(len(self.shape), self.dtype))


@dataclass(frozen=True)
class _Argument:
    make: Any
    parts: tuple[Any, ...] = ()

    def taken_apart(self) -> tuple[Any, tuple[Any, ...]]:
        return self.make, self.parts


def _passed(name: str, x: Any) -> Any:
    if isinstance(x, LocalAccessor):
        return _Argument(_Local(tuple(map(int, x._shape)), np.dtype(x._dtype)))
    if not is_array(x):
        return x
    array = adopt(x, name)
    return _Argument(_Array(array.ndim, "C" if array.is_row_major else "F" if array.is_column_major else "A"), (array,))


def _typed(x: Any) -> _Typed:
    if isinstance(x, _Typed):
        return x
    if isinstance(x, tile.Scalar):
        x = x.astype(dtypes.int64) if x.dtype.kind == "i" else x
        return _Typed(x, number_type(x.dtype))
    return _Typed(
        x,
        types.literal(x)
        if type(x) in (int, bool)
        else number_type(emitter().real)
        if isinstance(x, float)
        else types.none,
    )


def _pass(name: str, run: Any, kind: Any = FunctionPass) -> Any:
    def run_pass(_: Any, state: Any) -> bool:
        run(state, state.pipeline.arguments)
        return True

    members = {"_name": f"xetile_{name}", "run_pass": run_pass, "__init__": lambda self: kind.__init__(self)}
    return register_pass(mutates_CFG=True, analysis_only=False)(type(name, (kind,), members))


def _constants(arguments: list[Any]) -> dict[int, Any]:
    return {at: x for at, x in enumerate(arguments) if not isinstance(x, tile.Scalar | tile.Descriptor | _Item)}


def _finish(state: Any, arguments: list[Any]) -> None:
    lower(state, arguments)
    state.cr = SimpleNamespace(typing_error=None)


_INLINE = _pass("inline", lambda state, arguments: inline_device_functions(state, _constants(arguments)))
_BIND = _pass("bind", lambda state, arguments: bind_constants(state.func_ir, _constants(arguments)))
_LOWER = _pass("lower", _finish, LoweringPass)


class _Compiler(KernelCompiler):
    def __init__(self, arguments: list[Any], *rest: Any) -> None:
        CompilerBase.__init__(self, *rest)
        self.arguments = arguments

    def define_pipelines(self) -> list[Any]:
        (manager,) = super().define_pipelines()
        manager.add_pass_after(_INLINE, LiteralUnroll)
        manager.add_pass_after(_BIND, ReconstructSSA)
        del manager.passes[[x for x, _ in manager.passes].index(IRLegalization) + 1 :]
        manager.add_pass(_LOWER)
        manager.finalize()
        return [manager]


def read_only_error(name: str) -> ValueError:
    return ValueError(f"{name} is read-only, but the kernel writes to it; pass a writable array, such as its copy")


def _refuse_writes(link: Callable[[str], str], names: dict[int, str], text: str) -> str:
    """numba refuses an assignment to a read-only array's element, but not a write by an atomic or a device function."""
    linked = link(text)
    for place in names.keys() & written_parameters(linked, ENTRY):
        raise read_only_error(names[place])
    return linked


def _parameter(pointer: tile.Pointer) -> int:
    """The place of the kernel's parameter that an argument's pointer is made from."""
    parameters, register = list(emitter().code.function.args), pointer.register
    while register not in parameters:
        register = register.operands[0]
    return parameters.index(register)


def _stage(dispatcher: Any, *arguments: Any) -> None:
    if (target := emitter().target).suffix != "spv":
        raise TypeError(f"numba-dpex's kernels are SPIR-V, which {target.name} cannot run; use @tile.kernel")
    values, kinds = zip(*map(_typed, arguments), strict=True)
    options, pipeline = dispatcher.targetoptions | {"debug": False}, functools.partial(_Compiler, list(values))
    with global_compiler_lock, target_override("spirv"):
        _FunctionCompiler(dispatcher.py_func, dispatcher.targetdescr, options, {}, pipeline)._compile_core(
            kinds, types.void
        )
    named = zip(inspect.signature(dispatcher.py_func).parameters, values, kinds, strict=True)
    read_only = {
        _parameter(x.base): name for name, x, kind in named if isinstance(kind, DpnpNdArray) and not kind.mutable
    }
    if read_only:
        emitter().link = functools.partial(_refuse_writes, emitter().link, read_only)


def launch_over_tiles(dispatcher: Any, space: TileRange, takes_item: bool, arguments: tuple[Any, ...]) -> None:
    if (kernel := vars(dispatcher).get("_over_tiles")) is None:
        kernel = dispatcher._over_tiles = Kernel(dispatcher.py_func, None)
        kernel._staged = functools.partial(_stage, dispatcher)
    passed = list(map(_passed, list(kernel._signature.parameters)[takes_item:], arguments))
    kernel[space.groups](*[_Argument(_Item())] * takes_item, *passed, sub_groups=space.sub_groups)
    for x in passed:
        if isinstance(x, _Argument) and x.parts:
            x.parts[0].device.wait()
            break
