"""Turns a kernel into SPIR-V for a target. Only this package knows LLVM or an instruction set."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir

from xetile.hardware.architectures import Target
from xetile.runtime.arguments import Buffer, Leaf, Parameters, flatten, substitute, type_of
from xetile.runtime.launch import ENTRY
from xetile.tile import context
from xetile.tile.descriptors import Pointer
from xetile.tile.facts import Facts
from xetile.tile.lowering.code import GLOBAL, I8, I32, I64, VOID, Code
from xetile.tile.lowering.cpu import Cpu
from xetile.tile.lowering.emitter import Emitter
from xetile.tile.lowering.xe import Xe
from xetile.tile.values import Scalar

_LAYOUT = "e-i64:64-v16:16-v24:32-v32:32-v48:64-v96:128-v192:256-v256:256-v512:512-v1024:1024"
_LARGE_REGISTER_FILE = 2


class _Kernel(ir.Function):  # type: ignore[misc]
    def _stringify_metadata(self, leading_comma: bool = False) -> str:
        """llvmlite puts commas between a function's attachments, which LLVM cannot parse."""
        return "".join(f" !{name} {node.get_reference()}" for name, node in self.metadata.items())


def _entry(parameters: Parameters, target: Target) -> Any:
    module = ir.Module("xetile", ir.Context())
    module.triple, module.data_layout = "spir64-unknown-unknown", _LAYOUT
    block = module.context.get_identified_type(f"scalars_{len(parameters.scalars)}")
    block.elements = [ir.ArrayType(I64, len(parameters.scalars))]
    report = [I32.as_pointer(GLOBAL)] * (target.emulated and not target.is_cpu)
    types = [*[I8.as_pointer(GLOBAL)] * len(parameters.arrays), *report, block.as_pointer()]
    entry = _Kernel(module, ir.FunctionType(VOID, types), ENTRY)
    entry.args[-1].add_attribute("byval")
    entry.args[-1].attributes.align = 8
    entry.calling_convention = "spir_kernel"
    if target.is_cpu:  # the kernel has its own vectors, so the driver must not vectorise across work-items
        entry.set_metadata("vec_type_hint", module.add_metadata([ir.VectorType(I32, 8)(ir.Undefined), I32(1)]))
    else:
        entry.set_metadata("intel_reqd_sub_group_size", module.add_metadata([I32(target.lanes)]))
    if target.intel:
        entry.set_metadata("RegisterAllocMode", module.add_metadata([I32(_LARGE_REGISTER_FILE)]))
    return entry


class Staged(NamedTuple):
    """A kernel as LLVM's text."""

    source: str
    emitter: Emitter

    def spirv(self) -> bytes:
        from xetile.runtime import dpex

        return dpex.to_spirv(self.source, self.emitter.builtins.extensions, self.emitter.builtins.finish)


def stage(kernel: Callable[..., None], arguments: tuple[Any, ...], target: Target) -> Staged:
    """Runs the kernel's Python, and again for as long as a loop turns out to have assumed too much."""
    doubts: dict[Any, Facts] = {}
    while (staged := _stage(kernel, arguments, target, dict(doubts))).emitter.doubts != doubts:
        doubts = staged.emitter.doubts
    return staged


def _stage(kernel: Callable[..., None], arguments: tuple[Any, ...], target: Target, doubts: dict[Any, Facts]) -> Staged:
    parameters = Parameters.of(flatten(arguments)[1])
    entry = _entry(parameters, target)
    code = Code(entry.append_basic_block("entry"))
    emitter: Emitter = (Cpu if target.is_cpu else Xe)(target, code)
    emitter.doubts = doubts
    slots, types = code.as_pointer_to(entry.args[-1], I64), map(type_of, parameters.scalars)
    scalars = (Scalar(kind, code.read(emitter.retype(code.at(slots, at), kind))) for at, kind in enumerate(types))
    arrays = {name: code.at(x, next(scalars).register) for name, x in zip(parameters.arrays, entry.args, strict=False)}

    def receive(leaf: Leaf) -> Any:
        if not isinstance(leaf, Buffer):
            return next(scalars)
        address = emitter.retype(code.at(arrays[leaf.name], next(scalars).register), leaf.dtype)
        stored = None if leaf.stored is None else (next(scalars), next(scalars))
        return Pointer(leaf.dtype, address, stored, read_only=leaf.read_only)

    token = context.active.set(emitter)
    try:
        kernel(*substitute(arguments, receive))
    finally:
        context.active.reset(token)
    emitter.close()
    source = str(entry.module)
    if not target.fp64 and re.search(r"\bdouble\b", source):
        raise TypeError("the kernel computes in float64, which this device lacks (fp64); use float32")
    return Staged(source, emitter)
