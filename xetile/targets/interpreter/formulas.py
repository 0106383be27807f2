"""What each arithmetic instruction computes. Integers arrive as int64, or as uint64 if a source has that type."""

import functools
import operator
from collections.abc import Callable

import numpy as np

from xetile.targets.interpreter.assembly import Instruction
from xetile.targets.interpreter.errors import NotModelledError
from xetile.targets.interpreter.operands import TYPES
from xetile.targets.interpreter.threads import Array

Formula = Callable[..., Array]

COMPARISONS: dict[str, Formula] = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
LOGICAL = {"and", "or", "xor", "not", "bfn"}  # their sources' minus sign is a complement
_WORD = 0xFFFFFFFF


def _bit_length(x: Array) -> Array:
    return np.frexp((x & _WORD).astype(np.float64))[1].astype(x.dtype)


def _reversed_bits(x: Array) -> Array:
    return functools.reduce(operator.or_, ((x >> bit & 1) << 31 - bit for bit in range(32)))


def _first_high_bit(x: Array) -> Array:
    """Of a negative number, the first that is clear."""
    length = _bit_length(np.where(x < 0, ~x, x))
    return np.where(length == 0, -1, 32 - length)


_PLAIN: dict[str, Formula] = {
    "mov": lambda a: a,
    "add": operator.add,
    "addc": operator.add,
    "subb": operator.sub,
    "add3": lambda a, b, c: a + b + c,
    "mul": operator.mul,
    "mullh": operator.mul,
    "mad": lambda c, a, b: c + a * b,
    "avg": lambda a, b: (a + b + 1) >> 1,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "cbit": lambda a: np.bitwise_count(a & _WORD).astype(np.int64),
    "lzd": lambda a: 32 - _bit_length(a),
    "fbl": lambda a: _bit_length(a & -a) - 1,
    "fbh": _first_high_bit,
    "bfrev": _reversed_bits,
    "frc": lambda a: a - np.floor(a),
    "rndd": np.floor,
    "rndu": np.ceil,
    "rndz": np.trunc,
    "rnde": np.rint,
    # The hardware's functions are approximations, whose errors Intel does not publish. These are exact.
    "math.inv": np.reciprocal,
    "math.exp": np.exp2,
    "math.log": np.log2,
    "math.sqt": np.sqrt,
    "math.rsqt": lambda a: 1 / np.sqrt(a),
    "math.sin": np.sin,
    "math.cos": np.cos,
    "math.tanh": np.tanh,
    # These two finish a product, of which a `mul` has left `a` times the low 16 bits of `b` in the accumulator.
    "mach": lambda a, b, begun: begun + (a * (b >> 16) << 16),
    "macl": lambda a, b, begun: begun + (a * (b >> 16) << 16),
}


def _extreme(is_minimum: bool) -> Formula:
    """A number wins against NaN, and -0 is less than +0."""

    def formula(a: Array, b: Array) -> Array:
        if a.dtype.kind != "f":
            return np.minimum(a, b) if is_minimum else np.maximum(a, b)
        beats = a < b if is_minimum else a > b
        return np.where(beats | np.isnan(b) | ((a == b) & (np.signbit(a) == is_minimum)), a, b)

    return formula


def _shift(opcode: str, kinds: list[str]) -> Formula:
    """`kinds` are those of the result and of the sources."""
    width = 8 * TYPES[kinds[1]].itemsize
    most = 63 if width == 64 or TYPES[kinds[0]].itemsize == 8 else 31

    def unsigned(a: Array) -> Array:
        return a.view(np.uint64) & np.uint64(2**width - 1)

    def rotated(a: Array, left: Array) -> Array:
        left = left.view(np.uint64) % width
        return (unsigned(a) << left | unsigned(a) >> (width - left) % width).view(a.dtype)

    formulas: dict[str, Formula] = {
        "shl": lambda a, b: a << (b & most),
        "shr": lambda a, b: (unsigned(a) >> (b & most).view(np.uint64)).view(a.dtype),
        "asr": lambda a, b: (a.view(np.int64) << 64 - width >> 64 - width) >> (b & most).view(np.int64),
        "rol": rotated,
        "ror": lambda a, b: rotated(a, -b),
    }
    return formulas[opcode]


def _truth_table(table: int) -> Formula:
    """Bit `a + 2 b + 4 c` of the table is the result."""

    def formula(a: Array, b: Array, c: Array) -> Array:
        halves = [(0, ~a, a, ~(a & 0))[table >> 2 * quarter & 3] for quarter in range(4)]
        result: Array = ~c & (~b & halves[0] | b & halves[1]) | c & (~b & halves[2] | b & halves[3])
        return result

    return formula


def _dot_of_bytes(kinds: list[str]) -> Formula:
    def byte(word: Array, place: int, kind: str) -> Array:
        return (word >> 8 * place).astype(np.uint8 if kind == "ud" else np.int8).astype(np.int64)

    return lambda c, a, b: c + sum(byte(a, place, kinds[2]) * byte(b, place, kinds[3]) for place in range(4))


def formula_of(instruction: Instruction, kinds: list[str]) -> Formula:
    """That of a `sel` with a predicate is left to the caller."""
    opcode, condition = instruction.opcode, instruction.condition
    if instruction.mnemonic in _PLAIN:
        return _PLAIN[instruction.mnemonic]
    if opcode in ("shl", "shr", "asr", "rol", "ror"):
        return _shift(opcode, kinds)
    if opcode == "cmp" and condition in COMPARISONS:
        return COMPARISONS[condition]
    if opcode == "sel" and condition in ("lt", "le", "gt", "ge"):
        return _extreme(condition[0] == "l")
    if opcode == "csel" and condition in COMPARISONS:
        return lambda a, b, c: np.where(COMPARISONS[condition](c, 0), a, b)
    if opcode == "bfn":
        return _truth_table(int(instruction.mnemonic.partition(".")[2], 0))
    if opcode == "dp4a":
        return _dot_of_bytes(kinds)
    raise NotModelledError(f"the instruction {instruction.mnemonic} is not modelled")
