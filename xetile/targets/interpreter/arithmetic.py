"""Executing an instruction that computes each lane from its sources: types, modifiers, flags and shadows."""

import functools
import itertools
import operator
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from xetile.targets.interpreter import floats
from xetile.targets.interpreter.assembly import Instruction
from xetile.targets.interpreter.errors import NotModelledError
from xetile.targets.interpreter.formulas import COMPARISONS, LOGICAL, Formula, formula_of
from xetile.targets.interpreter.operands import (
    BITS,
    FLOATS,
    Geometry,
    Guard,
    Immediate,
    Operand,
    both,
    flag_bits,
    general,
    operand,
    pass_on_blame,
    smeared,
    span,
)
from xetile.targets.interpreter.threads import ACCUMULATOR, CONTROL, PRODUCT, Array, Threads

Convert = Callable[[Array], Array]

_ROUNDED = {"mov", "add", "mul", "mad"}  # by the mode in cr0
_BITWISE = {"mov", "sel", "shl", "shr", "asr", "rol", "ror", *LOGICAL}  # so the shadows can be followed bit by bit
_CARRYING = {"addc", "subb", "mach"}
_ONE, _MINUS_ZERO = np.ones((1, 1)), -np.zeros((1, 1))
_AS_FUSED: dict[str, Formula] = {
    "mov": lambda a: a.astype(np.longdouble),
    "add": lambda a, b: floats.fused(a, b, _ONE),
    "mul": lambda a, b: floats.fused(_MINUS_ZERO, a, b),
    "mad": floats.fused,
}


def _working_type(opcode: str, kinds: set[str]) -> type[np.generic]:
    """One that holds the sources, and in which the result needs no second rounding that could matter."""
    if not kinds & FLOATS:
        return np.uint64 if "uq" in kinds else np.int64
    return np.float64 if "df" in kinds or opcode in ("mad", "math") else np.float32


def _reader(source: Operand, working: type[np.generic], is_logical: bool) -> Convert:
    def widened(x: Array) -> Array:
        return (floats.from_bf16(x) if source.kind == "bf" else x).astype(working, copy=False)

    def modified(x: Array) -> Array:
        x = np.abs(widened(x)) if "abs" in source.modifiers else widened(x)
        if source.modifiers[0] in "-~":
            return ~x if is_logical else -x
        return x

    return modified if source.modifiers else widened


def _writer(target: Operand, from_float: bool) -> Convert:
    dtype, saturates = target.dtype, "sat" in target.modifiers
    if target.kind in FLOATS:
        special: dict[str, Convert] = {"bf": floats.to_bf16, "tf32": floats.to_tf32}
        narrow = special.get(target.kind, lambda x: x.astype(dtype, copy=False))
        return (lambda x: narrow(np.clip(np.nan_to_num(x), 0, 1))) if saturates else narrow
    if from_float:
        return lambda x: floats.to_integer(x, dtype)
    if saturates:
        limits = np.iinfo(dtype)
        return lambda x: np.clip(x, limits.min, limits.max).astype(dtype)
    return lambda x: x.astype(dtype)


