"""The matrix engine's instruction, D = C + A B. A is row-major, and each lane holds a column of B in eight words."""

import numpy as np

from xetile.targets.interpreter import floats
from xetile.targets.interpreter.assembly import Instruction
from xetile.targets.interpreter.errors import NotModelledError
from xetile.targets.interpreter.operands import FLOATS, TYPES, Geometry, Region, general, pass_on_blame, smeared
from xetile.targets.interpreter.threads import Array, Threads

_DEPTH = 8  # words
_FACTORS = {"bf", "hf", "tf32", "b", "ub"}


def is_dummy(instruction: Instruction, following: Instruction) -> bool:
    """For Arc A, the compiler may start a chain with a dpas that only flushes a buffer, and whose result is lost.

    See `createADummyDpasRSWAInst` in its sources. The next one has the same target, and reads what that held before.
    """
    _, sums, right, left = (text.split(":")[0] for text in instruction.operands)
    is_chained = "Atomic" in instruction.options and following.operands[:1] == instruction.operands[:1]
    return is_chained and sums == "null" and left == f"{right}.0" and following.opcode == "dpas"


def _numbers(region: Region, t: Threads) -> Array:
    """float32 holds a sum of 32 products of bytes exactly."""
    x = region.get(t)
    if region.kind == "tf32":
        return (x.view(np.uint32) & 0xFFFFE000).view(np.float32)
    return floats.from_bf16(x) if region.kind == "bf" else x.astype(np.float32, copy=False)


def float_sums(left: Array, right: Array, sums: Array | np.float32) -> Array:
    """Nobody has published how the hardware rounds them."""
    total: Array = left @ right + sums
    return total


class Dpas:
    def __init__(self, instruction: Instruction, geometry: Geometry) -> None:
        depth, self._rows = map(int, instruction.mnemonic.partition(".")[2].split("x"))
        self._columns = instruction.count
        target, sums, right, left = instruction.operands
        kinds = {text.rpartition(":")[2] for text in (right, left)}
        if depth != _DEPTH or instruction.predicate or not kinds <= _FACTORS or 4 * self._columns != geometry[0]:
            raise NotModelledError("this form of dpas is not modelled")
        self._per_word = 4 // TYPES[kinds.pop()].itemsize

        def matrix(text: str, count: int) -> Region:
            name, kind = text.split(":")
            start = geometry.start(name) + int(name.partition(".")[2] or 0) * TYPES[kind].itemsize
            return general(kind, start, count, geometry)

        self._target = matrix(target, self._rows * self._columns)
        self._sums = None if sums.startswith("null") else matrix(sums, self._rows * self._columns)
        self._right = matrix(right, _DEPTH * self._columns * self._per_word)
        self._left = matrix(left, self._rows * _DEPTH * self._per_word)
        self._ignores_mask, self._first = instruction.ignores_mask, instruction.first

    def _as_right(self, x: Array) -> Array:
        words = x.reshape(-1, _DEPTH, self._columns, self._per_word)
        return words.transpose(0, 1, 3, 2).reshape(len(x), -1, self._columns)

    def _shadow(self, t: Threads) -> Array | None:
        sums, left, right = (None if x is None else x.shadow(t) for x in (self._sums, self._left, self._right))
        if sums is None and left is None and right is None:
            return None
        doubt = np.zeros((len(t.ids), self._rows, self._columns), bool)
        if sums is not None:
            doubt |= sums.reshape(doubt.shape) != 0
        if left is not None:
            doubt |= left.reshape(len(doubt), self._rows, -1).any(axis=2, keepdims=True)
        if right is not None:
            doubt |= self._as_right(right).any(axis=1, keepdims=True)
        pass_on_blame(t, filter(None, (self._sums, self._left, self._right)), self._target)
        return smeared(doubt.reshape(len(doubt), -1), self._target.dtype.itemsize)

    def __call__(self, t: Threads) -> None:
        count, target = len(t.ids), self._target
        left = _numbers(self._left, t).reshape(count, self._rows, -1)
        right = self._as_right(_numbers(self._right, t))
        if target.kind in FLOATS:
            sums = np.float32(0) if self._sums is None else _numbers(self._sums, t).reshape(count, self._rows, -1)
            total = float_sums(left, right, sums).reshape(count, -1)
        else:
            total = (left @ right).reshape(count, -1).astype(target.dtype)
            total += 0 if self._sums is None else self._sums.get(t).view(target.dtype)
        result = floats.to_bf16(total) if target.kind == "bf" else total.astype(target.dtype, copy=False)
        mask = None if self._ignores_mask else t.enabled(self._first, self._columns)
        target.put(t, result, None if mask is None else np.tile(mask, self._rows), self._shadow(t))
