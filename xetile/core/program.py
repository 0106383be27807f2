"""A `Program`: the launches, temporaries and results of a call, for any arrays of the same geometry.

An operation is planned by running it on tensors whose owners are `Slot`s. Its allocations and launches are then only
noted, so a program needs no memory, and can be printed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from xetile.base import dtypes
from xetile.core.calls import CallNotes
from xetile.core.integers import round_up
from xetile.core.launch import KEPT, Launch
from xetile.core.tensor import Tensor
from xetile.core.views import View

if TYPE_CHECKING:
    from xetile.core.device import Device

_FIRST_TEMPORARY = 1 << 62  # No real memory lies at the addresses that a plan gives its temporaries.


class UnplannableError(Exception):
    """The call needs real memory or values, so its launches must be made as it goes. It never reaches the user."""


@dataclass(eq=False)
class Slot:
    """Stands for the memory of an argument or of an allocation, whose address comes with each call."""

    name: str
    pointer: int  # while it is planned
    index: int = -1  # among a call's addresses
    sizes: tuple[IntVariable, ...] = ()  # of an argument that is planned with typical ones, as `growing.py` has them


class IntVariable(int):
    """A number that each call gives anew. Planning may look only at the traits that a signature has of it."""

    index: int


class FloatVariable(float):
    index: int


Variable = IntVariable | FloatVariable


class Held(NamedTuple):
    """Keeps an array alive during a call. An array that its runtime reads for a signature stands for itself."""

    tensor: Tensor
    array: Any


# It runs a program's steps, given each slot's address, what holds each slot's memory, and the variables.
Executable = Callable[[list[int], list[Any], Sequence[float]], None]


def bound(x: Tensor, addresses: Sequence[int], held: Sequence[Any]) -> Tensor:
    """A planned tensor in one call's memory. A constant is in real memory already."""
    slot = x.owner
    if type(slot) is not Slot:
        return x
    holder = held[slot.index]
    owner = holder.tensor.owner if type(holder) is Held else x.device.owner_of(holder)
    pointer = x.pointer + addresses[slot.index] - slot.pointer
    return Tensor(pointer, x.shape, x.strides, x.dtype, x.device, owner, x.writable, x.space, x.marks)


class Step(NamedTuple):
    """One launch, with a tensor for each array and a value for each number. The device supplies the workspaces."""

    device: Device
    launch: Launch
    values: Mapping[str, Any]

    def tensors(self) -> Iterator[Tensor]:
        yield from (x for x in self.values.values() if isinstance(x, Tensor))
        yield from self.values.get(KEPT, ())

    def bound(self, addresses: Sequence[int], held: Sequence[Any], numbers: Sequence[float]) -> dict[str, Any]:
        values = dict(self.values)
        for name, x in values.items():
            if isinstance(x, Tensor):
                values[name] = bound(x, addresses, held)
            elif isinstance(x, Variable):
                values[name] = numbers[x.index]
        return values

    def __str__(self) -> str:
        tensors = {name: x for name, x in self.values.items() if isinstance(x, Tensor)}
        places = (f"{name}={x.owner.name if type(x.owner) is Slot else 'a constant'}" for name, x in tensors.items())
        grid = f"{self.launch.groups} x {self.launch.sub_groups}"
        return f"launch {self.launch.name}[{grid}]({', '.join(places)})"


class Allocation(NamedTuple):
    device: Device
    view: View
    space: str
    is_result: bool


class Check(NamedTuple):
    """Of values or addresses. Each call makes it before anything is launched."""

    function: Callable[..., None]
    tensors: Sequence[Tensor]


@dataclass(frozen=True)
class Program:
    """A call's addresses are those of the arguments, and then those of the allocations."""

    arguments: tuple[Tensor, ...]
    allocations: tuple[Allocation, ...]
    checks: tuple[Check, ...]
    steps: tuple[Step, ...]
    written: tuple[int, ...]  # the arguments that the steps write to
    results: Tensor | tuple[Tensor, ...] | None
    compared: tuple[tuple[int, int, int], ...] = ()  # two arguments, and a distance between them that matters
    returned: int | str | None = None  # the place or the name of an argument that is the result, as a view may be
    has_optional: bool = False  # the call could do without some of the allocations

    def __str__(self) -> str:
        lines = [f"{x.owner.name}: {x.dtype} {x.shape}, strides {x.strides}" for x in self.arguments]
        lines += [f"allocate {x.view.name}: {x.view.dtype} {x.view.shape}" for x in self.allocations]
        results = self.results if isinstance(self.results, tuple) else [self.results] * (self.results is not None)
        returned = ", ".join(f"{x.owner.name} as {x.dtype} {x.shape}" for x in results if x is not None)
        return "\n".join([*lines, *map(str, self.steps), f"return {returned or 'nothing'}"])


