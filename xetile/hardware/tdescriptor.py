"""XeTLA's tensor descriptor: the 16 words that tell a 2D block message where its surface and its block are.

The setters and getters copy raw bits. `fill_tdesc` and `get_tdesc` take sizes in elements and encode them;
`TDescriptor.decode` undoes that encoding. In a kernel they work on a `LiveDescriptor`, and take run-time integers.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any, NamedTuple, Self, cast

import numpy as np
from numpy.typing import NDArray

from xetile.base.checks import element_size, in_range, one_of
from xetile.hardware.enums import as_member, mem_layout, mem_space

WIDTH, HEIGHT, PITCH, X, Y, BLOCK = range(2, 8)  # words 0 and 1 hold the base address
_MASK = 0xFFFFFFFF


class DecodedTDescriptor(NamedTuple):
    """True sizes: `width` and `pitch` in bytes, `offset_x` and `block_width` in elements, heights in rows."""

    base: int
    width: int
    height: int
    pitch: int
    offset_x: int
    offset_y: int
    block_width: int
    block_height: int
    array_len: int


class TDescriptor:
    """Sixteen little-endian uint32 `words`, zero unless given. `bytes(desc)` is the message's address payload."""

    __slots__ = ("words",)

    def __init__(self, words: Iterable[int] = (0,) * 16) -> None:
        values = [_unsigned(word, f"words[{index}]") for index, word in enumerate(words)]
        if len(values) != 16:
            raise ValueError(f"words must hold 16 values, not {len(values)}")
        self.words: NDArray[np.uint32] = np.array(values, dtype="<u4")

    def __eq__(self, other: object) -> bool:
        return bytes(self) == bytes(other) if isinstance(other, TDescriptor) else NotImplemented

    def __bytes__(self) -> bytes:
        return self.words.tobytes()

    def __repr__(self) -> str:
        return f"TDescriptor({self.words.tolist()})"

    def __copy__(self) -> "TDescriptor":
        return TDescriptor(self.words)

    def decode(self, space: mem_space | str = mem_space.global_) -> DecodedTDescriptor:
        """The fields as true sizes. The words do not record which `space` they were filled for, so say which."""
        is_global = as_member(mem_space, space, "space") is mem_space.global_
        base = get_tensor_base_address(self) if is_global else _read(self, 0)
        width, height, pitch = ((_read(self, word) + is_global) & _MASK for word in (WIDTH, HEIGHT, PITCH))
        block = get_block_width_x(self) + 1, get_block_width_y(self) + 1, get_block_array_len(self) + 1
        x, y = get_tensor_offset_x(self), get_tensor_offset_y(self)
        return DecodedTDescriptor(base, width, height, pitch, x, y, *block)


class LiveDescriptor(ABC):
    """A descriptor in a kernel. The word of its block is a constant, and the others are run-time integers."""

    @abstractmethod
    def read(self, word: int) -> int: ...

    @abstractmethod
    def write(self, word: int, value: int) -> None: ...

    @abstractmethod
    def address(self) -> int: ...

    @abstractmethod
    def set_address(self, address: int) -> None: ...

    def decode(self) -> DecodedTDescriptor:
        """The fields as true sizes."""
        width, height, pitch = (self.read(word) + 1 for word in (WIDTH, HEIGHT, PITCH))
        block = ((self.read(BLOCK) >> shift & 0xFF) + 1 for shift in (0, 8, 16))
        return DecodedTDescriptor(self.address(), width, height, pitch, self.read(X), self.read(Y), *block)

    @classmethod
    @abstractmethod
    def blank(cls, element: Any, base: Any) -> Self:
        """For an element type, and a pointer or an address."""

    @classmethod
    @abstractmethod
    def of_matrix(cls, matrix: Any, block: int) -> Self:
        """For one of the kernel's matrices, and a block's word."""


# While a kernel is compiled: what stands in it for each descriptor of its closure and its globals, by `id`.
captured: ContextVar[dict[int, LiveDescriptor]] = ContextVar("captured")


