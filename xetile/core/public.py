"""The way of every public operation: from its arguments to a signature, to a program, to the device.

arrays - signature -+- known ------------------------------+
                    +- new: check, plan, load a `Program` -+- allocate the results, launch

A call that cannot be planned, or that is recorded or only compiled, makes the same launches one at a time.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, ParamSpec, TypeVar

from xetile.core import growing, table
from xetile.core.calls import CallNotes, current_call
from xetile.core.device import Device, compiling, recording
from xetile.core.home import environment, recent_tuning_stamp
from xetile.core.loading import LoadedProgram
from xetile.core.program import Planner, Program, UnplannableError, planner
from xetile.core.signatures import Specs, readers, variable_readers
from xetile.core.tensor import Spec, Tensor
from xetile.core.torch_state import is_followed, transform_test

_P = ParamSpec("_P")
_T = TypeVar("_T")
Options = dict[str, Any]
Caches = Callable[..., Sequence[Spec]]  # takes a call's arguments, and gives those that may grow


def _torch_calls() -> Any:
    """It is the one call to a later room, by an import that `torch.compile` can trace."""
    from xetile.torch import calls

    return calls


def without_writes(function: Callable[_P, _T], /, *args: _P.args, **options: _P.kwargs) -> _T:
    """Calls a function that checks a call's arguments and launches nothing."""
    outer = current_call.get()
    try:
        current_call.set(CallNotes())
        return function(*args, **options)
    finally:
        current_call.set(outer)


def _step_by_step(function: Callable[..., Any], args: tuple[Any, ...], options: Options) -> Any:
    """Where PyTorch follows the call, it is one of our operators, or else its results refuse a gradient."""
    torch = sys.modules.get("torch")
    if torch is not None and is_followed(torch, (*args, *options.values())):
        result = _torch_calls().as_operator(function.__name__, args, options)
        if result is not None:
            return result
    notes = CallNotes()
    try:
        current_call.set(notes)
        result = function(*args, **options)
    finally:
        current_call.set(None)
    written = notes.finish_writes()
    if (tape := recording.get()) is not None:
        tape.written += written
    if notes.differentiable:
        sources = [x.device.source(x) for x in written]
        return _torch_calls().without_gradient(function.__name__, result, sources, notes.differentiable)
    return result


def _traced(call: Callable[..., Any], args: tuple[Any, ...], options: Options) -> Any:
    """Under `torch.compile`, a call is one of our operators, or else a graph break."""
    result = _torch_calls().as_operator(call.__name__, args, options)
    return sys.modules["torch"].compiler.disable(call)(*args, **options) if result is None else result


