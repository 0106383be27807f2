"""A CPU kernel as an object file, so that a caller's own threads can run it with no SYCL launch.

Its one function takes a block of 64-bit words: the next work-group, their number, the arrays and the scalars. Each
thread that calls it draws work-groups until none is left. Only kernels with the few built-ins below can be built so.
"""

import os
import re
from collections.abc import Callable
from typing import Any

from xetile.compiler import cache
from xetile.core import ENTRY, Launch

_FUNCTION = "run_groups"
_LARGEST_FRAME = 1 << 20  # bytes, since OpenMP's threads may have stacks of two megabytes
_SIZES = {"i8": 1, "i16": 2, "i32": 4, "float": 4}
_DECLARED = re.compile(
    r'^declare spir_func (.+?) @"(_Z\d+(\w+?)(?:j|i{2,3}|[fd]+|Dv\w+|PU3AS1\w+))"\((.*)\).*$', re.MULTILINE
)
_GROUP = re.compile(r'call spir_func i64 @"_Z12get_group_idj"\(i32 0\).*')
_ATOMICS = {"__spirv_AtomicIAdd": "add", "__spirv_AtomicExchange": "xchg"}
# Importing numba can make LLVM call SVML for each `llvm.sqrt` of a vector. The constrained form stays an instruction.
_INTRINSICS = {"fmax": "maxnum", "fmin": "minnum", "sqrt": "experimental.constrained.sqrt"} | {
    x: x for x in ("fma", "fabs", "rint", "floor", "ceil", "copysign")
}
_DEFAULT_MODES = 'metadata !"round.tonearest", metadata !"fpexcept.ignore"'
_LOCAL = re.compile(r'^@("local_\d+") = internal addrspace\(3\) global (\[.*\]) undef.*$', re.MULTILINE)
_OTHERS = {
    "__spirv_MemoryBarrier": "fence seq_cst\nret void",
    "__spirv_ControlBarrier": "ret void",
    "get_group_id": "unreachable",
    "get_local_id": "ret i64 0",
}


def _body(name: str, result: str, parameters: list[str]) -> tuple[str, str] | None:
    """Of a built-in's stand-in, and what that needs declared."""
    if name in _ATOMICS:
        return f"%x = atomicrmw {_ATOMICS[name]} {parameters[0]}, {parameters[-1]} seq_cst\nret {result} %x", ""
    if name in _INTRINSICS:
        count, kind = re.findall(r"(?:<(\d+) x )?(float|double)", result)[0]
        symbol = f"llvm.{_INTRINSICS[name]}.{'v' * bool(count)}{count}f{32 if kind == 'float' else 64}"
        if name == "sqrt":
            declared = f"declare {result} @{symbol}({result}, metadata, metadata)"
            return f"%x = call {result} @{symbol}({parameters[0]}, {_DEFAULT_MODES})\nret {result} %x", declared
        call = f"{result} @{symbol}({', '.join(parameters)})"
        return f"%x = call {call}\nret {result} %x", f"declare {call}"
    return (_OTHERS[name], "") if name in _OTHERS else None


def _stand_in(declared: re.Match[str]) -> str:
    result, symbol, name, parameters = declared.groups()
    if (body := _body(name, result, parameters.split(", "))) is None:
        return declared[0]
    return f'define internal {result} @"{symbol}"({parameters}) alwaysinline {{\n{body[0]}\n}}\n{body[1]}'


def _runner(arrays: int, scalars: str) -> str:
    pointer = "i8 addrspace(1)*"
    places = "\n".join(f"%place{at} = getelementptr i64, i64* %block, i64 {at}" for at in range(1, arrays + 3))
    loads = (
        f"%word{at} = load i64, i64* %place{at}\n%array{at} = inttoptr i64 %word{at} to {pointer}"
        for at in range(2, arrays + 2)
    )
    given = "".join(f"{pointer} %array{at}, " for at in range(2, arrays + 2))
    return "\n".join([
        f"define void @{_FUNCTION}(i64* %block) {{", places, *loads,
        f"%groups = load i64, i64* %place1\n%scalars = bitcast i64* %place{arrays + 2} to {scalars}*\nbr label %next",
        "next:\n%group = atomicrmw add i64* %block, i64 1 monotonic\n%more = icmp slt i64 %group, %groups",
        "br i1 %more, label %work, label %done",
        f"work:\ncall void @{ENTRY}(i64 %group, {given}{scalars}* byval({scalars}) align 8 %scalars)\nbr label %next",
        "done:\nret void\n}",
    ])  # fmt: skip


