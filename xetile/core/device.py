"""The second boundary: what runs a kernel. Each folder of `runtime/` has one `Device`."""

import functools
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np

from xetile.base import dtypes
from xetile.base.dtypes import DType
from xetile.core.backend import Machine
from xetile.core.calls import PlainCopy
from xetile.core.launch import Launch
from xetile.core.loading import NO_MEMORY, load_steps
from xetile.core.program import Executable, Held, Step, planner
from xetile.core.tensor import Tensor
from xetile.core.views import View

Launcher = Callable[[Mapping[str, Any]], None]  # takes a `Tensor` for each buffer and each number, and does not wait
Allocator = Callable[[list[int], list[Any]], None]  # appends a new array's address, and what holds it
_T = TypeVar("_T")
_REMEMBERED = 2048
# A planned allocation of so many bytes is tried at once, so that its operation can explain a failure.
_TRIED_FROM = 1 << 30


class CompiledKernel(NamedTuple):
    name: str
    code: bytes  # SPIR-V or PTX

    def __repr__(self) -> str:
        return f"<kernel {self.name}, {len(self.code):,} bytes>"


# Inside `compiling_for`: the machine that calls are planned for, and the kernels so far.
compiling: ContextVar[tuple[Machine, list[CompiledKernel]] | None] = ContextVar("compiling", default=None)


class Guard(NamedTuple):
    """A replay is refused unless `look()` still gives what it gave."""

    look: Callable[[], object]
    seen: object
    change: str


@dataclass
class Tape:
    """What a recording has so far."""

    steps: list[Step] = field(default_factory=list)
    written: list[Tensor] = field(default_factory=list)
    guards: dict[Hashable, Guard] = field(default_factory=dict)

    def guard(self, key: Hashable, look: Callable[[], object], change: str) -> None:
        if key not in self.guards:
            self.guards[key] = Guard(look, look(), change)


recording: ContextVar[Tape | None] = ContextVar("recording", default=None)


def check_not_recording(what: str, mend: str) -> None:
    if recording.get() is not None:
        raise RuntimeError(f"{what}, which xt.record cannot replay; {mend}")


class PlacementError(TypeError, ValueError):
    """A call's arrays are on different devices."""


devices: "weakref.WeakSet[Device]" = weakref.WeakSet()


