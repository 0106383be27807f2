"""Races in local memory: two threads reach one byte, at least one writes, and no barrier orders them.

Threads that run in step would hide these, so each piece of memory notes its last writer and two of its last readers, by
a stamp of the thread's clock and its number. The pieces are as large as all accesses so far allow.
"""

import numpy as np

from xetile.targets.interpreter.barriers import Barriers
from xetile.targets.interpreter.errors import KernelFaultError
from xetile.targets.interpreter.memory import gather
from xetile.targets.interpreter.threads import Array

_MEMBER = 0xFF  # a stamp's bits that number the thread in its work-group
LARGEST_PIECE = 64  # bytes


class Races:
    def __init__(self, memory: Array, barriers: Barriers) -> None:
        self._memory, self._barriers, self._piece = memory, barriers, LARGEST_PIECE
        # The second reader's number is complemented, so that the greatest stamp is that of the lowest thread.
        self._writers, self._high_readers, self._low_readers = np.zeros((3, len(memory) // self._piece), np.int32)

    def _pieces(self, places: Array, size: int) -> Array:
        """Those of each access, in a row."""
        bits = int(np.bitwise_or.reduce(places)) | size | self._piece
        if (piece := bits & -bits) < self._piece:
            notes = self._writers, self._high_readers, self._low_readers
            self._writers, self._high_readers, self._low_readers = (x.repeat(self._piece // piece) for x in notes)
            self._piece = piece
        pieces: Array = (places // piece)[:, None] + np.arange(size // piece)
        return pieces

    def _stamps(self, threads: Array) -> Array:
        stamps: Array = (self._barriers.clocks[threads] << 8 | threads % self._barriers.members).astype(np.int32)
        return stamps[:, None]

    def _check(self, threads: Array, stamps: Array, action: str, counts: Array | bool = True, flip: int = 0) -> None:
        """That the accesses of `stamps` come before what the threads do now, wherever that `counts`."""
        seen = self._barriers.seen
        if stamps.max() >> 8 <= seen[threads[0] : threads[-1] + 1].min():
            return
        others = np.where(stamps, stamps & _MEMBER ^ flip, 0)
        unordered = (stamps >> 8 > seen[threads[:, None], others]) & counts
        if unordered.any():
            row, column = np.argwhere(unordered)[0]
            thread = threads[row] % self._barriers.members
            raise KernelFaultError(
                f"a race in local memory: sub-group {thread} {action.format(others[row, column])}, "
                "with no barrier between the two"
            )

    def read(self, threads: Array, places: Array, size: int, is_atomic: bool = False) -> None:
        """Atomics are in order with each other, so they leave no note."""
        pieces = self._pieces(places, size)
        self._check(threads, self._writers[pieces], "reads what sub-group {} writes")
        if not is_atomic:
            stamps = self._stamps(threads).repeat(pieces.shape[1])
            np.maximum.at(self._high_readers, pieces.ravel(), stamps)
            np.maximum.at(self._low_readers, pieces.ravel(), stamps ^ _MEMBER)

    def _differs(self, places: Array, rows: Array) -> Array:
        piece = f"V{self._piece}"
        differs: Array = gather(self._memory, places, rows.shape[1]).view(piece) != np.ascontiguousarray(rows).view(
            piece
        )
        return differs

    def before_write(self, threads: Array, places: Array, rows: Array) -> Array:
        """Gives the pieces. Several threads may write the same value."""
        pieces = self._pieces(places, rows.shape[1])
        changes = self._differs(places, rows)
        self._check(threads, self._writers[pieces], "overwrites what sub-group {} writes", changes)
        self._check(threads, self._high_readers[pieces], "overwrites what sub-group {} reads", changes)
        self._check(threads, self._low_readers[pieces], "overwrites what sub-group {} reads", changes, _MEMBER)
        self._writers[pieces] = self._stamps(threads)
        return pieces

    def after_write(self, threads: Array, places: Array, rows: Array, pieces: Array) -> None:
        """Threads may also have met in the one instruction."""
        writers = self._writers[pieces]
        if (writers != self._stamps(threads)).any():
            self._check(threads, writers, "overwrites what sub-group {} writes", self._differs(places, rows))