def as_descriptor(desc: object) -> TDescriptor | LiveDescriptor:
    if not isinstance(desc, TDescriptor | LiveDescriptor):
        raise TypeError(f"desc must be a TDescriptor, not {type(desc).__name__}; TDescriptor(words) makes one")
    return captured.get({}).get(id(desc), desc)


def live_kind() -> type[LiveDescriptor]:
    """The tile language has the one subclass."""
    return LiveDescriptor.__subclasses__()[0]


def is_run_time(x: Any) -> bool:
    """Whether it is a kernel's scalar or pointer."""
    return hasattr(x, "register")


def _within(value: int, argument: str, low: int, high: int) -> int:
    return value if is_run_time(value) else in_range(value, argument, low, high)


def _unsigned(value: int, argument: str, bits: int = 32) -> int:
    return _within(value, argument, 0, (1 << bits) - 1)


def _signed(value: int, argument: str) -> int:
    return _within(value, argument, -(1 << 31), (1 << 31) - 1)


def _read(desc: TDescriptor, word: int) -> int:
    return x.read(word) if isinstance(x := as_descriptor(desc), LiveDescriptor) else int(x.words[word])


def _read_signed(desc: TDescriptor, word: int) -> int:
    return value if is_run_time(value := _read(desc, word)) else (value ^ (1 << 31)) - (1 << 31)


def _write(desc: TDescriptor, word: int, value: int) -> None:
    if isinstance(x := as_descriptor(desc), LiveDescriptor):
        x.write(word, value)
    elif is_run_time(value):
        raise TypeError("desc is the host's, and cannot hold a run-time value; pass the kernel one from tdesc_of")
    else:
        x.words[word] = value & _MASK


def set_tensor_base_address(desc: TDescriptor, address: int, bits: int = 64) -> None:
    """With `bits=32`, the form for local memory, the upper word keeps what it held."""
    address = _unsigned(address, "address", one_of(bits, "bits", (32, 64)))
    if isinstance(live := as_descriptor(desc), LiveDescriptor):
        one_of(bits, "bits, in a kernel,", (64,))
        live.set_address(address)
        return
    _write(desc, 0, address)
    if bits == 64:
        _write(desc, 1, address >> 32)


def get_tensor_base_address(desc: TDescriptor) -> int:
    """Both words, whichever form set them."""
    if isinstance(live := as_descriptor(desc), LiveDescriptor):
        return live.address()
    return _read(desc, 0) | _read(desc, 1) << 32


def set_tensor_width_x(desc: TDescriptor, width_x: int) -> None:
    _write(desc, WIDTH, _unsigned(width_x, "width_x"))


def get_tensor_width_x(desc: TDescriptor) -> int:
    return _read(desc, WIDTH)


def set_tensor_width_y(desc: TDescriptor, width_y: int) -> None:
    _write(desc, HEIGHT, _unsigned(width_y, "width_y"))


def get_tensor_width_y(desc: TDescriptor) -> int:
    return _read(desc, HEIGHT)


def set_tensor_pitch_x(desc: TDescriptor, pitch_x: int) -> None:
    _write(desc, PITCH, _unsigned(pitch_x, "pitch_x"))


def get_tensor_pitch_x(desc: TDescriptor) -> int:
    return _read(desc, PITCH)


def set_tensor_offset_x(desc: TDescriptor, offset_x: int) -> None:
    _write(desc, X, _signed(offset_x, "offset_x"))


def get_tensor_offset_x(desc: TDescriptor) -> int:
    return _read_signed(desc, X)


def set_tensor_offset_y(desc: TDescriptor, offset_y: int) -> None:
    _write(desc, Y, _signed(offset_y, "offset_y"))


def get_tensor_offset_y(desc: TDescriptor) -> int:
    return _read_signed(desc, Y)


def set_block_widthx_widthy_arrlen(desc: TDescriptor, packed: int) -> None:
    """The whole word: block width, block height and array length, each less one, in bytes 0, 1 and 2."""
    _write(desc, BLOCK, _unsigned(packed, "packed"))


