"""An instruction's operands and its predicate: where their values and their shadows lie."""

import functools
import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from xetile.targets.interpreter import threads
from xetile.targets.interpreter.assembly import Instruction
from xetile.targets.interpreter.errors import KernelFaultError, NotModelledError
from xetile.targets.interpreter.threads import ADDRESS, FLAGS, GENERAL, Array, Threads

TYPES = {
    kind: np.dtype(code)
    for kind, code in {
        "b": "i1", "ub": "u1", "w": "i2", "uw": "u2", "d": "i4", "ud": "u4", "q": "i8", "uq": "u8",
        "hf": "f2", "f": "f4", "df": "f8", "bf": "u2", "tf32": "f4",
    }.items()
}  # fmt: skip
FLOATS = {"hf", "f", "df", "bf", "tf32"}
UNSIGNED = {1: "ub", 2: "uw", 4: "ud", 8: "uq"}
BITS = {size: TYPES[kind] for size, kind in UNSIGNED.items()}

_FILES = {
    "r": GENERAL, "acc": threads.ACCUMULATOR, "a": ADDRESS, "cr": threads.CONTROL, "sr": threads.STATE,
    "s": threads.SCALAR, "msg": threads.MESSAGE,
}  # fmt: skip
_REGISTER = re.compile(
    r"(?P<modifiers>(?:\(sat\))?[-~]?(?:\(abs\))?)"
    r"(?:r\[a0\.(?P<pointer>\d+)(?:,(?P<shift>-?\w+))?\]|(?P<file>[a-z]+?)(?P<number>\d*)(?:\.(?P<element>\d+))?)"
    r"(?:<(?P<region>.*)>)?:(?P<kind>\w+)"
)
_PREDICATE = re.compile(r"(~?)(f\d\.\d)(?:\.(any|all)(?:(\d+)h)?)?")


class Geometry(NamedTuple):
    """Of a kernel's general registers."""

    register_bytes: int
    registers: int

    def start(self, name: str) -> int:
        """Of a whole register, as a send or a dpas names it."""
        found = re.match(r"r(\d+)\b", name)
        if found is None:
            raise NotModelledError(f"the operand {name} is not modelled")
        return GENERAL + int(found[1]) * self.register_bytes


class Operand:
    """Values have a row for each running thread, and a column for each lane; one row or column stands for all.

    This class itself is the null register.
    """

    start = -1

    def __init__(self, kind: str) -> None:
        self.kind, self.dtype = kind, TYPES[kind]
        self.modifiers = ""

    def get(self, t: Threads) -> Array:
        raise NotModelledError("reading the null register is not modelled")

    def shadow(self, t: Threads) -> Array | None:
        """None if something wrote all of its bits."""
        return None

    def put(self, t: Threads, values: Array, mask: Array | None, shadow: Array | None = None) -> None:
        """`values` have the operand's own type."""


class Immediate(Operand):
    def __init__(self, text: str, count: int) -> None:
        value, kind = text.rsplit(":", 1)
        super().__init__("w" if kind in ("v", "uv") else kind)
        if kind in ("v", "uv"):
            nibbles = int(value, 0) >> np.arange(count) % 8 * 4 & 15
            self._values: Array = (nibbles - (nibbles >> 3 << 4) * (kind == "v")).astype(self.dtype)[None]
            return
        if nan := re.fullmatch(r"(-?)([qs])nan\((\w+)\)", value):
            limits = np.finfo(self.dtype)
            head = (bool(nan[1]) << limits.nexp | (1 << limits.nexp) - 1) << 1 | (nan[2] == "q")
            value = hex(head << limits.nmant - 1 | int(nan[3], 0))
        if kind in FLOATS and "0x" not in value:
            if kind == "bf":
                raise NotModelledError("a decimal bfloat16 constant is not modelled")
            self._values = np.full((1, 1), float(value), self.dtype)
        else:
            size = self.dtype.itemsize
            self._values = np.full((1, 1), int(value, 0) % 256**size, BITS[size]).view(self.dtype)

    def get(self, t: Threads) -> Array:
        return self._values


def _assign(array: Array, t: Threads, columns: slice, values: Array | int, mask: Array | None) -> None:
    array[t.rows, columns] = values if mask is None else np.where(mask, values, array[t.rows, columns])


