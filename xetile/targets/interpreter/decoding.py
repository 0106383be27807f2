"""From an instruction to the function that executes it."""

import functools
import re
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from xetile.targets.interpreter import flow
from xetile.targets.interpreter.arithmetic import Arithmetic
from xetile.targets.interpreter.assembly import Instruction, Listing
from xetile.targets.interpreter.barriers import ONLY_ACTIVE
from xetile.targets.interpreter.batch import Batch
from xetile.targets.interpreter.blocks import BlockMessage
from xetile.targets.interpreter.division import MACROS, Macro
from xetile.targets.interpreter.dpas import Dpas, is_dummy
from xetile.targets.interpreter.errors import KernelFaultError, NotModelledError
from xetile.targets.interpreter.flow import Next
from xetile.targets.interpreter.messages import Message, OlderBlockMessage
from xetile.targets.interpreter.operands import Geometry, Guard, general, operand, require_written, span
from xetile.targets.interpreter.threads import SCALAR

Step = Callable[[Batch], Next]

# These wait for results, which are ready at once here.
_WAITS = {"nop", "sync.nop", "sync.allrd", "sync.allwr"}


def _nothing(t: Batch) -> None:
    pass


def _end(t: Batch) -> Next:
    t.barriers.ended[t.rows] = True
    t.barriers.open_those_complete()
    return np.full(len(t.ids), t.pc)


def _unless_blocked(t: Batch, must_choose: bool) -> Next:
    """An array makes the caller choose again which threads run."""
    blocked = t.barriers.blocked[t.rows]
    return t.pc + ~blocked if must_choose or blocked.any() else None


def _signal(instruction: Instruction, geometry: Geometry) -> Step:
    header = general("ub", geometry.start(instruction.operands[1]) + 8, 4, geometry)
    guard = Guard(instruction)
    # This form is given the thread's first register as it is, and has in its descriptor what others put in a header.
    is_bare = instruction.opcode == "sendg" and "named" not in instruction.message
    only_active = ONLY_ACTIVE * (int(instruction.operands[-1], 0) >> 7 & 1)

    def step(t: Batch) -> Next:
        mask = guard.lanes(t, "the predicate of a barrier")
        require_written(t, header, mask, "the description of a barrier")
        runs = slice(None) if mask is None else mask[:, 0]
        headers = header.get(t)[runs]
        if is_bare:
            headers = headers[:, 3:] * np.array([0, 0, 1, 1]) + np.array([0, only_active, 0, 0])
        t.barriers.signal(t.ids[runs], headers)
        following = _unless_blocked(t, True)
        return following if t.barriers.open_those_complete() or t.barriers.blocked.any() else None

    return step


def _wait(instruction: Instruction, geometry: Geometry) -> Step:
    name = instruction.operands[0]
    number = operand("0:uw" if name == "null" else name if ":" in name else f"{name}:ub", 1, geometry)
    guard = Guard(replace(instruction, ignores_mask=True))

    def step(t: Batch) -> Next:
        mask = guard.lanes(t, "the predicate of a barrier")
        require_written(t, number, mask, "the id of a barrier")
        runs = slice(None) if mask is None else mask[:, 0]
        t.barriers.wait(t.ids[runs], np.broadcast_to(number.get(t)[:, 0] & 31, t.ids.shape)[runs])
        return _unless_blocked(t, False)

    return step


def _gathered(instruction: Instruction, geometry: Geometry) -> Step:
    """From Xe3 on, the bytes of s0 may list the registers of a message's addresses and data, which can lie apart."""
    source = instruction.operands[1]
    found = re.fullmatch(r"r\[s0\.(\d+)\](?::| wr:)(\d+)\b.*", f"{source} {instruction.lengths}")
    if found is None:
        raise NotModelledError(f"the operand {source} is not modelled")
    numbers = span("ub", SCALAR + int(found[1]), int(found[2]))

    @functools.cache
    def message(registers: tuple[int, ...]) -> Step:
        return Message(instruction, geometry, registers)

    def step(t: Batch) -> Next:
        require_written(t, numbers, None, "the list of a message's registers")
        lists = numbers.get(t)
        if (lists != lists[0]).any():
            raise NotModelledError("lists of registers that differ between threads are not modelled")
        return message(tuple(lists[0].tolist()))(t)

    return step


def _send(instruction: Instruction, geometry: Geometry) -> Step:
    if "EOT" in instruction.options and instruction.message == "end of thread" and not instruction.predicate:
        return _end
    if re.fullmatch(r"signal (named )?barrier( \(include exited\))?", instruction.message):
        return _signal(instruction, geometry)
    if instruction.message.startswith("fence"):  # Memory is always coherent here.
        return _nothing
    if instruction.mnemonic == "send.dc0":
        return OlderBlockMessage(instruction, geometry)
    if instruction.operands[1].startswith("r[s0."):
        return _gathered(instruction, geometry)
    return (BlockMessage if "_block2d" in instruction.message else Message)(instruction, geometry)


def _changes_nothing(instruction: Instruction) -> bool:
    """The compiler sends a result to nowhere in order to wait, and selects a register for itself to flush a buffer."""
    if instruction.opcode == "csel":
        return len({re.sub(r"<1(;0)?>", "", text) for text in instruction.operands}) == 1
    is_lost = instruction.operands[0].startswith("null") and not instruction.condition
    return is_lost and instruction.opcode in ("mov", "add") and "AccWrEn" not in instruction.options


def decode(listing: Listing, pc: int, geometry: Geometry) -> Step:
    instruction = listing.instruction(pc)
    opcode = instruction.opcode
    if opcode == "illegal":
        raise KernelFaultError("it has run past the end of its code")
    if instruction.mnemonic in _WAITS:
        return _nothing
    if instruction.mnemonic == "sync.bar":
        return _wait(instruction, geometry)
    if opcode in ("send", "sendg"):
        return _send(instruction, geometry)
    if opcode in flow.OPCODES:
        return flow.Branch(instruction, pc, listing.labels, geometry).step
    if opcode == "dpas":
        is_lost = geometry.register_bytes == 32 and is_dummy(instruction, listing.instruction(pc + 1))
        return _nothing if is_lost else Dpas(instruction, geometry)
    if instruction.mnemonic in MACROS:
        return Macro(instruction, geometry)
    if not instruction.operands or ":" not in instruction.operands[0]:
        raise NotModelledError(f"the instruction {instruction.mnemonic} is not modelled")
    return _nothing if _changes_nothing(instruction) else Arithmetic(instruction, geometry)
