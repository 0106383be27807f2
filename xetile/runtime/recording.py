"""`record`: the launches of a call, to be made again with none of its Python."""

import threading
from collections.abc import Callable
from typing import Any

from xetile.core.device import Tape, recording
from xetile.core.loading import load_steps


def _extend(tape: Tape, other: Tape) -> None:
    tape.steps += other.steps
    tape.written += other.written
    tape.guards |= other.guards


class Recording:
    """Made by `record`. Calling it launches the same kernels on the same memory, and gives `result`."""

    def __init__(self, tape: Tape, result: Any) -> None:
        self._tape, self._result, self._lock = tape, result, threading.RLock()
        self._execute = load_steps(tape.steps, is_replay=True)
        sources = [(x.device, x.device.source(x)) for x in tape.written]
        self._written = {id(source): (device, source) for device, source in sources if source is not None}.values()

    @property
    def result(self) -> Any:
        """What the function returned. Each replay writes its arrays again."""
        return self._result

    def __len__(self) -> int:
        return len(self._tape.steps)

    def __repr__(self) -> str:
        return f"<a recording of {len(self)} launches>"

    def __call__(self) -> Any:
        for look, seen, what in self._tape.guards.values():
            if look() != seen:
                raise RuntimeError(f"{what} since the recording was made, so a replay would miss it; record again")
        if (outer := recording.get()) is not None:
            _extend(outer, self._tape)
        with self._lock:
            self._execute([], [], ())
        for device, source in self._written:
            device.was_written(source)
        return self._result


def record(function: Callable[[], Any]) -> Recording:
    """Calls `function()` once, and keeps xetile's launches in it, with all their arrays, for replay.

    A replay reads what those arrays then hold, so give it new inputs by writing into them. Shapes and numbers stay as
    they were. Work of xetile's that is no launch is refused. Another library's operations are not repeated.
    """
    if not callable(function):
        raise TypeError(f"function is a {type(function).__name__}; pass the call itself, as in lambda: xt.gemm(a, b)")
    tape, outer = Tape(), recording.get()
    try:
        recording.set(tape)
        result = function()
    finally:
        recording.set(outer)
    if outer is not None:
        _extend(outer, tape)
    return Recording(tape, result)
