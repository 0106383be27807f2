"""Waiting for SYCL's work. No wait here holds the GIL.

Intel's CPU runtime makes a thread that blocks in it one of its workers, and can hang when two do so for different
queues. So where a program has several threads, ours poll if they can, and take turns if they must block.
"""

import contextlib
import threading
import time
from collections.abc import Iterable
from contextlib import AbstractContextManager

import dpctl

from xetile.runtime.sycl.dry_run import is_dry_run

RELEASER = "xetile releaser"  # names our own thread, which never blocks in the runtime
_cpu_turn = threading.RLock()


def turn_to_block(queue: dpctl.SyclQueue) -> AbstractContextManager[object]:
    """The lock to hold during a call that blocks for this queue."""
    return _cpu_turn if queue.sycl_device.is_cpu else contextlib.nullcontext()


def has_ended(event: dpctl.SyclEvent) -> bool:
    return bool(event.execution_status == dpctl.event_status_type.complete)


def is_over(event: dpctl.SyclEvent) -> bool:
    """For a caller that polls. With no hardware, an event ends only when it is waited for."""
    if is_dry_run():
        event.wait()
        return True
    return has_ended(event)


def poll(events: Iterable[dpctl.SyclEvent]) -> None:
    """Waits in a way that Ctrl-C can interrupt."""
    start = time.perf_counter()
    for event in events:
        while not is_over(event):
            time.sleep(min((time.perf_counter() - start) / 50, 0.05))


def wait_for(*events: dpctl.SyclEvent) -> None:
    """Blocking returns sooner than polling, so a program's sole thread does that."""
    if sum(thread.name != RELEASER for thread in threading.enumerate()) > 1:
        poll(events)
    else:
        dpctl.SyclEvent.wait_for(events)