def unplanned(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Marks a public operation whose launches depend on addresses or on times, and so are made one at a time."""

    @functools.wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch is not None and torch.compiler.is_dynamo_compiling():
            return _traced(call, args, options)
        return _step_by_step(function, args, options) if current_call.get() is None else function(*args, **options)

    return call


class _Operation:
    """The ways of a call that is not known yet."""

    def __init__(self, function: Callable[..., Any], variables: Collection[str | int], caches: Caches | None) -> None:
        self.function, self.variables, self.caches = function, variables, caches

    def stand_ins(
        self, args: tuple[Any, ...], options: Options, held: list[Any], numbers: list[float]
    ) -> tuple[Specs, tuple[Any, ...], Options]:
        specs = Specs(held, numbers)
        args = tuple([specs.of(x, place in self.variables) for place, x in enumerate(args)])
        return specs, args, {name: specs.of(x, name in self.variables) for name, x in options.items()}

    def for_many_lengths(
        self, key: list[Any], args: tuple[Any, ...], options: Options, addresses: list[int], held: list[Any]
    ) -> tuple[LoadedProgram, Device] | None:
        """If the call has caches that may grow. Where an argument is at fault, planning it as it is will say so."""
        assert self.caches is not None
        numbers: list[float] = []
        try:
            specs, args, options = self.stand_ins(args, options, held, [])
            if not (caches := self.caches(*args, **options)) or not all(map(growing.can_grow, caches)):
                return None
            for x in caches:
                growing.make_typical(x, numbers)
            for item in self.caches, *args, *options, *options.values():
                readers[type(item)](item, key, [], [], [])
            found = table.programs.get(signature := tuple(key))
            if found is None:
                program = self.plan(specs, args, options)
                found = _enter(signature, program if growing.is_general(program) else None, addresses)
        except (UnplannableError, TypeError, ValueError):
            return None
        return (found.with_numbers(numbers), specs.arguments[0].device) if isinstance(found, LoadedProgram) else None

    def plan(self, specs: Specs, args: tuple[Any, ...], options: Options) -> Program:
        notes = CallNotes()
        plan = Planner(specs.arguments)
        try:
            current_call.set(notes)
            planner.set(plan)
            results = self.function(*args, **options)
        finally:
            planner.set(None)
            current_call.set(None)
        if isinstance(results, Tensor | tuple | None):
            return plan.finish(results, notes)
        place: Any = next(place for place, x in (*enumerate(args), *options.items()) if x is results)
        return replace(plan.finish(None, notes), returned=place)

    def program(self, *args: Any, **options: Any) -> Program:
        """The program of such a call. Inside `compiling_for` it needs no device."""
        held: list[Any] = []
        numbers: list[float] = []
        for place, x in (*enumerate(args), *options.items()):
            (variable_readers if place in self.variables else readers)[type(x)](x, [], [], held, numbers)
        return self.plan(*self.stand_ins(args, options, held, numbers))


def _enter(key: Any, program: Program | None, addresses: list[int]) -> LoadedProgram | bool:
    loaded = program is not None and LoadedProgram(program, addresses)
    table.enter(key, loaded, program.arguments[0].device if program and program.arguments else None)
    return loaded


def planned_with(*variables: str, caches: Caches | None = None) -> Callable[[Callable[_P, _T]], Callable[_P, _T]]:
    return functools.partial(planned, variables=variables, caches=caches)


def planned(
    function: Callable[_P, _T], variables: Collection[str | int] = (), caches: Caches | None = None
) -> Callable[_P, _T]:
    """Marks a public operation. It must depend on nothing but its arguments' signature, and its `check_each_call`.

    A Python number is part of the signature, unless it is in an epilogue, or `variables` has its name or place. An
    operation with no variables may have `caches`, as in `growing.py`.
    """
    places = {place for place, name in enumerate(inspect.signature(function).parameters) if name in variables}
    varying: set[str | int] = {*places, *variables}
    operation = _Operation(function, varying, caches)
    known, modules, setting = table.programs, sys.modules, environment.get
    stamp = recent_tuning_stamp if caches is None else str  # Decoding has nothing to tune, and no time to look.

    @functools.wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        torch = modules.get("torch")
        if torch is not None and torch.compiler.is_dynamo_compiling():
            return _traced(call, args, options)
        if current_call.get() is not None:
            return function(*args, **options)
        if compiling.get() or recording.get() or (torch is not None and transform_test[0](torch)):
            return _step_by_step(function, args, options)
        key: list[Any] = [call, setting(b"XETILE_EMULATE"), setting(b"XETILE_DIRECT"), stamp()]
        addresses: list[int] = []
        held: list[Any] = []
        numbers: list[float] = []
        try:
            for place, x in enumerate(args):
                (variable_readers if place in varying else readers)[type(x)](x, key, addresses, held, numbers)
            if options:
                key.append(tuple(options))
                for name, x in options.items():
                    (variable_readers if name in varying else readers)[type(x)](x, key, addresses, held, numbers)
            signature: Any = tuple(key)
            found: Any = known.get(signature)
        except Exception:  # If an argument is at fault, the operation's own checks say so.
            found = False
        if found and found.limits:
            overlaps = found.overlaps(addresses)
            if overlaps != found.planned_overlaps:
                signature = signature, overlaps
                found = known.get(signature)
        if (
            found is None
            and caches
            and (general := operation.for_many_lengths(key[:4], args, options, addresses, held))
        ):
            table.enter(signature, *general)
            found = general[0]
        if found is None:
            try:
                program = operation.plan(*operation.stand_ins(args, options, held, numbers))
            except UnplannableError:
                program = None
            except TypeError as error:  # Its message may name the type of a stand-in, so the real arguments raise it.
                if type(error) is not TypeError:
                    raise
                program = None
            found = _enter(signature, program, addresses)
        if not found:
            return _step_by_step(function, args, options)
        try:
            results = found.run(addresses, held, numbers)
        except UnplannableError:
            return _step_by_step(function, args, options)
        if results is None and found.returned is not None:
            return options[found.returned] if found.returned in options else args[found.returned]
        return results

    call.program = operation.program  # type: ignore[attr-defined]
    return call
