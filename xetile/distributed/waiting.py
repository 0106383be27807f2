"""Waiting without spinning: on a CPU device, a rank that spins takes the core from its own kernel."""

import os
import re
import time
from collections.abc import Callable, Sequence

import dpctl
import dpctl.utils
from mpi4py import MPI
from mpi4py.run import set_abort_status

from xetile.runtime.sycl.waits import is_over

_SHORTEST_NAP, _LONGEST_NAP = 2e-5, 1e-2
_BUSY = 5e-4  # seconds of processor time; a poll that takes longer has moved data, and more is likely to follow


_abandoned: list[MPI.Request] = []  # MPI may yet write to their buffers


def _poll(done: Callable[[], bool]) -> None:
    nap = _SHORTEST_NAP
    while True:
        start = time.thread_time()
        if done():
            return
        if time.thread_time() - start > _BUSY:
            nap = max(nap / 2, _SHORTEST_NAP)
        else:
            time.sleep(nap)
            nap = min(1.2 * nap, _LONGEST_NAP)


def patience() -> float:
    """The seconds that a rank waits for the others."""
    if _abandoned:
        raise RuntimeError("an earlier distributed call timed out, so the ranks are out of step; start them again")
    text = os.environ.get("XETILE_MPI_TIMEOUT") or "1800"
    if not re.fullmatch(r"inf|[0-9]+(\.[0-9]+)?", text) or not float(text):
        raise ValueError(f"XETILE_MPI_TIMEOUT is {text!r}; give a positive number of seconds, or inf")
    return float(text)


def complete(requests: Sequence[MPI.Request]) -> None:
    """MPI moves data only inside its calls, so this is what drives a transfer while a kernel runs."""
    deadline = time.monotonic() + (seconds := patience())
    _poll(lambda: MPI.Request.Testall(requests) or time.monotonic() > deadline)
    if not MPI.Request.Testall(requests):
        _abandoned.extend(requests)
        set_abort_status(1)  # at exit, MPI would wait for the same ranks again
        raise TimeoutError(
            f"rank {MPI.COMM_WORLD.rank} has waited {seconds:g} s for another rank; make the same distributed calls on "
            "every rank, or raise XETILE_MPI_TIMEOUT"
        )


def mark(queue: dpctl.SyclQueue) -> list[dpctl.SyclEvent]:
    """The work that is on the queue now."""
    return list(dpctl.utils.SequentialOrderManager[queue].submitted_events)


def reach(events: Sequence[dpctl.SyclEvent]) -> None:
    """Waits for the work up to a mark, and not for what was submitted after it."""
    _poll(lambda: all(map(is_over, events)))


def drain(queue: dpctl.SyclQueue) -> None:
    """Waits for all of the queue's work."""
    reach(mark(queue))
    queue.wait()
