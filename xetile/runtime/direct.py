"""Running CPU kernels with no SYCL launch, which takes longer than a small product."""

import ctypes
import functools
import itertools
import mmap
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from xetile.core import ALIGNMENT, Launch
from xetile.core.launch import largest_workspaces
from xetile.core.loading import in_turn
from xetile.core.program import Executable, Step
from xetile.runtime import stub
from xetile.targets.cpu import crew, native

# It adds to a table the call that runs a kernel's function on its block of words, which has so many work-groups.
Threads = Callable[[stub.Table, int, int, int], None]

_STACK = 8 << 20  # bytes
_loading = threading.RLock()
_running = threading.RLock()  # Programs take turns, since they share the cores, the stack and the workspaces.
_functions: dict[str, int] = {}
_workspaces: dict[str, np.ndarray[Any, Any]] = {}
_libc = ctypes.CDLL(None)
_libc.aligned_alloc.restype = ctypes.c_void_p


def function_of(launch: Launch) -> int:
    """The address of its machine code, or 0 if it needs SYCL."""
    if not launch.target.is_cpu or launch.target.emulated or os.environ.get("XETILE_DIRECT") == "0":
        return 0
    with _loading:
        if launch.key not in _functions:
            _functions[launch.key] = native.load(launch)
    return _functions[launch.key]


def _workspace(name: str, size: int) -> np.ndarray[Any, Any]:
    """Earlier programs keep the smaller ones, so each is at least twice the last."""
    with _loading:
        if name not in _workspaces or _workspaces[name].size < size:
            block = np.zeros((1 << max(size - 1, 4095).bit_length()) + ALIGNMENT, np.uint8)
            _workspaces[name] = block[-block.ctypes.data % ALIGNMENT :]
        return _workspaces[name]


@functools.cache
def _code() -> dict[str, int]:
    names = "serve", "launch", "on_own_stack", "interpret"
    return dict(zip(names, native.functions("the crew", lambda: crew.SOURCE + stub.SOURCE, *names), strict=True))


@functools.cache
def _stack() -> tuple[int, mmap.mmap]:
    """Its top. Kernels keep their local memory on the stack, and the calling thread's own may be small."""
    memory = mmap.mmap(-1, _STACK, mmap.MAP_PRIVATE)
    return ctypes.addressof(ctypes.c_char.from_buffer(memory)) + _STACK, memory


@functools.cache
def _crew(helpers: int) -> int:
    """Starts the threads, and gives their state. Both live as long as the process."""
    state: int = _libc.aligned_alloc(ALIGNMENT, crew.STATE_BYTES)
    ctypes.memset(state, 0, crew.STATE_BYTES)
    attributes = (ctypes.c_uint64 * 16)()
    _libc.pthread_attr_init(attributes)
    _libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(_STACK))
    for _ in range(helpers):  # If one cannot start, the others do its part.
        serve = ctypes.c_void_p(_code()["serve"])
        _libc.pthread_create(ctypes.byref(ctypes.c_ulong()), attributes, serve, ctypes.c_void_p(state))
    return state


def own_threads(cores: int) -> Threads:
    """The calling thread, and one of ours for each further core."""
    return lambda table, function, words, groups: table.call(
        _code()["launch"], _crew(cores - 1), cores - 1, function, words
    )


def openmp_threads(library: str) -> Threads | None:
    """Those of a loaded library's OpenMP pool, which spin on the cores between its operations."""
    parallel = getattr(ctypes.CDLL(library), "GOMP_parallel", None)

    def run(table: stub.Table, function: int, words: int, groups: int) -> None:
        if groups > 1:
            table.call(ctypes.cast(parallel, ctypes.c_void_p).value or 0, function, words)  # type: ignore[arg-type]
        else:
            table.call(function, words)

    return None if parallel is None else run


def load(steps: Sequence[Step], threads: Threads) -> Executable:
    """Of steps that all have a `function_of`. It returns when they have ended."""
    table = stub.Table(steps)
    rooms = {name: _workspace(name, size) for name, size in largest_workspaces(x.launch for x in steps).items()}
    places = {name: room.ctypes.data for name, room in rooms.items()}
    table.keep(rooms)
    with _loading:
        for step in steps:
            words = table.block([stub.ZERO, step.launch.groups, *table.parameters(step, places)])
            threads(table, function_of(step.launch), words, step.launch.groups)
        words, pack = table.finish(False, _stack()[0], _code()["interpret"])
        run = functools.partial(stub.Entry(_code()["on_own_stack"]), words)
    slots, variables = table.slots, table.variables

    def execute(addresses: list[int], held: list[Any], numbers: Sequence[float]) -> None:
        inputs = addresses[:slots]
        if variables:
            inputs += [convert(numbers[index]) for index, convert in variables]  # type: ignore[misc]
        with _running:
            run(pack(*inputs))

    return execute


def load_mixed(
    steps: Sequence[Step], direct: Callable[[list[Step]], Executable], other: Callable[[list[Step]], Executable]
) -> Executable:
    """Each run of steps that have machine code is loaded by `direct`, and each of the rest by `other`."""
    runs = itertools.groupby(steps, lambda step: bool(function_of(step.launch)))
    return in_turn([(direct if has_code else other)(list(run)) for has_code, run in runs])