class Region(Operand):
    """Elements at fixed places in the registers, counted from byte `start`."""

    def __init__(self, kind: str, start: int, places: Iterable[int]) -> None:
        super().__init__(kind)
        places = list(places)
        self._size = self.dtype.itemsize
        self.start, self.stop = start, start + (max(places) + 1) * self._size
        stride = places[1] if max(places) else 1
        is_regular = not max(places) or places == [stride * lane for lane in range(len(places))]
        self._columns = slice(self.start // self._size, self.stop // self._size, stride if is_regular else 1)
        self._order = None if is_regular else np.array(places)

    def _take(self, array: Array, t: Threads) -> Array:
        values: Array = array[t.rows, self._columns]
        return values if self._order is None else values[:, self._order]

    def get(self, t: Threads) -> Array:
        return self._take(t.typed[self.dtype], t)

    def shadow(self, t: Threads) -> Array | None:
        if t.doubtful.find(1, self.start, self.stop) < 0:
            return None
        shadow = self._take(t.shadows[self._size], t)
        return shadow if np.count_nonzero(shadow) else None

    def put(self, t: Threads, values: Array, mask: Array | None, shadow: Array | None = None) -> None:
        _assign(t.typed[self.dtype], t, self._columns, values, mask)
        if shadow is not None or t.doubtful.find(1, self.start, self.stop) >= 0:
            _assign(t.shadows[self._size], t, self._columns, 0 if shadow is None else shadow, mask)
            t.review(self.start, self.stop)


@functools.cache
def span(kind: str, start: int, count: int) -> Region:
    return Region(kind, start, range(count))


def general(kind: str, start: int, count: int, geometry: Geometry) -> Region:
    """A `span` that must lie in the general registers."""
    return _checked(span(kind, start, count), geometry)


def _checked(region: Region, geometry: Geometry) -> Region:
    if region.stop > GENERAL + geometry.registers * geometry.register_bytes:
        raise KernelFaultError(f"an operand reaches beyond the kernel's {geometry.registers} registers")
    return region


def flag_bits(name: str, first: int, count: int) -> Region:
    """A byte, 0 or 1, for each lane."""
    return span("ub", FLAGS + int(name[1]) * 32 + int(name[3]) * 16 + first, count)


class _FlagWord(Operand):
    """A flag register that is used as a number."""

    def __init__(self, kind: str, name: str) -> None:
        super().__init__(kind)
        self._bits = flag_bits(name, 0, 8 * self.dtype.itemsize)
        self.start = self._bits.start

    def _packed(self, bits: Array) -> Array:
        return np.packbits(bits, axis=1, bitorder="little").view(BITS[self.dtype.itemsize])

    def get(self, t: Threads) -> Array:
        return self._packed(self._bits.get(t)).view(self.dtype)

    def shadow(self, t: Threads) -> Array | None:
        shadow = self._bits.shadow(t)
        return None if shadow is None else self._packed(shadow)

    def put(self, t: Threads, values: Array, mask: Array | None, shadow: Array | None = None) -> None:
        def unpacked(words: Array) -> Array:
            return np.unpackbits(np.ascontiguousarray(words).view(np.uint8), axis=1, bitorder="little")

        self._bits.put(t, unpacked(values), mask, None if shadow is None else unpacked(shadow))


class _Indirect(Operand):
    """Elements at the addresses that a0 holds. A lane with a bad address reads what nothing wrote."""

    def __init__(self, kind: str, pointers: Region, offsets: Array) -> None:
        super().__init__(kind)
        self._pointers, self._offsets = pointers, offsets

    def _locate(self, t: Threads) -> tuple[Array, Array]:
        """Each lane's column, and whether that is no element of a register."""
        size, addresses = self.dtype.itemsize, self._pointers.get(t) + self._offsets + GENERAL
        bad = (addresses < GENERAL) | (addresses >= t.file.shape[1]) | (addresses & size - 1 != 0)
        shadow = self._pointers.shadow(t)
        if shadow is not None:
            bad |= shadow != 0
        return np.where(bad, 0, addresses // size), bad

    def get(self, t: Threads) -> Array:
        values: Array = t.typed[self.dtype][t.ids[:, None], self._locate(t)[0]]
        return values

    def shadow(self, t: Threads) -> Array | None:
        columns, bad = self._locate(t)
        shadow: Array = t.shadows[self.dtype.itemsize][t.ids[:, None], columns]
        shadow |= smeared(bad, self.dtype.itemsize)
        return shadow if np.count_nonzero(shadow) else None

    def put(self, t: Threads, values: Array, mask: Array | None, shadow: Array | None = None) -> None:
        size, (columns, bad) = self.dtype.itemsize, self._locate(t)
        rows, lanes = np.nonzero(np.broadcast_to(True if mask is None else mask, columns.shape))
        if bad[rows, lanes].any():
            raise KernelFaultError("it writes through an address that is not a register's, or that nothing wrote")
        places = t.ids[rows], columns[rows, lanes]
        t.typed[self.dtype][places] = np.broadcast_to(values, columns.shape)[rows, lanes]
        t.shadows[size][places] = 0 if shadow is None else np.broadcast_to(shadow, columns.shape)[rows, lanes]
        if len(rows):
            t.review(int(places[1].min()) * size, (int(places[1].max()) + 1) * size)


def smeared(truths: Array, size: int) -> Array:
    """All bits of an element of `size` bytes, where `truths` holds."""
    return -truths.astype(BITS[size])


def _strides(region: str, count: int) -> tuple[int, int, int]:
    """The step between rows, the width of a row and the step within it. Instructions of three sources give no width."""
    numbers = [int(x) for x in re.findall(r"\d+", region)]
    if len(numbers) == 3:
        return numbers[0], numbers[1], numbers[2]
    if len(numbers) == 1:
        return numbers[0], 1, 0
    if "," in region:
        return 0, numbers[0], numbers[1]
    vertical, horizontal = numbers
    if not vertical:
        return 0, count, horizontal
    return vertical, vertical // horizontal if horizontal else 1, horizontal


@functools.lru_cache(1 << 16)
def operand(text: str, count: int, geometry: Geometry) -> Operand:
    if text.rpartition(":")[2] not in (*TYPES, "v", "uv"):
        raise NotModelledError(f"the type of {text} is not modelled")
    if re.match(r"-?(\d|inf|[qs]nan)", text):
        return Immediate(text, count)
    found = _REGISTER.fullmatch(text)
    if found is None:
        raise NotModelledError(f"the operand {text} is not modelled")
    kind, file, region = found["kind"], found["file"], found["region"] or "1"
    size, element = TYPES[kind].itemsize, int(found["element"] or 0)
    vertical, width, horizontal = _strides(region, count)
    places = [lane // width * vertical + lane % width * horizontal for lane in range(count)]
    result: Operand
    if found["pointer"]:
        has_many = "," in region and ";" not in region  # Each row then has an address of its own.
        rows = [lane // width * has_many for lane in range(count)]
        pointers = Region("uw", ADDRESS + 2 * int(found["pointer"]), rows)
        result = _Indirect(kind, pointers, np.array(places) * size + int(found["shift"] or "0", 0))
    elif file == "null":
        result = Operand(kind)
    elif file == "f" and not max(places):
        result = _FlagWord(kind, f"f{found['number']}.{element}")
    elif file in ("r", "acc") or (file in _FILES and found["number"] == "0"):
        start = _FILES[file] + int(found["number"]) * geometry.register_bytes + element * size
        result = _checked(Region(kind, start, places), geometry)
    else:
        raise NotModelledError(f"the operand {text} is not modelled")
    result.modifiers = found["modifiers"]
    return result


class UnwrittenError(KernelFaultError):
    def __init__(self, t: Threads, source: Operand, use: str) -> None:
        super().__init__(f"{use} comes from a register, or from memory, that nothing wrote")
        self.first_reader = t.first_readers.get(source.start)


def require_written(t: Threads, source: Operand, mask: Array | None, use: str) -> None:
    shadow = source.shadow(t)
    if shadow is not None and (mask is None or (mask & (shadow != 0)).any()):
        raise UnwrittenError(t, source, use)


def pass_on_blame(t: Threads, sources: Iterable[Operand], target: Operand) -> None:
    """Notes which instruction first read the unwritten bits that go from `sources` to `target`."""
    earlier = (t.first_readers[x.start] for x in sources if x.start in t.first_readers)
    t.first_readers[target.start] = next(earlier, t.pc)


def both(first: Array | None, second: Array | None) -> Array | None:
    return second if first is None else first if second is None else first & second


class Guard:
    """Which lanes of an instruction run: those of the execution mask whose predicate holds."""

    def __init__(self, instruction: Instruction) -> None:
        self._ignores_mask, self._first, self._count = instruction.ignores_mask, instruction.first, instruction.count
        self.flag: Region | None = None
        if instruction.predicate:
            found = _PREDICATE.fullmatch(instruction.predicate)
            if found is None or int(found[4] or self._count) < self._count:
                raise NotModelledError(f"the predicate {instruction.predicate} is not modelled")
            self._is_inverted, self._reduction = bool(found[1]), found[3]
            width = int(found[4] or self._count)
            self.flag = flag_bits(found[2], self._first // width * width if found[4] else self._first, width)

    def mask(self, t: Threads) -> Array | None:
        return None if self._ignores_mask else t.enabled(self._first, self._count)

    def holds(self, t: Threads) -> Array | None:
        if self.flag is None:
            return None
        bits = self.flag.get(t).astype(bool)
        if self._reduction:
            bits = (np.any if self._reduction == "any" else np.all)(bits, axis=1, keepdims=True)
        return ~bits if self._is_inverted else bits

    def unknown(self, t: Threads) -> Array | None:
        """The lanes whose predicate nothing wrote."""
        if self.flag is None or (shadow := self.flag.shadow(t)) is None:
            return None
        unknown: Array = shadow != 0
        if self._reduction:
            deciding = ~unknown & (self.flag.get(t) == (self._reduction == "any"))
            unknown = unknown.any(axis=1, keepdims=True) & ~deciding.any(axis=1, keepdims=True)
        return unknown

    def lanes(self, t: Threads, use: str) -> Array | None:
        """For an instruction that cannot leave its doubts in a shadow."""
        mask, unknown = self.mask(t), self.unknown(t)
        if self.flag is not None and unknown is not None and (unknown if mask is None else unknown & mask).any():
            raise UnwrittenError(t, self.flag, use)
        return both(mask, self.holds(t))
