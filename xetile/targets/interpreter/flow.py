"""Branches and calls. A lane that leaves its thread's path waits at the instruction where it will come back."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from xetile.targets.interpreter.assembly import Instruction
from xetile.targets.interpreter.errors import NotModelledError
from xetile.targets.interpreter.operands import Geometry, Guard, Operand, operand, require_written
from xetile.targets.interpreter.threads import LANES, Array, Threads

Next = int | Array | None  # the instruction of all running threads, that of each, or the following one
Step = Callable[[Threads], Next]

OPCODES = {"jmpi", "goto", "join", "if", "else", "endif", "while", "break", "call", "ret"}
_USE = "the condition of a branch"


def _either(chosen: Array, target: int, otherwise: int) -> Next:
    taken = np.count_nonzero(chosen)
    return target if taken == len(chosen) else np.where(chosen, target, otherwise) if taken else otherwise


class Branch:
    """`near` is where the thread goes when no lane is left, and `far` is where the lanes that branch go."""

    def __init__(self, instruction: Instruction, pc: int, labels: dict[str, int], geometry: Geometry) -> None:
        self._instruction, self._pc = instruction, pc
        self._guard = Guard(replace(instruction, ignores_mask=instruction.count == 1))
        names, opcode = instruction.operands, instruction.opcode
        if opcode in ("call", "ret"):
            self._frame: Operand = operand(f"{names[0].partition('<')[0].partition(':')[0]}<1>:ud", 2, geometry)
            names = names[1:]
        if not set(names) <= labels.keys() or (opcode in ("call", "ret") and instruction.predicate):
            raise NotModelledError(f"this form of {opcode} is not modelled")
        targets = [labels[name] for name in names] or [pc]
        self._near, self._far = targets[0], targets[-1]
        goes_back = opcode == "while" or (opcode == "goto" and self._far <= pc)
        steps: dict[str, Step] = {"jmpi": self._jump, "join": self._join, "endif": self._join}
        steps |= {"call": self._call, "ret": self._return}
        self.step: Step = steps.get(opcode, self._loop if goes_back else self._skip)

    def _jump(self, t: Threads) -> Next:
        holds = self._guard.lanes(t, _USE)
        return self._near if holds is None else _either(holds[:, 0], self._near, self._pc + 1)

    def _taken(self, t: Threads) -> Array:
        """With one lane, the instruction decides for all that are active."""
        first, count = self._instruction.first, self._instruction.count
        holds = self._guard.lanes(t, _USE)
        taken = np.zeros((len(t.ids), LANES), bool)
        taken[:, slice(None) if count == 1 else slice(first, first + count)] = True if holds is None else holds
        taken &= t.active[t.rows]
        return taken

    def _arrive(self, t: Threads, staying: Array, leaving: Array, until: int, at: Array | int) -> Array:
        """The lanes that are `leaving` wait `until` an instruction, and those that wait `at` one come back."""
        resumes_at = np.where(leaving, until, t.resumes_at[t.rows])
        returning = (resumes_at == at) & t.called[t.rows]
        resumes_at[returning] = -1
        t.resumes_at[t.rows] = resumes_at
        t.set_active(active := staying | returning)
        alive: Array = active.any(axis=1)
        return alive

    def _join(self, t: Threads) -> Next:
        if t.is_converged:
            return None
        alive = self._arrive(t, t.active[t.rows], np.zeros((1, 1), bool), -1, self._pc)
        return _either(alive, self._pc + 1, self._near)

    def _skip(self, t: Threads) -> Next:
        taken, active = self._taken(t), t.active[t.rows]
        leaving, until = (active & ~taken, self._near) if self._instruction.opcode == "if" else (taken, self._far)
        alive = self._arrive(t, active & ~leaving, leaving, until, self._pc + 1)
        if not alive.all():  # An `if` lands behind the `else`, where no instruction would wake its lanes.
            self._arrive(t, t.active[t.rows], np.zeros((1, 1), bool), -1, np.where(alive, -2, self._near)[:, None])
        return _either(alive, self._pc + 1, self._near)

    def _loop(self, t: Threads) -> Next:
        taken = self._taken(t)
        repeats = np.count_nonzero(taken, axis=1) > 0
        following = np.where(repeats, self._far, self._pc + 1)
        self._arrive(t, taken, t.active[t.rows] & ~taken, self._pc + 1, following[:, None])
        return _either(repeats, self._far, self._pc + 1)

    def _call(self, t: Threads) -> Next:
        """The register keeps where to return to, and the lanes of the caller."""
        frame = np.full((len(t.ids), 2), self._pc + 1, np.uint32)
        frame[:, 1:] = np.packbits(t.called[t.rows], axis=1, bitorder="little").view(np.uint32)
        self._frame.put(t, frame, None)
        t.called[t.rows] = t.active[t.rows]
        return self._near

    def _return(self, t: Threads) -> Next:
        require_written(t, self._frame, None, "the address to return to")
        if (t.called[t.rows] != t.active[t.rows]).any():
            raise NotModelledError("a return of some lanes before the others is not modelled")
        frame = self._frame.get(t)
        t.called[t.rows] = frame[:, 1:] >> np.arange(LANES) & 1
        return frame[:, 0].astype(np.int64)
