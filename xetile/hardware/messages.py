"""The four raw send messages that XeTLA encodes itself: 2D load, prefetch and store, and the atomic store."""

from typing import NamedTuple

from xetile.base.checks import element_size, in_range
from xetile.hardware.cache_hints import get_cache_hint_code
from xetile.hardware.enums import atomic_op, cache_hint
from xetile.hardware.limits import check_load_mode
from xetile.hardware.lookups import get_atomic_opcode, get_element_size_code, get_execSize_code

_UNTYPED_GLOBAL_MEMORY = 0xF
_LOAD_2D, _STORE_2D = 3, 7
_VNNI, _TRANSPOSE, _ADDRESS_64 = 1 << 7, 1 << 15, 3 << 7
_ATOMIC_SIZE_CODES = {2: 5, 4: 2, 8: 3}  # 2-byte values travel in 32-bit lanes


class Message(NamedTuple):
    """The operands of a send. `registers` counts the 64-byte registers of data, which only a load receives."""

    descriptor: int
    exec_size_code: int
    sfid: int
    address_registers: int
    registers: int


def _registers(size: int) -> int:
    return -(-size // 64)


def _descriptor(operation: int, size_code: int, hint_code: int, received: int, address_registers: int) -> int:
    return operation | size_code << 9 | hint_code << 17 | received << 20 | address_registers << 25


def _block_message(operation: int, size: int, hint_code: int, received: int = 0, sent: int = 0) -> Message:
    descriptor = _descriptor(operation, get_element_size_code(size), hint_code, received, 1)
    return Message(descriptor, 0, _UNTYPED_GLOBAL_MEMORY, 1, received + sent)


def load_message(
    element: object,
    elements: int,
    l1: cache_hint | str = cache_hint.none,
    l2: cache_hint | str = cache_hint.none,
    *,
    transpose: bool = False,
    vnni: bool = False,
) -> Message:
    """XeTLA's `tload_global`. The length field has 5 bits, so a load of 32 registers says 31."""
    size = element_size(element)
    check_load_mode(size, transpose, vnni)
    received = min(31, _registers(in_range(elements, "elements", 1, 2048 // size) * size))
    operation = _LOAD_2D | (_VNNI if vnni else 0) | (_TRANSPOSE if transpose else 0)
    return _block_message(operation, size, get_cache_hint_code("load", l1, l2), received=received)


def prefetch_message(
    element: object, l1: cache_hint | str = cache_hint.cached, l2: cache_hint | str = cache_hint.cached
) -> Message:
    """XeTLA's `tprefetch_global`: a load that receives nothing."""
    return _block_message(_LOAD_2D, element_size(element), get_cache_hint_code("prefetch", l1, l2))


def store_message(
    element: object, elements: int, l1: cache_hint | str = cache_hint.none, l2: cache_hint | str = cache_hint.none
) -> Message:
    """XeTLA's `tstore_global`."""
    size = element_size(element)
    sent = _registers(in_range(elements, "elements", 1, 512 // size) * size)
    return _block_message(_STORE_2D, size, get_cache_hint_code("store", l1, l2), sent=sent)


def atomic_message(
    op: atomic_op | str,
    element: object,
    lanes: int,
    l1: cache_hint | str = cache_hint.none,
    l2: cache_hint | str = cache_hint.none,
) -> Message:
    """XeTLA's `tatomic_store_global`: one 64-bit address and one value for each lane, and no reply."""
    size, exec_size_code = element_size(element, tuple(_ATOMIC_SIZE_CODES)), get_execSize_code(lanes)
    count = 1 << exec_size_code
    addresses, hint_code = _registers(8 * count), get_cache_hint_code("atomic", l1, l2)
    descriptor = _descriptor(get_atomic_opcode(op) | _ADDRESS_64, _ATOMIC_SIZE_CODES[size], hint_code, 0, addresses)
    return Message(descriptor, exec_size_code, _UNTYPED_GLOBAL_MEMORY, addresses, _registers(size * count))