class Arithmetic:
    def __init__(self, instruction: Instruction, geometry: Geometry) -> None:
        count = instruction.count
        self._target, *sources = (operand(text, count, geometry) for text in instruction.operands)
        instruction, self._sources = self._spelt_out(instruction, sources, geometry)
        self._opcode, self._guard = instruction.opcode, Guard(instruction)
        if "AccWrEn" in instruction.options and self._opcode not in _CARRYING:
            raise NotModelledError(f"AccWrEn on {self._opcode} is not modelled")
        self._selects = self._opcode == "sel" and not instruction.condition
        kinds = [x.kind for x in (self._target, *self._sources)]
        self._formula: Formula = np.where if self._selects else formula_of(instruction, kinds)
        sets_flag = instruction.condition and self._opcode not in ("sel", "csel")
        self._flag = flag_bits(instruction.flag, instruction.first, count) if sets_flag else None
        self._test = COMPARISONS[instruction.condition] if sets_flag else operator.ne

        is_modified = any(x.modifiers for x in (self._target, *self._sources))
        is_move = (self._opcode == "mov" or self._selects) and not is_modified
        from_float, to_float = bool(FLOATS.intersection(kinds[1:])), kinds[0] in FLOATS
        self._is_copy = is_move and len(set(kinds)) == 1  # A NaN then keeps its bits.
        working = _working_type(self._opcode, set(kinds[1:]))
        self._readers = [_reader(x, working, self._opcode in LOGICAL) for x in self._sources]
        self._write = _writer(self._target, from_float)
        self._rounds = to_float and self._opcode in _ROUNDED and not self._is_copy
        self._is_long = self._opcode == "mad" and kinds[0] == "df"  # Its product does not fit the working type.
        self._is_bitwise = self._opcode in _BITWISE and not instruction.condition.startswith(("l", "g"))
        self._is_bitwise &= self._is_copy or not (from_float or to_float)

        self._second_target: Operand | None = None
        if self._opcode in _CARRYING:
            self._second_target = span("ud", ACCUMULATOR, count)
        elif self._opcode == "mul" and self._target.start == ACCUMULATOR and not to_float:
            self._second_target = span("q", PRODUCT, count)
        elif self._opcode == "mullh":  # The high words go to the registers after those of the low ones.
            self._second_target = general("ud", self._target.start + max(4 * count, geometry[0]), count, geometry)

    def _spelt_out(
        self, instruction: Instruction, sources: list[Operand], geometry: Geometry
    ) -> tuple[Instruction, list[Operand]]:
        """With the sources that it really depends on."""
        if instruction.opcode == "cmp" and sources[0] is sources[1] and sources[0].kind not in FLOATS:
            return instruction, [Immediate("0:w", 1)] * 2  # This sets flags, whatever the register holds.
        if instruction.opcode == "mac":
            return replace(instruction, mnemonic="mad"), [
                span(self._target.kind, ACCUMULATOR, instruction.count),
                *sources,
            ]
        if instruction.opcode not in ("mach", "macl"):
            return instruction, sources
        # The GPUs with registers of 32 bytes have no `macl`. Their `mach` acts as one unless it has AccWrEn.
        if geometry.register_bytes == 32 and "AccWrEn" not in instruction.options:
            instruction = replace(instruction, mnemonic="macl")
        return instruction, [*sources, span("q", PRODUCT, instruction.count)]

    def _evaluate(self, t: Threads, raw: list[Array], holds: Array | None) -> tuple[Array, Array]:
        """The result in the working type, and in the target's."""
        values = raw if self._is_copy else [read(x) for read, x in zip(self._readers, raw, strict=True)]
        modes = floats.rounding_modes(t) if self._rounds else None
        if modes is not None and not modes.any():
            modes = None
        if self._selects:
            wide = values[0] if holds is None else self._formula(holds, *values)
        elif modes is None and not self._is_long:
            wide = self._formula(*values)
        elif self._target.kind in ("bf", "tf32"):
            raise NotModelledError(f"directed rounding to {self._target.kind} is not modelled")
        else:
            wide = floats.narrowed(_AS_FUSED[self._opcode](*values), self._target.dtype, modes)
        if self._opcode == "cmp":
            return wide, smeared(wide, self._target.dtype.itemsize).view(self._target.dtype)
        return wide, wide if self._is_copy else self._write(wide >> 32 if self._opcode == "mach" else wide)

    def _shadow(self, t: Threads, raw: list[Array], shadows: list[Array | None], holds: Array | None) -> Array:
        size = self._target.dtype.itemsize
        if not self._is_bitwise:
            return smeared(functools.reduce(operator.or_, (x != 0 for x in shadows if x is not None)), size)
        # A bit of the result is in doubt if it differs between the extremes of the sources' unwritten bits.
        extremes = [
            [x] if shadow is None else [(x.view(shadow.dtype) & ~shadow | fill).view(x.dtype) for fill in (0, shadow)]
            for x, shadow in zip(raw, shadows, strict=True)
        ]
        first, *others = (self._evaluate(t, list(x), holds)[1].view(BITS[size]) for x in itertools.product(*extremes))
        doubts: Array = functools.reduce(operator.or_, (x ^ first for x in others))
        return doubts

    def __call__(self, t: Threads) -> None:
        guard, target = self._guard, self._target
        mask, holds, unknown = guard.mask(t), guard.holds(t), guard.unknown(t)
        raw = [x.get(t) for x in self._sources]
        shadows = [x.shadow(t) for x in self._sources]
        wide, result = self._evaluate(t, raw, holds)
        blamed = [x for x, shadow in zip(self._sources, shadows, strict=True) if shadow is not None]
        shadow = self._shadow(t, raw, shadows, holds) if blamed else None
        if unknown is not None:
            doubt = smeared(unknown, target.dtype.itemsize)
            shadow = doubt if shadow is None else shadow | doubt
            holds = unknown | holds
        if not self._selects:
            mask = both(mask, holds)
        if self._flag is not None:
            truth = wide if self._opcode == "cmp" else self._test(result, 0)
            self._put(t, self._flag, truth.view(np.uint8), mask, shadow, blamed)
        if self._second_target is not None:
            second = wide >> 32 & 1 if self._opcode in ("addc", "subb") else wide >> 32 * (self._opcode == "mullh")
            self._put(t, self._second_target, second.astype(self._second_target.dtype), mask, shadow, blamed)
        if shadow is not None:
            pass_on_blame(t, blamed, target)
        target.put(t, result, mask, shadow)
        if target.start == CONTROL:
            t.review_float_mode()

    def _put(
        self, t: Threads, other: Operand, values: Array, mask: Array | None, shadow: Array | None, blamed: list[Operand]
    ) -> None:
        """A second result, which is in doubt wherever any bit of the first is."""
        if shadow is not None:
            pass_on_blame(t, blamed, other)
            shadow = smeared(shadow != 0, other.dtype.itemsize)
        other.put(t, values, mask, shadow)
