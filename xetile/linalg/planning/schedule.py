"""From a problem to its configuration and launch. None of it needs a device."""

import functools
from dataclasses import dataclass, replace
from typing import Any

from xetile.base import dtypes
from xetile.core import Launch, Machine
from xetile.linalg.planning import expanding, kernels, pointwise
from xetile.linalg.planning.keys import honour
from xetile.linalg.planning.repacking import Copy, repacked
from xetile.linalg.planning.splitting.assembly import Split, native_launch
from xetile.linalg.planning.splitting.choice import Trial, decided
from xetile.linalg.planning.splitting.method import memory_of
from xetile.linalg.problem import NATIVE, Problem
from xetile.tuning import store
from xetile.tuning.config import KEYS, Config, turned
from xetile.tuning.keys import normalize
from xetile.tuning.optimizers import optimize

_NO_LOOP = "none"


@dataclass(frozen=True)
class Schedule:
    problem: Problem
    machine: Machine
    config: Config
    launch: Launch | None  # an empty result has none
    flipped: bool = False  # `config` and `launch` are those of the problem's transpose
    copies: tuple[Copy, ...] = ()
    launched: Problem | None = None  # as `launch` has it
    expanded: "Schedule | None" = None  # of the product with a plain copy of the quantised weights, if that is made

    @property
    def tune(self) -> dict[str, Any]:
        """The configuration as the caller sees the product."""
        if self.config.loop == _NO_LOOP or self.expanded:
            return {}
        return turned(self.config.tune()) if self.flipped else self.config.tune()

    def _accesses(self) -> dict[str, str]:
        target = self.machine.target
        ways = kernels.accesses(self.launched, self.config, target) if self.launched else {}
        for source, out in self.copies:
            reason = target.gather_reason(source) or "K must be padded to whole words"
            then = f"; then {ways.pop(out.name)}" if out.name in ways else ""
            ways[source.name] = f"repacked by a launch of its own, as {reason}{then}"
        ways |= {self.problem.b.name: "dequantised by a launch of its own"} if self.expanded else {}
        return {f"access to {name}": way for name, way in sorted(ways.items())}

    @property
    def keys(self) -> dict[str, Any]:
        """`tune`, with the precision that it is for."""
        return self.tune | ({"precision": self.problem.precision} if self.problem.precision else {})

    def _splitting(self) -> dict[str, str]:
        problem, split = self.problem, Split(self.problem, self.machine)
        lines = {"splitting": f"none, as {problem.why}"} if problem.why else {}
        if problem.precision:
            lines["splitting"] = f"{split.first.way}, as {problem.why}; native where the data needs that"
        if problem.precision or problem.is_copied:
            turns = f", for {split.stretches} blocks in turn" * (split.stretches > 1)
            way = f" for {split.first.way}" * (not problem.precision)
            lines["temporaries"] = f"{split.room:,} bytes{way}{turns}"
        return lines

    def summary(self, keys: dict[str, Any]) -> str:
        """A table of the problem, the configuration with the caller's other `keys`, and the reason for it."""
        work = self.launch
        lines = {
            "problem": self.problem,
            "epilogue": ", ".join(step.label for step in self.problem.steps) or "none",
            "target": self.machine.target,
            "main loop": self.config.loop + ", on the transposed product" * (self.config.transposed or self.flipped),
            **self._accesses(),
            **(self.expanded or self)._splitting(),
            **keys | self.keys,
            "launch": "none: the result is empty"
            if work is None
            else f"{work.groups} work-groups of {work.sub_groups} sub-groups, {work.scratch:,} bytes of scratch"
            + f", in {len(work.pieces)} pieces" * bool(work.pieces),
            "reason": self.config.reason,
        }
        return "\n".join(f"{name:24}{value}" for name, value in lines.items())


def _check_doubles(problem: Problem, machine: Machine) -> None:
    views = [problem.a, problem.b, problem.out, *(view for step in problem.steps for view in step.views)]
    wide = [view.name for view in views if dtypes.real_part(view.dtype) == dtypes.float64]
    if not machine.target.fp64 and (wide or problem.acc == dtypes.float64):
        what = wide[0] if wide else "the sum"
        raise TypeError(f"{what} needs float64, but {machine.target.name} lacks the fp64 feature; use 32-bit types")


def tuning_key(problem: Problem, machine: Machine) -> str:
    """Problems with the same key have the same candidates. It describes the product as the caller sees it."""
    target = machine.target
    traits = {
        "complex": problem.is_complex,
        "boolean": problem.dtype == dtypes.bool_,
        "Gram": problem.is_gram,
        "negative filter": problem.filtered,
        "unaligned": target.has_blocks and not kernels.workload(problem, target).aligned,
    }
    return "; ".join([str(problem), *(name for name, holds in traits.items() if holds)])


