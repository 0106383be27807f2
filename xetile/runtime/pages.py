"""Huge pages, which make the first touch of a large block of the host's memory several times cheaper."""

import ctypes
import mmap

HUGE = 2 << 20  # bytes
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def ask_for_huge(address: int, size: int) -> None:
    start = -(-address // mmap.PAGESIZE) * mmap.PAGESIZE
    _madvise(start, address + size - start, mmap.MADV_HUGEPAGE)
