"""Submitting work to one queue, in order with dpnp's own."""

import collections
import math
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import dpctl
import dpctl.utils

from xetile.core import COUNTERS, SCRATCH
from xetile.runtime.sycl import memory, recycling
from xetile.runtime.sycl.dry_run import is_dry_run

_MAX_IN_FLIGHT = 64  # behind a slow kernel, each further launch takes longer to submit

DRAIN_EVERY = 4096  # launches; until a queue is waited for, SYCL keeps about 250 bytes of each

_MOST_HELD = 32 << 20  # bytes of arrays that may outlive their launch, besides those too small to recycle


_MOST_IDLE = 16 << 20  # bytes of scratch memory that the queues before the current one keep
_streams: list["Stream"] = []  # those that hold memory, the last used last
_turns = threading.RLock()


def _has_ended(event: dpctl.SyclEvent) -> bool:
    return bool(event.execution_status == dpctl.event_status_type.complete)


def is_over(event: dpctl.SyclEvent) -> bool:
    """For a caller that polls. With no hardware, an event ends only when it is waited for."""
    if dry := is_dry_run():
        event.wait()
    return dry or _has_ended(event)


class Stream:
    """What the launches on one queue share. They run one after another, so one workspace serves them all."""

    def __init__(self, queue: dpctl.SyclQueue) -> None:
        self.queue, self.lock = queue, threading.RLock()
        self.workspaces: dict[str, Any] = {}
        self.launches = self._held = 0
        self._unrecorded: Any = None
        self._last_task: list[dpctl.SyclEvent] = []
        self._recent: collections.deque[tuple[dpctl.SyclEvent, Any, int]] = collections.deque()

    def submit(
        self, command: Callable[[list[dpctl.SyclEvent]], dpctl.SyclEvent], arrays: list[Any], kept: Sequence[Any] = ()
    ) -> dpctl.SyclEvent:
        """Queues `command(earlier events)`, and keeps the arrays alive until it ends.

        An exception, such as Ctrl-C's, may come between the launch and its record. Nothing would then wait for that
        kernel, so this does; or the next launch does, if a second exception comes first.
        """
        self.launches += 1
        if self._unrecorded is not None or self.launches % DRAIN_EVERY == 0:
            self.queue.wait()
        if _streams[-1:] != [self]:
            self._take_turn()
        self._let_go(_MAX_IN_FLIGHT, bool(self._held))
        try:
            self._unrecorded = arrays, kept
            self._record(event := command(self._order.submitted_events), arrays, kept)
            self._unrecorded = None
        except BaseException:
            self.queue.wait()
            raise
        return event

    @property
    def is_idle(self) -> bool:
        """Whether all the work so far has ended, dpnp's too."""
        return self._unrecorded is None and all(map(_has_ended, self._order.submitted_events))

    @property
    def _order(self) -> Any:
        return dpctl.utils.SequentialOrderManager[self.queue]

    def _record(self, event: dpctl.SyclEvent, arrays: list[Any], kept: Sequence[Any]) -> None:
        """A few arrays wait here, which is cheaper than a host task.

        Host tasks follow one another, because on the CPU device all but one of those that wait at the same time would
        poll, on the kernel's cores.
        """
        ended, scratch = event, self.workspaces.get(SCRATCH)
        size = sum(x.nbytes for x in arrays if x.nbytes >= recycling.LEAST and x is not scratch)
        if kept or self._held + size > _MOST_HELD:
            ended = self.queue._submit_keep_args_alive([*arrays, *kept], [event, *self._last_task])
            self._last_task, arrays, size = [ended], [], 0
        self._held += size
        self._recent.append((ended, arrays, size))
        self._order.add_event_pair(ended, event)

    def _let_go(self, most: float, finished: bool) -> None:
        """Of the arrays of all but `most` launches, and of those that have `finished`."""
        while self._recent and (len(self._recent) >= most or (finished and _has_ended(self._recent[0][0]))):
            self._recent[0][0].wait()
            self._held -= self._recent.popleft()[2]

    def _take_turn(self) -> None:
        """Nothing tells when a queue is dropped. So the others keep no finished launch's arrays, and little scratch."""
        with _turns:
            room, staying = _MOST_IDLE, [self]
            for other in (x for x in reversed(_streams) if x is not self):
                room -= sum(x.nbytes for x in list(other.workspaces.values())) + recycling.LEAST
                if other._is_needed(room >= 0):
                    staying.append(other)
            _streams[:] = staying[::-1]

    def _is_needed(self, has_room: bool) -> bool:
        if not self.lock.acquire(blocking=False):
            return True
        try:
            self._let_go(math.inf, True)
            if not (needed := bool(has_room or self._recent or self._unrecorded)):
                self.workspaces.clear()
            return needed
        finally:
            self.lock.release()

    def workspace(self, name: str, size: int) -> Any:
        if name not in self.workspaces or self.workspaces[name].nbytes < size:
            self.workspaces.pop(name, None)
            block = memory.allocate(size, self.queue)
            if name == COUNTERS:
                block.memset(0)
            self.workspaces[name] = block
        return self.workspaces[name]

    def wait(self) -> None:
        """In a way that Ctrl-C can interrupt."""
        start = time.perf_counter()
        for event in self._order.submitted_events:
            while not is_over(event):
                time.sleep(min((time.perf_counter() - start) / 50, 0.05))
        self.queue.wait()