def _with_local_memory_on_the_stack(text: str) -> str:
    room = "".join(
        f"%room{at} = alloca {kind}, align 64\n%{name} = addrspacecast {kind}* %room{at} to {kind} addrspace(3)*\n"
        for at, (name, kind) in enumerate(_LOCAL.findall(text))
    )
    head, entry, body = _LOCAL.sub("", text).replace('@"local_', '%"local_').partition("entry:\n")
    return head + entry + room + body


def _source(launch: Launch) -> str | None:
    text = _with_local_memory_on_the_stack(launch.source())
    text = re.sub(rf'define spir_kernel void @"{ENTRY}"\(', f'define internal void @"{ENTRY}"(i64 %group, ', text)
    text = _DECLARED.sub(_stand_in, _GROUP.sub("add i64 %group, 0", text))
    frame = sum(int(count) * _SIZES.get(kind, 8) for count, kind in re.findall(r"alloca \[(\d+) x (\w+)\]", text))
    if "declare spir_func" in text or launch.sub_groups > 1 or frame > _LARGEST_FRAME:
        return None
    text = re.sub(r"(?m)^target .*", "", text).replace("spir_func ", "")
    return text + "\n" + _runner(len(launch.parameters.arrays), f'%"scalars_{len(launch.parameters.scalars)}"')


def _processor() -> tuple[str, str]:
    """Its name and its features. The variable that holds Intel's runtime to AVX2 does so here too."""
    from llvmlite import binding

    is_held = os.environ.get("CL_CONFIG_CPU_TARGET_ARCH") == "core-avx2"
    return binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten() + ",-avx512f" * is_held


def _host_machine() -> Any:
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    binding.initialize_native_asmparser()
    target = binding.Target.from_triple(binding.get_process_triple())
    return target.create_target_machine(*_processor(), opt=3)


def _object_file(key: str, source: Callable[[], str | None]) -> bytes:
    """Empty if there is no source, or if its code calls a function that the system's libraries lack."""
    from llvmlite import binding

    from xetile.compiler.passes import CPU_LEVEL, optimise
    from xetile.targets.cpu import symbols

    def is_loadable(code: bytes) -> bool:
        return not code or all(symbols.imports(code).values())

    def build() -> bytes:
        if (text := source()) is None:
            return b""
        machine = _host_machine()
        with binding.parse_assembly(text, binding.create_context()) as module:
            module.triple = machine.triple
            optimise(module, machine, CPU_LEVEL)
            code = bytes(machine.emit_object(module))
        return code if is_loadable(code) else b""

    return cache.cached(f"{key} for {_processor()}", build, ("llvmlite",), is_loadable)


def functions(key: str, source: Callable[[], str | None], *names: str) -> list[int]:
    """The addresses of functions of LLVM's text, or zeros if there is none. Their code is never freed."""
    from llvmlite import binding

    from xetile.targets.cpu import symbols

    if not (code := _object_file(key, source)):
        return [0] * len(names)
    imports = symbols.imports(code)
    declarations = binding.parse_assembly("\n".join(f'declare void @"{name}"()' for name in imports))
    engine = binding.create_mcjit_compiler(declarations, _host_machine())
    for function in declarations.functions:
        engine.add_global_mapping(function, imports[function.name])
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    addresses = [engine.get_function_address(name) for name in names]
    engine.detach()
    return addresses


def load(launch: Launch) -> int:
    """The address of the kernel's function; 0 if it needs SYCL."""
    return functions(launch.key, lambda: _source(launch), _FUNCTION)[0]
