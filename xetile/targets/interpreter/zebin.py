"""The ELF file that Intel's compiler writes: its sections, its relocations, and what `.ze_info` says of a kernel."""

import re
import struct
from typing import NamedTuple

from xetile.targets.interpreter.errors import NotModelledError
from xetile.targets.interpreter.memory import CONSTANTS

_SECTION, _SYMBOL, _RELOCATION = struct.Struct("<IIQQQQIIQQ"), struct.Struct("<IBBHQQ"), struct.Struct("<QII")
_REL = 9  # the type of a section of relocations
_ADDRESS_PARTS = {
    1: (0, 8),
    2: (0, 4),
    3: (4, 8),
    7: (0, 2),
}  # by a relocation's type, the bytes of the address that it wants
_LONGEST_NAME = 200  # the disassembler names a file after each section


class Section(NamedTuple):
    name: str
    name_offset: int
    kind: int
    offset: int
    size: int
    link: int
    info: int


class Zebin:
    def __init__(self, content: bytes) -> None:
        self.content = content
        (table,) = struct.unpack_from("<Q", content, 40)
        count, names = struct.unpack_from("<HH", content, 60)
        headers = [_SECTION.unpack_from(content, table + index * _SECTION.size) for index in range(count)]
        strings = headers[names][4]
        self.sections = [
            Section(self._string(strings + name), strings + name, kind, offset, size, link, info)
            for name, kind, _, _, offset, size, link, info, _, _ in headers
        ]

    def _string(self, offset: int) -> str:
        return self.content[offset : self.content.index(0, offset)].decode()

    def _bytes(self, section: Section) -> bytes:
        return self.content[section.offset : section.offset + section.size]

    def data(self, name: str) -> bytes:
        return next((self._bytes(section) for section in self.sections if section.name == name), b"")

    def info(self, kernel: str) -> "KernelInfo":
        return KernelInfo(self.data(".ze_info").decode(), kernel)

    def _address(self, symbols: Section, index: int, kernel: str) -> int:
        name_offset, _, _, home, value, _ = _SYMBOL.unpack_from(self._bytes(symbols), index * _SYMBOL.size)
        name = self._string(self.sections[symbols.link].offset + name_offset)
        if name == "__INTEL_PATCH_CROSS_THREAD_OFFSET_OFF_R0":  # No implicit arguments lie before the kernel's own.
            return 0
        if name == "__INTEL_PER_THREAD_OFF":
            info = self.info(kernel)
            return info.argument_bytes - info.number("inline_data_payload_size")
        if home == 0:
            raise NotModelledError(f"the compiler left {name} undefined, so a driver would refuse the kernel")
        if self.sections[home].name != ".data.const":
            raise NotModelledError(f"the address of {name}, in {self.sections[home].name}, is not modelled")
        return CONSTANTS + int(value)

    def loaded(self, kernel: str) -> tuple[bytes, str]:
        """The file with the addresses that a driver would put into the kernel, and the name of the kernel's section."""
        content, name = bytearray(self.content), f".text.{kernel}"
        for section in self.sections:
            if section.kind == _REL and self.sections[section.info].name in (name, ".data.const"):
                for offset, kind, symbol in _RELOCATION.iter_unpack(self._bytes(section)):
                    if kind not in _ADDRESS_PARTS:
                        raise NotModelledError(f"a relocation of type {kind} is not modelled")
                    address = self._address(self.sections[section.link], symbol, kernel).to_bytes(8, "little")
                    part = address[slice(*_ADDRESS_PARTS[kind])]
                    start = self.sections[section.info].offset + offset
                    content[start : start + len(part)] = part
            if section.name == name and len(name) > _LONGEST_NAME:
                content[section.name_offset + _LONGEST_NAME] = 0
        return bytes(content), name[:_LONGEST_NAME]


class KernelInfo:
    """One kernel's entry in `.ze_info`, which is YAML of a fixed layout."""

    def __init__(self, ze_info: str, kernel: str) -> None:
        kernels = re.search(r"^kernels:\n((?: .*\n)*)", ze_info, re.MULTILINE)
        entries = re.split(r"^  - name: +", kernels[1] if kernels else "", flags=re.MULTILINE)[1:]
        named = [entry for entry in entries if entry.split()[0].strip("'") == kernel]
        if not named:
            raise ValueError(f"kernel={kernel!r} is not in the binary")
        self._entry = named[0]

    def number(self, key: str) -> int:
        found = re.search(rf"^ +{key}: +(\d+)", self._entry, re.MULTILINE)
        return int(found[1]) if found else 0

    @property
    def argument_bytes(self) -> int:
        """Of what all threads share, in whole units of 32."""
        end = max((int(item["offset"]) + int(item["size"]) for item in self.items("payload_arguments")), default=0)
        return max(-(-end // 32) * 32, self.number("inline_data_payload_size"))

    def items(self, key: str) -> list[dict[str, str]]:
        found = re.search(rf"^    {key}:\n((?:     .*\n)*)", self._entry, re.MULTILINE)
        parts = found[1].split("      - ")[1:] if found else []
        return [dict(re.findall(r"(\w+): +(\S+)", part)) for part in parts]
