"""LLVM's optimiser, as every target runs it. It sets no option of LLVM's, since numba shares those."""

from llvmlite import binding

IS_LLVM_15 = binding.llvm_version_info[0] == 15  # llvmlite 0.44's, which numba-dpex needs; the next has LLVM 20
# A later LLVM takes nearly twice as long at level 2, and at level 1 it gives the CPU kernels that are as fast.
CPU_LEVEL = 2 if IS_LLVM_15 else 1


def pass_builder(machine: binding.TargetMachine, level: int) -> binding.PassBuilder:
    """A builder for one run. Kernels are vectorised and unrolled as they are written, so LLVM does neither."""
    options = binding.create_pipeline_tuning_options(speed_level=level)
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
    return binding.create_pass_builder(machine, options)


def optimise(module: binding.ModuleRef, machine: binding.TargetMachine, level: int = 2) -> None:
    """Checks the module, and optimises it in place for that machine."""
    module.data_layout = str(machine.target_data)
    module.verify()
    builder = pass_builder(machine, level)
    builder.getModulePassManager().run(module, builder)
