"""The second boundary: what runs a kernel. Each folder of `runtime/` has one `Device`."""

import functools
import math
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import numpy as np

from xetile.core.backend import Machine
from xetile.core.calls import PlainCopy
from xetile.core.launch import Launch
from xetile.core.tensor import Tensor
from xetile.core.views import View
from xetile.hardware import dtypes
from xetile.hardware.dtypes import DType

Launcher = Callable[[Mapping[str, Any]], None]  # takes a `Tensor` for each buffer and each number, and does not wait
_T = TypeVar("_T")
_REMEMBERED = 2048


class CompiledKernel(NamedTuple):
    name: str
    code: bytes  # SPIR-V or PTX

    def __repr__(self) -> str:
        return f"<kernel {self.name}, {len(self.code):,} bytes>"


# Inside `compiling_for`: the machine that calls are planned for, and the kernels so far.
compiling: ContextVar[tuple[Machine, list[CompiledKernel]] | None] = ContextVar("compiling", default=None)


Step = tuple["Loaded", Mapping[str, Any]]  # a launch with its values
recording: ContextVar[list[Step] | None] = ContextVar("recording", default=None)  # inside `record`: those so far


class Loaded(ABC):
    """A `Launcher` of one built kernel."""

    def __call__(self, values: Mapping[str, Any]) -> None:
        if (steps := recording.get()) is not None:
            steps.append((self, dict(values)))
        self.launch(values)

    @abstractmethod
    def launch(self, values: Mapping[str, Any]) -> None: ...

    def company(self, values: Mapping[str, Any]) -> Hashable:
        """Neighbours with the same one are replayed together, by the first one's `replayer`."""
        return None

    def replayer(self, steps: Sequence[Step]) -> Callable[[], None]:
        def replay() -> None:
            for launcher, values in steps:
                launcher.launch(values)

        return replay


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
        self.known: dict[Hashable, Any] = {}  # the one cache from a call's signature to its launches
        self._remembering = threading.RLock()
        devices.add(self)

    @property
    def machine(self) -> Machine:
        return self.own_machine() if (context := compiling.get()) is None else context[0]

    @property
    def has_real_times(self) -> bool:
        """Whether a launch takes the time that the target's hardware needs for it."""
        return not self.machine.target.emulated

    def remember(self, key: Hashable, value: _T) -> _T:
        with self._remembering:
            if len(self.known) >= _REMEMBERED:
                del self.known[next(iter(self.known))]
            self.known[key] = value
        return value

    def cached(self, make: Callable[..., _T], *signature: Hashable) -> _T:
        """`make(self, *signature)`, worked out once for each machine that the device stands for."""
        found: _T | None = self.known.get(key := (make, self.machine, signature))
        return self.remember(key, make(self, *signature)) if found is None else found

    def prepare(self, launch: Launch) -> Launcher:
        """Builds the kernel. Inside `compiling_for` it is only compiled, and its launcher does nothing."""
        earlier = [(self.prepare(first), view) for first, view in launch.before]
        if (context := compiling.get()) is None:
            return functools.partial(self._in_turn, earlier, self.load(launch)) if earlier else self.load(launch)
        if (kernel := CompiledKernel(launch.name, launch.code())) not in context[1]:
            context[1].append(kernel)
        return lambda _: None

    def _in_turn(self, earlier: list[tuple[Launcher, View]], last: Launcher, values: Mapping[str, Any]) -> None:
        values = {**values, **{view.name: self.empty(view) for _, view in earlier}}
        for launcher in *(launcher for launcher, _ in earlier), last:
            launcher(values)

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
        """For a view with no gaps."""
        pointer, owner = self.allocate(math.prod(view.shape) * view.dtype.itemsize, space)
        return Tensor(pointer, view.shape, view.strides, view.dtype, self, owner, True, space)

    def new(self, view: View, space: str) -> tuple[Tensor, Any]:
        """As `empty`, and the same as an array of the caller's kind."""
        return (tensor := self.empty(view, space)), self.wrap(tensor)

    def constant(self, host: np.ndarray[Any, Any], space: str = "device") -> Tensor:
        """A copy that any later launch may read."""
        tensor = self.empty(View.dense("", host.dtype, host.shape), space)
        self.write(tensor, np.ascontiguousarray(host))
        return tensor

    def constant_like(self, host: np.ndarray[Any, Any], space: str = "device") -> Tensor:
        """Column-major if the host's array is."""
        return self.constant(host.T, space).transpose() if host.flags.fnc else self.constant(host, space)

    def seconds(self, run: Callable[[], object], calls: int = 1) -> float:
        """For each of `calls` launches in a row."""
        check_not_recording("this call times kernels", "make it once before")
        self.wait()
        start = time.perf_counter()
        for _ in range(calls):
            run()
        self.wait()
        return (time.perf_counter() - start) / calls

    def facts(self) -> dict[str, object]:
        """For `xetile check`."""
        return {"device": self.name}

    def plain_copy(self, x: Tensor, argument: str) -> PlainCopy:
        """Of a caller's array that has marks."""
        raise ValueError(f"{argument} does not start at a multiple of its elements' size; pass a copy")

    def source(self, tensor: Tensor) -> Any:
        """PyTorch's tensor in whose storage this one lies, if there is one."""
        return None

    def was_written(self, x: Tensor) -> None:  # noqa: B027
        """Tells the library of a caller's array that a call has written to it."""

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
    def load(self, launch: Launch) -> Launcher: ...

    @abstractmethod
    def wait(self) -> None:
        """For all work so far."""
