"""Every patch that numba-dpex 0.23's front end needs beside current dpctl, dpnp and numba, each with its reason.

Importing this module applies them. None changes what stock numba or dpnp does with a program.
"""

import importlib
import importlib.util
import inspect
import math
import operator
import sys
from collections.abc import Callable
from contextvars import ContextVar
from types import ModuleType
from typing import Any, NoReturn

import dpctl
import dpnp
import dpnp.tensor
import numba
from numba.core import imputils
from numba.core.compiler import Flags
from numba.core.registry import cpu_target
from numba.core.typing.templates import Registry
from numba.extending import overload, typeof_impl

from xetile.compiler.dpex_imports import keeping_warnings, take_modules

typing_arguments = ContextVar("typing_arguments", default=False)

_MATH = "fabs exp exp2 expm1 log log2 log10 log1p sqrt sin cos tan sinh cosh tanh floor ceil trunc isnan isinf"
_UNARY: dict[str, Any] = {name: getattr(math, name) for name in _MATH.split()}
_UNARY |= {f"arc{name}": getattr(math, f"a{name}") for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")}
_UNARY |= {"absolute": abs, "negative": operator.neg, "isfinite": math.isfinite}
_BINARY: dict[str, Any] = {
    "add": operator.add, "subtract": operator.sub, "multiply": operator.mul, "divide": operator.truediv,
    "power": operator.pow, "arctan2": math.atan2, "hypot": math.hypot, "copysign": math.copysign,
}  # fmt: skip


def _stand_in(name: str, **contents: Any) -> Any:
    vars(sys.modules.setdefault(name, ModuleType(name))).update(contents)
    return sys.modules[name]


def _flag(name: str) -> property:
    def read(flags: Any) -> Any:
        if name not in flags._values:
            raise AttributeError(name)
        return flags._values[name]

    return property(read, lambda flags, value: operator.setitem(flags._values, name, value))


def _no_dpjit(*_: Any, **__: Any) -> NoReturn:
    raise NotImplementedError(
        "dpjit needs numba-dpex's runtime, which does not load beside current dpctl; "
        "write the loop as a @kernel, and launch it from plain Python with call_kernel"
    )


def dpjit(function: Any = None, **_: Any) -> Any:
    """Refuses the call and not the definition, so that a module's kernels can still be used."""
    return _no_dpjit if inspect.isfunction(function) else dpjit


def _only_for_kernels(typer: Callable[..., Any], stock: Callable[..., Any]) -> Callable[..., Any]:
    return lambda value, context: (typer if typing_arguments.get() else stock)(value, context)


def _alias(name: str, function: Any) -> None:
    def unary(x: Any) -> Any:
        return (lambda x: function(x)) if isinstance(x, numba.types.Number) else None

    def binary(x: Any, y: Any) -> Any:
        return (lambda x, y: function(x, y)) if all(isinstance(z, numba.types.Number) for z in (x, y)) else None

    overload(getattr(dpnp, name), target="spirv", strict=False)(unary if name in _UNARY else binary)


def _lower_for_integers(registry: imputils.Registry, function: Any, count: int) -> None:
    def lowered(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        double = numba.float64
        doubles = [context.cast(builder, x, kind, double) for x, kind in zip(values, signature.args, strict=True)]
        return context.get_function(function, signature.return_type(*[double] * count))(builder, doubles)

    for kind in numba.int64, numba.uint64:
        registry.lower(function, *[kind] * count)(lowered)


@keeping_warnings()
def _patched() -> Any:
    # The package's own `__init__` loads a launcher that is linked against libsycl.so.7, and patches dpnp and numba.
    # An attempt that failed there has left some of its modules behind.
    take_modules()
    spec: Any = importlib.util.find_spec("numba_dpex")
    sys.modules["numba_dpex"] = dpex = importlib.util.module_from_spec(spec)
    _stand_in("numba_dpex.core.runtime._dpexrt_python", c_helpers={})

    # dpctl 0.22 has moved its tensors to dpnp. Programs of that time use the old name too.
    sys.modules["dpctl.tensor"] = dpctl.tensor = dpnp.tensor

    # These type dpnp's functions as NumPy's ufuncs, by attributes that numba-dpex would have to set on them.
    _stand_in("numba_dpex.core.typing.dpnpdecl", registry=Registry(), supported_ufuncs=[])
    _stand_in("numba_dpex.dpnp_iface.dpnpimpl", registry=imputils.Registry())

    # Since numba 0.61 the flags have slots, and the casts between scalars are registered late.
    for name in "experimental", "inline_threshold", "_compilation_mode", "_parfor_body_args":
        setattr(Flags, name, _flag(name))
    cpu_target.target_context.refresh()

    # numba-dpex tells all of numba the types of dpnp's arrays, which would make `njit` call the missing runtime.
    foreign = dpnp.ndarray, dpnp.tensor.usm_ndarray, dpctl.SyclQueue, dpctl.SyclEvent
    stock = {kind: typeof_impl.dispatch(kind) for kind in foreign}
    target = importlib.import_module("numba_dpex.kernel_api_impl.spirv.target")
    for kind in foreign:
        typeof_impl.register(kind, _only_for_kernels(typeof_impl.dispatch(kind), stock[kind]))

    # In place of those ufuncs, dpnp's functions of scalars are Python's.
    target.SPIRVTargetContext.replace_dpnp_ufunc_with_ocl_intrinsics = lambda _: None
    for name, function in (_UNARY | _BINARY).items():
        _alias(name, function)

    # `math` finds the target in the package, and the dispatcher can only be imported after dpjit's.
    vars(dpex)["spirv_kernel_target"] = target
    importlib.import_module("numba_dpex.core.dpjit_dispatcher")

    # numba-dpex types `math`'s functions of integers as float64, but lowers only those of floats.
    lowerings = importlib.import_module("numba_dpex.kernel_api_impl.spirv.math.mathimpl")
    for name in set(lowerings._supported) & set(vars(math)) - {"ldexp", "isnan", "isinf"}:
        for count in {len(signature.args) for signature in lowerings.function_descriptors[name]}:
            _lower_for_integers(lowerings.registry, getattr(math, name), count)

    # numba 0.60 has dropped this method.
    dispatcher = importlib.import_module("numba_dpex.kernel_api_impl.spirv.dispatcher")
    dispatcher.SPIRVKernelDispatcher._get_dispatcher_for_current_target = lambda self: self

    # The rest of what the package's `__init__` does.
    importlib.import_module("numba_dpex.register_kernel_api_overloads").init_kernel_api_spirv_overloads()
    types, config = (importlib.import_module(f"numba_dpex.core.{name}") for name in ("types", "config"))
    version = importlib.import_module("numba_dpex._version").get_versions()["version"]
    vars(dpex).update({name: getattr(types, name) for name in types.__all__})
    vars(dpex).update(types=types, config=config, dpjit=dpjit, prange=numba.prange, __version__=version)

    # A device function's signature cannot say that it only reads an array. Each launch checks what is written.
    convert = types.USMNdArray.can_convert_to
    types.USMNdArray.can_convert_to = lambda x, *rest: convert(x if x.mutable else x.copy(readonly=False), *rest)
    return dpex


package = _patched()