@dataclass
class Planner:
    """Collects a program while its operation runs."""

    arguments: list[Tensor] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    has_optional: bool = False
    _temporaries: dict[Slot, Allocation] = field(default_factory=dict)
    _end: int = _FIRST_TEMPORARY

    def temporary(self, device: Device, view: View, space: str) -> Tensor:
        slot = Slot("", self._end)
        self._end += round_up(view.nbytes + 1, 1024)
        self._temporaries[slot] = Allocation(device, view, space, False)
        return Tensor(slot.pointer, view.shape, view.strides, view.dtype, device, slot, True, space)

    def finish(self, results: Any, notes: CallNotes) -> Program:
        allocations: list[Allocation] = []

        def place(slot: Slot, index: int, kind: str) -> None:
            slot.index, slot.name = len(self.arguments) + index, f"{kind} {index}"
            allocations[index] = allocations[index]._replace(view=allocations[index].view._replace(name=slot.name))

        for x in results if isinstance(results, tuple) else [results] * (results is not None):
            if x.owner in self._temporaries:
                allocations.append(self._temporaries.pop(x.owner)._replace(is_result=True))
                place(x.owner, len(allocations) - 1, "result")
        last_uses = {x.owner: at for at, step in enumerate(self.steps) for x in self._temporaries_of(step)}
        free: list[int] = []
        for at, step in enumerate(self.steps):
            slots = dict.fromkeys(x.owner for x in self._temporaries_of(step))
            for slot in (x for x in slots if x.index < 0):
                place(slot, _room_for(self._temporaries[slot], allocations, free), "temporary")
            free += [slot.index - len(self.arguments) for slot in slots if last_uses[slot] == at]
        indices = {x.owner.index for x in notes.written if type(x.owner) is Slot}
        changed = tuple(sorted(indices.intersection(range(len(self.arguments)))))
        parts = tuple(self.arguments), tuple(allocations), tuple(self.checks), tuple(self.steps)
        compared = tuple(
            (x.owner.index, y.owner.index, x.pointer - x.owner.pointer - (y.pointer - y.owner.pointer))
            for x, y in notes.compared
            if all(type(z.owner) is Slot and 0 <= z.owner.index < len(self.arguments) for z in (x, y))
        )
        return Program(*parts, changed, results, compared, has_optional=self.has_optional)

    def _temporaries_of(self, step: Step) -> Iterator[Tensor]:
        return (x for x in step.tensors() if type(x.owner) is Slot and x.owner in self._temporaries)


def _room_for(wanted: Allocation, allocations: list[Allocation], free: list[int]) -> int:
    """The index of the free allocation that is nearest in size, which grows if it must, or else of a new one."""
    size = wanted.view.nbytes
    fitting = [at for at in free if (allocations[at].device, allocations[at].space) == (wanted.device, wanted.space)]
    if fitting:
        index = min(fitting, key=lambda at: abs(allocations[at].view.nbytes - size))
        size = max(size, allocations[index].view.nbytes)
        free.remove(index)
    else:
        index = len(allocations)
        allocations.append(wanted)
    allocations[index] = wanted._replace(view=View("", dtypes.uint8, (size,), (1,)))
    return index


planner: ContextVar[Planner | None] = ContextVar("planner", default=None)


def check_each_call(function: Callable[..., None], *tensors: Tensor) -> None:
    """Calls `function(*tensors)`, now or, if this call is being planned, at the start of each of its runs."""
    plan = planner.get()
    if plan is None or not tensors:
        function(*tensors)
    else:
        plan.checks.append(Check(function, tensors))


def check_not_planning() -> None:
    if planner.get() is not None:
        raise UnplannableError
