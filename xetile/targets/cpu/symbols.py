"""The functions that an object file calls, and where the system's libraries have them.

LLVM makes up such calls: `memcpy`, `floorf`, or a conversion of float16 on a processor that has no instruction for it.
Left to itself, its linker takes whatever the process has loaded under that name, and address 0 if there is nothing.
"""

import ctypes
import struct

from llvmlite import binding

_LIBRARIES = "libc.so.6", "libm.so.6", "libgcc_s.so.1"
_SYMBOL = struct.Struct("<I2xH16x")  # of ELF's Elf64_Sym, the name's offset and the section's index
_UNDEFINED = 0  # as a section's index


def _address(symbol: str) -> int:
    for library in map(ctypes.CDLL, _LIBRARIES):
        if hasattr(library, symbol):
            return ctypes.cast(library[symbol], ctypes.c_void_p).value or 0
    return 0


def imports(code: bytes) -> dict[str, int]:
    """The address of each symbol that the object file leaves undefined. It is 0 if no system library has it."""
    with binding.ObjectFileRef.from_data(code) as file:
        sections = {x.name(): x.data() for x in file.sections() if x.name() in (b".symtab", b".strtab")}
    names = [
        sections[b".strtab"][offset:].partition(b"\0")[0].decode()
        for offset, section in _SYMBOL.iter_unpack(sections[b".symtab"])
        if offset and section == _UNDEFINED
    ]
    return {name: _address(name) for name in names}
