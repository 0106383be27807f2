"""What the CPU's and Xe's back ends share: their code is SPIR-V."""

from typing import Any

from xetile.compiler.backend import LlvmBackend


class SpirvBackend(LlvmBackend):
    suffix = "spv"
    toolchain = "llvmlite", "dpcpp-llvm-spirv"

    def compile(self, staged: Any) -> bytes:
        from xetile.targets.spirv.translation import to_spirv

        return to_spirv(staged.source, staged.emitter.builtins, self.is_cpu)
