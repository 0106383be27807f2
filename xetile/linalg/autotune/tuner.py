"""`autotune`: time configurations of one product, and keep the timings for later calls to choose from."""

import functools
import itertools
import numbers
import time
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from tqdm import tqdm

from xetile.base.checks import as_flag
from xetile.core.device import compiling
from xetile.linalg import engine_trial
from xetile.linalg.autotune.search import Search, Tune
from xetile.linalg.gemm import describe
from xetile.linalg.planning import schedule as planning
from xetile.linalg.planning.keys import honour
from xetile.linalg.planning.schedule import Schedule
from xetile.linalg.problem import NATIVE
from xetile.linalg.steps import Steps
from xetile.tuning import store
from xetile.tuning.config import KEYS
from xetile.tuning.keys import normalize
from xetile.tuning.optimizers import optimize

BUDGET = 30.0


def _completed(tune: Tune) -> Tune:
    return optimize(tune) if "param_optimizer_type" in tune else tune


def _listed(candidates: Any, tune: Tune, untuned: Schedule) -> list[Schedule]:
    """The caller's candidates, each completed by the cost model."""
    if isinstance(candidates, Mapping | str) or not isinstance(candidates, Iterable):
        raise TypeError(f"candidates is a {type(candidates).__name__}; pass a list of tune dicts, or None")
    problem, machine, schedules = untuned.problem, untuned.machine, []
    for index, candidate in enumerate(candidates):
        try:
            keys = normalize(candidate)
            if clash := next((key for key in keys if tune.get(key, keys[key]) != keys[key]), None):
                raise ValueError(f"{clash} is {keys[clash]!r}, but tune sets {tune[clash]!r}; drop one of them")
            if honour(problem, keys) != problem or keys.get("epilogue_policy"):
                raise ValueError(f"it changes what is computed; pass that key in tune, and vary only {', '.join(KEYS)}")
            schedules.append(planning.modelled(problem, _completed(normalize(tune | keys)), machine))
        except (TypeError, ValueError) as error:
            raise type(error)(f"candidates[{index}]: {error}") from None
    return schedules


def check_budget(budget: Any) -> float:
    if isinstance(budget, bool) or not isinstance(budget, numbers.Real):
        raise TypeError(f"budget is a {type(budget).__name__}; give a number of seconds, such as {BUDGET:g}")
    if not float(budget) > 0:
        raise ValueError(f"budget is {budget}, which leaves no time; give a positive number of seconds")
    return float(budget)


def autotune(
    a: Any,
    b: Any,
    c: Any = None,
    alpha: complex = 1,
    beta: complex = 1,
    epilogue: Any = (),
    out: Any = None,
    out_dtype: Any = None,
    precision: str | None = None,
    tune: Any = None,
    *,
    budget: float = BUDGET,
    progress: bool = False,
    candidates: Iterable[Mapping[Any, Any]] | None = None,
) -> Tune:
    """Times configurations of `gemm` with these arguments, and gives the tune dict that such calls use from now on.

    No argument is written to. The keys of `tune` stay fixed. `candidates`, a list of tune dicts, replaces the search;
    the untuned choice always takes part. A candidate that an earlier run has timed is not timed again, and none is
    begun that seems unlikely to end within `budget` seconds. `progress` shows a bar on a terminal.
    """
    start, budget, hidden = time.monotonic(), check_budget(budget), not as_flag(progress, "progress") or None
    if compiling.get():
        raise RuntimeError("autotune times kernels, and inside compiling_for none runs; call it outside")
    given, keys, data = describe(a, b, c, alpha, beta, epilogue, out, out_dtype, precision, tune)
    keys, machine = _completed(keys), data.device.machine
    store.timings(machine.identity, "")  # refuses a damaged file, of which planning would only warn
    trial = functools.partial(engine_trial.objection, data.device)
    if candidates is not None and not (given.precision or "precision" in keys):  # they describe the native loop
        given = replace(given, precision=NATIVE)
    problem = planning.settle(given, keys, machine, trial)
    if problem.is_mapped:
        raise TypeError("autotune takes arrays and strided views, not other views; pass gemm a `tune` of your own")
    steps = Steps(data, given.out.shape, problem.dtype, problem.acc)
    steps.scale(1, None, 0)
    bare = replace(problem, steps=steps.finish(problem.out.dtype))
    untuned, asked = (planning.modelled(bare, fixed, machine) for fixed in ({}, keys))
    listed = None if candidates is None else _listed(candidates, keys, untuned)
    search = Search(untuned, keys, data, budget - (time.monotonic() - start))
    if untuned.launch is not None and problem.sizes[2]:
        layout = "autotune: |{bar}| {n:.0f}" + f"/{budget:g} s" + "{postfix}"
        with tqdm(total=budget, bar_format=layout, leave=False, disable=hidden) as bar:
            everyone = itertools.chain((untuned, asked), search.proposals() if listed is None else listed)
            for candidate in everyone:
                if search.is_new(candidate.tune) and not search.attempt(candidate):
                    if len(search.known) < 2:
                        message = f"the budget of {budget:g} s ended before any candidate was compared; give more"
                        warnings.warn(message, RuntimeWarning, stacklevel=2)
                    break
                bar.n = min(budget, time.monotonic() - start)
                bar.set_postfix_str(f"{len(search.known)} candidates")
    chosen = planning.schedule(given, keys, machine, trial)
    if (chosen.tune, None) in store.timings(*search.place):
        raise RuntimeError(
            f"no configuration that was tried gives the right answer for {search.place[1]}; "
            "please report this with the output of `xetile check`"
        )
    return normalize(tune) | chosen.keys
