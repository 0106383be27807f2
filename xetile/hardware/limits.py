"""XeTLA's checks on a 2D block load or store, with XeTLA's verdicts and the broken rule named.

XeTLA accepts a pitch that is a multiple of 8 bytes where the hardware's specification asks for 16, so a message that
is to be sent must pass `surfaces.broken_rule` as well.
"""

from collections.abc import Iterator
from itertools import chain

from xetile.base.checks import as_flag, element_size
from xetile.hardware.tdescriptor import DecodedTDescriptor, TDescriptor, as_descriptor

Rules = Iterator[tuple[bool, str]]


def check_block_2d_load(desc: TDescriptor, element: object, *, transpose: bool = False, vnni: bool = False) -> None:
    """Raise ValueError, naming the rule, if XeTLA refuses to load through the global descriptor `desc`."""
    d, size = as_descriptor(desc).decode(), element_size(element)
    check_load_mode(size, transpose, vnni)
    _enforce("load", d, size, _load_rules(d, size, transpose, vnni))


def check_block_2d_store(desc: TDescriptor, element: object) -> None:
    """Raise ValueError, naming the rule, if XeTLA refuses to store through the global descriptor `desc`."""
    d, size = as_descriptor(desc).decode(), element_size(element)
    _enforce("store", d, size, _store_rules(d, size))


def check_load_mode(size: int, transpose: bool, vnni: bool) -> None:
    if as_flag(transpose, "transpose") & as_flag(vnni, "vnni"):
        raise ValueError("transpose and vnni cannot be combined in one load; choose one")
    if transpose and size < 4:
        raise ValueError(f"transpose needs elements of 4 or 8 bytes, not {size}; load them packed in 4-byte elements")
    if vnni and size > 2:
        raise ValueError(f"vnni needs elements of 1 or 2 bytes, not {size}; wider ones need no packing")


def _enforce(action: str, d: DecodedTDescriptor, size: int, rules: Rules) -> None:
    for holds, rule in chain(_common_rules(d, size), rules):
        if not holds:
            raise ValueError(f"desc is not a legal 2D block {action} of {size}-byte elements: {rule}. It holds {d}")


def broken_block_rule(d: DecodedTDescriptor, size: int, storing: bool) -> str | None:
    """The first rule of a plain load or store that the block breaks, whatever the surface."""
    rules = chain(_block_rules(d, size), _store_rules(d, size) if storing else _load_rules(d, size, False, False))
    return next((rule for holds, rule in rules if not holds), None)


def _common_rules(d: DecodedTDescriptor, size: int) -> Rules:
    unit = max(4, size)
    yield d.base % 64 == 0, "the base address must be a multiple of 64 bytes"
    yield 64 <= d.width <= 1 << 24, "the width must be 64 to 2^24 bytes"
    yield d.width % unit == 0, f"the width must be a multiple of {unit} bytes"
    yield d.height < 1 << 24, "the height must be below 2^24 rows"
    yield d.pitch >= d.width, "the pitch must be at least the width"
    yield d.pitch <= 1 << 24, "the pitch must be at most 2^24 bytes"
    yield d.pitch % 8 == 0, "the pitch must be a multiple of 8 bytes"
    yield d.offset_x * size % 4 == 0, "offset_x must come to a multiple of 4 bytes"
    yield from _block_rules(d, size)


def _block_rules(d: DecodedTDescriptor, size: int) -> Rules:
    row = d.block_width * size
    yield d.block_width <= 64, "the block width must be at most 64 elements"
    yield row >= 4 and row.bit_count() == 1, "the block width must be a power of two and at least 4 bytes"
    yield d.block_height <= 32, "the block height must be at most 32 rows"
    yield d.array_len <= 4, "the array length must be at most 4"


def _load_rules(d: DecodedTDescriptor, size: int, transpose: bool, vnni: bool) -> Rules:
    yield d.block_width * d.block_height * size <= 2048, "a block must be at most 2048 bytes"
    if not transpose:
        yield d.block_width * d.array_len * size <= 64, "the blocks side by side must be at most 64 bytes wide"
    if vnni:
        yield d.block_width <= 16, "a VNNI block must be at most 16 elements wide"
        yield d.block_height * size % 4 == 0, f"a VNNI block's height must be a multiple of {4 // size} rows"
        yield d.array_len != 3, "a VNNI load's array length must be 1, 2 or 4"
    if transpose:
        yield d.array_len == 1, "a transposed load's array length must be 1"
        yield d.block_width * size <= 32, "a transposed block must be at most 32 bytes wide"
        yield d.block_height.bit_count() == 1, "a transposed block's height must be a power of two"
        yield size == 4 or d.block_height == 8, "a transposed block of 8-byte elements must be 8 rows high"
        yield size == 4 or d.offset_x >= 0, "offset_x must not be negative when 8-byte elements are transposed"


def _store_rules(d: DecodedTDescriptor, size: int) -> Rules:
    yield d.block_height <= 8, "a stored block must be at most 8 rows high"
    yield d.array_len == 1, "a store's array length must be 1"
    yield d.block_width * size <= 64, "a stored block must be at most 64 bytes wide"