def settle(problem: Problem, tune: dict[str, Any], machine: Machine, trial: Trial | None = None) -> Problem:
    """The problem that gets configured: as `tune` changes it, checked, with the fewest batch axes, and split or not."""
    problem = honour(problem.as_matrices(), tune)
    problem.check_limits()
    _check_doubles(problem, machine)
    return decided(problem.simplified() if all(problem.out.shape) else problem, tune, machine, trial)


def _rewritten(problem: Problem, tune: dict[str, Any], machine: Machine) -> tuple[Problem, dict[str, Any], bool, Any]:
    """The product that is launched, its keys, whether it has been turned, and the copies before it."""
    if problem.precision or problem.is_copied:
        return Split(problem, machine).first.product, tune, False, ()
    inner, copies = repacked(problem.unpacked() if machine.target.copies_boxes else problem, machine)
    return *kernels.oriented(inner, tune, machine), copies


def choices(problem: Problem, tune: dict[str, Any], machine: Machine) -> list[dict[str, Any]]:
    """Every whole configuration of a settled problem that honours `tune`, the cost model's best first."""
    inner, keys, flipped, _ = _rewritten(problem, tune, machine)
    tunes = (config.tune() for config in kernels.configurations(inner, keys, machine))
    return list(map(turned, tunes) if flipped else tunes)


def _expanded(problem: Problem, machine: Machine) -> Schedule:
    plain = replace(problem, b=expanding.plain_view(problem.b), weights=None, precision=NATIVE * problem.stays_native)
    inner = modelled(settle(plain, {}, machine), {}, machine)
    assert inner.launch is not None, "it is not empty"
    launch = replace(
        inner.launch,
        before=(expanding.launch_of(problem, machine.target), *inner.launch.before),
        temporaries=(*inner.launch.temporaries, memory_of(plain.b)),
        frugal=functools.partial(native_launch, problem, machine),
    )
    return Schedule(problem, machine, inner.config, launch, expanded=inner)


def modelled(problem: Problem, tune: dict[str, Any], machine: Machine, reason: str = "") -> Schedule:
    """A settled problem's schedule, in which the cost model chooses all that `tune` leaves open.

    Any key of a main loop asks for one that reads quantised weights as they are.
    """
    if not tune.keys() & KEYS and expanding.is_worth(problem, machine.target):
        return _expanded(problem, machine)
    inner, keys, flipped, copies = _rewritten(problem, tune, machine)
    config = kernels.best_configuration(inner, keys, machine)
    config = config.but(reason=reason or config.reason)
    if not all(problem.out.shape):
        return Schedule(problem, machine, config, None, flipped)
    if problem.precision or problem.is_copied:
        frugal = functools.partial(native_launch, problem, machine) if problem.is_copied else None
        launch = replace(Split(problem, machine).launch(config, keys), frugal=frugal)
    else:
        before, rooms = tuple(x.launch(machine.target) for x in copies), tuple(x.room for x in copies)
        launch = replace(kernels.launch_of(inner, config, machine), before=before, temporaries=rooms)
    return Schedule(problem, machine, config, launch, flipped, copies, inner)


def recalled(problem: Problem, stored: dict[str, Any], tune: dict[str, Any], machine: Machine) -> Schedule | None:
    """The schedule for an entry of the tuning file; None if that contradicts `tune`, or does not fit any more."""
    keys = {key: value for key, value in stored.items() if key in KEYS}
    if any(tune.get(key, value) != value for key, value in keys.items()):
        return None
    try:
        return modelled(problem, normalize(keys | tune), machine, "from the tuning file")
    except ValueError:
        return None


def _configure(problem: Problem, tune: dict[str, Any], machine: Machine) -> Schedule:
    """Explicit keys first; then XeTLA's optimiser if one is named; then the tuning file; then the cost model."""
    if "param_optimizer_type" in tune:
        return modelled(problem, optimize(tune), machine, f"from XeTLA's {tune['param_optimizer_type']} optimiser")
    timings = store.ranked(machine.identity, tuning_key(problem, machine))
    for place, (stored, seconds) in enumerate(timings):
        if seconds is not None and (found := recalled(problem, stored, tune, machine)):
            # The best under explicit keys may be a poor candidate, unless it has met the model's choice for them.
            if place == 0 or choices(problem, tune, machine)[0] in (timing.tune for timing in timings):
                return found
            break
    return modelled(problem, tune, machine)


def schedule(problem: Problem, tune: dict[str, Any], machine: Machine, trial: Trial | None = None) -> Schedule:
    """A product with no main loop has nothing to tune, so any tune key asks for one."""
    problem = settle(problem, tune, machine, trial)
    if not tune and (found := pointwise.planned(problem, machine)):
        config = Config(_NO_LOOP, False, (1, 1), 1, (1, 1), "fpu", 0, reason=found.reason)
        return Schedule(problem, machine, config, found.launch)
    return _configure(problem, tune, machine)
