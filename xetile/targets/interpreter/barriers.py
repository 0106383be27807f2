"""The barriers of work-groups, and the order that they put between threads.

A thread's clock counts its signals. `seen[t, u]` is the last clock of thread `u`, in the same work-group, whose
accesses are known to come before what thread `t` does now.
"""

import numpy as np

from xetile.targets.interpreter.errors import KernelFaultError
from xetile.targets.interpreter.threads import Array

_ONLY_PRODUCES, _ONLY_CONSUMES = 1, 2  # roles; 0 does both
ONLY_ACTIVE = 1  # From Xe2 on, a barrier may do without the threads that have ended.
_ALWAYS = 1 << 22  # a thread's own accesses are in order


class _Barrier:
    """One id, in every work-group. Arrays have a row for each group, and a column for each of its threads."""

    def __init__(self, groups: int, members: int) -> None:
        self.roles = np.full((groups, members), -1, np.int8)  # of the threads whose signal is pending
        self.counts = np.zeros((groups, members, 2), np.int32)  # the producers and consumers that each expects
        self.excuses = np.zeros(groups, bool)  # whether it does without the threads that have ended
        self.offered = np.zeros((groups, members), np.int32)  # what those threads had seen
        self.notices = np.zeros((groups, members), np.int32)
        self.granted: Array = np.zeros((groups, members, members), np.int32)


class Barriers:
    def __init__(self, groups: int, members: int) -> None:
        self.members = members
        self.clocks = np.ones(groups * members, np.int32)
        self.seen = np.tile(np.eye(members, dtype=np.int32) * _ALWAYS, (groups, 1))
        self.blocked = np.zeros(groups * members, bool)
        self.ended = np.zeros(groups * members, bool)
        self._barriers: dict[int, _Barrier] = {}

    def _barrier(self, number: int) -> _Barrier:
        if number not in self._barriers:
            self._barriers[number] = _Barrier(len(self.clocks) // self.members, self.members)
        return self._barriers[number]

    def signal(self, threads: Array, headers: Array) -> None:
        """A header's bytes are the id, the role in the top two bits with `ONLY_ACTIVE`, and the two counts.

        A thread whose last signal is still pending is held back, which the hardware's timing might have done too.
        """
        for number in np.unique(headers[:, 0]).tolist():
            barrier = self._barrier(number)
            chosen = headers[:, 0] == number
            is_early = chosen & (barrier.roles.ravel()[threads] >= 0)
            self.blocked[threads[is_early]] = True
            chosen &= ~is_early
            ids = threads[chosen]
            groups, members = np.divmod(ids, self.members)
            barrier.roles[groups, members] = headers[chosen, 1] >> 6
            barrier.counts[groups, members] = headers[chosen, 2:]
            barrier.excuses[groups] = headers[chosen, 1] & ONLY_ACTIVE
            known = np.zeros_like(self.seen)
            known[ids] = self.seen[ids]
            known[ids, members] = self.clocks[ids]
            barrier.offered = np.maximum(barrier.offered, known.reshape(barrier.granted.shape).max(axis=1))
            self.clocks[ids] += 1

    def open_those_complete(self) -> bool:
        """Tells the consumers of each barrier that has all of its signals, and whether that freed a thread."""
        freed = False
        for number, barrier in self._barriers.items():
            pending = barrier.roles >= 0
            producing, consuming = (pending & (barrier.roles != role) for role in (_ONLY_CONSUMES, _ONLY_PRODUCES))
            expected = (barrier.counts * pending[..., None]).max(axis=1)
            if ((barrier.counts != expected[:, None]).any(axis=2) & pending).any():
                raise KernelFaultError(f"the members of barrier {number} give it different counts")
            arrived = np.stack([producing.sum(axis=1), consuming.sum(axis=1)], axis=1)
            excused = (self.ended.reshape(pending.shape) & ~pending).sum(axis=1) * (
                barrier.excuses & pending.any(axis=1)
            )
            arrived += excused[:, None]
            if (arrived > expected).any():
                raise KernelFaultError(f"more threads signal barrier {number} than it counts")
            complete = (arrived == expected).all(axis=1) & pending.any(axis=1)
            told = consuming & complete[:, None]
            barrier.notices += told
            barrier.granted = np.where(told[..., None], barrier.offered[:, None], barrier.granted)
            barrier.roles[complete], barrier.offered[complete] = -1, 0
            blocked = self.blocked.reshape(pending.shape)
            freed |= bool(blocked[complete].any())
            blocked[complete] = False
        return freed

    def wait(self, threads: Array, numbers: Array) -> None:
        """Those that cannot pass are blocked."""
        for number in np.unique(numbers).tolist():
            barrier = self._barrier(number)
            ids = threads[numbers == number]
            passes = barrier.notices.ravel()[ids] > 0
            self.blocked[ids[~passes]] = True
            ids = ids[passes]
            barrier.notices.ravel()[ids] -= 1
            self.seen[ids] = np.maximum(self.seen[ids], barrier.granted.reshape(self.seen.shape)[ids])
