"""A program on its device: it allocates, launches and gives its results."""

import copy
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from xetile.core.program import Executable, Held, Program, Step, UnplannableError, bound
from xetile.core.tensor import Tensor

NO_MEMORY = MemoryError, RuntimeError  # PyTorch raises the second
Overlaps = tuple[tuple[int, int, int], ...]  # Each has two arguments' indices, and the distance between them.
_Getter = Callable[[list[int], list[Any]], Any]


def in_turn(executables: Sequence[Executable]) -> Executable:
    def execute(addresses: list[int], held: list[Any], numbers: Sequence[float]) -> None:
        for executable in executables:
            executable(addresses, held, numbers)

    return executables[0] if len(executables) == 1 else execute


def load_steps(steps: Sequence[Step], is_replay: bool = False) -> Executable:
    runs = itertools.groupby(steps, operator.attrgetter("device"))
    return in_turn([device.load(list(run), is_replay) for device, run in runs])


def _array(holder: Any) -> Any:
    return holder.array if type(holder) is Held else holder


def _getter(program: Program, result: Any) -> _Getter:
    """From a call's memory to one of its results, as an array of the caller's kind."""
    if result is None:
        return lambda addresses, held: None
    if isinstance(result, tuple):
        getters = [_getter(program, x) for x in result]
        return lambda addresses, held: tuple([get(addresses, held) for get in getters])
    index, device = result.owner.index, result.device
    if index < len(program.arguments):
        if result is program.arguments[index]:
            return lambda addresses, held: device.returned(_array(held[index]))
    elif _is_whole(result, program):
        return lambda addresses, held: _array(held[index])
    return lambda addresses, held: device.wrap(bound(result, addresses, held))


def _is_whole(result: Tensor, program: Program) -> bool:
    view = program.allocations[result.owner.index - len(program.arguments)].view
    return bool(result.pointer == result.owner.pointer and result.view(view.name)[:4] == view[:4])


class LoadedProgram:
    """It was planned for arguments that overlap as `planned_overlaps` says, and serves no others."""

    def __init__(self, program: Program, addresses: list[int]) -> None:
        self.returned = program.returned
        self._execute = load_steps(program.steps)
        self._allocators = [x.device.allocator(x.view, x.space, x.is_result) for x in program.allocations]
        self._result = _getter(program, program.results)
        self._checks = program.checks
        self._could_be_frugal = program.has_optional
        self._notices = [(at, program.arguments[at].device.was_written) for at in program.written]
        spans = [[bound - x.pointer for bound in x.byte_bounds] for x in program.arguments]
        # Two arguments share bytes of their spans if the distance between them is within these limits.
        self.limits = [
            (first, second, spans[first][0] - high, spans[first][1] - low)
            for first in program.written
            for second, (low, high) in enumerate(spans)
            if first != second
        ]
        self.limits += [(first, second, at - 1, at + 1) for first, second, at in program.compared]
        self.planned_overlaps = self.overlaps(addresses)

    def with_numbers(self, numbers: list[float]) -> "LoadedProgram":
        """For calls that give none of their own."""
        twin, execute = copy.copy(self), self._execute
        twin._execute = lambda addresses, held, _: execute(addresses, held, numbers)
        return twin

    def overlaps(self, addresses: list[int]) -> Overlaps:
        """Of the arguments that it writes with any others, and of those that it has compared."""
        found: Overlaps = ()
        for first, second, least, most in self.limits:
            distance = addresses[second] - addresses[first]
            if least < distance < most:
                found += ((first, second, distance),)
        return found

    def run(self, addresses: list[int], held: list[Any], numbers: list[float]) -> Any:
        for function, tensors in self._checks:
            function(*[bound(x, addresses, held) for x in tensors])
        try:
            for allocate in self._allocators:
                allocate(addresses, held)
        except NO_MEMORY:
            if self._could_be_frugal:
                held.clear()
                raise UnplannableError from None
            raise
        self._execute(addresses, held, numbers)
        for index, notice in self._notices:
            notice(_array(held[index]))
        return self._result(addresses, held)