def get_block_width_x(desc: TDescriptor) -> int:
    return _read(desc, BLOCK) & 0xFF


def get_block_width_y(desc: TDescriptor) -> int:
    return _read(desc, BLOCK) >> 8 & 0xFF


def get_block_array_len(desc: TDescriptor) -> int:
    return _read(desc, BLOCK) >> 16 & 0xFF


def update_tdesc_offsetx(desc: TDescriptor, step: int) -> None:
    """Move the block by `step` elements along a row. The offset wraps as an int32 does."""
    _write(desc, X, _read_signed(desc, X) + _signed(step, "step"))


def update_tdesc_offsety(desc: TDescriptor, step: int) -> None:
    """Move the block by `step` rows. The offset wraps as an int32 does."""
    _write(desc, Y, _read_signed(desc, Y) + _signed(step, "step"))


def block_word(block_width: int, block_height: int, array_len: int) -> int:
    return (
        (in_range(block_width, "block_width", 1, 256) - 1)
        | (in_range(block_height, "block_height", 1, 256) - 1) << 8
        | (in_range(array_len, "array_len", 1, 256) - 1) << 16
    )


def fill_tdesc(
    desc: TDescriptor,
    element: object,
    base: int,
    width: int,
    height: int,
    pitch: int,
    offset_x: int = 0,
    offset_y: int = 0,
    *,
    block_width: int = 1,
    block_height: int = 1,
    array_len: int = 1,
    space: mem_space | str = mem_space.global_,
) -> None:
    """Describe a surface and a block, in elements of the type or byte size `element`. On an error `desc` is unchanged.

    The global form stores each size less one. The local form stores true sizes and a 32-bit base, and has no block.
    """
    size = element_size(element)
    is_global = as_member(mem_space, space, "space") is mem_space.global_
    live, base = isinstance(as_descriptor(desc), LiveDescriptor), _unsigned(base, "base", 64 if is_global else 32)
    if live and not is_global:
        raise ValueError("space is 'local', but a kernel's descriptors are of global memory; use tile.local_matrix")
    block = block_word(block_width, block_height, array_len)
    if block and not is_global:
        raise ValueError("space='local' descriptors have no block; leave out block_width, block_height and array_len")
    fields = {
        WIDTH: _within(width, "width", 0, _MASK // size) * size - is_global,
        HEIGHT: _unsigned(height, "height") - is_global,
        PITCH: _within(pitch, "pitch", 0, _MASK // size) * size - is_global,
        X: _signed(offset_x, "offset_x"),
        Y: _signed(offset_y, "offset_y"),
    }
    set_tensor_base_address(desc, base, 64 if is_global else 32)
    for word, value in (fields | ({BLOCK: block} if is_global else {})).items():
        _write(desc, word, value)


def get_tdesc(
    element: object,
    base: int,
    width: int,
    height: int,
    pitch: int,
    offset_x: int = 0,
    offset_y: int = 0,
    *,
    block_width: int = 1,
    block_height: int = 1,
    array_len: int = 1,
    space: mem_space | str = mem_space.global_,
    layout: mem_layout | str = mem_layout.row_major,
) -> TDescriptor:
    """A new descriptor, filled as by `fill_tdesc`.

    With `layout="col_major"` the sizes and offsets are the matrix's, and trade places as in XeTLA's `mem_desc_t`.
    The block is always given as it lies in memory.
    """
    if as_member(mem_layout, layout, "layout") is mem_layout.col_major:
        width, height, offset_x, offset_y = height, width, offset_y, offset_x
    desc: Any = live_kind().blank(element, base) if is_run_time(base) else TDescriptor()
    surface = base, width, height, pitch, offset_x, offset_y
    fill_tdesc(
        desc, element, *surface, block_width=block_width, block_height=block_height, array_len=array_len, space=space
    )
    return cast(TDescriptor, desc)
