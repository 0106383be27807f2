"""Running a product on arrays. What follows from the geometry alone is worked out once and kept."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import dpctl
import dpnp.exceptions
import dpnp.tensor

from xetile.epilogue.operation import Step
from xetile.hardware.dtypes import DType
from xetile.linalg import copies, planning
from xetile.linalg.formats import Format
from xetile.linalg.problem import Problem
from xetile.runtime import devices, launch
from xetile.runtime.data import Data, fresh
from xetile.runtime.views import View
from xetile.tile.machines import machine_of
from xetile.tuning import store


class Request(NamedTuple):
    """A call without its data."""

    a: View
    b: View
    out: View
    steps: tuple[Step, ...]
    dtype: DType
    tf32: bool = False
    weights: Format | None = None
    tune: tuple[tuple[str, Any], ...] = ()
    cast: bool = False  # the product is rounded to `dtype` first, and then converted to `out`, which is of another kind

    def problem(self) -> Problem:
        return Problem.of(self.a, self.b, self.out, self.steps, self.dtype, self.tf32, self.weights)


@dataclass
class Prepared:
    schedule: planning.Schedule
    queue: dpctl.SyclQueue

    @functools.cached_property
    def launcher(self) -> launch.Launcher | None:
        return None if self.schedule.launch is None else self.schedule.launch.prepare(self.queue)


@functools.lru_cache(maxsize=1024)
def _prepare(request: Request, queue: dpctl.SyclQueue, _environment: Any) -> Prepared:
    return Prepared(planning.schedule(request.problem(), dict(request.tune), machine_of(queue)), queue)


def environment() -> Any:
    """What a plan depends on besides its request."""
    return devices.emulation(), store.stamp()


def prepare(request: Request, queue: dpctl.SyclQueue) -> Prepared:
    return _prepare(request, queue, environment())


def run(request: Request, data: Data) -> tuple[dpnp.tensor.usm_ndarray, launch.Launcher | None]:
    """Launches the product into `out`, or else a new array. Gives that, and the launch if it did all the work."""
    if request.dtype.kind == "b" and "c" in (request.a.dtype.kind, request.b.dtype.kind):
        return _run_on_truths(request, data), None
    out = data.arrays.get("out")
    fills = len(request.a.shape) == len(request.b.shape) == 1 and request.out.shape != ()
    if out is not None and (fills or request.cast or data.clashes("out", (request.a.name, request.b.name))):
        return _run_aside(request, data), None
    launcher = prepare(request, data.queue).launcher
    result = data.values["out"] = fresh(request.out, data.queue, data.usm_type) if out is None else out
    if launcher is not None:
        launcher(data.values)
    return result, launcher


def _run_on_truths(request: Request, data: Data) -> dpnp.tensor.usm_ndarray:
    """A loader takes only the real part of a complex operand, but either part makes it true."""
    prepare(request, data.queue)
    views = []
    for view in request.a, request.b:
        truths = View.dense(view.name, request.dtype, view.shape)
        array = fresh(truths, data.queue, data.arrays[view.name].usm_type)
        copies.copy(view, truths._replace(name="out"), data.values | {"out": array}, data.queue)
        data.values[view.name] = data.arrays[view.name] = array
        data.maps.pop(view.name, None)
        views.append(truths)
    return run(request._replace(a=views[0], b=views[1]), data)[0]


def _run_aside(request: Request, data: Data) -> dpnp.tensor.usm_ndarray:
    """Through a temporary, where `out` overlaps an input, is of another kind, or is filled with one dot product."""
    out, dot = data.arrays.pop("out"), len(request.a.shape + request.b.shape) == 2
    dtype = request.dtype if request.cast else request.out.dtype
    aside = View.dense("out", dtype, () if dot else request.out.shape, "F" if out.flags.fnc else "C")
    if request.tune:
        prepare(request, data.queue)  # checks the keys that describe `out`
    tune = tuple(item for item in request.tune if not item[0].endswith("_c"))
    tables = {name: x for name, x in data.values.items() if name.startswith("out table")}
    data.maps.pop("out", None)
    result, _ = run(request._replace(out=aside, tune=tune, cast=False), data)
    copies.copy(aside._replace(name="x"), request.out, {"x": result, "out": out} | tables, data.queue)
    return out
