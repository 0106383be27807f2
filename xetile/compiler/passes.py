"""LLVM's optimiser, as every target runs it. It sets no option of LLVM's, since numba shares those."""

from llvmlite import binding


def pass_builder(machine: binding.TargetMachine) -> binding.PassBuilder:
    """A builder for one run. Kernels are vectorised and unrolled as they are written, so LLVM does neither."""
    options = binding.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
    return binding.create_pass_builder(machine, options)


def optimise(module: binding.ModuleRef, machine: binding.TargetMachine) -> None:
    """Checks the module, and optimises it in place for that machine."""
    module.data_layout = str(machine.target_data)
    module.verify()
    builder = pass_builder(machine)
    builder.getModulePassManager().run(module, builder)
