"""`record`: the launches of a call, to be made again with none of its Python."""

import itertools
import threading
from collections.abc import Callable
from typing import Any

from xetile.core.device import Step, recording


class Recording:
    """Made by `record`. Calling it launches the same kernels on the same memory, and gives `result`."""

    def __init__(self, steps: list[Step], result: Any) -> None:
        self._steps, self._result, self._lock = steps, result, threading.RLock()
        runs = (
            list(run) for _, run in itertools.groupby(steps, lambda step: (type(step[0]), step[0].company(step[1])))
        )
        self._replayers = [run[0][0].replayer(run) for run in runs]

    @property
    def result(self) -> Any:
        """What the function returned. Each replay writes its arrays again."""
        return self._result

    def __len__(self) -> int:
        return len(self._steps)

    def __repr__(self) -> str:
        return f"<a recording of {len(self)} launches>"

    def __call__(self) -> Any:
        if (steps := recording.get()) is not None:
            steps += self._steps
        with self._lock:
            for replay in self._replayers:
                replay()
        return self._result


def record(function: Callable[[], Any]) -> Recording:
    """Calls `function()` once, and keeps xetile's launches in it, with all their arrays, for replay.

    A replay reads what those arrays then hold, so give it new inputs by writing into them. Shapes and numbers stay as
    they were. Nothing else that the function did is repeated, such as another library's operations.
    """
    if not callable(function):
        raise TypeError(f"function is a {type(function).__name__}; pass the call itself, as in lambda: xt.gemm(a, b)")
    steps: list[Step] = []
    outer = recording.get()
    try:
        recording.set(steps)
        result = function()
    finally:
        recording.set(outer)
    if outer is not None:
        outer += steps
    return Recording(steps, result)
