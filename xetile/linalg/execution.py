"""Running a product on arrays. What follows from the geometry alone is worked out once and kept."""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

from xetile.core import Device, Launcher, Operands, View
from xetile.core.home import tuning_stamp
from xetile.linalg import copies, engine_trial, gram
from xetile.linalg.planning.schedule import Schedule, schedule, settle
from xetile.linalg.problem import Problem

Call = tuple[Problem, dict[str, Any], Operands]  # a call's geometry, its tune keys and its data


class Prepared(NamedTuple):
    schedule: Schedule
    launcher: Launcher | None  # an empty result has none


def _prepared(device: Device, problem: Problem, tune: tuple[tuple[str, Any], ...], _tuning_file: Any) -> Prepared:
    found = schedule(problem, dict(tune), device.machine, functools.partial(engine_trial.objection, device))
    return Prepared(found, None if found.launch is None else device.prepare(found.launch))


def prepare(problem: Problem, tune: dict[str, Any], device: Device) -> Prepared:
    return device.cached(_prepared, problem, tuple(tune.items()), tuning_stamp())


def product(call: Call, out: Any) -> Any:
    """Runs it, and gives what its operation returns."""
    run(*call)
    return call[2].result(out)


def run(problem: Problem, tune: dict[str, Any], data: Operands) -> None:
    """Launches the product into the array "out", which it makes if there is none."""
    given, dot = "out" in data.arrays, len(problem.a.shape + problem.b.shape) == 2
    if problem.dtype.kind == "b" and "c" in (problem.a.dtype.kind, problem.b.dtype.kind):
        _run_on_truths(problem, tune, data)
    elif given and (
        (dot and problem.out.shape) or problem.cast or data.clashes("out", (problem.a.name, problem.b.name))
    ):
        _run_aside(problem, tune, data, dot)
    else:
        problem = replace(problem, is_gram=True) if not tune and gram.is_gram(problem, data) else problem
        found, launcher = prepare(problem, tune, data.device)
        if not given:
            data.allocate(problem.out)
        if launcher is not None:
            launcher(data.values)
            gram.complete(found, data)


def _run_on_truths(problem: Problem, tune: dict[str, Any], data: Operands) -> None:
    """A loader takes only the real part of a complex operand, but either part makes it true."""
    settle(problem, tune, data.device.machine)
    a, b = (View.dense(x.name, problem.dtype, x.shape) for x in (problem.a, problem.b))
    for view, truths in (problem.a, a), (problem.b, b):
        copies.copy(view, truths._replace(name="out"), {**data.values, "out": data.allocate(truths)}, data.device)
        data.maps.pop(view.name, None)
    run(replace(problem, a=a, b=b), tune, data)


def _run_aside(problem: Problem, tune: dict[str, Any], data: Operands, dot: bool) -> None:
    """Through a temporary, where `out` overlaps an input, is of another kind, or is filled with one dot product."""
    out, dtype = data.arrays.pop("out"), problem.dtype if problem.cast else problem.out.dtype
    aside = View.dense("out", dtype, () if dot else problem.out.shape, "F" if out.is_column_major else "C")
    if tune:
        settle(problem, tune, data.device.machine)  # checks the keys that describe `out`
    data.maps.pop("out", None)
    run(replace(problem, out=aside, cast=False), {key: x for key, x in tune.items() if not key.endswith("_c")}, data)
    data.values |= {"x": data.values["out"], "out": out}
    copies.copy(aside._replace(name="x"), problem.out, data.values, data.device)
