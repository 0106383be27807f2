"""Making a program's launches from one call of compiled code.

The stub takes a table and a call's inputs. It first writes each input, plus an offset, to the places that need it, and
then calls the table's C functions in turn.
"""

import ctypes
import functools
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from xetile.core import Tensor
from xetile.core.program import Slot, Step, Variable
from xetile.targets.cpu import native

_HEADER, _ARGUMENTS = 5, 4  # words before the patches, and arguments of a call
SOURCE = f"""
define i32 @interpret(i64* %table, i64* %inputs) {{
start:
  %patches = load i64, i64* %table
  %calls.at = getelementptr i64, i64* %table, i64 1
  %calls = load i64, i64* %calls.at
  %mask.at = getelementptr i64, i64* %table, i64 2
  %mask = load i64, i64* %mask.at
  %first = getelementptr i64, i64* %table, i64 {_HEADER}
  br label %patching
patching:
  %patches.left = phi i64 [%patches, %start], [%patches.next, %patch]
  %place.at = phi i64* [%first, %start], [%place.next, %patch]
  %patched = icmp eq i64 %patches.left, 0
  br i1 %patched, label %calling, label %patch
patch:
  %place = load i64, i64* %place.at
  %index.at = getelementptr i64, i64* %place.at, i64 1
  %index = load i64, i64* %index.at
  %offset.at = getelementptr i64, i64* %place.at, i64 2
  %offset = load i64, i64* %offset.at
  %input.at = getelementptr i64, i64* %inputs, i64 %index
  %input = load i64, i64* %input.at, align 1
  %word = add i64 %input, %offset
  %target = inttoptr i64 %place to i64*
  store i64 %word, i64* %target
  %patches.next = sub i64 %patches.left, 1
  %place.next = getelementptr i64, i64* %place.at, i64 3
  br label %patching
calling:
  %calls.left = phi i64 [%calls, %patching], [%calls.next, %call]
  %w0.at = phi i64* [%place.at, %patching], [%w0.next, %call]
  %status = phi i32 [0, %patching], [%masked, %call]
  %called = icmp eq i64 %calls.left, 0
  %failed = icmp ne i32 %status, 0
  %over = or i1 %called, %failed
  br i1 %over, label %done, label %call
call:
  %w0 = load i64, i64* %w0.at
  {"".join(f"%w{i}.at = getelementptr i64, i64* %w0.at, i64 {i} %w{i} = load i64, i64* %w{i}.at " for i in range(1, 5))}
  %function = inttoptr i64 %w0 to i32 (i64, i64, i64, i64)*
  %answer = call i32 %function(i64 %w1, i64 %w2, i64 %w3, i64 %w4)
  %mask.low = trunc i64 %mask to i32
  %masked = and i32 %answer, %mask.low
  %calls.next = sub i64 %calls.left, 1
  %w0.next = getelementptr i64, i64* %w0.at, i64 {1 + _ARGUMENTS}
  br label %calling
done:
  ret i32 %status
}}
"""
Entry = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_char_p)


@functools.cache
def entry() -> Callable[[Any, bytes], int]:
    return Entry(native.functions("the stub", lambda: SOURCE, "interpret")[0])


class Input(NamedTuple):
    """A word that is known only at the call: one of its inputs, plus an offset."""

    number: int
    offset: int = 0


Word = int | Input
ZERO = Input(0)


def address_of(x: Tensor) -> Word:
    slot = x.owner
    return Input(1 + slot.index, x.pointer - slot.pointer) if type(slot) is Slot else x.pointer


class Table:
    """The stub's table for some steps. It is patched in place, so calls must take turns.

    The inputs are a zero, the addresses of the slots, the `further` words that the device gives, and the variables.
    """

    def __init__(self, steps: Sequence[Step], further: int = 0) -> None:
        slots = (x.owner.index for step in steps for x in step.tensors() if type(x.owner) is Slot)
        self.slots = 1 + max(slots, default=-1)
        self.further = [Input(1 + self.slots + at) for at in range(further)]
        self.variables: list[tuple[int, Callable[[Any], float]]] = []  # Each is a number's index, and its conversion.
        self._format = f"8x{self.slots + further}Q"
        self._patches: list[tuple[int, int, int]] = []
        self._calls: list[Word] = []
        self._kept: list[object] = [steps]

    def keep(self, *objects: object) -> None:
        self._kept += objects

    def patch(self, address: int, word: Word) -> None:
        """Puts the word there, now or at each call."""
        if isinstance(word, Input):
            self._patches.append((address, *word))
        else:
            ctypes.c_uint64.from_address(address).value = word

    def block(self, words: Sequence[Word]) -> int:
        """The address of new memory that holds these words."""
        block = (ctypes.c_uint64 * len(words))(*[0 if isinstance(x, Input) else x for x in words])
        start = ctypes.addressof(block)
        self._patches += [(start + 8 * at, *x) for at, x in enumerate(words) if isinstance(x, Input)]
        self._kept.append(block)
        return start

    def parameters(self, step: Step, workspaces: Mapping[str, Word]) -> list[Word]:
        """A kernel's pointers, and then its block of scalars."""
        values, scalars = step.values, step.launch.scalars
        words = [address_of(values[x]) if x in values else workspaces[x] for x in step.launch.parameters.arrays]
        block: list[Word] = list(memoryview(scalars.format.pack(*scalars.filled(values))).cast("Q"))
        for at, name, convert in scalars.numbers:
            if isinstance(values[name], Variable):
                block[at] = Input(1 + self.slots + len(self.further) + len(self.variables))
                self.variables.append((values[name].index, convert))
                self._format += scalars.codes[at]
        return words + block

    def call(self, function: int, *arguments: Word) -> None:
        self._calls += function, *arguments, *[0] * (_ARGUMENTS - len(arguments))

    def finish(self, has_statuses: bool, *extra: int) -> tuple[Any, Callable[..., bytes]]:
        """The table itself, and the function that packs the inputs after the zero. It keeps two `extra` words."""
        inputs = [(at, x) for at, x in enumerate(self._calls) if isinstance(x, Input)]
        count = len(self._patches) + len(inputs)
        table = (ctypes.c_uint64 * (_HEADER + 3 * count + len(self._calls)))()
        start = ctypes.addressof(table) + 8 * (_HEADER + 3 * count)
        patches = self._patches + [(start + 8 * at, *x) for at, x in inputs]
        header = [count, len(self._calls) // (1 + _ARGUMENTS), -has_statuses, *(extra or (0, 0))]
        calls = [0 if isinstance(x, Input) else x for x in self._calls]
        table[:] = [*header, *[word for patch in patches for word in patch], *calls]
        table.kept = self._kept  # type: ignore[attr-defined]
        return table, struct.Struct(self._format).pack
