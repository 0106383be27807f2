"""From SPIR-V to the machine code that the interpreter runs, by way of ocloc and the kernel cache."""

import functools
import hashlib
import subprocess
import zlib
from pathlib import Path

from xetile.compiler import cache
from xetile.targets.interpreter.errors import NotModelledError
from xetile.targets.interpreter.kernel import Kernel
from xetile.targets.interpreter.zebin import Zebin
from xetile.targets.xe import ocloc
from xetile.targets.xe.devices import PARTS


@functools.cache
def _identity(program: Path) -> str:
    """Older versions refuse the option, but each has its own words for that."""
    done = subprocess.run([program, "--version"], stdin=subprocess.DEVNULL, capture_output=True, check=False)
    return f"{program.resolve()} {program.stat().st_mtime_ns} {done.stdout!r}"


def loaded(binary: bytes, entry: str, part: str) -> tuple[bytes, str]:
    """The ELF file as a driver would load it, and the assembly of its kernel `entry`."""
    binary, section = Zebin(binary).loaded(entry)
    return binary, ocloc.disassemble(binary, part)[section]


@functools.lru_cache(maxsize=32)
def kernel_for(spirv: bytes, entry: str, part: str, options: str, name: str) -> Kernel:
    """`part` is one of `PARTS`, and errors call the kernel `name`."""

    def build() -> bytes:
        binary, assembly = loaded(ocloc.build(spirv, part, options)[0], entry, part)
        return zlib.compress(assembly.encode() + b"\0" + binary, 1)

    key = f"machine code {hashlib.sha256(spirv).hexdigest()} {entry} {part} {options} {_identity(ocloc.program())}"
    try:
        assembly, _, binary = zlib.decompress(cache.cached(key, build)).partition(b"\0")
    except NotModelledError as error:
        raise NotModelledError(f"in the kernel {name}: {error}") from None
    return Kernel(binary, assembly.decode(), entry, PARTS[part].register_bytes // 256, name)
