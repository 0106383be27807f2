"""A kernel's machine code, and the loop that runs it."""

import zlib
from collections.abc import Iterable, Sequence

import numpy as np

from xetile.targets.interpreter.assembly import Listing
from xetile.targets.interpreter.batch import Batch
from xetile.targets.interpreter.decoding import Step, decode
from xetile.targets.interpreter.dispatch import Argument, Dispatch, Extents
from xetile.targets.interpreter.errors import KernelFaultError, NotModelledError
from xetile.targets.interpreter.memory import Allocation
from xetile.targets.interpreter.operands import Geometry, UnwrittenError
from xetile.targets.interpreter.threads import Array
from xetile.targets.interpreter.zebin import Zebin

_TURN = 1024  # backward jumps, after which the threads that loop let the others run


class Kernel:
    """`binary` is the compiler's ELF file, and `assembly` is the kernel `entry` of it. Errors call it `name`."""

    def __init__(self, binary: bytes, assembly: str, entry: str, register_bytes: int, name: str) -> None:
        file = Zebin(binary)
        self._name, self._info = name, file.info(entry)
        self._constants = file.data(".data.const")
        self._geometry = Geometry(register_bytes, self._info.number("grf_count"))
        self._listing = Listing(assembly)
        self._steps: list[Step | None] = [None] * len(self._listing.lines)

    def run(
        self, arguments: Sequence[Argument], groups: Extents, local: Extents, reachable: Iterable[Allocation] = ()
    ) -> int:
        """Gives the count of instructions of all threads. The kernel may also use the memory that is `reachable`."""
        try:
            dispatch = Dispatch(self._info, self._geometry, self._constants, arguments, groups, local)
        except NotModelledError as error:
            raise NotModelledError(f"in the kernel {self._name}: {error}") from None
        executed = 0
        for batch, first_group in dispatch.batches(reachable):
            try:
                with np.errstate(all="ignore"):
                    executed += self._run_batch(batch)
            except (KernelFaultError, NotModelledError) as error:
                raise self._located(error, batch, first_group + batch.ids // dispatch.members) from None
        return executed

    def _located(self, error: Exception, batch: Batch, groups: Array) -> Exception:
        def quoted(pc: int) -> str:
            return f"instruction {pc}, `{self._listing.text(pc)}`"

        which = f"work-group {groups[0]}" if groups[0] == groups[-1] else f"work-groups {groups[0]} to {groups[-1]}"
        text = f"in the kernel {self._name}, {which}, at {quoted(batch.pc)}: {error}"
        if isinstance(error, UnwrittenError) and error.first_reader is not None:
            text += f"; it was read by {quoted(error.first_reader)}"
        return (KernelFaultError if isinstance(error, KernelFaultError) else NotModelledError)(text)

    def _run_batch(self, batch: Batch) -> int:
        """The threads that are furthest behind run first, so that those that have parted meet again."""
        steps, executed, jumps = self._steps, 0, 0
        pcs = np.zeros(len(batch.barriers.ended), np.int64)
        resting = np.zeros(len(pcs), bool)
        states: set[tuple[int, int]] = set()
        while not batch.barriers.ended.all():
            ready = ~(batch.barriers.ended | batch.barriers.blocked | resting)
            if not ready.any():
                self._check_progress(batch, pcs, resting, states)
                resting[:] = False
                continue
            waiting = np.where(ready, pcs, len(steps))
            pc = int(waiting.min())
            batch.select(np.flatnonzero(waiting == pc))
            waiting[batch.rows] = len(steps)
            meeting, count = int(waiting.min()), 0
            following: int | Array = pc
            while isinstance(following, int) and following < meeting and jumps < _TURN:
                batch.pc = pc = following
                step = steps[pc]
                if step is None:
                    step = steps[pc] = decode(self._listing, pc, self._geometry)
                target = step(batch)
                following = pc + 1 if target is None else target
                count += 1
                if target is not None and (target <= pc if isinstance(target, int) else (target < pc).any()):
                    jumps += 1
            pcs[batch.rows] = following
            executed += count * len(batch.ids)
            if jumps == _TURN:
                resting[batch.rows], jumps = True, 0
        return executed

    def _check_progress(self, batch: Batch, pcs: Array, resting: Array, states: set[tuple[int, int]]) -> None:
        """No thread is ready. Those that rest are stuck if all is as it was after an earlier turn."""
        if not resting.any():
            batch.select(np.flatnonzero(~batch.barriers.ended)[:1])
            batch.pc = int(pcs[batch.ids[0]])
            member = batch.ids[0] % batch.barriers.members
            raise KernelFaultError(f"a deadlock: sub-group {member} waits at a barrier that others never reach")
        state = batch.changes, zlib.crc32(batch.file.data, zlib.crc32(pcs.data))
        if state in states:
            raise KernelFaultError("a deadlock: a loop waits for a change that no running sub-group will make")
        states.add(state)
