"""From a problem to its configuration and launch. None of it needs a device."""

from dataclasses import dataclass, replace
from typing import Any

from xetile.hardware import dtypes
from xetile.linalg import kernels
from xetile.linalg.keys import honour
from xetile.linalg.problem import Problem, layout_of
from xetile.runtime.devices import Machine
from xetile.tile import Launch
from xetile.tuning import store
from xetile.tuning.config import COL_MAJOR, KEYS, Config
from xetile.tuning.optimizers import optimize


@dataclass(frozen=True)
class Schedule:
    problem: Problem
    machine: Machine
    config: Config
    launch: Launch | None  # an empty result has none


def _check_doubles(problem: Problem, machine: Machine) -> None:
    views = [problem.a, problem.b, problem.out, *(view for step in problem.steps for view in step.views)]
    wide = [view.name for view in views if dtypes.real_part(view.dtype) == dtypes.float64]
    if not machine.target.fp64 and (wide or problem.acc == dtypes.float64):
        what = wide[0] if wide else "the sum"
        raise TypeError(f"{what} needs float64, but {machine.target.name} lacks the fp64 feature; use 32-bit types")


def tuning_key(problem: Problem, machine: Machine) -> str:
    """Problems with the same key have the same candidates."""
    unaligned = machine.target.xmx and not kernels.workload(problem, machine.target).aligned
    return str(problem) + "; complex" * problem.is_complex + "; unaligned" * unaligned


def _configure(problem: Problem, tune: dict[str, Any], machine: Machine) -> Config:
    """Explicit keys first; then XeTLA's optimiser if one is named; then the tuning file; then the cost model."""
    if "param_optimizer_type" in tune:
        origin, tune = f"XeTLA's {tune['param_optimizer_type']} optimiser", optimize(tune)
    else:
        origin, best = "the tuning file", store.best(machine.identity, tuning_key(problem, machine))
        if best is None or any(best.get(key, value) != value for key, value in tune.items() if key in KEYS):
            return kernels.configurations(problem, tune, machine)[0]
        tune = best | tune
    return replace(kernels.configurations(problem, tune, machine)[0], reason=f"from {origin}")


def schedule(problem: Problem, tune: dict[str, Any], machine: Machine) -> Schedule:
    problem = honour(problem, tune)
    problem.check_limits()
    _check_doubles(problem, machine)
    if not all(problem.out.shape):
        return Schedule(problem, machine, _configure(problem, tune, machine), None)
    problem = problem.simplified()
    if problem.is_complex and layout_of(problem.out) == COL_MAJOR:
        problem = problem.transposed()
    config = _configure(problem, tune, machine)
    return Schedule(problem, machine, config, kernels.launch_of(problem, config, machine))
