"""From LLVM's text to SPIR-V: llvmlite optimises the module, and Intel's `llvm-spirv` translates it."""

import contextlib
import re
import subprocess
from collections.abc import Iterable
from importlib import metadata

from llvmlite import binding

from xetile.compiler.passes import CPU_LEVEL, IS_LLVM_15, pass_builder
from xetile.targets.spirv import bitcode
from xetile.targets.spirv.builtins import SpirvBuiltins

_ODD_WIDTH = re.compile(r" to (<\d+ x )?i(?!(1|8|16|32|64)\b)\d+\b")


def _optimise(module: binding.ModuleRef, for_cpu: bool) -> None:
    if IS_LLVM_15:
        builder, passes = binding.PassManagerBuilder(), binding.ModulePassManager()
        builder.opt_level, builder.inlining_threshold, builder.disable_unroll_loops = 2, 3, True
        builder.loop_vectorize = builder.slp_vectorize = False
        builder.populate(passes)
        passes.run(module)
        return
    # The pipeline for a whole module ends by making vectors of one element, which SPIR-V lacks. That for a function
    # does not, and a second round of it shortens Xe's loops. Its costs are those of any x86-64, not of this machine.
    binding.initialize_native_target()
    machine = binding.Target.from_default_triple().create_target_machine()
    defined = [function for function in module.functions if not function.is_declaration]
    for level in [CPU_LEVEL] if for_cpu else [2, 2]:
        for function in defined:
            builder = pass_builder(machine, level)
            builder.getFunctionPassManager().run(function, builder)


def translated(text: str, extensions: Iterable[str]) -> bytes:
    """The module as it stands, in SPIR-V that may use these extensions."""
    translator = metadata.distribution("dpcpp-llvm-spirv").locate_file("dpcpp_llvm_spirv/bin/llvm-spirv")
    command = [str(translator), *(f"--spirv-ext=+{name}" for name in sorted(extensions)), "-o", "-", "-"]
    done = subprocess.run(command, input=bitcode.assembled(text), capture_output=True, check=False)
    if done.returncode:
        raise RuntimeError(f"llvm-spirv failed with exit status {done.returncode}: {done.stderr.decode()}")
    return done.stdout


def to_spirv(source: str, builtins: SpirvBuiltins, for_cpu: bool = False) -> bytes:
    """`builtins.finish` rewrites the optimised text, for what the optimiser would undo."""

    def finished(text: str) -> bytes:
        return translated(builtins.finish(text if IS_LLVM_15 else bitcode.downgraded(text)), builtins.extensions)

    with binding.create_context() as context, binding.parse_assembly(source, context) as module:
        module.verify()
        plain = str(module)
        _optimise(module, for_cpu)
        optimised = str(module)
    # The optimiser may make up a type or an intrinsic that SPIR-V lacks. The driver's own must then do all the work.
    if not _ODD_WIDTH.search(optimised):
        with contextlib.suppress(RuntimeError):
            return finished(optimised)
    return finished(plain)
