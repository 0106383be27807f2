"""XeTLA's tensor descriptor in a kernel. Its setters work in place, so its words are variables in private memory.

What is known of a word is what holds of every value that the kernel gives it. Where that shows the rules to be met, an
access is one block message. Elsewhere the kernel tests them at each access.
"""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

from xetile.base import dtypes
from xetile.base.checks import element_size
from xetile.compiler.context import emitter
from xetile.compiler.descriptors import Descriptor, Pointer
from xetile.compiler.facts import NATURAL, Facts
from xetile.compiler.operations import where
from xetile.compiler.staging import function
from xetile.compiler.values import Scalar, Shape, Tile, as_index, as_tile, facts_of, scalar
from xetile.hardware.array_descriptors import verdicts
from xetile.hardware.limits import broken_block_rule
from xetile.hardware.tdescriptor import BLOCK, HEIGHT, PITCH, WIDTH, LiveDescriptor, X, Y
from xetile.tile import memory
from xetile.tile.reports import check

_WORDS = WIDTH, HEIGHT, PITCH, X, Y


def _type_of(dtype: dtypes.DType) -> Any:
    """LLVM's, with no import of llvmlite, which a process with cached kernels never needs."""
    return scalar(0, dtype).register.type


class Live(LiveDescriptor):
    def __init__(self, base: Pointer, words: dict[int, Any], vouched: bool = False, whole_words: bool = False) -> None:
        """A `vouched` surface is known to meet the rules."""
        emit = emitter()
        self._number = emit.live_descriptors = emit.live_descriptors + 1
        self._base, self._block, self._regions = base, words[BLOCK], emit.regions
        self._vouched, self._whole_words = vouched, whole_words
        self._slots = {word: emit.code.private(_type_of(dtypes.int32), 1) for word in _WORDS}
        emit.code.store(base.register, slot := emit.code.private(base.register.type, 1))
        self._address = slot
        for word in _WORDS:
            self._set(word, words[word])

    @classmethod
    def blank(cls, element: Any, base: Any) -> Self:
        if not isinstance(base, Pointer):
            base = Pointer.at_address(as_index(base, "base"), element)
        elif element_size(element) != base.dtype.itemsize:
            raise ValueError(f"element is {element!r}, but base points to {base.dtype}; use it, or base.view(type)")
        return cls(base, dict.fromkeys((*_WORDS, BLOCK), 0))

    @classmethod
    def of_matrix(cls, matrix: Any, block: int) -> Self:
        plain = type(matrix) is Descriptor and matrix.row_major and not matrix.base.is_local
        if not plain or matrix.batch or matrix.rows is None or matrix.cols is None or matrix.dtype == dtypes.bool_:
            raise ValueError(f"array is {matrix!r}; pass a row-major matrix of numbers in global memory")
        size = matrix.dtype.itemsize
        words = (
            matrix.cols * size - 1,
            matrix.rows - 1,
            matrix.row_stride * size - 1,
            matrix.col_offset,
            matrix.row_offset,
        )
        vouched = matrix.blocks and emitter().target.block_2d and not matrix.may_be_empty
        return cls(matrix.base, dict(zip(_WORDS, words, strict=True)) | {BLOCK: block}, vouched, matrix.whole_words)

    def __repr__(self) -> str:
        return f"<a TDescriptor of {self.dtype}, for blocks of {self.shape}>"

    def __copy__(self) -> "Live":
        words = {word: self.read(word) for word in (*_WORDS, BLOCK)}
        return Live(self._pointer(), words, self._is_vouched, self._whole_words)

    @property
    def dtype(self) -> dtypes.DType:
        return self._base.dtype

    @property
    def shape(self) -> Shape:
        """Of the tile that it moves."""
        width, height, count = ((self._block >> shift & 0xFF) + 1 for shift in (0, 8, 16))
        return height, width * count

    @property
    def _is_vouched(self) -> bool:
        return self._vouched and (self._number, "changed") not in emitter().loop_facts

    def _pointer(self) -> Pointer:
        return replace(self._base, register=emitter().code.load(self._address))

    def _set(self, word: int, value: Any) -> None:
        value, known = as_index(value, "a descriptor's word"), emitter().loop_facts
        if word in (X, Y):
            known[self._number, word] = (
                facts_of(value).meet(known.get((self._number, word), facts_of(value))).unbounded()
            )
        emitter().code.write(self._slots[word], scalar(value).astype(dtypes.int32).register)

    def read(self, word: int) -> Any:
        if word == BLOCK:
            return self._block
        facts = emitter().loop_facts.get((self._number, word), NATURAL if self._is_vouched else Facts())
        return Scalar(dtypes.int32, emitter().code.read(self._slots[word]), facts)

    def write(self, word: int, value: Any) -> None:
        if word != BLOCK:
            self._set(word, value)
        elif isinstance(value, int) and (value == self._block or emitter().regions == self._regions):
            self._block = value
        else:
            raise TypeError("a block's shape is a tile's; set it to a constant, outside run-time loops and branches")
        if word in (WIDTH, HEIGHT, PITCH):
            emitter().loop_facts[self._number, "changed"] = True

    def address(self) -> Any:
        return Scalar(dtypes.int64, emitter().code.ptrtoint(self._pointer().register, _type_of(dtypes.int64)))

    def set_address(self, address: Any) -> None:
        if not isinstance(address, Pointer):
            address = Pointer.at_address(as_index(address, "address"), self.dtype)
        if address.is_local or address.read_only > self._base.read_only:
            raise ValueError("address is in local memory or in a read-only array; give it a descriptor of its own")
        emitter().writes_by_address |= address.bare
        emitter().code.store(address.view(self.dtype).register, self._address)
        emitter().loop_facts[self._number, "changed"] = True

    @function
    def _access(self, move: Callable[[Descriptor], Any], storing: bool) -> Any:
        d, size, blocks = self.decode(), self.dtype.itemsize, emitter().target.block_2d
        if rule := broken_block_rule(d, size, storing):
            raise ValueError(f"desc breaks a rule of 2D block {'stores' if storing else 'loads'}: {rule}")
        matrix = Descriptor(self._pointer(), d.height, d.width // size, d.pitch // size).set_offset(
            d.offset_y, d.offset_x
        )
        x: Any = d.offset_x
        if self._is_vouched and x.facts.natural and x.facts.multiple * size % 4 == 0:
            return move(replace(matrix, blocks=blocks, whole_words=self._whole_words and self.shape[0] * size % 4 == 0))
        legal: Any = True
        if not (self._is_vouched and x.facts.multiple * size % 4 == 0):
            rules = verdicts(d, size).items()
            checks = [check(holds, f"a descriptor breaks a rule of 2D block messages: {name}") for name, holds in rules]
            legal = functools.reduce(operator.and_, checks)
        if blocks and legal & (x >= 0):
            moved = move(replace(matrix, blocks=True, col_offset=Scalar(x.dtype, x.register, Facts(4, True))))
        else:  # no specification says what a message does left of its surface
            reason = "a descriptor's x may be negative"
            base = replace(
                self._base,
                register=emitter().code.select(scalar(legal).register, matrix.base.register, self._base.register),
            )
            moved = move(replace(matrix, base=base, rows=where(legal, d.height, 0), gather_reason=reason))
        return None if storing else moved

    def load(self, hints: Any) -> Tile:
        (rows, cols), blocks = self.shape, emitter().target.block_2d
        height = 1 << (rows - 1).bit_length() if blocks else rows  # that one message has
        x: Tile = self._access(lambda matrix: memory.load(matrix, 0, 0, (height, cols), hints), False)
        return x if height == rows else x[:rows]

    def prefetch(self, hints: Any) -> None:
        def move(matrix: Descriptor) -> int:
            memory.prefetch(matrix, 0, 0, self.shape, hints)
            return 0  # a branch passes on no None

        self._access(move, False)

    def store(self, x: Tile, hints: Any) -> None:
        if as_tile(x, "x").shape != self.shape:
            raise ValueError(f"x has shape {x.shape}, but the descriptor's block has {self.shape}; store such a tile")
        self._access(lambda matrix: _store(matrix, x.astype(self.dtype), hints), True)


def _store(matrix: Descriptor, x: Tile, hints: Any) -> None:
    """A message writes 16 elements of a row, so more than that are joined into wider ones."""
    share, size = x.shape[1] // 16, x.dtype.itemsize
    if matrix.blocks and share > 1:
        bits, word = x.view(f"u{size}"), dtypes.as_dtype(f"u{size * share}", "x")
        x = functools.reduce(operator.or_, (bits[:, at::share].astype(word) << 8 * size * at for at in range(share)))
        cols, pitch, col = (y // share for y in (matrix.cols, matrix.row_stride, matrix.col_offset))  # type: ignore[operator]
        col = Scalar(dtypes.int32, scalar(col, dtypes.int32).register, Facts(4, True))
        matrix = replace(matrix, base=matrix.base.view(word), cols=cols, row_stride=pitch, col_offset=col)
    memory.store(matrix, 0, 0, x, hints)


@dataclass(frozen=True)
class Received:
    """Makes a kernel's descriptor from what a launch passes."""

    block: int
    whole_words: bool

    def __call__(self, base: Pointer, *words: Scalar) -> Live:
        return Live(base, dict(zip(_WORDS, words, strict=True)) | {BLOCK: self.block}, True, self.whole_words)
