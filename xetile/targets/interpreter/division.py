"""The macros of IEEE division and square root: a first guess, and multiply-adds whose exponents cannot overflow.

An operand such as `r33.mme2` is the register's value times a power of two, which the hardware keeps in `mme2`.
"""

import functools
import operator
import re

import numpy as np

from xetile.targets.interpreter import floats
from xetile.targets.interpreter.assembly import Instruction
from xetile.targets.interpreter.errors import NotModelledError
from xetile.targets.interpreter.operands import (
    Geometry,
    Guard,
    Operand,
    flag_bits,
    operand,
    pass_on_blame,
    smeared,
    span,
)
from xetile.targets.interpreter.threads import EXPONENTS, LANES, Array, Threads

MACROS = "math.invm", "math.rsqtm", "madm"
_OPERAND = re.compile(r"(-?)(\(abs\))?((?:r|acc)\d+)\.(?:nomme|mme([0-7]))(?:<1;1,0>|<(\d+);\5,1>)?:(d?f)")


class _Extended:
    def __init__(self, text: str, count: int, geometry: Geometry) -> None:
        found = _OPERAND.fullmatch(text)
        if found is None:
            raise NotModelledError(f"the operand {text} is not modelled")
        self._is_negated, self._is_absolute = bool(found[1]), bool(found[2])
        self.register = operand(f"{found[3]}.0<1>:{found[6]}", count, geometry)
        self.exponent = span("d", EXPONENTS + 4 * LANES * int(found[4]), count) if found[4] else None

    def get(self, t: Threads) -> Array:
        x = self.register.get(t).astype(np.longdouble)
        x = x if self.exponent is None else np.ldexp(x, self.exponent.get(t))
        x = np.abs(x) if self._is_absolute else x
        return -x if self._is_negated else x


class Macro:
    def __init__(self, instruction: Instruction, geometry: Geometry) -> None:
        self._mnemonic, self._guard = instruction.mnemonic, Guard(instruction)
        self._target, *self._sources = (_Extended(x, instruction.count, geometry) for x in instruction.operands)
        self._flag = flag_bits(instruction.flag, instruction.first, instruction.count) if instruction.flag else None

    def _compute(self, values: list[Array]) -> tuple[Array, Array]:
        """With the lanes that are finished early, whose result is then the macro's own: NaN, an infinity or zero."""
        if self._mnemonic == "madm":
            return floats.fused(*values), np.zeros((1, 1), bool)
        if self._mnemonic == "math.invm":
            answer, guess = values[0] / values[1], 1 / values[1]
        else:
            answer = np.sqrt(values[0])
            guess = 1 / answer
        is_finished = ~np.isfinite(answer) | (answer == 0)
        return np.where(is_finished, answer, guess), is_finished

    def __call__(self, t: Threads) -> None:
        mask, register = self._guard.mask(t), self._target.register
        holds, unknown = self._guard.holds(t), self._guard.unknown(t)
        result, is_finished = self._compute([x.get(t) for x in self._sources])
        read = [x.register for x in self._sources]
        doubts = [x != 0 for x in (unknown, *(source.shadow(t) for source in read)) if x is not None]
        doubt = functools.reduce(operator.or_, doubts) if doubts else None
        if holds is not None:
            holds = holds if unknown is None else holds | unknown
            mask = holds if mask is None else mask & holds
        if self._target.exponent is not None:
            result, exponent = np.frexp(result)
            self._target.exponent.put(t, exponent, mask)
        results: list[tuple[Operand, Array]] = [
            (register, floats.narrowed(result, register.dtype, floats.rounding_modes(t)))
        ]
        results += [(self._flag, is_finished.view(np.uint8))] if self._flag else []
        for target, values in results:
            if doubt is not None:
                pass_on_blame(t, read, target)
            target.put(t, values, mask, None if doubt is None else smeared(doubt, target.dtype.itemsize))
