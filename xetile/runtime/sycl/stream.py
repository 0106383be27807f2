"""Submitting work to one queue, in order with dpnp's own.

Other libraries wait for a queue while they hold the GIL. So nothing that is put on a queue here needs the GIL, and a
launch's arrays are kept alive by the stream and not by a host task.
"""

import collections
import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from queue import Empty, SimpleQueue
from typing import Any

import dpctl
import dpctl.utils

from xetile.core import COUNTERS
from xetile.runtime.sycl import memory, recycling
from xetile.runtime.sycl.waits import RELEASER, has_ended, is_over, poll, turn_to_block, wait_for

Command = Callable[[list[dpctl.SyclEvent]], dpctl.SyclEvent]  # It queues work after these events.

_MAX_IN_FLIGHT = 64  # Behind a slow kernel, each further launch takes longer to submit.
DRAIN_EVERY = 4096  # Until a queue is waited for, SYCL keeps about 250 bytes of each launch.
_MOST_IDLE = 16 << 20  # bytes of scratch memory that the queues before the current one keep
_RELEASE_PERIOD = 0.02  # seconds

_newly_busy: SimpleQueue["Stream"] = SimpleQueue()


def _release_forever() -> None:
    """Lets go of memory that the streams no longer need, since no further launch may come to do so."""
    busy: set[Stream] = set()
    recent: list[Stream] = []  # The last to have become busy is first.
    while True:
        with contextlib.suppress(Empty):
            recent.insert(0, _newly_busy.get(timeout=_RELEASE_PERIOD if busy else None))
            busy.add(recent[0])
        busy = {stream for stream in busy if stream.release_finished()}
        recent = _trimmed(list(dict.fromkeys(recent)))


def _trimmed(recent: list["Stream"]) -> list["Stream"]:
    """Nothing tells when a queue is dropped. So all but the first keep little scratch memory, and the rest go."""
    room, keeping = _MOST_IDLE, recent[:1]
    for stream in recent[1:]:
        room -= sum(x.nbytes for x in list(stream.workspaces.values())) + recycling.LEAST
        if room >= 0 or not stream.drop_workspaces():
            keeping.append(stream)
    return keeping


@functools.cache
def _start_releaser() -> None:
    threading.Thread(target=_release_forever, name=RELEASER, daemon=True).start()


class Stream:
    """What the launches on one queue share. They run one after another, so one workspace serves them all."""

    def __init__(self, queue: dpctl.SyclQueue) -> None:
        self.queue, self.lock = queue, threading.RLock()
        self.workspaces: dict[str, Any] = {}
        self.launches = 0
        self._unrecorded: object = None
        self._in_flight: collections.deque[tuple[dpctl.SyclEvent, object]] = collections.deque()
        self._is_watched = False
        self._turn = turn_to_block(queue)

    def submit(self, command: Command, arrays: list[Any], kept: Sequence[Any] = ()) -> dpctl.SyclEvent:
        """Queues the command, and keeps `arrays` and `kept` alive until it ends. The caller holds the lock.

        An exception, such as Ctrl-C's, may come between the launch and its record. Nothing would then wait for that
        kernel, so this does; or the next launch does, if a second exception comes first.
        """
        self.launches += 1
        if self._unrecorded is not None or self.launches % DRAIN_EVERY == 0:
            self.drain()
        try:
            self._unrecorded = arrays, kept
            event = self._run(command, self._unrecorded)
            self._unrecorded = None
        except BaseException:
            self.drain()
            raise
        return event

    def _run(self, command: Command, held: object) -> dpctl.SyclEvent:
        self._release(_MAX_IN_FLIGHT)
        order = self._order
        event = command(order.submitted_events)
        self._in_flight.append((event, held))
        order.add_event_pair(event, event)
        if not self._is_watched:
            _start_releaser()
            _newly_busy.put(self)
            self._is_watched = True
        return event

    def settle(self) -> bool:
        """Whether a kernel may now run on the calling thread. It may not while our work or dpnp's is pending.

        Nothing tells whether a barrier is pending that the user has submitted, so this waits for any such work.
        """
        if self._unrecorded is not None or not all(map(has_ended, self._order.submitted_events)):
            return False
        self.drain()
        return True

    @property
    def _order(self) -> Any:
        return dpctl.utils.SequentialOrderManager[self.queue]

    def _release(self, most: float = math.inf) -> None:
        """Lets go of the arrays of the launches that have ended, and waits until fewer than `most` are left."""
        in_flight = self._in_flight
        while len(in_flight) >= most:
            wait_for(in_flight[0][0])
            in_flight.popleft()
        while in_flight and is_over(in_flight[0][0]):
            in_flight.popleft()

    def release_finished(self) -> bool:
        """For the releaser, which watches the stream for as long as this gives True."""
        if not self.lock.acquire(blocking=False):
            return True
        try:
            self._release()
            self._is_watched = bool(self._in_flight)
            return self._is_watched
        finally:
            self.lock.release()

    def make_room(self) -> None:
        """Lets go of finished launches' arrays, so that a new array can take their place."""
        if self._in_flight:
            with self.lock:
                self._release()

    def drop_workspaces(self) -> bool:
        """For the releaser. It gives False if the stream is in use."""
        if not self.lock.acquire(blocking=False):
            return False
        try:
            is_idle = not (self._in_flight or self._unrecorded)
            if is_idle:
                self.workspaces.clear()
            return is_idle
        finally:
            self.lock.release()

    def workspace(self, name: str, size: int) -> Any:
        if name not in self.workspaces or self.workspaces[name].nbytes < size:
            self.workspaces.pop(name, None)
            block = memory.allocate(size, self.queue)
            if name == COUNTERS:
                with self._turn:  # dpctl's `memset` would hold the GIL while it waits.
                    block.copy_from_host(bytes(block.nbytes))
            self.workspaces[name] = block
        return self.workspaces[name]

    def drain(self) -> None:
        """Blocks until all of the queue's work has ended, whoever submitted it."""
        with self._turn:
            self.queue.wait()

    @contextlib.contextmanager
    def transferring(self) -> Iterator[None]:
        """For a blocking copy between the host and the device, after the queue's work so far."""
        wait_for(*self._order.submitted_events)
        with self._turn:
            self.queue.wait()
            yield

    def wait(self) -> None:
        """In a way that Ctrl-C can interrupt."""
        poll(self._order.submitted_events)
        self.drain()