class Device(ABC):
    """Where a call's memory comes from and its work goes: one queue, or one library's current stream on a card."""

    kind = "sycl"  # the runtime, as saved objects name it
    awaited = False  # a launch on one of its arrays returns only when it has ended
    place: Hashable = None  # the arrays of devices with the same one may meet in a call
    launches = 0  # so far, of those that may not have been awaited

    def __init__(self, name: str, has_fp64: bool = True) -> None:
        self.name, self.has_fp64 = name, has_fp64
        self.known: dict[Hashable, Any] = {}  # the parts of plans that several signatures share
        self._remembering = threading.RLock()
        devices.add(self)

    @property
    def machine(self) -> Machine:
        return self.own_machine() if (context := compiling.get()) is None else context[0]

    @property
    def has_real_times(self) -> bool:
        """Whether a launch takes the time that the target's hardware needs for it."""
        return not (self.machine.target.emulated or self.machine.target.interpreted)

    def cached(self, make: Callable[..., _T], *signature: Hashable) -> _T:
        """`make(self, *signature)`, worked out once for each machine that the device stands for."""
        key = make, self.machine, signature
        found: _T | None = self.known.get(key)
        if found is None:
            found = make(self, *signature)
            with self._remembering:
                if len(self.known) >= _REMEMBERED:
                    del self.known[next(iter(self.known))]
                self.known[key] = found
        return found

    def prepare(self, launch: Launch) -> Launcher:
        """Builds the kernel. Inside `compiling_for` it is only compiled."""
        for other in launch.before + launch.after + tuple(x for x in launch.pieces if x.kernel is not launch.kernel):
            self.prepare(other)
        if (context := compiling.get()) is None:
            self.build(launch)
        elif (kernel := CompiledKernel(launch.name, launch.code())) not in context[1]:
            context[1].append(kernel)
        return functools.partial(self.launch, launch)

    def temporaries(self, views: Iterable[View], is_optional: bool) -> dict[str, Tensor] | None:
        """By name. If the call can do without them, there may be none: then the memory could not be had."""
        if is_optional and (plan := planner.get()) is not None:
            plan.has_optional = True
        try:
            return {view.name: self.empty(view) for view in views}
        except NO_MEMORY:
            if is_optional:
                return None
            raise

    def steps(self, launch: Launch, values: Mapping[str, Any]) -> list[Step]:
        """With those before and after it, and with its pieces in its place."""
        temporaries = self.temporaries(launch.temporaries, launch.frugal is not None)
        if temporaries is None and launch.frugal is not None:
            return self.steps(launch.frugal(), values)
        values = {**values, **(temporaries or {})}
        own = dict(values)
        for x, offset in launch.places:
            own[x.name] = values[x.name].restrided(x.shape, x.strides, x.dtype, offset * x.dtype.itemsize)
        before, after = (
            [step for x in side for step in self.steps(x, values)] for side in (launch.before, launch.after)
        )
        pieces = launch.pieces or [launch]
        return before + [Step(self, x, {name: own[name] for name in own if name in x.names}) for x in pieces] + after

    def launch(self, launch: Launch, values: Mapping[str, Any]) -> None:
        """Adds it to the program that is being planned, or else runs it as a program of its own."""
        if (plan := planner.get()) is not None:
            plan.steps += self.steps(launch, values)
        elif compiling.get() is None:
            steps = self.steps(launch, values)
            if (tape := recording.get()) is not None:
                tape.steps += steps
                for x in (x for step in steps for x in step.tensors()):
                    x.device.guard(x, tape)
            load_steps(steps)([], [], ())

    def check_type(self, dtype: DType, argument: str) -> None:
        if not self.has_fp64 and dtypes.real_part(dtype) == dtypes.float64:
            raise TypeError(f"{argument} is {dtype}, but {self.name} lacks fp64; use 32-bit types")

    def check_beside(self, other: "Device", argument: str, first: str, written: bool = False) -> None:
        """Refuses an argument on another device than the call's first."""
        if other is not self and (self.place is None or other.place != self.place):
            raise PlacementError(
                f"{argument} is on {other.name}, and {first} on {self.name}; move one of them to the other's"
            )

    def empty(self, view: View, space: str = "device") -> Tensor:
        """For a view with no gaps. While a call is planned, it has no memory yet."""
        if (plan := planner.get()) is not None:
            if view.nbytes >= _TRIED_FROM and compiling.get() is None:
                self.new(view, space)
            return plan.temporary(self, view, space)
        tensor = self.new(view, space)
        if (tape := recording.get()) is not None:
            tape.written.append(tensor)
        return tensor

    def new(self, view: View, space: str) -> Tensor:
        pointer, owner = self.allocate(view.nbytes, space)
        return Tensor(pointer, view.shape, view.strides, view.dtype, self, owner, True, space)

    def owner_of(self, array: Any) -> Any:
        """What owns the memory of an array that a call holds with no `Tensor`."""
        return array

    def allocator(self, view: View, space: str, is_result: bool) -> Allocator:
        """For each run of a program."""

        def allocate(addresses: list[int], held: list[Any]) -> None:
            tensor = self.new(view, space)
            addresses.append(tensor.pointer)
            held.append(Held(tensor, self.wrap(tensor) if is_result else None))

        return allocate

    def result(self, tensor: Tensor) -> Any:
        """What an operation returns for it: an array of the caller's kind, unless the call is only being planned."""
        return self.wrap(tensor) if planner.get() is None else tensor

    def constant(self, host: np.ndarray[Any, Any], space: str = "device") -> Tensor:
        """A copy that any later launch may read."""
        tensor = self.new(View.dense("", host.dtype, host.shape), space)
        self.write(tensor, np.ascontiguousarray(host))
        return tensor

    def constant_like(self, host: np.ndarray[Any, Any], space: str = "device") -> Tensor:
        """Column-major if the host's array is."""
        return self.constant(host.T, space).transpose() if host.flags.fnc else self.constant(host, space)

    def seconds(self, run: Callable[[], object], calls: int = 1) -> float:
        """For each of `calls` launches in a row."""
        check_not_recording("this call times kernels", "make it once before")
        self.join()
        start = time.perf_counter()
        for _ in range(calls):
            run()
        self.join()
        return (time.perf_counter() - start) / calls

    def join(self) -> None:
        """As `wait`, for work that is being timed. It lends the device this thread, so Ctrl-C may have to wait too."""
        self.wait()

    def facts(self) -> dict[str, object]:
        """For `xetile check`."""
        return {"device": self.name}

    def plain_copy(self, x: Tensor, argument: str) -> PlainCopy:
        """Of a caller's array that has marks."""
        raise ValueError(f"{argument} does not start at a multiple of its elements' size; pass a copy")

    def source(self, tensor: Tensor) -> Any:
        """PyTorch's tensor in whose storage this one lies, if there is one."""
        return None

    def was_written(self, array: Any) -> None:  # noqa: B027
        """Tells the library of a caller's array that a call has written to it."""

    def guard(self, x: Tensor, tape: Tape) -> None:  # noqa: B027
        """Makes a recording notice if the library moves this tensor's memory."""

    def returned(self, out: Any) -> Any:
        """What a call gives back that was given this `out`."""
        return out

    @abstractmethod
    def own_machine(self) -> Machine: ...

    @abstractmethod
    def allocate(self, size: int, space: str) -> tuple[int, Any]:
        """The address, which is aligned, and the owner."""

    @abstractmethod
    def wrap(self, tensor: Tensor) -> Any:
        """The same memory as an array of the caller's kind."""

    @abstractmethod
    def write(self, tensor: Tensor, host: np.ndarray[Any, Any]) -> None:
        """Copies a dense array's bytes to the tensor's, after the device's work so far."""

    @abstractmethod
    def read(self, tensor: Tensor) -> np.ndarray[Any, Any]:
        """A copy on the host, once the work that writes the tensor is done."""

    @abstractmethod
    def build(self, launch: Launch) -> None:
        """Compiles and loads its kernel, unless that has been done."""

    @abstractmethod
    def load(self, steps: Sequence[Step], is_replay: bool) -> Executable:
        """The steps of a replay have only constant arrays, and will run many times."""

    @abstractmethod
    def wait(self) -> None:
        """For all work so far."""
