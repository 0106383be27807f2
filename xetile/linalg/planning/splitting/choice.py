"""Whether a product is split: because its caller asks for that, or because the planner expects a gain."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from xetile.base import dtypes
from xetile.base.dtypes import DType
from xetile.core import ROW_MAJOR, Machine, layout_of
from xetile.group.parts import RUN
from xetile.linalg.planning import kernels
from xetile.linalg.planning.splitting import blocks
from xetile.linalg.planning.splitting.assembly import Split
from xetile.linalg.planning.splitting.in_place import InPlace
from xetile.linalg.problem import NATIVE, NOTHING, SPLIT, Problem
from xetile.tuning.config import KEYS

Trial = Callable[[DType], str]  # what a device's trial of this type has against splitting, if anything

UNTRIED = "no trial on a device has confirmed its error and its gain"
_WIDE = dtypes.float32, dtypes.float64, *dtypes.COMPLEX
SHORTEST, _LEAST = 64, 1 << 27  # of each side, and of all the multiplications, below which no model is asked
_LEAST_COPIED = 1 << 21  # multiplications of a complex product that repay the launch of a copy
_PAIRS = 1.25  # how much longer than modelled a loop takes that loads pairs, and rotates those of B
_MARGINS = {dtypes.float32: 1.1, dtypes.float64: 1.2}  # of the expected gain. Residues fall back oftener


def _obstacle(problem: Problem) -> str:
    """Why it cannot be split."""
    views = problem.a, problem.b
    if problem.dtype not in _WIDE or problem.acc != dtypes.real_part(problem.dtype):
        return f"it is {problem.dtype}, summed in {problem.acc}"
    if problem.precision != SPLIT and problem.acc != dtypes.float32:
        return f"it is {problem.dtype}, and bfloat16 parts are for float32 and complex64"
    if problem.weights and problem.weights.bits:
        return "its weights are quantised"
    if problem.tf32 or problem.filtered or any(x.tf32 for x in views):
        return "it uses tf32 or the negative filter"
    if any(x.rounded is not None or (x.dtype.kind == "c" and not problem.is_complex) for x in views):
        return "its operands are narrowed first"
    return "it has groups of rows, or two sets of weights" * (problem.groups is not None or bool(problem.first))


def _check(problem: Problem, tune: dict[str, Any]) -> None:
    if obstacle := _obstacle(problem):
        raise ValueError(f"precision: {problem.precision!r} cannot split this product, as {obstacle}; leave it out")
    if tune.get("dispatch_policy") == "stream_k":
        raise ValueError(f"tune: stream-K cannot share out a product of precision {problem.precision!r}; use k-slicing")
    if RUN % (depth := tune.get("wg_tile_k", RUN)) and depth % 64:
        raise ValueError(f"tune: wg_tile_k is {depth}; for a split product use a power of two, or a multiple of 64")


def _is_large(problem: Problem) -> bool:
    return min(problem.sizes) >= SHORTEST and math.prod(blocks.real_sizes(problem) + problem.batch) >= _LEAST


def expected_gain(problem: Problem, machine: Machine) -> float:
    native = replace(problem, precision="")
    if problem.precision and is_better_copied(native, machine):
        seconds = Split(native, machine).seconds()
    else:
        seconds = kernels.best_configuration(kernels.oriented(native, {}, machine)[0], {}, machine).seconds
        seconds *= _PAIRS if problem.is_complex else 1
    return float(seconds / Split(problem, machine).seconds())


def is_better_copied(problem: Problem, machine: Machine) -> bool:
    """Whether a native complex product should multiply real copies. A GPU's loops load those far faster."""
    may_copy = machine.target.habits.repacks and problem.copyable != NOTHING and not problem.no_scratch
    (m, n, k), count = problem.sizes, math.prod(problem.sizes + problem.batch)
    is_worth = min(max(m, n), k) >= SHORTEST and count >= _LEAST_COPIED
    is_worth &= not (m <= machine.target.habits.streamed_rows and layout_of(problem.b) == ROW_MAJOR)
    if not (may_copy and problem.is_complex and is_worth) or _obstacle(replace(problem, precision=SPLIT)):
        return False
    split = Split(problem, machine)
    return split.room <= blocks.limit(problem) and (
        isinstance(split.first, InPlace) or expected_gain(problem, machine) > 1
    )


def doubt(dtype: DType, machine: Machine, trial: Trial | None) -> str:
    """Why no product of this type is split unless its caller asks."""
    target = machine.target
    if not target.xmx:
        return f"{target.name} has no matrix engine"
    if target.proven_splits is not None:
        return f"it is not the default for {dtype} on {target.name}" * (dtype not in target.proven_splits)
    return UNTRIED if trial is None else trial(dtype)


def _reason_against(problem: Problem, tune: dict[str, Any], machine: Machine) -> str:
    """Of those that need neither a model nor a device."""
    if reason := doubt(problem.dtype, machine, lambda _: "") or _obstacle(problem):
        return reason
    if tune.keys() & {*KEYS, "param_optimizer_type"}:
        return "the tune keys describe the native loop"
    if problem.weights and not (problem.weights.is_split and problem.dtype == dtypes.float32):
        return "the weights were packed without parts"
    if not _is_large(problem):
        return "the product is too small to gain"
    return "its temporaries would be too large" * (Split(problem, machine).room > blocks.limit(problem))


def _split_or_not(problem: Problem, tune: dict[str, Any], machine: Machine, trial: Trial | None) -> Problem:
    """With a `precision` only if it is split, and with the reason either way."""
    if problem.precision == NATIVE:
        why = "precision='native' forbids it" * (problem.dtype in _WIDE)
        return replace(problem, precision="", why=why, stays_native=True)
    if problem.precision:
        _check(problem, tune)
        if not all(problem.a.shape + problem.out.shape):
            return replace(problem, precision="")
        return replace(problem, why="precision asks for it")
    if problem.dtype not in _WIDE:
        return problem
    split = replace(problem, precision=SPLIT)
    if reason := _reason_against(split, tune, machine):
        return replace(problem, why=reason)
    gain = expected_gain(split, machine)
    expectation = f"the cost model expects {gain:.2f} times the native speed"
    if reason := expectation if gain < _MARGINS[problem.acc] else doubt(problem.dtype, machine, trial):
        return replace(problem, why=reason)
    return replace(split, why=expectation, is_copied=True)


def decided(problem: Problem, tune: dict[str, Any], machine: Machine, trial: Trial | None) -> Problem:
    """Tune keys take no part in the choice of real copies, so they all meet the same product."""
    problem = _split_or_not(problem, tune, machine, trial)
    return replace(problem, is_copied=True) if not problem.precision and is_better_copied(problem, machine) else problem
