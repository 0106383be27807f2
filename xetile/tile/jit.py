"""`@tile.kernel`: a function over tiles that is launched on arrays."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any, overload

from xetile.base import dtypes
from xetile.base.checks import as_flag, in_range
from xetile.compiler.context import DoublesNeededError, emitter
from xetile.compiler.facts import NATURAL
from xetile.compiler.snapshots import Snapshot
from xetile.compiler.sources import outer_names
from xetile.compiler.staging import function
from xetile.core import SIZE_LIMIT, Backend, Buffer, Device, Launch, Launcher, Operands, Size
from xetile.core.calls import note_write
from xetile.core.device import compiling
from xetile.core.launch import Built
from xetile.core.public import planned
from xetile.core.signatures import Extents
from xetile.core.targets import machine_named
from xetile.hardware.array_descriptors import ArrayDescriptor
from xetile.hardware.tdescriptor import captured
from xetile.tile import binding, reports
from xetile.tile.errors import KernelError, explained

Constant = Annotated[Any, "tile.Constant"]
MOST_SUB_GROUPS = 64  # on any target


def _entry(
    call: Callable[..., Any], grid: tuple[Any, ...], _sub_groups: int, doubles: bool, log: Any, *arguments: Any
) -> None:
    for extent in grid:
        extent.facts = NATURAL
    emit = emitter()
    emit.grid, emit.log, emit.guarded = grid, log, True
    emit.math.total = True
    emit.real = dtypes.float64 if doubles else dtypes.float32
    if call(*map(binding.received, arguments)) is not None:
        raise TypeError("a kernel returns nothing; store its results in an array")


def _completed(work: Launch, described: tuple[Any, ...]) -> Launch:
    """With the sub-groups that the compiler has chosen, and the maps that it has asked for."""
    built = work.built
    if built.sub_groups == work.sub_groups and not built.maps:
        return work
    views = binding.views_in(described) if built.maps else {}
    maps = [work.target.map_of(views[request.name], request) for request in built.maps]
    return replace(work, arguments=(*work.arguments, *maps), sub_groups=built.sub_groups, compiled=built)


def as_grid(grid: Any) -> Extents:
    if type(grid) is int and 0 <= grid <= SIZE_LIMIT:
        return Extents((grid,))
    extents: tuple[int, ...] = tuple(grid) if isinstance(grid, (tuple, list)) else (grid,)
    for extent in extents:
        if type(extent) is not int or not 0 <= extent <= SIZE_LIMIT:
            extents = tuple(in_range(x, f"grid[{axis}]", 0, SIZE_LIMIT) for axis, x in enumerate(extents))
            break
    if not extents or math.prod(extents) > SIZE_LIMIT:
        raise ValueError(f"grid is {grid!r}; give one or more extents, with at most {SIZE_LIMIT:,} work-groups in all")
    return Extents(extents)


class Kernel:
    """Made by `kernel`. `kernel[grid](*arguments)` launches it, and does not wait."""

    def __init__(self, fn: Callable[..., None], sub_groups: int | None, streams: bool = False) -> None:
        self._streams = as_flag(streams, "streams")
        self._staged, self._fn, self._signature = function(fn), inspect.unwrap(fn), inspect.signature(fn)
        self._sub_groups = None if sub_groups is None else in_range(sub_groups, "sub_groups", 1, MOST_SUB_GROUPS)
        for name, x in self._signature.parameters.items():
            if x.kind in (x.VAR_POSITIONAL, x.VAR_KEYWORD) or name == "sub_groups":
                raise TypeError(
                    f"kernel {fn.__name__} cannot have the parameter {x}; give each a plain name of its own"
                )
        self._constants = {name for name, x in self._signature.parameters.items() if "Constant" in str(x.annotation)}
        self._built: dict[str, Built] = {}
        self._logged: set[tuple[str, Backend]] = set()  # the forms that print or check
        self._sites: dict[reports.Site, int] = {}
        self._captures: list[str] | None = None
        self._writes_by_address = False  # in some form so far
        functools.update_wrapper(self, fn, updated=())

        def launch_kernel(grid: tuple[int, ...], /, *args: Any, **options: Any) -> None:
            self._run(grid, *args, **options)

        parameters = enumerate(self._signature.parameters, 1)
        variables = [key for place, name in parameters if name not in self._constants for key in (place, name)]
        self._planned = planned(launch_kernel, variables)

    def __call__(self, *_: Any, **__: Any) -> None:
        raise TypeError(f"a kernel needs a grid: call {self._fn.__name__}[grid](...), or mark it @tile.function")

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        return functools.partial(self._planned, as_grid(grid))

    def _captured(self) -> dict[str, ArrayDescriptor]:
        """The descriptors of its closure and its globals are passed as arguments are. The first launch finds them."""
        if self._captures == []:
            return {}
        found = {name: x for name, x in outer_names(self._fn).items() if isinstance(x, ArrayDescriptor)}
        self._captures = list(found)
        return {f"{name}, of the enclosing scope,": x for name, x in found.items()}

    def _bind(self, args: tuple[Any, ...], options: dict[str, Any]) -> inspect.BoundArguments:
        try:
            bound = self._signature.bind(*args, **options)
        except TypeError as error:
            raise TypeError(f"kernel {self._fn.__name__}{self._signature}: {error}") from None
        bound.apply_defaults()
        return bound

    def _described(self, name: str, x: Any, data: Operands) -> Any:
        fixed = name in self._constants and not binding.has_parts(x)
        return binding.Fixed.of(name, x) if fixed else binding.describe(name, x, data)

    def _describe(self, args: tuple[Any, ...], options: dict[str, Any]) -> tuple[tuple[Any, ...], Operands]:
        data, given = Operands(), self._bind(args, options).arguments | self._captured()
        described = tuple([self._described(name, x, data) for name, x in given.items()])
        if data.device is None:
            raise TypeError(f"kernel {self._fn.__name__} has no array to tell its device; pass at least one")
        return described, data

    def _call(self, *values: Any) -> Any:
        from xetile.compiler.origins import origins  # it needs llvmlite, which a cached product does not

        bound = inspect.BoundArguments(self._signature, dict(zip(self._signature.parameters, values, strict=False)))
        token = captured.set(dict(zip(map(id, self._captured().values()), values[len(bound.arguments) :], strict=True)))
        emitter().snapshot = Snapshot({"": self._fn, **bound.arguments})
        try:
            result = self._staged(*bound.args, **bound.kwargs)
            emit = emitter()
            emit.written_arrays = frozenset(origins(emit.code.function, emit.written, emit.arrays))
            return result
        finally:
            self._writes_by_address |= emitter().writes_by_address
            captured.reset(token)

    def _launch(
        self, described: tuple[Any, ...], grid: tuple[int, ...], sub_groups: Any, target: Backend, doubles: bool = False
    ) -> Launch:
        """Floats are float32, as Arc A needs, unless the kernel has `doubles` in its memory."""
        sub_groups = self._sub_groups if sub_groups is None else sub_groups
        count = 0 if sub_groups is None else in_range(sub_groups, "sub_groups", 1, target.sub_group_limit)
        rest = binding.arguments(described, target)
        rest = binding.with_doubles(rest) if doubles else rest
        head = self._call, tuple(map(Size, grid)), count, doubles
        work = Launch(_entry, (*head, None, *rest), target, math.prod(grid), count, {}, self._built, self._fn.__name__)
        if not doubles and any(isinstance(x, Buffer) and x.dtype == dtypes.float64 for x in work.flat[1]):
            return self._launch(described, grid, sub_groups, target, True)
        form = work.flat[0], target
        if form in self._logged:
            log = reports.Log(Buffer(reports.LOG, dtypes.int32), self._sites)
            work = dataclasses.replace(work, arguments=(*head, log, *rest))
        try:
            work.code()
        except reports.LogNeededError:
            self._logged.add(form)
            return self._launch(described, grid, sub_groups, target, doubles)
        except DoublesNeededError:
            return self._launch(described, grid, sub_groups, target, True)
        except Exception as error:
            raise explained(self._fn, error) from None
        return work

    def _prepare(
        self, device: Device, described: tuple[Any, ...], grid: tuple[int, ...], sub_groups: Any, elements: float
    ) -> tuple[Launcher, frozenset[str]]:
        """With the arrays that it stores to."""
        work = _completed(self._launch(described, grid, sub_groups, device.machine.target), described)
        launcher = device.prepare(replace(work, elements=elements) if self._streams else work)
        if reports.LOG in work.parameters.arrays and not compiling.get():
            launcher = reports.Reporting(launcher, device, work.name, grid, self._sites)
        return launcher, work.built.written

    def _run(self, grid: tuple[int, ...], /, *args: Any, sub_groups: int | None = None, **options: Any) -> None:
        described, data = self._describe(args, options)
        elements = self._streams and sum(x.size for x in data.arrays.values())
        try:
            launcher, written = data.device.cached(self._prepare, described, grid, sub_groups, elements)
        except KernelError as error:
            raise error.with_traceback(None) from None  # The message has the user's lines, and ours say nothing.
        if all(grid):
            launcher(data.values)
            for name in written & data.arrays.keys():
                note_write(data.arrays[name])

    def compile(self, arch: str, grid: Any, /, *args: Any, sub_groups: int | None = None, **options: Any) -> Any:
        """What the vendor's offline compiler makes of such a launch for the GPU `arch`. Nothing runs."""
        target = machine_named(arch, "arch").target
        work = self._launch(self._describe(args, options)[0], as_grid(grid), sub_groups, target)
        report = target.inspect(work.code())
        return replace(report, gathers=tuple(found)) if (found := work.staged().emitter.gathers) else report


@overload
def kernel(fn: Callable[..., None], /) -> Kernel: ...
@overload
def kernel(*, sub_groups: int | None = None, streams: bool = False) -> Callable[[Callable[..., None]], Kernel]: ...
def kernel(fn: Any = None, /, *, sub_groups: int | None = None, streams: bool = False) -> Any:
    """Marks a kernel: a function that each sub-group of each work-group runs.

    Arrays arrive as descriptors, and numbers as run-time scalars. Parameters marked `tile.Constant`, and all other
    values, are compiled in. So are the globals that it reads, as they are at its first launch with such arguments.
    Without `sub_groups` a work-group has one, or as many as suit its group tiles. `streams` says that its time is
    in proportion to its arrays' sizes, so that a small launch on the SYCL CPU device may run on the calling thread.
    """
    marked = functools.partial(Kernel, sub_groups=sub_groups, streams=streams)
    return marked if fn is None else marked(fn)


def target_of(x: Any) -> Backend:
    """The target that kernels on this array's device are lowered for, so that the host can size a grid for it."""
    (data := Operands()).add("x", x, action="")
    return data.device.machine.target
