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


def assembled(module: bytes | str, entry: str, part: str, options: str) -> tuple[bytes, str]:
    """The ELF file as a driver would load it, and the assembly of its kernel `entry`."""

    def build() -> bytes:
        binary, section = Zebin(ocloc.build(module, part, options)[0]).loaded(entry)
        return zlib.compress(ocloc.disassemble(binary, part)[section].encode() + b"\0" + binary, 1)

    digest = hashlib.sha256(module.encode() if isinstance(module, str) else module).hexdigest()
    key = f"machine code {digest} {entry} {part} {options} {_identity(ocloc.program())}"
    assembly, _, binary = zlib.decompress(cache.cached(key, build)).partition(b"\0")
    return binary, assembly.decode()


@functools.lru_cache(maxsize=32)
def kernel_for(module: bytes | str, entry: str, part: str, options: str, name: str) -> Kernel:
    """`module` is SPIR-V, or the text of OpenCL C. `part` is one of `PARTS`, and errors call the kernel `name`."""
    try:
        binary, assembly = assembled(module, entry, part, options)
    except NotModelledError as error:
        raise NotModelledError(f"in the kernel {name}: {error}") from None
    return Kernel(binary, assembly, entry, PARTS[part].register_bytes // 256, name)
