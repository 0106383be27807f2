"""Running a product on arrays. What follows from the geometry alone is worked out once and kept."""

import functools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import dpctl
import dpnp.exceptions
import dpnp.tensor

from xetile.epilogue.operation import Step
from xetile.hardware.dtypes import DType
from xetile.linalg import copies, planning
from xetile.linalg.formats import Format
from xetile.linalg.machines import machine_of
from xetile.linalg.problem import Problem
from xetile.runtime import devices, launch, memory
from xetile.runtime.array import storage_type, unwrap
from xetile.runtime.views import View, may_overlap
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


def fresh(view: View, queue: dpctl.SyclQueue, usm_type: str) -> dpnp.tensor.usm_ndarray:
    return memory.empty(view.shape, view.strides, storage_type(view.dtype), queue, usm_type)


@dataclass
class Data:
    """The arrays and numbers of a call, by name."""

    values: dict[str, Any] = field(default_factory=dict)
    arrays: dict[str, dpnp.tensor.usm_ndarray] = field(default_factory=dict)
    queue: dpctl.SyclQueue = None

    def add(self, name: str, x: Any, argument: str = "", error: type[Exception] = ValueError) -> View:
        array, dtype = unwrap(x, argument or name)
        if self.queue is None:
            launch.check_process()
            self.queue = array.sycl_queue
        elif array.sycl_queue != self.queue:
            first, argument = next(iter(self.arrays)), argument or name
            raise error(
                f"{argument} and {first} are on different SYCL queues; "
                f"move one with xt.asarray({argument}, sycl_queue={first}.sycl_queue)"
            )
        self.values[name] = self.arrays[name] = array
        return View.of(name, array, dtype)

    def add_output(self, name: str, x: Any, shape: tuple[int, ...] | None, argument: str = "") -> View:
        view, argument = self.add(name, x, argument, dpnp.exceptions.ExecutionPlacementError), argument or name
        if shape is not None and view.shape != shape:
            raise ValueError(
                f"{argument} has shape {view.shape}, but the result has shape {shape}; pass an array of that shape"
            )
        if not self.arrays[name].flags.writable:
            raise ValueError(f"{argument} is read-only; pass a writable array")
        if view.repeats:
            raise ValueError(f"the elements of {argument} share memory, as a broadcast's do; pass a copy")
        return view

    def clashes(self, name: str, operands: tuple[str, ...] = ()) -> str | None:
        """An array that a write to this one could spoil. One that is read element by element may be the very same."""
        out = self.arrays[name]
        place = out._pointer, out.shape, out.strides, out.itemsize
        for other, x in self.arrays.items():
            if (
                other != name
                and may_overlap(out, x)
                and (other in operands or (x._pointer, x.shape, x.strides, x.itemsize) != place)
            ):
                return other
        return None

    @property
    def usm_type(self) -> str:
        """Of a new result, as in dpnp."""
        return str(min((x.usm_type for x in self.arrays.values()), key=("device", "shared", "host").index))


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
        copies.copy(view, truths._replace(name="out"), {view.name: data.values[view.name], "out": array}, data.queue)
        data.values[view.name] = data.arrays[view.name] = array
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
    result, _ = run(request._replace(out=aside, tune=tune, cast=False), data)
    copies.copy(aside._replace(name="x"), request.out, {"x": result, "out": out}, data.queue)
    return out
